//! Everything at once, for as long as `scripts/soak` asks: readers, checkpoints, warm-ups and eviction
//! on three peers, under store errors, stalls, a full disk, kills of a node, and crashes and restarts of a daemon.

use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::{Mutex, RwLock};

use crate::support::*;

const CHECKPOINTS_KEPT: usize = 2;

fn shard(step: usize) -> Vec<u8> {
    bytes(step as u64, [100, 200 * KIB, 9 * MIB][step % 3])
}

/// Resident bytes, descriptors, and bytes on the disk beyond the cached files.
fn footprint(node: &Mount) -> [usize; 3] {
    let footprint = Footprint::of(node);
    [
        footprint.daemon_memory + footprint.supervisor_memory + footprint.handover_bytes,
        footprint.daemon_descriptors + footprint.supervisor_descriptors + footprint.backing_files,
        footprint.other_bytes,
    ]
}

fn replace_daemon(node: &Mount, by_crash: bool) {
    if by_crash {
        node.crash();
    } else {
        let old = node.daemon_pid();
        node.run("restart mnt").succeeds();
        assert_ne!(node.daemon_pid(), old);
    }
}

fn save_and_rotate(node: &Mount, step: usize) {
    let folder = node.path(&format!("run/{step}"));
    fs::create_dir_all(&folder).unwrap();
    File::create(folder.join("shard.tmp")).unwrap().write_all(&shard(step)).unwrap();
    fs::rename(folder.join("shard.tmp"), folder.join("shard")).unwrap();
    fs::write(folder.join("_SUCCESS"), "").unwrap();
    step.checked_sub(CHECKPOINTS_KEPT).inspect(|old| fs::remove_dir_all(node.path(&format!("run/{old}"))).unwrap());
    eventually("the checkpoint is in the store", || node.run("sync mnt").code == 0);
}

#[test]
fn random_faults_leave_every_byte_right_and_nothing_growing() {
    let (seed, length) = (setting("TIERFS_SOAK_SEED", 1), Duration::from_secs(setting("TIERFS_SOAK_SECONDS", 15)));
    println!("seed {seed}");
    let (s3, disk) = (S3::embedded(), SmallDisk::new(96));
    let datasets = [Dataset::put(&s3, "small", 400, 60 * KIB), Dataset::put(&s3, "large", 4, 10 * MIB)];
    let (cluster, flags) = (
        Cluster::new(&s3, 3),
        "--cache-size 18MiB --memory 256MiB --prefetch on --metadata-ttl 3s --peer-timeout 750ms",
    );
    let (writer, on_full_disk) = (
        cluster.node(0).flags(flags).started(),
        cluster
            .node(1)
            .flags(flags)
            .flags("--read-only --passthrough off")
            .variable("TIERFS_CACHE_DIR", disk.path("cache"))
            .started(),
    );
    let victim = RwLock::new(cluster.node(2).flags(flags).started());
    let mut faults = Rng::with_seed(seed);
    s3.fail(move |seen| match (faults.u16(..1000), seen.verb) {
        (0..20, _) => Some(Fault::Error(503, "SlowDown")),
        (20..30, Verb::Get) => Some(Fault::Cut),
        (30..32, Verb::Get) => Some(Fault::Stall),
        (32..50, _) if seen.writes() => Some(Fault::LoseAnswer),
        _ => None,
    });
    let (started, done, mut footprints) = (Instant::now(), [(); 6].map(|()| AtomicUsize::new(0)), Vec::new());
    // Held while a daemon is replaced, and by what needs one daemon from its start to its end.
    let same_daemon = Mutex::new(());
    let read = |node: &Mount, random: &mut Rng| {
        let dataset = &datasets[usize::from(random.u8(..50) == 0)];
        dataset.read(node, random.usize(..dataset.files));
    };
    let work = |worker: usize, random: &mut Rng, round: usize| match worker {
        0 => read([&writer, &on_full_disk][round % 2], random),
        1 => read(&victim.read(), random),
        2 => {
            save_and_rotate(&writer, round);
            s3.assert_has(&format!("run/{round}/shard"), shard(round));
        }
        3 => {
            let (command, class) = (["warm", "warm --group", "evict", "verify"][random.usize(..4)], random.usize(..10));
            let node = [&writer, &on_full_disk][round % 2];
            let daemon_pid = || {
                let _guard = same_daemon.lock();
                node.daemon_pid()
            };
            let asked = daemon_pid();
            let ran = node.run(&format!("{command} mnt/small/class{class}"));
            // A job may end with the daemon that runs it.
            assert!(ran.code == 0 || command.starts_with("warm") || daemon_pid() != asked, "{command}: {}", ran.err);
        }
        4 => {
            let _guard = same_daemon.lock();
            // Six rounds give each node both kinds.
            let by_crash = round.is_multiple_of(2);
            match round % 3 {
                0 => replace_daemon(&writer, by_crash),
                1 => replace_daemon(&victim.read(), by_crash),
                _ => replace_daemon(&on_full_disk, by_crash),
            }
        }
        _ if random.bool() => {
            let mut victim = victim.write();
            victim.kill();

            victim.start();
        }
        _ if fs::remove_file(disk.path("filler")).is_err() => {
            drop(fs::write(disk.path("filler"), vec![1; 96 * MIB]).unwrap_err())
        }
        _ => {}
    };
    std::thread::scope(|scope| {
        for (worker, done) in done.iter().enumerate() {
            let (work, mut random) = (&work, Rng::with_seed(seed * 10 + worker as u64));
            scope.spawn(move || {
                while started.elapsed() < length {
                    work(worker, &mut random, done.load(SeqCst));
                    done.fetch_add(1, SeqCst);
                    // These pace the load; nothing depends on them.
                    std::thread::sleep(Duration::from_millis([10, 20, 500, 500, 1500, 3000][worker]));
                }
            });
        }
        while started.elapsed() < length {
            let before = done[0].load(SeqCst);
            eventually("reads go on", || done[0].load(SeqCst) > before || started.elapsed() >= length);
            let guard = same_daemon.lock();
            footprints.push(footprint(&writer));
            drop(guard);
            s3.take();
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    let most = |part: &[[usize; 3]]| [0, 1, 2].map(|figure| part.iter().map(|it| it[figure]).max().unwrap());
    let (early, late) = (most(&footprints[..footprints.len().div_ceil(2)]), most(&footprints[footprints.len() / 2..]));
    println!("rounds of reads, reads, checkpoints, commands, restarts and faults: {done:?}");
    println!("the most memory, descriptors and other disk: {early:?} in the first half, {late:?} in the second");
    assert!(late[0] < 256 * MIB && late[1] < early[1] + 200 && late[2] < early[2] + 64 * MIB);
    assert!(s3.keys().iter().filter(|key| key.ends_with("shard")).count() <= CHECKPOINTS_KEPT);
}
