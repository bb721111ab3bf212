//! Random operations on few names, and what a local disk would make of them.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use super::client::{Client, Entry, Tree};
use super::machine::MARKERS;
use super::oracle::Files;
use super::world::content;
use crate::paths;
use crate::store::LINK_SUFFIX;
use crate::vfs::Result;

const NAMES: [&str; 5] = ["a", "b", "a.tmp", "latest", ".metadata"];

#[derive(Clone, Debug)]
pub enum FileCall {
    Write {
        path: String,
        bytes: Bytes,
        fsyncs: bool,
    },
    /// Adds to a file, as a log does or through an ordinary descriptor.
    Extend {
        path: String,
        bytes: Bytes,
        is_log: bool,
    },
    Symlink {
        path: String,
        target: Bytes,
    },
    Mkdir(String),
    Remove(String),
    RemoveTree(String),
    Rename(String, String),
    Chmod(String, u32),
}

/// Mostly a name in a folder that `tree` has, so that most operations succeed.
pub fn random_path(random: &mut Rng, tree: &Tree) -> String {
    let folders = tree.iter().filter(|(path, entry)| **entry == Entry::Folder && path.matches('/').count() < 2);
    let folders: Vec<String> = folders.map(|(path, _)| paths::as_folder(path)).chain([String::new()]).collect();
    folders[random.usize(..folders.len())].clone() + NAMES[random.usize(..NAMES.len())]
}

fn existing_path(random: &mut Rng, tree: &Tree) -> String {
    tree.keys().nth(random.usize(..=tree.len())).cloned().unwrap_or_else(|| random_path(random, tree))
}

impl FileCall {
    pub fn random(random: &mut Rng, tree: &Tree) -> Self {
        let path = random_path(random, tree);
        let other = existing_path(random, tree);
        // Now and then a file is large enough to go in parts.
        let length = if random.u32(..4000) == 0 { 9 << 20 } else { random.usize(..60) };
        let bytes = content(random, length);
        match random.u8(..24) {
            0..7 => Self::Write { path, bytes, fsyncs: random.u8(..4) == 0 },
            7..9 => Self::Extend { path: other, bytes, is_log: random.bool() },
            9 => Self::Symlink { path, target: content(random, 0) },
            10..13 => Self::Mkdir(path),
            13..16 => Self::Remove(other),
            16 => Self::RemoveTree(other),
            17..23 => Self::Rename(other, path),
            _ => Self::Chmod(other, 0o700 + random.u32(..8)),
        }
    }

    /// The paths whose entries it may change, with all below them.
    pub fn paths(&self) -> Vec<&str> {
        match self {
            Self::Write { path, .. } | Self::Extend { path, .. } | Self::Symlink { path, .. } => vec![path],
            Self::Mkdir(path) | Self::Remove(path) | Self::RemoveTree(path) => vec![path],
            Self::Rename(from, to) => vec![from, to],
            Self::Chmod(..) => vec![],
        }
    }

    /// The same operation, below a folder.
    pub fn within(self, folder: &str) -> Self {
        let inside = |path| format!("{folder}/{path}");
        match self {
            Self::Write { path, bytes, fsyncs } => Self::Write { path: inside(path), bytes, fsyncs },
            Self::Extend { path, bytes, is_log } => Self::Extend { path: inside(path), bytes, is_log },
            Self::Symlink { path, target } => Self::Symlink { path: inside(path), target },
            Self::Mkdir(path) => Self::Mkdir(inside(path)),
            Self::Remove(path) => Self::Remove(inside(path)),
            Self::RemoveTree(path) => Self::RemoveTree(inside(path)),
            Self::Rename(from, to) => Self::Rename(inside(from), inside(to)),
            Self::Chmod(path, mode) => Self::Chmod(inside(path), mode),
        }
    }

    pub async fn perform(self, client: Client) -> Result<()> {
        match self {
            Self::Write { path, bytes, fsyncs } => client.write(&path, &bytes, fsyncs).await,
            Self::Extend { path, bytes, is_log } => client.extend(&path, &bytes, is_log).await,
            Self::Symlink { path, target } => client.symlink(&path, &target).await,
            Self::Mkdir(path) => client.mkdir(&path).await,
            Self::Remove(path) => client.remove(&path).await,
            Self::RemoveTree(path) => client.remove_tree(&path).await,
            Self::Rename(from, to) => client.rename(&from, &to).await,
            Self::Chmod(path, mode) => client.chmod(&path, mode).await,
        }
    }

    /// Keeps track of the modes that `chmod` has set, by path. `after` is the tree once this call has been made.
    pub fn apply_to_modes(&self, modes: &mut BTreeMap<String, u32>, after: &Tree) {
        match self {
            Self::Chmod(path, mode) if !matches!(after[path], Entry::Link(_)) => {
                modes.insert(path.clone(), *mode);
            }
            Self::Rename(from, to) => {
                modes.remove(to);
                let moved: Vec<_> = modes.extract_if(.., |path, _| paths::is_within(path, from)).collect();
                modes.extend(moved.into_iter().map(|(path, mode)| (format!("{to}{}", &path[from.len()..]), mode)));
            }
            _ => modes.retain(|path, _| after.contains_key(path)),
        }
    }

    /// The tree afterwards, or `None` if a local disk would refuse.
    pub fn applied_to(&self, tree: &Tree) -> Option<Tree> {
        let mut after = tree.clone();
        let has_children = |path: &str| tree.keys().any(|other| other != path && paths::is_within(other, path));
        let has_parent = |path: &str| {
            paths::split(path).0.strip_suffix('/').is_none_or(|folder| tree.get(folder) == Some(&Entry::Folder))
        };
        let is_free = |path: &str| has_parent(path) && !tree.contains_key(path);
        match self {
            Self::Write { path, bytes, .. } if is_free(path) || matches!(tree.get(path), Some(Entry::File(_))) => {
                after.insert(path.clone(), Entry::File(bytes.clone()));
            }
            Self::Extend { path, bytes, .. } => {
                let Entry::File(old) = tree.get(path)? else { return None };
                after.insert(path.clone(), Entry::File([&old[..], bytes].concat().into()));
            }
            Self::Symlink { path, target } if is_free(path) => {
                after.insert(path.clone(), Entry::Link(target.clone()));
            }
            Self::Mkdir(path) if is_free(path) => {
                after.insert(path.clone(), Entry::Folder);
            }
            Self::Remove(path) if !has_children(path) => {
                after.remove(path)?;
            }
            Self::RemoveTree(path) if tree.contains_key(path) => {
                after.retain(|other, _| !paths::is_within(other, path));
            }
            Self::Rename(from, to) => {
                let is_folder = *tree.get(from)? == Entry::Folder;
                let fits = tree.get(to).is_none_or(|old| (*old == Entry::Folder) == is_folder && !has_children(to));
                if !fits || !has_parent(to) || paths::is_within(from, to) || paths::is_within(to, from) {
                    return None;
                }
                let moved: Vec<_> = after.extract_if(.., |path, _| paths::is_within(path, from)).collect();
                after.extend(moved.into_iter().map(|(path, entry)| (format!("{to}{}", &path[from.len()..]), entry)));
            }
            Self::Chmod(path, _) if tree.contains_key(path) => {}
            _ => return None,
        }
        Some(after)
    }
}

/// The objects that a tree's files and links are stored as.
pub fn objects_of(tree: &Tree) -> Files {
    let object = |(path, entry): (&String, &Entry)| match entry {
        Entry::File(bytes) => Some((path.clone(), bytes.clone())),
        Entry::Link(target) => Some((format!("{path}{LINK_SUFFIX}"), target.clone())),
        Entry::Folder => None,
    };
    tree.iter().filter_map(object).collect()
}

pub fn is_marker(key: &str) -> bool {
    MARKERS.matches(key.strip_suffix(LINK_SUFFIX).unwrap_or(key))
}
