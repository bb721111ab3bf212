//! Stored checkpoints are renamed, replaced and removed while the store refuses or fails writes, and an
//! operator discards what is stuck. That must ruin no checkpoint which nobody removed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tokio::time::sleep;

use super::{assert_stored, drain_and_compare, pause, pending, stored_objects, sync};
use crate::clock::Timestamp;
use crate::paths::is_within;
use crate::simulation::client::{Client, Entry};
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Failure, Flags, Machine};
use crate::simulation::oracle::Files;
use crate::simulation::world::{World, content};
use crate::vfs::Result;
use crate::write::{Action, Pending};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const LONGEST_OUTAGE_SECONDS: u64 = 10;
const MARKER: &str = ".metadata";
/// In the order in which they are saved.
const FILES: [&str; 3] = ["shard0", "inner/shard1", MARKER];

#[derive(Clone)]
struct Checkpoint([Bytes; FILES.len()]);

impl Checkpoint {
    fn files_at(&self, name: &str) -> Files {
        FILES.iter().zip(&self.0).map(|(file, bytes)| (format!("{name}/{file}"), bytes.clone())).collect()
    }

    fn marker(&self) -> &Bytes {
        &self.0[FILES.len() - 1]
    }

    async fn save(&self, client: &Client, name: &str) -> Result<()> {
        client.mkdir_all(&format!("{name}/inner")).await?;
        for (file, bytes) in FILES.iter().zip(&self.0) {
            client.write(&format!("{name}/{file}"), bytes, true).await?;
        }
        Ok(())
    }
}

struct Node {
    world: Arc<World>,
    machine: Rc<Machine>,
    /// Those that the store has had whole, and that no program has removed.
    kept: Vec<Checkpoint>,
}

impl Node {
    async fn run<T: 'static>(&self, program: impl AsyncFnOnce(Client) -> T + 'static) -> T {
        self.machine.run(program).await.expect("the daemon is alive")
    }

    async fn save(&mut self, name: &'static str, random: &mut Rng) {
        let checkpoint = Checkpoint(FILES.map(|_| content(random, 20)));
        for name in NAMES {
            let marker = format!("{name}/{MARKER}");
            self.world.oracle.lock().promise(&marker, checkpoint.marker(), checkpoint.files_at(name));
        }
        self.kept.push(checkpoint.clone());
        self.run(async move |client| checkpoint.save(&client, name).await).await.expect("the store is healthy");
    }

    /// Returns whether the name is free now.
    async fn remove(&mut self, name: &'static str) -> bool {
        let marker = format!("{name}/{MARKER}");
        let (marker, is_free) = self
            .run(async move |client| {
                let marker = client.read(&marker).await.ok();
                let _ = client.remove_tree(name).await;
                (marker, client.exists(name).await.is_ok_and(|exists| !exists))
            })
            .await;
        self.kept.retain(|checkpoint| marker != Some(Entry::File(checkpoint.marker().clone())));
        is_free
    }

    async fn discard(&self, tree: &'static str) {
        let is_plain_file = |change: &Pending| change.action == Action::Upload && NAMES.contains(&change.path.as_str());
        let drops_plain_file =
            pending(&self.machine).await.iter().any(|change| is_plain_file(change) && is_within(&change.path, tree));
        let outcome = self.run(async move |client| client.discard(tree).await).await;
        self.world.log(|| format!("discard {tree:?}: {outcome:?}"));
        // No store can take back a request, so a discarded file may still arrive and clash with a folder.
        if drops_plain_file {
            sleep(Duration::from_secs(2 * LONGEST_OUTAGE_SECONDS)).await;
        }
    }

    fn break_the_store(&self, random: &mut Rng) {
        let name = NAMES[random.usize(..NAMES.len())];
        let mut conditions = self.machine.conditions.lock();
        conditions.denied = match random.u8(..5) {
            0 => Some(String::new()),
            1 => Some(name.into()),
            2 | 3 => Some(format!("{name}/{}", FILES[random.usize(..FILES.len())])),
            _ => None,
        };
        if conditions.denied.is_none() {
            conditions.down_until = Timestamp::now().plus(Duration::from_secs(random.u64(..LONGEST_OUTAGE_SECONDS)));
        }
        self.world.log(|| format!("{conditions:?}"));
    }

    /// With the store as it is, any call may fail.
    async fn step(&mut self, random: &mut Rng) {
        let [name, other] = [(); 2].map(|()| NAMES[random.usize(..NAMES.len())]);
        let bytes = content(random, 10);
        match random.u8(..22) {
            0..7 => drop(self.run(async move |client| client.rename(name, other).await).await),
            7..9 if name != other && self.remove(other).await => {
                drop(self.run(async move |client| client.rename(name, other).await).await);
            }
            9 if self.remove(name).await => {
                let reuse = random.u8(..3);
                let reuse = async move |client: Client| match reuse {
                    0 => client.symlink(name, &bytes).await,
                    1 => client.write(name, &bytes, false).await,
                    _ => {
                        client.mkdir(name).await?;
                        client.write(&format!("{name}/notes"), &bytes, false).await
                    }
                };
                drop(self.run(reuse).await);
            }
            10 | 11 => self.break_the_store(random),
            12 => self.machine.fail(Failure::Crash, random),
            13..19 => {
                if random.bool() {
                    sync(&self.machine).await;
                }
                self.discard(if random.bool() { "" } else { name }).await;
            }
            19.. => {
                // With the same bytes, so that the checkpoint stays whole.
                let shard = format!("{name}/{}", FILES[random.usize(..FILES.len() - 1)]);
                let rewrite = async move |client: Client| match client.read(&shard).await? {
                    Entry::File(bytes) => client.write(&shard, &bytes, false).await,
                    _ => Ok(()),
                };
                drop(self.run(rewrite).await);
            }
            _ => {}
        }
    }
}

pub async fn stuck_renames(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let longest_delay_millis = LinkConditions::random(&mut random).longest_delay_millis;
    let conditions = LinkConditions { longest_delay_millis, ..LinkConditions::default() };
    let machine = Machine::start(world, 0, Flags::default(), conditions);
    let mut node = Node { world: world.clone(), machine, kept: Vec::new() };
    for name in &NAMES[..2] {
        node.save(name, &mut random).await;
    }
    // Otherwise the latest files are still staged.
    if random.bool() {
        sync(&node.machine).await;
    }
    node.break_the_store(&mut random);
    for mut random in (0..12).filter_map(|_| world.next_step()) {
        node.step(&mut random).await;
        pause(&mut random).await;
    }
    let shown = drain_and_compare(world, &[node.machine]).await;
    assert_stored(world, &shown);
    let stored = stored_objects(world);
    for checkpoint in node.kept {
        let is_whole_at =
            |name: &&str| checkpoint.files_at(name).iter().all(|(key, bytes)| stored.get(key) == Some(bytes));
        assert!(NAMES.iter().any(is_whole_at), "lost: the checkpoint of {:?} is nowhere whole", checkpoint.marker());
    }
}
