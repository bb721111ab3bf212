//! Why a request failed, sorted by what the caller can do about it.

use std::error::Error;
use std::io;

use object_store::client::HttpError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("no such object")]
    NotFound,
    #[error("the object was changed by someone else")]
    Changed,
    #[error("the object is archived; restore it in the store before reading it")]
    Archived,
    #[error("no such bucket")]
    NoBucket,
    #[error("the bucket is in {}", .0.as_ref().map_or("another region".into(), |region| format!("region {region}")))]
    WrongRegion(Option<String>),
    #[error("access denied ({0})")]
    Denied(String),
    #[error("no usable credentials: {0}")]
    Credentials(String),
    #[error("the store does not support this request ({0})")]
    Unsupported(String),
    /// The same request would fail again.
    #[error("{0}")]
    Rejected(String),
    /// The same request may succeed later.
    #[error("{0}")]
    Unavailable(String),
}

pub type Result<T> = std::result::Result<T, StoreError>;

/// Joins an error with its causes, leaving out those that the text already holds.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut text = String::new();
    for cause in std::iter::successors(Some(error), |&error| error.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = if text.is_empty() { cause } else { format!("{text}: {cause}") };
        }
    }
    text
}

fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    std::iter::successors(Some(error), |&error| error.source()).find_map(|error| error.downcast_ref())
}

impl From<HttpError> for StoreError {
    fn from(error: HttpError) -> Self {
        Self::from_transport(&error)
    }
}

impl StoreError {
    /// Whether the store gave this code, for the few that mean something else to one kind of request.
    pub(super) fn has_code(&self, code: &str) -> bool {
        matches!(self, Self::Rejected(text) | Self::Unavailable(text) if text.split([' ', ':']).nth(2) == Some(code))
    }

    /// Whether the store may be saying that it takes no condition on this kind of request.
    pub(super) fn refuses_condition(&self) -> bool {
        const SIGNS: [&str; 5] = ["notimplemented", "unsupportedheader", "condition", "if-match", "generation-match"];
        match self {
            Self::Unsupported(_) => true,
            Self::Rejected(text) if text.starts_with("HTTP 400") => {
                let text = text.to_ascii_lowercase();
                // "Precondition" is the word for a condition that was understood and does not hold.
                !text.contains("preconditionfailed") && SIGNS.iter().any(|sign| text.contains(sign))
            }
            _ => false,
        }
    }

    fn from_transport(error: &HttpError) -> Self {
        find::<Self>(error).cloned().unwrap_or_else(|| Self::Unavailable(describe(error.source().unwrap_or(error))))
    }
}

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> Self {
        // The inner errors are preferred because the outer text holds the URL, which may carry a token.
        if let Some(known) = find::<Self>(&error) {
            known.clone()
        } else if let Some(transport) = find::<HttpError>(&error) {
            Self::from_transport(transport)
        } else {
            Self::Rejected(describe(&error))
        }
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => Self::NotFound,
            Some(libc::EACCES | libc::EPERM | libc::EROFS) => Self::Denied(error.to_string()),
            Some(libc::ENOSPC | libc::EIO | libc::EMFILE | libc::ESTALE) => Self::Unavailable(error.to_string()),
            _ => Self::Rejected(error.to_string()),
        }
    }
}

impl From<tokio::task::JoinError> for StoreError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Rejected(error.to_string())
    }
}

impl From<crate::runtime::Panicked> for StoreError {
    fn from(error: crate::runtime::Panicked) -> Self {
        Self::Rejected(error.to_string())
    }
}

impl From<rustix::io::Errno> for StoreError {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

/// Turns "not found" into `None`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(StoreError::NotFound) => Ok(None),
        other => other.map(Some),
    }
}
