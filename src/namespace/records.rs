//! What the store last said about each name and folder: the index, with moka in front.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};

use moka::sync::Cache;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::entry::{FileInfo, InodeId, Kind, SourcePath};
use super::names::{self, ListedName};
use super::overlay::row_key;
use crate::catalog::{self, Batch, Catalog, Table, TableId};
use crate::clock::Timestamp;
use crate::paths;
use crate::runtime::Blocking;

pub const NAMES: Table<Row> = Table::new(TableId::Names);
const LISTINGS: Table<Listing> = Table::new(TableId::Listings);
const SETTINGS: Table<i64> = Table::new(TableId::Settings);
const TRUSTED_FROM: &[u8] = b"names-trusted-from";
const CACHED_RECORD_OVERHEAD_BYTES: usize = 350;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// `None` records an absence, so that a listing that began earlier cannot undo a removal.
    pub info: Option<FileInfo>,
    /// When the request that told this began.
    pub seen: Timestamp,
}

/// A listing that ran to its end. It vouches for every row of its folder.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Listing {
    pub started: Timestamp,
    pub finished: Timestamp,
    pub pages: u64,
    pub skipped: u64,
}

/// An entry that the store no longer has in that form.
pub struct Replaced {
    pub path: SourcePath,
    pub info: FileInfo,
}

pub struct Records {
    index: Arc<Catalog>,
    rows: Cache<Vec<u8>, Option<Row>>,
    listings: Cache<Vec<u8>, Option<Listing>>,
    /// A folder's rows are compared and written under one of these.
    stripes: [Mutex<()>; 32],
    stripe_hasher: RandomState,
    next_inode: AtomicI64,
    /// Older records may have missed a write, and count as expired.
    trusted_from: AtomicI64,
    pub has_failed: AtomicBool,
}

fn name_key(path: &SourcePath) -> Vec<u8> {
    [&path.source.id, row_key(&path.relative).as_bytes()].concat()
}

/// Keys the folder's listing, and starts the key of everything below it.
pub fn tree_key(folder: &SourcePath) -> Vec<u8> {
    [&folder.source.id, paths::as_folder(&folder.relative).as_bytes()].concat()
}

fn cache<V: Clone + Send + Sync + 'static>(memory_bytes: u64) -> Cache<Vec<u8>, V> {
    let weigh = |key: &Vec<u8>, _: &V| (key.len() + CACHED_RECORD_OVERHEAD_BYTES) as u32;
    let recent_first = moka::policy::EvictionPolicy::lru();
    Cache::builder().max_capacity(memory_bytes).weigher(weigh).eviction_policy(recent_first).build()
}

impl Records {
    pub fn new(index: Arc<Catalog>, memory_bytes: u64) -> Self {
        let now = Timestamp::now().0;
        let mut trusted_from =
            index.get(Blocking::assumed(), &SETTINGS, TRUSTED_FROM).unwrap_or(Some(now)).unwrap_or(i64::MIN);
        if index.lost_writes_earlier() {
            trusted_from = now;
            let _ = index.write_durably(Blocking::assumed(), Batch::default().put(&SETTINGS, TRUSTED_FROM, &now));
        }
        Self {
            index,
            rows: cache(memory_bytes / 4 * 3),
            listings: cache(memory_bytes / 4),
            stripes: Default::default(),
            stripe_hasher: RandomState::new(),
            // Numbers are handed out far slower than time passes, so no mount repeats another's.
            next_inode: now.max(1 << 20).into(),
            trusted_from: trusted_from.into(),
            has_failed: false.into(),
        }
    }

    pub fn new_inode(&self) -> InodeId {
        InodeId(self.next_inode.fetch_add(1, Relaxed).unsigned_abs())
    }

    pub fn is_trusted(&self, seen: Timestamp) -> bool {
        seen.0 >= self.trusted_from.load(Relaxed)
    }

    pub fn trusted_for(&self) -> std::time::Duration {
        Timestamp::now().since(Timestamp(self.trusted_from.load(Relaxed)))
    }

    fn lock(&self, folder: &SourcePath) -> MutexGuard<'_, ()> {
        self.stripes[self.stripe_hasher.hash_one(&folder.relative) as usize % self.stripes.len()].lock()
    }

    fn distrust_on_error<T>(&self, outcome: catalog::Result<T>) -> catalog::Result<T> {
        outcome.inspect_err(|_| {
            self.trusted_from.store(Timestamp::now().0, Relaxed);
            self.has_failed.store(true, Relaxed);
        })
    }

    fn write(&self, batch: &Batch) -> catalog::Result<()> {
        self.distrust_on_error(self.index.write(Blocking::assumed(), batch))
    }

    /// The caller holds the folder's lock.
    fn load_row(&self, key: &[u8]) -> Option<Row> {
        self.rows.get(key).unwrap_or_else(|| {
            let row = self.distrust_on_error(self.index.get(Blocking::assumed(), &NAMES, key)).ok()?;
            self.rows.insert(key.to_vec(), row.clone());
            row
        })
    }

    pub fn row(&self, path: &SourcePath) -> Option<Row> {
        let key = name_key(path);
        self.rows.get(&key).unwrap_or_else(|| {
            let _folder = self.lock(&path.parent());
            self.load_row(&key)
        })
    }

    pub fn listing(&self, folder: &SourcePath) -> Option<Listing> {
        let key = tree_key(folder);
        self.listings.get(&key).unwrap_or_else(|| {
            let _folder = self.lock(folder);
            let listing = self.index.get(Blocking::assumed(), &LISTINGS, &key).ok()?;
            self.listings.insert(key, listing);
            listing
        })
    }

    /// False if the listing was `spoiled` first.
    pub fn put_listing(&self, folder: &SourcePath, listing: Listing, spoiled: &AtomicBool) -> catalog::Result<bool> {
        let (_folder, key) = (self.lock(folder), tree_key(folder));
        if spoiled.load(Relaxed) {
            return Ok(false);
        }
        self.write(Batch::default().put(&LISTINGS, &key, &listing))?;
        self.listings.insert(key, Some(listing));
        Ok(true)
    }

    /// Once this returns, the listing of `folder` that has this flag is either on record or never will be.
    pub fn spoil(&self, folder: &SourcePath, spoiled: &AtomicBool) {
        let _folder = self.lock(folder);
        spoiled.store(true, Relaxed);
    }

    /// Each goes under its folder's lock, or memory could keep one that the index has lost.
    pub fn drop_listings(&self, tree: &SourcePath) {
        for (key, _) in self.index.rows(Blocking::assumed(), &LISTINGS, &tree_key(tree)).unwrap_or_default() {
            let path = String::from_utf8_lossy(&key[tree.source.id.len()..]);
            let _folder = self.lock(&tree.source.path(path.trim_end_matches('/')));
            let _ = self.write(Batch::default().delete(&LISTINGS, &key));
            self.listings.invalidate(&key);
        }
    }

    /// Up to `limit` rows of a folder, by position, after `after` and up to `to`.
    pub fn rows(
        &self,
        folder: &SourcePath,
        after: &str,
        to: &str,
        limit: usize,
    ) -> catalog::Result<BTreeMap<String, Row>> {
        let (prefix, mut rows) = ([&tree_key(folder)[..], b"\0"].concat(), BTreeMap::new());
        let from = [&prefix, after.as_bytes(), b"\0"].concat();
        self.distrust_on_error(self.index.scan(Blocking::assumed(), &NAMES, &prefix, &from, |key, row| {
            let position = String::from_utf8_lossy(&key[prefix.len()..]);
            *position <= *to && rows.insert(position.into_owned(), row).is_none() && rows.len() < limit
        }))?;
        Ok(rows)
    }

    /// Records a local change that the store has accepted.
    pub fn put(&self, path: &SourcePath, info: Option<FileInfo>) {
        let (_folder, key) = (self.lock(&path.parent()), name_key(path));
        let row = Row { info, seen: Timestamp::now() };
        let _ = self.write(Batch::default().put(&NAMES, &key, &row));
        self.rows.insert(key, Some(row));
    }

    /// Makes all earlier writes survive a power cut.
    pub fn sync(&self) {
        let _ = self.distrust_on_error(self.index.sync(Blocking::assumed()));
    }

    /// Forgets a name, and the listing that would otherwise vouch for its absence.
    pub fn erase(&self, path: &SourcePath) {
        let folder = path.parent();
        let (_folder, key, listing_key) = (self.lock(&folder), name_key(path), tree_key(&folder));
        let _ = self.write(Batch::default().delete(&NAMES, &key).delete(&LISTINGS, &listing_key));
        self.rows.invalidate(&key);
        self.listings.invalidate(&listing_key);
    }

    /// Changes the row of `inode`, if the name still stands for it.
    pub fn amend(&self, path: &SourcePath, inode: InodeId, change: impl FnOnce(&mut FileInfo)) {
        let (_folder, key) = (self.lock(&path.parent()), name_key(path));
        if let Some(mut row) = self.load_row(&key)
            && let Some(info) = row.info.as_mut().filter(|info| info.inode == inode)
        {
            change(info);
            let _ = self.write(Batch::default().put(&NAMES, &key, &row));
            self.rows.insert(key, Some(row));
        }
    }

    /// The same version keeps its inode; any other gets a new one.
    fn entry_for(&self, found: &ListedName, old: Option<&FileInfo>) -> FileInfo {
        let ListedName { kind, version, modified, .. } = found.clone();
        let kept = old.filter(|old| old.kind == kind && old.version == version).cloned();
        let modified = if kind == Kind::Folder { Timestamp::now() } else { modified };
        kept.unwrap_or_else(|| FileInfo { inode: self.new_inode(), kind, version, modified, attributes: None })
    }

    /// Records what a probe that began at `seen` found, unless something newer is known.
    pub fn put_probed(
        &self,
        path: &SourcePath,
        found: Option<&ListedName>,
        seen: Timestamp,
    ) -> (Row, Option<Replaced>) {
        let (_folder, key) = (self.lock(&path.parent()), name_key(path));
        let old = match self.load_row(&key) {
            Some(newer) if newer.seen > seen && newer.seen <= Timestamp::now() => return (newer, None),
            old => old.and_then(|row| row.info),
        };
        let row = Row { info: found.map(|found| self.entry_for(found, old.as_ref())), seen };
        if path.source.overlay.get(&path.relative).is_some() {
            return (row, None);
        }
        // Programs look for many names that never existed. Those stay in memory only.
        if row.info.is_some() || old.is_some() {
            let _ = self.write(Batch::default().put(&NAMES, &key, &row));
        }
        self.rows.insert(key, Some(row.clone()));
        let replaced = old.filter(|old| Some(old) != row.info.as_ref());
        (row, replaced.map(|info| Replaced { path: path.clone(), info }))
    }

    /// Makes the rows after `after` and up to `to` match a listing that began at `seen`. Returns
    /// them, and whether they were saved.
    pub fn merge(
        &self,
        folder: &SourcePath,
        (after, to): (&str, &str),
        found: &[ListedName],
        seen: Timestamp,
        is_frozen: impl Fn(&SourcePath, &FileInfo) -> bool,
        replaced: &mut Vec<Replaced>,
    ) -> (BTreeMap<String, Row>, bool) {
        let _folder = self.lock(folder);
        let old_rows = self.rows(folder, after, to, usize::MAX);
        let readable = old_rows.is_ok();
        let mut rows = old_rows.unwrap_or_default();
        let mut listed: BTreeMap<String, Option<&ListedName>> = rows.keys().map(|at| (at.clone(), None)).collect();
        listed.extend(found.iter().map(|found| (names::position(&found.name), Some(found))));
        let (mut batch, mut changed, now) = (Batch::default(), Vec::new(), Timestamp::now());
        for (position, found) in listed {
            let path = folder.child(position.trim_end_matches('/'));
            let (key, saved) = (name_key(&path), rows.remove(&position));
            let is_saved = |row: &Row| saved.as_ref().is_some_and(|saved| saved.info == row.info);
            let old = self.rows.get(&key).flatten().or(saved.clone());
            let differs =
                |info: &&FileInfo| found.is_none_or(|found| (found.kind, &found.version) != (info.kind, &info.version));
            let is_kept = |old: &Row| old.info.as_ref().filter(differs).is_some_and(|info| is_frozen(&path, info));
            let stands = old.as_ref().is_some_and(|old| (old.seen > seen && old.seen <= now) || is_kept(old));
            let row = if stands || folder.source.overlay.get(&path.relative).is_some() {
                old
            } else {
                let old = old.and_then(|row| row.info);
                let info = found.map(|found| self.entry_for(found, old.as_ref()));
                replaced.extend(old.filter(|old| Some(old) != info.as_ref()).map(|info| Replaced { path, info }));
                info.map(|info| Row { info: Some(info), seen })
            };
            match &row {
                // The listing vouches for an unchanged row, so it need not be written again.
                Some(row) if is_saved(row) => {}
                Some(row) => drop(batch.put(&NAMES, &key, row)),
                None => drop(batch.delete(&NAMES, &key)),
            }
            changed.push((key, row.clone()));
            rows.extend(row.map(|row| (position, row)));
        }
        let saved = self.write(&batch).is_ok() && readable;
        for (key, row) in changed {
            // A huge listing must not flush the names in use, but unsaved rows have no other home.
            if !saved || self.rows.contains_key(&key) {
                self.rows.insert(key, row);
            }
        }
        (rows, saved)
    }

    /// Forgets the names below a folder that is gone, and returns the files among them.
    pub fn drop_names(&self, folder: &SourcePath, mut each_file: impl FnMut(Replaced)) {
        let (tree, mut batch) = (tree_key(folder), Batch::default());
        fail::fail_point!("dropping-tree");
        loop {
            let mut rows = Vec::new();
            let scanned = self.index.scan(Blocking::assumed(), &NAMES, &tree, b"", |key, row| {
                batch.delete(&NAMES, key);
                rows.push((key.to_vec(), row));
                rows.len() < 10_000
            });
            if self.write(&std::mem::take(&mut batch)).and(scanned).is_err() || rows.is_empty() {
                return;
            }
            for (key, row) in rows {
                let path = String::from_utf8_lossy(&key[folder.source.id.len()..]).replace('\0', "");
                let path = folder.source.path(path.trim_end_matches('/'));
                let parent = self.lock(&path.parent());
                self.rows.invalidate(&key);
                drop(parent);
                row.info
                    .filter(|info| info.kind != Kind::Folder)
                    .into_iter()
                    .for_each(|info| each_file(Replaced { path: path.clone(), info }));
            }
        }
    }

    /// The folders at or below `tree` that anything is known about.
    pub fn known_folders(&self, tree: &SourcePath) -> catalog::Result<Vec<SourcePath>> {
        let (prefix, skip) = (tree_key(tree), tree.source.id.len());
        let mut folders: std::collections::BTreeSet<Vec<u8>> = self
            .index
            .rows(Blocking::assumed(), &LISTINGS, &prefix)?
            .into_iter()
            .map(|(key, _)| key[skip..].to_vec())
            .collect();
        self.index.scan(Blocking::assumed(), &NAMES, &prefix, b"", |key, _: Row| {
            folders.extend(key[skip..].split(|&byte| byte == 0).next().map(<[u8]>::to_vec));
            true
        })?;
        Ok(folders.iter().map(|path| tree.source.path(String::from_utf8_lossy(path).trim_end_matches('/'))).collect())
    }

    /// Drops the absences that are known in memory only.
    pub fn forget_absences(&self) {
        self.rows
            .iter()
            .filter(|(_, row)| row.as_ref().is_some_and(|row| row.info.is_none()))
            .for_each(|(key, _)| self.rows.invalidate(&*key));
    }

    pub fn skipped_below(&self, tree: &SourcePath) -> u64 {
        let mut skipped = 0;
        let _ = self.index.scan(Blocking::assumed(), &LISTINGS, &tree_key(tree), b"", |_, listing| {
            skipped += listing.skipped;
            true
        });
        skipped
    }
}
