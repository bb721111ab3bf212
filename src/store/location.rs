//! Source URLs.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::hub::{HubLocation, HubUrlError};
use crate::paths;

/// The domains of Azure's clouds, the public one first. A URL may come from a snapshot file, and with any other domain
/// it could have a token sent to a host of its choice.
const AZURE_DOMAINS: [&str; 3] = ["core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net"];

/// Where a source is. A bucket's `prefix` is empty or ends with a slash.
#[derive(Clone, PartialEq)]
pub enum Location {
    Bucket {
        provider: Provider,
        /// On S3 it may be the ARN of an access point.
        bucket: String,
        prefix: String,
        /// Set if the URL names it. Otherwise it comes with the credentials.
        azure_account: Option<AzureAccount>,
    },
    Folder(PathBuf),
    Hub(HubLocation),
}

#[derive(Debug, thiserror::Error)]
pub enum LocationError {
    #[error("the source is empty")]
    Empty,
    #[error("a file URL takes an absolute path, as in file:///data")]
    RelativeFileUrl,
    #[error(
        "unknown scheme {0:?}: use s3://, gs://, az://, hf:// or a folder (a server's address goes in --endpoint-url)"
    )]
    UnknownScheme(String),
    #[error("the bucket's name is missing, or holds more than letters, digits, '-', '.' and '_'")]
    InvalidBucket,
    #[error(
        "an Azure account is written as in az://container@account, abfss://container@account.dfs.core.windows.net \
         or https://account.blob.core.windows.net/container"
    )]
    InvalidAzureAccount,
    #[error("an Azure URL takes no query: put a shared access signature in AZURE_STORAGE_SAS_TOKEN_<ACCOUNT>")]
    AzureQuery,
    #[error("a repository of the Hub is written as hf://[datasets/|spaces/]OWNER/NAME[@REVISION][/PATH]")]
    HubPage,
    #[error(
        "an access point is written as in s3://arn:aws:s3:REGION:ACCOUNT:accesspoint/NAME; \
         multi-region access points and Outposts are not supported"
    )]
    InvalidAccessPoint,
    #[error("the prefix {0:?} holds '//', '.', '..' or a control character")]
    InvalidPrefix(String),
    #[error(transparent)]
    Hub(#[from] HubUrlError),
}

impl FromStr for Location {
    type Err = LocationError;

    fn from_str(text: &str) -> Result<Self, LocationError> {
        if text.is_empty() {
            return Err(LocationError::Empty);
        }
        let Some((scheme, rest)) = text.split_once("://") else { return Ok(Self::Folder(text.into())) };
        match scheme {
            "file" if rest.starts_with('/') => Ok(Self::Folder(rest.into())),
            "file" => Err(LocationError::RelativeFileUrl),
            "s3" | "s3a" if rest.starts_with("arn:") => Self::of_access_point(rest),
            "s3" | "s3a" => Self::of_bucket(Provider::S3, rest),
            "gs" | "gcs" => Self::of_bucket(Provider::Gcs, rest),
            "az" | "azure" | "abfs" | "abfss" | "wasb" | "wasbs" => Self::of_container(rest),
            "hf" => Ok(Self::Hub(rest.parse()?)),
            "https" if ["huggingface.co", "hf.co"].contains(&split_at_slash(rest).0) => Err(LocationError::HubPage),
            "https" => Self::of_azure_web_url(rest),
            _ => Err(LocationError::UnknownScheme(scheme.to_owned())),
        }
    }
}

impl Location {
    pub(super) fn azure_account(&self) -> Option<&AzureAccount> {
        match self {
            Self::Bucket { azure_account, .. } => azure_account.as_ref(),
            _ => None,
        }
    }

    /// From `bucket/prefix`.
    fn of_bucket(provider: Provider, text: &str) -> Result<Self, LocationError> {
        let (bucket, prefix) = split_at_slash(text);
        Self::new(provider, checked_bucket(bucket)?, prefix, None)
    }

    /// From `arn:aws:s3:region:account:accesspoint/name/prefix`.
    fn of_access_point(text: &str) -> Result<Self, LocationError> {
        let (kind, rest) = split_at_slash(text);
        let (name, prefix) = split_at_slash(rest);
        let arn = format!("{kind}/{name}");
        AccessPoint::parse(&arn).ok_or(LocationError::InvalidAccessPoint)?;
        Self::new(Provider::S3, &arn, prefix, None)
    }

    /// From `container/prefix` or `container@account/prefix`.
    fn of_container(text: &str) -> Result<Self, LocationError> {
        if text.split_once('?').is_some_and(|(_, query)| query.contains("sig=")) {
            return Err(LocationError::AzureQuery);
        }
        let (authority, prefix) = split_at_slash(text);
        let Some((container, host)) = authority.split_once('@') else { return Self::of_bucket(Provider::Azure, text) };
        let account = AzureAccount::parse(host).ok_or(LocationError::InvalidAzureAccount)?;
        Self::new(Provider::Azure, checked_bucket(container)?, prefix, Some(account))
    }

    /// From `account.blob.core.windows.net/container/prefix`, as the portal shows it.
    fn of_azure_web_url(text: &str) -> Result<Self, LocationError> {
        let (host, path) = split_at_slash(text);
        let account = AzureAccount::parse(host).filter(|_| host.contains('.'));
        let account = account.ok_or_else(|| LocationError::UnknownScheme("https".into()))?;
        if path.contains('?') {
            return Err(LocationError::AzureQuery);
        }
        let path = percent_decode_str(path).decode_utf8_lossy();
        let (container, prefix) = split_at_slash(&path);
        Self::new(Provider::Azure, checked_bucket(container)?, prefix, Some(account))
    }

    fn new(
        provider: Provider,
        bucket: &str,
        prefix: &str,
        azure_account: Option<AzureAccount>,
    ) -> Result<Self, LocationError> {
        let prefix = prefix.trim_matches('/');
        if paths::normalize(prefix).as_deref() != Some(prefix) || prefix.contains(|c: char| c.is_ascii_control()) {
            return Err(LocationError::InvalidPrefix(prefix.to_owned()));
        }
        Ok(Self::Bucket { provider, bucket: bucket.into(), prefix: paths::as_folder(prefix), azure_account })
    }
}

fn split_at_slash(text: &str) -> (&str, &str) {
    text.split_once('/').unwrap_or((text, ""))
}

fn checked_bucket(bucket: &str) -> Result<&str, LocationError> {
    let is_valid = !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._$".contains(c));
    if is_valid { Ok(bucket) } else { Err(LocationError::InvalidBucket) }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bucket { provider, bucket, prefix, azure_account } => {
                let account = azure_account.as_ref().map(|account| format!("@{account}")).unwrap_or_default();
                let url = format!("{}://{bucket}{account}/{prefix}", provider.scheme());
                formatter.write_str(url.trim_end_matches('/'))
            }
            Self::Folder(path) => write!(formatter, "file://{}", path.display()),
            Self::Hub(location) => location.fmt(formatter),
        }
    }
}

/// Whose protocol a bucket speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    S3,
    Gcs,
    Azure,
}

impl Provider {
    pub(super) fn scheme(self) -> &'static str {
        match self {
            Self::S3 => "s3",
            Self::Gcs => "gs",
            Self::Azure => "az",
        }
    }
}

/// An Azure storage account that a URL names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AzureAccount {
    pub name: String,
    domain: &'static str,
}

impl AzureAccount {
    /// From the account's name alone, or from the host of its Blob or Data Lake service.
    fn parse(host: &str) -> Option<Self> {
        let (name, domain) = match host.split_once('.') {
            None => (host, AZURE_DOMAINS[0]),
            Some((name, service)) => {
                let domain = service.strip_prefix("blob.").or_else(|| service.strip_prefix("dfs."))?;
                (name, AZURE_DOMAINS.into_iter().find(|known| *known == domain)?)
            }
        };
        let is_valid = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_valid.then(|| Self { name: name.to_owned(), domain })
    }

    /// The Blob service's, which also serves an account with a hierarchical namespace.
    pub(super) fn endpoint(&self) -> String {
        format!("https://{}.blob.{}", self.name, self.domain)
    }
}

impl fmt::Display for AzureAccount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.domain == AZURE_DOMAINS[0] {
            return formatter.write_str(&self.name);
        }
        write!(formatter, "{}.blob.{}", self.name, self.domain)
    }
}

/// The parts of an S3 access point's ARN. Each can go into a host name.
pub struct AccessPoint<'a> {
    pub region: &'a str,
    pub account: &'a str,
    pub name: &'a str,
}

impl<'a> AccessPoint<'a> {
    pub fn parse(arn: &'a str) -> Option<Self> {
        let fields: Vec<&str> = arn.split(':').collect();
        let ["arn", partition, "s3", region, account, resource] = fields[..] else { return None };
        let name = resource.strip_prefix("accesspoint/")?;
        [partition, region, account, name].into_iter().all(is_host_label).then_some(Self { region, account, name })
    }
}

pub fn is_host_label(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn normal_form(url: &str) -> Result<String, String> {
        let location = url.parse::<Location>().map_err(|error| error.to_string())?;
        let text = location.to_string();
        assert_eq!(text.parse::<Location>().unwrap().to_string(), text);
        Ok(text)
    }

    #[test]
    fn every_spelling_of_an_azure_url_names_the_same_place() {
        for url in [
            "az://data@lab/my set",
            "abfss://data@lab.dfs.core.windows.net/my set/",
            "wasbs://data@lab.blob.core.windows.net/my set",
            "https://lab.blob.core.windows.net/data/my%20set",
            "https://lab.dfs.core.windows.net/data/my%20set",
        ] {
            assert_eq!(normal_form(url).unwrap(), "az://data@lab/my set");
        }
        let china = normal_form("abfss://data@lab.dfs.core.chinacloudapi.cn");
        assert_eq!(china.unwrap(), "az://data@lab.blob.core.chinacloudapi.cn");
    }

    #[test]
    fn a_url_cannot_send_credentials_elsewhere_and_its_signature_is_never_shown() {
        assert!(normal_form("abfss://data@lab.dfs.example.org").unwrap_err().contains("Azure account"));
        assert!(normal_form("https://minio.example.org/data").unwrap_err().contains("--endpoint-url"));
        assert!(normal_form("https://huggingface.co/lab/model").unwrap_err().contains("hf://[datasets/"));
        for url in ["https://lab.blob.core.windows.net/data?sig=hunter2", "az://data/set?sv=1&sig=hunter2"] {
            let error = normal_form(url).unwrap_err();
            assert!(error.contains("AZURE_STORAGE_SAS_TOKEN") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn an_access_point_is_named_by_its_arn() {
        let url = "s3://arn:aws:s3:eu-west-1:123456789012:accesspoint/train/sets/a";
        assert_eq!(normal_form(url).unwrap(), url);
        let multi_region = normal_form("s3://arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap");
        assert!(multi_region.unwrap_err().contains("multi-region"));
    }
}
