//! Reading folders at the offsets that the kernel asks for.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::handles::HandleId;
use super::{Caller, Found, Result, Vfs};
use crate::namespace::{DirEntry, FolderReader, Freshness, Inode, InodeId, SourcePath};

/// Offsets 1 and 2 follow `.` and `..`.
pub const FIRST_NAME_OFFSET: u64 = 2;
const PARALLEL_HEADS: usize = 32;

pub struct FolderHandle {
    inode: Arc<Inode>,
    cursor: tokio::sync::Mutex<Cursor>,
}

/// Entries are never kept between calls, since a stale one would bring a removed name back.
#[derive(Default)]
struct Cursor {
    reader: Option<FolderReader>,
    /// The name before the latest batch, if any, then the batch: the kernel may go back that far.
    names: Vec<Option<String>>,
    /// The offset that follows `names[0]`.
    offset: u64,
}

impl Vfs {
    pub fn open_folder(&self, id: InodeId) -> Result<HandleId> {
        Ok(self.folders.insert(FolderHandle { inode: self.inode(id)?, cursor: Default::default() }))
    }

    pub fn release_folder(&self, handle: HandleId) {
        self.folders.remove(handle);
    }

    /// What `.` and `..` stand for.
    pub fn dots(&self, handle: HandleId) -> Result<[super::Stat; 2]> {
        let inode = self.folders.get(handle)?.inode.clone();
        let parent = inode.state().parent.clone().or_else(|| self.namespace.inodes.get(InodeId::ROOT));
        Ok([self.stat_of(&inode), self.stat_of(parent.as_ref().unwrap_or(&inode))])
    }

    /// Up to `limit` names that follow `offset`; none only at the end.
    pub async fn read_folder(
        &self,
        handle: HandleId,
        offset: u64,
        limit: usize,
        with_attributes: bool,
        caller: Caller,
    ) -> Result<Vec<DirEntry>> {
        let (handle, offset) = (self.folders.get(handle)?, offset.saturating_sub(FIRST_NAME_OFFSET));
        let Some(path) = handle.inode.path() else {
            return Ok(self.namespace.source_folders().into_iter().skip(offset as usize).collect());
        };
        let _removal = self.continue_removal(&path, caller);
        let mut cursor = handle.cursor.lock().await;
        let resume =
            offset.checked_sub(cursor.offset).and_then(|index| cursor.names.get(index as usize).cloned()).flatten();
        let (mut reader, mut at, mut previous) = match (cursor.reader.take(), resume) {
            (Some(mut reader), Some(name)) => {
                reader.rewind(&name);
                (reader, offset, Some(name))
            }
            _ => (self.start_listing(&path).await, 0, None),
        };
        while at < offset {
            let Some(skipped) = Some(reader.next((offset - at).min(1000) as usize).await?).filter(|it| !it.is_empty())
            else {
                break;
            };
            let count = skipped.len().min((offset - at) as usize);
            reader.rewind(&skipped[count - 1].name);
            (at, previous) = (at + count as u64, Some(skipped[count - 1].name.clone()));
        }
        let batch = reader.next(limit).await?;
        let names = std::iter::once(previous).chain(batch.iter().map(|entry| Some(entry.name.clone()))).collect();
        *cursor = Cursor { reader: Some(reader), names, offset: at };
        if !(with_attributes && self.namespace.settings.attributes_from_objects) {
            return Ok(batch);
        }
        let complete = |mut entry: DirEntry| {
            let (namespace, path) = (self.namespace.clone(), path.child(&entry.name));
            async move { namespace.load_attributes(&path, &mut entry).await.map(|()| entry) }
        };
        Ok(stream::iter(batch).map(complete).buffered(PARALLEL_HEADS).try_collect().await?)
    }

    async fn start_listing(&self, folder: &SourcePath) -> FolderReader {
        let writer = self.writer.of_source(&folder.source).ok().filter(|_| self.namespace.is_written_in(folder));
        let Some(writer) = writer else { return self.namespace.read_folder_with(folder.clone(), Freshness::Cached) };
        writer.names.give_peers_a_moment(folder).await;
        self.namespace.read_folder_with(folder.clone(), Freshness::AskIfPossible)
    }

    /// Counts as a lookup of a name that `read_folder` returned.
    pub fn enter(&self, handle: HandleId, entry: &DirEntry) -> Result<Found> {
        Ok(self.found(&self.folders.get(handle)?.inode, entry))
    }

    pub async fn fsync_folder(&self, id: InodeId) -> Result<()> {
        let inode = self.inode(id)?;
        let Ok(writer) = self.writer.of(&inode) else { return Ok(()) };
        Ok(writer.names.fsync_folder(&inode).await?)
    }
}
