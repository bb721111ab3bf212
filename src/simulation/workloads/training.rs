//! A training job that saves checkpoints and removes old ones, with the file operations of each
//! library in their order, on one to four nodes.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{assert_stored, discard_stuck, drain_and_compare};
use crate::clock::Timestamp;
use crate::simulation::client::{Client, Entry};
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Failure, Flags, Machine};
use crate::simulation::oracle::Files;
use crate::simulation::world::{World, content};
use crate::vfs::{Result, VfsError};
use crate::write::{Durability, WriteError};

const SHARD_BYTES: usize = 300;
const SAVE_EVERY: Duration = Duration::from_secs(2);
/// A shard then takes as long as three saves.
const SLOW_BYTES_PER_SECOND: u64 = 50;
/// So many checkpoints arrive over the slow link within so many saves, even with bad luck in the store's errors.
const ARRIVALS: usize = 3;
const SAVES_TO_SHOW_PROGRESS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Library {
    /// One file for each step, and no marker.
    Torch,
    /// `torch.save` over the same file each time.
    TorchInPlace,
    /// Shards are fsynced. Rank 0 adds `.metadata` by a rename, and renames the folder.
    DistributedCheckpoint,
    Trainer,
    /// One file, written under another name first, and a link to the newest.
    Lightning,
    /// A folder for each step, which `latest` names.
    DeepSpeed,
    /// A nested folder, renamed before its marker is written.
    Orbax,
    /// Save `ck.tmp/`, then `rm -r ck; mv ck.tmp ck`.
    Replacing,
}

const LIBRARIES: [Library; 8] = [
    Library::Torch,
    Library::TorchInPlace,
    Library::DistributedCheckpoint,
    Library::Trainer,
    Library::Lightning,
    Library::DeepSpeed,
    Library::Orbax,
    Library::Replacing,
];

impl Library {
    fn has_one_writer(self) -> bool {
        matches!(self, Self::Torch | Self::TorchInPlace | Self::Lightning)
    }

    /// Where a step is written, and where it ends up.
    fn names(self, step: usize) -> (String, String) {
        let last = match self {
            Self::TorchInPlace | Self::Replacing => "run/ck".to_owned(),
            _ => format!("run/step-{step:03}"),
        };
        match self {
            Self::DistributedCheckpoint | Self::Lightning | Self::Orbax | Self::Replacing => {
                (format!("{last}.tmp"), last)
            }
            _ => (last.clone(), last),
        }
    }

    /// What a rank's file adds to the checkpoint's name.
    fn shard(self, rank: usize) -> String {
        match self {
            _ if self.has_one_writer() => String::new(),
            Self::Orbax => format!("/state/process_{rank}/data"),
            _ => format!("/shard{rank}"),
        }
    }

    fn marker(self) -> Option<&'static str> {
        match self {
            Self::DistributedCheckpoint | Self::Replacing => Some("/.metadata"),
            Self::Trainer => Some("/trainer_state.json"),
            Self::Orbax => Some("/commit_success.txt"),
            Self::Torch | Self::TorchInPlace | Self::Lightning | Self::DeepSpeed => None,
        }
    }
}

/// One checkpoint.
#[derive(Clone)]
struct Save {
    library: Library,
    first_name: String,
    last_name: String,
    shards: Vec<Bytes>,
    marker: Bytes,
    is_link_slow: bool,
}

impl Save {
    fn shards_at(&self, name: &str) -> Files {
        let shard = |(rank, bytes): (usize, &Bytes)| (format!("{name}{}", self.library.shard(rank)), bytes.clone());
        self.shards.iter().enumerate().map(shard).collect()
    }

    fn marker_at(&self, name: &str) -> Option<String> {
        let pointer = (self.library == Library::DeepSpeed).then(|| "run/latest".to_owned());
        pointer.or(self.library.marker().map(|marker| format!("{name}{marker}")))
    }

    fn files_at(&self, name: &str) -> Files {
        let marker = self.marker_at(name).map(|marker| (marker, self.marker.clone()));
        self.shards_at(name).into_iter().chain(marker).collect()
    }

    fn announce(&self, world: &World) {
        let mut oracle = world.oracle.lock();
        for name in [&self.first_name, &self.last_name] {
            if let Some(marker) = self.marker_at(name) {
                oracle.promise(&marker, &self.marker, self.shards_at(name));
            }
            if name == &self.last_name || self.library == Library::Replacing {
                oracle.add_checkpoint(self.files_at(name));
            }
        }
    }

    async fn write_shard(&self, client: &Client, rank: usize) -> Result<()> {
        let path = format!("{}{}", self.first_name, self.library.shard(rank));
        client.mkdir_all(crate::paths::split(&path).0.trim_end_matches('/')).await?;
        client.write(&path, &self.shards[rank], self.library == Library::DistributedCheckpoint).await
    }

    /// What rank 0 does after the barrier.
    async fn commit(&self, client: &Client) -> Result<()> {
        let Self { library, first_name, last_name, marker, is_link_slow, .. } = self;
        let marker_in = |folder: &str| format!("{folder}{}", library.marker().unwrap_or_default());
        match library {
            Library::Torch | Library::TorchInPlace => Ok(()),
            Library::DistributedCheckpoint => {
                let partial = format!("{}.tmp", marker_in(first_name));
                client.write(&partial, marker, true).await?;
                client.rename(&partial, &marker_in(first_name)).await?;
                client.rename(first_name, last_name).await
            }
            Library::Trainer => client.write(&marker_in(last_name), marker, false).await,
            Library::Lightning => {
                client.rename(first_name, last_name).await?;
                if client.exists("run/last.ckpt").await? {
                    client.remove("run/last.ckpt").await?;
                }
                client.symlink("run/last.ckpt", marker).await
            }
            Library::DeepSpeed => {
                client.write("run/zero_to_fp32.py", &Bytes::from_static(b"<script>"), false).await?;
                client.write("run/latest", marker, false).await
            }
            Library::Orbax => {
                client.rename(first_name, last_name).await?;
                client.write(&marker_in(last_name), marker, false).await
            }
            Library::Replacing => {
                // Time enough for the shard to be sealed or sent, and the marker not.
                sleep(Duration::from_millis(fastrand::u64(..700))).await;
                let lock = fastrand::bool().then(|| format!("{first_name}/lock"));
                if let Some(lock) = &lock {
                    client.write(lock, &Bytes::from_static(b"<lock>"), false).await?;
                }
                if fastrand::bool() {
                    client.write(&marker_in(first_name), marker, false).await?;
                } else {
                    let partial = format!("{}.tmp", marker_in(first_name));
                    // The rename of an fsynced marker waits for the shard. With lost answers on a slow link,
                    // that can outlast the store's timeout, and the call then rightly fails.
                    client.write(&partial, marker, !is_link_slow && fastrand::bool()).await?;
                    client.rename(&partial, &marker_in(first_name)).await?;
                }
                if let Some(lock) = &lock {
                    client.remove(lock).await?;
                }
                self.replace(client).await
            }
        }
    }

    /// Puts a marked folder at the first name in the place of the last checkpoint.
    async fn replace(&self, client: &Client) -> Result<()> {
        let is_marked = async |name| client.exists(&self.marker_at(name).unwrap_or_default()).await;
        if !is_marked(&self.first_name).await? {
            return Ok(());
        }
        if client.exists(&self.last_name).await? {
            client.remove_tree(&self.last_name).await?;
        }
        client.rename(&self.first_name, &self.last_name).await
    }
}

struct Job {
    world: Arc<World>,
    library: Library,
    machines: Vec<Rc<Machine>>,
    keep: usize,
    has_a_peer_crashed: Cell<bool>,
    /// The files of the last save, if it ended and no disk has lost anything since.
    newest: Cell<Option<Files>>,
}

impl Job {
    /// `None` if a daemon has died. A job ends then, and on nothing else.
    fn unless_killed<T>(&self, outcome: Option<Result<T>>) -> Option<T> {
        match outcome? {
            Ok(value) => Some(value),
            Err(_) if self.machines.iter().any(|machine| machine.is_dead()) => None,
            Err(error) => panic!("W5: the job fails: {error}"),
        }
    }

    async fn on_rank_zero(&self, step: impl AsyncFnOnce(Client) -> Result<()> + 'static) -> Option<()> {
        let outcome = self.unless_killed(self.machines[0].run(step).await);
        if outcome.is_none() && self.library == Library::Replacing {
            // On any disk, half of an `rm -r` can leave a marker behind.
            self.world.oracle.lock().waive("run/ck", |_| true);
        }
        outcome
    }

    async fn save(&self, step: usize, random: &mut Rng) -> Option<()> {
        let (first_name, last_name) = self.library.names(step);
        let shards = self.machines.iter().map(|_| content(random, SHARD_BYTES)).collect();
        let is_link_slow = self.machines[0].conditions.lock().bytes_per_second.is_some();
        let marker = content(random, 0);
        let save = Save { library: self.library, first_name, last_name, shards, marker, is_link_slow };
        if self.library == Library::Replacing {
            // An earlier run may have been killed between the removal and the rename.
            let earlier = save.clone();
            self.on_rank_zero(async move |client| earlier.replace(&client).await).await?;
        }
        save.announce(&self.world);
        let files = save.files_at(&save.last_name);
        self.newest.take();
        let rank = |machine: &Rc<Machine>| {
            let save = save.clone();
            let rank = machine.node;
            machine.run(async move |client| save.write_shard(&client, rank).await)
        };
        let barrier = join_all(self.machines.iter().map(rank)).await;
        barrier.into_iter().try_for_each(|outcome| self.unless_killed(outcome))?;
        self.on_rank_zero(async move |client| save.commit(&client).await).await?;
        self.newest.set(Some(files));
        self.rotate().await
    }

    async fn rotate(&self) -> Option<()> {
        let mut names =
            self.unless_killed(self.machines[0].run(async |client: Client| client.list("run").await).await)?;
        names.retain(|name| name.starts_with("step-"));
        names.sort();
        names.truncate(names.len().saturating_sub(self.keep));
        for name in names {
            let path = format!("run/{name}");
            let removed = path.clone();
            let outcome = self.machines[0].run(async move |client: Client| client.remove_tree(&removed).await).await;
            // The listing has missed a peer's shard. The next rotation gets it.
            let is_not_empty = matches!(outcome, Some(Err(VfsError::Write(WriteError::NotEmpty))));
            if is_not_empty && self.listing_may_miss_a_shard() {
                self.world.oracle.lock().waive(&path, |marker| marker.starts_with(&path));
                continue;
            }
            if self.unless_killed(outcome).is_none() {
                // On any disk, half of an `rm -r` can leave a marker behind.
                self.world.oracle.lock().waive(&path, |_| true);
                return None;
            }
            self.assert_removed(&path).await?;
        }
        Some(())
    }

    /// A peer sends one late if it has crashed, or is in a group. Store errors can look like an outage.
    fn listing_may_miss_a_shard(&self) -> bool {
        let first = &self.machines[0];
        let has_errors = self.machines.len() > 1 && first.conditions.lock().has_failures();
        first.flags.is_in_group || self.has_a_peer_crashed.get() || has_errors
    }

    async fn assert_removed(&self, path: &str) -> Option<()> {
        let asked = path.to_owned();
        let exists = self.machines[0].run(async move |client: Client| client.exists(&asked).await).await;
        assert!(!self.unless_killed(exists)?, "W5: {path} is back");
        Some(())
    }

    async fn restart_dead(&self, random: &mut Rng) {
        for machine in self.machines.iter().filter(|machine| machine.is_dead()) {
            let failures = [Failure::Crash, Failure::Crash, Failure::PowerCut, Failure::Loss];
            // In a group, what a node loses after `close` is for a person to sort out.
            let failure = if machine.flags.is_in_group { Failure::Crash } else { failures[random.usize(..4)] };
            machine.fail(failure, random);
            if machine.node != 0 {
                self.has_a_peer_crashed.set(true);
            }
            if failure != Failure::Crash {
                self.newest.take();
            }
            discard_stuck(&self.world, machine).await;
        }
    }
}

pub async fn save_and_rotate(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let library = LIBRARIES[random.usize(..LIBRARIES.len())];
    let is_slow = random.u8(..3) == 0;
    let has_crashes = random.bool();
    let nodes = if library.has_one_writer() || library == Library::Replacing { 1 } else { random.usize(1..=4) };
    let mut flags = Flags::default();
    if nodes > 1 {
        flags.negative_ttl = Duration::ZERO;
        flags.is_in_group = random.bool();
        if !flags.is_in_group && library != Library::DistributedCheckpoint {
            flags.close = Durability::Store;
        }
    }
    if is_slow || random.bool() {
        // Room for one shard, so that uploads queue by urgency as large ones do.
        flags.upload_memory_bytes = SHARD_BYTES as u64 + 50;
    }
    let start = |node| {
        let bytes_per_second = is_slow.then_some(SLOW_BYTES_PER_SECOND);
        Machine::start(world, node, flags, LinkConditions { bytes_per_second, ..LinkConditions::random(&mut random) })
    };
    let job = Job {
        world: world.clone(),
        library,
        machines: (0..nodes).map(start).collect(),
        keep: random.usize(1..=2),
        newest: Cell::default(),
        has_a_peer_crashed: Cell::new(false),
    };
    world.log(|| format!("{library:?} keeps {}", job.keep));
    let shows_progress = is_slow && !has_crashes && nodes == 1 && library != Library::DistributedCheckpoint;
    let mut saves = 0;
    for step in 0..if shows_progress { SAVES_TO_SHOW_PROGRESS } else { random.usize(3..8) } {
        if shows_progress && world.oracle.lock().checkpoints_arrived() >= ARRIVALS {
            break;
        }
        let Some(mut random) = world.next_step() else { continue };
        let victim = &job.machines[random.usize(..nodes)];
        match random.u8(..10) {
            0 | 1 if has_crashes => victim.die_after(Some(random.u32(..20))),
            2 if has_crashes => victim.kill(),
            3 if !shows_progress => victim.conditions.lock().down_until = Timestamp::now().plus(2 * SAVE_EVERY),
            _ => {}
        }
        job.restart_dead(&mut random).await;
        saves += usize::from(job.save(step, &mut random).await.is_some());
        sleep(if is_slow { SAVE_EVERY } else { SAVE_EVERY.mul_f64(random.f64()) }).await;
    }
    if shows_progress && saves == SAVES_TO_SHOW_PROGRESS {
        let arrived = world.oracle.lock().checkpoints_arrived();
        assert!(arrived >= ARRIVALS, "W3: only {arrived} of {saves} checkpoints arrived while the job ran");
    }
    for machine in &job.machines {
        machine.die_after(None);
    }
    job.restart_dead(&mut random).await;
    let shown = drain_and_compare(world, &job.machines).await;
    assert_stored(world, &shown);
    for (key, bytes) in job.newest.take().into_iter().flatten() {
        assert_eq!(shown.get(&key), Some(&Entry::File(bytes)), "lost: {key} of the last save");
    }
}
