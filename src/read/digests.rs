//! The digests of a whole object: those on record, and for the rest, those of a fresh download.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::flight::{CachedObject, FetchOptions};
use super::{Reader, Result};
use crate::cache::{BlockIndex, Digest};
use crate::group::wire::{STRIPE_BLOCKS, by_stripe};

pub const RUN_BLOCKS: u64 = STRIPE_BLOCKS;
const PARALLEL_RUNS: usize = 16;

impl Reader {
    pub async fn digests(self: &Arc<Self>, file: &Arc<CachedObject>, options: &FetchOptions) -> Result<Vec<Digest>> {
        let of_run = |run: std::ops::Range<u64>| {
            let (reader, file, options) = (self.clone(), file.clone(), options.clone());
            tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
                if let Some(digests) = run.clone().map(|index| file.entry.digest(BlockIndex(index))).collect() {
                    options
                        .progress
                        .iter()
                        .for_each(|progress| progress.add(file.bytes_of(run.clone().map(BlockIndex))));
                    return Ok(digests);
                }
                let _room = reader.hashing.acquire_many((run.end - run.start) as u32).await;
                reader.fetch_run(&file, run.clone(), &options).await?;
                let mut digests = Vec::new();
                for index in run.map(BlockIndex) {
                    digests.push(match file.entry.digest(index) {
                        Some(digest) => digest,
                        None => reader.block(&file, index).await?.digest(file.object.version.size),
                    });
                }
                Ok(digests)
            }))
        };
        let runs = stream::iter(by_stripe(0..file.blocks())).map(of_run).buffered(PARALLEL_RUNS);
        runs.map(|joined| joined?).try_concat().await
    }
}
