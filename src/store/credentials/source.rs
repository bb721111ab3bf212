//! The variables that one store's logins may read, and whether they may look any further.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use super::error::CredentialsError;
use super::fits_in_header;

/// A key or a token is longer than this, and a path hardly ever.
const LONGEST_PATH: usize = 512;

/// Its `Debug` text shows no variable's value.
#[derive(Clone)]
pub enum CredentialSource {
    /// Wherever each cloud's own tools look: variables, the home folder, and then the machine's metadata service.
    Process {
        /// An AWS profile.
        profile: Option<String>,
        /// Relative paths in variables start here. The daemon leaves this folder before it reads them.
        working_folder: PathBuf,
    },
    /// These variables, and nothing else.
    Given(BTreeMap<String, String>),
}

/// A value that may be a secret, with the name to show in its place.
#[derive(Clone)]
pub struct Setting {
    /// A variable, or an entry in a file.
    pub place: String,
    pub value: String,
}

impl Setting {
    pub fn invalid(&self) -> CredentialsError {
        CredentialsError::Invalid { place: self.place.clone() }
    }

    /// The value, if it can be sent in a header or a URL.
    pub fn printable(&self) -> Result<&str, CredentialsError> {
        if fits_in_header(&self.value) { Ok(&self.value) } else { Err(self.invalid()) }
    }
}

impl CredentialSource {
    pub fn of_process(profile: Option<String>) -> Self {
        Self::Process { profile, working_folder: PathBuf::new() }
    }

    /// Whether a login may use the process's files, programs and metadata services.
    pub fn is_process(&self) -> bool {
        matches!(self, Self::Process { .. })
    }

    /// The AWS profile that the mount's settings name.
    pub fn profile(&self) -> Option<&str> {
        match self {
            Self::Process { profile, .. } => profile.as_deref(),
            Self::Given(_) => None,
        }
    }

    /// An empty value counts as unset. The value is trimmed, because a secret that was made from a file often ends
    /// with a newline.
    pub fn variable(&self, name: &str) -> Option<String> {
        let value = match self {
            Self::Process { .. } => std::env::var(name).ok()?,
            Self::Given(variables) => variables.get(name)?.clone(),
        };
        let value = value.trim_start_matches('\u{feff}').trim();
        (!value.is_empty()).then(|| value.to_owned())
    }

    /// The first of these variables that is set.
    pub fn first_of(&self, names: &[&str]) -> Option<Setting> {
        names.iter().find_map(|name| Some(Setting { place: (*name).to_owned(), value: self.variable(name)? }))
    }

    pub fn value_of(&self, names: &[&str]) -> Option<String> {
        self.first_of(names).map(|setting| setting.value)
    }

    pub fn is_true(&self, name: &str) -> bool {
        let value = self.variable(name).unwrap_or_default().to_ascii_lowercase();
        matches!(value.as_str(), "1" | "true" | "on" | "yes" | "y")
    }

    /// The file or folder that a variable names.
    pub fn path_in(&self, name: &str) -> Option<PathBuf> {
        self.resolve(&self.variable(name)?)
    }

    pub fn path_in_home(&self, path: &str) -> Option<PathBuf> {
        self.resolve(&format!("~/{path}"))
    }

    /// The file of secrets that a variable names. Errors show the path, so it must not be the secret itself.
    pub fn secret_file(&self, setting: &Setting) -> Result<PathBuf, CredentialsError> {
        if setting.value.len() > LONGEST_PATH || setting.value.contains(['"', '\n']) {
            return Err(CredentialsError::NotAFileName { place: setting.place.clone() });
        }
        self.resolve(&setting.value).ok_or_else(|| setting.invalid())
    }

    /// Every path passes through here, so given variables can name no file.
    pub fn resolve(&self, path: &str) -> Option<PathBuf> {
        let Self::Process { working_folder, .. } = self else { return None };
        match path.strip_prefix("~/") {
            Some(rest) => Some(working_folder.join(Path::new(&std::env::var_os("HOME")?)).join(rest)),
            None => Some(working_folder.join(path)),
        }
    }
}

impl fmt::Debug for CredentialSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Process { profile, .. } => formatter.debug_struct("Process").field("profile", profile).finish(),
            Self::Given(variables) => formatter.debug_set().entries(variables.keys()).finish(),
        }
    }
}
