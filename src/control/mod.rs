//! The typed API between the CLI and the daemon, on a Unix socket in the cache folder.

mod deleted_socket;
pub mod protocol;

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use protocol::{END_OF_LIST, Envelope, Request, VERSION};

use crate::runtime::legacy_blocking;

pub const SOCKET: &str = "control.sock";
const MAX_REQUEST_BYTES: u64 = 16 << 20;

type Answer<T> = Result<T, String>;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("its daemon is not running; mount it again to recover, or `tierfs unmount` it")]
    Dead,
    /// The daemon may be dead, or alive where this process cannot see it.
    #[error("{0} is gone, so there is no telling which writes are lost; `tierfs unmount --force` unmounts it")]
    SocketGone(PathBuf),
    #[error("only the mount's owner and root may control it")]
    NotAllowed,
    #[error("{0}")]
    Refused(String),
    #[error("cannot talk to the daemon: {0}")]
    Io(#[from] io::Error),
}

/// Goes through a descriptor, because a socket's own path may be 108 bytes at most.
fn with_socket_path<T>(cache_dir: &Path, use_path: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(cache_dir)?;
    use_path(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).into())
}

fn leads_to_zombie(stream: &std::os::unix::net::UnixStream) -> bool {
    let status = rustix::net::sockopt::socket_peercred(stream)
        .map(|daemon| std::fs::read_to_string(format!("/proc/{}/status", daemon.pid.as_raw_nonzero())));
    matches!(status, Ok(Ok(status)) if status.contains("\nState:\tZ"))
}

/// A daemon that is killed in the midst of a notification cannot end: that thread waits for a folder's
/// lock, whose holder waits for the daemon. Its socket and its mount then stay open, and never answer.
pub fn is_stuck_in_death(cache_dir: &Path) -> bool {
    with_socket_path(cache_dir, std::os::unix::net::UnixStream::connect).is_ok_and(|stream| leads_to_zombie(&stream))
}

fn line_of(body: impl serde::Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&Envelope { version: VERSION, body })?;
    line.push(b'\n');
    Ok(line)
}

pub fn parse_line<T: DeserializeOwned>(line: &[u8]) -> Answer<T> {
    let envelope: Envelope<serde_json::Value> =
        serde_json::from_slice(line).map_err(|error| format!("a malformed message: {error}"))?;
    if envelope.version > VERSION {
        return Err(format!(
            "control protocol {} is newer than {VERSION}: use the same tierfs for the mount and this command",
            envelope.version
        ));
    }
    serde_json::from_value(envelope.body).map_err(|error| format!("a message from another version of tierfs: {error}"))
}

/// The daemon's socket. Commands can reach it even after its name has been deleted.
pub struct Listener {
    socket: UnixListener,
    _inode: OwnedFd,
}

impl Listener {
    pub async fn accept(&self) -> io::Result<Call> {
        let (stream, _) = self.socket.accept().await?;
        Ok(Call(BufReader::new(stream)))
    }
}

/// The caller holds the cache folder's lock, so a socket that is there is a dead one.
pub fn listen(cache_dir: &Path) -> io::Result<Listener> {
    let path = cache_dir.join(SOCKET);
    let _ = std::fs::remove_file(&path);
    let socket = with_socket_path(cache_dir, UnixListener::bind)?;
    Ok(Listener { socket, _inode: deleted_socket::keep_reachable(&path)? })
}

fn connect(cache_dir: &Path) -> Result<std::os::unix::net::UnixStream, ControlError> {
    with_socket_path(cache_dir, std::os::unix::net::UnixStream::connect).or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => Err(ControlError::NotAllowed),
        io::ErrorKind::ConnectionRefused => Err(ControlError::Dead),
        io::ErrorKind::NotFound => {
            let path = cache_dir.join(SOCKET);
            deleted_socket::connect(&path).ok_or(ControlError::SocketGone(path))
        }
        _ => Err(error.into()),
    })
}

/// The daemon's end of one exchange.
pub struct Call(BufReader<UnixStream>);

impl Call {
    pub async fn request(&mut self) -> Answer<Request> {
        let caller = self.0.get_ref().peer_cred().map_err(|error| error.to_string())?.uid();
        if caller != 0 && caller != rustix::process::geteuid().as_raw() {
            return Err(ControlError::NotAllowed.to_string());
        }
        let mut line = Vec::new();
        (&mut self.0).take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await.map_err(|error| error.to_string())?;
        parse_line(&line)
    }

    /// Copies the list that follows a request into a file.
    pub async fn receive_list(&mut self, path: &Path) -> io::Result<()> {
        let (mut file, mut last) = (File::create(path)?, None);
        while let chunk @ [.., end] = self.0.fill_buf().await? {
            legacy_blocking(|| file.write_all(chunk))?;
            let length = chunk.len();
            last = Some(*end);
            self.0.consume(length);
        }
        if last != Some(END_OF_LIST) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        file.set_len(file.metadata()?.len() - 1)?;
        legacy_blocking(|| file.sync_all())
    }

    pub async fn answer(mut self, answer: Answer<serde_json::Value>) {
        if let Ok(line) = line_of(answer) {
            let _ = self.0.write_all(&line).await;
        }
    }
}

/// The CLI's end: a request that has been sent.
pub struct Sent(std::os::unix::net::UnixStream);

impl Sent {
    pub fn new(cache_dir: &Path, request: &Request, list: Option<&mut dyn Read>) -> Result<Self, ControlError> {
        let mut stream = connect(cache_dir)?;
        if leads_to_zombie(&stream) {
            return Err(ControlError::Dead);
        }
        let sent = stream.write_all(&line_of(request)?).and_then(|()| match list {
            Some(list) => io::copy(list, &mut stream).and_then(|_| stream.write_all(&[END_OF_LIST])),
            None => Ok(()),
        });
        // If the daemon has hung up, its answer says why.
        sent.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?;
        let _ = stream.shutdown(std::net::Shutdown::Write);
        Ok(Self(stream))
    }

    pub fn is_answered_within(&self, patience: std::time::Duration) -> bool {
        let peeked = self
            .0
            .set_read_timeout(Some(patience))
            .map(|()| rustix::net::recv(&self.0, &mut [0; 1], rustix::net::RecvFlags::PEEK));
        let _ = self.0.set_read_timeout(None);
        !matches!(peeked, Ok(Err(rustix::io::Errno::AGAIN)))
    }

    pub fn answer<T: DeserializeOwned>(self) -> Result<T, ControlError> {
        let mut line = Vec::new();
        match io::BufReader::new(self.0).read_until(b'\n', &mut line) {
            Ok(0) | Err(_) => Err(ControlError::Dead),
            Ok(_) => parse_line::<Answer<T>>(&line).flatten().map_err(ControlError::Refused),
        }
    }
}
