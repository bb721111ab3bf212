//! Why a change was refused, or has not reached the store.

use super::change::Standing;
use crate::catalog::CatalogError;
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("the source is read-only")]
    ReadOnly,
    #[error("no such file or folder")]
    NotFound,
    #[error("the name exists")]
    Exists,
    #[error("it is a folder")]
    IsFolder,
    #[error("it is not a folder")]
    NotFolder,
    #[error("the folder is not empty")]
    NotEmpty,
    #[error("the name or its key is too long")]
    NameTooLong,
    #[error("the name cannot be a key")]
    InvalidName,
    /// Also for any rename that tools should do by copying instead.
    #[error("the rename cannot be done inside the store")]
    CrossesSources,
    #[error("the file is in use")]
    Busy,
    #[error("the file is exported")]
    Exported,
    #[error("{path} is not in the store: {reason}")]
    NotPublished { path: String, standing: Standing, reason: String },
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the staging folder: {0}")]
    Disk(#[from] std::io::Error),
    #[error(transparent)]
    Journal(#[from] CatalogError),
}
