//! The process that serves a mount: building its parts, starting them, and stopping them.
//!
//! | type | does |
//! |---|---|
//! | `Node` | builds the parts from the settings, and closes them |
//! | `Succession`, `Supervised` | take over from the daemon before, and deal with the supervisor |
//! | `SourceRecord` | remembers a source, so that `sources::connect` can do without its store |
//! | `Serving` | is what `startup` returns: it waits for the end of the mount, and drains |
//! | `Shutdown` | knows whether the daemon is stopping, and who waits for that |
//! | `ControlService`, `PeerAnswers`, `Monitor` | answer commands, peers and `--metrics` |
//! | `UserService`, `UserUploads` | answer the commands of a mount's other users |
//! | `StatusReporter`, `TreeActions`, `GroupCommands` | what those have in common |
//! | `Reloader`, `SourcePlan` | apply a changed config file |
//! | `Housekeeper` | work that is done by the clock |

mod health;
mod housekeeping;
mod logs;
mod members;
mod metrics;
mod monitor;
mod mount_point;
mod node;
mod peers;
mod process;
mod readiness;
mod reload;
mod reload_sources;
mod requests;
mod serving;
mod shutdown;
mod source_record;
mod sources;
mod startup;
mod status;
mod succession;
mod supervised;
#[cfg(test)]
mod tests;
mod trees;
mod user_uploads;
mod users;
mod warnings;

#[cfg(feature = "measure")]
pub use node::Node;
#[cfg(test)]
pub use peers::serve_group;
pub use process::{exit, ignore_hangups};
pub use requests::ping;
pub use succession::{check_take_over, inherited_config};
#[cfg(test)]
pub use trees::TreeActions;
pub use warnings::{empty_source, folder_warnings, hidden_files, size_beyond_disk};

use crate::config::{InForce, Settings};
use crate::runtime;
use crate::supervisor::{Start, SupervisorLink};

/// Serves a mount until it ends. True if nothing is left to upload. The caller must then `exit`.
/// `settings` are those of `config`. `on_ready` gets the warnings that have been logged about them.
pub fn run(
    config: InForce,
    settings: Settings,
    link: SupervisorLink,
    start: Start,
    on_ready: impl FnOnce(&[String]),
) -> anyhow::Result<bool> {
    process::prepare();
    let workers = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 32);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .max_blocking_threads(runtime::max_blocking_threads())
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        let serving = startup::start(config, settings, link, start, on_ready).await?;
        Ok(serving.run_to_end().await)
    });
    // FUSE threads may still be using it.
    std::mem::forget(runtime);
    outcome
}
