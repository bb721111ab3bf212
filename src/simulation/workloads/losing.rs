//! A job that saves and rotates checkpoints in a cache group, while nodes are cut off, frozen, restarted and lost.
//! Their clocks differ, and no operator helps.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::group_faults::{Fault, LARGEST_SKEW_SECONDS};
use super::{MEETING_TAKES, discard_stuck, drain_and_compare, pause};
use crate::clock::Instant;
use crate::simulation::client::Client;
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Flags, Machine, PEER_GRACE};
use crate::simulation::oracle::Files;
use crate::simulation::world::{World, content};

const STEPS: usize = 6;
/// Far less than the grace.
const ARRIVES_WITHIN: Duration = Duration::from_secs(20);

struct Job {
    world: Arc<World>,
    machines: Vec<Rc<Machine>>,
    /// The first nodes write, and the others are idle.
    ranks: usize,
}

impl Job {
    /// Returns the checkpoint's files, if every rank has closed its own and the marker has been closed too.
    async fn save(&self, step: usize, random: &mut Rng) -> Option<Files> {
        let folder = format!("run/step-{step}");
        let mut shards = Files::new();
        let mut ranks = Vec::new();
        let lost_disks = self.machines[0].lost_disks();
        for machine in &self.machines[..self.ranks] {
            let own_folder = if step % 3 == 2 { format!("{folder}/rank{}", machine.node) } else { folder.clone() };
            let (path, bytes) = (format!("{own_folder}/shard{}", machine.node), content(random, 300));
            shards.insert(path.clone(), bytes.clone());
            (0..self.ranks).for_each(|node| self.world.oracle.lock().record_content(node, &bytes));
            ranks.push(machine.run(async move |client: Client| {
                client.mkdir_all(&own_folder).await?;
                client.write(&path, &bytes, false).await
            }));
        }
        let began = Instant::now();
        let barrier = join_all(ranks).await;
        // A job gives up on a rank long before the group does. A marker that came after that would be published.
        if !barrier.iter().all(|outcome| matches!(outcome, Some(Ok(())))) || began.elapsed() > PEER_GRACE / 2 {
            return None;
        }
        // The first rank does not outlive its machine.
        if self.machines[0].lost_disks() != lost_disks {
            return None;
        }
        let (marker, bytes) = (format!("{folder}/.metadata"), content(random, 0));
        let mut files = shards.clone();
        files.insert(marker.clone(), bytes.clone());
        self.world.oracle.lock().promise(&marker, &bytes, shards);
        self.world.oracle.lock().add_checkpoint(files.clone());
        let marked = self.machines[0].run(async move |client: Client| client.write(&marker, &bytes, false).await);
        marked.await?.ok().map(|()| files)
    }

    /// Removes the checkpoint before the one that has just been saved. The marker goes first, as it does in a careful
    /// library, since a node that is lost can make any later call fail.
    async fn rotate(&self, step: usize) {
        let Some(old) = step.checked_sub(1).map(|old| format!("run/step-{old}")) else { return };
        let remove = async move |client: Client| {
            client.remove(&format!("{old}/.metadata")).await?;
            client.remove_tree(&old).await
        };
        self.machines[0].run(remove).await;
    }

    async fn save_and_rotate(&self, step: usize, random: &mut Rng) -> Option<Files> {
        let began = Instant::now();
        let files = self.save(step, random).await?;
        if began.elapsed() < PEER_GRACE / 2 {
            self.rotate(step).await;
        }
        Some(files)
    }

    /// Whether a fault leaves every rank, and most of the group, in touch.
    fn spares_the_job(&self, fault: &Fault) -> bool {
        let lost = match fault {
            Fault::Partition(side) => side.clone(),
            Fault::Freeze(node) | Fault::Kill(node) | Fault::Loss(node) => vec![*node],
            Fault::OneWayCut(..) => return false,
        };
        lost.iter().all(|node| *node >= self.ranks) && 2 * lost.len() <= self.machines.len()
    }

    async fn assert_arrives(&self, files: Option<Files>) {
        let files = files.expect("G3: a save fails although only idle nodes are lost");
        let deadline = Instant::now() + ARRIVES_WITHIN;
        let is_stored = |(key, bytes): (&String, &bytes::Bytes)| self.world.bucket.lock().bytes(key) == Some(bytes);
        while !files.iter().all(is_stored) {
            assert!(Instant::now() < deadline, "G3: a checkpoint waits for a node that has written nothing");
            sleep(Duration::from_millis(500)).await;
        }
    }
}

/// W2 and W3 hold whatever is lost, and W4 with no operator. G3: nodes that write nothing hold nothing up.
pub async fn losing_nodes(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let nodes = random.usize(2..=5);
    let start = |node| {
        // A shard takes up to 3 s, so that a fault finds some unsent.
        let conditions = LinkConditions { bytes_per_second: Some(random.u64(100..2000)), ..LinkConditions::default() };
        let clock_ahead_seconds = random.i64(-LARGEST_SKEW_SECONDS..=LARGEST_SKEW_SECONDS);
        Machine::start(world, node, Flags { is_in_group: true, clock_ahead_seconds, ..Flags::default() }, conditions)
    };
    let machines: Vec<_> = (0..nodes).map(start).collect();
    let job = Job { world: world.clone(), machines, ranks: random.usize(1..=nodes) };
    world.log(|| format!("{} ranks", job.ranks));
    sleep(MEETING_TAKES).await;

    let mut is_unharmed = true;
    for step in 0..STEPS {
        let Some(mut random) = world.next_step() else { continue };
        if step == 0 || random.u8(..4) == 0 {
            job.save_and_rotate(step, &mut random).await;
            pause(&mut random).await;
            continue;
        }
        let fault = Fault::random(nodes, &mut random);
        let begins_after = Duration::from_millis([0, random.u64(..60), random.u64(..3000)][random.usize(..3)]);
        let lasts = [Duration::from_millis(random.u64(..4000)), PEER_GRACE / 3, 2 * PEER_GRACE][random.usize(..3)];
        is_unharmed &= job.spares_the_job(&fault);
        let mut fault_random = random.fork();
        let saving = async {
            let files = job.save_and_rotate(step, &mut random).await;
            if is_unharmed {
                job.assert_arrives(files).await;
            }
        };
        let failing = async {
            sleep(begins_after).await;
            fault.begin(world, &job.machines);
            sleep(lasts).await;
            fault.end(world, &job.machines, &mut fault_random);
        };
        futures_util::join!(saving, failing);
        sleep(MEETING_TAKES).await;
    }

    // Whoever is still waited for is written off by then.
    sleep(PEER_GRACE + MEETING_TAKES).await;
    for machine in &job.machines {
        discard_stuck(world, machine).await;
    }
    drain_and_compare(world, &job.machines).await;
}
