//! What both ends of a connection need: when it last brought a byte, and a way to end all of its tasks.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;

use crate::clock::Instant;
use crate::runtime::Tasks;
use crate::sync::Mutex;

/// A caller closes a connection that has been silent for this long, so that a large group keeps few of them.
pub const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// HTTP/2's name in the TLS handshake. A node of protocol 1 names nothing there, and speaks HTTP/1.1.
pub const HTTP2: &[u8] = b"h2";

/// When a connection last brought a byte.
///
/// Silence is measured for the connection and not for each call on it. On a slow link, one reply can wait for long
/// behind the blocks of others, and that says nothing about the peer.
#[derive(Clone)]
pub struct LastHeard(Arc<Mutex<Instant>>);

impl LastHeard {
    /// Runs `work`, or returns `None` if the connection is silent for `limit` meanwhile.
    pub async fn unless_silent_for<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        let mut silent_since = Instant::now();
        loop {
            if let Ok(outcome) = timeout_at(silent_since + limit, &mut work).await {
                return Some(outcome);
            }
            let heard = *self.0.lock();
            if heard <= silent_since {
                return None;
            }
            silent_since = heard;
        }
    }
}

/// A socket that keeps its `LastHeard` up to date.
pub struct WatchedSocket {
    socket: TcpStream,
    last_heard: LastHeard,
}

impl WatchedSocket {
    pub fn new(socket: TcpStream) -> (Self, LastHeard) {
        let last_heard = LastHeard(Arc::new(Mutex::new(Instant::now())));
        (Self { socket, last_heard: last_heard.clone() }, last_heard)
    }
}

impl AsyncRead for WatchedSocket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.socket).poll_read(context, into);
        if polled.is_ready() {
            *self.last_heard.0.lock() = Instant::now();
        }
        polled
    }
}

impl AsyncWrite for WatchedSocket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

/// Runs the tasks that hyper starts for one connection, until `closed` is cancelled. Left alone, they would wait for an
/// orderly end, which never comes from a peer that is cut off.
#[derive(Clone)]
pub struct ConnectionTasks {
    pub tasks: Tasks,
    pub closed: CancellationToken,
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for ConnectionTasks {
    fn execute(&self, work: F) {
        let closed = self.closed.clone();
        self.tasks.spawn(async move {
            closed.run_until_cancelled(work).await;
        });
    }
}
