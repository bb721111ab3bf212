//! The calls that go through object_store, for every kind of bucket.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    Attribute, GetOptions, GetResult, ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutResult, UpdateVersion,
};

use super::backend::{ByteStream, Get, Part};
use super::checksum::Checksum;
use super::error::{Result, StoreError};
use super::http::{Capture, ChecksumSeen};
use super::listing;
use super::location::Dialect;
use super::object::{Head, Metadata, ObjectVersion, Page, PageToken, PartTag, Precondition, PutTarget, UploadId};

pub struct Cloud<S> {
    pub client: S,
    pub dialect: Dialect,
    pub storage_class: Option<String>,
}

/// `Path::from` would percent-encode, and so name another key.
fn path(key: &str) -> Result<Path> {
    match Path::parse(key) {
        Ok(path) if path.as_ref() == key => Ok(path),
        _ => Err(StoreError::Unsupported(format!("the key {key:?}"))),
    }
}

fn version_of(result: &GetResult) -> ObjectVersion {
    ObjectVersion::new(result.meta.e_tag.as_deref().unwrap_or_default(), result.meta.size)
}

fn written(result: PutResult, size: u64) -> ObjectVersion {
    ObjectVersion::new(&result.e_tag.unwrap_or_default(), size)
}

impl<S: ObjectStore + PaginatedListStore + MultipartStore> Cloud<S> {
    fn attributes(&self, metadata: &Metadata) -> object_store::Attributes {
        let class = self.storage_class.clone().map(|class| (Attribute::StorageClass, class));
        metadata
            .to_pairs()
            .into_iter()
            .map(|(key, value)| (Attribute::Metadata(key.into()), value))
            .chain(class)
            .collect()
    }

    async fn get_exactly(
        &self,
        key: &str,
        version: &ObjectVersion,
        mut options: GetOptions,
    ) -> Result<(GetResult, Option<Checksum>)> {
        if version.etag().is_empty() {
            return Err(StoreError::Unsupported("reading an object that has no ETag".into()));
        }
        let seen = ChecksumSeen::default();
        options.if_match = Some(version.quoted_etag());
        options.extensions.insert(seen.clone());
        let result = self.client.get_opts(&path(key)?, options).await?;
        // Some stores ignore If-Match.
        if version_of(&result) == *version { Ok((result, seen.0.lock().take())) } else { Err(StoreError::Changed) }
    }

    pub async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let capture = Capture::default();
        let mut options = PaginatedListOptions {
            delimiter: Some("/".into()),
            max_keys: limit,
            page_token: token.map(|token| token.0.clone()),
            ..PaginatedListOptions::default()
        };
        options.extensions.insert(capture.clone());
        let outcome = self.client.list_paginated(Some(prefix).filter(|it| !it.is_empty()), options).await;
        let Some(body) = capture.0.lock().take() else {
            return Err(outcome.err().map_or(StoreError::Unavailable("no listing came back".into()), Into::into));
        };
        match self.dialect {
            Dialect::S3 | Dialect::Gcs => listing::parse_s3(&body),
            Dialect::Azure => listing::parse_azure(&body),
        }
    }

    pub async fn head(&self, key: &str) -> Result<Head> {
        let result = self.client.get_opts(&path(key)?, GetOptions { head: true, ..GetOptions::default() }).await?;
        let value_of = |key: &'static str| result.attributes.get(&Attribute::Metadata(key.into())).map(AsRef::as_ref);
        Ok(Head {
            version: version_of(&result),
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
        let (result, checksum) = self.get_exactly(get.key, get.version, options).await?;
        Ok((result.into_stream().map_err(StoreError::from).boxed(), checksum.filter(|_| get.wants_checksum)))
    }

    pub async fn checksum(&self, key: &str, version: &ObjectVersion) -> Result<Option<Checksum>> {
        Ok(self.get_exactly(key, version, GetOptions { head: true, ..GetOptions::default() }).await?.1)
    }

    pub async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        let (path, size) = (path(&target.key)?, body.len() as u64);
        let mode = match &target.expect {
            Precondition::Anything => PutMode::Overwrite,
            Precondition::Nothing => PutMode::Create,
            Precondition::Version(version) => {
                PutMode::Update(UpdateVersion { e_tag: Some(version.quoted_etag()), version: None })
            }
        };
        let options = PutOptions { mode, attributes: self.attributes(&target.metadata), ..PutOptions::default() };
        Ok(written(self.client.put_opts(&path, body.into(), options).await?, size))
    }

    pub async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let options = PutMultipartOptions { attributes: self.attributes(&target.metadata), ..Default::default() };
        Ok(UploadId(self.client.create_multipart_opts(&path(&target.key)?, options).await?))
    }

    pub async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        Ok(PartTag(
            self.client.put_part(&path(key)?, &upload.0, part.index, part.body.clone().into()).await?.content_id,
        ))
    }

    pub async fn complete(
        &self,
        to: &PutTarget,
        upload: &UploadId,
        parts: &[PartTag],
        size: u64,
    ) -> Result<ObjectVersion> {
        let parts = parts.iter().map(|tag| PartId { content_id: tag.0.clone() }).collect();
        Ok(written(self.client.complete_multipart(&path(&to.key)?, &upload.0, parts).await?, size))
    }

    pub async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        Ok(self.client.abort_multipart(&path(key)?, &upload.0).await?)
    }
}
