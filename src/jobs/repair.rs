//! Finding damaged blocks and fetching them again, for `verify` and the scrub.

use std::sync::Arc;

use super::Jobs;
use crate::cache::{Admission, BlockIndex, EntryHandle, file_hash, runs_of};
use crate::ledger::{Transfer, TransferKind};
use crate::read::{CachedObject, FetchOptions, Priority};

/// Hashes blocks again, and returns those that fail. They are never served afterwards.
pub fn damaged_among(entry: &EntryHandle, blocks: &[BlockIndex], mut record_bytes: impl FnMut(u64)) -> Vec<BlockIndex> {
    blocks
        .iter()
        .copied()
        .filter(|&index| entry.read_block(index).inspect(|block| record_bytes(block.bytes().len() as u64)).is_none())
        .collect()
}

impl Jobs {
    /// Fetches blocks that were found damaged, and writes that in the ledger.
    pub(super) async fn repair(
        &self,
        file: &Arc<CachedObject>,
        path: String,
        blocks: &[BlockIndex],
        job: Option<String>,
    ) -> Result<(), String> {
        let mut transfer = Transfer {
            paths: vec![path],
            source: file.object.url(),
            destination: "cache".into(),
            ..Transfer::begin(TransferKind::Repair, job)
        };
        let mut trouble = None;
        for run in runs_of(blocks) {
            match self.reader.cache_range(file, run.clone(), &FetchOptions::new(Priority::Warm, Admission::Share)).await
            {
                Ok(true) => transfer.bytes += file.bytes_of(run.map(BlockIndex)),
                Ok(false) => trouble = Some(super::warm::NOT_TAKEN.to_owned()),
                Err(error) => {
                    trouble = Some(error.to_string());
                    break;
                }
            }
        }
        (transfer.files, transfer.digest) =
            (trouble.is_none().into(), file.entry.digests().map(|digests| file_hash(&digests).to_string()));
        self.ledger.record(transfer.unless(trouble.clone()));
        trouble.map_or(Ok(()), Err)
    }
}
