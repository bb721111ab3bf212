//! Keeping any number of files from eviction while a job runs.
//!
//! A guard keeps its entry in memory, so a job over millions of files cannot have one for each. A hold is a mark on the
//! entry instead, which goes to the index with it. Ending a hold touches no entry: its marks just stop counting.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::block::{BlockIndex, block_count};
use super::guard::EvictionGuard;
use crate::sync::Mutex;

/// It means something only within one mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HoldId(u64);

#[derive(Default)]
struct HoldTable {
    /// The holds that last, each with how many files it has lost.
    lost_files: BTreeMap<HoldId, u64>,
    begun: u64,
}

/// No other lock is taken while its own is held.
#[derive(Default)]
pub struct Holds(Mutex<HoldTable>);

impl Holds {
    pub fn begin(self: &Arc<Self>) -> Hold {
        let mut table = self.0.lock();
        let id = HoldId(table.begun);
        table.begun += 1;
        table.lost_files.insert(id, 0);
        Hold { holds: self.clone(), id }
    }

    /// How many have ended so far.
    pub fn ended(&self) -> u64 {
        let table = self.0.lock();
        table.begun - table.lost_files.len() as u64
    }

    pub fn any_lasts(&self, ids: &[HoldId]) -> bool {
        ids.iter().any(|id| self.0.lock().lost_files.contains_key(id))
    }

    /// A file with these marks has left the cache.
    pub fn record_loss(&self, ids: Vec<HoldId>) {
        for id in ids {
            self.0.lock().lost_files.entry(id).and_modify(|lost| *lost += 1);
        }
    }
}

/// Keeps files from eviction until it is dropped. It does not stop a failing disk, the `evict` command, a change in the
/// store or a maximum age, but counts what they take.
pub struct Hold {
    holds: Arc<Holds>,
    id: HoldId,
}

impl Hold {
    #[cfg(test)]
    pub fn in_test() -> Self {
        Arc::<Holds>::default().begin()
    }

    /// Keeps a file that should have these blocks. If it no longer does, it counts as lost.
    pub fn keep(&self, guard: &EvictionGuard, blocks: Range<u64>) {
        let state = guard.file().state();
        let mut account = guard.file().account();
        if account.is_invalidated || !blocks.map(BlockIndex).all(|index| state.has(index)) {
            self.holds.record_loss(vec![self.id]);
        } else if account.disk.is_some() && !account.holds.contains(&self.id) {
            account.holds.retain(|id| self.holds.any_lasts(&[*id]));
            account.holds.push(self.id);
        }
    }

    /// Keeps whatever it has, if anything.
    pub fn keep_any(&self, guard: &EvictionGuard) {
        self.keep(guard, 0..0);
    }

    pub fn keep_whole(&self, guard: &EvictionGuard) {
        self.keep(guard, 0..block_count(guard.file().size));
    }

    pub fn lost_files(&self) -> u64 {
        self.holds.0.lock().lost_files.get(&self.id).copied().unwrap_or_default()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.holds.0.lock().lost_files.remove(&self.id);
    }
}
