//! The one mapping from keys to names, for both lookup and listing. Pure.
//!
//! Names are ordered by their *position*: the name followed by a slash. Every key of a name (`x`,
//! `x.rclonelink`, `x/`) sorts at or before its position, so a name is settled as soon as a listing
//! has passed that, wherever the pages happen to end.

use std::collections::BTreeMap;

use super::error::{NamespaceError, Result};
use super::info::{FileInfo, Kind};
use crate::clock::Timestamp;
pub use crate::paths::{MAX_NAME_BYTES, is_valid_name as is_valid};
use crate::store::{LINK_SUFFIX, Listed, ObjectVersion};

const MAX_LINK_TARGET_BYTES: u64 = 4095;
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
    let (name, kind) = match (rest.strip_suffix('/'), link) {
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
    /// Every name at or before this position has been returned.
    pub settled_to: String,
    /// Keys that cannot be names, or that a folder hides.
    pub skipped: u64,
}

impl Merger {
    pub fn feed(&mut self, folder: &str, items: &[Listed], is_last: bool) -> Result<Vec<ListedName>> {
        let mut passed = self.settled_to.as_str();
        for item in items {
            let Some(rest) = item.key.strip_prefix(folder).filter(|rest| !rest.is_empty()) else { continue };
            let Some(listed) = classify(rest, item) else {
                self.skipped += 1;
                continue;
            };
            let at = position(&listed.name);
            if at <= self.settled_to {
                return Err(NamespaceError::KeysOutOfOrder);
            }
            // Without the slash, this also holds for stores that sort a slash before all else.
            passed = passed.max(rest.trim_end_matches('/'));
            let rival = self.unsettled.get(&at).map(|rival| rival.kind);
            self.skipped += u64::from(rival.is_some_and(|rival| rival != listed.kind));
            if rival <= Some(listed.kind) {
                self.unsettled.insert(at, listed);
            }
        }
        self.settled_to = if is_last { END } else { passed }.to_owned();
        let later = self.unsettled.split_off(&format!("{}\0", self.settled_to));
        Ok(std::mem::replace(&mut self.unsettled, later).into_values().collect())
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
            keys in prop::collection::btree_set(r"[ab. \-\x01]{0,3}(|/|\.rclonelink)", 0..40),
            page_size in 1..6usize,
        ) {
            let listed = |key| Listed { key: format!("d/{key}"), version: ObjectVersion::new("e", 1), ..Listed::default() };
            let items: Vec<Listed> = keys.iter().map(listed).collect();
            let mut merger = Merger::default();
            let mut names = Vec::new();
            for page in items.chunks(page_size) {
                names.extend(merger.feed("d/", page, false).unwrap());
            }
            names.extend(merger.feed("d/", &[], true).unwrap());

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
