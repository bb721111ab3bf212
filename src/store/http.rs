//! The HTTP layer under object_store. It sees each response before object_store does, to keep the
//! store's own error code, to repair an ignored `Range`, and to hand listings over unparsed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use http::header::ACCEPT_ENCODING;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};

use super::checksum::Checksum;
use super::classify::classify;
use super::client::certificate_problem;
use super::credentials::Credentials;
use super::error::{Cause, Result, StoreError};
use super::location::Provider;
use super::range::RequestedRange;
use super::transport::Transport;
use crate::causes::describe;
use crate::runtime::Blocking;
use crate::sync::Mutex;

/// Well above a page of 5,000 keys of the greatest length.
const MAX_DOCUMENT_BYTES: usize = 32 << 20;

/// A request extension through which this layer hands a value to the request's sender, past object_store.
///
/// A request with a `Capture<Bytes>` receives the response's body, and then fails so that object_store does not parse
/// it. One with a `Capture<Checksum>` receives the checksum in the response's headers.
#[derive(Clone)]
pub struct Capture<T>(Arc<Mutex<Option<T>>>);

impl<T> Capture<T> {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(None)))
    }

    fn set(&self, value: Option<T>) {
        *self.0.lock() = value;
    }

    pub fn take(&self) -> Option<T> {
        self.0.lock().take()
    }
}

/// A request extension that says that object_store will not see the response.
#[derive(Clone)]
pub struct OwnRequest;

/// Makes the HTTP clients of one store. They share one pool of connections to it.
#[derive(Clone, Debug)]
pub struct Connector {
    /// Headers that are meant for the store go to no other host.
    store: Option<Authority>,
    provider: Provider,
    transport: Transport,
    /// The Google project that pays for the requests, if the bucket's owner does not.
    billing_project: Option<HeaderValue>,
    has_been_answered: Arc<AtomicBool>,
}

impl Connector {
    pub fn new(io: &Blocking, store_url: &str, provider: Provider, credentials: &Credentials) -> Result<Self> {
        Ok(Self {
            store: store_url.parse::<Uri>().ok().and_then(|url| url.into_parts().authority),
            provider,
            transport: Transport::new(io, credentials)?,
            billing_project: None,
            has_been_answered: Arc::default(),
        })
    }

    pub fn with_billing_project(self, billing_project: Option<HeaderValue>) -> Self {
        Self { billing_project, ..self }
    }

    /// A client for requests to the store only.
    pub fn store_client(&self) -> HttpClient {
        HttpClient::new(Inspector { connector: self.clone() })
    }

    /// A certificate that is refused from the start is a wrong setting, which no retry mends. One that is refused
    /// later is an outage like any other.
    async fn send(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let outcome = self.transport.execute(request).await;
        if outcome.is_ok() {
            self.has_been_answered.store(true, Relaxed);
        }
        outcome.map_err(|error| match certificate_problem(&error) {
            Some(problem) if !self.has_been_answered.load(Relaxed) => {
                StoreError::Rejected(Cause::Transport(problem)).into_http_error()
            }
            _ => error,
        })
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.store_client())
    }
}

/// For a client of object_store's that is built only to sign something.
#[derive(Debug)]
pub struct NoRequests;

impl HttpConnector for NoRequests {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Self))
    }
}

#[async_trait]
impl HttpService for NoRequests {
    async fn call(&self, _: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        Err(StoreError::Unsupported("this client sends no requests".into()).into_http_error())
    }
}

#[derive(Debug)]
struct Inspector {
    connector: Connector,
}

#[async_trait]
impl HttpService for Inspector {
    async fn call(&self, mut request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let Connector { store, provider, billing_project, .. } = &self.connector;
        let body_capture = request.extensions().get::<Capture<Bytes>>().cloned();
        let checksum_capture = request.extensions().get::<Capture<Checksum>>().cloned();
        let is_own_request = request.extensions().get::<OwnRequest>().is_some();
        let range = RequestedRange::of(request.headers());
        let is_for_store = request.uri().authority() == store.as_ref();
        if *provider == Provider::Gcs && is_for_store && request.method().is_safe() && body_capture.is_none() {
            // Without this, Google would unpack an object that is stored compressed.
            request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        if let Some(project) = billing_project
            && is_for_store
        {
            request.headers_mut().insert("x-goog-user-project", project.clone());
        }

        let mut response = self.connector.send(request).await?;
        // Our own requests send such values back as labels, which the signer for Azure cannot take.
        if !is_own_request || *provider == Provider::Azure {
            remove_unreadable(response.headers_mut());
        }

        let status = response.status();
        if !status.is_success() {
            let (head, body) = response.into_parts();
            let error = classify(status, &head.headers, &read_document(body).await.unwrap_or_default());
            return Err(error.into_http_error());
        }
        if let Some(capture) = checksum_capture {
            capture.set(Checksum::offered(response.headers()));
        }
        if let Some(capture) = body_capture {
            let body = read_document(response.into_body()).await.map_err(StoreError::into_http_error)?;
            capture.set(Some(body));
            return Err(StoreError::Rejected("captured".into()).into_http_error());
        }
        match range {
            Some(range) if status == StatusCode::OK => range.cut(response).map_err(StoreError::into_http_error),
            _ => Ok(response),
        }
    }
}

/// object_store fails a whole read for one value that is not ASCII, such as a name to download under.
fn remove_unreadable(headers: &mut HeaderMap) {
    let unreadable = headers.iter().filter(|(_, value)| value.to_str().is_err());
    let names: Vec<HeaderName> = unreadable.map(|(name, _)| name.clone()).collect();
    for name in names {
        headers.remove(name);
    }
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Reads a whole response that is not an object's data.
pub async fn read_document(body: HttpResponseBody) -> Result<Bytes> {
    match Limited::new(body, MAX_DOCUMENT_BYTES).collect().await {
        Ok(collected) => Ok(collected.to_bytes()),
        Err(error) => Err(StoreError::Unavailable(Cause::Transport(describe(&*error)))),
    }
}
