//! What the programs do, and what every run ends with.

mod alone;
mod coherence;
mod discarding;
mod group_faults;
mod linking;
mod locking;
mod losing;
mod marking;
mod reading;
mod removing;
mod renaming;
mod sharing;
mod training;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::bucket::Dialect;
use super::client::{Client, Tree};
use super::link::LinkConditions;
use super::machine::{Flags, METADATA_TTL, Machine};
use super::model::objects_of;
use super::oracle::Files;
use super::world::World;
use crate::write::Pending;

const LONGEST_RUN: Duration = Duration::from_secs(3600);
const LONGEST_RUN_OF_READS: Duration = Duration::from_secs(24 * 3600);
/// Longer than the wait after a refusal.
const DRAINS_WITHIN_SECONDS: u32 = 90;
/// For the members of a group to find each other, at the start or after a fault.
const MEETING_TAKES: Duration = Duration::from_secs(5);

/// A seed gives one run of each.
#[derive(Clone, Copy)]
pub enum Workload {
    Writes,
    /// The same writes, to a store whose dialect tierfs has to find out.
    WritesToUnknownStore,
    /// The same writes, by programs that must not notice when their daemon is killed and replaced.
    WritesThroughRestarts,
    /// Checkpoints that are removed in the worst order, through restarts that may be slow.
    RemovalsThroughRestarts,
    Reads,
    /// Nodes in no group commit by `link`, while their daemons are killed and replaced.
    LinkingThroughRestarts,
    /// The nodes of a cache group use the same names.
    TakingTurns,
    /// A cache group loses nodes and links.
    LosingNodes,
    /// The same, while its programs compete for file locks.
    Locking,
    /// And while its daemons are killed and replaced.
    LockingThroughRestarts,
}

impl Workload {
    pub async fn run(self, world: Arc<World>) {
        match self {
            Self::Writes | Self::WritesThroughRestarts => run_writes(world).await,
            Self::WritesToUnknownStore => {
                world.bucket.lock().dialect = Dialect::of_unknown_store(&mut world.random("unknown store", 0));
                run_writes(world).await;
            }
            Self::RemovalsThroughRestarts => removing::marker_last(&world).await,
            Self::LinkingThroughRestarts => within_longest_run(linking::racing_commits(&world)).await,
            Self::TakingTurns => within_longest_run(coherence::taking_turns(&world)).await,
            Self::LosingNodes => within_longest_run(losing::losing_nodes(&world)).await,
            Self::Locking | Self::LockingThroughRestarts => {
                within_longest_run(locking::competing_for_locks(&world)).await
            }
            Self::Reads => {
                let reading = timeout(LONGEST_RUN_OF_READS, reading::read_under_pressure(&world));
                assert!(reading.await.is_ok(), "R3: something never returned");
            }
        }
    }
}

async fn run_writes(world: Arc<World>) {
    world.log(|| format!("{:?}, late releases: {}", world.bucket.lock().dialect, world.has_late_releases));
    let workload = async {
        match world.random("workload", 0).u8(..20) {
            _ if world.random("discarding", 0).u8(..8) == 0 => discarding::stuck_renames(&world).await,
            _ if world.random("renaming", 0).u8(..16) == 0 => renaming::renames_below_a_marker(&world).await,
            0..8 => alone::random_operations(&world).await,
            8..11 => sharing::rival_writers(&world).await,
            11 => sharing::equal_writers(&world).await,
            12 => sharing::one_stuck_user(&world).await,
            13 => marking::marking_peers(&world).await,
            _ => training::save_and_rotate(&world).await,
        }
    };
    within_longest_run(workload).await;
}

async fn within_longest_run(workload: impl Future<Output = ()>) {
    assert!(timeout(LONGEST_RUN, workload).await.is_ok(), "W4: something never returned");
}

/// Mostly none, and otherwise around the times that tierfs waits for.
async fn pause(random: &mut Rng) {
    let longest_millis = [0, 0, 0, 30, 700, 2500][random.usize(..6)];
    sleep(Duration::from_millis(random.u64(..=longest_millis))).await;
}

async fn pending(machine: &Machine) -> Vec<Pending> {
    machine.run(async |client: Client| client.pending().await).await.unwrap_or_default()
}

/// Does what an operator would about conflicts and interrupted files. Returns their paths.
async fn discard_stuck(world: &World, machine: &Machine) -> Vec<String> {
    let mut paths = Vec::new();
    for stuck in pending(machine).await.into_iter().filter(|change| change.state.needs_a_person()) {
        world.log(|| format!("node {}: discard {} ({:?})", machine.node, stuck.path, stuck.reason));
        paths.push(stuck.path);
    }
    for path in paths.clone() {
        machine.run(async move |client: Client| client.discard(&path).await).await;
    }
    paths
}

/// W4: with nobody asking for it, the backlog of `tree` goes.
async fn wait_until_drained(machine: &Machine, tree: &str, invariant: &str) {
    let mut left = Vec::new();
    for _ in 0..DRAINS_WITHIN_SECONDS {
        left = pending(machine).await;
        left.retain(|change| crate::paths::is_within(&change.path, tree));
        if left.is_empty() {
            return;
        }
        sleep(Duration::from_secs(1)).await;
    }
    panic!("{invariant}: node {} never sends {left:?}", machine.node);
}

async fn sync(machine: &Machine) -> Vec<Pending> {
    machine.run(async |client: Client| client.sync("").await).await.expect("the daemon is alive")
}

async fn tree_of(machine: &Machine) -> Tree {
    let tree = machine.run(async |client: Client| client.tree().await).await.expect("the daemon is alive");
    tree.unwrap_or_else(|error| panic!("W5: node {} cannot be read: {error}", machine.node))
}

fn stored_objects(world: &World) -> Files {
    let bucket = world.bucket.lock();
    let objects = bucket.objects.iter().filter(|(key, _)| !key.ends_with('/'));
    objects.map(|(key, object)| (key.clone(), object.bytes.clone())).collect()
}

/// W4 and W5: everything drains, and then every mount agrees with a fresh one. Returns what they show.
async fn drain_and_compare(world: &Arc<World>, machines: &[Rc<Machine>]) -> Tree {
    for machine in machines {
        machine.heal();
    }
    let goes_by_itself = world.random("ending", 0).bool();
    for machine in machines {
        if goes_by_itself {
            wait_until_drained(machine, "", "W4").await;
        }
        let left = sync(machine).await;
        assert!(left.is_empty(), "W4: node {} cannot send {left:?}", machine.node);
    }
    let fresh = tree_of(&Machine::start(world, 99, Flags::default(), LinkConditions::default())).await;
    if machines.len() > 1 {
        // A listing's age counts from its end, and one that a lookup began may not have ended yet.
        sleep(2 * METADATA_TTL).await;
    }
    for machine in machines {
        // A node that last found the store down serves expired listings until a request gets through.
        machine.run(async |client: Client| client.ping().await).await;
        assert_eq!(tree_of(machine).await, fresh, "W5: node {} differs from a fresh mount", machine.node);
        assert_staged_files(machine, 0).await;
    }
    fresh
}

/// An attempt that was cancelled lets go of its file only once the directory marker that it is writing has landed.
async fn assert_staged_files(machine: &Machine, expected: usize) {
    for _ in 0..DRAINS_WITHIN_SECONDS {
        if machine.staged_files() == expected || machine.is_dead() {
            return;
        }
        sleep(Duration::from_secs(1)).await;
    }
    panic!("leak: node {} keeps {} staged files", machine.node, machine.staged_files());
}

/// A1: a node shows the modes that programs have set, on whichever node.
async fn assert_modes(machine: &Machine, modes: &BTreeMap<String, u32>) {
    for (path, mode) in modes {
        let asked = path.clone();
        let stat = machine.run(async move |client: Client| client.stat(&asked).await).await.unwrap().unwrap();
        assert!(
            stat.permissions == *mode,
            "A1: node {} shows {path} as {:o}, not {mode:o}",
            machine.node,
            stat.permissions
        );
    }
}

/// Where every name has one writer, no key hides another, and the bucket holds exactly the tree.
fn assert_stored(world: &World, tree: &Tree) {
    assert_eq!(stored_objects(world), objects_of(tree), "W5: the bucket differs from the mount");
}
