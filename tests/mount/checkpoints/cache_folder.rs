//! The cache folder is deleted under a running mount, or lies on a network filesystem.

use std::path::PathBuf;
use std::process::Command;

use super::*;

#[test]
fn sync_and_unmount_name_the_upload_that_went_with_the_cache_folder() {
    let s3 = S3::new();
    let mut mount = Mount::new(&s3, "");
    refuse_writes(&s3);
    // A marker is not read until the file before it is in the store, so only the disk has its bytes.
    mount.write("run/shard", "shard");
    mount.write("run/_SUCCESS", "marker");
    mount.shell("rm -r cache").succeeds();
    s3.heal();

    mount.run("sync mnt").exits(1, &["run/_SUCCESS"]);
    mount.run("unmount mnt").exits(1, &["run/_SUCCESS", "was deleted", "still mounted"]);
    assert!(mount.is_mounted());
    mount.run("unmount mnt --force").exits(0, &["run/_SUCCESS"]);
    mount.wait_for_exit();
    assert!(!mount.is_mounted());

    mount.start();
    write_and_fsync(&mount, "afterwards", "it works again");
}

#[test]
fn with_nothing_pending_a_mount_whose_cache_was_deleted_unmounts_and_mounts_again() {
    for removal in ["rm -r caches", "rm -r caches/one", "rm -r caches/one/*", "rm caches/one/control.sock"] {
        let s3 = S3::new();
        s3.put("stored", "stored");
        let mut mount = Mount::of(&s3).variable("TIERFS_CACHE_DIR", "caches/one").started();
        write_and_fsync(&mount, "written", "written");
        mount.sync();
        mount.shell(removal).succeeds();

        // This puts a file in what is left of the folder.
        assert_eq!(mount.read("stored"), b"stored", "{removal}");
        mount.sync();
        mount.remount();
        assert_eq!(mount.read("written"), b"written", "{removal}");
    }
}

#[test]
fn a_deleted_cache_folder_stays_deleted() {
    let s3 = S3::new();
    let mut mount = Mount::new(&s3, "");
    mount.shell("rm -r cache").succeeds();
    mount.run("status mnt").succeeds();
    mount.unmount();
    assert!(!mount.file("cache").exists());
}

#[test]
fn an_ordinary_user_can_unmount_after_deleting_the_cache_folder() {
    let mount = Mount::with_arguments("");
    // In a private mount namespace, with the device mode that distributions ship.
    let script = r#"
        mkdir dev src; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
        cp "$TIERFS" tierfs; chmod 755 .; chown -R 65534:65534 .
        user="setpriv --reuid 65534 --regid 65534 --clear-groups"
        $user ./tierfs mount src mnt
        trap './tierfs unmount --force mnt 2>/dev/null || true' EXIT
        $user rm -r .cache
        if setpriv --reuid 65533 --regid 65533 --clear-groups ./tierfs status mnt; then exit 3; fi
        $user ./tierfs unmount mnt"#;
    Ran::of(mount.program("unshare").args(["-m", "sh", "-ec", script]), b"").succeeds();
}

#[test]
fn unmount_takes_force_when_the_daemon_and_the_cache_folder_are_both_gone() {
    let s3 = S3::new();
    let mut mount = Mount::new(&s3, "");
    mount.kill();
    mount.shell("rm -r cache").succeeds();

    mount.run("unmount mnt").exits(1, &["control.sock", "--force"]);
    assert!(mount.is_mounted());
    mount.run("unmount mnt --force").exits(0, &["lost"]);
    assert!(!mount.is_mounted());
}

/// A bindfs mount, which stands in for a network filesystem: it is FUSE, as many of those are.
struct FuseDisk(tempfile::TempDir);

impl FuseDisk {
    fn new() -> Self {
        let disk = Self(tempfile::tempdir().unwrap());
        let backing = disk.0.path().join("backing");
        fs::create_dir(&backing).unwrap();
        fs::create_dir(disk.path("")).unwrap();
        Ran::of(Command::new("bindfs").arg(backing).arg(disk.path("")), b"").succeeds();
        disk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("disk").join(name)
    }
}

impl Drop for FuseDisk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(self.path(""), rustix::mount::UnmountFlags::DETACH);
    }
}

const WARNING: &str = "not a local filesystem";

#[test]
fn a_cache_folder_on_a_network_filesystem_works() {
    let disk = FuseDisk::new();
    let s3 = S3::new();
    let mut mount = Mount::of(&s3).variable("TIERFS_CACHE_DIR", disk.path("cache")).started();
    let large = bytes(1, 9 * MIB);
    write_and_fsync(&mount, "large", &large);
    s3.assert_has("large", &large);

    refuse_writes(&s3);
    mount.write("pending", "for the next mount");
    mount.run("unmount mnt --force").succeeds();
    mount.wait_for_exit();
    s3.heal();
    mount.start();
    mount.sync();
    s3.assert_has("pending", "for the next mount");
    eventually("nothing is staged", || files_below(&disk.path("cache/staging/files")).is_empty());

    mount.remount();
    assert_same(&mount.read("large"), &large);
    assert_eq!(s3.count(Verb::Get), 0);
}

#[test]
fn a_background_mount_warns_of_a_network_filesystem_and_logs_it() {
    let disk = FuseDisk::new();
    let s3 = S3::new();
    let mount = Mount::of(&s3).variable("TIERFS_STAGING_DIR", disk.path("staging"));
    mount.try_mount().exits(0, &["warning: the staging folder", "FUSE", WARNING, "--staging-dir"]);
    assert_eq!(mount.log().matches(WARNING).count(), 1);

    assert_eq!(Mount::of(&s3).try_mount().succeeds().err, "", "a local disk gets no warning");
}

#[test]
fn a_foreground_mount_warns_of_a_network_filesystem_once_at_any_log_level() {
    let disk = FuseDisk::new();
    let s3 = S3::new();
    for level in ["info", "error"] {
        let mount = Mount::of(&s3).variable("TIERFS_CACHE_DIR", disk.path(level));
        let mut mount = mount.flags(&format!("--log-level {level}")).started();
        mount.unmount();
        assert_eq!(mount.log().matches(WARNING).count(), 1, "{level}");
        assert!(mount.log().contains("--cache-dir"));
    }
}
