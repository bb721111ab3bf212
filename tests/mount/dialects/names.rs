//! Stores that list keys in another order, spell them otherwise, or keep folders in their own way.

use std::fs;
use std::future::ready;

use http::{Method, Response};

use super::assert_has_quirk;
use crate::support::*;

const DECOMPOSED: &str = "cafe\u{301}";
const COMPOSED: &str = "caf\u{e9}";

#[test]
fn a_folder_that_is_listed_in_no_order_has_every_name_once() {
    for dialect in [Dialect::named("express"), Dialect { lists_in_no_order: true, ..Dialect::default() }] {
        let s3 = S3::speaking(dialect);
        // More than are settled at once.
        let mut expected: Vec<String> = (0..5200).map(|number| format!("a{number:04}")).collect();
        expected.iter().for_each(|name| s3.put(&format!("d/{name}"), name.clone()));
        ["d/a", "d/a0001.rclonelink/x", "d/a0/x"].iter().for_each(|key| s3.put(key, "1"));
        expected.extend(["a", "a0", "a0001.rclonelink"].map(String::from));
        expected.sort();
        let mount = Mount::new(&s3, "");
        assert_eq!([mount.read("d/a"), mount.read("d/a0/x")], [b"1"; 2]);
        assert_eq!(errno(fs::read(mount.path("d/a1"))), libc::ENOENT);
        assert_eq!(names(mount.path("d")), expected);
        assert_has_quirk(&mount, "no order");
        mount.run("warm mnt/d/a0").succeeds();
    }
}

#[test]
fn pages_that_only_turn_out_to_be_unordered_fail_one_listing_and_never_hide_a_name() {
    let s3 = S3::speaking(Dialect { lists_in_no_order: true, ..Dialect::default() });
    s3.contents().page_size = Some(1);
    let expected: Vec<String> = (10..30).map(|number| number.to_string()).collect();
    expected.iter().for_each(|name| s3.put(name, ""));
    let mount = Mount::new(&s3, "");
    let first: std::io::Result<Vec<_>> = fs::read_dir(mount.path("")).unwrap().collect();
    assert_eq!(errno(first), libc::EIO);
    assert_eq!(names(mount.path("")), expected);
}

#[test]
fn both_spellings_of_a_name_reach_one_file_on_a_store_that_composes_them() {
    let s3 = S3::speaking(Dialect { composes_names: true, ..Dialect::default() });
    let mount = Mount::new(&s3, "");
    let path = format!("{DECOMPOSED}/{DECOMPOSED}.txt");
    let key = format!("{COMPOSED}/{COMPOSED}.txt");
    mount.write(&path, "one");
    assert_eq!([mount.read(&path), mount.read(&key)], [b"one"; 2]);
    mount.shell("$TIERFS sync mnt; $TIERFS refresh mnt").succeeds();
    assert_eq!(s3.keys(), [key.as_str()]);
    assert_eq!(names(mount.path("")), [COMPOSED]);
    assert_has_quirk(&mount, "NFC");

    s3.take();
    assert_eq!(Mount::new(&s3, "--read-only").read(&path), b"one");
    assert!(!s3.take().iter().any(Seen::writes));

    mount.write(&path, "two");
    mount.write("other", "three");
    fs::rename(mount.path("other"), mount.path(&path)).unwrap();
    mount.sync();
    s3.assert_has(&key, "three");
    fs::remove_file(mount.path(&path)).unwrap();
    eventually("both spellings are gone", || !mount.path(&path).exists() && !mount.path(&key).exists());
    fs::remove_dir(mount.path(DECOMPOSED)).unwrap();
    mount.sync();
    assert_eq!(s3.keys(), [""; 0]);
}

#[test]
fn two_spellings_stay_two_files_on_a_store_that_keeps_them_apart() {
    let s3 = S3::embedded();
    s3.put(COMPOSED, "composed");
    let mount = Mount::new(&s3, "");
    assert!(!mount.path(DECOMPOSED).exists());
    mount.write(DECOMPOSED, "decomposed");
    mount.sync();
    assert_eq!(s3.keys(), [DECOMPOSED, COMPOSED]);
    s3.assert_has(COMPOSED, "composed");
}

#[test]
fn on_any_store_a_name_is_either_refused_or_found_again() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    let is_written = |name: &&str| match fs::write(mount.path(name), name) {
        Ok(()) => true,
        error => {
            assert_eq!(errno(error), libc::EINVAL);
            false
        }
    };
    let written: Vec<&str> = [DECOMPOSED, "back\\slash", "dot.", "a b+c%20"].into_iter().filter(is_written).collect();
    mount.sync();
    let fresh = Mount::new(&s3, "");
    assert!(written.len() >= 2);
    for name in written {
        assert_eq!(fresh.read(name), name.as_bytes());
    }
}

fn azure_listing(blobs: &str, marker: &str) -> Response<s3s::Body> {
    Response::new(
        format!("<EnumerationResults><Blobs>{blobs}</Blobs><NextMarker>{marker}</NextMarker></EnumerationResults>")
            .into(),
    )
}

#[test]
fn azures_order_of_names_holds_wherever_a_page_ends() {
    // By UTF-16, an emoji sorts before a full-width character. By bytes it comes after.
    const NAMES: [&str; 4] = ["a", "a\u{1f600}", "a\u{ff01}", "b"];
    let url = serve(|request| {
        let marker =
            url::form_urlencoded::parse(request.uri().query().unwrap().as_bytes()).find(|(name, _)| name == "marker");
        let index: usize = marker.map_or(0, |(_, index)| index.parse().unwrap());
        let next = if index + 1 < NAMES.len() { (index + 1).to_string() } else { String::new() };
        ready(azure_listing(&format!("<Blob><Name>{}</Name></Blob>", NAMES[index]), &next))
    });
    let mount = Mount::with_arguments(&format!("az://data mnt --endpoint-url {url}")).started();
    assert_eq!(names(mount.path("")), ["a", "a\u{ff01}", "a\u{1f600}", "b"]);
}

/// Other stores have no such blobs, and get the markers that tierfs itself writes.
#[test]
fn on_any_store_a_folder_that_another_tool_has_made_is_a_folder() {
    let s3 = S3::new();
    for folder in ["empty", "full", "renamed"] {
        match s3.scheme {
            "az" => s3.request(
                Method::PUT,
                folder,
                &[("x-ms-blob-type", "BlockBlob"), ("x-ms-meta-hdi_isfolder", "true")],
                b"",
            ),
            _ => s3.request(Method::PUT, &format!("{folder}/"), &[], b""),
        };
    }
    s3.put("full/file", "hello");
    s3.put("zero", "");
    let kinds = "cd mnt; find . -mindepth 1 -printf '%P:%y\\n' | sort | xargs";
    let mount = Mount::new(&s3, "--attributes object");
    assert!(mount.path("empty").is_dir());
    assert_eq!(mount.shell(kinds).succeeds().out, "empty:d full/file:f full:d renamed:d zero:f\n");
    mount.shell("cd mnt; rmdir empty; mv renamed new; $TIERFS sync .; echo > empty; $TIERFS sync .").succeeds();
    assert_eq!(Mount::new(&s3, "").shell(kinds).succeeds().out, "empty:f full/file:f full:d new:d zero:f\n");
}
