//! `Store` over a backend in memory, on a paused clock.

use std::collections::BTreeMap;

use async_trait::async_trait;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::*;
use crate::clock::Timestamp;
use crate::sync::Mutex;

const MIB: u64 = 1 << 20;
const PART: u64 = 8 * MIB;
const TIMEOUT: Duration = Duration::from_secs(60);
const LATENCY: Duration = Duration::from_millis(30);
const COPY_DURATION: Duration = Duration::from_secs(1000);

type Objects = BTreeMap<String, ObjectVersion>;

/// What the store does with a write once it has all of it.
enum Reply {
    Accept,
    Fail(StoreError),
    Hang,
}

struct Write<'a> {
    key: &'a str,
    is_conditional: bool,
    /// How many writes came before it.
    number: usize,
}

/// It may change the objects, as another writer would. A listing is put to it as a write of the empty key.
type Rule = Box<dyn Fn(&Write, &mut Objects) -> Reply + Send + Sync>;

struct Bucket {
    link: RateLimit,
    rule: Rule,
    objects: Mutex<Objects>,
    writes: Counter,
}

impl Bucket {
    async fn receive(&self, key: &str, expect: &Precondition) -> Result<()> {
        sleep(LATENCY).await;
        let write =
            Write { key, is_conditional: *expect != Precondition::Anything, number: self.writes.get() as usize };
        self.writes.add(1);
        let reply = (self.rule)(&write, &mut self.objects.lock());
        match reply {
            Reply::Accept if expect.allows(self.objects.lock().get(key)) => Ok(()),
            Reply::Accept => Err(StoreError::Changed),
            Reply::Fail(error) => Err(error),
            Reply::Hang => std::future::pending().await,
        }
    }
}

fn version(etag: &str) -> ObjectVersion {
    ObjectVersion::new(etag, 0)
}

#[async_trait]
impl ReadBackend for Arc<Bucket> {
    async fn list(&self, _: &str, _: Option<&PageToken>, _: Option<usize>) -> Result<Page> {
        let write = Write { key: "", is_conditional: false, number: usize::MAX };
        match (self.rule)(&write, &mut self.objects.lock()) {
            Reply::Fail(error) => Err(error),
            _ => Ok(Page::default()),
        }
    }

    async fn head(&self, key: &str) -> Result<Head> {
        let version = self.objects.lock().get(key).cloned().ok_or(StoreError::NotFound)?;
        Ok(Head { version, modified: Timestamp::default(), metadata: Metadata::default(), version_id: None })
    }

    async fn get(&self, _: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        unimplemented!()
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for Arc<Bucket> {
    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let progress = Progress::current();
        for piece in body.chunks(progress.piece_bytes()) {
            progress.advance(piece.len()).await;
            self.link.take(piece.len() as u64).await;
        }
        self.receive(&target.key, &target.expect).await?;
        self.objects.lock().insert(target.key.clone(), version("ours"));
        Ok(version("ours"))
    }

    async fn copy(&self, _: &str, _: &ObjectVersion, _: &PutTarget) -> Result<ObjectVersion> {
        sleep(COPY_DURATION).await;
        Ok(version("copy"))
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        self.receive(key, &seen.map_or(Precondition::Anything, |head| Precondition::Version(head.version.clone())))
            .await?;
        self.objects.lock().remove(key);
        Ok(())
    }

    fn known_support(&self, _: Condition) -> Support {
        Support::Unknown
    }

    fn size_limits(&self) -> SizeLimits {
        SizeLimits { parts: 10_000, object_bytes: 1 << 40 }
    }

    async fn begin_upload(&self, _: &PutTarget) -> Result<UploadId> {
        unimplemented!()
    }

    async fn put_part(&self, _: &PutTarget, _: &UploadId, _: &Part) -> Result<PartTag> {
        unimplemented!()
    }

    async fn complete(&self, _: &PutTarget, _: &UploadId, _: &[PartTag], _: u64) -> Result<ObjectVersion> {
        unimplemented!()
    }

    async fn abort(&self, _: &str, _: &UploadId) -> Result<()> {
        unimplemented!()
    }
}

struct Setup {
    link_rate: Option<u64>,
    upload_limit: Option<u64>,
}

const FAST: Setup = Setup { link_rate: None, upload_limit: None };

impl Setup {
    fn start(self, rule: impl Fn(&Write, &mut Objects) -> Reply + Send + Sync + 'static) -> (Store, Arc<Bucket>) {
        let bucket = Arc::new(Bucket {
            link: RateLimit::new(self.link_rate),
            rule: Box::new(rule),
            objects: Mutex::default(),
            writes: Counter::default(),
        });
        let limits = Limits::new(None, self.upload_limit, 4 * PART);
        let store = Store::new(Box::new(bucket.clone()), "test".into(), "test", String::new(), TIMEOUT, limits);
        (store, bucket)
    }
}

fn blip() -> Reply {
    Reply::Fail(StoreError::Unavailable("HTTP 503".into()))
}

fn target(key: &str, expect: Precondition) -> PutTarget {
    PutTarget::new(key, expect)
}

async fn upload(store: &Store, key: &str, bytes: u64, urgency: Urgency) -> Result<ObjectVersion> {
    let permit = store.upload_permit(bytes, urgency).await;
    store.put(&target(key, Precondition::Anything), vec![0; bytes as usize].into(), &permit).await
}

/// Like the parts of one file, they all end at the first error.
async fn upload_parts(store: &Store, key: &str, parts: usize, urgency: Urgency) -> Result<()> {
    let uploads = (0..parts).map(|_| upload(store, key, PART, urgency));
    let mut uploads: futures_util::stream::FuturesUnordered<_> = uploads.collect();
    while futures_util::TryStreamExt::try_next(&mut uploads).await?.is_some() {}
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_link_carries_each_part_once_and_is_never_idle() {
    let (store, bucket) = Setup { link_rate: Some(2_000_000), ..FAST }.start(|_, _| Reply::Accept);
    let started = Instant::now();
    upload_parts(&store, "file", 25, Urgency::Batch).await.unwrap();
    assert_eq!((bucket.writes.get(), store.retries()), (25, 0));
    assert!(started.elapsed() < Duration::from_secs(108), "{:?}", started.elapsed());
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_outlasts_the_timeout_is_retried_but_not_for_ever() {
    let slow = || Setup { link_rate: Some(50_000), ..FAST };
    let (store, _) = slow().start(|write, _| if write.number == 0 { Reply::Hang } else { Reply::Accept });
    upload(&store, "file", PART, Urgency::Batch).await.unwrap();
    assert_eq!(store.retries(), 1);

    let (store, bucket) = slow().start(|_, _| blip());
    upload(&store, "file", PART, Urgency::Batch).await.unwrap_err();
    assert_eq!(bucket.writes.get(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_small_awaited_upload_passes_the_backlog_and_the_limit_still_holds() {
    for rate in [5_000_000, 200_000] {
        let (store, _) = Setup { upload_limit: Some(rate), ..FAST }.start(|_, _| Reply::Accept);
        let started = Instant::now();
        let fsyncs = async {
            for _ in 0..10 {
                sleep(Duration::from_millis(300)).await;
                let asked = Instant::now();
                upload(&store, "small", 100_000, Urgency::Awaited).await.unwrap();
                assert!(asked.elapsed() < Duration::from_millis(600), "{:?}", asked.elapsed());
            }
        };
        tokio::join!(biased; upload_parts(&store, "large", 6, Urgency::First), fsyncs).0.unwrap();
        let least = Duration::from_secs_f64((6 * PART + 1_000_000) as f64 / rate as f64);
        assert!(started.elapsed().abs_diff(least) < Duration::from_millis(500), "{:?}", started.elapsed());
        assert_eq!(store.retries(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_that_never_arrives_does_not_starve_background_uploads() {
    let hang: fn() -> Reply = || Reply::Hang;
    for (stuck, is_window_open) in [(hang, false), (hang, true), (blip, false), (blip, true)] {
        let (store, _) = FAST.start(move |write, _| if write.key == "stuck" { stuck() } else { Reply::Accept });
        if is_window_open {
            upload(&store, "earlier", PART, Urgency::Batch).await.unwrap();
        }
        let for_ever = async {
            loop {
                upload_parts(&store, "stuck", 20, Urgency::First).await.unwrap_err();
                sleep(Duration::from_secs(1)).await;
            }
        };
        let others = async {
            sleep(Duration::from_secs(1)).await;
            upload_parts(&store, "background", 10, Urgency::Background).await.unwrap();
        };
        tokio::select! {
            biased;
            _ = for_ever => {}
            outcome = tokio::time::timeout(2 * TIMEOUT, others) => outcome.expect("they were starved"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_uploads_keep_their_memory_until_the_timeout() {
    let ends = Instant::now() + TIMEOUT - Duration::from_secs(5);
    let (store, _) = FAST.start(move |_, _| if Instant::now() < ends { blip() } else { Reply::Accept });
    upload_parts(&store, "file", 10, Urgency::Batch).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_wait_or_attempt_gives_back_all_that_it_held() {
    let (store, _) = FAST.start(|write, _| if write.key == "stuck" { Reply::Hang } else { Reply::Accept });
    let cancelled = join_all((0..10).map(|_| upload(&store, "stuck", PART, Urgency::First)));
    tokio::time::timeout(Duration::from_secs(1), cancelled).await.unwrap_err();
    let whole_memory = store.upload_permit(4 * PART, Urgency::Background);
    assert!(futures_util::FutureExt::now_or_never(whole_memory).is_some());
}

#[tokio::test(start_paused = true)]
async fn a_slow_copy_gets_enough_time_in_the_end() {
    let (store, _) = FAST.start(|_, _| Reply::Accept);
    let source = ObjectVersion::new("old", 1000 * MIB);
    let mut failures = 0;
    while store.copy("from", &source, &target("to", Precondition::Anything)).await.is_err() {
        failures += 1;
        assert!(failures <= 3);
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_spares_an_object_that_comes_after_its_look_or_between_its_attempts() {
    for reply in [|| Reply::Accept, blip] {
        let (store, bucket) = FAST.start(move |_, objects| {
            objects.insert("file".into(), version("theirs"));
            reply()
        });
        bucket.objects.lock().insert("file".into(), version("old"));
        assert_eq!(store.delete("file", |head| head.version == version("old")).await, Ok(Deletion::Spared));
        assert_eq!(bucket.objects.lock()["file"], version("theirs"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_absent_key_is_gone_and_a_directory_marker_is_deleted_unseen() {
    let (store, bucket) = FAST.start(|_, _| Reply::Accept);
    assert_eq!(store.delete("absent", |_| false).await, Ok(Deletion::Gone));
    assert_eq!(bucket.writes.get(), 0);
    bucket.objects.lock().insert("folder/".into(), version("old"));
    assert_eq!(store.delete("folder/", |_| false).await, Ok(Deletion::Gone));
    assert!(bucket.objects.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn without_conditional_writes_each_attempt_checks_first() {
    let (store, bucket) = FAST.start(|write, objects| {
        if write.is_conditional {
            return Reply::Fail(StoreError::Unsupported("HTTP 501".into()));
        }
        match objects.insert("file".into(), version("theirs")) {
            None => blip(),
            Some(_) => Reply::Accept,
        }
    });
    let permit = store.upload_permit(0, Urgency::Batch).await;
    assert_eq!(
        store.put(&target("file", Precondition::Nothing), Bytes::new(), &permit).await,
        Err(StoreError::Changed)
    );
    assert_eq!(bucket.objects.lock()["file"], version("theirs"));
}

#[tokio::test(start_paused = true)]
async fn a_store_that_refuses_conditions_is_asked_only_once() {
    let refuse = || Reply::Fail(StoreError::Unsupported("HTTP 501".into()));
    let (store, bucket) = FAST.start(move |write, _| if write.is_conditional { refuse() } else { Reply::Accept });
    let permit = store.upload_permit(0, Urgency::Batch).await;
    store.put(&target("first", Precondition::Nothing), Bytes::new(), &permit).await.unwrap();
    assert_eq!(store.delete("first", |_| true).await, Ok(Deletion::Gone));
    let before = bucket.writes.get();
    store.put(&target("second", Precondition::Nothing), Bytes::new(), &permit).await.unwrap();
    assert_eq!(store.delete("second", |_| true).await, Ok(Deletion::Gone));
    assert_eq!(bucket.writes.get() - before, 2);
}

#[tokio::test(start_paused = true)]
async fn the_shared_scheduler_forgets_a_store_once_its_last_permit_is_gone() {
    let (store, _) = FAST.start(|_, _| Reply::Accept);
    let memory = store.limits.upload_memory.clone();
    let permit = store.upload_permit(PART, Urgency::Batch).await;
    drop(store);
    assert_eq!(memory.link_count(), 1);
    drop(permit);
    assert_eq!(memory.link_count(), 0);
}

#[test]
fn the_time_of_writing_is_stored_in_nanoseconds() {
    let written = Some(Timestamp::from_parts(1_700_000_000, 5));
    let pairs = Metadata { written, ..Metadata::default() }.to_pairs();
    assert_eq!(pairs, [("tierfstime", "1700000000000000005".to_owned())]);
    assert_eq!(Metadata::from_pairs(|key| (key == pairs[0].0).then_some(&pairs[0].1)).written, written);
}
