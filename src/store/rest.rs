//! Signed requests of our own, for what object_store cannot say.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Method};
use md5::Digest;
use object_store::CredentialProvider;
use object_store::aws::AwsAuthorizer;
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider};
use object_store::client::{HttpClient, HttpRequest, HttpResponse};
use object_store::gcp::GcpCredentialProvider;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

use super::credentials::AwsCredentials;
use super::error::{Cause, Result, StoreError};
use super::http::{header, read_document};
use super::object::{Head, Metadata, ObjectVersion, Precondition};
use crate::clock::Timestamp;
use crate::runtime::Pool;

const QUERY_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const PATH_ESCAPES: &AsciiSet = &QUERY_ESCAPES.remove(b'/');

/// Headers that describe an object's content, and so follow it through a copy.
pub const CONTENT_HEADERS: [&str; 6] = [
    "content-type",
    "content-encoding",
    "content-language",
    "content-disposition",
    "cache-control",
    "x-amz-storage-class",
];

/// The names and values of a request's headers. Names are in lower case. A value that cannot be sent fails the
/// request, where `HeaderMap` would need a check at each addition.
#[derive(Clone, Default)]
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

    pub fn add_precondition(&mut self, precondition: &Precondition) {
        match precondition {
            Precondition::Anything => {}
            Precondition::Nothing => self.add("if-none-match", "*"),
            Precondition::Version(version) => self.add("if-match", version.quoted_etag()),
        }
    }

    /// Some stores give some objects no ETag, and then there is nothing to compare.
    pub fn if_unchanged(seen: Option<&Head>) -> Self {
        let mut headers = Self::default();
        if let Some(head) = seen
            && !head.version.etag().is_empty()
        {
            headers.add("if-match", head.version.quoted_etag());
        }
        headers
    }

    /// Adds those of the source's headers that `is_wanted` names and that are not set here.
    pub fn inherit(&mut self, source: &HeaderMap, is_wanted: impl Fn(&str) -> bool) {
        for name in source.keys() {
            let name = name.as_str();
            if is_wanted(name) && !self.0.iter().any(|(own_name, _)| own_name == name) {
                self.add_if_set(name, header(source, name));
            }
        }
    }
}

pub enum Signer {
    Anonymous,
    Aws { credentials: Arc<AwsCredentials>, region: String },
    Google(GcpCredentialProvider),
    Azure { credentials: AzureCredentialProvider, account: String },
}

impl Signer {
    async fn sign(&self, request: &mut HttpRequest) -> Result<()> {
        match self {
            Self::Anonymous => {}
            Self::Aws { credentials, region } => {
                let credential = credentials.get_credential().await?;
                AwsAuthorizer::new(&credential, "s3", region).try_authorize(request, None)?;
            }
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

fn unsendable(error: impl Into<http::Error>) -> StoreError {
    StoreError::Rejected(Cause::Other(error.into().to_string()))
}

/// Sends signed requests to one bucket.
pub struct RestClient {
    http: HttpClient,
    bucket_url: String,
    signer: Signer,
    /// What the names of the headers with user metadata start with.
    metadata_prefix: &'static str,
}

impl RestClient {
    pub fn new(http: HttpClient, bucket_url: String, signer: Signer, metadata_prefix: &'static str) -> Self {
        Self { http, bucket_url, signer, metadata_prefix }
    }

    pub fn signer(&self) -> &Signer {
        &self.signer
    }

    /// The empty key stands for the bucket itself.
    pub fn request(&self, method: Method, key: &str) -> RestRequest<'_> {
        RestRequest { client: self, method, url: self.url(key), headers: Headers::default(), body: Bytes::new() }
    }

    pub fn url(&self, key: &str) -> RequestUrl {
        let text =
            if key.is_empty() { self.bucket_url.clone() } else { format!("{}/{}", self.bucket_url, encode_key(key)) };
        RequestUrl { text, has_query: false }
    }

    pub async fn headers_of(&self, key: &str) -> Result<HeaderMap> {
        Ok(self.request(Method::HEAD, key).send().await?.headers)
    }

    /// object_store cannot name a key that ends with a slash.
    pub async fn head_of_directory_marker(&self, key: &str) -> Result<Head> {
        let headers = self.headers_of(key).await?;
        Ok(Head {
            version: version_in(&headers, 0),
            modified: Timestamp::default(),
            metadata: Metadata::from_pairs(|key| header(&headers, &format!("{}{key}", self.metadata_prefix))),
            version_id: None,
        })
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
        let mut builder = http::Request::builder().method(&self.method).uri(self.url.into_string());
        if self.method == Method::PUT || self.method == Method::POST {
            builder = builder.header("content-length", self.body.len());
        }
        for (name, value) in self.headers.0 {
            builder = builder.header(name, value);
        }
        let mut request = builder.body(self.body.into()).map_err(unsendable)?;
        self.client.signer.sign(&mut request).await?;
        Ok(self.client.http.execute(request).await?)
    }

    pub async fn send(self) -> Result<RestResponse> {
        let (head, body) = self.send_streaming().await?.into_parts();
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
