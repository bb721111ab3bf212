//! Google Cloud Storage's XML API. Most writes are our own, for checksums, directory markers, and
//! copies that are conditional and can change metadata.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Method;
use object_store::gcp::{GoogleCloudStorage, GoogleConfigKey};

use super::backend::{ByteStream, Get, Part, ReadBackend, WriteBackend};
use super::checksum::Checksum;
use super::client::token_client_options;
use super::cloud::{CloudClient, no_retries};
use super::error::{Result, StoreError};
use super::http::{Connector, header};
use super::listing::parse_s3;
use super::location::Provider;
use super::object::{Head, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use super::rest::{CONTENT_HEADERS, Headers, RestClient, Signer, encode_key, version_in};
use super::settings::{StoreSettings, checked_endpoint};
use crate::runtime::Blocking;

const DEFAULT_ENDPOINT: &str = "https://storage.googleapis.com";
const IF_GENERATION: &str = "x-goog-if-generation-match";
const STORAGE_CLASS: &str = "x-goog-storage-class";

pub struct GcsBackend {
    cloud: CloudClient<GoogleCloudStorage>,
    rest: RestClient,
    bucket: String,
}

impl GcsBackend {
    /// Sends no request.
    pub fn new(io: &Blocking, bucket: &str, settings: &StoreSettings) -> Result<Self> {
        let credentials = &settings.credentials;
        let builder = credentials.google_builder()?;
        let endpoint = settings.endpoint.clone().or(builder.get_config_value(&GoogleConfigKey::BaseUrl));
        let endpoint = checked_endpoint(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT))?;
        let connector = Connector::new(io, &endpoint, Provider::Gcs, credentials)?;
        let http = connector.store_client();
        let builder = builder
            .with_bucket_name(bucket)
            .with_base_url(&endpoint)
            .with_client_options(token_client_options(io, credentials)?)
            .with_retry(no_retries())
            .with_http_connector(connector);
        let client = io.run(|| builder.build()).map_err(|error| credentials.google_build_error(error))?;
        let signer =
            if credentials.is_anonymous() { Signer::Anonymous } else { Signer::Google(client.credentials().clone()) };
        Ok(Self {
            cloud: CloudClient::new(client, settings.put_options.storage_class.clone()),
            rest: RestClient::new(http, format!("{endpoint}/{bucket}"), signer, "x-goog-meta-"),
            bucket: bucket.to_owned(),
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

    async fn headers_for(&self, target: &PutTarget) -> Result<Headers> {
        let generation = self.expected_generation(target).await?;
        let mut headers = self.rest.metadata_headers(&target.metadata);
        headers.add_if_set(IF_GENERATION, generation.as_deref());
        headers.add_if_set(STORAGE_CLASS, self.cloud.storage_class());
        Ok(headers)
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
        if key.ends_with('/') { self.rest.head_of_directory_marker(key).await } else { self.cloud.head(key).await }
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        self.cloud.get(get).await
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        self.cloud.checksum(key, version).await
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for GcsBackend {
    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let size = body.len() as u64;
        let mut headers = self.headers_for(target).await?;
        let crc = BASE64_STANDARD.encode(crc_fast::crc32_iscsi(&body).to_be_bytes());
        headers.add("x-goog-hash", format!("crc32c={crc}"));
        let response = self.rest.request(Method::PUT, &target.key).headers(headers).body(body).send().await?;
        Ok(version_in(&response.headers, size))
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        self.cloud.begin_upload(target).await
    }

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let number = (part.index + 1).to_string();
        let request = self.rest.request(Method::PUT, key).query("partNumber", &number).query("uploadId", &upload.0);
        let response = request.body_with_md5(part.body.clone()).await.send().await?;
        Ok(PartTag(header(&response.headers, "etag").unwrap_or_default().into()))
    }

    /// Google takes no precondition on a multipart upload, so it is checked apart.
    async fn complete(&self, to: &PutTarget, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        self.check_precondition(to).await?;
        self.cloud.complete(&to.key, upload, parts, size).await
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        self.cloud.abort(key, upload).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let (mut headers, source) = tokio::try_join!(self.headers_for(target), self.rest.headers_of(from))?;
        headers.inherit(&source, |name| {
            self.rest.is_metadata(name) || CONTENT_HEADERS.contains(&name) || name == STORAGE_CLASS
        });
        headers.add("x-goog-copy-source", format!("{}/{}", self.bucket, encode_key(from)));
        headers.add("x-goog-copy-source-if-match", version.quoted_etag());
        headers.add("x-goog-metadata-directive", "REPLACE");
        self.rest.request(Method::PUT, &target.key).headers(headers).send().await?;
        Ok(self.head(&target.key).await?.version)
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        let mut headers = Headers::default();
        headers.add_if_set(IF_GENERATION, seen.and_then(|head| head.version_id.as_deref()));
        self.rest.delete(key, headers).await
    }
}
