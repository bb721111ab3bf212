//! Slowly hashes the whole cache again. It finds the damage that passthrough readers would not.

use std::sync::Arc;
use std::time::Duration;

use super::Jobs;
use super::repair::damaged_among;
use crate::catalog::{self, Batch, Table, TableId};
use crate::clock::Timestamp;
use crate::namespace::Kind;
use crate::runtime::{Blocking, legacy_blocking};
use crate::store::{ObjectVersion, RateLimit};

/// When the next pass is counted from, and how far a pass under way has got.
const PROGRESS: Table<(Timestamp, Option<u64>)> = Table::new(TableId::Settings);
const PROGRESS_KEY: &[u8] = b"scrub";
/// A small file costs a seek, whatever its size.
const LEAST_BYTES_PER_READ: u64 = 64 << 10;
const LOOK_AT_CLOCK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct ScrubSettings {
    pub every: Duration,
    pub bytes_per_second: u64,
}

impl Jobs {
    pub async fn scrub(self: Arc<Self>, settings: ScrubSettings) {
        let limit = RateLimit::new(Some(settings.bytes_per_second));
        let mut progress = self
            .journal
            .get(Blocking::assumed(), &PROGRESS, PROGRESS_KEY)
            .ok()
            .flatten()
            .unwrap_or((Timestamp::now(), None));
        loop {
            let _ = self.journal.write(Blocking::assumed(), Batch::default().put(&PROGRESS, PROGRESS_KEY, &progress));
            while progress.1.is_none() {
                tokio::time::sleep(LOOK_AT_CLOCK_EVERY).await;
                if progress.0.plus(settings.every) <= Timestamp::now() {
                    progress = (Timestamp::now(), Some(0));
                }
            }
            progress.1 = self.scrub_some(progress.1.unwrap_or(0), &limit).await.ok().flatten();
        }
    }

    /// Returns where to go on from.
    async fn scrub_some(&self, position: u64, limit: &RateLimit) -> catalog::Result<Option<u64>> {
        let files = self.cache.files_from(position)?;
        for (_, address, version) in &files {
            self.scrub_file(address, version, limit).await;
        }
        Ok(files.last().map(|(position, ..)| position + 1))
    }

    async fn scrub_file(&self, address: &str, version: &ObjectVersion, limit: &RateLimit) {
        // Held for a block at a time, so that it never keeps a file from eviction for long.
        let (entry, mut damaged) = (|| self.cache.entry_at(address.to_owned(), version), Vec::new());
        let blocks = entry().blocks_with_digests();
        for &index in &blocks {
            limit.take(LEAST_BYTES_PER_READ.max(index.len_in(version.size) as u64)).await;
            legacy_blocking(|| {
                let entry = entry();
                if entry.has(index) {
                    damaged.extend(damaged_among(&entry, &[index], |bytes| self.scrubbed_bytes.add(bytes)));
                }
            });
        }
        if !damaged.is_empty() {
            self.namespace.drop_pages(address);
            // A file that has gone takes its other blocks with it.
            damaged = blocks;
            damaged.retain(|&index| !entry().has(index));
        }
        if let Some(place) = self.namespace.paths_at(address).pop().filter(|_| !damaged.is_empty()) {
            let file = self.reader.cached_object(place.object(Kind::File, version.clone()));
            let _ = self.repair(&file, place.in_mount(), &damaged, Some("scrub".into())).await;
        }
    }
}
