//! The cache alone, on real folders and with its index in memory.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;

use futures_util::FutureExt;

use super::accounts::Victim;
use super::*;
use crate::catalog::MemoryDb;
use crate::runtime::race;

/// Checks that the accounts, the index and the disks agree. Nothing may be using the cache meanwhile.
pub fn audit(io: &Blocking, cache: &Cache) {
    let Entries { disks, index, .. } = &*cache.entries;
    cache.entries.accounts().assert_sums();
    let keys = cache.entries.accounts().keys_where(|account| account.disk.is_some());
    let mut locations = BTreeSet::new();
    for key in keys {
        let accounts = cache.entries.accounts();
        let account = accounts.get(key).unwrap();
        let file = account.file.clone();
        let counted_bytes = account.bytes - account.reserved_ahead;
        let pin = account.pin;
        assert!(!account.is_invalidated || account.guards > 0, "accounts: an invalidated file has stayed");
        drop(accounts);
        let blocks = file.state().counted_blocks();
        let block_bytes: u64 = blocks.iter().map(|block| allocated(block.len_in(file.size) as u64)).sum();
        assert_eq!(counted_bytes, FILE_OVERHEAD_BYTES + block_bytes, "accounts: an entry's bytes");
        let Some(location) = file.state().location() else { continue };
        locations.insert(location);
        let row = index.row(io, location.id).expect("accounts: a cached file has no row");
        assert_eq!((row.key(), row.folder_id), (key, disks.get(location.disk).folder.id), "accounts: a wrong row");
        assert_eq!(pin, cache.pins.scope_of(&row.address), "accounts: the pin of {}", row.address);
        // A file that has been lost is noticed when it is next opened.
        if let Ok(metadata) = std::fs::metadata(disks.path_of(location)) {
            assert!(metadata.blocks() * 512 <= counted_bytes, "accounts: {} takes more than is counted", row.address);
        }
    }
    let on_disks: BTreeSet<_> = disks.indexes().flat_map(|disk| disks.files_on(io, disk)).collect();
    assert!(on_disks.is_subset(&locations), "accounts: a disk has a file that is not counted");
    assert_eq!(index.rows(io, FileId(0)).count(), locations.len(), "accounts: the index has a row with no file");
}

/// A hot and a warm disk, which outlive the caches that are opened on them.
struct Fixture {
    folder: tempfile::TempDir,
    index: Arc<MemoryDb>,
}

const IO: fn() -> &'static Blocking = Blocking::in_test;
const BLOCKS: u64 = 3;

impl Fixture {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), index: Arc::default() }
    }

    fn open(&self, principals: &[Principal]) -> Arc<Cache> {
        let disk = |name: &str, tier| {
            let folder = OwnedFolder::claim(&self.folder.path().join(name), None).unwrap();
            CacheDisk { folder, tier, size: DiskSize::Bytes(8 << 20) }
        };
        let settings = CacheSettings {
            disks: vec![disk("hot", Tier::Hot), disk("warm", Tier::Warm)],
            rules: Vec::new(),
            eviction: Eviction::Lru,
            verify: Verify::First,
            max_files: 100,
            expected_digests: None,
            principals: principals.to_vec(),
        };
        let index = Arc::new(Catalog::in_memory(self.index.clone(), false));
        let journal = Arc::new(Catalog::in_memory(Arc::default(), false));
        let ledger = Arc::new(Ledger::open(IO(), journal.clone(), None).unwrap());
        let cache = Cache::open(IO(), settings, index, Pins::load(IO(), journal).unwrap(), ledger);
        cache.entries.loaded.wait_blocking(IO());
        cache
    }
}

fn entry(cache: &Cache, name: &str, size: u64) -> EntryHandle {
    cache.entry_at(IO(), format!("store/{name}"), &ObjectVersion::new("version", size))
}

fn small_entry(cache: &Cache) -> EntryHandle {
    entry(cache, "small", 4)
}

fn block(entry: &EntryHandle, index: BlockIndex) -> Block {
    Block::from_store(index, vec![entry.key().0[0] ^ index.0 as u8; index.len_in(entry.size())].into())
}

fn fill(cache: &Cache, entry: EntryHandle) -> CacheKey {
    for index in blocks_of(&(0..entry.size())) {
        assert!(cache.insert_block(IO(), &entry, &block(&entry, index), Admission::Required));
    }
    entry.key()
}

fn residency(cache: &Cache, key: CacheKey) -> Option<Residency> {
    cache.residency(key).now_or_never().unwrap()
}

fn evict(cache: &Cache, key: CacheKey) {
    cache.evictor.evict(IO(), cache.entries.accounts(), Victim { key, may_demote: true });
}

#[test]
fn two_threads_that_demote_one_file_leave_it_readable() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let key = fill(&cache, small_entry(&cache));
    let other = cache.clone();
    race("copied", move || evict(&other, key), || evict(&cache, key));
    assert_eq!(residency(&cache, key).unwrap().tier, Tier::Warm);
    assert!(small_entry(&cache).read_block(IO(), BlockIndex(0)).is_some());
    audit(IO(), &cache);
}

#[test]
fn a_file_of_one_block_gets_a_pin_that_is_made_while_it_is_written() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let other = cache.clone();
    let pin = move || other.pin(IO(), &["store".into()], Pin { expires: None, scope: PinScope::All }).unwrap();
    let key = race("block-written", pin, || fill(&cache, small_entry(&cache)));
    assert!(residency(&cache, key).unwrap().pinned);
}

#[test]
fn an_invalidated_file_goes_when_its_last_two_handles_close_together() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let key = fill(&cache, small_entry(&cache));
    let first = small_entry(&cache);
    let second = small_entry(&cache);
    cache.invalidate(IO(), key);
    race("releasing", move || drop(second), || drop(first));
    assert!(residency(&cache, key).is_none());
    audit(IO(), &cache);
}

#[test]
fn a_reader_that_comes_during_a_demotion_keeps_its_file() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let key = fill(&cache, small_entry(&cache));
    let (opened, reader) = std::sync::mpsc::channel();
    let other = cache.clone();
    race("copied", move || opened.send(small_entry(&other)).unwrap(), || evict(&cache, key));
    assert!(reader.recv().unwrap().read_block(IO(), BlockIndex(0)).is_some());
    assert_eq!(residency(&cache, key).unwrap().tier, Tier::Hot);
    audit(IO(), &cache);
}

#[test]
fn what_the_first_release_cached_stays_open_only_to_the_sources_of_the_first_mount_since() {
    let fixture = Fixture::new();
    // Such a file has no row of readers, as in the first release.
    let fill_as_node = |cache: &Cache, entry: EntryHandle| {
        entry.add_reader(IO(), Principal::NODE);
        fill(cache, entry);
    };
    let [known, later] = ["known", "later"].map(Principal::in_test);
    let cache = fixture.open(&[]);
    fill_as_node(&cache, small_entry(&cache));
    cache.entries.index.forget_earlier_readers(IO());
    drop(cache);

    let cache = fixture.open(&[known]);
    fill_as_node(&cache, entry(&cache, "new", 4));
    drop(cache);

    let cache = fixture.open(&[known, later]);
    assert!(small_entry(&cache).may_be_read_by(known));
    assert!(!small_entry(&cache).may_be_read_by(later));
    assert!(!entry(&cache, "new", 4).may_be_read_by(known));
}

#[test]
fn a_reader_does_not_wait_while_an_uploaded_file_is_copied_into_the_cache() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let uploaded = small_entry(&cache);
    let only_block = block(&uploaded, BlockIndex(0));
    let staged = fixture.folder.path().join("staged");
    std::fs::write(&staged, only_block.bytes()).unwrap();
    let digests = [only_block.digest(uploaded.size())];
    let other = cache.clone();
    let read = move || assert!(!other.insert_block(IO(), &small_entry(&other), &only_block, Admission::Demand));
    race("arriving-whole", read, || {
        cache.filler.insert_file(IO(), &uploaded, &staged, &digests, BlockState::Checked, || {})
    });
    assert!(uploaded.read_block(IO(), BlockIndex(0)).is_some());
    audit(IO(), &cache);
}

struct OwnsOnly(u64);

impl Placement for OwnsOnly {
    fn is_foreign(&self, _: &str, _: CacheKey, index: BlockIndex) -> bool {
        index.0 != self.0
    }
}

#[test]
fn a_file_gets_a_placement_that_is_made_while_its_first_block_is_written() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let other = cache.clone();
    let place = move || other.set_placement(IO(), Arc::new(OwnsOnly(1)));
    let key = race("block-written", place, || fill(&cache, small_entry(&cache)));
    assert!(cache.entries.accounts().get(key).unwrap().has_foreign_blocks);
}

#[test]
fn evicting_a_file_with_foreign_blocks_keeps_those_that_this_node_owns() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    cache.set_placement(IO(), Arc::new(OwnsOnly(1)));
    let key = fill(&cache, entry(&cache, "large", BLOCKS * BLOCK_BYTES));
    evict(&cache, key);
    let entry = entry(&cache, "large", BLOCKS * BLOCK_BYTES);
    assert_eq!(entry.blocks_with_digests(IO()), [BlockIndex(1)]);
    assert_eq!(entry.read_block(IO(), BlockIndex(1)).unwrap().bytes(), block(&entry, BlockIndex(1)).bytes());
    audit(IO(), &cache);
}

/// The threads' order is left to the machine. Whatever it is, no byte may be wrong and the accounts must add up.
#[test]
fn threads_that_fill_read_evict_and_pin_at_once_keep_the_accounts_right() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let work = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..150 {
            let number = random.u64(..12);
            let entry = entry(&cache, &number.to_string(), 1 + number * BLOCK_BYTES / 4);
            // As with real fetches, no two threads write the same block.
            let index = BlockIndex(seed % block_count(entry.size()));
            let admission = [Admission::Prefetch, Admission::Demand, Admission::Required][random.usize(..3)];
            if let Some(read) = entry.read_block(IO(), index) {
                assert!(read.bytes() == block(&entry, index).bytes());
            } else if index.0 == seed {
                cache.insert_block(IO(), &entry, &block(&entry, index), admission);
            }
            let pin = Pin { expires: None, scope: PinScope::All };
            match random.u8(..20) {
                0 => cache.invalidate(IO(), entry.key()),
                1 => cache.pin(IO(), &[entry.address().to_owned()], pin).unwrap(),
                2 | 3 => assert!(cache.unpin_where(IO(), |_, _| true).is_ok()),
                4..8 => cache.tiers.request_promotion(entry.key()),
                8 => cache.promote_opened_files(IO()),
                _ => {}
            }
        }
    };
    std::thread::scope(|scope| {
        for seed in 0..4 {
            scope.spawn(move || work(seed));
        }
    });
    audit(IO(), &cache);
    assert!(cache.stats().demoted_files.get() > 0);
    assert_eq!(cache.stats().damaged_blocks.get(), 0);
}
