//! Microsoft Entra identities. Their tokens are for Azure Storage as a whole, and not for one account.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use http::StatusCode;

use crate::store::client::TokenClients;
use crate::store::credentials::cache::Lifetime;
use crate::store::credentials::error::{CredentialsError, LoginError};
use crate::store::credentials::files::{is_machine_made_by, read_for_login};
use crate::store::credentials::findings::Findings;
use crate::store::credentials::source::{CredentialSource, Setting};
use crate::store::credentials::token::{Answer, Token};
use crate::store::settings::checked_endpoint;

const RESOURCE: &str = "https://storage.azure.com";
const SCOPE: &str = "https://storage.azure.com/.default";
const DEFAULT_AUTHORITY_HOST: &str = "https://login.microsoftonline.com";
const DEFAULT_IDENTITY_ENDPOINT: &str = "http://169.254.169.254/metadata/identity/oauth2/token";
const UNEXPECTED_SERVICE_TIMEOUT: Duration = Duration::from_secs(3);

const CLIENT_ID: &[&str] = &["AZURE_CLIENT_ID", "AZURE_STORAGE_CLIENT_ID"];
const CLIENT_SECRET: &[&str] = &["AZURE_CLIENT_SECRET", "AZURE_STORAGE_CLIENT_SECRET"];
const TENANT_ID: &[&str] =
    &["AZURE_TENANT_ID", "AZURE_STORAGE_TENANT_ID", "AZURE_AUTHORITY_ID", "AZURE_STORAGE_AUTHORITY_ID"];
const AUTHORITY_HOST: &[&str] = &["AZURE_AUTHORITY_HOST", "AZURE_STORAGE_AUTHORITY_HOST"];
const TOKEN_FILE: &str = "AZURE_FEDERATED_TOKEN_FILE";
const IDENTITY_ENDPOINT: &[&str] = &["IDENTITY_ENDPOINT", "AZURE_IDENTITY_ENDPOINT", "AZURE_MSI_ENDPOINT"];

/// An application that is registered with a tenant.
pub struct Application {
    client_id: String,
    tenant_id: Setting,
    authority_host: Option<Setting>,
    proof: Proof,
}

enum Proof {
    Secret(Setting),
    /// Kubernetes replaces this file as its token ages.
    TokenFile(Result<PathBuf, CredentialsError>),
}

impl Application {
    pub fn with_secret(source: &CredentialSource) -> Option<Self> {
        Self::new(source, Proof::Secret(source.first_of(CLIENT_SECRET)?))
    }

    pub fn with_token_file(source: &CredentialSource) -> Option<Self> {
        let setting = source.first_of(&[TOKEN_FILE]).filter(|_| source.is_process())?;
        Self::new(source, Proof::TokenFile(source.secret_file(&setting)))
    }

    fn new(source: &CredentialSource, proof: Proof) -> Option<Self> {
        Some(Self {
            client_id: source.value_of(CLIENT_ID)?,
            tenant_id: source.first_of(TENANT_ID)?,
            authority_host: source.first_of(AUTHORITY_HOST),
            proof,
        })
    }

    pub async fn token(&self, clients: &TokenClients, findings: &Findings) -> Result<Token, LoginError> {
        let client = format!("the client {} of the tenant {}", self.client_id, self.tenant_id.value);
        let mut form = vec![("grant_type", "client_credentials"), ("client_id", &self.client_id), ("scope", SCOPE)];
        let (field, secret) = match &self.proof {
            Proof::Secret(Setting { place, value }) => {
                let remedy = format!("check AZURE_CLIENT_ID and AZURE_TENANT_ID, and that {place} has not expired");
                findings.record_identity(format!("{client}, by {place}"), remedy);
                ("client_secret", value.clone())
            }
            Proof::TokenFile(path) => {
                let remedy = "check that the client has a federated credential for this workload";
                findings.record_identity(format!("{client}, by {TOKEN_FILE}"), remedy);
                form.push(("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"));
                ("client_assertion", read_for_login(&path.clone()?).await?)
            }
        };
        form.push((field, &secret));
        let answer = Answer::to(clients.remote.post(self.token_url()?).form(&form)).await?;
        answer.into_token().map_err(|error| error.without_secret(&secret))
    }

    fn token_url(&self) -> Result<String, CredentialsError> {
        let host = match &self.authority_host {
            Some(host) => checked_endpoint(&host.value).map_err(|_| host.invalid())?,
            None => DEFAULT_AUTHORITY_HOST.to_owned(),
        };
        Ok(format!("{host}/{}/oauth2/v2.0/token", self.tenant_id.printable()?))
    }
}

/// The identity of the virtual machine, or of the App Service or container that sets `IDENTITY_ENDPOINT`.
pub struct ManagedIdentity {
    named_endpoint: Option<String>,
    /// The query's parameter that picks one of several identities.
    choice: Option<(&'static str, String)>,
    header: Option<Setting>,
}

impl ManagedIdentity {
    pub fn find(source: &CredentialSource) -> Option<Self> {
        let choices = [("msi_res_id", &["AZURE_MSI_RESOURCE_ID"][..]), ("object_id", &["AZURE_OBJECT_ID"])];
        let mut choices = choices.into_iter().chain([("client_id", CLIENT_ID)]);
        source.is_process().then(|| Self {
            named_endpoint: source.value_of(IDENTITY_ENDPOINT),
            choice: choices.find_map(|(parameter, names)| Some((parameter, source.value_of(names)?))),
            header: source.first_of(&["IDENTITY_HEADER"]),
        })
    }

    /// `has_worked` says that the service is known to be Azure's.
    pub async fn token(
        &self,
        has_worked: bool,
        clients: &TokenClients,
        findings: &Findings,
    ) -> Result<Token, LoginError> {
        let name = match &self.choice {
            Some((_, id)) => format!("the managed identity {id}"),
            None => "the machine's managed identity".to_owned(),
        };
        findings
            .record_identity(name, "check that it is assigned to this machine; AZURE_CLIENT_ID picks among several");
        let endpoint = self.named_endpoint.as_deref().unwrap_or(DEFAULT_IDENTITY_ENDPOINT);
        let mut request = clients.metadata.get(endpoint).header("metadata", "true");
        request = request.query(&[("api-version", "2019-08-01"), ("resource", RESOURCE)]).query(self.choice.as_slice());
        if let Some(header) = &self.header {
            request = request.header("x-identity-header", header.printable()?);
        }
        let is_expected = has_worked || self.named_endpoint.is_some() || is_machine_made_by("microsoft").await;
        if !is_expected {
            // Whatever has this address here must not keep the Azure CLI's login from being tried.
            let answer = Answer::to(request.timeout(UNEXPECTED_SERVICE_TIMEOUT)).await;
            return answer.and_then(Answer::into_token).map_err(|error| match error {
                LoginError::Unavailable(reason) => LoginError::Unreachable(reason),
                error => error,
            });
        }
        let answer = Answer::to(request).await?;
        // Azure's service answers so while it is being updated.
        let is_updating = answer.status == StatusCode::NOT_FOUND;
        let secret = self.header.as_ref().map_or("", |header| &header.value);
        answer.into_token().map_err(|error| match error.without_secret(secret) {
            LoginError::Refused(reason) if is_updating => LoginError::Unavailable(reason),
            error => error,
        })
    }
}

/// The token service of a Microsoft Fabric notebook.
pub struct Fabric {
    url: String,
    workload_host: String,
    session_token: String,
    cluster: String,
}

impl Fabric {
    pub fn find(source: &CredentialSource) -> Option<Self> {
        Some(Self {
            url: source.variable("AZURE_FABRIC_TOKEN_SERVICE_URL").filter(|_| source.is_process())?,
            workload_host: source.variable("AZURE_FABRIC_WORKLOAD_HOST")?,
            session_token: source.variable("AZURE_FABRIC_SESSION_TOKEN")?,
            cluster: source.variable("AZURE_FABRIC_CLUSTER_IDENTIFIER")?,
        })
    }

    pub async fn token(&self, clients: &TokenClients, findings: &Findings) -> Result<Token, LoginError> {
        findings.record_identity("the Fabric session", "check the AZURE_FABRIC_* variables");
        let request = clients.remote.get(&self.url).query(&[("resource", RESOURCE)]);
        let request = request
            .header("x-ms-partner-token", &self.session_token)
            .header("x-ms-cluster-identifier", &self.cluster)
            .header("x-ms-workload-resource-moniker", &self.cluster)
            .header("x-ms-proxy-host", &self.workload_host);
        let body = Answer::to(request).await?.into_body().map_err(|error| error.without_secret(&self.session_token))?;
        Token::new(&String::from_utf8_lossy(&body), Lifetime::Short { expiry: None })
    }
}

/// The token of whoever has run `az login`.
pub async fn token_of_cli(findings: &Findings) -> Result<Token, LoginError> {
    findings.record_identity("the Azure CLI's login", "run `az login`");
    let mut command = tokio::process::Command::new("az");
    command.args(["account", "get-access-token", "--output", "json", "--scope", SCOPE]);
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await.map_err(|error| {
        LoginError::Refused(match error.kind() {
            ErrorKind::NotFound => "az is not installed".to_owned(),
            _ => format!("cannot run az: {error}"),
        })
    })?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let mut lines = complaint.lines().filter(|line| !line.is_empty() && !line.starts_with("WARNING"));
        let reason = lines.next().map(|line| line.trim_start_matches("ERROR: ").to_owned());
        return Err(LoginError::Refused(reason.unwrap_or_else(|| format!("az ended with {}", output.status))));
    }
    Token::parse(&output.stdout)
}
