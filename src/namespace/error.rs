//! Why a name could not be looked up, or a folder could not be listed.

use crate::catalog::CatalogError;
use crate::runtime::TaskError;
use crate::store::StoreError;

/// None of these means that a name is absent.
#[derive(Clone, Debug, thiserror::Error)]
pub enum NamespaceError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Index(#[from] CatalogError),
    #[error("the index cannot be written")]
    IndexUnwritable,
    #[error("the snapshot's catalog cannot be read; mount again to rebuild it")]
    SnapshotUnreadable,
    #[error("the store listed keys out of order; the next listing allows for that")]
    KeysOutOfOrder,
    #[error("the store lists keys in no order, and the folder has more than the {0} names that can then be listed")]
    TooManyUnordered(usize),
    #[error("the listing ended unexpectedly")]
    ListingLost,
    #[error(transparent)]
    Task(#[from] TaskError),
    #[error("{path} is not in the store yet: {reason}")]
    OnAnotherNode { path: String, reason: String },
    /// Only a command's path is judged here. The kernel judges those of file operations.
    #[error("permission denied")]
    PermissionDenied,
    /// These two say why a listing is not shared with a peer.
    #[error("its names are pinned here")]
    Pinned,
    #[error("names in it have pending changes here")]
    HasLocalChanges,
}

pub type Result<T> = std::result::Result<T, NamespaceError>;
