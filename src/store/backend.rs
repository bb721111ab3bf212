//! What each kind of store provides.

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::LINK_SUFFIX;
use super::checksum::Checksum;
use super::error::{Result, found};
use super::object::{Head, Listed, ObjectVersion, Page, PageToken, PartTag, PutTarget, UploadId};
use crate::clock::Instant;

pub type ByteStream = BoxStream<'static, Result<Bytes>>;

pub struct Get<'a> {
    pub key: &'a str,
    pub version: &'a ObjectVersion,
    pub version_id: Option<&'a str>,
    pub range: Range<u64>,
    /// For a range that is the whole object.
    pub wants_checksum: bool,
}

pub struct Part {
    pub index: usize,
    pub offset: u64,
    pub body: Bytes,
}

/// Each call is one attempt with no time limit: `Store` adds deadlines and retries.
/// Keys are whole keys in the bucket. A failed condition is `StoreError::Changed`.
/// `put` and `put_part` report to `Progress::current()` as they send: it applies the rate limit, and an
/// attempt that reports nothing for long is taken to have stalled.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Keys that start with `prefix`, rolled up at the next slash. Later pages hold later keys.
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page>;

    /// At least whichever of `key`, its link and its folder exist, whatever the number of siblings.
    async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        let (link, folder) = (format!("{key}{LINK_SUFFIX}"), format!("{key}/"));
        let mut page = self.list(key, None, Some(16)).await?;
        if page.next.is_none() || page.items.iter().any(|item| item.key >= folder) {
            return Ok(page.items);
        }
        // Siblings such as `key-1` crowded the page, and the page may even be empty.
        let first_keys = async |prefix: &str| {
            let mut page = self.list(prefix, None, Some(2)).await?;
            // A page that holds only delete markers comes back empty, and says nothing yet.
            while let Some(token) = page.next.take().filter(|_| page.items.is_empty()) {
                page = self.list(prefix, Some(&token), None).await?;
            }
            Result::Ok(page)
        };
        let (file, link, inside) = tokio::try_join!(first_keys(key), first_keys(&link), first_keys(&folder))?;
        page.items = file.items.into_iter().chain(link.items).collect();
        if !inside.items.is_empty() {
            page.items.push(Listed { key: folder, ..Listed::default() });
        }
        Ok(page.items)
    }

    async fn head(&self, key: &str) -> Result<Head>;

    /// Yields bytes of `version` only, from the start of `range`. It may end early.
    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)>;

    async fn checksum(&self, _key: &str, _version: &ObjectVersion) -> Result<Option<Checksum>> {
        Ok(None)
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion>;

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId>;

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag>;

    async fn complete(
        &self,
        target: &PutTarget,
        upload: &UploadId,
        parts: &[PartTag],
        size: u64,
    ) -> Result<ObjectVersion>;

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()>;

    /// Copies inside the store. `from` may be the target itself, to change its metadata.
    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion>;

    /// With `seen`, only if the object is still that one. A store that cannot tell may answer `Unsupported`.
    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()>;

    /// False if the store would file this name under another.
    fn keeps_name(&self, _name: &str) -> bool {
        true
    }

    /// True if a folder is made by writing in it, and then stays until it is deleted itself.
    fn has_real_folders(&self) -> bool {
        false
    }

    /// Called after a denial. True if the credentials now differ from those in use at `since`.
    async fn renew_credentials(&self, _since: Instant) -> bool {
        false
    }

    /// Checks a target's condition with a request of its own, where the write cannot carry it.
    async fn check_expectation(&self, target: &PutTarget) -> Result<()> {
        let current = found(self.head(&target.key).await)?;
        let holds = target.expect.allows(current.as_ref().map(|head| &head.version));
        if holds { Ok(()) } else { Err(super::StoreError::Changed) }
    }
}
