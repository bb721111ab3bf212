//! Opening a stored file for writing, which moves no data until something is written.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;

use super::stat;
use crate::support::*;

const SIZE: usize = 6 * MIB;

on_both_paths!(
    touch_moves_no_data,
    the_first_change_of_any_kind_fetches_the_file,
    a_first_write_follows_what_has_become_of_the_name,
);

fn open(mount: &Mount, path: &str) -> File {
    File::options().read(true).write(true).open(mount.path(path)).unwrap()
}

fn changed(at: usize, new: &[u8]) -> Vec<u8> {
    let mut content = bytes(1, SIZE);
    content.splice(at..(at + new.len()).min(SIZE), new.iter().copied());
    content
}

fn touch_moves_no_data(path: DataPath) {
    let s3 = S3::new();
    s3.put("cold", bytes(1, SIZE));
    s3.put("cached", bytes(2, SIZE));
    let mount = Mount::on(&s3, path, "");
    mount.read("cached");
    s3.take();
    mount.shell("cd mnt; : >> cold; : <> cold; touch -d @1000 cold cached").succeeds();
    mount.sync();
    assert_same(&mount.read("cached"), &bytes(2, SIZE));
    let transfers: Vec<Seen> =
        s3.take().into_iter().filter(|seen| matches!(seen.verb, Verb::Get | Verb::Put | Verb::Part)).collect();
    assert!(transfers.is_empty(), "{transfers:?}");
    assert_eq!(stat(&Mount::new(&s3, ""), "%Y", "cold cached"), "1000\n1000\n");
}

fn the_first_change_of_any_kind_fetches_the_file(path: DataPath) {
    let s3 = S3::new();
    for key in ["written", "appended", "mapped", "cut", "emptied", "grown", "twice"] {
        s3.put(key, bytes(1, SIZE));
    }
    let mount = Mount::on(&s3, path, "");
    open(&mount, "written").write_all_at(b"new", 5).unwrap();
    File::options().append(true).open(mount.path("appended")).unwrap().write_all(b"new").unwrap();
    // In a child, since a mapping's page fault would stall this process's own server.
    let through_mapping = "import mmap; f = open('mnt/mapped', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close(); m[5:8] = b'new'; m.close()";
    Ran::of(mount.program("python3").args(["-c", through_mapping]), b"").succeeds();
    open(&mount, "cut").set_len(5).unwrap();
    open(&mount, "emptied").set_len(0).unwrap();
    rustix::fs::fallocate(open(&mount, "grown"), rustix::fs::FallocateFlags::empty(), SIZE as u64, 3).unwrap();
    in_parallel(&[(open(&mount, "twice"), 5), (open(&mount, "twice"), 6)], |(file, at)| {
        file.write_all_at(b"n", *at).unwrap()
    });
    eventually("the mapping's write has arrived", || {
        mount.run("sync mnt").code == 0 && s3.get("mapped") == Some(changed(5, b"new"))
    });
    s3.assert_has("written", changed(5, b"new"));
    s3.assert_has("appended", changed(SIZE, b"new"));
    s3.assert_has("cut", &bytes(1, SIZE)[..5]);
    s3.assert_has("emptied", "");
    s3.assert_has("grown", changed(SIZE, &[0; 3]));
    s3.assert_has("twice", changed(5, b"nn"));
    assert!(!s3.has_seen(Verb::Get, "emptied"));
}

fn a_first_write_follows_what_has_become_of_the_name(path: DataPath) {
    let s3 = S3::new();
    let [renamed, unlinked, replaced] = ["renamed", "unlinked", "replaced"];
    for key in [renamed, unlinked, replaced] {
        s3.put(key, bytes(1, SIZE));
    }
    let mount = Mount::on(&s3, path, "");
    let files = [renamed, unlinked, replaced].map(|name| open(&mount, name));
    fs::rename(mount.path(renamed), mount.path("moved")).unwrap();
    fs::remove_file(mount.path(unlinked)).unwrap();
    s3.put(replaced, "somebody else's");
    mount.crash();
    for file in &files[..2] {
        file.write_all_at(b"new", 5).unwrap();
        let mut start = [0; 10];
        file.read_exact_at(&mut start, 0).unwrap();
        assert_eq!(start, changed(5, b"new")[..10]);
    }
    assert_eq!(errno(files[2].write_all_at(b"new", 5)), libc::ESTALE);
    drop(files);
    mount.sync();
    assert_eq!(s3.keys(), ["moved", replaced]);
    s3.assert_has("moved", changed(5, b"new"));
    s3.assert_has(replaced, "somebody else's");
}

#[test]
fn a_first_write_survives_a_restart() {
    let s3 = S3::new();
    s3.put("file", bytes(1, SIZE));
    let mount = Mount::of(&s3).killed_once_at("first-write").started();
    let file = open(&mount, "file");
    file.write_all_at(b"n", 5).unwrap();
    assert_eq!(mount.glance()["daemon_restarts"], 1);
    mount.crash();
    file.write_all_at(b"ew", 6).unwrap();
    drop(file);
    mount.sync();
    s3.assert_has("file", changed(5, b"new"));
}
