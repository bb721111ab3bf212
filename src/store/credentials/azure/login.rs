//! Chooses among the ways of logging in to one Azure account.

use std::sync::OnceLock;

use async_trait::async_trait;
use object_store::azure::{AzureAccessKey, AzureCredential, split_sas};

use super::account::Account;
use super::entra::{Application, Fabric, ManagedIdentity, token_of_cli};
use super::secrets::{Secret, SecretKind, SecretRank, Secrets, own_key_variable};
use crate::paths::printable;
use crate::runtime::Pool;
use crate::store::client::TokenClients;
use crate::store::credentials::cache::{Issued, Lifetime, Login};
use crate::store::credentials::error::{CredentialsError, LoginError};
use crate::store::credentials::findings::Findings;
use crate::store::credentials::source::{CredentialSource, Setting};
use crate::store::credentials::token::Token;

type Outcome = Result<Issued<AzureCredential>, LoginError>;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Secret(SecretRank),
    /// Any of the account's secrets, if it is of this kind or a connection string.
    SecretOfKind(SecretKind),
    Fabric,
    Token,
    WorkloadIdentity,
    ClientSecret,
    ManagedIdentity,
    Cli,
}

/// Those that take a setting, in the order in which they are tried. What object_store reads comes in its order, and
/// before what only the Azure CLI reads, so that a login that was set up for an earlier release still wins.
const CONFIGURED_METHODS: [Method; 7] = [
    Method::Secret(SecretRank::OwnVariable),
    Method::Fabric,
    Method::Token,
    Method::Secret(SecretRank::AccountKey),
    Method::WorkloadIdentity,
    Method::ClientSecret,
    Method::Secret(SecretRank::Signature),
];

pub struct AzureLogin {
    account: Account,
    source: CredentialSource,
    clients: TokenClients,
    /// The first method that works is kept, so that its outage does not turn the mount into somebody else.
    chosen: OnceLock<Method>,
}

impl AzureLogin {
    pub fn new(account: Account, source: CredentialSource, clients: TokenClients) -> Self {
        Self { account, source, clients, chosen: OnceLock::new() }
    }

    /// The one method to use, if there is no choice.
    fn required_method(&self) -> Result<Option<Method>, CredentialsError> {
        if let Some(method) = self.chosen.get() {
            return Ok(Some(*method));
        }
        let Some(setting) = self.source.first_of(&["AZURE_CREDENTIAL_TYPE"]) else { return Ok(None) };
        Ok(Some(match setting.value.as_str() {
            "auto" => return Ok(None),
            "bearer_token" => Method::Token,
            "access_key" => Method::SecretOfKind(SecretKind::Key),
            "sas_token" => Method::SecretOfKind(SecretKind::Signature),
            "workload_identity" => Method::WorkloadIdentity,
            "client_secret" => Method::ClientSecret,
            "managed_identity" => Method::ManagedIdentity,
            "azure_cli" => Method::Cli,
            _ => return Err(setting.invalid()),
        }))
    }

    /// `None` if the method is not set up, or is not open to given variables.
    async fn attempt(&self, method: Method, secrets: &[Secret], findings: &Findings) -> Option<Outcome> {
        let Self { source, clients, .. } = self;
        let outcome = match method {
            Method::Secret(rank) => self.use_secret(secrets.iter().find(|secret| secret.rank == rank)?, findings),
            Method::SecretOfKind(kind) => {
                let is_wanted = |secret: &&Secret| [kind, SecretKind::ConnectionString].contains(&secret.kind);
                self.use_secret(secrets.iter().find(is_wanted)?, findings)
            }
            Method::Fabric => bearer(Fabric::find(source)?.token(clients, findings).await),
            Method::Token => bearer(given_token(&source.first_of(&["AZURE_STORAGE_TOKEN"])?, findings)),
            Method::WorkloadIdentity => bearer(Application::with_token_file(source)?.token(clients, findings).await),
            Method::ClientSecret => bearer(Application::with_secret(source)?.token(clients, findings).await),
            Method::ManagedIdentity => {
                bearer(ManagedIdentity::find(source)?.token(self.chosen.get().is_some(), clients, findings).await)
            }
            Method::Cli if source.is_process() => bearer(token_of_cli(findings).await),
            Method::Cli => return None,
        };
        if outcome.is_ok() {
            self.chosen.get_or_init(|| method);
        }
        Some(outcome)
    }

    fn use_secret(&self, secret: &Secret, findings: &Findings) -> Outcome {
        let setting = &secret.setting;
        let (key, signature) = match secret.kind {
            SecretKind::Key => (Some(setting.value.clone()), None),
            SecretKind::Signature => (None, Some(setting.value.clone())),
            SecretKind::ConnectionString => {
                let parsed = secret.connection_string().ok_or_else(|| setting.invalid())?;
                (parsed.key, parsed.signature)
            }
        };
        let origin = format!("of the account {} from {}", self.account.name, setting.place);
        // The parsers' own messages would quote a part of the secret.
        let credential = if let Some(key) = key {
            findings.record_identity(format!("the key {origin}"), "check that it is one of the account's current keys");
            AzureCredential::AccessKey(AzureAccessKey::try_new(&key).map_err(|_| setting.invalid())?)
        } else {
            findings.record_identity(format!("the signature {origin}"), "check its permissions and its expiry");
            let pairs = signature.and_then(|signature| split_sas(&signature).ok());
            AzureCredential::SASToken(pairs.ok_or_else(|| setting.invalid())?)
        };
        Ok(Issued { credential, lifetime: Lifetime::UntilRotated })
    }

    /// Tries the identities that need no setting. The machine's comes first, as in Microsoft's libraries.
    async fn discover(&self, passed_over: Option<String>, findings: &Findings) -> Outcome {
        let mut notes = Vec::new();
        if let Some(place) = passed_over {
            let account = &self.account.name;
            let variable = own_key_variable(account);
            notes.push(format!("{place} is not set for the account {account}, whose own key goes in {variable}"));
        }
        for method in [Method::ManagedIdentity, Method::Cli] {
            let reason = match self.attempt(method, &[], findings).await {
                None => continue,
                Some(Err(LoginError::Refused(reason))) => reason,
                // Off Azure this is the usual case, and the details would only point at the network.
                Some(Err(LoginError::Unreachable(_))) => "there is none".to_owned(),
                Some(outcome) => return outcome,
            };
            let identity = findings.identity().map(|identity| identity.name).unwrap_or_default();
            notes.push(printable(&format!("{identity}: {reason}")));
        }
        if notes.is_empty() {
            return Err(CredentialsError::NotFound.into());
        }
        Err(CredentialsError::NoneAnswered(notes.join("; ")).into())
    }
}

#[async_trait]
impl Login<AzureCredential> for AzureLogin {
    async fn log_in(&self, findings: &Findings) -> Outcome {
        let all_secrets = Pool::Store.run(|io| Secrets::read(io, &self.source)).await;
        let mut secrets = all_secrets.of_account(&self.account.name);
        // A connection string may give only the endpoint, for use with an identity.
        secrets.retain(|secret| {
            secret.connection_string().is_none_or(|parsed| parsed.key.is_some() || parsed.signature.is_some())
        });
        if let Some(method) = self.required_method()? {
            return self.attempt(method, &secrets, findings).await.ok_or(CredentialsError::NotFound)?;
        }
        let cli = self.source.is_true("AZURE_USE_AZURE_CLI").then_some(Method::Cli);
        for method in CONFIGURED_METHODS.into_iter().chain(cli).chain([Method::Secret(SecretRank::OfCli)]) {
            if let Some(outcome) = self.attempt(method, &secrets, findings).await {
                return outcome;
            }
        }
        self.discover(all_secrets.place_of_another(&self.account.name), findings).await
    }
}

fn given_token(setting: &Setting, findings: &Findings) -> Result<Token, LoginError> {
    let place = &setting.place;
    findings.record_identity(format!("the token in {place}"), format!("check that {place} has not expired"));
    Token::new(setting.printable()?, Lifetime::UntilRotated)
}

fn bearer(token: Result<Token, LoginError>) -> Outcome {
    token.map(|token| Issued { credential: AzureCredential::BearerToken(token.text), lifetime: token.lifetime })
}
