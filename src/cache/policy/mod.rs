//! Eviction policies: pure functions, with no I/O and no clock of their own.
//! `benches/eviction.rs` compiles this folder as it is, so it imports nothing from the crate.

mod epoch;
mod fifo;
mod history;
mod lfu;
mod lru;

use serde::{Deserialize, Serialize};

pub use history::{EarlierUses, RecentUses, UseTimes};

pub type Nanos = i64;
/// A class or a count, and then a time that orders the files within it.
pub type Rank = (u32, Nanos);

/// How many of the next victims count as the front of the queue.
pub const FRONT_FILES: usize = 16;

/// All that a policy knows of a file. The index stores it, so a new field is a change of format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub admitted: Nanos,
    pub last_used: Nanos,
    /// Zero for a file that was fetched ahead and has not been opened yet.
    pub uses: u32,
}

/// When readers last came for certain files of the victim's queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueActivity {
    /// For one at its front.
    pub front_last_hit: Option<Nanos>,
    /// For one that had been fetched ahead.
    pub fetched_ahead_last_hit: Option<Nanos>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Eviction {
    Epoch,
    Lru,
    Lfu,
    Fifo,
}

impl Eviction {
    pub fn policy(self) -> &'static dyn Policy {
        match self {
            Self::Epoch => &epoch::Epoch,
            Self::Lru => &lru::Lru,
            Self::Lfu => &lfu::Lfu,
            Self::Fifo => &fifo::Fifo,
        }
    }
}

/// Says in which order files are evicted, and whether a file that is being read gets in. It is called under locks, so
/// it must be quick.
pub trait Policy: Sync {
    /// The lowest rank goes first. It must depend on `usage` alone, and no use may lower it.
    fn rank(&self, usage: &Usage) -> Rank;

    /// Whether `replaces` needs the earlier uses of files that are not cached. Each such file then costs a row.
    fn needs_history(&self) -> bool {
        false
    }

    /// Whether a file that is being read now deserves the victim's place.
    fn replaces(&self, _victim: &Usage, _queue: QueueActivity, _newcomer: EarlierUses, _now: Nanos) -> bool {
        true
    }
}
