//! Tasks that end together.

use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// The background tasks of one owner, such as a volume. Clones stand for the same set.
///
/// Once `stop` has returned, every task of the set has been dropped, and one that is spawned later never runs.
#[derive(Clone, Default)]
pub struct Tasks {
    stopping: CancellationToken,
    running: TaskTracker,
}

impl Tasks {
    /// The task is dropped at its next `await` when the set is stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let stopping = self.stopping.clone();
        super::spawn(self.running.track_future(async move {
            stopping.run_until_cancelled(task).await;
        }));
    }

    /// Must not be called from one of the set's own tasks, which would wait for itself.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.running.close();
        self.running.wait().await;
    }
}
