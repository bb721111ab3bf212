//! Keeps this node's share of the group's warm-ups and pins, when the members change.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::report::JobState;
use super::runner::JobRunner;
use super::spec::{FileSet, GroupAction, GroupWarmSpec, JobSpec, PinSpec};
use crate::cache::{Pin, PinScope};
use crate::clock::{Instant, Timestamp};
use crate::group::Group;
use crate::group::wire::{KeptTree, TreeKey};
use crate::paths;
use crate::runtime::Pool;
use crate::volume::Volumes;

/// The owners must also have stayed the same for this long, since nodes often join together.
const LOOK_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(300);

/// This node's latest attempt at its share of one tree.
struct Attempt {
    version: Timestamp,
    /// This is `None` if it was cut short.
    owners_hash: Option<u64>,
    retry_at: Option<Instant>,
}

/// Each attempt is a background job, so that it can be seen and cancelled. What is cached already is not fetched again,
/// and a stripe that has changed hands comes from its previous owner.
pub struct ShareKeeper {
    group: Arc<Group>,
    volumes: Arc<Volumes>,
    runner: Arc<JobRunner>,
    attempts: BTreeMap<TreeKey, Attempt>,
}

/// Whether one background job can do both.
fn is_alike(one: &KeptTree, other: &KeptTree) -> bool {
    let without_address = |tree: &KeptTree| TreeKey { address: String::new(), ..tree.key.clone() };
    without_address(one) == without_address(other)
        && (one.expires, one.bytes_per_second) == (other.expires, other.bytes_per_second)
}

impl ShareKeeper {
    pub fn new(group: Arc<Group>, volumes: Arc<Volumes>, runner: Arc<JobRunner>) -> Self {
        Self { group, volumes, runner, attempts: BTreeMap::new() }
    }

    pub async fn run(mut self) {
        let mut earlier_hash = None;
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            self.remove_ended_pins().await;
            let mut trees = self.group.kept_trees().in_force();
            self.attempts.retain(|key, _| trees.binary_search_by(|tree| tree.key.cmp(key)).is_ok());
            if trees.is_empty() || self.group.settings().is_consumer {
                continue;
            }
            let owners_hash = self.group.view().owners_hash();
            if earlier_hash.replace(owners_hash) != Some(owners_hash) {
                continue;
            }
            trees.retain(|tree| self.is_due(tree, owners_hash));
            if let Some(first) = trees.iter().max_by_key(|tree| (tree.key.is_pin, tree.version)).cloned() {
                trees.retain(|tree| is_alike(tree, &first));
                self.attempt(trees, owners_hash).await;
            }
        }
    }

    fn is_due(&self, tree: &KeptTree, owners_hash: u64) -> bool {
        match self.attempts.get(&tree.key).filter(|attempt| attempt.version == tree.version) {
            Some(attempt) if attempt.retry_at.is_some_and(|at| at <= Instant::now()) => true,
            Some(attempt) => attempt.owners_hash != Some(owners_hash),
            None => tree.owners_hash != owners_hash,
        }
    }

    /// `None` if this node mounts none of the trees, which must be alike.
    fn spec_for(&self, trees: &[KeptTree]) -> Option<JobSpec> {
        let KeptTree { key, expires, bytes_per_second, .. } = trees.first()?;
        let mut files = FileSet { include: key.include.clone(), exclude: key.exclude.clone(), ..FileSet::default() };
        for address in trees.iter().map(|tree| &tree.key.address) {
            // Globs count from the tree's own folder, so they do not fit a part of it.
            for found in self.volumes.paths_within(address) {
                if !files.has_globs() || found.path.address().trim_end_matches('/') == address {
                    files.paths.push(found.path.in_mount());
                }
            }
        }
        let pin = key.is_pin.then_some(PinSpec { expires: *expires });
        let action = GroupAction::FetchOwnShare;
        let spec = GroupWarmSpec { files, action, pin, bytes_per_second: *bytes_per_second, training_job: None };
        (!spec.files.paths.is_empty()).then_some(JobSpec::GroupWarm(spec))
    }

    async fn attempt(&mut self, trees: Vec<KeptTree>, owners_hash: u64) {
        let is_wanted = || {
            let in_force = self.group.kept_trees().in_force();
            trees.iter().all(|tree| in_force.binary_search(tree).is_ok())
                && self.group.view().owners_hash() == owners_hash
        };
        let outcome = match self.spec_for(&trees) {
            Some(spec) => self.run_job(spec, is_wanted).await,
            None => Some(JobState::Done),
        };
        for KeptTree { key, version, .. } in trees {
            let retry_at = (outcome == Some(JobState::Failed)).then(|| Instant::now() + RETRY_AFTER);
            self.attempts.insert(key, Attempt { version, owners_hash: outcome.map(|_| owners_hash), retry_at });
        }
    }

    /// Returns how it has ended, or `None` if it was no longer wanted.
    async fn run_job(&self, spec: JobSpec, is_wanted: impl Fn() -> bool) -> Option<JobState> {
        let id = match Pool::Background.run(|io| self.runner.submit(io, spec, None)).await {
            Ok(report) => report.id,
            Err(error) => {
                tracing::warn!(%error, "cannot fetch this node's share of what the group keeps");
                return Some(JobState::Failed);
            }
        };
        loop {
            let state = self.runner.wait(id, LOOK_EVERY).await.ok()?.state;
            if state.has_ended() {
                return Some(state);
            }
            if !is_wanted() {
                let _ = self.runner.cancel(id).await;
                return None;
            }
        }
    }

    /// For a node that was away during `unpin --group`, or was just then pinning its share.
    async fn remove_ended_pins(&self) {
        let kept = self.group.kept_trees();
        for ended in kept.to_unpin() {
            let in_force = kept.in_force();
            let is_still_kept = |address: &str| {
                let mut pins = in_force.iter().map(|tree| &tree.key).filter(|key| key.is_pin);
                pins.any(|key| {
                    paths::is_within(&key.address, &ended.address) && paths::is_within(address, &key.address)
                })
            };
            let is_unwanted = |address: &str, pin: &Pin| {
                pin.scope == PinScope::Share && paths::is_within(address, &ended.address) && !is_still_kept(address)
            };
            let cache = &self.volumes.node().cache;
            if Pool::Background.run(|io| cache.unpin_where(io, is_unwanted)).await.is_ok() {
                kept.record_unpinned(&ended).await;
            }
        }
    }
}
