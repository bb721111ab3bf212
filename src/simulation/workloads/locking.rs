//! Programs on every node of a cache group that compete for file locks, while nodes are cut off, frozen and lost.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

use super::MEETING_TAKES;
use super::group_faults::{Fault, LARGEST_SKEW_SECONDS};
use crate::group::wire::{FileLock, LockFamily};
use crate::simulation::client::Client;
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Flags, Machine, PEER_GRACE};
use crate::simulation::world::World;
use crate::vfs::{LockError, VfsError};

const FILES: [&str; 2] = ["first.lock", "second.lock"];
const FAULTS: usize = 2;
const PROGRAMS_PER_NODE: usize = 2;
/// Longer than a lease. A split that outlasts the grace leaves two groups, which do not share their locks.
const LONG_FAULT: Duration = Duration::from_secs(PEER_GRACE.as_secs() * 2 / 3);
const GRANTED_WITHIN: Duration = Duration::from_secs(40);

/// One program's time with one lock.
struct Turn {
    node: usize,
    path: &'static str,
    lock: FileLock,
}

/// What the programs have been told. Turns are known by their numbers.
#[derive(Default)]
struct Turns {
    begun: u64,
    current: BTreeMap<u64, Turn>,
    overlaps: Vec<(u64, u64)>,
    /// Their programs have died with their nodes, or have been told that the lock was lost.
    lost: BTreeSet<u64>,
    /// The nodes whose locks the present fault may cost.
    exposed: BTreeSet<usize>,
}

impl Turns {
    fn begin(&mut self, turn: Turn) -> u64 {
        self.begun += 1;
        let conflicts = |other: &Turn| other.path == turn.path && other.lock.conflicts_with(&turn.lock);
        let rivals = self.current.iter().filter(|(_, other)| conflicts(other));
        self.overlaps.extend(rivals.map(|(number, _)| (*number, self.begun)));
        self.current.insert(self.begun, turn);
        self.lost.insert(self.begun);
        self.begun
    }

    fn end(&mut self, number: u64, is_kept: bool) {
        let Turn { node, .. } = self.current.remove(&number).unwrap();
        assert!(is_kept || self.exposed.contains(&node), "G5: node {node} has lost a lock through no fault of its own");
        if is_kept {
            self.lost.remove(&number);
        }
    }
}

fn random_lock(random: &mut Rng) -> FileLock {
    let is_exclusive = random.u8(..3) > 0;
    if random.bool() {
        return FileLock::whole_file(LockFamily::Flock, is_exclusive);
    }
    let first = random.u64(..3);
    FileLock { family: LockFamily::Fcntl, first, last: random.u64(first..3), is_exclusive }
}

async fn take_turn(client: &Client, node: usize, turns: &RefCell<Turns>, world: &World, random: &mut Rng) {
    let (path, lock) = (FILES[random.usize(..FILES.len())], random_lock(random));
    let Ok(file) = client.open(path, libc::O_RDONLY).await else { return };
    // A signal may end the wait at any point.
    let patience = Duration::from_millis([random.u64(..10), 30_000][random.usize(..4).min(1)]);
    match timeout(patience, file.lock(lock, random.bool())).await {
        Ok(Ok(())) => {}
        Ok(Err(VfsError::Lock(LockError::Taken | LockError::NoServer(_)))) | Err(_) => return,
        // The daemon has died before it answered, and the next one has lost that lock.
        Ok(Err(VfsError::Lock(LockError::Lost(_))))
            if world.has_supervisors && turns.borrow().exposed.contains(&node) =>
        {
            return;
        }
        Ok(Err(error)) => panic!("G4: a lock fails with {error}"),
    }
    let turn = turns.borrow_mut().begin(Turn { node, path, lock });
    world.log(|| format!("node {node}: turn {turn} has {lock:?} on {path}"));
    sleep(Duration::from_millis([random.u64(..20), random.u64(..3000), random.u64(..45_000)][random.usize(..3)])).await;
    let is_kept = file.check_locks().await.is_ok();
    world.log(|| format!("node {node}: turn {turn} ends, {}", if is_kept { "kept" } else { "lost" }));
    turns.borrow_mut().end(turn, is_kept);
    if random.bool() {
        let _ = file.unlock(lock).await;
    }
}

/// The nodes that a fault may keep from the lock server, or from electing one.
fn exposed_by(fault: &Fault, nodes: usize) -> Vec<usize> {
    let is_on_side = |side: &[usize], is_inside| (0..nodes).filter(|node| side.contains(node) == is_inside).collect();
    match fault {
        Fault::Partition(side) if 2 * side.len() != nodes => is_on_side(side, 2 * side.len() < nodes),
        Fault::Freeze(node) | Fault::Kill(node) | Fault::Loss(node) if nodes > 2 => vec![*node],
        _ => (0..nodes).collect(),
    }
}

/// G4: of two programs that have conflicting locks at once, one is told that it has lost its lock. G5: that happens
/// only to a node that is cut off from most of its group. G6: a lost node's locks end.
pub async fn competing_for_locks(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let nodes = random.usize(2..=5);
    let start = |node| {
        let clock_ahead_seconds = random.i64(-LARGEST_SKEW_SECONDS..=LARGEST_SKEW_SECONDS);
        let flags = Flags { is_in_group: true, clock_ahead_seconds, ..Flags::default() };
        Machine::start(world, node, flags, LinkConditions::default())
    };
    let machines: Vec<_> = (0..nodes).map(start).collect();
    sleep(MEETING_TAKES).await;
    for path in FILES {
        machines[0].run(async move |client: Client| client.write(path, &"".into(), true).await).await.unwrap().unwrap();
    }

    let turns = Rc::new(RefCell::new(Turns::default()));
    for _ in 0..FAULTS {
        let Some(mut random) = world.next_step() else { continue };
        let is_over = Rc::new(Cell::new(false));
        let program = |machine: &Rc<Machine>| {
            let (node, turns, is_over, world) = (machine.node, turns.clone(), is_over.clone(), world.clone());
            let mut random = random.fork();
            machine.run(async move |client: Client| {
                while !is_over.get() {
                    take_turn(&client, node, &turns, &world, &mut random).await;
                    sleep(Duration::from_millis(random.u64(..2000))).await;
                }
            })
        };
        let programs = join_all(machines.iter().cycle().take(nodes * PROGRAMS_PER_NODE).map(program));
        let failing = async {
            sleep(Duration::from_millis(random.u64(..8000))).await;
            let fault = Fault::random(nodes, &mut random);
            turns.borrow_mut().exposed = exposed_by(&fault, nodes).into_iter().collect();
            fault.begin(world, &machines);
            sleep(if random.bool() { LONG_FAULT } else { LONG_FAULT.mul_f64(random.f64()) }).await;
            fault.end(world, &machines, &mut random);
            sleep(MEETING_TAKES).await;
            is_over.set(true);
        };
        join(programs, failing).await;
        // Until a lost node is written off, it counts as one of the voters that are missing.
        sleep(PEER_GRACE / 2).await;
        let mut turns = turns.borrow_mut();
        turns.current.clear();
        for (earlier, later) in &turns.overlaps {
            let is_told = turns.lost.contains(earlier) || turns.lost.contains(later);
            assert!(is_told, "G4: turns {earlier} and {later} have had conflicting locks");
        }
    }
    for machine in &machines {
        let lock_all = machine.run(async |client: Client| {
            for family in [LockFamily::Flock, LockFamily::Fcntl] {
                let file = client.open(FILES[0], libc::O_RDONLY).await.unwrap();
                file.lock(FileLock::whole_file(family, true), true).await.unwrap();
            }
        });
        assert!(timeout(GRANTED_WITHIN, lock_all).await.is_ok(), "G6: node {} never gets a lock", machine.node);
    }
}
