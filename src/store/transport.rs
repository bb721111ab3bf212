//! The connections to a store. object_store's own client cannot tell how far a request's body has
//! come, so requests to the store go through this one, which is set up alike.

use std::convert::Infallible;
use std::error::Error;

use bytes::Bytes;
use futures_util::{Stream, stream};
use http::Method;
use http_body_util::BodyExt;
use object_store::client::{HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody};

use super::Progress;
use super::client::http_client;
use super::credentials::Credentials;
use super::error::Result;
use crate::runtime::Blocking;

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
