//! What the clouds document, and their emulators do not do.

use std::fs;
use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use http::{Method, Response};
use parking_lot::Mutex;

use crate::support::*;

/// A bucket that lists `file`, of five bytes, and answers for it as told.
fn one_object(scheme: &str, answer: fn(&http::HeaderMap, http::response::Builder) -> Response<s3s::Body>) -> Mount {
    let url = serve(move |request| {
        let listing = "<ListBucketResult><IsTruncated>false</IsTruncated><Contents><Key>file</Key><ETag>1</ETag><Size>5</Size></Contents></ListBucketResult>";
        let head = Response::builder().header("etag", "\"1\"").header("last-modified", "Tue, 14 Nov 2023 22:13:20 GMT");
        ready(match request.uri().query() {
            Some(_) => Response::new(listing.to_owned().into()),
            None => answer(request.headers(), head),
        })
    });
    Mount::with_arguments(&format!("{scheme}://data mnt --endpoint-url {url} --store-timeout 2s")).started()
}

fn unpacked(head: http::response::Builder) -> Response<s3s::Body> {
    let frame = Ok::<_, std::io::Error>(hyper::body::Frame::data(bytes::Bytes::from("much longer when unpacked")));
    head.body(s3s::Body::http_body_unsync(http_body_util::StreamBody::new(futures_util::stream::iter([frame]))))
        .unwrap()
}

#[test]
fn an_object_that_the_store_unpacks_is_refused_and_not_cut_short() {
    let mount = one_object("s3", |_, head| unpacked(head));
    assert_eq!(errno(fs::read(mount.path("file"))), libc::EIO);
    assert!(mount.log().contains("Content-Encoding"));
}

#[test]
fn google_is_asked_for_an_object_as_it_is_stored_and_any_header_may_come_with_it() {
    let mount = one_object("gs", |asked, head| match asked.get("accept-encoding") {
        Some(_) => {
            head.header("content-disposition", "inline; filename=é".as_bytes()).body("gzip!".to_owned().into()).unwrap()
        }
        None => unpacked(head),
    });
    assert_eq!(mount.read("file"), b"gzip!");
}

#[test]
fn a_multipart_upload_that_lost_a_race_starts_over() {
    let (s3, data) = (S3::embedded(), bytes(1, 9 * MIB));
    let (mount, mut doomed) = (Mount::new(&s3, ""), None);
    s3.fail(move |seen| {
        (seen.verb == Verb::Complete && *doomed.get_or_insert(seen.query.clone()) == seen.query)
            .then_some(Fault::Error(409, "ConditionalRequestConflict"))
    });
    mount.write("large", &data);
    mount.sync();
    s3.assert_has("large", data);
    assert_eq!(s3.count(Verb::Begin), 2);
}

#[test]
fn a_large_rename_works_where_parts_take_no_condition() {
    let (s3, data) = (S3::embedded(), bytes(2, 257 * MIB));
    s3.put("from", data.clone());
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| {
        seen.headers.contains_key("x-amz-copy-source-if-match").then_some(Fault::Error(501, "NotImplemented"))
    });
    fs::rename(mount.path("from"), mount.path("to")).unwrap();
    mount.sync();
    s3.assert_has("to", data);
}

#[test]
fn a_leased_object_is_a_failure_and_no_conflict() {
    let s3 = S3::embedded();
    s3.put("file", "hello");
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| seen.writes().then_some(Fault::Error(412, "LeaseIdMissing")));
    mount.shell("chmod 600 mnt/file; $TIERFS sync mnt").exits(1, &["failed", "LeaseIdMissing"]);
    s3.heal();
    mount.sync();
}

#[test]
fn a_token_that_has_expired_is_renewed_after_a_head() {
    let s3 = S3::embedded();
    s3.put("file", "hello");
    let mount = Mount::of(&s3).variable("AWS_ACCESS_KEY_ID", "").variable("AWS_SHARED_CREDENTIALS_FILE", "keys");
    let save = |token: &str| {
        let keys =
            format!("aws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\naws_session_token={token}");
        move |mount: &Mount| fs::write(mount.file("keys"), format!("[default]\n{keys}\n")).unwrap()
    };
    save("old")(&mount);
    let mount = mount.flags("--attributes object").started();
    s3.fail(|seen| {
        (seen.verb != Verb::List && seen.headers["x-amz-security-token"] == "old")
            .then_some(Fault::Error(400, "ExpiredToken"))
    });
    save("new")(&mount);
    eventually("the new token is used", || mount.path("file").exists());
}

/// An account with a hierarchical namespace and one empty directory. Returns the paths that were deleted.
fn azure_with_a_directory() -> (Mount, Arc<Mutex<Vec<String>>>) {
    let deleted = Arc::new(Mutex::new(Vec::new()));
    let seen = deleted.clone();
    let url = serve(move |request| {
        let (path, mut answer) = (request.uri().path(), Response::builder().header("etag", "1"));
        let is_listed = request.uri().query().is_some_and(|query| !query.contains("prefix=dir%2F"));
        let folder = if is_listed { "<BlobPrefix><Name>dir/</Name></BlobPrefix>" } else { "" };
        if path.ends_with("dir/") {
            answer = answer.status(400).header("x-ms-error-code", "InvalidUri");
        } else if request.method() == Method::DELETE {
            seen.lock().push(path.to_owned());
        }
        let listing = format!("<EnumerationResults><Blobs>{folder}</Blobs></EnumerationResults>");
        // The blob that stands for a directory is empty.
        let body = if request.method() == Method::GET { listing } else { String::new() };
        ready(answer.header("x-ms-meta-hdi_isfolder", "true").body(body.into()).unwrap())
    });
    (Mount::with_arguments(&format!("az://data mnt --endpoint-url {url}")), deleted)
}

#[test]
fn names_that_azure_would_change_are_refused() {
    let mount = azure_with_a_directory().0.started();
    assert_eq!(["dot.", "back\\slash"].map(|name| errno(fs::write(mount.path(name), ""))), [libc::EINVAL; 2]);
}

#[test]
fn an_azure_directory_is_removed_even_while_the_token_service_answers_not_found() {
    let (is_updating, refusals) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicUsize::new(0)));
    let shared = (is_updating.clone(), refusals.clone());
    // Its tokens have always expired, so that requests soon need a new one.
    let tokens = serve(move |_| {
        let status = if shared.0.load(SeqCst) && shared.1.fetch_add(1, SeqCst) < 2 { 404 } else { 200 };
        ready(
            Response::builder()
                .status(status)
                .body(r#"{"access_token":"t","expires_on":"1"}"#.to_owned().into())
                .unwrap(),
        )
    });
    let (mount, deleted) = azure_with_a_directory();
    let mount = mount.variable("IDENTITY_ENDPOINT", tokens).variable("AZURE_STORAGE_ACCOUNT_KEY", "").started();
    assert!(mount.path("dir").is_dir());
    is_updating.store(true, SeqCst);
    eventually("a request has outlasted the update", || {
        mount.run("refresh mnt").succeeds();
        assert_eq!(names(mount.path("")), ["dir"]);
        refusals.load(SeqCst) > 2
    });
    fs::remove_dir(mount.path("dir")).unwrap();
    mount.sync();
    deleted.lock().retain(|key| !key.contains(".tierfs-trial-"));
    assert_eq!(*deleted.lock(), ["/data/dir"]);
}
