//! `bench` and `size`. The figures that depend on this machine's speed are never asserted.

use std::fs;

use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

const SMALL: &str = "--scale 0.002 --size 12MiB --trial-time 50ms --max-accelerators 2 --ranks 3";

#[test]
fn bench_runs_on_a_mount_reads_cold_from_the_store_and_leaves_nothing() {
    let s3 = S3::new();
    s3.put("<b>&/kept", "mine");
    let mount = Mount::new(&s3, "");
    let results = mount
        .run(&format!("bench mnt/<b>& {SMALL} --workload unet3d,resnet50,checkpoint --html report.html --json"))
        .succeeds()
        .json();
    assert!(results["label"].as_str().unwrap().starts_with("Unofficial"));
    assert!(results["verdict"].as_str().unwrap().starts_with("A cold epoch feeds"));
    let setup = &results["setup"];
    assert_eq!(setup["host"], mount.shell("uname -n").out.trim());
    assert_eq!(setup["source"], mount.glance()["sources"][0]["url"]);
    assert_eq!(setup["version"], env!("CARGO_PKG_VERSION"));
    let unet = &results["training"][0];
    assert_eq!(
        (&unet["files"], &unet["shape"]["batch"], &unet["cold"]["asked"]["steps"].as_u64().unwrap().max(6)),
        (&42.into(), &7.into(), &6)
    );
    assert!((0.0..=1.0).contains(&unet["warm"]["asked"]["utilisation"].as_f64().unwrap()));
    assert_eq!(results["checkpoint"]["intact"], true);
    assert!(s3.take_fetched_bytes() > 34 * MIB);
    assert_eq!(s3.keys().into_iter().filter(|key| key.len() > 5).collect::<Vec<_>>(), ["<b>&/kept"]);
    let page = fs::read_to_string(mount.file("report.html")).unwrap();
    assert!(page.contains("</h1><p><strong>A cold epoch feeds") && page.contains(setup["date"].as_str().unwrap()));
    assert!(
        page.contains("&lt;b&gt;&amp;")
            && !page.contains("<b>")
            && page.matches("<svg").count() == 3
            && !page.contains("http")
    );
}

#[test]
fn bench_exits_1_when_a_stated_target_is_missed() {
    let s3 = S3::new();
    // A fiftieth of what one accelerator asks for.
    let mount = Mount::of(&s3).flags("--download-limit 16MB/s");
    // Until the daemon has heard of its close, a file cannot be evicted to make the epoch cold.
    let mount = mount.variable("FAILPOINTS", "release=12*sleep(700)").started();
    mount
        .run("bench mnt --workload cosmoflow --size 12MB --max-accelerators 1 --trial-time 50ms --target cold")
        .exits(1, &["cosmoflow, cold", "70% is needed"]);
    let missed = mount.run(&format!("bench . {SMALL} --workload checkpoint --max-durable 0s"));
    assert!(missed.exits(1, &["until durable"]).out.contains("FAILED: one target is missed."));
    assert!(
        mount
            .run(&format!("bench . {SMALL} --workload checkpoint --max-durable 1h"))
            .succeeds()
            .out
            .contains("restore and check")
    );
}

#[test]
fn bench_checks_for_space_first_and_cleans_up_after_ctrl_c() {
    let (disk, shell) = (SmallDisk::new(64), Mount::with_arguments(""));
    let bench = |flags: &str| format!("bench {} {flags}", disk.path("").display());
    shell.run(&bench("")).exits(1, &["free", "lower --size"]);
    shell.run(&bench("--size 1MiB")).exits(2, &["unet3d needs a --size"]);
    shell.run(&bench("--workload checkpoint --target warm")).exits(2, &["leaves out"]);
    shell.run("bench nowhere").exits(1, &["nowhere"]);
    let mut running = shell.command(&bench("--workload cosmoflow --size 30MiB --trial-time 10m")).spawn().unwrap();
    eventually("it has written", || files_below(&disk.path("")).len() > 5);
    kill_process(Pid::from_child(&running), Signal::INT).unwrap();
    assert_eq!(running.wait().unwrap().code(), Some(1));
    assert_eq!(names(disk.path("")), ["lost+found"]);
}

#[test]
fn size_gives_the_textbook_figures_with_their_formulas() {
    let shell = Mount::with_arguments("");
    let text = shell
        .run("size --parameters 70B --bytes-per-parameter 16 --safety-factor 2 --checkpoint-window 60s")
        .succeeds()
        .out;
    assert!(text.contains("37.3 GB/s") && text.contains("1.1 TB x 2 for safety / 60 s"), "{text}");
    let figures = shell.run("size --gpus 64 --batch 400 --sample-size 100kB --step-time 0.25s --dataset-size 8TB --file-size 100MB --store-bandwidth 8Gb/s --json").succeeds().json();
    let values = ["read_bytes_per_second", "node_cache_bytes_in_group", "warm_seconds_in_group", "warm_requests"]
        .map(|name| figures[name]["value"].as_f64().unwrap().round());
    assert_eq!(values, [10.24e9, 1.15e12, 1000.0, 480_080.0]);
    for wrong in
        ["", "--gpus 0 --parameters 1B", "--batch 4", "--parameters many", "--parameters 1B --checkpoint-window 0s"]
    {
        shell.run(&format!("size {wrong}")).exits(2, &[]);
    }
}
