//! A file in memory that outlives the process, mapped as words.

use std::fs::File;
use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

use crate::sync::Mutex;

pub const WORD_BYTES: usize = size_of::<u64>();
/// The file grows and is mapped by this much at a time. Only pages that have been written take memory.
pub const SEGMENT_WORDS: usize = (8 << 20) / WORD_BYTES;
const MAX_SEGMENTS: usize = 1 << 12;

pub struct SharedMemory {
    file: File,
    segments: Vec<OnceLock<Box<MmapRaw>>>,
    growing: Mutex<()>,
}

impl SharedMemory {
    pub fn new(file: File) -> Self {
        Self { file, segments: (0..MAX_SEGMENTS).map(|_| OnceLock::new()).collect(), growing: Mutex::default() }
    }

    /// Makes the segment with this word usable.
    pub fn map(&self, position: usize) -> io::Result<()> {
        let index = position / SEGMENT_WORDS;
        let segment = self.segments.get(index).ok_or(io::ErrorKind::OutOfMemory)?;
        let _growing = self.growing.lock();
        if segment.get().is_none() {
            let length = SEGMENT_WORDS * WORD_BYTES;
            let start = (index * length) as u64;
            if self.file.metadata()?.len() < start + length as u64 {
                self.file.set_len(start + length as u64)?;
            }
            let _ = segment.set(MmapOptions::new().offset(start).len(length).map_raw(&self.file)?.into());
        }
        Ok(())
    }

    /// The words must lie in one segment, which `map` has been called for.
    pub fn words(&self, position: usize, count: usize) -> &[AtomicU64] {
        let segment = self.segments[position / SEGMENT_WORDS].get().expect("a segment is mapped before it is used");
        // SAFETY: the mapping has that many words, starts on a page and lives as long as `self`. The file never shrinks,
        // any bits are a valid word, and all access is atomic.
        let words = unsafe { std::slice::from_raw_parts(segment.as_ptr().cast::<AtomicU64>(), SEGMENT_WORDS) };
        &words[position % SEGMENT_WORDS..][..count]
    }
}
