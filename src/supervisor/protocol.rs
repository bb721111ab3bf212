//! What a supervisor and its daemon say to each other.
//!
//! A supervisor stays at the version that made the mount, so every later daemon must go on speaking to it. Either side
//! passes over messages and fields that it does not know.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use crate::fuse::MountRequest;
use crate::handover::records::ConnectionRecord;

pub const VERSION: u32 = 1;
/// It is set for a daemon, to the number of its end of the channel.
pub const CHANNEL_VARIABLE: &str = "TIERFS_INTERNAL_SUPERVISOR";

/// The descriptors that outlive a daemon, by name. A daemon may add names that its supervisor does not know.
pub type KeptDescriptors = BTreeMap<String, OwnedFd>;
/// The mounted `/dev/fuse`.
pub const DEVICE: &str = "device";
/// The file of the program that has last served.
pub const PROGRAM: &str = "program";
/// The control socket. Commands wait in its queue while there is no daemon.
pub const CONTROL: &str = "control";
/// The hand-over state.
pub const STATE: &str = "state";
/// The config in force, as text.
pub const CONFIG: &str = "config";

/// Why a daemon is started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    Mount,
    Crash,
    /// Somebody has asked for it.
    Restart,
    /// The daemon that was asked for has failed to start, for this reason.
    FailedRestart(String),
}

/// From the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// The first message. Another daemon may still be serving, so the descriptors that come with it, in the order of
    /// their names, may only be looked at.
    Prepare {
        version: u32,
        names: Vec<String>,
    },
    /// No other daemon is left. The descriptors come again, since they may have changed.
    Start {
        cause: Cause,
        names: Vec<String>,
        is_foreground: bool,
        /// An earlier daemon has begun to end the mount. That counts as the first order to stop.
        is_stopping: bool,
    },
    /// The device comes with it.
    Mounted(Result<ConnectionRecord, String>),
    /// The supervisor has been told to stop this many times.
    Stop(u32),
    Reload,
    /// Exit now, and leave the mount to the next daemon.
    HandOver,
    /// The installed program could not be prepared, so this daemon serves on.
    RestartRefused(String),
}

/// From the daemon.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Prepared,
    /// A descriptor comes with it, and replaces any of that name.
    Keep(String),
    Mount(MountRequest),
    /// It names the log, unless that is standard error.
    Serving {
        log_file: Option<OsString>,
    },
    /// It comes twice a second while the daemon is well.
    Alive,
    Restart,
    /// The mount is ending, and must not go on even if this daemon dies.
    Stopping,
    /// The mount has ended, with this exit status.
    Ended(u8),
    /// It cannot start, for this reason.
    Failed(String),
}
