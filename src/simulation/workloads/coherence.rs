//! Nodes of one cache group that take turns at the same names, with no fsync and no pause between them.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{MEETING_TAKES, assert_modes, assert_stored, drain_and_compare, pause, tree_of};
use crate::simulation::client::{Client, Entry, Tree};
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Flags, METADATA_TTL, Machine};
use crate::simulation::model::FileCall;
use crate::simulation::world::{World, content};

const STEPS: usize = 25;

/// G1: once a call has returned on one node, every node sees it. G2: of the nodes that make a name at once, one does.
pub async fn taking_turns(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    // An absence does not expire within a second either, so what a node sees at once, it has been told.
    let flags = Flags { is_in_group: true, negative_ttl: METADATA_TTL, ..Flags::default() };
    let nodes = random.usize(2..=4);
    let conditions = LinkConditions { longest_delay_millis: [2, 30][random.usize(..2)], ..LinkConditions::default() };
    let machines: Vec<_> = (0..nodes).map(|node| Machine::start(world, node, flags, conditions.clone())).collect();
    sleep(MEETING_TAKES).await;
    let mut tree = Tree::new();
    let mut modes = BTreeMap::new();
    for step in 0..STEPS {
        let Some(mut random) = world.next_step() else { continue };
        if random.u8(..10) == 0 {
            race(&machines, &mut tree, format!("raced-{step}"), &mut random).await;
            share_contents(world, &tree, nodes);
        } else {
            let call = FileCall::random(&mut random, &tree);
            let Some(after) = call.applied_to(&tree) else { continue };
            share_contents(world, &after, nodes);
            call.apply_to_modes(&mut modes, &after);
            let outcome = machines[random.usize(..nodes)].run(async move |client| call.perform(client).await).await;
            assert!(matches!(outcome, Some(Ok(()))), "G1: a call that a local disk would take fails: {outcome:?}");
            tree = after;
        }
        let reader = &machines[random.usize(..nodes)];
        match random.u8(..4) {
            // Reading a file has it uploaded, so most looks are at the names alone.
            0 => assert_eq!(tree_of(reader).await, tree, "G1: node {} reads something else", reader.node),
            1 | 2 => assert_names(reader, &tree).await,
            _ => assert_modes(reader, &modes).await,
        }
        pause(&mut random).await;
    }
    assert_eq!(drain_and_compare(world, &machines).await, tree, "lost: the mounts differ from what was done");
    assert_stored(world, &tree);
    assert_modes(&Machine::start(world, 98, Flags::default(), LinkConditions::default()), &modes).await;
}

/// A node hears of versions from its peers, which the oracle does not see. The tree checks what W1 would.
fn share_contents(world: &World, tree: &Tree, nodes: usize) {
    let mut oracle = world.oracle.lock();
    for entry in tree.values() {
        let (Entry::File(bytes) | Entry::Link(bytes)) = entry else { continue };
        (0..nodes).for_each(|node| oracle.record_content(node, bytes));
    }
}

async fn assert_names(reader: &Machine, tree: &Tree) {
    let folders = tree.iter().filter(|(_, entry)| **entry == Entry::Folder).map(|(path, _)| path.as_str());
    for folder in folders.chain([""]) {
        let asked = folder.to_owned();
        let listed = reader.run(async move |client: Client| client.list(&asked).await).await.unwrap();
        let mut listed =
            listed.unwrap_or_else(|error| panic!("G1: node {} cannot list {folder}: {error}", reader.node));
        listed.sort();
        let prefix = crate::paths::as_folder(folder);
        let names = tree.keys().map(|path| crate::paths::split(path)).filter(|(parent, _)| *parent == prefix);
        let names: Vec<&str> = names.map(|(_, name)| name).collect();
        assert_eq!(listed, names, "G1: node {} lists something else in {folder:?}", reader.node);
    }
}

async fn race(machines: &[Rc<Machine>], tree: &mut Tree, name: String, random: &mut Rng) {
    let makes_folder = random.bool();
    let entries: Vec<Entry> =
        machines.iter().map(|_| if makes_folder { Entry::Folder } else { Entry::Link(content(random, 0)) }).collect();
    let make = |(machine, entry): (&Rc<Machine>, &Entry)| {
        let call = match entry.clone() {
            Entry::Link(target) => FileCall::Symlink { path: name.clone(), target },
            _ => FileCall::Mkdir(name.clone()),
        };
        machine.run(async move |client| call.perform(client).await)
    };
    let outcomes = join_all(machines.iter().zip(&entries).map(make)).await;
    let mut winners = Vec::new();
    for (outcome, entry) in outcomes.into_iter().zip(entries) {
        match outcome.unwrap() {
            Ok(()) => winners.push(entry),
            Err(error) => assert!(error.is_name_taken(), "G2: a loser gets {error}"),
        }
    }
    assert_eq!(winners.len(), 1, "G2: that many have made {name}");
    tree.insert(name, winners.remove(0));
}
