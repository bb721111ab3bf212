//! The HTTP layer under object_store. It sees each response before object_store does, to keep the
//! store's own error code, to repair an ignored `Range`, and to hand listings over unparsed.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, RANGE};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Limited};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
    ReqwestConnector,
};
use parking_lot::Mutex;
use serde::Deserialize;

use super::checksum::Checksum;
use super::error::{Result, StoreError, describe};
use super::location::Dialect;
use super::transport::Transport;
use crate::paths::printable;

/// Well above a page of 5,000 keys of the greatest length.
const MAX_DOCUMENT_BYTES: usize = 32 << 20;

/// A request extension that receives the response's body. The request itself then fails.
#[derive(Clone, Default)]
pub struct Capture(pub Arc<Mutex<Option<Bytes>>>);

/// A request extension that receives the checksum in the response's headers.
#[derive(Clone, Default)]
pub struct ChecksumSeen(pub Arc<Mutex<Option<Checksum>>>);

#[derive(Clone, Debug)]
pub struct Connector {
    /// object_store sends its requests for tokens this way too.
    store: Option<Authority>,
    dialect: Dialect,
    transport: Transport,
}

impl Connector {
    pub fn new(store_url: &str, dialect: Dialect) -> Result<Self> {
        let store = store_url.parse::<Uri>().ok().and_then(|url| url.into_parts().authority);
        Ok(Self { store, dialect, transport: Transport::new()? })
    }

    /// A client for requests to the store only.
    pub fn store_client(&self) -> HttpClient {
        HttpClient::new(Inspector { connector: self.clone(), token_client: None })
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let token_client = Some(ReqwestConnector::default().connect(options)?);
        Ok(HttpClient::new(Inspector { connector: self.clone(), token_client }))
    }
}

#[derive(Debug)]
struct Inspector {
    connector: Connector,
    /// It has the options that object_store chose for the token service.
    token_client: Option<HttpClient>,
}

#[async_trait]
impl HttpService for Inspector {
    async fn call(&self, mut request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let Connector { store, dialect, transport } = &self.connector;
        let fail = |error: StoreError| HttpError::new(HttpErrorKind::Unknown, error);
        let capture = request.extensions().get::<Capture>().cloned();
        let range = header(request.headers(), RANGE.as_str()).and_then(parse_range);
        let checksum = request.extensions().get::<ChecksumSeen>().cloned();
        let (is_for_store, is_head) = (request.uri().authority() == store.as_ref(), request.method() == Method::HEAD);
        if *dialect == Dialect::Gcs && is_for_store && request.method().is_safe() && capture.is_none() {
            // Or Google would unpack an object that is stored compressed.
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let mut response = match &self.token_client {
            Some(client) if !is_for_store => client.execute(request).await?,
            _ => transport.execute(request).await?,
        };
        drop_unreadable(response.headers_mut());
        checksum.iter().for_each(|seen| *seen.0.lock() = Checksum::offered(response.headers()));
        if !response.status().is_success() {
            let (head, body) = response.into_parts();
            return Err(fail(match head.status.as_u16() {
                // Azure's token service answers so while it is being updated. It says nothing of any object.
                404 | 410 if !is_for_store => {
                    StoreError::Unavailable(format!("{} from the token service", head.status))
                }
                // An answer to HEAD has no body to say ExpiredToken in.
                400 if is_head && *dialect == Dialect::S3 => StoreError::Denied("HTTP 400".into()),
                _ => classify(head.status, &head.headers, &document(body).await.unwrap_or_default()),
            }));
        }
        if let Some(capture) = capture {
            *capture.0.lock() = Some(document(response.into_body()).await.map_err(fail)?);
            return Err(fail(StoreError::Rejected("captured".into())));
        }
        match range {
            Some(range) if response.status() == StatusCode::OK => cut_to_range(response, range).map_err(fail),
            _ => Ok(response),
        }
    }
}

/// object_store fails a whole read for one value that is not ASCII, such as a name to download under.
fn drop_unreadable(headers: &mut HeaderMap) {
    while let Some(name) = headers.iter().find(|(_, value)| value.to_str().is_err()).map(|(name, _)| name.clone()) {
        headers.remove(name);
    }
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Reads a whole response that is not an object's data.
pub async fn document(body: HttpResponseBody) -> Result<Bytes> {
    let collected = Limited::new(body, MAX_DOCUMENT_BYTES).collect().await;
    collected.map(|body| body.to_bytes()).map_err(|error| StoreError::Unavailable(describe(&*error)))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorDocument {
    code: String,
    message: String,
    region: Option<String>,
}

pub fn classify(status: StatusCode, headers: &HeaderMap, body: &[u8]) -> StoreError {
    let error: ErrorDocument = quick_xml::de::from_reader(body).unwrap_or_default();
    let code = header(headers, "x-ms-error-code").unwrap_or(&error.code);
    let region = header(headers, "x-amz-bucket-region").map(str::to_owned).or(error.region);
    let message: String = error.message.chars().take(200).collect();
    let text = printable(format!("HTTP {} {code}: {message}", status.as_u16()).trim_end_matches([':', ' ']));
    match (status.as_u16(), code) {
        (_, "NoSuchBucket" | "ContainerNotFound") => StoreError::NoBucket,
        (_, "InvalidObjectState" | "BlobArchived") => StoreError::Archived,
        (301, _) | (_, "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException" | "InvalidRegion") => {
            StoreError::WrongRegion(region)
        }
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken" | "TokenRefreshRequired") => StoreError::Denied(text),
        (404, _) => StoreError::NotFound,
        (412, _) if code.starts_with("Lease") => StoreError::Rejected(text),
        (412 | 416, _) | (_, "BlobAlreadyExists") => StoreError::Changed,
        (501, _) => StoreError::Unsupported(text),
        (408 | 429 | 500.., _)
        | (_, "RequestTimeout" | "ConditionalRequestConflict" | "OperationAborted" | "IncompleteBody")
        | (_, "BadDigest" | "Md5Mismatch" | "PendingCopyOperation" | "XAmzContentSHA256Mismatch") => {
            StoreError::Unavailable(text)
        }
        _ => StoreError::Rejected(text),
    }
}

/// The first and last byte.
fn parse_range(value: &str) -> Option<(u64, u64)> {
    let (first, last) = value.strip_prefix("bytes=")?.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?))
}

/// HTTP lets a server answer a ranged GET with the whole object.
fn cut_to_range(response: HttpResponse, (first, last): (u64, u64)) -> Result<HttpResponse> {
    let (mut head, body) = response.into_parts();
    if head.headers.contains_key(CONTENT_RANGE) {
        head.status = StatusCode::PARTIAL_CONTENT;
        return Ok(HttpResponse::from_parts(head, body));
    }
    let size: u64 =
        header(&head.headers, CONTENT_LENGTH.as_str()).and_then(|length| length.parse().ok()).ok_or_else(|| {
            StoreError::Rejected(
                "the store gave no length, as some do when they unpack an object that has a Content-Encoding".into(),
            )
        })?;
    if last >= size {
        return Err(StoreError::Changed);
    }
    let range = format!("bytes {first}-{last}/{size}").try_into().expect("digits make a valid header");
    head.status = StatusCode::PARTIAL_CONTENT;
    head.headers.insert(CONTENT_RANGE, range);
    Ok(HttpResponse::from_parts(head, HttpResponseBody::new(Slice { body, skip: first, take: last + 1 - first })))
}

struct Slice {
    body: HttpResponseBody,
    skip: u64,
    take: u64,
}

impl Body for Slice {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, HttpError>>> {
        if self.take == 0 {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        // Skipped bytes still yield an empty frame, so that progress is not taken for a stall.
        Poll::Ready(frame.map(|frame| {
            Ok(frame?.map_data(|data| {
                let skipped = self.skip.min(data.len() as u64);
                let taken = self.take.min(data.len() as u64 - skipped);
                (self.skip, self.take) = (self.skip - skipped, self.take - taken);
                data.slice(skipped as usize..(skipped + taken) as usize)
            }))
        }))
    }
}
