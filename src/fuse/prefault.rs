//! Putting each FUSE thread's buffer in memory before it reads its first request.
//!
//! The kernel takes no page fault for a process that is being killed. If it meets one while it copies a request to the
//! daemon, it fails that request with EIO, and it is never sent again. fuser's buffers are its own, so each thread is
//! given one made-up request, which shows where its buffer is: fuser's `Request` is a view of the header at the
//! buffer's start. If fuser changes that, `a_kill_while_the_kernel_copies_a_write_to_the_daemon_fails_no_call` fails.

use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use fuser::Request;

/// Requests are sent again only after this, so it is short of `wait_for_resent_requests`.
const THREADS_START_WITHIN: Duration = Duration::from_secs(3);

pub struct Prefault {
    bytes: usize,
    arrived: Sender<()>,
    is_over: OnceLock<()>,
}

impl Prefault {
    /// `bytes` is the size of the largest request. The receiver is for `wait_for`.
    pub fn new(bytes: usize) -> (Self, Receiver<()>) {
        let (arrived, arrivals) = channel();
        (Self { bytes, arrived, is_over: OnceLock::new() }, arrivals)
    }

    /// Keeps the thread until the warm-up is over, so that no other takes two of its requests.
    pub fn hold_if_under_way(&self, request: &Request) {
        if self.is_over.get().is_some() {
            return;
        }
        let page = rustix::param::page_size();
        let buffer = std::ptr::from_ref(request).cast_mut().map_addr(|address| address / page * page);
        // SAFETY: this advice changes no byte, and fails for memory that is not mapped.
        unsafe { libc::madvise(buffer.cast(), self.bytes + 2 * page, libc::MADV_POPULATE_WRITE) };
        let _ = self.arrived.send(());
        self.is_over.wait();
    }

    pub fn wait_for(arrivals: &Receiver<()>, threads: usize) {
        let _ = (0..threads).try_for_each(|_| arrivals.recv_timeout(THREADS_START_WITHIN));
    }

    pub fn end(&self) {
        let _ = self.is_over.set(());
    }
}
