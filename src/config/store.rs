//! The settings under "Store": how to reach the store, and how to keep what is uploaded.

use std::path::Path;
use std::time::Duration;

use clap::Args;
use serde::Deserialize;

use super::sources::SourceOptions;
use super::syntax::{BooleanFlag, Switch, first_set};
use super::values::{Rate, Span};
use super::{ConfigError, Result};
use crate::store::{AddressingStyle, Credentials, Encryption, Location, Provider, PutOptions, StoreSettings};

const HEADING: &str = "Store";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const SHORTEST_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Default, PartialEq, Args, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct StoreOptions {
    /// Send requests to this S3-compatible server, emulator or Hub mirror, such as http://minio:9000.
    /// The default is AWS_ENDPOINT_URL or HF_ENDPOINT if that is set, and otherwise the service itself.
    #[arg(long, value_name = "URL", help_heading = HEADING, verbatim_doc_comment)]
    endpoint_url: Option<String>,

    /// Whether `endpoint_url` was given together with the source, and not for whatever may be mounted.
    #[arg(skip)]
    #[serde(skip)]
    is_endpoint_deliberate: Option<bool>,

    /// Use this S3 region, such as eu-west-1. By default tierfs finds it from the bucket.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    region: Option<String>,

    /// Put the S3 bucket's name in the host name (virtual) or after it (path). The default is
    /// the AWS profile's, or else auto, which finds out what the store takes.
    #[arg(long, value_name = "STYLE", help_heading = HEADING, verbatim_doc_comment)]
    addressing_style: Option<AddressingStyle>,

    /// Pay for the requests to an S3 or GCS bucket whose owner does not. On GCS the quota
    /// project of the credentials is billed. This is off by default.
    #[arg(long, boolean(), help_heading = HEADING, verbatim_doc_comment)]
    requester_pays: Option<bool>,

    /// Take credentials from this AWS profile in ~/.aws. It overrides keys in the environment.
    /// By default tierfs looks where the AWS CLI does.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    profile: Option<String>,

    /// Use no credentials, for a public bucket or repository. This is off by default.
    #[arg(long, boolean(), help_heading = HEADING, verbatim_doc_comment)]
    no_sign_request: Option<bool>,

    /// Use this name for the store in cached data and pending writes. Set it if the store's
    /// address may change, or differs between nodes. The default is the endpoint.
    #[arg(long, value_name = "NAME", help_heading = HEADING, verbatim_doc_comment)]
    store_identity: Option<String>,

    /// Retry a failing request for this long, such as 90s or 5m, before the program that is
    /// waiting gets EIO. The default is 60s.
    #[arg(long, value_name = "DURATION", help_heading = HEADING, verbatim_doc_comment)]
    store_timeout: Option<Span>,

    /// Limit the whole mount's downloads to this rate, such as 100MB/s in bytes or 10Gb/s in
    /// bits. By default there is no limit.
    #[arg(long, value_name = "RATE", help_heading = HEADING, verbatim_doc_comment)]
    download_limit: Option<Rate>,

    /// Limit the whole mount's uploads to this rate, such as 100MB/s in bytes or 10Gb/s in
    /// bits. By default there is no limit.
    #[arg(long, value_name = "RATE", help_heading = HEADING, verbatim_doc_comment)]
    upload_limit: Option<Rate>,

    /// Check downloads against the checksums that the store keeps. The default is on.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    store_checksums: Option<Switch>,

    /// Ask S3 for this server-side encryption of uploads. The default is the bucket's.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    sse: Option<Encryption>,

    /// Have S3 encrypt uploads with this KMS key, which implies --sse aws:kms.
    /// By default S3 chooses the key.
    #[arg(long, value_name = "ID", help_heading = HEADING, verbatim_doc_comment)]
    sse_kms_key_id: Option<String>,

    /// Give uploads this storage class, such as STANDARD_IA, NEARLINE or Cool.
    /// The default is the bucket's.
    #[arg(long, value_name = "CLASS", help_heading = HEADING, verbatim_doc_comment)]
    storage_class: Option<String>,
}

impl StoreOptions {
    pub fn or(self, other: Self) -> Self {
        first_set!(self, other, {
            endpoint_url, is_endpoint_deliberate, region, profile, no_sign_request, store_identity, store_timeout, download_limit, upload_limit,
            store_checksums, sse, sse_kms_key_id, storage_class, addressing_style, requester_pays,
        })
    }

    /// For options that are about to be merged: records where the endpoint is from, if they have one.
    pub fn mark_endpoint(&mut self, is_deliberate: impl FnOnce(&str) -> bool) {
        self.is_endpoint_deliberate = self.endpoint_url.as_deref().map(is_deliberate);
    }

    pub fn download_limit(&self) -> Option<u64> {
        self.download_limit.map(|rate| rate.0)
    }

    pub fn upload_limit(&self) -> Option<u64> {
        self.upload_limit.map(|rate| rate.0)
    }

    pub fn checks_store_checksums(&self) -> bool {
        self.store_checksums != Some(Switch::Off)
    }

    /// A source's own settings, over these.
    pub fn settings(&self, source: &SourceOptions, location: Location, working_folder: &Path) -> Result<StoreSettings> {
        let timeout = Span::or_default(self.store_timeout, DEFAULT_TIMEOUT);
        if timeout < SHORTEST_TIMEOUT {
            return Err(ConfigError::StoreTimeoutTooShort);
        }
        let requester_pays = source.requester_pays.or(self.requester_pays).unwrap_or(false);
        if requester_pays && source.no_sign_request.or(self.no_sign_request) == Some(true) {
            return Err(ConfigError::AnonymousRequesterPays);
        }
        // The Hub's token goes to the endpoint, which must therefore not be one that was meant for buckets.
        let may_inherit = !matches!(location, Location::Hub(_)) || self.is_endpoint_deliberate == Some(true);
        Ok(StoreSettings {
            endpoint: inherit(&source.endpoint_url, if may_inherit { &self.endpoint_url } else { &None }),
            region: inherit(&source.region, &self.region),
            addressing_style: source.addressing_style.or(self.addressing_style),
            requester_pays,
            credentials: self.credentials(source).with_working_folder(working_folder),
            identity: inherit(&source.store_identity, &self.store_identity),
            timeout,
            put_options: self.put_options(source, &location)?,
            known_key: None,
            defaults: None,
            location,
        })
    }

    /// A source has the node's rights unless its settings differ from these. Repeating them is no difference.
    fn credentials(&self, source: &SourceOptions) -> Credentials {
        let node_profile = inherit(&None, &self.profile);
        let node_is_anonymous = self.no_sign_request.unwrap_or(false);
        let profile = inherit(&source.profile, &self.profile);
        let is_anonymous = source.no_sign_request.unwrap_or(node_is_anonymous);
        if profile == node_profile && is_anonymous == node_is_anonymous {
            Credentials::of_node(profile, is_anonymous)
        } else {
            Credentials::of_source(profile, is_anonymous)
        }
    }

    fn put_options(&self, source: &SourceOptions, location: &Location) -> Result<PutOptions> {
        let kms_key_id = one_word(source.sse_kms_key_id.as_ref().or(self.sse_kms_key_id.as_ref()))?;
        let storage_class = one_word(source.storage_class.as_ref().or(self.storage_class.as_ref()))?;
        let encryption = match source.sse.or(self.sse) {
            None if kms_key_id.is_some() => Some(Encryption::Kms),
            Some(Encryption::StoreKey) if kms_key_id.is_some() => return Err(ConfigError::KmsKeyWithoutKms),
            given => given,
        };
        if encryption.is_some() && !matches!(location, Location::Bucket { provider: Provider::S3, .. }) {
            return Err(ConfigError::EncryptionOutsideS3 { url: location.to_string() });
        }
        Ok(PutOptions { encryption, kms_key_id, storage_class })
    }
}

/// The source's own value, or else the mount's. With an empty one, a source unsets the mount's.
fn inherit(of_source: &Option<String>, of_mount: &Option<String>) -> Option<String> {
    of_source.as_ref().or(of_mount.as_ref()).filter(|text| !text.is_empty()).cloned()
}

/// For a value that goes into a header.
fn one_word(text: Option<&String>) -> Result<Option<String>> {
    let Some(word) = text.map(|text| text.trim()) else { return Ok(None) };
    if word.is_empty() || !word.chars().all(|c| c.is_ascii_graphic()) {
        return Err(ConfigError::PutOptionNotOneWord);
    }
    Ok(Some(word.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Principal;

    fn principal(mount: &str, source: &str) -> Principal {
        let source = toml::from_str(&format!("name = 'a'\nurl = 's3://data'\n{source}")).unwrap();
        toml::from_str::<StoreOptions>(mount).unwrap().credentials(&source).principal()
    }

    #[test]
    fn a_source_with_the_mounts_own_credentials_has_the_nodes_rights() {
        assert_eq!(principal("", "region = 'eu-west-1'"), Principal::NODE);
        assert_eq!(principal("profile = 'lab'", ""), Principal::NODE);
        assert_eq!(principal("profile = 'lab'", "profile = 'lab'"), Principal::NODE);
        assert_eq!(principal("no-sign-request = true", ""), Principal::NODE);
        assert_eq!(principal("", "profile = ''\nno-sign-request = false"), Principal::NODE);
    }

    #[test]
    fn a_source_with_other_credentials_has_a_principal_of_its_own() {
        assert_ne!(principal("", "profile = 'lab'"), Principal::NODE);
        assert_ne!(principal("", "no-sign-request = true"), Principal::NODE);
        assert_ne!(principal("profile = 'lab'", "profile = ''"), Principal::NODE);
        assert_ne!(principal("no-sign-request = true", "no-sign-request = false"), Principal::NODE);
        assert_eq!(principal("", "profile = 'lab'"), principal("profile = 'other'", "profile = 'lab'"));
    }
}
