//! The layout of the shared memory, and finding room in it for a record.
//!
//! After a header, the memory is a row of *chunks*. Each belongs to one shard, and is cut into *slots* of one size. A
//! slot has a word that says what it holds, a counter, and then the record. That first word is written last and cleared
//! first, so a process that is killed at any instruction leaves each slot either whole or free.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::memory::{SharedMemory, WORD_BYTES};
use crate::sync::{Mutex, Padded};

const SHARDS: usize = 32;
/// The first chunk is the header.
const CHUNK_WORDS: usize = 2048;
/// Slots start on multiples of this, and so does the first one of a chunk, after the word that describes the chunk.
const ALIGN_WORDS: usize = 4;
/// The sizes of slots, in words.
const CLASSES: [usize; 12] = [4, 8, 12, 16, 20, 24, 32, 64, 128, 256, 508, 1020];
const SLOT_HEADER_WORDS: usize = 2;
pub const MAX_RECORD_BYTES: usize = (CLASSES[CLASSES.len() - 1] - SLOT_HEADER_WORDS) * WORD_BYTES;

/// The words of the header. The first two are the same in every version.
#[derive(Clone, Copy)]
pub enum Header {
    Magic,
    Version,
    /// How many chunks have been handed out.
    Chunks,
    /// How many daemons have opened this memory.
    Daemons,
    /// How many steps of write-back have been numbered.
    Steps,
    /// A random number, which tells this mount from earlier ones on the same cache folder.
    Mount,
    /// Not zero once a record has found no room.
    Overflows,
    /// The highest inode id that counting the sources has given.
    RootId,
}

#[derive(Default)]
struct FreeSlots {
    /// By class. Each is a position, in units of `ALIGN_WORDS`.
    positions: [Vec<u32>; CLASSES.len()],
    used_words: usize,
    /// While it is there, dropped slots wait here with their classes, and are left as they are.
    postponed: Option<Vec<(u32, u8)>>,
}

struct Shard {
    memory: Arc<SharedMemory>,
    number: usize,
    free: Mutex<FreeSlots>,
}

/// A slot that is in use. Dropping it frees it.
pub struct Slot {
    shard: Arc<Padded<Shard>>,
    position: u32,
    class: u8,
}

/// A simulated process that has been killed still runs its destructors, and the rest of its current step.
fn store(word: &AtomicU64, value: u64) {
    #[cfg(test)]
    if crate::runtime::simulated::is_dead() {
        return;
    }
    word.store(value, Release);
}

fn slots_of(chunk: usize, class: usize) -> impl DoubleEndedIterator<Item = u32> {
    let first = chunk * CHUNK_WORDS + ALIGN_WORDS;
    let count = (CHUNK_WORDS - ALIGN_WORDS) / CLASSES[class];
    (0..count).map(move |index| ((first + index * CLASSES[class]) / ALIGN_WORDS) as u32)
}

impl Slot {
    fn words(&self) -> &[AtomicU64] {
        self.shard.memory.words(self.position as usize * ALIGN_WORDS, CLASSES[usize::from(self.class)])
    }

    pub fn label(&self) -> u64 {
        self.words()[0].load(Acquire)
    }

    pub fn counter(&self) -> u64 {
        self.words()[1].load(Acquire)
    }

    pub fn set_counter(&self, value: u64) {
        store(&self.words()[1], value);
    }

    /// Frees it now, even if freeing is being postponed.
    pub fn erase(self) {
        store(&self.words()[0], 0);
    }

    /// Replaces `bytes` with the record, and whatever follows it in the slot.
    pub fn read(&self, bytes: &mut Vec<u8>) {
        bytes.clear();
        for word in &self.words()[SLOT_HEADER_WORDS..] {
            bytes.extend_from_slice(&word.load(Relaxed).to_le_bytes());
        }
    }
}

impl Shard {
    fn release(&self, position: u32, class: u8) {
        let mut free = self.free.lock();
        if let Some(postponed) = &mut free.postponed {
            return postponed.push((position, class));
        }
        store(&self.memory.words(position as usize * ALIGN_WORDS, 1)[0], 0);
        free.positions[usize::from(class)].push(position);
        free.used_words -= CLASSES[usize::from(class)];
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.shard.release(self.position, self.class);
    }
}

/// Its locks are taken after all others.
pub struct Slots {
    memory: Arc<SharedMemory>,
    shards: Vec<Arc<Padded<Shard>>>,
}

impl Slots {
    pub fn new(memory: SharedMemory) -> std::io::Result<Self> {
        memory.map(0)?;
        let memory = Arc::new(memory);
        let shard = |number| Arc::new(Padded::new(Shard { memory: memory.clone(), number, free: Mutex::default() }));
        Ok(Self { shards: (0..SHARDS).map(shard).collect(), memory })
    }

    pub fn header(&self, word: Header) -> &AtomicU64 {
        &self.memory.words(word as usize, 1)[0]
    }

    /// The slots that earlier processes have left in use. Call it once, before `fill`.
    pub fn recover(&self) -> std::io::Result<Vec<Slot>> {
        let mut used = Vec::new();
        for chunk in 1..=self.header(Header::Chunks).load(Acquire) as usize {
            self.memory.map(chunk * CHUNK_WORDS)?;
            let description = self.memory.words(chunk * CHUNK_WORDS, 1)[0].load(Acquire) as usize;
            // It is zero if a process died just after it had taken the chunk.
            let Some(description) = description.checked_sub(1) else { continue };
            let shard = &self.shards[description % SHARDS];
            let class = description / SHARDS;
            let words = *CLASSES.get(class).ok_or(std::io::ErrorKind::InvalidData)?;
            let mut free = shard.free.lock();
            for position in slots_of(chunk, class) {
                if self.memory.words(position as usize * ALIGN_WORDS, 1)[0].load(Acquire) == 0 {
                    free.positions[class].push(position);
                } else {
                    free.used_words += words;
                    used.push(Slot { shard: shard.clone(), position, class: class as u8 });
                }
            }
        }
        Ok(used)
    }

    /// Until `resume_freeing`, a slot that is dropped still counts for the next process.
    pub fn postpone_freeing(&self) {
        for shard in &self.shards {
            shard.free.lock().postponed = Some(Vec::new());
        }
    }

    pub fn resume_freeing(&self) {
        for shard in &self.shards {
            let postponed = shard.free.lock().postponed.take();
            for (position, class) in postponed.into_iter().flatten() {
                shard.release(position, class);
            }
        }
    }

    /// `label` must not be zero. `None` if there is no room.
    pub fn fill(&self, key: u64, label: u64, counter: u64, record: &[u8]) -> Option<Slot> {
        let needed = SLOT_HEADER_WORDS + record.len().div_ceil(WORD_BYTES);
        let slot =
            self.take(&self.shards[key as usize % SHARDS], CLASSES.iter().position(|words| *words >= needed)?)?;
        let words = slot.words();
        for (word, bytes) in words[SLOT_HEADER_WORDS..].iter().zip(record.chunks(WORD_BYTES)) {
            let mut padded = [0; WORD_BYTES];
            padded[..bytes.len()].copy_from_slice(bytes);
            store(word, u64::from_le_bytes(padded));
        }
        store(&words[1], counter);
        store(&words[0], label);
        Some(slot)
    }

    fn take(&self, shard: &Arc<Padded<Shard>>, class: usize) -> Option<Slot> {
        let mut free = shard.free.lock();
        if free.positions[class].is_empty() {
            let chunk = self.take_chunk()?;
            store(&self.memory.words(chunk * CHUNK_WORDS, 1)[0], (1 + class * SHARDS + shard.number) as u64);
            free.positions[class].extend(slots_of(chunk, class).rev());
        }
        let position = free.positions[class].pop()?;
        free.used_words += CLASSES[class];
        Some(Slot { shard: shard.clone(), position, class: class as u8 })
    }

    /// A chunk is counted only once it has been mapped, so that `recover` can map every one.
    fn take_chunk(&self) -> Option<usize> {
        let next = |last: u64| self.memory.map((last as usize + 1) * CHUNK_WORDS).ok().map(|()| last + 1);
        Some(self.header(Header::Chunks).fetch_update(Release, Acquire, next).ok()? as usize + 1)
    }

    pub fn used_bytes(&self) -> u64 {
        self.shards.iter().map(|shard| (shard.free.lock().used_words * WORD_BYTES) as u64).sum()
    }
}
