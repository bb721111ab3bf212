//! The metadata cache: what the store last said about each name and folder. It is the index, with moka in front.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use moka::sync::Cache;
use serde::{Deserialize, Serialize};

use super::info::{FileInfo, InodeId, Kind};
use super::marker_records::MarkerRecords;
use super::names::{self, ListedName, row_key};
use super::source::{Source, SourcePath};
use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::group::wire::ListedMarker;
use crate::paths;
use crate::runtime::Blocking;
use crate::store::Commit;
use crate::sync::IoLock;

pub const NAMES: Table<NameRecord> = Table::new(TableId::Names);
const LISTINGS: Table<ListingRecord> = Table::new(TableId::Listings);
const SETTINGS: Table<i64> = Table::new(TableId::Settings);
const TRUSTED_FROM: &[u8] = b"names-trusted-from";
const COMMITS: Table<Commit> = Table::new(TableId::Settings);
/// The id of a source follows each of these.
const COMMIT_OF: &[u8] = b"commit-of-";
const MOVING_TO: &[u8] = b"moving-to-";
const CACHED_RECORD_OVERHEAD_BYTES: usize = 350;
const FOLDER_LOCKS: usize = 256;
const NAMES_DROPPED_PER_WRITE: usize = 10_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NameRecord {
    /// `None` records an absence, so that a listing that began earlier cannot undo a removal.
    pub info: Option<FileInfo>,
    /// When the request that told this began.
    pub seen: Timestamp,
}

/// A listing that ran to its end. It confirms every record of its folder, and the absence of every other name.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ListingRecord {
    pub started: Timestamp,
    pub finished: Timestamp,
    pub pages: u64,
    /// Keys that could not be shown as names.
    pub skipped: u64,
}

/// The records of a part of one folder, by position.
pub type Records = BTreeMap<String, NameRecord>;

/// Something that the store no longer has in that form.
pub struct Replaced {
    pub path: SourcePath,
    pub info: FileInfo,
    /// The same bytes have been stored again, so only its attributes may differ.
    pub keeps_inode: bool,
}

impl Replaced {
    fn between(path: SourcePath, old: Option<FileInfo>, new: Option<&FileInfo>) -> Option<Self> {
        let info = old.filter(|old| Some(old) != new)?;
        let keeps_inode = new.is_some_and(|new| new.inode == info.inode);
        Some(Self { path, info, keeps_inode })
    }
}

/// A stretch of one folder's listing.
pub struct ListedPage {
    /// It has every name after this position, up to and including `to`.
    pub after: String,
    pub to: String,
    pub names: Vec<ListedName>,
    /// When the listing began.
    pub seen: Timestamp,
    /// Only the page that settles whether the folder has a directory marker says so.
    pub marker: Option<ListedMarker>,
}

pub struct MergedPage {
    pub records: Records,
    pub replaced: Vec<Replaced>,
    /// False if the index could not be read or written.
    pub is_saved: bool,
}

/// Says which records the store's answers may not change. It is asked under a folder's lock, and must not wait.
pub trait Protected {
    /// Whether this node has changed the name, and the store lacks that yet.
    fn has_local_change(&self, path: &SourcePath) -> bool;

    /// Whether a name keeps `info` although a listing of its folder differs.
    fn must_keep(&self, path: &SourcePath, info: &FileInfo) -> bool;
}

/// The records of all sources of a node, within one budget of memory.
///
/// - A record is never replaced by one from a request that began earlier.
/// - A name keeps its inode id for as long as the store has the same version, and no id is given out twice.
/// - Memory and the index change together, under the folder's lock. No two of those are held at once.
/// - After the index has failed, every earlier record counts as expired, since it may have missed a write.
pub struct MetadataCache {
    pub(super) markers: MarkerRecords,
    index: Arc<Catalog>,
    /// `None` says that the index has no such row.
    names: Cache<Vec<u8>, Option<NameRecord>>,
    listings: Cache<Vec<u8>, Option<ListingRecord>>,
    folder_locks: Vec<IoLock>,
    folder_hasher: RandomState,
    next_inode: AtomicI64,
    trusted_from: AtomicI64,
    has_failed: AtomicBool,
}

/// What an index has of a source that is not running.
pub struct IndexedSource {
    pub commit: Option<Commit>,
}

impl IndexedSource {
    /// `None` if it has no name of the source. No name is decoded, so the index may be of any version.
    pub fn find(io: &Blocking, index: &Catalog, source_id: [u8; 8]) -> Option<Self> {
        index.scan(io, &Table::<()>::new(TableId::Names), &source_id).expecting(1).next()?.ok()?;
        Some(Self { commit: index.get(io, &COMMITS, &[COMMIT_OF, &source_id].concat()).ok()? })
    }
}

fn name_key(path: &SourcePath) -> Vec<u8> {
    [&path.source.id, row_key(&path.relative).as_bytes()].concat()
}

/// Keys the folder's listing, and starts the key of everything below it.
pub fn tree_key(folder: &SourcePath) -> Vec<u8> {
    [&folder.source.id, paths::as_folder(&folder.relative).as_bytes()].concat()
}

/// The path that a `name_key` or a `tree_key` in the same source as `sibling` was made from.
pub fn path_of_key(sibling: &SourcePath, key: &[u8]) -> SourcePath {
    let path = String::from_utf8_lossy(&key[sibling.source.id.len()..]).replace('\0', "");
    sibling.source.path(path.trim_end_matches('/'))
}

pub fn bounded_cache<V: Clone + Send + Sync + 'static>(memory_bytes: u64) -> Cache<Vec<u8>, V> {
    let weigh = |key: &Vec<u8>, _: &V| (key.len() + CACHED_RECORD_OVERHEAD_BYTES) as u32;
    let recent_first = moka::policy::EvictionPolicy::lru();
    Cache::builder().max_capacity(memory_bytes).weigher(weigh).eviction_policy(recent_first).build()
}

impl MetadataCache {
    pub fn open(io: &Blocking, index: Arc<Catalog>, memory_bytes: u64) -> Arc<Self> {
        let now = Timestamp::now().0;
        let mut trusted_from = index.get(io, &SETTINGS, TRUSTED_FROM).unwrap_or(Some(now)).unwrap_or(i64::MIN);
        if index.lost_writes_earlier() {
            trusted_from = now;
            let _ = index.write_durably(io, Batch::default().put(&SETTINGS, TRUSTED_FROM, &now));
        }
        Arc::new(Self {
            markers: MarkerRecords::new(index.clone(), memory_bytes / 8),
            index,
            names: bounded_cache(memory_bytes / 4 * 3),
            listings: bounded_cache(memory_bytes / 8),
            folder_locks: (0..FOLDER_LOCKS).map(|_| IoLock::default()).collect(),
            folder_hasher: RandomState::new(),
            // Ids are handed out far slower than time passes, so no mount repeats another's.
            next_inode: now.max(InodeId::FIRST_OF_A_NAME.0 as i64).into(),
            trusted_from: trusted_from.into(),
            has_failed: false.into(),
        })
    }

    pub fn new_inode(&self) -> InodeId {
        InodeId(self.next_inode.fetch_add(1, Relaxed).unsigned_abs())
    }

    /// The clock may have been set back since an earlier daemon of this mount gave out its ids.
    pub fn skip_inodes_through(&self, used: InodeId) {
        self.next_inode.fetch_max(used.0 as i64 + 1, Relaxed);
    }

    pub fn is_trusted(&self, seen: Timestamp) -> bool {
        seen.0 >= self.trusted_from.load(Relaxed)
    }

    pub fn trusted_for(&self) -> Duration {
        Timestamp::now().since(Timestamp(self.trusted_from.load(Relaxed)))
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    fn lock_of(&self, folder: &SourcePath) -> &IoLock {
        &self.folder_locks[self.folder_hasher.hash_one(&folder.relative) as usize % FOLDER_LOCKS]
    }

    fn lock(&self, io: &Blocking, folder: &SourcePath) -> impl Drop {
        self.lock_of(folder).exclusive(io)
    }

    fn distrust_on_error<T>(&self, outcome: catalog::Result<T>) -> catalog::Result<T> {
        if outcome.is_err() {
            self.trusted_from.store(Timestamp::now().0, Relaxed);
            self.has_failed.store(true, Relaxed);
        }
        outcome
    }

    fn write(&self, io: &Blocking, batch: &Batch) -> catalog::Result<()> {
        self.distrust_on_error(self.index.write(io, batch))
    }

    /// The commit that all records of a source are from, if that is known.
    pub fn commit(&self, io: &Blocking, source: &Source) -> Option<Commit> {
        self.index.get(io, &COMMITS, &[COMMIT_OF, &source.id].concat()).ok()?
    }

    /// The commit that was shown last, even if the records had not all moved to it.
    pub fn shown_commit(&self, io: &Blocking, source: &Source) -> Option<Commit> {
        let moving_to = || self.index.get(io, &COMMITS, &[MOVING_TO, &source.id].concat()).ok()?;
        self.commit(io, source).or_else(moving_to)
    }

    /// From now until `set_commit`, the records of the source may be from any commit.
    pub fn begin_move(&self, io: &Blocking, source: &Source, to: &Commit) -> catalog::Result<()> {
        let mut batch = Batch::default();
        batch.delete(&COMMITS, &[COMMIT_OF, &source.id].concat());
        batch.put(&COMMITS, &[MOVING_TO, &source.id].concat(), to);
        self.write(io, &batch)
    }

    pub fn set_commit(&self, io: &Blocking, source: &Source, commit: &Commit) -> catalog::Result<()> {
        let mut batch = Batch::default();
        batch.put(&COMMITS, &[COMMIT_OF, &source.id].concat(), commit);
        batch.delete(&COMMITS, &[MOVING_TO, &source.id].concat());
        self.write(io, &batch)
    }

    /// Makes all earlier writes survive a power cut.
    pub fn sync(&self, io: &Blocking) {
        let _ = self.distrust_on_error(self.index.sync(io));
    }

    /// The caller holds the folder's lock.
    fn load_name(&self, io: &Blocking, key: &[u8]) -> Option<NameRecord> {
        if let Some(record) = self.names.get(key) {
            return record;
        }
        let record = self.distrust_on_error(self.index.get(io, &NAMES, key)).ok()?;
        self.names.insert(key.to_vec(), record.clone());
        record
    }

    /// The caller holds the folder's lock.
    fn store_name(&self, io: &Blocking, key: Vec<u8>, record: NameRecord) {
        let _ = self.write(io, Batch::default().put(&NAMES, &key, &record));
        self.names.insert(key, Some(record));
    }

    pub fn name(&self, io: &Blocking, path: &SourcePath) -> Option<NameRecord> {
        let key = name_key(path);
        if let Some(record) = self.names.get(&key) {
            return record;
        }
        // Lookups in one folder do not wait for each other: they would all put the same record in memory.
        let _folder = self.lock_of(&path.parent()).shared(io);
        self.load_name(io, &key)
    }

    /// What a name stands for on record, however old that is.
    pub fn info(&self, io: &Blocking, path: &SourcePath) -> Option<FileInfo> {
        self.name(io, path)?.info
    }

    pub fn listing(&self, io: &Blocking, folder: &SourcePath) -> Option<ListingRecord> {
        let key = tree_key(folder);
        if let Some(listing) = self.listings.get(&key) {
            return listing;
        }
        let _folder = self.lock(io, folder);
        let listing = self.index.get(io, &LISTINGS, &key).ok()?;
        self.listings.insert(key, listing);
        listing
    }

    /// The same, unless it is from before the index lost writes. After a power cut it may lack this node's own uploads.
    pub fn trusted_listing(&self, io: &Blocking, folder: &SourcePath) -> Option<ListingRecord> {
        self.listing(io, folder).filter(|listing| self.is_trusted(listing.started))
    }

    /// False if `is_invalidated` was set first.
    pub fn put_listing(
        &self,
        io: &Blocking,
        folder: &SourcePath,
        listing: ListingRecord,
        is_invalidated: &AtomicBool,
    ) -> catalog::Result<bool> {
        let key = tree_key(folder);
        let _folder = self.lock(io, folder);
        if is_invalidated.load(Relaxed) {
            return Ok(false);
        }
        self.write(io, Batch::default().put(&LISTINGS, &key, &listing))?;
        self.listings.insert(key, Some(listing));
        Ok(true)
    }

    /// Once this returns, the running listing of `folder` that has this flag is either on record or never will be.
    pub fn invalidate_running_listing(&self, io: &Blocking, folder: &SourcePath, is_invalidated: &AtomicBool) {
        let _folder = self.lock(io, folder);
        is_invalidated.store(true, Relaxed);
    }

    /// Forgets the listings of a tree.
    pub fn drop_listings(&self, io: &Blocking, tree: &SourcePath) {
        for (key, _) in self.index.rows(io, &LISTINGS, &tree_key(tree)).unwrap_or_default() {
            let folder = path_of_key(tree, &key);
            let _folder = self.lock(io, &folder);
            let _ = self.write(io, Batch::default().delete(&LISTINGS, &key));
            self.listings.invalidate(&key);
        }
    }

    /// Up to `limit` records of a folder, after the position `after` and up to `to`.
    pub fn records(
        &self,
        io: &Blocking,
        folder: &SourcePath,
        after: &str,
        to: &str,
        limit: usize,
    ) -> catalog::Result<Records> {
        let prefix = [&tree_key(folder)[..], b"\0"].concat();
        let from = [&prefix, after.as_bytes(), b"\0"].concat();
        let mut records = Records::new();
        for row in self.index.scan(io, &NAMES, &prefix).starting_at(&from).expecting(limit).take(limit) {
            let (key, record) = self.distrust_on_error(row)?;
            let position = String::from_utf8_lossy(&key[prefix.len()..]);
            if *position > *to {
                break;
            }
            records.insert(position.into_owned(), record);
        }
        Ok(records)
    }

    /// Records a local change that the store has accepted.
    pub fn put(&self, io: &Blocking, path: &SourcePath, info: Option<FileInfo>) {
        let folder = path.parent();
        let _folder = self.lock(io, &folder);
        self.store_name(io, name_key(path), NameRecord { info, seen: Timestamp::now() });
    }

    /// Forgets a name, and the listing that would otherwise confirm its absence.
    pub fn erase(&self, io: &Blocking, path: &SourcePath) {
        let folder = path.parent();
        let key = name_key(path);
        let listing_key = tree_key(&folder);
        let _folder = self.lock(io, &folder);
        let _ = self.write(io, Batch::default().delete(&NAMES, &key).delete(&LISTINGS, &listing_key));
        self.names.invalidate(&key);
        self.listings.invalidate(&listing_key);
    }

    /// Makes the listing of one folder, and the records of its names, count as old.
    pub fn expire_folder(&self, io: &Blocking, folder: &SourcePath) {
        let long_expired = Timestamp(0);
        self.markers.outdate(io, folder, Timestamp::now());
        if let Some(listing) = self.listing(io, folder) {
            let expired = ListingRecord { started: long_expired, finished: long_expired, ..listing };
            let _ = self.put_listing(io, folder, expired, &false.into());
        }
        let mut after = String::new();
        loop {
            let _folder = self.lock(io, folder);
            let Ok(records) = self.records(io, folder, &after, names::END, NAMES_DROPPED_PER_WRITE) else { return };
            let Some(last) = records.keys().next_back() else { return };
            after.clone_from(last);
            let mut batch = Batch::default();
            for (position, record) in records {
                let key = name_key(&folder.child(position.trim_end_matches('/')));
                batch.put(&NAMES, &key, &NameRecord { seen: record.seen.min(long_expired), ..record });
                self.names.invalidate(&key);
            }
            let _ = self.write(io, &batch);
        }
    }

    /// Changes the record of `inode`, if the name still stands for it.
    pub fn amend(&self, io: &Blocking, path: &SourcePath, inode: InodeId, change: impl FnOnce(&mut FileInfo)) {
        let folder = path.parent();
        let key = name_key(path);
        let _folder = self.lock(io, &folder);
        if let Some(mut record) = self.load_name(io, &key)
            && let Some(info) = record.info.as_mut().filter(|info| info.inode == inode)
        {
            change(info);
            self.store_name(io, key, record);
        }
    }

    /// The same version keeps its inode, and any other gets a new one.
    fn info_for(&self, listed: &ListedName, old: Option<&FileInfo>) -> FileInfo {
        match old.filter(|old| listed.is_same_as(old)).cloned() {
            // An ETag may follow the bytes alone, and then only its time shows that an object has been written again.
            Some(mut info) if !info.is_folder() && listed.modified > info.modified => {
                info.touch(listed.modified);
                info
            }
            Some(info) => info,
            None if listed.kind == Kind::Folder => FileInfo::plain_folder(self.new_inode()),
            None => FileInfo {
                inode: self.new_inode(),
                kind: listed.kind,
                version: listed.version.clone(),
                modified: listed.modified,
                attributes: None,
            },
        }
    }

    /// Records what a request for one name, which began at `seen`, has found, unless something newer is known. Returns
    /// the record that then holds.
    pub fn put_probed(
        &self,
        io: &Blocking,
        path: &SourcePath,
        listed: Option<&ListedName>,
        seen: Timestamp,
        protected: &dyn Protected,
    ) -> (NameRecord, Option<Replaced>) {
        let folder = path.parent();
        let key = name_key(path);
        let _folder = self.lock(io, &folder);
        let old = match self.load_name(io, &key) {
            Some(newer) if newer.is_newer_than(seen, Timestamp::now()) => return (newer, None),
            old => old.and_then(|record| record.info),
        };
        let record = NameRecord { info: listed.map(|listed| self.info_for(listed, old.as_ref())), seen };
        if protected.has_local_change(path) {
            return (record, None);
        }
        if record.info.is_some() || old.is_some() {
            self.store_name(io, key, record.clone());
        } else {
            // Programs look for many names that never existed. Those stay in memory only.
            self.names.insert(key, Some(record.clone()));
        }
        let replaced = Replaced::between(path.clone(), old, record.info.as_ref());
        (record, replaced)
    }

    /// Makes the records that a page covers match it.
    pub fn merge(
        &self,
        io: &Blocking,
        folder: &SourcePath,
        page: &ListedPage,
        protected: &dyn Protected,
    ) -> MergedPage {
        let _folder = self.lock(io, folder);
        let saved_records = self.records(io, folder, &page.after, &page.to, usize::MAX);
        let is_readable = saved_records.is_ok();
        let mut records = saved_records.unwrap_or_default();
        let mut names: BTreeMap<String, Option<&ListedName>> =
            records.keys().map(|position| (position.clone(), None)).collect();
        names.extend(page.names.iter().map(|listed| (names::position(&listed.name), Some(listed))));

        let now = Timestamp::now();
        let mut batch = Batch::default();
        let mut for_memory = Vec::new();
        let mut replaced = Vec::new();
        for (position, listed) in names {
            let path = folder.child(position.trim_end_matches('/'));
            let key = name_key(&path);
            let saved = records.remove(&position);
            let old = self.names.get(&key).flatten().or_else(|| saved.clone());
            let is_kept = |info: &FileInfo| {
                let is_unchanged = |listed: &ListedName| listed.is_same_as(info) && listed.modified <= info.modified;
                !listed.is_some_and(is_unchanged) && protected.must_keep(&path, info)
            };
            let stands = old
                .as_ref()
                .is_some_and(|old| old.is_newer_than(page.seen, now) || old.info.as_ref().is_some_and(is_kept));
            let record = if stands || protected.has_local_change(&path) {
                old
            } else {
                let old = old.and_then(|record| record.info);
                let info = listed.map(|listed| self.info_for(listed, old.as_ref()));
                replaced.extend(Replaced::between(path, old, info.as_ref()));
                info.map(|info| NameRecord { info: Some(info), seen: page.seen })
            };
            for_memory.push((key.clone(), record.clone()));
            let Some(record) = record else {
                batch.delete(&NAMES, &key);
                continue;
            };
            // The listing confirms an unchanged record, so that need not be written again.
            if saved.is_none_or(|saved| saved.info != record.info) {
                batch.put(&NAMES, &key, &record);
            }
            records.insert(position, record);
        }

        let is_saved = self.write(io, &batch).is_ok() && is_readable;
        for (key, record) in for_memory {
            // A huge listing must not flush the names in use, but unsaved records have no other home.
            if !is_saved || self.names.contains_key(&key) {
                self.names.insert(key, record);
            }
        }
        MergedPage { records, replaced, is_saved }
    }

    /// Forgets the names below a folder that is gone, and tells of the files among them.
    pub fn drop_names(&self, io: &Blocking, folder: &SourcePath, mut each_file: impl FnMut(Replaced)) {
        let tree = tree_key(folder);
        fail::fail_point!("dropping-tree");
        loop {
            let rows: catalog::Result<Vec<_>> =
                self.index.scan(io, &NAMES, &tree).take(NAMES_DROPPED_PER_WRITE).collect();
            let Ok(rows) = self.distrust_on_error(rows) else { return };
            let mut batch = Batch::default();
            for (key, _) in &rows {
                batch.delete(&NAMES, key);
            }
            if rows.is_empty() || self.write(io, &batch).is_err() {
                return;
            }
            for (key, record) in rows {
                let path = path_of_key(folder, &key);
                let parent = path.parent();
                let parent_lock = self.lock(io, &parent);
                self.names.invalidate(&key);
                drop(parent_lock);
                if let Some(info) = record.info.filter(|info| !info.is_folder()) {
                    each_file(Replaced { path, info, keeps_inode: false });
                }
            }
        }
    }

    /// The folders at or below `tree` that anything is known about.
    pub fn known_folders(&self, io: &Blocking, tree: &SourcePath) -> catalog::Result<Vec<SourcePath>> {
        let prefix = tree_key(tree);
        let mut folders = BTreeSet::new();
        for row in self.index.scan(io, &LISTINGS, &prefix) {
            folders.insert(row?.0);
        }
        for row in self.index.scan(io, &NAMES, &prefix) {
            let (mut key, _) = row?;
            // A name has no NUL, so the last one in its key ends its folder.
            key.truncate(key.iter().rposition(|byte| *byte == 0).unwrap_or(0).max(prefix.len()));
            folders.insert(key);
        }
        Ok(folders.iter().map(|key| path_of_key(tree, key)).collect())
    }

    /// Drops the absences that are known in memory only.
    pub fn forget_absences(&self) {
        for (key, record) in &self.names {
            if record.is_some_and(|record| record.info.is_none()) {
                self.names.invalidate(&*key);
            }
        }
    }

    /// How many keys the listings of a tree could not show as names.
    pub fn skipped_below(&self, io: &Blocking, tree: &SourcePath) -> u64 {
        self.index.scan(io, &LISTINGS, &tree_key(tree)).flatten().map(|(_, listing)| listing.skipped).sum()
    }
}

impl NameRecord {
    /// A record from the future is from before the clock was set back, and is newer than nothing.
    fn is_newer_than(&self, request_began: Timestamp, now: Timestamp) -> bool {
        self.seen > request_began && self.seen <= now
    }
}
