//! The single requests to an S3 bucket that more than one operation needs, each in the form that the store takes.

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use quick_xml::escape::partial_escape;
use serde::Deserialize;

use super::address::BucketAddress;
use super::dialect::{Dialect, Quirk};
use super::tags::{SentTags, TAGGING, has_tags};
use crate::store::classify::classify;
use crate::store::error::{Result, StoreError, found};
use crate::store::labels::{CONTENT_HEADERS, Labels};
use crate::store::listing::{parse_s3, parse_tags, parse_xml};
use crate::store::object::{ObjectVersion, Page, PartTag, Precondition, PutOptions, PutTarget, UploadId};
use crate::store::rest::{Headers, RestClient, RestRequest, RestResponse, version_in};

const ENCRYPTION: &str = "x-amz-server-side-encryption";
const KMS_KEY: &str = "x-amz-server-side-encryption-aws-kms-key-id";
const BUCKET_KEY: &str = "x-amz-server-side-encryption-bucket-key-enabled";
const STORAGE_CLASS: &str = "x-amz-storage-class";
const OTHER_LABELS: [&str; 5] = [ENCRYPTION, KMS_KEY, BUCKET_KEY, STORAGE_CLASS, "x-amz-website-redirect-location"];

pub struct Requests {
    pub rest: RestClient,
    pub address: BucketAddress,
    pub dialect: Dialect,
    pub tags: SentTags,
    pub put_options: PutOptions,
}

impl Requests {
    pub fn list_request(&self, prefix: &str) -> RestRequest<'_> {
        self.rest
            .request(Method::GET, "")
            .query("delimiter", "/")
            // XML cannot carry every key.
            .query("encoding-type", "url")
            .query("list-type", "2")
            .query("prefix", prefix)
    }

    pub async fn list(&self, request: RestRequest<'_>) -> Result<Page> {
        let page = parse_s3(&request.send().await?.body)?;
        if !is_in_order(&page) {
            self.dialect.record(Quirk::UnorderedListings);
        }
        Ok(page)
    }

    /// Finds out what a refusal to read `key` means, where it does not say.
    pub async fn explained<T>(&self, key: &str, outcome: Result<T>) -> Result<T> {
        let outcome = match outcome {
            Err(error) if error.is_bare_bad_request() => Err(self.reason_for_bad_head(key, error).await),
            outcome => outcome,
        };
        self.unless_absent(key, outcome).await
    }

    /// An answer to HEAD has no body, and a 400 may mean an expired token, throttling, or a key that only its owner
    /// has. The answer to a GET says which.
    async fn reason_for_bad_head(&self, key: &str, error: StoreError) -> StoreError {
        match (self.rest.request(Method::GET, key).header("range", "bytes=0-0").send_streaming().await, error) {
            // It has passed, or this is an empty object, which has no first byte.
            (Ok(_) | Err(StoreError::Changed), StoreError::Rejected(cause)) => StoreError::Unavailable(cause),
            (Err(explained), _) => explained,
            (Ok(_), error) => error,
        }
    }

    /// Under a policy that allows listing only some prefixes, a store denies a request for a key that has no object.
    /// A listing tells that from a real denial.
    async fn unless_absent<T>(&self, key: &str, outcome: Result<T>) -> Result<T> {
        if !outcome.as_ref().is_err_and(StoreError::is_forbidden) || self.address.is_directory_bucket {
            return outcome;
        }
        let page = match self.list(self.list_request(key).query("max-keys", "2")).await {
            Ok(page) => page,
            Err(error @ StoreError::Unavailable(_)) => return Err(error),
            Err(_) => return outcome,
        };
        // A key sorts before all others that start with it.
        let would_be_listed =
            page.next.is_none() || (!page.items.is_empty() && !self.dialect.has(Quirk::UnorderedListings));
        if would_be_listed && page.items.iter().all(|item| item.key != key) {
            Err(StoreError::NotFound)
        } else {
            outcome
        }
    }

    pub async fn headers_of(&self, key: &str) -> Result<HeaderMap> {
        self.explained(key, self.rest.headers_of(key).await).await
    }

    /// `headers` are the answer to a HEAD of the key.
    pub async fn labels(&self, key: &str, headers: &HeaderMap) -> Result<Labels> {
        let is_label =
            |name: &str| self.rest.is_metadata(name) || CONTENT_HEADERS.contains(&name) || OTHER_LABELS.contains(&name);
        let mut labels = Headers::default();
        labels.inherit(headers, is_label);
        if has_tags(headers) {
            let response = self.rest.request(Method::GET, key).query("tagging", "").send().await;
            let response = response.map_err(|error| error.while_doing("reading its tags, to keep them"))?;
            labels.add_if_set(TAGGING, parse_tags(&response.body)?.as_deref());
        }
        Ok(Labels(labels))
    }

    /// What the mount's settings ask for wins over what the object had.
    pub fn headers_for_new_object(&self, target: &PutTarget, labels: &Labels) -> Headers {
        let PutOptions { encryption, kms_key_id, storage_class } = &self.put_options;
        let mut headers = self.rest.metadata_headers(&target.metadata);
        headers.add_if_set(ENCRYPTION, encryption.map(|encryption| encryption.name()));
        headers.add_if_set(KMS_KEY, kms_key_id.as_deref());
        headers.add_if_set(STORAGE_CLASS, storage_class.as_deref());
        labels.fill_in(&mut headers, &target.key);
        if !headers.get(ENCRYPTION).is_some_and(|kind| kind.starts_with("aws:kms")) {
            headers.retain(|name, _| name != KMS_KEY && name != BUCKET_KEY);
        }
        headers
    }

    /// Calls `send` with the headers that state `expect` of the object at `key`.
    pub async fn conditionally<T, F>(&self, key: &str, expect: &Precondition, send: impl Fn(Headers) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut standard = Headers::default();
        standard.add_precondition(expect);
        let Precondition::Version(version) = expect else { return send(standard).await };
        if !self.dialect.has(Quirk::BareEtags) {
            match send(standard).await {
                Err(StoreError::Changed) if self.has_version(key, version).await? => {}
                outcome => return outcome,
            }
        }
        let mut bare = Headers::default();
        bare.add("if-match", version.etag());
        let answer = send(bare).await?;
        self.dialect.record(Quirk::BareEtags);
        Ok(answer)
    }

    async fn has_version(&self, key: &str, version: &ObjectVersion) -> Result<bool> {
        match found(self.headers_of(key).await) {
            Ok(headers) => Ok(headers.is_some_and(|headers| version_in(&headers, version.size) == *version)),
            Err(StoreError::Denied(_)) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// The signature already covers a body, so an MD5 is computed only for a bucket that insists.
    pub async fn upload(&self, request: RestRequest<'_>, body: &Bytes) -> Result<RestResponse> {
        if !self.dialect.has(Quirk::NeedsChecksums) {
            match request.clone().body(body.clone()).send().await {
                Err(error) if error.asks_for_checksum() => {}
                outcome => return outcome,
            }
        }
        let response = request.body_with_md5(body.clone()).await.send().await?;
        self.dialect.record(Quirk::NeedsChecksums);
        Ok(response)
    }

    pub async fn begin_upload(&self, key: &str, headers: Headers) -> Result<UploadId> {
        let request = self.rest.request(Method::POST, key).query("uploads", "").headers(headers);
        Ok(UploadId(send_for_receipt(request).await?.upload_id))
    }

    /// The first part has the index 0.
    pub fn part_request(&self, key: &str, upload: &UploadId, index: usize) -> RestRequest<'_> {
        self.rest.request(Method::PUT, key).query("partNumber", &(index + 1).to_string()).query("uploadId", &upload.0)
    }

    pub async fn complete(
        &self,
        target: &PutTarget,
        upload: &UploadId,
        parts: &[PartTag],
        size: u64,
    ) -> Result<ObjectVersion> {
        let request = self.rest.request(Method::POST, &target.key).query("uploadId", &upload.0);
        let request = request.body(list_of_parts(parts));
        let send = |condition| send_for_receipt(request.clone().headers(condition));
        let receipt = match self.conditionally(&target.key, &target.expect, send).await {
            // This upload can then never be completed, just as if it were gone.
            Err(error) if error.has_code("ConditionalRequestConflict") => return Err(StoreError::NotFound),
            outcome => outcome?,
        };
        if !receipt.e_tag.is_empty() {
            return Ok(ObjectVersion::new(&receipt.e_tag, size));
        }
        // Ceph leaves the ETag out. Somebody else's object must not pass for this one.
        let head = self.rest.head_from(&target.key, &self.headers_of(&target.key).await?)?;
        let is_ours = head.metadata.writer == target.metadata.writer && head.version.size == size;
        if is_ours { Ok(head.version) } else { Err(StoreError::Changed) }
    }

    pub async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        self.rest.request(Method::DELETE, key).query("uploadId", &upload.0).send().await?;
        Ok(())
    }
}

/// A page has its objects and then its folders. Stores differ in where they sort a folder's slash, and a key that is
/// not UTF-8 has lost its place.
fn is_in_order(page: &Page) -> bool {
    let keys = || page.items.iter().map(|item| item.key.as_str()).filter(|key| !key.contains('\0'));
    let folders = || keys().filter(|key| key.ends_with('/'));
    let are_folders_in_order = folders().is_sorted() || folders().map(|key| &key[..key.len() - 1]).is_sorted();
    are_folders_in_order && keys().filter(|key| !key.ends_with('/')).is_sorted()
}

fn list_of_parts(parts: &[PartTag]) -> Bytes {
    let mut body = String::from("<CompleteMultipartUpload>");
    for (number, tag) in (1..).zip(parts) {
        let tag = partial_escape(&tag.0);
        body += &format!("<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>");
    }
    body += "</CompleteMultipartUpload>";
    body.into()
}

/// The body of the answer to a copy, or to the start or the end of a multipart upload.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Receipt {
    pub e_tag: String,
    pub upload_id: String,
    key: String,
    /// It is set if the body is an error.
    code: String,
}

/// For requests that can take long: they answer 200 at once, and may then put an error in the body.
pub async fn send_for_receipt(request: RestRequest<'_>) -> Result<Receipt> {
    let response = request.send().await?;
    let body = response.body.trim_ascii_start();
    let receipt: Receipt = parse_xml(body).unwrap_or_default();
    let has_result = [&receipt.e_tag, &receipt.upload_id, &receipt.key].iter().any(|field| !field.is_empty());
    let status = match receipt.code.as_str() {
        "" if has_result => return Ok(receipt),
        "PreconditionFailed" => StatusCode::PRECONDITION_FAILED,
        "NoSuchUpload" | "NoSuchKey" => StatusCode::NOT_FOUND,
        "AccessDenied" => StatusCode::FORBIDDEN,
        "InvalidPart" | "EntityTooSmall" | "EntityTooLarge" => StatusCode::BAD_REQUEST,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    Err(classify(status, &response.headers, body))
}
