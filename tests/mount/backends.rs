//! Stores other than S3: a real folder, and what the emulators of GCS and Azure do not show.

use std::fs;

use crate::listing::ODD_NAMES;
use crate::support::*;

fn folder_mount() -> Mount {
    let mount = Mount::with_arguments("src mnt --cache-dir cache --metadata-ttl 0s");
    fs::create_dir(mount.file("src")).unwrap();
    mount.started()
}

#[test]
fn a_folder_shows_every_name_and_follows_changes_in_place() {
    let mount = folder_mount();
    for name in ODD_NAMES {
        fs::write(mount.file("src").join(name), name).unwrap();
        assert_eq!(mount.read(name), name.as_bytes());
    }
    mount.shell("mkfifo src/pipe; touch src/$(printf 'not\\377text'); cp -p src/+ time; printf - > src/+; touch -r time src/+").succeeds();
    assert_eq!(names(mount.path("")), ODD_NAMES);
    assert_eq!(mount.read("+"), b"-");
    assert_eq!(mount.status("")["skipped_keys"], 1);
}

#[test]
fn the_daemon_never_follows_a_link_out_of_a_folder() {
    let mount = folder_mount();
    mount
        .shell("mkdir outside; echo secret > outside/file; ln -s /nowhere src/dangling; ln -s $PWD/outside src/link")
        .succeeds();
    assert_eq!(fs::read_link(mount.path("link")).unwrap(), mount.file("outside"));
    mount.run("warm mnt").succeeds();
    mount.run("warm mnt/link/file").exits(1, &["no such file"]);
    assert!(mount.cache_files().iter().all(|file| fs::read(file).unwrap() != b"secret\n"));
}

#[test]
fn a_folder_gets_what_is_written_as_ordinary_files() {
    let (mount, large) = (folder_mount(), bytes(1, 20 * MIB));
    mount.write("a/large", &large);
    mount.shell("cd mnt; mkdir empty x; echo 1 > x/file; echo 2 > y; ln -s a/large link").succeeds();
    mount.sync();
    mount.shell("cd mnt; mv a b; rm -r x y; echo 3 > x; mkdir y; echo 4 > y/file; chmod 750 b/large").succeeds();
    mount.sync();
    assert_same(&fs::read(mount.file("src/b/large")).unwrap(), &large);
    let found = mount.shell("cd src; find . -mindepth 1 -printf '%P:%y ' | tr ' ' '\\n' | sort | xargs; cat x y/file; stat -c %a b/large").succeeds();
    assert_eq!(found.out, "b/large:f b:d empty:d link:l x:f y/file:f y:d\n3\n4\n750\n");
}

#[test]
fn a_folder_that_an_upload_has_made_goes_when_it_is_renamed_or_removed() {
    // The larger file goes in parts.
    for (size, limit) in [(300_000, "100KB/s"), (20 * MIB, "5MiB/s")] {
        let mount = Mount::with_arguments(&format!("src mnt --cache-dir cache --upload-limit {limit}"));
        fs::create_dir(mount.file("src")).unwrap();
        let mount = mount.started();
        mount.write("ck/renamed/shard", bytes(1, size));
        mount.write("ck/removed/shard", bytes(2, size));
        // Nothing in the store shows that a small file's upload has begun.
        std::thread::sleep(std::time::Duration::from_secs(1));
        mount.shell("cd mnt/ck; mv renamed new; rm -r removed").succeeds();
        mount.sync();
        assert_eq!([names(mount.file("src/ck")), names(mount.path("ck"))], [["new"], ["new"]]);
    }
}

#[test]
fn what_a_killed_upload_has_left_in_a_folder_goes_with_that_folder() {
    let mount = Mount::with_arguments("src mnt --cache-dir cache");
    mount.shell("mkdir -p src/kept; echo mine > src/kept/.tierfs-upload-notes").succeeds();
    let mut mount = mount.variable("FAILPOINTS", "upload-written=return").started();
    mount.shell("mkdir mnt/dir; echo whole > mnt/dir/file").succeeds();
    mount.wait_for_exit();
    mount.set("FAILPOINTS", "");
    mount.start();
    mount.sync();
    assert_eq!(names(mount.file("src/dir")).len(), 2, "the kill has left nothing");
    mount.shell("mv mnt/dir mnt/moved; rmdir mnt/kept").succeeds();
    mount.sync();
    assert_eq!(names(mount.file("src")), ["kept", "moved"]);
    assert_eq!(names(mount.file("src/kept")), [".tierfs-upload-notes"]);
    assert_eq!(fs::read(mount.file("src/moved/file")).unwrap(), b"whole\n");
}

#[test]
fn a_file_that_a_killed_daemon_has_just_put_in_a_folder_is_still_its_own_until_another_changes_it() {
    for (change, expected) in [
        ("rm mnt/file", vec![]),
        ("mv mnt/file mnt/moved", vec![("moved", "first\n")]),
        ("echo second > mnt/file", vec![("file", "second\n")]),
        ("echo other >> src/file; rm mnt/file", vec![("file", "first\nother\n")]),
    ] {
        let mount = Mount::with_arguments("src mnt --cache-dir cache");
        fs::create_dir(mount.file("src")).unwrap();
        let mut mount = mount.variable("FAILPOINTS", "sent=return").started();
        mount.shell("echo first > mnt/file").succeeds();
        mount.wait_for_exit();
        assert_eq!(names(mount.file("src")), ["file"]);
        // The change must come before the next daemon has sent the file again.
        mount.set("FAILPOINTS", "no-uploads=return");
        mount.start();
        mount.shell(change).succeeds();
        eventually("the file is closed", || mount.counter("open_files") == 0);
        mount.kill();
        mount.set("FAILPOINTS", "");
        mount.start();
        mount.sync();
        assert_eq!(names(mount.file("src")), Vec::from_iter(expected.iter().map(|(name, _)| *name)), "{change}");
        for (name, text) in expected {
            assert_eq!(fs::read_to_string(mount.file("src").join(name)).unwrap(), text, "{change}");
        }
    }
}

#[test]
fn an_upload_to_a_folder_begins_again_if_its_file_is_deleted() {
    for size in [KIB, 20 * MIB] {
        let mount = Mount::with_arguments("src mnt --cache-dir cache");
        fs::create_dir(mount.file("src")).unwrap();
        let mount = mount.variable("FAILPOINTS", "upload-written=1*sleep(5000)").started();
        mount.shell("mkdir mnt/dir").succeeds();
        mount.write("dir/file", bytes(1, size));
        let mut uploads = Vec::new();
        eventually("the upload has begun", || {
            uploads = files_below(&mount.file("src"));
            !uploads.is_empty()
        });
        assert!(!uploads[0].ends_with("file"), "it has ended already");
        fs::remove_file(&uploads[0]).unwrap();
        mount.sync();
        assert_same(&fs::read(mount.file("src/dir/file")).unwrap(), &bytes(1, size));
    }
}

#[test]
fn google_cloud_storage_is_listed_and_read() {
    // Its XML API lists and reads as S3 does.
    let (s3, data) = (S3::embedded(), bytes(2, 6 * MIB));
    s3.contents().secrets.clear();
    s3.contents().page_size = Some(2);
    ["p/a b", "p/d//odd", "p/d/é", "p/z"].iter().for_each(|key| s3.put(key, data.clone()));
    let mount =
        Mount::with_arguments(&format!("gs://data/p mnt --no-sign-request --endpoint-url {}", s3.url)).started();
    assert_eq!([names(mount.path("")), names(mount.path("d"))], [vec!["a b", "d", "z"], vec!["é"]]);
    assert_same(&mount.read("d/é"), &data);
}

#[test]
fn azure_is_listed_and_read() {
    const DATE: &str = "Tue, 14 Nov 2023 22:13:20 GMT";
    let url = serve(|request| async move {
        let query = request.uri().query().unwrap_or_default();
        let blob = |name| {
            format!(
                "<Blob>{name}<Properties><Last-Modified>{DATE}</Last-Modified><Etag>0x1</Etag><Content-Length>5</Content-Length></Properties></Blob>"
            )
        };
        let (blobs, marker) = match (query.contains("comp=list"), query.contains("marker=second")) {
            (true, false) => (blob("<Name>a b</Name>") + &blob("<Name Encoded=\"true\">bell%07</Name>"), "second"),
            (true, true) => ("<BlobPrefix><Name>folder/</Name></BlobPrefix>".into(), ""),
            (false, _) => {
                assert_eq!(
                    (request.uri().path(), request.headers()["if-match"].as_bytes()),
                    ("/data/a%20b", &b"\"0x1\""[..])
                );
                let response =
                    http::Response::builder().status(206).header("etag", "\"0x1\"").header("last-modified", DATE);
                return response.header("content-range", "bytes 0-4/5").body("hello".to_owned().into()).unwrap();
            }
        };
        http::Response::new(format!("\u{feff}<EnumerationResults><Blobs>{blobs}</Blobs><NextMarker>{marker}</NextMarker></EnumerationResults>").into())
    });
    let mount = Mount::with_arguments(&format!("az://data mnt --no-sign-request --endpoint-url {url}"));
    let mount = mount
        .variable("AZURE_STORAGE_ACCOUNT_NAME", "account")
        .variable("AZURE_STORAGE_ACCOUNT_KEY", "ZHVtbXk=")
        .started();
    assert_eq!(names(mount.path("")), ["a b", "folder"]);
    assert_eq!(mount.read("a b"), b"hello");
}

#[test]
fn a_rename_on_azure_deletes_the_source_only_once_the_copy_has_ended() {
    let calls = std::sync::Arc::new(parking_lot::Mutex::new(Vec::new()));
    let seen = calls.clone();
    let url = serve(move |request| {
        let call = format!("{} {}", request.method(), request.uri().path());
        let copy_status = if seen.lock().iter().filter(|it| **it == call).count() < 2 { "pending" } else { "success" };
        seen.lock().push(call);
        let has_file = !request.uri().query().unwrap_or_default().contains("prefix=to");
        let file = if has_file {
            "<Blob><Name>from</Name><Properties><Etag>1</Etag><Content-Length>0</Content-Length></Properties></Blob>"
        } else {
            ""
        };
        let body = format!("<EnumerationResults><Blobs>{file}</Blobs></EnumerationResults>");
        std::future::ready(
            http::Response::builder()
                .header("etag", "1")
                .header("last-modified", "Tue, 14 Nov 2023 22:13:20 GMT")
                .header("x-ms-copy-status", copy_status)
                .body(body.into())
                .unwrap(),
        )
    });
    let mount = Mount::with_arguments(&format!("az://data mnt --endpoint-url {url}")).started();
    fs::rename(mount.path("from"), mount.path("to")).unwrap();
    mount.sync();
    calls.lock().retain(|call| !call.starts_with("GET") && !call.contains(".tierfs-"));
    assert_eq!(
        calls.lock()[1..],
        ["PUT /data/to", "HEAD /data/to", "HEAD /data/to", "HEAD /data/to", "HEAD /data/from", "DELETE /data/from"]
    );
}

#[test]
fn on_any_store_a_large_upload_keeps_its_mode_and_never_overwrites_a_rival() {
    let (s3, large) = (S3::new(), bytes(1, 9 * MIB));
    let mount = Mount::new(&s3, "");
    mount.write("kept", &large);
    mount
        .shell("chmod 640 mnt/kept; $TIERFS sync mnt; mv mnt/kept mnt/moved; chown 7 mnt/moved; mkdir mnt/empty")
        .succeeds();
    mount.sync();
    assert_eq!(
        Mount::new(&s3, "--attributes object").shell("cd mnt; stat -c '%a %u' moved; ls").succeeds().out,
        "640 7\nempty\nmoved\n"
    );
    for (name, content) in [("small", &large[..9]), ("large", &large[..])] {
        let mut file = fs::File::create(mount.path(name)).unwrap();
        s3.put(name, "the rival's");
        std::io::Write::write_all(&mut file, content).unwrap();
        drop(file);
        mount.run(&format!("sync mnt/{name}")).exits(1, &["in conflict"]);
        s3.assert_has(name, "the rival's");
    }
}
