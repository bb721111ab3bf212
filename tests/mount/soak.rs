//! Everything at once, for as long as `scripts/soak` asks: readers, checkpoints, warm-ups and eviction
//! on three peers, under store errors, stalls, a full disk and kills.

use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::RwLock;

use crate::support::*;

const CHECKPOINTS_KEPT: usize = 2;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn shard(step: usize) -> Vec<u8> {
    bytes(step as u64, [100, 200 * KIB, 9 * MIB][step % 3])
}

/// Resident bytes, descriptors, and bytes on the disk beyond the cached files.
fn footprint(node: &Mount) -> [usize; 3] {
    let status = node.glance();
    let others = files_below(&node.file("cache")).into_iter().filter(|file| !file.starts_with(node.file("cache/data")));
    [
        status["counters"]["resident_bytes"].as_u64().unwrap() as usize,
        fs::read_dir(format!("/proc/{}/fd", status["pid"])).unwrap().count(),
        others.filter_map(|file| file.metadata().ok()).map(|it| it.len() as usize).sum(),
    ]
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
    let (started, done, mut footprints) = (Instant::now(), [(); 5].map(|()| AtomicUsize::new(0)), Vec::new());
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
            let ran = [&writer, &on_full_disk][round % 2].run(&format!("{command} mnt/small/class{class}"));
            assert!(ran.code == 0 || command.starts_with("warm"), "{command}: {}", ran.err);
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
                    std::thread::sleep(Duration::from_millis([10, 20, 500, 500, 3000][worker]));
                }
            });
        }
        while started.elapsed() < length {
            let before = done[0].load(SeqCst);
            eventually("reads go on", || done[0].load(SeqCst) > before || started.elapsed() >= length);
            footprints.push(footprint(&writer));
            s3.take();
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    let most = |part: &[[usize; 3]]| [0, 1, 2].map(|figure| part.iter().map(|it| it[figure]).max().unwrap());
    let (early, late) = (most(&footprints[..footprints.len().div_ceil(2)]), most(&footprints[footprints.len() / 2..]));
    println!("rounds of reads, reads, checkpoints, commands and faults: {done:?}");
    println!("the most memory, descriptors and other disk: {early:?} in the first half, {late:?} in the second");
    assert!(late[0] < 256 * MIB && late[1] < early[1] + 200 && late[2] < early[2] + 64 * MIB);
    assert!(s3.keys().iter().filter(|key| key.ends_with("shard")).count() <= CHECKPOINTS_KEPT);
}
