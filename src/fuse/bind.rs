//! The bind mounts of native pins.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::CWD;
use rustix::mount::{MoveMountFlags, OpenTreeFlags};

use super::self_access::without_descriptors;
use super::table::{self, MountedAt, Submount};
use crate::jobs::Binder;
use crate::namespace::InodeId;
use crate::runtime::Blocking;
use crate::volume::Volumes;

/// It looks paths up in the daemon's own mount, so it must not be called on a thread that answers those lookups.
pub struct MountBinder {
    pub mountpoint: PathBuf,
    pub cache_dir: PathBuf,
    pub allow_other: bool,
    pub volumes: Arc<Volumes>,
}

/// A mount of the folder that is attached nowhere yet. It is made read-only now, because a container would not get a
/// change that is made after it has got its copy.
fn read_only_copy(folder: &Path) -> io::Result<OwnedFd> {
    fail::fail_point!("cannot-bind", |_| Err(io::Error::from_raw_os_error(libc::EPERM)));
    let copy =
        rustix::mount::open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
        attr_clr: 0,
        // Otherwise what is mounted on it would appear in the cache folder too.
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let size = size_of::<libc::mount_attr>();
    // SAFETY: the descriptor is open, the path is a C string, and the kernel reads `size` bytes of `attributes`.
    let outcome = unsafe {
        libc::syscall(libc::SYS_mount_setattr, copy.as_raw_fd(), c"".as_ptr(), libc::AT_EMPTY_PATH, &attributes, size)
    };
    if outcome == 0 { Ok(copy) } else { Err(io::Error::last_os_error()) }
}

impl MountBinder {
    fn own_mount(&self) -> Option<MountedAt> {
        table::mounted_at(&self.mountpoint).filter(|mount| mount.cache_dir == self.cache_dir)
    }

    fn find(&self, folder: &Path, in_mount: &str) -> Option<Submount> {
        let target = self.mountpoint.join(in_mount);
        let mut binds = self.own_mount()?.native_binds().into_iter();
        binds.find(|bind| bind.mountpoint == target && bind.folder.file_name() == folder.file_name())
    }
}

impl Binder for MountBinder {
    fn check(&self, io: &Blocking, folder: &Path) -> io::Result<()> {
        io.run(|| read_only_copy(folder)).map(drop)
    }

    fn other_mount(&self, io: &Blocking, in_mount: &str) -> Option<PathBuf> {
        let target = self.mountpoint.join(in_mount);
        let others = io.run(|| self.own_mount().map(|mount| mount.other_mounts_on_it()))?;
        others.into_iter().find(|other| other.starts_with(&target) || target.starts_with(other))
    }

    fn bind(&self, io: &Blocking, folder: &Path, in_mount: &str) -> io::Result<()> {
        if self.is_bound(io, folder, in_mount) {
            return Ok(());
        }
        let bind = || {
            // No symlink in the bucket may lead it out of the mount.
            let target = table::open_resolved_folder(&self.mountpoint.join(in_mount))?;
            if !self.own_mount().is_some_and(|mount| mount.holds(target.as_fd())) {
                return Err(io::Error::other("something else is mounted there"));
            }
            let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            Ok(rustix::mount::move_mount(read_only_copy(folder)?, "", target, "", flags)?)
        };
        // SAFETY: it is given only paths, and closes what it opens.
        io.run(|| unsafe { without_descriptors(bind) })
    }

    fn is_bound(&self, io: &Blocking, folder: &Path, in_mount: &str) -> bool {
        io.run(|| self.find(folder, in_mount)).is_some()
    }

    fn unbind(&self, io: &Blocking, folder: &Path, in_mount: &str) -> io::Result<()> {
        if let Some(bind) = io.run(|| self.find(folder, in_mount)) {
            io.run(|| bind.unmount(false))?;
        }
        // A container that gets no mounts from this namespace keeps its copy, until the name under it is dropped.
        let (above, name) = crate::paths::split(in_mount);
        if name.is_empty() || io.run(|| self.own_mount()).is_none() {
            return Ok(());
        }
        let stat_parent = || self.mountpoint.join(above).metadata();
        // SAFETY: it needs no descriptor.
        if let Ok(parent) = io.run(|| unsafe { without_descriptors(stat_parent) }) {
            self.volumes.kernel().drop_name(InodeId(parent.ino()), name);
        }
        Ok(())
    }

    fn allows_others(&self) -> bool {
        self.allow_other
    }
}
