//! Nodes of one cache group that each write files and markers into the same folders.

use std::sync::Arc;

use super::{assert_stored, drain_and_compare, pause};
use crate::simulation::client::Client;
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Flags, Machine};
use crate::simulation::model::objects_of;
use crate::simulation::oracle::Files;
use crate::simulation::world::{World, content};

const FOLDERS: [&str; 3] = ["run", "run/ck", "run/ck/inner"];
/// Each node has a name of its own, so that none conflicts with another.
const MARKERS: [&str; 3] = [".metadata", "_SUCCESS", "trainer_state.json"];

/// W2 and W4: a marker waits for the earlier files of every node, and yet no two wait for each other.
pub async fn marking_peers(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let flags = Flags { is_in_group: true, ..Flags::default() };
    let nodes = random.usize(2..=MARKERS.len());
    let start = |node| Machine::start(world, node, flags, LinkConditions::random(&mut random));
    let machines: Vec<_> = (0..nodes).map(start).collect();
    let mut shards = Files::new();
    let mut markers = Files::new();
    for step in 0..12 {
        let Some(mut random) = world.next_step() else { continue };
        let machine = &machines[random.usize(..nodes)];
        let folder = FOLDERS[random.usize(..FOLDERS.len())];
        let bytes = content(&mut random, 30);
        let is_marker = random.bool();
        let path = match is_marker {
            true => format!("{folder}/{}", MARKERS[machine.node]),
            false => format!("{folder}/shard{step}"),
        };
        if is_marker {
            let mut marked = shards.clone();
            marked.retain(|shard, _| crate::paths::is_within(shard, folder));
            world.oracle.lock().promise(&path, &bytes, marked);
            markers.insert(path.clone(), bytes.clone());
        } else {
            shards.insert(path.clone(), bytes.clone());
        }
        let outcome = machine.run(async move |client: Client| {
            client.mkdir_all(folder).await?;
            client.write(&path, &bytes, false).await
        });
        let outcome = outcome.await.expect("the daemon is alive");
        assert!(outcome.is_ok(), "W5: a write fails: {outcome:?}");
        pause(&mut random).await;
    }
    let shown = drain_and_compare(world, &machines).await;
    assert_stored(world, &shown);
    let written: Files = shards.into_iter().chain(markers).collect();
    assert_eq!(objects_of(&shown), written, "lost: the mounts differ from what was written");
}
