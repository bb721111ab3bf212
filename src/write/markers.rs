//! Writing directory markers, which carry a folder's attributes and time, and say that its entries have attributes too.
//!
//! - A marker is stored before anything that it covers, and a folder's rights before anything below it. So no other
//!   node sees a private name with the default mode.
//! - Every write merges with the marker that the store has, since other nodes write it too.
//! - A folder's time follows later, and never brings back a marker that has been deleted.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::OwnedMutexGuard;

use super::queue::{AttemptError, Change, path_of};
use super::sender::signature;
use super::shared_queue::SharedQueue;
use crate::clock::{Instant, Timestamp};
use crate::namespace::{Access, AttributeSource, Kind, Marker, MarkerRecord, SourcePath};
use crate::paths;
use crate::runtime::Pool;
use crate::store::{
    Attributes, HADOOP_FOLDER_SUFFIX, Head, Labels, Metadata, Precondition, PutTarget, Store, StoreError, found,
};
use crate::sync::Mutex;

/// For this long after it was read, a marker is taken to be there still. A refusal is remembered as long.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
/// After so many lost races, the write goes with no condition.
const CONDITIONAL_ROUNDS: usize = 3;
const PARALLEL_TIMES: usize = 32;
/// `sync` waits for the time of a folder no longer than this.
const TIME_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REFUSALS: u64 = 10_000;

type Result<T> = std::result::Result<T, StoreError>;

/// Attributes that a program has given a folder.
#[derive(Clone, Copy)]
struct Setting {
    attributes: Attributes,
    made_at: Timestamp,
}

impl Setting {
    fn of(change: &Change) -> Option<Self> {
        Some(Self { attributes: change.folder_attributes()?, made_at: change.closed_at })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum IfMissing {
    Create,
    Leave,
}

/// The last write of one folder's marker, if it has failed. Those who were waiting behind it fail with it.
type LastFailure = Option<(Instant, StoreError)>;

pub struct MarkerWriter {
    queue: Arc<SharedQueue>,
    /// By path: the lock of each folder whose marker is being written or deleted.
    turns: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<LastFailure>>>>,
    /// By path: when the store last refused a marker that no program had asked for.
    refusals: moka::sync::Cache<String, Instant>,
}

impl MarkerWriter {
    pub fn new(queue: Arc<SharedQueue>) -> Self {
        Self { queue, turns: Mutex::default(), refusals: moka::sync::Cache::new(MAX_REFUSALS) }
    }

    fn store(&self) -> &Store {
        &self.queue.source.store
    }

    fn marks_entries(&self) -> bool {
        self.queue.namespace.markers.source() != AttributeSource::Listing
    }

    async fn take_turn(&self, folder: &SourcePath) -> OwnedMutexGuard<LastFailure> {
        let lock = {
            let mut turns = self.turns.lock();
            turns.retain(|_, lock| lock.strong_count() > 0);
            let lock = turns.get(&folder.relative).and_then(Weak::upgrade).unwrap_or_default();
            turns.insert(folder.relative.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    async fn recorded(&self, folder: &SourcePath, not_before: Timestamp) -> Option<Marker> {
        let record = Pool::Cache.run(|io| self.queue.namespace.markers.recorded(io, folder)).await?;
        record.marker.filter(|_| record.is_as_new_as(not_before))
    }

    async fn record(&self, folder: &SourcePath, marker: Option<Marker>) {
        let record = MarkerRecord::new(marker, Timestamp::now());
        Pool::Cache.run(|io| self.queue.namespace.markers.record(io, folder, record)).await;
    }

    /// Stores the markers that must be there before `key` is, from the top down: those of its folder, of every folder
    /// above whose attributes are pending, and of the parents of all those, which make their attributes count.
    pub async fn prepare_for(&self, key: &str) -> Result<()> {
        if !self.marks_entries() {
            return Ok(());
        }
        let above: Vec<(&str, Option<Setting>)> = self.queue.read(|table| {
            let setting = |folder| Setting::of(&table[table.current(folder)?]);
            paths::folders_above(key).map(|folder| (folder, setting(folder))).collect()
        });
        for (level, (folder, setting)) in above.iter().enumerate().rev() {
            if level < 2 || setting.is_some() || above[level - 1].1.is_some() {
                self.mark(&self.queue.path(folder), *setting).await?;
            }
        }
        Ok(())
    }

    /// A store that refuses the marker must not keep the files from going.
    async fn mark(&self, folder: &SourcePath, setting: Option<Setting>) -> Result<()> {
        let began = Instant::now();
        let is_needless = async || {
            let not_before = Timestamp::now().minus(TRUSTED_FOR);
            let not_before = setting.map_or(not_before, |setting| setting.made_at.max(not_before));
            let is_enough = |marker: Marker| {
                let has_rights = |set: Setting| set.attributes.or(marker.attributes).has_rights_of(marker.attributes);
                marker.entries_since.is_some() && setting.is_none_or(has_rights)
            };
            self.recorded(folder, not_before).await.is_some_and(is_enough)
                || self.refusals.get(&folder.relative).is_some_and(|at| at.elapsed() < TRUSTED_FOR)
        };
        if is_needless().await {
            return Ok(());
        }
        let mut last_failure = self.take_turn(folder).await;
        if let Some((_, error)) = last_failure.as_ref().filter(|(at, _)| *at >= began) {
            return Err(error.clone());
        }
        if is_needless().await {
            return Ok(());
        }
        match self.write(folder, setting, IfMissing::Create).await {
            Err(error) if error.is_refusal() => {
                let folder_in_mount = folder.in_mount();
                tracing::warn!(folder = folder_in_mount, %error, "cannot store a directory marker, so other nodes may show default attributes there");
                self.refusals.insert(folder.relative.clone(), Instant::now());
                Ok(())
            }
            outcome => outcome.inspect_err(|error| *last_failure = Some((Instant::now(), error.clone()))),
        }
    }

    /// Carries out a `MakeFolder`.
    pub async fn make_folder(&self, change: &Change) -> std::result::Result<(), AttemptError> {
        let folder = self.queue.path(&change.key);
        let setting = Setting::of(change);
        if setting.is_none() && !self.will_be_empty(&change.key).await? {
            return Ok(());
        }
        self.prepare_for(&change.key).await?;
        let _turn = self.take_turn(&folder).await;
        // The upload of a file in it may have stored it already.
        if let Some(Setting { attributes, made_at }) = setting
            && let Some(marker) = self.recorded(&folder, made_at).await
        {
            let mtime = self.queue.namespace.unsent_times.get(&folder).or(attributes.mtime);
            if (Attributes { mtime, ..attributes }) == marker.attributes {
                return Ok(());
            }
        }
        match self.write(&folder, setting, IfMissing::Create).await {
            // The folder's files then stand for it, and it shows as it would anyway.
            Err(error) if error.is_refusal() && self.is_ordinary(setting) && self.has_files(change).await? => Ok(()),
            outcome => Ok(outcome?),
        }
    }

    fn is_ordinary(&self, setting: Option<Setting>) -> bool {
        let Access { uid, gid, folder_mode, .. } = self.queue.source.access;
        let mode = Some(Kind::Folder.type_bits() | folder_mode);
        let defaults = Attributes { mode, uid: Some(uid), gid: Some(gid), mtime: None };
        setting.is_some_and(|setting| setting.attributes.has_rights_of(defaults))
    }

    async fn has_files(&self, folder: &Change) -> Result<bool> {
        let has_pending = self.queue.read(|table| table.below(&folder.key).any(|id| table[id].is_put()));
        Ok(has_pending || !self.will_be_empty(&folder.key).await?)
    }

    /// A name that another node has removed does not count, or each of two nodes could rely on the other's last file.
    async fn will_be_empty(&self, key: &str) -> Result<bool> {
        let removed = self.queue.namespace.remote.removed_in(&self.queue.path(key)).await;
        let page = self.store().list(key, None, Some(3)).await?;
        Ok(page.items.iter().all(|item| item.key == key || removed.contains(path_of(&item.key))))
    }

    /// Deletes a folder's marker, and those of other tools. If somebody has stored something in the folder meanwhile,
    /// the marker stays to guard that.
    pub async fn remove_folder(&self, key: &str) -> std::result::Result<(), AttemptError> {
        let folder = self.queue.path(key);
        let _turn = self.take_turn(&folder).await;
        let is_old_s3fs_marker = |head: &Head| {
            let Metadata { attributes, writer, .. } = &head.metadata;
            writer.is_none() && attributes.for_file_type(Kind::Folder.type_bits()).mode.is_some()
        };
        let hadoop_key = [&folder.relative, HADOOP_FOLDER_SUFFIX].concat();
        let (is_empty, (), ()) = tokio::try_join!(
            self.will_be_empty(key),
            self.delete_if_empty_and(&hadoop_key, |_| true),
            self.delete_if_empty_and(&folder.relative, is_old_s3fs_marker),
        )?;
        if !is_empty {
            return Ok(());
        }
        match self.store().delete(key, |_| true).await {
            Ok(_) => self.record(&folder, None).await,
            // MinIO with Object Lock deletes no marker, and every removed checkpoint would leave a stuck change.
            Err(error @ (StoreError::Rejected(_) | StoreError::Unsupported(_))) => {
                tracing::warn!(folder = folder.in_mount(), %error, "the store keeps a removed folder, which stays empty");
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    async fn delete_if_empty_and(&self, key: &str, is_marker: impl Fn(&Head) -> bool) -> Result<()> {
        if !self.store().key_fits(key) {
            return Ok(());
        }
        match self.store().delete(key, |head| head.version.size == 0 && is_marker(head)).await {
            // Credentials may allow a folder, and no key beside it.
            Err(error) if error.is_refusal() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Sends the new times of the folders at or below `tree`. One that cannot be sent now stays for the next call.
    pub async fn send_times(&self, tree: &str) {
        let folders = self.queue.namespace.unsent_times.within(tree);
        let send = |folder: String| async move { self.send_time(&self.queue.source.path(&folder)).await };
        stream::iter(folders).for_each_concurrent(PARALLEL_TIMES, send).await;
    }

    async fn send_time(&self, folder: &SourcePath) {
        let times = &self.queue.namespace.unsent_times;
        let Some(time) = times.get(folder) else { return };
        // A pending change at its key would undo this.
        if self.queue.read(|table| table.key(&folder.key(Kind::Folder)).is_some()) {
            return;
        }
        let is_stored = |marker: Marker| marker.attributes.mtime == Some(time);
        // A real folder keeps its own time.
        let is_needed = self.marks_entries() && !self.store().has_real_folders();
        if is_needed && !self.recorded(folder, time).await.is_some_and(is_stored) {
            let send = async {
                let _turn = self.take_turn(folder).await;
                self.write(folder, None, IfMissing::Leave).await
            };
            if self.store().is_failing_now() {
                return;
            }
            match tokio::time::timeout(TIME_TIMEOUT, send).await {
                Ok(Err(StoreError::Unavailable(_))) | Err(_) => return,
                Ok(_) => {}
            }
        }
        Pool::Cache.run(|io| times.settle(io, folder, time)).await;
    }

    /// The caller has the folder's turn.
    async fn write(&self, folder: &SourcePath, setting: Option<Setting>, if_missing: IfMissing) -> Result<()> {
        let folder_key = paths::as_folder(&folder.relative);
        let key = self.store().marker_key(&folder_key);
        let mut round = 0;
        loop {
            let began = Timestamp::now();
            let head = found(self.store().head(key).await)?;
            let stored = head.as_ref().map(Marker::of);
            let may_write = if_missing == IfMissing::Create || stored.is_some_and(|it| it.entries_since.is_some());
            let merged = self.merge(folder, stored, setting, began).await;
            if !may_write || stored == Some(merged) {
                self.record(folder, stored).await;
                return Ok(());
            }
            let mut target = self.target(key, head, merged, setting).await?;
            if round == CONDITIONAL_ROUNDS && if_missing == IfMissing::Create {
                target.expect = Precondition::Anything;
            }
            match self.store().put_marker(&target).await {
                Err(StoreError::Changed | StoreError::NotFound) if round < CONDITIONAL_ROUNDS => round += 1,
                outcome => {
                    outcome?;
                    self.record(folder, Some(Marker { modified: Timestamp::now(), ..merged })).await;
                    return Ok(());
                }
            }
        }
    }

    /// What the marker should be, given what the store had at `began`.
    async fn merge(
        &self,
        folder: &SourcePath,
        stored: Option<Marker>,
        setting: Option<Setting>,
        began: Timestamp,
    ) -> Marker {
        let namespace = &self.queue.namespace;
        let unsent_time = namespace.unsent_times.get(folder);
        let mut attributes = stored.map(|marker| marker.attributes).unwrap_or_default();
        if stored.is_none_or(|marker| marker.entries_since.is_none())
            && let Some(entry) = namespace.resolver.peek(folder).await.filter(|entry| entry.info.is_folder())
        {
            // This node may know more: a time that had no marker to go to, or what a peer is about to store.
            attributes = attributes.or(entry.info.attributes.unwrap_or_default());
            attributes.mtime = attributes.mtime.max(Some(entry.info.mtime()));
        }
        // Another node's later change counts, but a time in the future has been set on purpose before this change.
        let later_time = attributes.mtime.filter(|time| setting.is_none() && *time <= Timestamp::now());
        if let Some(setting) = setting {
            attributes = setting.attributes.or(attributes);
        }
        if let Some(time) = unsent_time {
            attributes.mtime = later_time.max(Some(time));
        }
        let own_since = match namespace.markers.source() {
            AttributeSource::Listing => None,
            // This is how a folder from before markers had this is taken in.
            AttributeSource::Object if setting.is_some() => Some(Timestamp::LONG_AGO),
            AttributeSource::Auto | AttributeSource::Object => {
                Some(setting.map_or(began, |set| set.made_at.min(began)))
            }
        };
        let entries_since = stored.and_then(|marker| marker.entries_since).into_iter().chain(own_since).min();
        Marker { attributes, modified: stored.map_or(began, |marker| marker.modified), entries_since }
    }

    async fn target(
        &self,
        key: &str,
        head: Option<Head>,
        marker: Marker,
        setting: Option<Setting>,
    ) -> Result<PutTarget> {
        let mut metadata = Metadata {
            attributes: marker.attributes,
            writer: Some(signature(&self.queue, key)),
            written: Some(Timestamp::now()),
            entries_since: marker.entries_since,
        };
        if self.store().has_real_folders() {
            // It keeps what is not set, and may belong to another user.
            let mtime = marker.attributes.mtime;
            metadata.attributes = setting.map(|set| Attributes { mtime, ..set.attributes }).unwrap_or_default();
        }
        let (labels, expect) = match head {
            Some(head) => {
                let labels = found(self.store().labels(key).await)?.unwrap_or_default();
                (labels, Precondition::Version(head.version))
            }
            None => (Labels::default(), Precondition::Nothing),
        };
        Ok(PutTarget { key: key.to_owned(), metadata, labels, expect })
    }
}
