//! Files whose last close reaches the daemon late. The kernel sends RELEASE in the background, after
//! `close` has returned, so on a busy machine the program's next calls overtake it.

use std::sync::Arc;
use std::time::Duration;

use super::*;

/// The first RELEASE is held up, for well under the second that tierfs waits for one.
fn mount_with_a_late_release(s3: &S3, path: DataPath) -> Mount {
    Mount::of(s3).path_is(path).variable("FAILPOINTS", "release=1*sleep(200)").started()
}

fn sync_leaves_no_closed_file_staged(path: DataPath) {
    // A file that was fsynced, and a log, can be sent while they count as open.
    for flags in ["conv=fsync", "conv=notrunc oflag=append"] {
        let s3 = S3::new();
        let mount = mount_with_a_late_release(&s3, path);
        mount.shell(&format!("echo whole | dd of=mnt/file {flags}")).succeeds();
        mount.sync();
        s3.assert_has("file", "whole\n");
        assert_eq!(files_below(&mount.file("cache/staging/files")).len(), 0, "{flags}");
    }
}

fn an_fsync_of_a_folder_covers_the_rename_of_a_closed_file(path: DataPath) {
    let s3 = S3::new();
    let mount = mount_with_a_late_release(&s3, path);
    mount.write("run/file.tmp", "whole");
    fs::rename(mount.path("run/file.tmp"), mount.path("run/file")).unwrap();
    File::open(mount.path("run")).unwrap().sync_all().unwrap();
    s3.assert_has("run/file", "whole");
}

fn replacing_a_checkpoint_always_leaves_a_whole_one(path: DataPath) {
    let s3 = Arc::new(S3::new());
    SHARDED.put(&s3, "ck", 1);
    let observer = Observer::start(&s3, |objects| SHARDED.check_resumable(objects));
    let mount = mount_with_a_late_release(&s3, path);

    // Each file is closed by another thread than opened it, so tierfs cannot tell that it is the last close.
    fs::create_dir(mount.path("ck.tmp")).unwrap();
    for (path, content) in SHARDED.files("ck.tmp", 2) {
        let mut file = File::create(mount.path(&path)).unwrap();
        std::thread::spawn(move || file.write_all(&content).unwrap()).join().unwrap();
    }
    fs::remove_dir_all(mount.path("ck")).unwrap();
    fs::rename(mount.path("ck.tmp"), mount.path("ck")).unwrap();
    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 2));
}

fn a_forced_unmount_puts_a_closed_file_on_the_disk(path: DataPath) {
    let s3 = S3::new();
    let mut mount = mount_with_a_late_release(&s3, path);
    refuse_writes(&s3);
    mount.write("model", "closed");
    let left = mount.run("unmount mnt --force --json").succeeds().json();
    mount.wait_for_exit();

    s3.heal();
    mount.set("FAILPOINTS", "rebooted=return(later)");
    mount.start();
    mount.sync();
    assert_objects(&s3, [("model", "closed")]);
    assert_ne!(left["uploads"][0]["state"], "open");
}

/// To the daemon this looks like any unmount, after which the kernel confirms no more closes.
fn an_aborted_and_detached_mount_does_not_take_an_old_close_for_the_last(path: DataPath) {
    let s3 = S3::new();
    s3.put("model", "good");
    let mut mount = Mount::on(&s3, path, "");
    let mut file = File::create(mount.path("model")).unwrap();
    file.write_all(b"half").unwrap();
    // The shell closes its copy of the descriptor as it starts. A last close is confirmed within a second.
    mount.shell("sleep 2; umount --lazy --force mnt").succeeds();
    mount.wait_for_exit();
    assert_objects(&s3, [("model", "good")]);
}

on_both_paths!(
    an_aborted_and_detached_mount_does_not_take_an_old_close_for_the_last,
    a_forced_unmount_puts_a_closed_file_on_the_disk,
    sync_leaves_no_closed_file_staged,
    an_fsync_of_a_folder_covers_the_rename_of_a_closed_file,
    replacing_a_checkpoint_always_leaves_a_whole_one,
);

#[test]
fn an_fsynced_marker_stays_in_the_store_when_the_checkpoints_files_are_closed() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    fs::create_dir(mount.path("ck")).unwrap();
    let mut open_files = Vec::new();
    for (path, content) in SHARDED.files("ck", 1) {
        let mut file = File::create(mount.path(&path)).unwrap();
        file.write_all(&content).unwrap();
        file.sync_all().unwrap();
        open_files.push(file);
    }

    drop(open_files);
    mount.sync();
    assert_eq!(s3.count(Verb::Delete), 0);
    assert_objects(&s3, SHARDED.files("ck", 1));
}

#[test]
fn a_file_that_is_saved_twice_survives_a_crash_before_its_last_release() {
    let s3 = S3::new();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "release=1*sleep(200)->return").started();
    mount.write("model", "first");
    mount.write("model", "second");
    mount.kill();

    mount.set("FAILPOINTS", "");
    mount.start();
    mount.sync();
    s3.assert_has("model", "second");
}

#[test]
fn a_copy_of_a_file_of_the_same_name_survives_a_crash_before_its_release() {
    let s3 = S3::new();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "release=return").started();
    refuse_writes(&s3);
    // `cp` closes its source last.
    mount.shell("printf whole > model; cp model mnt/model").succeeds();
    mount.kill();

    s3.heal();
    mount.start();
    mount.sync();
    assert_objects(&s3, [("model", "whole")]);
}

/// As `shutil.copy2` and `rsync` do.
#[test]
fn a_file_whose_time_is_set_after_its_close_survives_a_crash() {
    let s3 = S3::new();
    let mut mount = mount_with_a_late_release(&s3, DataPath::Daemon);
    refuse_writes(&s3);
    mount.write("model", "closed");
    // `touch -h` sets the time by name, with no open.
    mount.shell("touch -h -d @1000000000 mnt/model").succeeds();
    mount.kill();

    s3.heal();
    mount.start();
    mount.sync();
    assert_objects(&s3, [("model", "closed")]);
}

#[test]
fn sync_fails_for_a_closed_file_that_a_reboot_took_before_its_release() {
    for is_known_last in [true, false] {
        let s3 = S3::new();
        s3.put("ck/latest.tmp", "ck/shard");
        let mut mount = Mount::of(&s3).variable("FAILPOINTS", "release=return").started();
        refuse_writes(&s3);
        let mut file = File::create(mount.path("ck/shard")).unwrap();
        file.write_all(b"closed").unwrap();
        if is_known_last {
            drop(file);
        } else {
            std::thread::spawn(move || drop(file)).join().unwrap();
        }
        fs::rename(mount.path("ck/latest.tmp"), mount.path("ck/latest")).unwrap();
        mount.kill();

        s3.heal();
        mount.set("FAILPOINTS", "rebooted=return(later)");
        mount.start();
        mount.run("sync mnt").exits(1, &["ck/shard", "interrupted"]);
        assert_objects(&s3, [("ck/latest.tmp", "ck/shard")]);
    }
}

#[test]
fn a_close_during_an_fsync_does_not_publish_what_is_written_after_it() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    let mut file = File::create(mount.path("model")).unwrap();
    file.write_all(b"synced").unwrap();
    s3.hold_writes_of_files();
    std::thread::scope(|scope| {
        scope.spawn(|| file.sync_all().unwrap());
        eventually("it is being sent", || s3.has_seen(Verb::Put, "model"));
        scope.spawn(|| drop(file.try_clone().unwrap()));
        // Older kernels make the close wait for the fsync. The test then passes as well.
        std::thread::sleep(Duration::from_millis(300));
        s3.heal();
    });

    file.write_all(b", and half of the rest").unwrap();
    mount.run("sync mnt").exits(1, &["model", "open"]);
    s3.assert_has("model", "synced");
}

#[test]
fn an_fsync_behind_a_delete_that_waits_for_a_reopened_file_fails_and_loses_nothing() {
    let s3 = S3::embedded();
    s3.put("name/old", "old");
    let mount = Mount::new(&s3, "");
    // So that the upload of the first close cannot end before the file is written again.
    s3.hold_writes();
    mount.write("model", "first");
    let mut reopened = File::options().write(true).open(mount.path("model")).unwrap();
    reopened.write_all(b"second").unwrap();
    s3.heal();

    fs::remove_dir_all(mount.path("name")).unwrap();
    let mut file = File::create(mount.path("name")).unwrap();
    assert_eq!(errno(file.write_all(b"new").and_then(|()| file.sync_all())), libc::EIO);
    assert!(mount.log().contains("model is not in the store: it is still open for writing"));
    drop((reopened, file));
    mount.sync();
    assert_objects(&s3, [("model", "second"), ("name", "new")]);
}

#[test]
fn a_marker_waits_for_a_scratch_file_that_is_renamed_before_its_close_is_confirmed() {
    let s3 = Arc::new(S3::embedded());
    let observer = Observer::start(&s3, |objects| SHARDED.check_whole(objects));
    // Later than the marker would be sent, and sooner than the rename gives up waiting.
    let mount = Mount::of(&s3).variable("FAILPOINTS", "release=1*sleep(700)").flags("--scratch *.tmp").started();
    fs::create_dir(mount.path("ck")).unwrap();
    for (path, content) in SHARDED.files("ck", 1) {
        let temporary = mount.path(&format!("{path}.tmp"));
        let mut file = File::create(&temporary).unwrap();
        // Another thread closes it than opened it, so tierfs cannot tell that it is the last close.
        std::thread::spawn(move || file.write_all(&content).unwrap()).join().unwrap();
        fs::rename(temporary, mount.path(&path)).unwrap();
    }
    // A `sync` would wait for the close.
    eventually("the marker arrives", || s3.get("ck/.metadata").is_some());
    observer.assert_no_violation();
    assert_objects(&s3, SHARDED.files("ck", 1));
}
