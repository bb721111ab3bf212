//! The calling side: connections to one address, and single exchanges on them.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::error::{DeclineReason, PeerError, UnreachableReason};
use crate::clock::Instant;
use crate::group::secret::is_wrong_secret;
use crate::group::wire::{self, MAX_MESSAGE_BYTES, NodeId, PeerCall};
use crate::paths::printable;
use crate::runtime::Tasks;
use crate::sync::Mutex;

const MAX_IDLE_CONNECTIONS: usize = 32;
pub(super) const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// rustls reads one record at a time, and this buffer makes one system call of several.
const SOCKET_BUFFER_BYTES: usize = 128 << 10;
const MAX_REASON_CHARACTERS: usize = 300;

type Result<T> = std::result::Result<T, PeerError>;
type Connection = SendRequest<Full<Bytes>>;

fn connection_error(error: impl ToString) -> PeerError {
    UnreachableReason::Connection(error.to_string()).into()
}

/// Makes this node's connections, and says who is calling on them.
pub struct Dialer {
    tls: TlsConnector,
    group_name: String,
    own_id: NodeId,
    timeout: Duration,
    tasks: Tasks,
}

impl Dialer {
    pub fn new(tls: TlsConnector, group_name: String, own_id: NodeId, timeout: Duration, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self { tls, group_name, own_id, timeout, tasks })
    }

    /// How long a peer may be silent.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The client connects when it is first used.
    pub fn client(self: &Arc<Self>, address: String) -> Arc<PeerClient> {
        Arc::new(PeerClient { address, dialer: self.clone(), idle: Mutex::default() })
    }

    async fn with_timeout<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        match tokio::time::timeout(self.timeout, step).await {
            Ok(outcome) => outcome,
            Err(_) => Err(UnreachableReason::Timeout(self.timeout).into()),
        }
    }

    async fn connect(&self, address: &str) -> Result<Connection> {
        let socket = TcpStream::connect(address).await.map_err(connection_error)?;
        socket.set_nodelay(true).map_err(connection_error)?;
        let name = socket.peer_addr().map_err(connection_error)?.ip().into();
        let stream = match self.tls.connect(name, BufReader::with_capacity(SOCKET_BUFFER_BYTES, socket)).await {
            Ok(stream) => stream,
            Err(error) if is_wrong_secret(&error) => return Err(UnreachableReason::WrongSecret.into()),
            Err(error) => return Err(UnreachableReason::Handshake(error.to_string()).into()),
        };
        let (connection, driver) = http1::handshake(TokioIo::new(stream)).await.map_err(connection_error)?;
        self.tasks.spawn(async move {
            // The exchange that is using the connection sees the same error.
            let _ = driver.await;
        });
        Ok(connection)
    }

    async fn post(&self, connection: &mut Connection, body: Bytes) -> Result<Response<Incoming>> {
        let request = Request::post(wire::path())
            .header("host", "tierfs")
            .header(wire::GROUP_HEADER, &self.group_name)
            .header(wire::NODE_HEADER, self.own_id.to_string())
            .body(Full::new(body))
            .map_err(connection_error)?;
        connection.ready().await.map_err(connection_error)?;
        connection.send_request(request).await.map_err(connection_error)
    }
}

struct IdleConnection {
    connection: Connection,
    since: Instant,
}

/// A pool of connections to one address.
///
/// A connection carries one exchange at a time, and returns to the pool only when its reply has been read to the end.
/// The timeout bounds each silence and not the whole exchange, which lasts for as long as keep-alives arrive.
pub struct PeerClient {
    address: String,
    dialer: Arc<Dialer>,
    idle: Mutex<Vec<IdleConnection>>,
}

impl PeerClient {
    pub fn address(&self) -> &str {
        &self.address
    }

    pub async fn call<C: PeerCall>(self: &Arc<Self>, call: C) -> Result<C::Reply> {
        self.call_encoded(call.into_envelope().encode()).await
    }

    pub(in crate::group) async fn call_encoded<T: DeserializeOwned>(self: &Arc<Self>, call: Bytes) -> Result<T> {
        let bytes = self.send(call).await?.read_to_end().await?;
        match wire::decode_reply(&bytes) {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(reason)) => Err(DeclineReason::Refused(reason).into()),
            Err(error) => Err(DeclineReason::Malformed(error.to_string()).into()),
        }
    }

    /// Sends an encoded call, and returns as soon as the peer has accepted it.
    pub async fn send(self: &Arc<Self>, call: Bytes) -> Result<ReplyStream> {
        let mut reply = self.dialer.with_timeout(self.post(call)).await?;
        if reply.status.is_success() {
            return Ok(reply);
        }
        let text = reply.read_to_end().await?;
        let reason: String = String::from_utf8_lossy(&text).chars().take(MAX_REASON_CHARACTERS).collect();
        match reply.status {
            StatusCode::CONFLICT => Err(UnreachableReason::Incompatible(printable(&reason)).into()),
            _ => Err(DeclineReason::Refused(printable(&reason)).into()),
        }
    }

    async fn post(self: &Arc<Self>, call: Bytes) -> Result<ReplyStream> {
        let pooled = self.idle.lock().pop();
        // The peer may have closed a pooled connection meanwhile. Every call is safe to repeat on a new one.
        if let Some(IdleConnection { mut connection, .. }) = pooled
            && let Ok(response) = self.dialer.post(&mut connection, call.clone()).await
        {
            return Ok(ReplyStream::new(self.clone(), connection, response));
        }
        let mut connection = self.dialer.connect(&self.address).await?;
        let response = self.dialer.post(&mut connection, call).await?;
        Ok(ReplyStream::new(self.clone(), connection, response))
    }

    fn return_to_pool(&self, connection: Connection) {
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(IdleConnection { connection, since: Instant::now() });
        }
    }

    pub fn close_expired_connections(&self) {
        self.idle.lock().retain(|idle| idle.since.elapsed() < IDLE_CONNECTION_TIMEOUT);
    }

    /// After one connection has failed, the pooled ones are likely to be dead too.
    pub fn close_idle_connections(&self) {
        self.idle.lock().clear();
    }
}

/// The bytes of a reply, as they arrive.
pub struct ReplyStream {
    client: Arc<PeerClient>,
    /// This is `None` once the reply has ended.
    connection: Option<Connection>,
    status: StatusCode,
    body: Incoming,
    unread: Bytes,
}

impl ReplyStream {
    fn new(client: Arc<PeerClient>, connection: Connection, response: Response<Incoming>) -> Self {
        let status = response.status();
        Self { client, connection: Some(connection), status, body: response.into_body(), unread: Bytes::new() }
    }

    /// Waits until there is a byte to read, or returns false at the end of the reply.
    pub async fn has_more(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            let next_frame = async { self.body.frame().await.transpose().map_err(connection_error) };
            let Some(frame) = self.client.dialer.with_timeout(next_frame).await? else {
                if let Some(connection) = self.connection.take() {
                    self.client.return_to_pool(connection);
                }
                return Ok(false);
            };
            self.unread = frame.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    /// Returns `None` at the end of the reply.
    pub async fn read_byte(&mut self) -> Result<Option<u8>> {
        if self.has_more().await? { Ok(Some(self.unread.get_u8())) } else { Ok(None) }
    }

    pub async fn read_exact(&mut self, length: usize) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if !self.has_more().await? {
                return Err(UnreachableReason::CutShort.into());
            }
            let count = self.unread.len().min(length - bytes.len());
            bytes.extend_from_slice(&self.unread.split_to(count));
        }
        Ok(bytes.into())
    }

    async fn read_to_end(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while self.has_more().await? {
            bytes.extend_from_slice(&std::mem::take(&mut self.unread));
            if bytes.len() > MAX_MESSAGE_BYTES {
                return Err(DeclineReason::TooLarge.into());
            }
        }
        Ok(bytes)
    }
}
