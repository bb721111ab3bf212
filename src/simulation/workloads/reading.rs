//! Programs read a dataset that does not fit in the cache, while somebody replaces its objects and an operator warms,
//! pins, evicts and refreshes.
//!
//! - R1: all the bytes that one open file gives are those of one version of its object.
//! - R2: an open gives no version that was replaced before the last refresh, or longer ago than the TTL. A pin or a
//!   store that fails may keep one past the TTL.
//! - R3: a read fails only if its object has been replaced or removed, or if the store fails.
//! - R4: a file that is pinned and warm is read with no download, whatever else has been read since.
//! - R5: the space accounts match the index and the disks, and are within the limits.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use clap::ValueEnum;
use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::pause;
use crate::cache::{BLOCK_BYTES, Eviction, Verify};
use crate::clock::Timestamp;
use crate::daemon::TreeActions;
use crate::jobs::spec::{FileSet, PinSpec, WarmSpec};
use crate::jobs::{JobSpec, JobState};
use crate::runtime::Blocking;
use crate::simulation::client::Client;
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{CacheFlags, Failure, Flags, METADATA_TTL, Machine};
use crate::simulation::world::World;
use crate::vfs::VfsError;

const STEPS: usize = 40;
/// The only folder that is ever pinned. It fits in the hot tier.
const PINNED_FOLDER: &str = "small";
const PATHS: [&str; 8] = ["small/a", "small/b", "small/c", "large/a", "large/b", "large/c", "large/d", "large/e"];
const HOT_BYTES: u64 = 6 * BLOCK_BYTES;
/// A listing's age counts from its end, and a request may take this long to come back.
const LISTING_TIME: Duration = Duration::from_secs(3);
/// By then every prefetch has ended.
const QUIET_AFTER: Duration = Duration::from_secs(300);

struct Version {
    bytes: Bytes,
    /// When it stopped being the store's.
    replaced: Option<Timestamp>,
}

/// A program's reads of one open file.
#[derive(Clone)]
struct ReadPlan {
    path: &'static str,
    /// Each with a wait before it.
    reads: Vec<(Duration, Range<u64>)>,
}

/// What they gave, up to the first error.
#[derive(Default)]
struct ReadOutcome {
    pieces: Vec<(Range<u64>, Bytes)>,
    error: Option<VfsError>,
}

struct Session {
    world: Arc<World>,
    machine: Rc<Machine>,
    /// Oldest first.
    versions: BTreeMap<&'static str, Vec<Version>>,
    /// When each path last had no object.
    absent_until: BTreeMap<&'static str, Timestamp>,
    /// When the last refresh that succeeded began.
    refreshed: Timestamp,
    has_been_pinned: bool,
    /// Whether `PINNED_FOLDER` is pinned and wholly cached, and has been left alone since.
    is_pinned_and_warm: bool,
}

pub async fn read_under_pressure(world: &Arc<World>) {
    let mut random = world.random("reading", 0);
    let cache = CacheFlags {
        hot_bytes: HOT_BYTES,
        warm_bytes: random.bool().then_some(4 * BLOCK_BYTES),
        eviction: *random.choice(Eviction::value_variants()).unwrap(),
        verify: if random.u8(..4) == 0 { Verify::Always } else { Verify::First },
        prefetches: random.bool(),
        has_crash_points: true,
    };
    let conditions = LinkConditions::random(&mut random);
    let mut session = Session {
        world: world.clone(),
        machine: Machine::start(world, 0, Flags { cache, ..Flags::default() }, conditions),
        versions: BTreeMap::new(),
        absent_until: BTreeMap::new(),
        refreshed: Timestamp::LONG_AGO,
        has_been_pinned: false,
        is_pinned_and_warm: false,
    };
    for path in PATHS {
        session.replace(path, &mut random);
    }
    session.absent_until.clear();
    for _ in 0..STEPS {
        if let Some(mut random) = world.next_step() {
            session.step(&mut random).await;
        }
    }
    session.finish().await;
}

fn random_path(random: &mut Rng) -> &'static str {
    PATHS[random.usize(..PATHS.len())]
}

fn is_pinnable(path: &str) -> bool {
    crate::paths::is_within(path, PINNED_FOLDER)
}

fn whole_file(path: &'static str) -> ReadPlan {
    ReadPlan { path, reads: vec![(Duration::ZERO, 0..4 * BLOCK_BYTES)] }
}

fn random_plan(random: &mut Rng) -> ReadPlan {
    let path = random_path(random);
    if random.bool() {
        return whole_file(path);
    }
    let mut reads = Vec::new();
    for _ in 0..random.usize(1..5) {
        let start = random.u64(..3 * BLOCK_BYTES).saturating_sub(BLOCK_BYTES / 2);
        reads.push((Duration::from_millis(random.u64(..400)), start..start + random.u64(1..BLOCK_BYTES)));
    }
    ReadPlan { path, reads }
}

async fn carry_out(plan: ReadPlan, client: Client) -> ReadOutcome {
    let mut outcome = ReadOutcome::default();
    let read_all = async {
        let file = client.open(plan.path, libc::O_RDONLY).await?;
        for (wait, range) in plan.reads {
            sleep(wait).await;
            outcome.pieces.push((range.clone(), file.read(range).await?));
        }
        Ok(())
    };
    outcome.error = read_all.await.err();
    outcome
}

impl Version {
    fn gives(&self, range: &Range<u64>, bytes: &Bytes) -> bool {
        let length = self.bytes.len();
        self.bytes[length.min(range.start as usize)..length.min(range.end as usize)] == bytes[..]
    }

    fn was_current_after(&self, time: Timestamp) -> bool {
        self.replaced.is_none_or(|replaced| replaced >= time)
    }
}

impl Session {
    async fn step(&mut self, random: &mut Rng) {
        match random.u8(..40) {
            0 => self.machine.kill(),
            1 | 2 => self.machine.die_after(Some(random.u32(..6))),
            3 => self.damage_a_cached_file(random),
            4..7 => self.replace(random_path(random), random),
            7 => self.remove(random_path(random)),
            8 | 9 => self.refresh().await,
            10 | 11 => self.evict(["", "large", random_path(random)][random.usize(..3)]).await,
            12..15 => self.warm(PINNED_FOLDER, Some(PinSpec { expires: None })).await,
            15 | 16 => self.warm(random_path(random), None).await,
            17 => self.unpin().await,
            18..21 => self.read_pinned().await,
            21 | 22 => self.audit().await,
            23 => sleep(METADATA_TTL + LISTING_TIME).await,
            _ => self.read_at_once(random).await,
        }
        self.keep_house().await;
        pause(random).await;
        if self.machine.is_dead() {
            let failure = if random.bool() { Failure::Crash } else { Failure::PowerCut };
            self.machine.fail(failure, random);
            if failure == Failure::PowerCut {
                // Neither the index nor the cache files are synced.
                self.refreshed = Timestamp::LONG_AGO;
                self.is_pinned_and_warm = false;
                self.damage_a_cached_file(random);
            }
        }
    }

    fn remove(&mut self, path: &'static str) {
        self.world.log(|| format!("somebody removes {path}"));
        self.world.bucket.lock().objects.remove(path);
        if let Some(last) = self.versions.entry(path).or_default().last_mut() {
            last.replaced.get_or_insert(Timestamp::now());
        }
        self.absent_until.insert(path, Timestamp(i64::MAX));
        self.is_pinned_and_warm &= !is_pinnable(path);
    }

    fn replace(&mut self, path: &'static str, random: &mut Rng) {
        let versions = self.versions.entry(path).or_default();
        let longest = if is_pinnable(path) { BLOCK_BYTES + 9000 } else { 3 * BLOCK_BYTES };
        let length = match versions.last() {
            Some(last) if random.bool() => last.bytes.len(),
            _ if random.u8(..4) == 0 => random.usize(1..9000),
            _ => random.usize(1..=longest as usize),
        };
        self.world.log(|| format!("somebody puts {length} bytes at {path}"));
        let mut bytes = vec![0; length];
        blake3::Hasher::new().update(&random.u64(..).to_le_bytes()).finalize_xof().fill(&mut bytes);
        let bytes = Bytes::from(bytes);
        if let Some(last) = versions.last_mut() {
            last.replaced.get_or_insert(Timestamp::now());
        }
        versions.push(Version { bytes: bytes.clone(), replaced: None });
        let mut bucket = self.world.bucket.lock();
        let object = bucket.new_object(bytes, Default::default(), None);
        if bucket.objects.insert(path.to_owned(), object).is_none() {
            self.absent_until.insert(path, Timestamp::now());
        }
        self.is_pinned_and_warm &= !is_pinnable(path);
    }

    /// A running daemon promises to notice this only with `--verify always`.
    fn damage_a_cached_file(&mut self, random: &mut Rng) {
        let Some(path) = random.choice(self.machine.cached_files()) else { return };
        let file = File::options().read(true).write(true).open(path).unwrap();
        let offset = random.u64(..file.metadata().unwrap().len().max(1));
        let mut byte = [0];
        // A zero may be in a hole, and writing there would take space.
        if file.read_exact_at(&mut byte, offset).is_err() || byte == [0] {
            return;
        }
        self.world.log(|| format!("a cached file is damaged at {offset}"));
        file.write_all_at(&[!byte[0]], offset).unwrap();
        self.is_pinned_and_warm = false;
        if self.machine.flags.cache.verify == Verify::First {
            self.machine.fail(Failure::Crash, random);
        }
    }

    /// Several programs read, and an object may be replaced meanwhile.
    async fn read_at_once(&mut self, random: &mut Rng) {
        let plans: Vec<ReadPlan> = (0..random.usize(1..4)).map(|_| random_plan(random)).collect();
        let began = Timestamp::now();
        let running: Vec<_> = plans.iter().map(|plan| self.start_reading(plan.clone())).collect();
        sleep(Duration::from_millis(random.u64(..300))).await;
        match random.u8(..10) {
            0 | 1 => self.replace(plans[0].path, random),
            2 => self.evict(plans[0].path).await,
            _ => {}
        }
        for (plan, outcome) in plans.iter().zip(join_all(running).await) {
            if let Some(outcome) = outcome {
                self.check(plan.path, began, &outcome);
            }
        }
    }

    fn start_reading(&self, plan: ReadPlan) -> impl Future<Output = Option<ReadOutcome>> + use<> {
        self.world.log(|| format!("read {} {:?}", plan.path, plan.reads));
        self.machine.run(async move |client| carry_out(plan, client).await)
    }

    /// The mount may know the store as it was at this time, or at any later one.
    fn oldest_allowed_view(&self, path: &str, now: Timestamp) -> Timestamp {
        let may_outlive_ttl =
            self.machine.conditions.lock().has_failures() || (self.has_been_pinned && is_pinnable(path));
        if may_outlive_ttl { self.refreshed } else { self.refreshed.max(now.minus(METADATA_TTL + LISTING_TIME)) }
    }

    fn check(&self, path: &str, began: Timestamp, outcome: &ReadOutcome) {
        let view = self.oldest_allowed_view(path, began);
        let versions = &self.versions[path];
        let gave_all = |version: &&Version| outcome.pieces.iter().all(|(range, bytes)| version.gives(range, bytes));
        let mut candidates = versions.iter().filter(gave_all).peekable();
        assert!(candidates.peek().is_some(), "R1: the bytes of {path} are of no one version");
        if !outcome.pieces.is_empty() {
            assert!(candidates.any(|version| version.was_current_after(view)), "R2: {path} is too old");
        }
        let Some(error) = &outcome.error else { return };
        self.world.log(|| format!("reading {path} fails: {error}"));
        let was_replaced = versions.iter().any(|version| version.replaced.is_some_and(|replaced| replaced >= view));
        let was_absent = self.absent_until.get(path).is_some_and(|until| *until >= view);
        let is_excused = was_replaced || was_absent || self.machine.conditions.lock().has_failures();
        assert!(is_excused, "R3: reading {path} failed: {error}");
    }

    async fn read_whole(&self, path: &'static str) -> Option<ReadOutcome> {
        let began = Timestamp::now();
        let outcome = self.start_reading(whole_file(path)).await?;
        self.check(path, began, &outcome);
        Some(outcome)
    }

    fn is_stored(&self, path: &str) -> bool {
        self.world.bucket.lock().objects.contains_key(path)
    }

    async fn read_pinned(&mut self) {
        if !self.is_pinned_and_warm {
            return;
        }
        self.machine.conditions.lock().denies_reads = true;
        for path in PATHS.into_iter().filter(|path| is_pinnable(path) && self.is_stored(path)) {
            let Some(outcome) = self.read_whole(path).await else { break };
            assert!(outcome.error.is_none(), "R4: the pinned {path} is not cached");
        }
        self.machine.conditions.lock().denies_reads = false;
    }

    async fn refresh(&mut self) {
        self.world.log(|| "refresh".into());
        let began = Timestamp::now();
        let refresh = async |client: Client| {
            TreeActions::new(client.volumes(), &client.jobs()).refresh(&client.volumes().paths("")).await.is_ok()
        };
        if self.machine.run(refresh).await == Some(true) {
            self.refreshed = began;
        }
    }

    async fn evict(&self, tree: &'static str) {
        self.world.log(|| format!("evict {tree:?}"));
        let evict = async move |client: Client| {
            TreeActions::new(client.volumes(), &client.jobs())
                .evict(&client.volumes().paths(tree), None)
                .await
                .unwrap();
        };
        self.machine.run(evict).await;
    }

    async fn unpin(&mut self) {
        self.world.log(|| "unpin".into());
        self.is_pinned_and_warm = false;
        let unpin = async |client: Client| {
            TreeActions::new(client.volumes(), &client.jobs()).unpin(&client.volumes().paths("")).await.unwrap();
        };
        self.machine.run(unpin).await;
    }

    async fn warm(&mut self, tree: &'static str, pin: Option<PinSpec>) {
        let began = Timestamp::now();
        if pin.is_some() {
            // A pin freezes the names as the mount knows them, and R4 is about the objects that the store has.
            self.refresh().await;
            self.has_been_pinned = true;
        }
        self.world.log(|| format!("warm {tree} with {pin:?}"));
        let spec = JobSpec::Warm(WarmSpec { files: FileSet::trees(vec![tree.into()]), pin, ..WarmSpec::default() });
        let report = self.machine.run(async move |client: Client| client.run_job(spec).await).await;
        if pin.is_some() && self.refreshed >= began && report.is_some_and(|report| report.state == JobState::Done) {
            self.is_pinned_and_warm = true;
        }
    }

    /// What the daemon's `Housekeeper` does for the cache.
    async fn keep_house(&self) {
        let keep_house = async |client: Client| {
            let io = Blocking::in_test();
            let volumes = client.volumes();
            let maintenance = &volumes.node().cache.maintenance;
            maintenance.enforce_limits(io);
            maintenance.trim(io);
            maintenance.promote_opened_files(io);
            maintenance.save_usage(io);
        };
        self.machine.run(keep_house).await;
    }

    async fn audit(&self) {
        self.world.log(|| "audit".into());
        sleep(QUIET_AFTER).await;
        self.keep_house().await;
        let audit = async |client: Client| {
            let volumes = client.volumes();
            let cache = &volumes.node().cache;
            crate::cache::audit(Blocking::in_test(), cache);
            for disk in cache.totals().disks {
                assert!(disk.used_bytes <= disk.limit_bytes, "R5: {disk:?} is over its limit");
            }
        };
        self.machine.run(audit).await;
    }

    /// With nothing failing, the mount shows the store as it is, and can give all its space back.
    async fn finish(mut self) {
        self.machine.heal();
        self.machine.run(async |client: Client| client.ping().await).await;
        // What is under way may still bring an older answer.
        self.audit().await;
        self.refresh().await;
        for path in PATHS {
            let outcome = self.read_whole(path).await.expect("the daemon is alive");
            assert_eq!(outcome.error.is_none(), self.is_stored(path), "R3: {path} differs from the store");
        }
        self.audit().await;
        self.unpin().await;
        self.evict("").await;
        self.audit().await;
        assert_eq!(self.machine.cached_files().len(), 0, "R5: files are left after everything was evicted");
    }
}
