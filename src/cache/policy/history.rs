//! When files were last opened, whether or not they are cached.

use std::collections::HashMap;

use super::{Key, Nanos};

/// Opens this close together are one use: ranks that share a file, or a header read before the body.
const SAME_USE: Nanos = 1_000_000_000;
const NEVER: Nanos = Nanos::MIN;

/// The two uses before the current one.
#[derive(Clone, Copy, Debug, Default)]
pub struct EarlierUses {
    pub previous: Option<Nanos>,
    pub before_previous: Option<Nanos>,
}

pub struct History {
    /// Newest first, under half of the key: a collision costs no more than one poor eviction.
    uses: HashMap<[u8; 8], [Nanos; 3]>,
    max_files: usize,
}

fn half(key: Key) -> [u8; 8] {
    std::array::from_fn(|index| key[index])
}

impl History {
    pub fn new(max_files: usize) -> Self {
        Self { uses: HashMap::new(), max_files }
    }

    pub fn record(&mut self, key: Key, now: Nanos) {
        if self.uses.len() >= self.max_files {
            self.forget_oldest();
        }
        let uses = self.uses.entry(half(key)).or_insert([NEVER; 3]);
        if now.saturating_sub(uses[0]) >= SAME_USE {
            *uses = [now, uses[0], uses[1]];
        }
    }

    pub fn earlier_uses(&self, key: Key) -> EarlierUses {
        let known = |index: usize| self.uses.get(&half(key)).map(|uses| uses[index]).filter(|&at| at != NEVER);
        EarlierUses { previous: known(1), before_previous: known(2) }
    }

    /// Drops about a quarter. Keys are hashes, so the first few are a fair sample.
    fn forget_oldest(&mut self) {
        let mut sample: Vec<Nanos> = self.uses.values().take(256).map(|uses| uses[0]).collect();
        sample.sort_unstable();
        if let Some(&cutoff) = sample.get(sample.len() / 4) {
            self.uses.retain(|_, uses| uses[0] > cutoff);
        }
    }
}
