//! Azure credentials from given variables: a token, an account's key, a client's secret, or a shared access signature.

use object_store::azure::{AzureAccessKey, AzureConfigKey, MicrosoftAzureBuilder};

use super::ServerDefaults;
use super::variables::Variables;
use crate::store::error::CredentialsError;
use crate::store::settings::checked_endpoint;

// Each has the spellings that object_store takes from the environment.
const ACCOUNT: &[&str] = &["AZURE_STORAGE_ACCOUNT_NAME"];
const ENDPOINT: &[&str] = &["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"];
const TOKEN: &[&str] = &["AZURE_STORAGE_TOKEN"];
const KEY: &[&str] = &["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY"];
const SIGNATURE: &[&str] = &["AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"];
const CLIENT_ID: &[&str] = &["AZURE_CLIENT_ID", "AZURE_STORAGE_CLIENT_ID"];
const CLIENT_SECRET: &[&str] = &["AZURE_CLIENT_SECRET", "AZURE_STORAGE_CLIENT_SECRET"];
const TENANT_ID: &[&str] =
    &["AZURE_TENANT_ID", "AZURE_STORAGE_TENANT_ID", "AZURE_AUTHORITY_ID", "AZURE_STORAGE_AUTHORITY_ID"];
const AUTHORITY_HOST: &[&str] = &["AZURE_AUTHORITY_HOST", "AZURE_STORAGE_AUTHORITY_HOST"];

pub fn defaults_in(variables: &Variables) -> ServerDefaults {
    ServerDefaults { endpoint: variables.get(ENDPOINT).map(str::to_owned), ..ServerDefaults::default() }
}

/// The builder always gets one whole credential, chosen in object_store's order. With none, it would ask the metadata
/// service for the machine's identity.
pub fn builder(variables: &Variables, is_anonymous: bool) -> Result<MicrosoftAzureBuilder, CredentialsError> {
    let account = variables.get(ACCOUNT).ok_or(CredentialsError::NoAccount)?;
    // The name becomes part of a host name, and of the store's identity.
    if !account.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(invalid(ACCOUNT));
    }
    let builder = MicrosoftAzureBuilder::new().with_account(account);
    if is_anonymous {
        return Ok(builder.with_bearer_token_authorization(""));
    }
    if let Some(token) = variables.get_printable(TOKEN)? {
        return Ok(builder.with_bearer_token_authorization(token));
    }
    if let Some(key) = variables.get(KEY) {
        // The builder's own message would quote a part of the key.
        AzureAccessKey::try_new(key).map_err(|_| invalid(KEY))?;
        return Ok(builder.with_access_key(key));
    }
    if let Some(client_id) = variables.get(CLIENT_ID)
        && let Some(secret) = variables.get(CLIENT_SECRET)
        && let Some(tenant_id) = variables.get_printable(TENANT_ID)?
    {
        let builder = builder.with_client_secret_authorization(client_id, secret, tenant_id);
        let Some(host) = variables.get(AUTHORITY_HOST) else { return Ok(builder) };
        let host = checked_endpoint(host).map_err(|_| invalid(AUTHORITY_HOST))?;
        return Ok(builder.with_authority_host(host));
    }
    let signature = variables.get_printable(SIGNATURE)?.ok_or(CredentialsError::NotFound)?;
    Ok(builder.with_config(AzureConfigKey::SasKey, signature))
}

fn invalid(names: &[&'static str]) -> CredentialsError {
    CredentialsError::Invalid { variable: names[0] }
}

pub fn account_identity(builder: &MicrosoftAzureBuilder) -> String {
    let endpoint = builder.get_config_value(&AzureConfigKey::Endpoint).unwrap_or_default();
    let account = builder.get_config_value(&AzureConfigKey::AccountName).unwrap_or_default();
    format!("{endpoint}{account}")
}
