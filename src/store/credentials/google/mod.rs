//! Google credentials, found as Google's libraries find them.

mod key;
mod library;
mod metadata;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use http::HeaderValue;
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};

use key::Key;
use metadata::MetadataServer;

use super::GoogleCredentials;
use super::cache::{Issued, Lifetime, Login};
use super::error::{CredentialsError, LoginError};
use super::files::{read_for_login, read_text};
use super::findings::Findings;
use super::source::{CredentialSource, Setting};
use super::token::Token;
use crate::runtime::Blocking;
use crate::store::client::TokenClients;
use crate::store::error::Result;
use crate::store::settings::{StoreSettings, checked_endpoint};

pub const ENDPOINT: &str = "GOOGLE_BASE_URL";
const DEFAULT_ENDPOINT: &str = "https://storage.googleapis.com";

const TOKEN: &str = "GOOGLE_BEARER_TOKEN";
/// It holds the key's JSON itself, not the name of a file.
const KEY: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
const KEY_FILE: &[&str] = &["GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT"];
const APPLICATION_FILE: &str = "GOOGLE_APPLICATION_CREDENTIALS";
/// `gcloud auth application-default login` writes it, in gcloud's config folder.
const GCLOUD_FILE: &str = "application_default_credentials.json";

const QUOTA_PROJECT: &[&str] = &["GOOGLE_CLOUD_QUOTA_PROJECT", "CLOUDSDK_BILLING_QUOTA_PROJECT"];
const PROJECT: &[&str] = &["GOOGLE_CLOUD_PROJECT", "GCLOUD_PROJECT", "CLOUDSDK_CORE_PROJECT"];

/// What it takes to send requests for one bucket.
pub struct GoogleAccess {
    pub endpoint: String,
    pub credentials: Arc<GoogleCredentials>,
    /// It is set only if the requester pays.
    pub billing_project: Option<HeaderValue>,
    is_anonymous: bool,
}

impl GoogleAccess {
    /// Sends no request.
    pub fn find(io: &Blocking, settings: &StoreSettings) -> Result<Self> {
        let credentials = &settings.credentials;
        let source = &credentials.source;
        let endpoint = settings.endpoint.clone().or_else(|| source.variable(ENDPOINT));
        let endpoint = checked_endpoint(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT))?;
        let origin = if credentials.is_anonymous { Origin::Nowhere } else { Origin::find(io, source)? };
        let billing_project = settings.requester_pays.then(|| billing_project(io, source, &origin)).transpose()?;
        let login = GoogleLogin { origin, source: source.clone(), clients: TokenClients::new(io, credentials)? };
        Ok(Self {
            endpoint,
            credentials: Arc::new(GoogleCredentials::new(login, &credentials.findings)),
            billing_project,
            is_anonymous: credentials.is_anonymous,
        })
    }

    /// A builder that looks for no credentials of its own.
    pub fn builder(&self) -> GoogleCloudStorageBuilder {
        GoogleCloudStorageBuilder::new()
            .with_base_url(&self.endpoint)
            .with_credentials(self.credentials.clone())
            .with_skip_signature(self.is_anonymous)
    }
}

/// It is chosen once, so that a file which goes missing does not turn the mount into the machine's service account.
enum Origin {
    Token(Setting),
    Key(Setting),
    File { path: PathBuf, variable: Option<String> },
    MetadataServer(MetadataServer),
    Nowhere,
}

impl Origin {
    fn find(io: &Blocking, source: &CredentialSource) -> std::result::Result<Self, CredentialsError> {
        if let Some(token) = source.first_of(&[TOKEN]) {
            return Ok(Self::Token(token));
        }
        let key_file = source.first_of(KEY_FILE).filter(|_| source.is_process());
        match (source.first_of(&[KEY]), &key_file) {
            (Some(key), Some(file)) => return Err(CredentialsError::Ambiguous(key.place, file.place.clone())),
            (Some(key), None) => return Ok(Self::Key(key)),
            (None, _) if !source.is_process() => return Ok(Self::Nowhere),
            (None, _) => {}
        }
        if let Some(named) = key_file.or_else(|| source.first_of(&[APPLICATION_FILE])) {
            let path = source.secret_file(&named)?;
            return Ok(Self::File { path, variable: Some(named.place) });
        }
        let folders = [source.path_in("CLOUDSDK_CONFIG"), source.path_in_home(".config/gcloud")];
        let mut files = folders.into_iter().flatten().map(|folder| folder.join(GCLOUD_FILE));
        Ok(match files.find(|path| io.run(|| path.exists())) {
            Some(path) => Self::File { path, variable: None },
            None => Self::MetadataServer(MetadataServer::new(source)),
        })
    }
}

/// A project that is named for billing wins over one that is merely the default.
fn billing_project(
    io: &Blocking,
    source: &CredentialSource,
    origin: &Origin,
) -> std::result::Result<HeaderValue, CredentialsError> {
    let key = match origin {
        Origin::Key(key) => Key::parse(&key.value).ok(),
        Origin::File { path, .. } => read_text(io, path).ok().and_then(|text| Key::parse(&text).ok()),
        _ => None,
    };
    let in_key = |field: &str| {
        let value = key.as_ref()?.field(field)?.to_owned();
        Some(Setting { place: format!("the credentials' {field}"), value })
    };
    let for_billing = source.first_of(QUOTA_PROJECT).or_else(|| in_key("quota_project_id"));
    let project = for_billing.or_else(|| source.first_of(PROJECT)).or_else(|| in_key("project_id"));
    let project = project.ok_or(CredentialsError::NoBillingProject)?;
    HeaderValue::from_str(project.printable()?).map_err(|_| project.invalid())
}

struct GoogleLogin {
    origin: Origin,
    source: CredentialSource,
    clients: TokenClients,
}

impl GoogleLogin {
    async fn token(&self, findings: &Findings) -> std::result::Result<Token, LoginError> {
        match &self.origin {
            Origin::Token(token) => {
                findings
                    .record_identity(format!("the token in {TOKEN}"), format!("check that {TOKEN} has not expired"));
                Token::new(token.printable()?, Lifetime::UntilRotated)
            }
            Origin::Key(setting) => {
                let key = Key::parse(&setting.value).map_err(|_| setting.invalid())?;
                // The other kinds name files, programs and addresses, which would be read with the node's rights.
                if !self.source.is_process() && !key.is_service_account() {
                    return Err(setting.invalid().into());
                }
                key.token(KEY, &self.source, &self.clients, findings).await
            }
            Origin::File { path, variable } => {
                let mut place = path.display().to_string();
                if let Some(variable) = variable {
                    place += &format!(" ({variable})");
                }
                let remedy = "name a key's JSON file, or run `gcloud auth application-default login`";
                findings.record_identity(&place, remedy);
                let key = Key::parse(&read_for_login(path).await?)?;
                key.token(&place, &self.source, &self.clients, findings).await
            }
            Origin::MetadataServer(server) => server.token(&self.clients.metadata, findings).await,
            Origin::Nowhere => Err(CredentialsError::NotFound.into()),
        }
    }
}

#[async_trait]
impl Login<GcpCredential> for GoogleLogin {
    async fn log_in(&self, findings: &Findings) -> std::result::Result<Issued<GcpCredential>, LoginError> {
        let token = self.token(findings).await?;
        Ok(Issued { credential: GcpCredential { bearer: token.text }, lifetime: token.lifetime })
    }
}
