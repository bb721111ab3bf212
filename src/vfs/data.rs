//! Reading and writing through the daemon.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::handles::{Handle, HandleId};
use super::{Result, Vfs, VfsError};
use crate::cache::{Admission, BlockIndex, file_hash, read_range};
use crate::namespace::{InodeId, Kind};
use crate::read::{FetchOptions, Priority};
use crate::runtime::legacy_blocking;
use crate::store::MAX_OBJECT_BYTES;

const MAX_LINK_BYTES: u64 = 4096;
const PAGES_KEPT_BEHIND_BYTES: u64 = 16 << 20;
const MAX_DISORDER_BYTES: u64 = 4 << 20;

/// The kernel splits its read-ahead into requests, which a busy machine serves in any order.
fn continues(last_end: u64, read: &Range<u64>) -> bool {
    last_end.abs_diff(read.start) <= (read.end - read.start).saturating_mul(16).min(MAX_DISORDER_BYTES)
}

impl Vfs {
    /// Less than `range` comes back only at the end of the file.
    pub async fn read(&self, handle: HandleId, range: Range<u64>) -> Result<Vec<Bytes>> {
        fail::fail_point!("read");
        self.read_through(&*self.files.get(handle)?, range).await
    }

    pub(super) async fn read_through(&self, handle: &Handle, range: Range<u64>) -> Result<Vec<Bytes>> {
        let is_sequential = continues(handle.read_to.swap(range.end, Relaxed), &range);
        let pieces = self.read_from(handle, range.clone()).await?;
        self.drop_pages_behind(handle, &range, is_sequential);
        self.activity.note(|recorder| {
            let (bytes, totals) = (pieces.iter().map(|piece| piece.len() as u64).sum::<u64>(), &mut recorder.totals);
            *if is_sequential { &mut totals.sequential_read_bytes } else { &mut totals.random_read_bytes } += bytes;
            recorder.record_file(&handle.open_inode.inode, |file| file.read_bytes += bytes);
        });
        Ok(pieces)
    }

    /// A long stream would leave its bytes in the page cache twice, though the next open, on
    /// passthrough, uses only the cache file's pages. Fresh pages are also the dearest part of a cold read.
    fn drop_pages_behind(&self, handle: &Handle, read: &Range<u64>, is_sequential: bool) {
        if !is_sequential {
            return handle.dropped_to.store(read.start, Relaxed);
        }
        let (from, to) = (handle.dropped_to.load(Relaxed), read.start.saturating_sub(PAGES_KEPT_BEHIND_BYTES));
        if to >= from + PAGES_KEPT_BEHIND_BYTES && self.has_passthrough() && handle.writing.is_none() {
            handle.dropped_to.store(to, Relaxed);
            let source = handle.open_inode.state.lock().source.clone();
            if source.is_some_and(|source| source.file.entry.has(BlockIndex::containing(from))) {
                self.namespace.drop_range(handle.open_inode.inode.id, from..to);
            }
        }
    }

    async fn read_from(&self, handle: &Handle, range: Range<u64>) -> Result<Vec<Bytes>> {
        let (open_inode, inode) = (&handle.open_inode, &handle.open_inode.inode);
        loop {
            if let Some(staged) = inode.staged() {
                let mut open = open_inode.state.lock();
                let file = match open.staged_reader.take_if(|(id, _)| *id == staged.id) {
                    Some((_, file)) => file,
                    None => Arc::new(staged.open(false)?),
                };
                open.staged_reader = Some((staged.id, file.clone()));
                drop(open);
                return Ok(vec![legacy_blocking(|| read_range(&file, range))?]);
            }
            let Some(object) = inode.object() else { continue };
            let source = self.source_of(open_inode, object, None);
            match source.read(range.clone(), &handle.pattern).await {
                Ok(pieces) => return Ok(pieces),
                Err(error) => self.unless_moved(inode, &source.file.object, error).await?,
            }
        }
    }

    pub async fn read_link(self: &Arc<Self>, id: InodeId) -> Result<Vec<u8>> {
        Ok(self.read_from(&self.new_handle(self.inode(id)?), 0..MAX_LINK_BYTES).await?.concat())
    }

    /// What `b3sum` would print. Whatever is not cached has to be downloaded for it.
    pub async fn hash(self: &Arc<Self>, id: InodeId) -> Result<blake3::Hash> {
        let inode = self.inode(id)?;
        if inode.kind != Kind::File {
            return Err(VfsError::NoAttribute);
        }
        loop {
            if let Some(staged) = inode.staged() {
                return Ok(legacy_blocking(|| {
                    blake3::Hasher::new().update_reader(staged.open(false)?).map(|it| it.finalize())
                })?);
            }
            let Some(object) = inode.object() else { continue };
            let file = self.reader.cached_object(object.clone());
            let demanded = (0..file.blocks()).map(|index| file.entry.expected_digest(BlockIndex(index)).ok().flatten());
            if let Some(digests) = demanded.collect::<Option<Vec<_>>>() {
                return Ok(file_hash(&digests));
            }
            match self.reader.digests(&file, &FetchOptions::new(Priority::ReadAhead, Admission::Demand)).await {
                Ok(digests) => return Ok(file_hash(&digests)),
                Err(error) => self.unless_moved(&inode, &object, error).await?,
            }
        }
    }

    /// Changes a handle's file, which must then not reach past `end`.
    pub(super) fn change_file(
        &self,
        handle: &Handle,
        end: u64,
        change: impl Fn(&File) -> io::Result<()>,
    ) -> Result<()> {
        let writing = handle.writing.as_ref().ok_or(VfsError::BadHandle)?;
        if end > MAX_OBJECT_BYTES {
            return Err(io::Error::from_raw_os_error(libc::EFBIG).into());
        }
        Ok(writing.change(change)?)
    }

    /// True if the handle is `O_SYNC`, and `fsync` must follow before the write is answered.
    pub fn write(&self, handle: HandleId, offset: u64, bytes: &[u8]) -> Result<bool> {
        let handle = self.files.get(handle)?;
        let written = self
            .change_file(&handle, offset.saturating_add(bytes.len() as u64), |file| file.write_all_at(bytes, offset));
        if let (Err(VfsError::Disk(error)), Some(writing)) = (&written, &handle.writing) {
            writing.record_failed_write(error);
        }
        self.activity.note(|recorder| {
            recorder.totals.written_bytes += bytes.len() as u64;
            recorder.record_file(&handle.open_inode.inode, |file| {
                (file.written_bytes, file.size) =
                    (file.written_bytes + bytes.len() as u64, file.size.max(offset.saturating_add(bytes.len() as u64)))
            });
        });
        written.map(|()| handle.syncs_each_write)
    }

    pub fn allocate(&self, handle: HandleId, range: Range<u64>, mode: u32) -> Result<()> {
        let flags = rustix::fs::FallocateFlags::from_bits_retain(mode);
        let allocate = |file: &File| Ok(rustix::fs::fallocate(file, flags, range.start, range.end - range.start)?);
        self.change_file(&*self.files.get(handle)?, range.end, allocate)
    }

    /// `has_another` tells whether the thread may still have a descriptor of a file with the given name.
    pub async fn flush<F: Future<Output = bool>>(
        &self,
        handle: HandleId,
        thread: u32,
        has_another: impl FnOnce(String) -> F,
    ) -> Result<()> {
        let handle = self.files.get(handle)?;
        let Some(writing) = &handle.writing else { return Ok(()) };
        let inode = &handle.open_inode.inode;
        let name = inode.state().name.to_string();
        let is_last = thread != 0 && thread == handle.opener && writing.is_only_writer() && !has_another(name).await;
        Ok(writing.flush(inode, is_last).await?)
    }

    pub async fn fsync(&self, id: InodeId) -> Result<()> {
        let inode = self.inode(id)?;
        let Ok(writer) = self.writer.of(&inode) else { return Ok(()) };
        Ok(writer.files.fsync(&inode).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::continues;

    #[test]
    fn read_ahead_served_out_of_order_is_still_a_stream() {
        let piece = |index: u64| index << 18..(index + 1) << 18;
        assert!([0, 8, 1, 7, 2].windows(2).all(|pair| continues(piece(pair[0]).end, &piece(pair[1]))));
        assert!(!continues(0, &piece(100)));
        assert!(!continues(0, &(1 << 20..(1 << 20) + 4096)));
    }
}
