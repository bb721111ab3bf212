//! One open of a file: reading and writing through the daemon.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;

use super::open_inode::InodeUse;
use super::{Caller, HandleId, Result, VfsError};
use crate::cache::BlockIndex;
use crate::handover::records::{FileHandleRecord, WritingRecord};
use crate::handover::{Handover, Record};
use crate::read::ReadPattern;
use crate::runtime::Blocking;
use crate::sync::Mutex;
use crate::write::WriteHandle;

/// Stands for the request of a handle that the kernel is never given. If the daemon dies, the next one closes it.
pub const NO_REQUEST: u64 = u64::MAX;
const PAGES_KEPT_BEHIND_BYTES: u64 = 16 << 20;
const MAX_DISORDER_BYTES: u64 = 4 << 20;

/// The kernel splits its read-ahead into requests, which a busy machine serves in any order.
fn continues(last_end: u64, read: &Range<u64>) -> bool {
    last_end.abs_diff(read.start) <= (read.end - read.start).saturating_mul(16).min(MAX_DISORDER_BYTES)
}

pub struct ReadOutcome {
    pub pieces: Vec<Bytes>,
    pub is_sequential: bool,
}

pub struct Writing {
    pub handle: WriteHandle,
    /// `O_SYNC`, on a path where the kernel sends no FSYNC of its own.
    pub syncs_each_write: bool,
}

/// Dropping it closes it, whether or not the open got as far as the kernel.
pub struct FileHandle {
    /// It is dropped before `writing`, because whoever waits for the close counts on passthrough having let go.
    pub open: InodeUse,
    /// An open for writing may leave this to the first write.
    pub writing: OnceLock<Writing>,
    /// Its reads and writes come to the daemon, although the inode has a backing file.
    pub is_direct: bool,
    /// Its user is not known after a restart.
    pub opener: Caller,
    pattern: ReadPattern,
    /// Where the latest read ended, and how far the pages behind it have been dropped.
    read_to: AtomicU64,
    dropped_to: AtomicU64,
    /// It is dropped last, so that the journal calls no file open that has neither a handle nor a request for one.
    pub record: Mutex<Record>,
}

impl FileHandle {
    pub fn new(open: InodeUse, opener: Caller) -> Self {
        Self {
            open,
            writing: OnceLock::new(),
            is_direct: false,
            opener,
            pattern: ReadPattern::default(),
            read_to: 0.into(),
            dropped_to: 0.into(),
            record: Mutex::default(),
        }
    }

    /// Tells the next daemon of it, before the kernel is told.
    pub fn keep(self, id: HandleId, backing: Option<u32>, handover: &Handover) -> Self {
        self.write_record(id, backing, handover);
        self
    }

    /// For a handle on the daemon's path that has begun to write. For a moment it has two records.
    pub fn keep_again(&self, id: HandleId, handover: &Handover) {
        self.write_record(id, None, handover);
    }

    fn write_record(&self, id: HandleId, backing: Option<u32>, handover: &Handover) {
        let writing = self.writing.get().map(|writing| WritingRecord {
            is_log: writing.handle.is_log(),
            is_passthrough: writing.handle.is_passthrough(),
            syncs_each_write: writing.syncs_each_write,
        });
        let inode = self.open.inode.id.0;
        let kept = FileHandleRecord {
            id: id.0,
            inode,
            request: self.opener.request,
            thread: self.opener.thread,
            backing,
            is_direct: self.is_direct,
            writing,
        };
        *self.record.lock() = handover.keep(id.0, &kept);
    }

    /// Tells the next daemon that the kernel has let go of it, and that it only remains to be closed.
    pub fn mark_released(&self) {
        self.record.lock().set_counter(1);
    }

    pub fn is_released(kept: &FileHandleRecord, record: &Record) -> bool {
        record.counter() > 0 || kept.request == NO_REQUEST
    }

    /// Less than `range` comes back only at the end of the file.
    pub async fn read(&self, range: Range<u64>, mount_has_passthrough: bool) -> Result<ReadOutcome> {
        let is_sequential = continues(self.read_to.swap(range.end, Relaxed), &range);
        let pieces = self.open.read(range.clone(), &self.pattern).await?;
        if !is_sequential {
            self.dropped_to.store(range.start, Relaxed);
        } else if mount_has_passthrough && self.writing.get().is_none() {
            self.drop_pages_behind(range.start);
        }
        Ok(ReadOutcome { pieces, is_sequential })
    }

    /// A long stream would fill the page cache with the mount's pages, which the next open, on passthrough, cannot use.
    /// Fresh pages are also the dearest part of a cold read.
    fn drop_pages_behind(&self, position: u64) {
        let from = self.dropped_to.load(Relaxed);
        let to = position.saturating_sub(PAGES_KEPT_BEHIND_BYTES);
        if to < from + PAGES_KEPT_BEHIND_BYTES {
            return;
        }
        self.dropped_to.store(to, Relaxed);
        if self.open.last_object().is_some_and(|open| open.file.entry.has(BlockIndex::containing(from))) {
            self.open.volume.namespace.kernel.drop_pages(self.open.inode.id, from..to);
        }
    }

    /// Changes the file, which must then not reach past `end`.
    pub fn change(&self, io: &Blocking, end: u64, change: impl Fn(&File) -> io::Result<()>) -> Result<()> {
        let writing = &self.writing.get().ok_or(VfsError::BadHandle)?.handle;
        if end > self.open.volume.source.store.size_limits().object_bytes {
            return Err(io::Error::from_raw_os_error(libc::EFBIG).into());
        }
        Ok(writing.change(io, change)?)
    }

    pub fn write(&self, io: &Blocking, offset: u64, bytes: &[u8]) -> Result<()> {
        let written =
            self.change(io, offset.saturating_add(bytes.len() as u64), |file| file.write_all_at(bytes, offset));
        if let (Err(VfsError::Disk(error)), Some(writing)) = (&written, self.writing.get()) {
            writing.handle.record_failed_write(io, error);
        }
        written
    }

    /// For each `close`. `has_another` tells whether the thread may still have a descriptor of a file with the given
    /// name.
    pub async fn flush<F: Future<Output = bool>>(
        &self,
        thread: u32,
        has_another: impl FnOnce(String) -> F,
    ) -> Result<()> {
        let Some(Writing { handle: writing, .. }) = self.writing.get() else { return Ok(()) };
        let inode = &self.open.inode;
        let name = inode.link().map(|link| link.name.to_string()).unwrap_or_default();
        let is_last =
            thread != 0 && thread == self.opener.thread && writing.is_only_writer() && !has_another(name).await;
        Ok(writing.flush(inode, is_last).await?)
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
