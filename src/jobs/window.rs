//! Where readers are in a known order of files, and what to fetch next. Pure.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;
use std::time::Duration;

use crate::clock::Instant;

/// Workers read their batches side by side, so a file counts as skipped only once readers have
/// been past it for this long.
const SKIPPED_AFTER: Duration = Duration::from_secs(5);

/// One open far down the list may be anybody's. This many mean that the readers are there.
const FAR_READS_FOR_JUMP: u32 = 16;
const JUST_READ_FILES: usize = 64;

struct Slot<K, T, C> {
    key: K,
    bytes: u64,
    /// Taken when its fetch starts.
    item: Option<T>,
    kept: Option<C>,
}

/// The unread files among the next so many, by position. `C` keeps a fetched file in the cache.
pub struct Window<K, T, C> {
    slots: BTreeMap<u64, Slot<K, T, C>>,
    positions: HashMap<K, VecDeque<u64>>,
    pushed: u64,
    next_to_fetch: u64,
    bytes_ahead: u64,
    furthest_read: u64,
    just_read: VecDeque<K>,
    /// Reads in a row beyond what has been fetched.
    far_reads: u32,
    /// How far readers had got at an earlier time.
    milestone: (Instant, u64),
}

impl<K: Copy + Eq + Hash, T, C> Window<K, T, C> {
    pub fn new(now: Instant) -> Self {
        Self {
            slots: BTreeMap::new(),
            positions: HashMap::new(),
            pushed: 0,
            next_to_fetch: 0,
            bytes_ahead: 0,
            furthest_read: 0,
            just_read: VecDeque::new(),
            far_reads: 0,
            milestone: (now, 0),
        }
    }

    pub fn unread(&self) -> usize {
        self.slots.len()
    }

    pub fn has_unfetched(&self) -> bool {
        self.slots.range(self.next_to_fetch..).next().is_some()
    }

    pub fn push(&mut self, key: K, bytes: u64, item: T) {
        self.slots.insert(self.pushed, Slot { key, bytes, item: Some(item), kept: None });
        self.positions.entry(key).or_default().push_back(self.pushed);
        self.pushed += 1;
    }

    /// The next file to fetch, if `budget` has room for it. One file always has room.
    pub fn start_next(&mut self, budget: u64) -> Option<(u64, T)> {
        let (&position, slot) = self.slots.range_mut(self.next_to_fetch..).next()?;
        if self.bytes_ahead > 0 && self.bytes_ahead + slot.bytes > budget {
            return None;
        }
        (self.next_to_fetch, self.bytes_ahead) = (position + 1, self.bytes_ahead + slot.bytes);
        Some((position, slot.item.take()?))
    }

    pub fn keep(&mut self, position: u64, kept: Option<C>) {
        self.slots.entry(position).and_modify(|slot| slot.kept = kept);
    }

    /// Removes the earliest place at which `key` is still expected.
    fn remove(&mut self, key: K) -> Option<u64> {
        let positions = self.positions.get_mut(&key)?;
        let position = positions.pop_front()?;
        if positions.is_empty() {
            self.positions.remove(&key);
        }
        let slot = self.slots.remove(&position)?;
        self.bytes_ahead -= if slot.item.is_none() { slot.bytes } else { 0 };
        Some(position)
    }

    /// False if the file is not in the window.
    pub fn record_read(&mut self, key: K) -> bool {
        // A second open of a file must not count for its place in the next epoch.
        let first = self.positions.get(&key).and_then(|positions| positions.front());
        if self.just_read.contains(&key) && first.is_none_or(|&position| position >= self.next_to_fetch) {
            return false;
        }
        let Some(position) = self.remove(key) else { return false };
        self.just_read.truncate(JUST_READ_FILES - 1);
        self.just_read.push_front(key);
        self.far_reads = if position < self.next_to_fetch { 0 } else { self.far_reads + 1 };
        if self.far_reads == 0 || self.far_reads >= FAR_READS_FOR_JUMP {
            self.furthest_read = self.furthest_read.max(position);
        }
        true
    }

    pub fn drop_skipped(&mut self, now: Instant) {
        let (at, position) = self.milestone;
        if now - at >= SKIPPED_AFTER {
            while let Some(key) =
                self.slots.first_key_value().filter(|(first, _)| **first < position).map(|(_, slot)| slot.key)
            {
                self.remove(key);
            }
            self.milestone = (now, self.furthest_read);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(window: &mut Window<char, char, ()>) -> String {
        std::iter::from_fn(|| window.start_next(3)).map(|(_, item)| item).collect()
    }

    #[test]
    fn the_window_moves_with_reads_and_past_skipped_files() {
        let start = Instant::now();
        let mut window = Window::new(start);
        "abcdeafg".chars().for_each(|file| window.push(file, 1, file));
        assert_eq!(started(&mut window), "abc");
        assert!(window.record_read('a') && !window.record_read('a') && !window.record_read('z'));
        assert!(window.record_read('d') && window.record_read('g'));
        assert_eq!(started(&mut window), "e", "d was read before its turn");
        assert!(window.record_read('e'));
        assert_eq!(started(&mut window), "a");
        window.drop_skipped(start + SKIPPED_AFTER);
        assert_eq!(started(&mut window), "", "b and c may belong to a slower worker");
        window.drop_skipped(start + 2 * SKIPPED_AFTER);
        assert_eq!(started(&mut window), "f", "one stray open of g skips nothing");
    }
}
