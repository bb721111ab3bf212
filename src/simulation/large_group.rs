//! What a large group sends. Each node is a real `Group` with no mount, so that a thousand of them fit in one process.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::machine::start_group;
use super::network;
use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::group::testing::{CannedService, root};
use crate::group::wire::{Invalidation, NameRange, NameState, NodeId, PendingName, Scope};
use crate::group::{Group, NodeSetup};
use crate::runtime::simulated::{self, Process};
use crate::store::ObjectVersion;

const FOLDER: &str = "s3:bucket/run/step-1/";
const JOINS_PER_SECOND: u32 = 100;
const QUIET_SECONDS: u64 = 10;
/// The ranks' uploads end at any time within this.
const UPLOADS_TAKE: Duration = Duration::from_secs(5);
const NOTICED_WITHIN: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Host {
    is_dead: Cell<bool>,
}

impl Process for Host {
    fn boot_id(&self) -> String {
        String::new()
    }

    fn is_dead(&self) -> bool {
        self.is_dead.get()
    }

    fn reach(&self, _: &str) {}

    fn sync_file(&self, _: &File) -> std::io::Result<()> {
        Ok(())
    }
}

struct Node {
    host: Rc<Host>,
    group: Arc<Group>,
}

impl Node {
    fn start(number: usize) -> Self {
        let host = Rc::new(Host::default());
        let journal = Arc::new(Catalog::in_memory(Arc::default(), false));
        let setup = NodeSetup { id: NodeId::from_u64(fastrand::u64(..)), capacity: 1 << 30, journal };
        let node = Self { group: start_group(number, setup), host };
        node.group.set_roots(vec![root("s3:bucket/")]);
        drop(node.run(async |group| group.join(Arc::new(CannedService::default()), false).await));
        node
    }

    fn run<T: 'static, W: AsyncFnOnce(Arc<Group>) -> T + 'static>(&self, work: W) -> oneshot::Receiver<T> {
        let (finished, outcome) = oneshot::channel();
        let group = self.group.clone();
        simulated::spawn_in(Some(self.host.clone()), async move { drop(finished.send(work(group).await)) });
        outcome
    }

    fn reachable_peers(&self) -> usize {
        self.group.peers().iter().filter(|peer| peer.is_reachable()).count()
    }
}

/// The calls that a mount makes to create a file, close it, and upload it after `delay`. Returns after the close.
async fn write(group: Arc<Group>, name: String, delay: Duration) {
    let address = [FOLDER, &name].concat();
    let open = PendingName::Open { attributes: None };
    let holder = group.intents().holder.clone();
    group.intents().router.list(FOLDER, NameRange::Only(name.clone())).await;
    let reservation = holder.reserve(address.clone(), open.clone()).await.reservation.unwrap();
    holder.record(&address, NameState { pending: Some(open), unsent_by: Some(0) });
    drop(reservation);
    assert!(holder.tell([FOLDER.to_owned()].into()).await);
    simulated::spawn(async move {
        sleep(delay).await;
        holder.record_stored(&address, &name, Invalidation::Put(ObjectVersion::new("etag", 1)));
        holder.tell([FOLDER.to_owned()].into()).await;
        holder.record(&address, NameState::default());
    });
}

/// Every node writes a shard, the first then writes a commit marker, and every node lists the folder.
async fn save_checkpoint(nodes: &[Node]) {
    let shard = |(rank, node): (usize, &Node)| {
        node.run(async move |group| write(group, format!("shard{rank}"), UPLOADS_TAKE.mul_f64(fastrand::f64())).await)
    };
    join_all(nodes.iter().enumerate().map(shard)).await.into_iter().for_each(Result::unwrap);
    let mark = async |group: Arc<Group>| {
        write(group.clone(), ".metadata".into(), UPLOADS_TAKE).await;
        let marker_closed_at = Some(Timestamp::now());
        let scope = Scope { tree: FOLDER.into(), marker_closed_at, owner: None, every_change: None };
        assert!(group.earlier_writes(&scope, &|_, _| {}).await.is_none());
    };
    nodes[0].run(mark).await.unwrap();
    let list = async |group: Arc<Group>| group.intents().router.list(FOLDER, NameRange::After(String::new())).await;
    for page in join_all(nodes.iter().map(|node| node.run(list))).await {
        assert!(page.unwrap().is_some(), "a node does not know that the folder is being written");
    }
    while nodes.iter().any(|node| node.group.intents().is_written(FOLDER)) {
        sleep(Duration::from_millis(500)).await;
    }
}

/// Each is a number of calls, divided by that of the nodes.
#[derive(Clone, Copy, Debug, Default)]
struct CallsPerNode {
    in_a_quiet_second: f64,
    for_a_checkpoint: f64,
    to_notice_a_loss: f64,
}

fn measure(size: usize) -> CallsPerNode {
    let figures = Rc::new(Cell::new(CallsPerNode::default()));
    let measured = figures.clone();
    let per_node = move |calls: BTreeMap<String, u64>| calls.values().sum::<u64>() as f64 / size as f64;
    let outcome = simulated::run(1, async move {
        let mut nodes = Vec::new();
        for number in 0..size {
            nodes.push(Node::start(number));
            sleep(Duration::from_secs(1) / JOINS_PER_SECOND).await;
        }
        sleep(Duration::from_secs(QUIET_SECONDS)).await;
        assert!(nodes.iter().all(|node| node.reachable_peers() == size - 1), "not every node has met every other");

        network::take_calls();
        sleep(Duration::from_secs(QUIET_SECONDS)).await;
        let in_a_quiet_second = per_node(network::take_calls()) / QUIET_SECONDS as f64;

        save_checkpoint(&nodes).await;
        let mut calls = network::take_calls();
        calls.remove("swim");
        let for_a_checkpoint = per_node(calls);

        network::set_silent(size - 1, true);
        nodes.pop().unwrap().host.is_dead.set(true);
        simulated::reap();
        sleep(NOTICED_WITHIN).await;
        assert!(nodes.iter().all(|node| node.reachable_peers() == size - 2), "a loss has gone unnoticed");
        let to_notice_a_loss = per_node(network::take_calls()) - in_a_quiet_second * NOTICED_WITHIN.as_secs_f64();
        measured.set(CallsPerNode { in_a_quiet_second, for_a_checkpoint, to_notice_a_loss });
    });
    network::reset();
    assert_eq!(outcome, Ok(()), "with {size} nodes");
    println!("{size} nodes: {:.1?}", figures.get());
    figures.get()
}

/// `scripts/simulate-group` sets `TIERFS_GROUP_SIZES`, as in `100,1000`.
#[test]
fn each_node_sends_no_more_calls_in_a_larger_group() {
    let sizes = std::env::var("TIERFS_GROUP_SIZES").unwrap_or("25,100".into());
    let figures: Vec<CallsPerNode> = sizes.split(',').map(|size| measure(size.parse().unwrap())).collect();
    for larger in &figures[1..] {
        assert!(larger.in_a_quiet_second <= 1.2 * figures[0].in_a_quiet_second, "{figures:?}");
        assert!(larger.for_a_checkpoint <= 1.2 * figures[0].for_a_checkpoint, "{figures:?}");
        assert!(larger.to_notice_a_loss <= 1.5 * figures[0].to_notice_a_loss, "{figures:?}");
    }
}
