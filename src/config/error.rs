//! What can be wrong with the settings. Each message names the way out where there is one.

use std::error::Error;
use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::cache::{MAX_DISKS, MAX_RULES};
use crate::group::MAX_REPLICAS;
use crate::paths::printable;
use crate::store::LocationError;

pub type Result<T> = std::result::Result<T, ConfigError>;

/// The error of the module that checked a file's contents.
pub type Reason = Box<dyn Error + Send + Sync>;

/// Where in a config file something is. What has been taken out of the file has no line.
#[derive(Debug)]
pub struct Place {
    pub path: PathBuf,
    pub line: Option<usize>,
}

impl fmt::Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(formatter, "{}, line {line}", self.path.display()),
            None => self.path.display().fmt(formatter),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("cannot read {path}: {error}")]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("{0} is over 1 MiB, too large for a config file")]
    FileTooLarge(PathBuf),
    #[error("{path}, line {line}: {}", printable(.message))]
    Syntax { path: PathBuf, line: usize, message: String },
    #[error("{path}, line {line}: unknown key `{}`; the nearest valid key here is `{nearest}`", printable(.key))]
    UnknownKey { path: PathBuf, line: usize, key: String, nearest: &'static str },
    /// The file holds the group's secret or the cache's key.
    #[error("{path}: {reason}")]
    UnusableSecret { path: PathBuf, reason: Reason },

    #[error("{0} lies in the mount itself, where the daemon cannot read it: keep it outside the mount point")]
    FileInMount(PathBuf),

    #[error("{place}: {error}")]
    At { place: Place, error: Box<ConfigError> },
    #[error("there is no config file to read, since tierfs was started without --config")]
    NoConfigFile,
    #[error("{0} is not a regular file, so it cannot be read again")]
    NotAFile(PathBuf),
    #[error("{0} cannot change while tierfs runs: undo that, or unmount and mount again")]
    NeedsUnmount(&'static str),
    #[error("the config that was handed over is unusable: {0}")]
    HandOver(String),

    #[error("no mount point was given")]
    NoMountpoint,
    #[error("{0:?} is no log level: use error, warn, info or debug")]
    LogLevel(String),
    #[error("--memory must be between 128MiB and 1TiB")]
    MemoryOutOfRange,
    #[error("--no-open needs --read-only")]
    NoOpenWithoutReadOnly,
    #[error("{0}")]
    Glob(globset::Error),

    #[error("cannot use the path {path:?}: {error}")]
    UnusablePath { path: PathBuf, error: io::Error },
    #[error("the path {0:?} leads out of the mount")]
    PathLeavesMount(String),
    #[error("{0} and the mount point lie one in the other: choose another --cache-dir")]
    CacheOverlapsMountpoint(PathBuf),
    #[error("{0} is given twice: each cache and staging folder must be its own")]
    FolderGivenTwice(PathBuf),
    #[error("the source {0} and the mount point lie one in the other")]
    SourceOverlapsMountpoint(PathBuf),
    #[error("the source {0} and the cache lie one in the other: choose another --cache-dir")]
    SourceOverlapsCache(PathBuf),

    #[error("a cache node needs --cache-dir")]
    CacheNodeWithoutFolder,
    #[error("there is no home folder for the cache: pass --cache-dir")]
    NoHomeFolder,
    #[error("at most {} cache folders are supported", MAX_DISKS)]
    TooManyDisks,
    #[error("at most {} rules are supported", MAX_RULES)]
    TooManyRules,
    #[error("at most {} datasets are supported", MAX_RULES)]
    TooManyDatasets,
    #[error("two datasets are named {0:?}")]
    DuplicateDataset(String),
    #[error("the rule for {0:?} does not start with the name of a source")]
    RuleOutsideSources(String),
    #[error("the path of the dataset {0:?} does not start with the name of a source")]
    DatasetOutsideSources(String),

    #[error("nothing to mount: run `tierfs mount SOURCE MOUNTPOINT`, or list [[sources]] in a --config file")]
    NoSource,
    #[error("give either one source or snapshot, or [[sources]], not both")]
    SourceAndSourceList,
    #[error("{0}")]
    SourceUrl(LocationError),
    #[error("the source name {0:?} must be one folder name, with no slash")]
    SourceName(String),
    #[error("two sources are named {0:?}")]
    DuplicateSource(String),
    #[error("cannot use the snapshot {path}: {reason}")]
    UnusableSnapshot { path: PathBuf, reason: Reason },
    #[error(
        "a snapshot records no modes or owners, so it cannot have --attributes object; use --file-mode and --dir-mode"
    )]
    SnapshotWithObjectAttributes,
    #[error("--store-timeout must be at least 1s")]
    StoreTimeoutTooShort,
    #[error("--sse-kms-key-id and --storage-class each take one word")]
    PutOptionNotOneWord,
    #[error("--sse-kms-key-id goes with --sse aws:kms")]
    KmsKeyWithoutKms,
    #[error("--requester-pays needs somebody to pay, and cannot go with --no-sign-request")]
    AnonymousRequesterPays,
    #[error("--sse is for S3; set the encryption of {url} on the store itself")]
    EncryptionOutsideS3 { url: String },

    #[error("{flag} takes HOST or HOST:PORT, not {text:?}")]
    HostAndPort { flag: &'static str, text: String },
    #[error("{flag} takes an IP address and a port, as in {example}, not {text:?}")]
    ListenAddress { flag: &'static str, example: SocketAddr, text: String },
    #[error("a cache group needs --group-secret-file: run `tierfs secret FILE` once, and copy that file to every node")]
    NoGroupSecret,
    #[error("--group takes up to 64 letters, digits, '-', '.' and '_', not {0:?}")]
    GroupName(String),
    #[error("--replicas must be from 1 to {}", MAX_REPLICAS)]
    ReplicasOutOfRange,
    #[error("--peer-timeout must be from 300ms to 1m")]
    PeerTimeoutOutOfRange,
    #[error("--etcd takes URLs such as http://host:2379; a user goes in --etcd-user")]
    EtcdUrl,
    #[error("--etcd-user and --etcd-password-file go together")]
    IncompleteEtcdLogin,
}
