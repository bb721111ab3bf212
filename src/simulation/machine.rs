//! One node: its disk, the daemon that runs on it, and the ways in which both can fail.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::client::Client;
use super::kernel::{Daemon, Kernel};
use super::link::{Link, LinkConditions};
use super::network::{self, PEER_TIMEOUT, SimulatedNetwork};
use super::world::World;
use crate::cache::{Cache, CacheDisk, CacheSettings, DiskSize, Eviction, OwnedFolder, Pins, Stamp, Tier, Verify};
use crate::catalog::{Catalog, MemoryDb};
use crate::clock::Instant;
use crate::datasets::Datasets;
use crate::globs::Globs;
use crate::group::wire::NodeId;
use crate::group::{Group, GroupSettings, NodeSetup, Secret};
use crate::handover::Handover;
use crate::jobs::Jobs;
use crate::ledger::Ledger;
use crate::namespace::{Access, NamespaceSettings, Source};
use crate::read::ReadSettings;
use crate::runtime::simulated::{self, Process};
use crate::runtime::{Blocking, Tasks};
use crate::staging::Staging;
use crate::store::{Limits, Principal, Store};
use crate::vfs::{self, Vfs};
use crate::volume::{NodeParts, NodeServices, Volumes};
use crate::write::{Durability, Journal, WriteSettings};

pub const METADATA_TTL: Duration = Duration::from_secs(20);
pub const PEER_GRACE: Duration = Duration::from_secs(60);
/// How many of the first nodes each node is given as `--peers`.
const SEEDS: usize = 3;
pub static MARKERS: LazyLock<Globs> = LazyLock::new(|| Globs::new(&crate::config::MARKERS).unwrap());
/// In one mount, so that a slow upload gets its time at last.
const MOST_RESTARTS: usize = 15;
const SUPERVISOR_LOOKS_EVERY: Duration = Duration::from_millis(30);
const ACCESS: Access = Access { uid: 0, gid: 0, file_mode: 0o644, folder_mode: 0o755 };

#[derive(Clone, Copy, Debug)]
pub struct Flags {
    pub fsync: Durability,
    pub close: Durability,
    pub negative_ttl: Duration,
    pub upload_memory_bytes: u64,
    pub max_changes: usize,
    pub is_in_group: bool,
    pub clock_ahead_seconds: i64,
    pub cache: CacheFlags,
    /// Otherwise the bucket is the whole mount.
    pub starts_with_no_volume: bool,
    /// This is added to the time from a daemon's death until the next one reads the journal.
    pub restart_delay: Duration,
    /// The time from a daemon's reading the journal until it serves. Do not set it in a workload that makes the whole
    /// mount fail.
    pub take_over_lasts: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub struct CacheFlags {
    pub hot_bytes: u64,
    pub warm_bytes: Option<u64>,
    pub eviction: Eviction,
    pub verify: Verify,
    pub prefetches: bool,
    /// Whether `die_after` counts the cache's crash points, beside those of write-back.
    pub has_crash_points: bool,
}

impl Default for Flags {
    fn default() -> Self {
        Self {
            fsync: Durability::Store,
            close: Durability::Local,
            negative_ttl: Duration::from_secs(1),
            upload_memory_bytes: 32 << 20,
            max_changes: 1000,
            is_in_group: false,
            clock_ahead_seconds: 0,
            cache: CacheFlags {
                hot_bytes: 64 << 20,
                warm_bytes: None,
                eviction: Eviction::Epoch,
                verify: Verify::First,
                prefetches: false,
                has_crash_points: false,
            },
            starts_with_no_volume: false,
            restart_delay: Duration::ZERO,
            take_over_lasts: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    Crash,
    PowerCut,
    /// The disk is gone too.
    Loss,
}

/// What outlives a daemon.
struct Disk {
    folder: tempfile::TempDir,
    journal: Arc<MemoryDb>,
    index: Arc<MemoryDb>,
    /// By inode: each staged file as it was when it was last synced.
    synced: BTreeMap<u64, Stamp>,
    boots: u32,
    lost_writes: bool,
}

impl Disk {
    fn new() -> Self {
        Self {
            folder: tempfile::tempdir_in("/dev/shm").unwrap(),
            journal: Arc::default(),
            index: Arc::default(),
            synced: BTreeMap::new(),
            boots: 0,
            lost_writes: false,
        }
    }

    /// The destructors of a daemon that has died write to the old catalogs.
    fn take_from_daemon(&mut self) {
        self.journal = self.journal.after_crash().into();
        self.index = self.index.after_crash().into();
    }

    fn cut_power(&mut self, random: &mut Rng) {
        self.journal = self.journal.after_power_cut(random).into();
        self.index = self.index.after_power_cut(random).into();
        self.boots += 1;
        self.lost_writes = true;
        let files = fs::read_dir(self.folder.path().join("staging/files")).unwrap();
        let mut files: Vec<PathBuf> = files.map(|entry| entry.unwrap().path()).collect();
        files.sort();
        for path in files {
            let metadata = fs::metadata(&path).unwrap();
            let synced = self.synced.get(&metadata.ino());
            if synced == Some(&Stamp::from(&metadata)) {
                continue;
            }
            match random.u8(..3) {
                0 if synced.is_none() => fs::remove_file(path).unwrap(),
                1 => File::options().write(true).open(path).unwrap().set_len(metadata.len() / 2).unwrap(),
                _ => {}
            }
        }
    }
}

/// What all processes of a machine have in common.
struct Host {
    is_frozen: Cell<bool>,
    clock_ahead_seconds: i64,
}

/// One mount with its programs. Without a supervisor, it has one daemon, which is the same process.
struct Run {
    world: Arc<World>,
    node: usize,
    host: Rc<Host>,
    disk: Rc<RefCell<Disk>>,
    is_dead: Cell<bool>,
    has_cache_crash_points: bool,
    /// It dies at a crash point, once it has passed this many.
    dies_after: Cell<Option<u32>>,
}

impl Run {
    /// A start that dies is left to the mount tests.
    fn without_dying<T>(&self, start: impl FnOnce() -> T) -> T {
        let dies_after = self.dies_after.take();
        let started = start();
        self.dies_after.set(dies_after);
        started
    }

    fn kill(&self) {
        if !self.is_dead.replace(true) {
            self.disk.borrow_mut().take_from_daemon();
        }
    }
}

fn take_over(daemon: &Daemon) {
    let taken = || vfs::take_over(&daemon.vfs, &BTreeMap::new()).now_or_never();
    simulated::enter(Some(daemon.process.clone()), taken).expect("a take-over waits for nothing");
}

/// One of the daemons of a mount that has a supervisor. It also dies with the mount.
struct Supervised {
    mount: Rc<Run>,
    is_dead: Cell<bool>,
    dies_after: Cell<Option<u32>>,
}

impl Supervised {
    fn kill(&self, at: &str) {
        if !self.is_dead() {
            self.mount.world.log(|| format!("the daemon of node {} alone dies at {at:?}", self.mount.node));
            self.is_dead.set(true);
            self.mount.disk.borrow_mut().take_from_daemon();
        }
    }
}

impl Process for Supervised {
    fn boot_id(&self) -> String {
        self.mount.boot_id()
    }

    fn is_dead(&self) -> bool {
        self.is_dead.get() || self.mount.is_dead()
    }

    fn is_frozen(&self) -> bool {
        self.mount.is_frozen()
    }

    fn clock_ahead_seconds(&self) -> i64 {
        self.mount.clock_ahead_seconds()
    }

    fn reach(&self, step: &str) {
        if self.dies_after.get() == Some(0) {
            return self.kill(step);
        }
        self.dies_after.set(self.dies_after.get().map(|left| left - 1));
        self.mount.reach(step);
    }

    fn sync_file(&self, file: &File) -> io::Result<()> {
        self.mount.sync_file(file)
    }
}

impl Process for Run {
    fn boot_id(&self) -> String {
        self.disk.borrow().boots.to_string()
    }

    fn is_dead(&self) -> bool {
        self.is_dead.get()
    }

    fn is_frozen(&self) -> bool {
        self.host.is_frozen.get()
    }

    fn clock_ahead_seconds(&self) -> i64 {
        self.host.clock_ahead_seconds
    }

    fn reach(&self, step: &str) {
        let is_of_hand_over = ["opened", "closing", "step-recorded", "answering"].contains(&step);
        if is_of_hand_over || step.starts_with("cache-") && !self.has_cache_crash_points {
            return;
        }
        if self.dies_after.get() == Some(0) {
            self.world.log(|| format!("node {} dies at {step:?}", self.node));
            self.kill();
        }
        self.dies_after.set(self.dies_after.get().and_then(|left| left.checked_sub(1)));
    }

    fn sync_file(&self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        self.disk.borrow_mut().synced.insert(metadata.ino(), Stamp::from(&metadata));
        Ok(())
    }
}

pub struct Machine {
    pub node: usize,
    pub flags: Flags,
    pub conditions: Arc<Mutex<LinkConditions>>,
    world: Arc<World>,
    host: Rc<Host>,
    disk: Rc<RefCell<Disk>>,
    mounted: RefCell<Option<(Rc<Run>, Rc<Kernel>)>>,
    /// Its supervisor kills no more daemons.
    is_healed: Cell<bool>,
    /// With each new disk, it is a new member of its group.
    lost_disks: Cell<u64>,
    this: Weak<Self>,
}

impl Machine {
    pub fn start(world: &Arc<World>, node: usize, flags: Flags, conditions: LinkConditions) -> Rc<Self> {
        world.log(|| format!("node {node} has {flags:?} and {conditions:?}"));
        let machine = Rc::new_cyclic(|this| Self {
            node,
            flags,
            conditions: Arc::new(Mutex::new(conditions)),
            world: world.clone(),
            host: Rc::new(Host { is_frozen: Cell::new(false), clock_ahead_seconds: flags.clock_ahead_seconds }),
            disk: Rc::new(RefCell::new(Disk::new())),
            mounted: RefCell::default(),
            is_healed: Cell::new(false),
            lost_disks: Cell::new(0),
            this: this.clone(),
        });
        machine.mount();
        machine
    }

    fn mount(&self) {
        let run = Rc::new(Run {
            world: self.world.clone(),
            node: self.node,
            host: self.host.clone(),
            disk: self.disk.clone(),
            is_dead: Cell::new(false),
            has_cache_crash_points: self.flags.cache.has_crash_points,
            dies_after: Cell::new(None),
        });
        let kernel = Kernel::new(run.clone(), self.world.has_supervisors);
        self.mounted.replace(Some((run.clone(), kernel.clone())));
        if !self.world.has_supervisors {
            kernel.set_daemon(Some(self.start_daemon(run, Arc::default())));
            return;
        }
        let state = Handover::new_file().unwrap();
        let (first, daemon) = self.start_supervised(&run, &state);
        kernel.set_daemon(Some(daemon));
        simulated::spawn_in(Some(run.clone()), Self::supervise(self.this.clone(), run, kernel, state, first));
    }

    fn start_supervised(&self, mount: &Rc<Run>, state: &File) -> (Rc<Supervised>, Daemon) {
        let process =
            Rc::new(Supervised { mount: mount.clone(), is_dead: Cell::new(false), dies_after: Cell::new(None) });
        let handover = Handover::open(state.try_clone().unwrap()).unwrap();
        let daemon = mount.without_dying(|| self.start_daemon(process.clone(), handover));
        (process, daemon)
    }

    /// Has each daemon die at a seeded crash point or moment, and starts the next.
    async fn supervise(this: Weak<Self>, mount: Rc<Run>, kernel: Rc<Kernel>, state: File, mut daemon: Rc<Supervised>) {
        let mut random = mount.world.random("supervisor", mount.node + 1000 * mount.world.steps_offered());
        let is_healed = || this.upgrade().is_none_or(|machine| machine.is_healed.get());
        for _ in 0..MOST_RESTARTS {
            daemon.dies_after.set(Some(random.u32(..60)));
            let deadline = Instant::now() + Duration::from_millis(random.u64(..8000));
            while !daemon.is_dead() && !is_healed() && Instant::now() < deadline {
                sleep(SUPERVISOR_LOOKS_EVERY).await;
            }
            daemon.dies_after.set(None);
            if is_healed() && !daemon.is_dead() {
                return;
            }
            daemon.kill("no step");
            simulated::reap();
            // The requests that it was serving let go of it meanwhile.
            let delay = this.upgrade().map(|machine| machine.flags.restart_delay).unwrap_or_default();
            sleep(SUPERVISOR_LOOKS_EVERY + Duration::from_millis(random.u64(..300)) + delay).await;
            free_daemon(&kernel);
            let Some(machine) = this.upgrade() else { return };
            let (process, next) = machine.start_supervised(&mount, &state);
            if let Some(delay) = machine.flags.take_over_lasts {
                sleep(delay).await;
            }
            mount.without_dying(|| take_over(&next));
            kernel.set_daemon(Some(next));
            daemon = process;
        }
    }

    fn start_daemon(&self, process: Rc<dyn Process>, handover: Arc<Handover>) -> Daemon {
        simulated::enter(Some(process.clone()), || self.assemble(process, handover))
    }

    /// As `daemon::Node::open` does, with no sockets.
    fn assemble(&self, process: Rc<dyn Process>, handover: Arc<Handover>) -> Daemon {
        let io = Blocking::in_test();
        let disk = self.disk.borrow();
        let cache_flags = self.flags.cache;
        let claim = |name| OwnedFolder::claim(&disk.folder.path().join(name), None).unwrap();
        let mut disks =
            vec![CacheDisk { folder: claim("cache"), tier: Tier::Hot, size: DiskSize::Bytes(cache_flags.hot_bytes) }];
        if let Some(bytes) = cache_flags.warm_bytes {
            disks.push(CacheDisk { folder: claim("warm"), tier: Tier::Warm, size: DiskSize::Bytes(bytes) });
        }
        let staging = claim("staging");
        let lists_folder = staging.path.join("lists");
        let [journal, index] = [&disk.journal, &disk.index].map(|db| Catalog::in_memory(db.clone(), disk.lost_writes));
        drop(disk);
        self.disk.borrow_mut().lost_writes = false;
        let waits_for_check = !handover.is_inherited();
        let journal = Journal::new(Staging::open(io, staging, handover).unwrap(), journal, false);
        let index = Arc::new(index);
        let ledger = Arc::new(Ledger::open(io, journal.catalog.clone(), None).unwrap());
        let cache_settings = CacheSettings {
            disks,
            rules: Vec::new(),
            eviction: cache_flags.eviction,
            verify: cache_flags.verify,
            // So few that entries keep moving between memory and the index.
            working_set_files: 4,
            is_in_group: self.flags.is_in_group,
            waits_for_check,
            expected_digests: None,
            principals: Vec::new(),
        };
        let pins = Pins::load(io, journal.catalog.clone()).unwrap();
        let cache = Cache::open(io, cache_settings, index.clone(), pins, ledger.clone()).unwrap();
        let namespace_settings = NamespaceSettings {
            metadata_ttl: METADATA_TTL,
            negative_ttl: self.flags.negative_ttl,
            attributes: crate::namespace::AttributeSource::Auto,
            memory_bytes: 1 << 20,
            max_inodes: usize::MAX,
        };
        let read_settings = ReadSettings {
            prefetch: cache_flags.prefetches,
            checks_store_checksums: false,
            request_memory_bytes: 16 << 20,
            block_memory_bytes: 16 << 20,
            peer_memory_bytes: if self.flags.is_in_group { 16 << 20 } else { 0 },
        };
        let write_settings = WriteSettings {
            fsync: self.flags.fsync,
            close: self.flags.close,
            scratch: Globs::default(),
            markers: MARKERS.clone(),
            logs: Globs::default(),
            log_interval: Duration::from_secs(3),
            max_changes: self.flags.max_changes,
        };
        let datasets = Arc::new(Datasets::load(io, Vec::new(), journal.catalog.clone()));
        let group = self.flags.is_in_group.then(|| self.new_group(journal.catalog.clone()));
        let journal_catalog = journal.catalog.clone();
        let parts = NodeParts {
            cache,
            group,
            ledger,
            journal,
            names: index.clone(),
            index,
            namespace: namespace_settings,
            read: read_settings,
            write: write_settings,
        };
        let has_volume = !self.flags.starts_with_no_volume;
        let source = has_volume.then(|| self.new_source("", Principal::NODE, self.conditions.clone()));
        let (volumes, _) = Volumes::new(NodeServices::open(io, parts).unwrap(), source.clone());
        if let Some(source) = source {
            volumes.start(io, source).unwrap();
        }
        let quota = crate::jobs::PinQuotaSize::Bytes(0);
        let jobs =
            Jobs::open(io, volumes.clone(), journal_catalog, lists_folder, 1000, quota, Tasks::default()).unwrap();
        let vfs = Vfs::new(ACCESS, volumes.clone(), datasets);
        if self.flags.is_in_group {
            simulated::spawn(crate::daemon::serve_group(volumes.clone(), jobs.clone()));
        }
        Daemon { process, vfs, volumes, jobs }
    }

    fn new_group(&self, journal: Arc<Catalog>) -> Arc<Group> {
        let id = NodeId::from_u64(self.lost_disks.get() << 32 | self.node as u64);
        let node = NodeSetup { id, capacity: self.flags.cache.hot_bytes, journal };
        start_group(self.node, node)
    }

    /// The whole bucket, over a link of its own.
    pub fn new_source(&self, name: &str, principal: Principal, conditions: Arc<Mutex<LinkConditions>>) -> Arc<Source> {
        let link = Box::new(Link::new(self.world.clone(), self.node, conditions));
        let limits = Limits::new(None, None, self.flags.upload_memory_bytes);
        let store = Store::new(link, "sim://bucket".into(), "sim", String::new(), Duration::from_secs(60), limits);
        Source::new(name.to_owned(), store.with_principal(principal), false, ACCESS, None)
    }

    /// Runs a program on the mount. `None` if the daemon dies before it ends.
    pub fn run<T: 'static, P: AsyncFnOnce(Client) -> T + 'static>(
        &self,
        program: P,
    ) -> impl Future<Output = Option<T>> + use<T, P> {
        let (finished, outcome) = oneshot::channel();
        if let Some((run, kernel)) = self.mounted.borrow().clone() {
            let client = Client::new(self.world.clone(), self.node, kernel);
            simulated::spawn_in(Some(run), async move { drop(finished.send(program(client).await)) });
        }
        async { outcome.await.ok() }
    }

    pub fn lost_disks(&self) -> u64 {
        self.lost_disks.get()
    }

    pub fn is_dead(&self) -> bool {
        self.mounted.borrow().as_ref().is_none_or(|(run, _)| run.is_dead())
    }

    /// The daemon is to die inside one of its next steps. `None` calls that off.
    pub fn die_after(&self, crash_points: Option<u32>) {
        if let Some((run, _)) = &*self.mounted.borrow() {
            run.dies_after.set(crash_points);
        }
    }

    /// Stops or resumes the whole machine, as a hypervisor can. Its clocks run on.
    pub fn set_frozen(&self, is_frozen: bool) {
        self.host.is_frozen.set(is_frozen);
        network::set_silent(self.node, is_frozen);
        simulated::thaw();
    }

    pub fn kill(&self) {
        if let Some((run, _)) = &*self.mounted.borrow() {
            run.kill();
        }
        simulated::reap();
    }

    fn free_daemon(&self) {
        self.kill();
        if let Some((_, kernel)) = self.mounted.take() {
            free_daemon(&kernel);
        }
    }

    /// Kills the daemon, unless it is dead already, and mounts again.
    pub fn fail(&self, failure: Failure, random: &mut Rng) {
        self.world.log(|| format!("node {}: {failure:?}", self.node));
        self.free_daemon();
        match failure {
            Failure::Crash => {}
            Failure::PowerCut => self.disk.borrow_mut().cut_power(random),
            Failure::Loss => {
                self.disk.replace(Disk::new());
                self.lost_disks.set(self.lost_disks.get() + 1);
            }
        }
        self.mount();
    }

    pub fn heal(&self) {
        self.is_healed.set(true);
        self.die_after(None);
        *self.conditions.lock() = LinkConditions::default();
    }

    /// The files in both tiers, in a fixed order.
    pub fn cached_files(&self) -> Vec<PathBuf> {
        let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
        let data_folders = ["cache/data", "warm/data"].map(|name| self.disk.borrow().folder.path().join(name));
        let mut files: Vec<PathBuf> = data_folders.into_iter().flat_map(list).flat_map(list).collect();
        files.sort();
        files
    }

    pub fn staged_files(&self) -> usize {
        fs::read_dir(self.disk.borrow().folder.path().join("staging/files")).unwrap().count()
    }
}

/// It has yet to join.
pub fn start_group(number: usize, node: NodeSetup) -> Arc<Group> {
    let address = network::address_of(number);
    let settings = GroupSettings {
        name: "default".into(),
        secret: Secret::new("the simulated network has no use for a secret").unwrap(),
        listen: address,
        advertise: None,
        peers: (0..SEEDS).map(|seed| network::address_of(seed).to_string()).collect(),
        etcd: None,
        replicas: 1,
        is_consumer: false,
        timeout: PEER_TIMEOUT,
        grace: PEER_GRACE,
        sending_memory_bytes: 16 << 20,
    };
    let network = Arc::new(SimulatedNetwork { node: number, id: node.id });
    let group = Group::on_network(network, address, settings, node, Tasks::default());
    group.now_or_never().expect("it only reads its journal").unwrap()
}

/// It must be dead.
fn free_daemon(kernel: &Kernel) {
    if let Some(daemon) = kernel.set_daemon(None) {
        simulated::enter(Some(daemon.process.clone()), || drop(daemon));
    }
    simulated::reap();
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.free_daemon();
    }
}
