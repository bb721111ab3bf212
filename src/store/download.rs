//! One ranged GET that resumes where it broke off.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;

use super::Traffic;
use super::backend::{ByteStream, Get, ReadBackend};
use super::checksum::Checksum;
use super::error::{ProtocolError, Result, StoreError};
use super::object::ObjectVersion;
use super::retry::{Attempts, Retrier};

/// How long to wait for the end of a body whose last byte has arrived.
const END_OF_BODY_TIMEOUT: Duration = Duration::from_millis(100);

/// Yields a range of one version of an object, in order and with no gap, over as many requests as that takes.
pub struct Download<'a> {
    backend: &'a dyn ReadBackend,
    retrier: &'a Retrier,
    traffic: &'a Traffic,
    /// The whole key in the bucket.
    key: String,
    version: &'a ObjectVersion,
    version_id: Option<&'a str>,
    wants_checksum: bool,
    /// What has not arrived yet.
    missing: Range<u64>,
    /// The response in progress. Its next byte is the first of `missing`.
    body: Option<ByteStream>,
    /// What has arrived and has not been read yet.
    buffered: Bytes,
    /// The store's checksum, once it has been given.
    pub checksum: Option<Checksum>,
}

impl<'a> Download<'a> {
    pub(super) fn new(
        backend: &'a dyn ReadBackend,
        retrier: &'a Retrier,
        traffic: &'a Traffic,
        key: String,
        version: &'a ObjectVersion,
        range: Range<u64>,
    ) -> Self {
        Self {
            backend,
            retrier,
            traffic,
            key,
            version,
            version_id: None,
            wants_checksum: false,
            missing: range,
            body: None,
            buffered: Bytes::new(),
            checksum: None,
        }
    }

    /// With a `Head::version_id`, it reads the version even after it has been replaced.
    pub fn of_version(self, id: Option<&'a str>) -> Self {
        Self { version_id: id, ..self }
    }

    /// Asks for the store's checksum too. The range must be the whole object.
    pub fn with_checksum(self) -> Self {
        debug_assert_eq!(self.missing, 0..self.version.size, "a checksum covers the whole object");
        Self { wants_checksum: true, ..self }
    }

    /// Exactly the next `length` bytes, all of the object's version.
    pub async fn read(&mut self, length: usize) -> Result<Bytes> {
        let mut attempts = self.retrier.attempts();
        let mut bytes = Vec::new();
        while bytes.len() < length {
            if !self.buffered.is_empty() {
                let wanted = length - bytes.len();
                // The memory is taken only once data arrives.
                bytes.reserve_exact(wanted);
                bytes.extend_from_slice(&self.buffered.split_to(wanted.min(self.buffered.len())));
            } else if let Err(error) = self.receive(&mut attempts).await {
                attempts.recover_from(error, self.backend).await?;
            }
        }
        if self.missing.is_empty()
            && let Some(mut body) = self.body.take()
        {
            // A connection goes back to the pool only when its body has been seen to end.
            let _ = tokio::time::timeout(END_OF_BODY_TIMEOUT, body.next()).await;
        }
        Ok(bytes.into())
    }

    /// Buffers the next bytes. After an error there is no body, so the next call sends a new request.
    async fn receive(&mut self, attempts: &mut Attempts<'_>) -> Result<()> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.request_missing(attempts).await?,
        };
        let cut_short = || Err(StoreError::Unavailable(ProtocolError::CutShort.into()));
        let next = async { body.next().await.unwrap_or_else(cut_short) };
        self.buffered = attempts.with_timeout(Duration::ZERO, next).await?;
        self.missing.start += self.buffered.len() as u64;
        self.traffic.downloaded_bytes.add(self.buffered.len() as u64);
        self.body = Some(body);
        Ok(())
    }

    async fn request_missing(&mut self, attempts: &mut Attempts<'_>) -> Result<ByteStream> {
        self.traffic.gets.add(1);
        let get = Get {
            key: &self.key,
            version: self.version,
            version_id: self.version_id,
            range: self.missing.clone(),
            wants_checksum: self.wants_checksum && self.missing.start == 0,
        };
        let (body, checksum) = attempts.read(self.backend.get(get)).await?;
        if self.checksum.is_none() {
            self.checksum = checksum;
        }
        Ok(body)
    }
}
