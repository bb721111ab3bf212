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
        super::spawn(self.track(task).map(drop));
    }

    /// The same, for a task that also ends when its handle is dropped.
    pub fn spawn_owned<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> OwnedTask<T> {
        Box::pin(super::spawn_owned(self.track(work)).map(|outcome| outcome?.ok_or(TaskError::Stopped)))
    }

    /// It is boxed first, because each `async` wrapper would keep room for another copy of it.
    fn track<F: Future>(&self, work: F) -> impl Future<Output = Option<F::Output>> + use<F> {
        self.running.track_future(self.stopping.clone().run_until_cancelled_owned(Box::pin(work)))
    }

    /// Must not be called from one of the set's own tasks, which would wait for itself.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.running.close();
        self.running.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_holds_no_second_copy_of_its_work() {
        let work = std::future::ready([0_u8; 4096]);
        assert!(size_of_val(&Tasks::default().track(work)) < 4096);
    }
}
