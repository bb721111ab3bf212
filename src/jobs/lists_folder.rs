//! The folder on the staging disk where background jobs keep their files.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::report::JobId;
use crate::runtime::Blocking;

/// Names every file in the folder. Removing one may fail without harm, because each mount clears out those that are
/// not in use.
#[derive(Clone)]
pub struct ListsFolder(PathBuf);

impl ListsFolder {
    pub fn create(io: &Blocking, path: PathBuf) -> io::Result<Self> {
        io.run(|| fs::create_dir_all(&path))?;
        Ok(Self(path))
    }

    /// A new name, for a list that is still arriving.
    pub fn incoming_path(&self) -> PathBuf {
        self.0.join(format!("incoming-{:x}", fastrand::u64(..)))
    }

    /// The list that a background job reads.
    pub fn list_path(&self, id: JobId) -> PathBuf {
        self.0.join(id.0.to_string())
    }

    /// The snapshot that a background job writes.
    pub fn snapshot_path(&self, id: JobId) -> PathBuf {
        self.list_path(id).with_extension("snapshot")
    }

    /// The list of an export's links, which is kept until the export is released.
    pub fn links_path(&self, export_folder: &str) -> PathBuf {
        self.0.join(format!("export-{:.16}", blake3::hash(export_folder.as_bytes()).to_hex().as_str()))
    }

    pub fn adopt_list(&self, io: &Blocking, incoming: &Path, id: JobId) -> io::Result<()> {
        io.run(|| fs::rename(incoming, self.list_path(id)))
    }

    pub fn remove_list(&self, io: &Blocking, id: JobId) {
        remove(io, &self.list_path(id));
    }

    pub fn remove_snapshot(&self, io: &Blocking, id: JobId) {
        remove(io, &self.snapshot_path(id));
    }

    pub fn remove_links(&self, io: &Blocking, export_folder: &str) {
        remove(io, &self.links_path(export_folder));
    }

    pub fn remove_all_but(&self, io: &Blocking, in_use: &HashSet<PathBuf>) -> io::Result<()> {
        let entries: Vec<_> = io.run(|| fs::read_dir(&self.0).map(|entries| entries.flatten().collect()))?;
        for path in entries.iter().map(fs::DirEntry::path) {
            if !in_use.contains(&path) {
                remove(io, &path);
            }
        }
        Ok(())
    }
}

fn remove(io: &Blocking, path: &Path) {
    let _ = io.run(|| fs::remove_file(path));
}
