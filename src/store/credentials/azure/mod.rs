//! Azure credentials. `account` decides which account a source is in and which secrets are that account's, and
//! `login` decides which of them, or which identity, to use.

mod account;
mod connection_string;
mod entra;
mod login;
mod secrets;

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use object_store::azure::MicrosoftAzureBuilder;

use account::Account;
pub use account::ENDPOINT;
use login::AzureLogin;
use secrets::Secrets;

use super::AzureCredentials;
use super::source::Setting;
use crate::runtime::Blocking;
use crate::store::client::TokenClients;
use crate::store::error::Result;
use crate::store::settings::StoreSettings;

/// What it takes to send requests for one container.
pub struct AzureAccess {
    pub account: String,
    pub endpoint: String,
    pub credentials: Arc<AzureCredentials>,
    is_anonymous: bool,
    /// The user's own key for the blobs, in base64.
    pub encryption_key: Option<String>,
}

impl AzureAccess {
    /// Sends no request.
    pub fn find(io: &Blocking, settings: &StoreSettings) -> Result<Self> {
        let credentials = &settings.credentials;
        let source = &credentials.source;
        let account = Account::find(settings, &Secrets::read(io, source))?;
        let encryption_key = source.first_of(&["AZURE_STORAGE_ENCRYPTION_KEY"]).filter(|_| account.is_default);
        let login = AzureLogin::new(account.clone(), source.clone(), TokenClients::new(io, credentials)?);
        Ok(Self {
            account: account.name,
            endpoint: account.endpoint,
            credentials: Arc::new(AzureCredentials::new(login, &credentials.findings)),
            is_anonymous: credentials.is_anonymous,
            encryption_key: encryption_key.map(checked_encryption_key).transpose()?,
        })
    }

    /// Tells accounts apart in a store's identity, where the settings have no endpoint.
    pub fn identity(io: &Blocking, settings: &StoreSettings) -> Result<String> {
        Ok(Account::find(settings, &Secrets::read(io, &settings.credentials.source))?.identity)
    }

    /// A builder that looks for no credentials of its own.
    pub fn builder(&self) -> MicrosoftAzureBuilder {
        let builder = MicrosoftAzureBuilder::new()
            .with_account(&self.account)
            .with_endpoint(self.endpoint.clone())
            .with_credentials(self.credentials.clone())
            .with_skip_signature(self.is_anonymous);
        match &self.encryption_key {
            Some(key) => builder.with_encryption_key(key),
            None => builder,
        }
    }
}

/// The builder's own message could quote a part of the key.
fn checked_encryption_key(key: Setting) -> Result<String> {
    let is_aes_256 = BASE64_STANDARD.decode(&key.value).is_ok_and(|bytes| bytes.len() == 32);
    if is_aes_256 { Ok(key.value) } else { Err(key.invalid().into()) }
}
