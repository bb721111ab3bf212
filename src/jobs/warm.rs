//! Warm-up: count what is wanted, refuse if it cannot fit, then fetch and check it.

use std::collections::HashMap;
use std::sync::Arc;

use bytesize::ByteSize;
use tokio::task::JoinSet;

use super::report::{Mode, State};
use super::select::{DIFFERS, Selected, Wanted};
use super::{Job, Jobs};
use crate::cache::{Admission, BLOCK_BYTES, CacheKey, EvictionGuard, Pin, PinScope, file_hash, footprint};
use crate::clock::Timestamp;
use crate::read::{FetchOptions, MAX_RUN_BLOCKS, Priority};
use crate::runtime::legacy_blocking;
use crate::snapshot::DatasetDigest;
use crate::store::{RateLimit, StoreError};

pub const NOT_TAKEN: &str = "the cache did not take it (a quota, a priority, open files, or a failing disk)";

#[derive(Default)]
struct Plan {
    /// Each file once, and whether it is still to do. It stops growing at the cache's limit on files.
    files: HashMap<CacheKey, bool>,
    addresses_to_pin: Vec<String>,
}

impl Job {
    /// Whole trees are pinned, unless globs pick among their files.
    pub(super) fn record_pin(
        &self,
        selected: &Selected,
        addresses: &mut Vec<String>,
        limit: usize,
    ) -> Result<(), String> {
        let pins_each_file = !(self.spec.include.is_empty() && self.spec.exclude.is_empty());
        let address = match selected {
            Selected::Root(place) if self.spec.pin && !pins_each_file => place.address(),
            Selected::File(wanted) if self.spec.pin && pins_each_file => wanted.object.address(),
            _ => return Ok(()),
        };
        if addresses.last() != Some(&address) {
            addresses.push(address);
        }
        if addresses.len() > limit {
            Err(format!("more than {limit} paths to pin; pin their folders instead"))
        } else {
            Ok(())
        }
    }

    pub(super) fn options(&self, priority: Priority) -> FetchOptions {
        let limit = self.spec.bytes_per_second.map(|rate| Arc::new(RateLimit::new(Some(rate))));
        FetchOptions {
            limit,
            progress: Some(self.done_bytes.clone()),
            ..FetchOptions::new(priority, Admission::Required)
        }
    }
}

impl Jobs {
    pub(super) async fn warm(self: &Arc<Self>, job: &Arc<Job>) -> Result<(), String> {
        let (asked, mode) = (Timestamp::now(), if job.spec.mode == Mode::Export { Mode::Warm } else { job.spec.mode });
        let plan = self.plan(job, asked).await?;
        let report = job.report();
        if mode == Mode::Warm && !report.fits {
            return Err(match report.needed_bytes > report.available_bytes {
                true => format!(
                    "it needs {} and the cache has room for {}; nothing was fetched (raise --cache-size or the quota, unpin something, or select less{})",
                    ByteSize(report.needed_bytes),
                    ByteSize(report.available_bytes),
                    if self.group.is_some() { "; --group spreads it over the nodes" } else { "" }
                ),
                false => format!(
                    "it has {} files and the cache holds {}; nothing was fetched (raise --memory)",
                    report.files, self.cache.max_files
                ),
            });
        }
        if job.spec.pin && mode != Mode::DryRun {
            let scope = if mode == Mode::Warm { PinScope::All } else { PinScope::Nothing };
            let pin = Pin { expires: job.spec.pin_expires, scope };
            legacy_blocking(|| self.cache.pin(&plan.addresses_to_pin, pin)).map_err(|error| error.to_string())?;
        }
        if let Some(folder) = &job.spec.export_folder {
            let tree = self.only_folder(job).await?.address();
            legacy_blocking(|| self.cache.set_export(folder, Some(tree))).map_err(|error| error.to_string())?;
        }
        if matches!(mode, Mode::Warm | Mode::Check) {
            job.report.lock().state = State::Running;
            let _kept = self.work_through(job, asked, plan.files).await?;
            if job.spec.list_is_snapshot || job.report.lock().missing_count == 0 {
                self.digest_cached(job, asked).await?;
            }
        }
        Ok(())
    }

    async fn plan(&self, job: &Arc<Job>, asked: Timestamp) -> Result<Plan, String> {
        let (mut selection, mut plan) = (self.select(job, asked)?, Plan::default());
        let (mut available, mut needed_by_rule) = (self.cache.unpinned_capacity(), HashMap::<_, u64>::new());
        while let Some(selected) = selection.items.recv().await {
            let has_room = plan.files.len() <= self.cache.max_files;
            job.record_pin(&selected, &mut plan.addresses_to_pin, self.cache.max_files)?;
            let object = match selected {
                Selected::Problem(problem) => {
                    job.report.lock().note(problem);
                    continue;
                }
                Selected::Root(_) | Selected::Folder(_) => continue,
                Selected::File(wanted) => wanted.object,
            };
            let (key, size) = (CacheKey::of(&object), object.version.size);
            if plan.files.contains_key(&key) {
                continue;
            }
            plan.files.extend(has_room.then_some((key, true)));

            let (cached, pinned) = self.cache.residency(key).map_or((0, false), |it| (it.bytes, it.pinned));
            available += if pinned { footprint(cached) } else { 0 };
            if let Some(rule) = self.cache.quota_over(&object) {
                *needed_by_rule.entry(rule).or_default() += footprint(size);
            }
            let mut report = job.report.lock();
            (report.files, report.bytes) = (report.files + 1, report.bytes.saturating_add(size));
            report.already_cached_bytes += cached;
            report.needed_bytes = report.needed_bytes.saturating_add(footprint(size));
            report.requests += (size - cached).div_ceil(MAX_RUN_BLOCKS * BLOCK_BYTES);
        }
        selection.finish().await?;
        let mut report = job.report.lock();
        let over_quotas: u64 = needed_by_rule.iter().map(|((_, quota), needed)| needed.saturating_sub(*quota)).sum();
        if over_quotas > 0 {
            available = available.min(report.needed_bytes - over_quotas);
        }
        report.available_bytes = available;
        report.fits = report.needed_bytes <= available && plan.files.len() <= self.cache.max_files;
        Ok(plan)
    }

    async fn work_through(
        self: &Arc<Self>,
        job: &Arc<Job>,
        asked: Timestamp,
        mut to_do: HashMap<CacheKey, bool>,
    ) -> Result<Vec<EvictionGuard>, String> {
        // What is there already must not be evicted for what is not, nor the first files for the last.
        let is_check = job.spec.mode == Mode::Check;
        let mut claims: Vec<EvictionGuard> =
            to_do.keys().filter(|_| !is_check).filter_map(|&key| self.cache.guard(key)).collect();
        let (mut selection, options, mut fetches) =
            (self.select(job, asked)?, job.options(Priority::Warm), JoinSet::new());
        let planned_problems = job.report.lock().missing_count;
        let mut problems_seen = 0;
        loop {
            tokio::select! {
                Some(selected) = selection.items.recv(), if fetches.len() < self.reader.parallelism() => match selected {
                    Selected::File(wanted) if to_do.get_mut(&CacheKey::of(&wanted.object)).is_none_or(std::mem::take) => {
                        let (jobs, job, options) = (self.clone(), job.clone(), options.clone());
                        fetches.spawn(async move { if is_check { jobs.check(&job, wanted).await } else { jobs.fetch(&job, wanted, &options).await } });
                    }
                    Selected::Problem(problem) => {
                        // The first pass has reported its own.
                        problems_seen += 1;
                        if problems_seen > planned_problems {
                            job.report.lock().note(problem);
                        }
                    }
                    Selected::File(_) | Selected::Root(_) | Selected::Folder(_) => {}
                },
                Some(outcome) = fetches.join_next() => claims.extend(outcome.map_err(|error| error.to_string())??),
                else => break,
            }
        }
        selection.finish().await?;
        match claims.iter().filter(|claim| !claim.is_still_cached()).count() {
            lost if lost > 0 && job.report.lock().missing_count == 0 => Err(format!(
                "{lost} files left the cache meanwhile, through a failing disk, a change in the store, `evict` or a maximum age"
            )),
            _ => Ok(claims),
        }
    }

    /// Gives the tree's digest, and holds each file to a snapshot's. A list has no order to digest it in.
    async fn digest_cached(&self, job: &Arc<Job>, asked: Timestamp) -> Result<(), String> {
        if job.spec.paths.len() > 1 || (job.spec.has_list && !job.spec.list_is_snapshot) {
            return Ok(());
        }
        let (mut selection, mut digest, mut items) =
            (self.select(job, asked)?, Some(DatasetDigest::default()), Vec::new());
        while selection.items.recv_many(&mut items, 1000).await > 0 {
            legacy_blocking(|| {
                for wanted in items.drain(..).filter_map(Selected::file) {
                    let size = wanted.object.version.size;
                    let hash = if size == 0 { Some(Vec::new()) } else { self.cache.entry(&wanted.object).digests() }
                        .map(|it| file_hash(&it));
                    match (hash, &mut digest) {
                        (Some(hash), Some(digest)) => digest.add(&wanted.key_from(&job.spec.paths[0]), size, &hash),
                        _ => digest = None,
                    }
                    if wanted.expected.zip(hash).is_some_and(|(expected, hash)| expected != hash) {
                        let mut report = job.report.lock();
                        report.done_files = report.done_files.saturating_sub(1);
                        report.note(wanted.problem(DIFFERS));
                    }
                }
            });
        }
        job.report.lock().digest = digest.map(|digest| digest.hex());
        selection.finish().await
    }

    async fn check(&self, job: &Job, wanted: Wanted) -> Result<Option<EvictionGuard>, String> {
        let file = self.reader.cached_object(wanted.object.clone());
        if self.reader.check_whole(&file).await {
            job.done_bytes.add(wanted.object.version.size);
            job.report.lock().done_files += 1;
        } else {
            job.report.lock().note(wanted.problem("it is not wholly cached"));
        }
        Ok(None)
    }

    /// An error ends the job. A file that fails is only noted.
    pub(super) async fn fetch(
        &self,
        job: &Job,
        mut wanted: Wanted,
        options: &FetchOptions,
    ) -> Result<Option<EvictionGuard>, String> {
        let mut may_look_again = true;
        let reason = loop {
            let file = self.reader.cached_object(wanted.object.clone());
            let claim = self.cache.guard(file.entry.key());
            match self.reader.cache_whole(&file, options).await {
                Ok(true) => {
                    job.report.lock().done_files += 1;
                    return Ok(claim);
                }
                Ok(false) if file.entry.is_cacheable() => {
                    break NOT_TAKEN.into();
                }
                Ok(false) => break "a rule says never to cache it".into(),
                Err(error @ (StoreError::Changed | StoreError::NotFound)) if std::mem::take(&mut may_look_again) => {
                    let _ = self.namespace.recheck(&wanted.place).await;
                    match self.namespace.peek(&wanted.place).and_then(|named| named.object(&wanted.place)) {
                        Some(newer) => wanted.object = newer,
                        None => break error.to_string(),
                    }
                }
                Err(error @ StoreError::Unavailable(_)) if wanted.object.store.is_down() => {
                    job.report.lock().note(wanted.problem(&error));
                    return Err(format!("the store is unavailable: {error}"));
                }
                Err(error) => break error.to_string(),
            }
        };
        job.report.lock().note(wanted.problem(reason));
        Ok(None)
    }
}
