//! A command's end of the control socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::marker::PhantomData;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::RecvFlags;

use super::message::{self, END_OF_LIST, MessageError};
use super::peer::{self, PeerProcess};
use super::request::{AnyRequest, Request};
use super::{NOT_ALLOWED, SOCKET, deleted_socket, open_cache_dir, path_of_descriptor, user_socket};
use crate::user::User;

/// This is enough for a list of millions of pending uploads.
const MAX_REPLY_BYTES: u64 = 1 << 30;

/// A command is sent to this many daemons in turn, if each dies before it has answered.
const MAX_REPEATS: u32 = 100;
/// A mount with a daemon answers `statfs` well within this.
const STATFS_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("its daemon is not running; mount it again to recover, or `tierfs unmount` it")]
    Dead,
    #[error("its daemon was restarted before it had answered, so this may or may not have been done")]
    Restarted,
    /// The daemon may be dead, or alive where this process cannot see it.
    #[error("{0} is gone, so there is no telling which writes are lost; `tierfs unmount --force` unmounts it")]
    SocketGone(PathBuf),
    #[error("{NOT_ALLOWED}")]
    NotAllowed,
    #[error("its daemon cannot be reached from this network or user namespace; run the command on the host")]
    OutOfReach,
    #[error("{socket} does not belong to a daemon of the mount's owner (user {owner}), so nothing was sent to it")]
    WrongOwner { socket: PathBuf, owner: u32 },
    /// The daemon did not do what was asked, and gave this reason.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Message(#[from] MessageError),
    #[error("cannot talk to the daemon: {0}")]
    Io(#[from] io::Error),
}

/// The control socket's file, held open so that it cannot be swapped between a check and a connection.
struct SocketFile {
    descriptor: OwnedFd,
    /// It is `None` unless the file is a socket, and the folder has the same owner. Every daemon's are like that.
    owner: Option<u32>,
}

impl SocketFile {
    fn open(cache_dir: &Path) -> io::Result<Self> {
        let folder = open_cache_dir(cache_dir)?;
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let descriptor = rustix::fs::openat(&folder, SOCKET, flags, Mode::empty())?;
        let file = rustix::fs::fstat(&descriptor)?;
        let is_socket = FileType::from_raw_mode(file.st_mode) == FileType::Socket;
        let has_one_owner = file.st_uid == rustix::fs::fstat(&folder)?.st_uid;
        let owner = if is_socket && has_one_owner { Some(file.st_uid) } else { None };
        Ok(Self { descriptor, owner })
    }

    fn connect(&self) -> io::Result<UnixStream> {
        UnixStream::connect(path_of_descriptor(&self.descriptor))
    }
}

/// The owner of `folder`, if it holds a control socket of the same owner. One that somebody else has put in a
/// folder such as `/var/tmp` does not count.
pub fn socket_owner(folder: &Path) -> Option<u32> {
    SocketFile::open(folder).ok()?.owner
}

/// A daemon that is killed in the midst of a notification cannot end: that thread waits for a folder's lock, whose
/// holder waits for a daemon. If no supervisor is left to start one, the mount stays open, and never answers.
pub fn is_hung_in_exit(cache_dir: &Path, mountpoint: &Path) -> bool {
    let Ok(socket) = SocketFile::open(cache_dir) else { return false };
    if socket.owner.is_none() {
        return false;
    }
    match socket.connect() {
        // That thread of an earlier release keeps the socket open too.
        Ok(stream) => PeerProcess::of(&stream).is_ok_and(|daemon| daemon.is_stuck_in_exit()),
        Err(error) => error.kind() == io::ErrorKind::ConnectionRefused && !answers(mountpoint.to_owned()),
    }
}

fn answers(mountpoint: PathBuf) -> bool {
    let (answered, answer) = std::sync::mpsc::channel();
    std::thread::spawn(move || answered.send(rustix::fs::statfs(mountpoint).is_ok()));
    answer.recv_timeout(STATFS_TIMEOUT).is_ok()
}

/// Sends requests to the daemon of one cache folder.
///
/// Invariant: nothing is sent unless the cache folder, the socket's file and the process that listens all belong to
/// `owner`. Any user can make a mount that names any folder, so each connection is checked. A caller who is neither
/// `owner` nor root goes through the mount to the users' socket, at which `owner` must listen too.
#[derive(Clone)]
pub struct ControlClient {
    cache_dir: PathBuf,
    owner: u32,
    mountpoint: Option<PathBuf>,
}

impl ControlClient {
    /// `owner` is the user who made the mount.
    pub fn new(cache_dir: PathBuf, owner: u32) -> Self {
        Self { cache_dir, owner, mountpoint: None }
    }

    /// Lets other users reach the daemon, if the mount allows them.
    pub fn mounted_at(self, mountpoint: PathBuf) -> Self {
        Self { mountpoint: Some(mountpoint), ..self }
    }

    /// Whether the caller is the mount's owner or root.
    pub fn is_owner_or_root(&self) -> bool {
        let caller = rustix::process::geteuid();
        caller.is_root() || caller.as_raw() == self.owner
    }

    pub fn check_owner_or_root(&self) -> Result<(), ControlError> {
        if self.is_owner_or_root() { Ok(()) } else { Err(ControlError::NotAllowed) }
    }

    pub fn ask<R: Request>(&self, request: R) -> Result<R::Reply, ControlError> {
        self.send(request, None)?.wait()
    }

    /// Sends a request, and the list that goes with it, without waiting for the reply.
    pub fn send<R: Request>(&self, request: R, list: Option<&mut dyn Read>) -> Result<PendingReply<R>, ControlError> {
        let request = request.into();
        let stream = self.write(&request, list)?;
        Ok(PendingReply { client: self.clone(), request, stream, kind: PhantomData })
    }

    fn write(&self, request: &AnyRequest, list: Option<&mut dyn Read>) -> Result<UnixStream, ControlError> {
        let mut stream = self.connect()?;
        match write_request(&mut stream, request, list) {
            // The daemon has hung up, and its reply says why.
            Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => {}
            outcome => outcome?,
        }
        let _ = stream.shutdown(Shutdown::Write);
        Ok(stream)
    }

    /// The ids that the daemon runs with.
    pub fn daemon_ids(&self) -> Result<User, ControlError> {
        self.check_owner_or_root()?;
        Ok(peer::user_of(&self.connect()?)?)
    }

    fn connect(&self) -> Result<UnixStream, ControlError> {
        if !self.is_owner_or_root() {
            return user_socket::connect(self.mountpoint.as_ref().ok_or(ControlError::NotAllowed)?, self.owner);
        }
        let stream = match SocketFile::open(&self.cache_dir) {
            Ok(socket) if socket.owner != Some(self.owner) => return Err(self.wrong_owner()),
            Ok(socket) => socket.connect().map_err(connection_error)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let socket = self.cache_dir.join(SOCKET);
                deleted_socket::connect(&socket, self.owner).ok_or(ControlError::SocketGone(socket))?
            }
            Err(error) => return Err(connection_error(error)),
        };
        let daemon = PeerProcess::of(&stream)?;
        if daemon.uid() != self.owner {
            return Err(self.wrong_owner());
        }
        if daemon.is_stuck_in_exit() {
            return Err(ControlError::Dead);
        }
        Ok(stream)
    }

    fn wrong_owner(&self) -> ControlError {
        ControlError::WrongOwner { socket: self.cache_dir.join(SOCKET), owner: self.owner }
    }
}

fn connection_error(error: io::Error) -> ControlError {
    match error.kind() {
        io::ErrorKind::PermissionDenied => ControlError::NotAllowed,
        io::ErrorKind::ConnectionRefused => ControlError::Dead,
        _ => ControlError::Io(error),
    }
}

fn write_request(stream: &mut UnixStream, request: &AnyRequest, list: Option<&mut dyn Read>) -> io::Result<()> {
    stream.write_all(&message::encode(request)?)?;
    if let Some(list) = list {
        io::copy(list, stream)?;
        stream.write_all(&[END_OF_LIST])?;
    }
    Ok(())
}

/// The reply to a request of type `R` that has been sent.
pub struct PendingReply<R> {
    client: ControlClient,
    request: AnyRequest,
    stream: UnixStream,
    kind: PhantomData<R>,
}

impl<R: Request> PendingReply<R> {
    /// It is also true if the connection has failed, since `wait` then returns at once.
    pub fn arrives_within(&self, timeout: Duration) -> bool {
        if self.stream.set_read_timeout(Some(timeout)).is_err() {
            return true;
        }
        let peeked = rustix::net::recv(&self.stream, &mut [0; 1], RecvFlags::PEEK);
        let _ = self.stream.set_read_timeout(None);
        peeked != Err(Errno::AGAIN)
    }

    /// If the daemon dies first, the request goes to the next one, which finds it in the socket's queue.
    pub fn wait(mut self) -> Result<R::Reply, ControlError> {
        for _ in 0..MAX_REPEATS {
            let mut line = Vec::new();
            let read = BufReader::new((&self.stream).take(MAX_REPLY_BYTES)).read_until(b'\n', &mut line);
            let is_cut = !line.ends_with(b"\n") && (line.len() as u64) < MAX_REPLY_BYTES;
            if read.is_ok() && !is_cut {
                return message::decode::<Result<R::Reply, String>>(&line)?.map_err(ControlError::Refused);
            }
            if !self.request.is_repeatable() {
                return Err(self.client.connect().map_or(ControlError::Dead, |_| ControlError::Restarted));
            }
            self.stream = self.client.write(&self.request, None).map_err(|_| ControlError::Dead)?;
        }
        Err(ControlError::Restarted)
    }
}
