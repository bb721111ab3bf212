//! The scrub slowly hashes the whole cache again. It finds the damage that passthrough readers would not.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::repair::{Repairer, find_damaged};
use crate::cache::{BlockIndex, Cache, EntryHandle, ListedEntry};
use crate::catalog::{Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::counter::Counter;
use crate::namespace::Kind;
use crate::runtime::{Blocking, Pool};
use crate::store::{ObjectVersion, RateLimit};
use crate::volume::{VolumePath, Volumes};

const PROGRESS: Table<ScrubProgress> = Table::new(TableId::Settings);
const PROGRESS_KEY: &[u8] = b"scrub";
/// What the ledger shows as the training job of the scrub's repairs.
const NAME_IN_LEDGER: &str = "scrub";
/// A small file costs a seek, whatever its size.
const LEAST_BYTES_PER_READ: u64 = 64 << 10;
const LOOK_AT_CLOCK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct ScrubSettings {
    pub every: Duration,
    pub bytes_per_second: u64,
}

/// This is in the journal, so that a remount neither restarts a pass nor puts off the next.
#[derive(Serialize, Deserialize)]
struct ScrubProgress {
    /// The next pass is due one period after this.
    last_start: Timestamp,
    /// How far a pass has got among the cache's files, if one is under way.
    position: Option<u64>,
}

/// It holds a file's entry for one block at a time, so that it never keeps the file from eviction for long.
pub struct Scrubber {
    volumes: Arc<Volumes>,
    cache: Arc<Cache>,
    repairer: Repairer,
    journal: Arc<Catalog>,
    scrubbed_bytes: Counter,
}

impl Scrubber {
    pub fn new(volumes: Arc<Volumes>, journal: Arc<Catalog>) -> Self {
        let cache = volumes.node().cache.clone();
        let repairer = Repairer::new(volumes.node().ledger.clone(), Some(NAME_IN_LEDGER.into()), None);
        Self { volumes, cache, repairer, journal, scrubbed_bytes: Counter::default() }
    }

    /// What it has found intact since the mount.
    pub fn scrubbed_bytes(&self) -> u64 {
        self.scrubbed_bytes.get()
    }

    /// Runs until it is dropped.
    pub async fn run(&self, settings: ScrubSettings) {
        let limit = RateLimit::new(Some(settings.bytes_per_second));
        let saved = Pool::Background.run(|io| self.journal.get(io, &PROGRESS, PROGRESS_KEY)).await;
        let mut progress =
            saved.ok().flatten().unwrap_or(ScrubProgress { last_start: Timestamp::now(), position: None });
        loop {
            Pool::Background.run(|io| self.save(io, &progress)).await;
            if progress.position.is_none() {
                wait_until(progress.last_start.plus(settings.every)).await;
                progress.last_start = Timestamp::now();
            }
            progress.position = self.scrub_some(progress.position.unwrap_or(0), &limit).await;
        }
    }

    /// If this fails, the next mount only hashes some files once more.
    fn save(&self, io: &Blocking, progress: &ScrubProgress) {
        let _ = self.journal.write(io, Batch::default().put(&PROGRESS, PROGRESS_KEY, progress));
    }

    /// Returns where to go on from. The pass ends after the last file, or if the index cannot be read.
    async fn scrub_some(&self, from: u64, limit: &RateLimit) -> Option<u64> {
        let files = Pool::Background.run(|io| self.cache.files_from(io, from)).await.unwrap_or_default();
        let mut next = None;
        for ListedEntry { position, address, version } in files {
            self.scrub_file(&address, &version, limit).await;
            next = Some(position + 1);
        }
        next
    }

    async fn scrub_file(&self, address: &str, version: &ObjectVersion, limit: &RateLimit) {
        let mut blocks = Pool::Background.run(|io| self.entry(io, address, version).blocks_with_digests(io)).await;
        let mut is_damaged = false;
        for &index in &blocks {
            limit.take(LEAST_BYTES_PER_READ.max(index.len_in(version.size) as u64)).await;
            is_damaged |= Pool::Background.run(|io| self.is_damaged(io, address, version, index)).await;
        }
        if !is_damaged {
            return;
        }
        self.volumes.drop_pages(address).await;
        let keep_missing_blocks = |io: &Blocking| {
            // A file that has gone takes its other blocks with it.
            let entry = self.entry(io, address, version);
            blocks.retain(|&index| !entry.has(index));
        };
        Pool::Background.run(keep_missing_blocks).await;
        if !blocks.is_empty()
            && let Some(VolumePath { volume, path }) = self.volumes.paths_at(address).pop()
        {
            let cached = volume.reader.cached_object(path.object(Kind::File, version.clone())).await;
            // The ledger has the outcome, and the next reader fetches what is still missing.
            let _ = self.repairer.repair(&cached, path.in_mount(), &blocks).await;
        }
    }

    /// A block that has been evicted meanwhile is not damaged.
    fn is_damaged(&self, io: &Blocking, address: &str, version: &ObjectVersion, index: BlockIndex) -> bool {
        let entry = self.entry(io, address, version);
        entry.has(index) && !find_damaged(io, &entry, &[index], &self.scrubbed_bytes).is_empty()
    }

    fn entry(&self, io: &Blocking, address: &str, version: &ObjectVersion) -> EntryHandle {
        self.cache.entry_at(io, address, version)
    }
}

/// The wall clock may jump, so this keeps looking at it. It always sleeps once, so passes cannot become a busy loop.
async fn wait_until(due: Timestamp) {
    loop {
        tokio::time::sleep(LOOK_AT_CLOCK_EVERY).await;
        if due <= Timestamp::now() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_progress_row_keeps_its_released_bytes() {
        let progress = ScrubProgress { last_start: Timestamp(3), position: Some(9) };
        assert_eq!(postcard::to_stdvec(&progress).unwrap(), [6, 1, 9]);
    }
}
