//! Connections to one address, and single exchanges on them.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::secret::is_wrong_secret;
use super::wire::{self, Call, MAX_MESSAGE_BYTES, NodeId};
use crate::clock::Instant;
use crate::paths::printable;

const MAX_IDLE_CONNECTIONS: usize = 32;
pub const IDLE_CONNECTION_LASTS: Duration = Duration::from_secs(10);
/// rustls reads one record at a time; this makes one system call of several.
const SOCKET_BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum PeerError {
    /// It is down, cut off, or not one of this group.
    #[error("{0}")]
    Unreachable(String),
    /// It is well, and did not do this.
    #[error("{0}")]
    Declined(String),
    #[error("it is alive, and has sent no block for too long")]
    Stuck,
    #[error("it sent a damaged block")]
    Damaged,
}

pub type Result<T> = std::result::Result<T, PeerError>;

fn unreachable(error: impl ToString) -> PeerError {
    PeerError::Unreachable(error.to_string())
}

/// What every connection of this node is made with.
pub struct Dialer {
    pub tls: TlsConnector,
    pub group: String,
    pub node: NodeId,
    pub timeout: Duration,
}

impl Dialer {
    async fn unless_silent<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let silent = |_| Err(unreachable(format!("no answer within {} ms", self.timeout.as_millis())));
        tokio::time::timeout(self.timeout, step).await.unwrap_or_else(silent)
    }
}

type Connection = SendRequest<Full<Bytes>>;

pub struct Link {
    pub address: String,
    dialer: Arc<Dialer>,
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Link {
    pub fn new(address: String, dialer: Arc<Dialer>) -> Arc<Self> {
        Arc::new(Self { address, dialer, idle: Mutex::default() })
    }

    async fn connect(&self) -> Result<Connection> {
        let socket = TcpStream::connect(&self.address).await.map_err(unreachable)?;
        socket.set_nodelay(true).map_err(unreachable)?;
        let name = socket.peer_addr().map_err(unreachable)?.ip().into();
        let stream = self.dialer.tls.connect(name, BufReader::with_capacity(SOCKET_BUFFER_BYTES, socket)).await;
        let stream = stream.map_err(|error| match is_wrong_secret(&error) {
            true => unreachable("it has another secret: give every node the same --group-secret-file"),
            false => unreachable(format!("no TLS handshake: {error}")),
        })?;
        let (connection, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(unreachable)?;
        tokio::spawn(driver);
        Ok(connection)
    }

    /// With `all`, those that are not old too: after a failure they are as likely to be dead.
    pub fn close_idle(&self, all: bool) {
        self.idle.lock().retain(|(_, since)| !all && since.elapsed() < IDLE_CONNECTION_LASTS);
    }

    pub async fn send(self: &Arc<Self>, call: &Call) -> Result<Reply> {
        let body = Bytes::from(serde_json::to_vec(call).map_err(unreachable)?);
        let exchange = async |mut connection: Connection| {
            let request = http::Request::post(wire::path())
                .header("host", "tierfs")
                .header(wire::GROUP_HEADER, &self.dialer.group)
                .header(wire::NODE_HEADER, self.dialer.node.to_string())
                .body(Full::new(body.clone()))
                .map_err(unreachable)?;
            connection.ready().await.map_err(unreachable)?;
            Ok((connection.send_request(request).await.map_err(unreachable)?, connection))
        };
        let reused = self.idle.lock().pop();
        let sent = self.dialer.unless_silent(async {
            // The peer may have closed it meanwhile. Every call is safe to repeat.
            if let Some((connection, _)) = reused
                && let Ok(answered) = exchange(connection).await
            {
                return Ok(answered);
            }
            exchange(self.connect().await?).await
        });
        let (response, connection) = sent.await?;
        let (head, body) = response.into_parts();
        let mut reply = Reply { link: self.clone(), connection: Some(connection), body, arrived: Bytes::new() };
        if head.status.is_success() {
            return Ok(reply);
        }
        let reason: String = String::from_utf8_lossy(&reply.rest().await?).chars().take(300).collect();
        let error =
            if head.status == http::StatusCode::CONFLICT { PeerError::Unreachable } else { PeerError::Declined };
        Err(error(printable(&reason)))
    }

    pub async fn ask<T: DeserializeOwned>(self: &Arc<Self>, call: &Call) -> Result<T> {
        let answer = serde_json::from_slice::<std::result::Result<T, String>>(&self.send(call).await?.rest().await?);
        answer.unwrap_or_else(|error| Err(format!("a malformed answer: {error}"))).map_err(PeerError::Declined)
    }
}

/// An answer as it arrives. Its connection is reused if it is read to its end.
pub struct Reply {
    link: Arc<Link>,
    connection: Option<Connection>,
    body: Incoming,
    arrived: Bytes,
}

impl Reply {
    /// False at the end.
    pub async fn has_more(&mut self) -> Result<bool> {
        while self.arrived.is_empty() {
            let next = async { self.body.frame().await.transpose().map_err(unreachable) };
            let Some(frame) = self.link.dialer.unless_silent(next).await? else {
                let mut idle = self.link.idle.lock();
                let has_room = idle.len() < MAX_IDLE_CONNECTIONS;
                idle.extend(self.connection.take().filter(|_| has_room).map(|it| (it, Instant::now())));
                return Ok(false);
            };
            self.arrived = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    pub async fn byte(&mut self) -> Result<Option<u8>> {
        Ok(self.has_more().await?.then(|| self.arrived.get_u8()))
    }

    pub async fn exactly(&mut self, length: usize) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if !self.has_more().await? {
                return Err(unreachable("its answer was cut short"));
            }
            bytes.extend_from_slice(&self.arrived.split_to(self.arrived.len().min(length - bytes.len())));
        }
        Ok(bytes.into())
    }

    async fn rest(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while self.has_more().await? {
            bytes.extend_from_slice(&std::mem::take(&mut self.arrived));
            if bytes.len() > MAX_MESSAGE_BYTES {
                return Err(PeerError::Declined("its answer is too large".into()));
            }
        }
        Ok(bytes)
    }
}
