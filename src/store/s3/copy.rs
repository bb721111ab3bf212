//! Copies inside an S3 bucket, of any size, that keep the object's labels.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;

use super::dialect::Quirk;
use super::requests::{Requests, send_for_receipt};
use super::tags::TAGGING;
use crate::store::conditions::LARGEST_OBJECT_TO_ASK_WITH;
use crate::store::error::{Result, StoreError, found};
use crate::store::http::header;
use crate::store::object::{ObjectVersion, PartTag, PutTarget, UploadId};
use crate::store::rest::{Headers, version_in};

/// S3 copies 5 GiB at most in one request. Smaller parts, in parallel, are also faster.
pub const COPY_PART_BYTES: u64 = 256 << 20;
// A copy in parts checks its destination itself, and so could not tell `Store` what the store does with a condition.
const _: () = assert!(LARGEST_OBJECT_TO_ASK_WITH <= COPY_PART_BYTES);
const PARALLEL_COPY_PARTS: usize = 16;
pub const COPY_SOURCE: &str = "x-amz-copy-source";

/// One attempt at copying one version of an object.
pub struct Copier<'a> {
    requests: &'a Requests,
    from: &'a str,
    version: &'a ObjectVersion,
    /// The source's `Last-Modified`.
    modified: Option<String>,
    target: &'a PutTarget,
    /// The new object's labels and metadata.
    headers: Headers,
}

impl<'a> Copier<'a> {
    /// Looks at the source. Some stores ignore the condition on it, and there this look is the only check.
    pub async fn prepare(
        requests: &'a Requests,
        from: &'a str,
        version: &'a ObjectVersion,
        target: &'a PutTarget,
    ) -> Result<Self> {
        let source = requests.headers_of(from).await?;
        if version_in(&source, version.size) != *version {
            return Err(StoreError::Changed);
        }
        let mut labels = requests.labels(from, &source).await?;
        if from != target.key {
            labels = labels.renamed_to(&target.key);
        }
        let headers = requests.headers_for_new_object(target, &labels);
        requests.tags.record(target, &headers);
        let modified = header(&source, "last-modified").map(str::to_owned);
        Ok(Self { requests, from, version, modified, target, headers })
    }

    pub async fn at_once(&self) -> Result<ObjectVersion> {
        // A copy has its source's tags unless it is told otherwise.
        let mut headers = self.headers.clone();
        headers.retain(|name, _| name != TAGGING);
        headers.add("x-amz-metadata-directive", "REPLACE");
        let request = &self.requests.rest.request(Method::PUT, &self.target.key).headers(headers);
        let copy = |source: Headers| {
            let send = move |condition| send_for_receipt(request.clone().headers(source.clone()).headers(condition));
            self.requests.conditionally(&self.target.key, &self.target.expect, send)
        };
        Ok(ObjectVersion::new(&self.with_pinned_source(copy).await?.e_tag, self.version.size))
    }

    async fn has_source_changed(&self) -> bool {
        let source = self.requests.headers_of(self.from).await;
        source.is_ok_and(|source| version_in(&source, self.version.size) != *self.version)
    }

    /// On a store that cannot copy parts, it copies the object at once.
    pub async fn in_parts(&self) -> Result<ObjectVersion> {
        if self.requests.dialect.has(Quirk::NoPartCopies) {
            return self.at_once().await;
        }
        let upload = self.requests.begin_upload(&self.target.key, self.headers.clone()).await?;
        let parts = self.with_pinned_source(|source| self.copy_parts(source, &upload)).await;
        let cannot_copy_parts = matches!(parts, Err(StoreError::Unsupported(_)));
        let outcome = async { self.complete(&upload, &parts?).await }.await;
        if outcome.is_err() {
            // The copy's own error is the one to report.
            let _ = self.requests.abort(&self.target.key, &upload).await;
        }
        if !cannot_copy_parts {
            return outcome;
        }
        let version = self.at_once().await?;
        self.requests.dialect.record(Quirk::NoPartCopies);
        Ok(version)
    }

    /// Calls `copy` with the headers that name the source, and with the strictest condition on it that the store takes.
    async fn with_pinned_source<T, F>(&self, copy: impl Fn(Headers) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let source = |condition: Option<(&str, String)>| {
            let mut headers = Headers::default();
            headers.add(COPY_SOURCE, self.requests.address.copy_source(self.from));
            if let Some((name, value)) = condition {
                headers.add(name, value);
            }
            headers
        };
        // Where only the ETags of multipart uploads are refused, the others still make the better condition.
        let dialect = &self.requests.dialect;
        let is_multipart = self.version.etag().contains('-');
        if !(dialect.has(Quirk::NoEtagOnCopySource) && is_multipart) {
            match copy(source(Some(("x-amz-copy-source-if-match", self.version.quoted_etag())))).await {
                Err(error) if error.may_refuse_etag() => {}
                // SeaweedFS fails the right ETag of some multipart uploads.
                Err(StoreError::Changed) if is_multipart && !self.has_source_changed().await => {}
                outcome => return outcome,
            }
        }
        let by_time = self.modified.clone().map(|time| ("x-amz-copy-source-if-unmodified-since", time));
        let answer = match copy(source(by_time)).await {
            Err(StoreError::Unsupported(_)) => copy(source(None)).await?,
            outcome => outcome?,
        };
        dialect.record(Quirk::NoEtagOnCopySource);
        Ok(answer)
    }

    async fn copy_parts(&self, source: Headers, upload: &UploadId) -> Result<Vec<PartTag>> {
        let size = self.version.size;
        let part_bytes = COPY_PART_BYTES.max(size.div_ceil(super::SIZE_LIMITS.parts));
        let copies = (0..size).step_by(part_bytes as usize).enumerate().map(|(index, first)| {
            let last = size.min(first + part_bytes) - 1;
            let request = self.requests.part_request(&self.target.key, upload, index).headers(source.clone());
            send_for_receipt(request.header("x-amz-copy-source-range", format!("bytes={first}-{last}")))
        });
        let receipts = stream::iter(copies).buffered(PARALLEL_COPY_PARTS);
        receipts.map_ok(|receipt| PartTag(receipt.e_tag)).try_collect().await
    }

    /// The parts have taken long, so both ends are looked at again. Otherwise a store that ignores conditions could
    /// join parts of two versions, or overwrite what has come meanwhile.
    async fn complete(&self, upload: &UploadId, parts: &[PartTag]) -> Result<ObjectVersion> {
        let (source, destination) =
            tokio::join!(self.requests.headers_of(self.from), self.requests.headers_of(&self.target.key));
        let destination =
            found(destination)?.map(|headers| self.requests.rest.head_from(&self.target.key, &headers)).transpose()?;
        let is_as_expected = self.target.expect.allows(destination.as_ref().map(|head| &head.version));
        if version_in(&source?, self.version.size) != *self.version || !is_as_expected {
            return Err(StoreError::Changed);
        }
        self.requests.complete(self.target, upload, parts, self.version.size).await
    }
}
