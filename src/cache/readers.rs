//! Who may be given a cache entry's bytes.
//!
//! Volumes with different credentials can name the same object, and then share its entry. Being able to list the
//! object is not enough for that: a volume must have shown that the store lets it read that very version.

use serde::{Deserialize, Serialize};

use crate::store::Principal;

/// The principals that have shown the right to read one object version. It only grows. The index stores it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Readers {
    /// Nearly every entry has just this one, which then costs no allocation.
    has_node: bool,
    #[expect(clippy::box_collection, reason = "every cached file has one, and this is a third of the size")]
    others: Option<Box<Vec<Principal>>>,
}

impl Readers {
    pub fn contains(&self, principal: Principal) -> bool {
        if principal == Principal::NODE {
            return self.has_node;
        }
        self.others.as_ref().is_some_and(|others| others.contains(&principal))
    }

    /// False if it was one of them already.
    pub fn insert(&mut self, principal: Principal) -> bool {
        if self.contains(principal) {
            return false;
        }
        if principal == Principal::NODE {
            self.has_node = true;
        } else {
            self.others.get_or_insert_default().push(principal);
        }
        true
    }
}

impl FromIterator<Principal> for Readers {
    fn from_iter<I: IntoIterator<Item = Principal>>(principals: I) -> Self {
        let mut readers = Self::default();
        for principal in principals {
            readers.insert(principal);
        }
        readers
    }
}
