//! Acting with the rights of the user whose daemon a command talks to.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{getegid, geteuid};

use super::confined::{ConfinedEntry, HeldInode};
use crate::user::User;

/// The user that a daemon runs as. It differs from the caller only when root controls somebody else's mount.
///
/// Invariant: work that is passed to `run` can touch no file that the daemon could not touch itself, provided that it
/// opens the daemon's paths through `confined`. Other ways would follow links such as `/proc/self/cwd`.
pub struct DaemonUser {
    ids: User,
}

impl DaemonUser {
    pub fn new(ids: User) -> Self {
        Self { ids }
    }

    /// For work that involves no daemon, and so keeps the caller's rights.
    pub fn caller() -> Self {
        Self::new(User { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups: Vec::new() })
    }

    pub fn uid(&self) -> u32 {
        self.ids.uid
    }

    pub fn gid(&self) -> u32 {
        self.ids.gid
    }

    /// Runs `work` with this user's rights. If they are not the caller's, it gets a thread of its own, which takes
    /// on the user's ids and ends with the work.
    pub fn run<T, E>(&self, work: impl FnOnce() -> Result<T, E> + Send) -> Result<T, E>
    where
        T: Send,
        E: From<io::Error> + Send,
    {
        if self.is_caller() {
            return work();
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, || {
                self.switch_this_thread()?;
                work()
            })?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Whether the current thread has this user's rights already.
    pub fn is_caller(&self) -> bool {
        geteuid().as_raw() == self.ids.uid
    }

    /// Finds a regular file that the daemon says is its own.
    pub fn hold_file(&self, path: &Path) -> io::Result<HeldInode> {
        self.run(|| {
            let file = ConfinedEntry::at_resolved(path)?.hold()?;
            let metadata = file.metadata()?;
            // Root's daemon has files of other users too, since an export gives cached files away.
            let is_owned = self.ids.uid == 0 || metadata.uid() == self.ids.uid;
            if !metadata.is_file() || !is_owned {
                return Err(io::Error::other("it is not a file of the daemon's user"));
            }
            Ok(file)
        })
    }

    pub fn open_file(&self, path: &Path) -> io::Result<File> {
        self.run(|| self.hold_file(path)?.open_for_reading())
    }

    pub fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.run(|| ConfinedEntry::at_resolved(path)?.remove_file())
    }

    /// Changes the effective ids only, which clears the thread's capabilities. The real and saved ones stay root's,
    /// so the user can neither signal nor trace the thread. The C library's wrappers would change every thread.
    fn switch_this_thread(&self) -> io::Result<()> {
        const UNCHANGED: libc::c_long = -1;
        let check = |result: libc::c_long| {
            if result == 0 {
                return Ok(());
            }
            let error = io::Error::last_os_error();
            Err(io::Error::new(error.kind(), format!("cannot act as user {}: {error}", self.ids.uid)))
        };
        let groups = &self.ids.groups;
        // SAFETY: the kernel reads as many ids from the pointer as the vector has.
        check(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })?;
        // SAFETY: the call takes only numbers.
        check(unsafe { libc::syscall(libc::SYS_setresgid, UNCHANGED, self.ids.gid as libc::c_long, UNCHANGED) })?;
        // SAFETY: the call takes only numbers.
        check(unsafe { libc::syscall(libc::SYS_setresuid, UNCHANGED, self.ids.uid as libc::c_long, UNCHANGED) })?;
        if !self.is_caller() {
            return Err(io::Error::other(format!("cannot act as user {}", self.ids.uid)));
        }
        Ok(())
    }
}
