//! Keeping each FUSE thread's buffer in memory, from before it reads its first request.
//!
//! The kernel takes no page fault for a process that is being killed. If it meets one while it copies a request to the
//! daemon, it fails that request with EIO, and it is never sent again. A page faults when it is first touched, and
//! again whenever the kernel moves it, as compaction does on any busy machine. `mlock` does not stop that. Pinning
//! does, and registering a buffer with io_uring is how a program asks for a pin.
//!
//! fuser's buffers are its own, so each thread is given one made-up request, which shows where its buffer is: fuser's
//! `Request` is a view of the header at the buffer's start. If fuser changes that, `restarts::buffers` fails.

use std::io;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use fuser::Request;
use io_uring::IoUring;
use rustix::thread::{SecureComputingMode, secure_computing_mode};

use crate::clock::Instant;

/// Requests are sent again only after this, so it must be short of `wait_for_resent_requests`.
const THREADS_START_WITHIN: Duration = Duration::from_secs(3);

/// The whole pages of a thread's buffer that a request can reach.
pub struct Buffer {
    address: usize,
    bytes: usize,
}

impl Buffer {
    fn around(request: &Request, largest_payload: usize) -> Self {
        let page = rustix::param::page_size();
        let header = std::ptr::from_ref(request).expose_provenance();
        // The header starts anywhere in its page, and may end in the next.
        Self { address: header / page * page, bytes: largest_payload + 2 * page }
    }

    fn as_iovec(&self) -> libc::iovec {
        libc::iovec { iov_base: std::ptr::with_exposed_provenance_mut(self.address), iov_len: self.bytes }
    }

    /// Faults the pages in. Unlike a pin, this needs no privilege.
    fn populate(&self) {
        let libc::iovec { iov_base, iov_len } = self.as_iovec();
        // SAFETY: this advice changes no byte, and fails for memory that is not mapped.
        unsafe { libc::madvise(iov_base, iov_len, libc::MADV_POPULATE_WRITE) };
    }
}

/// The buffers stay pinned until the ring is dropped. If they do not all fit the memlock limit, none is pinned, so
/// tierfs does not use up a small limit that the user's other programs share.
fn pin(buffers: &[Buffer]) -> io::Result<IoUring> {
    // A filter may kill the caller of io_uring, and there is no asking it first.
    if secure_computing_mode() == Ok(SecureComputingMode::Filter) {
        return Err(io::Error::other("a seccomp filter is in force"));
    }
    let ring = IoUring::new(1)?;
    let iovecs: Vec<_> = buffers.iter().map(Buffer::as_iovec).collect();
    // SAFETY: nothing is ever submitted to this ring, so it neither reads nor writes the buffers. It holds their pages
    // by itself, so they may be freed before it is.
    unsafe { ring.submitter().register_buffers(&iovecs) }?;
    Ok(ring)
}

pub struct RequestBuffers {
    largest_payload: usize,
    reports: Sender<Buffer>,
    /// Kept only to hold the pins, for as long as the session runs.
    ring: OnceLock<IoUring>,
    are_threads_released: OnceLock<()>,
}

impl RequestBuffers {
    /// The receiver is for `pin_when_reported`.
    pub fn new(largest_payload: usize) -> (Self, Receiver<Buffer>) {
        let (reports, receiver) = channel();
        (Self { largest_payload, reports, ring: OnceLock::new(), are_threads_released: OnceLock::new() }, receiver)
    }

    /// Called for every `statfs`. At the start it reports this thread's buffer and blocks until `release_threads`, so
    /// that each thread takes exactly one made-up request.
    pub fn report_and_wait(&self, request: &Request) {
        if self.are_threads_released.get().is_some() {
            return;
        }
        let buffer = Buffer::around(request, self.largest_payload);
        buffer.populate();
        let _ = self.reports.send(buffer);
        self.are_threads_released.wait();
    }

    /// Waits for the threads, and pins the buffers of those that report in time.
    pub fn pin_when_reported(&self, reports: &Receiver<Buffer>, threads: usize) {
        let started = Instant::now();
        let next_report = || reports.recv_timeout(THREADS_START_WITHIN.saturating_sub(started.elapsed())).ok();
        let buffers: Vec<_> = std::iter::from_fn(next_report).take(threads).collect();
        match pin(&buffers) {
            Ok(ring) => {
                let _ = self.ring.set(ring);
            }
            // No warning, since it is usual in a container and for a user with the default memlock limit.
            Err(reason) => tracing::info!(%reason, "the request buffers are not pinned in RAM; a kill may fail a call"),
        }
    }

    pub fn release_threads(&self) {
        let _ = self.are_threads_released.set(());
    }
}
