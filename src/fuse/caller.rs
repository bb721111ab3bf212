//! What /proc says of the thread behind a request: whether its LOOKUP is to make a name, and whether its
//! FLUSH closes the file's last descriptor.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::AtFlags;

use crate::runtime::{Pool, spawn_owned};

const MAX_DESCRIPTORS: usize = 1024;
const LOOK_FOR: Duration = Duration::from_millis(200);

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

/// Whether the thread, or a child that it has started, may have a file with this name open for writing.
/// During a `close`, the one being closed is gone already. True if that cannot be told cheaply.
pub async fn may_have_open(thread: u32, name: String) -> bool {
    // A `close` can be a part of `execve`, and the kernel may keep us out of /proc until that ends.
    let looking = spawn_owned(Pool::Proc.run(move |_| look_for_descriptor(thread, &name)));
    !matches!(tokio::time::timeout(LOOK_FOR, looking).await, Ok(Ok(false)))
}

fn look_for_descriptor(thread: u32, name: &str) -> bool {
    let children = std::fs::read_to_string(format!("/proc/{thread}/task/{thread}/children")).unwrap_or_default();
    let mut processes = children.split_whitespace().filter_map(|child| child.parse().ok()).chain([thread]);
    let mut allowance = MAX_DESCRIPTORS;
    processes.any(|process| has_descriptor(process, name, &mut allowance).unwrap_or(true))
}

/// `None` if the process cannot be looked at, or has more descriptors than are left of `allowance`.
fn has_descriptor(process: u32, name: &str, allowance: &mut usize) -> Option<bool> {
    // Every `close` waits for this, so the path through /proc is walked only once.
    let folder = File::open(format!("/proc/{process}/fd")).ok()?;
    for descriptor in rustix::fs::Dir::read_from(&folder).ok()? {
        *allowance = allowance.checked_sub(1)?;
        // Only the link's text is read: following it would be a request to this very mount.
        let descriptor = descriptor.ok()?;
        let target = rustix::fs::readlinkat(&folder, descriptor.file_name(), Vec::new());
        if !target.is_ok_and(|path| Path::new(OsStr::from_bytes(path.as_bytes())).ends_with(name)) {
            continue;
        }
        // The link's own mode is the descriptor's. One that only reads is often the source of a copy.
        let link = rustix::fs::statat(&folder, descriptor.file_name(), AtFlags::SYMLINK_NOFOLLOW).ok()?;
        if link.st_mode & libc::S_IWUSR != 0 {
            return Some(true);
        }
    }
    Some(false)
}

/// The kernel turns every fatal signal into a SIGKILL for each thread.
pub fn is_killed(thread: u32) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
    let pending = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigPnd:")?.trim(), 16).ok());
    pending.is_some_and(|signals| signals >> (libc::SIGKILL - 1) & 1 == 1)
}
