//! Reading on behalf of peers.

use std::ops::Range;
use std::sync::Arc;

use super::flight::{CachedObject, FetchOptions};
use super::turns::Priority;
use super::{Reader, Result};
use crate::cache::{Admission, BlockIndex, CacheKey, block_count};
use crate::group::BlockSink;
use crate::group::wire::Effort;
use crate::store::Object;

impl Reader {
    /// Sends blocks of one stripe, fetched first if `effort` allows.
    pub async fn serve(
        self: &Arc<Self>,
        object: Object,
        blocks: Range<u64>,
        effort: Effort,
        sink: BlockSink,
    ) -> Result<()> {
        let (key, size) = (CacheKey::of(&object), object.version.size);
        let is_new_use = || {
            let is_new = self.served.get(&key).is_none();
            if is_new && blocks != (0..block_count(size)) {
                self.served.insert(key, ());
            }
            is_new
        };
        let is_use = matches!(effort, Effort::Urgent | Effort::Background) && is_new_use();
        let entry = if is_use { self.cache.open_for_reader(&object).0 } else { self.cache.entry(&object) };
        let file = CachedObject::on_behalf(object, entry, true);
        let options = match effort {
            Effort::CachedOnly => None,
            Effort::Guess => Some(FetchOptions::new(Priority::Prefetch, Admission::Prefetch)),
            Effort::Background => Some(FetchOptions::new(Priority::Prefetch, Admission::Demand)),
            Effort::Urgent if blocks.end - blocks.start > 1 => {
                Some(FetchOptions::new(Priority::ReadAhead, Admission::Demand))
            }
            Effort::Urgent => Some(FetchOptions::new(Priority::Demand, Admission::Demand)),
        };
        if let Some(options) = &options {
            let is_hit = blocks.clone().all(|index| self.is_at_hand(&file, BlockIndex(index), Admission::Demand));
            self.count_hit(is_hit);
            if !is_hit && file.object.store.is_failing_now() {
                // The caller may still have its own way to the store.
                return Ok(());
            }
            if !is_hit {
                sink.record_miss().await;
                self.fetch_run(&file, blocks.clone(), options).await?;
            }
        }
        for index in blocks.map(BlockIndex) {
            let room = sink.room_for(index.len_in(size)).await;
            let (bytes, digest) = match file.entry.read_with_digest(index) {
                Some(on_disk) => on_disk,
                None if options.is_none() => break,
                None => self.block(&file, index).await.map(|block| (block.bytes().clone(), block.digest(size)))?,
            };
            sink.send(bytes, digest, room).await;
        }
        Ok(())
    }

    /// Copies blocks from their first owner.
    pub async fn replicate(self: &Arc<Self>, object: Object, blocks: Range<u64>) -> Result<()> {
        let file = self.cached_object(object);
        self.fetch_run(&file, blocks, &FetchOptions::new(Priority::Warm, Admission::Demand)).await
    }

    /// Drops whichever of the blocks are damaged here.
    pub fn recheck(&self, object: &Object, blocks: Range<u64>) {
        let entry = self.cache.entry(object);
        blocks.for_each(|index| drop(entry.read_block(BlockIndex(index))));
    }
}
