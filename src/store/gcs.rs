//! Google Cloud Storage's XML API. Most writes are our own, for checksums, directory markers, and
//! copies that are conditional and can change metadata.

use std::sync::Arc;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Method};
use object_store::gcp::GoogleCloudStorage;
use serde::Deserialize;

use super::backend::{ByteStream, Get, Part, ReadBackend, SizeLimits, WriteBackend};
use super::checksum::Checksum;
use super::cloud::{CloudClient, ReadCondition, no_retries};
use super::conditions::{Condition, Support};
use super::credentials::{GoogleAccess, GoogleCredentials};
use super::error::{Result, StoreError};
use super::http::{Connector, header};
use super::labels::{CONTENT_HEADERS, Labels};
use super::listing::{parse_s3, parse_xml};
use super::location::Provider;
use super::object::{Head, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use super::rest::{Headers, RestClient, Signer, encode_key, version_in};
use super::settings::StoreSettings;
use crate::clock::Instant;
use crate::runtime::Blocking;

const IF_GENERATION: &str = "x-goog-if-generation-match";
const STORAGE_CLASS: &str = "x-goog-storage-class";
const KMS_KEY: &str = "x-goog-encryption-kms-key-name";
const SIZE_LIMITS: SizeLimits = SizeLimits { parts: 10_000, object_bytes: 5 << 40 };

pub struct GcsBackend {
    cloud: CloudClient<GoogleCloudStorage>,
    storage_class: Option<String>,
    rest: RestClient,
    bucket: String,
    /// `None` if requests go unsigned.
    credentials: Option<Arc<GoogleCredentials>>,
}

impl GcsBackend {
    /// Sends no request.
    pub fn new(io: &Blocking, bucket: &str, settings: &StoreSettings) -> Result<Self> {
        let access = GoogleAccess::find(io, settings)?;
        let endpoint = &access.endpoint;
        let connector = Connector::new(io, endpoint, Provider::Gcs, &settings.credentials)?;
        let connector = connector.with_billing_project(access.billing_project.clone());
        let http = connector.store_client();
        let builder = access.builder().with_bucket_name(bucket).with_retry(no_retries());
        let client = builder.with_http_connector(connector).build()?;
        let credentials = (!settings.credentials.is_anonymous()).then(|| access.credentials.clone());
        let signer = credentials.clone().map_or(Signer::Anonymous, |credentials| Signer::Google(credentials));
        Ok(Self {
            cloud: CloudClient::new(client),
            storage_class: settings.put_options.storage_class.clone(),
            rest: RestClient::new(http, format!("{endpoint}/{bucket}"), signer, "x-goog-meta-"),
            bucket: bucket.to_owned(),
            credentials,
        })
    }

    /// Google's writes are conditional on a generation, not on an ETag. The generation 0 stands for no object.
    async fn expected_generation(&self, target: &PutTarget) -> Result<Option<String>> {
        match &target.expect {
            Precondition::Anything => Ok(None),
            Precondition::Nothing => Ok(Some("0".into())),
            Precondition::Version(version) => {
                let head = self.head(&target.key).await?;
                if head.version == *version { Ok(head.version_id) } else { Err(StoreError::Changed) }
            }
        }
    }

    /// From the answer to a HEAD.
    fn labels_in(&self, headers: &HeaderMap) -> Labels {
        let mut labels = Headers::default();
        labels.inherit(headers, |name| {
            self.rest.is_metadata(name)
                || CONTENT_HEADERS.contains(&name)
                || [STORAGE_CLASS, "x-goog-custom-time"].contains(&name)
        });
        if let Some(encoding) = header(headers, "x-goog-stored-content-encoding").filter(|it| *it != "identity") {
            labels.add_if_missing("content-encoding", encoding);
        }
        // An object names the version of its key, and a write takes only the key.
        let kms_key = header(headers, KMS_KEY).and_then(|version| version.split("/cryptoKeyVersions/").next());
        labels.add_if_set(KMS_KEY, kms_key);
        Labels(labels)
    }

    fn headers_for_new_object(&self, target: &PutTarget, labels: &Labels) -> Headers {
        let mut headers = self.rest.metadata_headers(&target.metadata);
        headers.add_if_set(STORAGE_CLASS, self.storage_class.as_deref());
        labels.fill_in(&mut headers, &target.key);
        headers
    }
}

#[async_trait]
impl ReadBackend for GcsBackend {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        parse_s3(&self.cloud.list_unparsed(prefix, token, limit).await?)
    }

    fn lists_from_any_key(&self) -> bool {
        true
    }

    async fn list_after(&self, prefix: &str, key: &str) -> Result<Page> {
        parse_s3(&self.cloud.list_unparsed_after(prefix, key).await?)
    }

    async fn head(&self, key: &str) -> Result<Head> {
        self.rest.head_from(key, &self.rest.headers_of(key).await?)
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        // Google's conditions are on generations, which a version does not hold.
        self.cloud.get(get, ReadCondition::None).await
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        self.rest.checksum(key, version).await
    }

    async fn renew_credentials(&self, since: Instant) -> bool {
        let Some(credentials) = &self.credentials else { return false };
        credentials.renew(since).await
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for GcsBackend {
    async fn labels(&self, key: &str) -> Result<Labels> {
        Ok(self.labels_in(&self.rest.headers_of(key).await?))
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let size = body.len() as u64;
        let mut headers = self.headers_for_new_object(target, &target.labels);
        headers.add_if_set(IF_GENERATION, self.expected_generation(target).await?.as_deref());
        let crc = BASE64_STANDARD.encode(crc_fast::crc32_iscsi(&body).to_be_bytes());
        headers.add("x-goog-hash", format!("crc32c={crc}"));
        let response = self.rest.request(Method::PUT, &target.key).headers(headers).body(body).send().await?;
        Ok(version_in(&response.headers, size))
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let request = self.rest.request(Method::POST, &target.key).query("uploads", "");
        let response = request.headers(self.headers_for_new_object(target, &target.labels)).send().await?;
        Ok(UploadId(parse_xml::<BegunUpload>(&response.body)?.upload_id))
    }

    async fn put_part(&self, target: &PutTarget, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let number = (part.index + 1).to_string();
        let request =
            self.rest.request(Method::PUT, &target.key).query("partNumber", &number).query("uploadId", &upload.0);
        let response = request.body_with_md5(part.body.clone()).await.send().await?;
        Ok(PartTag(header(&response.headers, "etag").unwrap_or_default().into()))
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        self.cloud.complete(&to.key, upload, parts, size).await
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        self.cloud.abort(key, upload).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let (generation, source) = tokio::try_join!(self.expected_generation(target), self.rest.headers_of(from))?;
        let Head { version: current, version_id: source_generation, .. } = self.rest.head_from(from, &source)?;
        if current != *version {
            return Err(StoreError::Changed);
        }
        let mut labels = self.labels_in(&source);
        if from != target.key {
            labels = labels.renamed_to(&target.key);
        }
        let mut headers = self.headers_for_new_object(target, &labels);
        headers.add_if_set(IF_GENERATION, generation.as_deref());
        headers.add("x-goog-copy-source", format!("{}/{}", self.bucket, encode_key(from)));
        // Google refuses the ETag of a multipart upload as a condition.
        headers.add_if_set("x-goog-copy-source-if-generation-match", source_generation.as_deref());
        headers.add("x-goog-metadata-directive", "REPLACE");
        self.rest.request(Method::PUT, &target.key).headers(headers).send().await?;
        let copied = self.head(&target.key).await?;
        // Somebody else's object must not pass for the copy, whose bytes the cache would then serve as theirs.
        if copied.metadata.written == target.metadata.written { Ok(copied.version) } else { Err(StoreError::Changed) }
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        let mut headers = Headers::default();
        headers.add_if_set(IF_GENERATION, seen.and_then(|head| head.version_id.as_deref()));
        self.rest.delete(key, headers).await
    }

    fn known_support(&self, condition: Condition) -> Support {
        if condition == Condition::Complete { Support::Refused } else { Support::Enforced }
    }

    fn size_limits(&self) -> SizeLimits {
        SIZE_LIMITS
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BegunUpload {
    upload_id: String,
}
