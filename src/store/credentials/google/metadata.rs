//! The token of the machine's service account, from the metadata server of Compute Engine, GKE or Cloud Run.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::store::credentials::error::{CredentialsError, LoginError};
use crate::store::credentials::files::is_machine_made_by;
use crate::store::credentials::findings::Findings;
use crate::store::credentials::source::CredentialSource;
use crate::store::credentials::token::{Answer, Token};

const DEFAULT_HOST: &str = "metadata.google.internal";
const DEFAULT_ADDRESS: &str = "169.254.169.254";
const TOKEN_PATH: &str = "computeMetadata/v1/instance/service-accounts/default/token";

pub struct MetadataServer {
    /// Its name, and then its address for a machine whose resolver does not know the name.
    hosts: Vec<String>,
    is_named: bool,
    has_issued_token: AtomicBool,
}

impl MetadataServer {
    pub fn new(source: &CredentialSource) -> Self {
        let host = source.value_of(&["GCE_METADATA_HOST", "GCE_METADATA_ROOT"]);
        let address = source.variable("GCE_METADATA_IP");
        let is_named = host.is_some();
        let hosts = match host {
            // The default address may be another server than the one that was named.
            Some(host) => [host].into_iter().chain(address).collect(),
            None => vec![DEFAULT_HOST.to_owned(), address.unwrap_or_else(|| DEFAULT_ADDRESS.to_owned())],
        };
        Self { hosts, is_named, has_issued_token: false.into() }
    }

    pub async fn token(&self, client: &reqwest::Client, findings: &Findings) -> Result<Token, LoginError> {
        findings.record_identity(
            "the machine's service account",
            "check the service account of the machine or the pod and its scopes, or set GOOGLE_APPLICATION_CREDENTIALS",
        );
        let reason = match self.ask(client).await {
            Ok(token) => {
                self.has_issued_token.store(true, Relaxed);
                return Ok(token);
            }
            Err(LoginError::Unusable(error)) => return Err(error.into()),
            // A server that has worked is taken to be in an outage, whatever it says.
            Err(LoginError::Refused(reason)) if self.has_issued_token.load(Relaxed) => reason,
            Err(LoginError::Refused(reason)) if self.is_expected().await => return Err(LoginError::Refused(reason)),
            // Other clouds have a service of their own at the same address.
            Err(LoginError::Refused(_)) => return Err(not_on_google()),
            Err(LoginError::Unreachable(_)) if !self.is_expected().await => return Err(not_on_google()),
            Err(LoginError::Unreachable(reason) | LoginError::Unavailable(reason)) => reason,
        };
        Err(LoginError::Unavailable(reason))
    }

    async fn ask(&self, client: &reqwest::Client) -> Result<Token, LoginError> {
        let mut failure = not_on_google();
        for host in &self.hosts {
            let request = client.get(format!("http://{host}/{TOKEN_PATH}")).header("metadata-flavor", "Google");
            match Answer::to(request).await {
                Ok(answer) => return answer.into_token(),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// Whether there should be a server. Only then is one waited for.
    async fn is_expected(&self) -> bool {
        self.is_named || self.has_issued_token.load(Relaxed) || is_machine_made_by("google").await
    }
}

fn not_on_google() -> LoginError {
    CredentialsError::NoneAnswered("there is no key file, and no metadata server of Google's".into()).into()
}
