//! Process-wide settings, and memory that glibc would otherwise keep.
//!
//! glibc's allocator stays because, tuned as below, it needs the least memory. On a cold load of a large file, jemalloc
//! and mimalloc with their defaults peak at 1.6 and 3.6 times as much, and neither is clearly faster.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Call this before any thread starts.
pub fn prepare() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    // SAFETY: ignoring a signal installs no handler. SIGIO comes if a writer meets one of our brief
    // leases, and SIGXFSZ with a write that should just fail; both would end the process. So would
    // SIGUSR2, which is meant for the supervisor.
    unsafe {
        libc::signal(libc::SIGUSR2, libc::SIG_IGN);
        libc::signal(libc::SIGIO, libc::SIG_IGN);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes plain integers, and no other thread is allocating yet.
    unsafe {
        // Every arena keeps its own peak. And blocks are reused rather than mapped afresh each time.
        libc::mallopt(
            libc::M_ARENA_MAX,
            std::thread::available_parallelism().map_or(2, |cores| cores.get().min(8)) as i32,
        );
        libc::mallopt(libc::M_MMAP_THRESHOLD, 12 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 20);
    }
}

/// SIGHUP asks for a reload, and must not end a process that is not listening for it yet. Children inherit this.
pub fn ignore_hangups() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
}

pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim is thread-safe, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

pub fn resident_bytes() -> u64 {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    statm.split(' ').nth(1).and_then(|pages| pages.parse::<u64>().ok()).unwrap_or(0) * rustix::param::page_size() as u64
}

/// Skips exit handlers, because RocksDB's would destroy state that its threads are still using.
pub fn exit(status: u8) -> ! {
    // SAFETY: _exit ends the process at once, and has no preconditions.
    unsafe { libc::_exit(status.into()) }
}
