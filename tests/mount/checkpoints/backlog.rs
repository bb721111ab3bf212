//! The store takes writes more slowly than they come, or not at all.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::*;

#[test]
fn whole_checkpoints_keep_arriving_when_saves_outpace_the_uplink() {
    // An upload takes 2 s, and rotation deletes each checkpoint after 1 s.
    let layout = Layout { shard_bytes: MIB, ..TRAINER };
    let training_step = Duration::from_millis(500);
    let s3 = Arc::new(S3::embedded());
    let mut has_had_one = false;
    let observer = Observer::start(&s3, move |objects| {
        has_had_one |= !layout.marked(objects).is_empty();
        if has_had_one { layout.check_resumable(objects) } else { Ok(()) }
    });
    let metrics = free_address();
    let mount = Mount::new(&s3, &format!("--upload-limit 1MB/s --metrics {metrics}"));

    let mut step = 0;
    let mut arrived = BTreeSet::new();
    eventually("three checkpoints have arrived", || {
        step += 1;
        layout.save(&mount, &format!("ck{step}"), step);
        if step > 2 {
            fs::remove_dir_all(mount.path(&format!("ck{}", step - 2))).unwrap();
        }
        std::thread::sleep(training_step);
        observer.assert_no_violation();
        arrived.extend(layout.marked(&objects(&s3)).into_iter().map(str::to_owned));
        // The rotation must have run for a while, however quickly the first ones went.
        arrived.len() >= 3 && step >= 12
    });

    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, [step - 1, step].into_iter().flat_map(|kept| layout.files(&format!("ck{kept}"), kept)));
    let skipped = mount.counter("skipped_checkpoints");
    assert!(skipped > 0 && skipped + arrived.len() <= step as usize, "{skipped} of {step}, besides {arrived:?}");
    assert!(mount.log().lines().any(|line| line.contains("WARN") && line.contains("skipped")));
    let page = mount.shell(&format!("curl -s http://{metrics}/metrics")).succeeds().out;
    assert!(page.contains(&format!("\ntierfs_skipped_checkpoints_total {skipped}\n")), "{page}");
}

/// As `torch.save` to one path does.
#[test]
fn whole_versions_keep_arriving_when_one_file_is_overwritten_faster_than_the_uplink() {
    // An upload has three parts and takes 3 s. Each version is one byte, repeated.
    const FILE_BYTES: usize = 17 * MIB;
    let training_step = Duration::from_secs(1);
    let s3 = Arc::new(S3::embedded());
    let observer = Observer::start(&s3, |objects| match objects.get("model.pt") {
        Some(body) if body.len() != FILE_BYTES => Err(format!("model.pt was cut to {} bytes", body.len())),
        Some(body) if body[1..] != body[..FILE_BYTES - 1] => Err("model.pt mixes two versions".into()),
        _ => Ok(()),
    });
    let mount = Mount::new(&s3, "--upload-limit 6MB/s");

    let mut version = 0;
    let mut arrived = BTreeSet::new();
    eventually("two versions have arrived", || {
        version += 1;
        mount.write("model.pt", vec![version; FILE_BYTES]);
        std::thread::sleep(training_step);
        observer.assert_no_violation();
        arrived.extend(objects(&s3).get("model.pt").map(|body| body[0]));
        arrived.len() >= 2
    });

    mount.sync();
    observer.assert_no_violation();
    assert_objects(&s3, [("model.pt", vec![version; FILE_BYTES])]);
}

#[test]
fn renames_of_a_stored_file_return_while_the_store_refuses_writes() {
    let s3 = S3::new();
    s3.put("a", "stored");
    // With this timeout, whatever waits for the store outlasts the test.
    let mount = Mount::new(&s3, "--store-timeout 10m");

    s3.fail(|seen| seen.writes_file().then_some(UNAVAILABLE));
    assert_returns(&mount, "mv mnt/a mnt/b");
    eventually("the first copy has been tried", || s3.has_seen(Verb::Copy, "b"));
    assert_returns(&mount, "mv mnt/b mnt/c");
    assert_eq!(names(mount.path("")), ["c"]);
    assert_eq!(mount.read("c"), b"stored");

    s3.heal();
    mount.sync();
    assert_objects(&s3, [("c", "stored")]);
}

#[test]
fn fsync_of_a_small_file_returns_while_large_uploads_are_held() {
    let s3 = S3::new();
    // So little that the large files' parts want all of the memory for uploads.
    let mount = Mount::new(&s3, "--memory 128MiB --store-timeout 10m");
    s3.fail(|seen| (seen.verb == Verb::Part).then_some(Fault::Hold));
    let large = Layout { shard_bytes: 17 * MIB, ..SHARDED };
    large.save(&mount, "ck1", 1);
    large.save(&mount, "ck2", 2);
    eventually("parts are under way", || s3.count(Verb::Part) > 0);

    let small = bytes(1, 100 * KIB);
    fs::write(mount.file("small"), &small).unwrap();
    assert_returns(&mount, "dd if=small of=mnt/small conv=fsync status=none");
    assert_objects(&s3, [("small", small)]);

    s3.heal();
    mount.sync();
    assert_eq!(large.marked(&objects(&s3)), ["ck1", "ck2"]);
}

#[test]
fn writers_are_held_back_before_the_backlog_outgrows_the_memory() {
    /// Well above the number of changes that 128 MiB allows.
    const TOO_MANY: usize = 20_000;
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "--memory 128MiB");
    let folder = mount.path("many");
    fs::create_dir(&folder).unwrap();
    s3.hold_writes();
    mount.shell("cd mnt; mkdir -p moves/old free; touch free/doomed $(seq -f moves/old/%g 20)").succeeds();

    let created = Arc::new(AtomicUsize::new(0));
    let should_stop = Arc::new(AtomicBool::new(false));
    // Not a scoped thread: a failing test would wait for it, and it for the mount.
    let writer = std::thread::spawn({
        let created = created.clone();
        let should_stop = should_stop.clone();
        move || {
            for number in (0..TOO_MANY).take_while(|_| !should_stop.load(SeqCst)) {
                if let Err(error) = File::create(folder.join(number.to_string())) {
                    return assert_eq!(error.raw_os_error(), Some(libc::ENOSPC));
                }
                created.fetch_add(1, SeqCst);
            }
        }
    });
    eventually("an ordinary job has had room", || created.load(SeqCst) > 1000);
    // A writer that waits shows only as a lack of progress. A false alarm cannot fail the test.
    let mut before = None;
    while !writer.is_finished() && before != Some(created.load(SeqCst)) {
        before = Some(created.load(SeqCst));
        std::thread::sleep(Duration::from_secs(3));
    }
    assert!(created.load(SeqCst) < TOO_MANY, "the backlog has no bound");

    // A rename waits for room too. Meanwhile what is pending can be removed, and another job can write.
    // Each has a folder of its own, since the kernel locks the folder of a call that waits.
    let mut rename = mount.program("mv").args(["mnt/moves/old", "mnt/moves/new"]).spawn().unwrap();
    std::thread::sleep(Duration::from_secs(1));
    assert_returns(&mount, "rm mnt/free/doomed; TIERFS_JOB=other touch mnt/free/other");

    should_stop.store(true, SeqCst);
    s3.heal();
    eventually("the writer goes on", || writer.is_finished());
    writer.join().unwrap();
    assert!(rename.wait().unwrap().success());
    write_and_fsync(&mount, "afterwards", "there is room again");
    mount.sync();
    assert_eq!(objects(&s3).len(), created.load(SeqCst) + 22);
}
