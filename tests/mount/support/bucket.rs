//! An S3 bucket in memory. The `s3s` crate speaks the protocol and checks the signatures.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::TryStreamExt;
use md5::{Digest, Md5};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};

const SMALLEST_PART_BYTES: usize = 5 << 20;

#[derive(Clone, Default)]
pub struct Stored {
    pub body: Bytes,
    etag: String,
    metadata: Option<Metadata>,
    pub crc32c: Option<String>,
    pub generation: u64,
    pub google_hash: Arc<std::sync::OnceLock<String>>,
}
impl Stored {
    pub fn new(body: Bytes, metadata: Option<Metadata>) -> Self {
        let etag = Md5::digest(&body).iter().map(|byte| format!("{byte:02x}")).collect();
        Self { body, etag, metadata, generation: fastrand::u64(1..1 << 50), ..Stored::default() }
    }

    fn etag(&self) -> Option<ETag> {
        Some(ETag::Strong(self.etag.clone()))
    }

    fn check(&self, condition: &Option<ETagCondition>) -> S3Result<()> {
        let differs = condition.as_ref().and_then(ETagCondition::as_etag).is_some_and(|etag| etag.value() != self.etag);
        if differs { Err(s3_error!(PreconditionFailed)) } else { Ok(()) }
    }
}

pub struct Upload {
    metadata: Option<Metadata>,
    parts: BTreeMap<i32, Stored>,
}

#[derive(Default)]
pub struct Contents {
    pub objects: BTreeMap<String, Stored>,
    pub uploads: HashMap<String, Upload>,
    /// Replaced objects that the bucket still keeps, by version id, which here is the ETag.
    pub old_versions: HashMap<String, Stored>,
    pub page_size: Option<usize>,
    /// As in a versioned bucket where delete markers fill the first page.
    pub first_pages_are_empty: bool,
    pub secrets: HashMap<String, String>,
}

impl Contents {
    pub fn keep_version(&mut self, key: &str) {
        self.old_versions.insert(self.objects[key].etag.clone(), self.objects[key].clone());
    }
}

#[derive(Clone, Default)]
pub struct Bucket(pub Arc<Mutex<Contents>>);

pub const NAME: &str = "data";

fn modified() -> Option<Timestamp> {
    Some((UNIX_EPOCH + Duration::from_secs(1_700_000_000)).into())
}

async fn collect(body: Option<StreamingBlob>) -> S3Result<Bytes> {
    let Some(body) = body else { return Ok(Bytes::new()) };
    Ok(body.try_collect::<Vec<Bytes>>().await.map_err(|_| s3_error!(BadDigest))?.concat().into())
}

impl Bucket {
    fn get(&self, key: &str) -> S3Result<Stored> {
        self.0.lock().objects.get(key).cloned().ok_or_else(|| s3_error!(NoSuchKey))
    }

    fn copy_source(&self, source: &CopySource, condition: &Option<ETagCondition>) -> S3Result<Stored> {
        let CopySource::Bucket { key, .. } = source else { return Err(s3_error!(InvalidArgument)) };
        self.get(key).and_then(|object| object.check(condition).map(|()| object))
    }

    fn put(
        &self,
        key: String,
        object: Stored,
        if_match: &Option<ETagCondition>,
        if_absent: bool,
    ) -> S3Result<Option<ETag>> {
        let (objects, etag) = (&mut self.0.lock().objects, object.etag());
        match objects.get(&key) {
            Some(_) if if_absent => return Err(s3_error!(PreconditionFailed)),
            Some(old) => old.check(if_match)?,
            None if if_match.is_some() => return Err(s3_error!(NoSuchKey)),
            None => {}
        }
        objects.insert(key, object);
        Ok(etag)
    }

    fn put_part(&self, id: &str, number: i32, body: Bytes) -> S3Result<Option<ETag>> {
        let (part, uploads) = (Stored::new(body, None), &mut self.0.lock().uploads);
        uploads.get_mut(id).ok_or_else(|| s3_error!(NoSuchUpload))?.parts.insert(number, part.clone());
        Ok(part.etag())
    }
}

#[async_trait::async_trait]
impl s3s::auth::S3Auth for Bucket {
    async fn get_secret_key(&self, access_key: &str) -> S3Result<s3s::auth::SecretKey> {
        self.0
            .lock()
            .secrets
            .get(access_key)
            .map(|secret| secret.as_str().into())
            .ok_or_else(|| s3_error!(InvalidAccessKeyId))
    }
}

type Answer<T> = S3Result<S3Response<T>>;

#[async_trait::async_trait]
impl s3s::S3 for Bucket {
    async fn list_objects_v2(&self, request: S3Request<ListObjectsV2Input>) -> Answer<ListObjectsV2Output> {
        let (input, contents) = (request.input, self.0.lock());
        if input.bucket != NAME {
            return Err(s3_error!(NoSuchBucket));
        }
        let encode = |key: &str| match input.encoding_type {
            Some(_) => utf8_percent_encode(key, NON_ALPHANUMERIC).to_string().replace("%20", "+"),
            None => key.to_owned(),
        };
        let prefix = input.prefix.clone().unwrap_or_default();
        let limit = contents.page_size.unwrap_or(1000).min(input.max_keys.unwrap_or(1000) as usize);
        let limit = if contents.first_pages_are_empty && input.continuation_token.is_none() { 0 } else { limit };
        let token = input
            .continuation_token
            .as_deref()
            .map(|token| percent_encoding::percent_decode_str(token).decode_utf8_lossy().into_owned());
        let start = token.or(input.start_after.as_ref().map(|key| format!("{key}\0")));
        let (mut from, mut objects, mut folders) = (start.unwrap_or(prefix.clone()), Vec::new(), Vec::new());
        let next = |from: &str| {
            contents
                .objects
                .range::<str, _>((Bound::Included(from), Bound::Unbounded))
                .next()
                .filter(|(key, _)| key.starts_with(&prefix))
        };
        while let Some((key, object)) = next(&from).filter(|_| objects.len() + folders.len() < limit) {
            if let Some(slash) = key[prefix.len()..].find('/').filter(|_| input.delimiter.is_some()) {
                folders.push(CommonPrefix { prefix: Some(encode(&key[..=prefix.len() + slash])) });
                from = format!("{}0", &key[..prefix.len() + slash]);
            } else {
                let size = Some(object.body.len() as i64);
                objects.push(Object {
                    key: Some(encode(key)),
                    size,
                    e_tag: object.etag(),
                    last_modified: modified(),
                    ..Object::default()
                });
                from = format!("{key}\0");
            }
        }
        Ok(S3Response::new(ListObjectsV2Output {
            is_truncated: Some(next(&from).is_some()),
            next_continuation_token: next(&from).map(|_| utf8_percent_encode(&from, NON_ALPHANUMERIC).to_string()),
            contents: Some(objects),
            common_prefixes: Some(folders),
            encoding_type: input.encoding_type.clone(),
            ..Default::default()
        }))
    }

    async fn head_object(&self, request: S3Request<HeadObjectInput>) -> Answer<HeadObjectOutput> {
        let object = self.get(&request.input.key)?;
        let (content_length, e_tag) = (Some(object.body.len() as i64), object.etag());
        Ok(S3Response::new(HeadObjectOutput {
            version_id: Some(object.etag.clone()),
            checksum_crc32c: object.crc32c.filter(|_| request.input.checksum_mode.is_some()),
            content_length,
            e_tag,
            last_modified: modified(),
            metadata: object.metadata,
            ..Default::default()
        }))
    }

    async fn get_object(&self, request: S3Request<GetObjectInput>) -> Answer<GetObjectOutput> {
        let old = |id: &String| {
            let current = self.get(&request.input.key).ok().filter(|it| it.etag == *id);
            current.or(self.0.lock().old_versions.get(id).cloned()).ok_or_else(|| s3_error!(NoSuchVersion))
        };
        let object = request.input.version_id.as_ref().map_or_else(|| self.get(&request.input.key), old)?;
        object.check(&request.input.if_match)?;
        let size = object.body.len() as u64;
        let range = request.input.range.map(|range| range.check(size)).transpose()?;
        let body = range
            .clone()
            .map_or(object.body.clone(), |range| object.body.slice(range.start as usize..range.end as usize));
        Ok(S3Response::new(GetObjectOutput {
            content_length: Some(body.len() as i64),
            checksum_crc32c: object.crc32c.clone().filter(|_| request.input.checksum_mode.is_some() && range.is_none()),
            content_range: range.map(|range| format!("bytes {}-{}/{size}", range.start, range.end - 1)),
            body: Some(s3s::Body::from(body).into()),
            e_tag: object.etag(),
            last_modified: modified(),
            ..Default::default()
        }))
    }

    async fn put_object(&self, request: S3Request<PutObjectInput>) -> Answer<PutObjectOutput> {
        let input = request.input;
        let object = Stored::new(collect(input.body).await?, input.metadata);
        let e_tag = self.put(input.key, object, &input.if_match, input.if_none_match.is_some())?;
        Ok(S3Response::new(PutObjectOutput { e_tag, ..Default::default() }))
    }

    async fn copy_object(&self, request: S3Request<CopyObjectInput>) -> Answer<CopyObjectOutput> {
        let input = request.input;
        let source = self.copy_source(&input.copy_source, &input.copy_source_if_match)?;
        let metadata = if input.metadata_directive.is_some() { input.metadata } else { source.metadata };
        let e_tag = self.put(input.key, Stored::new(source.body, metadata), &None, false)?;
        let copy_object_result = Some(CopyObjectResult { e_tag, ..Default::default() });
        Ok(S3Response::new(CopyObjectOutput { copy_object_result, ..Default::default() }))
    }

    async fn delete_object(&self, request: S3Request<DeleteObjectInput>) -> Answer<DeleteObjectOutput> {
        let input = request.input;
        let objects = &mut self.0.lock().objects;
        if input.if_match.is_some() {
            objects.get(&input.key).ok_or_else(|| s3_error!(NoSuchKey))?.check(&input.if_match)?;
        }
        objects.remove(&input.key);
        Ok(S3Response::new(Default::default()))
    }

    async fn create_multipart_upload(
        &self,
        request: S3Request<CreateMultipartUploadInput>,
    ) -> Answer<CreateMultipartUploadOutput> {
        let id = fastrand::u64(..).to_string();
        self.0.lock().uploads.insert(id.clone(), Upload { metadata: request.input.metadata, parts: BTreeMap::new() });
        Ok(S3Response::new(CreateMultipartUploadOutput { upload_id: Some(id), ..Default::default() }))
    }

    async fn upload_part(&self, request: S3Request<UploadPartInput>) -> Answer<UploadPartOutput> {
        let input = request.input;
        let e_tag = self.put_part(&input.upload_id, input.part_number, collect(input.body).await?)?;
        Ok(S3Response::new(UploadPartOutput { e_tag, ..Default::default() }))
    }

    async fn upload_part_copy(&self, request: S3Request<UploadPartCopyInput>) -> Answer<UploadPartCopyOutput> {
        let input = request.input;
        let source = self.copy_source(&input.copy_source, &input.copy_source_if_match)?.body;
        let range = Range::parse(&input.copy_source_range.unwrap()).unwrap().check(source.len() as u64)?;
        let e_tag =
            self.put_part(&input.upload_id, input.part_number, source.slice(range.start as usize..range.end as usize))?;
        let copy_part_result = Some(CopyPartResult { e_tag, ..Default::default() });
        Ok(S3Response::new(UploadPartCopyOutput { copy_part_result, ..Default::default() }))
    }

    async fn complete_multipart_upload(
        &self,
        request: S3Request<CompleteMultipartUploadInput>,
    ) -> Answer<CompleteMultipartUploadOutput> {
        let input = request.input;
        let (metadata, parts) = self
            .0
            .lock()
            .uploads
            .get(&input.upload_id)
            .map(|it| (it.metadata.clone(), it.parts.clone()))
            .ok_or_else(|| s3_error!(NoSuchUpload))?;
        let mut bodies: Vec<Bytes> = Vec::new();
        for named in input.multipart_upload.and_then(|upload| upload.parts).unwrap_or_default() {
            let part = parts
                .get(&named.part_number.unwrap())
                .filter(|part| part.etag() == named.e_tag)
                .ok_or_else(|| s3_error!(InvalidPart))?;
            if bodies.last().is_some_and(|before| before.len() < SMALLEST_PART_BYTES) {
                return Err(s3_error!(EntityTooSmall));
            }
            bodies.push(part.body.clone());
        }
        let object = Stored {
            body: bodies.concat().into(),
            etag: format!("{}-{}", input.upload_id, bodies.len()),
            metadata,
            generation: fastrand::u64(1..1 << 50),
            ..Stored::default()
        };
        let e_tag = self.put(input.key, object, &input.if_match, input.if_none_match.is_some())?;
        self.0.lock().uploads.remove(&input.upload_id);
        Ok(S3Response::new(CompleteMultipartUploadOutput { e_tag, ..Default::default() }))
    }

    async fn abort_multipart_upload(
        &self,
        request: S3Request<AbortMultipartUploadInput>,
    ) -> Answer<AbortMultipartUploadOutput> {
        self.0.lock().uploads.remove(&request.input.upload_id).ok_or_else(|| s3_error!(NoSuchUpload))?;
        Ok(S3Response::new(Default::default()))
    }
}
