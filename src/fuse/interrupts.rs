//! Letting a killed program go. The kernel makes it wait for its request even then. Other signals
//! interrupt nothing, since few programs expect EINTR from a file.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fuser::RequestId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::caller;

/// The kernel tells of the first signal only, which need not be the one that kills.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A dropped request answers EIO, which makes the kernel drop a folder that it was only checking. Such
/// a check ends within this.
const GRACE: Duration = Duration::from_secs(4);

/// The requests that are waiting, and may be dropped half done.
#[derive(Default)]
pub struct Interrupts(Mutex<HashMap<RequestId, Arc<Notify>>>);

impl Interrupts {
    /// Runs `work` until it ends or its caller is killed.
    pub fn unless_killed<F: Future<Output = ()>>(
        self: &Arc<Self>,
        (request, thread): (RequestId, u32),
        work: F,
    ) -> impl Future<Output = ()> + use<F> {
        let (interrupts, signalled) = (self.clone(), self.0.lock().entry(request).or_default().clone());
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

    pub fn record_signal(&self, request: RequestId) {
        self.0.lock().get(&request).inspect(|signalled| signalled.notify_one());
    }
}
