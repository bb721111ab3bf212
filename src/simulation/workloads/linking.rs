//! Nodes that know nothing of each other, and commit to one table as Lance and Delta do.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::{drain_and_compare, pause};
use crate::simulation::client::Client;
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Flags, Machine};
use crate::simulation::world::{World, content};
use crate::store::Support;
use crate::vfs::Result;

const VERSIONS: usize = 5;

fn data_path(version: usize, node: usize) -> String {
    format!("table/data/{version}-{node}")
}

async fn commit(client: &Client, version: usize, node: usize, manifest: &Bytes) -> Result<()> {
    let temporary = format!("table/log/{version}-{node}.tmp");
    client.mkdir_all("table/data").await?;
    client.mkdir_all("table/log").await?;
    client.write(&data_path(version, node), manifest, false).await?;
    client.write(&temporary, manifest, false).await?;
    let linked = client.link(&temporary, &format!("table/log/{version}")).await;
    client.remove(&temporary).await.and(linked)
}

/// L1: of the nodes that link one name, one succeeds, even if their bytes are equal. L2: when it does, the bucket has
/// its bytes there, and the data that it has closed before.
pub async fn racing_commits(world: &Arc<World>) {
    world.bucket.lock().dialect.on_puts = Support::Enforced;
    let mut random = world.random("settings", 0);
    let start = |node| Machine::start(world, node, Flags::default(), LinkConditions::random(&mut random));
    let machines: Vec<_> = (0..3).map(start).collect();
    for version in 0..VERSIONS {
        let Some(mut random) = world.next_step() else { continue };
        let shared = random.bool().then(|| content(&mut random, 10));
        let race = |machine: &Rc<Machine>| {
            let node = machine.node;
            let manifest = shared.clone().unwrap_or_else(|| content(&mut random, 10));
            let world = world.clone();
            machine.run(async move |client: Client| {
                commit(&client, version, node, &manifest).await?;
                let bucket = world.bucket.lock();
                for key in [format!("table/log/{version}"), data_path(version, node)] {
                    assert_eq!(bucket.bytes(&key), Some(&manifest), "L2: node {node} has committed without {key}");
                }
                Result::Ok(())
            })
        };
        let outcomes = join_all(machines.iter().map(race)).await;
        let errors: Vec<_> =
            outcomes.into_iter().filter_map(|outcome| outcome.expect("it has a supervisor").err()).collect();
        assert!(errors.len() + 1 >= machines.len(), "L1: several nodes have committed version {version}");
        let has_winner = errors.len() < machines.len();
        assert!(has_winner || errors.iter().any(|error| !error.is_name_taken()), "L1: nobody has committed {version}");
        pause(&mut random).await;
    }
    drain_and_compare(world, &machines).await;
}
