//! Work that waits for a disk.
//!
//! A function that may wait for a disk says so in its signature: it is `async`, or it takes a `&Blocking`. An `async`
//! function gets one from `Pool::run`, and a thread that tokio does not need gets one from `on_own_thread`.

use std::marker::PhantomData;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::{Notify, Semaphore};

/// Proof that the current thread may wait for a disk. It cannot leave that thread, or be kept across an `await`.
pub struct Blocking {
    _not_send: PhantomData<*const ()>,
}

impl Blocking {
    const fn new() -> Self {
        Self { _not_send: PhantomData }
    }

    /// A unit test's thread runs nothing else.
    #[cfg(test)]
    pub const fn in_test() -> &'static Self {
        &Self { _not_send: PhantomData }
    }

    /// Wraps the system call or database call that does the waiting.
    #[track_caller]
    pub fn run<T>(&self, call: impl FnOnce() -> T) -> T {
        assert!(!crate::sync::holds_a_lock(), "a lock is held across I/O");
        call()
    }
}

/// Each pool has its own bound on threads, so a disk that hangs cannot take the threads that other work needs.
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
    /// Looks at other processes through /proc, which wait while the process is in an `execve`.
    Proc,
}

const POOL_THREADS: [usize; 5] = [256, 128, 256, 64, 128];
/// Beyond the pools, tokio needs a few threads for its own use, such as name lookups.
const OTHER_THREADS: usize = 64;

static POOLS: LazyLock<[ThreadBudget; POOL_THREADS.len()]> = LazyLock::new(|| POOL_THREADS.map(ThreadBudget::new));
/// A wake-up is lost if it goes to a future that nobody polls, so those who wait also look by themselves.
const LOOK_FOR_A_THREAD_EVERY: Duration = Duration::from_millis(20);

/// The threads that one pool may block.
///
/// Only a future that is being polled can take one. A semaphore would hand its permits to those in its queue, and a
/// future that is set aside there, as in a `FuturesOrdered` whose owner is busy, would keep one from everybody else.
struct ThreadBudget {
    free: Semaphore,
    freed: Notify,
}

struct BudgetedThread<'a>(&'a ThreadBudget);

impl ThreadBudget {
    fn new(threads: usize) -> Self {
        Self { free: Semaphore::new(threads), freed: Notify::new() }
    }

    async fn take(&self) -> BudgetedThread<'_> {
        loop {
            if let Ok(permit) = self.free.try_acquire() {
                permit.forget();
                return BudgetedThread(self);
            }
            let _ = tokio::time::timeout(LOOK_FOR_A_THREAD_EVERY, self.freed.notified()).await;
        }
    }
}

impl Drop for BudgetedThread<'_> {
    fn drop(&mut self) {
        self.0.free.add_permits(1);
        self.0.freed.notify_one();
    }
}

/// What tokio must allow for every pool to be full at once.
pub fn max_blocking_threads() -> usize {
    POOL_THREADS.iter().sum::<usize>() + OTHER_THREADS
}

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
        let _thread = POOLS[self as usize].take().await;
        block_in_place(|| work(&Blocking::new()))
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

/// For system calls about a file that is open or was just written, which the kernel answers from memory. They cost
/// less than a pool's change of threads.
pub fn without_waiting<T>(work: impl FnOnce(&Blocking) -> T) -> T {
    work(&Blocking::new())
}

/// For destructors, which can neither take a `Blocking` nor wait for a pool.
pub fn in_destructor<T>(work: impl FnOnce(&Blocking) -> T) -> T {
    block_in_place(|| work(&Blocking::new()))
}

/// Hands the other tasks of this thread to another one first.
#[expect(clippy::disallowed_methods, reason = "this is the one place that may")]
fn block_in_place<T>(work: impl FnOnce() -> T) -> T {
    if !is_in_task() {
        return work();
    }
    // A runtime with one thread, as in the unit tests, has nobody to hand the other tasks to.
    match tokio::runtime::Handle::current().runtime_flavor() {
        tokio::runtime::RuntimeFlavor::CurrentThread => work(),
        _ => tokio::task::block_in_place(work),
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_waiter_that_is_set_aside_keeps_no_thread_from_the_others() {
        let budget = ThreadBudget::new(1);
        let taken = budget.take().await;
        let mut set_aside = Box::pin(budget.take());
        let mut waiting = Box::pin(budget.take());
        assert!((&mut set_aside).now_or_never().is_none());
        assert!((&mut waiting).now_or_never().is_none());
        drop(taken);
        assert!(tokio::time::timeout(Duration::from_secs(60), waiting).await.is_ok());
    }
}
