//! Which thread a request runs on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fuser::{Request, RequestId};
use futures_util::FutureExt;

use super::operations::Operations;
use crate::vfs::{Operation, Span, Vfs};

/// A request that is being answered.
pub struct Ticket {
    span: Span,
    /// With its thread, for a request that changes nothing and so can end with its caller.
    may_end_early: Option<(RequestId, u32)>,
}

impl Ticket {
    pub fn uninterruptible(self) -> Self {
        Self { may_end_early: None, ..self }
    }
}

impl Operations {
    pub(super) fn begin(&self, operation: Operation, request: &Request) -> Ticket {
        let may_end_early = (operation != Operation::Change).then(|| (request.request_id(), request.pid()));
        Ticket { span: self.vfs.activity.begin(operation, request.pid()), may_end_early }
    }

    /// Runs a request on this thread for as long as it need not wait, so hits never change threads.
    /// After a panic the reply is dropped, which answers EIO, and the thread lives on.
    pub(super) fn serve<F>(&self, ticket: Ticket, request: impl FnOnce(Arc<Vfs>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let _in_runtime = self.runtime.enter();
        let mut request = Box::pin(request(self.vfs.clone()));
        if let Ok(Poll::Pending) =
            catch_unwind(AssertUnwindSafe(|| request.as_mut().poll(&mut Context::from_waker(Waker::noop()))))
        {
            self.serve_aside(ticket, |_| request);
        }
    }

    /// For a request that may keep a disk busy for long, and so must not occupy a FUSE thread.
    pub(super) fn serve_aside<F>(&self, Ticket { span, may_end_early }: Ticket, request: impl FnOnce(Arc<Vfs>) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let request = request(self.vfs.clone()).map(|()| drop(span));
        match may_end_early {
            Some(caller) => self.runtime.spawn(self.interrupts.unless_killed(caller, request)),
            None => self.runtime.spawn(request),
        };
    }
}
