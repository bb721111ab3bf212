//! Pinned trees. Their listings are frozen, and their files are never evicted.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::paths;

const PINS: Table<Pin> = Table::new(TableId::Pins);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub expires: Option<Timestamp>,
    pub holds: Holding,
}

/// Which of a tree's data a pin keeps. Its listings are frozen in any case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holding {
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
}

fn trimmed(address: &str) -> &str {
    address.trim_end_matches('/')
}

impl Pins {
    pub fn load(journal: Arc<Catalog>) -> catalog::Result<Self> {
        let rows = journal.rows(&PINS, b"")?.into_iter();
        let pins = RwLock::new(rows.map(|(key, pin)| (String::from_utf8_lossy(&key).into_owned(), pin)).collect());
        Ok(Self { journal, pins })
    }

    fn any_over(&self, address: &str, wanted: impl Fn(&Pin) -> bool) -> bool {
        let pins = self.pins.read();
        let mut trees = std::iter::once(address).chain(paths::folders_above(address));
        !pins.is_empty() && trees.any(|tree| pins.get(trimmed(tree)).is_some_and(&wanted))
    }

    pub fn is_empty(&self) -> bool {
        self.pins.read().is_empty()
    }

    pub fn freezes(&self, address: &str) -> bool {
        self.any_over(address, |_| true)
    }

    pub fn holds(&self, address: &str) -> Holding {
        [Holding::All, Holding::Share]
            .into_iter()
            .find(|&holding| self.any_over(address, |pin| pin.holds == holding))
            .unwrap_or_default()
    }

    pub fn any_below(&self, address: &str) -> bool {
        let folder = paths::as_folder(address);
        self.pins.read().range(folder.clone()..).next().is_some_and(|(tree, _)| tree.starts_with(&folder))
    }

    pub fn count(&self) -> usize {
        self.pins.read().len()
    }

    pub(super) fn add(&self, addresses: &[String], pin: Pin) -> catalog::Result<()> {
        let mut batch = Batch::default();
        for address in addresses {
            batch.put(&PINS, trimmed(address).as_bytes(), &pin);
        }
        self.journal.write_durably(&batch)?;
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
        self.journal.write_durably(&batch)?;
        let mut pins = self.pins.write();
        Ok(going.iter().filter_map(|tree| pins.remove(tree)).count())
    }
}
