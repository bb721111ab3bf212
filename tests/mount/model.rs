//! Seeded random operations on a mount and on a local folder, which must never differ.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;

use crate::support::*;

on_both_paths!(reads_follow_outside_changes, writes_renames_and_remounts_match_a_local_disk);

#[derive(Debug, PartialEq)]
pub enum Seen {
    File(usize, blake3::Hash),
    Link(PathBuf),
    Folder,
}

pub fn tree(root: &Path) -> BTreeMap<PathBuf, Seen> {
    let (mut tree, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in names(&folder).iter().map(|name| folder.join(name)) {
            let metadata = path.symlink_metadata().unwrap();
            let seen = match (metadata.is_dir(), metadata.is_symlink()) {
                (true, _) => Seen::Folder,
                (_, true) => Seen::Link(path.read_link().unwrap()),
                _ => Seen::File(metadata.len() as usize, blake3::hash(&fs::read(&path).unwrap())),
            };
            folders.extend(metadata.is_dir().then(|| path.clone()));
            assert!(
                tree.insert(path.strip_prefix(root).unwrap().to_owned(), seen).is_none(),
                "{path:?} is listed twice"
            );
        }
    }
    tree
}

fn random_path(random: &mut Rng) -> String {
    let depth = [1, 1, 2, 2, 3][random.usize(..5)];
    (0..depth).map(|_| ["a", "a.b", "é", "latest"][random.usize(..4)]).collect::<Vec<_>>().join("/")
}

fn random_bytes(random: &mut Rng) -> Vec<u8> {
    let limit = [10, 10, 100 * KIB, 100 * KIB, 3 * MIB, 10 * MIB][random.usize(..6)];
    bytes(random.u64(..), random.usize(..limit))
}

/// What an operation returned, in a form that two filesystems can agree on.
pub fn outcome(result: io::Result<Vec<u8>>) -> Result<blake3::Hash, Option<i32>> {
    result.map(|bytes| blake3::hash(&bytes)).map_err(|error| error.raw_os_error())
}

fn look(random: &mut Rng, path: &Path) -> io::Result<Vec<u8>> {
    if random.bool() {
        let mut listed: Vec<_> =
            fs::read_dir(path)?.map(|entry| entry.map(|it| it.file_name())).collect::<Result<_, _>>()?;
        listed.sort();
        return Ok(format!("{listed:?}").into());
    }
    let (file, mut piece) = (File::open(path)?, vec![0; random.usize(1..2 * MIB)]);
    let length =
        file.read_at(&mut piece, random.u64(..=if file.metadata()?.is_file() { file.metadata()?.len() } else { 0 }))?;
    piece.truncate(length);
    Ok(piece)
}

fn reads_follow_outside_changes(path: DataPath) {
    for seed in 0..3 {
        let (s3, mut random) = (S3::new(), Rng::with_seed(seed));
        // Either nothing is trusted, or everything is until it is refreshed.
        let ttl = if seed == 0 { "0s" } else { "forever" };
        let mut mount =
            Mount::on(&s3, path, &format!("--cache-size 12MiB --prefetch on --metadata-ttl {ttl} --negative-ttl 0s"));
        let reference = mount.file("reference");
        fs::create_dir(&reference).unwrap();
        for step in 0..250 {
            let name = random_path(&mut random);
            let local = reference.join(&name);
            match random.u8(..20) {
                0..4 if !local.is_dir() && fs::create_dir_all(local.parent().unwrap()).is_ok() => {
                    let content = random_bytes(&mut random);
                    fs::write(&local, &content).unwrap();
                    s3.put(&name, content);
                }
                4..7 if local.is_file() => {
                    fs::remove_file(&local).unwrap();
                    // In a bucket, a folder goes with its last file.
                    local
                        .ancestors()
                        .skip(1)
                        .take_while(|folder| *folder != reference)
                        .for_each(|folder| drop(fs::remove_dir(folder)));
                    s3.delete(&name);
                }
                7 if step % 3 == 0 => mount.remount(),
                8 => assert_eq!(tree(&mount.path("")), tree(&reference), "seed {seed}, step {step}"),
                _ => {
                    let [actual, expected] =
                        [mount.path(&name), local].map(|path| outcome(look(&mut random.clone(), &path)));
                    assert_eq!(actual, expected, "seed {seed}, step {step}: {name}");
                    continue;
                }
            }
            if seed != 0 {
                mount.run("refresh mnt").succeeds();
            }
        }
    }
}

/// One random operation. `held` are files that stay open across steps.
pub fn change(random: &mut Rng, root: &Path, held: &mut Vec<File>) -> (String, io::Result<Vec<u8>>) {
    let (name, other, choice) = (random_path(random), random_path(random), random.u8(..20));
    let (path, content) = (root.join(&name), random_bytes(random));
    let mut options = File::options();
    options.read(true).write(true).create(true);
    let offset = random.u64(..2 * MIB as u64);
    let done = match choice {
        0..3 => fs::write(&path, content),
        3 => options.append(true).open(&path).and_then(|mut file| file.write_all(&content)),
        4 => options.open(&path).and_then(|file| file.write_all_at(&content, offset).and_then(|()| file.sync_all())),
        5 => options.open(&path).and_then(|file| file.set_len(offset)),
        6..9 => fs::create_dir(&path),
        9 => fs::remove_file(&path),
        10 => fs::remove_dir(&path),
        11..15 => fs::rename(&path, root.join(&other)),
        15 => symlink("/nowhere/at/all", &path),
        16 => options.open(&path).map(|file| held.push(file)),
        17 => held.pop().map_or(Ok(()), |file| file.write_all_at(&content, offset)),
        _ => return (format!("look at {name}"), look(random, &path)),
    };
    (format!("operation {choice} on {name} and {other}"), done.map(|()| Vec::new()))
}

fn writes_renames_and_remounts_match_a_local_disk(path: DataPath) {
    let seeds = std::env::var("TIERFS_TEST_SEEDS").map_or(3, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let (s3, mut random) = (S3::new(), Rng::with_seed(seed));
        let mut mount = Mount::on(
            &s3,
            path,
            &format!("--cache-size 12MiB --metadata-ttl {}", ["1h", "0s", "100ms"][seed as usize % 3]),
        );
        let (reference, mut held) = (mount.file("reference"), [Vec::new(), Vec::new()]);
        fs::create_dir(&reference).unwrap();
        for step in 0..300 {
            let context = format!("seed {seed}, step {step}");
            let step_seed = random.u64(..);
            let (what, expected) = change(&mut Rng::with_seed(step_seed), &reference, &mut held[0]);
            let (_, actual) = change(&mut Rng::with_seed(step_seed), &mount.path(""), &mut held[1]);
            assert_eq!(outcome(actual), outcome(expected), "{context}: {what}");
            let event = if step == 299 { 0 } else { random.u8(..60) };
            if event < 5 {
                held = Default::default();
                eventually("all is closed", || mount.counter("open_files") == 0);
            }
            match event {
                0 => {
                    mount.sync();
                    assert_eq!(tree(&Mount::new(&s3, "").path("")), tree(&reference), "{context}: on a fresh mount");
                }
                1 => mount.remount(),
                2 => {
                    mount.kill();
                    mount.start();
                }
                3 | 4 => mount.sync(),
                5..8 => {}
                _ => continue,
            }
            assert_eq!(tree(&mount.path("")), tree(&reference), "{context}: after event {event}");
        }
    }
}
