//! A program that saves checkpoints, and removes each with a slow `rm -r` that comes to the marker last.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::drain_and_compare;
use crate::simulation::client::Client;
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Flags, Machine};
use crate::simulation::oracle::Files;
use crate::simulation::world::{World, content};

/// Well within the time that tierfs gives an `rm -r` to go on.
const BETWEEN_UNLINKS: Duration = Duration::from_millis(400);
/// Longer than that time.
const SLOW_TAKE_OVER: Duration = Duration::from_millis(1500);
/// Longer than the most that it gives a whole `rm -r`.
const LATE_RESTART: Duration = Duration::from_secs(15);

/// W2: no marker is in the bucket without its shards, whether or not they had been sent when their removal began.
pub async fn marker_last(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let bytes_per_second = [None, Some(100)][random.usize(..2)];
    let restart_delay = if random.bool() { LATE_RESTART } else { Duration::ZERO };
    let flags = Flags { restart_delay, take_over_lasts: random.bool().then_some(SLOW_TAKE_OVER), ..Flags::default() };
    let machine = Machine::start(world, 0, flags, LinkConditions { bytes_per_second, ..LinkConditions::default() });
    for step in 0..8 {
        let Some(random) = world.next_step() else { continue };
        let world = world.clone();
        let program = async move |client: Client| save_and_remove(&world, &client, &format!("ck{step}"), random).await;
        machine.run(program).await.expect("the mount is alive");
    }
    assert!(drain_and_compare(world, &[machine]).await.is_empty(), "W5: something that was removed is left");
}

async fn save_and_remove(world: &World, client: &Client, folder: &str, mut random: Rng) {
    let shards: Files = (0..2).map(|rank| (format!("{folder}/shard{rank}"), content(&mut random, 300))).collect();
    let marker = format!("{folder}/_SUCCESS");
    let marker_bytes = content(&mut random, 30);
    world.oracle.lock().promise(&marker, &marker_bytes, shards.clone());
    let files: Vec<_> = shards.into_iter().chain([(marker, marker_bytes)]).collect();

    client.mkdir(folder).await.expect("W5: a mkdir fails");
    for (path, bytes) in &files {
        client.write(path, bytes, false).await.expect("W5: a write fails");
    }
    sleep(Duration::from_millis(random.u64(..3000))).await;
    for (path, _) in &files {
        client.remove(path).await.expect("W5: an unlink fails");
        sleep(BETWEEN_UNLINKS).await;
    }
    client.remove(folder).await.expect("W5: an rmdir fails");
}
