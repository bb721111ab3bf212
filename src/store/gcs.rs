//! Google Cloud Storage's XML API. Most writes are our own, for checksums, folder markers, and
//! copies that are conditional and can change metadata.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Method;
use object_store::gcp::GoogleCloudStorage;
use percent_encoding::utf8_percent_encode;

use super::backend::{Backend, ByteStream, Get, Part};
use super::checksum::Checksum;
use super::cloud::Cloud;
use super::error::{Result, StoreError};
use super::http::header;
use super::object::{Head, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use super::rest::{Headers, PATH_ESCAPES, Rest, content_md5, version_in};
use super::s3::CONTENT_HEADERS;

const IF_GENERATION: &str = "x-goog-if-generation-match";
const STORAGE_CLASS: &str = "x-goog-storage-class";

pub struct Gcs {
    pub cloud: Cloud<GoogleCloudStorage>,
    pub rest: Rest,
    pub bucket: String,
}

impl Gcs {
    /// Its writes are conditional on a generation, not on an ETag.
    async fn headers_for(&self, target: &PutTarget) -> Result<Headers> {
        let generation = match &target.expect {
            Precondition::Anything => None,
            Precondition::Nothing => Some("0".into()),
            Precondition::Version(version) => {
                Some(self.head(&target.key).await?)
                    .filter(|head| head.version == *version)
                    .ok_or(StoreError::Changed)?
                    .version_id
            }
        };
        let others = [(IF_GENERATION, generation), (STORAGE_CLASS, self.cloud.storage_class.clone())];
        Ok(self
            .rest
            .metadata_headers(&target.metadata)
            .into_iter()
            .chain(others.into_iter().filter_map(|(name, value)| Some((name.into(), value?))))
            .collect())
    }
}

#[async_trait]
impl Backend for Gcs {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        self.cloud.list(prefix, token, limit).await
    }

    async fn head(&self, key: &str) -> Result<Head> {
        if key.ends_with('/') { self.rest.head_of_marker(key).await } else { self.cloud.head(key).await }
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        self.cloud.get(get).await
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        self.cloud.checksum(key, version).await
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        let generation = seen.and_then(|head| head.version_id.clone());
        let condition = generation.map(|generation| (IF_GENERATION.to_owned(), generation));
        self.rest.delete(key, condition.as_slice()).await
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let (mut headers, size) = (self.headers_for(target).await?, body.len() as u64);
        headers.push((
            "x-goog-hash".into(),
            format!("crc32c={}", BASE64_STANDARD.encode(crc_fast::crc32_iscsi(&body).to_be_bytes())),
        ));
        Ok(version_in(&self.rest.send(Method::PUT, &target.key, &[], &headers, body).await?.0, size))
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        self.cloud.begin_upload(target).await
    }

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let number = (part.index + 1).to_string();
        let (query, checksum) = ([("partNumber", number.as_str()), ("uploadId", &upload.0)], [content_md5(&part.body)]);
        let (headers, _) = self.rest.send(Method::PUT, key, &query, &checksum, part.body.clone()).await?;
        Ok(PartTag(header(&headers, "etag").unwrap_or_default().into()))
    }

    /// A multipart upload takes no conditions there.
    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        self.check_expectation(to).await?;
        self.cloud.complete(to, upload, parts, size).await
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        self.cloud.abort(key, upload).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let (mut headers, source) = tokio::try_join!(self.headers_for(target), self.rest.headers_of(from))?;
        self.rest.inherit(&mut headers, &source, &[&CONTENT_HEADERS[..], &[STORAGE_CLASS]].concat());
        headers.extend([
            ("x-goog-copy-source".into(), format!("{}/{}", self.bucket, utf8_percent_encode(from, PATH_ESCAPES))),
            ("x-goog-copy-source-if-match".into(), version.quoted_etag()),
            ("x-goog-metadata-directive".into(), "REPLACE".into()),
        ]);
        self.rest.send(Method::PUT, &target.key, &[], &headers, Bytes::new()).await?;
        Ok(self.head(&target.key).await?.version)
    }
}
