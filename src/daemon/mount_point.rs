//! The folder that a daemon is mounted on, before and after its mount.

use std::path::Path;

use crate::control::request::GetUploadedBytes;
use crate::control::{self, ControlClient, ControlError};
use crate::fuse::{self, table};

/// Clears away a dead mount.
pub fn prepare(mountpoint: &Path) -> Result<(), fuse::MountError> {
    if let Some(old) = table::mounted_at(mountpoint)
        && control::is_hung_in_exit(&old.cache_dir, mountpoint)
    {
        table::abort(&old);
    }
    // Under a native pin, a dead mount looks alive. Only its control socket tells.
    if let Some(old) = table::mounted_at(mountpoint).filter(|old| old.is_covered())
        && let Err(ControlError::Dead) = ControlClient::new(old.cache_dir.clone(), old.owner).ask(GetUploadedBytes)
    {
        old.unmount(true).map_err(|error| fuse::MountError::Refused(mountpoint.into(), error))?;
    }
    fuse::prepare(mountpoint)
}

/// Another daemon may have been mounted there since.
pub fn unmount_if_ours(mountpoint: &Path, cache_dir: &Path) {
    if table::mounted_at(mountpoint).is_some_and(|mount| mount.cache_dir == cache_dir)
        && let Err(error) = table::unmount(mountpoint, true)
    {
        tracing::warn!(%error, "cannot unmount");
    }
}
