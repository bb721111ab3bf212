//! When and in what order changes reach the store, and what happens when they cannot.

use std::fs::{self, File};
use std::io::Write;

use crate::support::*;

on_both_paths!(
    a_marker_and_a_delete_wait_for_earlier_shards,
    a_half_written_file_is_not_published,
    a_live_log_shows_a_true_prefix_on_another_mount,
    the_loser_of_a_conflict_is_told_and_keeps_its_bytes,
    writes_go_on_during_an_outage_and_drain_afterwards,
);

fn a_marker_and_a_delete_wait_for_earlier_shards(path: DataPath) {
    let s3 = S3::new();
    s3.put("old/shard", "old");
    let mount = Mount::on(&s3, path, "--marker DONE");
    s3.fail(|seen| (seen.key == "new/deep/shard").then_some(Fault::Hold));
    mount.write("new/deep/shard", "shard");
    ["new/.metadata", "new/DONE", "other/_SUCCESS"].iter().for_each(|marker| mount.write(marker, "marker"));
    fs::remove_file(mount.path("old/shard")).unwrap();
    mount.write("new/later", "later");
    eventually("what need not wait is there", || s3.get("new/later").is_some() && s3.get("other/_SUCCESS").is_some());
    assert_eq!(s3.keys(), ["new/later", "old/shard", "other/_SUCCESS"]);
    assert!(
        mount.run("uploads mnt").succeeds().out.contains("new/.metadata (6 B) is pending: it waits for new/deep/shard")
    );
    // This turns the two markers' order around while one waits for the other.
    mount.write("new/.metadata", "again");
    s3.heal();
    eventually("the rest follows by itself", || s3.get("new/DONE").is_some() && s3.get("old/shard").is_none());
}

fn a_half_written_file_is_not_published(path: DataPath) {
    let s3 = S3::new();
    s3.put("d/model", "good");
    s3.put("d/stale", "old");
    let mount = Mount::on(&s3, path, "");
    let mut file = File::create(mount.path("d/model")).unwrap();
    file.write_all(b"half").unwrap();
    drop(file.try_clone().unwrap());
    // Neither a duplicate's close nor an empty file that is opened again holds anything back.
    mount.write("d/out", "");
    let mut reopened = File::create(mount.path("d/out")).unwrap();
    reopened.write_all(b"running").unwrap();
    mount.write("d/_SUCCESS", "");
    fs::remove_file(mount.path("d/stale")).unwrap();
    eventually("later changes go ahead", || s3.get("d/_SUCCESS").is_some() && s3.get("d/stale").is_none());
    mount.run("sync mnt").exits(1, &["d/model (4 B) is open"]);
    s3.assert_has("d/model", "good");
    file.write_all(b" and half").unwrap();
    drop((file, reopened));
    mount.sync();
    s3.assert_has("d/model", "half and half");
}

#[test]
fn renaming_an_open_file_keeps_its_old_object_until_the_new_one_is_there() {
    let s3 = S3::new();
    s3.put("a", "old");
    let mount = Mount::new(&s3, "");
    let mut file = File::options().write(true).open(mount.path("a")).unwrap();
    file.write_all(b"new").unwrap();
    drop(file.try_clone().unwrap());
    fs::rename(mount.path("a"), mount.path("b")).unwrap();
    mount.run("sync mnt").exits(1, &["b (3 B) is open", "it waits for b"]);
    assert_eq!(s3.keys(), ["a"]);
    drop(file);
    mount.sync();
    assert_eq!(s3.keys(), ["b"]);
}

fn a_live_log_shows_a_true_prefix_on_another_mount(path: DataPath) {
    let s3 = S3::new();
    let (writer, reader) =
        (Mount::on(&s3, path, "--live-log-interval 200ms"), Mount::on(&s3, path, "--metadata-ttl 100ms"));
    let appended = File::options().create(true).append(true).open(writer.path("appended")).unwrap();
    let mut logs = [("appended", appended), ("train.log", File::create(writer.path("train.log")).unwrap())];
    let mut written = String::new();
    for step in 0..4 {
        written += &format!("step {step}\n");
        for (name, file) in &mut logs {
            writeln!(file, "step {step}").unwrap();
            eventually("the other mount sees it", || {
                let seen = fs::read_to_string(reader.path(name)).unwrap_or_default();
                assert!(written.starts_with(&seen), "{seen:?}");
                seen == written
            });
        }
        writer.shell("touch mnt/appended").succeeds();
    }
}

fn the_loser_of_a_conflict_is_told_and_keeps_its_bytes(path: DataPath) {
    for (size, resolution) in [(5, "discard"), (9 * MIB, "retry")] {
        let (s3, losing) = (S3::new(), bytes(1, size));
        s3.put("file", "original");
        let (winner, mut loser) = (Mount::on(&s3, path, ""), Mount::on(&s3, path, ""));
        let mut file = File::create(loser.path("file")).unwrap();
        file.write_all(&losing).unwrap();
        winner.write("file", "winner");
        winner.sync();
        assert_eq!(errno(file.sync_all()), libc::EIO);
        drop(file);
        loser.run("unmount mnt").exits(1, &["file", "in conflict", "still mounted"]);
        loser.run("unmount mnt --force").succeeds();
        loser.wait_for_exit();
        loser.start();
        s3.assert_has("file", "winner");
        assert_eq!(loser.glance()["conflicts"], 1);
        assert_same(&loser.read("file"), &losing);
        loser.run("uploads mnt save rescued").succeeds();
        assert_same(&fs::read(loser.file("rescued/file")).unwrap(), &losing);
        loser.run(&format!("uploads mnt/file {resolution}")).succeeds();
        let expected = if resolution == "retry" { &losing[..] } else { b"winner" };
        s3.assert_has("file", expected);
        assert_same(&loser.read("file"), expected);
        loser.sync();
    }
}

#[test]
fn two_mounts_can_take_turns_at_one_file() {
    let s3 = S3::new();
    let mounts = [Mount::new(&s3, "--negative-ttl 0s"), Mount::new(&s3, "--negative-ttl 0s")];
    for turn in 0..4 {
        mounts[turn % 2].write("latest", turn.to_string());
        mounts[turn % 2].sync();
        s3.assert_has("latest", turn.to_string());
    }
}

fn writes_go_on_during_an_outage_and_drain_afterwards(path: DataPath) {
    let s3 = S3::new();
    s3.put("runs/old", "old");
    let mut mount = Mount::on(&s3, path, "--store-timeout 1s --fsync local");
    assert!(mount.path("runs/old").exists());
    s3.go_down();
    mount.write("runs/1/shard", bytes(2, 9 * MIB));
    mount.write("runs/old", "overwritten");
    File::create(mount.path("runs/latest")).unwrap().sync_all().unwrap();
    assert_eq!(errno(fs::metadata(mount.path("runs/unknown"))), libc::EIO, "only a caller who creates may assume");
    mount.run("unmount mnt").exits(1, &["runs/1/shard", "503"]);
    assert!(mount.glance()["pending_upload_bytes"].as_u64().unwrap() > 9 << 20);
    mount.run("unmount mnt --force").exits(0, &["runs/1/shard"]);
    mount.wait_for_exit();
    s3.heal();
    mount.start();
    eventually("the next mount drains it", || s3.keys() == ["runs/1/shard", "runs/latest", "runs/old"]);
    s3.assert_has("runs/1/shard", bytes(2, 9 * MIB));
}

#[test]
fn a_denied_upload_fails_fsync_and_sync_and_keeps_the_bytes() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.key == "d/shard").then_some(Fault::Error(403, "AccessDenied")));
    mount.write("d/shard", "shard");
    assert_eq!(errno(File::create(mount.path("d/_SUCCESS")).unwrap().sync_all()), libc::EIO, "its dependency failed");
    mount.run("sync mnt").exits(1, &["d/shard", "access denied", "d/_SUCCESS"]);
    assert_eq!((mount.read("d/shard"), &mount.glance()["failed_uploads"]), (b"shard".to_vec(), &1.into()));
    let mut reopened = File::options().write(true).open(mount.path("d/shard")).unwrap();
    reopened.write_all(b"S").unwrap();
    s3.heal();
    mount.run("sync mnt").exits(1, &["d/shard"]);
    drop(reopened);
    mount.sync();
    assert_eq!(s3.keys(), ["d/_SUCCESS", "d/shard"]);
}

#[test]
fn a_file_deleted_and_made_again_stays() {
    let s3 = S3::new();
    s3.put("file", "old");
    let mount = Mount::new(&s3, "");
    for held in [Verb::Delete, Verb::Put] {
        s3.take();
        s3.hold_writes();
        if held == Verb::Delete {
            fs::remove_file(mount.path("file")).unwrap()
        } else {
            mount.write("file", "between")
        }
        eventually("the request is under way", || s3.count(held) == 1);
        let _ = fs::remove_file(mount.path("file"));
        mount.write("file", format!("{held:?}"));
        s3.heal();
        mount.sync();
        s3.assert_has("file", format!("{held:?}"));
    }
}

#[test]
fn a_file_renamed_while_uploading_arrives_under_its_new_name_only() {
    let (s3, data) = (S3::embedded(), bytes(3, 20 * MIB));
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.verb == Verb::Part).then_some(Fault::Hold));
    mount.write("first", &data);
    eventually("parts are under way", || s3.count(Verb::Part) > 0);
    fs::rename(mount.path("first"), mount.path("second")).unwrap();
    s3.heal();
    mount.sync();
    assert_eq!((s3.keys(), s3.contents().uploads.len()), (vec!["second".to_owned()], 0));
    s3.assert_has("second", data);
}

#[test]
fn a_stream_of_unannounced_length_stays_within_the_part_limit() {
    let (s3, data) = (S3::new(), bytes(8, 33 * MIB));
    let mount = Mount::of(&s3).variable("FAILPOINTS", "two-parts=return").started();
    Ran::of(mount.program("sh").args(["-c", "cat > mnt/stream"]), &data).succeeds();
    mount.sync();
    s3.assert_has("stream", data);
    assert_eq!(s3.count(Verb::Part), 2);
}

#[test]
fn close_can_wait_for_the_store() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "--close store");
    mount.write("file", "there");
    s3.assert_has("file", "there");
    mount.shell("echo again > mnt/file").succeeds();
    s3.assert_has("file", "again\n");
}

#[test]
fn a_write_whose_answer_was_lost_is_no_conflict_with_itself() {
    let s3 = S3::new();
    s3.put("from", "renamed");
    let mount = Mount::new(&s3, "");
    let mut unlucky = vec![Verb::Put, Verb::Complete, Verb::Copy];
    s3.fail(move |seen| unlucky.extract_if(.., |verb| *verb == seen.verb).next().map(|_| Fault::LoseAnswer));
    mount.write("small", "small");
    mount.write("large", bytes(4, 9 * MIB));
    fs::rename(mount.path("from"), mount.path("to")).unwrap();
    mount.sync();
    assert_eq!(s3.keys(), ["large", "small", "to"]);
    s3.assert_has("large", bytes(4, 9 * MIB));
}

#[test]
fn the_store_catches_bytes_damaged_on_the_way() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    // The first PUT is sent twice, to see whether its condition is enforced.
    mount.shell("echo > mnt/first; $TIERFS sync mnt").succeeds();
    s3.take();
    let mut unlucky = vec![Verb::Put, Verb::Part];
    s3.fail(move |seen| unlucky.extract_if(.., |verb| *verb == seen.verb).next().map(|_| Fault::FlipByte));
    mount.write("small", "small");
    mount.write("large", bytes(5, 9 * MIB));
    eventually("both are there", || mount.run("sync mnt").code == 0);
    s3.assert_has("small", "small");
    s3.assert_has("large", bytes(5, 9 * MIB));
    assert_eq!(s3.count(Verb::Put), 2);
}

#[test]
fn a_store_without_checksum_headers_or_conditional_writes_works() {
    let s3 = S3::new();
    s3.fail(|seen| {
        let is_modern = |name: &str| name.contains("checksum") || name.starts_with("if-");
        (seen.writes() && seen.headers.keys().any(|name| is_modern(name.as_str())))
            .then_some(Fault::Error(501, "NotImplemented"))
    });
    let mount = Mount::new(&s3, "");
    mount.write("large", bytes(6, 9 * MIB));
    let file = File::create(mount.path("contested")).unwrap();
    s3.put("contested", "theirs");
    drop(file);
    mount.run("sync mnt").exits(1, &["contested", "in conflict"]);
    s3.assert_has("large", bytes(6, 9 * MIB));
    s3.assert_has("contested", "theirs");
}

#[test]
fn an_upload_limit_holds_the_drain_back() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "--upload-limit 10kB/s");
    (0..20).for_each(|number| mount.write(&number.to_string(), bytes(7, 100 * KIB)));
    eventually("the first is there", || !s3.keys().is_empty());
    assert!(mount.glance()["pending_uploads"].as_u64().unwrap() > 10);
}
