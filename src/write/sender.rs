//! Carries one change out in the store, and tells a conflict from what only looks like one: a lost
//! answer, an object that has gone, or somebody else's copy of the same bytes (W1, W6).

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::markers::MarkerWriter;
use super::queue::{Attempt, AttemptError, Operation};
use super::settings::is_hint;
use super::shared_queue::SharedQueue;
use super::uploader::{Control, Snapshot, Uploaded, Uploader};
use super::view;
use crate::cache::{Digest, blocks_of};
use crate::clock::Timestamp;
use crate::runtime::{Pool, crash_point};
use crate::store::{
    Deletion, Head, Labels, Metadata, Object, ObjectVersion, Precondition, PutTarget, Store, StoreError, Urgency, found,
};

/// How often one attempt looks at what is in its way, before it waits and starts over.
const MAX_ROUNDS: usize = 8;
/// It allows for a store whose clock is a little behind.
const NEXT_SECOND_IS_SURE_AFTER: Duration = Duration::from_millis(1250);

type Result<T> = std::result::Result<T, AttemptError>;

pub enum Sent {
    Uploaded(Uploaded),
    Copied(ObjectVersion),
    FolderMade,
    Deleted,
    Spared,
}

enum Copied {
    Made(ObjectVersion),
    /// Somebody else has put the same bytes there.
    Found(ObjectVersion),
}

/// Marks an object as written at this key from this staging folder.
pub fn signature(queue: &SharedQueue, key: &str) -> String {
    let text = format!("{} {}", queue.staging().folder.id, queue.source.store.address(key));
    blake3::hash(text.as_bytes()).to_hex()[..16].to_owned()
}

pub fn is_ours(queue: &SharedQueue, key: &str, head: &Head) -> bool {
    head.metadata.writer == Some(signature(queue, key))
}

/// W1: whether `head` is what the author of a delete, who had seen `base` at `decided`, meant.
pub fn is_meant_by_delete(
    queue: &SharedQueue,
    key: &str,
    base: &Precondition,
    decided: Timestamp,
    head: &Head,
) -> bool {
    // Where ETags follow the content, only its time tells a new object from an old one with the same bytes.
    let is_newer = head.metadata.written.is_some_and(|written| written > decided);
    match base {
        _ if is_ours(queue, key, head) => true,
        Precondition::Anything => true,
        Precondition::Nothing => false,
        // Not the size: for a compressed object, a HEAD may give another one than a listing.
        Precondition::Version(seen) => seen.etag() == head.version.etag() && !is_newer,
    }
}

fn is_in_the_way(error: &AttemptError) -> bool {
    matches!(error, AttemptError::Store(StoreError::Changed | StoreError::NotFound))
}

/// The store will not do this, but may do something else.
fn is_refusal(error: &AttemptError) -> bool {
    matches!(error, AttemptError::Store(error) if error.is_refusal())
}

fn keeps_changing() -> AttemptError {
    StoreError::Unavailable("the object keeps changing, or the store's answers keep being lost".into()).into()
}

pub struct Sender<'a> {
    queue: &'a Arc<SharedQueue>,
    store: &'a Arc<Store>,
    uploader: &'a Uploader,
    markers: &'a MarkerWriter,
    attempt: &'a Attempt,
    control: watch::Receiver<Control>,
    target: PutTarget,
    /// Whether an upload's latest request was a copy of its earlier object.
    has_copied_last: bool,
}

impl<'a> Sender<'a> {
    pub fn new(
        queue: &'a Arc<SharedQueue>,
        uploader: &'a Uploader,
        markers: &'a MarkerWriter,
        attempt: &'a Attempt,
        control: watch::Receiver<Control>,
    ) -> Self {
        let key = &attempt.change.key;
        let metadata = Metadata {
            attributes: attempt.change.attributes.unwrap_or_default(),
            writer: Some(signature(queue, key)),
            written: Some(Timestamp::now()),
            entries_since: None,
        };
        let target = PutTarget { metadata, ..PutTarget::new(key, attempt.base.clone()) };
        Self { queue, store: &queue.source.store, uploader, markers, attempt, control, target, has_copied_last: false }
    }

    pub async fn send(mut self) -> Result<Sent> {
        if self.attempt.is_void() {
            return Ok(Sent::Deleted);
        }
        // A power cut must not bring back an older record, which would undo what is sent now. If the
        // journal cannot be written the disk is full, and only draining frees it.
        let _ = self.queue.save_durably().await;
        crash_point("sending");
        let change = &self.attempt.change;
        let sent = match change.operation {
            Operation::Upload(_) => self.upload().await.map(Sent::Uploaded),
            Operation::Copy => self.copy().await.map(Sent::Copied),
            Operation::MakeFolder => self.markers.make_folder(change).await.map(|()| Sent::FolderMade),
            Operation::Delete if change.key.ends_with('/') => {
                self.markers.remove_folder(&change.key).await.map(|()| Sent::Deleted)
            }
            Operation::Delete => self.delete().await,
        };
        crash_point("sent");
        sent
    }

    async fn delete(&self) -> Result<Sent> {
        let Attempt { change, base, .. } = self.attempt;
        let is_meant = |head: &Head| is_meant_by_delete(self.queue, &change.key, base, change.closed_at, head);
        Ok(match self.store.delete(&change.key, is_meant).await? {
            Deletion::Gone => Sent::Deleted,
            Deletion::Spared => Sent::Spared,
        })
    }

    /// A change of attributes leaves an ETag as it is. Other nodes notice it by the object's time, which listings give
    /// in whole seconds, so it must come in a later second than the write before. An fsync does not wait for that.
    async fn wait_for_next_second(&mut self) {
        let Some(inode) = view::inode_at(self.queue, &self.target.key) else { return };
        let stored = Timestamp::from_parts(inode.state().modified.seconds(), 0);
        let pause = stored.plus(NEXT_SECOND_IS_SURE_AFTER).since(Timestamp::now()).min(NEXT_SECOND_IS_SURE_AFTER);
        if !pause.is_zero() && !self.store.has_real_folders() {
            let is_needed_now = |control: &Control| control.urgency == Urgency::Awaited || control.is_cancelled;
            let _ = tokio::time::timeout(pause, self.control.wait_for(is_needed_now)).await;
        }
    }

    /// Whether an object is this very attempt's, whose answer was lost.
    fn is_own_result(&self, head: &Head) -> bool {
        is_ours(self.queue, &self.target.key, head) && head.metadata.written == self.target.metadata.written
    }

    /// After a failed condition: whether what is there now is nobody else's, or only a hint.
    fn may_replace(&self, current: Option<&Head>) -> bool {
        let Some(head) = current else { return true };
        if is_hint(&self.target.key) && !self.attempt.change.is_exclusive {
            return true;
        }
        // A folder as a store may be unable to keep the writer, but it does keep the exact mtime.
        let mtime = self.target.metadata.attributes.mtime.filter(|time| time.subsec_nanos() != 0);
        let has_our_mtime =
            head.metadata.writer.is_none() && mtime.is_some() && head.metadata.attributes.mtime == mtime;
        has_our_mtime || is_ours(self.queue, &self.target.key, head) || self.attempt.base.allows(Some(&head.version))
    }

    /// The next request replaces `current` and nothing else.
    fn expect(&mut self, current: Option<&Head>) {
        self.target.expect = current.map_or(Precondition::Nothing, |head| Precondition::Version(head.version.clone()));
    }

    fn object(&self, key: &str, version: &ObjectVersion) -> Object {
        Object { store: self.store.clone(), key: key.to_owned(), version: version.clone() }
    }

    /// Downloads an object's digests, as far as they agree with `expected` if that is given.
    async fn digests_of(&self, object: &Object, expected: Option<&[Digest]>) -> Result<Vec<Digest>> {
        let size = object.version.size;
        let mut download = object.download(0..size);
        let mut digests = Vec::new();
        for (position, index) in blocks_of(&(0..size)).enumerate() {
            self.store.limits.download.take(index.len_in(size) as u64).await;
            let bytes = download.read(index.len_in(size)).await?;
            digests.push(Pool::Background.run(|_| Digest::of(&bytes, index, size)).await);
            if expected.is_some_and(|expected| expected.get(position) != digests.last()) {
                break;
            }
        }
        Ok(digests)
    }

    /// `None` if the object has changed again meanwhile.
    async fn has_bytes(&self, key: &str, head: &Head, digests: &[Digest]) -> Result<Option<bool>> {
        match self.digests_of(&self.object(key, &head.version), Some(digests)).await {
            Err(error) if is_in_the_way(&error) => Ok(None),
            found => Ok(Some(found? == digests)),
        }
    }

    async fn upload(&mut self) -> Result<Uploaded> {
        let snapshot =
            Pool::Staging.run(|io| Snapshot::take(io, self.queue, self.attempt, self.control.clone())).await?;
        self.target.metadata.attributes = snapshot.attributes;
        let mut origin = self.attempt.origin();
        if let Some(unchanged) = self.with_stored_bytes(&snapshot).await? {
            if Some(unchanged.published) == self.attempt.published {
                return Ok(unchanged);
            }
            self.wait_for_next_second().await;
            if let Precondition::Version(version) = &self.attempt.base
                && version.size > 0
                && snapshot.is_final()
            {
                origin = Some((&self.attempt.change.key, version));
            }
        }
        self.markers.prepare_for(&self.target.key).await?;
        let labels = self.labels_to_keep(snapshot.former_key.as_deref()).await?;
        self.target.labels = snapshot.fitting(labels, &self.attempt.base).await?;
        let mut uploaded = self.upload_snapshot(&snapshot, origin).await?;
        self.store.restore_labels(&self.target, &uploaded.version).await?;
        if let Some((from, version)) = origin.filter(|_| self.has_copied_last) {
            uploaded.version = self.version_to_record(from, version, uploaded.version).await?;
        }
        if snapshot.former_key.is_some() {
            Pool::Staging.run(|io| self.queue.former_keys().forget(io, uploaded.file.id)).await;
        }
        Ok(uploaded)
    }

    /// The file as it stands, if the store has those very bytes of it already.
    async fn with_stored_bytes(&self, snapshot: &Snapshot) -> Result<Option<Uploaded>> {
        let (Some(earlier), Precondition::Version(version)) = (self.attempt.published, &self.attempt.base) else {
            return Ok(None);
        };
        if (Some(earlier.file), earlier.size) != (self.attempt.change.file(), snapshot.size()) {
            return Ok(None);
        }
        let now = snapshot.stored_as(version.clone(), snapshot.digests().await?);
        Ok(Some(now).filter(|now| now.published.fingerprint == earlier.fingerprint))
    }

    /// The labels of the object that the file was under an earlier name, or else of the one that it replaces.
    async fn labels_to_keep(&self, former_key: Option<&str>) -> Result<Labels> {
        let own_key = self.target.key.as_str();
        let replaced = Some(own_key).filter(|_| self.attempt.base != Precondition::Nothing);
        for key in former_key.into_iter().chain(replaced) {
            match self.store.labels(key).await {
                Ok(labels) if key == own_key => return Ok(labels),
                Ok(labels) => return Ok(labels.renamed_to(own_key)),
                Err(StoreError::NotFound) => {}
                // Whoever may not read an object may still be allowed to replace it. But if only its tags are out of
                // reach, the upload waits: access rules and expiry may depend on them.
                Err(error @ StoreError::Denied(_))
                    if matches!(self.store.head(key).await, Err(StoreError::Denied(_))) =>
                {
                    tracing::warn!(path = self.queue.path(key).in_mount(), %error, "cannot read its labels to keep them");
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Labels::default())
    }

    /// `origin` is an object that has the same bytes, and can be copied instead.
    async fn upload_snapshot(
        &mut self,
        snapshot: &Snapshot,
        mut origin: Option<(&str, &ObjectVersion)>,
    ) -> Result<Uploaded> {
        for _ in 0..MAX_ROUNDS {
            self.has_copied_last = origin.is_some();
            let outcome = match origin.take() {
                Some((key, version)) => self.copy_uploaded(snapshot, key, version).await,
                None => self.uploader.upload(snapshot, &self.target).await,
            };
            if self.has_copied_last && outcome.as_ref().is_err_and(is_refusal) {
                continue;
            }
            if !outcome.as_ref().is_err_and(is_in_the_way) {
                return outcome;
            }
            let current = found(self.store.head(&self.target.key).await)?;
            if let Some(head) = current.as_ref().filter(|head| self.is_own_result(head) && snapshot.is_untouched()) {
                return Ok(snapshot.stored_as(head.version.clone(), snapshot.digests().await?));
            }
            let Some(head) = current.as_ref().filter(|head| !self.may_replace(Some(head))) else {
                self.expect(current.as_ref());
                continue;
            };
            if head.version.size != snapshot.size() || self.attempt.change.is_exclusive {
                return outcome;
            }
            let digests = snapshot.digests().await?;
            match self.has_bytes(&self.target.key, head, &digests).await? {
                Some(true) => return Ok(snapshot.stored_as(head.version.clone(), digests)),
                Some(false) => return outcome,
                None => {}
            }
        }
        Err(keeps_changing())
    }

    /// The same file has been uploaded under an earlier name, or with other attributes.
    async fn copy_uploaded(&self, snapshot: &Snapshot, key: &str, version: &ObjectVersion) -> Result<Uploaded> {
        let digests = snapshot.digests().await?;
        snapshot.check_unchanged(&digests).await?;
        Ok(snapshot.stored_as(self.store.copy(key, version, &self.target).await?, digests))
    }

    /// What the mount takes the copy of `original` for, which decides what its cache serves for it.
    ///
    /// A store that ignores the condition on a copy's source may have copied the bytes of another writer who came just
    /// before. Unless that is ruled out, the original's cached bytes must not pass for the version `copied`.
    async fn version_to_record(
        &self,
        from: &str,
        original: &ObjectVersion,
        copied: ObjectVersion,
    ) -> Result<ObjectVersion> {
        if copied == *original || self.store.pins_copy_sources() {
            return Ok(copied);
        }
        if from == self.target.key {
            Pool::Cache.run(|io| self.queue.services.cache.invalidate(io, &self.store.address(from), original)).await;
            return Ok(copied);
        }
        let is_unchanged = found(self.store.head(from).await)?.is_some_and(|head| head.version == *original);
        // With the original's version, all goes on as if that writer had replaced the copy just after it was made.
        Ok(if is_unchanged { copied } else { original.clone() })
    }

    async fn copy(&mut self) -> Result<ObjectVersion> {
        let (from, seen) = self.attempt.origin().ok_or(StoreError::NotFound)?;
        if from == self.target.key {
            self.wait_for_next_second().await;
        }
        self.markers.prepare_for(&self.target.key).await?;
        let mut original = seen.clone();
        match self.copy_or_find(from, seen, &mut original).await? {
            Copied::Made(version) => {
                self.store.restore_labels(&self.target, &version).await?;
                self.version_to_record(from, &original, version).await
            }
            Copied::Found(version) => Ok(version),
        }
    }

    /// `version` is the one that it copies. That moves on from `seen` if the origin is rewritten with the same bytes.
    async fn copy_or_find(&mut self, from: &str, seen: &ObjectVersion, version: &mut ObjectVersion) -> Result<Copied> {
        for _ in 0..MAX_ROUNDS {
            let outcome =
                self.store.copy(from, version, &self.target).await.map(Copied::Made).map_err(AttemptError::from);
            if !outcome.as_ref().is_err_and(is_in_the_way) {
                return outcome;
            }
            // The origin first: whoever else makes the same rename deletes that only after the copy.
            let origin = found(self.store.head(from).await)?;
            let current = found(self.store.head(&self.target.key).await)?;
            if let Some(head) = current.as_ref().filter(|head| self.is_own_result(head)) {
                return Ok(Copied::Made(head.version.clone()));
            }
            let entry = self.queue.services.cache.entry(&self.object(from, seen)).await;
            let cached = Pool::Cache.run(move |io| entry.digests(io)).await;
            let is_usable = match (&origin, &cached) {
                (Some(head), _) if head.version.size != version.size => false,
                // Nothing of ours replaces an origin but a copy onto itself, whose answer may have been lost.
                (Some(head), _) if head.version == *version || is_ours(self.queue, from, head) => true,
                (Some(head), Some(digests)) => match self.has_bytes(from, head, digests).await? {
                    Some(is_equal) => is_equal,
                    None => continue,
                },
                _ => false,
            };
            let origin = origin.filter(|_| is_usable);
            if let Some(origin) = &origin {
                *version = origin.version.clone();
                if self.may_replace(current.as_ref()) {
                    self.expect(current.as_ref());
                    continue;
                }
            }
            let outcome = match origin {
                Some(_) => outcome,
                None => Err(AttemptError::OriginChanged(self.queue.path(from).in_mount())),
            };
            let may_be_equal = |head: &Head| head.version.size == version.size && !self.attempt.change.is_exclusive;
            let Some(head) = current.filter(may_be_equal) else { return outcome };
            let digests = match cached {
                _ if head.version == *seen => return Ok(Copied::Found(head.version)),
                Some(cached) => cached,
                None if origin.is_none() => return outcome,
                None => self.digests_of(&self.object(from, version), None).await?,
            };
            match self.has_bytes(&self.target.key, &head, &digests).await? {
                Some(true) => return Ok(Copied::Found(head.version)),
                Some(false) => return outcome,
                None => {}
            }
        }
        Err(keeps_changing())
    }
}
