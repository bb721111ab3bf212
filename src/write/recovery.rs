//! Picks up what an earlier mount left undone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use super::Result;
use super::journal::records::{
    CHANGES, ChangeRecord, FileRecord, NOTES, NoteRecord, OperationRecord, OriginRecord, QUARANTINE, QuarantineRecord,
    split_row_key,
};
use super::journal::{Journal, convert};
use super::quarantine::{Quarantine, Quarantined};
use super::queue::{ChangeId, FileRole, Recovered, Replacement, Sequence, markers_that_need, path_of};
use super::shared_queue::{Locked, NameUpdate, SharedQueue};
use super::survivors::Survivors;
use crate::cache::Stamp;
use crate::clock::boot_id;
use crate::namespace::{FileInfo, Kind};
use crate::runtime::Blocking;
use crate::staging::{StagedFile, StagedId};
use crate::store::Precondition;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Disposition {
    Resume,
    /// It is open, and its writer has outlived the daemon.
    StaysOpen,
    /// It holds bytes that an fsync acknowledged, so it stays in view, but is not published.
    Hold,
    Quarantine,
    /// It has been uploaded, and only the end of its record was lost.
    Forget,
}

/// `stamp` is the staged file as it is now, if it is there at all.
fn disposition_of(file: &FileRecord, stamp: Option<Stamp>, role: FileRole) -> Disposition {
    let is_same_boot = file.boot == boot_id();
    let Some(stamp) = stamp else {
        // A sealed file that is dropped unsent goes only once the end of its record is durable.
        return if file.is_sealed && !is_same_boot { Disposition::Forget } else { Disposition::Quarantine };
    };
    let is_at = |recorded: Option<_>| recorded.map(Stamp::from) == Some(stamp);
    let is_whole = match is_same_boot {
        true => {
            !file.is_open || file.is_log || is_at(file.whole_at) || is_at(file.closing_at) || role == FileRole::Scratch
        }
        false => file.is_sealed && is_at(file.whole_at),
    };
    match is_whole {
        true => Disposition::Resume,
        false if file.was_fsynced => Disposition::Hold,
        false => Disposition::Quarantine,
    }
}

struct Row {
    address: String,
    id: u64,
    record: ChangeRecord,
    note: Option<NoteRecord>,
}

impl Row {
    /// The root of the source that the change was made in, if the record says.
    fn old_root(&self) -> Option<&str> {
        self.address.get(..self.record.root_bytes? as usize)
    }

    /// Whether a source with this root has both the key and the origin.
    fn fits(&self, root: &str) -> bool {
        let origin = self.record.origin.as_ref().map(|origin| match origin {
            OriginRecord::Stored { key, .. } | OriginRecord::ResultOf { key, .. } => key,
        });
        let origin = origin.map(|key| [self.old_root().unwrap_or(root), key].concat());
        self.address.starts_with(root) && origin.is_none_or(|origin| origin.starts_with(root))
    }

    fn rebase(&mut self, root: &str) {
        let old_root = self.old_root().unwrap_or(root).to_owned();
        if let Some(OriginRecord::Stored { key, .. } | OriginRecord::ResultOf { key, .. }) = &mut self.record.origin {
            *key = [old_root.as_str(), key].concat().split_off(root.len());
        }
    }
}

struct QuarantineRow {
    address: String,
    file: StagedId,
    record: QuarantineRecord,
}

/// Records of the journal that no running queue has.
#[derive(Default)]
pub struct Recovery {
    changes: Vec<Row>,
    quarantined: Vec<QuarantineRow>,
}

impl Recovery {
    fn read(io: &Blocking, journal: &Journal) -> Result<Self> {
        let mut recovery = Self::default();
        let notes: BTreeMap<_, _> = journal.catalog.rows(io, &NOTES, b"")?.into_iter().collect();
        for (key, record) in journal.catalog.rows(io, &CHANGES, b"")? {
            let Some((address, id)) = split_row_key(&key) else { continue };
            recovery.changes.push(Row { address, id, record, note: notes.get(&key).copied() });
        }
        for (key, record) in journal.catalog.rows(io, &QUARANTINE, b"")? {
            let Some((address, id)) = split_row_key(&key) else { continue };
            recovery.quarantined.push(QuarantineRow { address, file: StagedId(id), record });
        }
        Ok(recovery)
    }

    /// Also clears the staging folder of files that no record names. Those of them that are `in_use` stay, and only
    /// they are left in that list.
    pub fn after_last_mount(
        io: &Blocking,
        journal: &Journal,
        sequence: &Sequence,
        in_use: &mut Vec<Arc<StagedFile>>,
    ) -> Result<Self> {
        let recovery = Self::read(io, journal)?;
        let mut known: BTreeSet<u64> = recovery.quarantined.iter().map(|row| row.file.0).collect();
        for Row { id, record, .. } in &recovery.changes {
            sequence.advance_to(record.closed.max(*id).max(record.plan.as_ref().map_or(0, |plan| plan.order)));
            if let OperationRecord::Upload(file) = &record.operation {
                known.insert(file.id);
            }
        }
        in_use.retain(|file| known.insert(file.id.0));
        io.run(|| sweep_staging(journal, &known))?;
        Ok(recovery)
    }

    /// What a queue that has stopped leaves in the journal.
    pub fn left_by(io: &Blocking, queue: &SharedQueue, quarantine: &Quarantine) -> Result<Self> {
        let mut recovery = Self::read(io, &queue.services.journal)?;
        let ids: BTreeSet<u64> = queue.read(|table| table.ids().into_iter().map(|id| id.0).collect());
        let files: BTreeSet<StagedId> = quarantine.within("").iter().map(|quarantined| quarantined.file.id).collect();
        recovery.changes.retain(|row| ids.contains(&row.id));
        recovery.quarantined.retain(|row| files.contains(&row.file));
        Ok(recovery)
    }

    pub fn len(&self) -> usize {
        self.changes.len() + self.quarantined.len()
    }

    pub fn add(&mut self, other: Self) {
        self.changes.extend(other.changes);
        self.quarantined.extend(other.quarantined);
    }

    /// Takes out the records of the source whose addresses start with `root`.
    pub fn take_source(&mut self, root: &str) -> Self {
        let quarantined = self.quarantined.extract_if(.., |row| row.address.starts_with(root)).collect();
        Self { changes: self.take_rows(root), quarantined }
    }

    /// The changes of one earlier source depend on each other, so they are taken all or none.
    fn take_rows(&mut self, root: &str) -> Vec<Row> {
        let unfit = self.changes.iter().filter(|row| !row.fits(root));
        let unfit_roots: BTreeSet<String> = unfit.filter_map(Row::old_root).map(str::to_owned).collect();
        let is_taken = |row: &mut Row| row.fits(root) && row.old_root().is_none_or(|old| !unfit_roots.contains(old));
        let mut rows: Vec<Row> = self.changes.extract_if(.., is_taken).collect();
        for row in &mut rows {
            row.rebase(root);
        }
        rows
    }

    /// Gives a source's queue its changes back, and returns its quarantined files. They must be from `take_source`.
    pub fn restore(self, io: &Blocking, queue: &Arc<SharedQueue>, survivors: &Survivors) -> Quarantine {
        let root = queue.source.store.address("");
        let earlier = self.quarantined.into_iter().map(|QuarantineRow { address, file, record }| Quarantined {
            key: address[root.len()..].into(),
            file: queue.staging().file(file),
            record,
        });
        let quarantine = Quarantine::new(queue.clone(), earlier.collect());
        let step = queue.begin_step(io);
        let namesakes: Vec<_> = self.changes.iter().map(|row| unrecorded_namesake(io, queue, &root, row)).collect();
        let stamps = stamps_of_staged_files(io, queue, &self.changes);
        step.edit(|locked| {
            let mut restorer =
                Restorer { queue, locked, quarantine: &quarantine, survivors, stamps, dispositions: BTreeMap::new() };
            restorer.load(&root, &self.changes, namesakes);
            restorer.handle_losses();
            locked.queue.resume();
            if queue.staging().handover.is_inherited() {
                locked.queue.resume_under_programs();
            }
            for row in &self.changes {
                locked.name_updates.push(NameUpdate::Show(row.address[root.len()..].to_owned()));
            }
            locked.name_updates.push(NameUpdate::ShowFoldersAboveChanges);
        });
        quarantine
    }
}

/// A file that a crash has lost has none.
fn stamps_of_staged_files(io: &Blocking, queue: &SharedQueue, rows: &[Row]) -> BTreeMap<StagedId, Stamp> {
    let mut stamps = BTreeMap::new();
    for row in rows {
        if let OperationRecord::Upload(file) = &row.record.operation
            && let Ok(stamp) = queue.staging().file(StagedId(file.id)).stamp(io)
        {
            stamps.insert(StagedId(file.id), stamp);
        }
    }
    stamps
}

/// The file that has replaced a link which is being deleted, or the link that has replaced a file. Version 1 of the
/// journal did not record this, but the index may know.
fn unrecorded_namesake(io: &Blocking, queue: &SharedQueue, root: &str, row: &Row) -> Option<FileInfo> {
    let key = &row.address[root.len()..];
    let is_delete = matches!(row.record.operation, OperationRecord::Delete { .. });
    if row.record.root_bytes.is_some() || !is_delete || key.ends_with('/') {
        return None;
    }
    let shown = queue.namespace.resolver.peek_blocking(io, &queue.path(key))?.info;
    (![Kind::Folder, Kind::of_key(key)].contains(&shown.kind)).then_some(shown)
}

/// The recovery of one source.
struct Restorer<'a> {
    queue: &'a SharedQueue,
    locked: &'a mut Locked,
    quarantine: &'a Quarantine,
    survivors: &'a Survivors,
    stamps: BTreeMap<StagedId, Stamp>,
    /// For each staged file: what becomes of it, and whether it was open at the crash.
    dispositions: BTreeMap<StagedId, (Disposition, bool)>,
}

impl Restorer<'_> {
    fn load(&mut self, root: &str, rows: &[Row], namesakes: Vec<Option<FileInfo>>) {
        let mut changes = Vec::new();
        for (row, namesake) in rows.iter().zip(namesakes) {
            let key = &row.address[root.len()..];
            let role = match (self.queue.role_with(key, row.record.attributes.map(Into::into)), &row.record.operation) {
                // Only a staged file can stay on this node.
                (FileRole::Scratch, OperationRecord::Copy | OperationRecord::Delete { .. }) => FileRole::Data,
                (role, _) => role,
            };
            let mut recovered = convert::recovered(row.id, key, role, &row.record);
            let note = row.note.unwrap_or_default();
            recovered.change.called_off_at = note.is_called_off.then_some(self.locked.queue.table().now);
            if let OperationRecord::Upload(file) = &row.record.operation {
                self.inspect_file(file, note, &mut recovered);
                // Only a link makes a file that is whole before its request is answered.
                recovered.change.is_exclusive =
                    !file.is_open && Kind::of_key(key) == Kind::File && self.survivors.is_being_made(StagedId(file.id));
            }
            if let Some(namesake) = namesake {
                recovered.change.superseded_by = Some(Box::new(namesake.version));
            }
            changes.push(recovered);
        }
        self.locked.queue.load(changes);
        for row in rows.iter().filter(|row| row.note.is_some()) {
            self.locked.queue.save_note(ChangeId(row.id));
        }
        // A later daemon of this mount must not find them open, and take their writers for alive.
        for (file, (disposition, was_open)) in &self.dispositions {
            if *was_open && *disposition != Disposition::StaysOpen {
                self.locked.queue.save_file(*file);
            }
        }
    }

    fn inspect_file(&mut self, record: &FileRecord, note: NoteRecord, recovered: &mut Recovered) {
        let id = StagedId(record.id);
        let staging = self.queue.staging();
        self.locked.files.entry(id).or_insert_with(|| self.survivors.file(id).unwrap_or_else(|| staging.file(id)));
        let stamp = self.stamps.get(&id).copied();
        let disposition = match record.is_open && stamp.is_some() && self.survivors.may_be_writing(id) {
            true => Disposition::StaysOpen,
            false => disposition_of(record, stamp, recovered.change.role),
        };
        let (disposition, _) = *self.dispositions.entry(id).or_insert((disposition, record.is_open));
        let Some(state) = &mut recovered.file else { return };
        if disposition == Disposition::StaysOpen {
            state.is_modified = state.whole_at != stamp;
            state.ordered_at = note.unconfirmed_close.map(Stamp::from).or(state.closing_at).or(state.whole_at);
            state.opens = 1;
            if self.queue.services.journal.may_lack_records || staging.handover.may_lack_records() {
                state.damage.get_or_insert("a write to it may have failed unrecorded before a restart".into());
            }
            return;
        }
        state.opens = u64::from(note.stays_damaged && staging.handover.is_inherited());
        state.is_open = false;
        state.closing_at = None;
        state.is_sealed &= state.whole_at == stamp;
        state.whole_at = stamp;
        state.ordered_at = stamp;
        if disposition == Disposition::Hold {
            state.damage = Some("a crash came after its last fsync, while it was being written".into());
        }
    }

    fn with_disposition(&self, wanted: Disposition) -> Vec<ChangeId> {
        let files = self.dispositions.iter().filter(|(_, (disposition, _))| *disposition == wanted);
        files.flat_map(|(file, _)| self.locked.queue.table().changes_of_file(*file)).collect()
    }

    /// What depends on a file that has been lost must not go ahead alone.
    fn handle_losses(&mut self) {
        let table = self.locked.queue.table();
        let puts = table.ids().into_iter().map(|id| &table[id]).filter(|change| change.is_put());
        let reusing = puts.filter(|change| table.delete_of_namesake(&change.key).is_some());
        let reused: BTreeSet<String> = reusing.map(|change| path_of(&change.key).to_owned()).collect();
        for id in self.with_disposition(Disposition::Forget) {
            self.locked.queue.forget(id);
        }
        let lost = self.with_disposition(Disposition::Quarantine);
        let table = self.locked.queue.table();
        let is_removed = |id: ChangeId| table.successor(id).is_some_and(|next| table[next].is_delete());
        let was_open =
            |id: ChangeId| table[id].file().and_then(|file| self.dispositions.get(&file)).is_some_and(|it| it.1);
        let orphans_of = |id: &ChangeId| {
            let mut markers = markers_that_need(table, *id);
            // A program may remove a file from under its marker. One that it took away first still vouches for it.
            markers.retain(|marker| !is_removed(*id) || (!table.is_current(*marker) && !was_open(*id)));
            markers
        };
        let orphans = lost.iter().flat_map(orphans_of);
        let orphans: BTreeSet<ChangeId> = orphans.filter(|marker| !lost.contains(marker)).collect();
        // A marker that was renamed may still be due under its old name, and is about to lose its file.
        let files = orphans.iter().filter(|id| table.is_current(**id)).filter_map(|id| table[*id].file());
        let earlier_names: Vec<ChangeId> = files.flat_map(|file| table.changes_of_file(file)).collect();
        let losses = lost.iter().chain(&orphans).map(|id| &table[*id]);
        let losses: Vec<_> = losses.filter_map(|change| Some((change.owner.clone(), change.dirty_since?))).collect();
        let replacements = lost.iter().chain(&orphans).filter_map(|id| Replacement::of_lost_marker(table, *id));
        let mut replacements: Vec<Replacement> = replacements.collect();
        // Outer folders first, since undoing an inner one alone would leave them nothing to move.
        replacements.sort_by_key(Replacement::depth);
        let mut taken = Vec::new();
        for id in &lost {
            taken.extend(self.take_file(*id, &replacements, "a crash may have left it incomplete"));
        }
        for id in &orphans {
            taken.extend(self.take_file(*id, &replacements, "a file that it marks was lost in a crash"));
        }
        // The newest first, since taking one back brings the one before it into view.
        for id in lost.into_iter().chain(orphans).chain(earlier_names).collect::<BTreeSet<_>>().into_iter().rev() {
            self.locked.queue.take_back(id);
        }
        replacements.retain(|replacement| self.locked.queue.undo_replacement(replacement));
        for file in taken {
            self.quarantine.add(self.locked, file.named_after(&replacements));
        }
        for key in self.locked.queue.undo_deletes(&losses, &reused) {
            tracing::warn!(key = &*key, "undoing a delete, because a file that may replace it was lost in a crash");
        }
    }

    /// Keeps the file of a change that is about to be taken back, unless it has lost its name anyway.
    fn take_file(&mut self, id: ChangeId, replacements: &[Replacement], reason: &str) -> Option<TakenFile> {
        let table = self.locked.queue.table();
        let change = &table[id];
        let file = change.file().filter(|_| table.is_current(id))?;
        let key = table.key(&change.key)?;
        let staged = self.locked.files.remove(&file)?;
        let record = QuarantineRecord {
            base: (&key.base).into(),
            attributes: change.attributes.map(Into::into),
            owner: (&change.owner).into(),
            was_open: self.dispositions.get(&file).is_some_and(|(_, was_open)| *was_open),
            was_dirty: change.dirty_since.is_some(),
            reason: if self.stamps.contains_key(&file) { reason } else { "its bytes were lost in a crash" }.into(),
        };
        // A change's origin would not do: it has none if its file was open at the rename, or has been since.
        let old_keys = replacements.iter().filter_map(|replacement| replacement.old_key(&change.key));
        let base_at = |key: &str| table.key(key).map_or(Precondition::Nothing, |key| key.base.clone());
        let old_bases = old_keys.map(|old_key| (old_key.clone(), base_at(&old_key))).collect();
        Some(TakenFile { quarantined: Quarantined { key: change.key.to_string(), file: staged, record }, old_bases })
    }
}

/// A file on its way from the queue into quarantine.
struct TakenFile {
    quarantined: Quarantined,
    /// What the store has at each key that undoing a replacement would give the file.
    old_bases: BTreeMap<String, Precondition>,
}

impl TakenFile {
    /// It goes back to its old name with the rest of its folder. Under the new one, a retry would put it
    /// into the checkpoint that has stayed (W2).
    fn named_after(self, undone: &[Replacement]) -> Quarantined {
        let Self { mut quarantined, old_bases } = self;
        if let Some(old_key) = undone.iter().find_map(|replacement| replacement.old_key(&quarantined.key))
            && let Some(base) = old_bases.get(&old_key)
        {
            quarantined.key = old_key;
            quarantined.record.base = base.into();
        }
        quarantined
    }
}

/// A file with no record was on its way out, unless the journal itself has lost something.
fn sweep_staging(journal: &Journal, known: &BTreeSet<u64>) -> Result<()> {
    for entry in fs::read_dir(journal.staging.files_folder())? {
        let entry = entry?;
        let id = entry.file_name().to_str().and_then(|name| u64::from_str_radix(name, 16).ok());
        if id.is_none_or(|id| known.contains(&id)) {
            continue;
        }
        if journal.may_lack_records && entry.metadata()?.len() > 0 {
            let found = journal.staging.folder.path.join("lost+found");
            tracing::warn!(folder = found.to_str(), "keeping a staged file whose name was lost");
            fs::create_dir_all(&found)?;
            fs::rename(entry.path(), found.join(entry.file_name()))?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}
