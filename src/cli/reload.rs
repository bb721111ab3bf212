//! `reload`.

use std::path::Path;

use super::CommandResult;
use super::mount_path::MountPath;
use super::output::Output;
use crate::control::request::Reload;

pub fn reload(mountpoint: &Path, output: Output) -> CommandResult {
    let reloaded = MountPath::find(mountpoint)?.ask(Reload)?;
    output.report(&reloaded, || {
        if reloaded.changes.is_empty() {
            return vec![format!("read {} again; nothing has changed", reloaded.config)];
        }
        reloaded.changes.iter().map(ToString::to_string).collect()
    });
    Ok(true)
}
