//! The connections to a store. object_store's own client cannot tell how far a request's body has
//! come, so requests to the store go through this one, which is set up alike.

use std::convert::Infallible;
use std::error::Error;

use bytes::Bytes;
use futures_util::{Stream, stream};
use http::{HeaderMap, Method};
use http_body_util::BodyExt;
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody};
use url::Url;

use super::Progress;
use super::client::http_client;
use super::credentials::Credentials;
use super::error::Result;
use super::http::header;
use crate::runtime::Blocking;

const MOST_REDIRECTS: u32 = 5;
const CREDENTIAL_HEADERS: [&str; 4] =
    ["authorization", "x-ms-encryption-key", "x-amz-security-token", "x-amz-s3session-token"];

/// Clones share one pool of connections, which close when the last clone is dropped. There is no time limit on a
/// request, because `Store` keeps time.
#[derive(Clone, Debug)]
pub struct Transport(reqwest::Client);

impl Transport {
    pub fn new(io: &Blocking, credentials: &Credentials) -> Result<Self> {
        http_client(io, credentials).map(Self)
    }

    pub async fn execute(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let mut url = head.uri.to_string().parse::<Url>().map_err(http_error)?;
        let mut headers = head.headers;
        let body = body.collect().await?.to_bytes();
        let mut redirects = 0;
        loop {
            let response = self.send(head.method.clone(), url.clone(), headers.clone(), body.clone()).await?;
            let may_follow = head.method.is_safe() && redirects < MOST_REDIRECTS;
            let Some(next) = temporary_location(&url, &response).filter(|_| may_follow) else { return Ok(response) };
            if next.origin() != url.origin() {
                for name in CREDENTIAL_HEADERS {
                    headers.remove(name);
                }
            }
            url = next;
            redirects += 1;
        }
    }

    async fn send(
        &self,
        method: Method,
        url: Url,
        headers: HeaderMap,
        body: Bytes,
    ) -> std::result::Result<HttpResponse, HttpError> {
        let is_upload = method == Method::PUT && !body.is_empty();
        let mut request = reqwest::Request::new(method, url);
        *request.headers_mut() = headers;
        *request.body_mut() = Some(if is_upload {
            // Without this, a stream would be sent in chunked encoding, which the stores refuse.
            request.headers_mut().insert(http::header::CONTENT_LENGTH, body.len().into());
            reqwest::Body::wrap_stream(pieces(body, Progress::current()))
        } else {
            body.into()
        });
        let response = http::Response::from(self.0.execute(request).await.map_err(failure)?);
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(failure))))
    }
}

/// Where a gateway sends a client for the data itself. A redirect that is permanent or names a region is about the
/// whole bucket, and is left to `connect`.
fn temporary_location(url: &Url, response: &HttpResponse) -> Option<Url> {
    let is_temporary = matches!(response.status().as_u16(), 302 | 303 | 307);
    if !is_temporary || response.headers().contains_key("x-amz-bucket-region") {
        return None;
    }
    let next = url.join(header(response.headers(), "location")?).ok()?;
    (next.scheme() == url.scheme() || next.scheme() == "https").then_some(next)
}

/// The URL is left out because it may carry a token.
fn failure(error: reqwest::Error) -> HttpError {
    let is_refusal = error.is_connect() && !error.is_timeout();
    HttpError::new(if is_refusal { HttpErrorKind::Connect } else { HttpErrorKind::Unknown }, error.without_url())
}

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
