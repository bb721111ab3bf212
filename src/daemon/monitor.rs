//! The HTTP endpoints of `--metrics`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::metrics::Metrics;
use crate::control::protocol::Status;
use crate::port::Port;
use crate::runtime::Tasks;

const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Why `/readyz` answers 503.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum NotReady {
    #[error("stopping")]
    Stopping,
    #[error("the store is unreachable")]
    StoreUnreachable,
    #[error("every cache disk has failed")]
    DisksFailed,
    #[error("the store refuses the credentials")]
    CredentialsRefused,
    #[error("a disk is full")]
    DiskFull,
    #[error("uploads are stuck; see `tierfs uploads`")]
    UploadsStuck,
    #[error("writes come faster than the store takes them")]
    DrainOutpaced,
    #[error("warming")]
    Warming,
    #[error("the warm-up has failed; see `tierfs jobs`")]
    WarmUpFailed,
}

/// What the monitor asks of the daemon. Anybody who can reach the port causes these calls, so they must be cheap.
/// The monitor makes at most `MAX_CONNECTIONS` at once, and drops one that outlasts its connection.
#[async_trait]
pub trait Monitored: Send + Sync {
    /// The status of the whole node, with no tree counted.
    async fn node_status(&self) -> Status;

    async fn check_ready(&self) -> Result<(), NotReady>;
}

/// Serves `/metrics`, `/healthz` and `/readyz`.
///
/// There is no authentication, so it bounds the number of connections, and the size and the time of each.
pub struct Monitor {
    node: Arc<dyn Monitored>,
    metrics: Metrics,
}

impl Monitor {
    pub fn new(node: Arc<dyn Monitored>) -> Self {
        Self { node, metrics: Metrics::new() }
    }

    /// Each connection is one of `tasks`.
    pub async fn serve(self, port: Port, tasks: Tasks) {
        let listener = port.listener("--metrics").await;
        let monitor = Arc::new(self);
        let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = connections.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                // The process has most likely run out of descriptors.
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            };
            let monitor = monitor.clone();
            tasks.spawn(async move {
                let _permit = permit;
                monitor.serve_connection(socket).await;
            });
        }
    }

    async fn serve_connection(&self, socket: TcpStream) {
        let service = hyper::service::service_fn(|request: http::Request<_>| async move {
            let page = self.page(request.uri().path()).await;
            Ok::<_, Infallible>(page.map(|text| Full::new(Bytes::from(text))))
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(socket), service);
        // A client that is slow or has gone is not the daemon's failure.
        let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
    }

    async fn page(&self, path: &str) -> Response<String> {
        match path {
            "/healthz" => response(StatusCode::OK, "ok\n"),
            "/readyz" => match self.node.check_ready().await {
                Ok(()) => response(StatusCode::OK, "ready\n"),
                Err(reason) => response(StatusCode::SERVICE_UNAVAILABLE, format!("{reason}\n")),
            },
            "/metrics" => match self.metrics.render(&self.node.node_status().await) {
                Ok(text) => response(StatusCode::OK, text),
                Err(error) => response(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
            },
            _ => response(StatusCode::NOT_FOUND, "see /metrics, /healthz and /readyz\n"),
        }
    }
}

fn response(code: StatusCode, text: impl Into<String>) -> Response<String> {
    let mut response = Response::new(text.into());
    *response.status_mut() = code;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(prometheus::TEXT_FORMAT));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    struct BrokenNode;

    #[async_trait]
    impl Monitored for BrokenNode {
        async fn node_status(&self) -> Status {
            super::super::metrics::tests::status(Default::default())
        }

        async fn check_ready(&self) -> Result<(), NotReady> {
            Err(NotReady::DisksFailed)
        }
    }

    #[tokio::test]
    async fn a_broken_node_is_alive_and_says_why_it_is_not_ready() {
        let monitor = Monitor::new(Arc::new(BrokenNode));
        let get = async |path| {
            let page = monitor.page(path).await;
            format!("{} {}", page.status().as_u16(), page.body())
        };
        assert_eq!(get("/healthz").await, "200 ok\n");
        assert_eq!(get("/readyz").await, "503 every cache disk has failed\n");
        assert!(get("/metrics").await.starts_with("200 # HELP"));
    }
}
