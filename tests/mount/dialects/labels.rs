//! A change to an object keeps its content type, metadata, tags, storage class and encryption key.

use http::Method;

use crate::support::*;

/// Each changes the object `NAME`, and leaves it under that name or `NAME.moved`.
const CHANGES: [&str; 8] = [
    "echo more >> NAME",
    "echo other > NAME",
    "touch NAME",
    "chown 7 NAME",
    "mv NAME NAME.moved",
    "echo more >> NAME; mv NAME NAME.moved",
    "sed -i s/o/0/ NAME",
    "head -c 9000000 /dev/zero >> NAME",
];

/// Applies each change to an object of its own that `put` has made, and has `check` look at the result.
fn change_in_every_way(s3: &S3, put: impl Fn(&str), check: impl Fn(&str, &str)) {
    let name = |index| format!("file{index}.json");
    (0..CHANGES.len()).for_each(|index| put(&name(index)));
    let mount = Mount::new(s3, "");
    for (index, change) in CHANGES.iter().enumerate() {
        mount.shell(&format!("cd mnt; {}; $TIERFS sync .", change.replace("NAME", &name(index)))).succeeds();
        check(&(name(index) + if change.contains("moved") { ".moved" } else { "" }), change);
    }
}

fn header_of(s3: &S3, key: &str, name: &str) -> Option<String> {
    let response = s3.request(Method::HEAD, key, &[], b"");
    response.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

#[test]
fn on_any_store_a_change_keeps_the_content_type_the_metadata_and_the_tags() {
    let s3 = S3::new();
    let (metadata, extra): (_, &[_]) = match s3.scheme {
        "az" => (
            "x-ms-meta-",
            &[("x-ms-tags", "team=a%20b"), ("x-ms-blob-type", "BlockBlob"), ("x-ms-blob-cache-control", "no-cache")],
        ),
        "gs" => ("x-goog-meta-", &[("cache-control", "no-cache")]),
        _ => ("x-amz-meta-", &[("x-amz-tagging", "team=a%20b"), ("cache-control", "no-cache")]),
    };
    let [origin, mode] = ["origin", "mode"].map(|name| format!("{metadata}{name}"));
    let labels = [("content-type", "text/x-ours"), (&origin, "camera 7"), (&mode, "33152")];
    let put = |key: &str| drop(s3.request(Method::PUT, key, &[&labels[..], extra].concat(), b"hello"));
    change_in_every_way(&s3, put, |key, change| {
        // sed makes a new file, and gives it the mode that the mount shows.
        let kept = if change.starts_with("sed") { &labels[..2] } else { &labels[..] };
        for (name, value) in kept.iter().chain(&[("cache-control", "no-cache")]) {
            assert_eq!(header_of(&s3, key, name).as_deref(), Some(*value), "{name} after {change}");
        }
        if s3.scheme != "gs" {
            let query = if s3.scheme == "az" { "comp=tags" } else { "tagging" };
            let tags = s3.request(Method::GET, &format!("{key}?{query}"), &[], b"").into_body();
            assert!(String::from_utf8_lossy(&tags).contains("<Value>a b</Value>"), "{tags:?} after {change}");
        }
    });
}

#[test]
fn on_any_store_a_new_object_gets_a_content_type_from_its_name() {
    let s3 = S3::new();
    let mount = Mount::new(&s3, "");
    mount.write("large.mp4", bytes(1, 9 * MIB));
    mount
        .shell("cd mnt; echo {} > a.json; echo > b.png.tmp; $TIERFS sync .; mv b.png.tmp b.png; $TIERFS sync .")
        .succeeds();
    assert_eq!(header_of(&s3, "a.json", "content-type").unwrap(), "application/json");
    assert_eq!(header_of(&s3, "large.mp4", "content-type").unwrap(), "video/mp4");
    // A copy on Azure has its source's type.
    if s3.scheme != "az" && !s3.is_seaweedfs() {
        assert_eq!(header_of(&s3, "b.png", "content-type").unwrap(), "image/png");
    }
}

const S3_LABELS: [(&str, &str); 4] = [
    ("x-amz-server-side-encryption", "aws:kms"),
    ("x-amz-server-side-encryption-aws-kms-key-id", "the-objects-key"),
    ("x-amz-storage-class", "STANDARD_IA"),
    ("content-disposition", "attachment; filename=a.json"),
];

fn put_labelled(s3: &S3, key: &str, body: impl Into<bytes::Bytes>, labels: &[(&'static str, &str)]) {
    s3.put(key, body);
    let mut contents = s3.contents();
    let object = contents.objects.get_mut(key).unwrap();
    object.labels.extend(
        labels.iter().map(|(name, value)| (http::HeaderName::from_static(name), value.as_bytes().try_into().unwrap())),
    );
    if s3.scheme == "s3" {
        object.tags.insert("a&b".into(), "<é>".into());
    }
}

#[track_caller]
fn assert_labelled(s3: &S3, key: &str, labels: &[(&str, &str)], change: &str) {
    let object = s3.contents().objects[key].clone();
    for (name, value) in labels {
        assert_eq!(object.label(name), Some(*value), "{name} after {change}");
    }
    if s3.scheme == "s3" {
        assert_eq!(object.tags.get("a&b").map(String::as_str), Some("<é>"), "after {change}");
    }
}

#[test]
fn a_change_keeps_the_encryption_key_and_the_storage_class() {
    // The mock of Google keeps its headers under S3's prefix.
    let google = [("x-amz-encryption-kms-key-name", "projects/p/cryptoKeys/k"), ("x-amz-storage-class", "NEARLINE")];
    for (s3, labels) in [
        (S3::embedded(), &S3_LABELS[..]),
        (S3::speaking(Dialect::named("spaces")), &S3_LABELS),
        (S3::google(), &google),
    ] {
        let put = |key: &str| put_labelled(&s3, key, "hello", labels);
        change_in_every_way(&s3, put, |key, change| assert_labelled(&s3, key, labels, change));
    }
}

#[test]
fn a_rename_in_parts_keeps_every_label() {
    let s3 = S3::embedded();
    put_labelled(&s3, "from", bytes(1, 257 * MIB), &S3_LABELS);
    Mount::new(&s3, "").shell("mv mnt/from mnt/to; $TIERFS sync mnt").succeeds();
    assert_eq!(s3.count(Verb::Complete), 1);
    assert_labelled(&s3, "to", &S3_LABELS, "a large rename");
}

#[test]
fn a_changed_and_renamed_file_keeps_its_labels_through_a_kill() {
    let s3 = S3::embedded();
    put_labelled(&s3, "log", "one\n", &S3_LABELS);
    let mut mount = Mount::new(&s3, "");
    s3.fail(|seen| seen.writes().then_some(Fault::Error(503, "SlowDown")));
    mount.shell("cd mnt; echo two >> log; mv log log.0; mv log.0 log.1").succeeds();
    mount.kill();
    mount.start();
    s3.heal();
    mount.sync();
    assert_eq!(s3.keys(), ["log.1"]);
    s3.assert_has("log.1", "one\ntwo\n");
    assert_labelled(&s3, "log.1", &S3_LABELS, "a kill");
}

#[test]
fn the_mounts_own_settings_win_and_new_bytes_are_not_archived_or_called_gzip() {
    let s3 = S3::embedded();
    put_labelled(&s3, "secret", "hello", &S3_LABELS);
    put_labelled(&s3, "cold", "hello", &[("x-amz-storage-class", "GLACIER"), ("content-encoding", "gzip")]);
    Mount::new(&s3, "--sse AES256").shell("cd mnt; echo 1 > secret; echo 2 > cold; $TIERFS sync .").succeeds();
    let objects = s3.contents().objects.clone();
    assert_eq!(
        S3_LABELS.map(|(name, _)| objects["secret"].label(name))[..3],
        [Some("AES256"), None, Some("STANDARD_IA")]
    );
    assert_eq!(["x-amz-storage-class", "content-encoding"].map(|name| objects["cold"].label(name)), [None; 2]);
}

#[test]
fn an_overwrite_waits_rather_than_drop_tags_that_it_may_not_read() {
    let s3 = S3::embedded();
    put_labelled(&s3, "file", "old", &[]);
    let mount = Mount::new(&s3, "");
    s3.fail(|seen| (seen.verb == Verb::GetTags).then_some(Fault::Error(403, "AccessDenied")));
    mount.shell("echo new > mnt/file; $TIERFS sync mnt").exits(1, &["AccessDenied", "reading its tags"]);
    s3.assert_has("file", "old");
    s3.heal();
    mount.sync();
    assert_labelled(&s3, "file", &[], "the permission was granted");
}

#[test]
fn an_object_that_google_keeps_compressed_can_be_changed_and_renamed() {
    let s3 = S3::google();
    let gzip = [("content-encoding", "gzip")];
    put_labelled(&s3, "page", &b"\x1f\x8bpacked"[..], &gzip);
    let mount = Mount::new(&s3, "");
    mount.shell("cd mnt; printf more >> page; $TIERFS sync .; mv page moved; $TIERFS sync .").succeeds();
    assert_eq!(s3.keys(), ["moved"]);
    s3.assert_has("moved", b"\x1f\x8bpackedmore");
    assert_labelled(&s3, "moved", &gzip, "both");
}

#[test]
fn a_label_that_is_not_ascii_is_sent_again_and_left_out_only_if_the_store_refuses_it() {
    let s3 = S3::embedded();
    put_labelled(&s3, "file", "old", &[("content-disposition", "inline; filename=é"), ("cache-control", "no-cache")]);
    let mount = Mount::new(&s3, "");
    mount.shell("echo new > mnt/file; $TIERFS sync mnt").succeeds();
    let is_sent =
        |seen: &Seen| seen.headers.get("content-disposition").is_some_and(|it| it.as_bytes().ends_with("é".as_bytes()));
    assert!(s3.take().iter().any(is_sent));
    assert_labelled(&s3, "file", &[("cache-control", "no-cache")], "the refusal");
    assert!(mount.log().contains("not ASCII"));
}

#[test]
fn a_throttled_head_does_not_cost_an_object_its_labels() {
    let s3 = S3::embedded();
    put_labelled(&s3, "file", "old", &S3_LABELS);
    let mount = Mount::new(&s3, "");
    let mut throttled = 0..5;
    s3.fail(move |seen| {
        let is_throttled = matches!(seen.verb, Verb::Head | Verb::Get) && throttled.next().is_some();
        is_throttled.then_some(Fault::Error(400, "ThrottlingException"))
    });
    mount.shell("echo new > mnt/file; $TIERFS sync mnt").succeeds();
    assert_labelled(&s3, "file", &S3_LABELS, "throttling");
}

#[test]
fn tags_that_the_store_drops_come_back_although_answers_are_lost() {
    let s3 = S3::speaking(Dialect::named("spaces"));
    let mut failed = std::collections::HashSet::new();
    s3.fail(move |seen| {
        let fault = match seen.verb {
            Verb::Copy | Verb::Complete => Fault::LoseAnswer,
            Verb::PutTags => Fault::Error(503, "SlowDown"),
            _ => return None,
        };
        failed.insert((seen.key.clone(), seen.verb == Verb::PutTags)).then_some(fault)
    });
    change_in_every_way(
        &s3,
        |key| put_labelled(&s3, key, "hello", &[]),
        |key, change| assert_labelled(&s3, key, &[], change),
    );
}

#[test]
fn azure_gets_the_users_own_key_with_each_look_and_write() {
    let requests = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let seen = requests.clone();
    let url = serve(move |request| {
        if ![Method::GET, Method::DELETE].contains(request.method()) {
            seen.lock().push((request.method().clone(), request.headers().contains_key("x-ms-encryption-key-sha256")));
        }
        let blob =
            "<Blob><Name>file</Name><Properties><Etag>1</Etag><Content-Length>1</Content-Length></Properties></Blob>";
        let listing = format!("<EnumerationResults><Blobs>{blob}</Blobs></EnumerationResults>");
        std::future::ready(http::Response::builder().header("etag", "1").body(listing.into()).unwrap())
    });
    let mount = Mount::with_arguments(&format!("az://data mnt --endpoint-url {url}"));
    let mount = mount.variable("AZURE_STORAGE_ENCRYPTION_KEY", format!("{}=", "A".repeat(43))).started();
    mount.shell("echo new > mnt/file; $TIERFS sync mnt").succeeds();
    let requests = requests.lock();
    assert!(requests.iter().all(|(_, has_key)| *has_key), "{requests:?}");
    assert!([Method::HEAD, Method::PUT].into_iter().all(|method| requests.contains(&(method, true))));
}
