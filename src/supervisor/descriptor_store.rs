//! The descriptors that outlive a daemon. Under systemd they outlive the supervisor too, in the unit's store.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;

use sd_notify::NotifyState;

use super::channel::MAX_DESCRIPTORS;
use super::memfd;
use super::protocol::{CONTROL, DEVICE, KeptDescriptors, PROGRAM};

/// Tells our descriptors from others that a unit may be given.
const STORE_PREFIX: &str = "tierfs-";
/// The daemons' arguments, as a list in JSON. Another format would get another name.
const ARGUMENTS: &str = "arguments-1";

pub struct DescriptorStore {
    descriptors: KeptDescriptors,
    /// Whether systemd has a copy of each.
    is_stored: bool,
}

pub fn is_under_systemd() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
}

fn tell_systemd(name: &str, descriptor: Option<&OwnedFd>) {
    let name = [STORE_PREFIX, name].concat();
    let _ = sd_notify::notify(&[NotifyState::FdStoreRemove, NotifyState::FdName(&name)]);
    if let Some(descriptor) = descriptor {
        let _ = sd_notify::notify_with_fds(&[NotifyState::FdStore, NotifyState::FdName(&name)], &[descriptor.as_fd()]);
    }
}

impl DescriptorStore {
    /// It has what an earlier supervisor of the unit has stored, if there was one. Call it once.
    /// `has_device` is false for a cache node.
    pub fn inherit(has_device: bool) -> Self {
        let mut store = Self { descriptors: KeptDescriptors::new(), is_stored: false };
        for (number, name) in sd_notify::listen_fds_with_names().into_iter().flatten() {
            if let Some(name) = name.strip_prefix(STORE_PREFIX) {
                // SAFETY: systemd has opened it for this very process, in which nothing else takes it.
                store.keep(name, unsafe { OwnedFd::from_raw_fd(number) });
            }
        }
        store.is_stored = !store.is_empty();
        // systemd drops a device whose mount has ended, and the rest is then of no use.
        if has_device && !store.descriptors.contains_key(DEVICE) {
            store.close_all();
            store.is_stored = false;
        }
        store
    }

    pub fn is_empty(&self) -> bool {
        self.descriptors.is_empty()
    }

    pub fn descriptors(&self) -> &KeptDescriptors {
        &self.descriptors
    }

    pub fn keep(&mut self, name: &str, descriptor: OwnedFd) {
        if self.descriptors.len() == MAX_DESCRIPTORS && !self.descriptors.contains_key(name) {
            return;
        }
        if name == CONTROL {
            // This makes `SO_PEERCRED` report this process, which commands check for being alive.
            let _ = rustix::net::listen(&descriptor, -1);
        }
        if self.is_stored {
            tell_systemd(name, Some(&descriptor));
        }
        self.descriptors.insert(name.to_owned(), descriptor);
    }

    /// The arguments that the mount was made with. A unit may have been edited since, and name another source or folder.
    pub fn keep_first_arguments(&mut self, arguments: &[OsString]) -> io::Result<Vec<OsString>> {
        if let Some(kept) = self.descriptors.get(ARGUMENTS) {
            return Ok(serde_json::from_slice(&memfd::read(kept)?)?);
        }
        self.keep(ARGUMENTS, memfd::write(&serde_json::to_vec(arguments)?)?);
        Ok(arguments.to_vec())
    }

    /// A path that runs the program which has last served.
    pub fn program(&self) -> Option<PathBuf> {
        Some(format!("/proc/self/fd/{}", self.descriptors.get(PROGRAM)?.as_raw_fd()).into())
    }

    /// From now on systemd has a copy of each.
    pub fn store_with_systemd(&mut self) {
        if !std::mem::replace(&mut self.is_stored, true) {
            for (name, descriptor) in &self.descriptors {
                tell_systemd(name, Some(descriptor));
            }
        }
    }

    /// For the end of the mount. The next start of the unit then mounts afresh.
    pub fn close_all(&mut self) {
        for name in std::mem::take(&mut self.descriptors).keys().filter(|_| self.is_stored) {
            tell_systemd(name, None);
        }
    }
}
