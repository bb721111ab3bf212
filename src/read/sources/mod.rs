//! Where blocks come from: the store, a peer, or the store as a snapshot recorded it.

mod checksum;
mod peer;
mod snapshot;
mod store;

use std::collections::VecDeque;
use std::ops::Range;

pub use checksum::ObjectChecksum;
pub use peer::PeerSource;
pub use snapshot::SnapshotSource;
pub use store::{HELD_BACK_BLOCKS, PendingCommits, StoreSource};

use super::error::ReadError;
use super::fetcher::FetchOptions;
use super::in_flight::InFlightFetch;
use super::object::CachedObject;
use crate::cache::{BLOCK_BYTES, Block, Pages};

/// One place to get blocks from.
pub trait BlockSource {
    type Error;

    /// Commits the blocks of `batch.next_run()` in order, and may go on to later runs. It owes only blocks of the very
    /// version that the batch is for, checked as far as this source can check them. After an error the blocks that are
    /// left stay in the batch, for the next source to try.
    fn fetch(&self, batch: &mut FetchBatch<'_>) -> impl Future<Output = Result<(), Self::Error>> + Send;
}

/// The blocks of one object that one caller has undertaken to fetch, in order.
pub struct FetchBatch<'a> {
    pub file: &'a CachedObject,
    fetches: VecDeque<InFlightFetch>,
    options: &'a FetchOptions,
}

impl<'a> FetchBatch<'a> {
    pub fn new(file: &'a CachedObject, fetches: Vec<InFlightFetch>, options: &'a FetchOptions) -> Self {
        Self { file, fetches: fetches.into(), options }
    }

    /// The adjacent blocks at the front, which make one request. `None` when all have been committed.
    pub fn next_run(&self) -> Option<Range<u64>> {
        let first = self.fetches.front()?.index.0;
        let adjacent = self.fetches.iter().zip(first..).take_while(|(fetch, index)| fetch.index.0 == *index);
        Some(first..first + adjacent.count() as u64)
    }

    pub fn missing_bytes(&self) -> u64 {
        self.file.bytes_of(self.fetches.iter().map(|fetch| fetch.index))
    }

    /// Gives the first block of the batch to those who wait for it, and then stores it.
    pub async fn commit(&mut self, block: Block) {
        if let Some(fetch) = self.fetches.pop_front() {
            // Before it is published, so that the read which takes it finds it there, and frees it.
            let is_kept = self.options.keeps_until_read && self.file.keep_until_read(&block);
            fetch.publish(block.clone());
            let pages = if is_kept { Pages::Spare } else { Pages::Wanted };
            self.file.store_block(block, self.options.admission, pages).await;
        }
    }

    pub fn fail(self, error: &ReadError) {
        for fetch in self.fetches {
            fetch.fail(error);
        }
    }
}

fn byte_range(blocks: &Range<u64>, size: u64) -> Range<u64> {
    blocks.start * BLOCK_BYTES..size.min(blocks.end * BLOCK_BYTES)
}
