//! Local changes that the store does not show yet. They win over whatever a listing says.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use super::inode::Inode;
use super::names::{self, row_key};
use crate::paths;
use crate::sync::ReadMostly;

/// What this mount has done to a name.
#[derive(Clone)]
pub enum LocalName {
    Present(Arc<Inode>),
    Removed,
}

impl LocalName {
    pub fn inode(self) -> Option<Arc<Inode>> {
        match self {
            Self::Present(inode) => Some(inode),
            Self::Removed => None,
        }
    }
}

/// The changed names of one source, by `row_key`. So a folder's names are adjacent, and so is a whole tree.
#[derive(Default)]
pub struct Overlay(ReadMostly<BTreeMap<String, LocalName>>);

impl Overlay {
    pub fn get(&self, path: &str) -> Option<LocalName> {
        let names = self.0.read();
        if names.is_empty() { None } else { names.get(&row_key(path)).cloned() }
    }

    pub fn covers(&self, path: &str) -> bool {
        self.get(path).is_some()
    }

    pub fn set(&self, path: &str, name: LocalName) {
        self.0.write().insert(row_key(path), name);
    }

    pub fn clear(&self, path: &str) {
        self.0.write().remove(&row_key(path));
    }

    /// Whether a file or folder below `path` is waiting to reach the store.
    pub fn has_names_below(&self, path: &str) -> bool {
        let tree = paths::as_folder(path);
        let names = self.0.read();
        let mut below = names.range(tree.clone()..).take_while(|(key, _)| key.starts_with(&tree));
        below.any(|(_, name)| matches!(name, LocalName::Present(_)))
    }

    /// Up to `limit` names of a folder that come after a position, each with its own position.
    pub fn after(&self, folder: &str, position: &str, limit: usize) -> Vec<(String, LocalName)> {
        let start = format!("{}\0", paths::as_folder(folder));
        let range = (Bound::Excluded(format!("{start}{position}")), Bound::Included(format!("{start}{}", names::END)));
        let names = self.0.read();
        names.range(range).take(limit).map(|(key, name)| (key[start.len()..].to_owned(), name.clone())).collect()
    }
}
