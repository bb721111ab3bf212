//! Root controls any user's mount, and that user's daemon gains nothing by it.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::{Value, json};

use super::mock_daemon::{Machine, MockDaemon, NOBODY, SECRET_TEXT, backlog, hide_other_mounts};
use crate::support::*;

fn rights() -> Value {
    json!({ "mode": 0o777, "uid": NOBODY, "gid": NOBODY })
}

fn file_link(path: &str, cached: Value) -> Value {
    json!({ "file": { "path": path, "cached": cached, "rights": rights() } })
}

fn folder_link(path: &str) -> Value {
    json!({ "folder": { "path": path, "rights": rights() } })
}

fn claim_export(machine: &Machine, folder: &str, links: &[Value]) -> MockDaemon {
    let exports = json!([{ "folder": machine.path(folder), "links": machine.list_links(links) }]);
    MockDaemon::start(&machine.path("user/cache"), move |request| match request {
        "exports" => exports.clone(),
        _ => Value::Null,
    })
}

#[test]
fn a_release_removes_nothing_outside_the_export() {
    let mut machine = Machine::new();
    machine.mount_as_user("user/mnt", &machine.path("user/cache"));
    let before = machine.vault();
    for way_out in [machine.path("vault").to_str().unwrap(), "../../vault", "link"] {
        let script = "mkdir -p user/out; ln -sfn ../../vault user/out/link; chown -hR 65534 user/out";
        machine.root.shell(script).succeeds();
        let links = [
            file_link(&format!("{way_out}/secret"), json!(["", machine.inode("vault/secret")])),
            file_link(&format!("{way_out}/empty"), Value::Null),
            folder_link(&format!("{way_out}/folder")),
        ];
        let daemon = claim_export(&machine, "user/out", &links);
        machine.root.run("export --release user/out");
        assert!(daemon.requests().contains(&"exports".into()));
        assert_eq!(machine.vault(), before, "{way_out}");
    }
}

#[test]
fn a_release_removes_nothing_that_the_daemons_user_could_not() {
    let mut machine = Machine::new();
    machine.mount_as_user("user/mnt", &machine.path("user/cache"));
    let before = machine.vault();
    let daemon = claim_export(&machine, "vault", &[file_link("empty", Value::Null), folder_link("folder")]);
    machine.root.run("export --release vault");
    assert!(daemon.requests().contains(&"exports".into()));
    assert_eq!(machine.vault(), before);
}

#[test]
fn a_release_of_roots_own_export_follows_no_symlink_that_was_put_in_it() {
    let machine = Machine::new();
    let mount = Mount::with_arguments("src mnt --cache-dir cache");
    mount.shell("mkdir -p src/set/given; : >src/set/given/empty").succeeds();
    let mount = mount.started();
    mount.run("export mnt/set out").succeeds();
    // Whoever owns a folder of the export can do this.
    fs::remove_dir_all(mount.file("out/given")).unwrap();
    symlink(machine.path("vault"), mount.file("out/given")).unwrap();
    let before = machine.vault();
    mount.run("export --release out").exits(0, &["holds other files"]);
    assert_eq!(machine.vault(), before);
}

#[test]
fn an_export_gives_away_no_file_and_makes_nothing_outside_its_folder() {
    let machine = Machine::new();
    let before = machine.vault();
    let secret = json!([machine.path("vault/secret"), machine.inode("vault/secret")]);
    let way_out = json!({ "symlink": { "path": "link", "target": b"../../vault" } });
    let lists = [
        vec![file_link("taken", secret)],
        vec![folder_link("../../vault/made")],
        vec![folder_link("../made")],
        vec![file_link(machine.path("vault/made").to_str().unwrap(), Value::Null)],
        vec![way_out, file_link("link/made", Value::Null)],
    ];
    for links in lists {
        let _daemon = MockDaemon::with_job_output(&machine, &machine.list_links(&links));
        let ran = machine.root.run("export user/cache/set user/out");
        assert_eq!(machine.vault(), before, "{links:?}");
        ran.exits(1, &["cannot make"]);
        assert_eq!(names(machine.path("user")), ["cache", "mnt"], "{links:?}");
    }
}

#[test]
fn a_snapshot_neither_reads_nor_removes_a_file_of_roots() {
    let machine = Machine::new();
    let before = machine.vault();
    symlink(machine.path("vault"), machine.path("user/link")).unwrap();
    for made in ["vault/secret", "user/link/secret"] {
        let _daemon = MockDaemon::with_job_output(&machine, &machine.path(made));
        let ran = machine.root.run("snapshot user/cache/set -o user/snapshot");
        assert_eq!(machine.vault(), before, "{made}");
        ran.exits(1, &[made]);
        assert!(!machine.path("user/snapshot").exists());
    }
}

#[test]
fn a_save_reads_only_the_users_files_and_writes_only_in_its_folder() {
    let machine = Machine::new();
    let script = "echo staged >user/staged; chown 65534 user/staged; mkdir saved; ln -s ../vault saved/link";
    machine.root.shell(script).succeeds();
    let before = machine.vault();
    let stuck = |path: &str, staged: &str| {
        json!({
            "path": path, "action": "upload", "state": "conflict", "bytes": 1, "reason": "stuck",
            "staged_file": machine.path(staged), "age_seconds": 0.0,
        })
    };
    let uploads = backlog(&[
        stuck("taken", "vault/secret"),
        stuck("../vault/climbed", "user/staged"),
        stuck(machine.path("vault/absolute").to_str().unwrap(), "user/staged"),
        stuck("link/followed", "user/staged"),
        stuck("sound/file", "user/staged"),
    ]);
    let _daemon = MockDaemon::start(&machine.path("user/cache"), move |_| uploads.clone());
    let ran = machine.root.run("uploads user/cache save saved");
    assert_eq!(machine.vault(), before);
    assert_ne!(fs::read_to_string(machine.path("saved/taken")).unwrap_or_default(), SECRET_TEXT);
    ran.exits(1, &["cannot save"]);
    assert_eq!(fs::read_to_string(machine.path("saved/sound/file")).unwrap(), "staged\n");
}

#[test]
fn the_doctor_writes_in_no_folder_that_the_daemons_user_could_not() {
    let machine = Machine::new();
    let status = machine.status("vault");
    let _daemon = MockDaemon::start(&machine.path("user/cache"), move |request| match request {
        "status" => status.clone(),
        _ => json!([]),
    });
    assert!(machine.root.run("doctor user/cache").exits(1, &[]).out.contains("cannot write in"));
}

#[test]
fn a_benchmark_in_a_users_mount_runs_with_that_users_rights() {
    let machine = Machine::new();
    let status = machine.status("user/cache");
    let _daemon = MockDaemon::start(&machine.path("user/cache"), move |request| match request {
        "status" => status.clone(),
        "evict" => json!({ "files": 0, "bytes": 0, "pinned_files": 0, "open_files": 0 }),
        _ => backlog(&[]),
    });
    let script = "$TIERFS bench user/cache/set --workload checkpoint --size 1MiB --ranks 2 \
        --before-cold 'stat -c \"written by %u\" user/cache/set/*/checkpoint/*'";
    machine.root.shell(script).exits(0, &["written by 65534"]);
    assert_eq!(names(machine.path("user/cache/set")), [""; 0]);
}

#[test]
fn a_users_mount_cannot_stand_for_roots_daemon() {
    let mut machine = Machine::new();
    let roots = Mount::with_arguments("src mnt --cache-dir cache");
    roots.shell("mkdir src").succeeds();
    let roots = roots.started();
    machine.mount_as_user("user/mnt", &roots.file("cache"));
    machine.root.run("evict user/mnt").exits(1, &["does not belong"]);
    machine.root.run("unmount user/mnt --force").succeeds();
    assert!(!fs::read_to_string("/proc/thread-self/mountinfo").unwrap().contains("/user/mnt "));
    roots.run("status mnt").succeeds();
}

#[test]
fn a_socket_in_somebody_elses_folder_gets_no_request() {
    let machine = Machine::new();
    machine.root.shell("mkdir -m 1777 public").succeeds();
    let status = machine.status("public");
    let daemon = MockDaemon::start(&machine.path("public"), move |_| status.clone());
    machine.root.run("status public/data").exits(1, &["not in a tierfs mount"]);
    // The file's owner says nothing about who listens.
    machine.root.shell("chown 0 public/control.sock").succeeds();
    machine.root.run("status public/data").exits(1, &["does not belong"]);
    assert_eq!(daemon.requests(), [""; 0]);
}

#[test]
fn a_user_sends_nothing_to_another_users_daemon() {
    let machine = Machine::new();
    let status = machine.status("user/cache");
    let daemon = MockDaemon::start(&machine.path("user/cache"), move |_| status.clone());
    let script = "cp $TIERFS tierfs; setpriv --reuid 65533 --regid 65533 --clear-groups ./tierfs status user/cache";
    machine.root.shell(script).exits(1, &["only the mount's owner"]);
    assert_eq!(daemon.requests(), [""; 0]);
}

#[test]
fn an_unmount_follows_no_symlink_that_is_swapped_in_meanwhile() {
    let mut machine = Machine::new();
    machine.root.shell("mkdir -p user/above/folder; chown -R 65534 user/above").succeeds();
    machine.root.shell("mount -t tmpfs none vault/folder; : >vault/folder/mounted").succeeds();
    machine.mount_as_user("user/above/folder", &machine.path("user/cache"));
    let user = machine.path("user");
    let _daemon = MockDaemon::start(&machine.path("user/cache"), move |request| {
        if request == "sync" {
            fs::rename(user.join("above"), user.join("moved")).unwrap();
            symlink("../vault", user.join("above")).unwrap();
        }
        backlog(&[])
    });
    let ran = machine.root.run("unmount user/above/folder");
    let is_still_mounted = machine.path("vault/folder/mounted").exists();
    machine.root.shell("umount -l user/moved/folder vault/folder");
    assert!(is_still_mounted);
    ran.exits(1, &["cannot unmount"]);
}

#[test]
fn the_mount_helper_does_not_take_a_users_mount_for_its_own() {
    hide_other_mounts();
    let shell = Mount::with_arguments("");
    let script = format!("{USER_MOUNT}; ln -s tierfs mount.tierfs; ./mount.tierfs src mnt -o cache-dir=roots");
    shell.shell(&script).exits(1, &["a tierfs mount already"]);
}

#[test]
fn no_name_from_a_daemon_can_steer_the_terminal() {
    let machine = Machine::new();
    let name = "a\u{1b}[2J\u{9b}2J\u{7f}";
    let mut status = machine.status("user/cache");
    status["exports"] = json!([name]);
    let _daemon = MockDaemon::start(&machine.path("user/cache"), move |_| status.clone());
    for command in ["status user/cache", "status user/cache --json"] {
        let out = machine.root.run(command).succeeds().out;
        assert!(out.contains("2J") && !out.contains(|c: char| c.is_control() && c != '\n'), "{out:?}");
    }
    assert_eq!(machine.root.run("status user/cache --json").json()["exports"][0], name);
}

/// Mounts `src` as `nobody`, with the device mode that distributions ship. It needs a private table of mounts.
const USER_MOUNT: &str = r#"
    mkdir -p dev src/set/sub; echo hello >src/set/sub/file
    cp "$TIERFS" tierfs; chmod 755 .; chown -R 65534:65534 .
    mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse; umount -l dev
    user="setpriv --reuid 65534 --regid 65534 --clear-groups"
    $user ./tierfs mount src mnt --cache-dir cache --scratch '*.tmp'
    trap './tierfs unmount --force mnt 2>/dev/null || true' EXIT"#;

#[test]
fn root_controls_an_ordinary_users_real_mount() {
    hide_other_mounts();
    let shell = Mount::with_arguments("");
    let script = r#"
        mkdir -m 700 roots
        $user sh -c 'echo unsent >mnt/file.tmp'
        for command in 'status mnt' 'warm mnt/set' 'verify mnt/set' 'doctor mnt' 'snapshot mnt/set -o roots/snapshot' \
            'uploads mnt/file.tmp save roots' 'export mnt/set out'; do
            ./tierfs $command >&2
        done
        grep -c sub/file roots/snapshot; cat roots/file.tmp; $user cat out/sub/file; stat -c %u out out/sub/file
        ./tierfs export --release out >&2; test ! -e out
        if ./tierfs export mnt/set roots/out; then exit 3; fi
        ./tierfs unmount mnt"#;
    let ran = shell.shell(&format!("{USER_MOUNT}{script}")).exits(0, &["rights of the mount's owner"]);
    assert_eq!(ran.out, "1\nunsent\nhello\n65534\n65534\n");
}

#[test]
fn a_user_controls_their_own_mount_from_a_container_in_which_they_are_root() {
    hide_other_mounts();
    let shell = Mount::with_arguments("");
    shell
        .shell(&format!("{USER_MOUNT}; $user unshare --user --map-root-user --pid --fork ./tierfs status mnt"))
        .succeeds();
}
