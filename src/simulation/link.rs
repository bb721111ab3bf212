//! One node's way to the store: a `ReadBackend` with latency, a slow uplink, errors and lost answers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use fastrand::Rng;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::bucket::{Bucket, Dialect, Multipart};
use super::oracle::Guard;
use super::world::{World, brief};
use crate::clock::Timestamp;
use crate::store::{
    ByteStream, Checksum, Condition, Get, Head, KeyOrder, Labels, Metadata, ObjectVersion, Page, PageToken, Part,
    PartTag, Precondition, Progress, PutTarget, ReadBackend, SizeLimits, StoreError, Support, UploadId, WriteBackend,
};

type Result<T> = std::result::Result<T, StoreError>;

const SLICE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default)]
pub struct LinkConditions {
    pub longest_delay_millis: u64,
    /// Shared by all requests. `None` is as fast as can be.
    pub bytes_per_second: Option<u64>,
    pub errors_in_100: u8,
    pub lost_answers_in_100: u8,
    pub down_until: Timestamp,
    /// Writes to keys that start with this are denied.
    pub denied: Option<String>,
    /// Every GET is denied. Listings and HEADs are not.
    pub denies_reads: bool,
}

impl LinkConditions {
    pub fn random(random: &mut Rng) -> Self {
        Self {
            longest_delay_millis: [2, 30, 300][random.usize(..3)],
            bytes_per_second: None,
            errors_in_100: [0, 0, 5, 15][random.usize(..4)],
            lost_answers_in_100: [0, 0, 5, 15][random.usize(..4)],
            ..Self::default()
        }
    }

    pub fn has_failures(&self) -> bool {
        self.errors_in_100 + self.lost_answers_in_100 > 0 || self.down_until > Timestamp::default()
    }
}

pub struct Link {
    world: Arc<World>,
    node: usize,
    conditions: Arc<Mutex<LinkConditions>>,
    /// Each body that is on its way holds a clone.
    senders: Arc<()>,
    uploads_begun: AtomicU64,
}

fn unavailable(why: &str) -> StoreError {
    StoreError::Unavailable(why.into())
}

impl Link {
    pub fn new(world: Arc<World>, node: usize, conditions: Arc<Mutex<LinkConditions>>) -> Self {
        Self { world, node, conditions, senders: Arc::default(), uploads_begun: AtomicU64::new(0) }
    }

    async fn send_body(&self, bytes: usize) {
        let _sender = self.senders.clone();
        let mut left = bytes as f64;
        loop {
            let Some(rate) = self.conditions.lock().bytes_per_second.filter(|_| left > 0.0) else { return };
            let piece = rate as f64 * SLICE.as_secs_f64() / (Arc::strong_count(&self.senders) - 1) as f64;
            Progress::current().advance((left.ceil() - (left - piece).max(0.0).ceil()) as usize).await;
            sleep(SLICE).await;
            left -= piece;
        }
    }

    /// The request takes effect at one instant, between its way there and its way back.
    async fn request<T>(&self, effect: impl FnOnce(&mut Bucket) -> Result<T>) -> Result<T> {
        let conditions = self.conditions.lock().clone();
        let delay = || sleep(Duration::from_millis(fastrand::u64(1..=conditions.longest_delay_millis.max(1))));
        delay().await;
        if Timestamp::now() < conditions.down_until || fastrand::u8(..100) < conditions.errors_in_100 {
            return Err(unavailable("the store is unavailable"));
        }
        let outcome = effect(&mut self.world.bucket.lock());
        delay().await;
        if fastrand::u8(..100) < conditions.lost_answers_in_100 {
            return Err(unavailable("the answer was lost"));
        }
        outcome
    }

    fn dialect(&self) -> Dialect {
        self.world.bucket.lock().dialect
    }

    fn check_allowed(&self, key: &str) -> Result<()> {
        let is_denied = self.conditions.lock().denied.as_ref().is_some_and(|denied| key.starts_with(denied));
        if is_denied { Err(StoreError::Denied("by policy".into())) } else { Ok(()) }
    }

    fn write(
        &self,
        bucket: &mut Bucket,
        target: &PutTarget,
        bytes: Bytes,
        metadata: Metadata,
        support: Support,
    ) -> Result<ObjectVersion> {
        let key = &target.key;
        self.check_allowed(key)?;
        if support == Support::Refused && target.expect != Precondition::Anything {
            return Err(StoreError::Unsupported("a condition".into()));
        }
        let guard = if support == Support::Enforced { Guard::Condition } else { Guard::Head };
        if guard == Guard::Condition && !target.expect.allows(bucket.objects.get(key).map(|object| &object.version)) {
            self.world.log(|| format!("node {}   PUT {key} is refused", self.node));
            return Err(StoreError::Changed);
        }
        self.world.log(|| format!("node {}   PUT {key} {}", self.node, brief(&bytes)));
        let object = bucket.new_object(bytes, metadata, Some(self.node));
        let mut oracle = self.world.oracle.lock();
        if let Some(old) = bucket.objects.insert(key.clone(), object.clone()).filter(|old| old.bytes != object.bytes) {
            oracle.check_destruction(self.node, key, &old, guard);
        }
        oracle.record_seen(self.node, key, &object.version);
        oracle.check_bucket(bucket);
        Ok(object.version)
    }
}

#[async_trait]
impl ReadBackend for Link {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let page = self.request(|bucket| Ok(bucket.list(prefix, token, limit))).await?;
        let mut oracle = self.world.oracle.lock();
        for item in &page.items {
            oracle.record_seen(self.node, &item.key, &item.version);
        }
        Ok(page)
    }

    fn key_order(&self) -> KeyOrder {
        if self.dialect().lists_in_order { KeyOrder::Bytes } else { KeyOrder::None }
    }

    fn lists_from_any_key(&self) -> bool {
        self.dialect().lists_in_order
    }

    async fn list_after(&self, prefix: &str, key: &str) -> Result<Page> {
        // This bucket's tokens are keys.
        self.list(prefix, Some(&PageToken(key.to_owned())), None).await
    }

    async fn head(&self, key: &str) -> Result<Head> {
        self.request(|bucket| {
            let mut oracle = self.world.oracle.lock();
            oracle.record_head(self.node, key);
            let head = bucket.objects.get(key).ok_or(StoreError::NotFound)?.head();
            // There a lookup is a HEAD, so programs see what one has found.
            if !bucket.dialect.lists_in_order {
                oracle.record_seen(self.node, key, &head.version);
            }
            Ok(head)
        })
        .await
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        let bytes = self.request(|bucket| {
            if self.conditions.lock().denies_reads {
                return Err(StoreError::Denied("by policy".into()));
            }
            let object = bucket.objects.get(get.key).ok_or(StoreError::NotFound)?;
            if object.version != *get.version {
                return Err(StoreError::Changed);
            }
            Ok(object.bytes.slice(get.range.start as usize..get.range.end as usize))
        });
        Ok((stream::iter([Ok(bytes.await?)]).boxed(), None))
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for Link {
    fn known_support(&self, _: Condition) -> Support {
        if self.dialect().is_unknown { Support::Unknown } else { Support::Enforced }
    }

    fn size_limits(&self) -> SizeLimits {
        SizeLimits { parts: 10_000, object_bytes: 5 << 40 }
    }

    async fn labels(&self, key: &str) -> Result<Labels> {
        // The seeds that tests name were found without this request, and must keep their course.
        if self.dialect().is_unknown {
            self.request(|bucket| bucket.objects.get(key).map(drop).ok_or(StoreError::NotFound)).await?;
        }
        Ok(Labels::default())
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        self.send_body(body.len()).await;
        self.request(|bucket| self.write(bucket, target, body, target.metadata.clone(), bucket.dialect.on_puts)).await
    }

    /// It takes no time, so that the seeds that tests name keep their course. It is never refused: a denial stands for
    /// a right that is taken away once a file has been created.
    async fn pretend_to_write(&self, _: &str) -> Result<()> {
        Err(StoreError::NotFound)
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let id = format!("{}-{}", Timestamp::now().0, self.uploads_begun.fetch_add(1, Relaxed));
        self.request(|bucket| {
            self.check_allowed(&target.key)?;
            let upload = Multipart { metadata: target.metadata.clone(), parts: Default::default() };
            bucket.uploads.insert(id.clone(), upload);
            Ok(UploadId(id))
        })
        .await
    }

    async fn put_part(&self, _: &PutTarget, upload: &UploadId, part: &Part) -> Result<PartTag> {
        self.send_body(part.body.len()).await;
        self.request(|bucket| {
            bucket.uploads.get_mut(&upload.0).ok_or(StoreError::NotFound)?.parts.insert(part.index, part.body.clone());
            Ok(PartTag(part.index.to_string()))
        })
        .await
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, tags: &[PartTag], _: u64) -> Result<ObjectVersion> {
        self.request(|bucket| {
            let Multipart { metadata, parts } = bucket.uploads.get(&upload.0).ok_or(StoreError::NotFound)?;
            let parts: Vec<Bytes> = tags.iter().map(|tag| parts[&tag.0.parse().unwrap()].clone()).collect();
            let version =
                self.write(bucket, to, parts.concat().into(), metadata.clone(), bucket.dialect.on_completions)?;
            bucket.uploads.remove(&upload.0);
            Ok(version)
        })
        .await
    }

    async fn abort(&self, _: &str, upload: &UploadId) -> Result<()> {
        self.request(|bucket| bucket.uploads.remove(&upload.0).map(drop).ok_or(StoreError::NotFound)).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        self.request(|bucket| {
            let source = bucket.objects.get(from).ok_or(StoreError::NotFound)?;
            if source.version != *version {
                return Err(StoreError::Changed);
            }
            let bytes = source.bytes.clone();
            self.world.oracle.lock().record_content(self.node, &bytes);
            self.write(bucket, target, bytes, target.metadata.clone(), bucket.dialect.on_copies)
        })
        .await
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        self.request(|bucket| {
            self.check_allowed(key)?;
            if bucket.dialect.on_deletes == Support::Refused && seen.is_some() {
                return Err(StoreError::Unsupported("a condition".into()));
            }
            let guard = if bucket.dialect.on_deletes == Support::Enforced { Guard::Condition } else { Guard::Head };
            let differs = |seen: &Head| bucket.objects.get(key).is_some_and(|object| object.version != seen.version);
            if guard == Guard::Condition && seen.is_some_and(differs) {
                return Err(StoreError::Changed);
            }
            let old = bucket.objects.remove(key).ok_or(StoreError::NotFound)?;
            self.world.log(|| format!("node {}   DELETE {key} {}", self.node, brief(&old.bytes)));
            let mut oracle = self.world.oracle.lock();
            oracle.check_destruction(self.node, key, &old, guard);
            oracle.check_bucket(bucket);
            Ok(())
        })
        .await
    }
}
