//! Fetches the rest of a tree that a loader is sampling, into free space, while the loader lasts.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::Reader;
use super::flight::{CachedObject, FetchOptions};
use super::sampler::Sampler;
use super::turns::Priority;
use crate::cache::{Admission, footprint};
use crate::clock::{Instant, Timestamp};
use crate::namespace::SourcePath;
use crate::paths;

/// Each file that the loader opens pays for this many times its size.
const PREFETCH_PER_BYTE_OPENED: i64 = 32;
const LOADER_GONE_AFTER: Duration = Duration::from_secs(2);
/// After the cache has refused a tree, it is left alone for this long.
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(30);
const MAX_TREES: usize = 16;

/// A loader's interest in a tree. Each open file of the tree holds a reference.
pub struct Interest {
    tree: SourcePath,
    credit_bytes: AtomicI64,
    last_open: Mutex<Instant>,
}

#[derive(Default)]
pub struct Datasets {
    sampler: Sampler,
    active: Vec<Arc<Interest>>,
}

impl Interest {
    fn has_ended(self: &Arc<Self>) -> bool {
        // The list of active trees and the prefetching task hold the other two.
        Arc::strong_count(self) <= 2 && self.last_open.lock().elapsed() > LOADER_GONE_AFTER
    }
}

fn cost(size: u64) -> i64 {
    footprint(size).min(1 << 50) as i64
}

impl Reader {
    pub(super) fn record_sample(
        self: &Arc<Self>,
        path: &SourcePath,
        size: u64,
        is_cold: bool,
    ) -> Option<Arc<Interest>> {
        let (now, earned) = (Instant::now(), cost(size) * PREFETCH_PER_BYTE_OPENED);
        let mut datasets = self.datasets.lock();
        let covers = |it: &&Arc<Interest>| {
            Arc::ptr_eq(&it.tree.source, &path.source) && paths::is_within(&path.relative, &it.tree.relative)
        };
        if let Some(interest) = datasets.active.iter().find(covers) {
            interest.credit_bytes.fetch_add(earned, Relaxed);
            *interest.last_open.lock() = now;
            return Some(interest.clone());
        }
        if !is_cold || datasets.active.len() >= MAX_TREES || self.cache.free_bytes() / 4 < footprint(size) {
            return None;
        }
        let tree = self.namespace.source_paths(datasets.sampler.observe(&path.in_mount(), now)?.trim_end_matches('/'));
        let [tree] = <[SourcePath; 1]>::try_from(tree).ok()?;
        let interest = Arc::new(Interest { tree, credit_bytes: (4 * earned).into(), last_open: Mutex::new(now) });
        datasets.active.push(interest.clone());
        let (reader, own) = (self.clone(), interest.clone());
        tokio::spawn(async move {
            tracing::info!(tree = own.tree.in_mount(), "prefetching a dataset");
            let was_taken = reader.prefetch_tree(&own).await;
            tracing::debug!(tree = own.tree.in_mount(), "prefetch has ended");
            if !was_taken {
                tokio::time::sleep(REST_AFTER_REFUSAL).await;
            }
            reader.datasets.lock().active.retain(|other| !Arc::ptr_eq(other, &own));
        });
        Some(interest)
    }

    /// False if it stopped because files were not being cached.
    async fn prefetch_tree(self: &Arc<Self>, interest: &Arc<Interest>) -> bool {
        let mut walk = self.namespace.walk(interest.tree.clone(), Timestamp::now());
        let (mut fetches, mut bytes_in_flight) = (JoinSet::<(bool, u64)>::new(), 0);
        while let Some((path, entry)) = walk.next().await {
            if interest.has_ended() {
                return true;
            }
            let Some(object) = entry.ok().and_then(|entry| entry.object(&path)) else { continue };
            let (size, entry) = (object.version.size, self.cache.entry(&object));
            if entry.missing_blocks() == 0 || !entry.is_cacheable() {
                continue;
            }
            let must_wait = |in_flight: usize, bytes: u64| {
                let lacks_room = bytes + footprint(size) > self.cache.free_bytes();
                in_flight >= self.turns.total || lacks_room || interest.credit_bytes.load(Relaxed) < cost(size)
            };
            while must_wait(fetches.len(), bytes_in_flight) {
                match tokio::time::timeout(Duration::from_millis(10), fetches.join_next()).await {
                    Ok(Some(Ok((true, bytes)))) => bytes_in_flight -= bytes,
                    Ok(Some(_)) => return false,
                    Ok(None) if footprint(size) > self.cache.free_bytes() => return false,
                    Ok(None) => tokio::time::sleep(Duration::from_millis(10)).await,
                    Err(_) => {}
                }
                if interest.has_ended() {
                    return true;
                }
            }
            interest.credit_bytes.fetch_sub(cost(size), Relaxed);
            bytes_in_flight += footprint(size);
            let (reader, file) = (self.clone(), CachedObject::new(object, entry));
            fetches.spawn(async move {
                let options = FetchOptions::new(Priority::Prefetch, Admission::Prefetch);
                // One unreadable object is no reason to give up on the rest.
                let _ = reader.fill(&file, 0..file.blocks(), &options, |_| true).await;
                (!file.bypassed.load(Relaxed), footprint(size))
            });
        }
        while !fetches.is_empty() && !interest.has_ended() {
            let _ = tokio::time::timeout(Duration::from_millis(100), fetches.join_next()).await;
        }
        true
    }
}
