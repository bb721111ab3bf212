//! The store's contents, and the ways in which real stores differ.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use crate::clock::Timestamp;
use crate::store::{Head, Listed, Metadata, ObjectVersion, Page, PageToken, Support};

#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    /// As on S3, where equal bytes have equal ETags. Otherwise each write has a new one.
    pub etags_follow_content: bool,
    /// What the store does with the conditions on puts, copies and the ends of multipart uploads.
    pub on_puts: Support,
    pub on_copies: Support,
    pub on_completions: Support,
    pub on_deletes: Support,
    /// Whether tierfs must find all that out, as with an S3 store. Otherwise it starts from `Enforced`.
    pub is_unknown: bool,
    pub lists_in_order: bool,
    pub page_size: usize,
}

impl Dialect {
    pub fn random(random: &mut Rng) -> Self {
        let etags_follow_content = random.bool();
        let on_writes = if random.u8(..5) > 0 { Support::Enforced } else { Support::Refused };
        Self {
            etags_follow_content,
            on_puts: on_writes,
            on_copies: on_writes,
            on_completions: on_writes,
            on_deletes: if random.u8(..3) > 0 { Support::Enforced } else { Support::Ignored },
            is_unknown: false,
            lists_in_order: true,
            page_size: [3, 1000, 1000][random.usize(..3)],
        }
    }

    /// A store that speaks S3's protocol, and does with each kind of request as it pleases.
    pub fn of_unknown_store(random: &mut Rng) -> Self {
        let mut support =
            || [Support::Enforced, Support::Enforced, Support::Ignored, Support::Refused][random.usize(..4)];
        Self {
            on_puts: support(),
            on_copies: support(),
            on_completions: support(),
            on_deletes: support(),
            is_unknown: true,
            lists_in_order: random.u8(..3) > 0,
            ..Self::random(random)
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
        let place = |key: &str| match self.dialect.lists_in_order {
            true => key.to_owned(),
            false => blake3::hash(key.as_bytes()).to_hex().to_string(),
        };
        items.sort_by_cached_key(|item| place(&item.key));
        items.retain(|item| token.is_none_or(|token| place(&item.key) > token.0));
        let limit = limit.unwrap_or(usize::MAX).min(self.dialect.page_size);
        let next = (items.len() > limit).then(|| PageToken(place(&items[limit - 1].key)));
        items.truncate(limit);
        Page { items, next }
    }
}
