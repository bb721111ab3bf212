//! Lets a store change its credentials, its region or its endpoint while it is in use.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use bytes::Bytes;

use super::backend::{ByteStream, Commit, Get, KeyOrder, Part, ReadBackend, Repository, SizeLimits, WriteBackend};
use super::checksum::Checksum;
use super::conditions::{Condition, Support};
use super::error::{Result, StoreError};
use super::labels::Labels;
use super::object::{Head, Listed, ObjectVersion, Page, PageToken, PartTag, PutTarget, UploadId};
use crate::clock::Instant;
use crate::sync::Mutex;

/// Passes each call on to the backend of that moment. A call is one attempt, so an attempt that is under way ends with
/// the old backend, and its retry has the new one. The old one is dropped with its last attempt.
pub struct SwitchableBackend {
    current: ArcSwap<Box<dyn ReadBackend>>,
    /// Held through a switch, and while a commit is shown, so that the new backend misses none.
    switched_at: Mutex<Option<Instant>>,
}

impl SwitchableBackend {
    pub fn new(backend: Box<dyn ReadBackend>) -> Self {
        Self { current: ArcSwap::from_pointee(backend), switched_at: Mutex::default() }
    }

    /// Takes over the backend of `other`, which must be for the same bucket or repository.
    pub fn switch_to(&self, other: &Self) {
        let mut switched_at = self.switched_at.lock();
        self.replace(other.current());
        *switched_at = Some(Instant::now());
    }

    /// The same for a backend that was built while its store was down, and has turned out to have the wrong region,
    /// endpoint or addressing style. `other` has the first settings, so this does nothing after a switch.
    pub fn correct(&self, other: &Self) {
        let switched_at = self.switched_at.lock();
        if switched_at.is_none() {
            self.replace(other.current());
        }
    }

    pub fn has_switched(&self) -> bool {
        self.switched_at.lock().is_some()
    }

    fn replace(&self, next: Arc<Box<dyn ReadBackend>>) {
        let previous = self.current();
        if let Some((previous, next)) = previous.repository().zip(next.repository()) {
            next.show(previous.commit());
        }
        if previous.key_order() == KeyOrder::None {
            next.record_keys_out_of_order();
        }
        self.current.store(next);
    }

    fn current(&self) -> Arc<Box<dyn ReadBackend>> {
        self.current.load_full()
    }
}

fn writer_of(backend: &dyn ReadBackend) -> Result<&dyn WriteBackend> {
    backend.writer().ok_or_else(|| StoreError::Unsupported("this kind of store cannot be written to".into()))
}

#[async_trait]
#[deny(clippy::missing_trait_methods, reason = "a default would hide the backend's own")]
impl ReadBackend for SwitchableBackend {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        self.current().list(prefix, token, limit).await
    }

    fn key_order(&self) -> KeyOrder {
        self.current.load().key_order()
    }

    fn record_keys_out_of_order(&self) {
        self.current.load().record_keys_out_of_order();
    }

    fn lists_own_marker(&self) -> bool {
        self.current.load().lists_own_marker()
    }

    fn lists_from_any_key(&self) -> bool {
        self.current.load().lists_from_any_key()
    }

    async fn list_after(&self, prefix: &str, key: &str) -> Result<Page> {
        self.current().list_after(prefix, key).await
    }

    async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        self.current().probe(key).await
    }

    async fn head(&self, key: &str) -> Result<Head> {
        self.current().head(key).await
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        self.current().get(get).await
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        self.current().checksum(key, version).await
    }

    fn checksum_in(&self, version: &ObjectVersion) -> Option<Checksum> {
        self.current.load().checksum_in(version)
    }

    async fn log_in(&self) -> Result<()> {
        self.current().log_in().await
    }

    async fn ping(&self, prefix: &str) -> Result<()> {
        self.current().ping(prefix).await
    }

    fn longest_pause(&self) -> Duration {
        self.current.load().longest_pause()
    }

    fn may_change_names(&self) -> bool {
        self.current.load().may_change_names()
    }

    fn quirks(&self) -> Vec<&'static str> {
        self.current.load().quirks()
    }

    async fn renew_credentials(&self, since: Instant) -> bool {
        let has_switched = self.switched_at.lock().is_some_and(|at| at >= since);
        has_switched || self.current().renew_credentials(since).await
    }

    fn repository(&self) -> Option<&dyn Repository> {
        self.current.load().repository().is_some().then_some(self)
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        self.current.load().writer().is_some().then_some(self)
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods, reason = "a default would hide the backend's own")]
impl WriteBackend for SwitchableBackend {
    async fn labels(&self, key: &str) -> Result<Labels> {
        writer_of(&**self.current())?.labels(key).await
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        writer_of(&**self.current())?.put(target, body).await
    }

    async fn pretend_to_write(&self, key: &str) -> Result<()> {
        writer_of(&**self.current())?.pretend_to_write(key).await
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        writer_of(&**self.current())?.begin_upload(target).await
    }

    async fn put_part(&self, target: &PutTarget, upload: &UploadId, part: &Part) -> Result<PartTag> {
        writer_of(&**self.current())?.put_part(target, upload, part).await
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        writer_of(&**self.current())?.complete(to, upload, parts, size).await
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        writer_of(&**self.current())?.abort(key, upload).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        writer_of(&**self.current())?.copy(from, version, target).await
    }

    async fn restore_labels(&self, target: &PutTarget, version: &ObjectVersion) -> Result<()> {
        writer_of(&**self.current())?.restore_labels(target, version).await
    }

    async fn copy_as_if_large(&self, from: &str, version: &ObjectVersion, to: &PutTarget) -> Result<ObjectVersion> {
        writer_of(&**self.current())?.copy_as_if_large(from, version, to).await
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        writer_of(&**self.current())?.delete(key, seen).await
    }

    fn may_have_dropped_labels(&self, target: &PutTarget) -> bool {
        self.current.load().writer().is_some_and(|writer| writer.may_have_dropped_labels(target))
    }

    fn known_support(&self, condition: Condition) -> Support {
        self.current.load().writer().map_or(Support::Refused, |writer| writer.known_support(condition))
    }

    fn size_limits(&self) -> SizeLimits {
        self.current.load().writer().map_or(SizeLimits { parts: 1, object_bytes: 0 }, |writer| writer.size_limits())
    }

    fn keeps_name(&self, name: &str) -> bool {
        self.current.load().writer().is_none_or(|writer| writer.keeps_name(name))
    }

    fn has_real_folders(&self) -> bool {
        self.current.load().writer().is_some_and(|writer| writer.has_real_folders())
    }
}

#[async_trait]
#[deny(clippy::missing_trait_methods, reason = "a default would hide the backend's own")]
impl Repository for SwitchableBackend {
    fn commit(&self) -> Commit {
        self.current.load().repository().map(|repository| repository.commit()).unwrap_or_default()
    }

    fn url_at_commit(&self) -> String {
        self.current.load().repository().map(|repository| repository.url_at_commit()).unwrap_or_default()
    }

    async fn resolve(&self) -> Result<Commit> {
        let no_commits = || StoreError::Unsupported("this kind of store has no commits".into());
        self.current().repository().ok_or_else(no_commits)?.resolve().await
    }

    fn show(&self, commit: Commit) {
        let _no_switch = self.switched_at.lock();
        if let Some(repository) = self.current.load().repository() {
            repository.show(commit);
        }
    }
}
