//! A thousand seeded corruptions of the cache, and never a wrong byte.

use std::fs::{self, File};
use std::path::PathBuf;

use fastrand::Rng;

use crate::support::*;

const ROUNDS: u64 = 40;
const CORRUPTIONS_PER_ROUND: usize = 25;

fn objects(s3: &S3) -> Vec<(String, Vec<u8>)> {
    // Many share a size, so that a swap changes nothing but the bytes.
    let object = |index: usize| {
        (format!("set/{index}"), bytes(index as u64, [30 * KIB, 30 * KIB, 30 * KIB, 100, 2 * MIB + 5][index % 5]))
    };
    (0..40).map(object).inspect(|(key, content)| s3.put(key, content.clone())).collect()
}

fn corrupt(random: &mut Rng, files: &[PathBuf]) {
    let [file, other] = [(); 2].map(|()| &files[random.usize(..files.len())]);
    let length = file.metadata().unwrap().len();
    match random.u8(..6) {
        0 | 1 if length > 0 => super::flip_a_bit(file, random.u64(..length)),
        2 => File::options().write(true).open(file).unwrap().set_len(random.u64(..=length * 2)).unwrap(),
        3 if file != other => {
            rustix::fs::renameat_with(rustix::fs::CWD, file, rustix::fs::CWD, other, rustix::fs::RenameFlags::EXCHANGE)
                .unwrap()
        }
        4 => fs::write(file, fs::read(other).unwrap()).unwrap(),
        _ => fs::remove_file(file).unwrap(),
    }
}

fn read_all(mount: &Mount, objects: &[(String, Vec<u8>)], round: u64) {
    for (key, content) in objects {
        assert!(mount.read(key) == *content, "wrong bytes in {key}, round {round}");
        rustix::fs::fadvise(File::open(mount.path(key)).unwrap(), 0, None, rustix::fs::Advice::DontNeed).unwrap();
    }
}

#[test]
fn random_corruptions_between_mounts_serve_no_wrong_byte() {
    let s3 = S3::embedded();
    let (objects, mut mount, mut damaged) = (objects(&s3), Mount::new(&s3, ""), 0);
    for round in 0..=ROUNDS {
        read_all(&mount, &objects, round);
        damaged += mount.counter("damaged_blocks");
        mount.unmount();
        let mut random = Rng::with_seed(round);
        for step in 0..CORRUPTIONS_PER_ROUND {
            // Damage to the index often makes the whole cache start afresh, so it comes in some rounds only.
            corrupt(
                &mut random,
                &files_below(&mount.file(if round % 4 == 3 && step < 3 { "cache/index" } else { "cache/data" })),
            );
        }
        mount.set("TIERFS_PASSTHROUGH", ["auto", "off"][round as usize % 3 / 2]);
        mount.start();
    }
    assert!(damaged > 400, "only {damaged} blocks were found damaged");
}

#[test]
fn random_corruptions_while_mounted_serve_no_wrong_byte_with_verify_always() {
    let s3 = S3::embedded();
    // The least memory, so that few blocks are served from it.
    let (objects, mount) = (objects(&s3), Mount::new(&s3, "--verify always --memory 128MiB"));
    read_all(&mount, &objects, 0);
    for round in 0..ROUNDS {
        let (_held_open, mut random): (Vec<_>, _) = (
            objects.iter().step_by(3).map(|(key, _)| File::open(mount.path(key)).unwrap()).collect(),
            Rng::with_seed(round),
        );
        (0..CORRUPTIONS_PER_ROUND).for_each(|_| corrupt(&mut random, &mount.cache_files()));
        read_all(&mount, &objects, round);
        mount.run("verify mnt --repair");
        mount.run("warm mnt").succeeds();
    }
    assert!(mount.counter("damaged_blocks") > 400);
}
