//! `warm`, its background jobs, pins, and prefetch.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::support::*;

fn small_set() -> (S3, Dataset) {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 40, 64 * KIB);
    (s3, dataset)
}

#[test]
fn success_means_that_all_of_it_reads_with_the_store_refusing() {
    let (s3, dataset) = small_set();
    let large = bytes(1, 40 * MIB);
    s3.put("set/large", large.clone());
    s3.put("set/empty", "");
    let mount = Mount::new(&s3, "--metadata-ttl 200ms");
    mount.run("warm mnt/set --check").exits(1, &["not wholly cached"]);
    let plan = mount.run("prefetch mnt/set --dry-run --json").succeeds().json();
    assert_eq!(
        (&plan["files"], &plan["requests"], &plan["fits"], s3.count(Verb::Get)),
        (&42.into(), &43.into(), &true.into(), 0)
    );
    assert!(mount.run("warm mnt/set").succeeds().out.contains("42 files"));
    assert_eq!(s3.take_fetched_bytes_less_retries([&mount]), dataset.total_bytes() + large.len());
    s3.fail(|_| Some(Fault::Error(403, "AccessDenied")));
    eventually("the names have expired", || mount.run("warm mnt/set --check").code == 0 && s3.count(Verb::List) > 0);
    dataset.epoch(&mount, 1);
    assert_same(&mount.read("set/large"), &large);
}

#[test]
fn a_file_that_fails_is_named_and_the_rest_is_warmed() {
    let (s3, dataset) = small_set();
    s3.fail(|seen| seen.key.ends_with("00007.bin").then_some(Fault::Error(403, "AccessDenied")));
    let mount = Mount::new(&s3, "");
    mount.run("warm mnt/set mnt/typo").exits(1, &["set/class7/00007.bin: access denied", "typo: no such file"]);
    assert_eq!(mount.status("set")["cached_bytes"], dataset.total_bytes() - dataset.file_bytes);
    mount.run("warm /usr").exits(1, &["not in a tierfs mount"]);
}

#[test]
fn warming_needs_no_descriptor_for_each_file() {
    let s3 = S3::embedded();
    Dataset::put(&s3, "set", 1500, 10);
    let mount = Mount::of(&s3);
    mount.shell(&format!("ulimit -n 500; $TIERFS mount {}", mount.arguments.join(" "))).succeeds();
    mount.run("warm mnt").succeeds();
}

#[test]
fn warming_fails_if_files_leave_the_cache_before_it_ends() {
    let (s3, _) = small_set();
    s3.fail(|seen| seen.key.contains("class9").then_some(Fault::Hold));
    let mount = Mount::new(&s3, "");
    mount.run("warm mnt --background").succeeds();
    eventually("most is fetched", || mount.run("jobs mnt --json").json()[0]["done_files"] == 36);
    mount.run("evict mnt/set/class1").succeeds();
    s3.heal();
    mount.run("jobs mnt wait 1").exits(1, &["4 files left the cache"]);
}

#[test]
fn listing_the_folder_around_a_pin_leaves_it_as_it_was() {
    let s3 = S3::new();
    for key in ["model", "sets/a/file"] {
        s3.put(key, "old");
    }
    let mount = Mount::new(&s3, "--metadata-ttl 0s");
    mount.run("pin mnt/model mnt/sets/a").succeeds();
    s3.put("model", "newer");
    s3.delete("sets/a/file");
    assert_eq!(names(mount.path("")), ["model", "sets"]);
    assert_eq!([mount.read("model"), mount.read("sets/a/file")], [b"old"; 2]);
    mount.run("refresh mnt").succeeds();
    assert_eq!((names(mount.path("")).len(), mount.read("model")), (1, b"newer".to_vec()));
}

#[test]
fn warming_gives_up_in_an_outage_and_counts_all_that_is_missing() {
    let (s3, _) = small_set();
    let mount = Mount::new(&s3, "--store-timeout 1s");
    mount.run("warm mnt --include *.typo").exits(0, &["no file was selected"]);
    s3.go_down();
    assert_eq!(mount.run("warm mnt --json").exits(1, &["unavailable"]).json()["missing_count"], 40);
}

#[test]
fn warming_repairs_damage() {
    let (s3, dataset) = small_set();
    let mut mount = Mount::new(&s3, "");
    mount.run("warm mnt").succeeds();
    mount.unmount();
    fs::write(&mount.cache_files()[0], vec![0; dataset.file_bytes]).unwrap();
    mount.start();
    s3.take();
    mount.run("warm mnt").succeeds();
    assert_eq!(s3.take_fetched_bytes(), dataset.file_bytes);
}

#[test]
fn what_cannot_fit_is_refused_before_any_fetch_with_both_sizes() {
    let (s3, _) = small_set();
    let mount = Mount::new(&s3, "--cache-size 2MiB");
    for command in ["warm mnt", "pin mnt"] {
        mount.run(command).exits(1, &["needs 2.5 MiB", "room for 2.0 MiB"]);
    }
    assert!(mount.run("warm mnt --dry-run").exits(1, &[]).out.contains("does not fit"));
    assert_eq!((s3.count(Verb::Get), mount.counter("pins")), (0, 0));
}

#[test]
fn list_files_work_as_people_save_them() {
    let (s3, dataset) = small_set();
    s3.put("set/ spaced ", "x");
    let mount = Mount::new(&s3, "");
    let absolute = mount.path(&dataset.key(2));
    let url = format!("s3://{}/{}", s3.bucket, dataset.key(3));
    let list = format!(
        "\u{feff}class0/00000.bin\r\n\r\n./class1/00001.bin  \r\n{}\r\n{url}\r\nclass0/00000.bin\r\n\"class4/\"\r\n spaced ",
        absolute.display()
    );
    let utf16: Vec<u8> = list.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [list.as_bytes(), &utf16] {
        let report = Ran::of(&mut mount.command("warm mnt/set --from-file - --json"), bytes).succeeds().json();
        assert_eq!((&report["files"], &report["done_files"]), (&9.into(), &9.into()));
    }
    assert_eq!(s3.count(Verb::Get), 9);
    fs::write(
        mount.file("list"),
        "class5/00005.bin\n\nclass5/typo\n/etc/passwd\n../../x\nbell\u{1b}[2J\nclass6/00006.bin\n",
    )
    .unwrap();
    let messages = [
        "line 3: class5/typo: no such file",
        "line 4: /etc/passwd: it is outside the mount",
        "line 5",
        "line 6: bell\\u{1b}",
    ];
    mount.run("warm mnt/set --from-file list").exits(1, &messages);
    assert_eq!(s3.count(Verb::Get), 11);
    mount.run("warm mnt/set --from-file absent").exits(1, &["cannot read the list absent"]);
}

#[test]
fn globs_select_and_metadata_only_makes_a_walk_free() {
    let (s3, _) = small_set();
    let mount = Mount::new(&s3, "");
    mount.run("warm mnt --metadata-only").succeeds();
    assert_eq!(s3.take_fetched_bytes(), 0);
    assert_eq!((files_below(&mount.path("")).len(), s3.take().len()), (40, 0));
    mount.run("warm mnt/set --include class[12]/* --include *9.bin --exclude 0001*").succeeds();
    assert_eq!(s3.count(Verb::Get), 9);
    mount.run("warm mnt --include [").exits(2, &["glob"]);
}

#[test]
fn a_background_job_survives_a_remount_and_can_be_awaited() {
    let (s3, dataset) = small_set();
    s3.fail(|seen| (seen.key.contains("class9") && !seen.is_for_marker()).then_some(Fault::Hold));
    let mut mount = Mount::new(&s3, "");
    let list: String = (0..40).map(|index| dataset.key(index) + "\n").collect();
    assert_eq!(
        Ran::of(&mut mount.command("warm mnt --from-file - --background --json"), list.as_bytes()).succeeds().json()["id"],
        1
    );
    eventually("most is fetched", || mount.run("jobs mnt --json").json()[0]["done_files"] == 36);
    mount.kill();
    s3.take();
    mount.start();
    s3.heal();
    mount.run("jobs mnt wait 1").succeeds();
    assert!(s3.take().iter().all(|seen| seen.verb != Verb::Get || seen.key.contains("class9")));
    mount.run("warm mnt --check").succeeds();
    mount.run("jobs mnt wait 9").exits(1, &["no job 9"]);
}

#[test]
fn ctrl_c_cancels_the_warm_up_and_keeps_what_was_fetched() {
    let (s3, dataset) = small_set();
    s3.fail(|seen| seen.key.contains("class9").then_some(Fault::Hold));
    let mount = Mount::new(&s3, "");
    let mut warm = mount.command("warm mnt").stdout(std::process::Stdio::null()).spawn().unwrap();
    eventually("most is fetched", || mount.run("jobs mnt --json").json()[0]["done_files"] == 36);
    rustix::process::kill_process(rustix::process::Pid::from_child(&warm), rustix::process::Signal::INT).unwrap();
    assert_eq!(warm.wait().unwrap().code(), Some(1));
    assert_eq!(mount.run("jobs mnt --json").json()[0]["state"], "cancelled");
    mount.run("warm mnt --background").succeeds();
    assert!(mount.run("jobs mnt cancel 2").succeeds().out.contains("cancelled"));
    s3.heal();
    s3.take();
    dataset.epoch(&mount, 1);
    assert_eq!(s3.take_fetched_bytes(), 4 * dataset.file_bytes);
}

#[test]
fn a_mount_can_start_warming_by_itself() {
    let (s3, dataset) = small_set();
    let mount = Mount::new(&s3, "--warm set/class1 --warm mnt/set/class2");
    mount.run("jobs mnt wait 1").succeeds();
    assert_eq!(s3.take_fetched_bytes(), 8 * dataset.file_bytes);
}

#[test]
fn a_bandwidth_limit_holds_a_warm_up_back() {
    let (s3, _) = small_set();
    for (mount_flags, warm_flags) in [("--download-limit 10kB/s", ""), ("", "--bandwidth 10kB/s")] {
        s3.take();
        let mount = Mount::new(&s3, mount_flags);
        mount.run(&format!("warm mnt --background {warm_flags}")).succeeds();
        eventually("the first file is fetched", || mount.run("jobs mnt --json").json()[0]["done_files"] != 0);
        assert!(s3.count(Verb::Get) < 10);
    }
}

#[test]
fn a_pin_keeps_data_and_freezes_names_until_refresh() {
    let (s3, pinned) = small_set();
    let other = Dataset::put(&s3, "other", 100, 64 * KIB);
    let mut mount = Mount::new(&s3, "--cache-size 4MiB --eviction lru --metadata-ttl 0s");
    mount.run("pin mnt/set").succeeds();
    mount.remount();
    other.epoch(&mount, 1);
    assert_eq!(mount.status("set")["pinned_bytes"], pinned.total_bytes());
    mount.run("evict mnt/set").exits(1, &["40 pinned files"]);
    mount.run("unpin mnt/set/class1").exits(1, &["folder above it"]);
    s3.put("set/class0/new", "new");
    s3.put(&pinned.key(1), "changed");
    s3.take();
    pinned.epoch(&mount, 1);
    assert!(!mount.path("set/class0/new").exists() && s3.take().is_empty());
    mount.run("refresh mnt/set").succeeds();
    assert_eq!([mount.read("set/class0/new"), mount.read(&pinned.key(1))], [&b"new"[..], b"changed"]);
    mount.run("unpin mnt/set").succeeds();
    mount.run("evict mnt/set").succeeds();
    eventually("it is gone", || mount.status("set")["cached_bytes"] == 0);
}

#[test]
fn refresh_reaches_names_that_the_kernel_holds() {
    let s3 = S3::new();
    s3.put("d/file", "old");
    let mount = Mount::new(&s3, "");
    assert_eq!(mount.read("d/file"), b"old");
    assert!(!mount.path("d/late").exists());
    for key in ["d/file", "d/late"] {
        s3.put(key, "newer");
    }
    mount.run("refresh mnt").succeeds();
    assert_eq!([mount.read("d/file"), mount.read("d/late")], [b"newer"; 2]);
}

#[test]
fn a_pin_can_expire() {
    let (s3, _) = small_set();
    let mount = Mount::new(&s3, "");
    mount.run("pin mnt/set/class1").succeeds();
    mount.run("pin mnt/set/class2 --for 1s").succeeds();
    eventually("one pin is left", || mount.status("")["pinned_bytes"] == 4 * 64 * KIB);
}

#[test]
fn sampling_a_dataset_fetches_the_rest_of_it_and_nothing_else() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "sets/a", 300, KIB);
    let other = Dataset::put(&s3, "sets/b", 300, KIB);
    let mount = Mount::new(&s3, "--prefetch on");
    for index in 0..3 {
        other.read(&mount, index);
    }
    // While one of its files is open, the loader counts as still there, however slow the machine is.
    let mut open_files = Vec::new();
    for index in 0..40 {
        open_files.push(File::open(mount.path(&dataset.key(index))).unwrap());
        dataset.read(&mount, index);
    }
    eventually("the rest arrives", || mount.status("sets/a")["cached_files"] == 300);
    assert_eq!(mount.status("sets/b")["cached_files"], 3);
    assert_eq!(mount.counter("prefetch_unused_bytes"), 260 * KIB);
}

#[test]
fn prefetch_uses_free_space_only_and_stops_with_the_reader() {
    let s3 = S3::embedded();
    let kept = Dataset::put(&s3, "kept", 10, 64 * KIB);
    let huge = Dataset::put(&s3, "huge", 3000, KIB);
    for (cache_size, most_files) in [("1MiB", 200), ("1GiB", 400)] {
        let mount = Mount::new(&s3, &format!("--prefetch on --cache-size {cache_size} --log-level debug"));
        mount.run("warm mnt/kept").succeeds();
        s3.take();
        for index in 0..20 {
            huge.read(&mount, index * 101);
        }
        eventually("prefetch ends", || mount.log().contains("prefetch has ended"));
        assert!((21..most_files).contains(&s3.count(Verb::Get)), "{} GETs", s3.count(Verb::Get));
        assert!(mount.status("kept")["cached_files"].as_u64().unwrap() >= kept.files as u64 - 2);
    }
}

#[test]
fn a_models_later_shards_are_prefetched_once_more_than_a_header_is_read() {
    let s3 = S3::new();
    let shard = |number: u64| format!("model/model-0000{number}-of-00004.safetensors");
    let content = |number| bytes(number, 24 * MIB);
    // The last shard is missing.
    for number in 1..=3 {
        s3.put(&shard(number), content(number));
    }
    let mount = Mount::new(&s3, "--prefetch on");
    let first = File::open(mount.path(&shard(1))).unwrap();
    first.read_exact_at(&mut [0; 8], 0).unwrap();
    eventually("each header is there", || mount.status("model")["cached_bytes"] == 3 * MIB);
    for offset in [9 * MIB, 18 * MIB] {
        first.read_exact_at(&mut [0; 8], offset as u64).unwrap();
    }
    eventually("the model is there", || mount.status("model")["cached_files"] == 3);
    for number in 1..=3 {
        assert_same(&mount.read(&shard(number)), &content(number));
    }
    assert_eq!(s3.take_fetched_bytes_less_retries([&mount]), 3 * 24 * MIB);

    let without = Mount::new(&s3, "--prefetch off");
    assert_same(&without.read(&shard(1)), &content(1));
    assert!(!s3.has_seen(Verb::Get, &shard(2)));
}

#[test]
fn scattered_faults_from_eight_processes_fetch_each_byte_once() {
    let s3 = S3::new();
    let data = bytes(2, 96 * MIB);
    s3.put("model", data.clone());
    let mount = Mount::new(&s3, "--prefetch on");
    let file = File::open(mount.path("model")).unwrap();
    // SAFETY: nothing changes the file while it is mapped.
    let mapped = unsafe { memmap2::Mmap::map(&file) }.unwrap();
    let fault = |rank: usize| {
        // SAFETY: the child only reads memory and exits, which is allowed after a fork.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_right = (0..2)
                .map(|step| (rank * 2 + step) * 37 % 96 * MIB + MIB / 2)
                .all(|at| mapped[at..at + 64] == data[at..at + 64]);
            // SAFETY: as above.
            unsafe { libc::_exit(i32::from(!is_right)) };
        }
        rustix::process::Pid::from_raw(child)
    };
    for child in (0..8).map(fault).collect::<Vec<_>>() {
        assert_eq!(
            rustix::process::waitpid(child, rustix::process::WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
            Some(0)
        );
    }
    eventually("the file is filled", || mount.status("model")["cached_files"] == 1);
    assert_same(&mapped, &data);
    assert_eq!(s3.take_fetched_bytes_less_retries([&mount]), data.len());
}

#[test]
fn follow_keeps_ahead_of_a_reader_through_a_small_cache() {
    let s3 = S3::new();
    let dataset = Dataset::put(&s3, "set", 300, 63 * KIB);
    let mount = Mount::new(&s3, "--cache-size 4MiB");
    let order = dataset.order(5);
    fs::write(mount.file("order"), order.iter().map(|&index| dataset.key(index) + "\n").collect::<String>()).unwrap();
    mount.run("warm mnt --follow --from-file order --background").succeeds();
    for (batch, indexes) in order.chunks(20).enumerate() {
        let fetched = || mount.run("jobs mnt --json").json()[0]["done_files"].as_u64().unwrap() as usize;
        eventually("the window has moved on", || fetched() >= 300.min(20 * batch + 31));
        for &index in indexes {
            dataset.read(&mount, index);
        }
    }
    mount.run("jobs mnt wait 1").succeeds();
    assert_eq!(mount.counter("store_waits"), 0);
    assert_eq!(s3.take_fetched_bytes_less_retries([&mount]), dataset.total_bytes());
}
