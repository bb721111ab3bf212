//! Where readers are in a known order of files, and what to fetch next. It does no I/O and reads no clock.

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

struct UnreadFile<K, F, G> {
    key: K,
    bytes: u64,
    /// Taken when its fetch starts.
    file: Option<F>,
    guard: Option<G>,
}

pub struct NextFetch<F> {
    pub position: u64,
    pub file: F,
}

/// How far readers had got at an earlier time.
struct Milestone {
    at: Instant,
    position: u64,
}

/// The unread files among the next so many, by their position in the list. `K` is what an open tells of a file, `F` is
/// what a fetch needs, and `G` keeps a fetched file in the cache for as long as it is in the window.
///
/// - `positions` has exactly the positions of `unread`, by key and in order. A list may name a file more than once.
/// - The fetch of a file has started if and only if it lies before `next_to_fetch`.
/// - `bytes_ahead` is the size of those files.
pub struct FollowWindow<K, F, G> {
    unread: BTreeMap<u64, UnreadFile<K, F, G>>,
    positions: HashMap<K, VecDeque<u64>>,
    pushed: u64,
    next_to_fetch: u64,
    bytes_ahead: u64,
    furthest_read: u64,
    just_read: VecDeque<K>,
    /// Reads in a row beyond what has been fetched.
    far_reads: u32,
    milestone: Milestone,
}

impl<K: Copy + Eq + Hash, F, G> FollowWindow<K, F, G> {
    pub fn new(now: Instant) -> Self {
        Self {
            unread: BTreeMap::new(),
            positions: HashMap::new(),
            pushed: 0,
            next_to_fetch: 0,
            bytes_ahead: 0,
            furthest_read: 0,
            just_read: VecDeque::new(),
            far_reads: 0,
            milestone: Milestone { at: now, position: 0 },
        }
    }

    pub fn unread(&self) -> usize {
        self.unread.len()
    }

    pub fn has_unfetched(&self) -> bool {
        self.unread.range(self.next_to_fetch..).next().is_some()
    }

    pub fn push(&mut self, key: K, bytes: u64, file: F) {
        self.unread.insert(self.pushed, UnreadFile { key, bytes, file: Some(file), guard: None });
        self.positions.entry(key).or_default().push_back(self.pushed);
        self.pushed += 1;
    }

    /// The next file to fetch, if it fits in `budget` with those that are ahead already. One file always fits.
    pub fn start_next(&mut self, budget: u64) -> Option<NextFetch<F>> {
        let (&position, next) = self.unread.range_mut(self.next_to_fetch..).next()?;
        if self.bytes_ahead > 0 && self.bytes_ahead.saturating_add(next.bytes) > budget {
            return None;
        }
        self.next_to_fetch = position + 1;
        self.bytes_ahead += next.bytes;
        Some(NextFetch { position, file: next.file.take()? })
    }

    /// The guard is dropped at once if the file has left the window since its fetch started.
    pub fn keep(&mut self, position: u64, guard: Option<G>) {
        if let Some(fetched) = self.unread.get_mut(&position) {
            fetched.guard = guard;
        }
    }

    /// Removes the earliest position at which `key` is still expected.
    fn remove(&mut self, key: K) -> Option<u64> {
        let positions = self.positions.get_mut(&key)?;
        let position = positions.pop_front()?;
        if positions.is_empty() {
            self.positions.remove(&key);
        }
        let removed = self.unread.remove(&position)?;
        debug_assert_eq!(removed.file.is_none(), position < self.next_to_fetch);
        if removed.file.is_none() {
            self.bytes_ahead -= removed.bytes;
        }
        debug_assert!(!self.unread.is_empty() || (self.bytes_ahead == 0 && self.positions.is_empty()));
        Some(position)
    }

    /// False if the file is not in the window.
    pub fn record_read(&mut self, key: K) -> bool {
        // A second open of a file must not count for its position in the next epoch.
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

    /// Drops the files that readers have been past for `SKIPPED_AFTER`.
    pub fn drop_skipped(&mut self, now: Instant) {
        if now - self.milestone.at < SKIPPED_AFTER {
            return;
        }
        while let Some((&position, first)) = self.unread.first_key_value()
            && position < self.milestone.position
        {
            self.remove(first.key);
        }
        self.milestone = Milestone { at: now, position: self.furthest_read };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(window: &mut FollowWindow<char, char, ()>) -> String {
        std::iter::from_fn(|| window.start_next(3)).map(|next| next.file).collect()
    }

    #[test]
    fn the_window_moves_with_reads_and_past_skipped_files() {
        let start = Instant::now();
        let mut window = FollowWindow::new(start);
        for file in "abcdeafg".chars() {
            window.push(file, 1, file);
        }
        assert_eq!(started(&mut window), "abc");
        assert!(window.record_read('a') && !window.record_read('a') && !window.record_read('z'));
        assert!(window.record_read('d') && window.record_read('g'));
        assert_eq!(started(&mut window), "e", "d was read before it was fetched");
        assert!(window.record_read('e'));
        assert_eq!(started(&mut window), "a");
        window.drop_skipped(start + SKIPPED_AFTER);
        assert_eq!(started(&mut window), "", "b and c may belong to a slower worker");
        window.drop_skipped(start + 2 * SKIPPED_AFTER);
        assert_eq!(started(&mut window), "f", "one stray open of g skips nothing");
    }
}
