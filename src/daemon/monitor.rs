//! The HTTP endpoints of `--metrics`.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::{Daemon, metrics};
use crate::jobs::State;

const MAX_CONNECTIONS: usize = 32;
const CONNECTION_LASTS: Duration = Duration::from_secs(10);

impl Daemon {
    pub(super) async fn serve_monitor(self: Arc<Self>, listener: TcpListener) {
        let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let daemon = self.clone();
            tokio::spawn(async move {
                let respond = hyper::service::service_fn(|request: http::Request<_>| {
                    let daemon = daemon.clone();
                    async move {
                        let (status, text) = daemon.page(request.uri().path()).await;
                        let mut response = Response::new(Full::new(Bytes::from(text)));
                        *response.status_mut() = status;
                        response
                            .headers_mut()
                            .insert("content-type", http::HeaderValue::from_static(prometheus::TEXT_FORMAT));
                        Ok::<_, Infallible>(response)
                    }
                });
                let serving = hyper::server::conn::http1::Builder::new()
                    .keep_alive(false)
                    .max_buf_size(16 << 10)
                    .serve_connection(TokioIo::new(socket), respond);
                let _ = (tokio::time::timeout(CONNECTION_LASTS, serving).await, slot);
            });
        }
    }

    async fn page(&self, path: &str) -> (StatusCode, String) {
        match path {
            "/healthz" => (StatusCode::OK, "ok\n".into()),
            "/readyz" => self.why_not_ready().await.map_or((StatusCode::OK, "ready\n".into()), |why| {
                (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"))
            }),
            "/metrics" => {
                let status = self.status(String::new(), &self.namespace.source_paths(""), None).await;
                let text = status.and_then(|status| metrics::render(&status).map_err(|error| error.to_string()));
                text.map_or_else(|error| (StatusCode::INTERNAL_SERVER_ERROR, error), |text| (StatusCode::OK, text))
            }
            _ => (StatusCode::NOT_FOUND, "see /metrics, /healthz and /readyz\n".into()),
        }
    }

    async fn why_not_ready(&self) -> Option<&'static str> {
        // An idle node would otherwise never learn that the store is back.
        for source in self.namespace.sources.iter().filter(|source| source.store.is_down()) {
            let _ = source.store.ping().await;
        }
        let warm_up = self.jobs.reports().into_iter().find(|job| Some(job.id) == self.first_job).map(|job| job.state);
        let reasons = [
            (self.is_stopping.load(Relaxed), "stopping"),
            (self.namespace.sources.iter().any(|source| source.store.is_down()), "the store is unreachable"),
            (self.cache.disk_reports().iter().all(|disk| disk.failed), "every cache disk has failed"),
            (warm_up.is_some_and(|state| !state.has_ended()), "warming"),
            (warm_up == Some(State::Failed), "the warm-up has failed; see `tierfs jobs`"),
        ];
        reasons.into_iter().find(|reason| reason.0).map(|reason| reason.1)
    }
}
