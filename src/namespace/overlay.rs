//! Local changes that the store does not show yet. They win over whatever a listing says.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use parking_lot::RwLock;

use super::inode::Inode;
use super::names;
use crate::paths;

/// Keyed by folder, a NUL, then position: a folder's names are adjacent, and so is a whole tree.
/// `None` marks a name that has been removed.
#[derive(Default)]
pub struct Overlay(RwLock<BTreeMap<String, Option<Arc<Inode>>>>);

pub fn row_key(path: &str) -> String {
    let (folder, name) = paths::split(path);
    [folder, "\0", name, "/"].concat()
}

impl Overlay {
    pub fn get(&self, path: &str) -> Option<Option<Arc<Inode>>> {
        let names = self.0.read();
        if names.is_empty() { None } else { names.get(&row_key(path)).cloned() }
    }

    pub fn set(&self, path: &str, inode: Option<Arc<Inode>>) {
        self.0.write().insert(row_key(path), inode);
    }

    pub fn clear(&self, path: &str) {
        self.0.write().remove(&row_key(path));
    }

    #[cfg(test)]
    pub fn clear_all(&self) {
        self.0.write().clear();
    }

    /// Whether a file or folder below `path` is waiting to reach the store.
    pub fn has_names_below(&self, path: &str) -> bool {
        let (names, tree) = (self.0.read(), paths::as_folder(path));
        names.range(tree.clone()..).take_while(|(key, _)| key.starts_with(&tree)).any(|(_, inode)| inode.is_some())
    }

    /// Up to `limit` names of a folder that come after a position.
    pub fn after(&self, folder: &str, position: &str, limit: usize) -> Vec<(String, Option<Arc<Inode>>)> {
        let start = format!("{folder}\0");
        let range = (Bound::Excluded(format!("{start}{position}")), Bound::Included(format!("{start}{}", names::END)));
        let names = self.0.read();
        names.range(range).take(limit).map(|(key, inode)| (key[start.len()..].to_owned(), inode.clone())).collect()
    }
}
