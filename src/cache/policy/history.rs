//! When files were last opened, whether or not they are cached.

use std::collections::HashMap;

use super::{Key, Nanos};

/// Opens this close together are one use: ranks that share a file, or a header read before the body.
const SAME_USE: Nanos = 1_000_000_000;
/// But not if this many other opens lie between them: then it is the next of two short epochs.
const SAME_USE_OPENS: u32 = 64;
const NEVER: Nanos = Nanos::MIN;

/// The two uses before the current one.
#[derive(Clone, Copy, Debug, Default)]
pub struct EarlierUses {
    pub previous: Option<Nanos>,
    pub before_previous: Option<Nanos>,
}

pub struct History {
    /// Newest first, under half of the key: a collision costs no more than one poor eviction.
    uses: HashMap<[u8; 8], ([Nanos; 3], u32)>,
    /// Counts opens. Each file is kept with the count at its latest.
    opens: u32,
    max_files: usize,
}

fn half(key: Key) -> [u8; 8] {
    std::array::from_fn(|index| key[index])
}

impl History {
    pub fn new(max_files: usize) -> Self {
        Self { uses: HashMap::new(), opens: 0, max_files }
    }

    pub fn record(&mut self, key: Key, now: Nanos) {
        if self.uses.len() >= self.max_files {
            self.forget_oldest();
        }
        self.opens = self.opens.wrapping_add(1);
        let (uses, latest_open) = self.uses.entry(half(key)).or_insert(([NEVER; 3], 0));
        let opens_since = self.opens.wrapping_sub(std::mem::replace(latest_open, self.opens));
        if now.saturating_sub(uses[0]) >= SAME_USE || opens_since > SAME_USE_OPENS {
            *uses = [now, uses[0], uses[1]];
        }
    }

    pub fn earlier_uses(&self, key: Key) -> EarlierUses {
        let known = |index: usize| self.uses.get(&half(key)).map(|(uses, _)| uses[index]).filter(|&at| at != NEVER);
        EarlierUses { previous: known(1), before_previous: known(2) }
    }

    /// Drops about a quarter. Keys are hashes, so the first few are a fair sample.
    fn forget_oldest(&mut self) {
        let mut sample: Vec<Nanos> = self.uses.values().take(256).map(|(uses, _)| uses[0]).collect();
        sample.sort_unstable();
        if let Some(&cutoff) = sample.get(sample.len() / 4) {
            self.uses.retain(|_, (uses, _)| uses[0] > cutoff);
        }
    }
}
