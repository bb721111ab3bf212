//! The variables that are given to one store in place of the process's environment.

use std::collections::BTreeMap;
use std::fmt;

use super::fits_in_header;
use crate::store::error::CredentialsError;

/// Its `Debug` text shows the names only.
#[derive(Clone)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn new(values: BTreeMap<String, String>) -> Self {
        Self(values)
    }

    /// The value of the first of `names` that is set. An empty value counts as unset. The value is trimmed, because
    /// a secret that was made from a file often ends with a newline.
    pub fn get(&self, names: &[&str]) -> Option<&str> {
        names.iter().filter_map(|name| self.0.get(*name)).map(|value| value.trim()).find(|value| !value.is_empty())
    }

    /// Like `get`, for a value that is sent in a header or a URL. The error uses the first name.
    pub fn get_printable(&self, names: &[&'static str]) -> Result<Option<&str>, CredentialsError> {
        match self.get(names) {
            Some(value) if !fits_in_header(value) => Err(CredentialsError::Invalid { variable: names[0] }),
            value => Ok(value),
        }
    }
}

impl fmt::Debug for Variables {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(self.0.keys()).finish()
    }
}
