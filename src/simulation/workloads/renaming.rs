//! A program that renames a checkpoint's files and subfolders after it has written the marker.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::{assert_stored, drain_and_compare, pause};
use crate::paths;
use crate::simulation::client::Client;
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Failure, Flags, Machine};
use crate::simulation::model::objects_of;
use crate::simulation::oracle::Files;
use crate::simulation::world::{World, content};

const MARKER: &str = "ck/_SUCCESS";
/// With their lengths. The first can keep a batch busy, so that the others are renamed before theirs begins.
const FILES: [(&str, usize); 4] = [("earlier", 2000), ("ck/a/shard0", 300), ("ck/a/shard1", 300), (MARKER, 30)];

/// W2: the marker waits for each of its files, whatever that is called by now.
pub async fn renames_below_a_marker(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let bytes_per_second = [None, Some(100), Some(400)][random.usize(..3)];
    let conditions = LinkConditions { bytes_per_second, ..LinkConditions::random(&mut random) };
    let machine = Machine::start(world, 0, Flags::default(), conditions);
    let mut files = Files::new();
    for (path, length) in FILES {
        let bytes = content(&mut random, length);
        if path == MARKER {
            let shards = files.iter().filter(|(key, _)| paths::is_within(key, "ck"));
            world.oracle.lock().promise_under_any_name(MARKER, shards.map(|(_, bytes)| bytes.clone()).collect());
        }
        files.insert(path.to_owned(), bytes.clone());
        let written = machine.run(async move |client: Client| {
            client.mkdir_all(paths::split(path).0.trim_end_matches('/')).await?;
            client.write(path, &bytes, false).await
        });
        written.await.expect("the daemon is alive").expect("W5: a write fails");
        sleep(Duration::from_millis(random.u64(..1500))).await;
    }
    for step in 0..8 {
        let Some(mut random) = world.next_step() else { continue };
        let shards: Vec<&String> = files.keys().filter(|key| key.matches('/').count() == 2).collect();
        let shard = shards[random.usize(..shards.len())];
        let from = if random.bool() { shard } else { paths::split(shard).0.trim_end_matches('/') }.to_owned();
        let to = format!("{}name{step}", paths::split(&from).0);
        let old = from.clone();
        let new = to.clone();
        let renamed = machine.run(async move |client: Client| client.rename(&old, &new).await);
        match renamed.await.expect("the daemon is alive") {
            Ok(()) => files = files.into_iter().map(|(key, bytes)| (key_after(key, &from, &to), bytes)).collect(),
            // A folder's rename has to ask the store.
            Err(error) => assert!(machine.conditions.lock().has_failures(), "W5: a rename fails: {error}"),
        }
        pause(&mut random).await;
        if random.u8(..8) == 0 {
            machine.fail(Failure::Crash, &mut random);
        }
    }
    let shown = drain_and_compare(world, &[machine]).await;
    assert_stored(world, &shown);
    assert_eq!(objects_of(&shown), files, "lost: the mount differs from what was written");
}

fn key_after(key: String, from: &str, to: &str) -> String {
    if paths::is_within(&key, from) { key.replacen(from, to, 1) } else { key }
}
