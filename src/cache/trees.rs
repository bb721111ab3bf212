//! Pinning and evicting the files of whole trees.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Cache, Pin, PinScope};
use crate::{catalog, paths};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Evicted {
    pub files: u64,
    pub bytes: u64,
    pub pinned_files: u64,
    /// These go when they are closed.
    pub open_files: u64,
}

impl Cache {
    pub fn pin(&self, addresses: &[String], pin: Pin) -> catalog::Result<()> {
        self.pins.add(addresses, pin)?;
        self.apply_pins()
    }

    /// Returns how many pins were removed.
    pub fn unpin_where(&self, unwanted: impl Fn(&str, &Pin) -> bool) -> catalog::Result<usize> {
        let removed = self.pins.remove_where(unwanted)?;
        if removed > 0 {
            self.apply_pins()?;
        }
        Ok(removed)
    }

    /// With no tree, it ends the export to `folder`.
    pub fn set_export(&self, folder: &str, tree: Option<String>) -> catalog::Result<()> {
        self.pins.set_export(folder, tree)?;
        self.apply_pins()
    }

    fn apply_pins(&self) -> catalog::Result<()> {
        self.visit_files(|key, address| {
            let pinned = self.pins.scope_of(address);
            self.accounts.lock().update(key, |slot| slot.pinned = pinned);
        })
    }

    /// Evicts every version of every file at or below an address, but for pinned ones.
    pub fn evict_tree(self: &Arc<Self>, tree: &str, evicted: &mut Evicted) -> catalog::Result<()> {
        let mut keys = Vec::new();
        self.visit_files(|key, address| {
            keys.extend(paths::is_within(address, tree).then(|| (key, self.pins.scope_of(address))))
        })?;
        for (key, holding) in keys {
            let Some(residency) = self.residency(key) else { continue };
            if holding != PinScope::Nothing {
                evicted.pinned_files += 1;
                continue;
            }
            self.forget(key);
            match self.residency(key) {
                Some(_) => evicted.open_files += 1,
                None => (evicted.files, evicted.bytes) = (evicted.files + 1, evicted.bytes + residency.bytes),
            }
        }
        Ok(())
    }
}
