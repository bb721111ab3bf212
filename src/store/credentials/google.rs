//! Google credentials from given variables: a service account's key, or a token.

use object_store::gcp::GoogleCloudStorageBuilder;

use super::ServerDefaults;
use super::variables::Variables;
use crate::store::error::CredentialsError;

/// It holds the key's JSON itself, not the name of a file.
const SERVICE_ACCOUNT_KEY: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
const TOKEN: &str = "GOOGLE_BEARER_TOKEN";
const ENDPOINT: &str = "GOOGLE_BASE_URL";

pub fn defaults_in(variables: &Variables) -> ServerDefaults {
    ServerDefaults { endpoint: variables.get(&[ENDPOINT]).map(str::to_owned), ..ServerDefaults::default() }
}

/// The builder always gets a key or a token. With neither, it would look in the home folder and then ask the
/// metadata service.
pub fn builder(variables: &Variables, is_anonymous: bool) -> Result<GoogleCloudStorageBuilder, CredentialsError> {
    let builder = GoogleCloudStorageBuilder::new();
    if is_anonymous {
        return Ok(builder.with_bearer_token(""));
    }
    if let Some(token) = variables.get_printable(&[TOKEN])? {
        return Ok(builder.with_bearer_token(token));
    }
    let key = variables.get(&[SERVICE_ACCOUNT_KEY]).ok_or(CredentialsError::NotFound)?;
    Ok(builder.with_service_account_key(key))
}

pub fn invalid_key() -> CredentialsError {
    CredentialsError::Invalid { variable: SERVICE_ACCOUNT_KEY }
}
