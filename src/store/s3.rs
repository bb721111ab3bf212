//! S3: object_store, plus signed requests of our own for what it lacks: encoded listings, folder
//! markers, checksums, conditional multipart completion, and conditional copies of any size.

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::{Method, StatusCode};
use object_store::aws::AmazonS3;
use object_store::client::HttpResponse;
use percent_encoding::utf8_percent_encode;
use serde::Deserialize;

use super::backend::{Backend, ByteStream, Get, Part};
use super::checksum::Checksum;
use super::cloud::Cloud;
use super::error::{Result, StoreError};
use super::http::{classify, header};
use super::listing::{parse_s3, parse_xml};
use super::object::{Head, Metadata, ObjectVersion, Page, PageToken, PartTag, PutOptions, PutTarget, UploadId};
use super::rest::{Headers, PATH_ESCAPES, Rest, Signer, condition, if_unchanged, version_in};
use crate::clock::Instant;

/// S3 copies 5 GiB at most in one request. Smaller parts, in parallel, are also faster.
const COPY_PART_BYTES: u64 = 256 << 20;
const PARALLEL_COPY_PARTS: usize = 16;
/// Headers that describe an object's content, and so follow it through a copy.
pub const CONTENT_HEADERS: [&str; 6] = [
    "content-type",
    "content-encoding",
    "content-language",
    "content-disposition",
    "cache-control",
    "x-amz-storage-class",
];

const ENCRYPTION: &str = "x-amz-server-side-encryption";
const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";

pub struct S3 {
    pub cloud: Cloud<AmazonS3>,
    pub rest: Rest,
    pub bucket: String,
    pub put_options: PutOptions,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Receipt {
    e_tag: String,
    upload_id: String,
    code: String,
}

impl S3 {
    /// S3 gives a checksum only when asked, and not for a range.
    async fn request_with_checksum(&self, method: Method, key: &str, version: &ObjectVersion) -> Result<HttpResponse> {
        let headers = [("if-match".into(), version.quoted_etag()), ("x-amz-checksum-mode".into(), "ENABLED".into())];
        let response = self.rest.request(method, key, &[], &headers, Bytes::new()).await?;
        let value_of = |name| header(response.headers(), name).unwrap_or_default();
        let found = ObjectVersion::new(value_of("etag"), value_of("content-length").parse().unwrap_or(version.size));
        if found == *version { Ok(response) } else { Err(StoreError::Changed) }
    }

    fn headers_for_new_object(&self, metadata: &Metadata) -> Headers {
        let PutOptions { kms_key_id, storage_class, .. } = self.put_options.clone();
        let put_options = [
            (ENCRYPTION, self.put_options.encryption_name()),
            (KMS_KEY, kms_key_id),
            ("x-amz-storage-class", storage_class),
        ];
        let put_options = put_options.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
        self.rest.metadata_headers(metadata).into_iter().chain(put_options).collect()
    }

    /// For requests that can take long: they answer 200 at once, and may then put an error in the body.
    async fn send_for_receipt(
        &self,
        method: Method,
        key: &str,
        query: &[(&str, &str)],
        headers: &[(String, String)],
        body: Bytes,
    ) -> Result<Receipt> {
        let (headers, body) = self.rest.send(method, key, query, headers, body).await?;
        let receipt: Receipt = parse_xml(body.trim_ascii_start()).unwrap_or_default();
        let status = match receipt.code.as_str() {
            "" if !(receipt.e_tag.is_empty() && receipt.upload_id.is_empty()) => return Ok(receipt),
            "PreconditionFailed" => StatusCode::PRECONDITION_FAILED,
            "NoSuchUpload" | "NoSuchKey" => StatusCode::NOT_FOUND,
            "AccessDenied" => StatusCode::FORBIDDEN,
            "InvalidPart" | "EntityTooSmall" => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Err(classify(status, &headers, body.trim_ascii_start()))
    }

    /// The source's own headers, with our attributes laid over them: a rename must lose no metadata.
    async fn headers_for_copy(&self, from: &str, metadata: &Metadata) -> Result<Headers> {
        let (existing, mut headers) = (self.rest.headers_of(from).await?, self.headers_for_new_object(metadata));
        self.rest.inherit(&mut headers, &existing, &CONTENT_HEADERS);
        if self.put_options.encryption.is_none() {
            // Or a rename would take an object from under its own key to the bucket's default.
            self.rest.inherit(&mut headers, &existing, &[ENCRYPTION, KMS_KEY]);
        }
        Ok(headers)
    }

    async fn copy_parts(
        &self,
        source: &[(String, String)],
        size: u64,
        to: &PutTarget,
        upload: &UploadId,
    ) -> Result<Vec<PartTag>> {
        let part_bytes = COPY_PART_BYTES.max(size.div_ceil(super::MAX_PARTS));
        let copies = (0..size.div_ceil(part_bytes)).map(|index| async move {
            let (first, number) = (index * part_bytes, (index + 1).to_string());
            let mut headers = source.to_vec();
            headers.push((
                "x-amz-copy-source-range".into(),
                format!("bytes={first}-{}", size.min(first + part_bytes) - 1),
            ));
            let query = [("partNumber", number.as_str()), ("uploadId", &upload.0)];
            let receipt = self.send_for_receipt(Method::PUT, &to.key, &query, &headers, Bytes::new()).await?;
            Ok::<_, StoreError>(PartTag(receipt.e_tag))
        });
        stream::iter(copies).buffered(PARALLEL_COPY_PARTS).try_collect().await
    }
}

#[async_trait]
impl Backend for S3 {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let limit = limit.map(|limit| limit.to_string());
        // XML cannot carry every key, hence the encoding.
        let mut query = vec![("delimiter", "/"), ("encoding-type", "url"), ("list-type", "2"), ("prefix", prefix)];
        query.extend(limit.as_deref().map(|limit| ("max-keys", limit)));
        query.extend(token.map(|token| ("continuation-token", token.0.as_str())));
        parse_s3(&self.rest.send(Method::GET, "", &query, &[], Bytes::new()).await?.1)
    }

    async fn head(&self, key: &str) -> Result<Head> {
        if key.ends_with('/') { self.rest.head_of_marker(key).await } else { self.cloud.head(key).await }
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        if !get.wants_checksum || get.version.etag().is_empty() {
            return self.cloud.get(get).await;
        }
        let (head, body) = self.request_with_checksum(Method::GET, get.key, get.version).await?.into_parts();
        if !head.headers.contains_key(CONTENT_LENGTH) {
            // It may be the object unpacked, of which the first bytes would pass for all of it.
            return self.cloud.get(get).await;
        }
        Ok((body.bytes_stream().map_err(StoreError::from).boxed(), Checksum::offered(&head.headers)))
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        Ok(Checksum::offered(self.request_with_checksum(Method::HEAD, key, version).await?.headers()))
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        if !target.key.ends_with('/') {
            return self.cloud.put(target, body).await;
        }
        let (headers, _) =
            self.rest.send(Method::PUT, &target.key, &[], &self.headers_for_new_object(&target.metadata), body).await?;
        Ok(version_in(&headers, 0))
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        self.cloud.begin_upload(target).await
    }

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        self.cloud.put_part(key, upload, part).await
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        let mut body = String::from("<CompleteMultipartUpload>");
        for (number, tag) in (1..).zip(parts) {
            let tag = quick_xml::escape::partial_escape(&tag.0);
            body += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>");
        }
        body += "</CompleteMultipartUpload>";
        let (query, headers) = ([("uploadId", upload.0.as_str())], condition(&to.expect));
        match self.send_for_receipt(Method::POST, &to.key, &query, &headers, body.into()).await {
            // This upload can then never be completed.
            Err(error) if error.has_code("ConditionalRequestConflict") => Err(StoreError::Changed),
            outcome => Ok(ObjectVersion::new(&outcome?.e_tag, size)),
        }
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        self.cloud.abort(key, upload).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let source = vec![
            ("x-amz-copy-source".into(), format!("/{}/{}", self.bucket, utf8_percent_encode(from, PATH_ESCAPES))),
            ("x-amz-copy-source-if-match".into(), version.quoted_etag()),
        ];
        // Many stores ignore a condition on a copy's destination, so it is checked apart.
        let (mut headers, ()) =
            tokio::try_join!(self.headers_for_copy(from, &target.metadata), self.check_expectation(target))?;
        if version.size <= COPY_PART_BYTES {
            headers.extend(source);
            headers.push(("x-amz-metadata-directive".into(), "REPLACE".into()));
            let receipt = self.send_for_receipt(Method::PUT, &target.key, &[], &headers, Bytes::new()).await?;
            return Ok(ObjectVersion::new(&receipt.e_tag, version.size));
        }
        let begun =
            self.send_for_receipt(Method::POST, &target.key, &[("uploads", "")], &headers, Bytes::new()).await?;
        let upload = UploadId(begun.upload_id);
        let copied = async {
            // R2 takes no condition on a part's source, so the source is also checked afterwards.
            let parts = match self.copy_parts(&source, version.size, target, &upload).await {
                Err(StoreError::Unsupported(_)) => self.copy_parts(&source[..1], version.size, target, &upload).await?,
                other => other?,
            };
            self.request_with_checksum(Method::HEAD, from, version).await?;
            self.complete(target, &upload, &parts, version.size).await
        };
        let copied = copied.await;
        if copied.is_err() {
            let _ = self.abort(&target.key, &upload).await;
        }
        copied
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        self.rest.delete(key, &if_unchanged(seen)).await
    }

    async fn renew_credentials(&self, since: Instant) -> bool {
        match &self.rest.signer {
            Signer::Aws { credentials, .. } => credentials.renew(since).await,
            _ => false,
        }
    }
}
