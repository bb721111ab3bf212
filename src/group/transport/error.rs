//! Why a call to a peer failed. In the texts, "it" is the peer.

use std::time::Duration;

/// The variant decides what becomes of the peer's health.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PeerError {
    /// The peer is down, cut off, or not in this group. It is not called again until it answers a hello.
    #[error("{0}")]
    Unreachable(UnreachableReason),
    /// The peer is healthy, and did not do what it was asked.
    #[error("{0}")]
    Declined(DeclineReason),
    /// After this and the next, reads bypass the peer for a while.
    #[error("it is alive, and has sent no block for too long")]
    Stalled,
    #[error("it sent a damaged block")]
    Damaged,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum UnreachableReason {
    #[error("it has not answered yet")]
    NotAnsweredYet,
    #[error("it has left")]
    Left,
    #[error("no answer within {} ms", .0.as_millis())]
    Timeout(Duration),
    /// Its host has answered, so this is no silence: its daemon is not running.
    #[error("connection refused")]
    NotListening,
    /// This holds the text of the socket's or HTTP's error.
    #[error("{0}")]
    Connection(String),
    #[error("no TLS handshake: {0}")]
    Handshake(String),
    #[error("it has another secret: give every node the same --group-secret-file")]
    WrongSecret,
    /// The peer has another group name or protocol version. This holds its explanation.
    #[error("{0}")]
    Incompatible(String),
    #[error("another node answers at its address")]
    AnotherNode,
    #[error("{0}")]
    HelloDeclined(DeclineReason),
    #[error("its answer was cut short")]
    CutShort,
    #[error("it sent a malformed answer")]
    MalformedFrame,
    /// The caller has given up on the peer for a reason of its own.
    #[error("{0}")]
    Local(&'static str),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DeclineReason {
    /// This holds the peer's own explanation.
    #[error("{0}")]
    Refused(String),
    #[error("it is busy")]
    Busy,
    #[error("it is not answering")]
    NotAnswering,
    #[error("it does not have the block")]
    NoBlock,
    #[error("its answer is too large")]
    TooLarge,
    #[error("a malformed answer: {0}")]
    Malformed(String),
    /// The caller has rejected the reply for a reason of its own.
    #[error("{0}")]
    Local(&'static str),
}

impl From<UnreachableReason> for PeerError {
    fn from(reason: UnreachableReason) -> Self {
        Self::Unreachable(reason)
    }
}

impl From<DeclineReason> for PeerError {
    fn from(reason: DeclineReason) -> Self {
        Self::Declined(reason)
    }
}
