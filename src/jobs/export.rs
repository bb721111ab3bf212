//! `export`: pin and warm a tree, and list the links for the command to make.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::error::JobFailure;
use super::passes::PlannedFiles;
use super::progress::JobProgress;
use super::select::{FileSelector, Selected, SelectedFile};
use super::warm::WarmUp;
use crate::cache::BlockIndex;
use crate::clock::Timestamp;
use crate::namespace::{DirEntry, Kind, Resolver, SourcePath};
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::volume::{VolumePath, Volumes};

/// Going to a pool costs more than listing a link does, so up to this many are listed at a time.
const LINKS_PER_BATCH: usize = 256;

/// One line of an export's list, as JSON. Each path is from the export's folder.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExportLink {
    Folder {
        path: String,
        rights: Rights,
    },
    File {
        path: String,
        /// The cache file's path and inode number. An empty file has nothing in the cache.
        cached: Option<(PathBuf, u64)>,
        rights: Rights,
        /// The first release did not list it.
        #[serde(default)]
        modified: Timestamp,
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

impl Rights {
    pub(super) fn of(path: &SourcePath, entry: &DirEntry) -> Self {
        let own = entry.info.attributes.unwrap_or_default();
        let defaults = path.source.access;
        let default_mode = if entry.info.kind == Kind::Folder { defaults.folder_mode } else { defaults.file_mode };
        Self {
            mode: own.mode.unwrap_or(default_mode),
            uid: own.uid.unwrap_or(defaults.uid),
            gid: own.gid.unwrap_or(defaults.gid),
        }
    }
}

/// A file or folder that is about to be listed.
struct PendingLink {
    path: SourcePath,
    entry: DirEntry,
    /// `None` for a folder.
    file: Option<SelectedFile>,
}

/// The tree is pinned as an export once it is known to fit, and before its first fetch. It stays so whatever happens
/// next: the command releases an export that fails.
pub struct Exporter {
    root: VolumePath,
    selector: FileSelector,
    warm_up: WarmUp,
    volumes: Arc<Volumes>,
    progress: Arc<JobProgress>,
}

impl Exporter {
    /// `selector` and `warm_up` must be of the tree at `root`.
    pub fn new(
        root: VolumePath,
        selector: FileSelector,
        warm_up: WarmUp,
        volumes: Arc<Volumes>,
        progress: Arc<JobProgress>,
    ) -> Self {
        Self { root, selector, warm_up, volumes, progress }
    }

    /// Counts the files, and fails unless they fit.
    pub async fn prepare(&self) -> Result<PlannedFiles, JobFailure> {
        self.warm_up.prepare().await
    }

    /// The tree must be pinned by now. The list has every link, unless the report has a problem.
    pub async fn fetch_and_list(self, planned: PlannedFiles, links_path: &Path) -> Result<(), JobFailure> {
        self.warm_up.fetch(planned).await?;

        let created = Pool::Background.run(|io| io.run(|| File::create(links_path))).await;
        let mut list = BufWriter::new(created.map_err(JobFailure::LinksUnwritable)?);
        if self.progress.problem_count() == 0 {
            self.write_tree(&mut list).await?;
        }
        let sync = || {
            list.flush()?;
            crate::runtime::sync_file(list.get_ref())
        };
        Pool::Background.run(|io| io.run(sync)).await.map_err(JobFailure::LinksUnwritable)
    }

    async fn write_tree(&self, list: &mut BufWriter<File>) -> Result<(), JobFailure> {
        let mut stream = self.selector.select(Timestamp::now()).await?;
        while let Some(batch) = stream.next_batch(LINKS_PER_BATCH).await? {
            let mut links = Pool::Background.run(|io| self.look_up(io, batch)).await?;
            for link in &mut links {
                self.root.volume.namespace.attributes.load(&link.path, &mut link.entry).await?;
            }
            Pool::Background.run(|io| self.write_links(io, list, links)).await?;
        }
        Ok(())
    }

    fn resolver(&self) -> &Resolver {
        &self.root.volume.namespace.resolver
    }

    fn look_up(&self, io: &Blocking, batch: Vec<Selected>) -> Result<Vec<PendingLink>, JobFailure> {
        let pending = |path: SourcePath, file| match self.resolver().peek_blocking(io, &path) {
            Some(entry) => Ok(PendingLink { path, entry, file }),
            None => Err(JobFailure::Gone(path.in_mount())),
        };
        let mut links = Vec::new();
        for selected in batch {
            match selected {
                Selected::Root(_) => {}
                Selected::Folder(path) => links.push(pending(path, None)?),
                Selected::File(file) => links.push(pending(file.path.clone(), Some(file))?),
                Selected::Problem(problem) => return Err(JobFailure::Unexportable(problem)),
            }
        }
        Ok(links)
    }

    fn write_links(&self, io: &Blocking, list: &mut impl Write, links: Vec<PendingLink>) -> Result<(), JobFailure> {
        for pending in links {
            let link = self.link_of(io, &pending).ok_or_else(|| JobFailure::LeftCache(pending.path.in_mount()))?;
            io.run(|| write_line(list, &link)).map_err(JobFailure::LinksUnwritable)?;
        }
        Ok(())
    }

    /// `None` if the file is no longer wholly cached.
    fn link_of(&self, io: &Blocking, pending: &PendingLink) -> Option<ExportLink> {
        let path = paths::below(&pending.path.relative, &self.root.path.relative).to_owned();
        let rights = Rights::of(&pending.path, &pending.entry);
        let Some(file) = &pending.file else { return Some(ExportLink::Folder { path, rights }) };
        let modified = pending.entry.info.mtime();
        let entry = self.volumes.node().cache.entry_at(io, &file.object.address(), &file.object.version);
        if !file.may_read(&entry) {
            return None;
        }
        if file.is_link() {
            return Some(ExportLink::Symlink { path, target: entry.read_block(io, BlockIndex(0))?.bytes().to_vec() });
        }
        if file.size() == 0 {
            return Some(ExportLink::File { path, cached: None, rights, modified });
        }
        if !entry.check_all(io) {
            return None;
        }
        let cache_file = entry.path()?;
        let inode = io.run(|| cache_file.metadata()).ok()?.ino();
        Some(ExportLink::File { path, cached: Some((cache_file, inode)), rights, modified })
    }
}

fn write_line(list: &mut impl Write, link: &ExportLink) -> io::Result<()> {
    serde_json::to_writer(&mut *list, link)?;
    writeln!(list)
}
