//! Which locks a thread takes, and how long it waits for them. It is for benchmarks, and costs a release nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LockId(u64);

#[derive(Default)]
pub struct Census {
    pub waited: Duration,
    /// How often each lock was taken.
    pub taken: HashMap<LockId, u64>,
    counts_locks: bool,
}

thread_local! {
    static CENSUS: RefCell<Option<Census>> = const { RefCell::new(None) };
}

/// For this thread. Counting the locks slows it down, and timing the waits does not.
pub fn begin(counts_locks: bool) {
    CENSUS.set(Some(Census { counts_locks, ..Census::default() }));
}

pub fn end() -> Census {
    CENSUS.take().unwrap_or_default()
}

/// What a census knows a lock by. Its address would not do: each open makes locks of its own, and those of later opens
/// get the same memory, on any thread.
#[derive(Debug, Default)]
pub(super) struct Tag(OnceLock<LockId>);

impl Tag {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    fn id(&self) -> LockId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        *self.0.get_or_init(|| LockId(NEXT.fetch_add(1, Relaxed)))
    }

    /// Takes the lock that has this tag.
    pub fn take<G>(&self, try_take: impl FnOnce() -> Option<G>, wait: impl FnOnce() -> G) -> G {
        let mut waited = Duration::ZERO;
        let guard = try_take().unwrap_or_else(|| {
            let started = Instant::now();
            let guard = wait();
            waited = started.elapsed();
            guard
        });
        // A destructor of another thread-local value may take a lock after this one has gone.
        let _ = CENSUS.try_with(|census| {
            let Some(census) = &mut *census.borrow_mut() else { return };
            census.waited += waited;
            if census.counts_locks {
                *census.taken.entry(self.id()).or_default() += 1;
            }
        });
        guard
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::Mutex;

    #[test]
    fn a_lock_that_takes_the_place_of_another_is_counted_by_itself() {
        begin(true);
        let mut place = Mutex::new(());
        drop(place.lock());
        drop(place.lock());
        place = Mutex::new(());
        drop(place.lock());
        let mut times: Vec<u64> = end().taken.into_values().collect();
        times.sort_unstable();
        assert_eq!(times, [1, 2]);
    }
}
