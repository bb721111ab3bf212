//! Sending a staged file: one PUT, or parts in parallel that survive a crash.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::{JoinSet, block_in_place};

use super::attempt::{Attempt, Setback};
use super::change::{Fingerprint, Published};
use super::files::stamp_of;
use super::{Lane, Writer, crash_point};
use crate::cache::{BLOCK_BYTES, Digest, StagedFile, StagedId, Stamp, blocks_of, read_range};
use crate::catalog::{Batch, Table, TableId};
use crate::clock::Timestamp;
use crate::store::{
    Attributes, MAX_OBJECT_BYTES, MAX_PARTS, ObjectVersion, Part, PartTag, StoreError, Target, UploadId,
};

const SMALLEST_PART_BYTES: u64 = 8 << 20;
const _: () = assert!(SMALLEST_PART_BYTES.is_multiple_of(BLOCK_BYTES));
pub const MEMORY_UNIT_BYTES: u64 = 64 << 10;

/// Both are keyed by a number that is the upload's own; a part's key goes on with its index.
const UPLOADS: Table<Unfinished> = Table::new(TableId::Uploads);
const PARTS: Table<(Fingerprint, PartTag)> = Table::new(TableId::Parts);

/// A multipart upload that has been neither completed nor aborted.
#[derive(Clone, Serialize, Deserialize)]
pub struct Unfinished {
    address: String,
    id: UploadId,
    file: StagedId,
    size: u64,
    attributes: Attributes,
}

pub type Uploads = HashMap<Vec<u8>, Unfinished>;

pub struct Uploaded {
    pub version: ObjectVersion,
    pub digests: Vec<Digest>,
    pub published: Published,
    /// Nothing could write to the file from before it was read.
    pub is_final: bool,
}

type Result<T> = std::result::Result<T, Setback>;

/// The size is known before the first part is sent, so no file outgrows the limit on parts.
fn part_bytes(size: u64) -> u64 {
    size.div_ceil(max_parts()).next_multiple_of(BLOCK_BYTES).max(SMALLEST_PART_BYTES)
}

/// A test lowers it, since reaching the real one takes 78 GiB.
fn max_parts() -> u64 {
    fail::fail_point!("two-parts", |_| 2);
    MAX_PARTS
}

fn read_and_hash(file: &File, range: Range<u64>, size: u64) -> Result<(Bytes, Vec<Digest>)> {
    block_in_place(|| {
        let bytes = read_range(file, range.clone())?;
        if bytes.len() as u64 != range.end - range.start {
            return Err(Setback::Outdated);
        }
        let blocks = blocks_of(&range).zip(bytes.chunks(BLOCK_BYTES as usize));
        let digests = blocks.map(|(index, block)| Digest::of(block, index, size)).collect();
        Ok((bytes, digests))
    })
}

fn hash_again(file: &File, size: u64) -> Result<Vec<Digest>> {
    let blocks = blocks_of(&(0..size)).map(|index| Ok(read_and_hash(file, index.bytes_in(size), size)?.1));
    blocks.collect::<Result<Vec<_>>>().map(|digests| digests.concat())
}

/// A staged file as it was when an attempt began.
struct Snapshot<'a> {
    attempt: &'a Attempt,
    staged: &'a StagedFile,
    file: Arc<File>,
    stamp: Stamp,
    is_final: bool,
}

impl Snapshot<'_> {
    fn check_still_wanted(&self) -> Result<bool> {
        let untouched = stamp_of(self.staged)? == self.stamp;
        let is_outdated = self.attempt.cancelled.load(SeqCst) || !(untouched || self.attempt.may_be_open);
        if is_outdated { Err(Setback::Outdated) } else { Ok(untouched) }
    }

    /// Only bytes that did not change while they were read may be published.
    fn check_unchanged(&self, digests: &[Digest]) -> Result<()> {
        let surely = self.check_still_wanted()? && self.is_final && !self.staged.may_change();
        if surely || hash_again(&self.file, self.stamp.size)? == digests { Ok(()) } else { Err(Setback::Changing) }
    }
}

impl Writer {
    async fn take_memory(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        let units = bytes.min(self.settings.memory_bytes) / MEMORY_UNIT_BYTES;
        self.memory.clone().acquire_many_owned(units as u32).await.ok()
    }

    pub(super) async fn upload(
        self: &Arc<Self>,
        lane: &Arc<Lane>,
        attempt: &Attempt,
        staged: &StagedFile,
        mut target: Target,
    ) -> Result<Uploaded> {
        let is_final = !staged.may_change();
        let file = Arc::new(staged.open(false)?);
        let metadata = file.metadata()?;
        let (stamp, size) = (Stamp::from(&metadata), metadata.len());
        if !attempt.may_be_open && !is_final && staged.has_writers() && Some(stamp) != attempt.whole_at {
            return Err(Setback::Outdated);
        }
        // A writer may have come and gone between the attempt's start and this stamp.
        if !attempt.may_be_open && lane.queue.lock().get(&attempt.key).is_none_or(|it| it.is_half_written()) {
            return Err(Setback::Outdated);
        }
        if size > MAX_OBJECT_BYTES {
            return Err(StoreError::Rejected("it is larger than 5 TiB, the largest object".into()).into());
        }
        target.metadata.attributes.mtime = Some(Timestamp::from(metadata.modified()?));
        let attributes = target.metadata.attributes;
        let describe = |digests: &[Digest]| Published { size, fingerprint: Fingerprint::of(digests), attributes };
        if let (Some(earlier), crate::store::Expect::Version(version)) = (attempt.published, &target.expect)
            && (earlier.size, earlier.attributes) == (size, attributes)
            && let digests = hash_again(&file, size)?
            && describe(&digests) == earlier
        {
            return Ok(Uploaded { version: version.clone(), digests, published: earlier, is_final });
        }
        let snapshot = Snapshot { attempt, staged, file, stamp, is_final };
        let (version, digests) = if size <= SMALLEST_PART_BYTES {
            let _memory = self.take_memory(size).await;
            let (bytes, digests) = read_and_hash(&snapshot.file, 0..size, size)?;
            snapshot.check_unchanged(&digests)?;
            (lane.source.store.put(&target, bytes).await?, digests)
        } else {
            self.upload_in_parts(lane, &snapshot, &target).await?
        };
        Ok(Uploaded { version, published: describe(&digests), digests, is_final })
    }

    async fn upload_in_parts(
        self: &Arc<Self>,
        lane: &Arc<Lane>,
        snapshot: &Snapshot<'_>,
        target: &Target,
    ) -> Result<(ObjectVersion, Vec<Digest>)> {
        let (store, size, attributes) = (&lane.source.store, snapshot.stamp.size, target.metadata.attributes);
        let (address, file) = (store.address(&target.key), snapshot.staged.id);
        let matches =
            |it: &Unfinished| (&it.address, it.file, it.size, it.attributes) == (&address, file, size, attributes);
        let resumed = self.uploads.lock().extract_if(|_, it| matches(it)).next();
        let is_resumed = resumed.is_some();
        let (number, upload) = match resumed {
            Some(resumed) => resumed,
            None => {
                let upload = Unfinished { id: store.begin_upload(target).await?, address, file, size, attributes };
                let number = fastrand::u64(..).to_be_bytes().to_vec();
                let _ = self
                    .journal
                    .write(Batch::default().put(&UPLOADS, &number, &upload))
                    .and_then(|()| self.journal.sync());
                (number, upload)
            }
        };
        crash_point("upload-begun");
        let outcome = async {
            let (tags, digests) = self.send_parts(lane, snapshot, &number, &upload.id).await?;
            snapshot.check_unchanged(&digests)?;
            crash_point("parts-sent");
            Ok((store.complete(target, &upload.id, &tags, size).await?, digests))
        };
        let outcome = outcome.await;
        match &outcome {
            Ok(_) => self.forget_upload(&number),
            Err(Setback::Store(StoreError::Unavailable(_))) => drop(self.uploads.lock().insert(number, upload)),
            Err(_) => self.abort_upload(lane, number, upload).await,
        }
        match outcome {
            // The store may have dropped the old upload, or hold other parts than were recorded.
            Err(Setback::Store(StoreError::Rejected(_))) if is_resumed => Err(Setback::Outdated),
            other => other,
        }
    }

    async fn send_parts(
        self: &Arc<Self>,
        lane: &Arc<Lane>,
        snapshot: &Snapshot<'_>,
        number: &[u8],
        id: &UploadId,
    ) -> Result<(Vec<PartTag>, Vec<Digest>)> {
        let (size, mut sending, mut sent) = (snapshot.stamp.size, JoinSet::new(), Vec::new());
        let joined =
            |outcome: std::result::Result<_, tokio::task::JoinError>| -> Result<(usize, PartTag, Vec<Digest>)> {
                outcome.map_err(StoreError::from)?
            };
        for (index, offset) in (0..size).step_by(part_bytes(size) as usize).enumerate() {
            let range = offset..size.min(offset + part_bytes(size));
            let memory = self.take_memory(range.end - range.start).await;
            snapshot.check_still_wanted()?;
            while let Some(outcome) = sending.try_join_next() {
                sent.push(joined(outcome)?);
            }
            let (writer, lane, file, id) = (self.clone(), lane.clone(), snapshot.file.clone(), id.clone());
            let (key, record_key) = (snapshot.attempt.key.clone(), [number, &(index as u32).to_be_bytes()].concat());
            sending.spawn(async move {
                let (_memory, (body, digests)) = (memory, read_and_hash(&file, range, size)?);
                let fingerprint = Fingerprint::of(&digests);
                match writer.journal.catalog.get(&PARTS, &record_key).ok().flatten() {
                    Some((recorded, tag)) if recorded == fingerprint => return Ok((index, tag, digests)),
                    Some(_) => drop(writer.journal.write(Batch::default().delete(&PARTS, &record_key))),
                    None => {}
                }
                let tag = lane.source.store.put_part(&key, &id, &Part { index, offset, body }).await?;
                let _ = writer.journal.write(Batch::default().put(&PARTS, &record_key, &(fingerprint, tag.clone())));
                crash_point("part-sent");
                Ok((index, tag, digests))
            });
        }
        while let Some(outcome) = sending.join_next().await {
            sent.push(joined(outcome)?);
        }
        sent.sort_by_key(|(index, ..)| *index);
        let (tags, digests): (_, Vec<_>) = sent.into_iter().map(|(_, tag, digests)| (tag, digests)).unzip();
        Ok((tags, digests.concat()))
    }

    fn forget_upload(&self, number: &[u8]) {
        let mut batch = Batch::default();
        for (key, _) in self.journal.catalog.rows(&PARTS, number).unwrap_or_default() {
            batch.delete(&PARTS, &key);
        }
        let _ = self.journal.write(batch.delete(&UPLOADS, number));
    }

    async fn abort_upload(&self, lane: &Lane, number: Vec<u8>, upload: Unfinished) {
        let store = &lane.source.store;
        match store.abort(&upload.address[store.address("").len()..], &upload.id).await {
            Err(StoreError::Unavailable(_)) => drop(self.uploads.lock().insert(number, upload)),
            _ => self.forget_upload(&number),
        }
    }

    pub(super) fn load_uploads(&self) -> super::Result<()> {
        self.uploads.lock().extend(self.journal.catalog.rows(&UPLOADS, b"")?);
        Ok(())
    }

    /// Aborts the uploads that no change can resume, so that their parts are not billed forever.
    pub(super) async fn abort_abandoned(&self, lane: &Lane) {
        let root = lane.source.store.address("");
        let abandoned: Vec<_> = {
            let queue = lane.queue.lock();
            let is_wanted = |key: &str, file| {
                queue.key_of(file).as_deref() == Some(key) && queue.get(key).is_some_and(|it| !it.is_held())
            };
            self.uploads
                .lock()
                .extract_if(|_, it| it.address.strip_prefix(&root).is_some_and(|key| !is_wanted(key, it.file)))
                .collect()
        };
        for (number, upload) in abandoned {
            self.abort_upload(lane, number, upload).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_up_to_the_largest_object_fits_in_the_part_limit() {
        let mut random = fastrand::Rng::with_seed(3);
        let edges = [SMALLEST_PART_BYTES * MAX_PARTS, SMALLEST_PART_BYTES * MAX_PARTS + 1, MAX_OBJECT_BYTES];
        for size in edges.into_iter().chain((0..10_000).map(|_| random.u64(1..=MAX_OBJECT_BYTES))) {
            let part = part_bytes(size);
            assert!(size.div_ceil(part) <= MAX_PARTS && part.is_multiple_of(BLOCK_BYTES) && part <= 5 << 30, "{size}");
        }
    }
}
