//! The one place where errors become errnos.

use fuser::Errno;

use crate::catalog::CatalogError;
use crate::store::StoreError;
use crate::vfs::{LockError, VfsError};
use crate::write::WriteError;

impl From<VfsError> for Errno {
    fn from(error: VfsError) -> Self {
        let errno = match &error {
            VfsError::Stale => libc::ESTALE,
            VfsError::BadHandle => libc::EBADF,
            VfsError::NotFound | VfsError::Write(WriteError::NotFound) => libc::ENOENT,
            VfsError::Store(error) | VfsError::Write(WriteError::Store(error)) => match error {
                // ENOENT comes only from a listing without the name, never from a failed request.
                StoreError::NotFound | StoreError::Changed => libc::ESTALE,
                StoreError::Denied(_) | StoreError::Credentials(_) => libc::EACCES,
                StoreError::Archived
                | StoreError::NoBucket
                | StoreError::WrongRegion(_)
                | StoreError::Moved { .. }
                | StoreError::Unsupported(_)
                | StoreError::Rejected(_)
                | StoreError::Unavailable(_) => libc::EIO,
            },
            VfsError::Read(_)
            | VfsError::Namespace(_)
            | VfsError::Write(WriteError::Read(_) | WriteError::Namespace(_)) => libc::EIO,
            // The staging folder's own ENOENT says nothing about the caller's path.
            VfsError::Disk(error) | VfsError::Write(WriteError::Disk(error)) => {
                error.raw_os_error().filter(|&errno| errno != libc::ENOENT).unwrap_or(libc::EIO)
            }
            VfsError::Write(WriteError::ReadOnly) => libc::EROFS,
            VfsError::Write(WriteError::Exists) => libc::EEXIST,
            VfsError::Write(WriteError::IsFolder) => libc::EISDIR,
            VfsError::Write(WriteError::NotFolder) => libc::ENOTDIR,
            VfsError::Write(WriteError::NotEmpty) => libc::ENOTEMPTY,
            VfsError::Write(WriteError::NameTooLong) => libc::ENAMETOOLONG,
            VfsError::Write(WriteError::InvalidName) => libc::EINVAL,
            VfsError::Write(WriteError::NeedsCopy) => libc::EXDEV,
            VfsError::Write(WriteError::Busy | WriteError::ChangeNeeded { .. }) => libc::EBUSY,
            VfsError::Write(WriteError::Exported) => libc::ETXTBSY,
            VfsError::Lock(LockError::Taken) => libc::EAGAIN,
            VfsError::Lock(LockError::Lost(_)) => libc::EIO,
            VfsError::Lock(LockError::TooMany | LockError::NoServer(_)) => libc::ENOLCK,
            VfsError::NoAttribute => libc::ENODATA,
            VfsError::Write(WriteError::Journal(CatalogError::Full(_)) | WriteError::BacklogFull(_)) => libc::ENOSPC,
            VfsError::Write(WriteError::Journal(_) | WriteError::NotPublished { .. } | WriteError::NoMajority(_)) => {
                libc::EIO
            }
        };
        if matches!(errno, libc::EIO | libc::ENOLCK) || matches!(error, VfsError::Write(WriteError::BacklogFull(_))) {
            tracing::warn!(error = error.to_string(), "a file operation failed");
        }
        Errno::from_i32(errno)
    }
}
