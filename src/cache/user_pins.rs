//! The pins that a mount's other users have made. They keep files cached, and unlike the owner's they freeze no
//! listing, since everybody sees the same names.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::catalog::{Table, TableId};
use crate::clock::Timestamp;
use crate::paths;

/// Keyed by the tree's address, a NUL, and the user's id in decimal.
pub(super) const USER_PINS: Table<UserPin> = Table::new(TableId::UserPins);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserPin {
    /// An address, with no trailing slash.
    pub tree: String,
    pub uid: u32,
    pub expires: Option<Timestamp>,
    /// What the tree took on disk when it was pinned.
    pub bytes: u64,
}

impl UserPin {
    pub(super) fn row_key(&self) -> String {
        format!("{}\0{}", self.tree, self.uid)
    }
}

/// By tree, and then by user. No tree is without a pin.
#[derive(Default)]
pub(super) struct UserPins(BTreeMap<String, BTreeMap<u32, UserPin>>);

impl UserPins {
    pub fn insert(&mut self, pin: UserPin) {
        self.0.entry(pin.tree.clone()).or_default().insert(pin.uid, pin);
    }

    pub fn remove(&mut self, pin: &UserPin) {
        if let Some(pins) = self.0.get_mut(&pin.tree) {
            pins.remove(&pin.uid);
            if pins.is_empty() {
                self.0.remove(&pin.tree);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &UserPin> {
        self.0.values().flat_map(BTreeMap::values)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn cover(&self, address: &str) -> bool {
        let mut trees = std::iter::once(address).chain(paths::folders_above(address));
        !self.is_empty() && trees.any(|tree| self.0.contains_key(tree.trim_end_matches('/')))
    }
}
