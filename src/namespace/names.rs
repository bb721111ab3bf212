//! The one mapping from keys to names, for both lookup and listing. Pure.
//!
//! Names are ordered by their *position*: the name followed by a slash. Every key of a name (`x`,
//! `x.rclonelink`, `x/`) sorts at or before its position, so a name is settled as soon as a listing
//! has passed that, wherever the pages happen to end. Hadoop's `x_$folder$` is the exception. If a page ends between
//! the position and that key, the listing has `x` only if something is in it.

use std::collections::BTreeMap;

use super::error::{NamespaceError, Result};
use super::info::{FileInfo, Kind};
use crate::clock::Timestamp;
pub use crate::paths::{MAX_NAME_BYTES, is_valid_name as is_valid};
use crate::store::{HADOOP_FOLDER_SUFFIX, KeyOrder, LINK_SUFFIX, Listed, ObjectVersion, ROOT_MARKER};

const MAX_LINK_TARGET_BYTES: u64 = 4095;
/// A folder whose keys come in no order is sorted in memory, at about 300 bytes a name.
const MAX_UNORDERED_NAMES: usize = 2_000_000;
const MAX_SETTLED_AT_ONCE: usize = 5000;
/// After every position.
pub const END: &str = crate::paths::LAST_NAME;

#[derive(Clone, Debug, PartialEq)]
pub struct ListedName {
    pub name: String,
    pub kind: Kind,
    pub version: ObjectVersion,
    pub modified: Timestamp,
}

impl ListedName {
    pub fn is_same_as(&self, info: &FileInfo) -> bool {
        self.kind == info.kind && self.version == info.version
    }
}

/// A path's folder, a NUL, then its position. So a folder's names sort together, and so does a whole tree.
pub fn row_key(path: &str) -> String {
    let (folder, name) = crate::paths::split(path);
    [folder, "\0", name, "/"].concat()
}

pub fn position(name: &str) -> String {
    [name, "/"].concat()
}

/// `rest` is the key without its folder.
pub fn classify(rest: &str, item: &Listed) -> Option<ListedName> {
    let link = rest.strip_suffix(LINK_SUFFIX).filter(|_| (1..=MAX_LINK_TARGET_BYTES).contains(&item.version.size));
    let hadoop_folder = rest.strip_suffix(HADOOP_FOLDER_SUFFIX).filter(|name| item.version.size == 0 && is_valid(name));
    let (name, kind) = match (rest.strip_suffix('/').or(hadoop_folder), link) {
        _ if rest == ROOT_MARKER => return None,
        (Some(name), _) => (name, Kind::Folder),
        (None, Some(name)) if is_valid(name) => (name, Kind::Symlink),
        _ => (rest, Kind::File),
    };
    let is_folder = kind == Kind::Folder;
    let version = if is_folder { ObjectVersion::default() } else { item.version.clone() };
    let modified = if is_folder { Timestamp::default() } else { item.modified };
    is_valid(name).then(|| ListedName { name: name.to_owned(), kind, version, modified })
}

/// What `name` stands for, given the keys that a probe found.
pub fn pick(folder: &str, name: &str, items: &[Listed]) -> Option<ListedName> {
    let listed = items.iter().filter_map(|item| classify(item.key.strip_prefix(folder)?, item));
    listed.filter(|listed| listed.name == name).max_by_key(|listed| listed.kind)
}

/// Turns the pages of one folder into settled names, in order of position.
#[derive(Default)]
pub struct Merger {
    unsettled: BTreeMap<String, ListedName>,
    has_last_page: bool,
    /// Every name at or before this position has been returned.
    pub settled_to: String,
    /// Keys that cannot be names, or that a folder hides.
    pub skipped: u64,
    /// When the store took the folder's own directory marker, if the listing has had one.
    pub marker: Option<Timestamp>,
}

/// The position that a listing has certainly passed once it has given this name.
fn passed_with(name: &str, order: KeyOrder) -> &str {
    match order {
        KeyOrder::Bytes => name,
        KeyOrder::Utf16 => name.split(|character| character >= '\u{e000}').next().unwrap_or_default(),
        KeyOrder::None => "",
    }
}

/// An empty object beside a folder of its name is that folder's marker, as early versions of s3fs wrote it.
fn hides_content(one: &ListedName, other: &ListedName) -> bool {
    one.kind != other.kind && (one.version.size > 0 || other.version.size > 0)
}

impl Merger {
    pub fn feed(&mut self, folder: &str, page: &[Listed], is_last: bool, order: KeyOrder) -> Result<Vec<ListedName>> {
        let mut passed = self.settled_to.as_str();
        for item in page {
            let Some(rest) = item.key.strip_prefix(folder) else { continue };
            if rest.is_empty() || rest == ROOT_MARKER {
                self.marker = Some(item.modified);
                continue;
            }
            let Some(listed) = classify(rest, item) else {
                self.skipped += 1;
                continue;
            };
            let at = position(&listed.name);
            if at <= self.settled_to && rest.ends_with(HADOOP_FOLDER_SUFFIX) {
                continue;
            }
            if at <= self.settled_to {
                return Err(NamespaceError::KeysOutOfOrder);
            }
            // Without the slash, this also holds for stores that sort a slash before all else.
            passed = passed.max(passed_with(rest.trim_end_matches('/'), order));
            let rival = self.unsettled.get(&at);
            self.skipped += u64::from(rival.is_some_and(|rival| hides_content(rival, &listed)));
            if rival.is_none_or(|rival| rival.kind <= listed.kind) {
                self.unsettled.insert(at, listed);
            }
        }
        if self.unsettled.len() > MAX_UNORDERED_NAMES {
            return Err(NamespaceError::TooManyUnordered(MAX_UNORDERED_NAMES));
        }
        if is_last {
            self.has_last_page = true;
            return Ok(self.after_last_page().unwrap_or_default());
        }
        self.settled_to = passed.to_owned();
        let later = self.unsettled.split_off(&format!("{}\0", self.settled_to));
        Ok(std::mem::replace(&mut self.unsettled, later).into_values().collect())
    }

    /// Once it has had the last page, the next of the names that it still holds. With no order, that is all of them.
    pub fn after_last_page(&mut self) -> Option<Vec<ListedName>> {
        if !self.has_last_page {
            return None;
        }
        let mut names = Vec::new();
        while names.len() < MAX_SETTLED_AT_ONCE
            && let Some((position, name)) = self.unsettled.pop_first()
        {
            self.settled_to = position;
            names.push(name);
        }
        if self.unsettled.is_empty() {
            self.settled_to = END.to_owned();
        }
        Some(names)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn listing_agrees_with_lookup_wherever_pages_end(
            keys in prop::collection::btree_set(r"[ab. \-\x01\u{ff01}\u{1f600}]{0,3}(|/|\.rclonelink)", 0..40),
            page_size in 1..6usize,
            order in prop::sample::select(vec![KeyOrder::Bytes, KeyOrder::Utf16, KeyOrder::None]),
        ) {
            let listed = |key| Listed { key: format!("d/{key}"), version: ObjectVersion::new("e", 1), ..Listed::default() };
            let mut items: Vec<Listed> = keys.iter().map(listed).collect();
            match order {
                KeyOrder::Bytes => {}
                KeyOrder::Utf16 => items.sort_by_key(|item| item.key.encode_utf16().collect::<Vec<_>>()),
                KeyOrder::None => items.sort_by_key(|item| *blake3::hash(item.key.as_bytes()).as_bytes()),
            }
            let mut merger = Merger::default();
            let mut names = Vec::new();
            for page in items.chunks(page_size) {
                names.extend(merger.feed("d/", page, false, order).unwrap());
            }
            names.extend(merger.feed("d/", &[], true, order).unwrap());

            prop_assert!(names.windows(2).all(|pair| position(&pair[0].name) < position(&pair[1].name)));
            let marker = usize::from(keys.contains(""));
            prop_assert_eq!(names.len() + merger.skipped as usize + marker, keys.len());
            for key in &keys {
                for name in [key.as_str(), key.trim_end_matches('/'), key.trim_end_matches(LINK_SUFFIX)] {
                    prop_assert_eq!(pick("d/", name, &items), names.iter().find(|listed| listed.name == name).cloned());
                }
            }
        }
    }
}
