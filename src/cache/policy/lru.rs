//! Evicts the file that was opened longest ago.

use super::{Policy, Rank, Usage};

pub struct Lru;

impl Policy for Lru {
    fn rank(&self, usage: &Usage) -> Rank {
        (0, usage.last_used)
    }
}
