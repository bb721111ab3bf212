//! The connections to a store. object_store's own client cannot tell how far a request's body has
//! come, so requests to the store go through this one, which is set up alike.

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, stream};
use http::Method;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::Progress;
use super::credentials::Credentials;
use super::error::{Cause, Result, StoreError, describe};
use crate::runtime::Blocking;

const USER_AGENT: &str = concat!("tierfs/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Less than the 20 s after which S3 closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// The extra certificates to trust, in PEM.
fn ca_bundle(io: &Blocking, credentials: &Credentials) -> Result<Vec<u8>> {
    let Some(path) = credentials.ca_bundle_path() else { return Ok(Vec::new()) };
    io.run(|| std::fs::read(&path))
        .map_err(|error| StoreError::Rejected(Cause::UnreadableCaBundle { path, reason: error.to_string() }))
}

/// For the clients with which object_store fetches tokens.
pub fn token_client_options(io: &Blocking, credentials: &Credentials) -> Result<ClientOptions> {
    let mut options = ClientOptions::new()
        .with_allow_http(true)
        .with_timeout_disabled()
        .with_pool_idle_timeout(IDLE_TIMEOUT)
        .with_user_agent(http::HeaderValue::from_static(USER_AGENT));
    for certificate in object_store::Certificate::from_pem_bundle(&ca_bundle(io, credentials)?)? {
        options = options.with_root_certificate(certificate);
    }
    Ok(options)
}

/// Clones share one pool of connections, which close when the last clone is dropped. There is no time limit on a
/// request, because `Store` keeps time.
#[derive(Clone, Debug)]
pub struct Transport(reqwest::Client);

impl Transport {
    pub fn new(io: &Blocking, credentials: &Credentials) -> Result<Self> {
        let unusable = |error: reqwest::Error| StoreError::Rejected(Cause::Other(describe(&error)));
        let certificates = reqwest::Certificate::from_pem_bundle(&ca_bundle(io, credentials)?).map_err(unusable)?;
        let mut builder = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .tls_certs_merge(certificates)
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .dns_resolver(ShufflingResolver)
            // HTTP/2 would put all requests on one connection, which is slower.
            .http1_only()
            // An object is read as it is stored, whichever features of reqwest another crate turns on.
            .no_gzip()
            .no_brotli()
            .no_zstd()
            .no_deflate();
        if !credentials.uses_environment() {
            builder = builder.no_proxy();
        }
        // This reads the system's certificates.
        io.run(|| builder.build()).map(Self).map_err(unusable)
    }

    pub async fn execute(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let url = head.uri.to_string().parse::<url::Url>().map_err(http_error)?;
        let body = body.collect().await?.to_bytes();
        let is_upload = head.method == Method::PUT && !body.is_empty();
        let mut request = reqwest::Request::new(head.method, url);
        *request.headers_mut() = head.headers;
        *request.body_mut() = Some(if is_upload {
            // Without this, a stream would be sent in chunked encoding, which the stores refuse.
            request.headers_mut().insert(http::header::CONTENT_LENGTH, body.len().into());
            reqwest::Body::wrap_stream(pieces(body, Progress::current()))
        } else {
            body.into()
        });
        // The URL is left out of errors because it may carry a token.
        let failed = |error: reqwest::Error| http_error(error.without_url());
        let response = http::Response::from(self.0.execute(request).await.map_err(failed)?);
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(failed))))
    }
}

/// The kind only steers object_store's retries, which are off.
fn http_error(error: impl Error + Send + Sync + 'static) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, error)
}

/// The connection asks for the next piece when it can take it, which is the sign of progress.
fn pieces(body: Bytes, progress: Progress) -> impl Stream<Item = std::result::Result<Bytes, Infallible>> {
    stream::unfold((body, progress), |(mut rest, progress)| async move {
        if rest.is_empty() {
            return None;
        }
        let piece = rest.split_to(rest.len().min(progress.piece_bytes()));
        progress.advance(piece.len()).await;
        Some((Ok(piece), (rest, progress)))
    })
}

/// Spreads connections over all of a store's addresses.
struct ShufflingResolver;

impl Resolve for ShufflingResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let mut addresses: Vec<SocketAddr> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            fastrand::shuffle(&mut addresses);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
