//! The cold tier: one source's keys, credentials, deadlines and retries.

mod azure;
mod backend;
mod checksum;
mod cloud;
mod connect;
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

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::Semaphore;

use backend::Backend;
pub use backend::Part;
pub use connect::StoreSettings;
use download::Download;
use error::Result;
pub use error::{StoreError, describe, found};
pub use location::Location;
pub use object::{
    Attributes, Encryption, Expect, Head, Keeping, Listed, Metadata, ObjectVersion, Page, PageToken, PartTag, Target,
    UploadId,
};
pub use rate::RateLimit;
use retry::Retrier;

use crate::counter::Counter;

/// A symlink is an object with this ending that holds the target, as rclone stores it.
pub const LINK_SUFFIX: &str = ".rclonelink";
pub const MAX_KEY_BYTES: usize = 1024;
pub const MAX_PARTS: u64 = 10_000;
pub const MAX_OBJECT_BYTES: u64 = 5 << 40;

const PARALLEL_METADATA_REQUESTS: usize = 96;
/// An attempt that runs slower than this is taken to have stalled.
const SLOWEST_UPLOAD_BYTES_PER_SECOND: u64 = 256 << 10;
const SLOWEST_COPY_BYTES_PER_SECOND: u64 = 8 << 20;
const WRITE_ALLOWANCE: Duration = Duration::from_secs(5);

/// Shared by every source of a mount.
#[derive(Clone)]
pub struct Limits {
    pub download: Arc<RateLimit>,
    pub upload: Arc<RateLimit>,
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
    lacks_conditions: AtomicBool,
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

    pub async fn checksum(&self) -> Result<Option<checksum::Checksum>> {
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

fn time_for(bytes: u64, bytes_per_second: u64) -> Duration {
    WRITE_ALLOWANCE + Duration::from_secs(bytes / bytes_per_second)
}

impl Store {
    fn new(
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
            lacks_conditions: false.into(),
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
        let started = std::time::Instant::now();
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

    async fn change<T, F: Future<Output = Result<T>>>(
        &self,
        allowance: Duration,
        request: impl Fn() -> F,
    ) -> Result<T> {
        self.traffic.writes.add(1);
        self.retrier.run(&*self.backend, allowance, request).await
    }

    /// Where the store refuses conditional writes, the condition is checked just before instead.
    async fn publish<F>(
        &self,
        target: &Target,
        allowance: Duration,
        write: impl Fn(Target) -> F,
    ) -> Result<ObjectVersion>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        let mut target = Target { key: self.whole_key(&target.key), ..target.clone() };
        if target.expect == Expect::Anything || !self.lacks_conditions.load(Relaxed) {
            match self.change(allowance, || write(target.clone())).await {
                Err(StoreError::Unsupported(_)) if target.expect != Expect::Anything => {}
                other => return other,
            }
        }
        self.ask(&self.traffic.heads, || self.backend.check_expectation(&target)).await?;
        target.expect = Expect::Anything;
        let version = self.change(allowance, || write(target.clone())).await?;
        self.lacks_conditions.store(true, Relaxed);
        Ok(version)
    }

    pub async fn put(&self, target: &Target, body: Bytes) -> Result<ObjectVersion> {
        let (size, body) = (body.len() as u64, &body);
        self.limits.upload.take(size).await;
        let put = |target| async move { self.backend.put(&target, body.clone()).await };
        let version = self.publish(target, time_for(size, SLOWEST_UPLOAD_BYTES_PER_SECOND), put).await?;
        self.traffic.uploaded_bytes.add(size);
        Ok(version)
    }

    pub async fn begin_upload(&self, target: &Target) -> Result<UploadId> {
        let target = Target { key: self.whole_key(&target.key), ..target.clone() };
        self.change(WRITE_ALLOWANCE, || self.backend.begin_upload(&target)).await
    }

    pub async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let (key, size) = (self.whole_key(key), part.body.len() as u64);
        self.limits.upload.take(size).await;
        let allowance = time_for(size, SLOWEST_UPLOAD_BYTES_PER_SECOND);
        let tag = self.change(allowance, || self.backend.put_part(&key, upload, part)).await?;
        self.traffic.uploaded_bytes.add(size);
        Ok(tag)
    }

    pub async fn complete(
        &self,
        to: &Target,
        upload: &UploadId,
        parts: &[PartTag],
        size: u64,
    ) -> Result<ObjectVersion> {
        let complete = |target| async move { self.backend.complete(&target, upload, parts, size).await };
        self.publish(to, time_for(size, SLOWEST_COPY_BYTES_PER_SECOND), complete).await
    }

    pub async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        let key = self.whole_key(key);
        found(self.change(WRITE_ALLOWANCE, || self.backend.abort(&key, upload)).await).map(drop)
    }

    pub async fn copy(&self, from: &str, version: &ObjectVersion, target: &Target) -> Result<ObjectVersion> {
        let from = &self.whole_key(from);
        let copy = |target| async move { self.backend.copy(from, version, &target).await };
        self.publish(target, time_for(version.size, SLOWEST_COPY_BYTES_PER_SECOND), copy).await
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        let key = self.whole_key(key);
        found(self.change(WRITE_ALLOWANCE, || self.backend.delete(&key)).await).map(drop)
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz_page(bytes: &[u8]) -> Option<Vec<Listed>> {
    Some(listing::parse_s3(bytes).or_else(|_| listing::parse_azure(bytes)).ok()?.items)
}
