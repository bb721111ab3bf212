//! The entries that are in memory. All others are in the index alone.

use std::sync::Arc;

use hashlink::LinkedHashMap;

use super::account::Account;
use super::file::{CacheKey, CachedFile, FileState};
use super::index::Saved;
use super::policy::Usage;
use crate::clock::Timestamp;
use crate::sync::{Mutex, Padded};

const MAX_SHARDS: usize = 256;
const LEAST_ENTRIES_PER_SHARD: usize = 64;

/// The next one to leave comes first.
type Shard = LinkedHashMap<CacheKey, Arc<CachedFile>>;

/// Whether an entry is likely to be wanted again soon.
#[derive(Clone, Copy, PartialEq)]
pub enum Interest {
    Reader,
    /// Of a job or a pass, which must not push out the entries of readers.
    Passing,
}

/// A key has at most one `CachedFile` in here, and one that has a guard never leaves. It is split into shards by key,
/// each with a lock of its own, which is taken before an entry's state and account.
pub struct WorkingSet {
    shards: Vec<Padded<Mutex<Shard>>>,
    shard_limit: usize,
}

impl WorkingSet {
    pub fn new(limit: usize) -> Self {
        let shards = (limit / LEAST_ENTRIES_PER_SHARD).clamp(1, MAX_SHARDS);
        Self { shards: (0..shards).map(|_| Padded::default()).collect(), shard_limit: limit / shards }
    }

    pub fn shards(&self) -> std::ops::Range<usize> {
        0..self.shards.len()
    }

    pub fn shard_of(&self, key: CacheKey) -> usize {
        key.spread() as usize % self.shards.len()
    }

    /// With no guard, it may leave at any moment.
    pub fn peek(&self, key: CacheKey) -> Option<Arc<CachedFile>> {
        self.shards[self.shard_of(key)].lock().get(&key).filter(|file| file.is_restored()).cloned()
    }

    /// Counts a guard, on a `new` entry if the key has none here.
    pub fn add_guard(&self, key: CacheKey, interest: Interest, new: impl FnOnce() -> CachedFile) -> Arc<CachedFile> {
        let mut shard = self.shards[self.shard_of(key)].lock();
        let known = if interest == Interest::Reader { shard.to_back(&key).cloned() } else { shard.get(&key).cloned() };
        let file = known.unwrap_or_else(|| {
            let file = Arc::new(new());
            shard.insert(key, file.clone());
            if interest == Interest::Passing {
                shard.to_front(&key);
            }
            file
        });
        let mut account = file.account();
        if account.guards == 0 && account.disk.is_none() {
            let now = Timestamp::now().0;
            account.usage = Usage { admitted: now, last_used: now, uses: 0 };
        }
        account.guards += 1;
        drop(account);
        file
    }

    /// Takes an entry out, if it has no guard and meets a condition. The caller's reference outlasts the lock, which
    /// matters because dropping an entry can make system calls.
    pub fn remove_if(&self, file: &Arc<CachedFile>, may_leave: impl FnOnce(&FileState, &Account) -> bool) {
        let mut shard = self.shards[self.shard_of(file.key)].lock();
        let state = file.state();
        let mut account = file.account();
        let is_here = shard.get(&file.key).is_some_and(|here| Arc::ptr_eq(here, file));
        if is_here && account.guards == 0 && may_leave(&state, &account) {
            shard.remove(&file.key);
            // The index may change under another `CachedFile` from now on, so this one must never be saved again.
            account.saved = Saved::Unknown;
        }
    }

    /// Whether a shard is at its limit, so that whoever adds to it must make room.
    pub fn is_full(&self, shard: usize) -> bool {
        self.shards[shard].lock().len() > self.shard_limit
    }

    /// Up to `limit` entries that should leave a shard, to keep a quarter of it free. They go to the back, so that
    /// those that cannot leave do not come up every time.
    pub fn surplus(&self, shard: usize, limit: usize) -> Vec<Arc<CachedFile>> {
        let mut shard = self.shards[shard].lock();
        let count = shard.len().saturating_sub(self.shard_limit - self.shard_limit / 4).min(limit);
        let mut oldest: Vec<_> = shard.values().take(count).cloned().collect();
        for file in &oldest {
            shard.to_back(&file.key);
        }
        oldest.retain(|file| file.account().guards == 0);
        oldest
    }

    pub fn all_in(&self, shard: usize) -> Vec<Arc<CachedFile>> {
        self.shards[shard].lock().values().cloned().collect()
    }
}
