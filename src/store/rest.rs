//! Signed requests of our own, for what object_store cannot say.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Method};
use md5::Digest;
use object_store::CredentialProvider;
use object_store::aws::AwsAuthorizer;
use object_store::azure::{AzureAuthorizer, AzureCredentialProvider};
use object_store::client::{HttpClient, HttpResponse};
use object_store::gcp::GcpCredentialProvider;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::credentials::AwsCredentials;
use super::error::{Result, StoreError};
use super::http::{document, header};
use super::object::{Head, Metadata, ObjectVersion, Precondition};
use crate::runtime::legacy_blocking;

const QUERY_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
pub const PATH_ESCAPES: &AsciiSet = &QUERY_ESCAPES.remove(b'/');

pub type Headers = Vec<(String, String)>;

pub enum Signer {
    Nobody,
    Aws { credentials: Arc<AwsCredentials>, region: String },
    Google(GcpCredentialProvider),
    Azure { credentials: AzureCredentialProvider, account: String },
}

pub struct Rest {
    pub http: HttpClient,
    pub bucket_url: String,
    pub signer: Signer,
    /// What the names of the headers with user metadata start with.
    pub metadata_prefix: &'static str,
}

pub fn condition(expect: &Precondition) -> Headers {
    match expect {
        Precondition::Anything => vec![],
        Precondition::Nothing => vec![("if-none-match".into(), "*".into())],
        Precondition::Version(version) => vec![("if-match".into(), version.quoted_etag())],
    }
}

/// Some stores give some objects no ETag, and then there is nothing to compare.
pub fn if_unchanged(seen: Option<&Head>) -> Headers {
    match seen {
        Some(head) if !head.version.etag().is_empty() => condition(&Precondition::Version(head.version.clone())),
        _ => vec![],
    }
}

/// The store refuses a body that does not match it.
pub fn content_md5(body: &[u8]) -> (String, String) {
    ("content-md5".into(), BASE64_STANDARD.encode(legacy_blocking(|| md5::Md5::digest(body))))
}

pub fn version_in(headers: &HeaderMap, size: u64) -> ObjectVersion {
    ObjectVersion::new(header(headers, "etag").unwrap_or_default(), size)
}

impl Rest {
    pub fn url(&self, key: &str, query: &[(&str, &str)]) -> String {
        let path = if key.is_empty() { String::new() } else { format!("/{}", utf8_percent_encode(key, PATH_ESCAPES)) };
        let pair = |(index, (name, value)): (usize, &(&str, &str))| {
            format!("{}{name}={}", if index == 0 { '?' } else { '&' }, utf8_percent_encode(value, QUERY_ESCAPES))
        };
        format!("{}{path}{}", self.bucket_url, query.iter().enumerate().map(pair).collect::<String>())
    }

    pub async fn request(
        &self,
        method: Method,
        key: &str,
        query: &[(&str, &str)],
        headers: &[(String, String)],
        body: Bytes,
    ) -> Result<HttpResponse> {
        let mut builder = http::Request::builder().method(&method).uri(self.url(key, query));
        if method == Method::PUT || method == Method::POST {
            builder = builder.header("content-length", body.len());
        }
        if let Signer::Google(credentials) = &self.signer {
            builder = builder.header("authorization", format!("Bearer {}", credentials.get_credential().await?.bearer));
        }
        builder = headers.iter().fold(builder, |builder, (name, value)| builder.header(name, value));
        let mut request = builder.body(body.into()).map_err(|error| StoreError::Rejected(error.to_string()))?;
        match &self.signer {
            Signer::Aws { credentials, region } => {
                AwsAuthorizer::new(&*credentials.get_credential().await?, "s3", region)
                    .try_authorize(&mut request, None)?
            }
            Signer::Azure { credentials, account } => {
                AzureAuthorizer::new(&*credentials.get_credential().await?, account).try_authorize(&mut request)?
            }
            Signer::Google(_) | Signer::Nobody => {}
        }
        Ok(self.http.execute(request).await?)
    }

    pub async fn send(
        &self,
        method: Method,
        key: &str,
        query: &[(&str, &str)],
        headers: &[(String, String)],
        body: Bytes,
    ) -> Result<(HeaderMap, Bytes)> {
        let (head, body) = self.request(method, key, query, headers, body).await?.into_parts();
        Ok((head.headers, document(body).await?))
    }

    pub async fn headers_of(&self, key: &str) -> Result<HeaderMap> {
        Ok(self.send(Method::HEAD, key, &[], &[], Bytes::new()).await?.0)
    }

    /// object_store cannot name a key that ends with a slash.
    pub async fn head_of_marker(&self, key: &str) -> Result<Head> {
        let headers = self.headers_of(key).await?;
        Ok(Head {
            version: version_in(&headers, 0),
            metadata: Metadata::from_pairs(|key| header(&headers, &format!("{}{key}", self.metadata_prefix))),
            version_id: None,
        })
    }

    pub async fn delete(&self, key: &str, condition: &[(String, String)]) -> Result<()> {
        self.send(Method::DELETE, key, &[], condition, Bytes::new()).await.map(drop)
    }

    pub fn metadata_headers(&self, metadata: &Metadata) -> Headers {
        metadata.to_pairs().into_iter().map(|(key, value)| (format!("{}{key}", self.metadata_prefix), value)).collect()
    }

    /// Adds to `ours` the source's user metadata, and its headers that are named: a rename must lose none.
    pub fn inherit(&self, ours: &mut Headers, source: &HeaderMap, named: &[&str]) {
        for name in source.keys().map(|name| name.as_str()) {
            if (name.starts_with(self.metadata_prefix) || named.contains(&name))
                && !ours.iter().any(|(our, _)| our == name)
            {
                ours.extend(header(source, name).map(|value| (name.to_owned(), value.to_owned())));
            }
        }
    }
}
