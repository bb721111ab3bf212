//! The JSON that Google's credentials come in, and the login that each kind of it stands for.

use std::time::Duration;

use object_store::gcp::GoogleCloudStorageBuilder;
use serde_json::Value;

use super::library;
use crate::clock::Timestamp;
use crate::store::client::TokenClients;
use crate::store::credentials::cache::Lifetime;
use crate::store::credentials::error::LoginError;
use crate::store::credentials::findings::Findings;
use crate::store::credentials::source::CredentialSource;
use crate::store::credentials::token::{Answer, Token};
use crate::store::http::NoRequests;

const SERVICE_ACCOUNT: &str = "service_account";
const DEFAULT_TOKEN_URL: &str = "https://oauth2.googleapis.com/token";
const SIGNED_TOKEN_LASTS: Duration = Duration::from_secs(3600);
const SECRET_FIELDS: [&str; 3] = ["private_key", "client_secret", "refresh_token"];
const LOG_IN_AGAIN: &str = "run `gcloud auth application-default login`";

pub struct Key(Value);

impl Key {
    pub fn parse(text: &str) -> Result<Self, LoginError> {
        match serde_json::from_str(text) {
            Ok(Value::Object(fields)) => Ok(Self(fields.into())),
            Ok(_) => Err(LoginError::Refused("it is not a JSON object".into())),
            // An error of syntax has a position, and quotes nothing.
            Err(error) => Err(LoginError::Refused(format!("it is not JSON: {error}"))),
        }
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.0[name].as_str().map(str::trim).filter(|value| !value.is_empty())
    }

    fn required(&self, name: &str) -> Result<&str, LoginError> {
        self.field(name).ok_or_else(|| LoginError::Refused(format!("it has no {name}")))
    }

    /// A key that was written for an emulator may have no type.
    fn kind(&self) -> &str {
        self.field("type").unwrap_or(SERVICE_ACCOUNT)
    }

    pub fn is_service_account(&self) -> bool {
        self.kind() == SERVICE_ACCOUNT
    }

    /// `place` says where the key came from.
    pub async fn token(
        &self,
        place: &str,
        source: &CredentialSource,
        clients: &TokenClients,
        findings: &Findings,
    ) -> Result<Token, LoginError> {
        let (name, remedy) = self.identity();
        findings.record_identity(format!("{name} from {place}"), remedy);
        let outcome = match self.kind() {
            SERVICE_ACCOUNT => self.sign_token().await,
            "authorized_user" => self.refresh_token(&clients.remote).await,
            kind => library::token(kind, self.0.clone(), source).await,
        };
        outcome.map_err(|error| self.secrets().fold(error, LoginError::without_secret))
    }

    fn secrets(&self) -> impl Iterator<Item = &str> {
        let keys = [&self.0, &self.0["source_credentials"]];
        keys.into_iter().flat_map(|key| SECRET_FIELDS.into_iter().filter_map(|field| key[field].as_str()))
    }

    /// Its name, and what to do if its login is refused.
    fn identity(&self) -> (String, &'static str) {
        let named = |what: &str, name: Option<&str>| match name {
            Some(name) => format!("the {what} {name}"),
            None => format!("the {what}"),
        };
        let impersonated = self.field("service_account_impersonation_url").and_then(|url| {
            let (_, account) = url.rsplit_once("/serviceAccounts/")?;
            account.split(':').next()
        });
        match self.kind() {
            SERVICE_ACCOUNT => {
                (named("service account", self.field("client_email")), "check that its key is whole and still enabled")
            }
            "authorized_user" | "external_account_authorized_user" => {
                (named("user login", self.field("account")), LOG_IN_AGAIN)
            }
            "impersonated_service_account" => (
                named("impersonated service account", impersonated),
                "check that its source is logged in, and has roles/iam.serviceAccountTokenCreator on it",
            ),
            "external_account" => (
                named("federated identity", impersonated.or(self.field("audience"))),
                "check its credential_source, and that the pool's provider accepts that token",
            ),
            _ => ("the credentials".to_owned(), LOG_IN_AGAIN),
        }
    }

    /// A service account signs its own token, with no request.
    async fn sign_token(&self) -> Result<Token, LoginError> {
        if self.0["disable_oauth"] != true {
            self.required("client_email")?;
            self.required("private_key")?;
        }
        // The signer's own message may quote the key.
        let unusable = |_| LoginError::Refused("its private_key or private_key_id cannot be used".into());
        let builder = GoogleCloudStorageBuilder::new().with_bucket_name("unused").with_http_connector(NoRequests);
        let signer = builder.with_service_account_key(self.0.to_string()).build().map_err(unusable)?;
        let expiry = Timestamp::now().plus(SIGNED_TOKEN_LASTS);
        let credential = signer.credentials().get_credential().await.map_err(unusable)?;
        Token::new(&credential.bearer, Lifetime::Short { expiry: Some(expiry) })
    }

    /// Google's library could do this too, but its client would not trust the CA bundle.
    async fn refresh_token(&self, client: &reqwest::Client) -> Result<Token, LoginError> {
        let form = [
            ("grant_type", "refresh_token"),
            ("client_id", self.required("client_id")?),
            ("client_secret", self.required("client_secret")?),
            ("refresh_token", self.required("refresh_token")?),
        ];
        let request = client.post(self.field("token_uri").unwrap_or(DEFAULT_TOKEN_URL)).form(&form);
        let token = Answer::to(request).await?.into_token()?;
        Ok(Token { lifetime: Lifetime::Short { expiry: token.lifetime.expiry() }, ..token })
    }
}
