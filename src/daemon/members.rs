//! Commands that go to every member of the group.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::status::node_report;
use crate::control::protocol::{GroupStatus, GroupSummary, Health, NodeStatus};
use crate::group::wire::{
    CountTree, GetReport, Member, MemberStage, NodeReport, PeerCall, TreeKey, TreeReport, TreeTarget,
};
use crate::group::{Group, Peer, PeerError};
use crate::paths;
use crate::volume::{VolumePath, Volumes};

const REPORT_TIMEOUT: Duration = Duration::from_secs(5);

fn address_of(tree: &VolumePath) -> String {
    tree.path.address().trim_end_matches('/').to_owned()
}

fn health(peer: &Peer) -> Health {
    match (peer.is_reachable(), peer.is_bypassed()) {
        (false, _) if peer.stage() == MemberStage::Left => Health::Left,
        (false, _) => Health::Unreachable,
        (true, true) => Health::Bypassed,
        (true, false) => Health::Up,
    }
}

pub fn summary(group: &Group) -> GroupSummary {
    let healths: Vec<Health> = group.peers().iter().map(|peer| health(peer)).collect();
    let count = |wanted| healths.iter().filter(|&&health| health == wanted).count();
    GroupSummary {
        name: group.settings().name.clone(),
        replicas: group.settings().replicas,
        members: 1 + healths.len() - count(Health::Left),
        unreachable: count(Health::Unreachable),
        bypassed: count(Health::Bypassed),
        warnings: group.warnings(),
    }
}

fn node_status(member: Member, report: Option<NodeReport>) -> NodeStatus {
    let Member { id, host, address, weight, .. } = member;
    NodeStatus {
        id: id.to_string(),
        host,
        address,
        is_self: true,
        health: Health::Up,
        reason: None,
        weight_bytes: weight,
        damaged_blocks_sent: 0,
        latency_micros: None,
        slowest: false,
        report,
        tree: None,
    }
}

async fn peer_status(peer: Arc<Peer>) -> NodeStatus {
    let report = tokio::time::timeout(REPORT_TIMEOUT, peer.call(GetReport)).await.ok().and_then(Result::ok);
    let status = peer.status();
    NodeStatus {
        is_self: false,
        health: health(&peer),
        reason: status.unreachable_reason.map(|reason| reason.to_string()),
        damaged_blocks_sent: status.damaged_blocks,
        latency_micros: status.latency.map(|latency| latency.as_micros() as u64),
        ..node_status(status.member, report)
    }
}

/// The peers that did not do what every node was asked to, each with its address.
#[derive(Debug, thiserror::Error)]
#[error("not done on {}", .0.iter().map(|(peer, error)| format!("{peer} ({error})")).collect::<Vec<_>>().join(", "))]
pub struct NotDoneEverywhere(Vec<(String, PeerError)>);

pub struct GroupCommands {
    group: Arc<Group>,
    volumes: Arc<Volumes>,
}

impl GroupCommands {
    pub fn new(group: Arc<Group>, volumes: Arc<Volumes>) -> Self {
        Self { group, volumes }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    pub async fn status(&self) -> GroupStatus {
        let mut nodes = join_all(self.group.peers().into_iter().map(peer_status)).await;
        let mut timed: Vec<_> = nodes.iter_mut().filter(|node| node.latency_micros.is_some()).collect();
        timed.sort_by_key(|node| node.latency_micros);
        if let [.., _, slowest] = &mut timed[..] {
            slowest.slowest = true;
        }
        nodes.push(node_status(self.group.me(), Some(node_report(&self.volumes).await)));
        nodes.sort_by(|a, b| a.address.cmp(&b.address));
        GroupStatus { summary: summary(&self.group), nodes }
    }

    /// What each peer has of some trees, by its id.
    pub async fn count_on_peers(&self, trees: &[VolumePath], time_limit: Duration) -> BTreeMap<String, TreeReport> {
        let call = CountTree { addresses: trees.iter().map(|tree| tree.path.address()).collect(), time_limit };
        let ask = async |peer: Arc<Peer>| {
            let report = tokio::time::timeout(time_limit + REPORT_TIMEOUT, peer.call(call.clone())).await;
            Some((peer.id().to_string(), report.ok()?.ok()?))
        };
        let peers = self.group.peers().into_iter().filter(|peer| peer.speaks_protocol_2());
        join_all(peers.map(ask)).await.into_iter().flatten().collect()
    }

    /// The group no longer keeps the pins at and below these trees.
    pub async fn end_pins(&self, trees: &[VolumePath]) {
        let is_within = |key: &TreeKey| trees.iter().any(|tree| paths::is_within(&key.address, &address_of(tree)));
        self.group.kept_trees().end(|key| key.is_pin && is_within(key)).await;
    }

    /// Nor the warm-ups that could bring some of their files back.
    pub async fn end_warm_ups(&self, trees: &[VolumePath]) {
        let overlap = |one: &str, other: &str| paths::is_within(one, other) || paths::is_within(other, one);
        let is_touched = |key: &TreeKey| trees.iter().any(|tree| overlap(&key.address, &address_of(tree)));
        self.group.kept_trees().end(|key| !key.is_pin && is_touched(key)).await;
    }

    /// Makes a call about each tree to each peer. Every peer that can be reached gets it, even if some cannot.
    pub async fn call_peers<C: PeerCall>(
        &self,
        trees: &[VolumePath],
        job: Option<String>,
        call: fn(TreeTarget) -> C,
    ) -> Result<Vec<C::Reply>, NotDoneEverywhere> {
        let mut peers = self.group.peers();
        peers.retain(|peer| health(peer) != Health::Left);
        let mut replies = Vec::new();
        let mut failures = Vec::new();
        for tree in trees {
            let target = TreeTarget { address: tree.path.address(), job: job.clone() };
            let outcomes = join_all(peers.iter().map(|peer| peer.call(call(target.clone())))).await;
            for (peer, outcome) in peers.iter().zip(outcomes) {
                match outcome {
                    Ok(reply) => replies.push(reply),
                    Err(error) => failures.push((peer.address(), error)),
                }
            }
        }
        if failures.is_empty() { Ok(replies) } else { Err(NotDoneEverywhere(failures)) }
    }
}
