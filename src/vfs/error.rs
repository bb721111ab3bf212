//! Why a file operation failed.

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
    Write(#[from] WriteError),
    #[error(transparent)]
    Disk(#[from] std::io::Error),
}

impl VfsError {
    pub fn is_name_taken(&self) -> bool {
        matches!(self, Self::Write(WriteError::Exists))
    }
}
