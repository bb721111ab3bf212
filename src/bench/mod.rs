//! Emulated training and checkpointing on any folder. It knows nothing of tierfs but through `BenchHost`.

mod checkpoint;
mod data;
mod epoch;
mod html;
mod summary;
mod training;

use std::io;
use std::path::Path;

use serde::Serialize;

pub use checkpoint::{CheckpointResult, checkpoint};
pub use html::html;
pub use summary::{Setup, verdict};
pub use training::{TrainingPlan, TrainingResult, Workload, training};

pub const UNOFFICIAL: &str = "Unofficial. The workloads have the shapes of MLPerf Storage v2.0 for an H100, but these are not MLPerf results, and MLCommons has not verified them.";

/// What a run needs from its surroundings.
///
/// The run closes a folder's files before it asks for them to be made durable or cold. The host must answer
/// `is_interrupted` cheaply and on any thread, because it is asked at each read, and must not go back on a yes.
pub trait BenchHost: Sync {
    /// Returns once the files' bytes are wherever this filesystem keeps them for good.
    fn make_durable(&self, folder: &Path) -> io::Result<()>;
    /// Has the next read of the files come from there.
    fn make_cold(&self, folder: &Path) -> io::Result<()>;
    /// Tells the user what the run is doing now.
    fn announce(&self, what: &str);
    fn is_interrupted(&self) -> bool;

    /// Fails once the user has interrupted the run.
    fn go_on(&self) -> io::Result<()> {
        if self.is_interrupted() { Err(io::Error::other("interrupted")) } else { Ok(()) }
    }
}

#[derive(Serialize)]
pub struct Results {
    pub verdict: String,
    pub setup: Setup,
    pub label: &'static str,
    pub dir: String,
    pub notes: Vec<String>,
    pub training: Vec<TrainingResult>,
    pub checkpoint: Option<CheckpointResult>,
    pub missed_targets: Vec<String>,
}

/// Runs `work` for each number below `count`, each on its own thread.
fn on_threads<T: Send>(count: usize, work: impl Fn(usize) -> io::Result<T> + Sync) -> io::Result<Vec<T>> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            (0..count).map(|index| std::thread::Builder::new().spawn_scoped(scope, move || work(index))).collect();
        threads.into_iter().map(|thread| thread?.join().map_err(|_| io::Error::other("a thread panicked"))?).collect()
    })
}
