//! Where a store's credentials come from. No other part of `store` reads the process's environment.

mod aws;
mod azure;
mod error;
mod google;
mod principal;
mod variables;

use std::collections::BTreeMap;
use std::path::PathBuf;

use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;

pub use aws::AwsCredentials;
pub use error::CredentialsError;
pub use principal::Principal;
use variables::Variables;

use super::error::Result;
use super::location::Provider;
use super::settings::AddressingStyle;

/// Says where one store finds its credentials, and whose rights they carry.
///
/// - It is a description only. Each store builds a provider and a cache of its own from it.
/// - Its principal is `Principal::NODE` only if it is the mount's own settings, unchanged.
/// - Its `Debug` text holds no secret.
#[derive(Clone, Debug)]
pub struct Credentials {
    source: CredentialSource,
    is_anonymous: bool,
    principal: Principal,
}

#[derive(Clone, Debug)]
enum CredentialSource {
    /// Wherever each cloud's own tools look: variables, the home folder, and then the machine's metadata service.
    /// `profile` names an AWS profile.
    Process { profile: Option<String> },
    /// These variables, and nothing else.
    Given(Variables),
}

/// The region and the endpoint that come with a set of credentials.
#[derive(Default)]
pub struct ServerDefaults {
    pub region: Option<String>,
    pub endpoint: Option<String>,
    pub addressing_style: Option<AddressingStyle>,
}

impl Credentials {
    /// The mount's own settings, which use the process's environment and each cloud's default chain.
    pub fn of_node(profile: Option<String>, is_anonymous: bool) -> Self {
        Self { source: CredentialSource::Process { profile }, is_anonymous, principal: Principal::NODE }
    }

    /// Like `of_node`, for a source whose settings differ from the mount's.
    pub fn of_source(profile: Option<String>, is_anonymous: bool) -> Self {
        let principal = Principal::of_profile(profile.as_deref(), is_anonymous);
        Self { source: CredentialSource::Process { profile }, is_anonymous, principal }
    }

    /// Credentials from these variables alone, such as those of a tenant's Kubernetes Secret.
    ///
    /// Nothing comes from the process's environment, which includes its proxy and `AWS_CA_BUNDLE`, from its home
    /// folder, or from a metadata service. Variables that name a file, a profile, a program or a managed identity
    /// are ignored, since through them a tenant could borrow the node's rights. `aws.rs`, `google.rs` and `azure.rs`
    /// each list the variables that count.
    #[cfg_attr(not(test), expect(dead_code, reason = "no command gives a volume variables of its own yet"))]
    pub fn from_variables(variables: BTreeMap<String, String>, is_anonymous: bool) -> Self {
        let principal = Principal::of_variables(&variables, is_anonymous);
        Self { source: CredentialSource::Given(Variables::new(variables)), is_anonymous, principal }
    }

    pub fn principal(&self) -> Principal {
        self.principal
    }

    /// Whether requests go unsigned.
    pub(super) fn is_anonymous(&self) -> bool {
        self.is_anonymous
    }

    /// Whether the libraries below may look at the process's environment, as they do for a proxy.
    pub(super) fn uses_environment(&self) -> bool {
        matches!(self.source, CredentialSource::Process { .. })
    }

    /// The process's environment variable, or the given one. The value is trimmed, and an empty one counts as unset.
    pub(super) fn variable(&self, name: &str) -> Option<String> {
        let value = match &self.source {
            CredentialSource::Process { .. } => std::env::var(name).ok()?,
            CredentialSource::Given(variables) => variables.get(&[name])?.to_owned(),
        };
        Some(value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// A file of further certificates to trust.
    pub(super) fn ca_bundle_path(&self) -> Option<PathBuf> {
        if !self.uses_environment() {
            return None;
        }
        std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()).map(PathBuf::from)
    }

    /// An endpoint from here becomes part of the store's identity. Given variables must pass theirs this way, or a
    /// server of a tenant's own could stand in for another's bucket in the cache.
    pub(super) async fn server_defaults(&self, provider: Provider) -> ServerDefaults {
        match (&self.source, provider) {
            (CredentialSource::Process { profile }, Provider::S3) => {
                Box::pin(aws::defaults_of_process(profile.as_deref())).await
            }
            // Their builders find the endpoint, and stored identities were made without this step.
            (CredentialSource::Process { .. }, Provider::Gcs | Provider::Azure) => ServerDefaults::default(),
            (CredentialSource::Given(variables), Provider::S3) => aws::defaults_in(variables),
            (CredentialSource::Given(variables), Provider::Gcs) => google::defaults_in(variables),
            (CredentialSource::Given(variables), Provider::Azure) => azure::defaults_in(variables),
        }
    }

    pub(super) fn aws_provider(&self, region: &str) -> AwsCredentials {
        AwsCredentials::new(self.source.clone(), region.to_owned())
    }

    pub(super) fn google_builder(&self) -> Result<GoogleCloudStorageBuilder> {
        let builder = match &self.source {
            CredentialSource::Process { .. } => GoogleCloudStorageBuilder::from_env(),
            CredentialSource::Given(variables) => google::builder(variables, self.is_anonymous)?,
        };
        Ok(builder.with_skip_signature(self.is_anonymous))
    }

    /// What to report when a builder from `google_builder` fails to build.
    pub(super) fn google_build_error(&self, error: object_store::Error) -> super::StoreError {
        match self.source {
            CredentialSource::Process { .. } => error.into(),
            // The parser's own message may quote the key.
            CredentialSource::Given(_) => google::invalid_key().into(),
        }
    }

    pub(super) fn azure_builder(&self) -> Result<MicrosoftAzureBuilder> {
        let builder = match &self.source {
            CredentialSource::Process { .. } => MicrosoftAzureBuilder::from_env(),
            CredentialSource::Given(variables) => azure::builder(variables, self.is_anonymous)?,
        };
        Ok(builder.with_skip_signature(self.is_anonymous))
    }

    /// Tells Azure accounts apart where the settings have no endpoint.
    pub(super) fn azure_account_identity(&self) -> String {
        self.azure_builder().map(|builder| azure::account_identity(&builder)).unwrap_or_default()
    }

    /// The settings to name to a user whose credentials do not work.
    pub(super) fn what_to_check(&self, provider: Provider) -> String {
        use CredentialSource::{Given, Process};
        match (provider, &self.source) {
            (Provider::S3, Process { profile: Some(profile) }) => format!("profile {profile:?}"),
            (Provider::S3, Process { .. }) => "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or --profile".into(),
            (Provider::S3, Given(_)) => "the volume's AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY".into(),
            (Provider::Gcs, Process { .. }) => "GOOGLE_APPLICATION_CREDENTIALS".into(),
            (Provider::Gcs, Given(_)) => "the volume's GOOGLE_SERVICE_ACCOUNT_KEY or GOOGLE_BEARER_TOKEN".into(),
            (Provider::Azure, Process { .. }) => "AZURE_STORAGE_ACCOUNT_NAME and its key or token".into(),
            (Provider::Azure, Given(_)) => "the volume's AZURE_STORAGE_ACCOUNT_NAME and its key or token".into(),
        }
    }
}

/// Whether a value can go into a header. object_store's signers panic on one that cannot.
fn fits_in_header(value: &str) -> bool {
    value.bytes().all(|byte| byte.is_ascii_graphic())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_text_names_the_variables_and_hides_their_values() {
        let variables = BTreeMap::from([("AWS_SECRET_ACCESS_KEY".to_owned(), "hunter2".to_owned())]);
        let credentials = Credentials::from_variables(variables, false);
        let text = format!("{credentials:?} {:?}", credentials.aws_provider("us-east-1"));
        assert!(text.contains("AWS_SECRET_ACCESS_KEY"), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
}
