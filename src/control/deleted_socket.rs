//! Reaches a daemon whose control socket has been deleted, usually along with its cache folder.
//!
//! Only that daemon knows which writes were lost, so `sync` and `unmount` must still be able to ask it.
//! It does not make a new socket, since that would race with the `rm -r` that is deleting the folder.
//! It keeps a descriptor of the socket's inode instead, and a command connects through `/proc/PID/fd`.
//! The kernel shows that folder only to the daemon's own user and to root.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::path_of_descriptor;

/// The daemon's side. `connect` works for as long as the returned descriptor is open.
pub fn keep_reachable(socket: &Path) -> io::Result<OwnedFd> {
    open_path(socket)
}

/// `None` unless exactly one socket of `owner` that was at this path is still held, and it answers.
pub fn connect(socket: &Path, owner: u32) -> Option<UnixStream> {
    // This is how /proc shows a descriptor of an unlinked file.
    let mut link_target = socket.as_os_str().to_owned();
    link_target.push(" (deleted)");
    let descriptors = processes_that_share_our_paths()
        .flat_map(|process| entries(&process.join("fd")))
        .filter(|descriptor| fs::read_link(descriptor).is_ok_and(|target| target.as_os_str() == link_target));
    // A command that is connecting holds the socket too, so several descriptors may stand for one.
    let mut sockets_by_inode = HashMap::new();
    for descriptor in descriptors {
        if let Ok(file) = open_path(&descriptor)
            && let Ok(stat) = rustix::fs::fstat(&file)
            && stat.st_uid == owner
        {
            sockets_by_inode.insert((stat.st_dev, stat.st_ino), file);
        }
    }
    match sockets_by_inode.values().collect::<Vec<_>>()[..] {
        [only] => UnixStream::connect(path_of_descriptor(only)).ok(),
        _ => None,
    }
}

fn open_path(path: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// In another mount namespace, such as a container's, the same path is somebody else's folder.
fn processes_that_share_our_paths() -> impl Iterator<Item = PathBuf> {
    let ours = fs::read_link("/proc/self/ns/mnt").ok();
    entries(Path::new("/proc")).into_iter().filter(move |process| {
        let theirs = fs::read_link(process.join("ns/mnt"));
        theirs.is_ok_and(|theirs| Some(theirs) == ours)
    })
}

/// Empty for a process that has ended, or that belongs to another user.
fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
