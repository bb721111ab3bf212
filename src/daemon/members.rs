//! Commands that go to every member of the group.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::join_all;
use serde_json::Value;

use super::Daemon;
use super::status::backlog;
use crate::control::protocol::{GroupStatus, GroupSummary, Health, NodeStatus};
use crate::group::wire::NodeReport;
use crate::group::wire::{Call, Member, Stage, TreeAction};
use crate::group::{Group, Peer};
use crate::namespace::SourcePath;

const PATIENCE_WITH_REPORTS: Duration = Duration::from_secs(5);

fn health(peer: &Peer) -> Health {
    let stage = peer.state().member.stage;
    match (peer.is_reachable(), peer.is_bypassed()) {
        (false, _) if stage == Stage::Left => Health::Left,
        (false, _) => Health::Unreachable,
        (true, true) => Health::Bypassed,
        (true, false) => Health::Up,
    }
}

pub fn summary(group: &Group) -> GroupSummary {
    let healths: Vec<Health> = group.peers().iter().map(|peer| health(peer)).collect();
    let count = |wanted| healths.iter().filter(|&&health| health == wanted).count();
    GroupSummary {
        name: group.settings.name.clone(),
        replicas: group.settings.replicas,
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
    }
}

async fn peer_status(peer: Arc<Peer>) -> NodeStatus {
    let report = tokio::time::timeout(PATIENCE_WITH_REPORTS, peer.ask(&Call::Report)).await.ok().and_then(Result::ok);
    let (health, state) = (health(&peer), peer.state());
    NodeStatus {
        is_self: false,
        health,
        reason: state.trouble.clone(),
        damaged_blocks_sent: peer.damaged_blocks.get(),
        latency_micros: state.latency.filter(|_| state.trouble.is_none()).map(|latency| latency.as_micros() as u64),
        ..node_status(state.member.clone(), report)
    }
}

impl Daemon {
    pub(super) fn group(&self) -> anyhow::Result<&Arc<Group>> {
        self.group.as_ref().context("this mount is not in a cache group; see --peers")
    }

    pub(super) fn node_report(&self) -> NodeReport {
        let (disks, backlog) = (self.cache.disk_reports(), backlog(self.pending(&self.namespace.source_paths("")), 0));
        let (hits, misses) = (self.reader.stats.hits.get(), self.reader.stats.misses.get());
        NodeReport {
            version: env!("CARGO_PKG_VERSION").into(),
            used_bytes: disks.iter().map(|disk| disk.used_bytes).sum(),
            capacity_bytes: disks.iter().map(|disk| disk.capacity_bytes).sum(),
            failed_disks: disks.iter().filter(|disk| disk.failed).count(),
            hit_rate: (hits + misses > 0).then(|| hits as f64 / (hits + misses) as f64),
            downloaded_bytes: self.over_stores(|store| store.traffic.downloaded_bytes.get()),
            sent_bytes: self.group.as_ref().map_or(0, |group| group.stats.sent_bytes.get()),
            pending_uploads: backlog.pending_uploads,
            pending_upload_bytes: backlog.pending_upload_bytes,
        }
    }

    pub(super) async fn group_status(&self) -> anyhow::Result<GroupStatus> {
        let group = self.group()?;
        let mut nodes = join_all(group.peers().into_iter().map(peer_status)).await;
        let mut timed: Vec<_> = nodes.iter_mut().filter(|node| node.latency_micros.is_some()).collect();
        timed.sort_by_key(|node| node.latency_micros);
        if let [.., _, slowest] = &mut timed[..] {
            slowest.slowest = true;
        }
        nodes.push(node_status(group.me(), Some(self.node_report())));
        nodes.sort_by(|a, b| a.address.cmp(&b.address));
        Ok(GroupStatus { summary: summary(group), nodes })
    }

    /// Every node that can be reached does it, even if some cannot.
    pub(super) async fn act_in_group(
        &self,
        source_paths: &[SourcePath],
        action: TreeAction,
        job: Option<String>,
    ) -> anyhow::Result<Vec<Value>> {
        let mut peers = self.group()?.peers();
        peers.retain(|peer| health(peer) != Health::Left);
        let (mut answers, mut failures) = (vec![self.act_on(source_paths, action, job.clone()).await?], Vec::new());
        for path in source_paths {
            let call = Call::Tree { action, address: path.address(), job: job.clone() };
            for (peer, answer) in peers.iter().zip(join_all(peers.iter().map(|peer| peer.ask(&call))).await) {
                match answer {
                    Ok(answer) => answers.push(answer),
                    Err(error) => failures.push(format!("{} ({error})", peer.address())),
                }
            }
        }
        ensure!(failures.is_empty(), "not done on {}", failures.join(", "));
        Ok(answers)
    }
}
