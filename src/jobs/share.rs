//! This node's shares of the group warm-ups that it or other nodes are running.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;

use super::error::{FileError, ShareError};
use super::peer_object::object_for_peer;
use super::runner::MAX_RUNNING;
use crate::cache::{Admission, BlockIndex, Cache, CacheKey, Hold, Pin, PinScope, footprint};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::wire::{CheckShare, FetchShare, PinShare, PlanShare, RangeErrors, SharePlan, StripeRange};
use crate::group::{ServiceResult, WarmupService};
use crate::read::{FetchOptions, Priority};
use crate::runtime::{Blocking, Pool, Task, spawn_owned};
use crate::store::RateLimit;
use crate::sync::Mutex;
use crate::volume::{VolumeObject, Volumes};

/// What a share has fetched is let go if the node that runs the warm-up says nothing for this long.
pub const SHARE_TIMEOUT: Duration = Duration::from_secs(60);
pub const MAX_RANGES_PER_CALL: usize = 64;
const MAX_SHARES: usize = 8 * MAX_RUNNING;

/// This node's part in one group warm-up.
struct Share {
    /// Keeps the files of the ranges that have been fetched.
    hold: Hold,
    /// What the planned ranges that were not cached will take on disk.
    missing_bytes: Counter,
    /// The first fetch that has a rate sets it, and all fetches share it.
    limit: OnceLock<Arc<RateLimit>>,
}

impl Share {
    fn new(hold: Hold) -> Arc<Self> {
        Arc::new(Self { hold, missing_bytes: Counter::default(), limit: OnceLock::new() })
    }
}

/// The shares by the id of their warm-up. There are at most `MAX_SHARES`.
#[derive(Default)]
struct ShareTable(BTreeMap<u64, ShareLease>);

struct ShareLease {
    share: Arc<Share>,
    renewed: Instant,
}

impl ShareTable {
    fn begin_or_renew(
        &mut self,
        warm_up: u64,
        now: Instant,
        hold: impl FnOnce() -> Hold,
    ) -> Result<Arc<Share>, ShareError> {
        if !self.0.contains_key(&warm_up) {
            if self.0.len() >= MAX_SHARES {
                return Err(ShareError::TooManyShares);
            }
            self.0.insert(warm_up, ShareLease { share: Share::new(hold()), renewed: now });
        }
        self.renew(warm_up, now)
    }

    fn renew(&mut self, warm_up: u64, now: Instant) -> Result<Arc<Share>, ShareError> {
        let lease = self.0.get_mut(&warm_up).ok_or(ShareError::UnknownShare)?;
        lease.renewed = now;
        Ok(lease.share.clone())
    }

    fn remove(&mut self, warm_up: u64) -> Result<Arc<Share>, ShareError> {
        self.0.remove(&warm_up).map(|lease| lease.share).ok_or(ShareError::UnknownShare)
    }

    /// Returns how many there were.
    fn remove_expired(&mut self, now: Instant) -> usize {
        self.0.extract_if(.., |_, lease| now - lease.renewed > SHARE_TIMEOUT).count()
    }
}

/// A range that has been found to lie in a source of this node.
struct OwnRange {
    file: VolumeObject,
    range: StripeRange,
}

/// Takes the steps of group warm-ups, each of which is known by a random id.
///
/// Only `plan` begins a share, so a node that has restarted refuses the later steps and cannot lose files unnoticed.
/// What a share fetches is kept from eviction until `finish`, or until `SHARE_TIMEOUT` after its last step.
pub struct GroupShares {
    volumes: Arc<Volumes>,
    cache: Arc<Cache>,
    table: Mutex<ShareTable>,
}

impl GroupShares {
    pub fn new(volumes: Arc<Volumes>) -> Self {
        Self { cache: volumes.node().cache.clone(), volumes, table: Mutex::default() }
    }

    /// Ends the shares whose warm-ups have gone silent. Call it every few seconds or more often.
    pub fn drop_abandoned(&self) {
        self.table.lock().remove_expired(Instant::now());
    }

    fn renewed(&self, warm_up: u64) -> Result<Arc<Share>, ShareError> {
        self.table.lock().renew(warm_up, Instant::now())
    }

    async fn own_ranges(&self, ranges: Vec<StripeRange>) -> Result<Vec<OwnRange>, ShareError> {
        if ranges.len() > MAX_RANGES_PER_CALL {
            return Err(ShareError::InvalidRanges);
        }
        let mut own = Vec::new();
        for range in ranges {
            let file = object_for_peer(&self.volumes, &range).await.ok_or(ShareError::InvalidRanges)?;
            own.push(OwnRange { file, range });
        }
        Ok(own)
    }

    fn plan_ranges(&self, io: &Blocking, share: &Share, ranges: Vec<OwnRange>, will_fetch: bool) -> SharePlan {
        let capacity = self.cache.unpinned_capacity();
        let mut plan =
            SharePlan { available_bytes: capacity.bytes, available_inodes: capacity.files, ..SharePlan::default() };
        let mut unpinned_files = HashSet::<CacheKey>::new();
        for OwnRange { file, range } in ranges {
            let address = file.object.address();
            let version = &file.object.version;
            let entry = self.cache.entry_at(io, &address, version);
            let cached_blocks = range.blocks.clone().map(BlockIndex).filter(|&index| entry.has(index));
            let cached_bytes: u64 = cached_blocks.map(|index| index.len_in(version.size) as u64).sum();
            let missing_bytes = range.bytes() - cached_bytes;
            let is_pinned = self.cache.residency(io, &address, version).is_some_and(|residency| residency.pinned);
            plan.cached_bytes += cached_bytes;
            plan.needed_bytes += footprint(if is_pinned { missing_bytes } else { range.bytes() });
            plan.needed_inodes += u64::from(!is_pinned && unpinned_files.insert(entry.key()));
            share.missing_bytes.add(footprint(missing_bytes));
            if will_fetch {
                // That counts as a use, even if the guard is not kept.
                entry.claim();
            }
        }
        plan
    }

    async fn fetch_range(
        self: Arc<Self>,
        share: Arc<Share>,
        own: OwnRange,
        options: FetchOptions,
    ) -> Result<(), FileError> {
        if share.missing_bytes.get() > self.cache.free_bytes() {
            // A hold on a file also keeps its copies of other nodes' stripes, and their space is needed.
            Pool::Cache.run(|io| self.cache.drop_foreign_blocks(io, &own.file.object)).await;
        }
        let cached = own.file.cached().await;
        let guard = cached.entry.claim();
        if !cached.cache_range(own.range.blocks.clone(), &options).await? {
            return Err(FileError::NotAdmitted);
        }
        share.hold.keep(&guard, own.range.blocks);
        Ok(())
    }
}

#[async_trait]
impl WarmupService for Arc<GroupShares> {
    /// If a fetch will follow, what is cached counts as just used, and so is the last thing to be evicted for the rest.
    async fn plan(&self, warm_up: u64, step: PlanShare) -> ServiceResult<SharePlan> {
        let share = self.table.lock().begin_or_renew(warm_up, Instant::now(), || self.cache.hold())?;
        let ranges = self.own_ranges(step.ranges).await?;
        Ok(Pool::Cache.run(|io| self.plan_ranges(io, &share, ranges, step.will_fetch)).await)
    }

    async fn check(&self, warm_up: u64, CheckShare(ranges): CheckShare) -> ServiceResult<RangeErrors> {
        self.renewed(warm_up)?;
        let tasks = self.own_ranges(ranges).await?.into_iter().map(|own| spawn_owned(check_range(own))).collect();
        Ok(failures_of(tasks).await)
    }

    async fn fetch(
        &self,
        warm_up: u64,
        FetchShare { ranges, bytes_per_second }: FetchShare,
    ) -> ServiceResult<RangeErrors> {
        let share = self.renewed(warm_up)?;
        let mut options = FetchOptions::new(Priority::Warm, Admission::Share);
        if bytes_per_second.is_some() {
            options.limit = Some(share.limit.get_or_init(|| Arc::new(RateLimit::new(bytes_per_second))).clone());
        }
        let start = |own| spawn_owned(self.clone().fetch_range(share.clone(), own, options.clone()));
        let tasks = self.own_ranges(ranges).await?.into_iter().map(start).collect();
        Ok(failures_of(tasks).await)
    }

    async fn pin(&self, warm_up: u64, PinShare { trees, expires }: PinShare) -> ServiceResult<()> {
        self.renewed(warm_up)?;
        let addresses: Vec<String> =
            trees.iter().flat_map(|tree| self.volumes.paths_within(tree)).map(|found| found.path.address()).collect();
        let pin = Pin { expires, scope: PinScope::Share };
        Ok(Pool::Background.run(|io| self.cache.pin(io, &addresses, pin)).await.map_err(ShareError::Catalog)?)
    }

    async fn renew(&self, warm_up: u64) -> ServiceResult<()> {
        self.renewed(warm_up)?;
        Ok(())
    }

    async fn finish(&self, warm_up: u64) -> ServiceResult<u64> {
        let share = self.table.lock().remove(warm_up)?;
        Ok(share.hold.lost_files())
    }
}

async fn check_range(own: OwnRange) -> Result<(), FileError> {
    let cached = own.file.cached().await;
    if cached.check_range(own.range.blocks).await { Ok(()) } else { Err(FileError::NotCached) }
}

async fn failures_of(tasks: Vec<Task<Result<(), FileError>>>) -> RangeErrors {
    let mut failures = Vec::new();
    for outcome in join_all(tasks).await {
        let outcome = outcome.unwrap_or_else(|panicked| Err(panicked.into()));
        failures.push(outcome.err().map(|error| error.to_string()));
    }
    failures
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_lasts_for_as_long_as_it_is_renewed() {
        let start = Instant::now();
        let mut table = ShareTable::default();
        assert!(matches!(table.renew(1, start), Err(ShareError::UnknownShare)), "only a plan begins a share");
        table.begin_or_renew(1, start, Hold::in_test).unwrap();
        table.begin_or_renew(2, start, Hold::in_test).unwrap();
        table.renew(1, start + SHARE_TIMEOUT).unwrap();
        assert_eq!(table.remove_expired(start + 2 * SHARE_TIMEOUT), 1);
        assert!(table.remove(1).is_ok());
        assert!(table.remove(2).is_err());
    }

    #[test]
    fn a_full_table_refuses_only_new_shares() {
        let now = Instant::now();
        let mut table = ShareTable::default();
        for warm_up in 0..MAX_SHARES as u64 {
            table.begin_or_renew(warm_up, now, Hold::in_test).unwrap();
        }
        assert!(matches!(table.begin_or_renew(u64::MAX, now, Hold::in_test), Err(ShareError::TooManyShares)));
        assert!(table.begin_or_renew(0, now, Hold::in_test).is_ok());
    }
}
