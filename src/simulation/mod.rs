//! A deterministic simulation: several nodes' `Vfs` on one store in memory, with no kernel.
//!
//! One seed decides the workload, the settings, the order of tasks, the store's faults, crashes and
//! power cuts. `oracle` checks the bucket after every request, and the workloads check what the
//! mounts show. `docs/checkpoints.md` states the invariants, W1 to W7, and
//! `workloads/reading.rs` those of reads and the cache, R1 to R5.

mod bucket;
mod client;
mod kernel;
mod large_group;
mod link;
mod machine;
mod model;
mod network;
mod oracle;
mod volumes;
mod workloads;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use crate::clock::Timestamp;
use crate::runtime::simulated;
use client::Client;
use link::LinkConditions;
use machine::{Failure, Flags, Machine};
use workloads::Workload;
use world::World;

const TRACE_LINES_SHOWN: usize = 150;

struct Run {
    failure: Option<String>,
    /// How many steps the workload offered, whether or not they were left out.
    steps: usize,
    trace: Vec<String>,
}

fn run(workload: Workload, seed: u64, left_out: &BTreeSet<usize>, is_traced: bool) -> Run {
    let has_supervisors = matches!(
        workload,
        Workload::WritesThroughRestarts
            | Workload::RemovalsThroughRestarts
            | Workload::LockingThroughRestarts
            | Workload::LinkingThroughRestarts
    );
    let world = World::with_supervisors(seed, left_out.clone(), is_traced, has_supervisors);
    let failure = simulated::run(seed, workload.run(world.clone())).err();
    network::reset();
    Run { failure, steps: world.steps_offered(), trace: world.take_trace() }
}

/// The invariant that a failure names, such as `W2`.
fn kind_of(failure: &str) -> &str {
    failure.split(':').next().unwrap_or_default()
}

/// Leaves out every step that the failure does not need, and returns the trace of the rest.
fn shortened(workload: Workload, seed: u64, failure: &str) -> String {
    let mut left_out = BTreeSet::new();
    for step in (0..run(workload, seed, &left_out, false).steps).rev() {
        left_out.insert(step);
        if run(workload, seed, &left_out, false).failure.is_none_or(|other| kind_of(&other) != kind_of(failure)) {
            left_out.remove(&step);
        }
    }
    let Run { failure, trace, .. } = run(workload, seed, &left_out, true);
    let shown = &trace[trace.len().saturating_sub(TRACE_LINES_SHOWN)..];
    format!("{}\nseed {seed}: {}", shown.join("\n"), failure.unwrap_or_default())
}

fn check(seeds: Range<u64>) {
    check_workload(Workload::Writes, seeds);
}

fn check_workload(workload: Workload, seeds: Range<u64>) {
    let mut failures: BTreeMap<String, Vec<(u64, String)>> = BTreeMap::new();
    for seed in seeds.clone() {
        if let Some(failure) = run(workload, seed, &BTreeSet::new(), false).failure {
            failures.entry(kind_of(&failure).to_owned()).or_default().push((seed, failure));
        }
    }
    let Some((seed, failure)) = failures.values().flatten().min() else { return };
    println!("{}", shortened(workload, *seed, failure));
    for (kind, failed) in &failures {
        println!("{kind} fails for {} of the seeds {seeds:?}:", failed.len());
        for (seed, failure) in failed.iter().take(5) {
            println!("  seed {seed}: {failure:.300}");
        }
    }
    panic!("the simulation failed; `scripts/simulate {seed} 1` runs that seed again");
}

/// `scripts/simulate` sets `TIERFS_SEEDS`, as in `0..1000`.
fn chosen_seeds(default: Range<u64>) -> Range<u64> {
    let Ok(chosen) = std::env::var("TIERFS_SEEDS") else { return default };
    let (first, end) = chosen.split_once("..").expect("TIERFS_SEEDS looks like 0..1000");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_invariant_holds() {
    check(chosen_seeds(0..400));
}

#[test]
fn every_invariant_holds_on_unknown_stores() {
    check_workload(Workload::WritesToUnknownStore, chosen_seeds(0..300));
}

#[test]
fn every_invariant_holds_through_restarts() {
    check_workload(Workload::WritesThroughRestarts, chosen_seeds(0..300));
}

#[test]
fn every_invariant_holds_for_removals_through_restarts() {
    check_workload(Workload::RemovalsThroughRestarts, chosen_seeds(0..60));
}

#[test]
fn every_invariant_holds_for_links_through_restarts() {
    check_workload(Workload::LinkingThroughRestarts, chosen_seeds(0..60));
}

#[test]
fn every_invariant_holds_for_reads() {
    check_workload(Workload::Reads, chosen_seeds(0..60));
}

#[test]
fn every_invariant_holds_for_nodes_that_take_turns() {
    check_workload(Workload::TakingTurns, chosen_seeds(0..40));
}

#[test]
fn every_invariant_holds_while_nodes_are_lost() {
    check_workload(Workload::LosingNodes, chosen_seeds(0..30));
}

#[test]
fn every_invariant_holds_for_locks() {
    check_workload(Workload::Locking, chosen_seeds(0..12));
}

#[test]
fn every_invariant_holds_for_locks_through_restarts() {
    check_workload(Workload::LockingThroughRestarts, chosen_seeds(0..8));
}

/// In these seeds a node hears at once that a link has gone and that a file has taken its name.
#[test]
fn changes_to_one_name_that_arrive_together_leave_the_later_one() {
    for seed in [1232, 1445] {
        check_workload(Workload::TakingTurns, seed..seed + 1);
    }
}

/// In this seed each of two nodes moves one of a folder's last two files away.
#[test]
fn a_folder_that_two_nodes_have_emptied_stays() {
    check_workload(Workload::TakingTurns, 1527..1528);
}

/// In this seed a power cut takes back a folder's second rename before the store has seen the first.
#[test]
fn a_folder_that_recovery_brings_back_is_listed_and_whole() {
    check(95026..95027);
}

/// In this seed the power fails just after an `rm -r` that came to the marker late.
#[test]
fn a_power_cut_does_not_bring_back_the_marker_of_a_removed_checkpoint() {
    check(88224..88225);
}

/// In this seed a marker is removed and written anew, and the new one is discarded after a power cut.
#[test]
fn discarding_a_marker_does_not_bring_back_the_one_that_was_removed_before_it() {
    check(13444..13445);
}

/// In the last of these seeds, discarding the named file instead would be refused too.
#[test]
fn removing_the_file_that_a_refused_discard_names_leads_out() {
    for seed in [1172, 40929, 35745] {
        check(seed..seed + 1);
        let trace = run(Workload::Writes, seed, &BTreeSet::new(), true).trace;
        assert!(trace.iter().any(|line| line.contains("ChangeNeeded")), "seed {seed} has no refused discard");
    }
}

/// In this seed a marker is renamed over a link and on, and its source has changed.
#[test]
fn a_link_that_comes_back_does_not_keep_a_conflict_from_being_discarded() {
    check(48470..48471);
}

/// In this seed a file is stored under its newest name while it is still due under its first.
#[test]
fn the_cache_does_not_take_a_staged_file_that_another_upload_needs() {
    check(69624..69625);
}

/// In this seed a checkpoint is renamed away and back while it is staged, and another has its name meanwhile.
#[test]
fn discard_does_not_take_a_marker_that_has_come_back_for_a_new_save() {
    check(91895..91896);
}

/// In this seed a listing begins just before the store gets the only file of a folder that recovery has brought back.
#[test]
fn a_listing_does_not_remove_a_folder_whose_first_file_has_just_arrived() {
    check(65970..65971);
}

#[test]
fn a_removed_marker_is_not_shown_when_the_store_is_down_after_a_power_cut() {
    for seed in 0..30 {
        let world = World::new(seed, BTreeSet::new(), false);
        let outcome = simulated::run(seed, async move {
            let machine = Machine::start(&world, 0, Flags::default(), LinkConditions::default());
            let save_and_remove = async |client: Client| {
                client.write(".metadata", &"<step 1>".into(), true).await.unwrap();
                client.sync("").await;
                client.remove(".metadata").await.unwrap();
                client.sync("").await;
            };
            machine.run(save_and_remove).await.unwrap();
            machine.conditions.lock().down_until = Timestamp::now().plus(Duration::from_secs(3600));
            machine.fail(Failure::PowerCut, &mut world.random("power", 0));
            let exists = machine.run(async |client: Client| client.exists(".metadata").await).await.unwrap();
            assert!(!matches!(exists, Ok(true)), "W5: the marker is back");
        });
        assert_eq!(outcome, Ok(()), "seed {seed}");
    }
}

#[test]
fn a_marker_waits_for_a_file_that_was_closed_just_before_the_machine_stood_still() {
    for seed in 0..40 {
        let world = World::new(seed, BTreeSet::new(), false);
        let outcome = simulated::run(seed, async move {
            let slow = LinkConditions { bytes_per_second: Some(100), ..LinkConditions::default() };
            let machine = Machine::start(&world, 0, Flags::default(), slow);
            let shard = world::content(&mut world.random("shard", 0), 300);
            let mark = world::content(&mut world.random("marker", 0), 0);
            world.oracle.lock().promise("_SUCCESS", &mark, [("shard".to_owned(), shard.clone())].into());
            world.oracle.lock().record_content(0, &mark);
            let open_marker = async move |client: Client| {
                let marker = client.open("_SUCCESS", libc::O_WRONLY | libc::O_CREAT).await.unwrap();
                marker.append(&mark).await.unwrap();
                client.write("shard", &shard, false).await.unwrap();
                marker
            };
            let marker = machine.run(open_marker).await.unwrap();
            machine.set_frozen(true);
            let finishing = machine.run(async move |client: Client| {
                marker.close().await.unwrap();
                client.sync("").await
            });
            tokio::time::sleep(Duration::from_secs(10)).await;
            machine.set_frozen(false);
            assert!(finishing.await.unwrap().is_empty(), "W4: something is left");
        });
        assert_eq!(outcome, Ok(()), "seed {seed}");
    }
}

#[test]
fn a_lookup_that_overlaps_a_rename_does_not_bring_the_old_name_back() {
    let world = World::new(0, BTreeSet::new(), false);
    let outcome = simulated::run(0, async move {
        let machine = Machine::start(&world, 0, Flags::default(), LinkConditions::default());
        let rename_and_read = async |client: Client| {
            client.write("old", &"<saved>".into(), true).await.unwrap();
            // As the kernel does, this keeps the inode through the rename.
            let file = client.open("old", libc::O_RDONLY).await.unwrap();
            let rename = async { client.rename("old", "new").await.unwrap() };
            client.overlap_lookups(rename).await.unwrap();
            client.sync("").await;
            assert_eq!(file.read(0..100).await.unwrap(), "<saved>");
        };
        machine.run(rename_and_read).await.unwrap();
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn other_names_can_be_changed_while_the_rename_of_a_folder_waits_for_the_store() {
    let world = World::new(0, BTreeSet::new(), false);
    let outcome = simulated::run(0, async move {
        let machine = Machine::start(&world, 0, Flags::default(), LinkConditions::default());
        let save = async |client: Client| {
            client.mkdir("old").await.unwrap();
            client.write("old/file", &"<saved>".into(), true).await.unwrap();
            client.list("").await.unwrap();
        };
        machine.run(save).await.unwrap();
        machine.conditions.lock().down_until = Timestamp::now().plus(Duration::from_secs(10));
        let renaming = machine.run(async |client: Client| client.rename("old", "new").await.unwrap());
        tokio::time::sleep(Duration::from_millis(100)).await;
        let making = machine.run(async |client: Client| client.mkdir("other").await.unwrap());
        tokio::time::timeout(Duration::from_secs(5), making).await.expect("mkdir waits for the rename").unwrap();
        renaming.await.unwrap();
        let names = machine.run(async |client: Client| client.list("new").await.unwrap()).await.unwrap();
        assert_eq!(names, ["file"]);
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn a_seed_gives_the_same_trace_each_time() {
    let mut lines = 0;
    let writes = (0..25).map(|seed| (Workload::Writes, seed));
    let groups = [(Workload::TakingTurns, 0), (Workload::LosingNodes, 0), (Workload::Locking, 0)];
    for (workload, seed) in writes.chain((0..5).map(|seed| (Workload::Reads, seed))).chain(groups) {
        let [first, second] = [(); 2].map(|()| run(workload, seed, &BTreeSet::new(), true).trace);
        lines += first.len();
        let difference = first.iter().zip(&second).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "seed {seed}");
    }
    assert!(lines > 1000, "the seeds did next to nothing: {lines} lines");
}
