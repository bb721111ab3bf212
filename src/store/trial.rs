//! Tries each operation that tierfs needs of a store, in a scratch folder that it removes again.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::backend::{KeyOrder, Part};
use super::conditions::{Condition, Support, no_such_version};
use super::error::{Result, StoreError, found};
use super::object::{Attributes, Metadata, ObjectVersion, PartTag, Precondition, PutTarget, UploadId};
use super::retry::WriteKind;
use super::{Store, Urgency};
use crate::clock::Timestamp;

/// The smallest part that S3 takes before the last.
const PART_BYTES: usize = 5 << 20;
const MODE: u32 = 0o100_640;
const FILE: &str = "file.json";
const LARGE: &str = "large";
/// A page that is cut after any of these shows a store whose pages do not follow each other.
const SIBLINGS: [&str; 5] = ["list/a", "list/a b+%", "list/a.b", "list/c/d", "list/z"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Works,
    /// A mount works, and promises less.
    Limited,
    Fails,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Trial {
    pub operation: String,
    pub outcome: Outcome,
    pub detail: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TrialReport {
    pub url: String,
    pub trials: Vec<Trial>,
}

type Finding = (Outcome, String);

fn works(detail: &str) -> Result<Finding> {
    Ok((Outcome::Works, detail.to_owned()))
}

fn limited(detail: &str) -> Result<Finding> {
    Ok((Outcome::Limited, detail.to_owned()))
}

fn fails(detail: &str) -> Result<Finding> {
    Ok((Outcome::Fails, detail.to_owned()))
}

/// What it learns of conditions stays with the store. Once `is_interrupted`, it only cleans up.
pub async fn try_writes(store: &Store, is_interrupted: impl Fn() -> bool + Sync) -> TrialReport {
    let scratch = Scratch { store, folder: format!(".tierfs-trial-{:016x}/", fastrand::u64(..)) };
    let mut trials = Vec::new();
    let mut record = |operation: &str, result: Result<Finding>| {
        let is_down = matches!(result, Err(StoreError::Unavailable(_)));
        let (outcome, detail) = result.unwrap_or_else(|error| (Outcome::Fails, error.to_string()));
        trials.push(Trial { operation: operation.to_owned(), outcome, detail });
        // All else needs an object to work on, and a store that is down would take the whole timeout for each.
        !is_down && !is_interrupted() && trials[0].outcome != Outcome::Fails
    };
    let _ = record("upload", scratch.upload().await)
        && record("ranged read", scratch.read().await)
        && record("metadata", scratch.metadata().await)
        && record("overwrite", scratch.overwrite().await)
        && record("multipart upload", scratch.upload_in_parts().await)
        && record("abort an upload", scratch.abort().await)
        && record("rename", scratch.copy().await)
        && record("rename, large", scratch.copy_large().await)
        && record("chmod", scratch.copy_onto_itself().await)
        && record("empty folder", scratch.folder_marker().await)
        && record("listing", scratch.listing().await)
        && record("names", scratch.names().await)
        && record("delete", scratch.delete().await)
        && record("condition: create", scratch.condition(Condition::Create).await)
        && record("condition: replace", scratch.condition(Condition::Replace).await)
        && record("condition: complete", scratch.condition(Condition::Complete).await)
        && record("condition: copy", scratch.condition(Condition::Copy).await)
        && record("condition: delete", scratch.condition(Condition::Delete).await);
    let left = |error| (Outcome::Limited, format!("{}/{} may be left: {error}", store.url(), scratch.folder));
    record("clean up", Ok(scratch.clean_up().await.unwrap_or_else(left)));
    TrialReport { url: store.url().to_owned(), trials }
}

fn content(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes.into()
}

/// Names are relative to its folder.
struct Scratch<'a> {
    store: &'a Store,
    folder: String,
}

impl Scratch<'_> {
    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.folder)
    }

    fn target(&self, name: &str, expect: Precondition) -> PutTarget {
        let attributes = Attributes { mode: Some(MODE), ..Attributes::default() };
        let metadata = Metadata {
            attributes,
            writer: Some("doctor".into()),
            written: Some(Timestamp::now()),
            entries_since: None,
        };
        PutTarget { metadata, ..PutTarget::new(&self.key(name), expect) }
    }

    async fn put(&self, name: &str, expect: Precondition, body: Bytes) -> Result<ObjectVersion> {
        let permit = self.store.upload_permit(body.len() as u64, Urgency::Awaited).await;
        self.store.put(&self.target(name, expect), body, &permit).await
    }

    async fn version(&self, name: &str) -> Result<ObjectVersion> {
        Ok(self.store.head(&self.key(name)).await?.version)
    }

    async fn has(&self, name: &str, version: &ObjectVersion, bytes: &[u8]) -> Result<bool> {
        let mut download = self.store.download(&self.key(name), version, 0..version.size);
        Ok(version.size == bytes.len() as u64 && download.read(bytes.len()).await? == bytes)
    }

    /// Begins an upload and sends its parts. It aborts the upload if a part fails.
    async fn send_parts(&self, target: &PutTarget, body: &Bytes) -> Result<(UploadId, Vec<PartTag>)> {
        let upload = self.store.begin_upload(target).await?;
        let mut tags = Vec::new();
        for (index, offset) in (0..body.len()).step_by(PART_BYTES).enumerate() {
            let body = body.slice(offset..body.len().min(offset + PART_BYTES));
            let permit = self.store.upload_permit(body.len() as u64, Urgency::Awaited).await;
            match self.store.put_part(target, &upload, &Part { index, offset: offset as u64, body }, &permit).await {
                Ok(tag) => tags.push(tag),
                Err(error) => return self.abort_after(target, &upload, Err(error)).await,
            }
        }
        Ok((upload, tags))
    }

    async fn abort_after<T>(&self, target: &PutTarget, upload: &UploadId, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() {
            let _ = self.store.abort(&target.key, upload).await;
        }
        outcome
    }

    async fn upload(&self) -> Result<Finding> {
        let version = self.put(FILE, Precondition::Nothing, content(1000)).await?;
        let listed = self.store.probe(&self.key(FILE)).await?;
        match listed.iter().find(|item| item.key == self.key(FILE)) {
            None => fails("a new object is not listed at once"),
            Some(item) if item.version != version || version.etag().is_empty() => {
                fails("an upload and a listing give different ETags, or none")
            }
            Some(_) => works("a new object is listed at once, with its ETag"),
        }
    }

    async fn read(&self) -> Result<Finding> {
        let body = content(1000);
        let version = self.put("read", Precondition::Nothing, body.clone()).await?;
        if self.store.download(&self.key("read"), &version, 100..300).read(200).await? != body[100..300] {
            return fails("the wrong bytes came back");
        }
        match self.store.checksum(&self.key("read"), &version).await? {
            Some(checksum) => works(&format!("and the store keeps a {}", checksum.name)),
            None => works("the store keeps no checksum of tierfs's uploads"),
        }
    }

    async fn metadata(&self) -> Result<Finding> {
        let metadata = self.store.head(&self.key(FILE)).await?.metadata;
        if metadata.attributes.mode != Some(MODE) {
            return limited("the store drops metadata, so modes and times are lost, and so is who wrote an object");
        }
        match self.store.labels(&self.key(FILE)).await?.content_type() {
            Some("application/json") => works("modes and content types are kept"),
            _ => works("modes are kept, and content types are not"),
        }
    }

    async fn overwrite(&self) -> Result<Finding> {
        let old = self.version(FILE).await?;
        let body = content(1000);
        let new = self.put(FILE, Precondition::Version(old.clone()), body.clone()).await?;
        if new == old {
            return fails("other bytes have the same ETag, so a cache would serve the old ones");
        }
        match self.store.download(&self.key(FILE), &old, 0..1).read(1).await {
            Err(StoreError::Changed) if self.has(FILE, &new, &body).await? => works("a read of the old version fails"),
            Err(StoreError::Changed) | Ok(_) => fails("a read gives the old version"),
            Err(error) => Err(error),
        }
    }

    async fn upload_in_parts(&self) -> Result<Finding> {
        let body = content(PART_BYTES + 1000);
        let target = self.target(LARGE, Precondition::Nothing);
        let (upload, tags) = self.send_parts(&target, &body).await?;
        let completed = self.store.complete(&target, &upload, &tags, body.len() as u64).await;
        let version = self.abort_after(&target, &upload, completed).await?;
        if self.has(LARGE, &version, &body).await? { works("two parts") } else { fails("the wrong bytes came back") }
    }

    async fn abort(&self) -> Result<Finding> {
        let target = self.target("aborted", Precondition::Nothing);
        let (upload, _) = self.send_parts(&target, &content(1000)).await?;
        match self.store.abort(&target.key, &upload).await {
            Ok(()) => works(""),
            Err(error @ StoreError::Unavailable(_)) => Err(error),
            Err(error) => limited(&format!("the parts of dropped uploads stay, as one of this trial has: {error}")),
        }
    }

    async fn check_copy(&self, name: &str, version: &ObjectVersion, original: &ObjectVersion) -> Result<Finding> {
        if self.version(name).await? == *version && version.size == original.size {
            return works("the store copies it, with no download");
        }
        fails("the copy has another size or ETag than the store has said")
    }

    async fn copy(&self) -> Result<Finding> {
        let original = self.version(FILE).await?;
        let copy = self.store.copy(&self.key(FILE), &original, &self.target("copy", Precondition::Nothing)).await?;
        self.check_copy("copy", &copy, &original).await
    }

    async fn copy_large(&self) -> Result<Finding> {
        let Some(original) = found(self.version(LARGE).await)? else { return fails("it needs a multipart upload") };
        let writer = self.store.writer()?;
        let from = self.store.whole_key(&self.key(LARGE));
        let target = self.store.whole_target(&self.target("large copy", Precondition::Anything));
        let kind = WriteKind::Copy { bytes: original.size };
        let copy = self.store.write(kind, || writer.copy_as_if_large(&from, &original, &target)).await?;
        self.check_copy("large copy", &copy, &original).await
    }

    async fn copy_onto_itself(&self) -> Result<Finding> {
        let version = self.version(FILE).await?;
        let mut target = self.target(FILE, Precondition::Version(version.clone()));
        target.metadata.attributes.mode = Some(MODE | 0o100);
        self.store.copy(&target.key, &version, &target).await?;
        let mode = self.store.head(&target.key).await?.metadata.attributes.mode;
        if mode == Some(MODE | 0o100) { works("") } else { limited("the store keeps the old metadata") }
    }

    async fn folder_marker(&self) -> Result<Finding> {
        let key = self.key("empty/");
        self.put("empty/", Precondition::Anything, Bytes::new()).await?;
        if !self.store.probe(&self.key("empty")).await?.iter().any(|item| item.key == key) {
            return limited("an empty folder is not kept");
        }
        let mode = found(self.store.head(&key).await)?.and_then(|head| head.metadata.attributes.mode);
        if let Err(error @ StoreError::Rejected(_)) = self.store.delete(&key, |_| true).await {
            return limited(&format!("an empty folder cannot be removed once it is in the store: {error}"));
        }
        if mode.is_some() { works("") } else { limited("a folder is kept, and its mode and time are not") }
    }

    async fn listing(&self) -> Result<Finding> {
        for name in SIBLINGS {
            self.put(name, Precondition::Anything, content(1)).await?;
        }
        let mut keys = self.keys_in(&self.key("list/"), Some(2)).await?;
        keys.sort();
        keys.dedup();
        if keys != SIBLINGS.map(|name| self.key(name.trim_end_matches('d'))) {
            return fails("keys are missing from a listing in pages, or are spelled otherwise");
        }
        match self.store.key_order() {
            KeyOrder::None => limited("keys come in no order, so a folder is listed whole before it is shown"),
            KeyOrder::Bytes | KeyOrder::Utf16 => works("in pages"),
        }
    }

    async fn names(&self) -> Result<Finding> {
        let spelling = &self.store.spelling;
        let composes = spelling.ask_about_composing(self.store, &self.folder).await?;
        let keeps_backslashes =
            self.store.keeps_name("\\") && spelling.ask_about_backslashes(self.store, &self.folder).await?;
        match (composes, keeps_backslashes) {
            (false, true) => works("accents and backslashes are kept as they are written"),
            (false, false) => works("but a name with a backslash is refused, since the store would change it"),
            (true, true) => works("but an accent is joined to its letter (NFC)"),
            (true, false) => {
                works("but an accent is joined to its letter (NFC), and a name with a backslash is refused")
            }
        }
    }

    async fn delete(&self) -> Result<Finding> {
        self.put("gone/file", Precondition::Anything, content(1)).await?;
        self.store.delete(&self.key("gone/file"), |_| true).await?;
        if found(self.version("gone/file").await)?.is_some() {
            return fails("the object is still there");
        }
        let folder = self.key("gone/");
        match self.store.delete(&folder, |_| true).await {
            Ok(_) | Err(StoreError::Rejected(_)) => {}
            Err(error) => return Err(error),
        }
        let is_listed = self.store.probe(&self.key("gone")).await?.iter().any(|item| item.key == folder);
        if is_listed { limited("a folder is still listed after all of it has been deleted") } else { works("") }
    }

    /// The true form of each condition has been sent by now, so the store has had its chance to refuse it.
    async fn condition(&self, condition: Condition) -> Result<Finding> {
        let other_version = Precondition::Version(no_such_version());
        let false_conditions = match condition {
            Condition::Create => vec![Precondition::Nothing],
            Condition::Replace | Condition::Delete => vec![other_version],
            Condition::Complete | Condition::Copy => vec![Precondition::Nothing, other_version],
        };
        let conditions = &self.store.conditions;
        let mut support = Support::Enforced;
        for expect in false_conditions.into_iter().filter(|_| !conditions.support(condition).is_lacking()) {
            match self.send_with_false(condition, expect).await {
                Err(StoreError::Changed) => {}
                Ok(()) => support = Support::Ignored,
                Err(error) if error.refuses_condition() => support = Support::Refused,
                Err(error) => return Err(error),
            }
        }
        conditions.record(condition, support);
        let guarded = condition.in_words();
        let risk = format!("so {guarded} can destroy what another writer stores just after tierfs has looked");
        match conditions.support(condition) {
            Support::Ignored => limited(&format!("ignored, {risk}")),
            Support::Refused => limited(&format!("refused, {risk}")),
            Support::Enforced | Support::Unknown | Support::Unproven => works(&format!("enforced for {guarded}")),
        }
    }

    /// Sends a request straight to the backend, past the HEAD that would otherwise stop it.
    async fn send_with_false(&self, condition: Condition, expect: Precondition) -> Result<()> {
        self.put("guarded", Precondition::Anything, content(10)).await?;
        let Self { store, .. } = self;
        let writer = store.writer()?;
        let target = self.target("guarded", expect);
        let whole = store.whole_target(&target);
        let small = WriteKind::Small;
        match condition {
            Condition::Create | Condition::Replace => {
                store.write(small, || writer.put(&whole, content(10))).await.map(drop)
            }
            Condition::Complete => {
                let (upload, tags) = self.send_parts(&target, &content(10)).await?;
                let completed = store.write(small, || writer.complete(&whole, &upload, &tags, 10)).await;
                self.abort_after(&target, &upload, completed).await.map(drop)
            }
            Condition::Copy => {
                let from = store.whole_key(&self.key(FILE));
                let version = self.version(FILE).await?;
                store.write(small, || writer.copy(&from, &version, &whole)).await.map(drop)
            }
            Condition::Delete => {
                let mut never_seen = store.head(&target.key).await?;
                never_seen.version = no_such_version();
                // Google's condition is on this.
                never_seen.version_id = Some("1".into());
                store.write(small, || writer.delete(&whole.key, Some(&never_seen))).await
            }
        }
    }

    async fn keys_in(&self, folder: &str, limit: Option<usize>) -> Result<Vec<String>> {
        const MOST_PAGES: usize = 100;
        let mut keys = Vec::new();
        let mut token = None;
        for _ in 0..MOST_PAGES {
            let page = self.store.list(folder, token.as_ref(), limit).await?;
            keys.extend(page.items.into_iter().map(|item| item.key).filter(|key| key != folder));
            token = page.next;
            if token.is_none() {
                break;
            }
        }
        Ok(keys)
    }

    /// It deletes what a listing shows, since a request that has failed may still have written something.
    async fn clean_up(&self) -> Result<Finding> {
        let mut folders = vec![self.folder.clone()];
        let mut next = 0;
        let mut has_objects = false;
        while let Some(folder) = folders.get(next).cloned() {
            for key in self.keys_in(&folder, None).await?.into_iter().filter(|key| key.starts_with(&folder)) {
                has_objects = true;
                if key.ends_with('/') {
                    folders.push(key);
                } else {
                    self.store.delete(&key, |_| true).await?;
                }
            }
            next += 1;
        }
        // If nothing could be written, deleting may well be denied too.
        let mut outcome = works(&format!("{} is gone", self.folder));
        for folder in folders.iter().rev().filter(|_| has_objects) {
            match self.store.delete(folder, |_| true).await {
                Ok(_) => {}
                Err(error @ StoreError::Rejected(_)) => outcome = Err(error),
                Err(error) => return Err(error),
            }
        }
        outcome
    }
}
