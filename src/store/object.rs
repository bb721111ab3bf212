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

impl Attributes {
    /// `other` fills in what is missing.
    pub fn or(self, other: Self) -> Self {
        Self {
            mode: self.mode.or(other.mode),
            uid: self.uid.or(other.uid),
            gid: self.gid.or(other.gid),
            mtime: self.mtime.or(other.mtime),
        }
    }

    /// Whether they give a mode and an owner that are the same as `other`'s.
    pub fn has_rights_of(self, other: Self) -> bool {
        (self.mode, self.uid, self.gid) == (other.mode, other.uid, other.gid)
    }

    /// The type bits of a FIFO, a socket or a device node. Such a file stays on its node.
    pub fn special_type(self) -> Option<u32> {
        let type_bits = self.mode? & libc::S_IFMT;
        matches!(type_bits, libc::S_IFIFO | libc::S_IFSOCK | libc::S_IFCHR | libc::S_IFBLK).then_some(type_bits)
    }

    /// Drops a mode that is not one of this type of file. rclone's octal digits, read as decimal, make such a mode.
    pub fn for_file_type(self, type_bits: u32) -> Self {
        Self { mode: self.mode.filter(|mode| mode & !0o7777 == type_bits), ..self }
    }
}

pub(super) const SET_ID_BITS: u32 = libc::S_ISUID | libc::S_ISGID;

const WRITER_KEY: &str = "tierfswriter";
const WRITTEN_KEY: &str = "tierfstime";
/// In nanoseconds. It counts only while `mtime` agrees, since other tools change that alone.
const EXACT_MTIME_KEY: &str = "tierfsmtime";
const ENTRIES_SINCE_KEY: &str = "tierfssince";

/// The user metadata of an object.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub attributes: Attributes,
    /// Lets a writer tell its own earlier attempt from somebody else's object.
    pub writer: Option<String>,
    /// When it was written, by its writer's clock. Unlike the mtime it has nanoseconds, and no user can set it.
    pub written: Option<Timestamp>,
    /// On a directory marker: the folder's subfolders may have attributes, and so may its files from this time on.
    pub entries_since: Option<Timestamp>,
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
            (EXACT_MTIME_KEY, mtime.map(|time| time.0.to_string())),
            (ENTRIES_SINCE_KEY, self.entries_since.map(|time| time.0.to_string())),
            (WRITER_KEY, self.writer.clone()),
            (WRITTEN_KEY, self.written.map(|time| time.0.to_string())),
        ];
        values.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// A value that cannot be parsed counts as missing, since any tool may have written it.
    pub(super) fn from_pairs<'a>(value_of: impl Fn(&'static str) -> Option<&'a str>) -> Self {
        // The kernel takes the highest id for "none".
        let number = |key| value_of(key)?.parse().ok().filter(|number| *number != u32::MAX);
        let time = |key| value_of(key)?.parse().ok().map(Timestamp);
        // Other tools append a fraction.
        let seconds = value_of("mtime").and_then(|text| text.split('.').next()?.parse().ok());
        let exact_mtime = time(EXACT_MTIME_KEY).filter(|exact| Some(exact.seconds()) == seconds);
        let mtime = exact_mtime.or(seconds.map(|seconds| Timestamp::from_parts(seconds, 0)));
        let writer = value_of(WRITER_KEY).map(str::to_owned);
        let mode = number("mode").map(|mode| if writer.is_some() { mode } else { mode & !SET_ID_BITS });
        Self {
            attributes: Attributes { mode, uid: number("uid"), gid: number("gid"), mtime },
            writer,
            written: time(WRITTEN_KEY),
            entries_since: time(ENTRIES_SINCE_KEY),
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
