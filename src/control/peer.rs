//! Who is at the other end of a socket, according to the kernel.

use std::io;
use std::os::fd::AsRawFd;

use crate::user::User;

/// The kernel's limit on a process's supplementary groups.
const MAX_GROUPS: usize = 65_536;

/// The process that made the listening socket, as it was at that moment.
pub struct PeerProcess {
    /// It is 0 if the process is outside our PID namespace.
    pid: u32,
    uid: u32,
    gid: u32,
}

impl PeerProcess {
    /// rustix has this call too, but its result cannot hold a pid of 0.
    pub fn of(stream: &impl AsRawFd) -> io::Result<Self> {
        let mut ucred = [0; 3];
        read_option(stream, libc::SO_PEERCRED, &mut ucred)?;
        let [pid, uid, gid] = ucred;
        Ok(Self { pid, uid, gid })
    }

    pub fn uid(&self) -> u32 {
        self.uid
    }

    /// Whether it has been killed, and one of its threads lives on. A zombie with no other thread has no descriptors, so
    /// another process has its socket: systemd keeps that of a supervisor for the next one.
    pub fn is_stuck_in_exit(&self) -> bool {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        status.contains("\nState:\tZ") && !status.contains("\nThreads:\t1\n")
    }
}

pub fn user_of(stream: &impl AsRawFd) -> io::Result<User> {
    let peer = PeerProcess::of(stream)?;
    let mut groups = vec![0; MAX_GROUPS];
    let count = read_option(stream, libc::SO_PEERGROUPS, &mut groups)?;
    Ok(User { uid: peer.uid, gid: peer.gid, groups: groups[..count].to_vec() })
}

/// Reads a socket option that consists of 32-bit numbers, and returns how many it has.
fn read_option(stream: &impl AsRawFd, option: libc::c_int, numbers: &mut [u32]) -> io::Result<usize> {
    let mut length = size_of_val(numbers) as libc::socklen_t;
    let buffer = numbers.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes, which is the buffer's size, and any bytes are valid numbers.
    let result = unsafe { libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, option, buffer, &mut length) };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(length as usize / size_of::<u32>())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use rustix::process::{getegid, geteuid, getgroups};

    use super::*;

    #[test]
    fn our_own_socket_has_our_own_ids() {
        let (stream, _other_end) = UnixStream::pair().unwrap();
        assert_eq!(PeerProcess::of(&stream).unwrap().pid, std::process::id());
        let ids = user_of(&stream).unwrap();
        assert_eq!([ids.uid, ids.gid], [geteuid().as_raw(), getegid().as_raw()]);
        assert_eq!(ids.groups, getgroups().unwrap().iter().map(|gid| gid.as_raw()).collect::<Vec<_>>());
    }
}
