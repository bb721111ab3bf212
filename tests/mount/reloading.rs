//! `tierfs reload` and SIGHUP apply a changed config file to a mount that goes on serving.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use rustix::process::Signal;

use crate::support::*;

on_both_paths!(a_reader_and_a_writer_go_on_while_everything_around_them_changes);

/// A `[[sources]]` table of four lines, for the prefix of the same name.
fn source(s3: &S3, name: &str) -> String {
    source_at(s3, name, name)
}

fn source_at(s3: &S3, name: &str, prefix: &str) -> String {
    format!("[[sources]]\nname = '{name}'\nurl = 's3://{}/{prefix}'\nendpoint-url = '{}'\n", s3.bucket, s3.url)
}

/// Not started yet.
fn with_config(text: &str) -> Mount {
    Mount::with_arguments("mnt --cache-dir cache --prefetch off").configured(text)
}

fn edit(mount: &Mount, text: &str) {
    fs::write(mount.file("config.new"), text).unwrap();
    fs::rename(mount.file("config.new"), mount.file("config.toml")).unwrap();
}

fn reload(mount: &Mount, text: &str) -> Ran {
    edit(mount, text);
    mount.run("reload mnt")
}

fn cache_limit(mount: &Mount) -> usize {
    mount.glance()["disks"][0]["limit_bytes"].as_u64().unwrap() as usize
}

fn cached_files(mount: &Mount, tree: &str) -> u64 {
    mount.status(tree)["cached_files"].as_u64().unwrap()
}

/// Writes the file `keys`, with a key id for each profile, and has the store take those.
fn save_profiles(mount: &Mount, s3: &S3, profiles: &[(&str, &str)]) {
    let mut text = String::new();
    for (profile, key) in profiles {
        text += &format!("[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET_KEY}\n");
        s3.contents().secrets.insert(key.to_string(), SECRET_KEY.into());
    }
    fs::write(mount.file("keys"), text).unwrap();
}

fn is_signed_by(request: &Seen, key: &str) -> bool {
    request.headers["authorization"].to_str().unwrap().contains(&format!("Credential={key}/"))
}

#[test]
fn sources_are_added_removed_and_replaced() {
    let s3 = S3::embedded();
    for prefix in ["a", "b", "c", "d"] {
        s3.put(&format!("{prefix}/file"), prefix);
    }
    let mount = with_config(&[source(&s3, "a"), source(&s3, "b")].concat()).started();
    assert_eq!([mount.read("a/file"), mount.read("b/file")], [b"a", b"b"]);
    assert!(!mount.path("c").exists());
    mount.write("b/just-closed", "saved");

    let text = [source_at(&s3, "a", "d"), source(&s3, "c")].concat();
    let report = reload(&mount, &text).succeeds().out;
    assert_eq!(report, "replaced sources.a\nremoved sources.b\nadded sources.c\n");
    s3.assert_has("b/just-closed", "saved");
    assert_eq!(names(mount.path("")), ["a", "c"]);
    assert_eq!([mount.read("a/file"), mount.read("c/file")], [b"d", b"c"]);
    assert_eq!(errno(fs::read(mount.path("b/file"))), libc::ENOENT);
    mount.write("c/new", "new");
    mount.sync();
    s3.assert_has("c/new", "new");
    assert!(reload(&mount, &text).succeeds().out.contains("nothing has changed"));
}

#[test]
fn a_hangup_reloads_and_says_so_in_the_log() {
    let s3 = S3::embedded();
    s3.put("b/file", "b");
    let mut mount = with_config(&source(&s3, "a")).started();
    edit(&mount, &format!("log-level = 'debug'\n{}{}", source(&s3, "a"), source(&s3, "b")));
    mount.signal(Signal::HUP);
    eventually("the log has the change", || mount.log().contains("added sources.b"));
    let mut has_failed = false;
    s3.fail(move |_| (!std::mem::replace(&mut has_failed, true)).then_some(Fault::Error(503, "SlowDown")));
    assert_eq!(mount.read("b/file"), b"b");
    assert!(mount.log().contains("retrying a request"), "the log has no debug lines");

    edit(&mount, "\ncache-size = ");
    mount.signal(Signal::HUP);
    eventually("the log has the error", || mount.log().contains("config.toml, line 2"));
    assert_eq!(names(mount.path("")), ["a", "b"]);
    mount.unmount();
}

#[test]
fn a_hangup_during_the_start_is_acted_on_after_it() {
    let s3 = S3::embedded();
    let mount = with_config(&source(&s3, "a"));
    s3.fail(|_| Some(Fault::Hold));
    let mut command = mount.command("mount --foreground");
    let mut daemon = command.args(&mount.arguments).stderr(File::create(mount.file("log")).unwrap()).spawn().unwrap();
    eventually("it asks the store", || s3.count(Verb::List) > 0);
    edit(&mount, &[source(&s3, "a"), source(&s3, "b")].concat());
    rustix::process::kill_process(rustix::process::Pid::from_child(&daemon), Signal::HUP).unwrap();
    s3.heal();
    eventually("it has reloaded", || mount.log().contains("added sources.b"));
    mount.run("unmount mnt").succeeds();
    assert!(daemon.wait().unwrap().success());
}

#[test]
fn a_hangup_neither_ends_a_drain_nor_a_mount_with_no_config_file() {
    let s3 = S3::embedded();
    let mut mount = Mount::new(&s3, "");
    mount.run("reload mnt").exits(1, &["no config file", "--config"]);
    s3.hold_writes();
    mount.write("file", "saved");
    mount.signal(Signal::TERM);
    eventually("it drains", || !mount.is_mounted());
    mount.signal(Signal::HUP);
    eventually("it has refused", || mount.log().contains("the daemon is stopping"));
    s3.heal();
    assert_eq!(mount.wait_for_exit(), Some(0));
    s3.assert_has("file", "saved");
}

fn a_reader_and_a_writer_go_on_while_everything_around_them_changes(path: DataPath) {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "a/set", 40, 100 * KIB);
    let mount = with_config(&source(&s3, "a")).path_is(path).variable("AWS_SHARED_CREDENTIALS_FILE", "keys");
    save_profiles(&mount, &s3, &[("lab", "lab-key")]);
    let mount = mount.started();
    let is_done = AtomicBool::new(false);
    let reads = AtomicUsize::new(0);
    let writes = AtomicUsize::new(0);
    let mut log = File::create(mount.path("a/open")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                dataset.read(&mount, reads.fetch_add(1, Relaxed) % dataset.files);
            }
        });
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                let number = writes.fetch_add(1, Relaxed);
                log.write_all(&bytes(number as u64, 100)).unwrap();
                let mut file = File::create(mount.path(&format!("a/saved-{number}"))).unwrap();
                file.write_all(&bytes(number as u64, KIB)).unwrap();
                file.sync_all().unwrap();
            }
        });
        let reloading = scope.spawn(|| {
            let keys = "cache-size = '2MiB'\nprofile = 'lab'\ndownload-limit = '50MB/s'\nupload-limit = '50MB/s'\n";
            let rule = "[[rules]]\npath = 'a/set/class1'\nnever-cache = true\n";
            let other = [keys, &source(&s3, "a"), &source(&s3, "b"), rule].concat();
            for text in [other, source(&s3, "a")].iter().cycle().take(8) {
                let before = [reads.load(Relaxed), writes.load(Relaxed)];
                reload(&mount, text).succeeds();
                eventually("both go on", || reads.load(Relaxed) > before[0] + 20 && writes.load(Relaxed) > before[1]);
            }
        });
        let outcome = reloading.join();
        is_done.store(true, Relaxed);
        outcome.unwrap();
    });
    drop(log);
    mount.sync();
    let numbers = 0..writes.into_inner() as u64;
    s3.assert_has("a/open", Vec::from_iter(numbers.clone().flat_map(|number| bytes(number, 100))));
    for number in numbers {
        s3.assert_has(&format!("a/saved-{number}"), bytes(number, KIB));
    }
}

#[test]
fn a_wrong_config_changes_nothing_and_names_its_line() {
    let s3 = S3::embedded();
    let refusing = S3::embedded();
    refusing.fail(|_| Some(Fault::Error(403, "AccessDenied")));
    let mount = with_config(&format!("cache-size = '100MiB'\n{}", source(&s3, "a"))).started();
    let with =
        |line_2: &str, from_line_7: &str| format!("cache-size = '50MiB'\n{line_2}\n{}{from_line_7}", source(&s3, "b"));
    let with_password = source(&s3, "c").replace("http://", "http://me:hunter2@");
    for (text, words) in [
        (with("cache-sise = '1GiB'", ""), ["line 2", "`cache-size`"]),
        (with("download-limit = 'fast'", ""), ["line 2", "a rate reads"]),
        (with("memory = '1MiB'", ""), ["line 2", "128MiB"]),
        (with("allow-other = true", ""), ["line 2", "unmount"]),
        (with("staging-dir = 'elsewhere'", ""), ["line 2", "the staging folder"]),
        (with("group-secret-file = 'mnt/a/secret'", ""), ["line 2", "lies in the mount"]),
        (with("", "[[rules]]\npath = 'a/gone'"), ["line 7", "the name of a source"]),
        (with("", &source(&refusing, "c")), ["line 7", "cannot list"]),
        (with("", &with_password), ["line 7", "endpoint"]),
    ] {
        let ran = reload(&mount, &text).exits(1, &words).exits(1, &["nothing has changed"]);
        assert_eq!(ran.err.matches(words[0]).count(), 1, "{}", ran.err);
        assert!(!(ran.err + &mount.log()).contains("hunter2"));
        assert_eq!(names(mount.path("")), ["a"]);
        assert_eq!(cache_limit(&mount), 100 * MIB);
    }
    fs::remove_file(mount.file("config.toml")).unwrap();
    mount.run("reload mnt").exits(1, &["cannot read", "config.toml"]);
}

#[test]
fn a_source_with_open_files_or_pending_uploads_stays_and_so_does_everything_else() {
    let s3 = S3::embedded();
    s3.put("busy/held", "held");
    let all = [source(&s3, "kept"), source(&s3, "idle"), source(&s3, "busy")].concat();
    let mount = with_config(&format!("cache-size = '100MiB'\n{all}")).started();
    let fewer = format!("cache-size = '50MiB'\n{}{}", source(&s3, "kept"), source(&s3, "new"));
    let assert_refused = |text: &str, words: &[&str]| {
        reload(&mount, text).exits(1, words);
        assert_eq!(names(mount.path("")), ["busy", "idle", "kept"]);
        assert_eq!(cache_limit(&mount), 100 * MIB);
    };

    let mut held = File::open(mount.path("busy/held")).unwrap();
    assert_refused(&fewer, &["\"busy\"", "open files (busy/held"]);
    assert_refused(&(fewer.clone() + &source_at(&s3, "busy", "elsewhere")), &["open files (busy/held"]);
    assert_eq!(std::io::read_to_string(&mut held).unwrap(), "held");
    drop(held);

    s3.hold_writes();
    mount.write("busy/unsent", "unsent");
    assert_refused(&fewer, &["pending uploads (busy/unsent"]);
    s3.heal();
    mount.sync();
    reload(&mount, &fewer).succeeds();
    assert_eq!(names(mount.path("")), ["kept", "new"]);
    s3.assert_has("busy/unsent", "unsent");
}

#[test]
fn a_store_that_is_down_does_not_hold_up_a_reload_that_leaves_its_source_alone() {
    let s3 = S3::embedded();
    let down = S3::embedded();
    let mount = with_config(&source(&down, "down")).started();
    down.go_down();
    down.take();
    reload(&mount, &[source(&down, "down"), source(&s3, "new")].concat()).succeeds();
    assert_eq!(down.take().len(), 0);
}

#[test]
fn a_source_that_a_reload_has_added_is_served_by_the_next_daemon_while_its_store_is_down() {
    let s3 = S3::embedded();
    s3.put("b/file", "cached");
    let mount = with_config(&source(&s3, "a")).flags("--store-timeout 1s").started();
    // A source with credentials of its own is known only by its record.
    s3.contents().secrets.clear();
    reload(&mount, &format!("{}{}no-sign-request = true", source(&s3, "a"), source(&s3, "b"))).succeeds();
    assert_eq!(mount.read("b/file"), b"cached");
    let held = File::open(mount.path("b/file")).unwrap();
    s3.go_down();
    mount.crash();
    assert_eq!(std::io::read_to_string(held).unwrap(), "cached");
}

#[test]
fn a_crash_keeps_the_config_in_force_whatever_has_become_of_its_file() {
    let s3 = S3::embedded();
    s3.put("b/file", "b");
    let mount = with_config(&source(&s3, "a")).started();
    reload(&mount, &format!("cache-size = '70MiB'\n{}", source(&s3, "b"))).succeeds();
    let held = File::open(mount.path("b/file")).unwrap();
    for text in [Some(source(&s3, "c")), Some("cache-size = ".into()), None] {
        match text {
            Some(text) => edit(&mount, &text),
            None => fs::remove_file(mount.file("config.toml")).unwrap(),
        }
        mount.crash();
        assert_eq!(names(mount.path("")), ["b"]);
        assert_eq!(cache_limit(&mount), 70 * MIB);
    }
    assert_eq!(std::io::read_to_string(held).unwrap(), "b");
}

#[test]
fn the_first_login_of_a_new_daemon_is_no_change() {
    let s3 = S3::embedded();
    let mount = with_config(&source(&s3, "a")).started();
    mount.crash();
    let ran = mount.run("reload mnt").succeeds();
    assert!(ran.out.contains("nothing has changed"), "{}", ran.out);
}

#[test]
fn a_restart_applies_the_whole_config_file_or_says_why_not() {
    let s3 = S3::embedded();
    s3.put("a/file", "a");
    let mount = with_config(&source(&s3, "a")).started();
    let held = File::open(mount.path("a/file")).unwrap();
    let text = format!("cache-size = '70MiB'\neviction = 'lru'\n{}{}", source(&s3, "a"), source(&s3, "b"));
    edit(&mount, &text);
    assert_eq!(mount.run("restart mnt").succeeds().err, "");
    assert_eq!(names(mount.path("")), ["a", "b"]);
    assert_eq!(cache_limit(&mount), 70 * MIB);
    mount.crash();
    assert!(!mount.run("reload mnt").succeeds().out.contains("eviction"));

    for (text, cause) in [("\ncache-size = ".into(), "config.toml, line 2"), (source(&s3, "b"), "a/file")] {
        edit(&mount, &text);
        let warning = mount.run("restart mnt").succeeds().err;
        assert!(warning.contains(cause), "{warning}");
        assert_eq!(names(mount.path("")), ["a", "b"]);
    }
    assert_eq!(std::io::read_to_string(held).unwrap(), "a");
}

#[test]
fn the_folder_of_a_source_that_has_gone_never_becomes_that_of_another() {
    let s3 = S3::embedded();
    s3.put("b/file", "b");
    let mount = with_config(&[source(&s3, "a"), source(&s3, "b")].concat()).started();
    let held = rustix::fs::open(mount.path("a"), rustix::fs::OFlags::PATH, rustix::fs::Mode::empty()).unwrap();
    reload(&mount, &source(&s3, "b")).succeeds();
    mount.crash();
    assert_eq!(mount.read("b/file"), b"b");
    assert!(rustix::fs::statat(&held, "file", rustix::fs::AtFlags::empty()).is_err());
    let inode = |folder| {
        rustix::fs::statx(
            &held,
            folder,
            rustix::fs::AtFlags::EMPTY_PATH | rustix::fs::AtFlags::STATX_DONT_SYNC,
            rustix::fs::StatxFlags::INO,
        )
        .map(|stat| stat.stx_ino)
    };
    assert_ne!(inode(std::path::PathBuf::new()), inode(mount.path("b")));
}

#[test]
fn a_source_that_fails_to_start_is_not_left_for_the_next_daemon() {
    let s3 = S3::embedded();
    let mount = with_config(&source(&s3, "a")).variable("FAILPOINTS", "start-volume=return(b)").started();
    let text = [source(&s3, "a"), source(&s3, "b"), source(&s3, "c")].concat();
    reload(&mount, &text).exits(1, &["reload again"]);
    mount.crash();
    assert_eq!(names(mount.path("")), ["a", "c"]);
}

#[test]
fn the_mount_point_answers_commands_while_its_only_source_is_replaced() {
    let s3 = S3::embedded();
    let mount = with_config(&source(&s3, "a")).variable("FAILPOINTS", "start-volume=1*off->sleep(5000)").started();
    edit(&mount, &source(&s3, "b"));
    std::thread::scope(|scope| {
        scope.spawn(|| mount.run("reload mnt").succeeds());
        eventually("it has no source", || mount.glance()["sources"] == serde_json::json!([]));
        for command in ["status", "uploads", "sync", "refresh", "evict", "unpin"] {
            mount.run(&format!("{command} mnt")).succeeds();
        }
        mount.run("status mnt/a").exits(1, &["no such file"]);
        assert!(mount.run("reload mnt").succeeds().out.contains("nothing has changed"));
    });
}

/// The command goes to the next daemon, which has either config, and ends with the new one.
#[test]
fn kills_during_reloads_fail_neither_them_nor_an_open_file() {
    let s3 = S3::embedded();
    s3.put("a/file", "a");
    let mount = with_config(&source(&s3, "a")).started();
    let held = File::open(mount.path("a/file")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..20 {
        let other = ["b", "c"][round % 2];
        edit(&mount, &[source(&s3, "a"), source(&s3, other)].concat());
        let daemon = mount.daemon_pid();
        std::thread::scope(|scope| {
            scope.spawn(|| mount.run("reload mnt").succeeds());
            std::thread::sleep(std::time::Duration::from_micros(random.u64(..40_000)));
            rustix::process::kill_process(daemon, Signal::KILL).unwrap();
        });
        assert_eq!(names(mount.path("")), ["a", other]);
        mount.write(&format!("{other}/{round}"), "written");
        // A daemon that is killed at once counts as one that cannot start.
        std::thread::sleep(std::time::Duration::from_millis(150));
    }
    assert_eq!(std::io::read_to_string(held).unwrap(), "a");
}

#[test]
fn sizes_rules_and_datasets_apply_to_what_is_cached() {
    let s3 = S3::embedded();
    let datasets = ["a/capped", "a/never", "a/plain"].map(|root| Dataset::put(&s3, root, 10, 100 * KIB));
    let sizes = |hot, warm| format!("cache-size = '{hot}'\nwarm-tier-size = '{warm}'\n{}", source(&s3, "a"));
    let mount = with_config(&sizes("100MiB", "100MiB")).flags("--warm-tier-dir warm").started();
    for dataset in &datasets {
        dataset.epoch(&mount, 0);
    }
    let rules = "[[rules]]\npath = 'a/capped'\nquota = '350KiB'\n[[rules]]\npath = 'a/never'\nnever-cache = true\n";
    reload(&mount, &(sizes("100MiB", "100MiB") + rules + "[[datasets]]\npath = 'a/plain'\nowner = 'ada'")).succeeds();
    let cached = || datasets.each_ref().map(|dataset| cached_files(&mount, dataset.root));
    eventually("the cache follows the rules", || cached() == [3, 0, 10]);
    assert!(mount.run("report mnt --json").succeeds().out.contains("\"ada\""));

    reload(&mount, &sizes("100MiB", "100MiB")).succeeds();
    eventually("the rules are gone", || {
        datasets[1].epoch(&mount, 0);
        cached()[1] == 10
    });
    let report = reload(&mount, &sizes("250KiB", "450KiB")).succeeds().out;
    assert_eq!(report, "changed cache-size = 250KiB\nchanged warm-tier-size = 450KiB\n");
    eventually("both tiers have shrunk", || mount.counter("files_in_cache") == 2 + 4);
}

#[test]
fn lifting_the_limits_frees_the_transfers_that_wait_for_them() {
    let s3 = S3::embedded();
    let content = bytes(1, 6 * MIB);
    s3.put("a/large", content.clone());
    let mount = with_config(&source(&s3, "a")).started();
    // At these rates neither transfer would end within an hour.
    reload(&mount, &format!("download-limit = '1kB/s'\nupload-limit = '1kB/s'\n{}", source(&s3, "a"))).succeeds();
    mount.write("a/copy", &content);
    mount.run("warm mnt/a/large --background").succeeds();
    eventually("both are under way", || s3.has_seen(Verb::Get, "a/large") && mount.counter("write_requests") > 0);
    assert_eq!(cached_files(&mount, "a/large"), 0);
    assert_eq!(s3.get("a/copy"), None);

    reload(&mount, &source(&s3, "a")).succeeds();
    eventually("both have ended", || cached_files(&mount, "a/large") == 1 && s3.get("a/copy").is_some());
    s3.assert_has("a/copy", content);
}

#[test]
fn another_profile_takes_over_open_files_and_uploads_under_way() {
    let s3 = S3::embedded();
    let content = bytes(1, 40 * MIB);
    s3.put("a/large", content.clone());
    let with_profile = |profile| format!("{}profile = '{profile}'\n", source(&s3, "a"));
    let mount = with_config(&with_profile("old")).variable("AWS_SHARED_CREDENTIALS_FILE", "keys");
    save_profiles(&mount, &s3, &[("old", "old-key"), ("new", "new-key")]);
    let mount = mount.started();
    let mut reader = File::open(mount.path("a/large")).unwrap();
    let mut writer = File::create(mount.path("a/saved")).unwrap();
    writer.write_all(b"saved").unwrap();
    s3.hold_writes_of_files();
    std::thread::scope(|scope| {
        let syncing = scope.spawn(|| writer.sync_all());
        eventually("the upload has begun", || s3.has_seen(Verb::Put, "a/saved"));
        let ran = reload(&mount, &with_profile("new"));
        s3.contents().secrets.remove("old-key");
        s3.take();
        s3.heal();
        assert_eq!(ran.succeeds().out, "changed sources.a.profile = new\n");
        syncing.join().unwrap().unwrap();
    });
    let mut read = Vec::new();
    reader.read_to_end(&mut read).unwrap();
    assert_same(&read, &content);
    let requests = s3.take();
    assert!(requests.iter().any(|request| request.verb == Verb::Get));
    assert!(requests.iter().all(|request| is_signed_by(request, "new-key")));
    s3.assert_has("a/saved", "saved");
}

#[test]
fn a_single_source_takes_rotated_keys_and_other_credentials_but_no_other_store() {
    let s3 = S3::embedded();
    let elsewhere = S3::embedded();
    let config = |s3: &S3, profile| format!("endpoint-url = '{}'\nprofile = '{profile}'\n", s3.url);
    let mount = Mount::with_arguments(&format!("s3://{} mnt --cache-dir cache", s3.bucket));
    let mount = mount.configured(&config(&s3, "lab")).variable("AWS_SHARED_CREDENTIALS_FILE", "keys");
    save_profiles(&mount, &s3, &[("lab", "first")]);
    // In the background, the daemon has left the folder that the paths start from.
    mount.try_mount().succeeds();
    let assert_signs_with = |key| {
        s3.take();
        assert!(!mount.path(key).exists());
        assert!(is_signed_by(s3.take().last().unwrap(), key));
    };

    save_profiles(&mount, &s3, &[("lab", "rotated"), ("other", "other")]);
    assert_eq!(mount.run("reload mnt").succeeds().out, "renewed the credentials of source\n");
    assert_signs_with("rotated");
    reload(&mount, &config(&s3, "other")).succeeds();
    assert_signs_with("other");

    save_profiles(&mount, &elsewhere, &[("other", "other")]);
    reload(&mount, &config(&elsewhere, "other")).exits(1, &["the whole mount", "unmount"]);
    assert!(!mount.log().contains(SECRET_KEY));
}

#[test]
fn a_repository_keeps_its_commit_when_its_credentials_change() {
    let hub = Hub::new();
    let first = hub.commit("lab/model", "main", &[("file", b"first")]);
    let mount = hub.mount("lab/model").configured("").started();
    hub.commit("lab/model", "main", &[("file", b"second")]);
    assert_eq!(reload(&mount, "no-sign-request = true").succeeds().out, "changed no-sign-request = true\n");
    assert_eq!(mount.glance()["sources"][0]["commit"], first);
    assert_eq!(mount.read("file"), b"first");
    mount.run("refresh mnt").succeeds();
    assert_eq!(mount.read("file"), b"second");
}

#[test]
fn flags_and_variables_win_and_other_settings_wait_for_a_restart() {
    let s3 = S3::embedded();
    let mount = with_config(&source(&s3, "a")).variable("TIERFS_CACHE_SIZE", "100MiB").started();
    let text = format!("cache-dir = 'other'\ncache-size = '50MiB'\neviction = 'lru'\n{}", source(&s3, "a"));
    edit(&mount, &text);
    let changes = mount.run("reload mnt --json").succeeds().json()["changes"].clone();
    let expected = serde_json::json!([
        { "action": "overridden", "setting": "cache-dir", "value": "other" },
        { "action": "overridden", "setting": "cache-size", "value": "50MiB" },
        { "action": "needs_restart", "setting": "eviction", "value": "lru" },
    ]);
    assert_eq!(changes, expected);
    assert_eq!(reload(&mount, &text).succeeds().out, "eviction = lru takes effect at the next `tierfs restart`\n");
    assert_eq!(cache_limit(&mount), 100 * MIB);
}

#[test]
fn a_mount_of_read_only_sources_takes_no_writable_one() {
    let s3 = S3::embedded();
    let read_only = |name| source(&s3, name) + "read-only = true\n";
    let mount = with_config(&read_only("a")).started();
    reload(&mount, &(read_only("a") + &source(&s3, "b"))).exits(1, &["line 6", "read-only", "unmount"]);
    reload(&mount, &(read_only("a") + &read_only("b"))).succeeds();
    assert_eq!(names(mount.path("")), ["a", "b"]);
}

#[test]
fn reloads_at_the_same_time_take_turns() {
    let s3 = S3::embedded();
    let mount = with_config(&source(&s3, "a")).started();
    edit(&mount, &source(&s3, "b"));
    let reports = parking_lot::Mutex::new(String::new());
    in_parallel(&[(); 8], |()| {
        let report = mount.run("reload mnt").succeeds().out;
        reports.lock().push_str(&report);
    });
    let reports = reports.into_inner();
    assert_eq!(["added sources.b", "nothing has changed"].map(|words| reports.matches(words).count()), [1, 7]);
}

#[test]
fn a_cache_node_finds_its_group_through_new_peers_and_tells_it_of_its_new_size() {
    let s3 = S3::embedded();
    let dataset = Dataset::put(&s3, "set", 40, KIB);
    let cluster = Cluster::new(&s3, 2);
    let mount = cluster.node(0).variable("TIERFS_PEERS", "").started();
    let mut node = cluster.node(1).variable("TIERFS_PEERS", "").variable("TIERFS_CACHE_SIZE", "");
    node.arguments.retain(|argument| argument != "mnt");
    node.is_cache_node = true;
    let nobody = free_address();
    let node = node.configured(&format!("cache-size = '0'\npeers = '{nobody}'")).started();
    assert!(node.glance()["group"].to_string().contains(&nobody));

    edit(&node, &format!("cache-size = '1GiB'\npeers = '{}'", cluster.addresses[0]));
    node.run("reload cache").succeeds();
    wait_until_all_are_up([&mount, &node]);
    eventually("the old entry is no longer warned of", || !node.glance()["group"].to_string().contains(&nobody));
    dataset.epoch(&mount, 0);
    assert!(node.counter("files_in_cache") > 0, "the node owns no stripes");
}
