//! The buffers that the kernel copies requests to. A page fault in one, at the moment of a kill, fails the call.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Pid;

use crate::support::*;

/// The fewest threads that a daemon reads requests with.
const THREADS: usize = 8;
/// A write, with its header.
const LARGEST_REQUEST: usize = 80 + MIB;

/// The address that a thread has given to `read`, if it is waiting for a request.
fn buffer_of(thread: &fs::DirEntry) -> Option<usize> {
    let call = fs::read_to_string(thread.path().join("syscall")).ok()?;
    let mut words = call.split_whitespace();
    let is_read = words.next()?.parse() == Ok(libc::SYS_read);
    let mut arguments = words.map_while(|word| usize::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    let file = fs::read_link(thread.path().join(format!("fd/{}", arguments.next()?))).ok()?;
    arguments.next().filter(|_| is_read && file.as_os_str() == "/dev/fuse")
}

/// The part of each that a request can reach.
fn buffers(daemon: Pid) -> Vec<Range<usize>> {
    let mut buffers = Vec::new();
    eventually("the threads wait for requests", || {
        let threads = fs::read_dir(format!("/proc/{daemon}/task")).unwrap().flatten();
        buffers = threads.filter_map(|thread| buffer_of(&thread)).map(|start| start..start + LARGEST_REQUEST).collect();
        buffers.len() >= THREADS
    });
    buffers
}

fn pages_never_touched(daemon: Pid, buffer: &Range<usize>) -> usize {
    // A page that is being moved counts as swapped.
    const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
    let page = rustix::param::page_size();
    let pagemap = File::open(format!("/proc/{daemon}/pagemap")).unwrap();
    let is_untouched = |number: &usize| {
        let mut entry = [0; 8];
        pagemap.read_exact_at(&mut entry, (number * size_of::<u64>()) as u64).unwrap();
        u64::from_ne_bytes(entry) & PRESENT_OR_SWAPPED == 0
    };
    (buffer.start / page..buffer.end.div_ceil(page)).filter(is_untouched).count()
}

/// An io_uring descriptor lists what it has pinned in lines such as `0: 0x7f4bda9fb000/1056768`.
fn pinned_ranges(daemon: Pid) -> Vec<Range<usize>> {
    let range_in = |line: &str| {
        let (address, bytes) = line.split_once(": 0x")?.1.split_once('/')?;
        let start = usize::from_str_radix(address, 16).ok()?;
        Some(start..start + bytes.parse::<usize>().ok()?)
    };
    let descriptors = fs::read_dir(format!("/proc/{daemon}/fdinfo")).unwrap().flatten();
    let details: String = descriptors.filter_map(|descriptor| fs::read_to_string(descriptor.path()).ok()).collect();
    details.lines().filter_map(range_in).collect()
}

#[test]
fn each_daemon_pins_its_buffers_before_it_reads_a_request() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    for _ in 0..2 {
        let daemon = mount.daemon_pid();
        let buffers = buffers(daemon);
        let pins = pinned_ranges(daemon);
        for buffer in buffers {
            let is_pinned = pins.iter().any(|pin| pin.start <= buffer.start && buffer.end <= pin.end);
            assert!(is_pinned, "{buffer:x?} is not in {pins:x?}; is io_uring allowed here?");
        }
        mount.crash();
    }
}

#[test]
fn a_daemon_that_may_not_pin_memory_serves_and_still_touches_its_buffers() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3);
    let mut command = mount.program("prlimit");
    command.args(["--memlock=0", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"]);
    command.args([env!("CARGO_BIN_EXE_tierfs"), "mount"]).args(&mount.arguments);
    Ran::of(&mut command, b"").succeeds();
    let daemon = mount.daemon_pid();
    let buffers = buffers(daemon);
    assert_eq!(pinned_ranges(daemon), []);
    assert!(buffers.iter().all(|buffer| pages_never_touched(daemon, buffer) == 0));
    fs::write(mount.path("file"), "saved").unwrap();
    mount.sync();
    s3.assert_has("file", "saved");
}

#[test]
fn a_kill_while_the_kernel_copies_a_write_to_the_daemon_fails_no_call() {
    let s3 = S3::embedded();
    let mount = Mount::on(&s3, DataPath::Daemon, "");
    let script = "exec 3>>mnt/file
        while [ ! -e stop ]; do dd if=/dev/zero of=mnt/file bs=1M count=16 conv=notrunc status=none; done";
    let writers = [(); 2].map(|()| mount.program("sh").args(["-ec", script]).stderr(Stdio::piped()).spawn().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for kill in 0..100 {
        // Each thread's first write is most at risk. Now and then a daemon must last, or it would be given up.
        let life = if kill % 5 == 0 { 150_000 } else { random.u64(..3000) };
        std::thread::sleep(Duration::from_micros(life));
        mount.crash();
    }
    fs::write(mount.file("stop"), "").unwrap();
    for output in writers.map(|writer| writer.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
