//! Moving calls and replies between nodes, over HTTP/1.1 and TLS.

mod client;
mod error;
mod reply;
mod server;

pub use client::{Dialer, PeerClient, ReplyStream};
pub use error::{DeclineReason, PeerError, UnreachableReason};
pub use reply::{BlockSink, SendBudget};
pub use server::PeerServer;
