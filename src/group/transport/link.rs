//! The calling side of the real network: one HTTP/2 connection that carries every call to an address.
//!
//! A node of protocol 1 speaks only HTTP/1.1, so it gets a connection for each call that is under way.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;

use super::client::ReplyStream;
use super::connection::{ConnectionTasks, HTTP2, IDLE_CONNECTION_TIMEOUT, LastHeard, WatchedSocket};
use super::error::{DeclineReason, PeerError, UnreachableReason};
use super::{Link, ReplyChunks};
use crate::causes::describe;
use crate::group::secret::is_wrong_secret;
use crate::group::wire::{self, NodeId};
use crate::paths::printable;
use crate::runtime::Tasks;
use crate::sync::Mutex;

const MAX_IDLE_CONNECTIONS: usize = 32;
/// rustls reads one record at a time, and this buffer makes one system call of several.
const SOCKET_BUFFER_BYTES: usize = 128 << 10;
/// Replies take turns by frames. Smaller ones cost CPU, and larger ones keep a short reply waiting.
const FRAME_BYTES: u32 = 256 << 10;
/// How much of one reply may arrive before it is read.
const REPLY_WINDOW_BYTES: u32 = 4 << 20;
/// This is never the limit, so that replies which are not being read cannot hold up one that is.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
const MAX_REASON_CHARACTERS: usize = 300;

type Result<T> = std::result::Result<T, PeerError>;

fn connection_error(error: impl std::error::Error + 'static) -> PeerError {
    UnreachableReason::Connection(describe(&error)).into()
}

enum Sender {
    Shared(http2::SendRequest<Full<Bytes>>),
    OneAtATime(http1::SendRequest<Full<Bytes>>),
}

struct Connection {
    sender: Sender,
    last_heard: LastHeard,
}

impl Connection {
    /// Another handle on it, if it can carry several calls at once.
    fn share(&self) -> Option<Self> {
        let Sender::Shared(sender) = &self.sender else { return None };
        Some(Self { sender: Sender::Shared(sender.clone()), last_heard: self.last_heard.clone() })
    }

    fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::Shared(sender) => sender.is_closed(),
            Sender::OneAtATime(sender) => sender.is_closed(),
        }
    }
}

/// Makes this node's connections, and says who is calling on them.
pub struct Dialer {
    pub tls: TlsConnector,
    pub group_name: String,
    pub own_id: NodeId,
    /// How long a peer may be silent.
    pub timeout: Duration,
    pub tasks: Tasks,
}

impl Dialer {
    fn timed_out(&self) -> PeerError {
        UnreachableReason::Timeout(self.timeout).into()
    }

    async fn connect(&self, address: &str) -> Result<Connection> {
        let socket = TcpStream::connect(address).await.map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => UnreachableReason::NotListening.into(),
            _ => connection_error(error),
        })?;
        socket.set_nodelay(true).map_err(connection_error)?;
        let name = socket.peer_addr().map_err(connection_error)?.ip().into();
        let (socket, last_heard) = WatchedSocket::new(socket);
        let stream = match self.tls.connect(name, BufReader::with_capacity(SOCKET_BUFFER_BYTES, socket)).await {
            Ok(stream) => stream,
            Err(error) if is_wrong_secret(&error) => return Err(UnreachableReason::WrongSecret.into()),
            Err(error) => return Err(UnreachableReason::Handshake(error.to_string()).into()),
        };
        let closed = CancellationToken::new();
        let close_when_dropped = closed.clone().drop_guard();
        let (sender, driver) = if stream.get_ref().1.alpn_protocol() == Some(HTTP2) {
            let mut http = http2::Builder::new(ConnectionTasks { tasks: self.tasks.clone(), closed });
            http.max_frame_size(FRAME_BYTES);
            http.initial_stream_window_size(REPLY_WINDOW_BYTES);
            http.initial_connection_window_size(CONNECTION_WINDOW_BYTES);
            let (sender, driver) = http.handshake(TokioIo::new(stream)).await.map_err(connection_error)?;
            // The driver ends with the last sender, while replies may still be arriving.
            let driver = driver.then(|_| std::future::pending());
            (Sender::Shared(sender), driver.boxed())
        } else {
            let (sender, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(connection_error)?;
            (Sender::OneAtATime(sender), driver.boxed())
        };
        let idle = last_heard.clone();
        let limit = IDLE_CONNECTION_TIMEOUT.max(2 * self.timeout);
        self.tasks.spawn(async move {
            let _close_when_dropped = close_when_dropped;
            // The calls that are using the connection see its errors.
            idle.unless_silent_for(limit, driver).await;
        });
        Ok(Connection { sender, last_heard })
    }

    async fn post(
        &self,
        connection: &mut Connection,
        callee: Option<NodeId>,
        call: Bytes,
    ) -> Result<Response<Incoming>> {
        let request = |uri: String| {
            let mut request = Request::post(uri)
                .header(wire::GROUP_HEADER, &self.group_name)
                .header(wire::NODE_HEADER, self.own_id.to_string());
            if let Some(callee) = callee {
                request = request.header(wire::CALLEE_HEADER, callee.to_string());
            }
            request.body(Full::new(call)).map_err(connection_error)
        };
        let exchange = async {
            let response = match &mut connection.sender {
                Sender::Shared(sender) => {
                    sender.send_request(request(format!("https://tierfs{}", wire::path()))?).await
                }
                Sender::OneAtATime(sender) => {
                    sender.ready().await.map_err(connection_error)?;
                    sender.send_request(request(wire::path())?).await
                }
            };
            response.map_err(connection_error)
        };
        connection.last_heard.unless_silent_for(self.timeout, exchange).await.ok_or_else(|| self.timed_out())?
    }
}

/// The connections to one address that a call can use: a shared one, or those that are idle.
#[derive(Default)]
struct Pool(Mutex<Vec<Connection>>);

impl Pool {
    fn take(&self) -> Option<Connection> {
        let mut connections = self.0.lock();
        connections.retain(|connection| !connection.is_closed());
        connections.last()?.share().or_else(|| connections.pop())
    }

    fn put(&self, connection: Connection) {
        let mut connections = self.0.lock();
        if connections.len() < MAX_IDLE_CONNECTIONS {
            connections.push(connection);
        }
    }

    fn clear(&self) {
        self.0.lock().clear();
    }
}

pub struct TlsLink {
    address: String,
    callee: Option<NodeId>,
    dialer: Arc<Dialer>,
    pool: Arc<Pool>,
    /// Held while a connection is made, so that calls which come together share one.
    connecting: tokio::sync::Mutex<()>,
}

impl TlsLink {
    pub fn new(dialer: Arc<Dialer>, address: String, callee: Option<NodeId>) -> Self {
        Self { address, callee, dialer, pool: Arc::default(), connecting: tokio::sync::Mutex::default() }
    }

    async fn connect(&self) -> Result<Connection> {
        let _connecting = self.connecting.lock().await;
        if let Some(connection) = self.pool.take() {
            return Ok(connection);
        }
        let connection = self.dialer.connect(&self.address).await?;
        if let Some(shared) = connection.share() {
            self.pool.put(shared);
        }
        Ok(connection)
    }

    async fn post(&self, call: Bytes) -> Result<(Connection, Response<Incoming>)> {
        if let Some(mut connection) = self.pool.take() {
            match self.dialer.post(&mut connection, self.callee, call.clone()).await {
                // The peer may have closed it meanwhile. Every call is safe to repeat on a new one.
                Err(PeerError::Unreachable(UnreachableReason::Connection(_))) => self.pool.clear(),
                outcome => return Ok((connection, outcome?)),
            }
        }
        let connected = tokio::time::timeout(self.dialer.timeout, self.connect()).await;
        let mut connection = connected.map_err(|_| self.dialer.timed_out())??;
        let response = self.dialer.post(&mut connection, self.callee, call).await?;
        Ok((connection, response))
    }

    fn chunks_of(&self, connection: Connection, body: Incoming) -> ReplyChunks {
        let reply = Reply { dialer: self.dialer.clone(), pool: self.pool.clone(), connection, body };
        stream::try_unfold(reply, Reply::next_chunk).boxed()
    }
}

#[async_trait]
impl Link for TlsLink {
    async fn send(&self, call: Bytes) -> Result<ReplyChunks> {
        let (connection, response) = self.post(call).await?;
        let status = response.status();
        let chunks = self.chunks_of(connection, response.into_body());
        if status.is_success() {
            return Ok(chunks);
        }
        let text = ReplyStream::new(chunks).read_to_end().await?;
        let reason: String = String::from_utf8_lossy(&text).chars().take(MAX_REASON_CHARACTERS).collect();
        match status {
            StatusCode::CONFLICT => Err(UnreachableReason::Incompatible(printable(&reason)).into()),
            StatusCode::MISDIRECTED_REQUEST => Err(UnreachableReason::AnotherNode.into()),
            _ => Err(DeclineReason::Refused(printable(&reason)).into()),
        }
    }

    fn disconnect(&self) {
        self.pool.clear();
    }
}

struct Reply {
    dialer: Arc<Dialer>,
    pool: Arc<Pool>,
    connection: Connection,
    body: Incoming,
}

impl Reply {
    async fn next_chunk(mut self) -> Result<Option<(Bytes, Self)>> {
        let frame = self.connection.last_heard.unless_silent_for(self.dialer.timeout, self.body.frame()).await;
        match frame.ok_or_else(|| self.dialer.timed_out())? {
            Some(frame) => Ok(Some((frame.map_err(connection_error)?.into_data().unwrap_or_default(), self))),
            None => {
                if matches!(self.connection.sender, Sender::OneAtATime(_)) {
                    self.pool.put(self.connection);
                }
                Ok(None)
            }
        }
    }
}
