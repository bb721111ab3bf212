//! `verify`, the scrub, the store's own checksums, and a file's digest.

use std::fs;
use std::io::Read;

use base64::Engine;

use super::flip_a_bit;
use crate::support::*;

on_both_paths!(a_files_blake3_is_an_extended_attribute);

fn hash_attribute(mount: &Mount, path: &str) -> rustix::io::Result<String> {
    let mut value = [0; 100];
    rustix::fs::getxattr(mount.path(path), "user.tierfs.blake3", &mut value)
        .map(|length| String::from_utf8_lossy(&value[..length]).into())
}

fn a_files_blake3_is_an_extended_attribute(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "--cache-size 12MiB --memory 128MiB");
    let sizes = [0, 1, MIB, MIB + 1, 5 * MIB + 7, 40 * MIB];
    sizes.iter().for_each(|&size| s3.put(&size.to_string(), bytes(1, size)));
    for size in sizes {
        assert_eq!(hash_attribute(&mount, &size.to_string()).unwrap(), blake3::hash(&bytes(1, size)).to_string());
    }
    mount.read("1");
    s3.take();
    hash_attribute(&mount, "1").unwrap();
    assert_eq!(s3.take_fetched_bytes(), 0);
    s3.hold_writes();
    mount.write("folder/staged", "new");
    assert_eq!(hash_attribute(&mount, "folder/staged").unwrap(), blake3::hash(b"new").to_string());
    assert_eq!(hash_attribute(&mount, "folder"), Err(rustix::io::Errno::NODATA));
    assert_eq!(mount.shell("cp -a mnt/1 copy; ls -l mnt >/dev/null").succeeds().err, "");
}

#[test]
fn verify_finds_damage_and_repairs_it_on_request() {
    let s3 = S3::new();
    let (_small, large) = (Dataset::put(&s3, "set", 150, KIB), bytes(1, 70 * MIB));
    s3.put("set/large", large.clone());
    s3.put("cold", "never read");
    let mount = Mount::new(&s3, "");
    mount.run("warm mnt/set").succeeds();
    s3.take();
    assert_eq!(mount.run("verify mnt --json").succeeds().json()["done_bytes"], 150 * KIB + 70 * MIB);
    let mut files = mount.cache_files();
    files.sort_by_key(|file| file.metadata().unwrap().len());
    flip_a_bit(&files[150], 66 * MIB as u64);
    assert_eq!(
        mount.run("verify mnt --json").exits(1, &["set/large", "1 of its 70", "--repair"]).json()["damaged_blocks"],
        1
    );
    assert_eq!(s3.take_fetched_bytes(), 0);
    assert!(mount.run("status mnt").succeeds().out.contains("1 block found, 0 disk errors"));
    fs::remove_file(&files[0]).unwrap();
    assert_eq!(mount.run("verify mnt --repair --json").exits(1, &["repaired"]).json()["repaired_files"], 2);
    assert_eq!(s3.take_fetched_bytes(), MIB + KIB);
    mount.run("verify mnt").succeeds();
    assert_eq!(mount.run("ledger mnt --kind repair --json").json().as_array().unwrap().len(), 2);
    mount.run("verify mnt/nothing").exits(1, &["no such file"]);
    s3.go_down();
    assert_same(&mount.read("set/large"), &large);
}

#[test]
fn verify_with_the_store_finds_a_copy_that_was_wrong_on_arrival() {
    let s3 = S3::embedded();
    ["wrong", "replaced", "fine"].iter().for_each(|key| s3.put(key, "right"));
    s3.contents().objects.get_mut("wrong").unwrap().body = "wrong".into();
    let mount = Mount::new(&s3, "");
    mount.run("warm mnt").succeeds();
    s3.put("wrong", "right");
    s3.put("replaced", "other");
    mount.run("verify mnt").succeeds();
    let ran = mount
        .run("verify mnt --store --repair")
        .exits(1, &["wrong: the cached copy differs", "replaced: cannot compare"]);
    assert!(!ran.err.contains("fine"));
    assert_eq!(mount.read("wrong"), b"right");
}

#[test]
fn a_repair_also_drops_the_damaged_pages_that_the_kernel_holds() {
    let s3 = S3::new();
    s3.put("file", "right");
    let mount = Mount::on(&s3, DataPath::Daemon, "");
    mount.run("warm mnt").succeeds();
    let open = fs::File::open(mount.path("file")).unwrap();
    flip_a_bit(&mount.cache_files()[0], 0);
    assert_eq!(std::io::read_to_string(open).unwrap(), "vight");
    mount.run("verify mnt --repair").exits(1, &["repaired"]);
    assert_eq!(mount.read("file"), b"right");
}

#[test]
fn the_scrub_mends_damage_that_no_reader_has_met() {
    let (s3, content) = (S3::new(), bytes(1, 3 * MIB));
    s3.put("file", content.clone());
    let mount = Mount::new(&s3, "--scrub-every 1s");
    mount.read("file");
    flip_a_bit(&mount.cache_files()[0], 5);
    eventually("it is mended", || mount.run("ledger mnt --kind repair --json").json()[0]["job"] == "scrub");
    assert_same(&fs::read(&mount.cache_files()[0]).unwrap(), &content);
}

#[test]
fn a_large_download_is_held_to_the_stores_crc_without_being_read_back() {
    let s3 = S3::embedded();
    let content = bytes(1, 100 * MIB + 5);
    let checksum = base64::prelude::BASE64_STANDARD.encode(crc_fast::crc32_iscsi(&content).to_be_bytes());
    let mut rotten = content.clone();
    rotten[70 * MIB] ^= 1;
    for (key, body) in [("sound", content.clone()), ("rotten", rotten)] {
        s3.put(key, body);
        s3.contents().objects.get_mut(key).unwrap().crc32c = Some(checksum.clone());
    }
    let mount = Mount::new(&s3, "");
    // Blocks that come before the checksum is known do have to be read back.
    let mut heads = std::collections::HashMap::new();
    s3.fail(move |seen| {
        if seen.verb == Verb::Head {
            heads.entry(seen.key.clone()).or_insert_with(std::time::Instant::now);
        }
        let is_early = heads.get(&seen.key).is_none_or(|at| at.elapsed().as_millis() < 500);
        (seen.verb == Verb::Get && is_early).then_some(Fault::Hold)
    });
    mount.run("warm mnt/sound").succeeds();
    mount.run("warm mnt/rotten").exits(1, &["CRC32C"]);
    assert!(mount.bytes_read_by_daemon() < 50 * MIB, "{}", mount.bytes_read_by_daemon());
    assert_same(&mount.read("sound"), &content);
    assert_eq!(errno(fs::read(mount.path("rotten"))), libc::EIO);
    assert_eq!(mount.status("rotten")["cached_bytes"], 0);
}

/// Gives the object `file` a wrong byte in its second block, and the checksum of the right ones, which it returns.
fn put_rotten(s3: &S3) -> Vec<u8> {
    let content = bytes(1, 60 * MIB);
    let mut rotten = content.clone();
    rotten[MIB] ^= 1;
    s3.put("file", rotten);
    let checksum = base64::prelude::BASE64_STANDARD.encode(crc_fast::crc32_iscsi(&content).to_be_bytes());
    s3.contents().objects.get_mut("file").unwrap().crc32c = Some(checksum);
    content
}

#[test]
fn a_reader_learns_of_a_mismatch_that_a_job_has_found() {
    let s3 = S3::embedded();
    let content = put_rotten(&s3);
    let mount = Mount::new(&s3, "");
    let mut reader = fs::File::open(mount.path("file")).unwrap();
    reader.read_exact(&mut vec![0; 2 * MIB]).unwrap();
    mount.run("warm mnt/file").exits(1, &["CRC32C"]);
    // The damage was on the way, and the next download is sound.
    s3.contents().objects.get_mut("file").unwrap().body = content.clone().into();
    mount.run("warm mnt/file").succeeds();
    assert_eq!(errno(reader.read_to_end(&mut Vec::new())), libc::EIO);
    drop(reader);
    eventually("it is closed", || mount.counter("open_files") == 0);
    assert_same(&mount.read("file"), &content);
}

#[test]
fn an_object_is_not_complete_until_the_store_has_said_what_its_checksum_is() {
    let s3 = S3::embedded();
    put_rotten(&s3);
    let mount = Mount::new(&s3, "--store-timeout 1s");
    s3.fail(|seen| (seen.verb == Verb::Head).then_some(Fault::Error(503, "SlowDown")));
    assert_eq!(errno(fs::read(mount.path("file"))), libc::EIO);
    s3.heal();
    mount.run("warm mnt/file").exits(1, &["CRC32C"]);
}

#[test]
fn a_download_is_held_to_the_stores_own_checksum() {
    let s3 = S3::embedded();
    for (key, size, is_rotten) in [
        ("small", 2 * MIB + 1, false),
        ("large", 9 * MIB, false),
        ("small-rotten", 100, true),
        ("large-rotten", 9 * MIB, true),
    ] {
        let mut content = bytes(1, size);
        let checksum = base64::prelude::BASE64_STANDARD.encode(crc_fast::crc32_iscsi(&content).to_be_bytes());
        content[50] ^= u8::from(is_rotten);
        s3.put(key, content);
        s3.contents().objects.get_mut(key).unwrap().crc32c = Some(checksum);
    }
    let mount = Mount::new(&s3, "");
    mount.run("warm mnt/small mnt/large").succeeds();
    assert_eq!(mount.counter("checksum_mismatches"), 0);
    assert_eq!(errno(fs::read(mount.path("small-rotten"))), libc::EIO);
    assert_eq!(errno(fs::read(mount.path("large-rotten"))), libc::EIO);
    mount.run("warm mnt/large-rotten").exits(1, &["CRC32C", "--store-checksums"]);
    assert_eq!(mount.status("large-rotten")["cached_bytes"], 0);
    assert!(mount.run("status mnt").out.contains("MISMATCH"));
    assert_eq!(Mount::new(&s3, "--store-checksums off").read("small-rotten").len(), 100);
}
