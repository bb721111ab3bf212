//! A mount starts while its store is down, if the cache knows the source.

use std::fs;
use std::future::ready;
use std::net::TcpListener;

use serde_json::Value;

use crate::support::*;

on_both_paths!(cached_and_pinned_files_are_served_and_unknown_names_fail);

const WARNING: &str = "is unreachable, so only what is cached is served";
/// With these, every name has expired by the next mount, and a request to a store that is down fails soon.
const IMPATIENT: &str = "--metadata-ttl 1ms --negative-ttl 1ms --store-timeout 1s";

fn reachable(mount: &Mount) -> Vec<bool> {
    mount.glance()["sources"].as_array().unwrap().iter().map(|source| source["reachable"] == true).collect()
}

/// A URL at which every connection is refused.
fn closed_port() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

/// Has `file` in its cache, and is no longer mounted.
fn used_once(s3: &S3, mount: Mount) -> Mount {
    s3.put("file", "cached");
    let mut mount = mount.started();
    assert_eq!(mount.read("file"), b"cached");
    mount.unmount();
    mount
}

fn edit_record(mount: &Mount, edit: impl FnOnce(&mut Value)) {
    let [path] = &files_below(&mount.file("cache/sources"))[..] else { panic!("there should be one record") };
    let mut record = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut record);
    fs::write(path, record.to_string()).unwrap();
}

fn cached_and_pinned_files_are_served_and_unknown_names_fail(path: DataPath) {
    let s3 = S3::new();
    let large = bytes(1, 5 * MIB);
    s3.put("pinned/deep/large", large.clone());
    s3.put("read/file", "cached");
    s3.put("read/cold", "never read");
    s3.put("unseen/file", "never listed");
    let mut mount = Mount::on(&s3, path, IMPATIENT);
    mount.run("pin mnt/pinned").succeeds();
    assert_eq!(names(mount.path("read")), ["cold", "file"]);
    assert_eq!(mount.read("read/file"), b"cached");
    mount.unmount();

    s3.go_down();
    mount.start();
    assert_eq!(reachable(&mount), [false]);
    assert!(mount.log().contains(WARNING));
    assert_same(&mount.read("pinned/deep/large"), &large);
    assert_eq!(names(mount.path("read")), ["cold", "file"]);
    assert_eq!(mount.read("read/file"), b"cached");
    for path in ["read/cold", "read/unknown", "unseen/file"] {
        assert_eq!(errno(fs::read(mount.path(path))), libc::EIO, "{path}");
    }

    s3.heal();
    assert_eq!(mount.read("read/cold"), b"never read");
    assert_eq!(mount.read("unseen/file"), b"never listed");
    assert_eq!(errno(fs::read(mount.path("read/unknown"))), libc::ENOENT);
}

#[test]
fn the_terminal_status_and_readiness_say_so_until_the_store_is_back() {
    let s3 = S3::embedded();
    let address = free_address();
    let mount = used_once(&s3, Mount::of(&s3).flags(&format!("--metrics {address} --store-timeout 1s")));
    let readiness = || mount.shell(&format!("curl -s -w '%{{http_code}}' http://{address}/readyz")).succeeds().out;
    s3.go_down();
    mount.try_mount().exits(0, &["warning: s3://data", WARNING]);
    assert!(mount.log().contains("SlowDown"));
    assert!(mount.run("status mnt --scan-time 0s").succeeds().out.contains("UNREACHABLE"));
    assert_eq!(readiness(), "the store is unreachable\n503");

    s3.heal();
    eventually("an idle mount finds that the store is back", || reachable(&mount) == [true]);
    assert!(readiness().ends_with("200"));
}

#[test]
fn a_store_that_hangs_is_not_waited_for() {
    let s3 = S3::embedded();
    let mut mount = used_once(&s3, Mount::of(&s3).flags("--store-timeout 1h --log-level error"));
    s3.fail(|_| Some(Fault::Hold));
    mount.start();
    assert_eq!(mount.read("file"), b"cached");
    eventually("the terminal is told, whatever the log's level", || mount.log().contains(WARNING));
}

#[test]
fn one_source_that_is_down_leaves_the_others_whole() {
    let up = S3::embedded();
    let down = S3::embedded();
    let source =
        |name, s3: &S3| format!("[[sources]]\nname = '{name}'\nurl = 's3://data'\nendpoint-url = '{}'\n", s3.url);
    let config = source("up", &up) + &source("down", &down) + "profile = 'lab'\n";
    let mount = Mount::with_arguments("mnt --cache-dir cache").flags(IMPATIENT).configured(&config);
    let keys = format!("[lab]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n");
    fs::write(mount.file("keys"), keys).unwrap();
    down.put("file", "cached");
    let mut mount = mount.variable("AWS_SHARED_CREDENTIALS_FILE", "keys").started();
    assert_eq!(mount.read("down/file"), b"cached");
    mount.unmount();

    down.go_down();
    up.put("new", "fresh");
    let warnings = mount.try_mount().succeeds().err;
    assert_eq!(warnings.matches(WARNING).count(), 1);
    assert_eq!(reachable(&mount), [true, false]);
    assert_eq!(mount.read("down/file"), b"cached");
    assert_eq!(mount.read("up/new"), b"fresh");
}

#[test]
fn old_and_new_uploads_wait_and_drain_when_the_store_is_back() {
    let s3 = S3::new();
    let mut mount = Mount::new(&s3, "--fsync local --store-timeout 1s");
    s3.fail(|seen| seen.writes().then_some(Fault::Error(503, "SlowDown")));
    mount.shell("mkdir mnt/out; echo old >mnt/out/old; sync mnt/out/old; $TIERFS unmount mnt --force").succeeds();
    mount.wait_for_exit();

    s3.go_down();
    mount.start();
    assert_eq!(mount.read("out/old"), b"old\n");
    fs::write(mount.path("out/new"), "new").unwrap();
    eventually("an attempt has failed", || mount.glance()["failed_uploads"] != 0);
    s3.heal();
    eventually("both are uploaded", || s3.get("out/old").is_some() && s3.get("out/new").is_some());
    s3.assert_has("out/old", "old\n");
    s3.assert_has("out/new", "new");
}

#[test]
fn a_refusal_still_fails_the_mount_and_so_does_a_source_that_the_cache_does_not_know() {
    let s3 = S3::embedded();
    let mut mount = used_once(&s3, Mount::of(&s3).flags("--store-timeout 1s"));
    s3.fail(|_| Some(Fault::Error(403, "AccessDenied")));
    mount.try_mount().exits(1, &["access denied"]);
    s3.fail(|_| Some(Fault::Error(404, "NoSuchBucket")));
    mount.try_mount().exits(1, &["no such bucket"]);

    s3.go_down();
    mount.set("TIERFS_REGION", "eu-west-1");
    mount.try_mount().exits(1, &["SlowDown"]);
    mount.set("TIERFS_REGION", "");
    mount.arguments[0] = "s3://data/other".into();
    mount.try_mount().exits(1, &["SlowDown"]);
}

#[test]
fn a_record_that_cannot_be_used_costs_only_the_start_without_the_store() {
    let s3 = S3::embedded();
    let mut mount = used_once(&s3, Mount::of(&s3).flags("--store-timeout 1s"));
    let spoilers: [fn(&mut Value); 2] = [|record| record["version"] = 99.into(), |record| *record = "damaged".into()];
    for spoil in spoilers {
        edit_record(&mount, |record| {
            assert!(![ACCESS_KEY, SECRET_KEY].iter().any(|secret| record.to_string().contains(secret)));
            spoil(record);
        });
        s3.go_down();
        mount.try_mount().exits(1, &["SlowDown"]);
        s3.heal();
        mount.start();
        assert_eq!(mount.read("file"), b"cached");
        mount.unmount();
    }
}

#[test]
fn a_cache_from_an_earlier_release_knows_the_sources_whose_names_it_has() {
    for fixture in ["format-1", "format-2"] {
        let endpoint = closed_port();
        let flags = format!("--endpoint-url {endpoint} --cache-dir cache --store-identity fixture --cache-size 10MiB");
        let mut mount = Mount::with_arguments(&format!("s3://other mnt {flags}"));
        let archive = format!("{}/tests/fixtures/{fixture}/cache.tar.gz", env!("CARGO_MANIFEST_DIR"));
        mount.shell(&format!("tar -xzf {archive} --no-same-owner")).succeeds();
        mount.try_mount().exits(1, &["refused"]);
        mount.arguments[0] = "s3://data".into();
        mount.start();
        assert_eq!(mount.read("set/cached"), b"cached bytes");
    }
}

#[test]
fn the_way_to_a_bucket_is_remembered_and_is_found_anew_if_it_is_not() {
    let has_moved = Dialect { has_moved: true, ..Dialect::default() };
    let refuses_path_style = Dialect { refuses_path_style: true, ..Dialect::default() };
    for dialect in [has_moved, refuses_path_style] {
        let s3 = S3::speaking(dialect);
        let mut mount = used_once(&s3, Mount::of(&s3).flags(IMPATIENT));
        s3.go_down();
        mount.start();
        s3.heal();
        s3.put("second", "2");
        assert_eq!(mount.read("second"), b"2");
        mount.unmount();

        fs::remove_dir_all(mount.file("cache/sources")).unwrap();
        s3.go_down();
        mount.start();
        assert_eq!(mount.read("file"), b"cached");
        s3.heal();
        s3.put("third", "3");
        eventually("the store is back", || reachable(&mount) == [true]);
        assert_eq!(mount.read("third"), b"3");
    }
}

#[test]
fn a_credential_server_that_cannot_be_reached_is_an_outage_and_one_that_refuses_is_not() {
    const VARIABLE: &str = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
    let s3 = S3::embedded();
    let keys = format!(
        r#"{{"AccessKeyId":"{ACCESS_KEY}","SecretAccessKey":"{SECRET_KEY}","Token":"t","Expiration":"2999-01-01T00:00:00Z"}}"#
    );
    let issuing = serve(move |_| ready(http::Response::new(keys.clone().into())));
    let mount = Mount::of(&s3).variable("AWS_ACCESS_KEY_ID", "").variable("AWS_SECRET_ACCESS_KEY", "");
    let mut mount = used_once(&s3, mount.variable(VARIABLE, issuing).flags(IMPATIENT));

    mount.set(VARIABLE, serve(|_| ready(http::Response::builder().status(403).body(s3s::Body::empty()).unwrap())));
    mount.try_mount().exits(1, &["cannot log in"]);
    mount.set(VARIABLE, closed_port());
    mount.start();
    assert!(mount.log().contains("cannot log in with the container's role"));
    assert_eq!(mount.read("file"), b"cached");
    assert_eq!(errno(fs::read(mount.path("unknown"))), libc::EIO);
}

#[test]
fn a_snapshot_is_mounted_without_its_store() {
    let s3 = S3::new();
    s3.put("file", "cached");
    let maker = Mount::new(&s3, "");
    maker.run("snapshot mnt -o snapshot").succeeds();
    let flags = format!("--store-timeout 1s --snapshot {}", maker.file("snapshot").display());
    let mut mount = used_once(&s3, Mount::of(&s3).flags(&flags));
    s3.go_down();
    mount.start();
    assert_eq!(names(mount.path("")), ["file"]);
    assert_eq!(mount.read("file"), b"cached");
    s3.heal();
    eventually("the store is back", || reachable(&mount) == [true]);
}

#[test]
fn a_repository_stays_at_the_commit_that_it_last_showed() {
    let hub = Hub::new();
    let commit_of = |mount: &Mount| mount.glance()["sources"][0]["commit"].as_str().unwrap().to_owned();
    hub.commit("lab/model", "main", &[("config", b"first")]);
    let mut mount = hub.mount("lab/model").flags("--store-timeout 1s").started();
    let second = hub.commit("lab/model", "main", &[("config", b"second"), ("cold", b"second")]);
    mount.run("refresh mnt").succeeds();
    assert_eq!(mount.read("config"), b"second");
    mount.unmount();
    let third = hub.commit("lab/model", "main", &[("config", b"third"), ("cold", b"third")]);

    hub.fail(|_| Some(HubFault::Status(503)));
    mount.arguments[0] = "hf://lab/model@other".into();
    mount.try_mount().exits(1, &["503"]);
    mount.arguments[0] = "hf://lab/model".into();
    mount.start();
    assert_eq!(commit_of(&mount), second);
    assert_eq!(mount.read("config"), b"second");
    assert_eq!(errno(fs::read(mount.path("cold"))), libc::EIO);

    hub.heal();
    eventually("the Hub is back", || reachable(&mount) == [true]);
    assert_eq!(mount.read("cold"), b"second");
    mount.run("refresh mnt").succeeds();
    assert_eq!(commit_of(&mount), third);
}

#[test]
fn a_missing_folder_is_waited_for_and_no_other_is_taken_in_its_place() {
    let mut mount = Mount::with_arguments("nas mnt --cache-dir cache").flags(IMPATIENT);
    mount.shell("mkdir nas; printf cached >nas/file; printf cold >nas/cold").succeeds();
    mount.start();
    assert_eq!(mount.read("file"), b"cached");
    mount.unmount();

    mount.shell("mv nas away").succeeds();
    mount.start();
    assert_eq!(reachable(&mount), [false]);
    assert_eq!(mount.read("file"), b"cached");
    assert_eq!(errno(fs::read(mount.path("unknown"))), libc::EIO);
    mount.shell("mkdir nas").succeeds();
    assert_eq!(errno(fs::read(mount.path("unknown"))), libc::EIO);

    mount.shell("mv -T away nas").succeeds();
    assert_eq!(mount.read("cold"), b"cold");
    assert_eq!(errno(fs::read(mount.path("unknown"))), libc::ENOENT);
}
