//! Azure Blob Storage. Writes are our own, for checksums, directory markers, metadata and conditions on
//! large blobs, and copies that are awaited: Azure may answer one long before it is done.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::{HeaderMap, Method};
use object_store::azure::{AzureCredential, MicrosoftAzure};
use sha2::{Digest, Sha256};

use super::backend::{ByteStream, Get, KeyOrder, Part, ReadBackend, SizeLimits, WriteBackend};
use super::checksum::Checksum;
use super::cloud::{CloudClient, ReadCondition, no_retries};
use super::conditions::{Condition, Support};
use super::credentials::{AzureAccess, AzureCredentials};
use super::error::{ProtocolError, Result, StoreError, found};
use super::http::{Connector, header};
use super::labels::{CONTENT_HEADERS, Labels};
use super::listing::{parse_azure, parse_tags};
use super::location::Provider;
use super::object::{Head, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use super::rest::{Headers, RestClient, Signer, version_in};
use super::settings::StoreSettings;
use crate::clock::Instant;
use crate::runtime::Blocking;

const POLL_COPY_EVERY: Duration = Duration::from_millis(250);
/// An unsigned request that names no version is answered in one from 2009. Signing sets the header anew.
const API_VERSION: &str = "2023-11-03";
const IS_FOLDER: &str = "x-ms-meta-hdi_isfolder";
const ACCESS_TIER: &str = "x-ms-access-tier";
const ENCRYPTION_SCOPE: &str = "x-ms-encryption-scope";
const SIZE_LIMITS: SizeLimits = SizeLimits { parts: 50_000, object_bytes: 50_000 * (4000 << 20) };
/// Each blob may have 8 KiB of metadata, and a page must stay within what `read_document` takes.
const PAGE_KEYS: usize = 3000;

pub struct AzureBackend {
    cloud: CloudClient<MicrosoftAzure>,
    access_tier: Option<String>,
    rest: RestClient,
    /// `None` if requests go unsigned.
    credentials: Option<Arc<AzureCredentials>>,
}

impl AzureBackend {
    /// Sends no request.
    pub fn new(io: &Blocking, container: &str, settings: &StoreSettings) -> Result<Self> {
        let access = AzureAccess::find(io, settings)?;
        let endpoint = &access.endpoint;
        let connector = Connector::new(io, endpoint, Provider::Azure, &settings.credentials)?;
        let http = connector.store_client();
        let builder = access.builder().with_container_name(container).with_retry(no_retries());
        let client = builder.with_http_connector(connector).build()?;
        let credentials = (!settings.credentials.is_anonymous()).then(|| access.credentials.clone());
        let signer = match credentials.clone() {
            Some(credentials) => Signer::Azure { credentials, account: access.account.clone() },
            None => Signer::Anonymous,
        };
        let mut rest = RestClient::new(http, format!("{endpoint}/{container}"), signer, "x-ms-meta-");
        rest.on_every_request.add("x-ms-version", API_VERSION);
        if let Some(key) = &access.encryption_key {
            let digest = Sha256::digest(BASE64_STANDARD.decode(key).unwrap_or_default());
            rest.on_heads_and_puts.add("x-ms-encryption-key", key);
            rest.on_heads_and_puts.add("x-ms-encryption-key-sha256", BASE64_STANDARD.encode(digest));
            rest.on_heads_and_puts.add("x-ms-encryption-algorithm", "AES256");
        }
        Ok(Self {
            cloud: CloudClient::new(client),
            access_tier: settings.put_options.storage_class.clone(),
            rest,
            credentials,
        })
    }

    /// `headers` are the answer to a HEAD of the key.
    async fn labels_in(&self, key: &str, headers: &HeaderMap) -> Result<Labels> {
        let has_own_tier = header(headers, "x-ms-access-tier-inferred") != Some("true");
        let mut labels = Headers::default();
        labels.inherit(headers, |name| {
            let is_own_tier = name == ACCESS_TIER && has_own_tier;
            self.rest.is_metadata(name) || CONTENT_HEADERS.contains(&name) || name == ENCRYPTION_SCOPE || is_own_tier
        });
        if header(headers, "x-ms-tag-count").is_some_and(|count| count != "0") {
            let response = self.rest.request(Method::GET, key).query("comp", "tags").send().await?;
            labels.add_if_set("x-ms-tags", parse_tags(&response.body)?.as_deref());
        }
        Ok(Labels(labels))
    }

    fn headers_for_new_blob(&self, target: &PutTarget, labels: &Labels) -> Headers {
        let mut wanted = self.rest.metadata_headers(&target.metadata);
        wanted.add_if_set(ACCESS_TIER, self.access_tier.as_deref());
        labels.fill_in(&mut wanted, &target.key);
        let mut headers = Headers::default();
        for (name, value) in wanted.iter() {
            // Without the prefix they would describe the request's own body.
            let prefix = if CONTENT_HEADERS.contains(&name) { "x-ms-blob-" } else { "" };
            headers.add(&format!("{prefix}{name}"), value);
        }
        headers.add_precondition(&target.expect);
        headers
    }

    /// The headers of the blob that stands for a folder and is named without its slash, as a file in its place would
    /// be. An account with a hierarchical namespace has only such folders, and other tools make them in any account.
    async fn folder_blob(&self, name: &str) -> Result<HeaderMap> {
        let headers = self.rest.headers_of(name).await?;
        let is_folder = header(&headers, IS_FOLDER).is_some_and(|value| value.eq_ignore_ascii_case("true"));
        if is_folder && header(&headers, "content-length").is_none_or(|length| length == "0") {
            Ok(headers)
        } else {
            Err(StoreError::NotFound)
        }
    }

    async fn delete_folder_blob(&self, name: &str) -> Result<()> {
        let Some(current) = found(self.folder_blob(name).await)? else { return Ok(()) };
        let mut headers = Headers::default();
        headers.add_precondition(&Precondition::Version(version_in(&current, 0)));
        match self.rest.delete(name, headers).await {
            // It holds keys that somebody else wrote, which stay on any store, or somebody has just written it.
            Err(error) if error.has_code("DirectoryIsNotEmpty") || error == StoreError::Changed => Ok(()),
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
        headers.inherit(current, |name| self.rest.is_metadata(name) || name == ENCRYPTION_SCOPE);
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
        let mut request = self
            .rest
            .request(Method::GET, "")
            .query("restype", "container")
            .query("comp", "list")
            .query("delimiter", "/")
            // Only its metadata tells a folder's blob from an empty file.
            .query("include", "metadata")
            .query("maxresults", &limit.unwrap_or(PAGE_KEYS).to_string());
        if !prefix.is_empty() {
            request = request.query("prefix", prefix);
        }
        if let Some(token) = token {
            request = request.query("marker", &token.0);
        }
        parse_azure(&request.send().await?.body)
    }

    fn key_order(&self) -> KeyOrder {
        KeyOrder::Utf16
    }

    async fn head(&self, key: &str) -> Result<Head> {
        let headers = match (self.rest.headers_of(key).await, key.strip_suffix('/')) {
            (Err(error), Some(name)) if is_no_such_marker(&error) => self.folder_blob(name).await?,
            (headers, _) => headers?,
        };
        self.rest.head_from(key, &headers)
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        self.cloud.get(get, ReadCondition::IfMatch).await
    }

    async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        self.rest.checksum(key, version).await
    }

    async fn renew_credentials(&self, since: Instant) -> bool {
        let Some(credentials) = &self.credentials else { return false };
        credentials.renew(since).await
    }

    /// With a hierarchical namespace, a folder's blob is named without the slash, and so is listed in its parent.
    fn lists_own_marker(&self) -> bool {
        false
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for AzureBackend {
    async fn labels(&self, key: &str) -> Result<Labels> {
        self.labels_in(key, &self.rest.headers_of(key).await?).await
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let size = body.len() as u64;
        let mut headers = self.headers_for_new_blob(target, &target.labels);
        headers.add("x-ms-blob-type", "BlockBlob");
        if target.key.ends_with('/') {
            // With a hierarchical namespace, this makes it a directory.
            headers.add_if_missing(IS_FOLDER, "true");
        }
        let request = self.rest.request(Method::PUT, &target.key).headers(headers).body_with_md5(body).await;
        Ok(version_in(&request.send().await?.headers, size))
    }

    /// A block would be staged, so this is a write whose condition fails.
    async fn pretend_to_write(&self, key: &str) -> Result<()> {
        let no_such_version = Precondition::Version(ObjectVersion::new("0x0", 0));
        self.put(&PutTarget::new(key, no_such_version), Bytes::new()).await.map(drop)
    }

    /// Azure has no such call. Blocks are staged under ids of our choosing.
    async fn begin_upload(&self, _: &PutTarget) -> Result<UploadId> {
        Ok(UploadId(format!("{:024x}", fastrand::u64(..))))
    }

    async fn put_part(&self, target: &PutTarget, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let block_id = BASE64_STANDARD.encode(format!("{}{:08x}", upload.0, part.index));
        let mut headers = Headers::default();
        headers.add_if_set(ENCRYPTION_SCOPE, target.labels.0.get(ENCRYPTION_SCOPE));
        let request = self.rest.request(Method::PUT, &target.key).query("comp", "block").query("blockid", &block_id);
        request.headers(headers).body_with_md5(part.body.clone()).await.send().await?;
        Ok(PartTag(block_id))
    }

    async fn complete(&self, to: &PutTarget, _: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        let blocks: String = parts.iter().map(|id| format!("<Latest>{}</Latest>", id.0)).collect();
        let body = format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>");
        let request = self.rest.request(Method::PUT, &to.key).query("comp", "blocklist");
        let response = request.headers(self.headers_for_new_blob(to, &to.labels)).body(body.into()).send().await?;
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
        let mut headers = self.headers_for_new_blob(target, &self.labels_in(from, &source).await?);
        // A copy has its source's content headers whatever is sent, and takes no encryption scope.
        headers.retain(|name, _| !name.starts_with("x-ms-blob-") && name != ENCRYPTION_SCOPE);
        headers.add("x-ms-copy-source", self.source_url(from).await?);
        headers.add("x-ms-source-if-match", version.quoted_etag());
        let response = self.rest.request(Method::PUT, &target.key).headers(headers).send().await?;
        self.wait_for_copy(&target.key, version.size, response.headers).await
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        let mut headers = Headers::default();
        headers.add_if_set("if-match", seen.map(|head| head.version.quoted_etag()).as_deref());
        match (self.rest.delete(key, headers).await, key.strip_suffix('/')) {
            // A folder may have both kinds of marker.
            (Ok(()), Some(name)) => self.delete_folder_blob(name).await,
            (Err(error), Some(name)) if is_no_such_marker(&error) => self.delete_folder_blob(name).await,
            (outcome, _) => outcome,
        }
    }

    fn known_support(&self, _: Condition) -> Support {
        Support::Enforced
    }

    fn size_limits(&self) -> SizeLimits {
        SIZE_LIMITS
    }

    /// Azure drops a dot at the end of a name, and turns a backslash into a slash.
    fn keeps_name(&self, name: &str) -> bool {
        !name.ends_with('.') && !name.contains('\\')
    }
}

/// An account with a hierarchical namespace takes no key that ends with a slash.
fn is_no_such_marker(error: &StoreError) -> bool {
    *error == StoreError::NotFound || error.has_code("InvalidUri")
}
