//! The daemon is killed at random moments, over 500 times in all, under readers, a checkpoint loop and a workload that
//! is mirrored on a local disk. No call fails, no byte is wrong, and nothing grows.
//!
//! `TIERFS_TEST_KILLS` sets the number of kills in each test, and `TIERFS_TEST_SEED` chooses other moments and
//! operations. A seed does not fix how the workloads interleave.

mod checkpoints;
mod mirror;
mod process;
mod readers;

use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use anyhow::Context;
use fastrand::Rng;
use rustix::process::Signal;

use self::checkpoints::Checkpoints;
use self::mirror::Mirror;
use self::process::Process;
use self::readers::{Holder, Lister, Reader};
use crate::model::tree;
use crate::support::*;

const KILLS_IN_EACH_TEST: u64 = 84;
/// The supervisor gives up on a row of daemons that each served for under 100 ms, so most must get longer.
const LONGEST_LIFE_MICROS: u64 = 600_000;
/// After so many kills, a daemon lives until each workload has made a step. That finds a call that hangs.
const KILLS_BETWEEN_CHECKS: u64 = 10;

on_both_paths!(with_fsync_store, with_fsync_local, with_close_store);

fn with_fsync_store(path: DataPath) {
    kill_under_load(path, "--fsync store --metadata-ttl 1h", 1);
}

fn with_fsync_local(path: DataPath) {
    kill_under_load(path, "--fsync local --metadata-ttl 1s", 2);
}

fn with_close_store(path: DataPath) {
    kill_under_load(path, "--close store --prefetch on", 3);
}

/// What one process does while the daemon is being killed.
trait Workload {
    /// An error names the operation.
    fn step(&mut self, random: &mut Rng) -> anyhow::Result<()>;

    /// Closes what it holds between steps.
    fn close(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

fn workload_named(name: &str) -> Box<dyn Workload> {
    match name {
        "small-reader" => Box::new(Reader::new(readers::small_samples())),
        "large-reader" => Box::new(Reader::new(readers::large_samples())),
        "holder" => Box::new(Holder::new()),
        "lister" => Box::new(Lister::new()),
        "mirror" => Box::new(Mirror::new()),
        "checkpoints" => Box::new(Checkpoints::default()),
        _ => panic!("there is no workload {name}"),
    }
}

/// For a workload, which runs in the mount's home folder.
fn in_mount(path: &str) -> PathBuf {
    Path::new("mnt").join(path)
}

/// Dropping a file would hide the error.
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and nothing else owns it.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

struct Worker<'scope> {
    name: &'static str,
    steps: Arc<AtomicU64>,
    thread: ScopedJoinHandle<'scope, ()>,
}

/// Ends the workers even if the test fails. Those that wait for the mount return only when it is gone.
struct StopOnDrop<'a> {
    mount: &'a Mount,
    is_over: &'a AtomicBool,
}

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        if std::thread::panicking() {
            eprintln!("the test now kills the mount, so only the failures above this line count");
            self.mount.signal(Signal::KILL);
        }
    }
}

struct Killer<'a> {
    mount: &'a Mount,
    s3: &'a S3,
    seed: u64,
    random: Rng,
    kills: u64,
}

impl Killer<'_> {
    fn context(&self) -> String {
        format!("seed {}, after {} kills", self.seed, self.kills)
    }

    /// Runs the workloads until the daemon has been killed this often in all. Then all is closed and uploaded.
    fn run_until(&mut self, kills: u64, workloads: &mut [Process]) {
        let is_over = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let _stop = StopOnDrop { mount: self.mount, is_over };
            let mut workers = Vec::new();
            for workload in workloads {
                let name = workload.name;
                let seed = self.seed;
                let random = self.random.fork();
                let steps = Arc::new(AtomicU64::new(workload.steps));
                let counted = steps.clone();
                let thread = scope.spawn(move || {
                    if let Err(error) = work(workload, random, &counted, is_over) {
                        panic!("seed {seed}, {name}: {error:#}");
                    }
                });
                workers.push(Worker { name, steps, thread });
            }
            self.wait_for_a_step_of_each(&workers);
            while self.kills < kills {
                self.kill(&workers);
            }
            self.wait_for_a_step_of_each(&workers);
            is_over.store(true, SeqCst);
            for worker in workers {
                eventually(&format!("{} ends ({})", worker.name, self.context()), || worker.thread.is_finished());
                assert!(worker.thread.join().is_ok(), "{}: {} failed", self.context(), worker.name);
                println!("{}: {} has made {} steps", self.context(), worker.name, worker.steps.load(SeqCst));
            }
        });
        eventually(&format!("all is closed ({})", self.context()), || self.mount.counter("open_files") == 0);
        let ran = self.mount.run("sync mnt");
        assert_eq!(ran.code, 0, "{}: sync: {}", self.context(), ran.err);
        self.assert_nothing_is_set_aside();
    }

    fn kill(&mut self, workers: &[Worker]) {
        std::thread::sleep(Duration::from_micros(self.random.u64(..LONGEST_LIFE_MICROS)));
        self.mount.crash();
        self.kills += 1;
        self.assert_nothing_is_set_aside();
        self.assert_all_are_working(workers);
        if self.kills.is_multiple_of(KILLS_BETWEEN_CHECKS) {
            self.wait_for_a_step_of_each(workers);
            // The store would otherwise remember every request.
            self.s3.take();
        }
    }

    fn wait_for_a_step_of_each(&self, workers: &[Worker]) {
        let before: Vec<u64> = workers.iter().map(|worker| worker.steps.load(SeqCst)).collect();
        for (worker, before) in workers.iter().zip(before) {
            eventually(&format!("{} ends its step {before} ({})", worker.name, self.context()), || {
                self.assert_all_are_working(workers);
                worker.steps.load(SeqCst) > before
            });
        }
    }

    fn assert_all_are_working(&self, workers: &[Worker]) {
        for worker in workers {
            assert!(!worker.thread.is_finished(), "{}: {} failed", self.context(), worker.name);
        }
    }

    fn assert_nothing_is_set_aside(&self) {
        let set_aside = &self.mount.glance()["interrupted_uploads"];
        assert_eq!(*set_aside, 0, "{}: {}", self.context(), self.mount.run("uploads mnt").out);
    }
}

fn work(workload: &mut Process, mut random: Rng, steps: &AtomicU64, is_over: &AtomicBool) -> anyhow::Result<()> {
    while !is_over.load(SeqCst) {
        workload.step(&mut random).with_context(|| format!("step {}", workload.steps))?;
        steps.store(workload.steps, SeqCst);
    }
    workload.close().context("closing")
}

/// The figures that have grown by more than they vary. Each count may vary by less than the number of kills between
/// the two, so that one leak for each kill shows.
fn growth(early: &Footprint, late: &Footprint) -> Vec<&'static str> {
    let figures = [
        ("the daemon's memory", early.daemon_memory, late.daemon_memory, 48 * MIB),
        ("the supervisor's memory", early.supervisor_memory, late.supervisor_memory, MIB),
        ("the daemon's descriptors", early.daemon_descriptors, late.daemon_descriptors, 40),
        ("the supervisor's descriptors", early.supervisor_descriptors, late.supervisor_descriptors, 0),
        ("backing files", early.backing_files, late.backing_files, 8),
        ("the hand-over state", early.handover_bytes, late.handover_bytes, 256 * KIB),
        ("staged files", early.staged_files, late.staged_files, 0),
        ("other files", early.other_files, late.other_files, 30),
        ("other files' bytes", early.other_bytes, late.other_bytes, 16 * MIB),
    ];
    figures.into_iter().filter(|(_, early, late, slack)| *late > early + slack).map(|(name, ..)| name).collect()
}

/// Waits for what is freed in the background.
fn assert_no_growth(mount: &Mount, early: &Footprint, context: &str) {
    let started = Instant::now();
    let mut late = Footprint::of(mount);
    while !growth(early, &late).is_empty() && started.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(100));
        late = Footprint::of(mount);
    }
    println!("early: {early:?}\nlate: {late:?}");
    assert!(growth(early, &late).is_empty(), "{context}: these have grown: {:?}", growth(early, &late));
}

fn kill_under_load(path: DataPath, flags: &str, variant: u64) {
    let seed = setting("TIERFS_TEST_SEED", 0);
    let kills = setting("TIERFS_TEST_KILLS", KILLS_IN_EACH_TEST);
    let random = Rng::with_seed(seed * 100 + variant * 10 + u64::from(path == DataPath::Daemon));

    let s3 = Arc::new(S3::embedded());
    let samples = [readers::small_samples(), readers::large_samples()].concat();
    for (key, content) in &samples {
        s3.put(key, content.clone());
    }
    checkpoints::put_the_first(&s3);
    let observer = Observer::start(&s3, checkpoints::invariant());
    // The samples do not fit.
    let mut mount = Mount::on(&s3, path, &format!("--cache-size 32MiB --eviction lru {flags}"));

    let names = ["small-reader", "large-reader", "holder", "lister", "mirror", "checkpoints"];
    let mut workloads = names.map(|name| Process::start(&mount, name));
    let mut killer = Killer { mount: &mount, s3: &s3, seed, random, kills: 0 };
    killer.run_until(kills / 4, &mut workloads);
    // Each footprint is of a new daemon, since one that has worked keeps any number of connections to the store.
    mount.crash();
    let early = Footprint::of(&mount);
    killer.run_until(kills, &mut workloads);
    mount.crash();
    let context = killer.context();
    assert_no_growth(&mount, &early, &context);
    println!("{context}: checking the bucket");

    observer.assert_no_violation();
    let [.., saver] = &workloads;
    let reference = mount.file(mirror::REFERENCE);
    assert_objects(&s3, [samples, checkpoints::kept_after(saver.steps), mirror::objects_for(&reference)].concat());
    let expected = tree(&reference);
    assert_eq!(tree(&mount.path(mirror::FOLDER)), expected, "{context}");
    assert_eq!(tree(&Mount::new(&s3, "").path(mirror::FOLDER)), expected, "{context}: on a fresh mount");
    assert_eq!(mount.glance()["daemon_restarts"], kills + 2, "{context}: a daemon ended by itself");
    mount.unmount();
}
