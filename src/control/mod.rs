//! The typed API between a command and the daemon, on a Unix socket in the cache folder.
//!
//! A connection carries one request and its reply. Each end asks the kernel who is at the other. The daemon answers
//! only its own user and root there, and other users on a socket of their own. A command talks only to a daemon of the
//! user who owns the mount.

mod client;
mod deleted_socket;
mod message;
mod peer;
pub mod protocol;
pub mod request;
mod server;
mod user_socket;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

pub use client::{ControlClient, ControlError, PendingReply, is_hung_in_exit, socket_owner};
#[cfg(any(test, fuzzing))]
pub use message::decode;
pub use server::{Exchange, Listener, listen};
pub use user_socket::UserListener;

const SOCKET: &str = "control.sock";
const NOT_ALLOWED: &str = "only the mount's owner and root may control it";

/// Opening with `O_PATH` has no effect on whatever is there, even if it is a device or a pipe.
fn open_cache_dir(cache_dir: &Path) -> io::Result<OwnedFd> {
    Ok(rustix::fs::open(cache_dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// A socket's address may be 108 bytes at most, and this path is short however long the file's own is.
fn path_of_descriptor(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}
