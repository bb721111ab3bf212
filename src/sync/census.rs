//! Which locks a thread takes, and how long it waits for them. It is for benchmarks, and costs a release nothing.

use std::cell::RefCell;
use std::collections::HashMap;
use std::time::Duration;

use crate::clock::Instant;

#[derive(Default)]
pub struct Census {
    pub waited: Duration,
    /// How often, by the address of the lock.
    pub taken: HashMap<usize, u64>,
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

pub(super) fn take<L, G>(lock: &L, try_take: impl FnOnce() -> Option<G>, wait: impl FnOnce() -> G) -> G {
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
            *census.taken.entry(std::ptr::from_ref(lock).addr()).or_default() += 1;
        }
    });
    guard
}
