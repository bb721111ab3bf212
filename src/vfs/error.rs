//! Why a file operation failed.

use super::LockError;
use crate::namespace::NamespaceError;
use crate::read::ReadError;
use crate::store::StoreError;
use crate::write::WriteError;

#[derive(Debug, thiserror::Error)]
pub enum VfsError {
    /// The kernel answers this by looking the path up again, where it still has a path.
    #[error("the file was replaced")]
    Stale,
    #[error("no such handle")]
    BadHandle,
    #[error("no such file or folder")]
    NotFound,
    #[error("no such attribute")]
    NoAttribute,
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Read(ReadError),
    #[error(transparent)]
    Namespace(NamespaceError),
    #[error(transparent)]
    Write(#[from] WriteError),
    #[error(transparent)]
    Lock(#[from] LockError),
    #[error(transparent)]
    Disk(#[from] std::io::Error),
}

impl From<ReadError> for VfsError {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Store(error) => Self::Store(error),
            other => Self::Read(other),
        }
    }
}

impl From<NamespaceError> for VfsError {
    fn from(error: NamespaceError) -> Self {
        match error {
            NamespaceError::Store(error) => Self::Store(error),
            other => Self::Namespace(other),
        }
    }
}

impl VfsError {
    pub fn is_name_taken(&self) -> bool {
        matches!(self, Self::Write(WriteError::Exists))
    }
}
