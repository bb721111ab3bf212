//! Reading folders at the offsets that the kernel asks for.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::handles::{HandleId, HandleTable};
use super::tree::MountTree;
use super::{Caller, Found, Result, Stat};
use crate::handover::records::{FolderHandleRecord, FolderNamesRecord};
use crate::handover::{Handover, MAX_RECORD_BYTES, Record};
use crate::namespace::{DirEntry, FolderReader, Freshness, Inode, InodeId, LookupStart, SourcePath};
use crate::runtime::Pool;
use crate::volume::Volume;

/// Offsets 1 and 2 follow `.` and `..`.
pub const FIRST_NAME_OFFSET: u64 = 2;
const NAMES_SKIPPED_AT_ONCE: u64 = 1000;

struct FolderHandle {
    inode: Arc<Inode>,
    /// `None` for the root of a mount with several sources.
    volume: Option<Arc<Volume>>,
    progress: tokio::sync::Mutex<Progress>,
    record: Record,
}

/// Counting names again would skip some of a folder that is being emptied, so the next daemon is told the very names.
#[derive(Default)]
struct Progress {
    cursor: Option<Cursor>,
    /// By offset: the names of an earlier daemon's cursor.
    inherited: BTreeMap<u64, String>,
    records: Vec<Record>,
}

/// Where a handle has got to. Entries are never kept between calls, since a stale one would bring a removed name back.
struct Cursor {
    reader: FolderReader,
    /// The name before the latest batch, if any, then the batch: the kernel may go back that far.
    names: Vec<Option<String>>,
    /// How many names there are up to and including `names[0]`.
    offset: u64,
}

impl Cursor {
    /// Makes the reader go on after `offset` names. False if that is not within the latest batch.
    fn seek_nearby(&mut self, offset: u64) -> bool {
        let index = offset.checked_sub(self.offset);
        let Some(Some(name)) = index.and_then(|index| self.names.get(index as usize)).cloned() else { return false };
        self.go_on_after(name, offset);
        true
    }

    fn go_on_after(&mut self, name: String, offset: u64) {
        self.reader.rewind(&name);
        self.names = vec![Some(name)];
        self.offset = offset;
    }

    async fn skip_to(&mut self, offset: u64) -> Result<()> {
        while self.offset < offset {
            let missing = offset - self.offset;
            let mut skipped = self.reader.next(missing.min(NAMES_SKIPPED_AT_ONCE) as usize).await?;
            skipped.truncate(missing as usize);
            let reached = self.offset + skipped.len() as u64;
            let Some(last) = skipped.pop() else { break };
            self.go_on_after(last.name, reached);
        }
        Ok(())
    }

    fn keep_names(&self, handle: HandleId, handover: &Handover) -> Vec<Record> {
        let mut parts: Vec<FolderNamesRecord> = Vec::new();
        for (name, offset) in self.names.iter().zip(self.offset..) {
            let Some(name) = name else { continue };
            match parts.last_mut().filter(|part| part.names.len() < MAX_RECORD_BYTES / 4) {
                Some(part) => part.names.extend([name, "/"]),
                None => parts.push(FolderNamesRecord { handle: handle.0, offset, names: [name, "/"].concat() }),
            }
        }
        parts.iter().map(|part| handover.keep(handle.0, part)).collect()
    }

    async fn next(&mut self, limit: usize) -> Result<Vec<DirEntry>> {
        let batch = self.reader.next(limit).await?;
        self.names.extend(batch.iter().map(|entry| Some(entry.name.clone())));
        Ok(batch)
    }
}

/// Some names of a folder.
pub struct FolderBatch {
    pub entries: Vec<DirEntry>,
    folder: Arc<Inode>,
    began: LookupStart,
}

/// The open folders of a mount.
pub struct OpenFolders {
    tree: Arc<MountTree>,
    handles: HandleTable<FolderHandle>,
}

impl OpenFolders {
    pub(super) fn new(tree: Arc<MountTree>) -> Self {
        Self { handles: HandleTable::new(&tree.node().handover), tree }
    }

    fn find(&self, id: InodeId) -> Result<(Arc<Inode>, Option<Arc<Volume>>)> {
        let inode = self.tree.inode(id)?;
        let volume = if inode.source.is_some() { Some(self.tree.volume_of(&inode)?) } else { None };
        Ok((inode, volume))
    }

    pub fn open(&self, id: InodeId, caller: Caller) -> Result<HandleId> {
        if let Some(handle) = self.handles.opened_already(caller) {
            return Ok(handle);
        }
        let (inode, volume) = self.find(id)?;
        Ok(self.handles.insert(|handle| {
            let kept = FolderHandleRecord { id: handle.0, inode: id.0, request: caller.request };
            let record = self.tree.node().handover.keep(handle.0, &kept);
            FolderHandle { inode, volume, progress: Default::default(), record }
        }))
    }

    /// Opens the handles of an earlier daemon again.
    pub(super) fn reopen_all(&self) {
        let handover = &self.tree.node().handover;
        let mut progress = BTreeMap::<u64, Progress>::new();
        for (kept, record) in handover.inherit::<FolderNamesRecord>() {
            let progress = progress.entry(kept.handle).or_default();
            progress.inherited.extend((kept.offset..).zip(kept.names.split_terminator('/').map(str::to_owned)));
            progress.records.push(record);
        }
        for (kept, record) in handover.inherit::<FolderHandleRecord>() {
            if record.counter() > 0 {
                continue;
            }
            let Ok((inode, volume)) = self.find(InodeId(kept.inode)) else { continue };
            let progress = progress.remove(&kept.id).unwrap_or_default().into();
            let handle = FolderHandle { inode, volume, progress, record };
            self.handles.insert_inherited(HandleId(kept.id), kept.request, handle);
        }
    }

    /// Closes what an earlier daemon has opened for a request that has failed after all.
    pub fn release_opened_by(&self, request: u64) {
        if let Some(handle) = self.handles.inherited_from(request) {
            self.release(handle);
        }
    }

    pub fn release(&self, handle: HandleId) {
        // A call that is under way may keep the handle beyond the kernel's release, which is then not sent again.
        if let Some(handle) = self.handles.remove(handle) {
            handle.record.set_counter(1);
        }
    }

    /// Where the open folders are, but for the root of a mount with several sources.
    pub fn paths(&self) -> Vec<SourcePath> {
        let handles = self.handles.ids().into_iter().filter_map(|id| self.handles.get(id).ok());
        handles.filter_map(|handle| handle.inode.path()).collect()
    }

    /// What `.` and `..` stand for.
    pub fn dots(&self, batch: &FolderBatch) -> [Stat; 2] {
        let parent = batch.folder.parent();
        let parent = parent.or_else(|| self.tree.inode(InodeId::ROOT).ok());
        [self.tree.stat_of(&batch.folder), self.tree.stat_of(parent.as_ref().unwrap_or(&batch.folder))]
    }

    /// Up to `limit` names that follow `offset`, and none only at the end.
    pub async fn read(
        &self,
        id: HandleId,
        offset: u64,
        limit: usize,
        with_attributes: bool,
        caller: Caller,
    ) -> Result<FolderBatch> {
        let handle = self.handles.get(id)?;
        let offset = offset.saturating_sub(FIRST_NAME_OFFSET);
        let began = self.tree.volumes().inodes().start_lookup();
        let folder = handle.inode.clone();
        let (Some(path), Some(volume)) = (folder.path(), &handle.volume) else {
            let entries = self.tree.volumes().folders().into_iter().skip(offset as usize).collect();
            return Ok(FolderBatch { entries, folder, began });
        };
        let _removal = self.tree.continue_removal(volume, caller).await;
        let mut progress = handle.progress.lock().await;
        // After an error or an interruption the handle has none, and starts over.
        let mut cursor =
            match progress.cursor.take().and_then(|mut cursor| cursor.seek_nearby(offset).then_some(cursor)) {
                Some(cursor) => cursor,
                None => Cursor {
                    reader: start_listing(volume, &path).await.with_remote_names(),
                    names: vec![None],
                    offset: 0,
                },
            };
        if let Some(name) = progress.inherited.get(&offset) {
            cursor.go_on_after(name.clone(), offset);
        }
        cursor.skip_to(offset).await?;
        let mut entries = cursor.next(limit).await?;
        let records = cursor.keep_names(id, &self.tree.node().handover);
        *progress = Progress { cursor: Some(cursor), inherited: BTreeMap::new(), records };
        if with_attributes {
            volume.namespace.attributes.load_for_listing(&path, &mut entries).await;
        }
        Ok(FolderBatch { entries, folder, began })
    }

    /// Counts as a lookup of an entry of the batch. `None` if a rename has taken the name away since.
    pub async fn enter(&self, batch: &FolderBatch, entry: &DirEntry) -> Option<Found> {
        self.tree.hand_out(&batch.folder, entry, batch.began).await
    }

    pub async fn fsync(&self, id: InodeId) -> Result<()> {
        let inode = self.tree.inode(id)?;
        let Some(volume) = inode.source.as_ref().and_then(|source| self.tree.volumes().of(source)) else {
            return Ok(());
        };
        let Ok(writer) = volume.writer() else { return Ok(()) };
        Ok(writer.names.fsync_folder(&inode).await?)
    }
}

/// Where this node writes, other nodes are likely to, and a listing may be the start of an `rm -r` that has to find
/// their files too.
async fn start_listing(volume: &Volume, folder: &SourcePath) -> FolderReader {
    let namespace = &volume.namespace;
    if let Ok(writer) = volume.writer()
        && Pool::Cache.run(|io| namespace.local.is_written_in(io, folder)).await
    {
        writer.names.give_peers_a_moment(folder).await;
        return namespace.read_folder(folder.clone(), Freshness::AskIfPossible);
    }
    namespace.read_folder(folder.clone(), Freshness::Cached)
}
