//! Looking up paths in the daemon's own mount.
//!
//! Once the daemon has read a request, nothing interrupts the caller's wait for the reply. If the daemon is killed then
//! and the caller is one of its threads, that thread keeps `/dev/fuse` open, so the kernel never fails the request. The
//! process would stay for ever, with its lock on the cache folder.

use std::io;

/// Runs `work` on a thread that shares no descriptor with the others, apart from the three standard streams.
///
/// # Safety
///
/// `work` must not use or drop a descriptor that was opened outside it, nor let one of its own get out. The same number
/// means another file on that thread.
pub unsafe fn without_descriptors<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let close_and_work = || {
        // SAFETY: the call takes only integers. It closes nothing for the other threads, and the caller has promised
        // that this one needs none of their descriptors.
        let outcome = unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
        if outcome == 0 { work() } else { Err(io::Error::last_os_error()) }
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, close_and_work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
