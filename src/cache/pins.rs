//! Pinned trees. Their listings are frozen, and their files are never evicted.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::user_pins::{USER_PINS, UserPin, UserPins};
use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::paths;
use crate::runtime::Blocking;
use crate::sync::{IoLock, ReadMostly};

const PINS: Table<Pin> = Table::new(TableId::Pins);
/// From the export's folder to the address of its tree.
const EXPORTS: Table<String> = Table::new(TableId::Exports);
const NATIVE_PINS: Table<NativePin> = Table::new(TableId::NativePins);

/// To the cache it is an export. The tree is also read-only, and `refresh` leaves it as it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NativePin {
    /// Where it is bound, from the mount point.
    pub in_mount: String,
    pub expires: Option<Timestamp>,
}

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

impl PinScope {
    pub(super) fn covers(self, is_foreign: bool) -> bool {
        self == Self::All || (self == Self::Share && !is_foreign)
    }
}

struct PinnedTrees {
    /// By address, with no trailing slash.
    pins: BTreeMap<String, Pin>,
    /// Each export pins its tree, and `unpin` does not touch it.
    exports: BTreeMap<String, String>,
    /// By address, with no trailing slash.
    native: BTreeMap<String, NativePin>,
    of_users: UserPins,
    /// None of `pins` and `of_users` expires before this.
    next_expiry: Option<Timestamp>,
}

impl PinnedTrees {
    fn find_next_expiry(&mut self) {
        let of_users = self.of_users.iter().map(|pin| pin.expires);
        self.next_expiry = self.pins.values().map(|pin| pin.expires).chain(of_users).flatten().min();
    }

    /// The pins of an address and of the folders above it.
    fn pins_over<'a>(&'a self, address: &'a str) -> impl Iterator<Item = &'a Pin> {
        let trees = std::iter::once(address).chain(paths::folders_above(address));
        trees.take_while(|_| !self.pins.is_empty()).filter_map(|tree| self.pins.get(trimmed(tree)))
    }

    /// Those whose files have hard links outside the cache.
    fn linked_trees(&self) -> impl Iterator<Item = &String> {
        self.exports.values().chain(self.native.keys())
    }

    fn is_linked(&self, address: &str) -> bool {
        self.linked_trees().any(|tree| paths::is_within(address, tree))
    }
}

/// The pins and exports of a node. A change is durable in the journal before it shows in memory.
pub struct Pins {
    journal: Arc<Catalog>,
    /// Held through a change, so that memory sees changes in the journal's order. It is taken before `trees`.
    changing: IoLock,
    trees: ReadMostly<PinnedTrees>,
}

fn trimmed(address: &str) -> &str {
    address.trim_end_matches('/')
}

fn load<V: DeserializeOwned>(
    io: &Blocking,
    journal: &Catalog,
    table: &Table<V>,
) -> catalog::Result<BTreeMap<String, V>> {
    let rows = journal.rows(io, table, b"")?;
    Ok(rows.into_iter().map(|(key, value)| (String::from_utf8_lossy(&key).into_owned(), value)).collect())
}

impl Pins {
    pub fn load(io: &Blocking, journal: Arc<Catalog>) -> catalog::Result<Self> {
        let pins = load(io, &journal, &PINS)?;
        let native = load(io, &journal, &NATIVE_PINS)?;
        let exports = load(io, &journal, &EXPORTS)?;
        let mut trees = PinnedTrees { pins, exports, native, of_users: UserPins::default(), next_expiry: None };
        for pin in load(io, &journal, &USER_PINS)?.into_values() {
            trees.of_users.insert(pin);
        }
        trees.find_next_expiry();
        Ok(Self { journal, changing: IoLock::default(), trees: ReadMostly::new(trees) })
    }

    pub fn is_empty(&self) -> bool {
        let trees = self.trees.read();
        trees.pins.is_empty() && trees.of_users.is_empty() && trees.linked_trees().next().is_none()
    }

    /// Exports are not counted.
    pub fn count(&self) -> usize {
        let trees = self.trees.read();
        trees.pins.len() + trees.native.len() + trees.of_users.iter().count()
    }

    pub fn of_users(&self) -> Vec<UserPin> {
        self.trees.read().of_users.iter().cloned().collect()
    }

    pub fn native(&self) -> BTreeMap<String, NativePin> {
        self.trees.read().native.clone()
    }

    pub fn has_native(&self) -> bool {
        !self.trees.read().native.is_empty()
    }

    /// Whether an address is at or below a native pin.
    pub fn is_native(&self, address: &str) -> bool {
        self.trees.read().native.keys().any(|tree| paths::is_within(address, tree))
    }

    pub fn any_native_within(&self, tree: &str) -> bool {
        self.trees.read().native.keys().any(|native| paths::is_within(native, tree))
    }

    /// From each export's folder to the address of its tree.
    pub fn exports(&self) -> BTreeMap<String, String> {
        self.trees.read().exports.clone()
    }

    pub fn is_exported(&self, address: &str) -> bool {
        self.trees.read().exports.values().any(|tree| paths::is_within(address, tree))
    }

    /// Whether an export or a native pin has hard links to the files at this address.
    pub fn is_linked(&self, address: &str) -> bool {
        self.trees.read().is_linked(address)
    }

    /// Whether the name at this address changes only by a `refresh`.
    pub fn freezes(&self, address: &str) -> bool {
        let trees = self.trees.read();
        trees.pins_over(address).next().is_some() || trees.is_linked(address)
    }

    pub fn scope_of(&self, address: &str) -> PinScope {
        let trees = self.trees.read();
        if trees.is_linked(address) || trees.of_users.cover(address) {
            return PinScope::All;
        }
        trees.pins_over(address).map(|pin| pin.scope).max().unwrap_or_default()
    }

    pub fn any_below(&self, address: &str) -> bool {
        let folder = paths::as_folder(address);
        let trees = self.trees.read();
        trees.linked_trees().any(|tree| tree.starts_with(&folder))
            || trees.pins.range(folder.clone()..).next().is_some_and(|(tree, _)| tree.starts_with(&folder))
    }

    pub(super) fn any_expired(&self, now: Timestamp) -> bool {
        self.trees.read().next_expiry.is_some_and(|expiry| expiry <= now)
    }

    /// Hashes all that `scope_of` depends on.
    pub(super) fn add_to_hash(&self, hasher: &mut blake3::Hasher) {
        let trees = self.trees.read();
        let pins = trees.pins.iter().map(|(tree, pin)| (tree, pin.scope));
        let whole = trees.linked_trees().chain(trees.of_users.iter().map(|pin| &pin.tree));
        for (tree, scope) in pins.chain(whole.map(|tree| (tree, PinScope::All))) {
            hasher.update(tree.as_bytes()).update(&[0, scope as u8]);
        }
    }

    pub(super) fn add(&self, io: &Blocking, addresses: &[String], pin: Pin) -> catalog::Result<()> {
        let _changing = self.changing.exclusive(io);
        // A pin for the group must not take away one that this node has for itself.
        let is_downgrade = |tree: &str| {
            pin.scope == PinScope::Share
                && self.trees.read().pins.get(tree).is_some_and(|old| old.scope == PinScope::All)
        };
        let trees: Vec<&str> =
            addresses.iter().map(|address| trimmed(address)).filter(|tree| !is_downgrade(tree)).collect();
        let mut batch = Batch::default();
        for tree in &trees {
            batch.put(&PINS, tree.as_bytes(), &pin);
        }
        self.journal.write_durably(io, &batch)?;
        let mut pinned = self.trees.write();
        pinned.pins.extend(trees.into_iter().map(|tree| (tree.to_owned(), pin)));
        pinned.next_expiry = pinned.next_expiry.into_iter().chain(pin.expires).min();
        Ok(())
    }

    pub(super) fn add_for_users(&self, io: &Blocking, pins: Vec<UserPin>) -> catalog::Result<()> {
        let _changing = self.changing.exclusive(io);
        let mut batch = Batch::default();
        for pin in &pins {
            batch.put(&USER_PINS, pin.row_key().as_bytes(), pin);
        }
        self.journal.write_durably(io, &batch)?;
        let mut trees = self.trees.write();
        for pin in pins {
            trees.of_users.insert(pin);
        }
        trees.find_next_expiry();
        Ok(())
    }

    /// Returns the trees whose pins were removed.
    pub(super) fn remove_of_users(
        &self,
        io: &Blocking,
        is_unwanted: impl Fn(&UserPin) -> bool,
    ) -> catalog::Result<Vec<String>> {
        self.remove(io, |_, _| false, is_unwanted)
    }

    /// The same for anybody's pins.
    pub(super) fn remove_where(
        &self,
        io: &Blocking,
        is_unwanted: impl Fn(&str, &Pin) -> bool,
    ) -> catalog::Result<Vec<String>> {
        self.remove(io, &is_unwanted, |pin| is_unwanted(&pin.tree, &Pin { expires: pin.expires, scope: PinScope::All }))
    }

    fn remove(
        &self,
        io: &Blocking,
        is_unwanted: impl Fn(&str, &Pin) -> bool,
        is_unwanted_of_user: impl Fn(&UserPin) -> bool,
    ) -> catalog::Result<Vec<String>> {
        let _changing = self.changing.exclusive(io);
        let mut batch = Batch::default();
        let mut removed = Vec::new();
        for (tree, _) in self.trees.read().pins.iter().filter(|(tree, pin)| is_unwanted(tree, pin)) {
            batch.delete(&PINS, tree.as_bytes());
            removed.push(tree.clone());
        }
        let mut of_users = self.of_users();
        of_users.retain(is_unwanted_of_user);
        for pin in &of_users {
            batch.delete(&USER_PINS, pin.row_key().as_bytes());
        }
        self.journal.write_durably(io, &batch)?;
        let mut trees = self.trees.write();
        for tree in &removed {
            trees.pins.remove(tree);
        }
        for pin in of_users {
            trees.of_users.remove(&pin);
            removed.push(pin.tree);
        }
        trees.find_next_expiry();
        Ok(removed)
    }

    pub(super) fn set_native(&self, io: &Blocking, address: &str, pin: Option<NativePin>) -> catalog::Result<()> {
        let _changing = self.changing.exclusive(io);
        match pin {
            Some(pin) => {
                self.journal.write_durably(io, Batch::default().put(&NATIVE_PINS, address.as_bytes(), &pin))?;
                self.trees.write().native.insert(address.to_owned(), pin);
            }
            None => {
                self.journal.write_durably(io, Batch::default().delete(&NATIVE_PINS, address.as_bytes()))?;
                self.trees.write().native.remove(address);
            }
        }
        Ok(())
    }

    /// Returns the tree that the folder was an export of before.
    pub(super) fn set_export(
        &self,
        io: &Blocking,
        folder: &str,
        tree: Option<String>,
    ) -> catalog::Result<Option<String>> {
        let _changing = self.changing.exclusive(io);
        match tree {
            Some(tree) => {
                self.journal.write_durably(io, Batch::default().put(&EXPORTS, folder.as_bytes(), &tree))?;
                Ok(self.trees.write().exports.insert(folder.to_owned(), tree))
            }
            None => {
                self.journal.write_durably(io, Batch::default().delete(&EXPORTS, folder.as_bytes()))?;
                Ok(self.trees.write().exports.remove(folder))
            }
        }
    }
}
