//! The two kinds of lock. A `Mutex` or `RwLock` guards memory, and is never held across I/O: debug builds count the
//! ones that a thread holds, and `Blocking::run` panics unless that is none. An `IoLock` orders the I/O on one thing,
//! such as one cache file, so only callers that need that thing wait for it.

#[cfg(feature = "measure")]
pub mod census;

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::time::Duration;

/// Keeps one of several shards on a cache line of its own.
pub use crossbeam_utils::CachePadded as Padded;
use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};

use crate::runtime::Blocking;
#[cfg(feature = "measure")]
use census::Tag;

/// What a census knows a lock by. A release takes none, so this is empty.
#[cfg(not(feature = "measure"))]
#[derive(Debug, Default)]
struct Tag;

#[cfg(not(feature = "measure"))]
impl Tag {
    const fn new() -> Self {
        Self
    }

    fn take<G>(&self, _try_take: impl FnOnce() -> Option<G>, wait: impl FnOnce() -> G) -> G {
        wait()
    }
}

thread_local! {
    static LOCKS_HELD: Cell<u32> = const { Cell::new(0) };
}

/// Whether this thread holds a `Mutex` or an `RwLock`. Always false in a release build.
pub fn holds_a_lock() -> bool {
    cfg!(debug_assertions) && LOCKS_HELD.get() > 0
}

/// A lock's guard, counted for as long as it lives.
pub struct Guard<G>(G);

impl<G> Guard<G> {
    fn new(guard: G) -> Self {
        if cfg!(debug_assertions) {
            LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        }
        Self(guard)
    }
}

impl<G> Drop for Guard<G> {
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            LOCKS_HELD.set(LOCKS_HELD.get() - 1);
        }
    }
}

impl<G: Deref> Deref for Guard<G> {
    type Target = G::Target;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<G: DerefMut> DerefMut for Guard<G> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

pub type MutexGuard<'a, T> = Guard<parking_lot::MutexGuard<'a, T>>;

#[derive(Debug, Default)]
pub struct Mutex<T> {
    lock: parking_lot::Mutex<T>,
    tag: Tag,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { lock: parking_lot::Mutex::new(value), tag: Tag::new() }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        Guard::new(self.tag.take(|| self.lock.try_lock(), || self.lock.lock()))
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.lock.try_lock().map(Guard::new)
    }
}

/// Enough that few of a large machine's threads want the same one at the same moment.
pub const SHARDS: usize = 128;

/// A table that every open or close changes, split up so that they do not all take one lock.
pub struct Sharded<T>(Vec<Padded<Mutex<T>>>);

impl<T: Default> Default for Sharded<T> {
    fn default() -> Self {
        Self((0..SHARDS).map(|_| Padded::default()).collect())
    }
}

impl<T> Sharded<T> {
    /// The shard of a key, which must be a hash or come from a counter.
    pub fn lock(&self, key: u64) -> MutexGuard<'_, T> {
        self.0[key as usize % SHARDS].lock()
    }

    /// Locks one after the other.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, T>> {
        self.0.iter().map(|shard| shard.lock())
    }
}

/// An `RwLock` for what every open reads and hardly anything changes. Readers on different threads mostly touch
/// different memory, and a writer takes the lock of each.
#[derive(Default)]
pub struct ReadMostly<T>(ShardedLock<T>);

impl<T> ReadMostly<T> {
    pub fn new(value: T) -> Self {
        Self(ShardedLock::new(value))
    }

    /// As with the other locks, a panic of an earlier holder is no reason to fail.
    pub fn read(&self) -> Guard<ShardedLockReadGuard<'_, T>> {
        Guard::new(self.0.read().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn write(&self) -> Guard<ShardedLockWriteGuard<'_, T>> {
        Guard::new(self.0.write().unwrap_or_else(PoisonError::into_inner))
    }
}

#[derive(Debug, Default)]
pub struct RwLock<T> {
    lock: parking_lot::RwLock<T>,
    tag: Tag,
}

impl<T> RwLock<T> {
    pub const fn new(value: T) -> Self {
        Self { lock: parking_lot::RwLock::new(value), tag: Tag::new() }
    }

    pub fn read(&self) -> Guard<parking_lot::RwLockReadGuard<'_, T>> {
        Guard::new(self.tag.take(|| self.lock.try_read(), || self.lock.read()))
    }

    pub fn write(&self) -> Guard<parking_lot::RwLockWriteGuard<'_, T>> {
        Guard::new(self.tag.take(|| self.lock.try_write(), || self.lock.write()))
    }
}

pub type SharedIoGuard<'a, T = ()> = parking_lot::RwLockReadGuard<'a, T>;
pub type ExclusiveIoGuard<'a, T = ()> = parking_lot::RwLockWriteGuard<'a, T>;

/// Waiting for it is waiting for somebody else's I/O, so it is taken before any `Mutex` or `RwLock`.
#[derive(Default)]
pub struct IoLock<T = ()> {
    lock: parking_lot::RwLock<T>,
    tag: Tag,
}

impl<T> IoLock<T> {
    pub const fn new(value: T) -> Self {
        Self { lock: parking_lot::RwLock::new(value), tag: Tag::new() }
    }

    /// A thread must not take it twice: the second time would wait behind anybody who has asked for `exclusive`.
    pub fn shared(&self, io: &Blocking) -> SharedIoGuard<'_, T> {
        io.run(|| self.tag.take(|| self.lock.try_read(), || self.lock.read()))
    }

    pub fn exclusive(&self, io: &Blocking) -> ExclusiveIoGuard<'_, T> {
        io.run(|| self.tag.take(|| self.lock.try_write(), || self.lock.write()))
    }
}

/// Counts how often something has happened, so that a thread can wait for the next time without missing it.
#[derive(Default)]
pub struct EventCount {
    count: parking_lot::Mutex<u64>,
    raised: parking_lot::Condvar,
}

impl EventCount {
    /// Read this before looking at the state that the event changes.
    pub fn get(&self) -> u64 {
        *self.count.lock()
    }

    pub fn raise(&self) {
        *self.count.lock() += 1;
        self.raised.notify_all();
    }

    /// Waits until the count is past `seen`. False if the time ran out first.
    pub fn wait_past(&self, io: &Blocking, seen: u64, timeout: Duration) -> bool {
        io.run(|| !self.raised.wait_while_for(&mut self.count.lock(), |count| *count == seen, timeout).timed_out())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::on_own_thread;

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic(expected = "a lock is held across I/O")]
    fn io_under_a_mutex_panics() {
        let mutex = Mutex::new(());
        let _guard = mutex.lock();
        on_own_thread(|io| io.run(|| ()));
    }

    #[test]
    fn a_released_mutex_and_a_held_io_lock_do_not_count() {
        drop(Mutex::new(()).lock());
        let file = IoLock::new(());
        on_own_thread(|io| {
            let _guard = file.exclusive(io);
            assert!(!holds_a_lock());
        });
    }
}
