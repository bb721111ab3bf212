//! `ledger` and `report`.

use serde_json::{Value, json};

use crate::support::*;

fn ledger(mount: &Mount, filters: &str) -> Vec<Value> {
    serde_json::from_value(mount.run(&format!("ledger {filters} --json")).succeeds().json()).unwrap()
}

fn fields<const N: usize>(record: &Value, names: [&str; N]) -> Value {
    json!(names.map(|name| record[name].clone()).to_vec())
}

#[test]
fn the_ledger_says_what_moved_where_and_for_whom() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 10, 100 * KIB);
    let mut mount = Mount::new(&s3, "--job node-default --cache-size 1500KiB --warm-tier-dir warm --eviction lru");
    mount.run("warm mnt/set --job preload").succeeds();
    mount.shell("SLURM_JOB_ID=77 SLURM_JOB_NAME=train sh -c 'head -c 900000 /dev/zero >mnt/=cmd.tmp'; mv mnt/=cmd.tmp mnt/=cmd").succeeds();
    mount.sync();
    mount.shell("KUBERNETES_SERVICE_HOST=x HOSTNAME=pod-1 $TIERFS evict mnt/set; rm mnt/=cmd").succeeds();
    mount.remount();
    let (url, names) = (format!("s3://{}", s3.bucket), ["source", "destination", "files", "bytes", "outcome", "job"]);
    let warm = &ledger(&mount, "mnt --kind warm")[0];
    assert_eq!(
        fields(warm, names),
        json!([format!("{url}/set"), "cache", 10, dataset.total_bytes(), "done", "preload"])
    );
    assert_eq!(warm["digest"], mount.run("snapshot mnt/set -o v1 --json").json()["digest"]);
    assert!(warm["start"].as_str() <= warm["end"].as_str());
    let upload = &ledger(&mount, "mnt/=cmd --job slurm:77")[0];
    assert_eq!(fields(upload, names), json!(["staging", format!("{url}/=cmd"), 1, 900_000, "done", "slurm:77:train"]));
    assert_eq!(upload["digest"], blake3::hash(&[0; 900_000]).to_string());
    assert_eq!(
        fields(&ledger(&mount, "mnt --kind drain --limit 1")[0], ["destination", "job"]),
        json!(["deleted", "node-default"])
    );
    assert_eq!(
        fields(&ledger(&mount, "mnt/set/class1 --kind eviction")[0], ["files", "job"]),
        json!([10, "k8s:pod-1"])
    );
    assert!(ledger(&mount, "mnt --kind demotion")[0]["destination"].as_str().unwrap().ends_with("/warm"));
    assert!(ledger(&mount, "mnt --failed").is_empty() && ledger(&mount, "mnt --since 0s").is_empty());
    let csv = mount.run("ledger mnt --csv").succeeds().out;
    assert!(csv.starts_with("kind,paths,") && csv.contains("drain,'=cmd,staging,"), "{csv}");
}

#[test]
fn failed_partial_and_interrupted_transfers_stand_out() {
    let s3 = S3::new();
    Dataset::put(&s3, "set", 10, KIB);
    let mut mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.writes() || seen.key.contains("class3")).then_some(Fault::Error(403, "AccessDenied")));
    mount.run("warm mnt/set").exits(1, &[]);
    mount.write("refused", "x");
    (0..2).for_each(|_| drop(mount.run("sync mnt").exits(1, &[])));
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    mount.run("warm mnt/set --background").succeeds();
    mount.kill();
    mount.start();
    let troubled: Vec<_> = ledger(&mount, "mnt --failed").iter().map(|it| fields(it, ["kind", "outcome"])).collect();
    assert_eq!(json!(troubled), json!([["warm", "partial"], ["drain", "failed"], ["warm", "failed"]]));
    let text = mount.run("ledger mnt").succeeds().out;
    assert!(["PARTIAL", "FAILED", "class3", "the daemon stopped"].iter().all(|words| text.contains(words)), "{text}");
}

#[test]
fn the_ledger_is_bounded_and_uploads_do_not_push_out_the_rest() {
    let s3 = S3::new();
    let mut mount = Mount::of(&s3).variable("FAILPOINTS", "small-ledger=return").started();
    mount.run("warm mnt").succeeds();
    for round in 0..2 {
        (0..4).for_each(|index| mount.write(&format!("{round}-{index}"), "x"));
        mount.remount();
    }
    assert_eq!((ledger(&mount, "mnt --kind drain").len(), ledger(&mount, "mnt --kind warm").len()), (5, 1));
}

#[test]
fn the_report_names_owners_users_and_what_is_past_retention_and_deletes_nothing() {
    let s3 = S3::embedded();
    let train = Dataset::put(&s3, "train", 10, KIB);
    for key in ["runs/old/a", "runs/old/b", "runs/resumed/a", "idle/a", "brief/a"] {
        s3.put(key, "12345");
    }
    let config = "[[datasets]]\nname = 'images'\npath = 'train'\nowner = 'vision'\npurpose = 'pretraining'\n\
        [[datasets]]\npath = 'runs'\nretention = '30d'\n[[datasets]]\npath = 'idle'\n[[datasets]]\npath = 'brief'\nmax-age = '1s'";
    let mut mount = Mount::of(&s3).configured(config).started();
    mount.shell("TIERFS_JOB=first cat mnt/train/*/* mnt/brief/a; TIERFS_JOB=second cat mnt/train/class1/*; echo new >mnt/runs/resumed/b").succeeds();
    eventually("the copy is too old", || mount.status("brief")["cached_bytes"] == 0);
    mount.remount();
    let (keys, report) = (s3.keys(), mount.run("report mnt --json").succeeds().json());
    assert_eq!(
        fields(&report[0], ["name", "owner", "purpose", "hot_bytes", "jobs", "unused"]),
        json!(["images", "vision", "pretraining", train.total_bytes(), ["second", "first"], false])
    );
    assert_eq!(fields(&report[1], ["past_retention_count", "past_retention_bytes"]), json!([1, 10]));
    assert_eq!(report[1]["past_retention"][0]["path"], "runs/old");
    assert_eq!(fields(&report[2], ["last_used", "unused"]), json!([null, true]));
    assert_eq!(
        mount.run("report mnt/train --unused-for 0s --json").json()[0]["unused_cached_bytes"],
        train.total_bytes()
    );
    assert!(mount.run("report mnt").succeeds().out.contains("30 days; 1 PAST IT"));
    assert_eq!(s3.keys(), keys);
}
