//! The hand-over state: what the next daemon of a mount must know about what the kernel holds.
//!
//! It is a file in memory, which the supervisor keeps. So it costs no I/O, it is up to date at whatever instruction the
//! daemon dies, and it ends with the mount. Whoever gives the kernel something, such as an inode or a handle, first
//! makes a `Record` of it, and drops that when the kernel has let go. `records.rs` has them all.
//!
//! What a step of write-back changes must agree with the journal. So its records carry the step's number, which the
//! journal gets in the same write as the step's own rows. They count only if that write was made, and the records that
//! they replace are kept until then.

mod memory;
pub mod records;
mod slots;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use rustix::fs::MemfdFlags;

use crate::sync::Mutex;
use memory::SharedMemory;
use records::Kept;
pub use slots::MAX_RECORD_BYTES;
use slots::{Header, Slot, Slots};

const MAGIC: u64 = u64::from_le_bytes(*b"tierfsHO");
/// A mount's state stays at the first version unless it needs the records of file locks.
const FIRST_VERSION: u64 = 1;
const VERSION: u64 = 2;
/// A slot's label has the kind in its lowest byte, then the stream of a step, and then that step's number.
const STREAM_SHIFT: u32 = 8;
const NUMBER_SHIFT: u32 = 24;
/// Most records fit in this, and are encoded with no allocation.
const USUAL_RECORD_BYTES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum HandoverError {
    #[error("the mount's hand-over state has version {0}, and this tierfs reads up to {VERSION}: upgrade tierfs")]
    Newer(u64),
    #[error("the mount's hand-over state is damaged")]
    Damaged,
    #[error("cannot use the mount's hand-over state: {0}")]
    Io(#[from] io::Error),
}

/// A step of write-back. Each queue has a stream, whose steps reach the journal in the order of their numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StepId {
    pub stream: u16,
    pub number: u64,
}

/// For each stream, the number of the last step that the journal has.
#[derive(Default)]
pub struct CommittedSteps(pub BTreeMap<u16, u64>);

impl CommittedSteps {
    /// Gives a record back if it counts. Any other must go at once, or it would count after the stream's next step.
    pub fn keep_if_committed(&self, record: Record) -> Option<Record> {
        if self.is_committed(&record) {
            return Some(record);
        }
        record.0?.erase();
        None
    }

    /// Whether a record counts.
    pub fn is_committed(&self, record: &Record) -> bool {
        record.step().is_none_or(|step| self.0.get(&step.stream).is_some_and(|last| step.number <= *last))
    }
}

/// The next daemon finds it unless it is dropped first. It is empty where nothing is handed over.
#[derive(Default)]
pub struct Record(Option<Slot>);

impl Record {
    /// A number beside the record, which can change in place.
    pub fn counter(&self) -> u64 {
        self.0.as_ref().map_or(0, Slot::counter)
    }

    pub fn set_counter(&self, value: u64) {
        if let Some(slot) = &self.0 {
            slot.set_counter(value);
        }
    }

    pub fn step(&self) -> Option<StepId> {
        let label = self.0.as_ref()?.label();
        let number = label >> NUMBER_SHIFT;
        (number > 0).then_some(StepId { stream: (label >> STREAM_SHIFT) as u16, number })
    }
}

/// The default keeps nothing. It is for a node with no mount.
#[derive(Default)]
pub struct Handover {
    slots: Option<Slots>,
    /// How many daemons have had it before this one.
    predecessors: u64,
    streams: AtomicU16,
    /// By kind: what they have left, and nobody has asked for yet.
    inherited: Mutex<BTreeMap<u8, Vec<Slot>>>,
}

impl Handover {
    /// The state of a new mount, to be given to `open`.
    pub fn new_file() -> io::Result<File> {
        Ok(rustix::fs::memfd_create("tierfs-handover", MemfdFlags::CLOEXEC)?.into())
    }

    /// Whether `open` would understand it. Another daemon may still be using it.
    pub fn check(file: &File) -> Result<(), HandoverError> {
        let mut header = [[0; 8]; 2];
        file.read_at(header.as_flattened_mut(), 0)?;
        match header.map(u64::from_ne_bytes) {
            [0, _] | [MAGIC, ..=VERSION] => Ok(()),
            [MAGIC, version] => Err(HandoverError::Newer(version)),
            _ => Err(HandoverError::Damaged),
        }
    }

    /// No other daemon may be using it. Until `finish_take_over`, dropping a record leaves it for the next daemon, so
    /// that one which fails to start takes nothing away.
    pub fn open(file: File) -> Result<Arc<Self>, HandoverError> {
        Self::check(&file)?;
        let slots = Slots::new(SharedMemory::new(file))?;
        if slots.header(Header::Magic).load(Relaxed) == 0 {
            slots.header(Header::Mount).store(fastrand::u64(1..), Relaxed);
            slots.header(Header::Version).store(FIRST_VERSION, Relaxed);
            slots.header(Header::Magic).store(MAGIC, Relaxed);
        }
        let mut inherited = BTreeMap::<u8, Vec<Slot>>::new();
        for slot in slots.recover()? {
            inherited.entry(slot.label() as u8).or_default().push(slot);
        }
        let predecessors = slots.header(Header::Daemons).fetch_add(1, Relaxed);
        if predecessors > 0 {
            slots.postpone_freeing();
        }
        let inherited = Mutex::new(inherited);
        Ok(Arc::new(Self { slots: Some(slots), predecessors, streams: AtomicU16::new(0), inherited }))
    }

    pub fn finish_take_over(&self) {
        if let Some(slots) = &self.slots {
            slots.resume_freeing();
        }
    }

    /// For a mount whose kernel leaves file locks to the daemon. A daemon that knows nothing of them then refuses it.
    pub fn require_lock_records(&self) {
        if let Some(slots) = &self.slots {
            slots.header(Header::Version).fetch_max(VERSION, Relaxed);
        }
    }

    fn header(&self, word: Header) -> u64 {
        self.slots.as_ref().map_or(0, |slots| slots.header(word).load(Relaxed))
    }

    pub fn keeps_records(&self) -> bool {
        self.slots.is_some()
    }

    pub fn predecessors(&self) -> u64 {
        self.predecessors
    }

    /// Whether the mount has had a daemon before this one.
    pub fn is_inherited(&self) -> bool {
        self.predecessors > 0
    }

    /// The same for all daemons of one mount, and for no other.
    pub fn mount_id(&self) -> u64 {
        self.header(Header::Mount)
    }

    /// Whether a record has ever been left out for lack of memory.
    pub fn may_lack_records(&self) -> bool {
        self.header(Header::Overflows) > 0
    }

    pub fn highest_root_id(&self) -> u64 {
        self.header(Header::RootId)
    }

    pub fn record_root_id(&self, id: u64) {
        if let Some(slots) = &self.slots {
            slots.header(Header::RootId).fetch_max(id, Relaxed);
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.slots.as_ref().map_or(0, Slots::used_bytes)
    }

    pub fn new_stream(&self) -> u16 {
        self.streams.fetch_add(1, Relaxed)
    }

    /// Its number is higher than that of any earlier step of the mount, so a later daemon can use the stream again.
    pub fn new_step(&self, stream: u16) -> StepId {
        let earlier = self.slots.as_ref().map_or(0, |slots| slots.header(Header::Steps).fetch_add(1, Relaxed));
        StepId { stream, number: earlier + 1 }
    }

    /// `key` only spreads records over locks. It should come from a counter.
    pub fn keep<T: Kept>(&self, key: u64, value: &T) -> Record {
        self.keep_in_step(key, value, 0, None)
    }

    /// The same, with a first value for its counter. With a step, it counts only once the journal has that.
    pub fn keep_in_step<T: Kept>(&self, key: u64, value: &T, counter: u64, step: Option<StepId>) -> Record {
        let Some(slots) = &self.slots else { return Record::default() };
        let step = step.map_or(0, |step| step.number << NUMBER_SHIFT | u64::from(step.stream) << STREAM_SHIFT);
        let fill = |bytes: &[u8]| slots.fill(key, step | u64::from(T::KIND), counter, bytes);
        let slot = match postcard::to_slice(value, &mut [0; USUAL_RECORD_BYTES]) {
            Ok(bytes) => fill(bytes),
            Err(_) => postcard::to_stdvec(value).ok().and_then(|bytes| fill(&bytes)),
        };
        if slot.is_none() && slots.header(Header::Overflows).fetch_add(1, Relaxed) == 0 {
            tracing::warn!("the hand-over state has no room; some open files would not outlive a restart");
        }
        Record(slot)
    }

    /// What earlier daemons have left of one kind. Only the first call gets any.
    pub fn inherit<T: Kept>(&self) -> Vec<(T, Record)> {
        let slots = self.inherited.lock().remove(&T::KIND).unwrap_or_default();
        let mut bytes = Vec::new();
        let mut records = Vec::with_capacity(slots.len());
        for slot in slots {
            slot.read(&mut bytes);
            match postcard::from_bytes(&bytes) {
                Ok(value) => records.push((value, Record(Some(slot)))),
                Err(error) => tracing::warn!(%error, kind = T::KIND, "a record of the hand-over state is damaged"),
            }
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use super::records::{FolderNamesRecord, RequestRecord};
    use super::*;

    fn reopen(file: &File) -> Arc<Handover> {
        Handover::open(file.try_clone().unwrap()).unwrap()
    }

    #[test]
    fn each_daemon_finds_exactly_the_records_that_the_last_one_had_not_dropped() {
        let mut random = fastrand::Rng::with_seed(1);
        let file = Handover::new_file().unwrap();
        let mut expected = BTreeMap::new();
        let mut sizes = Vec::new();
        for daemon in 0..30 {
            let handover = reopen(&file);
            assert_eq!(handover.predecessors(), daemon);
            let mut records = BTreeMap::new();
            let mut found = BTreeMap::new();
            for (value, record) in handover.inherit::<FolderNamesRecord>() {
                found.insert(value.handle, (value.names, record.counter()));
                records.insert(value.handle, record);
            }
            assert_eq!(found, expected);
            handover.finish_take_over();
            for _ in 0..2000 {
                let handle = random.u64(..500);
                let longest = [10, 200, MAX_RECORD_BYTES - 10][random.usize(..3)];
                let names = random.alphabetic().to_string().repeat(random.usize(..longest));
                let record = handover.keep(handle, &FolderNamesRecord { handle, offset: 0, names: names.clone() });
                record.set_counter(daemon);
                records.insert(handle, record);
                expected.insert(handle, (names, daemon));
                let dropped = random.u64(..500);
                records.remove(&dropped);
                expected.remove(&dropped);
            }
            sizes.push(handover.header(Header::Chunks));
            std::mem::forget(records);
        }
        assert!(sizes[29] < sizes[10] * 5 / 4, "freed slots are used again: {sizes:?}");
    }

    #[test]
    fn a_daemon_that_fails_to_start_leaves_the_records() {
        let file = Handover::new_file().unwrap();
        std::mem::forget(reopen(&file).keep(0, &RequestRecord { id: 7 }));
        assert_eq!(reopen(&file).inherit::<RequestRecord>().len(), 1);
        let started = reopen(&file);
        assert_eq!(started.inherit::<RequestRecord>().len(), 1);
        started.finish_take_over();
        assert_eq!(reopen(&file).inherit::<RequestRecord>().len(), 0);
    }

    #[test]
    fn a_record_of_a_step_counts_only_once_the_journal_has_that_step() {
        let handover = reopen(&Handover::new_file().unwrap());
        let [first, second, other] = [1, 1, 2].map(|stream| handover.new_step(stream));
        let committed = CommittedSteps([(1, first.number)].into());
        let counts = |step| committed.is_committed(&handover.keep_in_step(0, &RequestRecord { id: 0 }, 0, step));
        assert_eq!([None, Some(first), Some(second), Some(other)].map(counts), [true, true, false, false]);
    }

    #[test]
    fn a_record_that_finds_no_room_is_known_to_be_missing() {
        let file = Handover::new_file().unwrap();
        reopen(&file).keep(0, &FolderNamesRecord { handle: 0, offset: 0, names: "x".repeat(MAX_RECORD_BYTES) });
        assert!(reopen(&file).may_lack_records());
    }

    #[test]
    fn a_newer_version_is_refused_and_left_as_it_is() {
        let file = Handover::new_file().unwrap();
        reopen(&file);
        file.write_all_at(&(VERSION + 1).to_ne_bytes(), 8).unwrap();
        for _ in 0..2 {
            let error = Handover::open(file.try_clone().unwrap()).err().unwrap();
            assert!(error.to_string().contains("version 3"), "{error}");
        }
    }
}
