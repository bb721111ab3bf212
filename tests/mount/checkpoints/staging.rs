//! The staging disk fills up, fails to sync, or has no working leases.

use super::*;

on_both_paths!(
    a_file_cut_by_a_full_disk_is_interrupted_even_if_space_is_back_at_its_close,
    mapped_writes_reach_the_store_where_leases_are_unsupported,
    mapped_writes_reach_the_store_where_every_lease_is_refused,
);

fn a_file_cut_by_a_full_disk_is_interrupted_even_if_space_is_back_at_its_close(path: DataPath) {
    // Large enough for both writers to start on passthrough.
    let disk = SmallDisk::new(400);
    let s3 = S3::new();
    s3.put("model", "good");
    let mount = Mount::of(&s3).path_is(path).variable("TIERFS_CACHE_DIR", disk.path("cache")).started();
    let mut model = File::create(mount.path("model")).unwrap();
    let mut other = File::create(mount.path("other")).unwrap();
    let piece = bytes(1, MIB);
    for _ in 0..300 {
        other.write_all(&piece).unwrap();
    }
    assert_eq!(errno((0..200).try_for_each(|_| model.write_all(&piece))), libc::ENOSPC);

    fs::remove_file(mount.path("other")).unwrap();
    drop(other);
    eventually("the space is back", || {
        let space = rustix::fs::statvfs(disk.path("")).unwrap();
        space.f_bavail * space.f_frsize > 200 * MIB as u64
    });
    drop(model);
    mount.run("sync mnt").exits(1, &["model", "interrupted"]);
    assert_objects(&s3, [("model", "good")]);
}

#[test]
fn a_file_whose_background_fsync_failed_is_interrupted() {
    let s3 = S3::new();
    s3.put("model", "good");
    let mount = Mount::of(&s3).variable("FAILPOINTS", "sync-file=return").started();
    // Only a file that has to wait for the store needs to be put on the disk. After a denial, no
    // request is left that still holds the bytes as they were read before the failure.
    s3.fail(|seen| seen.writes().then_some(Fault::Error(403, "AccessDenied")));
    mount.write("model", "in doubt");
    eventually("it is interrupted", || mount.upload("model")["state"] == "interrupted");

    s3.heal();
    mount.run("sync mnt").exits(1, &["model", "interrupted", "syncing it failed"]);
    assert_objects(&s3, [("model", "good")]);
}

#[test]
fn a_failed_fsync_is_reported_and_publishes_nothing() {
    let s3 = S3::new();
    s3.put("model", "good");
    let mount = Mount::of(&s3).variable("FAILPOINTS", "sync-file=return").started();
    let mut file = File::create(mount.path("model")).unwrap();
    file.write_all(b"in doubt").unwrap();
    assert_eq!(errno(file.sync_all()), libc::EIO);
    drop(file);

    mount.run("sync mnt").exits(1, &["model", "interrupted", "syncing it failed"]);
    assert_objects(&s3, [("model", "good")]);
}

/// A lease is how the daemon learns that no shared mapping of a closed file is left.
fn write_through_a_mapping_after_close(path: DataPath, fail_point: &str) {
    let s3 = S3::new();
    let mount = Mount::of(&s3).path_is(path).variable("FAILPOINTS", fail_point).started();
    mount.write("plain", "never mapped");
    let file = File::create_new(mount.path("mapped")).unwrap();
    file.set_len(8192).unwrap();
    // SAFETY: nothing else changes the file while it is mapped.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&file) }.unwrap();
    mapping[0] = 1;
    drop(file);
    // This uploads the file as it is, or fails because the mapping keeps it open. Either is right.
    mount.run("sync mnt");

    mapping[1] = 2;
    drop(mapping);
    eventually("the later write is uploaded", || s3.get("mapped").is_some_and(|object| object[..3] == [1, 2, 0]));
    eventually("nothing is staged", || files_below(&mount.file("cache/staging/files")).is_empty());
    mount.sync();
    assert_eq!(mount.read("mapped")[..3], [1, 2, 0]);
    s3.assert_has("plain", "never mapped");
}

fn mapped_writes_reach_the_store_where_leases_are_unsupported(path: DataPath) {
    write_through_a_mapping_after_close(path, "no-leases=return");
}

/// As on NFS.
fn mapped_writes_reach_the_store_where_every_lease_is_refused(path: DataPath) {
    write_through_a_mapping_after_close(path, "leases-refused=return");
}
