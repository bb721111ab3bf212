//! Stores that refuse some request in its usual form.

use std::fs;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::assert_has_quirk;
use crate::support::*;

#[test]
fn a_bucket_with_object_lock_gets_checksums_after_one_refusal() {
    let s3 = S3::speaking(Dialect { has_object_lock: true, ..Dialect::default() });
    let mount = Mount::new(&s3, "");
    mount.shell("echo 1 > mnt/small; $TIERFS sync mnt").succeeds();
    mount.write("large", bytes(1, 17 * MIB));
    mount.shell("mkdir mnt/empty; $TIERFS sync mnt").succeeds();
    assert_eq!([s3.markers(), s3.keys()].concat(), ["empty/", "large", "small"]);
    assert_has_quirk(&mount, "Content-MD5");
    let uploads = s3.take_with_markers().into_iter().filter(|seen| matches!(seen.verb, Verb::Put | Verb::Part));
    let bare: Vec<Seen> = uploads.filter(|seen| !seen.headers.contains_key("content-md5")).collect();
    // The check of the mount's permission may have met that refusal already.
    assert!(bare.len() <= 1, "{bare:?}");
}

#[test]
fn a_checkpoint_that_went_in_parts_can_be_read_renamed_and_given_a_mode_on_google() {
    for s3 in [S3::google(), S3::speaking(Dialect::named("gcs-through-s3"))] {
        let data = bytes(1, 9 * MIB);
        let mount = Mount::new(&s3, "");
        mount.write("a", &data);
        mount.write("b", &data);
        mount.sync();
        assert_same(&Mount::new(&s3, "").read("a"), &data);
        mount.shell("cd mnt; mv a moved; chmod 600 b; $TIERFS sync .").succeeds();
        assert_eq!(s3.keys(), ["b", "moved"]);
        assert_eq!(s3.contents().objects["b"].label("x-amz-meta-mode"), Some("33152"));
        let is_pin = |name: &http::HeaderName| name.as_str().contains("copy-source-if-");
        assert!(s3.take().iter().filter(|seen| seen.verb == Verb::Copy).all(|copy| copy.headers.keys().any(is_pin)));
    }
}

#[test]
fn a_large_rename_works_on_a_store_that_cannot_copy_parts() {
    let s3 = S3::speaking(Dialect { cannot_copy_parts: true, ..Dialect::default() });
    let data = bytes(2, 257 * MIB);
    s3.put("a", data.clone());
    let mount = Mount::new(&s3, "");
    mount.shell("cd mnt; mv a b; $TIERFS sync .; mv b c; $TIERFS sync .").succeeds();
    s3.assert_has("c", data);
    assert_eq!((s3.count(Verb::Begin), s3.contents().uploads.len()), (1, 0));
}

#[test]
fn a_denial_of_a_missing_key_is_told_from_a_real_one() {
    let s3 = S3::speaking(Dialect { denies_missing_keys: true, ..Dialect::default() });
    ["from", "to-be", "to.be", "to0", "gone", "secret"].iter().for_each(|key| s3.put(key, *key));
    let mount = Mount::new(&s3, "");
    assert_eq!(names(mount.path("")).len(), 6);
    mount.shell("cd mnt; mv from to; $TIERFS sync .").succeeds();
    s3.assert_has("to", "from");
    s3.delete("gone");
    assert_eq!(errno(fs::read(mount.path("gone"))), libc::ENOENT);
    s3.fail(|seen| (seen.key == "secret").then_some(Fault::Error(403, "AccessDenied")));
    assert_eq!(errno(fs::read(mount.path("secret"))), libc::EACCES);
}

#[test]
fn throttling_with_a_400_is_retried_and_retry_after_is_obeyed() {
    let s3 = S3::embedded();
    s3.put("file", "hello");
    let mount = Mount::new(&s3, "");
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen_at = times.clone();
    let mut faults = [Fault::Error(400, "ThrottlingException"), Fault::RetryAfter(2)].into_iter();
    s3.fail(move |seen| {
        (seen.verb == Verb::Get).then(|| seen_at.lock().push(Instant::now()))?;
        faults.next()
    });
    assert_eq!(mount.read("file"), b"hello");
    let times = times.lock();
    assert!(times[2] - times[1] >= std::time::Duration::from_secs(2));
}

#[test]
fn a_wait_that_is_longer_than_the_timeout_fails_without_another_request() {
    let s3 = S3::embedded();
    s3.put("file", "hello");
    let mount = Mount::new(&s3, "--store-timeout 1h");
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::RetryAfter(u64::MAX)));
    assert_eq!(errno(fs::read(mount.path("file"))), libc::EIO);
}

#[test]
fn a_file_may_be_as_large_as_its_store_takes() {
    const TIB: u64 = 1 << 40;
    for (s3, takes_six_tebibytes) in [(S3::embedded(), true), (S3::google(), false)] {
        let mount = Mount::on(&s3, DataPath::Daemon, "");
        let file = fs::File::create(mount.path("huge")).unwrap();
        let written = file.write_all_at(b"x", 6 * TIB);
        if takes_six_tebibytes {
            written.unwrap();
        } else {
            assert_eq!(errno(written), libc::EFBIG);
        }
        assert_eq!(errno(file.set_len(49 * TIB)), libc::EFBIG);
        file.set_len(0).unwrap();
    }
}
