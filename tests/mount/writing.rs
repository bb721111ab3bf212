//! Written files behave as on a local disk, and end up as plain objects.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{CWD, FallocateFlags, RenameFlags};

use crate::listing::ODD_NAMES;
use crate::support::*;

on_both_paths!(
    an_uploaded_file_is_cached_with_no_download,
    a_header_can_be_patched_and_a_file_resized,
    writes_after_fsync_are_kept,
    a_stored_file_can_be_changed_in_place_under_a_reader,
    writes_through_a_mapping_after_close_reach_the_store,
    an_unlinked_or_replaced_file_stays_readable_while_open,
    ten_thousand_appends_are_coalesced,
    o_sync_writes_are_in_the_store_when_they_return,
    a_lock_makes_others_wait_and_ends_with_its_holder,
    a_full_staging_disk_gives_enospc_and_damages_nothing,
);

fn read_write(mount: &Mount, path: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(mount.path(path)).unwrap()
}

fn an_uploaded_file_is_cached_with_no_download(path: DataPath) {
    let s3 = S3::new();
    let mut mount = Mount::on(&s3, path, "");
    let sizes = [0, 1, MIB, 8 * MIB, 8 * MIB + 1, 21 * MIB];
    sizes.iter().for_each(|&size| mount.write(&format!("d/{size}"), bytes(1, size)));
    mount.sync();
    mount.remount();
    for size in sizes {
        s3.assert_has(&format!("d/{size}"), bytes(1, size));
        assert_same(&mount.read(&format!("d/{size}")), &bytes(1, size));
    }
    assert_eq!((s3.count(Verb::Get), s3.keys().len(), mount.counter("damaged_blocks")), (0, sizes.len(), 0));
    assert!(files_below(&mount.file("cache/staging/files")).is_empty());
}

fn a_header_can_be_patched_and_a_file_resized(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "");
    for file in [read_write(&mount, "file"), File::create(mount.file("local")).unwrap()] {
        file.write_all_at(&bytes(2, 3 * MIB), 512).unwrap();
        file.write_all_at(b"past a hole", 10 * MIB as u64).unwrap();
        file.set_len(10 * MIB as u64 + 4).unwrap();
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 10 * MIB as u64, 100).unwrap();
        rustix::fs::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 5000, 9000).unwrap();
        file.write_all_at(b"HEADER", 0).unwrap();
        assert_eq!(file.metadata().unwrap().len(), 10 * MIB as u64 + 100);
    }
    let local = fs::read(mount.file("local")).unwrap();
    assert_same(&mount.read("file"), &local);
    mount.sync();
    s3.assert_has("file", &local);
    mount.shell("truncate -s 7 mnt/file").succeeds();
    mount.sync();
    s3.assert_has("file", &local[..7]);
}

fn writes_after_fsync_are_kept(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "");
    let mut file = File::create(mount.path("file")).unwrap();
    file.write_all(b"first").unwrap();
    file.sync_all().unwrap();
    s3.assert_has("file", "first");
    drop(file.try_clone().unwrap());
    file.write_all(b" second").unwrap();
    fs::rename(mount.path("file"), mount.path("moved")).unwrap();
    s3.assert_has("moved", "first second");
    file.write_all(b" third").unwrap();
    drop(file);
    eventually("it uploads by itself", || s3.get("moved").unwrap() == b"first second third");
}

fn a_stored_file_can_be_changed_in_place_under_a_reader(path: DataPath) {
    // With staging on another filesystem, the cached file cannot be taken over.
    let disk = SmallDisk::new(512);
    for staging in ["cache/staging".into(), disk.path("staging")] {
        let (s3, mut data) = (S3::new(), bytes(3, 3 * MIB));
        s3.put("file", data.clone());
        let mount = Mount::of(&s3).path_is(path).variable("TIERFS_STAGING_DIR", &staging).started();
        let mut reader = File::open(mount.path("file")).unwrap();
        read_write(&mount, "file").write_all_at(b"patch", 0).unwrap();
        data[..5].copy_from_slice(b"patch");
        if staging.is_relative() {
            let mut seen = Vec::new();
            reader.read_to_end(&mut seen).unwrap();
            assert_same(&seen, &data);
        }
        assert_same(&mount.read("file"), &data);
        mount.sync();
        s3.assert_has("file", &data);
        fs::write(mount.path("file"), "short").unwrap();
        drop(reader);
        mount.sync();
        s3.assert_has("file", "short");
    }
}

#[test]
fn opening_for_writing_without_writing_uploads_nothing() {
    let s3 = S3::new();
    s3.put("file", "same");
    let mount = Mount::new(&s3, "");
    drop(read_write(&mount, "file"));
    mount.sync();
    assert_eq!(mount.read("file"), b"same");
    assert_eq!((s3.count(Verb::Get), s3.count(Verb::Put)), (1, 0));
}

fn writes_through_a_mapping_after_close_reach_the_store(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "");
    let file = read_write(&mount, "file");
    file.set_len(8192).unwrap();
    // SAFETY: nothing else changes the file while it is mapped.
    let mut mapped = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    mapped[0] = 1;
    drop(file);
    if mount.glance()["passthrough"] == true {
        eventually("the first state is uploaded", || s3.get("file").is_some());
    }
    mapped[1] = 2;
    drop(mapped);
    eventually("the later write is uploaded", || s3.get("file").is_some_and(|object| object[..3] == [1, 2, 0]));
    eventually("it is no longer staged", || files_below(&mount.file("cache/staging/files")).is_empty());
    assert_eq!(mount.read("file")[..3], [1, 2, 0]);
}

fn an_unlinked_or_replaced_file_stays_readable_while_open(path: DataPath) {
    let (s3, data) = (S3::new(), bytes(4, 20 * MIB));
    ["unlinked", "replaced", "renamed"].iter().for_each(|key| s3.put(key, data.clone()));
    let mount = Mount::on(&s3, path, "");
    let files = ["unlinked", "replaced", "renamed"].map(|name| File::open(mount.path(name)).unwrap());
    let temporary = read_write(&mount, "temporary");
    mount.shell("cd mnt; rm unlinked temporary; echo new > next; mv next replaced; mv renamed moved").succeeds();
    temporary.write_all_at(b"never uploaded", 0).unwrap();
    assert_eq!((temporary.metadata().unwrap().len(), temporary.metadata().unwrap().nlink()), (14, 0));
    temporary.sync_all().unwrap();
    drop(temporary);
    mount.sync();
    assert_eq!(s3.keys(), ["moved", "replaced"]);
    for mut file in files {
        let mut read = Vec::new();
        file.read_to_end(&mut read).unwrap();
        assert_same(&read, &data);
    }
}

fn ten_thousand_appends_are_coalesced(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "--live-log-interval 1s");
    let records: Vec<String> = (0..10_000).map(|number| format!("{number:041}\n")).collect();
    let started = std::time::Instant::now();
    for record in &records {
        File::options()
            .create(true)
            .append(true)
            .open(mount.path("events"))
            .unwrap()
            .write_all(record.as_bytes())
            .unwrap();
    }
    mount.sync();
    s3.assert_has("events", records.concat());
    // Uploads follow the clock and not the appends, so a slow machine sends more of them.
    let (uploads, seconds) = (s3.count(Verb::Put) as u64, started.elapsed().as_secs());
    assert!(uploads <= 2 * seconds + 10, "{uploads} uploads in {seconds} s");
}

fn o_sync_writes_are_in_the_store_when_they_return(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "");
    // The second time, another handle has already put the inode on passthrough.
    for (name, _other) in [("alone", None), ("shared", Some(read_write(&mount, "shared")))] {
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .custom_flags(libc::O_SYNC)
            .open(mount.path(name))
            .unwrap();
        for expected in ["a", "aa"] {
            file.write_all(b"a").unwrap();
            s3.assert_has(name, expected);
        }
    }
}

fn a_lock_makes_others_wait_and_ends_with_its_holder(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "");
    let mut holder =
        mount.program("sh").args(["-c", "exec 9>mnt/lock; flock 9; : >held; exec sleep 100"]).spawn().unwrap();
    eventually("it is held", || mount.file("held").exists());
    mount.shell("flock -n mnt/lock true").exits(1, &[]);
    let mut waiter = mount.program("flock").args(["mnt/lock", "true"]).spawn().unwrap();
    holder.kill().and_then(|()| holder.wait()).unwrap();
    assert!(waiter.wait().unwrap().success());

    let (first, second) = (read_write(&mount, "lock"), read_write(&mount, "lock"));
    let lock = libc::flock { l_type: libc::F_WRLCK as i16, l_whence: 0, l_start: 0, l_len: 10, l_pid: 0 };
    // SAFETY: the descriptor is open, and `lock` outlives the call.
    let try_lock =
        |file: &File| unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(file), libc::F_OFD_SETLK, &lock) };
    assert_eq!((try_lock(&first), try_lock(&second)), (0, -1));
}

fn a_full_staging_disk_gives_enospc_and_damages_nothing(path: DataPath) {
    // Large enough for the write to start on passthrough.
    let (s3, disk) = (S3::new(), SmallDisk::new(400));
    s3.put("model", "good");
    let mount = Mount::of(&s3).path_is(path).variable("TIERFS_CACHE_DIR", disk.path("cache")).started();
    s3.go_down();
    mount.write("earlier", "kept");
    let mut file = File::create(mount.path("temporary")).unwrap();
    file.set_len(500 * MIB as u64).unwrap();
    let piece = bytes(5, MIB);
    assert_eq!(errno((0..500).try_for_each(|_| file.write_all(&piece))), libc::ENOSPC);
    drop(file);
    s3.heal();
    mount.run("sync mnt").exits(1, &["temporary", "interrupted"]);
    assert_eq!(s3.keys(), ["earlier", "model"], "a padded file must not be published");
    fs::remove_file(mount.path("temporary")).unwrap();
    eventually("the space is back", || {
        fs::write(mount.path("model"), &piece).is_ok() && mount.run("sync mnt").code == 0
    });
    s3.assert_has("model", piece);
}

#[test]
fn clean_data_is_evicted_to_make_room_for_writes() {
    let (s3, disk) = (S3::new(), SmallDisk::new(100));
    Dataset::put(&s3, "set", 60, MIB);
    let mount = Mount::of(&s3).variable("TIERFS_CACHE_DIR", disk.path("cache")).flags("--cache-size 100%").started();
    mount.run("warm mnt").succeeds();
    mount.write("checkpoint", bytes(6, 60 * MIB));
    mount.sync();
    s3.assert_has("checkpoint", bytes(6, 60 * MIB));
}

#[test]
fn a_symlink_is_still_one_on_a_fresh_mount() {
    let s3 = S3::new();
    let mut first = Mount::new(&s3, "");
    first.write("blobs/1", "data");
    symlink("blobs/1", first.path("link")).unwrap();
    assert_eq!(first.read("link"), b"data");
    first.unmount();
    s3.assert_has("link.rclonelink", "blobs/1");
    for lists_first in [true, false] {
        let fresh = Mount::new(&s3, "");
        assert!(!lists_first || names(fresh.path("")) == ["blobs", "link"]);
        assert_eq!(fs::read_link(fresh.path("link")).unwrap().to_str(), Some("blobs/1"));
    }
    first.start();
    first.shell("mv mnt/link mnt/moved; echo file > mnt/link").succeeds();
    first.sync();
    assert_eq!(s3.keys(), ["blobs/1", "link", "moved.rclonelink"]);
}

#[test]
fn with_attributes_from_listings_only_an_empty_folder_has_a_marker() {
    let s3 = S3::embedded();
    s3.put("emptied/file", "x");
    let mount = Mount::new(&s3, "--attributes listing");
    mount.shell("cd mnt; mkdir -p empty/inner full gone; echo x > full/file; rm emptied/file; rmdir gone").succeeds();
    assert_eq!(errno(fs::remove_dir(mount.path("full"))), libc::ENOTEMPTY);
    mount.sync();
    assert_eq!([s3.markers(), s3.keys()].concat(), ["emptied/", "empty/inner/", "full/file"]);
    assert_eq!(names(Mount::new(&s3, "").path("")), ["emptied", "empty", "full"]);
    mount.shell("rm -r mnt/*").succeeds();
    mount.sync();
    assert_eq!((s3.keys().len(), s3.markers().len(), names(mount.path("")).len()), (0, 0, 0));
}

#[test]
fn attributes_are_stored_and_shown_as_the_mode_says() {
    let s3 = S3::new();
    s3.put("old", "from elsewhere");
    let mut mount = Mount::new(&s3, "");
    mount.write("d/new", "written here");
    let mtime = UNIX_EPOCH + Duration::from_secs(1_000_000_000);
    for name in ["d/new", "old", "d"] {
        fs::set_permissions(mount.path(name), fs::Permissions::from_mode(0o751)).unwrap();
        std::os::unix::fs::chown(mount.path(name), Some(7), Some(8)).unwrap();
        File::open(mount.path(name)).unwrap().set_modified(mtime).unwrap();
    }
    mount.sync();
    fs::rename(mount.path("old"), mount.path("moved")).unwrap();
    mount.remount();
    let shown = |mount: &Mount, name| {
        mount.path(name).metadata().map(|it| (it.mode() & 0o7777, it.uid(), it.gid(), it.modified().unwrap())).unwrap()
    };
    let from_objects = Mount::new(&s3, "--attributes object");
    assert_eq!(names(from_objects.path("")), ["d", "moved"]);
    for name in ["d/new", "moved", "d"].into_iter().filter(|name| *name != "d" || !s3.is_seaweedfs()) {
        assert_eq!([shown(&mount, name), shown(&from_objects, name)], [(0o751, 7, 8, mtime); 2], "{name}");
    }
    assert_eq!(shown(&Mount::new(&s3, "--attributes listing"), "moved").0, 0o644);
    assert_eq!(mount.read("moved"), b"from elsewhere");
}

#[test]
fn odd_names_become_exactly_those_keys() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    ODD_NAMES.iter().for_each(|name| mount.write(&format!("from/{name}"), name));
    mount.sync();
    fs::rename(mount.path("from"), mount.path("to")).unwrap();
    mount.sync();
    assert_eq!(s3.keys(), ODD_NAMES.map(|name| format!("to/{name}")));
    ODD_NAMES.iter().for_each(|name| assert_eq!(mount.read(&format!("to/{name}")), name.as_bytes()));
    assert_eq!(s3.count(Verb::Get), 0, "a renamed file keeps its place in the cache");
}

#[test]
fn what_cannot_be_done_is_refused_at_once_with_the_usual_errno() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    mount.write("a", "a");
    mount.write("d/b", "b");
    let (a, b) = (mount.path("a"), mount.path("d/b"));
    for name in [&b"bell\x07"[..], b"not\xfftext", b"a.rclonelink"] {
        let path = mount.path("").join(OsStr::from_bytes(name));
        assert_eq!([errno(File::create(&path)), errno(fs::rename(&a, &path))], [libc::EINVAL; 2]);
    }
    assert_eq!(errno(File::create(mount.path(&"x".repeat(256)))), libc::ENAMETOOLONG);
    assert_eq!(errno(fs::create_dir_all(mount.path(&vec!["x".repeat(250); 5].join("/")))), libc::ENAMETOOLONG);
    assert_eq!(errno(File::create_new(&a)), libc::EEXIST);
    assert_eq!(errno(fs::create_dir(mount.path(".tierfs-root"))), libc::EINVAL);
    assert_eq!(rustix::fs::renameat_with(CWD, &a, CWD, &b, RenameFlags::NOREPLACE), Err(rustix::io::Errno::EXIST));
    assert_eq!(rustix::fs::renameat_with(CWD, &a, CWD, &b, RenameFlags::EXCHANGE), Err(rustix::io::Errno::INVAL));
    assert_eq!(errno(read_write(&mount, "a").set_len(200 << 40)), libc::EFBIG);
    assert!(rustix::fs::statx(CWD, &a, rustix::fs::AtFlags::empty(), rustix::fs::StatxFlags::BTIME).is_ok());
    assert_eq!(errno(fs::write(Mount::new(&s3, "--read-only").path("new"), "")), libc::EROFS);
}

#[test]
fn stored_files_can_swap_names() {
    let s3 = S3::new();
    s3.put("a", "first");
    s3.put("b", "second");
    let mount = Mount::new(&s3, "");
    mount.shell("cd mnt; mv a t; mv b a; mv t b; mv a c; echo third > a").succeeds();
    mount.sync();
    assert_eq!(["a", "b", "c"].map(|key| s3.get(key).unwrap()), [&b"third\n"[..], b"first", b"second"]);
    assert_eq!((s3.keys().len(), s3.count(Verb::Get)), (3, 0));
}

#[test]
fn a_large_rename_is_copied_in_parts_inside_the_store() {
    let (s3, data) = (S3::new(), bytes(7, 257 * MIB));
    s3.put("from", data.clone());
    let mount = Mount::new(&s3, "");
    fs::rename(mount.path("from"), mount.path("to")).unwrap();
    mount.sync();
    assert_eq!((s3.keys(), s3.count(Verb::Get)), (vec!["to".to_owned()], 0));
    // These two refuse the first form of the copy.
    if !s3.dialect().cannot_copy_parts && s3.dialect().on_completions != Conditions::Refused {
        assert_eq!(s3.count(Verb::Copy), if s3.scheme == "s3" { 2 } else { 1 });
    }
    s3.assert_has("to", data);
}

#[test]
fn scratch_files_never_upload_until_they_are_renamed() {
    let s3 = S3::new();
    s3.put("old.lock", "stored");
    s3.put("work/there", "");
    let mut mount = Mount::new(&s3, "--scratch *.lock --scratch work/tmp");
    mount.write("work/tmp/deep/file", "scratch");
    read_write(&mount, "work/a.lock").sync_all().unwrap();
    mount.shell("chmod 600 mnt/old.lock; mv mnt/old.lock mnt/work/old").succeeds();
    mount.remount();
    assert_eq!(
        (s3.keys(), mount.read("work/tmp/deep/file")),
        (vec!["work/old".to_owned(), "work/there".into()], b"scratch".to_vec())
    );
    fs::rename(mount.path("work/tmp/deep/file"), mount.path("work/kept")).unwrap();
    mount.sync();
    assert_eq!(s3.keys(), ["work/kept", "work/old", "work/there"]);
}

#[test]
fn a_file_that_is_closed_by_exec_is_uploaded() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    mount.shell(r#"perl -e 'open(my $file, ">", "mnt/file"); syswrite($file, "whole"); exec "true"'"#).succeeds();
    eventually("it is there", || s3.get("file").is_some_and(|object| object == b"whole"));
}

#[test]
fn truncating_an_empty_file_as_it_is_opened_sets_its_mtime() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    let long_ago = UNIX_EPOCH + Duration::from_secs(1000);
    // While this is open, the file cannot be uploaded.
    let first = File::create(mount.path("stamp")).unwrap();
    first.set_modified(long_ago).unwrap();
    let second = File::create(mount.path("stamp")).unwrap();
    assert!(second.metadata().unwrap().modified().unwrap() > long_ago);
    drop((first, second));
    mount.sync();
    assert!(fs::metadata(mount.path("stamp")).unwrap().modified().unwrap() > long_ago);
}
