//! Finding damaged blocks and fetching them again, for `verify` and the scrub.

use std::sync::Arc;

use super::error::FileError;
use crate::cache::{Admission, BlockIndex, EntryHandle, file_hash, runs_of};
use crate::counter::Counter;
use crate::ledger::{Ledger, Transfer, TransferKind};
use crate::read::{CachedObject, FetchOptions, Priority};
use crate::runtime::{Blocking, Pool};

/// Hashes blocks again, and returns those that fail. They are never served afterwards.
pub fn find_damaged(
    io: &Blocking,
    entry: &EntryHandle,
    blocks: &[BlockIndex],
    intact_bytes: &Counter,
) -> Vec<BlockIndex> {
    let mut damaged = Vec::new();
    for &index in blocks {
        match entry.read_block(io, index) {
            Some(block) => intact_bytes.add(block.bytes().len() as u64),
            None => damaged.push(index),
        }
    }
    damaged
}

/// Fetches blocks that were found damaged, and writes each repair in the ledger.
pub struct Repairer {
    ledger: Arc<Ledger>,
    training_job: Option<String>,
    user: Option<u32>,
}

impl Repairer {
    pub fn new(ledger: Arc<Ledger>, training_job: Option<String>, user: Option<u32>) -> Self {
        Self { ledger, training_job, user }
    }

    pub async fn repair(
        &self,
        cached: &Arc<CachedObject>,
        mount_path: String,
        blocks: &[BlockIndex],
    ) -> Result<(), FileError> {
        let mut transfer = Transfer {
            paths: vec![mount_path],
            source: cached.object.url(),
            destination: "cache".into(),
            user: self.user,
            ..Transfer::begin(TransferKind::Repair, self.training_job.clone())
        };
        let options = FetchOptions::new(Priority::Warm, Admission::Share);
        let mut outcome = Ok(());
        for run in runs_of(blocks) {
            match cached.cache_range(run.clone(), &options).await {
                Ok(true) => transfer.bytes += cached.bytes_of(run.map(BlockIndex)),
                Ok(false) => outcome = Err(FileError::NotAdmitted),
                Err(error) => {
                    outcome = Err(error.into());
                    break;
                }
            }
        }
        transfer.files = u64::from(outcome.is_ok());
        let reason = outcome.as_ref().err().map(FileError::to_string);
        let record = |io: &Blocking| {
            if cached.entry.may_be_read_by(cached.object.store.principal()) {
                transfer.digest = cached.entry.digests(io).map(|digests| file_hash(&digests).to_string());
            }
            self.ledger.record(io, transfer.unless(reason));
        };
        Pool::Background.run(record).await;
        outcome
    }
}
