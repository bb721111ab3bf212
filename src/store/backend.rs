//! What each kind of store provides.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::LINK_SUFFIX;
use super::checksum::Checksum;
use super::error::{Result, StoreError, found};
use super::object::{Head, Listed, ObjectVersion, Page, PageToken, PartTag, PutTarget, UploadId};
use crate::clock::Instant;

/// The keys that a probe asks for at first. This is nearly always enough to get past a name's siblings.
const PROBE_KEYS: usize = 16;

pub type ByteStream = BoxStream<'static, Result<Bytes>>;

/// A read of part of one version of an object.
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
    /// of a page may be in any order, but each sorts bytewise after all those of earlier pages. `token` is the `next`
    /// of the page before, and the last page has no `next`. A page holds at most `limit` items, and may hold none.
    /// A prefix that no key has gives an empty page, not `NotFound`.
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page>;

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
        let page = self.list(key, None, Some(PROBE_KEYS)).await?;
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

    /// Called after a denial. True if the credentials now differ from those in use at `since`.
    async fn renew_credentials(&self, _since: Instant) -> bool {
        false
    }

    /// Its writing half, if it has one.
    fn writer(&self) -> Option<&dyn WriteBackend> {
        None
    }
}

/// The writing half of a backend. It owes all that `ReadBackend` does, and:
///
/// - **Progress.** `put` and `put_part` report to `Progress::current()` as they send. That applies the rate limit, and
///   an attempt that reports nothing for long is taken to have stalled.
#[async_trait]
pub trait WriteBackend: ReadBackend {
    /// Writes a whole object, and returns once it is durable. Readers see either all of it or none.
    ///
    /// If `target.expect` does not hold, this fails with `Changed`, as do `complete` and `copy`. A store that takes
    /// no preconditions answers `Unsupported`, and `Store` then checks them with a HEAD.
    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion>;

    /// Starts a multipart upload. Its id and its parts' tags go into the journal, so they must outlive the process.
    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId>;

    /// Returns once the part is durable. Parts come in any order, and one may come twice.
    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag>;

    /// Joins the parts, whose tags are in order, into an object of `size` bytes.
    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion>;

    /// Discards the parts of an upload. It may answer `NotFound` for one that is gone already.
    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()>;

    /// Copies `version` of `from` inside the store. `from` may be the target itself, to change its metadata.
    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion>;

    /// With `seen`, it deletes the object only if it is still that one. A store that cannot tell may answer
    /// `Unsupported`.
    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()>;

    /// False if the store would file this name under another.
    fn keeps_name(&self, _name: &str) -> bool {
        true
    }

    /// True if a folder is made by writing in it, and then stays until it is deleted itself.
    fn has_real_folders(&self) -> bool {
        false
    }

    /// Checks a target's precondition with a request of its own, where the write cannot carry it.
    async fn check_precondition(&self, target: &PutTarget) -> Result<()> {
        let current = found(self.head(&target.key).await)?;
        let holds = target.expect.allows(current.as_ref().map(|head| &head.version));
        if holds { Ok(()) } else { Err(StoreError::Changed) }
    }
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
