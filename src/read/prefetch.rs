//! Dataset prefetch: fetching the rest of a tree that a loader is sampling, into free space, while the loader lasts.
//!
//! The list of trees is locked before the cache's accounts, and before a tree's time of its last open.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::fetcher::{FetchOptions, Fetcher};
use super::object::CachedObject;
use super::sampler::Sampler;
use super::scheduler::Priority;
use crate::cache::{Admission, footprint};
use crate::clock::{Instant, Timestamp};
use crate::namespace::{Namespace, SourcePath};
use crate::paths;
use crate::store::Object;
use crate::sync::Mutex;

/// Each file that the loader opens earns this many times its size.
const PREFETCH_PER_BYTE_OPENED: i64 = 32;
const LOADER_GONE_AFTER: Duration = Duration::from_secs(2);
/// After the cache has refused a tree, it is left alone for this long.
const REST_AFTER_REFUSAL: Duration = Duration::from_secs(30);
const LOOK_EVERY: Duration = Duration::from_millis(10);
const MAX_TREES: usize = 16;

/// A loader's interest in a tree. Each open file of the tree holds a reference.
pub struct Interest {
    tree: SourcePath,
    credit_bytes: AtomicI64,
    last_open: Mutex<Instant>,
}

impl Interest {
    fn has_ended(self: &Arc<Self>) -> bool {
        // The list of active trees and the prefetching task hold the other two.
        Arc::strong_count(self) <= 2 && self.last_open.lock().elapsed() > LOADER_GONE_AFTER
    }
}

#[derive(Default)]
struct Trees {
    sampler: Sampler,
    active: Vec<Arc<Interest>>,
}

#[derive(PartialEq)]
enum PrefetchEnd {
    /// The tree is done, or its loader has gone.
    Finished,
    /// Its files were not being cached.
    Refused,
}

struct Prefetched {
    footprint: u64,
    is_cached: bool,
}

/// Prefetches the datasets of one volume. It evicts nothing that this node owns, and fetches at most a fixed multiple
/// of what loaders have opened.
pub struct DatasetPrefetcher {
    fetcher: Arc<Fetcher>,
    namespace: Arc<Namespace>,
    trees: Mutex<Trees>,
}

fn cost(size: u64) -> i64 {
    footprint(size).min(1 << 50) as i64
}

impl DatasetPrefetcher {
    pub fn new(fetcher: Arc<Fetcher>, namespace: Arc<Namespace>) -> Arc<Self> {
        Arc::new(Self { fetcher, namespace, trees: Mutex::default() })
    }

    /// A reader has opened a file that was cold, or that had been prefetched. Returns the interest that this shows.
    pub fn record_open(self: &Arc<Self>, object: &Object, is_cold: bool) -> Option<Arc<Interest>> {
        let size = object.version.size;
        let now = Instant::now();
        let earned = cost(size) * PREFETCH_PER_BYTE_OPENED;
        let mut trees = self.trees.lock();
        if let Some(interest) =
            trees.active.iter().find(|interest| paths::is_within(&object.key, &interest.tree.relative))
        {
            interest.credit_bytes.fetch_add(earned, Relaxed);
            *interest.last_open.lock() = now;
            return Some(interest.clone());
        }
        if !is_cold || trees.active.len() >= MAX_TREES || self.fetcher.cache.free_bytes() / 4 < footprint(size) {
            return None;
        }
        let source = &self.namespace.source;
        let tree = source.path(trees.sampler.observe(&object.key, now)?.trim_end_matches('/'));
        let interest = Arc::new(Interest { tree, credit_bytes: (4 * earned).into(), last_open: Mutex::new(now) });
        trees.active.push(interest.clone());
        source.tasks.spawn(self.clone().run(interest.clone()));
        Some(interest)
    }

    async fn run(self: Arc<Self>, interest: Arc<Interest>) {
        tracing::info!(tree = interest.tree.in_mount(), "prefetching a dataset");
        let end = self.prefetch_tree(&interest).await;
        tracing::debug!(tree = interest.tree.in_mount(), "prefetch has ended");
        if end == PrefetchEnd::Refused {
            sleep(REST_AFTER_REFUSAL).await;
        }
        self.trees.lock().active.retain(|other| !Arc::ptr_eq(other, &interest));
    }

    async fn prefetch_tree(&self, interest: &Arc<Interest>) -> PrefetchEnd {
        let cache = &self.fetcher.cache;
        let mut walk = self.namespace.walk(interest.tree.clone(), Timestamp::now());
        let mut fetches = FuturesUnordered::new();
        let mut bytes_in_flight = 0;
        while let Some((path, entry)) = walk.next().await {
            if interest.has_ended() {
                return PrefetchEnd::Finished;
            }
            let Some(object) = entry.ok().and_then(|entry| entry.object(&path)) else { continue };
            let size = object.version.size;
            let file = CachedObject::for_work(object, &self.fetcher, &self.namespace).await;
            if file.entry.missing_blocks() == 0 || !file.entry.is_cacheable() {
                continue;
            }
            while fetches.len() >= self.fetcher.parallelism()
                || bytes_in_flight + footprint(size) > cache.free_bytes()
                || interest.credit_bytes.load(Relaxed) < cost(size)
            {
                match timeout(LOOK_EVERY, fetches.next()).await {
                    Ok(Some(Ok(Prefetched { footprint, is_cached: true }))) => bytes_in_flight -= footprint,
                    Ok(Some(_)) => return PrefetchEnd::Refused,
                    Ok(None) if footprint(size) > cache.free_bytes() => return PrefetchEnd::Refused,
                    Ok(None) => sleep(LOOK_EVERY).await,
                    Err(_) => {}
                }
                if interest.has_ended() {
                    return PrefetchEnd::Finished;
                }
            }
            interest.credit_bytes.fetch_sub(cost(size), Relaxed);
            bytes_in_flight += footprint(size);
            fetches.push(self.namespace.source.tasks.spawn_owned(prefetch_file(file)));
        }
        while !fetches.is_empty() && !interest.has_ended() {
            let _ = timeout(10 * LOOK_EVERY, fetches.next()).await;
        }
        PrefetchEnd::Finished
    }
}

async fn prefetch_file(file: Arc<CachedObject>) -> Prefetched {
    let options = FetchOptions::new(Priority::Prefetch, Admission::Prefetch);
    // One unreadable object is no reason to give up on the rest.
    let _ = file.fill(0..file.blocks(), &options, |_| true).await;
    Prefetched { footprint: footprint(file.size()), is_cached: !file.is_bypassed() }
}
