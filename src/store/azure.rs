//! Azure Blob Storage. Writes are our own, for checksums, directory markers, metadata and conditions on
//! large blobs, and copies that are awaited: Azure may answer one long before it is done.

use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Method};
use object_store::azure::{AzureConfigKey, AzureCredential, MicrosoftAzure};

use super::backend::{ByteStream, Get, Part, ReadBackend, WriteBackend};
use super::checksum::Checksum;
use super::client::token_client_options;
use super::cloud::{CloudClient, no_retries};
use super::error::{CredentialsError, ProtocolError, Result, StoreError};
use super::http::{Connector, header};
use super::listing::parse_azure;
use super::location::Provider;
use super::object::{Head, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use super::rest::{Headers, RestClient, Signer, version_in};
use super::settings::{StoreSettings, checked_endpoint};
use crate::runtime::Blocking;

const POLL_COPY_EVERY: Duration = Duration::from_millis(250);
const IS_FOLDER: &str = "x-ms-meta-hdi_isfolder";

pub struct AzureBackend {
    cloud: CloudClient<MicrosoftAzure>,
    rest: RestClient,
}

impl AzureBackend {
    /// Sends no request.
    pub fn new(io: &Blocking, container: &str, settings: &StoreSettings) -> Result<Self> {
        let credentials = &settings.credentials;
        let builder = credentials.azure_builder()?;
        let account = builder.get_config_value(&AzureConfigKey::AccountName).ok_or(CredentialsError::NoAccount)?;
        let endpoint = settings.endpoint.clone().or(builder.get_config_value(&AzureConfigKey::Endpoint));
        let endpoint = endpoint.unwrap_or_else(|| format!("https://{account}.blob.core.windows.net"));
        let endpoint = checked_endpoint(&endpoint)?;
        let connector = Connector::new(io, &endpoint, Provider::Azure, credentials)?;
        let http = connector.store_client();
        let builder = builder
            .with_container_name(container)
            .with_endpoint(endpoint.clone())
            .with_use_emulator(false)
            .with_client_options(token_client_options(io, credentials)?)
            .with_retry(no_retries())
            .with_http_connector(connector);
        let client = io.run(|| builder.build()).map_err(|error| CredentialsError::Provider(error.to_string()))?;
        let signer = if credentials.is_anonymous() {
            Signer::Anonymous
        } else {
            Signer::Azure { credentials: client.credentials().clone(), account }
        };
        Ok(Self {
            cloud: CloudClient::new(client, settings.put_options.storage_class.clone()),
            rest: RestClient::new(http, format!("{endpoint}/{container}"), signer, "x-ms-meta-"),
        })
    }

    fn headers_for(&self, target: &PutTarget) -> Headers {
        let mut headers = self.rest.metadata_headers(&target.metadata);
        headers.add_precondition(&target.expect);
        headers.add_if_set("x-ms-access-tier", self.cloud.storage_class());
        headers
    }

    /// With a hierarchical namespace a folder is named without its slash, as a file in its place would be.
    async fn delete_directory(&self, name: &str) -> Result<()> {
        let current = self.rest.headers_of(name).await?;
        if header(&current, IS_FOLDER) != Some("true") {
            return Ok(());
        }
        let mut headers = Headers::default();
        headers.add_precondition(&Precondition::Version(version_in(&current, 0)));
        match self.rest.delete(name, headers).await {
            // It holds keys that somebody else wrote, which stay on any store.
            Err(error) if error.has_code("DirectoryIsNotEmpty") => Ok(()),
            outcome => outcome,
        }
    }

    /// A shared access signature covers a copy's source only if its URL has it too.
    async fn source_url(&self, key: &str) -> Result<String> {
        let mut url = self.rest.url(key);
        if let Signer::Azure { credentials, .. } = self.rest.signer()
            && let AzureCredential::SASToken(pairs) = &*credentials.get_credential().await?
        {
            for (name, value) in pairs {
                url.add_query(name, value);
            }
        }
        Ok(url.into_string())
    }

    /// Lays the target's metadata over what is in `current`, the headers that the blob has now.
    async fn set_metadata(
        &self,
        target: &PutTarget,
        version: &ObjectVersion,
        current: &HeaderMap,
    ) -> Result<ObjectVersion> {
        let mut headers = self.rest.metadata_headers(&target.metadata);
        headers.inherit(current, |name| self.rest.is_metadata(name));
        headers.add("if-match", version.quoted_etag());
        let request = self.rest.request(Method::PUT, &target.key).query("comp", "metadata").headers(headers);
        Ok(version_in(&request.send().await?.headers, version.size))
    }

    /// `latest` is the answer to the request that started the copy.
    async fn wait_for_copy(&self, key: &str, size: u64, mut latest: HeaderMap) -> Result<ObjectVersion> {
        loop {
            match header(&latest, "x-ms-copy-status") {
                Some("success") => return Ok(version_in(&latest, size)),
                Some("pending") => tokio::time::sleep(POLL_COPY_EVERY).await,
                status => {
                    let status = status.map(str::to_owned);
                    return Err(StoreError::Unavailable(ProtocolError::CopyFailed { status }.into()));
                }
            }
            latest = self.rest.headers_of(key).await?;
        }
    }
}

#[async_trait]
impl ReadBackend for AzureBackend {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        parse_azure(&self.cloud.list_unparsed(prefix, token, limit).await?)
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
impl WriteBackend for AzureBackend {
    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let size = body.len() as u64;
        let mut headers = self.headers_for(target);
        headers.add("x-ms-blob-type", "BlockBlob");
        if target.key.ends_with('/') {
            // With a hierarchical namespace, this makes it a directory.
            headers.add(IS_FOLDER, "true");
        }
        let request = self.rest.request(Method::PUT, &target.key).headers(headers).body_with_md5(body).await;
        Ok(version_in(&request.send().await?.headers, size))
    }

    /// Azure has no such call. Blocks are staged under ids of our choosing.
    async fn begin_upload(&self, _: &PutTarget) -> Result<UploadId> {
        Ok(UploadId(format!("{:024x}", fastrand::u64(..))))
    }

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let block_id = BASE64_STANDARD.encode(format!("{}{:08x}", upload.0, part.index));
        let request = self.rest.request(Method::PUT, key).query("comp", "block").query("blockid", &block_id);
        request.body_with_md5(part.body.clone()).await.send().await?;
        Ok(PartTag(block_id))
    }

    async fn complete(&self, to: &PutTarget, _: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        let blocks: String = parts.iter().map(|id| format!("<Latest>{}</Latest>", id.0)).collect();
        let body = format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>");
        let request = self.rest.request(Method::PUT, &to.key).query("comp", "blocklist");
        let response = request.headers(self.headers_for(to)).body(body.into()).send().await?;
        Ok(version_in(&response.headers, size))
    }

    /// Azure has no such call. It drops staged blocks after a week.
    async fn abort(&self, _: &str, _: &UploadId) -> Result<()> {
        Ok(())
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let source = self.rest.headers_of(from).await?;
        if version_in(&source, version.size) != *version {
            return Err(StoreError::Changed);
        }
        if from == target.key {
            return self.set_metadata(target, version, &source).await;
        }
        let mut headers = self.headers_for(target);
        headers.inherit(&source, |name| self.rest.is_metadata(name));
        headers.add("x-ms-copy-source", self.source_url(from).await?);
        headers.add("x-ms-source-if-match", version.quoted_etag());
        let response = self.rest.request(Method::PUT, &target.key).headers(headers).send().await?;
        self.wait_for_copy(&target.key, version.size, response.headers).await
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        let outcome = self.rest.delete(key, Headers::if_unchanged(seen)).await;
        // An account with a hierarchical namespace takes no key that ends with a slash.
        if let Some(name) = key.strip_suffix('/')
            && outcome.as_ref().is_err_and(|error| error.has_code("InvalidUri"))
        {
            return self.delete_directory(name).await;
        }
        outcome
    }

    /// Azure drops a dot at the end of a name, and turns a backslash into a slash.
    fn keeps_name(&self, name: &str) -> bool {
        !name.ends_with('.') && !name.contains('\\')
    }
}
