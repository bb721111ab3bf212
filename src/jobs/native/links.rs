//! The folder of hard links behind a native pin.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use crate::clock::Timestamp;
use crate::jobs::export::{ExportLink, Rights};
use crate::namespace::{Kind, SourcePath};
use crate::runtime::{Blocking, Pool};
use crate::volume::VolumePath;

/// The job can be cancelled after each of these.
const LINKS_PER_BATCH: usize = 1000;
/// Beside the tree's folder, where a link is made before it takes an old one's place.
const NEW_LINK_EXTENSION: &str = "new";

/// A folder with the tree's subfolders and symlinks, and a hard link to each of its cached files.
///
/// A build changes only what differs, because after a crash of the daemon a container may still be reading the folder.
pub struct LinkTree {
    folder: PathBuf,
    root: VolumePath,
}

impl LinkTree {
    pub fn new(folder: PathBuf, root: VolumePath) -> Self {
        Self { folder, root }
    }

    /// Makes the folder match the list of an export. `rights` are the folder's own.
    pub async fn build(&self, list: &Path, rights: Rights) -> io::Result<()> {
        let begin = |io: &Blocking| {
            io.run(|| fs::create_dir_all(&self.folder))?;
            self.remove_unknown_names(io, &self.folder, &self.root.path)?;
            io.run(|| grant(&self.folder, rights, folder_mode(rights)))?;
            io.run(|| File::open(list))
        };
        let mut lines = BufReader::new(Pool::Background.run(begin).await?).lines();
        loop {
            let link_some = || {
                let batch: Vec<String> = lines.by_ref().take(LINKS_PER_BATCH).collect::<io::Result<_>>()?;
                for line in &batch {
                    self.link(serde_json::from_str(line)?)?;
                }
                io::Result::Ok(batch.len())
            };
            if Pool::Background.run(|io| io.run(link_some)).await? < LINKS_PER_BATCH {
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    /// The tree's names are frozen, but they are listed afresh if the index has been lost.
    fn remove_unknown_names(&self, io: &Blocking, folder: &Path, in_source: &SourcePath) -> io::Result<()> {
        for entry in io.run(|| fs::read_dir(folder))? {
            let entry = entry?;
            let path = in_source.child(&entry.file_name().to_string_lossy());
            let kind = self.root.volume.namespace.resolver.peek_blocking(io, &path).map(|known| known.info.kind);
            match (entry.file_type()?.is_dir(), kind) {
                (true, Some(Kind::Folder)) => self.remove_unknown_names(io, &entry.path(), &path)?,
                (true, _) => remove(io, &entry.path())?,
                (false, Some(Kind::File | Kind::Symlink)) => {}
                (false, _) => io.run(|| fs::remove_file(entry.path()))?,
            }
        }
        Ok(())
    }

    fn link(&self, link: ExportLink) -> io::Result<()> {
        match link {
            ExportLink::Folder { path, rights } => {
                let path = self.folder.join(path);
                fs::create_dir_all(&path)?;
                grant(&path, rights, folder_mode(rights))
            }
            ExportLink::Symlink { path, target } => {
                let path = self.folder.join(path);
                let target = Path::new(OsStr::from_bytes(&target));
                let is_right = |_: &Metadata| fs::read_link(&path).is_ok_and(|found| found == target);
                self.replace_unless(&path, is_right, |new| std::os::unix::fs::symlink(target, new))
            }
            ExportLink::File { path, cached, rights, modified } => {
                let path = self.folder.join(path);
                let is_right = |found: &Metadata| {
                    found.is_file() && cached.as_ref().map_or(found.len() == 0, |(_, inode)| found.ino() == *inode)
                };
                self.replace_unless(&path, is_right, |new| match &cached {
                    Some((cache_file, _)) => fs::hard_link(cache_file, new),
                    None => File::create_new(new).map(drop),
                })?;
                // An export may have the same file, and is not mounted read-only.
                grant(&path, rights, rights.mode & 0o555 | 0o400)?;
                set_modified(&path, modified)
            }
        }
    }

    fn replace_unless(
        &self,
        path: &Path,
        is_right: impl FnOnce(&Metadata) -> bool,
        make: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let Ok(found) = fs::symlink_metadata(path) else { return make(path) };
        if is_right(&found) {
            return Ok(());
        }
        let new = self.folder.with_extension(NEW_LINK_EXTENSION);
        let _ = fs::remove_file(&new);
        make(&new)?;
        fs::rename(new, path)
    }
}

fn folder_mode(rights: Rights) -> u32 {
    rights.mode & 0o755 | 0o700
}

/// Any change of a cached file's attributes has it checked again, so none is made in vain.
fn grant(path: &Path, owner: Rights, mode: u32) -> io::Result<()> {
    let found = fs::symlink_metadata(path)?;
    if (found.uid(), found.gid()) != (owner.uid, owner.gid) {
        std::os::unix::fs::lchown(path, Some(owner.uid), Some(owner.gid))?;
    }
    if found.mode() & 0o7777 != mode {
        fs::set_permissions(path, PermissionsExt::from_mode(mode))?;
    }
    Ok(())
}

fn set_modified(path: &Path, modified: Timestamp) -> io::Result<()> {
    if Timestamp::from(fs::symlink_metadata(path)?.modified()?) == modified {
        return Ok(());
    }
    let time = Timespec { tv_sec: modified.seconds(), tv_nsec: modified.subsec_nanos() };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn remove(io: &Blocking, folder: &Path) -> io::Result<()> {
    match io.run(|| fs::remove_dir_all(folder)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Their links would keep the space of evicted files. What cannot be removed is tried again at the next mount.
pub fn remove_all_but(io: &Blocking, parent: &Path, in_use: &[PathBuf]) {
    for path in io.run(|| fs::read_dir(parent)).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if !in_use.contains(&path) && remove(io, &path).is_err() {
            let _ = io.run(|| fs::remove_file(&path));
        }
    }
}
