//! S3: object_store, plus signed requests of our own for what it lacks: encoded listings, directory
//! markers, checksums, conditional multipart completion, and conditional copies of any size.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::{Method, StatusCode};
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::HttpResponse;
use serde::Deserialize;

use super::MAX_PARTS;
use super::backend::{ByteStream, Get, Part, ReadBackend, WriteBackend};
use super::checksum::Checksum;
use super::classify::classify;
use super::cloud::{CloudClient, no_retries};
use super::error::{Result, StoreError};
use super::http::{Connector, header};
use super::listing::{parse_s3, parse_xml};
use super::location::Provider;
use super::object::{Head, Metadata, ObjectVersion, Page, PageToken, PartTag, PutOptions, PutTarget, UploadId};
use super::rest::{CONTENT_HEADERS, Headers, RestClient, RestRequest, Signer, encode_key, version_in};
use super::settings::StoreSettings;
use crate::clock::Instant;
use crate::runtime::Pool;

const DEFAULT_REGION: &str = "us-east-1";
/// S3 copies 5 GiB at most in one request. Smaller parts, in parallel, are also faster.
const COPY_PART_BYTES: u64 = 256 << 20;
const PARALLEL_COPY_PARTS: usize = 16;

const ENCRYPTION: &str = "x-amz-server-side-encryption";
const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";
const COPY_SOURCE: &str = "x-amz-copy-source";
const IF_SOURCE_MATCHES: &str = "x-amz-copy-source-if-match";

pub struct S3Backend {
    cloud: CloudClient<AmazonS3>,
    rest: RestClient,
    bucket: String,
    put_options: PutOptions,
}

impl S3Backend {
    /// Finds the credentials, and sends no request to the store.
    pub async fn new(bucket: &str, settings: &StoreSettings) -> Result<Self> {
        let region = settings.region.as_deref().unwrap_or(DEFAULT_REGION);
        let bucket_url = bucket_url(bucket, region, settings.endpoint.as_deref())?;
        let is_anonymous = settings.credentials.is_anonymous();
        let credentials = Arc::new(settings.credentials.aws_provider(region));
        if !is_anonymous {
            credentials.get_credential().await?;
        }
        let connector =
            Pool::Store.run(|io| Connector::new(io, &bucket_url, Provider::S3, &settings.credentials)).await?;
        let http = connector.store_client();

        let put_options = settings.put_options.clone();
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_region(region)
            .with_endpoint(&bucket_url)
            .with_virtual_hosted_style_request(true)
            .with_credentials(credentials.clone())
            .with_skip_signature(is_anonymous)
            .with_retry(no_retries())
            .with_http_connector(connector);
        if let Some(encryption) = put_options.encryption {
            builder = builder.with_config("server_side_encryption".parse::<AmazonS3ConfigKey>()?, encryption.name());
        }
        if let Some(key_id) = &put_options.kms_key_id {
            builder = builder.with_config("sse_kms_key_id".parse::<AmazonS3ConfigKey>()?, key_id);
        }

        let signer =
            if is_anonymous { Signer::Anonymous } else { Signer::Aws { credentials, region: region.to_owned() } };
        Ok(Self {
            cloud: CloudClient::new(builder.build()?, put_options.storage_class.clone()),
            rest: RestClient::new(http, bucket_url, signer, "x-amz-meta-"),
            bucket: bucket.to_owned(),
            put_options,
        })
    }

    /// Reads or inspects the whole of one version. S3 gives a checksum only when asked, and not for a range.
    async fn request_version(&self, method: Method, key: &str, version: &ObjectVersion) -> Result<HttpResponse> {
        let request = self.rest.request(method, key).header("if-match", version.quoted_etag());
        let response = request.header("x-amz-checksum-mode", "ENABLED").send_streaming().await?;
        let length = header(response.headers(), CONTENT_LENGTH.as_str()).and_then(|length| length.parse().ok());
        // Some stores ignore If-Match.
        if version_in(response.headers(), length.unwrap_or(version.size)) != *version {
            return Err(StoreError::Changed);
        }
        Ok(response)
    }

    fn headers_for_new_object(&self, metadata: &Metadata) -> Headers {
        let mut headers = self.rest.metadata_headers(metadata);
        headers.add_if_set(ENCRYPTION, self.put_options.encryption.map(|encryption| encryption.name()));
        headers.add_if_set(KMS_KEY, self.put_options.kms_key_id.as_deref());
        headers.add_if_set("x-amz-storage-class", self.put_options.storage_class.as_deref());
        headers
    }

    /// The source's own headers, with our attributes laid over them: a rename must lose no metadata.
    async fn headers_for_copy(&self, from: &str, metadata: &Metadata) -> Result<Headers> {
        let source = self.rest.headers_of(from).await?;
        let mut headers = self.headers_for_new_object(metadata);
        headers.inherit(&source, |name| self.rest.is_metadata(name) || CONTENT_HEADERS.contains(&name));
        if self.put_options.encryption.is_none() {
            // Without this, a rename would take an object from under its own key to the bucket's default.
            headers.inherit(&source, |name| name == ENCRYPTION || name == KMS_KEY);
        }
        Ok(headers)
    }

    /// The headers that name what to copy. With a version, the copy fails if the source has another.
    fn copy_source(&self, from: &str, version: Option<&ObjectVersion>) -> Headers {
        let mut headers = Headers::default();
        headers.add(COPY_SOURCE, format!("/{}/{}", self.bucket, encode_key(from)));
        if let Some(version) = version {
            headers.add(IF_SOURCE_MATCHES, version.quoted_etag());
        }
        headers
    }

    /// Fills a multipart upload from `from`, and completes it.
    async fn copy_in_parts(
        &self,
        from: &str,
        version: &ObjectVersion,
        target: &PutTarget,
        upload: &UploadId,
    ) -> Result<ObjectVersion> {
        let copy_parts = |source| self.copy_parts(source, version.size, &target.key, upload);
        // R2 takes no condition on a part's source, so the source is also checked afterwards.
        let parts = match copy_parts(self.copy_source(from, Some(version))).await {
            Err(StoreError::Unsupported(_)) => copy_parts(self.copy_source(from, None)).await?,
            outcome => outcome?,
        };
        self.request_version(Method::HEAD, from, version).await?;
        self.complete(target, upload, &parts, version.size).await
    }

    async fn copy_parts(&self, source: Headers, size: u64, key: &str, upload: &UploadId) -> Result<Vec<PartTag>> {
        let part_bytes = COPY_PART_BYTES.max(size.div_ceil(MAX_PARTS));
        let copies = (0..size.div_ceil(part_bytes)).map(|index| {
            let first = index * part_bytes;
            let last = size.min(first + part_bytes) - 1;
            let request = self
                .rest
                .request(Method::PUT, key)
                .query("partNumber", &(index + 1).to_string())
                .query("uploadId", &upload.0)
                .headers(source.clone())
                .header("x-amz-copy-source-range", format!("bytes={first}-{last}"));
            send_for_receipt(request)
        });
        let receipts = stream::iter(copies).buffered(PARALLEL_COPY_PARTS);
        receipts.map_ok(|receipt| PartTag(receipt.e_tag)).try_collect().await
    }

    fn list_request(&self, prefix: &str) -> RestRequest<'_> {
        self.rest
            .request(Method::GET, "")
            .query("delimiter", "/")
            // XML cannot carry every key.
            .query("encoding-type", "url")
            .query("list-type", "2")
            .query("prefix", prefix)
    }
}

#[async_trait]
impl ReadBackend for S3Backend {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let mut request = self.list_request(prefix);
        if let Some(limit) = limit {
            request = request.query("max-keys", &limit.to_string());
        }
        if let Some(token) = token {
            request = request.query("continuation-token", &token.0);
        }
        parse_s3(&request.send().await?.body)
    }

    fn lists_from_any_key(&self) -> bool {
        true
    }

    async fn list_after(&self, prefix: &str, key: &str) -> Result<Page> {
        parse_s3(&self.list_request(prefix).query("start-after", key).send().await?.body)
    }

    async fn head(&self, key: &str) -> Result<Head> {
        if key.ends_with('/') { self.rest.head_of_directory_marker(key).await } else { self.cloud.head(key).await }
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        if !get.wants_checksum || get.version.etag().is_empty() {
            return self.cloud.get(get).await;
        }
        let (head, body) = self.request_version(Method::GET, get.key, get.version).await?.into_parts();
        if !head.headers.contains_key(CONTENT_LENGTH) {
            // It may be the object unpacked, of which the first bytes would pass for all of it.
            return self.cloud.get(get).await;
        }
        Ok((body.bytes_stream().map_err(StoreError::from).boxed(), Checksum::offered(&head.headers)))
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        let response = self.request_version(Method::HEAD, key, version).await?;
        Ok(Checksum::offered(response.headers()))
    }

    async fn renew_credentials(&self, since: Instant) -> bool {
        match self.rest.signer() {
            Signer::Aws { credentials, .. } => credentials.renew(since).await,
            _ => false,
        }
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for S3Backend {
    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        if !target.key.ends_with('/') {
            return self.cloud.put(target, body).await;
        }
        let headers = self.headers_for_new_object(&target.metadata);
        let response = self.rest.request(Method::PUT, &target.key).headers(headers).body(body).send().await?;
        Ok(version_in(&response.headers, 0))
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        self.cloud.begin_upload(target).await
    }

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        self.cloud.put_part(key, upload, part).await
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        let mut headers = Headers::default();
        headers.add_precondition(&to.expect);
        let request = self.rest.request(Method::POST, &to.key).query("uploadId", &upload.0);
        match send_for_receipt(request.headers(headers).body(list_of_parts(parts))).await {
            Ok(receipt) => Ok(ObjectVersion::new(&receipt.e_tag, size)),
            // This upload can then never be completed.
            Err(error) if error.has_code("ConditionalRequestConflict") => Err(StoreError::Changed),
            Err(error) => Err(error),
        }
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        self.cloud.abort(key, upload).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        // Many stores ignore a condition on a copy's destination, so it is checked apart.
        let (headers, ()) =
            tokio::try_join!(self.headers_for_copy(from, &target.metadata), self.check_precondition(target))?;
        if version.size <= COPY_PART_BYTES {
            let request = self
                .rest
                .request(Method::PUT, &target.key)
                .headers(headers)
                .headers(self.copy_source(from, Some(version)))
                .header("x-amz-metadata-directive", "REPLACE");
            let receipt = send_for_receipt(request).await?;
            return Ok(ObjectVersion::new(&receipt.e_tag, version.size));
        }
        let begin = self.rest.request(Method::POST, &target.key).query("uploads", "").headers(headers);
        let upload = UploadId(send_for_receipt(begin).await?.upload_id);
        let outcome = self.copy_in_parts(from, version, target, &upload).await;
        if outcome.is_err() {
            // The copy's own error is the one to report.
            let _ = self.abort(&target.key, &upload).await;
        }
        outcome
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        self.rest.delete(key, Headers::if_unchanged(seen)).await
    }
}

fn bucket_url(bucket: &str, region: &str, endpoint: Option<&str>) -> Result<String> {
    if region.is_empty() || !region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_') {
        return Err(StoreError::WrongRegion(None));
    }
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    // A dot would break the wildcard certificate, and the other characters cannot be in a host name.
    let fits_in_host_name = bucket.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    Ok(match endpoint {
        Some(endpoint) => format!("{endpoint}/{bucket}"),
        None if fits_in_host_name => format!("https://{bucket}.s3.{region}.{domain}"),
        None => format!("https://s3.{region}.{domain}/{bucket}"),
    })
}

fn list_of_parts(parts: &[PartTag]) -> Bytes {
    let mut body = String::from("<CompleteMultipartUpload>");
    for (number, tag) in (1..).zip(parts) {
        let tag = quick_xml::escape::partial_escape(&tag.0);
        body += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>");
    }
    body += "</CompleteMultipartUpload>";
    body.into()
}

/// The body of the answer to a copy, or to the start or the end of a multipart upload.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Receipt {
    e_tag: String,
    upload_id: String,
    /// It is set if the body is an error.
    code: String,
}

/// For requests that can take long: they answer 200 at once, and may then put an error in the body.
async fn send_for_receipt(request: RestRequest<'_>) -> Result<Receipt> {
    let response = request.send().await?;
    let body = response.body.trim_ascii_start();
    let receipt: Receipt = parse_xml(body).unwrap_or_default();
    let has_result = !receipt.e_tag.is_empty() || !receipt.upload_id.is_empty();
    let status = match receipt.code.as_str() {
        "" if has_result => return Ok(receipt),
        "PreconditionFailed" => StatusCode::PRECONDITION_FAILED,
        "NoSuchUpload" | "NoSuchKey" => StatusCode::NOT_FOUND,
        "AccessDenied" => StatusCode::FORBIDDEN,
        "InvalidPart" | "EntityTooSmall" => StatusCode::BAD_REQUEST,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    Err(classify(status, &response.headers, body))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_goes_into_the_host_name_only_if_the_certificate_covers_it() {
        let url = |bucket, region| bucket_url(bucket, region, None);
        assert_eq!(url("data", "eu-west-1").unwrap(), "https://data.s3.eu-west-1.amazonaws.com");
        assert_eq!(url("my.data", "cn-north-1").unwrap(), "https://s3.cn-north-1.amazonaws.com.cn/my.data");
        assert_eq!(url("data", "example.org/"), Err(StoreError::WrongRegion(None)));
    }
}
