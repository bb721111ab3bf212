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

/// A thread that takes longer goes without its pin.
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

    /// Unlike a pin, this is always allowed.
    fn populate(&self) {
        let libc::iovec { iov_base, iov_len } = self.as_iovec();
        // SAFETY: this advice changes no byte, and fails for memory that is not mapped.
        unsafe { libc::madvise(iov_base, iov_len, libc::MADV_POPULATE_WRITE) };
    }
}

/// They stay pinned while the ring lives. It pins all or none, so a low memlock limit is left to the user's programs.
fn pin(buffers: &[Buffer]) -> io::Result<IoUring> {
    let ring = IoUring::new(1)?;
    let iovecs: Vec<_> = buffers.iter().map(Buffer::as_iovec).collect();
    // SAFETY: nothing is ever submitted to this ring, so it neither reads nor writes the buffers. It holds their pages
    // by itself, so they may be freed before it is.
    unsafe { ring.submitter().register_buffers(&iovecs) }?;
    Ok(ring)
}

pub struct RequestBuffers {
    largest_payload: usize,
    found: Sender<Buffer>,
    pins: OnceLock<IoUring>,
    are_threads_released: OnceLock<()>,
}

impl RequestBuffers {
    /// The receiver is for `pin_when_found`.
    pub fn new(largest_payload: usize) -> (Self, Receiver<Buffer>) {
        let (found, receiver) = channel();
        (Self { largest_payload, found, pins: OnceLock::new(), are_threads_released: OnceLock::new() }, receiver)
    }

    /// For the made-up request. Keeps the thread until `release_threads`, so that none takes two of those.
    pub fn report_and_wait(&self, request: &Request) {
        if self.are_threads_released.get().is_some() {
            return;
        }
        let buffer = Buffer::around(request, self.largest_payload);
        buffer.populate();
        let _ = self.found.send(buffer);
        self.are_threads_released.wait();
    }

    /// Returns when every thread has reported.
    pub fn pin_when_found(&self, found: &Receiver<Buffer>, threads: usize) {
        let buffers: Vec<_> = (0..threads).map_while(|_| found.recv_timeout(THREADS_START_WITHIN).ok()).collect();
        match pin(&buffers) {
            Ok(ring) => drop(self.pins.set(ring)),
            // Usual in a container, or for a user with the default memlock limit.
            Err(error) => tracing::debug!(%error, "cannot pin the request buffers"),
        }
    }

    pub fn release_threads(&self) {
        let _ = self.are_threads_released.set(());
    }
}
