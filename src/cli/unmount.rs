//! `unmount`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::CommandResult;
use super::mount_path::MountPath;
use super::output::{Output, complain};
use super::uploads::{drain, name_leftovers};
use crate::cache::FORMAT_FILE;
use crate::control::protocol::Backlog;
use crate::control::request::{GetUploadedBytes, Leave, ListUploads};
use crate::control::{self, ControlError};
use crate::fuse::table::{self, MountedAt};

/// How long to wait for the daemon's exit before asking whether something else keeps it alive.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub fn unmount(mountpoint: &Path, force: bool, output: Output) -> CommandResult {
    let root = MountPath::find(mountpoint)?;
    ensure!(
        root.resolved() == root.mountpoint(),
        "{} is not a mount point; its mount is at {}",
        root.resolved().display(),
        root.mountpoint().display()
    );
    root.client().check_owner_or_root().map_err(|error| root.explain(error))?;
    match root.client().send(GetUploadedBytes, None) {
        Err(ControlError::Dead) => {
            let mount =
                root.mount().with_context(|| format!("no daemon is running on {}", root.resolved().display()))?;
            complain("its daemon was not running; the next mount resumes whatever was pending");
            if control::is_hung_in_exit(&mount.cache_dir, &mount.mountpoint) {
                table::abort(mount);
            }
            unmount_without_daemon(&root)
        }
        Err(ControlError::SocketGone(socket)) if force => {
            complain(format!("{} is gone; writes that were pending in that folder may be lost", socket.display()));
            unmount_without_daemon(&root)
        }
        Err(error @ ControlError::WrongOwner { .. }) if force && !root.is_cache_folder() => {
            complain(error.to_string());
            unmount_without_daemon(&root)
        }
        // Any other failure comes again with the next request, and is reported there.
        _ => stop_daemon(&root, force, output),
    }
}

fn detach(mount: &MountedAt, lazily: bool) -> anyhow::Result<()> {
    let failure = || format!("cannot unmount {} (--force unmounts it even if it is busy)", mount.mountpoint.display());
    mount.unmount(lazily).with_context(failure)
}

fn unmount_without_daemon(root: &MountPath) -> CommandResult {
    if let Some(mount) = root.mount()
        && table::mounts().contains(mount)
    {
        detach(mount, true)?;
    }
    Ok(true)
}

fn stop_daemon(root: &MountPath, force: bool, output: Output) -> CommandResult {
    if !force && drain(root, "", None)?.pending_uploads > 0 {
        explain_still_mounted(root.cache_dir());
        return Ok(false);
    }
    let now = force || root.is_cache_folder();
    let exit = root.client().send(Leave { now }, None)?;
    if !now && let Some(mount) = root.mount() {
        detach(mount, false)?;
        // A bind mount or a container keeps the filesystem, and so the daemon, alive.
        if !exit.arrives_within(EXIT_TIMEOUT)
            && root.ask(ListUploads { path: String::new() }).is_ok_and(|backlog| backlog.pending_uploads == 0)
        {
            return Ok(true);
        }
    }
    let left = match exit.wait() {
        // It was gone before it had read the request.
        Err(ControlError::Dead) => Backlog::default(),
        outcome => outcome?,
    };
    name_leftovers(&left);
    output.report(&left, Vec::new);
    Ok(force || left.pending_uploads == 0)
}

fn explain_still_mounted(cache_dir: &Path) {
    if cache_dir.join(FORMAT_FILE).exists() {
        complain("still mounted; --force unmounts, and leaves them for the next mount");
    } else {
        complain(format!("the cache folder {} was deleted; what was staged in it is lost", cache_dir.display()));
        complain("still mounted; --force unmounts");
    }
}
