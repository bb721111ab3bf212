//! Eviction policies: pure state machines, with no I/O and no clock of their own.
//! `benches/eviction.rs` compiles this folder as it is, so it imports nothing from the crate.

mod epoch;
mod fifo;
mod history;
mod lfu;
mod lru;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use history::{EarlierUses, History};

pub type Key = [u8; 16];
pub type Nanos = i64;
/// A class or a count, and then a time that orders the files within it.
type Rank = (u32, Nanos);

/// How many of the next victims count as the front of the queue.
const FRONT_FILES: usize = 16;

/// All that a policy knows of a file. The index stores it, so a new field is a change of format.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub admitted: Nanos,
    pub last_used: Nanos,
    /// Zero for a file that was fetched ahead and has not been opened yet.
    pub uses: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Eviction {
    Epoch,
    Lru,
    Lfu,
    Fifo,
}

/// Says in which order files are evicted, and whether a file that is being read gets in. There is one for each queue,
/// and it is called under the lock of the space accounts, so it must be quick.
trait Policy: Send {
    /// The lowest rank goes first. It must depend on `usage` alone.
    fn rank(&self, usage: &Usage) -> Rank;

    /// Told of each open of a queued file, with its usage from before that open.
    fn record_hit(&mut self, _usage: &Usage, _near_front: bool, _now: Nanos) {}

    /// Whether a file that is being read now deserves the victim's place.
    fn replaces(&self, _victim: &Usage, _newcomer: EarlierUses, _now: Nanos) -> bool {
        true
    }
}

/// The files that may be evicted, in order. Open and pinned files are left out of it.
pub struct EvictionQueue {
    policy: Box<dyn Policy>,
    order: BTreeSet<(Rank, Key)>,
}

impl EvictionQueue {
    pub fn new(eviction: Eviction) -> Self {
        let policy: Box<dyn Policy> = match eviction {
            Eviction::Epoch => Box::new(epoch::Epoch::default()),
            Eviction::Lru => Box::new(lru::Lru),
            Eviction::Lfu => Box::new(lfu::Lfu),
            Eviction::Fifo => Box::new(fifo::Fifo),
        };
        Self { policy, order: BTreeSet::new() }
    }

    pub fn add(&mut self, key: Key, usage: &Usage) {
        self.order.insert((self.policy.rank(usage), key));
    }

    /// `usage` must be what the file was added with.
    pub fn remove(&mut self, key: Key, usage: &Usage) {
        self.order.remove(&(self.policy.rank(usage), key));
    }

    /// Call this before `remove`, when a reader opens the file.
    pub fn record_hit(&mut self, key: Key, usage: &Usage, now: Nanos) {
        let near_front = self.order.iter().take(FRONT_FILES).any(|(_, queued)| *queued == key);
        self.policy.record_hit(usage, near_front, now);
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.order.len()
    }

    pub fn victim(&self) -> Option<Key> {
        self.order.first().map(|(_, key)| *key)
    }

    pub fn replaces(&self, victim: &Usage, newcomer: EarlierUses, now: Nanos) -> bool {
        self.policy.replaces(victim, newcomer, now)
    }
}
