//! Why a change was refused, or has not reached the store.

use super::queue::UploadStatus;
use crate::catalog::CatalogError;
use crate::namespace::NamespaceError;
use crate::read::ReadError;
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
    /// It crosses sources, is too large, or leads into scratch. Tools then copy instead.
    #[error("the rename cannot be done inside the store")]
    NeedsCopy,
    #[error("the file is in use")]
    Busy,
    #[error("cannot make {0}: this node reaches no majority of its group, where another node may be making it too")]
    NoMajority(String),
    #[error("the file is exported")]
    Exported,
    #[error("{path} is not in the store: {reason}")]
    NotPublished { path: String, status: UploadStatus, reason: String },
    #[error("{0} changes are pending, which is all that --memory allows, and none is moving")]
    BacklogFull(usize),
    #[error(
        "cannot discard the change to {path} without giving up {needed_by}: first move that off the mount, or remove it"
    )]
    ChangeNeeded { path: String, needed_by: String },
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Read(ReadError),
    #[error(transparent)]
    Namespace(NamespaceError),
    #[error("the staging folder: {0}")]
    Disk(#[from] std::io::Error),
    #[error(transparent)]
    Journal(#[from] CatalogError),
}

impl From<ReadError> for WriteError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Store(error) => Self::Store(error),
            other => Self::Read(other),
        }
    }
}

impl From<NamespaceError> for WriteError {
    fn from(error: NamespaceError) -> Self {
        match error {
            NamespaceError::Store(error) => Self::Store(error),
            other => Self::Namespace(other),
        }
    }
}
