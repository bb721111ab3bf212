//! The supervisor's own memory, and the kernel's kills for the lack of any.

unsafe extern "C" {
    /// The linker puts these two around the program's code, and the constants in front of it.
    static __executable_start: u8;
    static etext: u8;
}

/// Starting has touched much of the program, and supervising needs a few pages of it. The rest stays in the page cache
/// for the daemon, and no longer counts for this process.
pub fn unmap_code() {
    let start = &raw const __executable_start;
    let length = (&raw const etext).addr().saturating_sub(start.addr());
    let whole_pages = length - length % rustix::param::page_size();
    // SAFETY: the range is mapped read-only from the program's file, so each page comes back the same when it is used.
    unsafe { libc::madvise(start.cast_mut().cast(), whole_pages, libc::MADV_DONTNEED) };
}

/// How many processes the kernel has killed for lack of memory, in the machine or in a cgroup.
pub fn out_of_memory_kills() -> u64 {
    fail::fail_point!("out-of-memory", |_| fastrand::u64(..));
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
