//! Blocks from the store itself, held to whatever else is known about them: the store's own
//! checksum, or a snapshot's digests.

use std::collections::VecDeque;
use std::ops::Range;

use super::flight::{CachedObject, Flight, first_stretch};
use super::{Reader, Result};
use crate::cache::{Admission, BLOCK_BYTES, Block, BlockIndex};
use crate::group::wire::StripeRange;
use crate::runtime::legacy_blocking;
use crate::store::{Object, StoreError};

/// Up to this, no byte of a download is served before all of it has matched the store's checksum.
pub const HELD_BACK_BLOCKS: u64 = 4;
const TRIES_AT_A_CHECKSUM: u32 = 3;
/// S3's id for a version from before versions were kept.
const UNVERSIONED: &str = "null";

fn bytes_of(blocks: &Range<u64>, size: u64) -> Range<u64> {
    blocks.start * BLOCK_BYTES..size.min(blocks.end * BLOCK_BYTES)
}

fn land(file: &CachedObject, flights: &mut VecDeque<Flight>, block: Block, admission: Admission) {
    if let Some(flight) = flights.pop_front() {
        flight.land(file, block, admission);
    }
}

/// A block that has been downloaded, and is not on the disk yet.
struct Landing<'a> {
    file: &'a CachedObject,
    index: BlockIndex,
    is_last: bool,
}

impl<'a> Landing<'a> {
    fn begin(file: &'a CachedObject, index: BlockIndex) -> Self {
        let mut is_last = false;
        file.landing.send_modify(|landing| {
            landing.push(index);
            is_last = !file.entry.has(index) && file.entry.lacks_only(landing);
        });
        Self { file, index, is_last }
    }

    async fn others_have_landed(&self) {
        let _ = self.file.landing.subscribe().wait_for(|landing| landing.first() == Some(&self.index)).await;
    }
}

impl Drop for Landing<'_> {
    fn drop(&mut self) {
        self.file.landing.send_modify(|landing| landing.retain(|&other| other != self.index));
    }
}

fn mismatch(name: &str) -> StoreError {
    StoreError::Rejected(format!("its bytes do not match the store's own {name} checksum (see --store-checksums)"))
}

impl Reader {
    pub(super) async fn get_from_store(
        &self,
        file: &CachedObject,
        flights: &mut VecDeque<Flight>,
        admission: Admission,
    ) -> Result<()> {
        let size = file.object.version.size;
        while let Some(blocks) = first_stretch(flights) {
            if let Some(fault) = file.fault.get() {
                return Err(fault.clone());
            }
            let proof = self
                .namespace
                .sources
                .iter()
                .find_map(|source| source.snapshot.as_ref())
                .map(|snapshot| snapshot.proof(&file.object.key, &file.object.version, BlockIndex(0)));
            match proof.transpose().map_err(|error| StoreError::Rejected(error.to_string()))?.flatten() {
                Some(proof) => self.get_as_recorded(file, flights, proof.version_id.as_deref(), admission).await?,
                None if self.checks_store_checksums
                    && blocks == (0..file.blocks())
                    && blocks.end <= HELD_BACK_BLOCKS =>
                {
                    self.get_whole(&file.object)
                        .await?
                        .into_iter()
                        .for_each(|block| land(file, flights, block, admission));
                }
                None => {
                    let mut download = file.object.download(bytes_of(&blocks, size));
                    let mut is_checked = false;
                    for index in blocks.clone().map(BlockIndex) {
                        let block = Block::from_store(index, download.read(index.len_in(size)).await?);
                        // Held back, so that reading all of a bad object cannot succeed.
                        let landing = Landing::begin(file, index);
                        is_checked = landing.is_last;
                        if is_checked {
                            landing.others_have_landed().await;
                            self.check_whole_object(file, Some(&block)).await?;
                        }
                        land(file, flights, block, admission);
                    }
                    // A job and a reader may have landed the last two blocks at once.
                    if !is_checked && file.entry.missing_blocks() == 0 {
                        self.check_whole_object(file, None).await?;
                    }
                }
            }
            if let Some(group) = self.group.as_ref().filter(|group| group.settings.replicas > 1) {
                group.replicate(&StripeRange::of(&file.object, blocks));
            }
        }
        Ok(())
    }

    async fn get_whole(&self, object: &Object) -> Result<Vec<Block>> {
        let (size, mut tries) = (object.version.size, 0);
        loop {
            let (mut download, mut blocks) = (object.download(0..size).with_checksum(), Vec::new());
            for index in crate::cache::blocks_of(&(0..size)) {
                blocks.push(Block::from_store(index, download.read(index.len_in(size)).await?));
            }
            let Some(mut checksum) = download.checksum else { return Ok(blocks) };
            blocks.iter().for_each(|block| checksum.update(block.bytes()));
            let name = checksum.name;
            if checksum.matches() {
                return Ok(blocks);
            }
            self.stats.checksum_mismatches.add(1);
            tries += 1;
            if tries == TRIES_AT_A_CHECKSUM {
                return Err(mismatch(name));
            }
        }
    }

    /// A checksum covers a whole object, so a large one can be checked only when its last block is in.
    async fn check_whole_object(&self, file: &CachedObject, last: Option<&Block>) -> Result<()> {
        if !self.checks_store_checksums {
            return Ok(());
        }
        let offered =
            file.object.checksum().await.inspect_err(
                |error| tracing::warn!(object = file.object.url(), %error, "cannot get the store's checksum"),
            );
        let Ok(Some(mut checksum)) = offered else { return Ok(()) };
        let (_turn, name) = (self.checkers.acquire().await, checksum.name);
        let sum_up = || {
            for index in (0..file.blocks()).map(BlockIndex) {
                let held_back = last.filter(|block| block.index() == index).map(|block| block.bytes().clone());
                checksum.update(&held_back.or_else(|| Some(file.entry.read_with_digest(index)?.0))?);
            }
            Some(checksum.matches())
        };
        if legacy_blocking(sum_up) != Some(false) {
            return Ok(());
        }
        tracing::error!(object = file.object.url(), "{}; parts of it may have been read", mismatch(name));
        self.stats.checksum_mismatches.add(1);
        let fault = file.fault.get_or_init(|| mismatch(name)).clone();
        file.entry.discard();
        self.namespace.drop_pages(&file.object.address());
        Err(fault)
    }

    /// Any object will do whose bytes are the snapshot's: the same one, its old version, or a copy.
    async fn get_as_recorded(
        &self,
        file: &CachedObject,
        flights: &mut VecDeque<Flight>,
        version_id: Option<&str>,
        admission: Admission,
    ) -> Result<()> {
        let Object { store, key, version } = &file.object;
        let mut outcome = self.get_demanded(file, flights, &file.object, None, admission).await;
        // Credentials that may not list get a denial for a key that has gone.
        if matches!(
            (&outcome, version_id),
            (Err(StoreError::Changed | StoreError::NotFound), _) | (Err(StoreError::Denied(_)), Some(_))
        ) {
            outcome = self.get_demanded(file, flights, &file.object, version_id.or(Some(UNVERSIONED)), admission).await;
            if outcome.as_ref().is_err_and(|error| !matches!(error, StoreError::Unavailable(_))) {
                outcome = match store.head(key).await {
                    Ok(head) if head.version.size == version.size => {
                        self.get_demanded(
                            file,
                            flights,
                            &Object { version: head.version, ..file.object.clone() },
                            None,
                            admission,
                        )
                        .await
                    }
                    other => other.and(Err(StoreError::Changed)),
                };
            }
        }
        outcome.map_err(|error| match error {
            StoreError::Changed | StoreError::NotFound => {
                self.stats.snapshot_mismatches.add(1);
                StoreError::Rejected(
                    "it has changed or gone since the snapshot, and the store no longer gives the recorded bytes"
                        .into(),
                )
            }
            other => other,
        })
    }

    async fn get_demanded(
        &self,
        file: &CachedObject,
        flights: &mut VecDeque<Flight>,
        from: &Object,
        version_id: Option<&str>,
        admission: Admission,
    ) -> Result<()> {
        let (Some(blocks), size) = (first_stretch(flights), from.version.size) else { return Ok(()) };
        let mut download = from.download(bytes_of(&blocks, size)).of_version(version_id);
        for index in blocks.map(BlockIndex) {
            let demanded =
                file.entry.expected_digest(index).map_err(|error| StoreError::Rejected(error.to_string()))?;
            let bytes = download.read(index.len_in(size)).await?;
            land(
                file,
                flights,
                demanded.and_then(|digest| Block::check(index, bytes, size, digest)).ok_or(StoreError::Changed)?,
                admission,
            );
        }
        Ok(())
    }
}
