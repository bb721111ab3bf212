//! Evicts the file that was opened least often since it was cached, and among those the oldest.

use super::{Policy, Rank, Usage};

pub struct Lfu;

impl Policy for Lfu {
    fn rank(&self, usage: &Usage) -> Rank {
        // A file fetched ahead has had no chance yet, and is no worse than one read once.
        (usage.uses.max(1), usage.last_used)
    }
}
