//! Pinned trees. Their listings are frozen, and their files are never evicted.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::paths;
use crate::runtime::Blocking;

const PINS: Table<Pin> = Table::new(TableId::Pins);
/// From the export's folder to the address of its tree.
const EXPORTS: Table<String> = Table::new(TableId::Exports);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub expires: Option<Timestamp>,
    pub scope: PinScope,
}

/// Which of a tree's data a pin keeps. Its listings are frozen in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PinScope {
    #[default]
    Nothing,
    /// The stripes that this node owns in its group.
    Share,
    All,
}

/// Keyed by address, with no trailing slash.
pub struct Pins {
    journal: Arc<Catalog>,
    pins: RwLock<BTreeMap<String, Pin>>,
    /// Each pins its tree, and `unpin` does not touch it.
    exports: RwLock<BTreeMap<String, String>>,
}

fn trimmed(address: &str) -> &str {
    address.trim_end_matches('/')
}

impl Pins {
    pub fn load(journal: Arc<Catalog>) -> catalog::Result<Self> {
        let rows = journal.rows(Blocking::assumed(), &PINS, b"")?.into_iter();
        let pins = RwLock::new(rows.map(|(key, pin)| (String::from_utf8_lossy(&key).into_owned(), pin)).collect());
        let exports = journal
            .rows(Blocking::assumed(), &EXPORTS, b"")?
            .into_iter()
            .map(|(key, tree)| (String::from_utf8_lossy(&key).into_owned(), tree));
        Ok(Self { exports: RwLock::new(exports.collect()), journal, pins })
    }

    fn any_over(&self, address: &str, wanted: impl Fn(&Pin) -> bool) -> bool {
        let pins = self.pins.read();
        let mut trees = std::iter::once(address).chain(paths::folders_above(address));
        !pins.is_empty() && trees.any(|tree| pins.get(trimmed(tree)).is_some_and(&wanted))
    }

    pub fn is_empty(&self) -> bool {
        self.pins.read().is_empty() && self.exports.read().is_empty()
    }

    pub fn exports(&self) -> BTreeMap<String, String> {
        self.exports.read().clone()
    }

    pub fn is_exported(&self, address: &str) -> bool {
        self.exports.read().values().any(|tree| paths::is_within(address, tree))
    }

    pub(super) fn set_export(&self, folder: &str, tree: Option<String>) -> catalog::Result<()> {
        let mut batch = Batch::default();
        match &tree {
            Some(tree) => batch.put(&EXPORTS, folder.as_bytes(), tree),
            None => batch.delete(&EXPORTS, folder.as_bytes()),
        };
        self.journal.write_durably(Blocking::assumed(), &batch)?;
        let mut exports = self.exports.write();
        exports.remove(folder);
        exports.extend(tree.map(|tree| (folder.to_owned(), tree)));
        Ok(())
    }

    pub fn freezes(&self, address: &str) -> bool {
        self.any_over(address, |_| true) || self.is_exported(address)
    }

    pub fn scope_of(&self, address: &str) -> PinScope {
        if self.is_exported(address) {
            return PinScope::All;
        }
        [PinScope::All, PinScope::Share]
            .into_iter()
            .find(|&holding| self.any_over(address, |pin| pin.scope == holding))
            .unwrap_or_default()
    }

    pub fn any_below(&self, address: &str) -> bool {
        let folder = paths::as_folder(address);
        self.exports.read().values().any(|tree| tree.starts_with(&folder))
            || self.pins.read().range(folder.clone()..).next().is_some_and(|(tree, _)| tree.starts_with(&folder))
    }

    pub fn count(&self) -> usize {
        self.pins.read().len()
    }

    pub(super) fn add(&self, addresses: &[String], pin: Pin) -> catalog::Result<()> {
        // A pin for the group must not take away one that this node has for itself.
        let is_downgrade = |address: &&String| {
            pin.scope == PinScope::Share
                && self.pins.read().get(trimmed(address)).is_some_and(|old| old.scope == PinScope::All)
        };
        let (addresses, mut batch): (Vec<_>, _) =
            (addresses.iter().filter(|address| !is_downgrade(address)).collect(), Batch::default());
        for address in &addresses {
            batch.put(&PINS, trimmed(address).as_bytes(), &pin);
        }
        self.journal.write_durably(Blocking::assumed(), &batch)?;
        self.pins.write().extend(addresses.iter().map(|address| (trimmed(address).to_owned(), pin)));
        Ok(())
    }

    /// Returns how many were removed.
    pub(super) fn remove_where(&self, unwanted: impl Fn(&str, &Pin) -> bool) -> catalog::Result<usize> {
        let going: Vec<String> =
            self.pins.read().iter().filter(|(tree, pin)| unwanted(tree, pin)).map(|(tree, _)| tree.clone()).collect();
        let mut batch = Batch::default();
        for tree in &going {
            batch.delete(&PINS, tree.as_bytes());
        }
        self.journal.write_durably(Blocking::assumed(), &batch)?;
        let mut pins = self.pins.write();
        Ok(going.iter().filter_map(|tree| pins.remove(tree)).count())
    }
}
