//! The daemon's end of the control socket.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::message::{self, END_OF_LIST, MessageError};
use super::request::{AnyRequest, Request};
use super::{NOT_ALLOWED, SOCKET, deleted_socket, open_cache_dir, path_of_descriptor};
use crate::runtime::Pool;

const MAX_REQUEST_BYTES: u64 = 16 << 20;
const MAX_USER_REQUEST_BYTES: u64 = 256 << 10;
const MAX_USER_LIST_BYTES: u64 = 256 << 20;
/// For sending a request, and again for taking the reply. A command that is stopped must not hold memory for good.
const USER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ReceiveError {
    #[error("{NOT_ALLOWED}")]
    NotAllowed,
    #[error("the request is longer than {0} bytes; give the paths with --from-file")]
    TooLong(u64),
    #[error(transparent)]
    Message(#[from] MessageError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The daemon's socket. Commands can reach it even after its name has been deleted.
pub struct Listener {
    socket: UnixListener,
    inode: OwnedFd,
}

/// The caller holds the cache folder's lock, so a socket that is there is a dead one.
pub fn listen(cache_dir: &Path) -> io::Result<Listener> {
    let path = cache_dir.join(SOCKET);
    let _ = fs::remove_file(&path);
    let folder = open_cache_dir(cache_dir)?;
    let socket = UnixListener::bind(path_of_descriptor(&folder).join(SOCKET))?;
    Ok(Listener { socket, inode: deleted_socket::keep_reachable(&path)? })
}

impl Listener {
    /// The socket and its inode, from which another process can make the same listener.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.socket.as_fd(), self.inode.as_fd()]
    }

    pub fn from_descriptors([socket, inode]: [OwnedFd; 2]) -> io::Result<Self> {
        let socket = std::os::unix::net::UnixListener::from(socket);
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixListener::from_std(socket)?, inode })
    }

    pub async fn accept(&self) -> io::Result<Exchange> {
        let (stream, _) = self.socket.accept().await?;
        Ok(Exchange { stream: BufReader::new(stream), key: None })
    }
}

/// One connection, on which the daemon receives one request and sends one reply. If it is dropped with no reply,
/// the command reports that the daemon is not running.
pub struct Exchange {
    stream: BufReader<UnixStream>,
    /// What the caller must send first, on the users' socket.
    key: Option<blake3::Hash>,
}

impl Exchange {
    pub(super) fn expecting_key(stream: UnixStream, key: [u8; 32]) -> Self {
        Self { stream: BufReader::new(stream), key: Some(key.into()) }
    }

    async fn is_allowed(&mut self) -> io::Result<bool> {
        let Some(key) = self.key else {
            let caller = self.stream.get_ref().peer_cred()?.uid();
            return Ok(caller == 0 || caller == rustix::process::geteuid().as_raw());
        };
        let mut sent = [0; 32];
        self.stream.read_exact(&mut sent).await?;
        // A `Hash` is compared in constant time.
        Ok(key == sent)
    }

    /// Reads no request unless the caller is the daemon's own user or root, or has the key.
    pub async fn receive_request(&mut self) -> Result<AnyRequest, ReceiveError> {
        let reading = tokio::time::timeout(self.timeout(), self.read_request());
        reading.await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
    }

    fn timeout(&self) -> Duration {
        if self.key.is_some() { USER_TIMEOUT } else { Duration::MAX }
    }

    async fn read_request(&mut self) -> Result<AnyRequest, ReceiveError> {
        if !self.is_allowed().await? {
            return Err(ReceiveError::NotAllowed);
        }
        let limit = if self.key.is_some() { MAX_USER_REQUEST_BYTES } else { MAX_REQUEST_BYTES };
        let mut line = Vec::new();
        if (&mut self.stream).take(limit).read_until(b'\n', &mut line).await? as u64 == limit {
            return Err(ReceiveError::TooLong(limit));
        }
        Ok(message::decode(&line)?)
    }

    /// Copies the list that follows a request into a file on the staging disk, and syncs it.
    pub async fn receive_list(&mut self, path: &Path) -> io::Result<()> {
        let mut file = Pool::Staging.run(|io| io.run(|| File::create(path))).await?;
        let mut received_bytes = 0;
        let mut last_byte = None;
        loop {
            let chunk = self.stream.fill_buf().await?;
            if chunk.is_empty() {
                break;
            }
            Pool::Staging.run(|io| io.run(|| file.write_all(chunk))).await?;
            last_byte = chunk.last().copied();
            let length = chunk.len();
            received_bytes += length as u64;
            self.stream.consume(length);
            if self.key.is_some() && received_bytes > MAX_USER_LIST_BYTES {
                return Err(io::Error::other(format!("it is longer than {}", bytesize::ByteSize(MAX_USER_LIST_BYTES))));
            }
        }
        if last_byte != Some(END_OF_LIST) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let finish = || {
            file.set_len(received_bytes - 1)?;
            file.sync_all()
        };
        Pool::Staging.run(|io| io.run(finish)).await
    }

    pub async fn reply<R: Request>(self, reply: R::Reply) {
        // The keys of a reply have always been sorted, which going through a `Value` does.
        match serde_json::to_value(reply) {
            Ok(reply) => self.send(Ok(reply)).await,
            Err(error) => self.refuse(error).await,
        }
    }

    pub async fn refuse(self, reason: impl Display) {
        self.send(Err::<(), _>(reason.to_string())).await;
    }

    async fn send(mut self, body: Result<impl Serialize, String>) {
        if let Ok(line) = message::encode(body) {
            // A command that has gone needs no reply.
            let _ = tokio::time::timeout(self.timeout(), self.stream.write_all(&line)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::protocol::{Backlog, LedgerPage, Ping};
    use crate::control::request::{ListUploads, PingStores, ReadLedger, ReleaseExport, Unpin};

    /// Returns the daemon's end and the command's.
    fn connection() -> (Exchange, UnixStream) {
        let (daemon, command) = UnixStream::pair().unwrap();
        (Exchange { stream: BufReader::new(daemon), key: None }, command)
    }

    async fn text_from(mut command: UnixStream) -> String {
        let mut text = String::new();
        command.read_to_string(&mut text).await.unwrap();
        text
    }

    /// Checks the line that is sent for a reply, and that a command reads the same reply back from it.
    async fn assert_sent_as<R: Request>(reply: R::Reply, body: &str) {
        let expected = serde_json::to_value(&reply).unwrap();
        let (exchange, command) = connection();
        exchange.reply::<R>(reply).await;
        let line = text_from(command).await;
        assert_eq!(line, format!("{{\"version\":1,\"body\":{{\"Ok\":{body}}}}}\n"));
        let read_back: Result<R::Reply, String> = message::decode(line.as_bytes()).unwrap();
        assert_eq!(serde_json::to_value(read_back.unwrap()).unwrap(), expected);
    }

    #[tokio::test]
    async fn replies_have_the_bytes_of_version_1() {
        assert_sent_as::<Unpin>(3, "3").await;
        assert_sent_as::<ReleaseExport>((), "null").await;
        assert_sent_as::<ReadLedger>(LedgerPage { transfers: Vec::new(), next: Some(7) }, "[[],7]").await;
        let pings = vec![
            Ping { url: "s3://a".into(), times: Ok(vec![std::time::Duration::from_millis(1500)]) },
            Ping { url: "s3://b".into(), times: Err("denied".into()) },
        ];
        let body = r#"[["s3://a",{"Ok":[{"nanos":500000000,"secs":1}]}],["s3://b",{"Err":"denied"}]]"#;
        assert_sent_as::<PingStores>(pings, body).await;
        let body = concat!(
            r#"{"conflicts":0,"failed_uploads":0,"held_uploads":0,"interrupted_uploads":0,"#,
            r#""oldest_upload_seconds":0.0,"pending_upload_bytes":0,"pending_uploads":0,"#,
            r#""scratch_bytes":0,"uploads":[]}"#,
        );
        assert_sent_as::<ListUploads>(Backlog::default(), body).await;

        let (exchange, command) = connection();
        exchange.refuse("no such file").await;
        assert_eq!(text_from(command).await, "{\"version\":1,\"body\":{\"Err\":\"no such file\"}}\n");
    }

    #[tokio::test]
    async fn the_users_socket_takes_a_request_only_after_the_key() {
        for (sent, is_taken) in [([7; 32], true), ([8; 32], false)] {
            let (daemon, mut command) = UnixStream::pair().unwrap();
            command.write_all(&[&sent[..], &message::encode(AnyRequest::Jobs).unwrap()].concat()).await.unwrap();
            assert_eq!(Exchange::expecting_key(daemon, [7; 32]).receive_request().await.is_ok(), is_taken);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_user_who_neither_sends_nor_reads_is_given_up_on() {
        let (daemon, _command) = UnixStream::pair().unwrap();
        let mut exchange = Exchange::expecting_key(daemon, [7; 32]);
        let started = tokio::time::Instant::now();
        assert!(exchange.receive_request().await.is_err());
        exchange.refuse("long".repeat(1 << 20)).await;
        assert_eq!(started.elapsed().as_secs(), 2 * USER_TIMEOUT.as_secs());
    }

    #[tokio::test]
    async fn a_list_is_taken_only_if_it_is_whole() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("list");
        let receive = async |sent: &[u8]| {
            let (mut exchange, mut command) = connection();
            command.write_all(sent).await.unwrap();
            command.shutdown().await.unwrap();
            exchange.receive_list(&path).await
        };
        assert!(receive(b"").await.is_err());
        assert!(receive(b"one\ntw").await.is_err());
        receive(b"one\ntwo\n\0").await.unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"one\ntwo\n");
    }
}
