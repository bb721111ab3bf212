//! What each kind of store provides.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use serde::{Deserialize, Serialize};

use super::LINK_SUFFIX;
use super::checksum::Checksum;
use super::conditions::{Condition, Support};
use super::error::{Result, StoreError, found};
use super::labels::Labels;
use super::object::{Head, Listed, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use crate::clock::{Instant, Timestamp};

/// The keys that a probe asks for at first. This is nearly always enough to get past a name's siblings.
const PROBE_KEYS: usize = 16;

/// No store gives a multipart upload this id.
const NO_UPLOAD: &str = "tierfs-permission-check";

pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// How a store sorts the keys of a listing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyOrder {
    Bytes,
    /// By UTF-16 code units. It differs from `Bytes` only among the characters from U+E000 on.
    Utf16,
    None,
}

/// The most that a store takes.
#[derive(Clone, Copy)]
pub struct SizeLimits {
    pub parts: u64,
    pub object_bytes: u64,
}

/// A read of part of one version of an object.
#[derive(Clone)]
pub struct Get<'a> {
    pub key: &'a str,
    pub version: &'a ObjectVersion,
    /// The `Head::version_id` of that version, when the caller wants it although it has been replaced.
    pub version_id: Option<&'a str>,
    /// It lies within the version's size.
    pub range: Range<u64>,
    /// It is set only when the range is the whole object.
    pub wants_checksum: bool,
}

/// One part of a multipart upload.
pub struct Part {
    /// The first part has the index 0.
    pub index: usize,
    pub offset: u64,
    pub body: Bytes,
}

/// The reading half of one bucket of one kind of store. Only `Store` calls it.
///
/// # What `Store` does for a backend
///
/// It adds the source's prefix, so keys here are whole keys in the bucket, with no leading slash. It also adds
/// deadlines and retries, so each call is one attempt with no time limit. It makes many calls at once, and may drop
/// a call's future at any `await`.
///
/// # What a backend owes
///
/// - **Versions.** An object's `ObjectVersion` changes whenever its bytes do, and is the same from `list`, `head`,
///   `get` and the write that made it. The cache serves whatever it holds for a version, so this is what keeps reads
///   right.
/// - **Errors.** `NotFound` means that the store says there is no such object. `Changed` means that a version or a
///   precondition did not match. `Store` retries `Unavailable`, and retries `Denied` if `renew_credentials` finds new
///   credentials. It passes every other error on.
/// - **Blocking.** A call that may wait for a disk runs on `Pool::Store`.
/// - **Ownership.** It takes credentials only from its `StoreSettings`, and shares none with another backend. When it
///   is dropped, its tasks end and its connections close.
///
/// A backend that has only `list`, `head` and `get` is complete, and its source is read-only.
#[async_trait]
pub trait ReadBackend: Send + Sync {
    /// One page of the keys that start with `prefix`, which need not end with a slash.
    ///
    /// Keys that have a slash after the prefix are rolled up into one item, whose key ends with that slash. The items
    /// of a page may be in any order, but each comes after all those of earlier pages in `key_order`. `token` is the `next`
    /// of the page before, and the last page has no `next`. A page holds at most `limit` items, and may hold none.
    /// A prefix that no key has gives an empty page, not `NotFound`.
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page>;

    /// It may change to `KeyOrder::None` at any page, and then stays so.
    fn key_order(&self) -> KeyOrder {
        KeyOrder::Bytes
    }

    /// Called when a listing has turned out not to be in `key_order`.
    fn record_keys_out_of_order(&self) {}

    /// Whether the listing of a folder has its directory marker, if there is one.
    fn lists_own_marker(&self) -> bool {
        true
    }

    /// Whether it implements `list_after`, with which a large folder is listed in parallel.
    fn lists_from_any_key(&self) -> bool {
        false
    }

    /// Like the first page of `list`, but it begins after `key`, which need not exist. `list` goes on from its `next`.
    async fn list_after(&self, _prefix: &str, _key: &str) -> Result<Page> {
        Err(StoreError::Unsupported("this kind of store lists only from the first key".into()))
    }

    /// At least whichever of `key`, its link and its folder exist, whatever the number of siblings.
    async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        let link = format!("{key}{LINK_SUFFIX}");
        let folder = format!("{key}/");
        if self.key_order() == KeyOrder::None {
            return probe_unordered(self, key, &link, folder).await;
        }
        let page = self.list(key, None, Some(PROBE_KEYS)).await?;
        if page.next.is_some() && self.key_order() == KeyOrder::None {
            return probe_unordered(self, key, &link, folder).await;
        }
        if page.next.is_none() || page.items.iter().any(|item| item.key >= folder) {
            return Ok(page.items);
        }
        // Siblings such as `key-1` crowded the page, and the page may even be empty.
        let (mut items, links, in_folder) =
            tokio::try_join!(first_keys(self, key), first_keys(self, &link), first_keys(self, &folder))?;
        items.extend(links);
        if !in_folder.is_empty() {
            items.push(Listed { key: folder, ..Listed::default() });
        }
        Ok(items)
    }

    /// The current version and the metadata of an object. A key that ends with a slash names a directory marker.
    async fn head(&self, key: &str) -> Result<Head>;

    /// Yields bytes of `get.version` only, from the start of `get.range`, and fails with `Changed` if the object has
    /// another version. The stream may end early, and `Store` then asks for the rest. The checksum is that of the
    /// whole object, and is returned only if it is wanted and the store keeps one.
    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)>;

    /// The checksum that the store keeps of the whole of this version, if it keeps one.
    async fn checksum(&self, _key: &str, _version: &ObjectVersion) -> Result<Option<Checksum>> {
        Ok(None)
    }

    /// The same with no request, from a store whose versions are digests of their bytes.
    fn checksum_in(&self, _version: &ObjectVersion) -> Option<Checksum> {
        None
    }

    /// Gets the credentials ahead of the first request, for a backend whose login must not use up that request's time.
    async fn log_in(&self) -> Result<()> {
        Ok(())
    }

    /// The cheapest request that shows that the source at `prefix` can be reached.
    async fn ping(&self, prefix: &str) -> Result<()> {
        self.list(prefix, None, Some(1)).await?;
        Ok(())
    }

    /// For how long a request may wait where the store asks it to, even past the time for retries.
    fn longest_pause(&self) -> Duration {
        Duration::ZERO
    }

    /// Its commits, if it shows one of a repository.
    fn repository(&self) -> Option<&dyn Repository> {
        None
    }

    /// Called after a denial. True if the credentials now differ from those in use at `since`.
    async fn renew_credentials(&self, _since: Instant) -> bool {
        false
    }

    /// True if the store must be asked whether it files some names under others: see `Spelling`.
    fn may_change_names(&self) -> bool {
        false
    }

    /// In words, how it has had to adapt to this store so far.
    fn quirks(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Its writing half, if it has one.
    fn writer(&self) -> Option<&dyn WriteBackend> {
        None
    }
}

/// One state of a repository. The index stores it, so its form must never change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Commit {
    pub id: String,
    /// The branch, tag or commit that was resolved to it.
    pub revision: String,
    pub made: Timestamp,
}

/// A backend whose keys and versions are those of one commit, and change only by `show`.
#[async_trait]
pub trait Repository: Send + Sync {
    fn commit(&self) -> Commit;

    /// The source's URL, with the commit in place of the revision.
    fn url_at_commit(&self) -> String;

    /// One attempt at finding the commit that the source's revision names now. It does not show that.
    async fn resolve(&self) -> Result<Commit>;

    /// No `list`, `probe` or `head` that returns after this tells of another commit.
    fn show(&self, commit: Commit);
}

/// The writing half of a backend. It owes all that `ReadBackend` does, and:
///
/// - **Progress.** `put` and `put_part` report to `Progress::current()` as they send. That applies the rate limit, and
///   an attempt that reports nothing for long is taken to have stalled.
#[async_trait]
pub trait WriteBackend: ReadBackend {
    /// The labels of the current object at a key, for `PutTarget::labels`.
    async fn labels(&self, _key: &str) -> Result<Labels> {
        Ok(Labels::default())
    }

    /// Writes a whole object, and returns once it is durable. Readers see either all of it or none.
    ///
    /// If `target.expect` does not hold, this fails with `Changed`, as do `complete` and `copy`. Where the store does
    /// not see to that, `Store` checks with a HEAD: see `known_support`.
    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion>;

    /// Sends a request that takes the right to write `key`, and that is bound to fail. `Denied` means that the right is
    /// lacking, and `Ok` that the store has taken it for a real write.
    async fn pretend_to_write(&self, key: &str) -> Result<()> {
        let part = Part { index: 0, offset: 0, body: Bytes::new() };
        let target = PutTarget::new(key, Precondition::Anything);
        self.put_part(&target, &UploadId(NO_UPLOAD.into()), &part).await.map(drop)
    }

    /// Starts a multipart upload. Its id and its parts' tags go into the journal, so they must outlive the process.
    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId>;

    /// Returns once the part is durable. Parts come in any order, and one may come twice.
    async fn put_part(&self, target: &PutTarget, upload: &UploadId, part: &Part) -> Result<PartTag>;

    /// Joins the parts, whose tags are in order, into an object of `size` bytes.
    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion>;

    /// Discards the parts of an upload. It may answer `NotFound` for one that is gone already.
    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()>;

    /// Copies `version` of `from` inside the store, with its own labels and not the target's. `from` may be the
    /// target itself, to change its metadata.
    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion>;

    /// Whether the write that has made `target` must be followed by `restore_labels`.
    fn may_have_dropped_labels(&self, _target: &PutTarget) -> bool {
        false
    }

    /// Gives `version` the labels that its write has asked for, if the store has dropped them.
    async fn restore_labels(&self, _target: &PutTarget, _version: &ObjectVersion) -> Result<()> {
        Ok(())
    }

    /// Like `copy`, in the way that a large object is copied. It lets `doctor` try that with a small one.
    async fn copy_as_if_large(&self, from: &str, version: &ObjectVersion, to: &PutTarget) -> Result<ObjectVersion> {
        self.copy(from, version, to).await
    }

    /// With `seen`, it deletes the object only if it is still that one.
    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()>;

    /// What the store does with a condition, as far as its protocol says. `Store` finds out what is `Unknown`, and
    /// sends none that is `Refused`.
    fn known_support(&self, condition: Condition) -> Support;

    fn size_limits(&self) -> SizeLimits;

    /// False if the store would file this name under another.
    fn keeps_name(&self, _name: &str) -> bool {
        true
    }

    /// True if a folder is made by writing in it, and then stays until it is deleted itself.
    fn has_real_folders(&self) -> bool {
        false
    }
}

/// A store whose listings have no order may also list only whole folders, as a directory bucket does.
async fn probe_unordered<B>(backend: &B, key: &str, link: &str, folder: String) -> Result<Vec<Listed>>
where
    B: ReadBackend + ?Sized,
{
    let object = async |key: &str| {
        let head = found(backend.head(key).await)?;
        Ok(head.map(|head| Listed { key: key.to_owned(), version: head.version, modified: head.modified }))
    };
    let (file, link, in_folder) = tokio::try_join!(object(key), object(link), first_keys(backend, &folder))?;
    let folder = (!in_folder.is_empty()).then(|| Listed { key: folder, ..Listed::default() });
    Ok([file, link, folder].into_iter().flatten().collect())
}

/// The first keys that start with `prefix`. It is empty only if there are none.
async fn first_keys<B: ReadBackend + ?Sized>(backend: &B, prefix: &str) -> Result<Vec<Listed>> {
    let mut page = backend.list(prefix, None, Some(2)).await?;
    // A page that holds only delete markers comes back empty, and says nothing yet.
    while page.items.is_empty() {
        let Some(token) = page.next else { break };
        page = backend.list(prefix, Some(&token), None).await?;
    }
    Ok(page.items)
}
