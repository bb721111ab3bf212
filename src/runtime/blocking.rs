//! Work that waits for a disk.
//!
//! A function that may wait for a disk says so in its signature: it is `async`, or it takes a `&Blocking`. An `async`
//! function gets one from `Pool::run`, and a thread that tokio does not need gets one from `on_own_thread`.

use std::marker::PhantomData;

use tokio::sync::Semaphore;

/// Proof that the current thread may wait for a disk. It cannot leave that thread, or be kept across an `await`.
pub struct Blocking {
    is_assumed: bool,
    _not_send: PhantomData<*const ()>,
}

impl Blocking {
    const fn new() -> Self {
        Self { is_assumed: false, _not_send: PhantomData }
    }

    /// For callers that do not pass a `Blocking` down yet.
    pub const fn assumed() -> &'static Self {
        &Self { is_assumed: true, _not_send: PhantomData }
    }

    /// Wraps the system call or database call that does the waiting.
    #[track_caller]
    pub fn run<T>(&self, call: impl FnOnce() -> T) -> T {
        if self.is_assumed {
            return legacy_blocking(call);
        }
        assert!(!crate::sync::holds_a_lock(), "a lock is held across I/O");
        call()
    }
}

/// Each pool has its own bound on threads, so a disk that hangs delays only those who need it.
#[derive(Clone, Copy)]
pub enum Pool {
    /// The cache disks and the index.
    Cache,
    /// The staging disk and the journal.
    Staging,
    /// Sources that are local folders, and the other system calls of store clients.
    Store,
    /// Long passes that no program waits for, such as those of jobs.
    Background,
}

const POOL_THREADS: [usize; 4] = [256, 128, 256, 64];
/// What tokio needs for every pool to be full at once, with some left for its own use, such as name lookups.
pub const MAX_BLOCKING_THREADS: usize = POOL_THREADS[0] + POOL_THREADS[1] + POOL_THREADS[2] + POOL_THREADS[3] + 64;
static POOLS: [Semaphore; 4] = [
    Semaphore::const_new(POOL_THREADS[0]),
    Semaphore::const_new(POOL_THREADS[1]),
    Semaphore::const_new(POOL_THREADS[2]),
    Semaphore::const_new(POOL_THREADS[3]),
];

impl Pool {
    /// Runs `work` on the current thread, and lets other tasks go on meanwhile.
    ///
    /// It yields only if the pool is full, and then before `work` begins. So steps that a cancellation must not
    /// separate belong in one call. Other futures of the same task stand still until `work` returns.
    pub async fn run<T>(self, work: impl FnOnce(&Blocking) -> T) -> T {
        // A FUSE thread polls a request for as long as it need not wait. Those threads are a bounded pool already.
        if !is_in_task() {
            return work(&Blocking::new());
        }
        let pool = &POOLS[self as usize];
        let _permit = match pool.try_acquire() {
            Ok(permit) => Ok(permit),
            Err(_) => pool.acquire().await,
        };
        legacy_blocking(|| work(&Blocking::new()))
    }
}

fn is_in_task() -> bool {
    tokio::task::try_id().is_some()
}

/// For a thread that runs no tasks: the main one, a FUSE thread, or one from `spawn_thread`.
#[track_caller]
pub fn on_own_thread<T>(work: impl FnOnce(&Blocking) -> T) -> T {
    debug_assert!(!is_in_task(), "a task must block through a `Pool`");
    work(&Blocking::new())
}

/// For destructors, which can neither take a `Blocking` nor wait for a pool.
pub fn in_destructor<T>(work: impl FnOnce(&Blocking) -> T) -> T {
    legacy_blocking(|| work(&Blocking::new()))
}

/// For callers that do not use a `Pool` yet.
#[expect(clippy::disallowed_methods, reason = "this is the one place that may")]
pub fn legacy_blocking<T>(work: impl FnOnce() -> T) -> T {
    if !is_in_task() {
        return work();
    }
    // A runtime with one thread, as in the unit tests, has nobody to hand the other tasks to.
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::CurrentThread => work(),
        _ => tokio::task::block_in_place(work),
    }
}
