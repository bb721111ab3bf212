//! The client of one source's store: its keys, credentials, deadlines and retries.
//!
//! A request goes from `Store`, which adds the prefix and retries, to a backend, which makes one attempt. The
//! backends for buckets send it through object_store (`cloud`) or sign it themselves (`rest`). Either way it passes
//! `http`, which turns error responses into `StoreError`s, and leaves through `transport`. An upload first waits for
//! an `UploadPermit` (`uplink`), which `scheduler` grants as memory and the link's `window` allow.

mod advice;
mod azure;
mod backend;
mod checksum;
mod classify;
mod client;
mod cloud;
mod conditions;
mod connect;
mod copy_rate;
mod credentials;
mod download;
mod error;
mod gcs;
mod http;
mod hub;
mod labels;
mod listing;
mod local;
mod local_metadata;
mod location;
#[cfg(test)]
mod loopback_tests;
mod object;
mod range;
mod rate;
mod rest;
mod retry;
mod rights;
mod s3;
mod scheduler;
mod settings;
mod shares;
mod spelling;
mod switchable;
#[cfg(test)]
mod tests;
mod transport;
mod trial;
mod uplink;
mod window;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use tokio::sync::Semaphore;

#[cfg(test)]
pub use backend::{ByteStream, Get};
pub use backend::{Commit, KeyOrder, Part, ReadBackend, Repository, SizeLimits, WriteBackend};
pub use checksum::{Checksum, PartialCrc};
use conditions::{Answer, Conditions, Guard};
pub use conditions::{Condition, ConditionReport, Deletion, Support};
pub use connect::{ConnectError, Discovered, StoreBuilder};
pub use credentials::{Credentials, Principal, ServerDefaults};
use download::Download;
use error::{ProtocolError, Result};
pub use error::{StoreError, found};
pub use labels::Labels;
pub use location::{Location, LocationError, Provider};
pub use object::{
    Attributes, Encryption, Head, Listed, Metadata, ObjectVersion, Page, PageToken, PartTag, Precondition, PutOptions,
    PutTarget, UploadId,
};
pub use rate::RateLimit;
use retry::{Retrier, WriteKind};
pub use rights::IfIdle;
use rights::{CredentialCheck, QUESTION_TIMEOUT};
pub use scheduler::Urgency;
pub use settings::{AddressingStyle, StoreSettings};
use spelling::Spelling;
use switchable::SwitchableBackend;
pub use trial::{Outcome, Trial, TrialReport, try_writes};
use uplink::Uplink;
pub use uplink::{Progress, UploadMemory, UploadPermit};

use crate::clock::{Instant, Timestamp};
use crate::counter::Counter;

/// A symlink is an object with this ending that holds the target, as rclone stores it.
pub const LINK_SUFFIX: &str = ".rclonelink";
/// Hadoop and EMR keep a folder as an empty object with this ending.
pub const HADOOP_FOLDER_SUFFIX: &str = "_$folder$";
/// The root of a bucket has no key, so this one stands in for its directory marker.
pub const ROOT_MARKER: &str = ".tierfs-root/";
pub const MAX_KEY_BYTES: usize = 1024;

const PARALLEL_METADATA_REQUESTS: usize = 96;
/// A failing upload keeps its memory for this long, even while others wait for it.
const KEEP_MEMORY_FOR: Duration = Duration::from_secs(10);

/// The limits that all the stores of a daemon share.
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

    /// It also applies to the transfers that are under way.
    pub fn set_rates(&self, download_rate: Option<u64>, upload_rate: Option<u64>) {
        self.download.set(download_rate);
        self.upload.set(upload_rate);
        self.upload_memory.set_rate_limit(upload_rate);
    }
}

/// The requests and bytes that one store has handled.
#[derive(Default)]
pub struct Traffic {
    pub lists: Counter,
    pub heads: Counter,
    pub gets: Counter,
    pub writes: Counter,
    pub downloaded_bytes: Counter,
    pub uploaded_bytes: Counter,
}

/// One version of one object.
#[derive(Clone)]
pub struct Object {
    pub store: Arc<Store>,
    pub key: String,
    pub version: ObjectVersion,
}

impl Object {
    /// Sends no request until the first read.
    pub fn download(&self, range: Range<u64>) -> Download<'_> {
        self.store.download(&self.key, &self.version, range)
    }

    /// The bytes of a short range. Unlike a download, it waits out a pause that the store asks for.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let started = Instant::now();
        loop {
            match self.download(range.clone()).read((range.end - range.start) as usize).await {
                Err(error) if self.store.wait_out(&error, started).await => {}
                outcome => return outcome,
            }
        }
    }

    pub async fn checksum(&self) -> Result<Option<Checksum>> {
        match self.known_checksum() {
            Some(checksum) => Ok(Some(checksum)),
            None => self.store.checksum(&self.key, &self.version).await,
        }
    }

    /// The store's checksum, if that takes no request.
    pub fn known_checksum(&self) -> Option<Checksum> {
        self.store.backend.checksum_in(&self.version)
    }

    pub fn address(&self) -> String {
        self.store.address(&self.key)
    }

    pub fn url(&self) -> String {
        format!("{}/{}", self.store.url(), self.key)
    }
}

/// The client for one source.
///
/// - Keys given to it and taken from it are relative to `prefix`, which is empty or ends with a slash.
/// - Every request has the rights of one `Principal`.
/// - A request is retried until the store's timeout, so a caller that gets an error need not try again at once.
/// - It shares only `limits` with other stores. Dropping it ends its tasks and closes its connections.
pub struct Store {
    backend: SwitchableBackend,
    url: String,
    root_address: String,
    prefix: String,
    principal: ArcSwap<Principal>,
    keeps_commit: bool,
    retrier: Retrier,
    metadata_permits: Semaphore,
    uplink: Arc<Uplink>,
    conditions: Conditions,
    credential_check: CredentialCheck,
    has_empty_prefix: AtomicBool,
    pub spelling: Spelling,
    pub limits: Limits,
    pub traffic: Traffic,
}

impl Store {
    /// Sends no request. `identity` names the bucket among all stores, and `timeout` limits retries.
    /// Its principal is `Principal::NODE`.
    pub fn new(
        backend: Box<dyn ReadBackend>,
        url: String,
        identity: &str,
        prefix: String,
        timeout: Duration,
        limits: Limits,
    ) -> Self {
        debug_assert!(prefix.is_empty() || prefix.ends_with('/'), "a prefix names a folder");
        Self {
            conditions: Conditions::new(backend.writer()),
            spelling: Spelling::new(backend.may_change_names()),
            backend: SwitchableBackend::new(backend),
            url,
            root_address: format!("{identity}/{prefix}"),
            prefix,
            principal: ArcSwap::from_pointee(Principal::NODE),
            keeps_commit: false,
            credential_check: CredentialCheck::new(),
            has_empty_prefix: false.into(),
            retrier: Retrier::new(timeout),
            metadata_permits: Semaphore::new(PARALLEL_METADATA_REQUESTS),
            uplink: Uplink::new(limits.upload_memory.clone(), limits.upload.clone()),
            limits,
            traffic: Traffic::default(),
        }
    }

    /// For a backend whose requests have other rights than the node's.
    pub fn with_principal(self, principal: Principal) -> Self {
        Self { principal: ArcSwap::from_pointee(principal), ..self }
    }

    /// Succeeds only once the store has answered a request for the source.
    pub async fn connect(settings: StoreSettings, limits: Limits) -> std::result::Result<Self, ConnectError> {
        let (store, _) = StoreBuilder::new(settings, limits).await?.connect().await?;
        Ok(store)
    }

    /// For a repository that is to go on with the commit that was last shown, whichever its revision names now.
    pub fn keeping_commit(self) -> Self {
        Self { keeps_commit: true, ..self }
    }

    pub fn keeps_commit(&self) -> bool {
        self.keeps_commit
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Whose rights its requests have.
    pub fn principal(&self) -> Principal {
        **self.principal.load()
    }

    /// Sends its requests as `other` would from now on, the retries of those under way too. `other` must have the same
    /// URL and address.
    pub fn switch_to(&self, other: &Self) {
        debug_assert!(self.url == other.url && self.root_address == other.root_address, "it is another source");
        self.backend.switch_to(&other.backend);
        self.principal.store(other.principal.load_full());
        self.set_down(other.is_down());
    }

    /// Whether its settings are no longer those that it was built with.
    pub fn has_switched(&self) -> bool {
        self.backend.has_switched()
    }

    /// Logs in again, which reads the files of the credentials anew. True if that has given others.
    pub async fn renew_credentials(&self) -> bool {
        self.backend.renew_credentials(Instant::now()).await
    }

    /// False for a kind of store that has no writes. It says nothing of what the credentials allow.
    pub fn is_writable(&self) -> bool {
        self.backend.writer().is_some()
    }

    /// Names a key among all stores, whichever prefix is mounted.
    pub fn address(&self, key: &str) -> String {
        [&self.root_address, key].concat()
    }

    pub fn key_fits(&self, key: &str) -> bool {
        self.prefix.len() + key.len() <= MAX_KEY_BYTES
    }

    pub fn keeps_name(&self, name: &str) -> bool {
        let loses_backslash = name.contains('\\') && self.spelling.keeps_backslashes() == Some(false);
        !loses_backslash && self.backend.writer().is_none_or(|writer| writer.keeps_name(name))
    }

    pub fn has_real_folders(&self) -> bool {
        self.backend.writer().is_some_and(|writer| writer.has_real_folders())
    }

    /// A store that cannot be written to takes nothing.
    pub fn size_limits(&self) -> SizeLimits {
        self.backend.writer().map_or(SizeLimits { parts: 1, object_bytes: 0 }, |writer| writer.size_limits())
    }

    /// What is known so far. `None` for a store that cannot be written to, and for a folder.
    pub fn conditions(&self) -> Option<ConditionReport> {
        (self.is_writable() && !self.has_real_folders()).then(|| self.conditions.report())
    }

    /// In words, how tierfs has had to adapt to this store so far.
    pub fn quirks(&self) -> Vec<String> {
        let composes = (self.spelling.composes() == Some(true)).then_some("names are stored in composed form (NFC)");
        self.backend.quirks().into_iter().chain(composes).map(str::to_owned).collect()
    }

    /// Whether the latest requests kept failing.
    pub fn is_down(&self) -> bool {
        self.retrier.is_down()
    }

    /// For a store that has been found down or up by requests that were not its own. It holds until one of those tells.
    pub fn set_down(&self, is_down: bool) {
        self.retrier.set_down(is_down);
    }

    /// `is_down` is out of date when no request has been sent for a while. This is not.
    pub fn is_failing_now(&self) -> bool {
        self.retrier.is_down() && self.retrier.has_just_failed()
    }

    pub fn retries(&self) -> u64 {
        self.retrier.retries()
    }

    /// How long one attempt at the cheapest request takes.
    pub async fn ping(&self) -> Result<Duration> {
        let started = Instant::now();
        self.retrier.attempts().read(self.backend.ping(&self.prefix)).await?;
        Ok(started.elapsed())
    }

    /// Why the store refuses its credentials altogether, if it does. It may send one request to find out.
    pub async fn credential_refusal(&self, if_idle: IfIdle) -> Option<StoreError> {
        self.credential_check.refusal(&self.backend, &self.prefix, self.retrier.take_outcomes(), if_idle).await
    }

    /// The store's denial, if its credentials read and cannot write `key`. It is `None` where that stays unclear.
    pub async fn write_denial(&self, key: &str) -> Option<StoreError> {
        let key = self.whole_key(key);
        // A policy goes by a key's start.
        let trial_key = format!("{key}.tierfs-trial-{:08x}", Timestamp::now().0 as u32);
        let asking = rights::write_denial(self.writer().ok()?, &self.prefix, &trial_key);
        tokio::time::timeout(QUESTION_TIMEOUT, asking).await.ok()?
    }

    /// Asks whether the source is a prefix that no key has. `has_empty_prefix` then says so, until one does.
    pub async fn check_for_empty_prefix(&self) -> bool {
        if !self.prefix.is_empty() && !self.is_down() && self.repository().is_none() {
            let page = tokio::time::timeout(QUESTION_TIMEOUT, self.backend.list(&self.prefix, None, Some(1))).await;
            let is_empty = matches!(page, Ok(Ok(page)) if page.items.is_empty() && page.next.is_none());
            self.has_empty_prefix.store(is_empty, Relaxed);
        }
        self.has_empty_prefix()
    }

    pub fn has_empty_prefix(&self) -> bool {
        self.has_empty_prefix.load(Relaxed) && self.traffic.writes.get() == 0
    }

    /// Its commits, if it shows one of a repository.
    pub fn repository(&self) -> Option<&dyn Repository> {
        self.backend.repository()
    }

    /// The commit that its `repository`'s revision names now.
    pub async fn resolve(&self, repository: &dyn Repository) -> Result<Commit> {
        self.read_metadata(&self.traffic.heads, || repository.resolve()).await
    }

    /// For a request from `started` whose retries have ended with `error`. If the store has said when it will work, and
    /// the backend allows so long a pause, this waits until then. True if it has, and the request should be sent again.
    pub async fn wait_out(&self, error: &StoreError, started: Instant) -> bool {
        let Some(pause) = error.retry_after().filter(|pause| !pause.is_zero()) else { return false };
        let is_allowed = started.elapsed().saturating_add(pause) <= self.backend.longest_pause();
        if is_allowed {
            tokio::time::sleep(pause).await;
        }
        is_allowed
    }

    /// One page of the keys that start with `prefix`, rolled up at the next slash.
    pub async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let prefix = self.whole_key(prefix);
        let page = self.read_metadata(&self.traffic.lists, || self.backend.list(&prefix, token, limit)).await?;
        if page.next.is_some() && page.next.as_ref() == token {
            return Err(StoreError::Rejected(ProtocolError::RepeatedPage.into()));
        }
        Ok(Page { items: self.without_prefix(page.items), next: page.next })
    }

    pub fn key_order(&self) -> KeyOrder {
        self.backend.key_order()
    }

    pub fn record_keys_out_of_order(&self) {
        self.backend.record_keys_out_of_order();
    }

    pub fn lists_own_marker(&self) -> bool {
        self.backend.lists_own_marker()
    }

    /// The key of the directory marker of a folder, which ends with a slash or is the root.
    pub fn marker_key<'a>(&self, folder: &'a str) -> &'a str {
        match folder {
            "" if self.has_real_folders() => "./",
            "" if self.prefix.is_empty() => ROOT_MARKER,
            folder => folder,
        }
    }

    pub fn lists_from_any_key(&self) -> bool {
        self.backend.lists_from_any_key()
    }

    /// Like the first page of `list`, but it begins after `key`. Only for a store that `lists_from_any_key`.
    pub async fn list_after(&self, prefix: &str, key: &str) -> Result<Page> {
        let prefix = self.whole_key(prefix);
        let key = self.whole_key(key);
        let page = self.read_metadata(&self.traffic.lists, || self.backend.list_after(&prefix, &key)).await?;
        Ok(Page { items: self.without_prefix(page.items), next: page.next })
    }

    /// At least whichever of `key`, its link and its folder exist.
    pub async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        let key = self.whole_key(key);
        let items = self.read_metadata(&self.traffic.lists, || self.backend.probe(&key)).await?;
        Ok(self.without_prefix(items))
    }

    pub async fn head(&self, key: &str) -> Result<Head> {
        let key = self.whole_key(key);
        self.read_metadata(&self.traffic.heads, || self.backend.head(&key)).await
    }

    pub async fn labels(&self, key: &str) -> Result<Labels> {
        let writer = self.writer()?;
        let key = self.whole_key(key);
        self.read_metadata(&self.traffic.heads, || writer.labels(&key)).await
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        let key = self.whole_key(key);
        self.read_metadata(&self.traffic.heads, || self.backend.checksum(&key, version)).await
    }

    fn download<'a>(&'a self, key: &str, version: &'a ObjectVersion, range: Range<u64>) -> Download<'a> {
        Download::new(&self.backend, &self.retrier, &self.traffic, self.whole_key(key), version, range)
    }

    /// Waits until a body of this size may be read into memory and sent. Users get even shares, and each one's waiters
    /// are served by urgency, and then in order of arrival. Dropping the future leaves the queue.
    ///
    /// A caller that waits for a permit while it holds an unused one can wait for ever.
    pub async fn upload_permit_for(&self, user: u32, bytes: u64, urgency: Urgency) -> UploadPermit {
        self.uplink.permit(user, bytes, urgency).await
    }

    /// The same for what the mount sends of its own accord.
    pub async fn upload_permit(&self, bytes: u64, urgency: Urgency) -> UploadPermit {
        self.upload_permit_for(0, bytes, urgency).await
    }

    pub async fn put(&self, target: &PutTarget, body: Bytes, permit: &UploadPermit) -> Result<ObjectVersion> {
        let writer = self.writer()?;
        let bytes = body.len() as u64;
        let body = &body;
        let put = |target| async move { writer.put(&target, body.clone()).await };
        let version = self
            .write_object(Condition::of_put(&target.expect), target, WriteKind::Upload { bytes, permit }, put)
            .await?;
        self.traffic.uploaded_bytes.add(bytes);
        Ok(version)
    }

    /// Writes a directory marker. Its condition is sent unless the store is known to lack it, and nothing stands in
    /// for it: the caller has just looked, and a marker holds no data.
    pub async fn put_marker(&self, target: &PutTarget) -> Result<()> {
        let writer = self.writer()?;
        let conditional = self.whole_target(target);
        if !self.conditions.support(Condition::of_put(&target.expect)).is_lacking() {
            match self.write(WriteKind::Small, || writer.put(&conditional, Bytes::new())).await {
                Err(error) if error.refuses_condition() => {}
                outcome => return outcome.map(drop),
            }
        }
        let plain = PutTarget { expect: Precondition::Anything, ..conditional };
        self.write(WriteKind::Small, || writer.put(&plain, Bytes::new())).await.map(drop)
    }

    pub async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let writer = self.writer()?;
        let target = self.whole_target(target);
        self.write(WriteKind::Small, || writer.begin_upload(&target)).await
    }

    pub async fn put_part(
        &self,
        target: &PutTarget,
        upload: &UploadId,
        part: &Part,
        permit: &UploadPermit,
    ) -> Result<PartTag> {
        let writer = self.writer()?;
        let target = self.whole_target(target);
        let bytes = part.body.len() as u64;
        let tag = self.write(WriteKind::Upload { bytes, permit }, || writer.put_part(&target, upload, part)).await?;
        self.traffic.uploaded_bytes.add(bytes);
        Ok(tag)
    }

    pub async fn complete(
        &self,
        target: &PutTarget,
        upload: &UploadId,
        parts: &[PartTag],
        size: u64,
    ) -> Result<ObjectVersion> {
        let writer = self.writer()?;
        let complete = |target| async move { writer.complete(&target, upload, parts, size).await };
        self.write_object(Condition::Complete, target, WriteKind::Copy { bytes: size }, complete).await
    }

    /// An upload that is gone already counts as aborted.
    pub async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        let writer = self.writer()?;
        let key = self.whole_key(key);
        found(self.write(WriteKind::Small, || writer.abort(&key, upload)).await)?;
        Ok(())
    }

    pub async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let writer = self.writer()?;
        let from = &self.whole_key(from);
        let copy = |target| async move { writer.copy(from, version, &target).await };
        self.write_object(Condition::Copy, target, WriteKind::Copy { bytes: version.size }, copy).await
    }

    /// Must follow a copy or a multipart upload that is known to have made `version`, even if its answer was lost.
    pub async fn restore_labels(&self, target: &PutTarget, version: &ObjectVersion) -> Result<()> {
        let writer = self.writer()?;
        let target = self.whole_target(target);
        if !writer.may_have_dropped_labels(&target) {
            return Ok(());
        }
        self.write(WriteKind::Small, || writer.restore_labels(&target, version)).await
    }

    /// Whether a copy is known to fail if its source is not the version that was named. Some stores ignore that
    /// condition, but none that enforces the newer one on the destination.
    pub fn pins_copy_sources(&self) -> bool {
        self.conditions.support(Condition::Copy) == Support::Enforced
    }

    /// Deletes the object at `key` if `is_meant` accepts it. Each attempt looks at the object anew, and
    /// deletes only the version that it saw. A directory marker holds no data, and is deleted unseen.
    pub async fn delete(&self, key: &str, is_meant: impl Fn(&Head) -> bool) -> Result<Deletion> {
        let writer = self.writer()?;
        let key = self.whole_key(key);
        if key.ends_with('/') {
            found(self.write(WriteKind::Small, || writer.delete(&key, None)).await)?;
            return Ok(Deletion::Gone);
        }
        let guard = self.guard()?;
        self.write(WriteKind::Small, || guard.delete(&key, &is_meant)).await
    }

    fn guard(&self) -> Result<Guard<'_>> {
        Ok(Guard { conditions: &self.conditions, backend: self.writer()?, heads: &self.traffic.heads })
    }

    fn writer(&self) -> Result<&dyn WriteBackend> {
        self.backend.writer().ok_or_else(|| StoreError::Unsupported("this kind of store cannot be written to".into()))
    }

    fn whole_key(&self, key: &str) -> String {
        [&self.prefix, key].concat()
    }

    fn whole_target(&self, target: &PutTarget) -> PutTarget {
        PutTarget { key: self.whole_key(&target.key), ..target.clone() }
    }

    /// Leaves out any item that lies outside the source.
    fn without_prefix(&self, items: Vec<Listed>) -> Vec<Listed> {
        self.has_empty_prefix.fetch_and(items.is_empty(), Relaxed);
        let strip = |item: Listed| Some(Listed { key: item.key.strip_prefix(&self.prefix)?.to_owned(), ..item });
        items.into_iter().filter_map(strip).collect()
    }

    /// Retries a listing or a HEAD, and adds each attempt to `counter`.
    async fn read_metadata<T, F>(&self, counter: &Counter, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let started = Instant::now();
        let mut attempts = self.retrier.attempts();
        loop {
            // A permit is held for an attempt only, so that an outage's backoff queues nobody.
            let permit = self.metadata_permits.acquire().await;
            counter.add(1);
            let answer = attempts.read(request()).await;
            drop(permit);
            let Err(error) = answer else { return answer };
            if let Err(error) = attempts.recover_from(error, &self.backend).await {
                if !self.wait_out(&error, started).await {
                    return Err(error);
                }
                attempts = self.retrier.attempts();
            }
        }
    }

    /// Retries a request that changes the store.
    async fn write<T, F>(&self, kind: WriteKind<'_>, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.traffic.writes.add(1);
        let started = Instant::now();
        let mut attempts = self.retrier.attempts();
        let mut has_failed_before = false;
        loop {
            let error = match attempts.write(kind, request()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            if has_failed_before && started.elapsed() >= KEEP_MEMORY_FOR && self.is_starving_others(kind).await {
                return Err(error);
            }
            has_failed_before = true;
            attempts.recover_from(error, &self.backend).await?;
        }
    }

    /// Whether a failing upload holds memory that others could use. In an outage they could not.
    async fn is_starving_others(&self, kind: WriteKind<'_>) -> bool {
        let WriteKind::Upload { permit, .. } = kind else { return false };
        permit.should_yield_memory() && self.ping().await.is_ok()
    }

    /// Retries a request that makes an object, if the target's precondition holds. It may use the request to find out
    /// what the store does with that kind of condition.
    async fn write_object<F>(
        &self,
        condition: Condition,
        target: &PutTarget,
        kind: WriteKind<'_>,
        request: impl Fn(PutTarget) -> F,
    ) -> Result<ObjectVersion>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        let guard = self.guard()?;
        let target = self.whole_target(target);
        let write = || self.write(kind, || guard.write(condition, &target, &request));
        let Some(_question) = self.conditions.question(condition, &target.expect, kind.bytes()) else {
            return write().await;
        };
        let (answer, version) = if condition == Condition::Create {
            let version = write().await?;
            if self.conditions.support(condition) == Support::Refused {
                return Ok(version);
            }
            (self.write(kind, || guard.ask_after(&target, &version, &request)).await?, Some(version))
        } else {
            (self.write(kind, || guard.ask_before(&target, &request)).await?, None)
        };
        if let Answer::CarriedOut(version) = answer {
            let support = if condition.is_settled_by(&target.expect) { Support::Ignored } else { Support::Unproven };
            self.conditions.record(condition, support);
            return Ok(version);
        }
        let version = match version {
            Some(version) => version,
            None => write().await?,
        };
        // It has now held back a false condition, and taken a true one.
        if let Answer::HeldBack = answer {
            self.conditions.record(condition, Support::Enforced);
        }
        Ok(version)
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz_page(bytes: &[u8]) -> Option<Vec<Listed>> {
    let page = listing::parse_s3(bytes).or_else(|_| listing::parse_azure(bytes)).ok()?;
    Some(page.items)
}
