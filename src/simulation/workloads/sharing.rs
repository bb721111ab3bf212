//! Several writers of one bucket, who know nothing of each other.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;

use super::{drain_and_compare, pause, pending, sync, wait_until_drained};
use crate::simulation::client::{Client, Entry, Tree};
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Failure, Flags, Machine};
use crate::simulation::model::FileCall;
use crate::simulation::world::{World, brief, content};
use crate::store::Metadata;
use crate::vfs::Result;
use crate::write::{UploadStatus, WriteError};

fn machines(world: &Arc<World>) -> Vec<Rc<Machine>> {
    let mut random = world.random("settings", 0);
    let start = |node| Machine::start(world, node, Flags::default(), LinkConditions::random(&mut random));
    (0..world.random("nodes", 0).usize(2..=3)).map(start).collect()
}

/// W4: a refused discard names a file to remove first, and that must lead out.
async fn discard_conflicts(world: &World, machine: &Machine) {
    for stuck in pending(machine).await.into_iter().filter(|change| change.state.needs_a_person()) {
        let path = stuck.path.clone();
        let outcome = machine.run(async move |client: Client| client.discard(&path).await).await;
        world.log(|| format!("node {}: discard {} ({:?}): {outcome:?}", machine.node, stuck.path, stuck.reason));
        if let Some(Err(WriteError::ChangeNeeded { needed_by, .. })) = outcome {
            let outcome = machine.run(async move |client: Client| client.remove_tree(&needed_by).await).await;
            world.log(|| format!("node {}: the removal: {outcome:?}", machine.node));
        }
    }
}

/// W1: random operations on the same few names, from every node and from outside.
pub async fn rival_writers(world: &Arc<World>) {
    let machines = machines(world);
    let names = Tree::from([("a".into(), Entry::Folder), ("a/b".into(), Entry::File(Bytes::new()))]);
    let work = async |machine: &Rc<Machine>| {
        let steps: Vec<_> = (0..15).filter_map(|_| world.next_step()).collect();
        for mut random in steps {
            let operation = FileCall::random(&mut random, &names);
            match (random.u8(..30), operation) {
                (0, _) => machine.fail(Failure::Crash, &mut random),
                (1..12, FileCall::Write { path, bytes, .. }) => {
                    world.log(|| format!("outside   PUT {path} {}", brief(&bytes)));
                    let mut bucket = world.bucket.lock();
                    let object = bucket.new_object(bytes, Metadata::default(), None);
                    bucket.objects.insert(path, object);
                }
                // With rivals, any operation may fail.
                (_, operation) => drop(machine.run(async move |client| operation.perform(client).await).await),
            }
            pause(&mut random).await;
        }
    };
    join_all(machines.iter().map(work)).await;
    for machine in &machines {
        machine.heal();
        // Each round can uncover a conflict that was waiting behind another.
        for _ in 0..20 {
            if sync(machine).await.is_empty() {
                break;
            }
            discard_conflicts(world, machine).await;
        }
    }
    drain_and_compare(world, &machines).await;
}

/// As `huggingface_hub` fills its cache.
async fn download(client: &Client, name: &str, blob: &Bytes) -> Result<()> {
    for folder in [".locks", "blobs", "snapshots/main"] {
        client.mkdir_all(folder).await?;
    }
    client.write(&format!(".locks/{name}.lock"), &Bytes::new(), false).await?;
    let partial = format!("blobs/{name}.incomplete");
    let whole = format!("blobs/{name}");
    if !client.exists(&whole).await? {
        client.write(&partial, blob, false).await?;
        pause(&mut fastrand::Rng::new()).await;
        client.rename(&partial, &whole).await?;
    }
    client.symlink(&format!("snapshots/main/{name}"), &format!("<{whole}>").into()).await
}

/// W6: every node writes the same bytes under the same names.
pub async fn equal_writers(world: &Arc<World>) {
    let machines = machines(world);
    let blobs: Vec<Bytes> =
        (0..4).filter_map(|_| world.next_step()).map(|mut random| content(&mut random, 30)).collect();
    let work = async |machine: &Rc<Machine>| {
        let mut random = world.random("pauses", machine.node);
        for (index, blob) in blobs.iter().cloned().enumerate() {
            pause(&mut random).await;
            // It fails where another node has made the link first.
            machine.run(async move |client| drop(download(&client, &index.to_string(), &blob).await)).await;
        }
        machine.heal();
        let left = sync(machine).await;
        assert!(
            left.iter().all(|change| change.state != UploadStatus::Conflict),
            "W6: node {} has {left:?}",
            machine.node
        );
    };
    join_all(machines.iter().map(work)).await;
    let shown = drain_and_compare(world, &machines).await;
    for (index, blob) in blobs.into_iter().enumerate() {
        assert_eq!(shown.get(&format!("blobs/{index}")), Some(&Entry::File(blob)), "lost: blob {index}");
    }
}

/// W7: the store denies one user's writes. Another user of the node is not held up.
pub async fn one_stuck_user(world: &Arc<World>) {
    let conditions =
        LinkConditions { denied: Some("stuck/".into()), ..LinkConditions::random(&mut world.random("link", 0)) };
    // With the lower limit, the stuck user fills the backlog.
    let max_changes = if world.random("limit", 0).bool() { 16 } else { 1000 };
    let machine = Machine::start(world, 0, Flags { max_changes, ..Flags::default() }, conditions);
    let mut trees = [Tree::new(), Tree::new()];
    for mut random in (0..30).filter_map(|_| world.next_step()) {
        let user = random.usize(..2);
        let home = ["stuck", "free"][user];
        let operation = FileCall::random(&mut random, &trees[user]);
        let Some(after) = operation.applied_to(&trees[user]) else { continue };
        trees[user] = after;
        let outcome = machine.run(async move |client: Client| {
            let client = client.as_user(user as u32);
            client.mkdir_all(home).await?;
            operation.within(home).perform(client).await
        });
        let outcome = outcome.await.expect("the daemon is alive");
        assert!(outcome.is_ok() || home == "stuck", "W7: the other user gets {outcome:?}");
        pause(&mut random).await;
    }
    wait_until_drained(&machine, "free", "W7").await;
    world.log(|| "the denial ends".into());
    assert!(pending(&machine).await.iter().all(|change| !change.state.needs_a_person()), "W4: a denial needs a person");
    let shown = drain_and_compare(world, &[machine]).await;
    let of_free_user = shown.into_iter().filter_map(|(path, entry)| Some((path.strip_prefix("free/")?.into(), entry)));
    assert_eq!(of_free_user.collect::<Tree>(), trees[1], "W7: the other user's files differ from a local disk");
}
