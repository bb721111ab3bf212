//! Reading on behalf of peers.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::error::Result;
use super::fetcher::{FetchOptions, Fetcher};
use super::object::{CachedObject, Requester};
use super::scheduler::Priority;
use crate::cache::{Admission, BlockIndex, CacheKey, block_count};
use crate::group::BlockSink;
use crate::group::wire::Effort;
use crate::namespace::Namespace;
use crate::runtime::{Blocking, Pool};
use crate::store::Object;

const ONE_USE_LASTS: Duration = Duration::from_secs(5);
const REMEMBERED_USES: u64 = 4096;

/// Serves the objects of one volume to the group. It does not ask who may read them: a peer has shown the group's
/// secret, and checks the rights of its own volumes itself.
pub struct BlockServer {
    fetcher: Arc<Fetcher>,
    namespace: Arc<Namespace>,
    /// Files that peers have just been reading, so that one pass over a file counts as one use.
    in_use: moka::sync::Cache<CacheKey, ()>,
}

/// How this node fetches the blocks that a peer asks for. `None` if it does not.
fn options_for(effort: Effort, blocks: &Range<u64>) -> Option<FetchOptions> {
    Some(match effort {
        Effort::CachedOnly | Effort::Relay => return None,
        Effort::Prefetch => FetchOptions::new(Priority::Prefetch, Admission::Prefetch),
        Effort::Background => FetchOptions::new(Priority::Prefetch, Admission::Demand),
        Effort::Urgent if blocks.end - blocks.start > 1 => FetchOptions::new(Priority::ReadAhead, Admission::Demand),
        Effort::Urgent => FetchOptions::new(Priority::Demand, Admission::Demand),
    })
}

impl BlockServer {
    pub(super) fn new(fetcher: Arc<Fetcher>, namespace: Arc<Namespace>) -> Self {
        let in_use = moka::sync::Cache::builder().max_capacity(REMEMBERED_USES).time_to_idle(ONE_USE_LASTS).build();
        Self { fetcher, namespace, in_use }
    }

    fn is_new_use(&self, object: &Object, blocks: &Range<u64>) -> bool {
        let key = CacheKey::of(object);
        let is_new = self.in_use.get(&key).is_none();
        if is_new && *blocks != (0..block_count(object.version.size)) {
            self.in_use.insert(key, ());
        }
        is_new
    }

    /// Sends blocks of one stripe, fetched first if `effort` allows.
    pub async fn serve(&self, object: Object, blocks: Range<u64>, effort: Effort, sink: BlockSink) -> Result<()> {
        let fetcher = &self.fetcher;
        let is_use = matches!(effort, Effort::Urgent | Effort::Background) && self.is_new_use(&object, &blocks);
        let entry = if is_use {
            fetcher.cache.open_for_reader(&object.address(), &object.version).await.entry
        } else {
            fetcher.cache.entry(&object).await
        };
        let file = CachedObject::new(object, entry, fetcher.clone(), self.namespace.clone(), Requester::Peer);
        let options = options_for(effort, &blocks);
        if let Some(options) = &options {
            let is_hit = blocks.clone().all(|index| fetcher.has_block(&file, BlockIndex(index), Admission::Demand));
            fetcher.stats().record_lookup(is_hit);
            if !is_hit && file.object.store.is_failing_now() {
                // The caller may still have its own way to the store.
                return Ok(());
            }
            if !is_hit {
                sink.record_miss().await;
                fetcher.fetch_run(&file, blocks.clone(), options).await?;
            }
        }
        for index in blocks.map(BlockIndex) {
            let relayed = if effort == Effort::Relay { fetcher.block_in_memory(&file, index).await } else { None };
            let memory = sink.reserve(index.len_in(file.size())).await;
            if let Some(block) = relayed {
                sink.send(block.bytes().clone(), block.digest(file.size()), memory).await;
                continue;
            }
            let (bytes, digest) = match Pool::Cache.run(|io| file.entry.read_with_digest(io, index)).await {
                Some(on_disk) => on_disk,
                None if options.is_none() => break,
                None => {
                    let block = fetcher.block(&file, index).await?;
                    (block.bytes().clone(), block.digest(file.size()))
                }
            };
            sink.send(bytes, digest, memory).await;
        }
        Ok(())
    }

    /// Copies blocks from their first owner.
    pub async fn replicate(&self, object: Object, blocks: Range<u64>) -> Result<()> {
        let entry = self.fetcher.cache.entry(&object).await;
        let file = CachedObject::new(object, entry, self.fetcher.clone(), self.namespace.clone(), Requester::ThisNode);
        file.fetch_run(blocks, FetchOptions::new(Priority::Warm, Admission::Demand)).await
    }

    /// Drops whichever of the blocks are damaged here.
    pub async fn recheck(&self, object: &Object, blocks: Range<u64>) {
        let entry = self.fetcher.cache.entry(object).await;
        let check = |io: &Blocking| {
            for index in blocks.map(BlockIndex) {
                entry.read_block(io, index);
            }
        };
        Pool::Cache.run(check).await;
    }
}
