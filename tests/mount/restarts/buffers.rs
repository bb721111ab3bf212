//! The buffers that the kernel copies requests to. A page fault in one, at the moment of a kill, fails the call.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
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
fn each_daemon_pins_its_request_buffers() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    for _ in 0..2 {
        let daemon = mount.daemon_pid();
        let buffers = buffers(daemon);
        let pins = pinned_ranges(daemon);
        for buffer in buffers {
            let is_pinned = pins.iter().any(|pin| pin.start <= buffer.start && buffer.end <= pin.end);
            assert!(
                is_pinned,
                "{buffer:x?} is not in {pins:x?}; it takes io_uring, CAP_IPC_LOCK and no seccomp filter"
            );
        }
        mount.crash();
    }
}

/// `command` ends with the program.
fn assert_serves_with_no_pins(s3: &S3, mount: &Mount, command: &mut Command) {
    Ran::of(command.arg("mount").args(&mount.arguments), b"").succeeds();
    let daemon = mount.daemon_pid();
    let buffers = buffers(daemon);
    assert_eq!(pinned_ranges(daemon), []);
    assert!(mount.log().contains("the request buffers are not pinned"));
    assert!(buffers.iter().all(|buffer| pages_never_touched(daemon, buffer) == 0));
    fs::write(mount.path("file"), "saved").unwrap();
    mount.sync();
    s3.assert_has("file", "saved");
}

#[test]
fn a_memlock_limit_that_holds_only_some_of_the_buffers_is_left_unused() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3);
    let mut command = mount.program("prlimit");
    command.arg(format!("--memlock={}", THREADS / 2 * MIB));
    command.args(["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock", env!("CARGO_BIN_EXE_tierfs")]);
    assert_serves_with_no_pins(&s3, &mount, &mut command);
}

/// As systemd's `SystemCallFilter=~@aio` does.
fn kill_this_process_if_it_uses_io_uring() -> io::Result<()> {
    let instruction =
        |code: u32, k: u32, skip_if_false| libc::sock_filter { code: code as u16, k, jt: 0, jf: skip_if_false };
    let mut instructions = [
        // The number of the system call is at offset 0.
        instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, libc::SYS_io_uring_setup as u32, 1),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_KILL_PROCESS, 0),
        instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = libc::sock_fprog { len: instructions.len() as u16, filter: instructions.as_mut_ptr() };
    // SAFETY: the filter and its instructions outlive the call, which copies them.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::c_ulong::from(libc::SECCOMP_MODE_FILTER), &filter) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[test]
fn a_seccomp_filter_that_kills_for_io_uring_does_not_stop_a_mount() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3);
    let mut command = mount.command("");
    // SAFETY: it makes one system call, and neither allocates nor takes a lock.
    unsafe { command.pre_exec(kill_this_process_if_it_uses_io_uring) };
    assert_serves_with_no_pins(&s3, &mount, &mut command);
}

/// Only the pins keep this from failing now and then on a machine that is compacting its memory.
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
