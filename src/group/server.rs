//! Answers peers: admits connections, checks each call, and keeps answers alive with heartbeats.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::stream;
use http::{Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::Group;
use super::client::IDLE_CONNECTION_LASTS;
use super::peer::Peer;
use super::wire::{self, BLOCK_TAG, Call, Effort, HEARTBEAT, HEARTBEAT_EVERY, MAX_MESSAGE_BYTES, NodeId, StripeRange};
use crate::cache::{BLOCK_BYTES, Digest};

const MAX_CONNECTIONS: usize = 8192;
const MAX_HANDSHAKES: usize = 256;
/// For a handshake, for a call to arrive, and for a peer to take what it has asked for.
const PATIENCE: Duration = Duration::from_secs(10);
const CALLS_IN_MEMORY_BYTES: usize = 4 * MAX_MESSAGE_BYTES;
const SENDING_UNIT_BYTES: u64 = 16 << 10;

pub enum Refusal {
    /// The call should never have been made. It is counted.
    Invalid(String),
    Failed(String),
}

/// This node's side of the calls. A call is dropped if its caller hangs up.
#[async_trait]
pub trait Service: Send + Sync {
    async fn answer(self: Arc<Self>, call: Call) -> Result<Value, Refusal>;

    /// Sends the blocks in order, and stops at the first that it cannot give.
    async fn send_blocks(self: Arc<Self>, piece: StripeRange, effort: Effort, sink: BlockSink) -> Result<(), Refusal>;
}

/// Memory for one block, until it has been written to the socket.
pub struct Room(#[expect(dead_code, reason = "held for its drop")] Vec<OwnedSemaphorePermit>);

struct Outgoing(Bytes, #[expect(dead_code, reason = "held for its drop")] Room);

impl AsRef<[u8]> for Outgoing {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub struct BlockSink {
    group: Arc<Group>,
    frames: mpsc::Sender<Bytes>,
    budgets: Vec<Arc<Semaphore>>,
}

impl BlockSink {
    /// Keeps a wait for the store out of the latency that the caller measures.
    pub async fn record_miss(&self) {
        let _ = self.frames.send(Bytes::from_static(&[HEARTBEAT])).await;
    }

    pub async fn room_for(&self, bytes: usize) -> Room {
        let mut permits = Vec::new();
        for budget in &self.budgets {
            permits.extend(budget.clone().acquire_many_owned((bytes as u64).div_ceil(SENDING_UNIT_BYTES) as u32).await);
        }
        Room(permits)
    }

    pub async fn send(&self, bytes: Bytes, digest: Digest, room: Room) {
        self.group.stats.sent_bytes.add(bytes.len() as u64);

        if let Ok(slots) = self.frames.reserve_many(2).await {
            let frames =
                [[&[BLOCK_TAG], &digest.0[..]].concat().into(), Bytes::from_owner(Outgoing(in_transit(bytes), room))];
            slots.zip(frames).for_each(|(slot, frame)| slot.send(frame));
        }
    }
}

fn in_transit(bytes: Bytes) -> Bytes {
    fail::fail_point!("peer-damages-blocks", |_| bytes.iter().map(|byte| !byte).collect());
    bytes
}

struct Server {
    group: Arc<Group>,
    service: Arc<dyn Service>,
    handshakes: Semaphore,
    calls: Arc<Semaphore>,
    sending: Arc<Semaphore>,
}

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;

impl Group {
    pub(super) fn sending_units(&self) -> usize {
        (self.settings.sending_memory_bytes.max(4 * BLOCK_BYTES) / SENDING_UNIT_BYTES) as usize
    }

    pub(super) async fn accept(self: Arc<Self>, listener: TcpListener, service: Arc<dyn Service>) {
        let (sending, calls) = (Semaphore::new(self.sending_units()), Semaphore::new(CALLS_IN_MEMORY_BYTES));
        let (handshakes, connections) = (Semaphore::new(MAX_HANDSHAKES), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let server =
            Arc::new(Server { group: self, service, handshakes, calls: calls.into(), sending: sending.into() });
        loop {
            match (listener.accept().await, connections.clone().try_acquire_owned()) {
                (Ok((socket, from)), Ok(slot)) => {
                    let server = server.clone();
                    tokio::spawn(async move { (server.converse(socket, from).await, slot) });
                }
                (Ok((_, from)), Err(_)) => server.count_refusal(from, "too many connections"),
                // Out of descriptors, most likely.
                (Err(_), _) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

impl Server {
    fn count_refusal(&self, from: SocketAddr, reason: &str) {
        let refusals = &self.group.stats.refusals;
        refusals.add(1);
        // Ever more rarely, so that a stranger cannot flood the log.
        if refusals.get().is_power_of_two() {
            tracing::warn!(%from, reason, so_far = refusals.get(), "refused a peer");
        }
    }

    async fn converse(self: Arc<Self>, socket: TcpStream, from: SocketAddr) {
        let _ = socket.set_nodelay(true);
        let _ = rustix::net::sockopt::set_tcp_user_timeout(&socket, PATIENCE.as_millis() as u32);
        let handshake = async {
            // A port check, or a stranger that says nothing, takes no turn.
            if socket.peek(&mut [0]).await.unwrap_or(0) == 0 {
                return Ok(None);
            }
            let _turn = self.handshakes.acquire().await;
            self.group.acceptor.accept(socket).await.map(Some)
        };
        let stream = match timeout(PATIENCE, handshake).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(Some(stream)) => stream,
            Ok(None) => return,
            Err(error) => {
                return self.count_refusal(from, &format!("no TLS handshake, as with another secret: {error}"));
            }
        };
        let (first_caller, named) = (Mutex::new(None), Notify::new());
        let respond = |request: Request<Incoming>| {
            let server = self.clone();
            let caller = request.headers().get(wire::NODE_HEADER).and_then(|id| hex::FromHex::from_hex(id).ok());
            let caller = caller.and_then(|id| self.group.peers.lock().get(&NodeId(id)).cloned());
            if caller.is_some() && std::mem::replace(&mut *first_caller.lock(), caller.clone()).is_none() {
                named.notify_one();
            }
            async move { Ok::<_, Infallible>(server.respond(request, caller, from).await) }
        };
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(2 * IDLE_CONNECTION_LASTS).max_buf_size(64 << 10);
        // Blocks on their way to a peer that has gone would hold memory that others need.
        let caller_is_lost = async {
            named.notified().await;
            let caller: Option<Arc<Peer>> = first_caller.lock().clone();
            OptionFuture::from(caller.as_ref().map(|peer| peer.lost.notified())).await
        };
        let serving = http.serve_connection(TokioIo::new(stream), hyper::service::service_fn(respond));
        let ended = tokio::select! { ended = serving => ended, _ = caller_is_lost => Ok(()) };
        if let Some(error) = ended.err().filter(hyper::Error::is_parse) {
            self.count_refusal(from, &error.to_string());
        }
    }

    async fn read_call(&self, request: Request<Incoming>) -> Result<Call, (StatusCode, String)> {
        let name = &self.group.settings.name;
        if request.uri().path() != wire::path() {
            let reason = format!("it speaks peer protocol {} only: run the same tierfs on every node", wire::VERSION);
            return Err((StatusCode::CONFLICT, reason));
        }
        if request.headers().get(wire::GROUP_HEADER).is_none_or(|theirs| theirs != name) {
            return Err((
                StatusCode::CONFLICT,
                format!("it is in the group {name:?}: give every node the same --group"),
            ));
        }
        let length = request.body().size_hint().exact().filter(|length| *length <= MAX_MESSAGE_BYTES as u64);
        let length = length.ok_or((StatusCode::PAYLOAD_TOO_LARGE, "a call states its length, 4 MiB at most".into()))?;
        let _room = self.calls.acquire_many(length as u32).await;
        let malformed = |reason: String| (StatusCode::BAD_REQUEST, format!("a malformed call: {reason:.200}"));
        let body = timeout(PATIENCE, request.into_body().collect()).await.map_err(|it| malformed(it.to_string()))?;
        serde_json::from_slice(&body.map_err(|it| malformed(it.to_string()))?.to_bytes())
            .map_err(|it| malformed(it.to_string()))
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
        caller: Option<Arc<Peer>>,
        from: SocketAddr,
    ) -> Answer {
        let call = match self.read_call(request).await {
            Ok(call) => call,
            Err((status, reason)) => {
                self.count_refusal(from, &reason);
                let mut answer = Response::new(Full::new(Bytes::from(reason)).boxed_unsync());
                *answer.status_mut() = status;
                return answer;
            }
        };
        let (frames, outgoing) = mpsc::channel(2);
        let work = AbortOnDropHandle::new(tokio::spawn(self.carry_out(call, caller, from, frames)));
        let body = stream::unfold((outgoing, work, false), async |(mut outgoing, work, is_mid_block)| {
            let frame = match is_mid_block {
                true => outgoing.recv().await?,
                false => {
                    timeout(HEARTBEAT_EVERY, outgoing.recv()).await.unwrap_or(Some(Bytes::from_static(&[HEARTBEAT])))?
                }
            };
            let is_mid_block = !is_mid_block && frame.first() == Some(&BLOCK_TAG);
            Some((Ok(Frame::data(frame)), (outgoing, work, is_mid_block)))
        });
        Response::new(StreamBody::new(body).boxed_unsync())
    }

    async fn carry_out(
        self: Arc<Self>,
        call: Call,
        caller: Option<Arc<Peer>>,
        from: SocketAddr,
        frames: mpsc::Sender<Bytes>,
    ) {
        let group = &self.group;
        let reason_for = |refusal| match refusal {
            Refusal::Invalid(reason) => {
                self.count_refusal(from, &reason);
                reason
            }
            Refusal::Failed(reason) => reason,
        };
        let answer = match call {
            Call::Hello(hello) => group.answer_hello(hello, from.ip()).map(|it| json!(it)).map_err(Refusal::Invalid),
            Call::Release(id) => {
                group.forget(id);
                group.review();
                Ok(Value::Null)
            }
            Call::Blocks { piece, effort } => {
                let own = caller.map(|peer| peer.sending.clone());
                let budgets = own.into_iter().chain([self.sending.clone()]).collect();
                let sink = BlockSink { group: group.clone(), frames, budgets };
                return drop(self.service.clone().send_blocks(piece, effort, sink).await.map_err(reason_for));
            }
            call => self.service.clone().answer(call).await,
        };
        let _ = frames.send(json!(answer.map_err(reason_for)).to_string().into()).await;
    }
}
