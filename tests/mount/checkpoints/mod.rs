//! Checkpoints are whole and no write is lost, with several nodes, a slow store and a failing disk.

mod backlog;
mod cache_folder;
mod closing;
mod conflicts;
mod discarding;
mod recovery;
mod rotation;
mod shared_folders;
mod staging;

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use crate::support::*;

const UNAVAILABLE: Fault = Fault::Error(503, "SlowDown");

/// Unlike a held request, a refused one cannot land after the store has healed.
fn refuse_writes(s3: &S3) {
    s3.fail(|seen| seen.writes().then_some(UNAVAILABLE));
}

fn refuse_deletes(s3: &S3) {
    s3.fail(|seen| (seen.verb == Verb::Delete).then_some(UNAVAILABLE));
}

#[track_caller]
fn write_and_fsync(mount: &Mount, path: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(mount.path(path).parent().unwrap()).unwrap();
    let mut file = File::create(mount.path(path)).unwrap();
    file.write_all(content.as_ref()).unwrap();
    file.sync_all().unwrap();
}

/// Runs a script that must succeed. If it hangs in the mount, the test fails rather than hang with it.
#[track_caller]
fn assert_returns(mount: &Mount, script: &str) {
    let mut child = mount.program("sh").args(["-ec", script]).stdout(Stdio::null()).spawn().unwrap();
    eventually(&format!("`{script}` returns"), || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success(), "`{script}` failed");
}
