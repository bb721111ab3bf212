//! Encryption on the cache disk and in the store, and who may get in.

use std::fs;

use crate::support::*;

const MARKER: &str = "MARKER-that-must-not-reach-the-disk";

fn is_in_image(disk: &SmallDisk) -> bool {
    disk.reboot();
    std::process::Command::new("grep").args(["-qaF", MARKER]).arg(disk.image()).status().unwrap().success()
}

/// Leaves the marker in a cached file, a pending upload, and the names of both.
fn leave_markers(s3: &S3, mount: &mut Mount) {
    s3.put(&format!("{MARKER}-read"), MARKER);
    mount.start();
    assert_eq!(mount.read(&format!("{MARKER}-read")), MARKER.as_bytes());
    s3.hold_writes();
    mount.write(&format!("{MARKER}-written"), MARKER.repeat(100));
    assert!(mount.counter("passthrough_opens") > 0 || mount.glance()["passthrough"] == false);
    mount.run("unmount mnt --force").succeeds();
    mount.wait_for_exit();
}

#[test]
fn with_a_key_nothing_readable_reaches_the_disk() {
    let (s3, disk) = (S3::new(), SmallDisk::with_features(64, "encrypt"));
    let mut mount = Mount::of(&s3)
        .path_is(DataPath::Passthrough)
        .variable("TIERFS_CACHE_DIR", disk.path("cache"))
        .variable("TIERFS_CACHE_KEY_FILE", "key");
    mount.shell("$TIERFS secret key; $TIERFS secret other; echo short >short; printf '\\357\\273\\277%s\\r\\n' $(cat key) >saved").succeeds();
    leave_markers(&s3, &mut mount);
    assert!(!is_in_image(&disk));

    for (key, code, saying) in
        [("other", 1, "the key is wrong"), ("", 1, "it is encrypted"), ("short", 2, "at least 32")]
    {
        mount.set("TIERFS_CACHE_KEY_FILE", key);
        mount.try_mount().exits(code, &[saying]);
    }
    mount.set("TIERFS_CACHE_KEY_FILE", "saved");
    s3.heal();
    s3.take();
    mount.start();
    assert_eq!((mount.read(&format!("{MARKER}-read")).len(), s3.take_fetched_bytes()), (MARKER.len(), 0));
    mount.unmount();
    s3.assert_has(&format!("{MARKER}-written"), MARKER.repeat(100));

    let mut plain = Mount::of(&s3).variable("TIERFS_CACHE_DIR", disk.path("plain"));
    leave_markers(&s3, &mut plain);
    assert!(is_in_image(&disk), "the search must be able to find it");
    plain.variable("TIERFS_CACHE_KEY_FILE", mount.file("key")).try_mount().exits(1, &["not encrypted", "new folder"]);
}

#[test]
fn a_filesystem_that_cannot_encrypt_is_refused() {
    let (s3, disk) = (S3::new(), SmallDisk::new(16));
    let mount = Mount::of(&s3).variable("TIERFS_CACHE_DIR", disk.path("cache")).flags("--cache-key-file key");
    mount.run("secret key").succeeds();
    mount.try_mount().exits(1, &["cannot encrypt", "tune2fs"]);
}

#[test]
fn uploads_carry_the_encryption_and_the_storage_class() {
    let s3 = S3::embedded();
    s3.put("stored", "x");
    let mount = Mount::new(&s3, "--sse-kms-key-id alias/training --storage-class STANDARD_IA");
    mount.write("small", "x");
    mount.write("large", bytes(1, 9 * MIB));
    mount.shell("mkdir mnt/folder; mv mnt/stored mnt/moved").succeeds();
    mount.sync();
    let creations: Vec<_> = s3
        .take_with_markers()
        .into_iter()
        .filter(|seen| matches!(seen.verb, Verb::Put | Verb::Begin | Verb::Copy))
        .collect();
    let keys: std::collections::BTreeSet<&str> = creations.iter().map(|seen| seen.key.as_str()).collect();
    assert_eq!(keys, [".tierfs-root/", "folder/", "large", "moved", "small"].into());
    for Seen { headers, key, .. } in creations {
        let values = ["server-side-encryption", "server-side-encryption-aws-kms-key-id", "storage-class"].map(|name| {
            headers.get(format!("x-amz-{name}")).map(|it| it.to_str().unwrap().to_owned()).unwrap_or_default()
        });
        assert_eq!(values, ["aws:kms", "alias/training", "STANDARD_IA"], "{key}");
    }
    Mount::of(&s3).flags("--sse AES256 --sse-kms-key-id x").try_mount().exits(2, &["aws:kms"]);
    Mount::with_arguments("gs://bucket mnt --sse AES256").try_mount().exits(2, &["--sse is for S3"]);
}

#[test]
fn a_second_user_reaches_no_private_source_cache_or_socket() {
    let s3 = S3::new();
    ["public/file", "private/file", "team/file"].iter().for_each(|key| s3.put(key, *key));
    let source =
        |name: &str, rest: &str| format!("[[sources]]\nname = '{name}'\nurl = 's3://{}/{name}'\n{rest}\n", s3.bucket);
    let config = source("public", "read-only = true\nfile-mode = '666'")
        + &source("private", "dir-mode = '700'")
        + &source("team", "gid = 65534\ndir-mode = '770'\nfile-mode = '660'");
    let mount = Mount::with_arguments(&format!("mnt --allow-other --cache-dir cache --endpoint-url {}", s3.url))
        .configured(&config)
        .started();
    mount.run("export mnt/private out").succeeds();
    mount.shell("mkdir -m 700 mnt/team/own; echo x >mnt/team/own/file; mkdir -m 755 mnt/team/set; mv mnt/team/own mnt/team/set; echo y >mnt/team/set/open; chgrp 65534 mnt/team/set; $TIERFS sync mnt; $TIERFS export mnt/team/set team").succeeds();
    assert_eq!(mount.shell_as_another_user("cat team/open").succeeds().out, "y\n");
    mount.shell("cp /bin/true mnt/team/tool; chmod 4777 mnt/team/tool").succeeds();
    assert_eq!(
        mount
            .shell_as_another_user("cat mnt/public/file; echo more >>mnt/team/file; echo x >>mnt/team/tool")
            .succeeds()
            .out,
        "public/file"
    );
    assert_eq!(mount.shell("stat -c %a mnt/team/tool").out, "777\n");
    for script in [
        "cat mnt/private/file",
        "ls mnt/private",
        "cat out/file",
        "cat team/own/file",
        "ls cache",
        "cat cache/TIERFS",
        "echo x >mnt/public/file",
        "chmod 777 mnt/private",
    ] {
        assert_ne!(mount.shell_as_another_user(script).code, 0, "{script}");
    }
    let status = mount.shell_as_another_user("./tierfs status mnt").succeeds().out;
    assert!(status.contains("as team") && !status.contains("private"), "{status}");
    // The socket checks for itself, should the folder ever be opened up.
    mount.shell("chmod 777 cache cache/control.sock").succeeds();
    mount.shell_as_another_user("./tierfs evict mnt").exits(1, &["only the mount's owner"]);
    assert_eq!(fs::read(mount.path("private/file")).unwrap(), b"private/file");
}
