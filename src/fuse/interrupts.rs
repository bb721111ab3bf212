//! Letting a killed program go. The kernel makes it wait for its request even then. Other signals
//! interrupt only the wait for a lock, since few programs expect EINTR from a file.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fuser::RequestId;
use tokio::sync::Notify;

use super::caller;
use crate::sync::Mutex;

/// The kernel tells of the first signal only, which need not be the one that kills.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A dropped request answers EIO, which makes the kernel drop a folder that it was only checking. Such
/// a check ends within this.
const GRACE: Duration = Duration::from_secs(4);

/// A request, and the thread that waits for its answer.
#[derive(Clone, Copy)]
pub struct WaitingCaller {
    pub request: RequestId,
    pub thread: u32,
}

/// The requests that are waiting, and may be dropped half done.
#[derive(Default)]
pub struct Interrupts(Mutex<HashMap<RequestId, Arc<Notify>>>);

impl Interrupts {
    /// Runs `work` until it ends or its caller is killed.
    pub fn unless_killed<F: Future<Output = ()>>(
        self: &Arc<Self>,
        WaitingCaller { request, thread }: WaitingCaller,
        work: F,
    ) -> impl Future<Output = ()> + use<F> {
        let interrupts = self.clone();
        let signalled = self.0.lock().entry(request).or_default().clone();
        async move {
            let killed = async {
                signalled.notified().await;
                tokio::time::sleep(GRACE).await;
                while !caller::is_killed(thread) {
                    tokio::time::sleep(LOOK_EVERY).await;
                }
            };
            tokio::select! { () = work => {}, () = killed => {} }
            interrupts.0.lock().remove(&request);
        }
    }

    /// `None` if the caller gets any signal before `work` ends.
    pub fn unless_signalled<F: Future>(
        self: &Arc<Self>,
        request: RequestId,
        work: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F> {
        let interrupts = self.clone();
        let signalled = self.0.lock().entry(request).or_default().clone();
        async move {
            let outcome = tokio::select! {
                biased;
                outcome = work => Some(outcome),
                () = signalled.notified() => None,
            };
            interrupts.0.lock().remove(&request);
            outcome
        }
    }

    pub fn record_signal(&self, request: RequestId) {
        if let Some(signalled) = self.0.lock().get(&request) {
            signalled.notify_one();
        }
    }
}
