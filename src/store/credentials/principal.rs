//! Whose rights a store's requests have.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

const PROFILE_CONTEXT: &str = "tierfs principal 1: profile";
const VARIABLES_CONTEXT: &str = "tierfs principal 1: variables";

/// Stands for a set of credentials. Two stores with the same principal have the same rights.
///
/// The index stores principals, so the way in which they are derived must never change. A principal has 128 bits so
/// that nobody can search for variables that give somebody else's.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Principal([u8; 16]);

impl Principal {
    /// The mount's own credentials, and the daemon's own access to local folders.
    pub const NODE: Self = Self([0; 16]);

    #[cfg(test)]
    pub fn in_test(name: &str) -> Self {
        Self::of_profile(Some(name), false)
    }

    pub(super) fn of_profile(profile: Option<&str>, is_anonymous: bool) -> Self {
        Self::derive(PROFILE_CONTEXT, is_anonymous, profile)
    }

    /// The secrets count too. The id of a key is public, and would let anybody pose as its owner.
    pub(super) fn of_variables(variables: &BTreeMap<String, String>, is_anonymous: bool) -> Self {
        let fields = variables.iter().flat_map(|(name, value)| [name.as_str(), value.as_str()]);
        Self::derive(VARIABLES_CONTEXT, is_anonymous, fields)
    }

    /// Each field is hashed with its length, so that no two lists give the same bytes.
    fn derive<'a>(context: &str, is_anonymous: bool, fields: impl IntoIterator<Item = &'a str>) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key(context);
        hasher.update(&[u8::from(is_anonymous)]);
        for field in fields {
            hasher.update(&(field.len() as u64).to_le_bytes());
            hasher.update(field.as_bytes());
        }
        let mut bytes = [0; 16];
        hasher.finalize_xof().fill(&mut bytes);
        Self(bytes)
    }
}

/// It shows too little to confirm a secret against.
impl fmt::Debug for Principal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::NODE {
            return formatter.write_str("Principal::NODE");
        }
        write!(formatter, "Principal({}..)", hex::encode(&self.0[..2]))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn of_variable(name: &str, value: &str) -> Principal {
        Principal::of_variables(&BTreeMap::from([(name.to_owned(), value.to_owned())]), false)
    }

    #[test]
    fn whatever_changes_the_rights_changes_the_principal() {
        let principals = [
            Principal::NODE,
            Principal::of_profile(None, false),
            Principal::of_profile(None, true),
            Principal::of_profile(Some("lab"), false),
            Principal::of_profile(Some("other"), false),
            Principal::of_variables(&BTreeMap::new(), false),
            Principal::of_variables(&BTreeMap::new(), true),
            of_variable("KEY", "secret"),
            of_variable("KEY", "another"),
            of_variable("KEYs", "ecret"),
        ];
        assert_eq!(BTreeSet::from(principals).len(), principals.len());
    }

    #[test]
    fn the_stored_form_of_a_principal_never_changes() {
        let stored = |principal: Principal| postcard::to_stdvec(&principal).unwrap();
        assert_eq!(stored(Principal::NODE), [0; 16]);
        let profile = blake3::derive_key("tierfs principal 1: profile", b"\x01\x03\0\0\0\0\0\0\0lab");
        assert_eq!(stored(Principal::of_profile(Some("lab"), true)), profile[..16]);
        let variables =
            blake3::derive_key("tierfs principal 1: variables", b"\0\x01\0\0\0\0\0\0\0K\x01\0\0\0\0\0\0\0v");
        assert_eq!(stored(of_variable("K", "v")), variables[..16]);
    }
}
