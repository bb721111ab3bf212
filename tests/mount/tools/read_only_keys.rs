//! A mount that could write, with credentials that cannot.

use std::fs::{self, File};

use crate::support::*;

fn deny_writes_outside(s3: &S3, allowed: &'static str) {
    s3.let_permission_checks_meet_faults();
    s3.fail(move |seen| (seen.writes() && !seen.key.starts_with(allowed)).then_some(Fault::Error(403, "AccessDenied")));
}

#[test]
fn each_kind_of_change_is_refused_at_once_and_nothing_is_left_for_the_unmount() {
    let s3 = S3::embedded();
    s3.put("code/module.py", "x");
    deny_writes_outside(&s3, "nowhere/");
    let mut mount = Mount::new(&s3, "");
    let module = mount.path("code/module.py");
    assert_eq!(errno(File::create(mount.path("code/new"))), libc::EACCES);
    assert_eq!(errno(fs::create_dir(mount.path("code/__pycache__"))), libc::EACCES);
    assert_eq!(errno(fs::write(&module, "y")), libc::EACCES);
    assert_eq!(errno(fs::remove_file(&module)), libc::EACCES);
    assert_eq!(errno(fs::rename(&module, mount.path("code/other.py"))), libc::EACCES);
    for change in ["chmod 600 mnt/code/module.py", "ln -s module.py mnt/code/link", "ln mnt/code/module.py mnt/copy"] {
        mount.shell(change).exits(1, &["Permission denied"]);
    }
    assert_eq!(mount.read("code/module.py"), b"x");
    assert!(mount.log().contains("the credentials cannot write there"));
    mount.unmount();
    assert_eq!(s3.keys(), ["code/module.py"]);
}

#[test]
fn credentials_for_one_folder_write_there_and_ask_once() {
    let s3 = S3::embedded();
    s3.put("data/file", "x");
    deny_writes_outside(&s3, "runs/");
    let mount = Mount::new(&s3, "");
    for step in 0..3 {
        mount.write(&format!("runs/{step}/model"), "x");
    }
    mount.sync();
    assert_eq!(s3.permission_checks(), 1);
    assert_eq!(s3.keys(), ["data/file", "runs/0/model", "runs/1/model", "runs/2/model"]);
    assert_eq!(errno(File::create(mount.path("data/new"))), libc::EACCES);
}

#[test]
fn credentials_that_have_expired_refuse_no_write() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    assert_eq!(names(mount.path("")), [""; 0]);
    s3.let_permission_checks_meet_faults();
    s3.fail(|seen| (seen.writes() || seen.query.contains("max-keys=1")).then_some(Fault::Error(403, "AccessDenied")));
    mount.write("model", "x");
    s3.heal();
    mount.sync();
    s3.assert_has("model", "x");
}
