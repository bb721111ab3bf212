//! Metrics, `top`, `profile` and `doctor`.

use std::fs;

use super::{get, metric};
use crate::support::*;

#[test]
fn metrics_tell_what_happened_pass_promtool_and_name_no_file() {
    let (s3, address) = (S3::new(), free_address());
    let (dataset, cluster) = (Dataset::put(&s3, "train", 10, 100 * KIB), Cluster::new(&s3, 1));
    let mount = cluster.node(0).path_is(DataPath::Passthrough).flags(&format!("--metrics {address}")).started();
    for seed in 0..2 {
        dataset.epoch(&mount, seed);
        eventually("all is closed", || mount.counter("open_files") == 0);
    }
    s3.hold_writes();
    mount.write("pending", "12345");
    // A request is timed once it has been answered, so its program may get ahead of the count.
    let opens = "tierfs_fuse_request_duration_seconds_count{operation=\"open\"}";
    eventually("each open is counted", || metric(&get(&mount, &address, "/metrics"), opens) >= 21.0);
    let page = get(&mount, &address, "/metrics");
    assert_eq!(metric(&page, "tierfs_read_bytes_total{tier=\"store\"}"), dataset.total_bytes() as f64);
    assert_eq!([metric(&page, "tierfs_cache_hit_ratio"), metric(&page, "tierfs_drain_backlog_bytes")], [0.5, 5.0]);
    assert_eq!(metric(&page, "tierfs_reader_wait_duration_seconds_count"), 10.0);
    assert_eq!(metric(&page, opens), 21.0);
    assert!(
        metric(&page, "tierfs_drain_oldest_age_seconds") > 0.0 && !page.contains("class") && !page.contains("pending")
    );
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/config");
    mount.shell(&format!("curl -s http://{address}/metrics | promtool check metrics; promtool check rules {config}/alerts.yml; promtool test rules {config}/../tests/alerts.yml")).succeeds();
    for file in ["alerts.yml", "grafana-dashboard.json"] {
        let text = fs::read_to_string(format!("{config}/{file}")).unwrap();
        for name in
            text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("tierfs_"))
        {
            assert!(
                page.contains(&format!("\n{name} ")) || page.contains(&format!("\n{name}{{")),
                "{file} uses {name}"
            );
        }
    }
}

/// A folder is read on the thread that asks, so such a fetch is never pending.
#[test]
fn a_fetch_counts_as_a_wait_however_soon_it_ends() {
    let mount = Mount::with_arguments("src mnt --cache-dir cache");
    mount.shell("mkdir src; echo cold >src/file").succeeds();
    let mount = mount.started();
    for _ in 0..2 {
        assert_eq!(mount.read("file"), b"cold\n");
        assert_eq!(mount.counter("store_waits"), 1);
    }
}

#[test]
fn readiness_waits_for_the_warm_up_and_follows_the_store() {
    let s3 = S3::embedded();
    s3.put("train/file", "x");
    s3.fail(|seen| (seen.verb == Verb::Get).then_some(Fault::Hold));
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let (mount, address) =
        (Mount::new(&s3, &format!("--metrics {port} --warm train --store-timeout 30s")), format!("127.0.0.1:{port}"));
    assert!(std::net::TcpStream::connect(("127.0.0.2", port)).is_err(), "a bare port is on 127.0.0.1 alone");
    assert_eq!([get(&mount, &address, "/healthz"), get(&mount, &address, "/readyz")], ["ok\n\n200", "warming\n\n503"]);
    s3.heal();
    eventually("it is ready", || get(&mount, &address, "/readyz").ends_with("200"));
    s3.go_down();
    mount.write("train/file", "y");
    eventually("it is not", || get(&mount, &address, "/readyz").contains("unreachable"));
    s3.heal();
    eventually("it is again", || get(&mount, &address, "/readyz").ends_with("200"));
    assert!(get(&mount, &address, "/other").ends_with("404"));
    Mount::of(&s3).flags(&format!("--metrics {port}")).try_mount().exits(1, &["--metrics", "in use"]);
}

#[test]
fn top_shows_the_busiest_file_in_a_terminal_and_no_name_can_steer_it() {
    // U+009B starts a control sequence, and unlike ESC it is allowed in a name.
    let (s3, name) = (S3::new(), "evil\u{9b}2Jname");
    s3.put(name, bytes(1, MIB));
    let mount = Mount::new(&s3, "");
    for columns in [80, 160] {
        let tmux = |line: &str| mount.shell(&format!("LC_ALL=C.UTF-8 tmux -S tmux{columns} {line}"));
        tmux(&format!("new -d -x {columns} -y 24 'timeout --foreground 100 $TIERFS top mnt --interval 300ms; echo ended $? >ended{columns}'")).succeeds();
        eventually("the file shows", || {
            mount.read(name);
            let screen = tmux("capture-pane -p").out;
            ["evil\\u{9b}2Jname", "hit ratio", "none pending", "q quits"].iter().all(|words| screen.contains(words))
        });
        tmux("send-keys q").succeeds();
        eventually("it ends", || {
            fs::read_to_string(mount.file(&format!("ended{columns}"))).is_ok_and(|it| it == "ended 0\n")
        });
    }
    assert!(mount.run("top mnt --interval 100ms").succeeds().out.contains("from store"));
    assert_eq!(mount.run("top mnt --interval 100ms --json").succeeds().json()["per_second"]["store_bytes"], 0.0);
}

#[test]
fn a_profile_tells_streams_from_scattered_reads_and_lists_what_to_warm() {
    let s3 = S3::new();
    s3.put("stream", bytes(1, 8 * MIB));
    s3.put("scattered", bytes(2, 32 * MIB));
    let mount = Mount::on(&s3, DataPath::Passthrough, "--cache-size 36MiB");
    mount.run("warm mnt/stream").succeeds();
    fs::write(mount.file("job"), "cat mnt/stream >/dev/null; head -c 5000 /dev/zero >mnt/out; for at in 900 100 500; do dd if=mnt/scattered bs=32k skip=$at count=1 iflag=direct; done >/dev/null").unwrap();
    let profile = mount.run("profile mnt --list seen --json -- sh job").succeeds().json();
    let figures = ["files", "working_set_bytes", "sequential_read_bytes", "random_read_bytes", "written_bytes"]
        .map(|name| profile[name].as_u64().unwrap() as usize);
    assert_eq!(figures, [3, 40 * MIB, 8 * MIB, 96 * KIB, 5000]);
    assert!(
        profile["processes"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == "dd" && it["waited_seconds"].as_f64() > Some(0.0))
    );
    assert!(profile["advice"][0].as_str().unwrap().contains("--cache-size 44.0 MiB"), "{profile}");
    assert_eq!(mount.run("warm mnt --from-file seen --dry-run --json").json()["bytes"], 40 * MIB);
    mount.run("warm mnt/stream").succeeds();
    let light = mount.run("profile mnt --light --json -- sh job").succeeds().json();
    assert_eq!(light["passthrough_opens"].as_u64() > Some(0), mount.glance()["passthrough"] == true);
    // The job's last closes may still be on their way.
    eventually("it is idle", || mount.run("profile mnt --for 100ms").succeeds().out.contains("Nothing used the mount"));
    mount.run("profile mnt --json -- ls . nothing").exits(1, &["exit status: 2"]).json();
}

#[test]
fn the_doctor_passes_a_sound_setup_and_says_how_to_mend_others() {
    let s3 = S3::embedded();
    let (mut mount, line) = (Mount::of(&s3), format!("doctor s3://data --endpoint-url {}", s3.url));
    let verdict =
        |ran: &Ran, check: &str| ran.json().as_array().unwrap().iter().find(|it| it["check"] == check).unwrap().clone();
    let sound = mount.run(&format!("{line} --json")).succeeds();
    for check in ["fuse", "descriptors", "memory", "credentials"] {
        assert_ne!(verdict(&sound, check)["verdict"], "failed");
    }
    assert_eq!(names(mount.home.path()), ["mnt"]);
    let cramped = mount.shell("ulimit -n 512; $TIERFS doctor --cache-dir /dev/shm/tierfs --json").succeeds();
    assert!(
        verdict(&cramped, "descriptors")["remedy"].to_string().contains("LimitNOFILE")
            && verdict(&cramped, "cache disk")["remedy"].to_string().contains("memory")
    );
    let no_fuse =
        mount.shell("unshare -m sh -c 'mount -t tmpfs none /dev; mknod /dev/null c 1 3; $TIERFS doctor'").exits(1, &[]);
    assert!(no_fuse.out.contains("/dev/fuse is missing"), "{}", no_fuse.out);
    mount.start();
    assert!(mount.run("doctor mnt").succeeds().out.contains("ms a request"));
    let clash = mount.run(&format!("{line} --metrics {}", s3.url.trim_start_matches("http://"))).exits(1, &[]).out;
    assert!(clash.contains("in use by another tierfs") && clash.contains("Address already in use"), "{clash}");
    mount.set("AWS_SECRET_ACCESS_KEY", "wrong");
    assert!(mount.run(&line).exits(1, &[]).out.contains("AWS_SECRET_ACCESS_KEY"));
}

#[test]
fn the_doctor_takes_a_config_file_and_a_mount_point_as_mount_does() {
    let mount = Mount::with_arguments("").configured("[[sources]]\nname = 'only'\nurl = 'src'\n");
    assert!(mount.shell("mkdir src; $TIERFS doctor --config config.toml mnt").succeeds().out.contains("/src"));
}
