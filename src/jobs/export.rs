//! `export`: pin and warm a tree, and list the links for the command to make.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::select::{Selected, Wanted};
use super::{Job, JobError, Jobs};
use crate::cache::BlockIndex;
use crate::clock::Timestamp;
use crate::namespace::{Kind, SourcePath};
use crate::paths;

/// One line of an export's list, as JSON. Each path is from the export's folder.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Link {
    Folder {
        path: String,
        rights: Rights,
    },
    /// With the cache file's path and inode. An empty file has nothing in the cache.
    File {
        path: String,
        cached: Option<(PathBuf, u64)>,
        rights: Rights,
    },
    Symlink {
        path: String,
        target: Vec<u8>,
    },
}

/// As in the mount.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rights {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Jobs {
    pub fn links_path(&self, folder: &str) -> PathBuf {
        self.lists_folder.join(format!("export-{:.16}", blake3::hash(folder.as_bytes()).to_hex().as_str()))
    }

    /// The command releases the export if this fails.
    pub(super) async fn export(self: &Arc<Self>, job: &Arc<Job>) -> Result<(), String> {
        let (root, folder) =
            (self.only_folder(job).await?, job.spec.export_folder.as_deref().ok_or("no folder was named")?);
        self.warm(job).await?;
        let unwritable = |error: io::Error| format!("cannot write the list of links: {error}");
        let mut list = BufWriter::new(File::create(self.links_path(folder)).map_err(unwritable)?);
        let (mut selection, skip) = (self.select(job, Timestamp::now())?, paths::as_folder(&root.relative).len());
        while let Some(selected) = selection.items.recv().await.filter(|_| job.report.lock().missing_count == 0) {
            let link = match selected {
                Selected::Root(_) => continue,
                Selected::Problem(problem) => return Err(format!("{}: {}", problem.path, problem.reason)),
                Selected::Folder(place) => {
                    Link::Folder { path: place.relative[skip..].to_owned(), rights: self.rights_of(&place).await? }
                }
                Selected::File(wanted) => self
                    .link_to(&wanted, skip, self.rights_of(&wanted.place).await?)
                    .ok_or_else(|| format!("{} left the cache meanwhile", wanted.place.in_mount()))?,
            };
            serde_json::to_writer(&mut list, &link)
                .map_err(io::Error::from)
                .and_then(|()| writeln!(list))
                .map_err(unwritable)?;
        }
        list.flush().and_then(|()| list.get_ref().sync_all()).map_err(unwritable)?;
        job.report.lock().output = Some(self.links_path(folder).display().to_string());
        Ok(())
    }

    fn link_to(&self, Wanted { place, object, .. }: &Wanted, skip: usize, rights: Rights) -> Option<Link> {
        let (path, entry) = (place.relative[skip..].to_owned(), self.cache.entry(object));
        if object.key != place.relative {
            return Some(Link::Symlink { path, target: entry.read_block(BlockIndex(0))?.bytes().to_vec() });
        }
        let with_inode = |path: PathBuf| Some((path.clone(), path.metadata().ok()?.ino()));
        let cached = if object.version.size == 0 {
            None
        } else {
            Some(entry.path().filter(|_| entry.check_all()).and_then(with_inode)?)
        };
        Some(Link::File { path, cached, rights })
    }

    async fn rights_of(&self, place: &SourcePath) -> Result<Rights, String> {
        let mut named = self.namespace.peek(place).ok_or_else(|| format!("{} has gone meanwhile", place.in_mount()))?;
        self.namespace.load_attributes(place, &mut named).await.map_err(|error| error.to_string())?;
        let (own, access) = (named.info.attributes.unwrap_or_default(), place.source.access);
        let mode =
            own.mode.unwrap_or(if named.info.kind == Kind::Folder { access.folder_mode } else { access.file_mode });
        Ok(Rights { mode, uid: own.uid.unwrap_or(access.uid), gid: own.gid.unwrap_or(access.gid) })
    }

    pub fn release_export(&self, folder: &str) -> Result<(), JobError> {
        self.cache.set_export(folder, None)?;
        let _ = fs::remove_file(self.links_path(folder));
        Ok(())
    }
}
