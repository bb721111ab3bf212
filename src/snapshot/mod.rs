//! The snapshot file: a tree's names, versions and digests, as text. `docs/datasets.md` has the format.

mod diff;
mod parse;
mod write;

use std::cmp::Ordering;

pub use diff::{Difference, diff};
pub use parse::{SnapshotError, SnapshotReader};
pub use write::SnapshotWriter;

use crate::cache::{Digest, file_hash};
use crate::clock::Timestamp;
use crate::store::{LINK_SUFFIX, ObjectVersion};

const MAGIC: &str = "tierfs-snapshot";
const FORMAT_VERSION: u32 = 1;

/// The name by which the CLI and the namespace know it.
pub type Item = SnapshotItem;

/// A file, link or folder of the tree.
#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotItem {
    /// From the tree's root.
    pub path: String,
    /// `None` for a folder.
    pub content: Option<SnapshotContent>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotContent {
    pub is_link: bool,
    pub version: ObjectVersion,
    pub version_id: Option<String>,
    pub modified: Timestamp,
    /// One for each block.
    pub digests: Vec<Digest>,
}

impl SnapshotContent {
    pub fn hash(&self) -> blake3::Hash {
        file_hash(&self.digests)
    }

    /// The key that the store has for an item at `path`.
    pub fn key(&self, path: &str) -> String {
        [path, if self.is_link { LINK_SUFFIX } else { "" }].concat()
    }
}

/// The order of a depth-first walk, and of a snapshot's lines.
pub fn walk_order(path: &str, other: &str) -> Ordering {
    path.bytes().chain([b'/']).cmp(other.bytes().chain([b'/']))
}

/// One digest for a tree's files and their bytes, wherever and however they are stored.
#[derive(Clone, Default)]
pub struct DatasetDigest {
    hasher: blake3::Hasher,
    files: u64,
    bytes: u64,
}

impl DatasetDigest {
    /// In `walk_order`.
    pub fn add(&mut self, key: &str, size: u64, hash: &blake3::Hash) {
        for part in [hash.to_hex().as_bytes(), b"  ", key.as_bytes(), b"\n"] {
            self.hasher.update(part);
        }
        self.files += 1;
        self.bytes = self.bytes.saturating_add(size);
    }

    pub fn files(&self) -> u64 {
        self.files
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn hex(&self) -> String {
        self.hasher.finalize().to_hex().to_string()
    }
}

/// Each line ends with a check of itself and all before it, so an edit is found where it is.
#[derive(Default)]
struct LineChecks([u8; 32]);

/// Gives each line its check, which a fuzzer could not guess.
#[cfg(any(test, fuzzing))]
pub fn with_checks(text: &str) -> String {
    let mut checks = LineChecks::default();
    text.lines().map(|line| format!("{line}\t{}\n", checks.next(line))).collect()
}

impl LineChecks {
    fn next(&mut self, line: &str) -> String {
        self.0 = blake3::keyed_hash(&self.0, line.as_bytes()).into();
        hex::encode(&self.0[..4])
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::cache::{BLOCK_BYTES, block_count};

    pub fn file(path: &str, size: u64, etag: &str) -> SnapshotItem {
        let digests = (0..block_count(size)).map(|index| Digest([index as u8; 32])).collect();
        let version = ObjectVersion::new(etag, size);
        let version_id = if etag.is_empty() { None } else { Some(etag.to_owned()) };
        SnapshotItem {
            path: path.into(),
            content: Some(SnapshotContent {
                is_link: false,
                version,
                version_id,
                modified: Timestamp::from_parts(7, 0),
                digests,
            }),
        }
    }

    fn text_of(items: &[SnapshotItem]) -> String {
        let mut text = Vec::new();
        let mut writer = SnapshotWriter::new(&mut text, "s3://bucket/tree").unwrap();
        for item in items {
            writer.add(item).unwrap();
        }
        writer.finish().unwrap();
        String::from_utf8(text).unwrap()
    }

    fn parse(text: &[u8]) -> Result<Vec<SnapshotItem>, SnapshotError> {
        SnapshotReader::new(text)?.collect()
    }

    fn sample() -> Vec<SnapshotItem> {
        vec![
            file(" a ", 0, "x"),
            SnapshotItem { path: "b".into(), content: None },
            file("b/=é", 3 * BLOCK_BYTES + 1, "y"),
            file("c", 5, ""),
        ]
    }

    #[test]
    fn a_file_as_people_save_it_reads_the_same() {
        let text = format!("\u{feff}{}\r\n", text_of(&sample()).replace('\n', "  \r\n\r\n "));
        assert_eq!(parse(text.as_bytes()).unwrap(), sample());
    }

    #[test]
    fn paths_that_leave_the_tree_or_break_its_order_are_refused() {
        for path in ["../x", "/etc/passwd", "b/../../x", "b//x", "b/.", "nowhere/x", "a", "b", "c/x"] {
            let mut items = sample();
            items.insert(if path == "c/x" { 4 } else { 2 }, file(path, 1, "z"));
            assert!(parse(text_of(&items).as_bytes()).is_err(), "{path}");
        }
    }

    proptest! {
        #[test]
        fn any_name_and_version_comes_back(
            name in "[^/\\p{Cc}]{1,20}x",
            etag in "x\\PC{0,9}[\\t\\n%-]?x",
            size in 0..5 * BLOCK_BYTES,
        ) {
            let items = [file(&name, size, &etag)];
            prop_assert_eq!(parse(text_of(&items).as_bytes()).unwrap(), items);
        }

        #[test]
        fn a_cut_or_an_edit_is_refused_at_its_line(at: prop::sample::Index, byte in b'!'..=b'~') {
            let mut text = text_of(&sample()).into_bytes();
            let at = at.index(text.len() - 1);
            prop_assert!(parse(&text[..at]).is_err());
            let line = 1 + text[..at].iter().filter(|&&byte| byte == b'\n').count() as u64;
            if text[at] != byte {
                text[at] = byte;
                prop_assert_eq!(parse(&text).unwrap_err().line, line);
            }
        }
    }
}
