//! What is wrong with a node shows in `status`, `/readyz` and the metrics alike.

use std::fs;

use super::{get, metric};
use crate::support::*;

const DENIED: Fault = Fault::Error(403, "AccessDenied");

struct Watched {
    mount: Mount,
    address: String,
}

impl Watched {
    fn start(mount: Mount) -> Self {
        let address = free_address().to_string();
        let watched = Self { mount: mount.flags(&format!("--metrics {address}")).started(), address };
        watched.becomes_healthy();
        watched
    }

    fn problems(&self) -> Vec<String> {
        let status = self.mount.glance();
        status["problems"].as_array().unwrap().iter().map(|problem| problem["kind"].as_str().unwrap().into()).collect()
    }

    #[track_caller]
    fn comes_to_report(&self, kind: &str, saying: &str) {
        eventually(kind, || self.problems().first().is_some_and(|first| first == kind));
        let status = self.mount.run("status mnt --scan-time 0s").succeeds().out;
        let first_row = status.lines().nth(1).unwrap();
        assert!(first_row.contains("PROBLEM") && first_row.contains(saying), "{status}");
        assert!(get(&self.mount, &self.address, "/readyz").ends_with("503"));
        let metrics = get(&self.mount, &self.address, "/metrics");
        assert_eq!(metric(&metrics, &format!("tierfs_problems{{kind=\"{kind}\"}}")), 1.0);
    }

    #[track_caller]
    fn becomes_healthy(&self) {
        eventually("it is healthy", || self.problems().is_empty());
        assert!(get(&self.mount, &self.address, "/readyz").ends_with("200"));
    }
}

#[test]
fn refused_credentials_are_a_problem_and_one_denied_object_is_none() {
    let s3 = S3::embedded();
    s3.put("secret", "x");
    let watched = Watched::start(Mount::of(&s3));
    s3.fail(|seen| (seen.key == "secret").then_some(DENIED));
    assert_eq!(errno(fs::read(watched.mount.path("secret"))), libc::EACCES);
    assert_eq!(watched.problems(), [""; 0]);

    s3.fail(|_| Some(DENIED));
    fs::read(watched.mount.path("secret")).unwrap_err();
    watched.comes_to_report("credentials_refused", "tierfs reload");
    s3.heal();
    watched.becomes_healthy();
}

#[test]
fn a_stuck_upload_is_a_problem_until_it_has_gone() {
    let s3 = S3::embedded();
    let watched = Watched::start(Mount::of(&s3));
    s3.fail(|seen| seen.writes_file().then_some(DENIED));
    watched.mount.write("model", "x");
    watched.comes_to_report("uploads_stuck", "tierfs uploads");
    s3.heal();
    watched.mount.sync();
    watched.becomes_healthy();
}

#[test]
fn a_disk_that_others_have_filled_is_a_problem() {
    let (s3, disk) = (S3::embedded(), SmallDisk::new(64));
    let watched = Watched::start(Mount::of(&s3).flags(&format!("--staging-dir {}", disk.path("staging").display())));
    fs::write(disk.path("filler"), vec![1; 64 * MIB]).unwrap_err();
    watched.comes_to_report("disk_full", "is full");
    fs::remove_file(disk.path("filler")).unwrap();
    watched.becomes_healthy();
}

#[test]
fn mount_and_doctor_warn_of_likely_mistakes() {
    let s3 = S3::embedded();
    s3.put("train/file", "x");
    let flags = format!("mnt --endpoint-url {} --cache-dir cache", s3.url);
    let warnings = ["s3://data/trian is empty", "is not empty, and the mount hides", "is more than the"];

    let mistaken = format!("s3://data/trian {flags} --cache-size 900TB");
    let mount = Mount::with_arguments(&mistaken);
    fs::write(mount.path("hidden"), "x").unwrap();
    let report = mount.run(&format!("doctor {mistaken}")).succeeds().out;
    assert!(warnings.iter().all(|warning| report.contains(warning)), "{report}");
    mount.try_mount().exits(0, &warnings);
    assert_eq!(mount.glance()["sources"][0]["empty"], true);
    mount.write("first", "x");
    mount.sync();
    assert_eq!(mount.glance()["sources"][0]["empty"], false);

    let right = Mount::with_arguments(&format!("s3://data/train {flags} --cache-size 100MB"));
    assert_eq!(right.try_mount().succeeds().err, "");
}
