//! What the thread behind a request is doing. A LOOKUP does not say.

/// Whether the thread is blocked in a system call that makes a name. `None` where the kernel does
/// not let us look.
pub fn is_creating(thread: u32) -> Option<bool> {
    let line = std::fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let words: Vec<&str> = line.split_whitespace().collect();
    let creates = |argument: usize| {
        let flags =
            words.get(argument + 1).and_then(|word| i64::from_str_radix(word.trim_start_matches("0x"), 16).ok());
        flags.is_some_and(|flags| flags & i64::from(libc::O_CREAT) != 0)
    };
    Some(match words.first().and_then(|number| number.parse().ok()) {
        Some(libc::SYS_openat) => creates(2),
        Some(libc::SYS_mkdirat | libc::SYS_symlinkat | libc::SYS_renameat2) => true,
        #[cfg(target_arch = "x86_64")]
        Some(libc::SYS_open) => creates(1),
        #[cfg(target_arch = "x86_64")]
        Some(libc::SYS_creat | libc::SYS_mkdir | libc::SYS_symlink | libc::SYS_rename | libc::SYS_renameat) => true,
        _ => false,
    })
}

/// The kernel turns every fatal signal into a SIGKILL for each thread.
pub fn is_killed(thread: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    let pending = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigPnd:")?.trim(), 16).ok());
    pending.is_some_and(|signals| signals >> (libc::SIGKILL - 1) & 1 == 1)
}
