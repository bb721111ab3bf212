//! Tasks that end together.

use std::pin::Pin;

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Panicked;

/// Why a task gave no result.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum TaskError {
    #[error(transparent)]
    Panicked(#[from] Panicked),
    #[error("its source has been stopped")]
    Stopped,
}

/// The result of a task of a set. Dropping it cancels the task.
pub type OwnedTask<T> = Pin<Box<dyn Future<Output = Result<T, TaskError>> + Send + Sync>>;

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

    /// The same, for a task that also ends when its handle is dropped.
    pub fn spawn_owned<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> OwnedTask<T> {
        let work = self.running.track_future(self.stopping.clone().run_until_cancelled_owned(work));
        Box::pin(super::spawn_owned(work).map(|outcome| outcome?.ok_or(TaskError::Stopped)))
    }

    /// Must not be called from one of the set's own tasks, which would wait for itself.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.running.close();
        self.running.wait().await;
    }
}
