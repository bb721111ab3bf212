//! `hf://` sources, against a mock of the Hub.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, Instant};

use crate::support::*;

on_both_paths!(a_model_reads_right_with_few_requests_and_cannot_be_written);

const MODEL: &str = "lab/model";
const WEIGHTS: usize = 40 * MIB + 3;
/// Small enough to be quick, and too large to be fetched whole at its open.
const SHARD: usize = 6 * MIB;

fn model_with(weights: &[u8]) -> Hub {
    let hub = Hub::new();
    hub.commit(MODEL, "main", &[("config.json", b"{}"), ("weights", weights)]);
    hub
}

/// The first commit of a repository that `second_commit` changes in every way.
fn first_commit(hub: &Hub) -> String {
    let same = bytes(1, SHARD);
    let changed = bytes(2, SHARD);
    let files: [(&str, &[u8]); 5] =
        [("a/same", &same), ("a/changed", &changed), ("b/note", b"first"), ("gone/file", b"gone"), ("kind", b"file")];
    hub.commit(MODEL, "main", &files)
}

fn second_commit(hub: &Hub) -> String {
    let same = bytes(1, SHARD);
    let changed = bytes(3, SHARD);
    let files: [(&str, &[u8]); 5] =
        [("a/same", &same), ("a/changed", &changed), ("b/note", b"other"), ("b/new", b"new"), ("kind/x", b"folder")];
    hub.commit(MODEL, "main", &files)
}

#[track_caller]
fn assert_first(mount: &Mount, folder: &str) {
    let read = |path| mount.read(&format!("{folder}{path}"));
    assert_eq!(errno(fs::metadata(mount.path(&format!("{folder}b/new")))), libc::ENOENT);
    assert_eq!([read("b/note"), read("gone/file"), read("kind")], [&b"first"[..], b"gone", b"file"]);
    assert_eq!(names(mount.path(folder)), ["a", "b", "gone", "kind"]);
    assert_same(&read("a/same"), &bytes(1, SHARD));
    assert_same(&read("a/changed"), &bytes(2, SHARD));
}

#[track_caller]
fn assert_second(mount: &Mount, folder: &str) {
    let read = |path| mount.read(&format!("{folder}{path}"));
    assert_eq!(errno(fs::metadata(mount.path(&format!("{folder}gone/file")))), libc::ENOENT);
    assert_eq!([read("b/note"), read("b/new"), read("kind/x")], [&b"other"[..], b"new", b"folder"]);
    assert_eq!(names(mount.path(folder)), ["a", "b", "kind"]);
    assert_same(&read("a/same"), &bytes(1, SHARD));
    assert_same(&read("a/changed"), &bytes(3, SHARD));
}

/// What the second commit has that the first lacks.
const CHANGED_BYTES: usize = SHARD + "other".len() + "new".len() + "folder".len();

fn commit_of(mount: &Mount) -> String {
    mount.glance()["sources"][0]["commit"].as_str().unwrap().to_owned()
}

/// Has only the first `count` requests of a kind fail.
fn fail_first(hub: &Hub, mut count: usize, ask: Ask, fault: HubFault) {
    hub.fail(move |asked| {
        count = count.checked_sub(usize::from(asked.ask == ask))?;
        (asked.ask == ask).then_some(fault)
    });
}

/// Not started yet.
fn nodes_of<const N: usize>(mount: impl Fn() -> Mount) -> [Mount; N] {
    let addresses: [String; N] = std::array::from_fn(|_| free_address());
    addresses.each_ref().map(|address| {
        let flags = format!("--listen {address} --peers {} --peer-timeout 20s", addresses.join(","));
        let node = mount().flags(&flags).flags("--group-secret-file secret --cache-size 1GiB");
        fs::write(node.file("secret"), SECRET).unwrap();
        node
    })
}

fn group_of<const N: usize>(mount: impl Fn() -> Mount) -> [Mount; N] {
    let nodes = nodes_of(mount).map(Mount::started);
    wait_until_all_are_up(&nodes);
    nodes
}

fn a_model_reads_right_with_few_requests_and_cannot_be_written(path: DataPath) {
    let hub = Hub::new();
    let weights = bytes(1, WEIGHTS);
    let odd_name = "a b/é%2F#?+\\.txt";
    let commit = hub.commit(MODEL, "main", &[("weights", &weights), (odd_name, b"odd"), ("a b.txt", b"")]);
    let mount = hub.mount(MODEL).path_is(path).flags("--metadata-ttl 0s").started();
    assert_eq!(names(mount.path("")), ["a b", "a b.txt", "weights"]);
    assert_eq!([mount.read(odd_name), mount.read("a b.txt")], [&b"odd"[..], b""]);
    assert_same(&mount.read("weights"), &weights);
    assert_eq!(errno(fs::metadata(mount.path("absent"))), libc::ENOENT);
    assert_eq!(fs::metadata(mount.path("weights")).unwrap().mtime(), 1_704_153_600);
    assert_eq!([Ask::Revision, Ask::Tree, Ask::Resolve].map(|ask| hub.count(ask)), [1, 1, 2]);
    assert!(hub.count(Ask::Signed) > 1);

    assert_eq!(errno(fs::write(mount.path("weights"), "")), libc::EROFS);
    assert_eq!(errno(fs::create_dir(mount.path("folder"))), libc::EROFS);
    assert_eq!(errno(fs::remove_file(mount.path("weights"))), libc::EROFS);
    assert_eq!(commit_of(&mount), commit);
    let status = mount.run("status mnt").succeeds().out;
    assert!(status.contains(&format!("hf://lab/model, commit {commit}, read-only")), "{status}");
}

#[test]
fn each_kind_of_repository_and_of_revision_can_be_mounted() {
    let hub = Hub::new();
    let first = hub.commit(MODEL, "main", &[("file", b"by commit")]);
    let mut cases = vec![(format!("{MODEL}@{first}"), "by commit".to_owned())];
    for (repository, reference, spelling) in [
        (MODEL, "main", "/data"),
        (MODEL, "v1.0", "@v1.0/data"),
        (MODEL, "feature/x", "@feature%2Fx/data"),
        ("spaces/lab/model", "refs/pr/7", "@refs/pr/7/data/"),
        ("datasets/lab/model", "refs/convert/parquet", "@refs/convert/parquet/data"),
    ] {
        hub.commit(repository, reference, &[("data/file", reference.as_bytes()), ("database", b"outside")]);
        cases.push((format!("{repository}{spelling}"), reference.to_owned()));
    }
    for (source, content) in cases {
        let mount = hub.mount(&source).started();
        assert_eq!(names(mount.path("")), ["file"], "{source}");
        assert_eq!(mount.read("file"), content.as_bytes(), "{source}");
    }
}

#[test]
fn a_renamed_repository_costs_one_redirect() {
    let hub = model_with(&bytes(1, SHARD));
    hub.rename(MODEL, "new/name");
    hub.set_visibility("new/name", Visibility::Private);
    let mount = hub.mount(MODEL).variable("HF_TOKEN", HUB_TOKEN).started();
    assert_same(&mount.read("weights"), &bytes(1, SHARD));
    assert_eq!(hub.take().iter().filter(|asked| asked.target.contains(MODEL)).count(), 1);
}

#[test]
fn a_mount_that_fails_says_what_is_missing_and_how_to_get_it() {
    let hub = model_with(b"weights");
    for (name, visibility) in [("lab/gated", Visibility::Gated), ("lab/private", Visibility::Private)] {
        hub.commit(name, "main", &[("file", b"bytes")]);
        hub.set_visibility(name, visibility);
        assert_eq!(hub.mount(name).variable("HF_TOKEN", HUB_TOKEN).started().read("file"), b"bytes");
    }
    let gated_page = format!("{}/lab/gated", hub.url);
    for (source, token, words) in [
        ("lab/gated", "", ["is gated", &gated_page]),
        ("lab/private", "", ["does not exist, or is private", "hf auth login"]),
        ("lab/absent", HUB_TOKEN, ["does not exist, or is private", "the token in HF_TOKEN may read it"]),
        ("lab/model@nope", "", ["the revision \"nope\" was not found", "%2F"]),
        ("lab/model/nope", "", ["the folder \"nope\" was not found", "main"]),
        ("lab/model/weights", "", ["the folder \"weights\"", "not a file"]),
        ("lab/model", "hf_wrongtoken", ["rejects the token in HF_TOKEN", "/settings/tokens"]),
        ("lab/model", "hf_wrong token", ["holds spaces", "HF_TOKEN"]),
    ] {
        let error = hub.mount(source).variable("HF_TOKEN", token).try_mount().exits(1, &words).err;
        assert!(!error.contains("network") && !error.contains("hf_wrong"), "{error}");
    }
    hub.mount("gpt2").try_mount().exits(2, &["OWNER/NAME"]);
}

#[test]
fn a_slow_or_failing_hub_is_waited_for_and_a_refused_connection_is_not() {
    let hub = model_with(b"weights");
    hub.fail(|asked| (asked.ask == Ask::Revision).then_some(HubFault::Delay(Duration::from_secs(4))));
    assert_eq!(hub.mount(MODEL).started().read("weights"), b"weights");
    hub.mount(MODEL).flags("--store-timeout 1s").try_mount().exits(1, &["no answer within", "network"]);
    fail_first(&hub, 3, Ask::Tree, HubFault::Status(503));
    assert_eq!(hub.mount(MODEL).started().read("weights"), b"weights");

    let nobody = format!("--endpoint-url http://{} --store-timeout 24h", free_address());
    hub.mount(MODEL).flags(&nobody).try_mount().exits(1, &["refused", "HF_ENDPOINT"]);
}

#[test]
fn the_token_is_found_where_the_hubs_own_tools_keep_it() {
    let hub = model_with(b"weights");
    hub.set_visibility(MODEL, Visibility::Private);
    let places = [
        ("HF_TOKEN_PATH", "~/own", "own"),
        ("HF_HOME", "hf", "hf/token"),
        ("XDG_CACHE_HOME", "xdg", "xdg/huggingface/token"),
        ("UNUSED", "", ".cache/huggingface/token"),
    ];
    for first in 0..places.len() {
        let mut mount = hub.mount(MODEL);
        for (index, (variable, value, file)) in places.iter().enumerate().skip(first) {
            let token = if index == first { HUB_TOKEN } else { "hf_outranked" };
            mount.shell(&format!("mkdir -p $(dirname {file}); echo {token} >{file}")).succeeds();
            mount.set(variable, value);
        }
        assert_eq!(mount.started().read("weights"), b"weights");
    }
    hub.take();
    let unsigned = hub.mount(MODEL).variable("HF_TOKEN", HUB_TOKEN).flags("--no-sign-request");
    unsigned.try_mount().exits(1, &["drop --no-sign-request"]);
    assert!(hub.take().iter().all(|asked| asked.authorization.is_none()));
}

#[test]
fn the_token_file_is_read_again_after_a_denial() {
    let hub = model_with(&bytes(1, SHARD));
    let mount = hub.mount(MODEL).variable("HF_TOKEN_PATH", "token").started();
    hub.set_visibility(MODEL, Visibility::Gated);
    assert_eq!(errno(fs::read(mount.path("weights"))), libc::EACCES);
    assert!(mount.log().contains("is gated"));
    fs::write(mount.file("token"), HUB_TOKEN).unwrap();
    assert_same(&mount.read("weights"), &bytes(1, SHARD));
}

#[test]
fn no_token_reaches_another_host_and_no_secret_reaches_the_log() {
    let hub = model_with(&bytes(1, SHARD));
    hub.set_page_size(1);
    hub.link_pages_to_second_host();
    let mount =
        hub.mount(MODEL).variable("HF_TOKEN", HUB_TOKEN).flags("--log-level trace --store-timeout 2s").started();
    assert_eq!(names(mount.path("")), ["config.json", "weights"]);
    let mut said = String::new();
    for (ask, status) in [(Ask::Resolve, 400), (Ask::Resolve, 403), (Ask::Signed, 403), (Ask::Signed, 500)] {
        hub.fail(move |asked| (asked.ask == ask).then_some(HubFault::Status(status)));
        said += &mount.run("warm mnt/weights").exits(1, &[&format!("HTTP {status}")]).err;
    }
    hub.heal();
    assert_same(&mount.read("weights"), &bytes(1, SHARD));
    said += &[mount.log(), mount.glance().to_string(), mount.run("ledger mnt --json").out].concat();
    assert!(said.contains("[token]") && !said.contains(HUB_TOKEN) && !said.contains("Signature"), "{said}");

    let asked = hub.take();
    assert!(asked.iter().any(|asked| asked.is_at_second_host && asked.ask == Ask::Tree));
    assert!(asked.iter().all(|asked| asked.authorization.is_some() != asked.is_at_second_host), "{asked:?}");
}

#[test]
fn an_expired_url_is_replaced_once() {
    let weights = bytes(1, WEIGHTS);
    let hub = model_with(&weights);
    let mount = hub.mount(MODEL).started();
    drop(File::open(mount.path("weights")).unwrap());
    hub.expire_urls();
    mount.run("warm mnt/weights").succeeds();
    assert_eq!(hub.count(Ask::Resolve), 2);
    assert_same(&mount.read("weights"), &weights);
}

/// `folders` folders of `files` files, each of which holds its own path.
fn dataset(folders: usize, files: usize) -> (Hub, Vec<String>) {
    let hub = Hub::new();
    let paths: Vec<String> = (0..folders * files).map(|index| format!("d{}/f{index}", index % folders)).collect();
    let files: Vec<(&str, &[u8])> = paths.iter().map(|path| (path.as_str(), path.as_bytes())).collect();
    hub.commit("datasets/lab/set", "main", &files);
    (hub, paths)
}

#[test]
fn a_folder_of_many_pages_is_listed_whole_and_once() {
    let (hub, paths) = dataset(1, 2500);
    hub.set_page_size(100);
    let mount = hub.mount("datasets/lab/set").started();
    // A page that fails does not lose those before it.
    hub.fail({
        let mut failures = 0..2;
        move |asked| {
            (asked.target.ends_with("cursor=1200") && failures.next().is_some()).then_some(HubFault::Status(502))
        }
    });
    assert_eq!(errno(fs::metadata(mount.path("d0/absent"))), libc::ENOENT);
    let mut expected: Vec<&str> = paths.iter().map(|path| &path["d0/".len()..]).collect();
    expected.sort_unstable();
    assert_eq!(names(mount.path("d0")), expected);
    assert_eq!(mount.read("d0/f0"), b"d0/f0");
    assert_eq!(hub.count(Ask::Tree), 1 + 25 + 2);
}

#[test]
fn a_lookup_lists_only_its_folder_and_a_walk_does_not_ask_for_each() {
    let (hub, paths) = dataset(300, 10);
    hub.set_page_size(330);
    let mount = hub.mount("datasets/lab/set").started();
    assert_eq!(mount.read(&paths[1234]), paths[1234].as_bytes());
    assert!(hub.count(Ask::Tree) <= 2, "{:?}", hub.take());
    assert_eq!(files_below(&mount.path("")).len(), paths.len());
    // The whole tree has 10 pages.
    assert!(hub.count(Ask::Tree) <= 30 + mount.counter("retries"), "{}", hub.count(Ask::Tree));
}

#[test]
fn folders_are_listed_even_if_the_whole_tree_cannot_be() {
    let (hub, paths) = dataset(30, 3);
    hub.set_page_size(10);
    hub.fail(|asked| asked.target.contains("recursive=true&cursor").then_some(HubFault::Status(504)));
    let mount = hub.mount("datasets/lab/set").started();
    assert_eq!(files_below(&mount.path("")).len(), paths.len());
}

#[test]
fn a_rate_limit_is_waited_out_with_no_request_meanwhile() {
    let hub = model_with(&bytes(1, SHARD));
    fail_first(&hub, 1, Ask::Revision, HubFault::RateLimit(1));
    let mount = hub.mount(MODEL).started();
    fail_first(&hub, 1, Ask::Resolve, HubFault::RateLimit(2));
    let started = Instant::now();
    assert_same(&mount.read("weights"), &bytes(1, SHARD));
    assert!(started.elapsed() >= Duration::from_secs(2));
    assert_eq!([hub.count(Ask::Revision), hub.count(Ask::Resolve)], [2, 2]);
    assert!(mount.log().contains("rate limit"));
}

#[test]
fn a_wait_past_a_short_timeout_fails_at_once_and_says_how_long_it_is() {
    let hub = model_with(&bytes(1, SHARD));
    let mount = hub.mount(MODEL).flags("--store-timeout 30s").started();
    hub.fail(|_| Some(HubFault::RateLimit(280)));
    assert_eq!(errno(fs::read(mount.path("weights"))), libc::EIO);
    mount.run("warm mnt").exits(1, &["rate limit"]);
    assert_eq!(hub.count(Ask::Resolve), 1);
    let second = hub.mount(MODEL).flags("--store-timeout 30s");
    second.try_mount().exits(1, &["rate limit", "280 s", "HF_TOKEN", "--store-timeout"]);
}

#[test]
fn a_wait_past_the_default_timeout_is_waited_out() {
    let [for_mount, for_read, for_refresh] = [(); 3].map(|()| model_with(b"weights"));
    let reading = for_read.mount(MODEL).started();
    let refreshing = for_refresh.mount(MODEL).started();
    fail_first(&for_mount, 1, Ask::Revision, HubFault::RateLimit(61));
    fail_first(&for_read, 1, Ask::Resolve, HubFault::RateLimit(61));
    fail_first(&for_refresh, 1, Ask::Revision, HubFault::RateLimit(61));
    std::thread::scope(|scope| {
        scope.spawn(|| for_mount.mount(MODEL).try_mount().succeeds());
        scope.spawn(|| refreshing.run("refresh mnt").succeeds());
        assert_eq!(reading.read("weights"), b"weights");
    });
}

#[test]
fn bytes_that_lack_the_hubs_digest_are_never_read_to_their_end_or_kept() {
    let hub = Hub::new();
    let files = [("in-git", bytes(1, 100)), ("small", bytes(2, MIB + 1)), ("large", bytes(3, WEIGHTS))];
    hub.commit(MODEL, "main", &files.each_ref().map(|(name, bytes)| (*name, &bytes[..])));
    let mount = hub.mount(MODEL).started();
    hub.fail(|_| Some(HubFault::Corrupt));
    for (name, _) in &files {
        assert_eq!(errno(fs::read(mount.path(name))), libc::EIO, "{name}");
    }
    mount.run("warm mnt").exits(1, &["git SHA-1", "SHA-256"]);
    hub.heal();
    for (name, bytes) in &files {
        eventually("the file is fetched anew", || fs::read(mount.path(name)).is_ok_and(|read| read == *bytes));
    }
}

#[test]
fn an_answer_for_another_range_gives_no_wrong_byte() {
    let weights = bytes(1, SHARD);
    let hub = model_with(&weights);
    let mount = hub.mount(MODEL).flags("--store-timeout 3s --store-checksums off").started();
    hub.fail(|_| Some(HubFault::ShiftRange));
    assert_eq!(errno(fs::read(mount.path("weights"))), libc::EIO);
    for fault in [HubFault::IgnoreRange, HubFault::HalveRange] {
        mount.run("evict mnt").succeeds();
        hub.fail(move |_| Some(fault));
        let mut piece = [0; 100];
        let offset = if matches!(fault, HubFault::IgnoreRange) { 3 * MIB } else { 5 * MIB };
        File::open(mount.path("weights")).unwrap().read_exact_at(&mut piece, offset as u64).unwrap();
        assert_same(&piece, &weights[offset..offset + 100]);
    }
}

#[test]
fn only_a_refresh_moves_a_mount_and_it_moves_all_of_it() {
    let hub = Hub::new();
    first_commit(&hub);
    let mount = hub.mount(MODEL).flags("--metadata-ttl 0s").started();
    let long_lived = hub.mount(MODEL).flags("--metadata-ttl 1h").started();
    let second = second_commit(&hub);
    for mount in [&mount, &long_lived] {
        assert_first(mount, "");
        mount.run("pin mnt/b").succeeds();
        let inode = fs::metadata(mount.path("a/same")).unwrap().ino();
        hub.take_sent_bytes();
        mount.run("refresh mnt/a").succeeds();
        assert_eq!(commit_of(mount), second);
        assert_second(mount, "");
        assert_eq!(hub.take_sent_bytes(), CHANGED_BYTES);
        assert_eq!(fs::metadata(mount.path("a/same")).unwrap().ino(), inode);
        eventually("only the new commit's files are cached", || mount.counter("files_in_cache") == 5);
    }
    hub.take();
    mount.run("refresh mnt").succeeds();
    assert_eq!(hub.take().len(), 1);
}

#[test]
fn a_file_that_is_open_through_a_refresh_is_read_to_its_end() {
    let hub = Hub::new();
    first_commit(&hub);
    let mount = hub.mount(MODEL).started();
    let file = File::open(mount.path("a/changed")).unwrap();
    second_commit(&hub);
    mount.run("refresh mnt").succeeds();
    hub.expire_urls();
    let mut read = vec![0; SHARD];
    file.read_exact_at(&mut read, 0).unwrap();
    assert_same(&read, &bytes(2, SHARD));
    assert_second(&mount, "");
}

#[test]
fn a_refresh_that_fails_leaves_one_commit() {
    let hub = Hub::new();
    hub.set_page_size(2);
    let first = first_commit(&hub);
    let mount = hub.mount(MODEL).flags("--metadata-ttl 1h").started();
    assert_first(&mount, "");
    let second = second_commit(&hub);
    hub.fail(|asked| (asked.ask == Ask::Tree).then_some(HubFault::Status(400)));
    mount.run("refresh mnt").exits(1, &["HTTP 400"]);
    assert_eq!(commit_of(&mount), first);
    assert_first(&mount, "");

    // Only the first page comes, so it fails once it has begun to move.
    hub.fail(|asked| (asked.ask == Ask::Tree && !asked.target.ends_with("=true")).then_some(HubFault::Status(400)));
    mount.run("refresh mnt").exits(1, &["HTTP 400"]);
    hub.heal();
    assert_eq!(commit_of(&mount), second);
    assert_second(&mount, "");
}

#[test]
fn a_remount_shows_the_new_commit_and_keeps_the_files_of_every_revision() {
    let hub = Hub::new();
    let first = first_commit(&hub);
    let mut mount = hub.mount(MODEL).flags("--metadata-ttl 1h").started();
    assert_first(&mount, "");
    second_commit(&hub);
    hub.take_sent_bytes();
    mount.remount();
    assert_second(&mount, "");
    assert_eq!(hub.take_sent_bytes(), CHANGED_BYTES);
    mount.arguments[0] = format!("hf://{MODEL}@{first}");
    mount.remount();
    assert_first(&mount, "");
    assert_eq!(hub.take_sent_bytes(), 0);
}

#[test]
fn a_pin_keeps_its_commit_through_a_remount_until_a_refresh() {
    let hub = Hub::new();
    let first = first_commit(&hub);
    let mut mount = hub.mount(MODEL).started();
    mount.run("pin mnt/a").succeeds();
    mount.run("evict mnt/a").exits(1, &["pinned"]);
    second_commit(&hub);
    mount.remount();
    assert_eq!(commit_of(&mount), first);
    assert_first(&mount, "");
    mount.run("refresh mnt").succeeds();
    assert_second(&mount, "");

    // A revision that is named outranks the pin.
    mount.arguments[0] = format!("hf://{MODEL}@{first}");
    mount.remount();
    assert_first(&mount, "");
}

#[test]
fn a_native_pin_holds_its_source_at_its_commit() {
    let hub = Hub::new();
    let first = first_commit(&hub);
    let mut mount = hub.mount(MODEL).started();
    let is_native = |mount: &Mount| rustix::fs::statfs(mount.path("a")).unwrap().f_type != libc::FUSE_SUPER_MAGIC;
    mount.run("pin --native mnt/a").succeeds();
    assert!(is_native(&mount));
    second_commit(&hub);
    mount.run("refresh mnt/b").exits(1, &["native pin"]);
    mount.remount();
    eventually("the native pin is back", || is_native(&mount));
    assert_first(&mount, "");
    mount.run("unpin mnt/a").succeeds();
    mount.run("refresh mnt").succeeds();
    assert_second(&mount, "");

    mount.run("pin --native mnt/a").succeeds();
    mount.arguments[0] = format!("hf://{MODEL}@{first}");
    mount.remount();
    eventually("the native pin is made for the other revision", || is_native(&mount));
    assert_first(&mount, "");
}

#[test]
fn a_snapshot_names_its_commit_and_outlasts_the_branch() {
    let hub = Hub::new();
    let first = first_commit(&hub);
    let maker = hub.mount(MODEL).started();
    maker.run("snapshot mnt -o whole").succeeds();
    maker.run("snapshot mnt/a -o part").succeeds();
    second_commit(&hub);
    maker.run("verify mnt --snapshot whole").succeeds();

    let whole = hub.mount_with(&format!("--snapshot {} mnt", maker.file("whole").display())).started();
    whole.run("refresh mnt").succeeds();
    assert_eq!(commit_of(&whole), first);
    assert_first(&whole, "");
    whole.run("verify mnt --store").succeeds();
    let part = hub.mount(MODEL).flags(&format!("--snapshot {}", maker.file("part").display())).started();
    assert_same(&part.read("changed"), &bytes(2, SHARD));

    maker.run("refresh mnt").succeeds();
    maker.run("verify mnt --snapshot whole").exits(1, &["a/changed", "gone/file"]);
}

#[test]
fn a_warmed_model_is_exported_and_read_while_the_hub_is_down() {
    let hub = Hub::new();
    first_commit(&hub);
    let mount = hub.mount(MODEL).flags("--metadata-ttl 0s").started();
    mount.run("warm mnt").succeeds();
    hub.fail(|_| Some(HubFault::Status(503)));
    hub.take();
    mount.run("warm mnt --check").succeeds();
    mount.run("export mnt out").succeeds();
    mount.shell("diff -r mnt out").succeeds();
    assert_first(&mount, "");
    assert_eq!(hub.take().len(), 0);
}

#[test]
fn doctor_asks_the_hub_itself() {
    let hub = model_with(b"weights");
    let mount = hub.mount(MODEL).started();
    for target in ["mnt", "hf://lab/model --cache-dir other"] {
        let said = mount.run(&format!("doctor {target}")).succeeds().out;
        assert!(said.contains("hf://lab/model can be listed"), "{said}");
    }
    hub.set_visibility(MODEL, Visibility::Private);
    for target in ["mnt", "hf://lab/model --cache-dir other"] {
        let said = mount.run(&format!("doctor {target}")).exits(1, &[]).out;
        assert!(said.contains("or is private"), "{said}");
    }
}

fn two_revisions(commit: &str) -> String {
    format!(
        "[[sources]]\nname = 'old'\nurl = 'hf://{MODEL}@{commit}'\n[[sources]]\nname = 'new'\nurl = 'hf://{MODEL}'\n"
    )
}

#[test]
fn two_revisions_share_their_files_beside_a_bucket_whose_endpoint_is_not_asked() {
    let hub = Hub::new();
    let first = first_commit(&hub);
    second_commit(&hub);
    let s3 = S3::embedded();
    s3.put("file", "in the bucket");
    let bucket = format!("[[sources]]\nname = 'bucket'\nurl = 's3://{}'\n", s3.bucket);
    let config = format!("mountpoint = 'mnt'\nendpoint-url = '{}'\n{bucket}{}", s3.url, two_revisions(&first));
    let mount = hub.mount_with("").configured(&config).started();
    assert_eq!(mount.read("bucket/file"), b"in the bucket");
    assert_first(&mount, "old/");
    hub.take_sent_bytes();
    assert_second(&mount, "new/");
    assert_eq!(hub.take_sent_bytes(), CHANGED_BYTES);
    assert_eq!(errno(fs::write(mount.path("new/file"), "")), libc::EROFS);
}

#[test]
fn a_refresh_leaves_the_files_that_another_source_shows() {
    let hub = Hub::new();
    let first = first_commit(&hub);
    let mount = hub.mount_with("").configured(&format!("mountpoint = 'mnt'\n{}", two_revisions(&first))).started();
    mount.run("pin mnt/old").succeeds();
    assert_first(&mount, "new/");
    second_commit(&hub);
    mount.run("refresh mnt").succeeds();
    mount.run("warm mnt/old --check").succeeds();
    assert_second(&mount, "new/");
}

/// By the nodes' own count, since the mock also counts what it sent for a request that was dropped as slow.
fn assert_downloaded(nodes: &[Mount], expected: usize) {
    assert_eq!(nodes.iter().map(|node| node.counter("downloaded_bytes")).sum::<usize>(), expected);
}

#[test]
fn a_group_downloads_a_model_once() {
    let weights = bytes(1, WEIGHTS);
    let hub = model_with(&weights);
    let nodes: [Mount; 3] = group_of(|| hub.mount(MODEL));
    in_parallel(&nodes, |node| {
        assert_same(&node.read("weights"), &weights);
        assert_eq!(node.read("config.json"), b"{}");
    });
    assert_downloaded(&nodes, WEIGHTS + 2);
}

#[test]
fn nodes_at_different_commits_keep_their_own_until_the_group_is_refreshed() {
    let hub = Hub::new();
    first_commit(&hub);
    let [early, late] = nodes_of(|| hub.mount(MODEL).flags("--metadata-ttl 1h"));
    let early = early.started();
    let second = second_commit(&hub);
    let late = late.started();
    wait_until_all_are_up([&early, &late]);
    assert_first(&early, "");
    assert_second(&late, "");
    late.run("refresh mnt/b --group").succeeds();
    assert_eq!(commit_of(&early), second);
    assert_second(&early, "");
}

#[test]
fn a_group_warms_each_of_two_revisions_once() {
    let hub = Hub::new();
    let first = first_commit(&hub);
    second_commit(&hub);
    let config = format!("mountpoint = 'mnt'\n{}", two_revisions(&first));
    let nodes: [Mount; 2] = group_of(|| hub.mount_with("").configured(&config));
    nodes[0].run("pin mnt/old --group").succeeds();
    nodes[1].run("warm mnt/new --group").succeeds();
    hub.fail(|_| Some(HubFault::Status(400)));
    for node in &nodes {
        assert_first(node, "old/");
        assert_second(node, "new/");
    }
    assert_downloaded(&nodes, 2 * SHARD + "first".len() + "gone".len() + "file".len() + CHANGED_BYTES);
}

#[test]
fn a_file_that_is_put_together_from_peers_is_checked_too() {
    let weights = bytes(1, WEIGHTS);
    let hub = model_with(&weights);
    let nodes: [Mount; 3] = group_of(|| hub.mount(MODEL));
    hub.fail(|_| Some(HubFault::Corrupt));
    for node in &nodes {
        assert_eq!(errno(fs::read(node.path("weights"))), libc::EIO);
    }
    hub.heal();
    for node in &nodes {
        eventually("the file is fetched anew", || fs::read(node.path("weights")).is_ok_and(|read| read == weights));
    }
}

#[test]
fn an_endpoint_that_is_set_for_buckets_is_not_asked_about_a_repository() {
    let hub = model_with(b"weights");
    let s3 = S3::embedded();
    let by_variable = hub.mount(MODEL).variable("TIERFS_ENDPOINT_URL", &s3.url);
    let by_file = hub.mount(MODEL).configured(&format!("endpoint-url = '{}'", s3.url));
    for mount in [by_variable, by_file] {
        assert_eq!(mount.started().read("weights"), b"weights");
    }
    assert_eq!(s3.take().len(), 0);
}

#[test]
fn a_404_that_is_not_the_hubs_own_makes_nothing_absent() {
    let hub = model_with(b"weights");
    let mount = hub.mount(MODEL).started();
    hub.fail(|_| Some(HubFault::Status(404)));
    assert_eq!(errno(std::fs::read(mount.path("weights"))), libc::EIO);
    hub.heal();
    assert_eq!(mount.read("weights"), b"weights");
}
