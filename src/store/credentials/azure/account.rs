//! Which storage account a source is in, where that is served, and what stands for it in the store's identity.

use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};

use super::connection_string::{PUBLIC_DOMAIN, account_of_endpoint};
use super::secrets::{Secret, Secrets};
use crate::store::credentials::error::CredentialsError;
use crate::store::credentials::source::{CredentialSource, Setting};
use crate::store::error::Result;
use crate::store::location::AzureAccount;
use crate::store::settings::{StoreSettings, checked_endpoint};

pub const ENDPOINT: &[&str] = &["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"];

#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub endpoint: String,
    /// Stands for the account in the store's identity, where the settings have no endpoint.
    pub identity: String,
    /// Whether settings that name no account are meant for it.
    pub is_default: bool,
}

impl Account {
    pub fn find(settings: &StoreSettings, secrets: &Secrets<'_>) -> Result<Self> {
        let source = &settings.credentials.source;
        let in_url = settings.location.azure_account();
        let (name, is_default) = name_of(in_url, secrets)?;
        let public_endpoint = format!("https://{}.blob.{PUBLIC_DOMAIN}", name.to_ascii_lowercase());
        let account = |endpoint: &str, identity: String| {
            Ok(Self { name: name.clone(), endpoint: checked_endpoint(endpoint)?, identity, is_default })
        };
        let of_another = |endpoint: &str| {
            let other = account_of_endpoint(endpoint).filter(|other| !other.eq_ignore_ascii_case(&name));
            other.filter(|_| in_url.is_some())
        };

        if let Some(endpoint) = &settings.endpoint {
            if let Some(of_endpoint) = of_another(endpoint) {
                return Err(CredentialsError::OtherAccount { of_endpoint, of_source: name }.into());
            }
            return account(endpoint, endpoint.clone());
        }
        let released = released_identity(source, &name);
        if let Some(endpoint) = source.value_of(ENDPOINT)
            && is_default
            && of_another(&endpoint).is_none()
        {
            return account(&endpoint, released.unwrap_or_else(|| format!("{endpoint}{name}")));
        }
        if let Some(endpoint) = in_url.map(AzureAccount::endpoint)
            && !endpoint.eq_ignore_ascii_case(&public_endpoint)
        {
            return account(&endpoint, endpoint.clone());
        }
        let Some(endpoint) = endpoint_in_connection_string(&secrets.of_account(&name))? else {
            return account(&public_endpoint, name.clone());
        };
        let identity = if endpoint == public_endpoint { name.clone() } else { endpoint.clone() };
        account(&endpoint, identity)
    }
}

/// The account's name, and whether it is the default one. Where there is no default, any account is.
fn name_of(in_url: Option<&AzureAccount>, secrets: &Secrets<'_>) -> Result<(String, bool)> {
    let Some(in_url) = in_url else {
        let default = secrets.default_account()?.ok_or(CredentialsError::NoAccount)?;
        return Ok((checked_name(&default)?, true));
    };
    Ok(match secrets.default_account().ok().flatten() {
        Some(default) if default.value.eq_ignore_ascii_case(&in_url.name) => (default.value, true),
        default => (in_url.name.to_ascii_lowercase(), default.is_none()),
    })
}

/// The name becomes part of a host name, and of the store's identity.
fn checked_name(name: &Setting) -> std::result::Result<String, CredentialsError> {
    let is_valid = name.value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_valid { Ok(name.value.clone()) } else { Err(name.invalid()) }
}

/// A connection string says where its account is only if it is the account's first secret.
fn endpoint_in_connection_string(secrets: &[Secret]) -> Result<Option<String>> {
    let Some(secret) = secrets.first() else { return Ok(None) };
    let Some(endpoint) = secret.connection_string().and_then(|parsed| parsed.endpoint) else { return Ok(None) };
    let endpoint = checked_endpoint(&endpoint).map_err(|_| secret.setting.invalid())?;
    Ok(Some(endpoint))
}

/// What caches and journals already hold for this account: object_store's two variables, exactly as they are written.
fn released_identity(source: &CredentialSource, name: &str) -> Option<String> {
    let builder = source.is_process().then(MicrosoftAzureBuilder::from_env)?;
    let account = builder.get_config_value(&AzureConfigKey::AccountName).filter(|account| account.trim() == name)?;
    let endpoint = builder.get_config_value(&AzureConfigKey::Endpoint).unwrap_or_default();
    Some(format!("{endpoint}{account}"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::runtime::Blocking;
    use crate::store::{Credentials, PutOptions};

    /// The endpoint and the identity. No request is sent.
    fn found(url: &str, variables: &[(&str, &str)]) -> [String; 2] {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        let settings = StoreSettings {
            location: url.parse().unwrap(),
            endpoint: None,
            region: None,
            addressing_style: None,
            requester_pays: false,
            credentials: Credentials::from_variables(variables.collect(), false),
            identity: None,
            timeout: Duration::ZERO,
            put_options: PutOptions::default(),
            known_key: None,
            defaults: None,
        };
        let secrets = Secrets::read(Blocking::in_test(), &settings.credentials.source);
        let account = Account::find(&settings, &secrets).unwrap();
        [account.endpoint, account.identity]
    }

    #[test]
    fn an_account_is_the_same_however_it_is_named() {
        let lab = ["https://lab.blob.core.windows.net", "lab"];
        assert_eq!(found("az://data", &[("AZURE_STORAGE_ACCOUNT_NAME", "lab")]), lab);
        assert_eq!(found("az://data", &[("AZURE_STORAGE_ACCOUNT", "lab")]), lab);
        assert_eq!(found("az://data", &[("AZURE_STORAGE_CONNECTION_STRING", "AccountName=lab;AccountKey=a2V5")]), lab);
        assert_eq!(found("az://data@lab", &[]), lab);
        assert_eq!(found("abfss://data@lab.dfs.core.windows.net", &[("AZURE_STORAGE_ACCOUNT", "other")]), lab);
    }

    #[test]
    fn an_account_takes_no_other_accounts_endpoint() {
        let lab = ["https://lab.blob.core.windows.net", "lab"];
        let gateway = ("AZURE_STORAGE_ENDPOINT", "http://gateway");
        assert_eq!(found("az://data@lab", &[("AZURE_STORAGE_ACCOUNT", "other"), gateway]), lab);
        assert_eq!(found("az://data@lab", &[("AZURE_STORAGE_ENDPOINT", "https://other.blob.core.windows.net")]), lab);
        assert_eq!(found("az://data@lab", &[("AZURE_STORAGE_CONNECTION_STRING", "UseDevelopmentStorage=true")]), lab);
    }

    #[test]
    fn the_same_name_on_another_server_is_another_account() {
        let china = "https://lab.blob.core.chinacloudapi.cn";
        assert_eq!(found(&format!("{china}/data"), &[("AZURE_STORAGE_ACCOUNT_NAME", "lab")]), [china; 2]);
        let own = ("AZURE_STORAGE_CONNECTION_STRING", "AccountName=lab;AccountKey=a2V5;BlobEndpoint=http://own/");
        assert_eq!(found("az://data", &[("AZURE_STORAGE_ACCOUNT_NAME", "lab"), own]), ["http://own"; 2]);
    }
}
