//! Evicts the file that was cached longest ago.

use super::{Policy, Rank, Usage};

pub struct Fifo;

impl Policy for Fifo {
    fn rank(&self, usage: &Usage) -> Rank {
        (0, usage.admitted)
    }
}
