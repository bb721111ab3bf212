//! Mounting, stopping, settings, and what is said when those go wrong.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use rustix::process::Signal;

use crate::support::*;

fn bucket_with_a_file() -> S3 {
    let s3 = S3::embedded();
    s3.put("dir/file", "hello");
    s3
}

#[test]
fn a_background_mount_serves_when_it_returns_and_needs_no_flags() {
    let s3 = bucket_with_a_file();
    let mount = Mount::with_arguments("s3://data/dir/ mnt").variable("AWS_ENDPOINT_URL", &s3.url);
    mount.try_mount().succeeds();
    assert_eq!(mount.read("file"), b"hello");
    mount.try_mount().exits(1, &["mount already"]);
    let status = mount.status("file");
    assert_eq!((&status["files"], &status["bytes"], &status["cached_bytes"]), (&1.into(), &5.into(), &5.into()));
    let cache = std::path::Path::new(status["disks"][0]["dir"].as_str().unwrap());
    assert!(cache.starts_with(mount.file(".cache/tierfs")) && cache.metadata().unwrap().mode() & 0o777 == 0o700);
    assert!(mount.run("status mnt").succeeds().out.contains("1 file, 5 B"));
    mount.run("unmount mnt/file").exits(1, &["not a mount point"]);
    eventually("it unmounts", || mount.run("unmount mnt").code == 0);
    mount.run("status mnt").exits(1, &["not in a tierfs mount"]);
}

#[test]
fn sigterm_and_umount_both_drain_and_exit_cleanly() {
    let s3 = S3::new();
    let mut mount = Mount::new(&s3, "");
    mount.write("first", "1");
    mount.signal(Signal::TERM);
    assert_eq!((mount.wait_for_exit(), mount.is_mounted()), (Some(0), false));
    mount.start();
    mount.write("second", "2");
    eventually("umount works", || mount.shell("umount mnt").code == 0);
    assert_eq!(mount.wait_for_exit(), Some(0));
    assert_eq!(s3.keys(), ["first", "second"]);
}

#[test]
fn a_dead_mount_is_named_and_can_be_mounted_over_or_removed() {
    let s3 = bucket_with_a_file();
    let mut mount = Mount::new(&s3, "");
    mount.kill();
    mount.run("status mnt").exits(1, &["not running"]);
    mount.start();
    assert_eq!(mount.read("dir/file"), b"hello");
    mount.kill();
    mount.run("unmount mnt").succeeds();
    assert!(!mount.is_mounted());
}

#[test]
fn a_wrong_store_setting_names_the_cause_and_the_way_out() {
    let s3 = bucket_with_a_file();
    let closed_port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let web_server = serve(|_| async { http::Response::new("<html></html>".to_owned().into()) });
    let at = |source: &str, url: &str| Mount::with_arguments(&format!("{source} mnt --endpoint-url {url}"));
    at("s3://typo", &s3.url).try_mount().exits(1, &["s3://typo", "no such bucket", "check its name"]);
    at("s3://data", &format!("http://{closed_port}")).try_mount().exits(1, &["refused", "--endpoint-url"]);
    at("s3://data", &web_server).try_mount().exits(1, &["not an object store", "--endpoint-url"]);
    at("s3://data", "127.0.0.1:9").try_mount().exits(1, &["https://host:port"]);
    at("nowhere", &s3.url).try_mount().exits(1, &["No such file"]);
    at("ftp://data", &s3.url).try_mount().exits(2, &["unknown scheme"]);
    let denied = Mount::of(&s3).variable("AWS_SECRET_ACCESS_KEY", "wrong-secret").try_mount();
    assert!(
        !denied.exits(1, &["access denied", "SignatureDoesNotMatch", "--no-sign-request"]).err.contains("wrong-secret")
    );
    Mount::of(&s3)
        .variable("AWS_ACCESS_KEY_ID", "")
        .try_mount()
        .exits(1, &["no usable credentials", "--no-sign-request"]);
    Mount::of(&s3).flags("--profile typo").try_mount().exits(1, &["typo"]);
    Mount::of(&s3).flags("--no-sign-request").try_mount().exits(1, &["not public"]);
    s3.fail(|_| Some(Fault::Hold));
    Mount::of(&s3).try_mount().exits(1, &["no answer"]);
}

#[test]
fn the_region_is_discovered_unless_a_wrong_one_is_given() {
    let s3 = bucket_with_a_file();
    let is_right = |seen: &Seen| seen.headers["authorization"].to_str().unwrap().contains("/eu-north-1/");
    s3.fail(move |seen| (!is_right(seen)).then_some(Fault::Error(400, "AuthorizationHeaderMalformed")));
    assert_eq!(Mount::new(&s3, "").read("dir/file"), b"hello");
    Mount::of(&s3).flags("--region us-west-2").try_mount().exits(1, &["pass --region eu-north-1"]);
}

#[test]
fn an_unusable_folder_is_refused_and_left_alone() {
    let s3 = bucket_with_a_file();
    let first = Mount::new(&s3, "");
    Mount::of(&s3)
        .variable("TIERFS_CACHE_DIR", first.file("cache"))
        .try_mount()
        .exits(1, &["in use by another tierfs"]);
    Mount::of(&s3).flags("--cache-dir /proc/tierfs").try_mount().exits(1, &["cannot write to /proc/tierfs"]);
    Mount::of(&s3).flags("--cache-dir mnt/cache").try_mount().exits(2, &["one in the other"]);
    Mount::with_arguments("s3://data missing").try_mount().exits(1, &["missing", "existing folder"]);
    let mount = Mount::of(&s3);
    mount.shell("mkdir -p cache/data/00; echo precious > cache/data/00/1").succeeds();
    mount.try_mount().exits(1, &["holds other files"]);
    fs::write(mount.file("cache/TIERFS"), "tierfs 99 1").unwrap();
    mount.try_mount().exits(1, &["format 99", "upgrade tierfs"]);
    assert_eq!(mount.cache_files().len(), 1);
}

#[test]
fn a_missing_fuse_device_is_named() {
    let script = r#"unshare -m sh -ec 'mount -t tmpfs none /dev; mkdir src; "$TIERFS" mount src mnt --foreground'"#;
    Mount::with_arguments("").shell(script).exits(1, &["/dev/fuse is missing", "--device /dev/fuse"]);
}

#[test]
fn an_ordinary_user_mounts_through_fusermount_and_keeps_others_out() {
    let mount = Mount::with_arguments("");
    // In a private mount namespace, with the device mode that distributions ship.
    let script = r#"
        mkdir dev src; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
        cp "$TIERFS" tierfs; echo hello > src/file; chmod 755 .; chown -R 65534:65534 . 2>/dev/null
        user="setpriv --reuid 65534 --regid 65534 --clear-groups"
        $user ./tierfs mount src mnt
        trap './tierfs unmount --force mnt 2>/dev/null || true' EXIT
        $user cp mnt/file mnt/copy
        setpriv --reuid 65533 --regid 65533 --clear-groups ./tierfs status mnt || true
        $user ./tierfs status mnt
        $user ./tierfs unmount mnt
        cat src/copy"#;
    let ran =
        Ran::of(mount.program("unshare").args(["-m", "sh", "-ec", script]), b"").exits(0, &["only the mount's owner"]);
    assert!(ran.out.contains("passthrough  off") && ran.out.ends_with("hello\n"), "{}", ran.out);
}

#[test]
fn a_damaged_index_is_rebuilt() {
    let s3 = bucket_with_a_file();
    let mut mount = Mount::new(&s3, "");
    for damaged in ["CURRENT", "MANIFEST-*", "*.sst"] {
        assert_eq!(mount.read("dir/file"), b"hello");
        mount.remount();
        mount.unmount();
        mount.shell(&format!("for file in cache/index/{damaged}; do head -c $(wc -c < $file) /dev/zero | tr '\\0' x > junk; cp junk $file; done")).succeeds();
        mount.start();
        assert_eq!((names(mount.path("dir")), mount.read("dir/file")), (vec!["file".to_owned()], b"hello".to_vec()));
        eventually("the stray file is swept", || mount.cache_files().len() == 1);
    }
}

#[test]
fn a_reused_cache_never_serves_another_stores_data() {
    let (first, second) = (bucket_with_a_file(), S3::embedded());
    second.put("dir/other", "world");
    let mut mount = Mount::new(&first, "");
    assert_eq!(names(mount.path("dir")), ["file"]);
    mount.unmount();
    assert_eq!(
        names(Mount::of(&second).variable("TIERFS_CACHE_DIR", mount.file("cache")).started().path("dir")),
        ["other"]
    );
}

#[test]
fn a_config_file_puts_several_sources_under_one_mount_point() {
    let s3 = bucket_with_a_file();
    let mount = Mount::with_arguments("--config etc/tierfs.toml --file-mode 640")
        .variable("TIERFS_FILE_MODE", "600")
        .variable("TIERFS_UID", "7");
    let config = format!(
        "\u{feff}mountpoint = '../mnt'\r\nuid = 8\r\ngid = 9\r\n\r\n[[sources]]\r\nname = 'remote'\r\nurl = 's3://data/dir'\r\nendpoint-url = '{}'\r\n\
         read-only = true\r\n[[sources]]\r\n  name = 'local'  \r\nurl = '../src'\r\n",
        s3.url
    );
    mount.shell("mkdir etc src; echo near > src/file").succeeds();
    fs::write(mount.file("etc/tierfs.toml"), config).unwrap();
    let mount = mount.started();
    assert_eq!(names(mount.path("")), ["local", "remote"]);
    assert_eq!([mount.read("remote/file"), mount.read("local/file")], [b"hello", b"near\n"]);
    let file = mount.path("remote/file").metadata().unwrap();
    assert_eq!(
        (file.permissions().mode() & 0o777, file.uid(), file.gid()),
        (0o640, 7, 9),
        "flag, then variable, then file"
    );
    assert_eq!((&mount.status("")["files"], &mount.status("local")["files"]), (&2.into(), &1.into()));
    assert_eq!(
        [errno(fs::write(mount.path("remote/new"), "")), errno(fs::create_dir(mount.path("third")))],
        [libc::EROFS; 2]
    );
    assert_eq!(errno(fs::write(mount.path("remote/file"), "")), libc::EROFS);
    assert_eq!(errno(fs::rename(mount.path("local/file"), mount.path("remote/moved"))), libc::EXDEV);
}

#[test]
fn a_bad_setting_is_a_usage_error_with_its_line_and_a_hint() {
    let mount = Mount::with_arguments("--config bad.toml");
    let cases: [(&str, &[&str]); 5] = [
        ("source = 'x'\n\ncache_sise = '1G'", &["bad.toml, line 3", "cache_sise", "`cache-size`"]),
        ("[[sources]]\nname = 'a'\nurl = 'x'\nregoin = 'r'", &["line 4", "`region`"]),
        ("cache-size = 500", &["line 1", "500GiB"]),
        ("eviction = 'random'", &["line 1", "epoch"]),
        ("source = 'x'", &["no mount point"]),
    ];
    for (config, words) in cases {
        fs::write(mount.file("bad.toml"), config).unwrap();
        mount.try_mount().exits(2, words);
    }
    mount.run("mount x mnt --cache-size 500").exits(2, &["needs a unit"]);
    mount.run("mount x mnt --memory 1MiB").exits(2, &["128MiB"]);
}

#[test]
fn the_example_configs_are_valid() {
    let mut examples = files_below(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("config"));
    examples.retain(|path| path.extension().is_some_and(|extension| extension == "toml"));
    assert!(examples.len() >= 3);
    for example in examples {
        // A missing mount point is the first thing noticed after the settings, before any request.
        let mount = Mount::with_arguments("");
        mount.run("secret secret").succeeds();
        Ran::of(mount.command("mount missing --group-secret-file secret --config").arg(example), b"")
            .exits(1, &["existing folder"]);
    }
}

#[test]
fn uploads_and_fsyncs_go_on_while_the_cache_cannot_take_what_was_uploaded() {
    // This is more than the staging pool has threads.
    const FILES: usize = 140;
    let s3 = S3::embedded();
    let mount = Mount::of(&s3).variable("FAILPOINTS", "cache-adopt=pause");
    let mut daemon = mount.command("mount --foreground --log-level error").args(&mount.arguments).spawn().unwrap();
    eventually("it is mounted", || mount.is_mounted());
    let script = format!("for n in $(seq {FILES}); do echo $n | dd of=mnt/$n conv=fsync status=none; done");
    let written = mount.shell(&format!("timeout -s KILL 60 sh -ec '{script}' >/dev/null 2>&1"));
    let _ = (daemon.kill(), daemon.wait());
    written.succeeds();
    assert_eq!(s3.keys().len(), FILES);
}

#[test]
fn hits_misses_and_totals_are_served_while_the_index_is_checked_after_a_crash() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "set", 21, 10 * KIB);
    let mut mount = Mount::new(&s3, "");
    (0..20).for_each(|index| dataset.read(&mount, index));
    let disk = mount.glance()["disks"][0].clone();
    mount.kill();
    s3.take();

    mount.set("FAILPOINTS", "cache-reconcile=pause");
    mount.start();
    assert_eq!(mount.glance()["disks"][0]["used_bytes"], disk["used_bytes"]);
    dataset.epoch(&mount, 1);
    dataset.epoch(&mount, 2);
    assert_eq!((s3.count(Verb::Get), mount.counter("files_in_cache"), mount.cache_files().len()), (1, 21, 21));
}
