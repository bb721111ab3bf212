//! What can go wrong: with a request to the runner, with a whole background job, and with one of its files.

use std::io;

use bytesize::ByteSize;

use super::native::NativeError;
use super::report::{JobId, Problem};
use crate::catalog::CatalogError;
use crate::group::{PeerError, ServiceError};
use crate::namespace::NamespaceError;
use crate::read::ReadError;
use crate::runtime::Panicked;
use crate::snapshot::SnapshotError;
use crate::store::StoreError;

const CUT_FROM_EXPORT: &str = "its export or native pin is no longer the cached file; release the export and export it again, \
                               or repeat `tierfs pin --native`";

/// Why a request about a background job was refused.
#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("{limit} jobs are running already; wait for one or cancel it")]
    TooMany { limit: usize },
    #[error("there is no job {}", .0.0)]
    Unknown(JobId),
    #[error("cannot keep the job's list: {0}")]
    List(#[from] io::Error),
    #[error(transparent)]
    Journal(#[from] CatalogError),
}

/// Why a background job ended early. Its text becomes the report's `error`.
#[derive(Debug, thiserror::Error)]
pub enum JobFailure {
    #[error(transparent)]
    Panicked(#[from] Panicked),
    #[error(transparent)]
    Namespace(#[from] NamespaceError),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Glob(#[from] globset::Error),
    #[error(transparent)]
    Native(#[from] NativeError),
    #[error("the daemon stopped")]
    DaemonStopped,
    #[error("cannot read the job's list: {0}")]
    ListUnreadable(io::Error),
    #[error("the store is unavailable{}", .0.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default())]
    StoreDown(Option<StoreError>),

    #[error("more than {limit} paths to pin; pin their folders instead")]
    TooManyPins { limit: usize },
    #[error(
        "your pins would take {needed}, and each user may pin {quota}; nothing was fetched (unpin something, warm it without a pin, or ask for a larger --user-pin-quota)"
    )]
    OverPinQuota { needed: ByteSize, quota: ByteSize },
    #[error(
        "it holds something that you may not read; pin a smaller tree, or choose files with `warm --pin --include`"
    )]
    PinsWithheldFiles,
    #[error(
        "it needs {needed} and the cache has room for {available}; nothing was fetched (raise --cache-size or the quota, unpin something, or select less{})",
        if *.is_in_group { "; --group spreads it over the nodes" } else { "" }
    )]
    TooLarge { needed: ByteSize, available: ByteSize, is_in_group: bool },
    #[error(
        "{} needs {needed} inodes and the cache's filesystem has room for {available}; nothing was fetched (use a filesystem with more inodes, unpin something, or select less)",
        node.as_ref().map_or("it".into(), |node| format!("the share of {node}"))
    )]
    TooFewInodes { node: Option<String>, needed: u64, available: u64 },
    #[error(
        "{0} files left the cache meanwhile, through a failing disk, a change in the store, `evict` or a maximum age"
    )]
    FilesLost(u64),
    #[error("no reader has followed the list for an hour")]
    NoReaders,

    #[error("this mount is not in a cache group; see --peers")]
    NoGroup,
    #[error(transparent)]
    OwnShare(#[from] ServiceError),
    #[error("{node} cannot do its share: {cause}")]
    ShareDeclined { node: String, cause: PeerError },
    #[error("{node} cannot be reached ({cause}); wait for it, or `tierfs release` it")]
    NodeUnreachable { node: String, cause: PeerError },
    #[error(
        "the share of {node} needs {needed} and its cache has room for {available}; nothing was fetched (add a node, raise --cache-size, unpin something, or select less)"
    )]
    ShareTooLarge { node: String, needed: ByteSize, available: ByteSize },
    #[error("{0} files left a node's cache meanwhile")]
    FilesLostInGroup(u64),

    #[error("name one folder in one source")]
    NotOneFolder,
    #[error("there is no such folder as /{0} in the mount")]
    NoSuchFolder(String),
    #[error("cannot write the snapshot in the staging folder: {0}")]
    SnapshotUnwritable(io::Error),
    #[error("a refresh moved the source to another commit meanwhile; make the snapshot again")]
    CommitChanged,
    #[error("no folder was named")]
    NoExportFolder,
    #[error("cannot write the list of links: {0}")]
    LinksUnwritable(io::Error),
    #[error("{0}")]
    Unexportable(Problem),
    #[error("{0} left the cache meanwhile")]
    LeftCache(String),
    #[error("{0} has gone meanwhile")]
    Gone(String),
}

/// What is wrong with one file, path or line. The background job goes on, and names it among the report's problems.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error(transparent)]
    Panicked(#[from] Panicked),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Namespace(#[from] NamespaceError),

    #[error("it is outside the mount")]
    OutsideMount,
    #[error("no such file or folder")]
    NotFound,
    #[error("no such file or folder (looked for /{0} in the mount)")]
    NotFoundAt(String),
    #[error("it has changes that are not in the store yet; run `tierfs sync` first")]
    NotUploaded,

    #[error("the cache did not take it (a quota, a priority, open files, or a failing disk)")]
    NotAdmitted,
    #[error("a rule says never to cache it")]
    NeverCached,
    #[error("it is not wholly cached")]
    NotCached,

    #[error("no node with a cache has its source")]
    NoOwner,
    /// The reason is the other node's own text.
    #[error("on {node}, {reason}")]
    OnNode { node: String, reason: String },
    #[error("on {node}, it was left out")]
    LeftOut { node: String },

    #[error(transparent)]
    Snapshot(#[from] SnapshotError),
    #[error("a snapshot is of one folder in one source")]
    NotOneFolder,
    #[error("its bytes differ from the snapshot's")]
    DiffersFromSnapshot,
    #[error("it is in the snapshot, and not in the tree")]
    OnlyInSnapshot,
    #[error("it is in the snapshot, and not in the part of the tree that you may list and read")]
    OnlyInSnapshotForUser,
    #[error("it is in the tree, and not in the snapshot")]
    OnlyInTree,
    #[error("it has changed since it was listed; run `tierfs refresh`")]
    ChangedSinceListed,

    #[error("{0}; they will be fetched again when read, or with --repair")]
    Damaged(Damage),
    #[error("{0}; an export or a native pin serves them as they are, until you add --repair")]
    DamagedWhileLinked(Damage),
    #[error("{damage}, and it cannot be repaired: {cause}")]
    Unrepairable { damage: Damage, cause: Box<FileError> },
    #[error("{0}; repaired")]
    Repaired(Damage),
    #[error("{0}; repaired, but {CUT_FROM_EXPORT}")]
    RepairedButCutFromExport(Damage),
    #[error("{CUT_FROM_EXPORT}")]
    CutFromExport,
    #[error("cannot compare it with the store: {0}")]
    NotCompared(StoreError),
}

/// What `verify` has found in a cached file.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Damage {
    #[error("{failed} of its {cached} cached blocks failed the check")]
    Blocks { failed: usize, cached: usize },
    #[error("the cached copy differs from the store's object")]
    DiffersFromStore,
}

/// Why this node does not take a step of a group warm-up.
#[derive(Debug, thiserror::Error)]
pub enum ShareError {
    #[error("it has too many jobs")]
    TooManyShares,
    #[error("it has restarted, or was cut off")]
    UnknownShare,
    #[error("too many pieces, or one outside this node's sources")]
    InvalidRanges,
    #[error(transparent)]
    Catalog(#[from] CatalogError),
}

impl From<ShareError> for ServiceError {
    fn from(error: ShareError) -> Self {
        match error {
            ShareError::InvalidRanges => Self::Invalid(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}
