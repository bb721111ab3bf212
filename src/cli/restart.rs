//! `restart`.

use std::path::Path;

use anyhow::ensure;

use super::CommandResult;
use super::mount_path::MountPath;
use super::output::{Output, complain};
use crate::control::request::{GetStatus, Restart};

pub fn restart(mountpoint: &Path, output: Output) -> CommandResult {
    let mount = MountPath::find(mountpoint)?;
    let before = mount.ask(GetStatus { path: String::new(), scan_millis: None })?;
    ensure!(
        before.daemon_pid != 0,
        "{} was mounted by a tierfs that cannot hand a mount over; unmount it and mount it again, \
        under systemd with `systemctl stop` and `systemctl start`",
        mount.mountpoint().display()
    );
    let restarted = mount.ask(Restart { earlier_restarts: before.daemon_restarts })?;
    output.report(&restarted, || vec![format!("restarted; tierfs {} serves it now", restarted.version)]);
    if let Some(error) = &restarted.config_error {
        complain(format!("warning: the config file has not been applied: {error}"));
    }
    Ok(true)
}
