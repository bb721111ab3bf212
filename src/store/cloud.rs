//! The calls that go through object_store, for every kind of bucket.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{GetOptions, GetResult, ObjectStore, PutResult, RetryConfig};

use super::backend::{ByteStream, Get};
use super::checksum::Checksum;
use super::error::{Cause, ProtocolError, Result, StoreError};
use super::http::Capture;
use super::object::{ObjectVersion, PageToken, PartTag, UploadId};

/// `Store` does the retrying, so object_store's own is off.
pub fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// One of object_store's clients, in the terms of `ReadBackend`. It must have been built with a `Connector`.
pub struct CloudClient<S> {
    client: S,
}

/// Whether a read asks the store to check the version. The answer's own ETag is compared either way, so the condition
/// only saves the start of a body that is not wanted.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadCondition {
    IfMatch,
    None,
}

/// A response that is known to be of the version that was asked for.
struct CheckedResponse {
    result: GetResult,
    checksum: Option<Checksum>,
}

impl<S: ObjectStore + PaginatedListStore + MultipartStore> CloudClient<S> {
    pub fn new(client: S) -> Self {
        Self { client }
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

    pub async fn get(&self, get: Get<'_>, condition: ReadCondition) -> Result<(ByteStream, Option<Checksum>)> {
        let options = GetOptions {
            range: Some(get.range.into()),
            version: get.version_id.map(str::to_owned),
            if_match: (condition == ReadCondition::IfMatch).then(|| get.version.quoted_etag()),
            ..GetOptions::default()
        };
        let response = self.get_version(get.key, get.version, options).await?;
        let checksum = if get.wants_checksum { response.checksum } else { None };
        Ok((response.result.into_stream().map_err(StoreError::from).boxed(), checksum))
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
        options.extensions.insert(checksum.clone());
        let result = self.client.get_opts(&path(key)?, options).await?;
        // Some stores ignore If-Match.
        if version_of(&result) != *version {
            return Err(StoreError::Changed);
        }
        Ok(CheckedResponse { result, checksum: checksum.take() })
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
