//! What earlier releases stored, which every later one must open. Never change a fixture: when a
//! format changes, add another folder to `tests/fixtures`.

mod pending;

use crate::support::*;

const FLAGS: &str = "--store-identity fixture --cache-size 10MiB";

fn store() -> S3 {
    let s3 = S3::embedded();
    s3.put("set/cached", "cached bytes");
    s3.put("set/large", vec![7; 2 * MIB + 1]);
    s3.put("doomed", "x");
    s3
}

#[test]
fn every_fixture_opens_whole() {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
    assert!(!names(fixtures).is_empty());
    // Those of pending work have another bucket, and their own test.
    for name in names(fixtures).into_iter().filter(|name| !name.ends_with("-pending")) {
        let s3 = store();
        let mut mount = Mount::of(&s3).flags(FLAGS);
        mount.shell(&format!("tar -xzf {fixtures}/{name}/cache.tar.gz --no-same-owner")).succeeds();
        mount.start();
        assert_eq!(
            [mount.read("set/cached"), mount.read("set/large")],
            [b"cached bytes".to_vec(), vec![7; 2 * MIB + 1]]
        );
        assert_eq!((s3.take_fetched_bytes(), mount.counter("pins")), (0, 1));
        // Unpacking changes a file's ctime, which after a reboot is a reason to ask before uploading it.
        assert_eq!(mount.read("pending"), b"not uploaded yet");
        mount.run("uploads mnt retry").succeeds();
        s3.assert_has("pending", "not uploaded yet");
        assert_eq!(s3.get("doomed"), None);
        assert_eq!(mount.run("ledger mnt --kind warm --json").json()[0]["job"], "fixture");
        mount.run(&format!("verify mnt/set --snapshot {fixtures}/{name}/snapshot")).succeeds();
    }
}

#[test]
fn a_migration_of_the_index_that_is_interrupted_goes_on_at_the_next_mount() {
    let s3 = store();
    let mut mount = Mount::of(&s3).flags(FLAGS).variable("FAILPOINTS", "index-migrating=return");
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1/cache.tar.gz");
    mount.shell(&format!("tar -xzf {fixture} --no-same-owner")).succeeds();
    // Each try dies after one of the two files. One that began again from the first would never get further.
    for _ in 0..2 {
        assert_ne!(mount.try_mount().code, 0);
    }
    mount.start();
    assert_eq!([mount.read("set/cached"), mount.read("set/large")], [b"cached bytes".to_vec(), vec![7; 2 * MIB + 1]]);
    assert_eq!((s3.take_fetched_bytes(), mount.counter("files_in_cache")), (0, 2));
    assert_eq!(mount.status("set")["pinned_bytes"], 12 + 2 * MIB + 1);
}

#[test]
#[ignore = "it writes a new fixture into target/"]
fn make_a_fixture() {
    let (s3, folder) = (store(), concat!(env!("CARGO_TARGET_TMPDIR"), "/fixture"));
    let mut mount = Mount::of(&s3)
        .flags(FLAGS)
        .flags("--fsync local --log-level error")
        .variable("FAILPOINTS", "rebooted=return(fixture)")
        .started();
    mount
        .shell(&format!(
            "mkdir -p {folder}; $TIERFS pin mnt/set --job fixture; $TIERFS snapshot mnt/set -o {folder}/snapshot"
        ))
        .succeeds();
    s3.hold_writes();
    mount
        .shell("printf 'not uploaded yet' >mnt/pending; sync mnt/pending; rm mnt/doomed; $TIERFS unmount mnt --force")
        .succeeds();
    mount.wait_for_exit();
    mount
        .shell(&format!(
            "tar -czf {folder}/cache.tar.gz --exclude=ballast --exclude=control.sock --exclude='LOG*' cache"
        ))
        .succeeds();
}
