//! What checking the settings has found on this machine.
//!
//! Programs hold files of the very folders and stores that a mount has started with. So a later daemon, or a reload,
//! goes by what was found then, even if a symlink has been changed or a file has gone since.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::runtime::Blocking;

/// It has no `Debug`, since it holds keys.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Findings {
    /// Where each path led, with its symlinks followed.
    pub targets: ByPath<OsString>,
    pub texts: ByPath<String>,
    pub keys: ByPath<Vec<u8>>,
    /// The source that each snapshot file was made from.
    pub snapshot_urls: ByPath<String>,
}

impl Findings {
    /// Has secrets and certificates read again, but for those that have gone or came through a pipe.
    pub fn forget_readable_texts(&mut self, io: &Blocking) {
        self.texts.0.retain(|path, _| !io.run(|| path.is_file()));
    }
}

/// It is stored as a list, since a key in JSON must be UTF-8 and a path need not be.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(OsString, T)>", into = "Vec<(OsString, T)>")]
pub struct ByPath<T: Clone>(pub BTreeMap<PathBuf, T>);

impl<T: Clone> ByPath<T> {
    pub fn get(&self, path: &Path) -> Option<T> {
        self.0.get(path).cloned()
    }
}

impl<T: Clone> From<Vec<(OsString, T)>> for ByPath<T> {
    fn from(list: Vec<(OsString, T)>) -> Self {
        Self(list.into_iter().map(|(path, value)| (path.into(), value)).collect())
    }
}

impl<T: Clone> From<ByPath<T>> for Vec<(OsString, T)> {
    fn from(map: ByPath<T>) -> Self {
        map.0.into_iter().map(|(path, value)| (path.into(), value)).collect()
    }
}
