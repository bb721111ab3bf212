//! Stores that ignore, refuse or misread conditions.

use std::fs;
use std::io::Write;

use serde_json::json;

use super::{assert_has_quirk, source_status};
use crate::support::*;

fn treating_all(conditions: Conditions) -> Dialect {
    Dialect {
        on_puts: conditions,
        on_completions: conditions,
        on_copies: conditions,
        on_deletes: conditions,
        ..Dialect::default()
    }
}

/// Sends each kind of conditional request once.
fn write_in_every_way(mount: &Mount) {
    for (seed, command) in [(1, "echo 1 > a; echo 1 > b"), (2, "echo 2 > a"), (2, "mv a b")] {
        mount.write("large", bytes(seed, 9 * MIB));
        mount.shell(&format!("cd mnt; {command}; $TIERFS sync .")).succeeds();
    }
}

fn assert_rivals_are_spared(s3: &S3, mount: &Mount, round: &str) {
    let large = bytes(2, 9 * MIB);
    for (name, content) in [("new", &large[..9]), ("replaced", &large[..9]), ("parts", &large[..])] {
        let name = format!("{round}-{name}");
        if name.ends_with("replaced") {
            s3.put(&name, "old");
        }
        let mut file = fs::File::create(mount.path(&name)).unwrap();
        s3.put(&name, "the rival's");
        file.write_all(content).unwrap();
        drop(file);
        mount.run(&format!("sync mnt/{name}")).exits(1, &["in conflict"]);
        s3.assert_has(&name, "the rival's");
        mount.run(&format!("uploads mnt/{name} discard")).succeeds();
    }
}

#[test]
fn each_way_of_treating_conditions_is_found_out_and_spares_a_rival() {
    for (conditions, expected) in
        [(Conditions::Enforced, "enforced"), (Conditions::Ignored, "ignored"), (Conditions::Refused, "refused")]
    {
        let s3 = S3::speaking(treating_all(conditions));
        let mount = Mount::new(&s3, "--negative-ttl 0s");
        assert_eq!(source_status(&mount)["conditions"]["create"], "unknown");
        assert_rivals_are_spared(&s3, &mount, "before");
        write_in_every_way(&mount);
        let all = json!({"create": expected, "replace": expected, "complete": expected, "copy": expected, "delete": expected});
        assert_eq!(source_status(&mount)["conditions"], all, "{conditions:?}");
        s3.assert_has("b", "2\n");
        assert_eq!(s3.get("a"), None);
        assert_rivals_are_spared(&s3, &mount, "after");
        assert!(s3.contents().uploads.is_empty());

        for command in ["status mnt", "doctor mnt"] {
            let report = mount.run(command).succeeds().out;
            assert_eq!(report.contains("what another writer stores"), conditions != Conditions::Enforced, "{report}");
        }
    }
}

#[test]
fn a_store_that_enforces_conditions_gets_one_request_for_a_new_file_once_that_is_known() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    mount.shell("echo 1 > mnt/first; $TIERFS sync mnt").succeeds();
    s3.take();
    mount.shell("echo 2 > mnt/second; $TIERFS sync mnt").succeeds();
    let verbs: Vec<Verb> = s3.take().iter().filter(|seen| seen.key == "second").map(|seen| seen.verb).collect();
    assert_eq!(verbs, [Verb::Put]);
}

#[test]
fn status_names_only_the_requests_whose_conditions_are_ignored() {
    let s3 = S3::speaking(Dialect { on_completions: Conditions::Ignored, ..Dialect::default() });
    let mount = Mount::new(&s3, "");
    write_in_every_way(&mount);
    let status = mount.run("status mnt").succeeds().out;
    assert!(status.contains("does not enforce conditions on files above 8 MiB:"), "{status}");
}

#[test]
fn a_rival_that_comes_while_a_write_is_retried_is_spared_where_conditions_are_ignored() {
    let s3 = S3::speaking(treating_all(Conditions::Ignored));
    let mount = Mount::new(&s3, "");
    write_in_every_way(&mount);
    s3.take();
    s3.fail(|seen| seen.writes().then_some(Fault::Error(503, "SlowDown")));
    mount.write("file", "ours");
    eventually("a PUT has failed", || s3.has_seen(Verb::Put, "file"));
    s3.put("file", "the rival's");
    let looks = s3.count(Verb::Head);
    eventually("it has looked again", || s3.count(Verb::Head) > looks);
    s3.heal();
    mount.run("sync mnt").exits(1, &["in conflict"]);
    s3.assert_has("file", "the rival's");
}

#[test]
fn a_lost_answer_to_a_question_is_no_conflict() {
    let s3 = S3::speaking(treating_all(Conditions::Ignored));
    let mount = Mount::new(&s3, "");
    let mut writes = 0;
    s3.fail(move |seen| {
        writes += usize::from(seen.writes());
        (seen.writes() && writes % 2 == 0).then_some(Fault::LoseAnswer)
    });
    write_in_every_way(&mount);
    assert_eq!(s3.keys(), ["b", "large"]);
    assert_eq!(mount.read("b"), b"2\n");
}

#[test]
fn overwrites_work_and_stay_conditional_where_a_quoted_etag_fails() {
    let s3 = S3::speaking(Dialect { fails_quoted_etags: true, ..Dialect::default() });
    s3.put("file", "0");
    let mount = Mount::new(&s3, "--negative-ttl 0s");
    mount.shell("cd mnt; for n in 1 2; do echo $n > file; $TIERFS sync .; done").succeeds();
    assert_has_quirk(&mount, "without its quotes");
    assert_eq!(source_status(&mount)["conditions"]["replace"], "enforced");
    s3.take();
    mount.shell("echo 3 > mnt/file; $TIERFS sync mnt").succeeds();
    let puts: Vec<Seen> = s3.take().into_iter().filter(Seen::writes).collect();
    assert!(matches!(&puts[..], [put] if put.headers.contains_key("if-match")), "{puts:?}");
    s3.assert_has("file", "3\n");
    assert_rivals_are_spared(&s3, &mount, "after");
}

#[test]
fn a_rename_never_copies_a_replaced_source_where_the_condition_on_it_is_ignored() {
    let s3 = S3::speaking(Dialect { ignores_source_conditions: true, ..Dialect::default() });
    s3.put("from", "ours");
    let mount = Mount::new(&s3, "");
    assert_eq!(mount.read("from"), b"ours");
    s3.put("from", "them");
    fs::rename(mount.path("from"), mount.path("to")).unwrap();
    mount.run("sync mnt").exits(1, &["in conflict"]);
    assert_eq!(s3.keys(), ["from"]);
}

#[test]
fn a_source_that_is_replaced_during_its_copy_does_not_leave_old_bytes_in_the_cache() {
    for outcome in [None, Some(Fault::LoseAnswer)] {
        let s3 = S3::speaking(Dialect::named("wasabi"));
        s3.put("from", "ours");
        let mount = Mount::new(&s3, "");
        assert_eq!(mount.read("from"), b"ours");
        s3.hold_writes_of_files();
        fs::rename(mount.path("from"), mount.path("to")).unwrap();
        eventually("the copy is on its way", || s3.has_seen(Verb::Copy, "to"));
        s3.put("from", "them");
        s3.fail(move |seen| outcome.filter(|_| seen.verb == Verb::Copy));
        mount.shell("$TIERFS sync mnt; $TIERFS refresh mnt").succeeds();
        assert_eq!(mount.read("to"), s3.get("to").unwrap());
        s3.assert_has("from", "them");
    }
}

#[test]
fn a_failed_condition_is_final_although_a_head_is_out_of_date() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    let mut file = fs::File::create(mount.path("file")).unwrap();
    s3.put("file", "the rival's");
    s3.fail(|seen| (seen.verb == Verb::Head).then_some(Fault::Error(404, "NoSuchKey")));
    file.write_all(b"ours").unwrap();
    drop(file);
    eventually("it has tried several times", || s3.count(Verb::Put) > 4);
    s3.heal();
    mount.run("sync mnt").exits(1, &["in conflict"]);
    s3.assert_has("file", "the rival's");
}

#[test]
fn a_rename_works_where_a_true_condition_on_its_destination_fails() {
    let s3 = S3::speaking(Dialect { on_copies: Conditions::Misread, ..Dialect::default() });
    let mount = Mount::new(&s3, "");
    write_in_every_way(&mount);
    s3.assert_has("b", "2\n");
    assert_eq!(source_status(&mount)["conditions"]["copy"], "refused");
}

#[test]
fn status_says_when_only_files_that_are_too_large_to_ask_with_have_been_written() {
    let s3 = S3::speaking(treating_all(Conditions::Ignored));
    let mount = Mount::new(&s3, "");
    mount.write("file", bytes(1, 2 * MIB));
    mount.sync();
    assert_eq!(s3.count(Verb::Put), 1);
    assert!(mount.run("status mnt").succeeds().out.contains("may not enforce conditions on new small files"));
}

#[test]
fn whoever_may_write_and_list_but_not_read_can_create_and_overwrite() {
    let s3 = S3::embedded();
    s3.put("old", "0");
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| matches!(seen.verb, Verb::Head | Verb::Get).then_some(Fault::Error(403, "AccessDenied")));
    mount.shell("cd mnt; echo 1 > new; echo 2 > old; $TIERFS sync .").succeeds();
    s3.assert_has("new", "1\n");
    s3.assert_has("old", "2\n");
    assert!(mount.log().contains("cannot read its labels"));
}

#[test]
fn a_new_large_file_does_not_prove_that_conditions_are_ignored() {
    let s3 = S3::speaking(treating_all(Conditions::Ignored));
    let mount = Mount::new(&s3, "");
    for (seed, support) in [(1, "unproven"), (2, "ignored")] {
        mount.write("large", bytes(seed, 9 * MIB));
        mount.sync();
        assert_eq!(source_status(&mount)["conditions"]["complete"], support);
        assert!(mount.run("status mnt").succeeds().out.contains("enforce conditions on files above 8 MiB"));
    }
}
