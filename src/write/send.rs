//! Carrying a change out in the store, and telling a conflict from an answer that was lost.

use std::sync::Arc;

use bytes::Bytes;

use super::attempt::{Attempt, Sent, Setback};
use super::{Lane, Writer, crash_point};
use crate::namespace::Content;
use crate::store::{Expect, Metadata, Object, StoreError, Target, found};

impl Writer {
    /// Marks an object as written at this key from this staging folder.
    pub(super) fn signature(&self, lane: &Lane, key: &str) -> String {
        let text = format!("{} {}", self.journal.folder.id, lane.source.store.address(key));
        blake3::hash(text.as_bytes()).to_hex()[..16].to_owned()
    }

    pub(super) async fn send(self: &Arc<Self>, lane: &Arc<Lane>, attempt: &Attempt) -> Result<Sent, Setback> {
        if attempt.is_void() {
            return Ok(Sent::Deleted);
        }
        // A power cut must not bring back an older record, which would undo what is sent now. If the
        // journal cannot be written the disk is full, and only draining frees it.
        let _ = self.save_durably(lane);
        crash_point("sending");
        let mut target = attempt.target.clone();
        let mut outcome = self.send_to(lane, attempt, &target).await;
        if let Err(Setback::Store(StoreError::Changed | StoreError::NotFound)) = outcome {
            // It is no conflict if the object is gone, or is an earlier attempt whose answer was lost.
            let current = found(lane.source.store.head(&attempt.key).await)?;
            let staged_mtime = || Some(attempt.node.as_ref()?.staged()?.metadata().ok()?.modified().ok()?.into());
            let is_ours = |metadata: &Metadata| match &metadata.writer {
                Some(_) => metadata.writer == target.metadata.writer,
                None => {
                    metadata.attributes.mtime.is_some_and(|at| at.subsec_nanos() != 0 && Some(at) == staged_mtime())
                }
            };
            target.expect = match current {
                None => Expect::Nothing,
                Some(head) if is_ours(&head.metadata) || target.expect == Expect::Version(head.version.clone()) => {
                    Expect::Version(head.version)
                }
                Some(_) if target.expect == Expect::Anything => Expect::Anything,
                Some(_) => return Err(StoreError::Changed.into()),
            };
            // A copy onto itself that has in fact happened has replaced its own source.
            if let (Some(Content::Clean(old)), Expect::Version(new)) = (&attempt.content, &target.expect) {
                let store = lane.source.store.clone();
                return Ok(Sent::Copied(Object { store, key: attempt.key.clone(), version: old.clone() }, new.clone()));
            }
            outcome = self.send_to(lane, attempt, &target).await;
        }
        crash_point("sent");
        outcome
    }

    async fn send_to(self: &Arc<Self>, lane: &Arc<Lane>, attempt: &Attempt, target: &Target) -> Result<Sent, Setback> {
        let (store, key) = (&lane.source.store, &attempt.key);
        let (from, version) = match &attempt.content {
            None => return Ok(store.delete(key).await.map(|()| Sent::Deleted)?),
            Some(_) if key.ends_with('/') => {
                if target.metadata.attributes != Default::default()
                    || store.list(key, None, Some(2)).await?.items.is_empty()
                {
                    let target = Target { expect: Expect::Anything, ..target.clone() };
                    store.put(&target, Bytes::new()).await?;
                }
                return Ok(Sent::Folder);
            }
            Some(Content::Staged(file)) => {
                return Ok(Sent::Uploaded(file.clone(), self.upload(lane, attempt, file, target.clone()).await?));
            }
            Some(Content::Clean(version)) => (key, version),
            Some(Content::Elsewhere(at)) => (&at.0, &at.1),
        };
        let copied = store.copy(from, version, target).await?;
        Ok(Sent::Copied(Object { store: store.clone(), key: from.clone(), version: version.clone() }, copied))
    }
}
