//! Why blocks could not be had.

use crate::catalog::CatalogError;
use crate::runtime::TaskError;
use crate::store::StoreError;

/// A failure of the cache disk or of a peer is never one of these: the store is asked instead.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Store(#[from] StoreError),
    /// With the checksum's name.
    #[error("its bytes do not match the store's own {0} checksum (see --store-checksums)")]
    ChecksumMismatch(&'static str),
    #[error("it has changed or gone since the snapshot, and the store no longer gives the recorded bytes")]
    ChangedSinceSnapshot,
    #[error(transparent)]
    SnapshotCatalog(#[from] CatalogError),
    #[error("the fetch kept being interrupted")]
    Interrupted,
    #[error(transparent)]
    Task(#[from] TaskError),
}

impl ReadError {
    /// Whether the store no longer has the version that was asked for.
    pub fn is_replaced(&self) -> bool {
        matches!(self, Self::Store(StoreError::Changed | StoreError::NotFound))
    }
}

pub type Result<T> = std::result::Result<T, ReadError>;
