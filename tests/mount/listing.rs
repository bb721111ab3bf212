//! Names: what is listed, what it costs, and how long it is trusted.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

on_both_paths!(
    keys_that_cannot_be_names_are_skipped_and_counted,
    odd_names_are_listed_and_read_exactly,
    a_folder_hides_a_file_wherever_the_page_ends,
    one_name_among_a_million_costs_a_few_requests,
    a_long_listing_needs_only_listing_requests,
    a_listed_tree_is_free_after_a_remount,
    there_is_plenty_of_free_space,
);

fn keys_that_cannot_be_names_are_skipped_and_counted(path: DataPath) {
    let s3 = S3::embedded();
    for key in ["a//b", "a/../c", "a/bell\u{7}", &format!("a/{}", "x".repeat(300)), "a/ok"] {
        s3.put(key, "fine");
    }
    let mount = Mount::on(&s3, path, "");
    assert_eq!(names(mount.path("a")), ["ok"]);
    assert_eq!(mount.read("a/ok"), b"fine");
    assert_eq!(mount.status("a")["skipped_keys"], 4);
    assert_eq!(errno(fs::metadata(mount.path("a/bell\u{7}"))), libc::ENOENT);
}

pub const ODD_NAMES: [&str; 11] = [" a b ", "#1", "%20", "*", "+", "<&>", "?", "[", "x#1", "é", "日本語"];

fn odd_names_are_listed_and_read_exactly(path: DataPath) {
    let s3 = S3::new();
    for name in ODD_NAMES {
        s3.put(&format!("{name}/{name}"), name);
    }
    let mount = Mount::on(&s3, path, "");
    for name in ODD_NAMES {
        assert_eq!(mount.read(&format!("{name}/{name}")), name.as_bytes());
        assert_eq!(names(mount.path(name)), [name]);
    }
    assert_eq!(names(mount.path("")), ODD_NAMES);
}

fn a_folder_hides_a_file_wherever_the_page_ends(path: DataPath) {
    let s3 = S3::embedded();
    for key in ["a", "foo", "foo-1", "foo.txt", "foo/bar", "z"] {
        s3.put(key, "x");
    }
    for page_size in 1..=5 {
        s3.contents().page_size = Some(page_size);
        let mount = Mount::on(&s3, path, "");
        if page_size % 2 == 0 {
            assert!(mount.path("foo").is_dir() && mount.path("foo-1").is_file());
        }
        assert_eq!(names(mount.path("")), ["a", "foo", "foo-1", "foo.txt", "z"]);
        assert_eq!(names(mount.path("foo")), ["bar"]);
    }
}

fn one_name_among_a_million_costs_a_few_requests(path: DataPath) {
    let s3 = S3::embedded();
    s3.put("huge/5", "found");
    s3.put("huge/5/", "");
    s3.put("huge/7", "found");
    let filler = s3.contents().objects["huge/7"].clone();
    s3.contents().objects.extend((0..1_000_000).map(|n| (format!("huge/{}-{n:06}", n % 10), filler.clone())));
    let mount = Mount::on(&s3, path, "");
    s3.take();
    assert_eq!(mount.read("huge/7"), b"found");
    assert!(mount.path("huge/5").is_dir());
    assert!(s3.take().len() <= 12);
}

fn a_long_listing_needs_only_listing_requests(path: DataPath) {
    let s3 = S3::new();
    in_parallel(&(0..2000).collect::<Vec<_>>(), |n| s3.put(&format!("many/{n}"), "abc"));
    let mount = Mount::on(&s3, path, "");
    s3.take();
    assert_eq!(
        mount.shell("ls -l mnt/many").succeeds().out.lines().filter(|line| line.starts_with("-rw-r--r--")).count(),
        2000
    );
    let seen = s3.take();
    assert!(seen.len() <= 5 && seen.iter().all(|seen| seen.verb == Verb::List), "{seen:?}");
}

fn a_listed_tree_is_free_after_a_remount(path: DataPath) {
    let s3 = S3::new();
    Dataset::put(&s3, "set", 100, 10);
    let mut mount = Mount::on(&s3, path, "");
    let walk = |mount: &Mount| {
        files_below(&mount.path("")).iter().map(|file| file.metadata().unwrap().ino()).collect::<Vec<_>>()
    };
    let inodes = walk(&mount);
    mount.remount();
    s3.take();
    assert_eq!((walk(&mount), inodes.len()), (inodes, 100));
    assert_eq!(s3.take().len(), 0);
}

fn there_is_plenty_of_free_space(path: DataPath) {
    let s3 = S3::new();
    let space = rustix::fs::statvfs(Mount::on(&s3, path, "").path("")).unwrap();
    assert!(space.f_bavail * space.f_frsize > 100 << 40 && space.f_favail > 1 << 30);
}

#[test]
fn outside_changes_show_once_the_ttl_has_passed() {
    let s3 = S3::new();
    s3.put("d/changed", "old");
    s3.put("d/gone/file", "old");
    let mount = Mount::new(&s3, "--metadata-ttl 300ms");
    assert_eq!((files_below(&mount.path("")).len(), mount.read("d/changed")), (2, b"old".to_vec()));
    s3.put("d/changed", "newer");
    s3.delete("d/gone/file");
    s3.put("d/new", "new");
    eventually("the listing follows", || names(mount.path("d")) == ["changed", "new"]);
    eventually("the file follows", || mount.read("d/changed") == b"newer" && !mount.path("d/gone").exists());
    eventually("the old version leaves the cache", || mount.cache_files().len() == 1);
}

#[test]
fn a_new_object_opens_although_its_folder_was_listed_without_it() {
    let s3 = S3::new();
    s3.put("d/old", "x");
    let mount = Mount::new(&s3, "");
    assert_eq!(names(mount.path("d")), ["old"]);
    assert!(!mount.path("d/shard").exists());
    s3.put("d/shard", "saved elsewhere");
    eventually("the negative TTL passes", || mount.path("d/shard").exists());
    assert_eq!(names(mount.path("d")), ["old", "shard"]);
}

#[test]
fn names_in_use_are_refreshed_before_they_expire() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 10, 10);
    let (listed, mount) = (std::time::Instant::now(), Mount::new(&s3, "--metadata-ttl 6s"));
    assert_eq!(files_below(&mount.path("")).len(), 10);
    dataset.epoch(&mount, 0);
    s3.take();
    eventually("a refresh is sent", || {
        dataset.epoch(&mount, 0);
        s3.count(Verb::List) > 0
    });
    assert!(listed.elapsed().as_secs() >= 2, "it refreshed names that were still young");
    eventually("each folder is listed again", || {
        dataset.epoch(&mount, 0);
        s3.count(Verb::List) >= 12
    });
    assert_eq!(s3.count(Verb::Get), 0);
}

#[test]
fn a_folder_that_has_expired_costs_one_request_however_many_of_its_files_are_opened() {
    let s3 = S3::embedded();
    (0..20).for_each(|n| s3.put(&format!("{n}"), "old"));
    let mut mount = Mount::new(&s3, "--metadata-ttl 5s");
    mount.run("warm mnt").succeeds();
    let listed = std::time::Instant::now();
    s3.put("19", "new");
    eventually("the listing expires", || listed.elapsed().as_secs() >= 5);
    mount.remount();
    s3.take();
    assert_eq!((0..20).filter(|n| mount.read(&n.to_string()) == b"new").count(), 1);
    assert_eq!(s3.count(Verb::List), 1);
}

#[test]
fn a_walk_lists_folders_before_it_reaches_them() {
    let s3 = S3::new();
    Dataset::put(&s3, "set", 10, 10);
    let mount = Mount::new(&s3, "");
    assert_eq!(names(mount.path("set")).len(), 10);
    s3.take();
    for class in ["class0", "class1"] {
        assert_eq!(names(mount.path("set").join(class)).len(), 1);
    }
    eventually("all ten are listed", || s3.count(Verb::List) == 10);
}

#[test]
fn a_flat_folder_is_listed_with_several_requests_at_once() {
    let s3 = S3::new();
    let expected: Vec<String> = (0..9000).map(|number| format!("image {number:05}.jpg")).collect();
    in_parallel(&expected, |name| s3.put(&format!("flat/{name}"), ""));
    let mount = Mount::new(&s3, "");
    assert!(mount.path("flat").is_dir());
    // The fourth page is answered only once a later one has been asked for.
    let mut continuations = Vec::new();
    let mut is_ahead = false;
    s3.fail(move |seen| {
        is_ahead |= seen.query.contains("start-after");
        if seen.query.contains("continuation-token") && !continuations.contains(&seen.query) {
            continuations.push(seen.query.clone());
        }
        (continuations.len() >= 3 && !is_ahead).then_some(Fault::Hold)
    });
    s3.take();
    assert_eq!(names(mount.path("flat")), expected);
    assert!(s3.count(Verb::List) <= 18, "{:?}", s3.take());
}

#[test]
fn an_empty_page_that_is_not_the_last_hides_nothing() {
    let s3 = S3::embedded();
    s3.put("d/file", "here");
    let mount = Mount::new(&s3, "");
    s3.contents().first_pages_are_empty = true;
    assert_eq!((mount.read("d/file"), names(mount.path("d"))), (b"here".to_vec(), vec!["file".to_owned()]));
}

#[test]
fn many_lookups_turn_into_one_listing() {
    let s3 = S3::new();
    (0..200).for_each(|n| s3.put(&format!("d/{n}"), "x"));
    let mount = Mount::new(&s3, "");
    s3.take();
    assert!((0..200).all(|n| mount.path(&format!("d/{n}")).is_file()));
    assert!(s3.take().len() < 20);
}

#[test]
fn a_folder_can_be_read_from_any_offset() {
    let s3 = S3::embedded();
    s3.contents().page_size = Some(70);
    (0..3000).for_each(|n| s3.put(&format!("{n}"), "x"));
    let mount = Mount::new(&s3, "");
    let mut folder = rustix::fs::Dir::new(fs::File::open(mount.path("")).unwrap()).unwrap();
    let all: Vec<_> = folder.by_ref().map(Result::unwrap).collect();
    assert_eq!(all.len(), 3002);
    for index in [2500, 0, 1, 2, 1700] {
        folder.seek(all[index].offset()).unwrap();
        assert_eq!(folder.next().unwrap().unwrap().file_name(), all[index + 1].file_name());
    }
}

#[test]
fn a_folder_that_vanishes_while_it_is_being_listed_can_come_back() {
    let s3 = S3::embedded();
    s3.put("folder/old", "1");
    let mount =
        Mount::of(&s3).flags("--metadata-ttl forever").variable("FAILPOINTS", "dropping-tree=sleep(400)").started();
    assert_eq!(names(mount.path("folder")), ["old"]);
    s3.delete("folder/old");
    // The folder's own listing ends while its parent's is dropping it.
    let mut asked = None;
    s3.fail(move |seen| {
        let is_early = seen.query.contains("prefix=folder")
            && asked.get_or_insert_with(std::time::Instant::now).elapsed().as_millis() < 200;
        is_early.then_some(Fault::Hold)
    });
    mount.run("refresh mnt").succeeds();
    s3.put("folder/new", "2");
    mount.run("refresh mnt").succeeds();
    assert_eq!(names(mount.path("folder")), ["new"]);
}
