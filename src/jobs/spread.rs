//! Warming a cache group: this node lists, and hands each stripe to its owners.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytesize::ByteSize;
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::report::{Mode, State};
use super::select::{Selected, Wanted};
use super::share::{MAX_PIECES_PER_CALL, SESSION_LASTS};
use super::{Job, Jobs};
use crate::cache::{BlockIndex, CacheKey, block_count};
use crate::clock::Timestamp;
use crate::group::wire::{Call, NodeId, SharePlan, ShareStep, StripeRange, by_stripe};
use crate::group::{PlacementNode, Refusal, View};

const BYTES_PER_CALL: u64 = 32 << 20;
const CALLS_PER_NODE: usize = 16;
const PINS_PER_CALL: usize = 500;

type Result<T> = std::result::Result<T, String>;

struct Tally {
    wanted: Wanted,
    pieces_left: AtomicUsize,
    has_failed: AtomicBool,
}

/// A piece, the file that it is of, and whether this is its first owner.
type Batch = Vec<(StripeRange, Arc<Tally>, bool)>;

struct Owner {
    seat: PlacementNode,
    name: String,
    calls: Arc<Semaphore>,
    plan: Mutex<SharePlan>,
}

struct Spread {
    jobs: Arc<Jobs>,
    job: Arc<Job>,
    view: Arc<View>,
    owners: HashMap<NodeId, Owner>,
    session: u64,
}

/// However the job ends, the owners let go of what they have kept for it.
struct Ending(Arc<Spread>);

impl Drop for Ending {
    fn drop(&mut self) {
        let spread = self.0.clone();
        tokio::spawn(async move {
            for owner in spread.owners.values() {
                let _ = spread.ask::<u64>(owner, ShareStep::Finish).await;
            }
        });
    }
}

impl Jobs {
    pub(super) async fn warm_group(self: &Arc<Self>, job: &Arc<Job>) -> Result<()> {
        let group = self.group.as_ref().ok_or("this mount is not in a cache group; see --peers")?;

        let view = group.view();
        let owner = |seat: &PlacementNode| {
            let name = seat.peer.as_ref().map_or(group.me().address, |peer| peer.address());
            (
                seat.id,
                Owner {
                    seat: seat.clone(),
                    name,
                    calls: Arc::new(Semaphore::new(CALLS_PER_NODE)),
                    plan: Mutex::default(),
                },
            )
        };
        let owners = view.nodes.iter().filter(|seat| seat.weight > 0).map(owner).collect();
        let spread =
            Arc::new(Spread { jobs: self.clone(), job: job.clone(), view, owners, session: fastrand::u64(..) });
        let _ending = Ending(spread.clone());
        try_join_all(spread.owners.values().map(|owner| spread.call(owner, Vec::new(), true))).await?;
        let keeping_alive = async {
            loop {
                tokio::time::sleep(SESSION_LASTS / 6).await;
                spread.ask_all::<()>(|| ShareStep::KeepAlive).await?;
            }
        };
        tokio::select! { outcome = spread.run() => outcome, failure = keeping_alive => failure }
    }
}

impl Spread {
    async fn ask<T: DeserializeOwned>(&self, owner: &Owner, step: ShareStep) -> Result<T> {
        let (name, session) = (&owner.name, self.session);
        let Some(peer) = &owner.seat.peer else {
            let answer = self.jobs.take_share_step(session, step).await;
            let answer = answer.map_err(|(Refusal::Invalid(reason) | Refusal::Failed(reason))| reason)?;
            return serde_json::from_value(answer).map_err(|error| error.to_string());
        };
        peer.ask(&Call::Share { session, step }).await.map_err(|error| match peer.is_reachable() {
            true => format!("{name} cannot do its share: {error}"),
            false => format!("{name} cannot be reached ({error}); wait for it, or `tierfs release` it"),
        })
    }

    async fn ask_all<T: DeserializeOwned>(&self, step: impl Fn() -> ShareStep) -> Result<Vec<T>> {
        try_join_all(self.owners.values().map(|owner| self.ask(owner, step()))).await
    }

    async fn run(self: &Arc<Self>) -> Result<()> {
        let (asked, spec) = (Timestamp::now(), &self.job.spec);
        let addresses_to_pin = self.pass(asked, true).await?;
        if let Some(complaint) = self.sum_up_plans().filter(|_| spec.mode == Mode::Warm) {
            return Err(complaint);
        }
        if spec.mode == Mode::DryRun {
            return Ok(());
        }
        self.job.report.lock().state = State::Running;
        for trees in addresses_to_pin.chunks(PINS_PER_CALL) {
            self.ask_all::<()>(|| ShareStep::Pin { trees: trees.to_vec(), expires: spec.pin_expires }).await?;
        }
        self.pass(asked, false).await?;
        match self.ask_all::<u64>(|| ShareStep::Finish).await?.iter().sum() {
            0 => Ok(()),
            lost @ 1u64.. => Err(format!("{lost} files left a node's cache meanwhile")),
        }
    }

    /// Says why it does not fit, if it does not.
    fn sum_up_plans(&self) -> Option<String> {
        let (mut report, mut complaint, mut cached) = (self.job.report.lock(), None, 0);
        for Owner { name, plan, .. } in self.owners.values() {
            let SharePlan { cached_bytes, needed_bytes, available_bytes } = *plan.lock();
            cached += cached_bytes;
            (report.needed_bytes, report.available_bytes) =
                (report.needed_bytes + needed_bytes, report.available_bytes + available_bytes);
            if needed_bytes > available_bytes {
                let [needed, available] = [needed_bytes, available_bytes].map(ByteSize);
                complaint = Some(format!(
                    "the share of {name} needs {needed} and its cache has room for {available}; nothing was fetched (add a node, raise --cache-size, unpin something, or select less)"
                ));
            }
        }
        report.already_cached_bytes =
            report.bytes.min(cached / self.view.replicas.min(self.owners.len()).max(1) as u64);
        report.fits = complaint.is_none();
        complaint
    }

    /// Hands out every stripe once. Returns what to pin.
    async fn pass(self: &Arc<Self>, asked: Timestamp, is_plan: bool) -> Result<Vec<String>> {
        let (mut selection, limit) = (self.jobs.select(&self.job, asked)?, self.jobs.cache.max_files);
        let (mut batches, mut calls) = (HashMap::<NodeId, Batch>::new(), JoinSet::new());
        let (mut seen, mut addresses_to_pin) = (HashSet::new(), Vec::new());
        // The first pass has reported its own.
        let mut problems_to_skip = self.job.report.lock().missing_count;
        while let Some(selected) = selection.items.recv().await {
            self.job.record_pin(&selected, &mut addresses_to_pin, limit)?;
            let wanted = match selected {
                Selected::File(wanted)
                    if self
                        .view
                        .owners(&wanted.object.address(), CacheKey::of(&wanted.object), BlockIndex(0))
                        .is_empty() =>
                {
                    Err(wanted.problem("no node with a cache has its source"))
                }
                Selected::File(wanted) if !seen.contains(&CacheKey::of(&wanted.object)) => Ok(wanted),
                Selected::Problem(problem) => Err(problem),
                Selected::File(_) | Selected::Root(_) | Selected::Folder(_) => continue,
            };
            match wanted {
                Err(_) if problems_to_skip > 0 => problems_to_skip -= 1,
                Err(problem) => self.job.report.lock().note(problem),
                Ok(wanted) => {
                    seen.extend((seen.len() < limit).then(|| CacheKey::of(&wanted.object)));
                    self.hand_out(wanted, is_plan, &mut batches, &mut calls).await?;
                }
            }
        }
        selection.finish().await?;
        for (node, batch) in batches {
            self.dispatch(node, batch, is_plan, &mut calls).await?;
        }
        while let Some(outcome) = calls.join_next().await {
            outcome.map_err(|error| error.to_string())??;
        }
        Ok(addresses_to_pin)
    }

    async fn hand_out(
        self: &Arc<Self>,
        wanted: Wanted,
        is_plan: bool,
        batches: &mut HashMap<NodeId, Batch>,
        calls: &mut JoinSet<Result<()>>,
    ) -> Result<()> {
        let (object, size) = (wanted.object.clone(), wanted.object.version.size);
        let (address, key) = (object.address(), CacheKey::of(&object));
        // The one stands for the pieces that have not been handed out yet.
        let tally = Arc::new(Tally { wanted, pieces_left: 1.into(), has_failed: false.into() });
        for blocks in by_stripe(0..block_count(size)) {
            for (rank, seat) in self.view.owners(&address, key, BlockIndex(blocks.start)).into_iter().enumerate() {
                tally.pieces_left.fetch_add(1, Relaxed);
                let batch = batches.entry(seat.id).or_default();
                batch.push((StripeRange::of(&object, blocks.clone()), tally.clone(), rank == 0));
                if batch.len() == MAX_PIECES_PER_CALL
                    || batch.iter().map(|it| it.0.bytes()).sum::<u64>() >= BYTES_PER_CALL
                {
                    self.dispatch(seat.id, std::mem::take(batch), is_plan, calls).await?;
                }
            }
        }
        if is_plan {
            let mut report = self.job.report.lock();
            (report.files, report.bytes) = (report.files + 1, report.bytes.saturating_add(size));
        } else {
            self.count_piece(&tally, None);
        }
        Ok(())
    }

    async fn dispatch(
        self: &Arc<Self>,
        node: NodeId,
        batch: Batch,
        is_plan: bool,
        calls: &mut JoinSet<Result<()>>,
    ) -> Result<()> {
        let (spread, turn) = (self.clone(), self.owners[&node].calls.clone().acquire_owned().await);
        calls.spawn(async move { (spread.call(&spread.owners[&node], batch, is_plan).await, turn).0 });
        std::iter::from_fn(|| calls.try_join_next())
            .try_for_each(|outcome| outcome.map_err(|error| error.to_string())?)
    }

    async fn call(&self, owner: &Owner, batch: Batch, is_plan: bool) -> Result<()> {
        let (pieces, spec): (Vec<StripeRange>, _) = (batch.iter().map(|it| it.0.clone()).collect(), &self.job.spec);
        if is_plan {
            let bytes: u64 = pieces.iter().map(StripeRange::bytes).sum();
            let answer: SharePlan = self.ask(owner, ShareStep::Plan { pieces, keeps: spec.mode == Mode::Warm }).await?;
            self.job.report.lock().requests +=
                (batch.len() as u64 * bytes.saturating_sub(answer.cached_bytes)).div_ceil(bytes.max(1));
            let mut plan = owner.plan.lock();
            *plan = SharePlan {
                cached_bytes: plan.cached_bytes + answer.cached_bytes,
                needed_bytes: plan.needed_bytes + answer.needed_bytes,
                ..answer
            };
            return Ok(());
        }
        let total_weight: f64 = self.owners.values().map(|owner| owner.seat.weight as f64).sum();
        let bytes_per_second =
            spec.bytes_per_second.map(|rate| (rate as f64 * owner.seat.weight as f64 / total_weight) as u64);
        let step = if spec.mode == Mode::Check {
            ShareStep::Check(pieces)
        } else {
            ShareStep::Fetch { pieces, bytes_per_second }
        };
        let mut troubles = self.ask::<Vec<Option<String>>>(owner, step).await?.into_iter();
        for (piece, tally, is_first) in batch {
            let trouble = troubles.next().unwrap_or(Some("it was left out".into()));
            self.job.done_bytes.add(if is_first && trouble.is_none() { piece.bytes() } else { 0 });
            self.count_piece(&tally, trouble.map(|trouble| format!("on {}, {trouble}", owner.name)));
        }
        Ok(())
    }

    fn count_piece(&self, tally: &Tally, trouble: Option<String>) {
        let mut report = self.job.report.lock();
        if let Some(trouble) = trouble.filter(|_| !tally.has_failed.swap(true, Relaxed)) {
            report.note(tally.wanted.problem(trouble));
        }
        report.done_files += u64::from(tally.pieces_left.fetch_sub(1, Relaxed) == 1 && !tally.has_failed.load(Relaxed));
    }
}
