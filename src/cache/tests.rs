//! The cache alone, on real folders and with its index in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use futures_util::FutureExt;

use super::file::CachedFile;
use super::*;
use crate::catalog::MemoryDb;
use crate::runtime::race;

/// Checks that the sums, the working set, the index and the disks agree. Nothing may be using the cache meanwhile.
pub fn audit(io: &Blocking, cache: &Cache) {
    let Entries { disks, index, rules, .. } = &*cache.entries;
    cache.reconciler.wait(io, Duration::from_secs(60));
    cache.entries.save_all(io).unwrap();
    index.audit(io);
    let stored: Vec<_> = index.entries_within(io, "").map(Result::unwrap).collect();
    let mut locations = BTreeSet::new();
    for entry in &stored {
        let row = &entry.row;
        assert_eq!(row.filing.pin, cache.pins().scope_of(&entry.address), "accounts: the pin of {}", entry.address);
        assert_eq!(row.filing.rule, rules.id_of(rules.class_of(&entry.address)), "accounts: a file's rule");
        let guard = cache.entries.guard_blocking(io, entry.name());
        let blocks = guard.file().state().counted_blocks();
        assert_eq!(row.counted_bytes, footprint_of_blocks(&blocks, row.size), "accounts: an entry's bytes");
        assert!(!guard.file().account().is_invalidated, "accounts: an invalidated file has stayed");
        let location = guard.file().state().location().expect("accounts: a row has no file");
        locations.insert(location);
        // A file that has been lost is noticed when it is next opened.
        if let Ok(metadata) = std::fs::metadata(disks.path_of(location)) {
            assert!(
                metadata.blocks() * 512 <= row.counted_bytes,
                "accounts: {} takes more than is counted",
                entry.address
            );
        }
    }
    let on_disks: BTreeSet<_> = disks.indexes().flat_map(|disk| disks.files_on(io, disk)).collect();
    assert!(on_disks.is_subset(&locations), "accounts: a disk has a file that is not counted");

    let sum = |counts: &dyn Fn(&EntryRow) -> bool| {
        let counted = stored.iter().map(|entry| &entry.row).filter(|row| counts(row));
        counted.fold((0, 0), |(files, bytes), row| (files + 1, bytes + row.counted_bytes))
    };
    let accounts = cache.entries.accounts();
    assert_eq!((accounts.pinned().files, accounts.pinned().bytes), sum(&EntryRow::is_pinned), "accounts: the pinned");
    for class in rules.classes() {
        let (_, bytes) = sum(&|row| row.filing.rule == rules.id_of(class));
        assert_eq!(accounts.bytes_of(class), bytes, "accounts: a rule's bytes");
    }
    for disk in disks.indexes() {
        let on_disk = sum(&|row| row.folder_id == disks.get(disk).folder.id);
        assert_eq!((accounts.space(disk).files, accounts.space(disk).used), on_disk, "accounts: a disk's sums");
    }
}

/// A hot and a warm disk, which outlive the caches that are opened on them.
struct Fixture {
    folder: tempfile::TempDir,
    index: Arc<MemoryDb>,
    journal: Arc<MemoryDb>,
    /// The size of each disk, of which the first is the hot one.
    disks: Vec<u64>,
    eviction: Eviction,
    rules: Vec<Rule>,
    is_in_group: bool,
}

const IO: fn() -> &'static Blocking = Blocking::in_test;
const BLOCKS: u64 = 3;

const WORKING_SET_FILES: usize = 8;
/// What a file of `small_file` counts against the limit.
const SMALL: u64 = DISK_BLOCK_BYTES + FILE_OVERHEAD_BYTES;

impl Fixture {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            index: Arc::default(),
            journal: Arc::default(),
            disks: vec![8 << 20, 8 << 20],
            eviction: Eviction::Lru,
            rules: Vec::new(),
            is_in_group: false,
        }
    }

    /// With one disk.
    fn with_room_for(small_files: u64, eviction: Eviction) -> Self {
        Self { disks: vec![small_files * SMALL], eviction, ..Self::new() }
    }

    fn open(&self, principals: &[Principal]) -> Arc<Cache> {
        let disk = |(bytes, (name, tier)): (&u64, (&str, Tier))| {
            let folder = OwnedFolder::claim(&self.folder.path().join(name), None).unwrap();
            CacheDisk { folder, tier, size: DiskSize::Bytes(*bytes) }
        };
        let settings = CacheSettings {
            disks: self.disks.iter().zip([("hot", Tier::Hot), ("warm", Tier::Warm)]).map(disk).collect(),
            rules: self.rules.clone(),
            eviction: self.eviction,
            verify: Verify::First,
            working_set_files: WORKING_SET_FILES,
            is_in_group: self.is_in_group,
            waits_for_check: true,
            expected_digests: None,
            principals: principals.to_vec(),
        };
        let index = Arc::new(Catalog::in_memory(self.index.clone(), false));
        let journal = Arc::new(Catalog::in_memory(self.journal.clone(), false));
        let ledger = Arc::new(Ledger::open(IO(), journal.clone(), None).unwrap());
        let cache = Cache::open(IO(), settings, index, Pins::load(IO(), journal).unwrap(), ledger).unwrap();
        cache.reconciler.wait(IO(), Duration::from_secs(60));
        cache
    }

    fn remount(&self, cache: Arc<Cache>) -> Arc<Cache> {
        cache.close(IO());
        drop(cache);
        self.open(&[])
    }
}

fn version(size: u64) -> ObjectVersion {
    ObjectVersion::new("version", size)
}

fn entry(cache: &Cache, name: &str, size: u64) -> EntryHandle {
    cache.entry_at(IO(), &format!("store/{name}"), &version(size))
}

fn small_file(cache: &Cache, name: impl ToString) -> EntryHandle {
    entry(cache, &name.to_string(), 4)
}

fn is_cached(cache: &Cache, name: impl std::fmt::Display) -> bool {
    cache.residency(IO(), &format!("store/{name}"), &version(4)).is_some()
}

/// As a program does. True for a hit.
fn read(cache: &Cache, name: impl std::fmt::Display) -> bool {
    let entry = cache.open_for_reader(&format!("store/{name}"), &version(4)).now_or_never().unwrap().entry;
    let is_hit = entry.has(BlockIndex(0));
    if !is_hit {
        cache.insert_block(IO(), &entry, &block(&entry, BlockIndex(0)), Admission::Demand, Pages::Wanted);
    }
    is_hit
}

fn files_in_memory(cache: &Cache) -> usize {
    let working_set = &cache.entries.working_set;
    working_set.shards().map(|shard| working_set.all_in(shard).len()).sum()
}

fn small_entry(cache: &Cache) -> EntryHandle {
    entry(cache, "small", 4)
}

fn block(entry: &EntryHandle, index: BlockIndex) -> Block {
    Block::from_store(index, vec![entry.key().0[0] ^ index.0 as u8; index.len_in(entry.size())].into())
}

fn fill(cache: &Cache, entry: EntryHandle) -> Arc<CachedFile> {
    for index in blocks_of(&(0..entry.size())) {
        assert!(cache.insert_block(IO(), &entry, &block(&entry, index), Admission::Required, Pages::Wanted));
    }
    entry.guard().file().clone()
}

fn residency(cache: &Cache, file: &CachedFile) -> Option<Residency> {
    cache.residency(IO(), &file.address, &version(file.size))
}

fn evict(cache: &Cache, file: &CachedFile) {
    if let Some(guard) = cache.entries.only_guard(IO(), file.name()) {
        cache.evictor.get_off_disk(IO(), &guard, true);
    }
}

#[test]
fn two_threads_that_demote_one_file_leave_it_readable() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let file = fill(&cache, small_entry(&cache));
    let other = cache.clone();
    let same = file.clone();
    race("copied", move || evict(&other, &same), || evict(&cache, &file));
    assert_eq!(residency(&cache, &file).unwrap().tier, Tier::Warm);
    assert!(small_entry(&cache).read_block(IO(), BlockIndex(0)).is_some());
    audit(IO(), &cache);
}

#[test]
fn a_file_of_one_block_gets_a_pin_that_is_made_while_it_is_written() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let other = cache.clone();
    let pin = move || other.pin(IO(), &["store".into()], Pin { expires: None, scope: PinScope::All }).unwrap();
    let file = race("block-written", pin, || fill(&cache, small_entry(&cache)));
    assert!(residency(&cache, &file).unwrap().pinned);
}

#[test]
fn an_invalidated_file_goes_when_its_last_two_handles_close_together() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let file = fill(&cache, small_entry(&cache));
    let first = small_entry(&cache);
    let second = small_entry(&cache);
    cache.invalidate(IO(), &file.address, &version(file.size));
    race("releasing", move || drop(second), || drop(first));
    assert!(residency(&cache, &file).is_none());
    audit(IO(), &cache);
}

#[test]
fn a_reader_that_comes_during_a_demotion_keeps_its_file() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let file = fill(&cache, small_entry(&cache));
    let (opened, reader) = std::sync::mpsc::channel();
    let other = cache.clone();
    race("copied", move || opened.send(small_entry(&other)).unwrap(), || evict(&cache, &file));
    assert!(reader.recv().unwrap().read_block(IO(), BlockIndex(0)).is_some());
    assert_eq!(residency(&cache, &file).unwrap().tier, Tier::Hot);
    audit(IO(), &cache);
}

#[test]
fn what_the_first_release_cached_stays_open_only_to_the_sources_of_the_first_mount_since() {
    let mut fixture = Fixture::new();
    let fill_as_node = |cache: &Cache, entry: EntryHandle| {
        entry.add_reader(IO(), Principal::NODE);
        fill(cache, entry);
    };
    let [known, later] = ["known", "later"].map(Principal::in_test);
    let cache = fixture.open(&[]);
    fill_as_node(&cache, small_entry(&cache));
    fixture.index = Arc::default();
    index::write_as_version_1(IO(), &cache.entries.index, &Catalog::in_memory(fixture.index.clone(), false));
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
    let read =
        move || assert!(!other.insert_block(IO(), &small_entry(&other), &only_block, Admission::Demand, Pages::Wanted));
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

    fn fingerprint(&self) -> [u8; 32] {
        [self.0 as u8; 32]
    }
}

fn place(cache: &Cache, owned_block: u64) {
    cache.set_placement(Arc::new(OwnsOnly(owned_block)));
    cache.reconciler.wait(IO(), Duration::from_secs(60));
}

#[test]
fn a_pass_does_not_take_the_flag_from_a_file_whose_first_foreign_block_is_being_written() {
    let fixture = Fixture { is_in_group: true, ..Fixture::new() };
    let cache = fixture.open(&[]);
    place(&cache, 1);
    let entry = entry(&cache, "large", BLOCKS * BLOCK_BYTES);
    let insert = |index| {
        assert!(cache.insert_block(IO(), &entry, &block(&entry, BlockIndex(index)), Admission::Demand, Pages::Wanted))
    };
    insert(1);
    let other = cache.clone();
    let pass = move || {
        other.reconciler.request_pass();
        // It cannot end before the block is written, so this only gives it the chance to.
        other.reconciler.wait(IO(), Duration::from_millis(200));
    };
    race("block-written", pass, || insert(0));
    cache.reconciler.wait(IO(), Duration::from_secs(60));
    assert!(entry.guard().file().account().has_foreign_blocks);
}

#[test]
fn a_remount_in_a_group_reads_no_rows_unless_the_placement_has_changed() {
    let mut fixture = Fixture { is_in_group: true, ..Fixture::new() };
    let mut cache = fixture.open(&[]);
    place(&cache, 1);
    (0..200).for_each(|name| drop(fill(&cache, small_file(&cache, name))));
    let foreign_files = |cache: &Cache| {
        cache
            .entries
            .index
            .entries_within(IO(), "")
            .flatten()
            .filter(|entry| entry.row.filing.has_foreign_blocks)
            .count()
    };
    let before = fixture.index.rows_read();
    cache = fixture.remount(cache);
    place(&cache, 1);
    assert!(fixture.index.rows_read() - before < 20);
    assert_eq!(foreign_files(&cache), 200);
    place(&cache, 0);
    assert_eq!(foreign_files(&cache), 0);
    place(&cache, 1);
    fixture.is_in_group = false;
    cache = fixture.remount(cache);
    assert_eq!(foreign_files(&cache), 0);
    audit(IO(), &cache);
}

#[test]
fn a_file_gets_a_placement_that_is_made_while_its_first_block_is_written() {
    let fixture = Fixture { is_in_group: true, ..Fixture::new() };
    let cache = fixture.open(&[]);
    let other = cache.clone();
    let file = race("block-written", move || place(&other, 1), || fill(&cache, small_entry(&cache)));
    assert!(file.account().has_foreign_blocks);
}

#[test]
fn evicting_a_file_with_foreign_blocks_keeps_those_that_this_node_owns() {
    let fixture = Fixture { is_in_group: true, ..Fixture::new() };
    let cache = fixture.open(&[]);
    place(&cache, 1);
    let file = fill(&cache, entry(&cache, "large", BLOCKS * BLOCK_BYTES));
    evict(&cache, &file);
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
                cache.insert_block(IO(), &entry, &block(&entry, index), admission, Pages::Wanted);
            }
            let pin = Pin { expires: None, scope: PinScope::All };
            match random.u8(..20) {
                0 => entry.guard().invalidate(),
                1 => cache.pin(IO(), &[entry.address().to_owned()], pin).unwrap(),
                2 | 3 => assert!(cache.unpin_where(IO(), |_, _| true).is_ok()),
                4..8 => cache.tiers.request_promotion(entry.guard().file()),
                9 => cache.maintenance.trim(IO()),
                10 => cache.maintenance.save_usage(IO()),
                8 => cache.maintenance.promote_opened_files(IO()),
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

#[test]
fn files_beyond_the_working_set_are_evicted_in_the_exact_order_of_each_policy() {
    for eviction in [Eviction::Lru, Eviction::Lfu, Eviction::Fifo] {
        let fixture = Fixture::with_room_for(200, eviction);
        let mut cache = fixture.open(&[]);
        let mut random = fastrand::Rng::with_seed(1);
        let mut model = BTreeMap::<u32, policy::Usage>::new();
        for step in 0..2000 {
            let name = random.u32(..300);
            assert_eq!(read(&cache, name), model.contains_key(&name), "{eviction:?}, step {step}");
            if model.len() == 200 && !model.contains_key(&name) {
                let victim = model.iter().min_by_key(|(_, usage)| eviction.policy().rank(usage)).map(|(name, _)| *name);
                model.remove(&victim.unwrap());
            }
            let usage = model.entry(name).or_insert(policy::Usage { admitted: step, ..Default::default() });
            usage.last_used = step;
            usage.uses += 1;
            assert!(files_in_memory(&cache) <= WORKING_SET_FILES);
            if step % 700 == 699 {
                cache = fixture.remount(cache);
            }
        }
        audit(IO(), &cache);
    }
}

#[test]
fn files_that_stay_open_do_not_cost_the_epoch_policy_its_hit_rate_and_go_first_once_closed() {
    let fixture = Fixture::with_room_for(340, Eviction::Epoch);
    let cache = fixture.open(&[]);
    let open = |number| {
        read(&cache, format!("open/{number}"));
        cache.open_for_reader(&format!("store/open/{number}"), &version(4)).now_or_never().unwrap()
    };
    let open_files: Vec<_> = (0..40).map(open).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut order: Vec<u32> = (0..600).collect();
    for epoch in 0..4 {
        random.shuffle(&mut order);
        let hits = order.iter().filter(|name| read(&cache, name)).count();
        assert!(epoch == 0 || hits >= 285, "{hits} hits in epoch {epoch}");
    }
    drop(open_files);
    (0..40).for_each(|number| assert!(!read(&cache, format!("new/{number}"))));
    assert!((0..40).all(|number| !is_cached(&cache, format!("open/{number}"))));
    audit(IO(), &cache);
}

#[test]
fn the_epoch_policy_keeps_its_hit_rate_across_a_remount() {
    let fixture = Fixture::with_room_for(300, Eviction::Epoch);
    let mut cache = fixture.open(&[]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut order: Vec<u32> = (0..600).collect();
    for epoch in 0..4 {
        random.shuffle(&mut order);
        let hits = order.iter().filter(|name| read(&cache, name)).count();
        assert!(epoch == 0 || hits >= 290, "{hits} hits in epoch {epoch}");
        cache = fixture.remount(cache);
    }
    audit(IO(), &cache);
}

#[test]
fn a_hold_keeps_more_files_than_the_working_set_has_until_it_ends_and_counts_those_that_it_loses() {
    let fixture = Fixture::with_room_for(1000, Eviction::Fifo);
    let cache = fixture.open(&[]);
    let hold = cache.hold();
    for name in 0..1000 {
        let entry = small_file(&cache, name);
        let guard = entry.claim();
        fill(&cache, entry);
        hold.keep_whole(&guard);
    }
    assert!(files_in_memory(&cache) <= WORKING_SET_FILES);
    let insert = |name| {
        let entry = small_file(&cache, name);
        cache.insert_block(IO(), &entry, &block(&entry, BlockIndex(0)), Admission::Required, Pages::Wanted)
    };
    assert!(!insert("first"));
    cache.invalidate(IO(), "store/7", &version(4));
    assert_eq!(hold.lost_files(), 1);
    assert!(insert("first") && insert("second"));
    assert!(is_cached(&cache, 0) && !is_cached(&cache, "first"));
    drop(hold);
    assert!(insert("third"));
    assert!(!is_cached(&cache, 0) && is_cached(&cache, "second"));
    audit(IO(), &cache);
}

#[test]
fn a_file_stays_checked_outside_the_working_set_but_not_across_a_mount() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let file = fill(&cache, small_entry(&cache));
    cache.entries.unload(IO(), std::slice::from_ref(&file));
    assert!(cache.entries.working_set.peek(file.key).is_none());
    assert_eq!(small_entry(&cache).condition(IO()), Condition::Checked);
    let cache = fixture.remount(cache);
    assert_eq!(small_entry(&cache).condition(IO()), Condition::Unchecked);
}

#[test]
fn a_remount_a_pin_an_eviction_and_an_expiry_read_only_the_rows_that_they_touch() {
    let brief = Rule { tree: "store/brief".into(), max_age: Some(Duration::from_secs(3600)), ..Rule::default() };
    let fixture = Fixture { rules: vec![brief], ..Fixture::with_room_for(2000, Eviction::Lru) };
    let mut cache = fixture.open(&[]);
    for name in (0..1000).map(|number| format!("other/{number}")).chain(["brief/0", "few/0", "fewer"].map(String::from))
    {
        fill(&cache, small_file(&cache, name));
    }
    let before = fixture.index.rows_read();
    cache = fixture.remount(cache);
    assert_eq!(cache.totals().files(), 1003);
    cache.pin(IO(), &["store/few".into()], Pin { expires: None, scope: PinScope::All }).unwrap();
    assert_eq!(cache.entries.accounts().pinned().files, 1);
    cache = fixture.remount(cache);
    assert_eq!(cache.unpin_where(IO(), |_, _| true).unwrap(), 1);
    let mut evicted = Evicted::default();
    cache.evict_tree(IO(), "store/few", &mut evicted).unwrap();
    cache.maintenance.expire(IO(), Timestamp::now());
    assert_eq!((evicted.files, is_cached(&cache, "brief/0")), (1, true));
    cache.maintenance.expire(IO(), Timestamp::now().plus(Duration::from_secs(3601)));
    assert_eq!(cache.totals().files(), 1001);
    let rows_read = fixture.index.rows_read() - before;
    assert!(rows_read < 100, "{rows_read} rows were read");
    audit(IO(), &cache);
}

#[test]
fn the_rows_follow_rules_pins_a_policy_and_disks_that_have_changed_since_the_last_mount() {
    let mut fixture = Fixture::new();
    let mut cache = fixture.open(&[]);
    for name in (0..20).flat_map(|number| ["capped", "never", "pinned"].map(|tree| format!("{tree}/{number}"))) {
        fill(&cache, small_file(&cache, name));
    }
    evict(&cache, &fill(&cache, small_file(&cache, "demoted")));
    cache.pin(IO(), &["store/pinned".into()], Pin { expires: None, scope: PinScope::All }).unwrap();
    fixture.rules = vec![
        Rule { tree: "store/capped".into(), quota_bytes: Some(5 * SMALL), ..Rule::default() },
        Rule { tree: "store/never".into(), never_cache: true, ..Rule::default() },
    ];
    fixture.eviction = Eviction::Lfu;
    fixture.journal = Arc::default();
    fixture.disks.pop();
    cache = fixture.remount(cache);
    cache.maintenance.enforce_limits(IO());
    assert_eq!((cache.totals().files(), cache.entries.accounts().pinned().files), (25, 0));
    audit(IO(), &cache);

    fixture.disks.push(8 << 20);
    cache = fixture.remount(cache);
    assert!(!is_cached(&cache, "demoted"));
    audit(IO(), &cache);
}

#[test]
fn files_in_memory_and_in_the_index_follow_rules_that_change_under_them() {
    let fixture = Fixture::new();
    let mut cache = fixture.open(&[]);
    for name in (0..20).flat_map(|number| ["capped", "never"].map(|tree| format!("{tree}/{number}"))) {
        fill(&cache, small_file(&cache, name));
    }
    cache = fixture.remount(cache);
    let open = small_file(&cache, "never/0");
    fill(&cache, small_file(&cache, "capped/new"));
    let capped = |files| Rule { tree: "store/capped".into(), quota_bytes: Some(files * SMALL), ..Rule::default() };
    let files_under = |rules| {
        cache.set_rules(rules);
        cache.reconciler.wait(IO(), Duration::from_secs(60));
        cache.maintenance.enforce_limits(IO());
        cache.totals().files()
    };
    let never = Rule { tree: "store/never".into(), never_cache: true, ..Rule::default() };
    assert_eq!(files_under(vec![capped(10), never]), 11);
    drop(open);
    audit(IO(), &cache);
    assert_eq!(files_under(Vec::new()), 10);
    audit(IO(), &cache);
    assert_eq!(files_under(vec![capped(3)]), 3);
    audit(IO(), &cache);
}

#[test]
fn a_mount_that_ends_between_a_file_and_its_row_has_the_next_one_sweep() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let other = cache.clone();
    let (sender, index_at_end) = std::sync::mpsc::channel();
    let index = fixture.index.clone();
    let close = move || {
        other.close(IO());
        sender.send(index.after_crash()).unwrap();
    };
    race("block-written", close, || fill(&cache, small_entry(&cache)));
    drop(cache);
    let fixture = Fixture { index: Arc::new(index_at_end.recv().unwrap()), ..fixture };
    let cache = fixture.open(&[]);
    assert_eq!(cache.totals().files(), 0);
    audit(IO(), &cache);
}

#[test]
fn a_file_that_could_not_be_removed_is_swept_by_the_next_mount() {
    let fixture = Fixture::new();
    let cache = fixture.open(&[]);
    let location = fill(&cache, small_file(&cache, "stuck")).state().location().unwrap();
    let path = cache.entries.disks.path_of(location);
    // Not even root can unlink a directory.
    std::fs::remove_file(&path).unwrap();
    std::fs::create_dir(&path).unwrap();
    cache.evict_tree(IO(), "store", &mut Evicted::default()).unwrap();
    std::fs::remove_dir(&path).unwrap();
    std::fs::write(&path, "left").unwrap();
    let _cache = fixture.remount(cache);
    assert!(!path.exists());
}

#[test]
fn the_history_forgets_its_oldest_rows_first() {
    let fixture = Fixture::with_room_for(0, Eviction::Epoch);
    let cache = fixture.open(&[]);
    (0..400).for_each(|name| assert!(!read(&cache, name)));
    cache.entries.unload(IO(), &cache.entries.working_set.all_in(0));
    cache.entries.index.writer(IO()).forget_some_history(|_| false).unwrap();
    let is_known = |name| small_file(&cache, name).guard().file().account().recent_uses.times()[0].is_some();
    assert_eq!([0, 99, 100, 399].map(is_known), [false, false, true, true]);
    audit(IO(), &cache);
}

#[test]
fn a_reader_whose_victim_cannot_be_demoted_does_not_wait_for_the_reconciler() {
    let fixture = Fixture { disks: vec![SMALL, 0], ..Fixture::new() };
    let cache = fixture.open(&[]);
    read(&cache, "first");
    let _scenario = fail::FailScenario::setup();
    fail::cfg("cache-reconcile", "pause").unwrap();
    cache.reconciler.request_pass();
    read(&cache, "second");
    assert!(is_cached(&cache, "second") && cache.reconciler.is_running());
}

#[test]
fn files_that_were_unpinned_while_the_index_took_no_writes_become_evictable_once_it_does() {
    let fixture = Fixture::with_room_for(600, Eviction::Lru);
    let cache = fixture.open(&[]);
    (0..600).for_each(|name| drop(fill(&cache, small_file(&cache, name))));
    cache.pin(IO(), &["store".into()], Pin { expires: None, scope: PinScope::All }).unwrap();
    fixture.index.refuse_writes(true);
    assert!(cache.unpin_where(IO(), |_, _| true).is_err());
    fixture.index.refuse_writes(false);
    cache.maintenance.save_usage(IO());
    audit(IO(), &cache);
    assert_eq!(cache.entries.accounts().pinned().files, 0);
}

#[test]
fn an_index_that_takes_no_writes_stops_neither_eviction_nor_the_bound_on_memory() {
    let fixture = Fixture::with_room_for(100, Eviction::Epoch);
    let cache = fixture.open(&[]);
    (0..100).for_each(|name| assert!(!read(&cache, name)));
    cache.maintenance.save_usage(IO());
    fixture.index.refuse_writes(true);
    (0..100).for_each(|name| assert!(read(&cache, name)));
    assert!(files_in_memory(&cache) <= 2 * WORKING_SET_FILES);
    cache.resize(IO(), &[Some(DiskSize::Bytes(50 * SMALL))]);
    cache.maintenance.enforce_limits(IO());
    assert_eq!(cache.entries.disks.files_on(IO(), disk::DiskIndex(0)).count(), 50);
    fixture.index.refuse_writes(false);
    audit(IO(), &cache);
}
