//! The answering side of the real network: it admits connections, checks each call, and hands it to the `Responder`.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use http::{Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, SetOnce};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::connection::{ConnectionTasks, HTTP2, IDLE_CONNECTION_TIMEOUT};
use super::responder::{CallOrigin, Responder};
use crate::group::membership::Peer;
use crate::group::wire::{self, CallEnvelope, MAX_MESSAGE_BYTES, NodeId};
use crate::runtime::Tasks;

const MAX_CONNECTIONS: usize = 8192;
const MAX_CALLS_PER_CONNECTION: u32 = 4096;
const MAX_HANDSHAKES: usize = 256;
/// This bounds a handshake, the arrival of a call, and how long a caller may leave its reply unread.
const CALLER_TIMEOUT: Duration = Duration::from_secs(10);
/// A caller that is alive has closed an idle connection by then.
const LONGEST_SILENCE: Duration = IDLE_CONNECTION_TIMEOUT.saturating_mul(2);
const CALLS_IN_MEMORY_BYTES: usize = 4 * MAX_MESSAGE_BYTES;
/// A call that waits for memory is not being read. With these, such calls cannot hold up one that is.
const CALL_WINDOW_BYTES: u32 = 64 << 10;
const CONNECTION_WINDOW_BYTES: u32 = MAX_CALLS_PER_CONNECTION * CALL_WINDOW_BYTES;
const HTTP_BUFFER_BYTES: usize = 64 << 10;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

type HttpResponse = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Why a request is not a call of this group. The caller shows the text, so "it" is this node.
#[derive(Debug, thiserror::Error)]
enum BadRequest {
    #[error("it speaks peer protocol {} only: run the same tierfs on every node", wire::VERSION)]
    WrongVersion,
    #[error("it is in the group {0:?}: give every node the same --group")]
    WrongGroup(String),
    #[error("a call states its length, 4 MiB at most")]
    TooLarge,
    #[error("a malformed call: {0:.200}")]
    Malformed(String),
    #[error("the call did not arrive whole: {0:.200}")]
    CutShort(String),
    #[error("the call is meant for another node, which had this address earlier")]
    Misdirected,
}

impl BadRequest {
    fn cut_short(error: impl ToString) -> Self {
        Self::CutShort(error.to_string())
    }

    fn to_response(&self) -> HttpResponse {
        let mut response = Response::new(Full::new(Bytes::from(self.to_string())).boxed_unsync());
        *response.status_mut() = match self {
            Self::WrongVersion | Self::WrongGroup(_) => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Malformed(_) | Self::CutShort(_) => StatusCode::BAD_REQUEST,
            Self::Misdirected => StatusCode::MISDIRECTED_REQUEST,
        };
        response
    }
}

fn node_in(request: &Request<Incoming>, header: &str) -> Option<NodeId> {
    hex::FromHex::from_hex(request.headers().get(header)?).ok().map(NodeId)
}

/// Everything that a caller can make this node hold is bounded: connections, handshakes, calls that are being read,
/// and blocks that are being sent.
pub struct PeerServer {
    group_name: String,
    acceptor: TlsAcceptor,
    responder: Arc<Responder>,
    tasks: Tasks,
    connections: Arc<Semaphore>,
    handshakes: Semaphore,
    call_bytes: Semaphore,
}

impl PeerServer {
    pub fn new(group_name: String, acceptor: TlsAcceptor, responder: Arc<Responder>, tasks: Tasks) -> Arc<Self> {
        Arc::new(Self {
            group_name,
            acceptor,
            responder,
            tasks,
            connections: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            handshakes: Semaphore::new(MAX_HANDSHAKES),
            call_bytes: Semaphore::new(CALLS_IN_MEMORY_BYTES),
        })
    }

    pub async fn run(self: Arc<Self>, listener: TcpListener) {
        loop {
            let Ok((socket, from)) = listener.accept().await else {
                // The process is most likely out of descriptors.
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let Ok(permit) = self.connections.clone().try_acquire_owned() else {
                self.responder.record_refusal(from, "too many connections");
                continue;
            };
            let server = self.clone();
            self.tasks.spawn(async move {
                server.serve_connection(socket, from).await;
                drop(permit);
            });
        }
    }

    /// Returns `None` if the caller hangs up without sending anything, as a port check does.
    async fn handshake(&self, socket: TcpStream) -> io::Result<Option<TlsStream<TcpStream>>> {
        // The first byte is awaited without a permit, so that silent strangers cannot use them all up.
        if socket.peek(&mut [0]).await.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let _permit = self.handshakes.acquire().await;
        self.acceptor.accept(socket).await.map(Some)
    }

    async fn serve_connection(self: Arc<Self>, socket: TcpStream, from: SocketAddr) {
        let _ = socket.set_nodelay(true);
        let _ = rustix::net::sockopt::set_tcp_user_timeout(&socket, CALLER_TIMEOUT.as_millis() as u32);
        let handshake = timeout(CALLER_TIMEOUT, self.handshake(socket)).await;
        let stream = match handshake.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(Some(stream)) => stream,
            Ok(None) => return,
            Err(error) => {
                self.responder.record_refusal(from, format!("no TLS handshake, as with another secret: {error}"));
                return;
            }
        };

        let calling_peer = Arc::new(SetOnce::new());
        let (server, named_peer) = (self.clone(), calling_peer.clone());
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let peer = server.peer_named_in(&request);
            if let Some(peer) = &peer {
                // All calls on one connection come from one node, so only the first needs to be kept.
                let _ = named_peer.set(peer.clone());
            }
            server.clone().respond(request, CallOrigin { address: from, peer }).map(Ok::<_, Infallible>)
        });
        let closed = CancellationToken::new();
        let _close_when_dropped = closed.clone().drop_guard();
        let serving = if stream.get_ref().1.alpn_protocol() == Some(HTTP2) {
            let mut http = http2::Builder::new(ConnectionTasks { tasks: self.tasks.clone(), closed });
            http.max_concurrent_streams(MAX_CALLS_PER_CONNECTION);
            // Readers cancel calls in bursts, as when a file is closed during its read-ahead.
            http.max_pending_accept_reset_streams(MAX_CALLS_PER_CONNECTION as usize);
            http.initial_stream_window_size(CALL_WINDOW_BYTES);
            http.initial_connection_window_size(CONNECTION_WINDOW_BYTES);
            http.timer(TokioTimer::new());
            http.keep_alive_interval(LONGEST_SILENCE).keep_alive_timeout(CALLER_TIMEOUT);
            http.serve_connection(TokioIo::new(stream), service).boxed()
        } else {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(LONGEST_SILENCE).max_buf_size(HTTP_BUFFER_BYTES);
            http.serve_connection(TokioIo::new(stream), service).boxed()
        };
        // Blocks on their way to a peer that has gone would hold memory that others need.
        let caller_is_lost = async { calling_peer.wait().await.next_loss().await };
        let outcome = tokio::select! {
            outcome = serving => outcome,
            () = caller_is_lost => Ok(()),
        };
        if let Err(error) = outcome
            && error.is_parse()
        {
            self.responder.record_refusal(from, error);
        }
    }

    fn peer_named_in(&self, request: &Request<Incoming>) -> Option<Arc<Peer>> {
        self.responder.peer(node_in(request, wire::NODE_HEADER)?)
    }

    async fn read_call(&self, request: Request<Incoming>) -> Result<CallEnvelope, BadRequest> {
        if request.uri().path() != wire::path() {
            return Err(BadRequest::WrongVersion);
        }
        if request.headers().get(wire::GROUP_HEADER).is_none_or(|name| name != &self.group_name) {
            return Err(BadRequest::WrongGroup(self.group_name.clone()));
        }
        let length = match request.body().size_hint().exact() {
            Some(length) if length <= MAX_MESSAGE_BYTES as u64 => length as u32,
            _ => return Err(BadRequest::TooLarge),
        };
        let callee = node_in(&request, wire::CALLEE_HEADER);
        let _permit = self.call_bytes.acquire_many(length).await;
        let body = timeout(CALLER_TIMEOUT, request.into_body().collect()).await.map_err(BadRequest::cut_short)?;
        let body = body.map_err(BadRequest::cut_short)?.to_bytes();
        let call = serde_json::from_slice(&body).map_err(|error| BadRequest::Malformed(error.to_string()))?;
        if self.responder.is_misdirected(&call, callee) { Err(BadRequest::Misdirected) } else { Ok(call) }
    }

    async fn respond(self: Arc<Self>, request: Request<Incoming>, caller: CallOrigin) -> HttpResponse {
        let call = match self.read_call(request).await {
            Ok(call) => call,
            // This is routine after a node has been replaced.
            Err(error @ BadRequest::Misdirected) => return error.to_response(),
            Err(error) => {
                self.responder.record_refusal(caller.address, &error);
                return error.to_response();
            }
        };
        let frames = self.responder.respond(call, caller).map(|bytes| Ok(Frame::data(bytes)));
        Response::new(StreamBody::new(frames).boxed_unsync())
    }
}
