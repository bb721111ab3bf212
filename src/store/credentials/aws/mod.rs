//! AWS keys, found as the AWS CLI finds them.

mod profile;
mod server;

use async_trait::async_trait;
use aws_config::Region;
use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::Credentials as Keys;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError as ProviderError;
use aws_smithy_runtime_api::client::result::ConnectorError;
use object_store::aws::AwsCredential;

use profile::Profile;
pub use server::{instance_region, server_defaults};

use super::cache::{Issued, Lifetime, Login};
use super::error::{CredentialsError, LoginError};
use super::findings::Findings;
use super::fits_in_header;
use super::source::CredentialSource;
use crate::causes::{describe, find_cause};

/// AWS's own key ids have this length.
const LONGEST_SHOWN_KEY_ID: usize = 20;

/// Where keys can be.
#[derive(Clone, Copy)]
enum Place {
    Variables,
    Profile,
    WebIdentity,
    Container,
    Instance,
}

pub struct AwsLogin {
    source: CredentialSource,
    /// That of the services which issue keys.
    region: Region,
}

impl AwsLogin {
    pub fn new(source: CredentialSource, region: &str) -> Self {
        Self { source, region: Region::new(region.to_owned()) }
    }

    /// In the order in which they are tried.
    fn places(&self) -> &'static [Place] {
        match &self.source {
            CredentialSource::Given(_) => &[Place::Variables],
            // As in the CLI, a named profile wins over keys in the environment.
            CredentialSource::Process { profile: Some(_), .. } => &[Place::Profile],
            CredentialSource::Process { profile: None, .. } => {
                &[Place::Variables, Place::Profile, Place::WebIdentity, Place::Container, Place::Instance]
            }
        }
    }

    /// `None` if the place has no keys, so that the next one is tried. A provider is built anew each time, because it
    /// keeps the files that it has parsed.
    async fn keys_in(&self, place: Place, findings: &Findings) -> Result<Option<Keys>, LoginError> {
        let config = ProviderConfig::without_region().with_region(Some(self.region.clone()));
        let provider: Box<dyn ProvideCredentials> = match place {
            Place::Variables => {
                findings.record_identity("AWS_ACCESS_KEY_ID", "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
                if !self.source.is_process() {
                    return Ok(self.given_keys());
                }
                Box::new(EnvironmentVariableCredentialsProvider::new())
            }
            Place::Profile => {
                let profile = Profile::read(&self.source).await;
                findings.record_identity(format!("the profile {:?}", profile.name), profile.remedy());
                if let Some(reason) = profile.syntax_error() {
                    return Err(LoginError::Refused(reason));
                }
                let provider = ProfileFileCredentialsProvider::builder().configure(&config);
                Box::new(provider.profile_files(profile.files).profile_name(profile.name).build())
            }
            Place::WebIdentity => {
                let role = self.source.variable("AWS_ROLE_ARN").unwrap_or_default();
                findings.record_identity(
                    format!("the role {role} in AWS_ROLE_ARN"),
                    "check AWS_WEB_IDENTITY_TOKEN_FILE, and that the role trusts that token's issuer",
                );
                Box::new(WebIdentityTokenCredentialsProvider::builder().configure(&config).build())
            }
            Place::Container => {
                findings.record_identity("the container's role", "check the role of the task or the pod");
                Box::new(EcsCredentialsProvider::builder().configure(&config).build())
            }
            Place::Instance => {
                findings.record_identity("the instance's role", "check the role that is attached to the instance");
                Box::new(ImdsCredentialsProvider::builder().configure(&config).build())
            }
        };
        match provider.provide_credentials().await {
            Ok(keys) => Ok(Some(keys)),
            Err(error) if self.is_outage(&error, findings).await => Err(LoginError::Unreachable(reason_for(&error))),
            Err(ProviderError::CredentialsNotLoaded(_)) => Ok(None),
            Err(error) => Err(LoginError::Refused(reason_for(&error))),
        }
    }

    /// Whether the service that issues the keys has not answered. The SDK takes a silent metadata service for a machine
    /// that has none, which it is unless this is an instance on which the settings have worked.
    async fn is_outage(&self, error: &ProviderError, findings: &Findings) -> bool {
        let is_unanswered = find_cause::<ConnectorError>(error).is_some();
        match error {
            ProviderError::CredentialsNotLoaded(_) => {
                is_unanswered && findings.is_proven() && server::has_metadata_service(&self.source).await
            }
            _ => is_unanswered,
        }
    }

    fn given_keys(&self) -> Option<Keys> {
        let key_id = self.source.variable("AWS_ACCESS_KEY_ID")?;
        let secret_key = self.source.variable("AWS_SECRET_ACCESS_KEY")?;
        Some(Keys::new(key_id, secret_key, self.source.variable("AWS_SESSION_TOKEN"), None, "given variables"))
    }
}

#[async_trait]
impl Login<AwsCredential> for AwsLogin {
    async fn log_in(&self, findings: &Findings) -> Result<Issued<AwsCredential>, LoginError> {
        for &place in self.places() {
            let Some(keys) = self.keys_in(place, findings).await? else { continue };
            let credential = for_signing(&keys)?;
            if let Some(origin) = findings.identity() {
                let name = format!("the key {} from {}", shown_key_id(&credential.key_id), origin.name);
                findings.record_identity(name, origin.remedy);
            }
            let lifetime = keys.expiry().map_or(Lifetime::UntilRotated, |expiry| Lifetime::Until(expiry.into()));
            return Ok(Issued { credential, lifetime });
        }
        Err(CredentialsError::NotFound.into())
    }
}

/// The SDK wraps the reason in layers that say only that there was an error.
fn reason_for(error: &ProviderError) -> String {
    describe(error).replace("an error occurred while loading credentials: ", "").replace("service error: ", "")
}

fn for_signing(keys: &Keys) -> Result<AwsCredential, CredentialsError> {
    let key_id = keys.access_key_id().trim();
    let token = keys.session_token().map(str::trim);
    if !fits_in_header(key_id) || !token.is_none_or(fits_in_header) {
        return Err(CredentialsError::Unprintable);
    }
    Ok(AwsCredential {
        key_id: key_id.to_owned(),
        secret_key: keys.secret_access_key().trim().to_owned(),
        token: token.map(str::to_owned),
    })
}

/// A long id may be the secret, put in the wrong variable.
fn shown_key_id(key_id: &str) -> String {
    if key_id.len() <= LONGEST_SHOWN_KEY_ID {
        return key_id.to_owned();
    }
    format!("{}...", key_id.chars().take(4).collect::<String>())
}
