//! The network between the nodes of a simulated group. It carries the real calls, and stands in for TCP, TLS and HTTP.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::time::sleep;

use crate::group::wire::NodeId;
use crate::group::{CallOrigin, DEFAULT_PORT, Link, Network, PeerError, ReplyChunks, Responder, UnreachableReason};
use crate::runtime::simulated::{self, Process};

pub const PEER_TIMEOUT: Duration = Duration::from_millis(750);
const LOOK_FOR_ROUTE_EVERY: Duration = Duration::from_millis(50);
const FIRST_ADDRESS: u32 = Ipv4Addr::new(127, 0, 0, 1).to_bits();

struct Listener {
    responder: Weak<Responder>,
    process: Rc<dyn Process>,
}

/// Nodes are known by their numbers.
#[derive(Default)]
struct Wires {
    listeners: BTreeMap<usize, Listener>,
    /// Calls from the first node to the second vanish.
    cuts: BTreeSet<(usize, usize)>,
    /// These hosts are off or frozen, so that they do not even refuse a connection.
    silent: BTreeSet<usize>,
    /// By the name of the call on the wire.
    calls: BTreeMap<String, u64>,
}

thread_local! {
    static WIRES: RefCell<Wires> = RefCell::default();
}

/// For the start and the end of a run.
pub fn reset() {
    drop(WIRES.take());
}

pub fn address_of(node: usize) -> SocketAddr {
    SocketAddr::new(Ipv4Addr::from_bits(FIRST_ADDRESS + node as u32).into(), DEFAULT_PORT)
}

pub fn cut(from: usize, to: usize) {
    WIRES.with_borrow_mut(|wires| wires.cuts.insert((from, to)));
}

pub fn mend_cuts() {
    WIRES.with_borrow_mut(|wires| wires.cuts.clear());
}

pub fn set_silent(node: usize, is_silent: bool) {
    WIRES.with_borrow_mut(|wires| if is_silent { wires.silent.insert(node) } else { wires.silent.remove(&node) });
}

/// How many calls of each kind have been sent since this was last asked.
pub fn take_calls() -> BTreeMap<String, u64> {
    WIRES.with_borrow_mut(|wires| std::mem::take(&mut wires.calls))
}

/// One node's place in the network.
pub struct SimulatedNetwork {
    pub node: usize,
    pub id: NodeId,
}

impl Network for SimulatedNetwork {
    fn link(&self, address: &str, callee: Option<NodeId>) -> Box<dyn Link> {
        let SocketAddr::V4(address) = address.parse().unwrap() else { panic!("{address} is not a simulated node") };
        let to = (address.ip().to_bits() - FIRST_ADDRESS) as usize;
        Box::new(Wire { from: self.node, caller: self.id, to, callee })
    }

    fn serve(&self, responder: Arc<Responder>) {
        let listener = Listener { responder: Arc::downgrade(&responder), process: simulated::current().unwrap() };
        WIRES.with_borrow_mut(|wires| wires.listeners.insert(self.node, listener));
        // It lives for as long as its process.
        simulated::spawn(async move {
            let _responder = responder;
            std::future::pending().await
        });
    }
}

#[derive(Clone, Copy)]
struct Wire {
    from: usize,
    caller: NodeId,
    to: usize,
    callee: Option<NodeId>,
}

impl Wire {
    fn is_open(self) -> bool {
        WIRES.with_borrow(|wires| !wires.cuts.contains(&(self.from, self.to)) && !wires.silent.contains(&self.to))
    }

    /// One way, and as TCP would, through a cut that is mended in time.
    async fn travel(self) -> Result<(), PeerError> {
        sleep(Duration::from_millis(fastrand::u64(1..4))).await;
        let until_open = async {
            while !self.is_open() {
                sleep(LOOK_FOR_ROUTE_EVERY).await;
            }
        };
        tokio::time::timeout(PEER_TIMEOUT, until_open)
            .await
            .map_err(|_| UnreachableReason::Timeout(PEER_TIMEOUT).into())
    }

    fn count(call: &[u8]) {
        let name = call.split(|byte| *byte == b'"').nth(1).unwrap();
        WIRES.with_borrow_mut(|wires| *wires.calls.entry(String::from_utf8_lossy(name).into()).or_default() += 1);
    }

    fn deliver(self, call: &[u8]) -> Result<(Weak<Responder>, BoxStream<'static, Bytes>), UnreachableReason> {
        let listener = WIRES.with_borrow(|wires| {
            let listener = wires.listeners.get(&self.to).filter(|listener| !listener.process.is_dead())?;
            Some((listener.responder.upgrade()?, listener.process.clone()))
        });
        let (responder, process) = listener.ok_or(UnreachableReason::NotListening)?;
        let origin = CallOrigin { address: address_of(self.from), peer: responder.peer(self.caller) };
        let call = serde_json::from_slice(call).unwrap();
        if responder.is_misdirected(&call, self.callee) {
            return Err(UnreachableReason::AnotherNode);
        }
        let reply = simulated::enter(Some(process), || responder.respond(call, origin).boxed());
        Ok((Arc::downgrade(&responder), reply))
    }
}

#[async_trait]
impl Link for Wire {
    async fn send(&self, call: Bytes) -> Result<ReplyChunks, PeerError> {
        let wire = *self;
        Self::count(&call);
        wire.travel().await?;
        let reply = wire.deliver(&call)?;
        let chunks = stream::try_unfold(reply, move |(responder, mut reply)| async move {
            let Some(chunk) = reply.next().await else {
                let has_died = responder.strong_count() == 0;
                return if has_died { Err(UnreachableReason::CutShort.into()) } else { Ok(None) };
            };
            wire.travel().await?;
            Ok(Some((chunk, (responder, reply))))
        });
        Ok(chunks.boxed())
    }

    fn disconnect(&self) {}
}
