//! S3, and the stores that speak its protocol. object_store reads ranges and signs. The other requests are our own,
//! for encoded listings, directory markers, labels, checksums, conditions, and copies of any size.
//!
//! No store is known by its host name. Where one refuses a request that has another form, that form is tried, and
//! `Dialect` remembers what worked.

mod address;
mod copy;
mod dialect;
mod requests;
mod signer;
mod tags;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::Method;
use http::header::CONTENT_LENGTH;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::HttpResponse;

use address::BucketAddress;
pub use address::moved_endpoint;
use copy::{COPY_PART_BYTES, Copier};
use dialect::{Dialect, Quirk};
use requests::Requests;
use signer::S3Signer;
use tags::{SentTags, has_tags, tag_document};

use super::backend::{ByteStream, Get, KeyOrder, Part, ReadBackend, SizeLimits, WriteBackend};
use super::checksum::Checksum;
use super::cloud::{CloudClient, ReadCondition, no_retries};
use super::conditions::{Condition, Support};
use super::error::{ProtocolError, Result, StoreError, found};
use super::http::{Connector, header};
use super::labels::Labels;
use super::location::Provider;
use super::object::{Head, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use super::rest::{RestClient, Signer, version_in};
use super::settings::StoreSettings;
use crate::clock::Instant;
use crate::runtime::Pool;

/// Amazon's. A store that takes less says so when it is sent more.
const SIZE_LIMITS: SizeLimits = SizeLimits { parts: 10_000, object_bytes: 10_000 * (5 << 30) };

pub struct S3Backend {
    cloud: CloudClient<AmazonS3>,
    requests: Requests,
    signer: S3Signer,
}

impl S3Backend {
    /// Sends no request.
    pub async fn new(bucket: &str, settings: &StoreSettings) -> Result<Self> {
        let address = BucketAddress::new(bucket, settings)?;
        let connector =
            Pool::Store.run(|io| Connector::new(io, &address.url, Provider::S3, &settings.credentials)).await?;
        let signer = S3Signer::new(connector.store_client(), &address, settings);
        let client = AmazonS3Builder::new()
            .with_bucket_name(bucket)
            .with_endpoint(&address.url)
            .with_virtual_hosted_style_request(true)
            // `S3Signer` signs. Without keys of its own, object_store would look for a metadata service.
            .with_access_key_id("")
            .with_secret_access_key("")
            .with_skip_signature(true)
            .with_retry(no_retries())
            .with_http_connector(signer.clone())
            .build()?;
        let dialect = Dialect::default();
        if address.is_directory_bucket {
            dialect.record(Quirk::UnorderedListings);
        }
        let rest = RestClient::new(signer.client(), address.url.clone(), Signer::Anonymous, "x-amz-meta-");
        let requests =
            Requests { rest, address, dialect, tags: SentTags::default(), put_options: settings.put_options.clone() };
        Ok(Self { cloud: CloudClient::new(client), requests, signer })
    }

    /// Calls `read` with `If-Match` unless the store refuses that. The answer's own ETag is compared either way.
    async fn read<T, F>(&self, key: &str, read: impl Fn(ReadCondition) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let dialect = &self.requests.dialect;
        if !dialect.has(Quirk::NoEtagOnReads) {
            match read(ReadCondition::IfMatch).await {
                Err(error) if error.may_refuse_etag() => {}
                outcome => return self.requests.explained(key, outcome).await,
            }
        }
        let answer = self.requests.explained(key, read(ReadCondition::None).await).await?;
        dialect.record(Quirk::NoEtagOnReads);
        Ok(answer)
    }

    /// Reads or inspects the whole of one version. S3 gives a checksum only when asked, and not for a range.
    async fn request_version(&self, method: Method, key: &str, version: &ObjectVersion) -> Result<HttpResponse> {
        let send = |condition| {
            let request = self.requests.rest.request(method.clone(), key).header("x-amz-checksum-mode", "ENABLED");
            match condition {
                // An answer to HEAD has no body to refuse the condition in, and nothing to save by it.
                ReadCondition::IfMatch if method == Method::GET => request.header("if-match", version.quoted_etag()),
                _ => request,
            }
            .send_streaming()
        };
        let response = self.read(key, send).await?;
        let length = header(response.headers(), CONTENT_LENGTH.as_str()).and_then(|length| length.parse().ok());
        // Some stores ignore If-Match.
        if version_in(response.headers(), length.unwrap_or(version.size)) != *version {
            return Err(StoreError::Changed);
        }
        Ok(response)
    }

    async fn get_range(&self, get: &Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        self.read(get.key, |condition| self.cloud.get(get.clone(), condition)).await
    }
}

#[async_trait]
impl ReadBackend for S3Backend {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let mut request = self.requests.list_request(prefix);
        if let Some(limit) = limit {
            request = request.query("max-keys", &limit.to_string());
        }
        if let Some(token) = token {
            request = request.query("continuation-token", &token.0);
        }
        self.requests.list(request).await
    }

    fn key_order(&self) -> KeyOrder {
        if self.requests.dialect.has(Quirk::UnorderedListings) { KeyOrder::None } else { KeyOrder::Bytes }
    }

    fn record_keys_out_of_order(&self) {
        self.requests.dialect.record(Quirk::UnorderedListings);
    }

    fn lists_from_any_key(&self) -> bool {
        self.key_order() == KeyOrder::Bytes
    }

    async fn list_after(&self, prefix: &str, key: &str) -> Result<Page> {
        self.requests.list(self.requests.list_request(prefix).query("start-after", key)).await
    }

    async fn head(&self, key: &str) -> Result<Head> {
        self.requests.rest.head_from(key, &self.requests.headers_of(key).await?)
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        if !get.wants_checksum || get.version.etag().is_empty() {
            return self.get_range(&get).await;
        }
        let (head, body) = self.request_version(Method::GET, get.key, get.version).await?.into_parts();
        if !head.headers.contains_key(CONTENT_LENGTH) {
            // It may be the object unpacked, of which the first bytes would pass for all of it.
            return self.get_range(&get).await;
        }
        Ok((body.bytes_stream().map_err(StoreError::from).boxed(), Checksum::offered(&head.headers)))
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        let response = self.request_version(Method::HEAD, key, version).await?;
        Ok(Checksum::offered(response.headers()))
    }

    async fn log_in(&self) -> Result<()> {
        self.signer.log_in().await
    }

    async fn renew_credentials(&self, since: Instant) -> bool {
        self.signer.renew(since).await
    }

    fn may_change_names(&self) -> bool {
        true
    }

    fn quirks(&self) -> Vec<&'static str> {
        let in_host_name = self.requests.address.is_in_host_name.then_some("the bucket is named in the host name");
        in_host_name.into_iter().chain(self.requests.dialect.in_words()).collect()
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for S3Backend {
    async fn labels(&self, key: &str) -> Result<Labels> {
        self.requests.labels(key, &self.requests.headers_of(key).await?).await
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let headers = self.requests.headers_for_new_object(target, &target.labels);
        let request = self.requests.rest.request(Method::PUT, &target.key).headers(headers);
        let send = |condition| self.requests.upload(request.clone().headers(condition), &body);
        let response = self.requests.conditionally(&target.key, &target.expect, send).await?;
        Ok(version_in(&response.headers, body.len() as u64))
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        self.requests.begin_upload(&target.key, self.requests.headers_for_new_object(target, &target.labels)).await
    }

    async fn put_part(&self, target: &PutTarget, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let request = self.requests.part_request(&target.key, upload, part.index);
        let response = self.requests.upload(request, &part.body).await?;
        let etag = header(&response.headers, "etag").ok_or(StoreError::Rejected(ProtocolError::NoPartTag.into()))?;
        Ok(PartTag(etag.to_owned()))
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        self.requests.tags.record(to, &to.labels.0);
        self.requests.complete(to, upload, parts, size).await
    }

    fn may_have_dropped_labels(&self, target: &PutTarget) -> bool {
        self.requests.tags.of(target).is_some()
    }

    async fn restore_labels(&self, target: &PutTarget, version: &ObjectVersion) -> Result<()> {
        let Some(tags) = self.requests.tags.of(target) else { return Ok(()) };
        let Some(headers) = found(self.requests.headers_of(&target.key).await)? else { return Ok(()) };
        if !has_tags(&headers) && version_in(&headers, version.size) == *version {
            let request = self.requests.rest.request(Method::PUT, &target.key).query("tagging", "");
            request.body_with_md5(tag_document(&tags)).await.send().await?;
        }
        self.requests.tags.forget(target);
        Ok(())
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        self.requests.abort(key, upload).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        if version.size > COPY_PART_BYTES {
            return self.copy_as_if_large(from, version, target).await;
        }
        Copier::prepare(&self.requests, from, version, target).await?.at_once().await
    }

    async fn copy_as_if_large(&self, from: &str, version: &ObjectVersion, to: &PutTarget) -> Result<ObjectVersion> {
        Copier::prepare(&self.requests, from, version, to).await?.in_parts().await
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        // Some stores give some objects no ETag, and then there is nothing to compare.
        let seen = seen.filter(|head| !head.version.etag().is_empty());
        let expect = seen.map_or(Precondition::Anything, |head| Precondition::Version(head.version.clone()));
        self.requests.conditionally(key, &expect, |condition| self.requests.rest.delete(key, condition)).await
    }

    fn known_support(&self, _: Condition) -> Support {
        Support::Unknown
    }

    fn size_limits(&self) -> SizeLimits {
        SIZE_LIMITS
    }
}
