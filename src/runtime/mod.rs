//! Tasks, blocking work and the disk's sync points.
//!
//! Code that goes through this module and `clock` can run in the simulation, which puts a seeded
//! scheduler and a disk that loses power in their place.

mod blocking;
mod race;
#[cfg(test)]
pub mod simulated;
mod tasks;

use std::fs::{self, File};
use std::io;
use std::panic::AssertUnwindSafe;
use std::path::Path;

use futures_util::FutureExt;
use futures_util::future::RemoteHandle;

pub use blocking::{Blocking, Pool, in_destructor, max_blocking_threads, on_own_thread, without_waiting};
#[cfg(test)]
pub use race::race;
pub use race::race_point;
pub use tasks::{OwnedTask, TaskError, Tasks};

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("an internal error; see the log")]
pub struct Panicked;

/// The result of a task. Dropping it cancels the task.
pub type Task<T> = RemoteHandle<Result<T, Panicked>>;

/// Starts a task that nobody waits for.
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    #[cfg(test)]
    if simulated::is_running() {
        return simulated::spawn(task);
    }
    #[expect(clippy::disallowed_methods, reason = "this is the one place that may")]
    tokio::spawn(task);
}

/// Starts a task that ends when its handle is dropped.
pub fn spawn_owned<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Task<T> {
    let caught = AssertUnwindSafe(work).catch_unwind().map(|outcome| outcome.map_err(|_| Panicked));
    let (task, handle) = caught.remote_handle();
    spawn(task);
    handle
}

/// Starts a thread that nobody waits for. It is for work of which there is only one piece, such as a maintenance loop.
pub fn spawn_thread(work: impl FnOnce(&Blocking) + Send + 'static) {
    #[cfg(test)]
    if simulated::is_running() {
        return on_own_thread(work);
    }
    std::thread::spawn(|| on_own_thread(work));
}

/// Makes a file or folder survive a power cut. It is no `fdatasync`, because after a crash the ctime
/// tells whether a file has changed since.
pub fn sync_file(file: &File) -> io::Result<()> {
    fail::fail_point!("sync-file", |_| Err(io::Error::from_raw_os_error(libc::EIO)));
    #[cfg(test)]
    if simulated::is_running() {
        return simulated::sync_file(file);
    }
    file.sync_all()
}

/// For files that hold the only copy of something.
pub fn remove_file(path: &Path) -> io::Result<()> {
    // Destructors run when a simulated process is killed. In a real one they do not.
    #[cfg(test)]
    if simulated::is_dead() {
        return Ok(());
    }
    fs::remove_file(path)
}

/// Tests kill the daemon at these steps: with `return(daemon)` it alone, and with `return` its supervisor too. With
/// `return(first-daemon)`, later daemons of the mount are spared. In a normal build this is empty.
pub fn crash_point(_step: &str) {
    #[cfg(test)]
    simulated::crash_point(_step);
    fail::fail_point!(_step, |victim: Option<String>| {
        let is_first = || std::env::home_dir().is_some_and(|home| fs::create_dir(home.join(".killed")).is_ok());
        if victim.as_deref() == Some("first-daemon") && !is_first() {
            return;
        }
        use rustix::process::{Signal, getpid, getppid, kill_process};
        for process in getppid().filter(|_| victim.is_none()).into_iter().chain([getpid()]) {
            let _ = kill_process(process, Signal::KILL);
        }
    });
}
