//! The calls that go through object_store, for every kind of bucket.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    Attribute, GetOptions, GetResult, ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutResult, RetryConfig,
    UpdateVersion,
};

use super::backend::{ByteStream, Get, Part};
use super::checksum::Checksum;
use super::error::{Cause, ProtocolError, Result, StoreError};
use super::http::Capture;
use super::object::{Head, Metadata, ObjectVersion, PageToken, PartTag, Precondition, PutTarget, UploadId};
use crate::clock::Timestamp;

/// `Store` does the retrying, so object_store's own is off.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// One of object_store's clients, in the terms of `ReadBackend`. It must have been built with a `Connector`.
pub struct CloudClient<S> {
    client: S,
    storage_class: Option<String>,
}

/// A response that is known to be of the version that was asked for.
struct CheckedResponse {
    result: GetResult,
    checksum: Option<Checksum>,
}

impl<S: ObjectStore + PaginatedListStore + MultipartStore> CloudClient<S> {
    pub fn new(client: S, storage_class: Option<String>) -> Self {
        Self { client, storage_class }
    }

    /// The storage class of new objects.
    pub fn storage_class(&self) -> Option<&str> {
        self.storage_class.as_deref()
    }

    /// One page of a listing as the store sent it, for `listing` to parse.
    pub async fn list_unparsed(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Bytes> {
        let page_token = token.map(|token| token.0.clone());
        self.list_with(prefix, PaginatedListOptions { max_keys: limit, page_token, ..Default::default() }).await
    }

    /// The same, for the page that begins after `key`.
    pub async fn list_unparsed_after(&self, prefix: &str, key: &str) -> Result<Bytes> {
        self.list_with(prefix, PaginatedListOptions { offset: Some(key.to_owned()), ..Default::default() }).await
    }

    async fn list_with(&self, prefix: &str, mut options: PaginatedListOptions) -> Result<Bytes> {
        let body = Capture::<Bytes>::new();
        options.delimiter = Some("/".into());
        options.extensions.insert(body.clone());
        let prefix = if prefix.is_empty() { None } else { Some(prefix) };
        let outcome = self.client.list_paginated(prefix, options).await;
        if let Some(body) = body.take() {
            return Ok(body);
        }
        outcome?;
        Err(StoreError::Unavailable(ProtocolError::NoListing.into()))
    }

    pub async fn head(&self, key: &str) -> Result<Head> {
        let result = self.client.get_opts(&path(key)?, GetOptions { head: true, ..GetOptions::default() }).await?;
        let value_of = |key: &'static str| result.attributes.get(&Attribute::Metadata(key.into())).map(AsRef::as_ref);
        Ok(Head {
            version: version_of(&result),
            modified: Timestamp::from_parts(result.meta.last_modified.timestamp(), 0),
            metadata: Metadata::from_pairs(value_of),
            version_id: result.meta.version.clone(),
        })
    }

    pub async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        let options = GetOptions {
            range: Some(get.range.into()),
            version: get.version_id.map(str::to_owned),
            ..GetOptions::default()
        };
        let response = self.get_version(get.key, get.version, options).await?;
        let checksum = if get.wants_checksum { response.checksum } else { None };
        Ok((response.result.into_stream().map_err(StoreError::from).boxed(), checksum))
    }

    pub async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        let options = GetOptions { head: true, ..GetOptions::default() };
        Ok(self.get_version(key, version, options).await?.checksum)
    }

    pub async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let size = body.len() as u64;
        let mode = match &target.expect {
            Precondition::Anything => PutMode::Overwrite,
            Precondition::Nothing => PutMode::Create,
            Precondition::Version(version) => {
                PutMode::Update(UpdateVersion { e_tag: Some(version.quoted_etag()), version: None })
            }
        };
        let options = PutOptions { mode, attributes: self.attributes(&target.metadata), ..PutOptions::default() };
        let result = self.client.put_opts(&path(&target.key)?, body.into(), options).await?;
        Ok(written_version(result, size))
    }

    pub async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let options = PutMultipartOptions { attributes: self.attributes(&target.metadata), ..Default::default() };
        Ok(UploadId(self.client.create_multipart_opts(&path(&target.key)?, options).await?))
    }

    pub async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        let id = self.client.put_part(&path(key)?, &upload.0, part.index, part.body.clone().into()).await?;
        Ok(PartTag(id.content_id))
    }

    /// It carries no precondition.
    pub async fn complete(&self, key: &str, upload: &UploadId, parts: &[PartTag], size: u64) -> Result<ObjectVersion> {
        let parts = parts.iter().map(|tag| PartId { content_id: tag.0.clone() }).collect();
        let result = self.client.complete_multipart(&path(key)?, &upload.0, parts).await?;
        Ok(written_version(result, size))
    }

    pub async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        Ok(self.client.abort_multipart(&path(key)?, &upload.0).await?)
    }

    async fn get_version(
        &self,
        key: &str,
        version: &ObjectVersion,
        mut options: GetOptions,
    ) -> Result<CheckedResponse> {
        if version.etag().is_empty() {
            return Err(StoreError::Unsupported(ProtocolError::NoEtag.into()));
        }
        let checksum = Capture::<Checksum>::new();
        options.if_match = Some(version.quoted_etag());
        options.extensions.insert(checksum.clone());
        let result = self.client.get_opts(&path(key)?, options).await?;
        // Some stores ignore If-Match.
        if version_of(&result) != *version {
            return Err(StoreError::Changed);
        }
        Ok(CheckedResponse { result, checksum: checksum.take() })
    }

    fn attributes(&self, metadata: &Metadata) -> object_store::Attributes {
        let mut attributes = object_store::Attributes::new();
        for (key, value) in metadata.to_pairs() {
            attributes.insert(Attribute::Metadata(key.into()), value.into());
        }
        if let Some(class) = &self.storage_class {
            attributes.insert(Attribute::StorageClass, class.clone().into());
        }
        attributes
    }
}

/// `Path::from` would percent-encode, and so name another key.
fn path(key: &str) -> Result<Path> {
    match Path::parse(key) {
        Ok(path) if path.as_ref() == key => Ok(path),
        _ => Err(StoreError::Unsupported(Cause::UnusableKey(key.to_owned()))),
    }
}

fn version_of(result: &GetResult) -> ObjectVersion {
    ObjectVersion::new(result.meta.e_tag.as_deref().unwrap_or_default(), result.meta.size)
}

fn written_version(result: PutResult, size: u64) -> ObjectVersion {
    ObjectVersion::new(&result.e_tag.unwrap_or_default(), size)
}
