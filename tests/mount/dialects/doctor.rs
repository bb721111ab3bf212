//! `doctor --write`.

use std::collections::BTreeMap;

use crate::support::*;

/// Runs it with the source and the flags of a mount that has not been started.
fn doctor(mount: &Mount, flags: &str) -> Ran {
    let arguments = mount.arguments.iter().filter(|argument| *argument != "mnt");
    Ran::of(mount.command(&format!("doctor --write {flags}")).args(arguments), b"")
}

/// The verdict of each row that has one other than `ok`.
fn complaints(ran: &Ran) -> BTreeMap<String, String> {
    let findings = ran.json();
    let rows: Vec<_> = findings.as_array().unwrap().iter().filter(|finding| finding["source"].is_string()).collect();
    assert_eq!(rows.last().unwrap()["check"], "clean up");
    let text = |row: &serde_json::Value, field: &str| row[field].as_str().unwrap().to_owned();
    rows.into_iter()
        .filter(|row| row["verdict"] != "ok")
        .map(|row| (text(row, "check"), text(row, "verdict")))
        .collect()
}

#[test]
fn on_any_store_doctor_tries_every_write_and_leaves_nothing() {
    let s3 = S3::new();
    s3.put("set/file", "hello");
    let mut mount = Mount::of(&s3);
    mount.arguments[0] += "/set";
    let report = doctor(&mount, "").succeeds().out;
    assert!(report.contains(&format!("What {}://{}/set supports:", s3.scheme, s3.bucket)), "{report}");
    assert!(report.contains("condition: delete") && !report.contains("FAILED"), "{report}");
    assert_eq!(s3.keys(), ["set/file"]);
    assert!(s3.take().iter().filter(|seen| seen.writes()).all(|seen| seen.key.starts_with("set/.tierfs-trial-")));
}

#[test]
fn doctor_tells_each_dialect_from_the_others() {
    let all =
        ["condition: complete", "condition: copy", "condition: create", "condition: delete", "condition: replace"];
    for (dialect, warnings, words) in [
        (Dialect::default(), &[][..], "enforced"),
        (
            Dialect::named("spaces"),
            &["condition: complete", "condition: copy", "condition: delete"],
            "without its quotes",
        ),
        (Dialect::named("wasabi"), &all, "ignored"),
        (Dialect::named("gcs-through-s3"), &all, "copied in one request"),
        (Dialect::named("r2-and-coreweave"), &["condition: copy"], "NFC"),
        (Dialect::named("b2-with-object-lock"), &all, "refused"),
        (Dialect::named("express"), &["listing"], "no order"),
    ] {
        let s3 = S3::speaking(dialect);
        let ran = doctor(&Mount::of(&s3), "--json").succeeds();
        assert_eq!(complaints(&ran).into_keys().collect::<Vec<_>>(), warnings, "{}", ran.out);
        assert!(ran.out.contains(words), "{}", ran.out);
        assert!(s3.keys().is_empty() && s3.contents().uploads.is_empty());
    }
}

#[test]
fn doctor_names_each_operation_that_is_denied_and_what_it_could_not_remove() {
    let s3 = S3::embedded();
    let deny = |verbs: &'static [Verb]| {
        s3.fail(|seen| verbs.contains(&seen.verb).then_some(Fault::Error(403, "AccessDenied")))
    };
    let failures = || complaints(&doctor(&Mount::of(&s3), "--json").exits(1, &[])).into_keys().collect::<Vec<_>>();
    deny(&[Verb::Put, Verb::Delete]);
    assert_eq!(failures(), ["upload"]);
    deny(&[Verb::Copy]);
    assert_eq!(failures(), ["chmod", "condition: copy", "rename", "rename, large"]);
    assert!(s3.keys().is_empty() && s3.contents().uploads.is_empty());
    deny(&[Verb::Delete]);
    let report = doctor(&Mount::of(&s3), "").exits(1, &[]).out;
    let folder = s3.keys()[0].split_once('/').unwrap().0.to_owned();
    assert!(report.contains(&format!("s3://data/{folder}/ may be left")), "{report}");
}

#[test]
fn doctor_cleans_up_when_it_is_interrupted() {
    let s3 = S3::embedded();
    s3.fail(|seen| (seen.verb == Verb::Part).then_some(Fault::Hold));
    let mount = Mount::of(&s3);
    let mut command = mount.command(&format!("doctor s3://data --write --endpoint-url {}", s3.url));
    let mut child = command.stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("it is under way", || s3.count(Verb::Part) > 0);
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::INT).unwrap();
    s3.heal();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(s3.keys().is_empty() && s3.contents().uploads.is_empty());
    assert_eq!(s3.count(Verb::Copy), 0);
}

#[test]
fn doctor_teaches_a_running_mount_and_writes_nothing_unless_it_may() {
    let s3 = S3::speaking(Dialect::named("wasabi"));
    let mount = Mount::new(&s3, "");
    let read_only = Mount::new(&s3, "--read-only");
    mount.shell("TIERFS_WRITE=true $TIERFS doctor mnt").succeeds();
    assert!(read_only.run("doctor mnt --write").succeeds().out.contains("not tried"));
    assert!(doctor(&Mount::of(&s3), "--read-only").succeeds().out.contains("not tried"));
    mount.run("doctor --write").exits(2, &["needs a source"]);
    assert!(!s3.take().iter().any(Seen::writes));

    assert_eq!(complaints(&mount.run("doctor mnt --write --json").succeeds()).len(), 5);
    assert_eq!(super::source_status(&mount)["conditions"]["complete"], "ignored");
    assert!(s3.keys().is_empty());
}

#[test]
fn doctor_tries_a_folder_too() {
    let mount = Mount::with_arguments("src --cache-dir cache");
    std::fs::create_dir(mount.file("src")).unwrap();
    assert_eq!(complaints(&doctor(&mount, "--json").succeeds()), BTreeMap::new());
    assert!(names(mount.file("src")).is_empty());
}
