//! Signed requests of our own, for what object_store cannot say.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use chrono::DateTime;
use http::{HeaderMap, Method};
use md5::Digest;
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider};
use object_store::client::{HttpClient, HttpRequest, HttpResponse};
use object_store::gcp::GcpCredentialProvider;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

use super::checksum::Checksum;
use super::error::{Cause, ProtocolError, Result, StoreError};
use super::http::{OwnRequest, header, read_document};
use super::object::{Head, Metadata, ObjectVersion, Precondition};
use crate::clock::Timestamp;
use crate::runtime::Pool;

const QUERY_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH_ESCAPES: &AsciiSet = &QUERY_ESCAPES.remove(b'/');

/// The names and values of a request's headers. Names are in lower case. A value that cannot be sent fails the
/// request, where `HeaderMap` would need a check at each addition.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    pub fn add(&mut self, name: &str, value: impl Into<String>) {
        self.0.push((name.to_owned(), value.into()));
    }

    pub fn add_if_set(&mut self, name: &str, value: Option<&str>) {
        if let Some(value) = value {
            self.add(name, value);
        }
    }

    pub fn add_if_missing(&mut self, name: &str, value: &str) {
        if self.get(name).is_none() {
            self.add(name, value);
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|(own_name, _)| *own_name == name).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn retain(&mut self, is_kept: impl Fn(&str, &str) -> bool) {
        self.0.retain(|(name, value)| is_kept(name, value));
    }

    pub fn add_precondition(&mut self, precondition: &Precondition) {
        match precondition {
            Precondition::Anything => {}
            Precondition::Nothing => self.add("if-none-match", "*"),
            Precondition::Version(version) => self.add("if-match", version.quoted_etag()),
        }
    }

    /// Adds those of the source's headers that `is_wanted` names and that are not set here.
    pub fn inherit(&mut self, source: &HeaderMap, is_wanted: impl Fn(&str) -> bool) {
        for (name, value) in source.iter().filter(|(name, _)| is_wanted(name.as_str())) {
            if let Ok(value) = std::str::from_utf8(value.as_bytes()) {
                self.add_if_missing(name.as_str(), value);
            }
        }
    }
}

pub enum Signer {
    /// Requests go as they are: unsigned, or to an HTTP client that signs them.
    Anonymous,
    Google(GcpCredentialProvider),
    Azure {
        credentials: AzureCredentialProvider,
        account: String,
    },
}

impl Signer {
    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        match self {
            Self::Anonymous => {}
            Self::Google(credentials) => {
                let credential = credentials.get_credential().await?;
                let value = format!("Bearer {}", credential.bearer).try_into().map_err(unsendable)?;
                request.headers_mut().insert(http::header::AUTHORIZATION, value);
            }
            Self::Azure { credentials, account } => {
                let credential = credentials.get_credential().await?;
                AzureAuthorizer::new(&credential, account).try_authorize(request)?;
            }
        }
        Ok(())
    }
}

pub fn unsendable(error: impl Into<http::Error>) -> StoreError {
    StoreError::Rejected(Cause::Other(error.into().to_string()))
}

/// Sends signed requests to one bucket.
pub struct RestClient {
    http: HttpClient,
    bucket_url: String,
    signer: Signer,
    /// What the names of the headers with user metadata start with.
    metadata_prefix: &'static str,
    pub on_every_request: Headers,
    /// Only for objects, and not for the bucket.
    pub on_heads_and_puts: Headers,
}

impl RestClient {
    pub fn new(http: HttpClient, bucket_url: String, signer: Signer, metadata_prefix: &'static str) -> Self {
        Self {
            http,
            bucket_url,
            signer,
            metadata_prefix,
            on_every_request: Headers::default(),
            on_heads_and_puts: Headers::default(),
        }
    }

    pub fn signer(&self) -> &Signer {
        &self.signer
    }

    /// The empty key stands for the bucket itself.
    pub fn request(&self, method: Method, key: &str) -> RestRequest<'_> {
        let mut headers = self.on_every_request.clone();
        if !key.is_empty() && (method == Method::HEAD || method == Method::PUT) {
            headers.0.extend(self.on_heads_and_puts.0.clone());
        }
        RestRequest { client: self, method, url: self.url(key), headers, body: Bytes::new() }
    }

    pub fn url(&self, key: &str) -> RequestUrl {
        let text =
            if key.is_empty() { self.bucket_url.clone() } else { format!("{}/{}", self.bucket_url, encode_key(key)) };
        RequestUrl { text, has_query: false }
    }

    pub async fn headers_of(&self, key: &str) -> Result<HeaderMap> {
        Ok(self.request(Method::HEAD, key).send().await?.headers)
    }

    /// From the answer to a HEAD. object_store's own cannot name a key that ends with a slash, and fails for an object
    /// that Google keeps compressed, whose length is in a header of Google's.
    pub fn head_from(&self, key: &str, headers: &HeaderMap) -> Result<Head> {
        let first_of = |names: &[&str]| names.iter().find_map(|name| header(headers, name));
        let size = first_of(&["x-goog-stored-content-length", "content-length"]).and_then(|size| size.parse().ok());
        let modified = header(headers, "last-modified").and_then(|time| DateTime::parse_from_rfc2822(time).ok());
        let size = if key.ends_with('/') { Some(0) } else { size };
        Ok(Head {
            version: version_in(headers, size.ok_or(StoreError::Rejected(ProtocolError::NoLength.into()))?),
            modified: Timestamp::from_parts(modified.map_or(0, |time| time.timestamp()), 0),
            metadata: Metadata::from_pairs(|name| header(headers, &format!("{}{name}", self.metadata_prefix))),
            version_id: first_of(&["x-amz-version-id", "x-goog-generation", "x-ms-version-id"]).map(str::to_owned),
        })
    }

    /// The checksum that the store keeps of the whole of one version.
    pub async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        let headers = self.headers_of(key).await?;
        if self.head_from(key, &headers)?.version == *version {
            Ok(Checksum::offered(&headers))
        } else {
            Err(StoreError::Changed)
        }
    }

    pub async fn delete(&self, key: &str, precondition: Headers) -> Result<()> {
        self.request(Method::DELETE, key).headers(precondition).send().await?;
        Ok(())
    }

    pub fn metadata_headers(&self, metadata: &Metadata) -> Headers {
        let mut headers = Headers::default();
        for (key, value) in metadata.to_pairs() {
            headers.add(&format!("{}{key}", self.metadata_prefix), value);
        }
        headers
    }

    /// Whether a header holds user metadata, which a rename must not lose.
    pub fn is_metadata(&self, header_name: &str) -> bool {
        header_name.starts_with(self.metadata_prefix)
    }
}

#[derive(Clone)]
pub struct RequestUrl {
    text: String,
    has_query: bool,
}

impl RequestUrl {
    pub fn add_query(&mut self, name: &str, value: &str) {
        let separator = if self.has_query { '&' } else { '?' };
        self.text += &format!("{separator}{name}={}", utf8_percent_encode(value, QUERY_ESCAPES));
        self.has_query = true;
    }

    pub fn into_string(self) -> String {
        self.text
    }
}

#[must_use]
#[derive(Clone)]
pub struct RestRequest<'a> {
    client: &'a RestClient,
    method: Method,
    url: RequestUrl,
    headers: Headers,
    body: Bytes,
}

/// A successful response, read to its end.
pub struct RestResponse {
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl RestRequest<'_> {
    pub fn query(mut self, name: &str, value: &str) -> Self {
        self.url.add_query(name, value);
        self
    }

    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.add(name, value);
        self
    }

    pub fn headers(mut self, headers: Headers) -> Self {
        self.headers.0.extend(headers.0);
        self
    }

    pub fn body(self, body: Bytes) -> Self {
        Self { body, ..self }
    }

    /// The store refuses a body that does not match its MD5. Hashing a part takes too long for a task's own thread.
    pub async fn body_with_md5(self, body: Bytes) -> Self {
        let digest = Pool::Store.run(|io| io.run(|| md5::Md5::digest(&body))).await;
        self.header("content-md5", BASE64_STANDARD.encode(digest)).body(body)
    }

    /// Returns once the response's headers have arrived.
    pub async fn send_streaming(self) -> Result<HttpResponse> {
        let mut builder =
            http::Request::builder().method(&self.method).uri(self.url.into_string()).extension(OwnRequest);
        if self.method == Method::PUT || self.method == Method::POST {
            builder = builder.header("content-length", self.body.len());
        }
        for (name, value) in self.headers.0 {
            builder = builder.header(name, value.into_bytes());
        }
        let mut request = builder.body(self.body.into()).map_err(unsendable)?;
        self.client.signer.sign(&mut request).await?;
        Ok(self.client.http.execute(request).await?)
    }

    /// An object may have got a label that is not ASCII in another way than through this protocol, and a store may
    /// refuse it here. The write then goes without it, since it could otherwise never be made.
    pub async fn send(mut self) -> Result<RestResponse> {
        let response = if self.headers.iter().all(|(_, value)| value.is_ascii()) {
            self.send_streaming().await?
        } else {
            match self.clone().send_streaming().await {
                Err(error) if error.has_code("InvalidArgument") => {
                    self.headers.retain(|_, value| value.is_ascii());
                    let response = self.send_streaming().await?;
                    tracing::warn!(%error, "an object has lost a label that is not ASCII, which the store refused");
                    response
                }
                outcome => outcome?,
            }
        };
        let (head, body) = response.into_parts();
        Ok(RestResponse { headers: head.headers, body: read_document(body).await? })
    }
}

/// A key as it is written in a URL.
pub fn encode_key(key: &str) -> PercentEncode<'_> {
    utf8_percent_encode(key, PATH_ESCAPES)
}

pub fn version_in(headers: &HeaderMap, size: u64) -> ObjectVersion {
    ObjectVersion::new(header(headers, "etag").unwrap_or_default(), size)
}
