//! `reload`.

use std::path::Path;

use anyhow::ensure;

use super::CommandResult;
use super::mount_path::MountPath;
use super::output::Output;
use crate::control::request::{GetStatus, Reload};

pub fn reload(mountpoint: &Path, output: Output) -> CommandResult {
    let mount = MountPath::find(mountpoint)?;
    ensure!(
        mount.ask(GetStatus { path: String::new(), scan_millis: None })?.daemon_pid != 0,
        "{} was mounted by a tierfs that cannot reload; unmount it and mount it again",
        mount.mountpoint().display()
    );
    let reloaded = mount.ask(Reload)?;
    output.report(&reloaded, || {
        if reloaded.changes.is_empty() {
            return vec![format!("read {} again; nothing has changed", reloaded.config)];
        }
        reloaded.changes.iter().map(ToString::to_string).collect()
    });
    Ok(true)
}
