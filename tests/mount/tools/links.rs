//! `link`, and the commit protocols that are built on it.

use std::fs::{self, hard_link};
use std::io;

use super::stat;
use crate::support::*;

/// As Lance and Delta do it.
fn commit(node: &Mount, version: usize, content: &[u8]) -> io::Result<()> {
    let temporary = node.path(&format!("table/log/{version}.tmp{}", fastrand::u64(..)));
    fs::write(&temporary, content)?;
    let linked = hard_link(&temporary, node.path(&format!("table/log/{version}")));
    fs::remove_file(temporary).and(linked)
}

fn race_for_versions(s3: &S3, nodes: &[Mount]) {
    for version in 0..8 {
        // Equal bytes must not make two winners either.
        let content = |node: usize| bytes(if version % 2 == 0 { node as u64 } else { 9 }, 100);
        let outcomes: Vec<io::Result<()>> = std::thread::scope(|scope| {
            let racers: Vec<_> =
                (0..nodes.len()).map(|at| scope.spawn(move || commit(&nodes[at], version, &content(at)))).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });
        let winners: Vec<usize> = (0..nodes.len()).filter(|at| outcomes[*at].is_ok()).collect();
        assert_eq!(winners.len(), 1, "version {version}: {outcomes:?}");
        assert!(outcomes.into_iter().filter(Result::is_err).all(|lost| errno(lost) == libc::EEXIST));
        let key = format!("table/log/{version}");
        s3.assert_has(&key, content(winners[0]));
        for node in nodes {
            assert_same(&node.read(&key), &content(winners[0]));
        }
    }
    for node in nodes {
        node.sync();
    }
    assert_eq!(s3.keys().len(), 9, "{:?}", s3.keys());
}

#[test]
fn of_the_nodes_that_link_one_name_one_wins() {
    let s3 = S3::embedded();
    s3.put("table/log/first", "x");
    race_for_versions(&s3, &[(); 3].map(|()| Mount::new(&s3, "")));
}

#[test]
fn of_the_nodes_of_a_group_that_link_one_name_one_wins() {
    let s3 = S3::embedded();
    s3.put("table/log/first", "x");
    race_for_versions(&s3, &Cluster::new(&s3, 3).start::<3>(""));
}

#[test]
fn a_link_to_a_name_that_only_the_store_knows_gives_eexist_on_any_store() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "--negative-ttl 1h");
    s3.put("stored", bytes(1, 2 * MIB));
    mount.write("small", bytes(1, 100));
    mount.write("large", bytes(1, 9 * MIB));
    for (original, size) in [("small", 100), ("stored", 2 * MIB), ("large", 9 * MIB)] {
        let name = format!("{original}.final");
        assert!(!mount.path(&name).exists());
        s3.put(&name, bytes(1, size));
        assert_eq!(errno(hard_link(mount.path(original), mount.path(&name))), libc::EEXIST, "{original}");
        assert_same(&mount.read(&name), &bytes(1, size));
    }
    mount.sync();
}

#[test]
fn a_link_is_a_copy_with_the_same_attributes_on_any_store() {
    let s3 = S3::new();
    s3.put("stored", bytes(1, 3 * MIB));
    let mount = Mount::new(&s3, "");
    mount.write("small", "first");
    mount.write("large", bytes(2, 2 * MIB));
    mount.shell("cd mnt; chmod 750 *; ln -s small symlink; for name in *; do ln -P $name $name.2; done").succeeds();
    s3.assert_has("stored.2", bytes(1, 3 * MIB));
    s3.assert_has("large.2", bytes(2, 2 * MIB));
    s3.assert_has("symlink.2.rclonelink", "small");
    assert!(!s3.has_seen(Verb::Get, "stored"));
    let format = "%F %s %h %a %u %y";
    assert_eq!(stat(&mount, format, "*.2"), stat(&mount, format, "large small stored symlink"));
    mount.shell("cd mnt; echo second > small; rm stored large").succeeds();
    mount.sync();
    assert_eq!(mount.read("small.2"), b"first");
    assert_same(&mount.read("stored.2"), &bytes(1, 3 * MIB));
}

#[test]
fn a_commit_reaches_the_store_only_after_the_data_beside_it() {
    let s3 = S3::embedded();
    s3.put("table/log/first", "x");
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.writes() && seen.key == "table/data/part").then_some(Fault::Error(403, "AccessDenied")));
    mount.write("table/data/part", "rows");
    assert_eq!(errno(commit(&mount, 1, b"part")), libc::EIO);
    assert!(s3.get("table/log/1").is_none() && !mount.path("table/log/1").exists());
    s3.heal();
    commit(&mount, 1, b"part").unwrap();
    s3.assert_has("table/data/part", "rows");
}

#[test]
fn a_link_that_the_store_does_not_take_leaves_no_name() {
    let s3 = S3::embedded();
    s3.put("table/log/first", "x");
    let mount = Mount::new(&s3, "--store-timeout 1s");
    s3.fail(|seen| (seen.writes() && seen.key == "table/log/1").then_some(Fault::Error(503, "SlowDown")));
    assert_eq!(errno(commit(&mount, 1, b"x")), libc::EIO);
    s3.heal();
    mount.sync();
    assert_eq!((s3.keys().len(), names(mount.path("table/log")).len()), (1, 1));

    let mut answers_to_lose = 1..;
    s3.fail(move |seen| {
        (seen.writes() && seen.key == "table/log/1" && answers_to_lose.next() == Some(1)).then_some(Fault::LoseAnswer)
    });
    commit(&mount, 1, b"x").unwrap();
}

#[test]
fn a_lock_that_is_made_by_link_can_be_taken_again() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    mount.shell("cd mnt; echo me > mine; for turn in 1 2 3; do ln mine lock; rm lock; done; ln mine lock").succeeds();
    mount.sync();
    assert_eq!(s3.keys(), ["lock", "mine"]);
}

#[test]
fn with_fsync_local_a_link_does_not_wait_for_the_store() {
    let s3 = S3::embedded();
    s3.put("table/log/first", "x");
    let mount = Mount::new(&s3, "--fsync local");
    s3.hold_writes();
    commit(&mount, 1, b"x").unwrap();
    s3.heal();
    mount.sync();
    s3.assert_has("table/log/1", "x");
}

#[test]
fn a_link_has_its_one_outcome_through_a_restart() {
    for crash_point in ["created", "linked", "sent", "link-taken-back"] {
        for is_taken in [false, true].into_iter().filter(|is_taken| *is_taken || crash_point != "link-taken-back") {
            let s3 = S3::embedded();
            s3.put("original", "same");
            let mount = Mount::of(&s3).flags("--negative-ttl 1h").killed_once_at(crash_point).started();
            assert!(!mount.path("final").exists());
            if is_taken {
                s3.put("final", "same");
            }
            let linked = mount.shell("ln mnt/original mnt/final");
            assert_eq!(linked.err.contains("File exists"), is_taken, "{crash_point}: {}", linked.err);
            assert_eq!(
                (linked.code != 0, mount.glance()["daemon_restarts"].as_u64()),
                (is_taken, Some(1)),
                "{crash_point}"
            );
            mount.sync();
            assert_eq!(mount.read("final"), b"same");
        }
    }
}

#[test]
fn two_nodes_that_use_one_name_for_a_draft_or_a_hint_have_no_conflict() {
    let s3 = S3::new();
    let nodes = [Mount::new(&s3, ""), Mount::new(&s3, "")];
    let paths = ["table/_delta_log/1.json#1", "table/_delta_log/_last_checkpoint"];
    let mut opened = Vec::new();
    for node in &nodes {
        fs::create_dir_all(node.path("table/_delta_log")).unwrap();
        opened.push(paths.map(|path| fs::File::create(node.path(path)).unwrap()));
    }
    for (files, content) in opened.into_iter().zip(["first", "second"]) {
        for mut file in files {
            io::Write::write_all(&mut file, content.as_bytes()).unwrap();
            file.sync_all().unwrap();
        }
    }
    let commit = |node: &Mount| hard_link(node.path(paths[0]), node.path("table/_delta_log/1.json"));
    commit(&nodes[0]).unwrap();
    assert_eq!(errno(commit(&nodes[1])), libc::EEXIST);
    for node in &nodes {
        node.sync();
    }
    assert_eq!(s3.get(paths[0]), None);
    s3.assert_has(paths[1], "second");
    s3.assert_has("table/_delta_log/1.json", "first");
}

#[test]
fn a_link_changes_the_ctime_of_the_original() {
    let s3 = S3::new();
    s3.put("original", "bytes");
    let node = Mount::new(&s3, "");
    let before = stat(&node, "%z", "original");
    hard_link(node.path("original"), node.path("copy")).unwrap();
    eventually("it has changed", || stat(&node, "%z", "original") != before);
}
