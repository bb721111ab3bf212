//! Keys, signatures and connection strings, each with the account that it belongs to.

use super::connection_string::ConnectionString;
use crate::runtime::Blocking;
use crate::store::credentials::error::CredentialsError;
use crate::store::credentials::files::{read_text, value_in};
use crate::store::credentials::source::{CredentialSource, Setting};

/// object_store's name for the account's variable. Its names for the key and the signature go with it.
const ACCOUNT_NAME: &str = "AZURE_STORAGE_ACCOUNT_NAME";
const ACCOUNT_KEY: &[&str] = &["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY"];
const SIGNATURES: &[&str] = &[SIGNATURE, "AZURE_STORAGE_SAS_KEY"];

// The Azure CLI's names. The last three also exist with an account's name at their end.
const ACCOUNT: &str = "AZURE_STORAGE_ACCOUNT";
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
const KEY: &str = "AZURE_STORAGE_KEY";
const SIGNATURE: &str = "AZURE_STORAGE_SAS_TOKEN";

#[derive(Clone, Copy, PartialEq)]
pub enum SecretKind {
    Key,
    Signature,
    ConnectionString,
}

/// Secrets are tried in this order. `login` puts the identities between them.
#[derive(Clone, Copy, PartialEq)]
pub enum SecretRank {
    /// In a variable that ends with the account's name.
    OwnVariable,
    AccountKey,
    Signature,
    /// Where only the Azure CLI looks.
    OfCli,
}

pub struct Secret {
    pub kind: SecretKind,
    pub rank: SecretRank,
    pub setting: Setting,
    /// A secret with no owner is never used: a mount may name several accounts, and it could be any one's.
    owner: Option<String>,
}

impl Secret {
    /// A connection string that names an account belongs to that one, whatever is named beside it.
    fn new(kind: SecretKind, rank: SecretRank, setting: Setting, named_beside: Option<String>) -> Self {
        let mut secret = Self { kind, rank, setting, owner: None };
        secret.owner = secret.connection_string().and_then(|parsed| parsed.account).or(named_beside);
        secret
    }

    pub fn connection_string(&self) -> Option<ConnectionString> {
        (self.kind == SecretKind::ConnectionString).then(|| ConnectionString::parse(&self.setting.value))?
    }

    fn belongs_to(&self, account: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.eq_ignore_ascii_case(account))
    }
}

/// The variables, and the Azure CLI's config file as it was when it was read.
pub struct Secrets<'a> {
    source: &'a CredentialSource,
    config: String,
}

impl<'a> Secrets<'a> {
    pub fn read(io: &Blocking, source: &'a CredentialSource) -> Self {
        let folder = source.path_in("AZURE_CONFIG_DIR").or_else(|| source.path_in_home(".azure"));
        let config = folder.and_then(|folder| read_text(io, &folder.join("config")).ok());
        Self { source, config: config.unwrap_or_default() }
    }

    /// The account of a source whose URL names none.
    pub fn default_account(&self) -> Result<Option<Setting>, CredentialsError> {
        if let Some(name) = self.source.first_of(&[ACCOUNT_NAME]) {
            return Ok(Some(name));
        }
        let in_variables = (self.source.first_of(&[CONNECTION_STRING]), self.source.first_of(&[ACCOUNT]));
        let in_config = (self.in_config("connection_string"), self.in_config("account"));
        for (connection_string, name) in [in_variables, in_config] {
            if let Some(setting) = connection_string {
                let parsed = ConnectionString::parse(&setting.value).ok_or_else(|| setting.invalid())?;
                if let Some(value) = parsed.account {
                    return Ok(Some(Setting { place: setting.place, value }));
                }
            }
            if name.is_some() {
                return Ok(name);
            }
        }
        Ok(None)
    }

    /// Those that belong to the account, in the order of their ranks.
    pub fn of_account(&self, account: &str) -> Vec<Secret> {
        self.all(account).into_iter().filter(|secret| secret.belongs_to(account)).collect()
    }

    /// The place of a secret that is passed over, for the user who expected it to be used.
    pub fn place_of_another(&self, account: &str) -> Option<String> {
        self.all(account).into_iter().find(|secret| !secret.belongs_to(account)).map(|secret| secret.setting.place)
    }

    fn all(&self, account: &str) -> Vec<Secret> {
        use SecretKind::{ConnectionString, Key, Signature};
        let source = self.source;
        let own = |name: &str| source.first_of(&[&own_variable(name, account)]);
        let this_account = Some(account.to_owned());
        let of_library = source.value_of(&[ACCOUNT_NAME, ACCOUNT]);
        let of_cli = source.value_of(&[ACCOUNT, ACCOUNT_NAME]);
        let of_config = self.in_config("account").map(|setting| setting.value);
        let places = [
            (ConnectionString, SecretRank::OwnVariable, own(CONNECTION_STRING), &this_account),
            (Key, SecretRank::OwnVariable, own(KEY), &this_account),
            (Signature, SecretRank::OwnVariable, own(SIGNATURE), &this_account),
            (Key, SecretRank::AccountKey, source.first_of(ACCOUNT_KEY), &of_library),
            (Signature, SecretRank::Signature, source.first_of(SIGNATURES), &of_library),
            (ConnectionString, SecretRank::OfCli, source.first_of(&[CONNECTION_STRING]), &of_cli),
            (Key, SecretRank::OfCli, source.first_of(&[KEY]), &of_cli),
            (ConnectionString, SecretRank::OfCli, self.in_config("connection_string"), &of_config),
            (Key, SecretRank::OfCli, self.in_config("key"), &of_config),
            (Signature, SecretRank::OfCli, self.in_config("sas_token"), &of_config),
        ];
        let places = places.into_iter();
        places
            .filter_map(|(kind, rank, setting, owner)| Some(Secret::new(kind, rank, setting?, owner.clone())))
            .collect()
    }

    fn in_config(&self, key: &str) -> Option<Setting> {
        let after_heading = self.config.lines().map(str::trim).skip_while(|line| *line != "[storage]").skip(1);
        let value = value_in(after_heading.take_while(|line| !line.starts_with('[')), key)?;
        Some(Setting { place: format!("storage.{key} of the Azure CLI's config"), value: value.to_owned() })
    }
}

/// The variable for one account's own key.
pub fn own_key_variable(account: &str) -> String {
    own_variable(KEY, account)
}

fn own_variable(name: &str, account: &str) -> String {
    format!("{name}_{}", account.to_ascii_uppercase())
}
