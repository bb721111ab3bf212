//! Why a request failed. `StoreError` says what the caller can do about it, and `Cause` says what happened.

use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

use http::StatusCode;
use object_store::client::{HttpError, HttpErrorKind};

use super::classify;
pub use super::credentials::CredentialsError;
use crate::causes::{describe, find_cause};
use crate::paths::printable;
use crate::runtime::Panicked;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The store itself says that the object does not exist. A failed request never gives this.
    #[error("no such object")]
    NotFound,
    /// The object is not the version that the request named, or a precondition does not hold.
    #[error("the object was changed by someone else")]
    Changed,
    #[error("the object is archived; restore it in the store before reading it")]
    Archived,
    #[error("no such bucket")]
    NoBucket,
    /// It holds the right region, if the store named it.
    #[error("the bucket is in {}", .0.as_ref().map_or("another region".into(), |region| format!("region {region}")))]
    WrongRegion(Option<String>),
    /// The store redirects requests for the bucket to this origin.
    #[error("the bucket is at {origin}")]
    Moved { origin: String, region: Option<String> },
    /// The same request may succeed with other credentials.
    #[error("access denied ({0})")]
    Denied(Cause),
    #[error("no usable credentials: {0}")]
    Credentials(CredentialsError),
    #[error("the store does not support this request ({0})")]
    Unsupported(Cause),
    /// The same request would fail again.
    #[error("{0}")]
    Rejected(Cause),
    /// The same request may succeed later.
    #[error("{0}")]
    Unavailable(Cause),
}

pub type Result<T> = std::result::Result<T, StoreError>;

/// What made a request fail. Text in it is only ever shown: decisions use the variants and their other fields.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// The store answered with an error.
    #[error("{0}")]
    Response(ErrorResponse),
    /// The name is unknown, or the connection or its certificate was refused. Unlike silence, this is an answer.
    #[error("{0}")]
    Unreachable(String),
    /// The connection broke, or was not answered.
    #[error("{0}")]
    Transport(String),
    /// The backend knows what the user can do about it.
    #[error("{problem}; {advice}")]
    Advised { problem: String, advice: String },
    /// A system call on a local folder failed.
    #[error("{}", io::Error::from_raw_os_error(*.errno))]
    Os { errno: i32 },
    #[error("no answer within {:.1} s", .0.as_secs_f64())]
    TimedOut(Duration),
    #[error("no progress and no answer within {:.1} s", .0.as_secs_f64())]
    Stalled(Duration),
    #[error("{0}")]
    Protocol(ProtocolError),
    /// object_store cannot name this key.
    #[error("the key {0:?}")]
    UnusableKey(String),
    #[error("the endpoint must look like https://host:port, with no user, password or query")]
    UnusableEndpoint,
    #[error("this bucket cannot be named in this endpoint's host name: that takes a domain, and a name in lower case")]
    NoVirtualHost,
    /// An error of a library or of a caller, of which only the text is known.
    #[error("{0}")]
    Other(String),
}

impl From<&str> for Cause {
    fn from(text: &str) -> Self {
        Self::Other(text.to_owned())
    }
}

impl From<String> for Cause {
    fn from(text: String) -> Self {
        Self::Other(text)
    }
}

impl From<ProtocolError> for Cause {
    fn from(error: ProtocolError) -> Self {
        Self::Protocol(error)
    }
}

impl From<io::Error> for Cause {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Self::Os { errno },
            None => Self::Other(error.to_string()),
        }
    }
}

/// An HTTP error as the store sent it. `classify` makes these.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ErrorResponse {
    pub status: StatusCode,
    /// The store's own code, such as `SlowDown`. It is empty if the store gave none.
    pub code: String,
    pub message: String,
    /// Whether the store seems to say that it takes no precondition on this kind of request.
    pub refuses_condition: bool,
    /// How long the store wants to be left alone.
    pub retry_after: Option<Duration>,
}

impl fmt::Display for ErrorResponse {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("HTTP {} {}: {}", self.status.as_u16(), self.code, self.message);
        formatter.write_str(&printable(text.trim_end_matches([':', ' '])))
    }
}

/// The store reported no error, but its answer cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("the answer is not an object store's: {0}")]
    Unparsable(String),
    #[error("no listing came back")]
    NoListing,
    #[error("the store keeps sending the same page of a listing")]
    RepeatedPage,
    #[error("ListObjectsV2: a cut listing came with no continuation token")]
    NoContinuationToken,
    #[error("reading an object that has no ETag")]
    NoEtag,
    #[error("a part was answered with no ETag")]
    NoPartTag,
    #[error("the directory bucket gave no usable session")]
    NoSession,
    #[error("the store gave no length, as some do when they unpack an object that has a Content-Encoding")]
    NoLength,
    #[error("the response was cut short")]
    CutShort,
    #[error("a copy ended as {}", .status.as_deref().unwrap_or("something else"))]
    CopyFailed { status: Option<String> },
    #[error("the store keeps answering that the object changed before its delete")]
    DeleteKeepsFailing,
}

impl StoreError {
    /// Whether the store has understood the request, and will not carry it out however often it is sent.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Denied(_) | Self::Unsupported(_) | Self::Rejected(_) | Self::Archived)
    }

    fn response(&self) -> Option<&ErrorResponse> {
        match self {
            Self::Rejected(Cause::Response(response))
            | Self::Unavailable(Cause::Response(response))
            | Self::Denied(Cause::Response(response)) => Some(response),
            _ => None,
        }
    }

    pub(super) fn retry_after(&self) -> Option<Duration> {
        self.response()?.retry_after
    }

    /// Whether the store gave this code, for the few that mean something else to one kind of request.
    pub(super) fn has_code(&self, code: &str) -> bool {
        self.response().is_some_and(|response| response.code == code)
    }

    /// Whether the store may be saying that it takes no condition on this kind of request.
    pub(super) fn refuses_condition(&self) -> bool {
        match self {
            Self::Unsupported(_) => true,
            Self::Rejected(Cause::Response(response)) => response.refuses_condition,
            _ => false,
        }
    }

    /// Whether it may be the ETag in a condition that the store objects to. Google calls it an invalid argument.
    pub(super) fn may_refuse_etag(&self) -> bool {
        self.refuses_condition() || self.has_code("InvalidArgument")
    }

    /// Says what a denied request was for, where the user could not tell.
    pub(super) fn while_doing(mut self, what: &str) -> Self {
        if let Self::Denied(Cause::Response(response)) = &mut self {
            response.message = format!("{}, while {what}", response.message.trim_end_matches('.'));
        }
        self
    }

    pub(super) fn has_status(&self, status: StatusCode) -> bool {
        self.response().is_some_and(|response| response.status == status)
    }

    /// Whether it is a 400 that gives no reason.
    pub(super) fn is_bare_bad_request(&self) -> bool {
        self.has_status(StatusCode::BAD_REQUEST) && self.has_code("")
    }

    /// Whether the store itself has answered 403.
    pub(super) fn is_forbidden(&self) -> bool {
        self.has_status(StatusCode::FORBIDDEN)
    }

    pub(super) fn asks_for_checksum(&self) -> bool {
        matches!(self, Self::Rejected(Cause::Response(response)) if classify::asks_for_checksum(response))
    }

    pub(super) fn asks_for_virtual_host(&self) -> bool {
        self.response().is_some_and(classify::asks_for_virtual_host)
    }

    /// Google's code for a bucket whose requester pays.
    pub(super) fn asks_for_payer(&self) -> bool {
        self.has_code("UserProjectMissing")
    }

    /// Carries the error through object_store. `from` finds it again among the causes.
    pub(super) fn into_http_error(self) -> HttpError {
        HttpError::new(HttpErrorKind::Unknown, self)
    }

    fn from_transport(error: &HttpError) -> Self {
        match find_cause::<Self>(error) {
            Some(classified) => classified.clone(),
            None => {
                let text = describe(error.source().unwrap_or(error));
                let is_refusal = error.kind() == HttpErrorKind::Connect;
                Self::Unavailable(if is_refusal { Cause::Unreachable(text) } else { Cause::Transport(text) })
            }
        }
    }
}

impl From<HttpError> for StoreError {
    fn from(error: HttpError) -> Self {
        Self::from_transport(&error)
    }
}

impl From<object_store::Error> for StoreError {
    fn from(error: object_store::Error) -> Self {
        // The inner errors are preferred because the outer text holds the URL, which may carry a token.
        if let Some(classified) = find_cause::<Self>(&error) {
            classified.clone()
        } else if let Some(transport) = find_cause::<HttpError>(&error) {
            Self::from_transport(transport)
        } else {
            Self::Rejected(Cause::Other(describe(&error)))
        }
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP) => Self::NotFound,
            Some(libc::EACCES | libc::EPERM | libc::EROFS) => Self::Denied(error.into()),
            Some(libc::ENOSPC | libc::EIO | libc::EMFILE | libc::ESTALE) => Self::Unavailable(error.into()),
            _ => Self::Rejected(error.into()),
        }
    }
}

impl From<rustix::io::Errno> for StoreError {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}

impl From<CredentialsError> for StoreError {
    fn from(error: CredentialsError) -> Self {
        Self::Credentials(error)
    }
}

impl From<tokio::task::JoinError> for StoreError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Rejected(Cause::Other(error.to_string()))
    }
}

impl From<Panicked> for StoreError {
    fn from(error: Panicked) -> Self {
        Self::Rejected(Cause::Other(error.to_string()))
    }
}

/// Turns "not found" into `None`.
pub fn found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(StoreError::NotFound) => Ok(None),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_that_looks_like_a_response_decides_nothing() {
        let error = StoreError::Rejected("HTTP 400 InvalidUri: the If-Match condition is not implemented".into());
        assert!(!error.has_code("InvalidUri"));
        assert!(!error.refuses_condition());
    }

    #[test]
    fn a_failed_system_call_keeps_its_number_and_its_text() {
        let denied = || io::Error::from_raw_os_error(libc::EACCES);
        let error = StoreError::from(denied());
        assert_eq!(error, StoreError::Denied(Cause::Os { errno: libc::EACCES }));
        assert_eq!(error.to_string(), format!("access denied ({})", denied()));
    }
}
