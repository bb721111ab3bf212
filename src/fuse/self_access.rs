//! Looking up paths in the daemon's own mount.
//!
//! Once the daemon has read a request, nothing interrupts the caller's wait for the reply. If the daemon is killed then
//! and the caller is one of its threads, that thread keeps `/dev/fuse` open, so the kernel never fails the request. The
//! process would stay for ever, with its lock on the cache folder.

use std::io;
use std::os::fd::RawFd;

const FIRST_AFTER_STREAMS: u32 = 3;

/// Gives this thread a table of descriptors of its own, and closes some in that. It takes Linux 5.9.
///
/// # Safety
///
/// The thread must never again use or drop one of those descriptors.
unsafe fn close_for_this_thread(first: u32, last: u32) -> io::Result<()> {
    // SAFETY: the call takes only integers, and closes nothing for the other threads.
    let outcome = unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// From now on this thread shares no descriptor with the others, apart from `kept` and the three standard streams.
///
/// # Safety
///
/// The thread must never again use or drop any other descriptor.
pub unsafe fn keep_only_descriptor(kept: RawFd) -> io::Result<()> {
    let kept = kept.unsigned_abs();
    // SAFETY: the caller has promised that the thread needs none of these.
    unsafe {
        close_for_this_thread(kept + 1, u32::MAX)?;
        close_for_this_thread(FIRST_AFTER_STREAMS, kept - 1)
    }
}

/// Runs `work` on a thread that shares no descriptor with the others, apart from the three standard streams.
///
/// # Safety
///
/// `work` must not use or drop a descriptor that was opened outside it, nor let one of its own get out. The same number
/// means another file on that thread.
pub unsafe fn without_descriptors<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let close_and_work = || {
        // SAFETY: the caller has promised that this thread needs none of the others' descriptors.
        unsafe { close_for_this_thread(FIRST_AFTER_STREAMS, u32::MAX) }?;
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, close_and_work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
