//! `export`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

#[test]
fn an_export_is_plain_files_that_stay_put_until_it_is_released() {
    let s3 = S3::new();
    let (dataset, other) = (Dataset::put(&s3, "set", 20, 100 * KIB), Dataset::put(&s3, "other", 30, 500 * KIB));
    s3.put("set/empty", "");
    s3.put("set/link.rclonelink", "empty");
    let mut mount = Mount::new(&s3, "--cache-size 5MiB --eviction lru");
    mount.run("export mnt/set out/set").succeeds();
    mount.shell("diff -r --no-dereference mnt/set out/set").succeeds();
    mount.run("export mnt/set out/set").exits(1, &["an export already"]);
    mount.remount();
    other.epoch(&mount, 1);
    let exported = mount.file("out").join(dataset.key(3));
    assert_eq!((exported.metadata().unwrap().nlink(), exported.metadata().unwrap().mode() & 0o777), (2, 0o444));
    assert_eq!(errno(fs::write(mount.path(&dataset.key(3)), "over")), libc::ETXTBSY);
    mount.run("unpin mnt/set").exits(1, &["export --release"]);
    mount.run("evict mnt/set").exits(1, &["pinned"]);
    super::flip_a_bit(&exported, 9);
    mount.run("verify mnt/set --repair").exits(1, &["repaired"]);
    assert_same(&fs::read(&exported).unwrap(), &dataset.content(3));

    mount.shell("cd out/set; echo mine >notes; ln class3/00003.bin ../../kept; cp -a class4 copy; rm -r class4; mv copy class4").succeeds();
    mount.run("verify mnt/set").exits(1, &["class4/00004.bin", "export it again"]);
    mount.run("export --release out/set").exits(0, &["holds other files"]);
    assert_eq!(names(mount.file("out/set")), ["class4", "notes"]);
    mount.shell("echo more >>mnt/set/class3/00003.bin").succeeds();
    assert_same(&fs::read(mount.file("kept")).unwrap(), &dataset.content(3));
    mount.run("evict mnt/set").succeeds();
    mount.run("export --release out/set").exits(1, &["not an export"]);
}

#[test]
fn an_export_that_cannot_work_says_why_and_leaves_nothing() {
    let (s3, elsewhere) = (S3::new(), SmallDisk::new(16));
    Dataset::put(&s3, "set", 4, 500 * KIB);
    let mount = Mount::new(&s3, "--cache-size 1MiB");
    mount
        .run(&format!("export mnt/set {}", elsewhere.path("out").display()))
        .exits(1, &["hard link", "choose a folder such as"]);
    mount.run("export mnt/set cache/out").exits(1, &["inside the cache folder"]);
    mount.run("export mnt/set .").exits(1, &["not empty"]);
    mount.run("export mnt/set out").exits(1, &["nothing was fetched"]);
    mount.run("export mnt/nothing out").exits(1, &["no such folder"]);
    assert_eq!(s3.take_fetched_bytes(), 0);
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Error(403, "AccessDenied")));
    mount.run("export mnt/set/class1 out").exits(1, &["access denied"]);
    assert!(!mount.file("out").exists());
    assert_eq!(mount.glance()["exports"], serde_json::json!([]));
}
