//! Azure Blob Storage. Writes are our own, for checksums, folder markers, metadata and conditions on
//! large blobs, and copies that are awaited: Azure may answer one long before it is done.

use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::Method;
use object_store::azure::{AzureCredential, MicrosoftAzure};

use super::backend::{Backend, ByteStream, Get, Part};
use super::checksum::Checksum;
use super::cloud::Cloud;
use super::error::{Result, StoreError};
use super::http::header;
use super::object::{Head, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};
use super::rest::{Headers, Rest, Signer, condition, content_md5, if_unchanged, version_in};

const ASK_ABOUT_COPY_EVERY: Duration = Duration::from_millis(250);
const IS_FOLDER: &str = "x-ms-meta-hdi_isfolder";

pub struct Azure {
    pub cloud: Cloud<MicrosoftAzure>,
    pub rest: Rest,
}

impl Azure {
    fn headers_for(&self, target: &PutTarget) -> Headers {
        let tier = self.cloud.storage_class.clone().map(|tier| ("x-ms-access-tier".into(), tier));
        self.rest.metadata_headers(&target.metadata).into_iter().chain(condition(&target.expect)).chain(tier).collect()
    }

    /// With a hierarchical namespace a folder is named without its slash, as a file in its place would be.
    async fn delete_directory(&self, name: &str) -> Result<()> {
        let found = self.rest.headers_of(name).await?;
        if header(&found, IS_FOLDER) != Some("true") {
            return Ok(());
        }
        let unchanged = condition(&Precondition::Version(version_in(&found, 0)));
        match self.rest.send(Method::DELETE, name, &[], &unchanged, Bytes::new()).await {
            // It holds keys that somebody else wrote, which stay on any store.
            Err(error) if error.has_code("DirectoryIsNotEmpty") => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// A shared access signature covers a copy's source only if its URL has it too.
    async fn source_url(&self, key: &str) -> Result<String> {
        let Signer::Azure { credentials, .. } = &self.rest.signer else { return Ok(self.rest.url(key, &[])) };
        Ok(match &*credentials.get_credential().await? {
            AzureCredential::SASToken(pairs) => self
                .rest
                .url(key, &pairs.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect::<Vec<_>>()),
            _ => self.rest.url(key, &[]),
        })
    }
}

#[async_trait]
impl Backend for Azure {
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
        match (self.rest.delete(key, &if_unchanged(seen)).await, key.strip_suffix('/')) {
            (Err(error), Some(name)) if error.has_code("InvalidUri") => self.delete_directory(name).await,
            (outcome, _) => outcome,
        }
    }

    /// It drops a dot at the end of a name, and turns a backslash into a slash.
    fn keeps_name(&self, name: &str) -> bool {
        !name.ends_with('.') && !name.contains('\\')
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let (mut headers, size) = (self.headers_for(target), body.len() as u64);
        headers.extend([("x-ms-blob-type".into(), "BlockBlob".into()), content_md5(&body)]);
        // With a hierarchical namespace, this makes it a directory.
        headers.extend(target.key.ends_with('/').then(|| (IS_FOLDER.into(), "true".into())));
        Ok(version_in(&self.rest.send(Method::PUT, &target.key, &[], &headers, body).await?.0, size))
    }

    /// Blocks are simply staged under ids of our choosing.
    async fn begin_upload(&self, _: &PutTarget) -> Result<UploadId> {
        Ok(UploadId(format!("{:024x}", fastrand::u64(..))))
    }

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let id = BASE64_STANDARD.encode(format!("{}{:08x}", upload.0, part.index));
        self.rest
            .send(
                Method::PUT,
                key,
                &[("comp", "block"), ("blockid", &id)],
                &[content_md5(&part.body)],
                part.body.clone(),
            )
            .await?;
        Ok(PartTag(id))
    }

    async fn complete(&self, to: &PutTarget, _: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        let blocks: String = parts.iter().map(|id| format!("<Latest>{}</Latest>", id.0)).collect();
        let body = format!("<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>{blocks}</BlockList>");
        Ok(version_in(
            &self
                .rest
                .send(Method::PUT, &to.key, &[("comp", "blocklist")], &self.headers_for(to), body.into())
                .await?
                .0,
            size,
        ))
    }

    /// There is no such call. Azure drops staged blocks after a week.
    async fn abort(&self, _: &str, _: &UploadId) -> Result<()> {
        Ok(())
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        let (source, mut headers) = (self.rest.headers_of(from).await?, self.headers_for(target));
        if version_in(&source, version.size) != *version {
            return Err(StoreError::Changed);
        }
        self.rest.inherit(&mut headers, &source, &[]);
        if from == target.key {
            headers.retain(|(name, _)| name.starts_with(self.rest.metadata_prefix));
            headers.push(("if-match".into(), version.quoted_etag()));
            return Ok(version_in(
                &self.rest.send(Method::PUT, from, &[("comp", "metadata")], &headers, Bytes::new()).await?.0,
                version.size,
            ));
        }
        headers.extend([
            ("x-ms-copy-source".into(), self.source_url(from).await?),
            ("x-ms-source-if-match".into(), version.quoted_etag()),
        ]);
        let mut answer = self.rest.send(Method::PUT, &target.key, &[], &headers, Bytes::new()).await?.0;
        loop {
            match header(&answer, "x-ms-copy-status") {
                Some("success") => return Ok(version_in(&answer, version.size)),
                Some("pending") => tokio::time::sleep(ASK_ABOUT_COPY_EVERY).await,
                other => {
                    return Err(StoreError::Unavailable(format!(
                        "a copy ended as {}",
                        other.unwrap_or("something else")
                    )));
                }
            }
            answer = self.rest.headers_of(&target.key).await?;
        }
    }
}
