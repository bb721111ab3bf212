//! The cold tier: one source's keys, credentials, deadlines and retries.

mod azure;
mod backend;
mod checksum;
mod cloud;
mod connect;
mod copy_rate;
mod credentials;
mod download;
mod error;
mod gcs;
mod http;
mod listing;
mod local;
mod location;
mod object;
mod rate;
mod rest;
mod retry;
mod s3;
mod scheduler;
#[cfg(test)]
mod tests;
mod transport;
mod uplink;
mod window;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Semaphore;

pub use backend::{Backend, Part};
#[cfg(test)]
pub use backend::{ByteStream, Get};
pub use checksum::Checksum;
pub use connect::StoreSettings;
use download::Download;
use error::Result;
pub use error::{StoreError, describe, found};
pub use location::Location;
pub use object::{
    Attributes, Encryption, Head, Listed, Metadata, ObjectVersion, Page, PageToken, PartTag, Precondition, PutOptions,
    PutTarget, UploadId,
};
pub use rate::RateLimit;
use retry::{Retrier, Work};
pub use scheduler::Urgency;
use uplink::Uplink;
pub use uplink::{Progress, UploadMemory, UploadPermit};

use crate::clock::Instant;
use crate::counter::Counter;

/// A symlink is an object with this ending that holds the target, as rclone stores it.
pub const LINK_SUFFIX: &str = ".rclonelink";
pub const MAX_KEY_BYTES: usize = 1024;
pub const MAX_PARTS: u64 = 10_000;
pub const MAX_OBJECT_BYTES: u64 = 5 << 40;

const PARALLEL_METADATA_REQUESTS: usize = 96;
/// A failing upload keeps its memory for this long, even while others wait for it.
const KEEP_MEMORY_FOR: Duration = Duration::from_secs(10);
/// How often one attempt at a delete looks at the object, before it backs off.
const LOOKS_PER_DELETE_ATTEMPT: u32 = 3;

/// Shared by every source of a mount.
#[derive(Clone)]
pub struct Limits {
    pub download: Arc<RateLimit>,
    pub upload: Arc<RateLimit>,
    pub upload_memory: Arc<UploadMemory>,
}

impl Limits {
    /// The rates are in bytes per second.
    pub fn new(download_rate: Option<u64>, upload_rate: Option<u64>, upload_memory_bytes: u64) -> Self {
        Self {
            download: Arc::new(RateLimit::new(download_rate)),
            upload: Arc::new(RateLimit::new(upload_rate)),
            upload_memory: Arc::new(UploadMemory::new(upload_memory_bytes)),
        }
    }
}

/// How a delete ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    /// The key has no object, whoever removed it.
    Gone,
    /// The key has an object that the caller did not mean.
    Spared,
}

#[derive(Default)]
pub struct Traffic {
    pub lists: Counter,
    pub heads: Counter,
    pub gets: Counter,
    pub writes: Counter,
    pub downloaded_bytes: Counter,
    pub uploaded_bytes: Counter,
}

/// Keys given to and taken from a `Store` are relative to the source's prefix.
pub struct Store {
    backend: Box<dyn Backend>,
    url: String,
    root_address: String,
    prefix: String,
    retrier: Retrier,
    metadata_turns: Semaphore,
    uplink: Uplink,
    lacks_conditional_writes: AtomicBool,
    lacks_conditional_deletes: AtomicBool,
    pub limits: Limits,
    pub traffic: Traffic,
}

/// One version of one object.
#[derive(Clone)]
pub struct Object {
    pub store: Arc<Store>,
    pub key: String,
    pub version: ObjectVersion,
}

impl Object {
    pub fn download(&self, range: Range<u64>) -> Download<'_> {
        Download::new(self, range)
    }

    pub async fn checksum(&self) -> Result<Option<Checksum>> {
        let (store, key) = (&self.store, self.store.whole_key(&self.key));
        store.ask(&store.traffic.heads, || store.backend.checksum(&key, &self.version)).await
    }

    pub fn address(&self) -> String {
        self.store.address(&self.key)
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.store.url, self.key)
    }
}

impl Store {
    /// Sends no request. `identity` names the bucket among all stores, and `timeout` limits retries.
    pub fn new(
        backend: Box<dyn Backend>,
        url: String,
        identity: &str,
        prefix: String,
        timeout: Duration,
        limits: Limits,
    ) -> Self {
        Self {
            backend,
            url,
            root_address: format!("{identity}/{prefix}"),
            prefix,
            retrier: Retrier::new(timeout),
            metadata_turns: Semaphore::new(PARALLEL_METADATA_REQUESTS),
            uplink: Uplink::new(limits.upload_memory.clone(), limits.upload.clone()),
            lacks_conditional_writes: false.into(),
            lacks_conditional_deletes: false.into(),
            limits,
            traffic: Traffic::default(),
        }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Names a key among all stores, whichever prefix is mounted.
    pub fn address(&self, key: &str) -> String {
        [&self.root_address, key].concat()
    }

    pub fn key_fits(&self, key: &str) -> bool {
        self.prefix.len() + key.len() <= MAX_KEY_BYTES
    }

    pub fn keeps_name(&self, name: &str) -> bool {
        self.backend.keeps_name(name)
    }

    pub fn has_real_folders(&self) -> bool {
        self.backend.has_real_folders()
    }

    /// Whether the latest requests kept failing.
    pub fn is_down(&self) -> bool {
        self.retrier.is_down()
    }

    /// `is_down` is out of date when no request has been sent for a while. This is not.
    pub fn is_failing_now(&self) -> bool {
        self.retrier.is_down() && self.retrier.has_just_failed()
    }

    /// How long the cheapest request takes.
    pub async fn ping(&self) -> Result<Duration> {
        let started = Instant::now();
        self.retrier
            .attempts()
            .request(Duration::ZERO, self.backend.list(&self.prefix, None, Some(1)))
            .await
            .map(|_| started.elapsed())
    }

    pub fn retries(&self) -> u64 {
        self.retrier.retries.get()
    }

    fn whole_key(&self, key: &str) -> String {
        [&self.prefix, key].concat()
    }

    fn relative(&self, items: Vec<Listed>) -> Vec<Listed> {
        let strip = |item: Listed| Some(Listed { key: item.key.strip_prefix(&self.prefix)?.to_owned(), ..item });
        items.into_iter().filter_map(strip).collect()
    }

    async fn ask<T, F: Future<Output = Result<T>>>(&self, counter: &Counter, request: impl Fn() -> F) -> Result<T> {
        // A turn is held for an attempt only, so that an outage's backoff queues nobody.
        let mut attempts = self.retrier.attempts();
        loop {
            let turn = self.metadata_turns.acquire().await;
            counter.add(1);
            let answer = attempts.request(Duration::ZERO, request()).await;
            drop(turn);
            match answer {
                Ok(answer) => return Ok(answer),
                Err(error) => attempts.recover_from(error, &*self.backend).await?,
            }
        }
    }

    /// One page of the keys that start with `prefix`, rolled up at the next slash.
    pub async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let prefix = self.whole_key(prefix);
        let page = self.ask(&self.traffic.lists, || self.backend.list(&prefix, token, limit)).await?;
        if page.next.is_some() && page.next.as_ref() == token {
            return Err(StoreError::Rejected("the store keeps sending the same page of a listing".into()));
        }
        Ok(Page { items: self.relative(page.items), next: page.next })
    }

    /// At least whichever of `key`, its link and its folder exist.
    pub async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        let key = self.whole_key(key);
        Ok(self.relative(self.ask(&self.traffic.lists, || self.backend.probe(&key)).await?))
    }

    pub async fn head(&self, key: &str) -> Result<Head> {
        let key = self.whole_key(key);
        self.ask(&self.traffic.heads, || self.backend.head(&key)).await
    }

    async fn change<T, F: Future<Output = Result<T>>>(&self, work: Work<'_>, request: impl Fn() -> F) -> Result<T> {
        self.traffic.writes.add(1);
        let started = Instant::now();
        let mut attempts = self.retrier.attempts();
        let mut has_failed_before = false;
        loop {
            let error = match attempts.write(work, request()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if has_failed_before && started.elapsed() >= KEEP_MEMORY_FOR && self.is_starving_others(work).await {
                return Err(error);
            }
            has_failed_before = true;
            attempts.recover_from(error, &*self.backend).await?;
        }
    }

    /// Whether a failing upload holds memory that others could use. In an outage they could not.
    async fn is_starving_others(&self, work: Work<'_>) -> bool {
        let Work::Upload { permit, .. } = work else { return false };
        permit.should_yield_memory() && self.ping().await.is_ok()
    }

    /// Writes an object, if the key holds what the target expects.
    async fn publish<F>(
        &self,
        target: &PutTarget,
        work: Work<'_>,
        write: impl Fn(PutTarget) -> F,
    ) -> Result<ObjectVersion>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        let target = PutTarget { key: self.whole_key(&target.key), ..target.clone() };
        self.change(work, || self.try_publish(&target, &write)).await
    }

    /// Where the store refuses conditional writes, a HEAD stands in. It belongs to the attempt, because
    /// another writer may come during the retries.
    async fn try_publish<F>(&self, target: &PutTarget, write: &impl Fn(PutTarget) -> F) -> Result<ObjectVersion>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        if target.expect == Precondition::Anything {
            return write(target.clone()).await;
        }
        if !self.lacks_conditional_writes.load(Relaxed) {
            match write(target.clone()).await {
                Err(StoreError::Unsupported(_)) => {}
                other => return other,
            }
        }
        self.traffic.heads.add(1);
        self.backend.check_expectation(target).await?;
        let version = write(PutTarget { expect: Precondition::Anything, ..target.clone() }).await?;
        // Only now is it certain that the condition was what the store refused.
        self.lacks_conditional_writes.store(true, Relaxed);
        Ok(version)
    }

    /// Waits until a body of this size may be read into memory and sent. Waiters are served by urgency,
    /// and then in order of arrival. Dropping the future leaves the queue.
    ///
    /// A caller that waits for a permit while it holds an unused one can wait for ever.
    pub async fn upload_permit(&self, bytes: u64, urgency: Urgency) -> UploadPermit {
        self.uplink.permit(bytes, urgency).await
    }

    pub async fn put(&self, target: &PutTarget, body: Bytes, permit: &UploadPermit) -> Result<ObjectVersion> {
        let bytes = body.len() as u64;
        let body = &body;
        let put = |target| async move { self.backend.put(&target, body.clone()).await };
        let version = self.publish(target, Work::Upload { bytes, permit }, put).await?;
        self.traffic.uploaded_bytes.add(bytes);
        Ok(version)
    }

    pub async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let target = PutTarget { key: self.whole_key(&target.key), ..target.clone() };
        self.change(Work::Small, || self.backend.begin_upload(&target)).await
    }

    pub async fn put_part(&self, key: &str, upload: &UploadId, part: &Part, permit: &UploadPermit) -> Result<PartTag> {
        let key = self.whole_key(key);
        let bytes = part.body.len() as u64;
        let tag = self.change(Work::Upload { bytes, permit }, || self.backend.put_part(&key, upload, part)).await?;
        self.traffic.uploaded_bytes.add(bytes);
        Ok(tag)
    }

    pub async fn complete(
        &self,
        to: &PutTarget,
        upload: &UploadId,
        parts: &[PartTag],
        size: u64,
    ) -> Result<ObjectVersion> {
        let complete = |target| async move { self.backend.complete(&target, upload, parts, size).await };
        self.publish(to, Work::Copy { bytes: size }, complete).await
    }

    pub async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        let key = self.whole_key(key);
        found(self.change(Work::Small, || self.backend.abort(&key, upload)).await).map(drop)
    }

    pub async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let from = &self.whole_key(from);
        let copy = |target| async move { self.backend.copy(from, version, &target).await };
        self.publish(target, Work::Copy { bytes: version.size }, copy).await
    }

    /// Deletes the object at `key` if `is_meant` accepts it. Each attempt looks at the object anew, and
    /// deletes only the version that it saw. A directory marker holds no data, and is deleted unseen.
    pub async fn delete(&self, key: &str, is_meant: impl Fn(&Head) -> bool) -> Result<Deletion> {
        let key = self.whole_key(key);
        if key.ends_with('/') {
            found(self.change(Work::Small, || self.backend.delete(&key, None)).await)?;
            return Ok(Deletion::Gone);
        }
        self.change(Work::Small, || self.try_delete(&key, &is_meant)).await
    }

    async fn try_delete(&self, key: &str, is_meant: &impl Fn(&Head) -> bool) -> Result<Deletion> {
        let mut is_conditional = !self.lacks_conditional_deletes.load(Relaxed);
        for _ in 0..LOOKS_PER_DELETE_ATTEMPT {
            self.traffic.heads.add(1);
            let Some(head) = found(self.backend.head(key).await)? else { return Ok(Deletion::Gone) };
            if !is_meant(&head) {
                return Ok(Deletion::Spared);
            }
            match found(self.backend.delete(key, is_conditional.then_some(&head)).await) {
                Ok(_) => {
                    // Only now is it certain that the condition was what the store refused.
                    self.lacks_conditional_deletes.fetch_or(!is_conditional, Relaxed);
                    return Ok(Deletion::Gone);
                }
                Err(StoreError::Changed) => {}
                Err(error) if is_conditional && error.refuses_condition() => is_conditional = false,
                Err(error) => return Err(error),
            }
        }
        Err(StoreError::Unavailable("the store keeps answering that the object changed before its delete".into()))
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz_page(bytes: &[u8]) -> Option<Vec<Listed>> {
    Some(listing::parse_s3(bytes).or_else(|_| listing::parse_azure(bytes)).ok()?.items)
}
