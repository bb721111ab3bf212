//! Where a store's credentials come from. No other part of `store` reads the process's environment.
//!
//! `aws`, `google` and `azure` each know their cloud's ways of logging in. `cache` decides when to log in again.

mod aws;
mod azure;
mod cache;
mod error;
mod files;
mod findings;
mod google;
mod principal;
mod source;
mod token;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use object_store::aws::AwsCredential;
use object_store::azure::AzureCredential;
use object_store::gcp::GcpCredential;

pub use azure::AzureAccess;
use cache::CredentialCache;
pub use error::CredentialsError;
use findings::Findings;
pub use findings::Identity;
pub use google::GoogleAccess;
pub use principal::Principal;
use source::CredentialSource;

use super::location::Provider;
use super::settings::AddressingStyle;

pub type AwsCredentials = CredentialCache<AwsCredential>;
pub type GoogleCredentials = CredentialCache<GcpCredential>;
pub type AzureCredentials = CredentialCache<AzureCredential>;

/// Says where one store finds its credentials, and whose rights they carry.
///
/// - It holds no login. Each store builds a provider and a cache of its own from it, and notes here what it found.
/// - Its principal is `Principal::NODE` only if it is the mount's own settings, unchanged.
/// - Its `Debug` text holds no secret.
#[derive(Clone, Debug)]
pub struct Credentials {
    source: CredentialSource,
    is_anonymous: bool,
    principal: Principal,
    findings: Findings,
}

/// The region and the endpoint that come with a set of credentials.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct ServerDefaults {
    pub region: Option<String>,
    pub endpoint: Option<String>,
    pub addressing_style: Option<AddressingStyle>,
}

/// A file of further certificates to trust.
pub struct CaBundle {
    pub path: PathBuf,
    /// If not, `AWS_CA_BUNDLE` names it.
    is_from_profile: bool,
}

impl fmt::Display for CaBundle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let setting = if self.is_from_profile { "the profile's ca_bundle" } else { "AWS_CA_BUNDLE" };
        write!(formatter, "{setting} {:?}", self.path)
    }
}

impl Credentials {
    fn new(source: CredentialSource, is_anonymous: bool, principal: Principal) -> Self {
        Self { source, is_anonymous, principal, findings: Findings::default() }
    }

    /// The mount's own settings, which use the process's environment and each cloud's default chain.
    pub fn of_node(profile: Option<String>, is_anonymous: bool) -> Self {
        Self::new(CredentialSource::of_process(profile), is_anonymous, Principal::NODE)
    }

    /// Like `of_node`, for a source whose settings differ from the mount's.
    pub fn of_source(profile: Option<String>, is_anonymous: bool) -> Self {
        let principal = Principal::of_profile(profile.as_deref(), is_anonymous);
        Self::new(CredentialSource::of_process(profile), is_anonymous, principal)
    }

    /// Credentials from these variables alone, such as those of a tenant's Kubernetes Secret.
    ///
    /// Nothing comes from the process's environment, which includes its proxy and `AWS_CA_BUNDLE`, from its home
    /// folder, or from a metadata service. Variables that name a file, a profile, a program or a managed identity
    /// are ignored, since through them a tenant could borrow the node's rights. So is a Google key of any kind but a
    /// service account's.
    #[cfg_attr(not(test), expect(dead_code, reason = "no command gives a volume variables of its own yet"))]
    pub fn from_variables(variables: BTreeMap<String, String>, is_anonymous: bool) -> Self {
        let principal = Principal::of_variables(&variables, is_anonymous);
        Self::new(CredentialSource::Given(variables), is_anonymous, principal)
    }

    /// Has relative paths in the process's variables start from `folder`.
    pub fn with_working_folder(mut self, folder: &Path) -> Self {
        if let CredentialSource::Process { working_folder, .. } = &mut self.source {
            *working_folder = folder.to_owned();
        }
        self
    }

    /// Whether the two log in the same way at a provider, or at the Hub for `None`. Only S3 has profiles.
    pub(super) fn log_in_alike(&self, other: &Self, provider: Option<Provider>) -> bool {
        let is_same_profile = provider != Some(Provider::S3) || self.source.profile() == other.source.profile();
        is_same_profile && self.is_anonymous == other.is_anonymous && self.principal == other.principal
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
        self.source.is_process()
    }

    /// The process's environment variable, or the given one. The value is trimmed, and an empty one counts as unset.
    pub(super) fn variable(&self, name: &str) -> Option<String> {
        self.source.variable(name)
    }

    /// A profile's counts once `server_defaults` has read the profile.
    pub(super) fn ca_bundle(&self) -> Option<CaBundle> {
        match self.source.path_in("AWS_CA_BUNDLE") {
            Some(path) => Some(CaBundle { path, is_from_profile: false }),
            None => self.findings.profile_ca_bundle().map(|path| CaBundle { path, is_from_profile: true }),
        }
    }

    /// An endpoint from here becomes part of the store's identity. Given variables must pass theirs this way, or a
    /// server of a tenant's own could stand in for another's bucket in the cache.
    pub(super) async fn server_defaults(&self, provider: Provider) -> ServerDefaults {
        let endpoint = match provider {
            Provider::S3 => return Box::pin(aws::server_defaults(&self.source, &self.findings)).await,
            // Their backends find the endpoint, and stored identities were made without this step.
            _ if self.source.is_process() => None,
            Provider::Gcs => self.variable(google::ENDPOINT),
            Provider::Azure => self.source.value_of(azure::ENDPOINT),
        };
        ServerDefaults { endpoint, ..ServerDefaults::default() }
    }

    /// The region of the EC2 instance that this runs on. Elsewhere it sends no request.
    pub(super) async fn instance_region(&self) -> Option<String> {
        Box::pin(aws::instance_region(&self.source)).await
    }

    pub(super) fn aws_provider(&self, region: &str) -> AwsCredentials {
        AwsCredentials::new(aws::AwsLogin::new(self.source.clone(), region), &self.findings)
    }

    /// Says that an earlier mount has connected with these, so that no login with them counts as a first one.
    pub(super) fn record_proven(&self) {
        self.findings.record_proven();
    }

    pub(super) fn is_proven(&self) -> bool {
        self.findings.is_proven()
    }

    /// Who last tried to log in.
    pub(super) fn identity(&self) -> Option<Identity> {
        self.findings.identity()
    }

    /// What to tell a user for whom no credentials were found.
    pub(super) fn how_to_log_in(&self, provider: Provider) -> String {
        let profile = self.source.profile().map(str::to_owned).or_else(|| self.variable("AWS_PROFILE"));
        let text = match (provider, self.source.is_process(), profile) {
            (Provider::S3, true, Some(profile)) => return format!("check the profile {profile:?}"),
            (Provider::S3, true, None) => {
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, pass --profile, or run `aws login`"
            }
            (Provider::S3, false, _) => "check the volume's AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            (Provider::Gcs, true, _) => {
                "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`"
            }
            (Provider::Gcs, false, _) => "check the volume's GOOGLE_SERVICE_ACCOUNT_KEY or GOOGLE_BEARER_TOKEN",
            (Provider::Azure, true, _) => "set AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_KEY, or run `az login`",
            (Provider::Azure, false, _) => "check the volume's AZURE_STORAGE_ACCOUNT_NAME and its key or token",
        };
        text.to_owned()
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
