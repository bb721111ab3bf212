//! `warm --group`: this node lists the files, and hands each stripe to its owners.
//!
//! No two locks are held at once.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use bytesize::ByteSize;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Semaphore;

use super::error::{FileError, JobFailure};
use super::pin_list::PinList;
use super::progress::JobProgress;
use super::select::{FileSelector, Selected, SelectedFile};
use super::share::{GroupShares, MAX_RANGES_PER_CALL, SHARE_TIMEOUT};
use super::share_owner::ShareOwner;
use super::spec::{GroupAction, GroupWarmSpec};
use super::tree_list::TreeList;
use crate::cache::{BlockIndex, block_count};
use crate::clock::Timestamp;
use crate::group::wire::{
    CheckShare, FetchShare, FinishShare, NodeId, PinShare, PlanShare, RenewShare, SharePlan, StripeRange, by_stripe,
};
use crate::group::{Group, View};
use crate::runtime::{self, Task, spawn_owned};
use crate::sync::Mutex;

const BYTES_PER_CALL: u64 = 32 << 20;
const CALLS_PER_NODE: usize = 16;
const PINS_PER_CALL: usize = 500;
const KEEP_ALIVES_PER_TIMEOUT: u32 = 6;

/// A warm-up, check or dry run of the whole group.
///
/// It keeps to the view that it began with, so both passes give a stripe to the same owners. Nothing is pinned or
/// fetched unless every owner has space for its share. However it ends, the owners are told to let go of their shares.
pub struct GroupWarmUp {
    spec: GroupWarmSpec,
    selector: FileSelector,
    group: Arc<Group>,
    view: View,
    /// Every node of the view that has a cache, or this node alone.
    owners: BTreeMap<NodeId, Arc<OwnerCalls>>,
    /// The bound on how many files and pins it remembers.
    max_files: usize,
    progress: Arc<JobProgress>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum GroupPass {
    /// The owners say what they have, and what they have space for.
    Plan,
    /// The owners fetch or check.
    Work,
}

impl GroupWarmUp {
    pub fn new(
        spec: GroupWarmSpec,
        selector: FileSelector,
        group: &Arc<Group>,
        own_shares: &Arc<GroupShares>,
        max_files: usize,
        progress: Arc<JobProgress>,
    ) -> Self {
        let is_own_share = spec.action == GroupAction::FetchOwnShare;
        let view = if is_own_share { View::clone(&group.view()) } else { group.view().without_departed() };
        let id = fastrand::u64(..);
        let total_weight: f64 = view.nodes.iter().map(|node| node.weight as f64).sum();
        let mut owners = BTreeMap::new();
        for node in view.nodes.iter().filter(|node| node.weight > 0 && (node.is_this_node() || !is_own_share)) {
            let owner = ShareOwner::new(node, group, own_shares, id);
            let rate = spec.bytes_per_second.map(|rate| (rate as f64 * node.weight as f64 / total_weight) as u64);
            owners.insert(node.id, Arc::new(OwnerCalls::new(owner, spec.action, rate, progress.clone())));
        }
        Self { spec, selector, group: group.clone(), view, owners, max_files, progress }
    }

    pub async fn run(self) -> Result<(), JobFailure> {
        // A plan of nothing begins each share, and finds a node that is down before anything is listed.
        try_join_all(self.owners.values().map(|calls| calls.plan(Vec::new()))).await?;
        tokio::select! {
            biased;
            outcome = self.run_passes() => outcome,
            failure = self.keep_shares_alive() => Err(failure),
        }
    }

    async fn keep_shares_alive(&self) -> JobFailure {
        loop {
            tokio::time::sleep(SHARE_TIMEOUT / KEEP_ALIVES_PER_TIMEOUT).await;
            if let Err(failure) = try_join_all(self.owners.values().map(|calls| calls.owner().run(RenewShare))).await {
                return failure;
            }
        }
    }

    async fn run_passes(&self) -> Result<(), JobFailure> {
        let asked = Timestamp::now();
        let mut pins = PinList::new(self.spec.pin, &self.spec.files, self.max_files);
        let mut trees = TreeList::new(&self.spec);
        let record = |selected: &Selected| {
            trees.record(selected);
            pins.record(selected)
        };
        self.pass(GroupPass::Plan, asked, record).await?;
        let fits = self.sum_up_plans();
        match self.spec.action {
            GroupAction::Fetch | GroupAction::FetchOwnShare => fits?,
            GroupAction::Check => {}
            GroupAction::DryRun => return Ok(()),
        }

        self.progress.set_running();
        let is_kept = self.spec.action == GroupAction::Fetch;
        let mut kept = if is_kept { trees.into_trees(&self.spec, self.view.owners_hash()) } else { Vec::new() };
        // A pin stays even if its fetch fails, and a warm-up that is cancelled must not come back.
        if self.spec.pin.is_some() {
            self.group.kept_trees().publish(std::mem::take(&mut kept)).await;
        }
        let expires = self.spec.pin.and_then(|pin| pin.expires);
        for trees in pins.addresses().chunks(PINS_PER_CALL) {
            try_join_all(
                self.owners.values().map(|calls| calls.owner().run(PinShare { trees: trees.to_vec(), expires })),
            )
            .await?;
        }
        self.pass(GroupPass::Work, asked, |_| Ok(())).await?;

        let lost = try_join_all(self.owners.values().map(|calls| calls.owner().run(FinishShare))).await?;
        self.group.kept_trees().publish(kept).await;
        match lost.into_iter().fold(0, u64::saturating_add) {
            0 => Ok(()),
            lost => Err(JobFailure::FilesLostInGroup(lost)),
        }
    }

    /// Puts the totals in the report. The error names a node whose share does not fit.
    fn sum_up_plans(&self) -> Result<(), JobFailure> {
        let mut total = SharePlan { available_inodes: Some(0), ..SharePlan::default() };
        let mut fits = Ok(());
        for calls in self.owners.values() {
            let plan = calls.planned();
            total.cached_bytes = total.cached_bytes.saturating_add(plan.cached_bytes);
            total.needed_bytes = total.needed_bytes.saturating_add(plan.needed_bytes);
            total.available_bytes = total.available_bytes.saturating_add(plan.available_bytes);
            total.needed_inodes = total.needed_inodes.saturating_add(plan.needed_inodes);
            total.available_inodes =
                total.available_inodes.zip(plan.available_inodes).map(|(sum, more)| sum.saturating_add(more));
            if let Some(available) = plan.available_inodes.filter(|available| plan.needed_inodes > *available) {
                let node = Some(calls.owner().name());
                fits = Err(JobFailure::TooFewInodes { node, needed: plan.needed_inodes, available });
            }
            if plan.needed_bytes > plan.available_bytes {
                fits = Err(JobFailure::ShareTooLarge {
                    node: calls.owner().name(),
                    needed: ByteSize(plan.needed_bytes),
                    available: ByteSize(plan.available_bytes),
                });
            }
        }
        let copies = self.view.replicas.min(self.owners.len()).max(1) as u64;
        self.progress.update(|report| {
            report.needed_bytes = total.needed_bytes;
            report.available_bytes = total.available_bytes;
            report.needed_inodes = total.needed_inodes;
            report.available_inodes = total.available_inodes;
            report.already_cached_bytes = report.bytes.min(total.cached_bytes / copies);
            report.fits = fits.is_ok();
        });
        fits
    }

    /// Hands out every stripe once, and waits for all the answers.
    async fn pass(
        &self,
        pass: GroupPass,
        asked: Timestamp,
        mut record: impl FnMut(&Selected) -> Result<(), JobFailure>,
    ) -> Result<(), JobFailure> {
        let mut stream = self.selector.select(asked).await?;
        let mut batcher = RangeBatcher::new(pass, self.owners.clone());
        let mut seen = HashSet::new();
        // The first pass has reported its own.
        let mut problems_to_skip = self.progress.problem_count();
        while let Some(selected) = stream.next().await? {
            record(&selected)?;
            let problem = match selected {
                Selected::Root(_) | Selected::Folder(_) => continue,
                Selected::Problem(problem) => problem,
                Selected::File(file) if !self.has_owner(&file) => file.problem(FileError::NoOwner),
                Selected::File(file) if seen.contains(&file.cache_key()) => continue,
                Selected::File(file) => {
                    if seen.len() < self.max_files {
                        seen.insert(file.cache_key());
                    }
                    self.hand_out(file, pass, &mut batcher).await?;
                    continue;
                }
            };
            if problems_to_skip > 0 {
                problems_to_skip -= 1;
            } else {
                self.progress.record_problem(problem);
            }
        }
        batcher.finish().await
    }

    fn has_owner(&self, file: &SelectedFile) -> bool {
        !self.view.owners(&file.object.address(), file.cache_key(), BlockIndex(0)).is_empty()
    }

    async fn hand_out(
        &self,
        file: SelectedFile,
        pass: GroupPass,
        batcher: &mut RangeBatcher,
    ) -> Result<(), JobFailure> {
        let object = file.object.clone();
        let address = object.address();
        let key = file.cache_key();
        let file = Arc::new(HandedOutFile::new(file));
        let mut bytes = 0;
        for blocks in by_stripe(0..block_count(object.version.size)) {
            let owners = self.view.owners(&address, key, BlockIndex(blocks.start));
            for (rank, node) in owners.into_iter().filter(|node| self.owners.contains_key(&node.id)).enumerate() {
                file.expect_answer();
                let range = StripeRange::of(&object, blocks.clone());
                bytes += if rank == 0 { range.bytes() } else { 0 };
                batcher.add(node.id, AssignedRange { range, file: file.clone(), is_first_copy: rank == 0 }).await?;
            }
        }
        match pass {
            GroupPass::Plan => self.progress.record_file(bytes),
            GroupPass::Work => file.record_answer(Ok(()), &self.progress),
        }
        Ok(())
    }
}

impl Drop for GroupWarmUp {
    fn drop(&mut self) {
        let owners = std::mem::take(&mut self.owners);
        runtime::spawn(async move {
            for calls in owners.values() {
                // The share may have been finished already, and one that cannot be reached times out.
                let _ = calls.owner().run(FinishShare).await;
            }
        });
    }
}

/// Counts the answers about one file's ranges.
struct RangeTally {
    /// It starts at one, which stands for the ranges that have not been handed out yet.
    pending: usize,
    has_failed: bool,
}

/// What an answer means for the whole file. Each file is `Done` or `Failed` exactly once.
#[derive(Debug, PartialEq)]
enum FileVerdict {
    NothingNew,
    Done,
    Failed,
}

impl RangeTally {
    fn new() -> Self {
        Self { pending: 1, has_failed: false }
    }

    fn expect_answer(&mut self) {
        debug_assert!(self.pending > 0, "a range was handed out after its file's last answer");
        self.pending += 1;
    }

    fn record_answer(&mut self, is_cached: bool) -> FileVerdict {
        self.pending -= 1;
        if self.has_failed {
            FileVerdict::NothingNew
        } else if !is_cached {
            self.has_failed = true;
            FileVerdict::Failed
        } else if self.pending == 0 {
            FileVerdict::Done
        } else {
            FileVerdict::NothingNew
        }
    }
}

/// A file whose ranges are with their owners.
struct HandedOutFile {
    file: SelectedFile,
    tally: Mutex<RangeTally>,
}

impl HandedOutFile {
    fn new(file: SelectedFile) -> Self {
        Self { file, tally: Mutex::new(RangeTally::new()) }
    }

    fn expect_answer(&self) {
        self.tally.lock().expect_answer();
    }

    fn record_answer(&self, answer: Result<(), FileError>, progress: &JobProgress) {
        let verdict = self.tally.lock().record_answer(answer.is_ok());
        match (verdict, answer) {
            (FileVerdict::Done, _) => progress.record_done_file(),
            (FileVerdict::Failed, Err(error)) => progress.record_problem(self.file.problem(error)),
            _ => {}
        }
    }
}

struct AssignedRange {
    range: StripeRange,
    file: Arc<HandedOutFile>,
    /// The report counts the bytes of one copy, however many replicas there are.
    is_first_copy: bool,
}

/// Gathers the ranges of one pass into calls, each of which runs in a task of its own.
struct RangeBatcher {
    pass: GroupPass,
    owners: BTreeMap<NodeId, Arc<OwnerCalls>>,
    unsent: BTreeMap<NodeId, Vec<AssignedRange>>,
    running: FuturesUnordered<Task<Result<(), JobFailure>>>,
}

impl RangeBatcher {
    fn new(pass: GroupPass, owners: BTreeMap<NodeId, Arc<OwnerCalls>>) -> Self {
        Self { pass, owners, unsent: BTreeMap::new(), running: FuturesUnordered::new() }
    }

    /// Waits if that fills a batch and the node has `CALLS_PER_NODE` calls under way.
    async fn add(&mut self, node: NodeId, range: AssignedRange) -> Result<(), JobFailure> {
        let batch = self.unsent.entry(node).or_default();
        batch.push(range);
        let bytes: u64 = batch.iter().map(|assigned| assigned.range.bytes()).sum();
        if batch.len() == MAX_RANGES_PER_CALL || bytes >= BYTES_PER_CALL {
            let full = std::mem::take(batch);
            self.send(node, full).await?;
        }
        Ok(())
    }

    async fn send(&mut self, node: NodeId, batch: Vec<AssignedRange>) -> Result<(), JobFailure> {
        let call = self.owners[&node].clone().start(self.pass, batch).await;
        self.running.push(call);
        // A call that has failed ends the pass now, and not only after the last file.
        while let Some(outcome) = self.running.next().now_or_never().flatten() {
            outcome??;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<(), JobFailure> {
        while let Some((node, batch)) = self.unsent.pop_first() {
            self.send(node, batch).await?;
        }
        while let Some(outcome) = self.running.next().await {
            outcome??;
        }
        Ok(())
    }
}

/// Makes the calls to one owner, at most `CALLS_PER_NODE` at a time, and counts their answers.
struct OwnerCalls {
    owner: ShareOwner,
    action: GroupAction,
    /// Its part of the warm-up's rate, by the size of its cache.
    bytes_per_second: Option<u64>,
    progress: Arc<JobProgress>,
    permits: Arc<Semaphore>,
    /// The sum of its plans, with the available space of the latest.
    planned: Mutex<SharePlan>,
}

impl OwnerCalls {
    fn new(owner: ShareOwner, action: GroupAction, bytes_per_second: Option<u64>, progress: Arc<JobProgress>) -> Self {
        let permits = Arc::new(Semaphore::new(CALLS_PER_NODE));
        Self { owner, action, bytes_per_second, progress, permits, planned: Mutex::default() }
    }

    fn owner(&self) -> &ShareOwner {
        &self.owner
    }

    fn planned(&self) -> SharePlan {
        SharePlan { ..*self.planned.lock() }
    }

    /// Waits for a permit, and returns the call's task.
    async fn start(self: Arc<Self>, pass: GroupPass, batch: Vec<AssignedRange>) -> Task<Result<(), JobFailure>> {
        let permit = self.permits.clone().acquire_owned().await;
        spawn_owned(async move {
            let _permit = permit;
            match pass {
                GroupPass::Plan => self.plan(batch.into_iter().map(|assigned| assigned.range).collect()).await,
                GroupPass::Work => self.work(batch).await,
            }
        })
    }

    async fn plan(&self, ranges: Vec<StripeRange>) -> Result<(), JobFailure> {
        let count = ranges.len() as u64;
        let bytes: u64 = ranges.iter().map(StripeRange::bytes).sum();
        let answer = self.owner.run(PlanShare { ranges, will_fetch: self.action.fetches() }).await?;
        // A range takes one request, and the answer does not say which of them are missing.
        let requests = (count * bytes.saturating_sub(answer.cached_bytes)).div_ceil(bytes.max(1));
        self.progress.update(|report| report.requests += requests);
        let mut planned = self.planned.lock();
        planned.cached_bytes = planned.cached_bytes.saturating_add(answer.cached_bytes);
        planned.needed_bytes = planned.needed_bytes.saturating_add(answer.needed_bytes);
        planned.available_bytes = answer.available_bytes;
        planned.needed_inodes = planned.needed_inodes.saturating_add(answer.needed_inodes);
        planned.available_inodes = answer.available_inodes;
        Ok(())
    }

    async fn work(&self, batch: Vec<AssignedRange>) -> Result<(), JobFailure> {
        let ranges = batch.iter().map(|assigned| assigned.range.clone()).collect();
        let failures = if self.action == GroupAction::Check {
            self.owner.run(CheckShare(ranges)).await?
        } else {
            self.owner.run(FetchShare { ranges, bytes_per_second: self.bytes_per_second }).await?
        };
        let mut failures = failures.into_iter();
        for assigned in batch {
            let answer = match failures.next() {
                Some(None) => Ok(()),
                Some(Some(reason)) => Err(FileError::OnNode { node: self.owner.name(), reason }),
                None => Err(FileError::LeftOut { node: self.owner.name() }),
            };
            if assigned.is_first_copy && answer.is_ok() {
                self.progress.done_bytes().add(assigned.range.bytes());
            }
            assigned.file.record_answer(answer, &self.progress);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::FileVerdict::{Done, Failed, NothingNew};
    use super::*;

    /// The verdicts on a file of two ranges. The third answer says that both have been handed out.
    fn verdicts(answers: [bool; 3]) -> [FileVerdict; 3] {
        let mut tally = RangeTally::new();
        tally.expect_answer();
        tally.expect_answer();
        answers.map(|is_cached| tally.record_answer(is_cached))
    }

    #[test]
    fn a_file_is_done_at_its_last_answer_or_fails_at_its_first_failure() {
        assert_eq!(verdicts([true, true, true]), [NothingNew, NothingNew, Done]);
        assert_eq!(verdicts([true, false, true]), [NothingNew, Failed, NothingNew]);
        assert_eq!(verdicts([false, false, true]), [Failed, NothingNew, NothingNew]);
    }
}
