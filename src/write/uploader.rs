//! Sends a staged file: in one PUT, or in parts in parallel that survive a crash.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;

use super::journal::records::{PARTS, PartRecord, UPLOADS, UploadRecord};
use super::queue::{Attempt, AttemptError, ChangeState, Finality, Fingerprint, Published};
use super::shared_queue::SharedQueue;
use crate::cache::{BLOCK_BYTES, Digest, Stamp, blocks_of, read_range};
use crate::catalog::{self, Batch};
use crate::clock::Timestamp;
use crate::staging::{StagedFile, StagedId, stamp_of_open};
use crate::sync::Mutex;

use crate::runtime::{Blocking, Pool, TaskError, crash_point};
use crate::store::{
    Attributes, Labels, ObjectVersion, Part, PartTag, Precondition, PutTarget, SizeLimits, Store, StoreError, UploadId,
    UploadPermit, Urgency,
};

const SMALLEST_PART_BYTES: u64 = 8 << 20;
const _: () = assert!(SMALLEST_PART_BYTES.is_multiple_of(BLOCK_BYTES));
/// A body this small costs a batch next to nothing, and so never waits for one. The simulation's
/// files are all tiny.
const NEGLIGIBLE_BYTES: u64 = if cfg!(test) { 64 } else { 64 << 10 };
pub const CUT_BY_FULL_DISK: &str = "the staging disk was full while it was being written";

type Result<T> = std::result::Result<T, AttemptError>;

/// What the queue says to an attempt while it runs.
#[derive(Clone, Copy)]
pub struct Control {
    /// Whose share of the uplink it takes.
    user: u32,
    pub urgency: Urgency,
    pub is_cancelled: bool,
}

impl Control {
    pub fn of(attempt: &Attempt) -> Self {
        // A log is in no batch, and must not wait for the end of all of them.
        let least = if attempt.file.is_log { Urgency::First } else { Urgency::Background };
        Self { user: attempt.change.owner.uid, urgency: attempt.change.urgency.min(least), is_cancelled: false }
    }

    /// Waits for a turn on the uplink, moving up if the attempt becomes more urgent meanwhile.
    pub async fn permit(control: &mut watch::Receiver<Self>, store: &Store, bytes: u64) -> Result<UploadPermit> {
        loop {
            let Self { user, urgency, is_cancelled } = *control.borrow_and_update();
            if is_cancelled {
                return Err(AttemptError::Outdated);
            }
            let urgency = if bytes <= NEGLIGIBLE_BYTES { urgency.min(Urgency::First) } else { urgency };
            tokio::select! {
                biased;
                Ok(()) = control.changed() => {}
                permit = store.upload_permit_for(user, bytes, urgency) => return Ok(permit),
            }
        }
    }
}

pub struct Uploaded {
    pub file: Arc<StagedFile>,
    pub version: ObjectVersion,
    pub digests: Vec<Digest>,
    pub published: Published,
    pub finality: Finality,
    /// The staged file's ctime.
    pub changed: Timestamp,
}

/// The size is known before the first part is sent, so no file outgrows the limit on parts.
fn part_bytes(size: u64, limits: SizeLimits) -> u64 {
    size.div_ceil(max_parts(limits)).next_multiple_of(BLOCK_BYTES).max(SMALLEST_PART_BYTES)
}

/// A test lowers it, since reaching the real one takes 78 GiB.
fn max_parts(limits: SizeLimits) -> u64 {
    fail::fail_point!("two-parts", |_| 2);
    limits.parts
}

fn read_and_hash(io: &Blocking, file: &File, range: Range<u64>, size: u64) -> Result<(Bytes, Vec<Digest>)> {
    let bytes = read_range(io, file, range.clone())?;
    if bytes.len() as u64 != range.end - range.start {
        return Err(AttemptError::Outdated);
    }
    let blocks = blocks_of(&range).zip(bytes.chunks(BLOCK_BYTES as usize));
    let digests = blocks.map(|(index, block)| Digest::of(block, index, size)).collect();
    Ok((bytes, digests))
}

/// A staged file as it was when an attempt began.
pub struct Snapshot {
    staged: Arc<StagedFile>,
    file: Arc<File>,
    stamp: Stamp,
    finality: Finality,
    /// A log, or a file whose writer asked for it: it may be published while it is being written.
    may_be_open: bool,
    control: watch::Receiver<Control>,
    pub attributes: Attributes,
    /// Where the file had an object before it was renamed.
    pub former_key: Option<String>,
}

impl Snapshot {
    pub fn take(
        io: &Blocking,
        queue: &SharedQueue,
        attempt: &Attempt,
        control: watch::Receiver<Control>,
    ) -> Result<Self> {
        let staged = attempt.change.file().and_then(|file| queue.staged_file(file));
        let staged = staged.ok_or(std::io::Error::from(std::io::ErrorKind::NotFound))?;
        let finality = match staged.has_writers() {
            true => Finality::InUse,
            false if staged.is_mapped(io) => Finality::Mapped,
            false => Finality::Final,
        };
        let file = Arc::new(staged.open(io, false)?);
        let metadata = file.metadata()?;
        let stamp = Stamp::from(&metadata);
        // Asked after the stamp is taken, since a writer may have come since the attempt's start.
        let may_be_open = queue.read(|table| match table.file(staged.id) {
            Some(state) if state.is_half_written_at(stamp) => Err(AttemptError::HalfWritten),
            Some(state) if table[attempt.id].state == ChangeState::Running && state.damage.is_none() => {
                Ok(state.is_open && state.may_go_while_open())
            }
            _ => Err(AttemptError::Outdated),
        })?;
        let largest = queue.source.store.size_limits().object_bytes;
        if stamp.size > largest {
            let reason = format!("it is larger than {}, the store's largest object", bytesize::ByteSize(largest));
            return Err(StoreError::Rejected(reason.into()).into());
        }
        let mtime = Some(Timestamp::from(metadata.modified()?));
        let attributes = Attributes { mtime, ..attempt.change.attributes.unwrap_or_default() };
        let former_key = queue.former_keys().get(io, staged.id);
        Ok(Self { staged, file, stamp, finality, may_be_open, control, attributes, former_key })
    }

    pub fn size(&self) -> u64 {
        self.stamp.size
    }

    /// Whether nothing can write to the file.
    pub fn is_final(&self) -> bool {
        self.finality == Finality::Final
    }

    pub fn is_untouched(&self) -> bool {
        stamp_of_open(&self.file).is_ok_and(|stamp| stamp == self.stamp)
    }

    /// Those of an object's labels that are still right once it has these bytes.
    pub async fn fitting(&self, labels: Labels, replaced: &Precondition) -> Result<Labels> {
        if labels == Labels::default() {
            return Ok(labels);
        }
        let start = Pool::Staging.run(|io| read_range(io, &self.file, 0..Labels::START_BYTES.min(self.size()))).await?;
        let is_size_unchanged = matches!(replaced, Precondition::Version(version) if version.size == self.size());
        Ok(labels.for_new_bytes(&start, is_size_unchanged))
    }

    pub async fn digests(&self) -> Result<Vec<Digest>> {
        Pool::Staging.run(|io| self.digests_blocking(io)).await
    }

    fn digests_blocking(&self, io: &Blocking) -> Result<Vec<Digest>> {
        let size = self.size();
        let mut digests = Vec::new();
        for index in blocks_of(&(0..size)) {
            digests.extend(read_and_hash(io, &self.file, index.bytes_in(size), size)?.1);
        }
        Ok(digests)
    }

    pub fn stored_as(&self, version: ObjectVersion, digests: Vec<Digest>) -> Uploaded {
        let published = Published {
            file: self.staged.id,
            size: self.size(),
            fingerprint: Fingerprint::of(&digests),
            attributes: self.attributes,
        };
        Uploaded {
            file: self.staged.clone(),
            version,
            digests,
            published,
            finality: self.finality,
            changed: self.stamp.changed,
        }
    }

    fn check_still_wanted(&self) -> Result<()> {
        if self.staged.may_be_cut.load(SeqCst) {
            return Err(AttemptError::Damaged(CUT_BY_FULL_DISK.into()));
        }
        let is_wanted =
            !self.control.borrow().is_cancelled && (self.may_be_open || stamp_of_open(&self.file)? == self.stamp);
        if is_wanted { Ok(()) } else { Err(AttemptError::Outdated) }
    }

    /// Only bytes that did not change while they were read may be published.
    pub async fn check_unchanged(&self, digests: &[Digest]) -> Result<()> {
        Pool::Staging.run(|io| self.check_unchanged_blocking(io, digests)).await
    }

    fn check_unchanged_blocking(&self, io: &Blocking, digests: &[Digest]) -> Result<()> {
        self.check_still_wanted()?;
        let surely = self.finality == Finality::Final && self.is_untouched() && !self.staged.may_change(io);
        if surely || self.digests_blocking(io)? == digests { Ok(()) } else { Err(AttemptError::Changing) }
    }
}

/// A multipart upload's key in the journal.
type UploadNumber = Vec<u8>;

pub struct Uploader {
    queue: Arc<SharedQueue>,
    /// The multipart uploads that no attempt is working on. Its lock may be taken under the queue's.
    unfinished: Mutex<BTreeMap<UploadNumber, UploadRecord>>,
}

impl Uploader {
    pub fn load(io: &Blocking, queue: Arc<SharedQueue>) -> catalog::Result<Self> {
        let root = queue.source.store.address("");
        let mut uploads = queue.services.journal.catalog.rows(io, &UPLOADS, b"")?;
        uploads.retain(|(_, upload)| upload.address.starts_with(&root));
        Ok(Self { queue, unfinished: Mutex::new(uploads.into_iter().collect()) })
    }

    pub async fn upload(&self, snapshot: &Snapshot, target: &PutTarget) -> Result<Uploaded> {
        let store = &self.queue.source.store;
        let size = snapshot.size();
        if size > SMALLEST_PART_BYTES {
            return self.upload_in_parts(snapshot, target).await;
        }
        let permit = Control::permit(&mut snapshot.control.clone(), store, size).await?;
        let read = |io: &Blocking| {
            let (bytes, digests) = read_and_hash(io, &snapshot.file, 0..size, size)?;
            snapshot.check_unchanged_blocking(io, &digests)?;
            Result::Ok((bytes, digests))
        };
        let (bytes, digests) = Pool::Staging.run(read).await?;
        Ok(snapshot.stored_as(store.put(target, bytes, &permit).await?, digests))
    }

    async fn upload_in_parts(&self, snapshot: &Snapshot, target: &PutTarget) -> Result<Uploaded> {
        let store = &self.queue.source.store;
        let journal = &self.queue.services.journal;
        let wanted = UploadRecord {
            address: store.address(&target.key),
            upload_id: String::new(),
            file: snapshot.staged.id.0,
            size: snapshot.size(),
            attributes: snapshot.attributes.into(),
        };
        let matches = |record: &UploadRecord| UploadRecord { upload_id: String::new(), ..record.clone() } == wanted;
        let resumed = self.unfinished.lock().extract_if(.., |_, record| matches(record)).next();
        let is_resumed = resumed.is_some();
        let (number, upload) = match resumed {
            Some(resumed) => resumed,
            None => {
                let upload = UploadRecord { upload_id: store.begin_upload(target).await?.0, ..wanted };
                let number = fastrand::u64(..).to_be_bytes().to_vec();
                // Without the record, only the bucket's lifecycle rule can clear up after a crash.
                let record = |io: &Blocking| {
                    journal.write(io, Batch::default().put(&UPLOADS, &number, &upload))?;
                    journal.sync(io)
                };
                let _ = Pool::Staging.run(record).await;
                (number, upload)
            }
        };
        crash_point("upload-begun");
        let id = UploadId(upload.upload_id.clone());
        let outcome = async {
            let (tags, digests) = self.send_parts(snapshot, target, &number, &id).await?;
            snapshot.check_unchanged(&digests).await?;
            crash_point("parts-sent");
            Ok(snapshot.stored_as(store.complete(target, &id, &tags, snapshot.size()).await?, digests))
        };
        let outcome = outcome.await;
        match &outcome {
            Ok(_) => Pool::Staging.run(|io| self.forget(io, &number)).await,
            Err(AttemptError::Store(StoreError::Unavailable(_))) => {
                self.unfinished.lock().insert(number, upload);
            }
            Err(_) => self.abort(number, upload).await,
        }
        match outcome {
            // The store may have dropped the old upload, or hold other parts than were recorded.
            Err(AttemptError::Store(StoreError::Rejected(_))) if is_resumed => Err(AttemptError::Outdated),
            other => other,
        }
    }

    async fn send_parts(
        &self,
        snapshot: &Snapshot,
        target: &PutTarget,
        number: &[u8],
        upload: &UploadId,
    ) -> Result<(Vec<PartTag>, Vec<Digest>)> {
        let size = snapshot.size();
        let mut control = snapshot.control.clone();
        let mut sending = FuturesUnordered::new();
        let mut sent = BTreeMap::new();
        let mut collect = |outcome: std::result::Result<Result<SentPart>, TaskError>| {
            let part = match outcome {
                Ok(part) => part?,
                Err(TaskError::Panicked(panicked)) => return Err(StoreError::from(panicked).into()),
                // The parts that the store has are kept for the next writer.
                Err(stopped @ TaskError::Stopped) => {
                    return Err(StoreError::Unavailable(stopped.to_string().into()).into());
                }
            };
            sent.insert(part.index, part);
            Result::Ok(())
        };
        let part_bytes = part_bytes(size, self.queue.source.store.size_limits());
        for (index, offset) in (0..size).step_by(part_bytes as usize).enumerate() {
            let range = offset..size.min(offset + part_bytes);
            let permit = Control::permit(&mut control, &self.queue.source.store, range.end - range.start).await?;
            snapshot.check_still_wanted()?;
            while let Some(Some(outcome)) = sending.next().now_or_never() {
                collect(outcome)?;
            }
            let part = PartToSend {
                queue: self.queue.clone(),
                file: snapshot.file.clone(),
                target: target.clone(),
                upload: upload.clone(),
                record_key: [number, &(index as u32).to_be_bytes()].concat(),
                index,
                range,
                size,
            };
            sending.push(self.queue.source.tasks.spawn_owned(part.send(permit)));
        }
        while let Some(outcome) = sending.next().await {
            collect(outcome)?;
        }
        let (tags, digests): (_, Vec<_>) = sent.into_values().map(|part| (part.tag, part.digests)).unzip();
        Ok((tags, digests.concat()))
    }

    fn forget(&self, io: &Blocking, number: &[u8]) {
        let journal = &self.queue.services.journal;
        let mut batch = Batch::default();
        for (key, _) in journal.catalog.rows(io, &PARTS, number).unwrap_or_default() {
            batch.delete(&PARTS, &key);
        }
        let _ = journal.write(io, batch.delete(&UPLOADS, number));
    }

    fn key_of<'a>(&self, upload: &'a UploadRecord) -> &'a str {
        &upload.address[self.queue.source.store.address("").len()..]
    }

    async fn abort(&self, number: UploadNumber, upload: UploadRecord) {
        match self.queue.source.store.abort(self.key_of(&upload), &UploadId(upload.upload_id.clone())).await {
            Err(StoreError::Unavailable(_)) => {
                self.unfinished.lock().insert(number, upload);
            }
            _ => Pool::Staging.run(|io| self.forget(io, &number)).await,
        }
    }

    /// Aborts the uploads that no change can resume, so that their parts are not billed for ever.
    pub async fn abort_abandoned(&self) {
        let abandoned: Vec<_> = self.queue.read(|table| {
            let is_wanted = |upload: &UploadRecord| {
                let mut changes = table.changes_of_file(StagedId(upload.file)).map(|id| &table[id]);
                changes.any(|change| *change.key == *self.key_of(upload) && change.state != ChangeState::Parked)
            };
            self.unfinished.lock().extract_if(.., |_, upload| !is_wanted(upload)).collect()
        });
        for (number, upload) in abandoned {
            self.abort(number, upload).await;
        }
    }
}

struct PartToSend {
    queue: Arc<SharedQueue>,
    file: Arc<File>,
    target: PutTarget,
    upload: UploadId,
    record_key: Vec<u8>,
    index: usize,
    range: Range<u64>,
    /// Of the whole file.
    size: u64,
}

struct SentPart {
    index: usize,
    tag: PartTag,
    digests: Vec<Digest>,
}

impl PartToSend {
    /// The store's receipt for this part, if it has been sent with these bytes. A record of other bytes is removed.
    fn earlier_tag(&self, io: &Blocking, fingerprint: Fingerprint) -> Option<PartTag> {
        let journal = &self.queue.services.journal;
        let record = journal.catalog.get(io, &PARTS, &self.record_key).ok()??;
        if record.fingerprint == fingerprint.0 {
            return Some(PartTag(record.tag));
        }
        let _ = journal.write(io, Batch::default().delete(&PARTS, &self.record_key));
        None
    }

    /// A part that the store already has, with the same bytes, is not sent again.
    async fn send(self, permit: UploadPermit) -> Result<SentPart> {
        let journal = &self.queue.services.journal;
        let read = |io: &Blocking| {
            let (body, digests) = read_and_hash(io, &self.file, self.range.clone(), self.size)?;
            let tag = self.earlier_tag(io, Fingerprint::of(&digests));
            Result::Ok((body, digests, tag))
        };
        let (body, digests, earlier_tag) = Pool::Staging.run(read).await?;
        if let Some(tag) = earlier_tag {
            return Ok(SentPart { index: self.index, tag, digests });
        }
        let part = Part { index: self.index, offset: self.range.start, body };
        let tag = self.queue.source.store.put_part(&self.target, &self.upload, &part, &permit).await?;
        let record = PartRecord { fingerprint: Fingerprint::of(&digests).0, tag: tag.0.clone() };
        let _ =
            Pool::Staging.run(|io| journal.write(io, Batch::default().put(&PARTS, &self.record_key, &record))).await;
        crash_point("part-sent");
        Ok(SentPart { index: self.index, tag, digests })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_up_to_the_largest_object_fits_in_the_part_limit() {
        let mut random = fastrand::Rng::with_seed(3);
        for (parts, largest_part) in [(10_000, 5 << 30), (50_000, 4000 << 20)] {
            let limits = SizeLimits { parts, object_bytes: parts * largest_part };
            let edges = [SMALLEST_PART_BYTES * parts, SMALLEST_PART_BYTES * parts + 1, limits.object_bytes];
            for size in edges.into_iter().chain((0..10_000).map(|_| random.u64(1..=limits.object_bytes))) {
                let part = part_bytes(size, limits);
                assert!(size.div_ceil(part) <= parts && part.is_multiple_of(BLOCK_BYTES), "{size}");
                assert!(part <= largest_part, "{size}");
            }
        }
    }
}
