//! RocksDB behind typed tables. No other module sees it.
//!
//! A mount has two catalogs. The *index* (listings, cached blocks) is disposable. The *journal*
//! (pending writes, pins, jobs) is precious, and nothing here ever deletes it.

#[cfg(test)]
mod memory;
mod scan;
mod table;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rocksdb::{
    BlockBasedIndexType, BlockBasedOptions, DB, DBCompressionType, ErrorKind, LogLevel, Options, ReadOptions,
};
use serde::de::DeserializeOwned;

#[cfg(test)]
pub use memory::MemoryDb;
use scan::RawRow;
pub use scan::Scan;
pub use table::{Batch, Table, TableId};

use crate::clock::{Instant, boot_id};
use crate::runtime::Blocking;
use crate::sync::{IoLock, Mutex};

const FORMAT: Table<u32> = Table::new(TableId::Format);
/// Present once damage has been seen in an index, so that the next start rebuilds it.
const DAMAGED_FILE: &str = "DAMAGED";
/// Holds the boot's id while the catalog is open, and nothing once a write has failed.
const RUNNING_FILE: &str = "RUNNING";
const REOPEN_EVERY: Duration = Duration::from_secs(1);
/// RocksDB takes this much of the disk for its log at once, which a small cache disk must be able to spare.
const MAX_WRITE_BUFFER_BYTES: u64 = 7 << 20;
const READ_ONLY_MEMORY_BYTES: u64 = 4 << 20;
/// A file is compacted once three quarters of this many rows in a row are deleted ones.
const DELETIONS_FOR_COMPACTION: usize = 128 << 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("{path} has format {found}, and this tierfs reads up to {known}: upgrade tierfs")]
    Newer { path: PathBuf, found: u32, known: u32 },
    #[error("{path} is damaged: {reason}")]
    Damaged { path: PathBuf, reason: String },
    #[error("no space is left for {0}")]
    Full(PathBuf),
    #[error("cannot use {path}: {reason}")]
    Failed { path: PathBuf, reason: String },
}

pub type Result<T> = std::result::Result<T, CatalogError>;

/// One RocksDB database.
///
/// Every call shares `db` for as long as it runs, and no caller's code runs meanwhile. So the lock is never taken
/// twice, and `reopen`, which needs it alone, cannot deadlock with a reader.
pub struct Catalog {
    path: PathBuf,
    options: Options,
    /// `None` after a failed reopening.
    db: IoLock<Option<DB>>,
    reopened: Mutex<Option<Instant>>,
    lost_writes_earlier: bool,
    write_failed: AtomicBool,
    /// Stands in for `db` in the simulation.
    #[cfg(test)]
    memory: Option<std::sync::Arc<MemoryDb>>,
}

/// Two buffers take writes, and the rest of the memory caches blocks. A lookup reads a few small blocks, however many rows
/// there are, and opening reads none.
fn options(memory_bytes: u64) -> Options {
    let write_buffer_bytes = MAX_WRITE_BUFFER_BYTES.min(memory_bytes / 4);
    let mut tables = BlockBasedOptions::default();
    tables.set_block_cache(&rocksdb::Cache::new_lru_cache((memory_bytes - 2 * write_buffer_bytes) as usize));
    tables.set_cache_index_and_filter_blocks(true);
    tables.set_bloom_filter(10.0, false);
    // Otherwise each lookup in a large catalog would read a file's whole index and filter, which do not stay cached.
    tables.set_index_type(BlockBasedIndexType::TwoLevelIndexSearch);
    tables.set_partition_filters(true);
    tables.set_pin_top_level_index_and_filter(true);
    tables.set_pin_l0_filter_and_index_blocks_in_cache(true);
    let mut options = Options::default();
    options.create_if_missing(true);
    options.set_block_based_table_factory(&tables);
    // The last level has nine tenths of the rows, and a lookup that gets that far nearly always finds one.
    options.set_optimize_filters_for_hits(true);
    options.set_write_buffer_size(write_buffer_bytes as usize);
    options.set_max_write_buffer_number(2);
    // Few lookups are for a row that was just written. A filter spares the others a search of the write buffers.
    options.set_memtable_whole_key_filtering(true);
    options.set_memtable_prefix_bloom_ratio(0.02);
    options.set_max_bytes_for_level_base(4 * write_buffer_bytes);
    // Larger files further down keep their number within what may be open.
    options.set_target_file_size_base(write_buffer_bytes);
    options.set_target_file_size_multiplier(2);
    // Rows leave the cache's queues in long runs, which a search has to step over until they are compacted away.
    options.add_compact_on_deletion_collector_factory(DELETIONS_FOR_COMPACTION, DELETIONS_FOR_COMPACTION * 3 / 4, 0.0);
    options.set_compression_type(DBCompressionType::Lz4);
    options.set_max_open_files(1024);
    options.set_max_file_opening_threads(1);
    options.set_manifest_preallocation_size(64 << 10);
    options.set_log_level(LogLevel::Error);
    options.set_keep_log_file_num(1);
    options.set_stats_dump_period_sec(0);
    options
}

impl Catalog {
    /// Opens a catalog whose loss costs only time, and starts afresh if it is damaged.
    pub fn open_index(io: &Blocking, path: &Path, memory_bytes: u64, version: u32) -> Result<Self> {
        if !path.join(DAMAGED_FILE).exists() {
            match Self::open(io, path, memory_bytes, version) {
                Err(error @ (CatalogError::Damaged { .. } | CatalogError::Failed { .. })) => {
                    tracing::warn!(%error, "rebuilding the index");
                }
                other => return other,
            }
        }
        Self::rebuild_index(io, path, memory_bytes, version)
    }

    pub fn rebuild_index(io: &Blocking, path: &Path, memory_bytes: u64, version: u32) -> Result<Self> {
        let failed = |error: std::io::Error| CatalogError::Failed { path: path.into(), reason: error.to_string() };
        if path.exists() {
            fs::remove_dir_all(path).map_err(failed)?;
        }
        Self::open(io, path, memory_bytes, version)
    }

    /// A new catalog gets `version`, and one with a later version is refused.
    pub fn open(io: &Blocking, path: &Path, memory_bytes: u64, version: u32) -> Result<Self> {
        let running = path.join(RUNNING_FILE);
        let catalog = Self {
            path: path.into(),
            options: options(memory_bytes),
            db: IoLock::new(None),
            reopened: Mutex::new(None),
            lost_writes_earlier: fs::read_to_string(&running).is_ok_and(|boot| boot != boot_id()),
            write_failed: false.into(),
            #[cfg(test)]
            memory: None,
        };
        *catalog.db.exclusive(io) = Some(DB::open(&catalog.options, path).map_err(|error| catalog.explain(error))?);
        match catalog.get(io, &FORMAT, b"")? {
            Some(found) if found > version => {
                return Err(CatalogError::Newer { path: path.into(), found, known: version });
            }
            Some(_) => {}
            None => catalog.write_durably(io, Batch::default().put(&FORMAT, b"", &version))?,
        }
        let marked = fs::write(&running, boot_id()).and_then(|()| fs::File::open(&running)?.sync_all());
        marked.map_err(|error| CatalogError::Failed { path: path.into(), reason: error.to_string() })?;
        Ok(catalog)
    }

    /// Opens a catalog only to read it. Unlike `open`, it leaves the record of how the last run ended as it is, and
    /// works while the catalog is open elsewhere.
    pub fn open_read_only(io: &Blocking, path: &Path) -> Result<Self> {
        let mut options = options(READ_ONLY_MEMORY_BYTES);
        options.create_if_missing(false);
        let db = io.run(|| DB::open_for_read_only(&options, path, false));
        let db = db.map_err(|error| CatalogError::Failed { path: path.into(), reason: error.into_string() })?;
        Ok(Self {
            path: path.into(),
            options,
            db: IoLock::new(Some(db)),
            reopened: Mutex::new(None),
            lost_writes_earlier: false,
            write_failed: false.into(),
            #[cfg(test)]
            memory: None,
        })
    }

    pub fn version(&self, io: &Blocking) -> Result<u32> {
        Ok(self.get(io, &FORMAT, b"")?.unwrap_or_default())
    }

    /// Writes a migration and its version together.
    pub fn upgrade(&self, io: &Blocking, mut migration: Batch, version: u32) -> Result<()> {
        self.write_durably(io, migration.put(&FORMAT, b"", &version))
    }

    #[cfg(test)]
    pub fn in_memory(memory: std::sync::Arc<MemoryDb>, lost_writes_earlier: bool) -> Self {
        Self {
            path: PathBuf::from("/dev/null"),
            options: Options::default(),
            db: IoLock::new(None),
            reopened: Mutex::new(None),
            lost_writes_earlier,
            write_failed: false.into(),
            memory: Some(memory),
        }
    }

    /// Whether the run before this one may have lost writes, to a power cut or a failing disk.
    pub fn lost_writes_earlier(&self) -> bool {
        self.lost_writes_earlier
    }

    /// Makes every write durable, and records a clean end.
    pub fn close(&self, io: &Blocking) {
        if self.sync(io).is_ok() && !self.write_failed.load(Relaxed) {
            let _ = fs::remove_file(self.path.join(RUNNING_FILE));
        }
    }

    fn explain(&self, error: rocksdb::Error) -> CatalogError {
        let path = self.path.clone();
        let kind = error.kind();
        let reason = error.into_string();
        match kind {
            ErrorKind::Corruption => self.damaged(reason),
            // RocksDB's C interface passes on no errno, only its text.
            _ if reason.contains("No space left") || reason.contains("quota exceeded") => CatalogError::Full(path),
            _ => CatalogError::Failed { path, reason },
        }
    }

    fn damaged(&self, reason: String) -> CatalogError {
        let _ = fs::write(self.path.join(DAMAGED_FILE), &reason);
        CatalogError::Damaged { path: self.path.clone(), reason }
    }

    fn decode<V: DeserializeOwned>(&self, bytes: &[u8]) -> Result<V> {
        postcard::from_bytes(bytes).map_err(|error| self.damaged(format!("unreadable record: {error}")))
    }

    fn with_db<T>(&self, io: &Blocking, work: impl FnOnce(&DB) -> Result<T>) -> Result<T> {
        let closed = || CatalogError::Full(self.path.clone());
        io.run(|| work(self.db.shared(io).as_ref().ok_or_else(closed)?))
    }

    pub fn get<V: DeserializeOwned>(&self, io: &Blocking, table: &Table<V>, key: &[u8]) -> Result<Option<V>> {
        #[cfg(test)]
        if let Some(memory) = &self.memory {
            return io.run(|| memory.get(&table.key(key))).map(|bytes| self.decode(&bytes)).transpose();
        }
        self.with_db(io, |db| {
            let value = db.get_pinned(table.key(key)).map_err(|error| self.explain(error))?;
            value.map(|bytes| self.decode(&bytes)).transpose()
        })
    }

    /// The rows whose keys start with `prefix`.
    pub fn scan<'a, V>(&'a self, io: &'a Blocking, table: &Table<V>, prefix: &[u8]) -> Scan<'a, V> {
        Scan::new(self, io, table, prefix)
    }

    /// The same, for tables that are known to fit in memory.
    pub fn rows<V: DeserializeOwned>(
        &self,
        io: &Blocking,
        table: &Table<V>,
        prefix: &[u8],
    ) -> Result<Vec<(Vec<u8>, V)>> {
        self.scan(io, table, prefix).collect()
    }

    fn page(&self, io: &Blocking, prefix: &[u8], from: &[u8], limit: usize) -> Result<Vec<RawRow>> {
        #[cfg(test)]
        if let Some(memory) = &self.memory {
            return Ok(io.run(|| memory.page(prefix, from, limit)));
        }
        self.with_db(io, |db| {
            let mut bounds = ReadOptions::default();
            bounds.set_iterate_range(rocksdb::PrefixRange(prefix));
            let mut cursor = db.raw_iterator_opt(bounds);
            cursor.seek(from);
            let mut rows = Vec::new();
            while rows.len() < limit
                && let Some((key, value)) = cursor.item()
            {
                rows.push(RawRow { key: key.to_vec(), value: value.to_vec() });
                cursor.next();
            }
            cursor.status().map_err(|error| self.explain(error))?;
            Ok(rows)
        })
    }

    /// Survives a crash of the daemon, but maybe not a power cut.
    pub fn write(&self, io: &Blocking, batch: &Batch) -> Result<()> {
        if batch.0.is_empty() {
            return Ok(());
        }
        #[cfg(test)]
        if let Some(memory) = &self.memory {
            return if io.run(|| memory.write(batch)) { Ok(()) } else { Err(CatalogError::Full(self.path.clone())) };
        }
        let attempt = || {
            let copy = rocksdb::WriteBatch::from_data(batch.0.data());
            self.with_db(io, |db| db.write(copy).map_err(|error| self.explain(error)))
        };
        attempt().or_else(|error| if self.reopen_if_due(io) { attempt() } else { Err(error) }).inspect_err(|error| {
            if !self.write_failed.swap(true, Relaxed) {
                tracing::warn!(%error, "a catalog write failed");
                let _ = fs::write(self.path.join(RUNNING_FILE), "");
            }
        })
    }

    /// For loading in bulk. It survives nothing until `flush`.
    pub fn write_unlogged(&self, io: &Blocking, batch: Batch) -> Result<()> {
        self.with_db(io, |db| db.write_without_wal(batch.0).map_err(|error| self.explain(error)))
    }

    pub fn flush(&self, io: &Blocking) -> Result<()> {
        self.with_db(io, |db| db.flush().map_err(|error| self.explain(error)))
    }

    /// Survives a power cut, and so does every earlier write.
    pub fn write_durably(&self, io: &Blocking, batch: &Batch) -> Result<()> {
        if batch.0.is_empty() { Ok(()) } else { self.write(io, batch).and_then(|()| self.sync(io)) }
    }

    /// Unlike a synchronous write, this holds up no other writer.
    pub fn sync(&self, io: &Blocking) -> Result<()> {
        #[cfg(test)]
        if let Some(memory) = &self.memory {
            io.run(|| memory.sync());
            return Ok(());
        }
        self.with_db(io, |db| db.flush_wal(true).map_err(|error| self.explain(error)))
    }

    fn reopen_if_due(&self, io: &Blocking) -> bool {
        let mut reopened = self.reopened.lock();
        if reopened.is_some_and(|at| at.elapsed() < REOPEN_EVERY) {
            return false;
        }
        *reopened = Some(Instant::now());
        drop(reopened);
        // Closing a catalog that cannot be opened again would end its reads too.
        let has_space = rustix::fs::statvfs(&self.path).is_ok_and(|disk| disk.f_bavail * disk.f_frsize >= 4 << 20);
        has_space && self.reopen(io)
    }

    /// After one failed write RocksDB refuses all others, until it is opened again.
    pub fn reopen(&self, io: &Blocking) -> bool {
        io.run(|| {
            let mut db = self.db.exclusive(io);
            *db = None;
            *db = DB::open(&self.options, &self.path).ok();
            db.is_some()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION: u32 = 1;

    #[test]
    fn a_scan_can_read_while_a_failed_write_reopens_the_catalog() {
        let folder = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(Blocking::in_test(), folder.path(), 1 << 20, VERSION).unwrap();
        let (ended, outcome) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let io = Blocking::in_test();
            for _ in catalog.scan(io, &FORMAT, b"") {
                let reopened = std::thread::scope(|scope| scope.spawn(|| catalog.reopen(Blocking::in_test())).join());
                assert!(reopened.unwrap());
                ended.send(catalog.version(io).unwrap()).unwrap();
            }
        });
        assert_eq!(outcome.recv_timeout(Duration::from_secs(60)), Ok(VERSION), "a deadlock");
    }

    #[test]
    fn a_scan_gives_each_row_of_its_range_once_wherever_pages_end() {
        const NUMBERS: Table<u8> = Table::new(TableId::Settings);
        let io = Blocking::in_test();
        let folder = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(io, folder.path(), 1 << 20, VERSION).unwrap();
        let mut batch = Batch::default();
        for number in 0..10 {
            // Each key is the very next one after the key before it.
            batch.put(&NUMBERS, &[b"b", &vec![0; number.into()][..]].concat(), &number);
        }
        catalog.write(io, batch.put(&NUMBERS, b"a", &99).put(&NUMBERS, b"c", &99)).unwrap();
        for page_rows in 1..12 {
            let rows = catalog.scan(io, &NUMBERS, b"b").starting_at(b"b\0\0").expecting(page_rows);
            assert_eq!(rows.map(|row| row.unwrap().1).collect::<Vec<_>>(), [2, 3, 4, 5, 6, 7, 8, 9]);
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_kept() {
        let io = Blocking::in_test();
        let folder = tempfile::tempdir().unwrap();
        let catalog = Catalog::open(io, folder.path(), 1 << 20, VERSION).unwrap();
        catalog.write(io, Batch::default().put(&FORMAT, b"", &(VERSION + 1))).unwrap();
        drop(catalog);
        for _ in 0..2 {
            let error = Catalog::open_index(io, folder.path(), 1 << 20, VERSION).err().unwrap();
            assert!(error.to_string().contains("upgrade tierfs"), "{error}");
        }
    }
}
