//! A recording of a mount's activity, for `top` and `profile`.

use std::cell::Cell;

use super::mount_path::MountPath;
use crate::control::request::Watch;
use crate::vfs::{Extent, Recording};

/// A recording that the daemon makes. The first `take` starts it, and dropping it stops it.
///
/// The daemon also stops one that is not asked for during 15 seconds, so the command must keep calling `take`.
pub struct RemoteRecording<'a> {
    mount: &'a MountPath,
    id: u64,
    sees_every_read: bool,
    is_running: Cell<bool>,
}

impl<'a> RemoteRecording<'a> {
    pub fn new(mount: &'a MountPath, sees_every_read: bool) -> Self {
        Self { mount, id: fastrand::u64(..), sees_every_read, is_running: Cell::new(false) }
    }

    /// Returns as much as `extent` asks for of what was recorded since the last time that any was taken.
    pub fn take(&self, extent: Extent) -> anyhow::Result<Recording> {
        let recording = self.mount.ask(Watch { id: self.id, sees_every_read: self.sees_every_read, extent })?;
        self.is_running.set(extent != Extent::AllAndStop);
        Ok(recording)
    }

    pub fn finish(self) -> anyhow::Result<Recording> {
        self.take(Extent::AllAndStop)
    }
}

impl Drop for RemoteRecording<'_> {
    fn drop(&mut self) {
        if self.is_running.get() {
            let _ = self.take(Extent::AllAndStop);
        }
    }
}
