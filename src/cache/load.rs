//! Reading the accounts back from the index. A million files take seconds, so it is done behind the
//! mount's back: a cached file can be read at once, and all else waits for the end.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::accounts::{Accounts, Slot};
use super::block::{BlockIndex, block_count};
use super::disk::{DiskIndex, FileId};
use super::file::{BlockState, CacheKey, CachedFile, FileState, Location};
use super::index::{DIGESTS, FILE_IDS, FILES, FileRecord, USAGE, file_key, number};
use super::policy::Usage;
use super::{Cache, DiskSize, FILE_OVERHEAD_BYTES, allocated};
use crate::catalog;
use crate::runtime::Blocking;
use crate::runtime::legacy_blocking;

/// Most caches load within this, and so are within their limits before they serve.
const WAIT_AT_START: Duration = Duration::from_millis(200);

pub struct AccountsLock {
    accounts: Mutex<Accounts>,
    loaded: OnceLock<()>,
    /// Files that were entered ahead of their turn. Locked after `accounts`.
    early: Mutex<HashSet<FileId>>,
}

impl AccountsLock {
    pub fn new(accounts: Accounts) -> Self {
        Self { accounts: Mutex::new(accounts), loaded: OnceLock::new(), early: Mutex::default() }
    }

    pub fn wait_until_loaded(&self) {
        if self.loaded.get().is_none() {
            legacy_blocking(|| self.loaded.wait());
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Accounts> {
        self.wait_until_loaded();
        self.accounts.lock()
    }

    /// Only to claim and release a file that `load_or_wait` has been asked for.
    pub fn lock_while_loading(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock()
    }
}

impl Cache {
    /// Also sweeps away files that a damaged index no longer vouches for.
    pub(super) fn start_loading(self: &Arc<Self>, sizes: Vec<DiskSize>) {
        let (cache, (is_busy, ended)) = (self.clone(), std::sync::mpsc::channel::<()>());
        crate::runtime::spawn_thread(move || {
            fail::fail_point!("cache-load");
            let known = cache.load_all();
            let first_new = FileId(cache.next_file_id.load(Relaxed));
            cache.disk_indexes().zip(sizes).for_each(|(disk, size)| cache.set_limit(disk, size));
            cache.accounts.loaded.get_or_init(|| ());
            cache.sweep(&known, first_new);
            cache.is_swept.store(true, Relaxed);
            // After the sweep, because a demotion waits for that.
            cache.keep_floor();
            drop(is_busy);
        });
        let _ = ended.recv_timeout(WAIT_AT_START);
    }

    fn set_limit(&self, disk: DiskIndex, size: DiskSize) {
        let space = self.disk(disk).folder.space().unwrap_or_default();
        let mut accounts = self.accounts.lock_while_loading();
        let account = accounts.disk(disk);
        account.limit = match size {
            DiskSize::Bytes(bytes) => bytes,
            DiskSize::PercentOfDisk(percent) => (space.total_bytes as f64 * percent / 100.0) as u64,
            DiskSize::HalfOfFree => (space.free_bytes + account.used) / 2,
        };
        account.fit_to(space);
    }

    /// Returns the ids of the files that it knows, in order. Damage ends the loading early.
    fn load_all(&self) -> Vec<(FileId, DiskIndex)> {
        let (mut usages, mut known, mut unwanted) = (Vec::new(), Vec::new(), Vec::new());
        let usage_loaded = self.index.scan(Blocking::assumed(), &USAGE, b"", b"", |key, usage| {
            usages.push((FileId(number(key)), usage));
            true
        });
        let files_loaded = self.index.scan(Blocking::assumed(), &FILES, b"", b"", |key, record| {
            let (id, key) = (FileId(number(key)), record.key());
            self.next_file_id.fetch_max(id.0 + 1, Relaxed);
            let usage = usages.binary_search_by_key(&id, |(id, _)| *id).map_or(Usage::default(), |at| usages[at].1);
            let entered = self.slot_of(id, &record, usage).and_then(|(slot, disk)| {
                let is_new = self.accounts.lock_while_loading().restore(key, slot, disk);
                (is_new || self.accounts.early.lock().contains(&id)).then_some(disk)
            });
            match entered {
                Some(disk) => known.push((id, disk)),
                None => unwanted.push((key, id)),
            }
            true
        });
        if let Err(error) = usage_loaded.and(files_loaded) {
            tracing::warn!(%error, "part of the cache is lost; the next mount rebuilds the index");
        }
        unwanted.into_iter().for_each(|(key, id)| self.remove_rows(key, id));
        known
    }

    /// Returns once the accounts know whether this file is cached.
    pub(super) fn load_or_wait(&self, key: CacheKey) {
        if self.accounts.loaded.get().is_none() && self.load_early(key).is_none() {
            self.accounts.wait_until_loaded();
        }
    }

    fn load_early(&self, key: CacheKey) -> Option<()> {
        let id = FileId(self.index.get(Blocking::assumed(), &FILE_IDS, &key.0).ok()??);
        let record =
            self.index.get(Blocking::assumed(), &FILES, &file_key(id)).ok()?.filter(|record| record.key() == key)?;
        let (slot, disk) = self.slot_of(
            id,
            &record,
            self.index.get(Blocking::assumed(), &USAGE, &file_key(id)).ok()?.unwrap_or_default(),
        )?;
        let mut accounts = self.accounts.lock_while_loading();
        if self.accounts.loaded.get().is_none() && accounts.restore(key, slot, disk) {
            self.accounts.early.lock().insert(id);
        }
        Some(())
    }

    fn slot_of(&self, id: FileId, record: &FileRecord, usage: Usage) -> Option<(Slot, DiskIndex)> {
        let class = Some(self.rules.class_of(&record.address)).filter(|&class| !self.rules.get(class).never_cache)?;
        let disk = self.disk_indexes().find(|&disk| self.disk(disk).folder.id == record.folder_id)?;
        let (file, bytes) = self.load_blocks(Location { disk, id }, record).ok()?;
        Some((Slot { bytes, pinned: self.pins.scope_of(&record.address), ..Slot::new(file, class, usage) }, disk))
    }

    fn load_blocks(&self, location: Location, record: &FileRecord) -> catalog::Result<(Arc<CachedFile>, u64)> {
        let (mut state, mut bytes, size) = (FileState::at(location), FILE_OVERHEAD_BYTES, record.version.size);
        let mut record_block = |index: BlockIndex| {
            state.set_block(index, BlockState::Unchecked);
            bytes += allocated(index.len_in(size) as u64);
            true
        };
        if record.complete {
            (0..block_count(size)).map(BlockIndex).all(record_block);
        } else {
            self.index.scan(Blocking::assumed(), &DIGESTS, &file_key(location.id), b"", |key, _| {
                record_block(BlockIndex(number(&key[8..])))
            })?;
        }
        Ok((CachedFile::new(size, state), bytes))
    }
}
