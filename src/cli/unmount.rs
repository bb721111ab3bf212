//! `unmount`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::Outcome;
use super::output::{Output, complain};
use super::target::Target;
use super::uploads::{drain, name_leftovers};
use crate::cache::FORMAT_FILE;
use crate::control::ControlError;
use crate::control::protocol::{Backlog, Request};
use crate::fuse::table;

pub fn unmount(mountpoint: &Path, force: bool, output: Output) -> Outcome {
    let target = Target::find(mountpoint)?;
    let mountpoint = &target.mount.mountpoint;
    ensure!(
        target.resolved == *mountpoint,
        "{} is not a mount point; its mount is at {}",
        target.resolved.display(),
        mountpoint.display()
    );
    let unmount = |lazily| {
        table::unmount(mountpoint, lazily).with_context(|| {
            format!("cannot unmount {} (--force unmounts it even if it is busy)", mountpoint.display())
        })
    };
    let unmount_without_daemon = || table::mounted_at(mountpoint).map_or(Ok(()), |_| unmount(true)).map(|()| true);
    match target.send(&Request::UploadedBytes, None) {
        Err(ControlError::Dead) => {
            ensure!(!target.is_cache_folder(), "no daemon is running on {}", mountpoint.display());
            complain("its daemon was not running; the next mount resumes whatever was pending");
            if crate::control::is_stuck_in_death(&target.mount.cache_dir) {
                table::abort(&target.mount);
            }
            return unmount_without_daemon();
        }
        Err(ControlError::SocketGone(socket)) if force => {
            complain(format!("{} is gone; writes that were pending in that folder may be lost", socket.display()));
            return unmount_without_daemon();
        }
        // Any other failure comes again below, and is reported there.
        _ => {}
    }
    if !force && drain(&target, "")?.pending_uploads > 0 {
        let cache_dir = &target.mount.cache_dir;
        if cache_dir.join(FORMAT_FILE).exists() {
            complain("still mounted; --force unmounts, and leaves them for the next mount");
        } else {
            complain(format!("the cache folder {} was deleted; what was staged in it is lost", cache_dir.display()));
            complain("still mounted; --force unmounts");
        }
        return Ok(false);
    }
    let now = force || target.is_cache_folder();
    let leaving = target.send(&Request::Leave { now }, None)?;
    if !now {
        unmount(false)?;
        // A bind mount or a container keeps the filesystem, and so the daemon, alive.
        if !leaving.is_answered_within(Duration::from_secs(5))
            && target.ask::<Backlog>(&Request::Uploads(String::new())).is_ok_and(|it| it.pending_uploads == 0)
        {
            return Ok(true);
        }
    }
    let left = match leaving.answer::<Backlog>() {
        // It was gone before it had read the request.
        Err(ControlError::Dead) => Backlog::default(),
        other => other?,
    };
    name_leftovers(&left);
    output.report(&left, Vec::new);
    Ok(force || left.pending_uploads == 0)
}
