//! Which thread a request runs on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fuser::Request;
use futures_util::FutureExt;
use tokio::runtime::{EnterGuard, Handle};

use super::interrupts::{Interrupts, WaitingCaller};
use super::unanswered::{self, UnansweredRequests};
use crate::vfs::{RequestKind, RequestSpan, Vfs};

/// A request that is being answered.
pub struct Ticket {
    id: u64,
    span: RequestSpan,
    /// For a request that changes nothing, and so can end with its caller.
    may_end_with: Option<WaitingCaller>,
}

impl Ticket {
    pub fn uninterruptible(self) -> Self {
        Self { may_end_with: None, ..self }
    }
}

/// Runs requests on the FUSE threads, and hands them to tokio when they have to wait.
pub struct Dispatcher {
    vfs: Arc<Vfs>,
    runtime: Handle,
    pub interrupts: Arc<Interrupts>,
    pub unanswered: Arc<UnansweredRequests>,
}

impl Dispatcher {
    pub fn new(vfs: Arc<Vfs>, runtime: Handle, unanswered: Arc<UnansweredRequests>) -> Self {
        Self { vfs, runtime, interrupts: Arc::default(), unanswered }
    }

    pub fn begin(&self, operation: RequestKind, request: &Request) -> Ticket {
        let caller = WaitingCaller { request: request.request_id(), thread: request.pid() };
        let may_end_with = (operation != RequestKind::Change).then_some(caller);
        self.unanswered.record_arrival(request);
        let span = self.vfs.activity.begin(operation, request.uid().unwrap_or(u32::MAX), request.pid());
        Ticket { id: unanswered::id_of(request), span, may_end_with }
    }

    /// While this lives, the current thread can start tasks.
    pub fn enter_runtime(&self) -> EnterGuard<'_> {
        self.runtime.enter()
    }

    /// Runs a request on this thread for as long as it need not wait, so hits never change threads. After a panic the
    /// reply is dropped, which answers EIO, and the thread lives on.
    pub fn serve<F>(&self, ticket: Ticket, request: impl FnOnce(Arc<Vfs>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let _in_runtime = self.enter_runtime();
        let mut request = Box::pin(request(self.vfs.clone()));
        let first_poll = || request.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        if let Ok(Poll::Pending) = catch_unwind(AssertUnwindSafe(first_poll)) {
            self.serve_aside(ticket, |_| request);
        }
    }

    /// For a request that may keep a disk busy for long, and so must not occupy a FUSE thread.
    pub fn serve_aside<F>(&self, Ticket { id, span, may_end_with }: Ticket, request: impl FnOnce(Arc<Vfs>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let record = self.unanswered.record_wait(id);
        let request = request(self.vfs.clone()).map(|()| drop((span, record)));
        match may_end_with {
            Some(caller) => self.runtime.spawn(self.interrupts.unless_killed(caller, request)),
            None => self.runtime.spawn(request),
        };
    }
}
