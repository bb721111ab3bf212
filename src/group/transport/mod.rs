//! Moving calls and replies between nodes.
//!
//! `Network` is all that the rest of the group knows of sockets. `TlsNetwork` is the real one, and the simulation has
//! another.

mod client;
mod connection;
mod error;
mod link;
mod reply;
mod responder;
mod server;
mod tls_network;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

pub use client::{PeerClient, ReplyStream};
pub use error::{DeclineReason, PeerError, UnreachableReason};
pub use reply::{BlockSink, SendBudget};
pub use responder::{CallOrigin, Responder};
pub use tls_network::TlsNetwork;

use super::wire::NodeId;

/// The bytes of a reply, in pieces of any size. Dropping it cancels the call.
pub type ReplyChunks = BoxStream<'static, Result<Bytes, PeerError>>;

/// One node's place in a network.
pub trait Network: Send + Sync {
    /// The link connects when it is first used. With a `callee`, any other node at that address takes only hellos.
    fn link(&self, address: &str, callee: Option<NodeId>) -> Box<dyn Link>;

    /// Starts taking calls. It is called once.
    fn serve(&self, responder: Arc<Responder>);
}

/// The way to one address.
///
/// The peer timeout bounds each silence and not a whole exchange, which lasts for as long as keep-alives arrive. A call
/// may reach the peer twice, and may reach it although it fails.
#[async_trait]
pub trait Link: Send + Sync {
    /// Sends an encoded call, and returns as soon as the peer has accepted it.
    async fn send(&self, call: Bytes) -> Result<ReplyChunks, PeerError>;

    /// Makes later calls use a new connection.
    fn disconnect(&self);
}
