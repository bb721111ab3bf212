//! Two users of one mount: each can run the commands, and gets nothing of the other's through them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::support::*;

const ALICE: u32 = 61001;
const BOB: u32 = 61002;
const TEAM: u32 = 61100;
/// In each of Bob's names and bytes.
const SECRET: &str = "classified";

struct Node {
    mount: Mount,
    s3: S3,
}

impl Node {
    /// Bob has a private folder and a private file, and anybody may read `public`.
    fn new(flags: &str) -> Self {
        let s3 = S3::embedded();
        Dataset::put(&s3, "public", 4, 100 * KIB);
        let mount = Mount::new(&s3, &format!("--allow-other --dir-mode 777 {flags}"));
        mount.shell("chmod 755 .; cp $TIERFS tierfs; mkdir -m 1777 out").succeeds();
        let node = Self { mount, s3 };
        node.run(
            BOB,
            "umask 77; mkdir -p mnt/bob/classified; echo classified | tee mnt/bob/classified/file >mnt/diary",
        )
        .succeeds();
        node.run(BOB, "./tierfs sync mnt").succeeds();
        node
    }

    fn command(&self, uid: u32, script: &str) -> std::process::Command {
        let groups = if uid == ALICE { format!("--groups={TEAM}") } else { "--clear-groups".into() };
        let mut command = self.mount.program("setpriv");
        command.args([&format!("--reuid={uid}"), &format!("--regid={uid}"), &groups, "sh", "-ec", script]);
        command
    }

    fn run(&self, uid: u32, script: &str) -> Ran {
        Ran::of(&mut self.command(uid, script), b"")
    }

    /// Runs a command as Alice, who must not get to see anything of Bob's.
    #[track_caller]
    fn alice(&self, arguments: &str) -> Ran {
        let ran = self.run(ALICE, &format!("./tierfs {arguments}"));
        assert!(!ran.out.contains(SECRET) && !ran.err.contains(SECRET), "{arguments}: {}{}", ran.out, ran.err);
        ran
    }

    #[track_caller]
    fn report(&self, uid: u32, arguments: &str) -> Value {
        let arguments = format!("--json {arguments}");
        let ran = if uid == ALICE { self.alice(&arguments) } else { self.run(uid, &format!("./tierfs {arguments}")) };
        ran.succeeds().json()
    }

    /// The file stays open and half written until the child's input is closed.
    fn keep_open(&self, uid: u32, job: &str, path: &str) -> Child {
        let mut command = self.command(uid, &format!("exec 3>mnt/{path}; echo half >&3; read _ || true"));
        let child = command.env("TIERFS_JOB", job).stdin(Stdio::piped()).spawn().unwrap();
        eventually("it is open", || self.mount.upload(path)["bytes"] == 5);
        child
    }

    /// Another writer stores "theirs" while the user's file is still on its way.
    fn lose_a_conflict(&self, uid: u32, path: &str, script: &str) {
        self.s3.hold_writes_of_files();
        self.run(uid, script).succeeds();
        self.s3.put(path, "theirs");
        self.s3.heal();
        eventually("it is in conflict", || self.mount.upload(path)["state"] == "conflict");
    }
}

#[test]
fn a_user_runs_each_command_on_what_they_may_read() {
    let node = Node::new("");
    assert_eq!(node.report(ALICE, "warm mnt")["files"], 4);
    assert_eq!(node.report(BOB, "warm mnt")["files"], 6);
    assert_eq!(node.report(ALICE, "warm mnt --check")["done_files"], 4);
    assert_eq!(node.report(ALICE, "verify mnt --store")["files"], 4);
    assert_eq!(node.report(ALICE, "status mnt")["cached_files"], 4);
    assert_eq!(node.report(ALICE, "jobs mnt").as_array().unwrap().len(), 3);

    node.s3.put("public/new", "x");
    let listed = |uid| node.report(uid, "refresh mnt")["listed_folders"].as_u64().unwrap();
    let by_alice = listed(ALICE);
    assert_eq!(node.mount.read("public/new"), b"x");
    assert_eq!(listed(BOB), by_alice + 2);

    node.run(ALICE, "echo result >mnt/result; ./tierfs sync mnt").succeeds();
    node.s3.assert_has("result", "result\n");
    let ledger = node.report(ALICE, "ledger mnt");
    let kinds: Vec<_> = ledger.as_array().unwrap().iter().map(|record| record["kind"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["warm", "verify", "drain"]);
    assert_eq!(node.mount.run("jobs mnt --json").json()[1]["user"], BOB);
}

#[test]
fn the_rest_stays_with_the_owner() {
    let node = Node::new("");
    node.mount.run("pin mnt/public").succeeds();
    for arguments in [
        "unmount mnt",
        "unmount mnt --force",
        "reload mnt",
        "restart mnt",
        "evict mnt",
        "report mnt",
        "release mnt 127.0.0.1:1",
        "status mnt --group",
        "warm mnt --group",
        "unpin mnt --group",
        "pin mnt/public --native",
        "warm mnt/public --metadata-only --pin",
        "snapshot mnt/public -o out/snapshot",
        "export mnt/public out/export",
        "refresh mnt",
    ] {
        node.alice(arguments).exits(1, &["only the mount's owner and root"]);
    }
    assert_eq!(node.report(ALICE, "unpin mnt")["removed_pins"], 0);
    assert_eq!(node.mount.counter("pins"), 1);
}

#[test]
fn a_mount_without_allow_other_takes_no_command_from_another_user() {
    let mount = Mount::new(&S3::new(), "");
    mount.shell_as_another_user("./tierfs status mnt").exits(1, &["only the mount's owner"]);
}

#[test]
fn a_path_is_judged_as_the_user_and_a_refusal_does_not_tell_what_exists() {
    let node = Node::new("");
    node.run(ALICE, "ln -s bob mnt/link; ln -s ../mnt/bob out/link").succeeds();
    for command in ["warm", "pin", "verify", "status", "refresh"] {
        for path in ["mnt/bob", "mnt/bob/absent", "mnt/diary", "mnt/public/../bob", "out/link"] {
            node.alice(&format!("{command} {path}")).exits(1, &["permission denied"]);
        }
        node.run(ALICE, &format!("./tierfs {command} mnt/bob/classified/file")).exits(1, &["permission denied"]);
    }
    node.run(ALICE, "./tierfs warm mnt/link/classified").exits(1, &["no such file"]);
    let list = "printf 'bob/classified/file\\nbob/absent\\n' | ./tierfs warm mnt --from-file - --json";
    let report = node.run(ALICE, list).exits(1, &[]).json();
    assert_eq!([&report["missing"][0]["reason"], &report["missing"][1]["reason"]], ["permission denied"; 2]);

    node.mount.shell(&format!("mkdir -m 750 mnt/team; chgrp {TEAM} mnt/team; echo x >mnt/team/file")).succeeds();
    node.mount.sync();
    assert_eq!(node.report(ALICE, "warm mnt/team")["files"], 1);
    node.run(BOB, "./tierfs warm mnt/team").exits(1, &["permission denied"]);
}

#[test]
fn a_folder_that_is_private_on_one_node_is_so_for_the_commands_on_the_next() {
    let mut node = Node::new("");
    node.mount.unmount();
    node.mount.shell("rm -r cache").succeeds();
    node.mount.start();
    assert_eq!(node.report(ALICE, "status mnt")["files"], 4);
    assert_eq!(node.report(ALICE, "warm mnt")["files"], 4);
}

#[test]
fn a_job_is_only_its_users_and_goes_on_as_that_user_after_a_crash() {
    let node = Node::new("");
    let id = &node.report(BOB, "warm mnt/bob/classified mnt/public --bandwidth 1KB/s --background")["id"];
    assert_eq!(node.report(ALICE, "jobs mnt"), Value::Array(Vec::new()));
    assert_eq!(node.report(ALICE, "status mnt")["running_jobs"], Value::Array(Vec::new()));
    for action in ["wait", "cancel"] {
        node.alice(&format!("jobs mnt {action} {id}")).exits(1, &["there is no job"]);
    }
    assert_eq!(node.report(BOB, &format!("jobs mnt cancel {id}"))["state"], "cancelled");

    node.mount.run("evict mnt").succeeds();
    node.s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    let id = &node.report(ALICE, "warm mnt --background")["id"];
    node.mount.crash();
    node.s3.heal();
    assert_eq!(node.report(ALICE, &format!("jobs mnt wait {id}"))["done_files"], 4);
}

#[test]
fn one_users_jobs_leave_room_for_anothers() {
    let node = Node::new("");
    node.s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    for _ in 0..8 {
        node.alice("warm mnt/public --background").succeeds();
    }
    node.alice("warm mnt/public --background").exits(1, &["8 jobs are running"]);
    assert_eq!(node.report(BOB, "warm mnt/public --dry-run")["files"], 4);
    node.s3.heal();
}

#[test]
fn each_user_has_pins_of_their_own_within_a_quota() {
    let mut node = Node::new("--user-pin-quota 500KiB");
    Dataset::put(&node.s3, "more", 2, 100 * KIB);
    node.mount.run("refresh mnt").succeeds();
    node.alice("pin mnt").exits(1, &["that you may not read"]);
    node.alice("pin mnt/public").succeeds();
    node.alice("pin mnt/public").succeeds();
    node.alice("pin mnt/more").exits(1, &["each user may pin 500"]);
    assert_eq!(node.mount.status("more")["cached_bytes"], 0);
    node.run(BOB, "./tierfs pin mnt/more").succeeds();

    node.mount.remount();
    assert_eq!(node.report(BOB, "unpin mnt/public")["removed_pins"], 0);
    node.mount.run("evict mnt").exits(1, &["6 pinned files"]);
    let usage = &node.report(ALICE, "status mnt")["user_pins"];
    assert_eq!((usage.as_array().unwrap().len(), &usage[0]["user"]), (1, &ALICE.into()));

    // Everybody sees the same names, so a user's pin does not freeze them.
    node.s3.put("public/new", "x");
    node.run(BOB, "./tierfs refresh mnt/public; cat mnt/public/new").succeeds();
    assert_eq!(node.report(ALICE, "unpin mnt")["removed_pins"], 1);
    assert_eq!(node.mount.run("unpin mnt --json").json()["removed_pins"], 1);
    node.mount.run("evict mnt").succeeds();
}

#[test]
fn a_pin_that_outgrows_the_quota_ends_and_the_ledger_says_so() {
    let node = Node::new("--user-pin-quota 500KiB");
    let script = "mkdir mnt/set; ./tierfs pin mnt/set; ./tierfs pin mnt/public
        head -c 2M /dev/zero >mnt/set/large; ./tierfs sync mnt";
    node.run(ALICE, script).succeeds();
    eventually("the pin has ended", || node.alice("ledger mnt --failed").out.contains("outgrown the quota"));
    assert_eq!(node.mount.counter("pins"), 1);
    assert_eq!(node.mount.status("set")["pinned_bytes"], 0);
}

#[test]
fn a_stuck_upload_is_seen_saved_and_discarded_only_by_its_writer() {
    let node = Node::new("");
    let path = "bob/classified/checkpoint";
    node.lose_a_conflict(BOB, path, &format!("head -c 3000000 /dev/urandom | tee out/expected >mnt/{path}"));
    assert_eq!(node.report(ALICE, "uploads mnt")["pending_uploads"], 0);
    assert_eq!(node.report(ALICE, "status mnt")["conflicts"], 0);
    node.alice("sync mnt").succeeds();
    for (action, verb) in [("save out/alice", "saved"), ("discard", "discarded"), ("retry", "retried")] {
        for tree in ["", path] {
            assert_eq!(node.report(ALICE, &format!("uploads mnt/{tree} {action}"))[verb], 0);
        }
    }

    node.run(BOB, "./tierfs sync mnt").exits(1, &[path, "in conflict"]);
    node.run(BOB, &format!("./tierfs uploads mnt save out/bob; cmp out/expected out/bob/{path}")).succeeds();
    node.mount.run("uploads mnt save out/root").succeeds();
    for folder in ["out/bob", "out/root"] {
        assert_eq!(fs::metadata(node.mount.file(folder)).unwrap().mode() & 0o777, 0o700);
    }
    assert_eq!(node.report(BOB, "uploads mnt discard")["discarded"], 1);
    node.s3.assert_has(path, "theirs");
}

#[test]
fn a_user_retries_only_over_a_version_that_they_may_replace() {
    let node = Node::new("");
    node.mount.shell("mkdir -m 1777 mnt/sticky; $TIERFS sync mnt").succeeds();
    for path in ["open", "sticky/file"] {
        node.lose_a_conflict(ALICE, path, &format!("echo mine >mnt/{path}"));
    }
    node.alice("uploads mnt/open retry").succeeds();
    node.s3.assert_has("open", "mine\n");
    node.alice("uploads mnt/sticky retry").exits(1, &["only the mount's owner and root may retry"]);
    node.s3.assert_has("sticky/file", "theirs");
}

#[test]
fn renaming_anothers_private_folder_gives_no_right_to_what_is_in_it() {
    let node = Node::new("");
    node.s3.hold_writes_of_files();
    node.run(BOB, "echo classified >mnt/bob/classified/unsent; umask 77; echo classified >mnt/draft").succeeds();
    node.run(ALICE, "mv mnt/bob mnt/taken; mv mnt/draft mnt/mine").succeeds();
    assert_ne!(node.report(ALICE, "uploads mnt")["pending_uploads"], 0);
    node.report(ALICE, "status mnt");
    for path in ["taken/classified/unsent", "mine"] {
        let listed = node.run(ALICE, &format!("./tierfs uploads mnt/{path} --json")).succeeds().json();
        assert_eq!(listed["pending_uploads"], u64::from(path == "mine"));
        assert_eq!(node.report(ALICE, &format!("uploads mnt/{path} save out/alice"))["saved"], 0);
        assert_eq!(node.report(ALICE, &format!("uploads mnt/{path} discard"))["discarded"], 0);
    }
    node.s3.heal();
    node.alice("sync mnt").succeeds();
    node.mount.sync();
    node.s3.assert_has("taken/classified/unsent", "classified\n");
    node.s3.assert_has("mine", "classified\n");
    node.report(ALICE, "ledger mnt");
}

#[test]
fn top_and_profile_show_only_the_users_own_work_and_leave_the_others_passthrough() {
    let node = Node::new("");
    let script = "for _ in $(seq 3000); do cat mnt/bob/classified/file; [ ! -e out/stop ] || break; sleep 0.02; done";
    let mut reader = node.command(BOB, script).stdout(Stdio::null()).spawn().unwrap();
    assert_eq!(node.report(ALICE, "top mnt --interval 300ms")["busiest"], Value::Array(Vec::new()));
    let opens_by_daemon = node.mount.counter("daemon_opens");
    let profile = node.report(ALICE, "profile mnt --list out/list -- sh -c 'cat mnt/public/*/* >/dev/null; sleep 0.3'");
    assert_eq!(profile["files"], 4);
    assert_eq!(node.mount.counter("daemon_opens"), opens_by_daemon + 4);
    assert_eq!(node.run(ALICE, "grep -c . out/list").out, "4\n");
    node.run(BOB, "cat out/list").exits(1, &["Permission denied"]);
    eventually("root sees Bob's file", || node.mount.run("top mnt --interval 300ms").out.contains(SECRET));
    fs::write(node.mount.file("out/stop"), "").unwrap();
    reader.wait().unwrap();
}

#[test]
fn a_sync_of_one_job_is_not_held_up_by_another_jobs_open_file() {
    let node = Node::new("");
    let mut other_job = node.keep_open(ALICE, "slurm:71:other", "other");
    node.run(ALICE, "TIERFS_JOB=slurm:7:train sh -c 'echo 42 >mnt/result'").succeeds();
    node.alice("sync mnt --job slurm:7").succeeds();
    node.s3.assert_has("result", "42\n");
    node.mount.run("sync mnt --job slurm:7").succeeds();
    node.run(BOB, "./tierfs sync mnt --job slurm:71").succeeds();
    node.mount.run("sync mnt --job slurm:71").exits(1, &["other", "is open"]);
    assert_eq!(node.mount.upload("other")["job"], "slurm:71:other");
    other_job.wait().unwrap();
}

#[test]
fn a_users_file_passes_anothers_backlog_that_has_every_turn() {
    let node = Node::new("");
    node.s3.fail(|seen| (seen.writes_file() && seen.key.starts_with("bob/")).then_some(Fault::Hold));
    node.run(BOB, "for number in $(seq 300); do echo x >mnt/bob/$number; done").succeeds();
    let mut bobs_sync = node.command(BOB, "./tierfs sync mnt").stderr(Stdio::null()).spawn().unwrap();
    eventually("Bob's are being sent", || node.s3.has_seen(Verb::Put, "bob/1"));
    node.run(ALICE, "echo 42 >mnt/result").succeeds();
    eventually("Alice's file has arrived", || node.s3.get("result").is_some());
    node.s3.heal();
    bobs_sync.wait().unwrap();
}

#[test]
fn a_sync_covers_a_file_that_others_have_written_before_and_since() {
    let node = Node::new("--file-mode 666");
    let appends = "for job in 1 2 3; do TIERFS_JOB=$job sh -c 'echo $TIERFS_JOB >>mnt/shared'; done";
    node.lose_a_conflict(BOB, "shared", &format!("umask 0; {appends}"));
    node.run(BOB, "./tierfs sync mnt --job 2").exits(1, &["shared"]);
    node.run(BOB, "./tierfs sync mnt --job 4").succeeds();
    node.run(ALICE, "echo a >>mnt/shared").succeeds();
    node.run(BOB, "echo b >>mnt/shared").succeeds();
    node.alice("sync mnt").exits(1, &["shared"]);
    node.run(BOB, "./tierfs uploads mnt discard").exits(1, &["another user's work"]);
    eventually("it is closed", || node.mount.counter("open_files") == 0);
    node.mount.crash();
    node.alice("sync mnt").exits(1, &["shared"]);
}

#[test]
fn a_sync_does_not_tell_whether_a_hidden_name_exists() {
    let node = Node::new("");
    node.s3.fail(|seen| seen.writes_file().then_some(Fault::Error(403, "AccessDenied")));
    node.run(ALICE, "mv mnt/bob mnt/taken").succeeds();
    for folder in ["bob", "taken"] {
        let left = |name| node.run(ALICE, &format!("./tierfs sync mnt/{folder}/classified/{name} --json")).json();
        assert_eq!(left("file")["pending_uploads"], left("wrong-guess")["pending_uploads"]);
        assert_ne!(left("file")["pending_uploads"], 0);
    }
}

#[test]
fn a_discard_does_not_undo_another_users_rename() {
    let node = Node::new("");
    node.run(ALICE, "echo a >mnt/x; ./tierfs sync mnt").succeeds();
    node.s3.fail(|seen| seen.writes_file().then_some(Fault::Error(403, "AccessDenied")));
    node.run(ALICE, "mv mnt/x mnt/y; ./tierfs sync mnt").exits(1, &["not in the store"]);
    node.run(BOB, "mv mnt/diary mnt/x").succeeds();
    node.alice("uploads mnt discard");
    assert_eq!(node.mount.read("x"), b"classified\n");
}

#[test]
fn a_file_whose_mode_cannot_be_read_is_named_and_the_rest_is_warmed() {
    let mut node = Node::new("");
    node.mount.shell("mkdir mnt/set; for name in a b c; do echo x >mnt/set/$name; done").succeeds();
    node.mount.unmount();
    node.mount.shell("rm -r cache").succeeds();
    node.mount.start();
    node.s3.fail(|seen| (seen.key == "set/b").then_some(Fault::Error(403, "AccessDenied")));
    assert_eq!(node.alice("warm mnt/set --json").exits(1, &["set/b"]).json()["done_files"], 2);
}

#[test]
fn a_mount_of_a_private_folder_warns_that_its_root_is_not() {
    let node = Node::new("");
    let (s3, flags) = (&node.s3, "--allow-other --cache-dir cache");
    let mount_prefix = |more: &str| {
        Mount::with_arguments(&format!("s3://{}/bob mnt --endpoint-url {} {flags} {more}", s3.bucket, s3.url))
    };
    mount_prefix("").try_mount().exits(0, &["is private in the store", "--uid 61002 --gid 61002 --dir-mode 700"]);
    let private = mount_prefix("--uid 61002 --gid 61002 --dir-mode 700");
    assert_eq!(private.try_mount().succeeds().err, "");
}
