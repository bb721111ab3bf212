//! What a store says about its objects.

use serde::{Deserialize, Serialize};

use super::labels::Labels;
use crate::clock::Timestamp;

/// Names one state of an object. The ETag is kept without quotes or a weakness mark, so that it is spelled alike from
/// LIST, HEAD, GET and PUT.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectVersion {
    etag: Box<str>,
    pub size: u64,
}

impl ObjectVersion {
    pub fn new(etag: &str, size: u64) -> Self {
        Self { etag: etag.trim_start_matches("W/").trim_matches('"').into(), size }
    }

    pub fn etag(&self) -> &str {
        &self.etag
    }

    pub(super) fn quoted_etag(&self) -> String {
        format!("\"{}\"", self.etag)
    }
}

/// POSIX attributes, kept in the user metadata that s3fs uses. `None` stands for the mount's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// With the file type's bits.
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<Timestamp>,
}

const WRITER_KEY: &str = "tierfswriter";
const WRITTEN_KEY: &str = "tierfstime";

/// The user metadata of an object.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub attributes: Attributes,
    /// Lets a writer tell its own earlier attempt from somebody else's object.
    pub writer: Option<String>,
    /// When it was written, by its writer's clock. Unlike the mtime it has nanoseconds, and no user can set it.
    pub written: Option<Timestamp>,
}

impl Metadata {
    /// The keys and values to store.
    pub(super) fn to_pairs(&self) -> Vec<(&'static str, String)> {
        let Attributes { mode, uid, gid, mtime } = self.attributes;
        let values = [
            ("mode", mode.map(|mode| mode.to_string())),
            ("uid", uid.map(|uid| uid.to_string())),
            ("gid", gid.map(|gid| gid.to_string())),
            ("mtime", mtime.map(|time| time.seconds().to_string())),
            (WRITER_KEY, self.writer.clone()),
            (WRITTEN_KEY, self.written.map(|time| time.0.to_string())),
        ];
        values.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// A value that cannot be parsed counts as missing, since any tool may have written it.
    pub(super) fn from_pairs<'a>(value_of: impl Fn(&'static str) -> Option<&'a str>) -> Self {
        let number = |key| value_of(key)?.parse().ok();
        // Other tools append a fraction.
        let seconds = value_of("mtime").and_then(|text| text.split('.').next()?.parse().ok());
        let mtime = seconds.map(|seconds| Timestamp::from_parts(seconds, 0));
        Self {
            attributes: Attributes { mode: number("mode"), uid: number("uid"), gid: number("gid"), mtime },
            writer: value_of(WRITER_KEY).map(str::to_owned),
            written: value_of(WRITTEN_KEY).and_then(|text| text.parse().ok()).map(Timestamp),
        }
    }
}

/// The answer to a HEAD.
#[derive(Clone, Debug)]
pub struct Head {
    pub version: ObjectVersion,
    /// When the store took it, as a listing would say.
    pub modified: Timestamp,
    pub metadata: Metadata,
    /// In a bucket that keeps old versions, what reads this one after it has been replaced.
    pub version_id: Option<String>,
}

/// The kinds of server-side encryption that S3 has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Deserialize)]
pub enum Encryption {
    #[value(name = "AES256", alias = "aes256")]
    #[serde(rename = "AES256", alias = "aes256")]
    StoreKey,
    #[value(name = "aws:kms")]
    #[serde(rename = "aws:kms")]
    Kms,
    #[value(name = "aws:kms:dsse")]
    #[serde(rename = "aws:kms:dsse")]
    KmsTwice,
}

impl Encryption {
    /// As S3 spells it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::StoreKey => "AES256",
            Self::Kms => "aws:kms",
            Self::KmsTwice => "aws:kms:dsse",
        }
    }
}

/// How new objects are kept. `None` leaves it to the bucket.
#[derive(Clone, Default, PartialEq)]
pub struct PutOptions {
    pub encryption: Option<Encryption>,
    pub kms_key_id: Option<String>,
    pub storage_class: Option<String>,
}

/// One line of a listing: an object, or a common prefix, whose key ends with a slash.
#[derive(Clone, Debug, Default)]
pub struct Listed {
    pub key: String,
    pub version: ObjectVersion,
    pub modified: Timestamp,
}

/// One page of a listing. The last page has no `next`.
#[derive(Debug, Default)]
pub struct Page {
    pub items: Vec<Listed>,
    pub next: Option<PageToken>,
}

/// Where a listing goes on. Only the backend that made it knows what it means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageToken(pub String);

/// What a write expects to replace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Precondition {
    Anything,
    Nothing,
    Version(ObjectVersion),
}

impl Precondition {
    pub fn allows(&self, found: Option<&ObjectVersion>) -> bool {
        match self {
            Self::Anything => true,
            Self::Nothing => found.is_none(),
            Self::Version(version) => found == Some(version),
        }
    }
}

/// Where a write goes, and on what condition.
#[derive(Clone, Debug)]
pub struct PutTarget {
    pub key: String,
    pub metadata: Metadata,
    /// Those of the object that it changes. `metadata` and the mount's settings win over them.
    pub labels: Labels,
    pub expect: Precondition,
}

impl PutTarget {
    /// With no metadata and no labels.
    pub fn new(key: &str, expect: Precondition) -> Self {
        Self { key: key.to_owned(), metadata: Metadata::default(), labels: Labels::default(), expect }
    }
}

/// Names a multipart upload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UploadId(pub String);

/// The store's receipt for one part of a multipart upload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartTag(pub String);

/// Keys are bytes and names are text. A NUL, which no name may hold, marks a key that is not UTF-8.
pub(super) fn key_from_bytes(bytes: &[u8]) -> String {
    match std::str::from_utf8(bytes) {
        Ok(key) => key.to_owned(),
        Err(error) => format!("{}\u{10ffff}\0", String::from_utf8_lossy(&bytes[..error.valid_up_to()])),
    }
}
