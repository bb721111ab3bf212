//! Typed calls to one address, and reading their replies.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;

use super::error::{DeclineReason, PeerError, UnreachableReason};
use super::{Link, Network, ReplyChunks};
use crate::group::wire::{self, MAX_MESSAGE_BYTES, NodeId, PeerCall};

type Result<T> = std::result::Result<T, PeerError>;

pub struct PeerClient {
    address: String,
    link: Box<dyn Link>,
}

impl PeerClient {
    pub fn new(network: &dyn Network, address: String, callee: Option<NodeId>) -> Arc<Self> {
        Arc::new(Self { link: network.link(&address, callee), address })
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub async fn call<C: PeerCall>(&self, call: C) -> Result<C::Reply> {
        let bytes = self.send(call.into_envelope().encode()).await?.read_to_end().await?;
        match wire::decode_reply(&bytes) {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(reason)) => Err(DeclineReason::Refused(reason).into()),
            Err(error) => Err(DeclineReason::Malformed(error.to_string()).into()),
        }
    }

    /// Sends an encoded call, and returns as soon as the peer has accepted it.
    pub async fn send(&self, call: Bytes) -> Result<ReplyStream> {
        Ok(ReplyStream::new(self.link.send(call).await?))
    }

    pub fn disconnect(&self) {
        self.link.disconnect();
    }
}

/// The bytes of a reply, as they arrive.
pub struct ReplyStream {
    /// This is `None` once the reply has ended.
    chunks: Option<ReplyChunks>,
    unread: Bytes,
}

impl ReplyStream {
    pub(super) fn new(chunks: ReplyChunks) -> Self {
        Self { chunks: Some(chunks), unread: Bytes::new() }
    }

    /// Waits until there is a byte to read, or returns false at the end of the reply.
    pub async fn has_more(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            let Some(chunks) = &mut self.chunks else { return Ok(false) };
            match chunks.try_next().await? {
                Some(chunk) => self.unread = chunk,
                None => self.chunks = None,
            }
        }
        Ok(true)
    }

    /// Returns `None` at the end of the reply.
    pub async fn read_byte(&mut self) -> Result<Option<u8>> {
        if self.has_more().await? { Ok(Some(self.unread.get_u8())) } else { Ok(None) }
    }

    pub async fn read_exact(&mut self, length: usize) -> Result<Bytes> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if !self.has_more().await? {
                return Err(UnreachableReason::CutShort.into());
            }
            let count = self.unread.len().min(length - bytes.len());
            bytes.extend_from_slice(&self.unread.split_to(count));
        }
        Ok(bytes.into())
    }

    pub(super) async fn read_to_end(&mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while self.has_more().await? {
            bytes.extend_from_slice(&std::mem::take(&mut self.unread));
            if bytes.len() > MAX_MESSAGE_BYTES {
                return Err(DeclineReason::TooLarge.into());
            }
        }
        Ok(bytes)
    }
}
