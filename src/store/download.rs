//! One ranged GET that resumes where it broke off.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;

use super::Object;
use super::backend::{ByteStream, Get};
use super::checksum::Checksum;
use super::error::{Result, StoreError};
use super::retry::Attempts;

pub struct Download<'a> {
    object: &'a Object,
    /// What has not arrived yet.
    range: Range<u64>,
    body: Option<ByteStream>,
    arrived: Bytes,
    version_id: Option<&'a str>,
    wants_checksum: bool,
    /// The store's, once it has been given.
    pub checksum: Option<Checksum>,
}

impl<'a> Download<'a> {
    pub(super) fn new(object: &'a Object, range: Range<u64>) -> Self {
        Self {
            object,
            range,
            body: None,
            arrived: Bytes::new(),
            version_id: None,
            wants_checksum: false,
            checksum: None,
        }
    }

    pub fn of_version(self, id: Option<&'a str>) -> Self {
        Self { version_id: id, ..self }
    }

    /// The range must be the whole object.
    pub fn with_checksum(self) -> Self {
        Self { wants_checksum: true, ..self }
    }

    /// Exactly the next `length` bytes, all of the object's version.
    pub async fn read(&mut self, length: usize) -> Result<Bytes> {
        let store = &self.object.store;
        let mut attempts = store.retrier.attempts();
        let mut bytes = Vec::new();
        while bytes.len() < length {
            if !self.arrived.is_empty() {
                bytes.reserve_exact(length - bytes.len());
                bytes.extend_from_slice(&self.arrived.split_to(self.arrived.len().min(length - bytes.len())));
            } else if let Err(error) = self.receive(&mut attempts).await {
                attempts.recover_from(error, &*store.backend).await?;
            }
        }
        if self.range.is_empty()
            && let Some(mut body) = self.body.take()
        {
            // A connection goes back to the pool only when its body has been seen to end.
            let _ = tokio::time::timeout(Duration::from_millis(100), body.next()).await;
        }
        Ok(bytes.into())
    }

    async fn receive(&mut self, attempts: &mut Attempts<'_>) -> Result<()> {
        let Object { store, key, version } = self.object;
        let mut body = match self.body.take() {
            Some(body) => body,
            None => {
                store.traffic.gets.add(1);
                let key = store.whole_key(key);
                let wants_checksum = self.wants_checksum && self.range.start == 0;
                let get =
                    Get { key: &key, version, version_id: self.version_id, range: self.range.clone(), wants_checksum };
                let (body, checksum) = attempts.request(Duration::ZERO, store.backend.get(get)).await?;
                self.checksum = self.checksum.take().or(checksum);
                body
            }
        };
        let cut_short = || Err(StoreError::Unavailable("the response was cut short".into()));
        let next = async { body.next().await.unwrap_or_else(cut_short) };
        self.arrived = attempts.within_patience(Duration::ZERO, next).await?;
        self.range.start += self.arrived.len() as u64;
        store.traffic.downloaded_bytes.add(self.arrived.len() as u64);
        self.body = Some(body);
        Ok(())
    }
}
