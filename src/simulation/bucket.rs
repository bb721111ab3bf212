//! The store's contents, and the ways in which real stores differ.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use crate::clock::Timestamp;
use crate::store::{Head, Listed, Metadata, ObjectVersion, Page, PageToken};

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    /// As on S3, where equal bytes have equal ETags. Otherwise each write has a new one.
    pub etags_follow_content: bool,
    /// If not, a conditional write is refused as unsupported.
    pub has_conditional_writes: bool,
    /// If not, the condition is ignored.
    pub has_conditional_deletes: bool,
    pub page_size: usize,
}

impl Dialect {
    pub fn random(random: &mut Rng) -> Self {
        Self {
            etags_follow_content: random.bool(),
            has_conditional_writes: random.u8(..5) > 0,
            has_conditional_deletes: random.u8(..3) > 0,
            page_size: [3, 1000, 1000][random.usize(..3)],
        }
    }
}

#[derive(Clone)]
pub struct Object {
    pub bytes: Bytes,
    pub version: ObjectVersion,
    pub metadata: Metadata,
    /// `None` for a writer that is not tierfs.
    pub author: Option<usize>,
    pub written: Timestamp,
}

impl Object {
    pub fn head(&self) -> Head {
        Head {
            version: self.version.clone(),
            modified: self.written,
            metadata: self.metadata.clone(),
            version_id: None,
        }
    }
}

pub struct Multipart {
    pub metadata: Metadata,
    pub parts: BTreeMap<usize, Bytes>,
}

pub struct Bucket {
    pub dialect: Dialect,
    pub objects: BTreeMap<String, Object>,
    pub uploads: BTreeMap<String, Multipart>,
}

impl Bucket {
    pub fn new(dialect: Dialect) -> Self {
        Self { dialect, objects: BTreeMap::new(), uploads: BTreeMap::new() }
    }

    pub fn bytes(&self, key: &str) -> Option<&Bytes> {
        self.objects.get(key).map(|object| &object.bytes)
    }

    pub fn new_object(&self, bytes: Bytes, metadata: Metadata, author: Option<usize>) -> Object {
        let written = Timestamp::now();
        let etag = match self.dialect.etags_follow_content {
            true => blake3::hash(&bytes).to_hex()[..12].to_owned(),
            false => written.0.to_string(),
        };
        Object { version: ObjectVersion::new(&etag, bytes.len() as u64), bytes, metadata, author, written }
    }

    /// One page of the keys that start with `prefix`, rolled up at the next slash.
    pub fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Page {
        let mut items: Vec<Listed> = Vec::new();
        for (key, object) in self.objects.iter().filter(|(key, _)| key.starts_with(prefix)) {
            items.push(match key[prefix.len()..].find('/') {
                Some(slash) => Listed { key: key[..=prefix.len() + slash].to_owned(), ..Listed::default() },
                None => Listed { key: key.clone(), version: object.version.clone(), modified: object.written },
            });
        }
        items.dedup_by(|later, earlier| later.key == earlier.key);
        items.retain(|item| token.is_none_or(|token| item.key > token.0));
        let limit = limit.unwrap_or(usize::MAX).min(self.dialect.page_size);
        let next = (items.len() > limit).then(|| PageToken(items[limit - 1].key.clone()));
        items.truncate(limit);
        Page { items, next }
    }
}
