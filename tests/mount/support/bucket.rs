//! An S3 bucket in memory. The `s3s` crate speaks the protocol and checks the signatures.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::HeaderMap;
use md5::{Digest, Md5};
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use s3s::dto::*;
use s3s::{S3Request, S3Response, S3Result, s3_error};
use unicode_normalization::UnicodeNormalization;

use super::dialect::{Conditions, Dialect};

const SMALLEST_PART_BYTES: usize = 5 << 20;

pub type Tags = BTreeMap<String, String>;

fn labels_in(headers: &HeaderMap) -> HeaderMap {
    const STARTS: [&str; 4] =
        ["x-amz-meta-", "x-amz-server-side-encryption", "x-amz-storage-class", "x-amz-encryption-"];
    const NAMES: [&str; 4] = ["content-type", "content-encoding", "content-disposition", "cache-control"];
    let is_label = |name: &str| NAMES.contains(&name) || STARTS.iter().any(|start| name.starts_with(start));
    headers
        .iter()
        .filter(|(name, _)| is_label(name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

fn tags_in(headers: &HeaderMap) -> Tags {
    let tags = headers.get("x-amz-tagging").map_or(&[][..], |value| value.as_bytes());
    url::form_urlencoded::parse(tags).into_owned().collect()
}

#[derive(Clone, Default)]
pub struct Stored {
    pub body: Bytes,
    etag: String,
    /// The headers that it was written with and that a HEAD gives back: its metadata, content type and so on.
    pub labels: HeaderMap,
    pub tags: Tags,
    pub crc32c: Option<String>,
    pub generation: u64,
    /// One that a test has put in directly has none, and counts as years old.
    written_at: Option<SystemTime>,
    pub google_hash: Arc<std::sync::OnceLock<String>>,
}
impl Stored {
    pub fn new(body: Bytes) -> Self {
        let etag = Md5::digest(&body).iter().map(|byte| format!("{byte:02x}")).collect();
        Self { body, etag, generation: fastrand::u64(1..1 << 50), ..Stored::default() }
    }

    fn written_with(body: Bytes, headers: &HeaderMap) -> Self {
        Self {
            labels: labels_in(headers),
            tags: tags_in(headers),
            written_at: Some(SystemTime::now()),
            ..Self::new(body)
        }
    }

    fn modified(&self) -> Option<Timestamp> {
        Some(self.written_at.unwrap_or(UNIX_EPOCH + Duration::from_secs(1_700_000_000)).into())
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(|value| std::str::from_utf8(value.as_bytes()).unwrap())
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
    /// It has no body yet.
    object: Stored,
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
    pub dialect: Dialect,
    /// The token of a directory bucket's only valid session is this number.
    pub session: u32,
}

impl Contents {
    pub fn stored_key(&self, key: &str) -> String {
        if self.dialect.composes_names { key.nfc().collect() } else { key.to_owned() }
    }

    pub fn keep_version(&mut self, key: &str) {
        self.old_versions.insert(self.objects[key].etag.clone(), self.objects[key].clone());
    }
}

#[derive(Clone, Default)]
pub struct Bucket(pub Arc<Mutex<Contents>>);

pub const NAME: &str = "data";

async fn collect(body: Option<StreamingBlob>) -> S3Result<Bytes> {
    let Some(body) = body else { return Ok(Bytes::new()) };
    Ok(body.try_collect::<Vec<Bytes>>().await.map_err(|_| s3_error!(BadDigest))?.concat().into())
}

fn check_conditions(current: Option<&Stored>, headers: &HeaderMap) -> S3Result<()> {
    let expected = headers.get("if-match").map(|etag| etag.to_str().unwrap().trim_matches('"'));
    match (current, expected) {
        (Some(_), _) if headers.contains_key("if-none-match") => Err(s3_error!(PreconditionFailed)),
        (Some(object), Some(etag)) if object.etag != etag => Err(s3_error!(PreconditionFailed)),
        (None, Some(_)) => Err(s3_error!(NoSuchKey)),
        _ => Ok(()),
    }
}

impl Bucket {
    fn get(&self, key: &str) -> S3Result<Stored> {
        let contents = self.0.lock();
        let missing = if contents.dialect.denies_missing_keys { s3_error!(AccessDenied) } else { s3_error!(NoSuchKey) };
        contents.objects.get(&contents.stored_key(key)).cloned().ok_or(missing)
    }

    fn dialect(&self) -> Dialect {
        self.0.lock().dialect
    }

    fn copy_source(&self, source: &CopySource, condition: &Option<ETagCondition>) -> S3Result<Stored> {
        let (CopySource::Bucket { key, .. } | CopySource::AccessPoint { key, .. }) = source else {
            return Err(s3_error!(InvalidArgument));
        };
        let object = self.get(key)?;
        if !self.dialect().ignores_source_conditions {
            object.check(condition)?;
        }
        Ok(object)
    }

    /// `headers` have the conditions.
    fn put(&self, key: &str, object: Stored, headers: &HeaderMap, conditions: Conditions) -> S3Result<Option<ETag>> {
        let mut contents = self.0.lock();
        let key = contents.stored_key(key);
        if conditions != Conditions::Ignored {
            check_conditions(contents.objects.get(&key), headers)?;
        }
        let etag = object.etag();
        contents.objects.insert(key, object);
        Ok(etag)
    }

    fn put_part(&self, id: &str, number: i32, body: Bytes) -> S3Result<Option<ETag>> {
        let (part, uploads) = (Stored::new(body), &mut self.0.lock().uploads);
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

/// The order is that of the keys' hashes, and a token is the last hash of a page.
fn list_in_no_order(
    contents: &Contents,
    input: &ListObjectsV2Input,
    limit: usize,
    encode: impl Fn(&str) -> String,
) -> ListObjectsV2Output {
    let prefix = input.prefix.clone().unwrap_or_default();
    let mut by_hash = BTreeMap::new();
    for (key, object) in contents.objects.range(prefix.clone()..).take_while(|(key, _)| key.starts_with(&prefix)) {
        let slash = key[prefix.len()..].find('/');
        let key = slash.map_or(key.as_str(), |slash| &key[..=prefix.len() + slash]);
        by_hash.insert(blake3::hash(key.as_bytes()).to_string(), (key, slash.is_none().then_some(object)));
    }
    let after = input.continuation_token.clone().unwrap_or_default();
    let mut rest = by_hash.into_iter().filter(|(hash, _)| *hash > after);
    let page: Vec<_> = rest.by_ref().take(limit).collect();
    let is_truncated = rest.next().is_some();
    let objects = page.iter().filter_map(|(_, (key, object))| {
        let size = Some(object.as_ref()?.body.len() as i64);
        let e_tag = object.as_ref()?.etag();
        Some(Object {
            key: Some(encode(key)),
            size,
            e_tag,
            last_modified: object.as_ref()?.modified(),
            ..Object::default()
        })
    });
    let folders = page.iter().filter(|(_, (_, object))| object.is_none());
    ListObjectsV2Output {
        is_truncated: Some(is_truncated),
        next_continuation_token: is_truncated.then(|| page.last().map_or("0".into(), |(hash, _)| hash.clone())),
        contents: Some(objects.collect()),
        common_prefixes: Some(folders.map(|(_, (key, _))| CommonPrefix { prefix: Some(encode(key)) }).collect()),
        encoding_type: input.encoding_type.clone(),
        ..Default::default()
    }
}

type Answer<T> = S3Result<S3Response<T>>;

#[async_trait::async_trait]
impl s3s::S3 for Bucket {
    async fn list_objects_v2(&self, request: S3Request<ListObjectsV2Input>) -> Answer<ListObjectsV2Output> {
        let (input, contents) = (request.input, self.0.lock());
        if !input.bucket.starts_with(NAME) {
            return Err(s3_error!(NoSuchBucket));
        }
        let encode = |key: &str| match input.encoding_type {
            Some(_) => utf8_percent_encode(key, NON_ALPHANUMERIC).to_string().replace("%20", "+"),
            None => key.to_owned(),
        };
        let prefix = input.prefix.clone().unwrap_or_default();
        let limit = contents.page_size.unwrap_or(1000).min(input.max_keys.unwrap_or(1000) as usize);
        let limit = if contents.first_pages_are_empty && input.continuation_token.is_none() { 0 } else { limit };
        if contents.dialect.lists_in_no_order {
            return Ok(S3Response::new(list_in_no_order(&contents, &input, limit, encode)));
        }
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
                    last_modified: object.modified(),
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
        let mut headers = object.labels.clone();
        if !object.tags.is_empty() {
            headers.insert("x-amz-tagging-count", object.tags.len().into());
        }
        let output = HeadObjectOutput {
            version_id: Some(object.etag.clone()),
            checksum_crc32c: object.crc32c.clone().filter(|_| request.input.checksum_mode.is_some()),
            content_length,
            e_tag,
            last_modified: object.modified(),
            ..Default::default()
        };
        Ok(S3Response::with_headers(output, headers))
    }

    async fn get_object_tagging(&self, request: S3Request<GetObjectTaggingInput>) -> Answer<GetObjectTaggingOutput> {
        let tags = self.get(&request.input.key)?.tags.into_iter();
        let tag_set = tags.map(|(key, value)| Tag { key: Some(key), value: Some(value) }).collect();
        Ok(S3Response::new(GetObjectTaggingOutput { tag_set, ..Default::default() }))
    }

    async fn put_object_tagging(&self, request: S3Request<PutObjectTaggingInput>) -> Answer<PutObjectTaggingOutput> {
        let tags =
            request.input.tagging.tag_set.into_iter().map(|tag| (tag.key.unwrap(), tag.value.unwrap_or_default()));
        self.0.lock().objects.get_mut(&request.input.key).ok_or_else(|| s3_error!(NoSuchKey))?.tags = tags.collect();
        Ok(S3Response::new(Default::default()))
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
            last_modified: object.modified(),
            ..Default::default()
        }))
    }

    async fn put_object(&self, request: S3Request<PutObjectInput>) -> Answer<PutObjectOutput> {
        let input = request.input;
        let object = Stored::written_with(collect(input.body).await?, &request.headers);
        let e_tag = self.put(&input.key, object, &request.headers, self.dialect().on_puts)?;
        Ok(S3Response::new(PutObjectOutput { e_tag, ..Default::default() }))
    }

    async fn copy_object(&self, request: S3Request<CopyObjectInput>) -> Answer<CopyObjectOutput> {
        let input = request.input;
        let source = self.copy_source(&input.copy_source, &input.copy_source_if_match)?;
        let labels = if input.metadata_directive.is_some() { labels_in(&request.headers) } else { source.labels };
        let tags = if self.dialect().drops_tags_of_copies_and_parts { Tags::new() } else { source.tags };
        let copy = Stored { labels, tags, written_at: Some(SystemTime::now()), ..Stored::new(source.body) };
        let e_tag = self.put(&input.key, copy, &request.headers, self.dialect().on_copies)?;
        let copy_object_result = Some(CopyObjectResult { e_tag, ..Default::default() });
        Ok(S3Response::new(CopyObjectOutput { copy_object_result, ..Default::default() }))
    }

    async fn delete_object(&self, request: S3Request<DeleteObjectInput>) -> Answer<DeleteObjectOutput> {
        let mut contents = self.0.lock();
        let key = contents.stored_key(&request.input.key);
        if contents.dialect.on_deletes != Conditions::Ignored {
            check_conditions(contents.objects.get(&key), &request.headers)?;
        }
        contents.objects.remove(&key);
        Ok(S3Response::new(Default::default()))
    }

    async fn create_multipart_upload(
        &self,
        request: S3Request<CreateMultipartUploadInput>,
    ) -> Answer<CreateMultipartUploadOutput> {
        let id = fastrand::u64(..).to_string();
        let mut object = Stored::written_with(Bytes::new(), &request.headers);
        if self.dialect().drops_tags_of_copies_and_parts {
            object.tags.clear();
        }
        self.0.lock().uploads.insert(id.clone(), Upload { object, parts: BTreeMap::new() });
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
        let (begun, parts) = self
            .0
            .lock()
            .uploads
            .get(&input.upload_id)
            .map(|it| (it.object.clone(), it.parts.clone()))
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
        let object =
            Stored { body: bodies.concat().into(), etag: format!("{}-{}", input.upload_id, bodies.len()), ..begun };
        let e_tag = self.put(&input.key, object, &request.headers, self.dialect().on_completions)?;
        let e_tag = e_tag.filter(|_| !self.dialect().completes_without_etag);
        self.0.lock().uploads.remove(&input.upload_id);
        Ok(S3Response::new(CompleteMultipartUploadOutput { e_tag, key: Some(input.key), ..Default::default() }))
    }

    async fn abort_multipart_upload(
        &self,
        request: S3Request<AbortMultipartUploadInput>,
    ) -> Answer<AbortMultipartUploadOutput> {
        self.0.lock().uploads.remove(&request.input.upload_id).ok_or_else(|| s3_error!(NoSuchUpload))?;
        Ok(S3Response::new(Default::default()))
    }
}
