//! Changing the cache's tables, so that the queues and the totals always follow the rows of the entries.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::filer::{Filer, Saved};
use super::front::{QueueFront, Queued, ROWS_PER_READ};
use super::records::{
    DIGESTS, ENTRIES, EntryRow, FILES, FileRow, HISTORY, HISTORY_ROWS, Place, Position, QUEUES, QueueId, TOTALS,
    Totals, TotalsOf, digest_key, entry_key, file_key,
};
use crate::cache::block::{BlockIndex, Digest, block_count};
use crate::cache::file::{CacheKey, CachedFile};
use crate::cache::policy::Nanos;
use crate::catalog::{self, Batch, Catalog};
use crate::clock::Timestamp;
use crate::runtime::Blocking;
use crate::store::ObjectVersion;
use crate::sync::ExclusiveIoGuard;

/// Up to this many, deleting the digest of every block is cheaper than finding out which there are.
const BLOCKS_DELETED_UNSEEN: u64 = 16;
/// The oldest quarter of these many rows of history is forgotten at a time.
const HISTORY_SAMPLE_ROWS: usize = 1024;

/// What the writer keeps in memory of the tables.
pub struct WriterState {
    pub totals: BTreeMap<TotalsOf, Totals>,
    pub history_rows: u64,
    /// Where the next sample of the history begins.
    history_cursor: Vec<u8>,
    /// Only of the queues that have been searched.
    fronts: HashMap<QueueId, QueueFront>,
    /// It stands for the last hit at each front. Files that were in use before the mount may well be so still.
    opened: Nanos,
}

impl WriterState {
    pub fn read(io: &Blocking, catalog: &Catalog) -> catalog::Result<Self> {
        Ok(Self {
            totals: catalog.rows(io, &TOTALS, b"")?.into_iter().map(|(_, totals)| totals).collect(),
            history_rows: catalog.get(io, &HISTORY_ROWS, b"")?.unwrap_or_default(),
            history_cursor: Vec::new(),
            fronts: HashMap::new(),
            opened: Timestamp::now().0,
        })
    }
}

/// One entry's way from what the index has to what it should have.
struct Change<'a> {
    file: &'a CachedFile,
    old: Saved,
    new: Saved,
}

impl Change<'_> {
    /// The places that the entry leaves, each with the one that it takes instead.
    fn moves(&self) -> impl Iterator<Item = (Option<Place>, Option<Place>)> {
        self.old.places().into_iter().zip(self.new.places()).filter(|(old, new)| old != new)
    }

    /// When it was last opened, if that was since its old row was written.
    fn opened_at(&self) -> Option<Nanos> {
        let usage = self.new.row()?.usage;
        (usage.uses > self.old.row()?.usage.uses).then_some(usage.last_used)
    }
}

/// The right to write the cache's tables, which one thread has at a time. Lookups do not wait for it. A write that
/// fails changes nothing.
pub struct IndexWriter<'a> {
    pub(super) io: &'a Blocking,
    pub(super) catalog: &'a Catalog,
    pub(super) filer: &'a Filer,
    pub(super) state: ExclusiveIoGuard<'a, WriterState>,
}

impl IndexWriter<'_> {
    pub fn totals(&self) -> BTreeMap<TotalsOf, Totals> {
        self.state.totals.clone()
    }

    /// Brings the rows of some entries up to date. None may be given twice.
    pub fn save<'f>(&mut self, files: impl IntoIterator<Item = &'f Arc<CachedFile>>) -> catalog::Result<()> {
        self.save_with(files, Batch::default())
    }

    /// The same, together with other writes.
    pub fn save_with<'f>(
        &mut self,
        files: impl IntoIterator<Item = &'f Arc<CachedFile>>,
        batch: Batch,
    ) -> catalog::Result<()> {
        let changes: Vec<Change> = files.into_iter().filter_map(|file| self.change_of(file)).collect();
        self.commit(&changes, batch)
    }

    /// Records blocks that have been written, before the entry's state shows them. The caller must hold the file's
    /// `layout`. False if they are not recorded.
    pub fn add_blocks(&mut self, file: &CachedFile, version: &ObjectVersion, digests: &[(BlockIndex, Digest)]) -> bool {
        let state = file.state();
        let account = file.account();
        let row = self.filer.file_row(file, &state, &account).filter(|_| account.saved != Saved::Unknown);
        let Some(mut row) = row else { return false };
        let mut batch = Batch::default();
        if !account.is_indexed {
            batch.put(
                &FILES,
                &file_key(row.id),
                &FileRow { address: file.address.to_string(), version: version.clone() },
            );
        }
        for (index, digest) in digests {
            batch.put(&DIGESTS, &digest_key(row.id, *index), digest);
            if !state.has(*index) {
                row.cached_bytes += index.len_in(file.size) as u64;
            }
        }
        let change = Change { file, old: account.saved.clone(), new: Saved::File(Box::new(row)) };
        drop(account);
        drop(state);
        let is_recorded = self.commit(&[change], batch).is_ok();
        file.account().is_indexed |= is_recorded;
        is_recorded
    }

    /// Forgets blocks that the entry's state no longer shows.
    pub fn remove_blocks(&mut self, file: &Arc<CachedFile>, blocks: &[BlockIndex]) -> catalog::Result<()> {
        let mut batch = Batch::default();
        if let Some(location) = file.state().location() {
            for index in blocks {
                batch.delete(&DIGESTS, &digest_key(location.id, *index));
            }
        }
        self.save_with([file], batch)
    }

    fn change_of<'f>(&self, file: &'f CachedFile) -> Option<Change<'f>> {
        let state = file.state();
        let account = file.account();
        let new = self.filer.row_for(file, &state, &account);
        let differs = account.saved != Saved::Unknown && account.saved != new;
        differs.then(|| Change { file, old: account.saved.clone(), new })
    }

    fn commit(&mut self, changes: &[Change], mut batch: Batch) -> catalog::Result<()> {
        for change in changes {
            self.write_rows(change, &mut batch)?;
        }
        let totals = self.totals_after(changes);
        for (of, totals) in &totals {
            batch.put(&TOTALS, &of.key(), &(*of, *totals));
        }
        let history_rows = self.history_rows_after(changes);
        if history_rows != self.state.history_rows {
            batch.put(&HISTORY_ROWS, b"", &history_rows);
        }
        self.catalog.write(self.io, &batch)?;

        self.state.totals.extend(totals);
        self.state.history_rows = history_rows;
        self.update_fronts(changes);
        for change in changes {
            change.file.account().saved = change.new.clone();
        }
        Ok(())
    }

    fn write_rows(&self, change: &Change, batch: &mut Batch) -> catalog::Result<()> {
        let name = change.file.name();
        match (change.old.row(), change.new.row()) {
            (_, Some(row)) => batch.put(&ENTRIES, &entry_key(name), row),
            (Some(_), None) => batch.delete(&ENTRIES, &entry_key(name)),
            (None, None) => batch,
        };
        match (&change.old, &change.new) {
            (_, Saved::History(times)) => batch.put(&HISTORY, &name.key.0, times),
            (Saved::History(_), _) => batch.delete(&HISTORY, &name.key.0),
            _ => batch,
        };
        for (old, new) in change.moves() {
            if let Some(old) = old {
                batch.delete(&QUEUES, &old.key());
            }
            if let Some(new) = new {
                batch.put(&QUEUES, &new.key(), &name.key);
            }
        }
        match change.old.row() {
            Some(old) if change.new.row().is_none_or(|new| new.id != old.id) => self.delete_file(old, batch),
            _ => Ok(()),
        }
    }

    fn delete_file(&self, row: &EntryRow, batch: &mut Batch) -> catalog::Result<()> {
        batch.delete(&FILES, &file_key(row.id));
        let blocks = block_count(row.size);
        if blocks <= BLOCKS_DELETED_UNSEEN {
            for index in (0..blocks).map(BlockIndex) {
                batch.delete(&DIGESTS, &digest_key(row.id, index));
            }
            return Ok(());
        }
        for digest in self.catalog.scan(self.io, &DIGESTS, &file_key(row.id)) {
            batch.delete(&DIGESTS, &digest?.0);
        }
        Ok(())
    }

    /// Only those that differ.
    fn totals_after(&self, changes: &[Change]) -> BTreeMap<TotalsOf, Totals> {
        let before = |of: &TotalsOf| self.state.totals.get(of).copied().unwrap_or_default();
        let mut after = BTreeMap::new();
        for change in changes {
            if let Some(old) = change.old.row() {
                after.entry(old.totals_of()).or_insert_with_key(before).subtract(old);
            }
            if let Some(new) = change.new.row() {
                after.entry(new.totals_of()).or_insert_with_key(before).add(new);
            }
        }
        after.retain(|of, totals| *totals != before(of));
        after
    }

    fn history_rows_after(&self, changes: &[Change]) -> u64 {
        let rows = |saved: &Saved| u64::from(matches!(saved, Saved::History(_)));
        let mut count = self.state.history_rows;
        for change in changes {
            count = (count + rows(&change.new)).saturating_sub(rows(&change.old));
        }
        count
    }

    fn update_fronts(&mut self, changes: &[Change]) {
        let fronts = &mut self.state.fronts;
        // All hits are judged before any row moves, or each move would bring another file to the front.
        for change in changes {
            if let [Some(old), _] = change.old.places()
                && let Some(opened_at) = change.opened_at()
                && let Some(front) = fronts.get_mut(&old.queue).filter(|front| front.is_among_first(old.position))
            {
                front.last_hit = front.last_hit.max(opened_at);
            }
        }
        for change in changes {
            for (old, new) in change.moves() {
                if let Some(Place { queue, position }) = old {
                    fronts.entry(queue).and_modify(|front| front.remove(position));
                }
                if let Some(Place { queue, position }) = new {
                    fronts.entry(queue).and_modify(|front| front.insert(Queued { position, key: change.file.key }));
                }
            }
        }
    }

    pub fn front(&mut self, queue: QueueId) -> &mut QueueFront {
        let opened = self.state.opened;
        self.state.fronts.entry(queue).or_insert_with(|| QueueFront::new(opened))
    }

    /// A few rows of a queue from a position on, and none only at its end.
    pub fn queued(&mut self, queue: QueueId, from: Position) -> catalog::Result<Vec<Queued>> {
        loop {
            let position = match self.front(queue).page(from) {
                Ok(page) => return Ok(page),
                Err(unread_from) => unread_from,
            };
            let rows =
                self.catalog.scan(self.io, &QUEUES, &queue.prefix()).starting_at(&Place { queue, position }.key());
            let rows: Vec<_> = rows.expecting(ROWS_PER_READ).take(ROWS_PER_READ).collect::<catalog::Result<_>>()?;
            let queued =
                |(row_key, key): (Vec<u8>, CacheKey)| Some(Queued { position: Position::in_key(&row_key)?, key });
            self.front(queue).extend(rows.into_iter().filter_map(queued).collect());
        }
    }

    /// Makes the rows that were set aside show again, in every queue.
    pub fn bring_back(&mut self) {
        for front in self.state.fronts.values_mut() {
            front.bring_back();
        }
    }

    pub fn history_rows(&self) -> u64 {
        self.state.history_rows
    }

    /// Forgets some of the files that were opened longest ago. Keys are hashes, so any stretch is a fair sample.
    pub fn forget_some_history(&mut self, is_in_memory: impl Fn(CacheKey) -> bool) -> catalog::Result<()> {
        let rows = self.catalog.scan(self.io, &HISTORY, b"").starting_at(&self.state.history_cursor);
        let mut sample: Vec<_> = rows.take(HISTORY_SAMPLE_ROWS).collect::<catalog::Result<_>>()?;
        self.state.history_cursor = sample.get(HISTORY_SAMPLE_ROWS - 1).map(|(key, _)| key.clone()).unwrap_or_default();
        // The entry of such a row counts on its being there.
        sample.retain(|(key, _)| !key.first_chunk().is_some_and(|key| is_in_memory(CacheKey(*key))));
        sample.sort_by_key(|(_, times)| *times);
        sample.truncate(sample.len().div_ceil(4));
        let mut batch = Batch::default();
        for (key, _) in &sample {
            batch.delete(&HISTORY, key);
        }
        let history_rows = self.state.history_rows.saturating_sub(sample.len() as u64);
        self.catalog.write(self.io, batch.put(&HISTORY_ROWS, b"", &history_rows))?;
        self.state.history_rows = history_rows;
        Ok(())
    }
}
