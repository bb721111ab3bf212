//! Finds and checks the paths that settings name.

use std::cell::RefCell;
use std::path::{Component, Path, PathBuf};

use super::findings::{ByPath, Findings};
use super::{ConfigError, Result, SourceSettings, file};
use crate::fuse::table;
use crate::paths;
use crate::runtime::Blocking;
use crate::store::Location;

/// The only way from a path in the settings to the disk.
///
/// It never uses the process's current folder, which a daemon has left. And it never touches the mount that the
/// settings are for, since no daemon may be serving that.
pub struct Paths<'a> {
    pub io: &'a Blocking,
    /// Where the mount command was run. It has no symlinks in it, and need not exist any more.
    pub working_folder: &'a Path,
    /// Where the mount shows now, with its bind mounts.
    mounted_at: Vec<PathBuf>,
    /// These stand in for the disk.
    earlier: RefCell<Findings>,
    /// All that has been asked for, whether the answer came from the disk or not.
    found: RefCell<Findings>,
}

impl<'a> Paths<'a> {
    pub fn new(io: &'a Blocking, working_folder: &'a Path, mountpoint: Option<&Path>, earlier: Findings) -> Self {
        let earlier = earlier.into();
        let mut paths = Self { io, working_folder, mounted_at: Vec::new(), earlier, found: RefCell::default() };
        if let Some(mountpoint) = mountpoint.and_then(|mountpoint| paths.resolve(mountpoint).ok()) {
            let mounts = io.run(table::mounts);
            let own = mounts.iter().rfind(|mount| mount.mountpoint == mountpoint);
            let same = mounts.iter().filter(|mount| own.is_some_and(|own| own.device == mount.device));
            paths.mounted_at = same.map(|mount| mount.mountpoint.clone()).collect();
        }
        paths
    }

    pub fn into_findings(self) -> Findings {
        self.found.into_inner()
    }

    /// What has been found for the path before, in the table that `choose` gives, or else what `find` finds now.
    pub fn recall<T: Clone>(
        &self,
        path: &Path,
        choose: fn(&mut Findings) -> &mut ByPath<T>,
        find: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let path = absolute(self.working_folder, path);
        let earlier = choose(&mut self.earlier.borrow_mut()).get(&path);
        let value = earlier.map_or_else(find, Ok)?;
        choose(&mut self.found.borrow_mut()).0.insert(path, value.clone());
        Ok(value)
    }

    /// The absolute path, with its symlinks followed.
    pub fn resolve(&self, path: &Path) -> Result<PathBuf> {
        let follow = || match self.io.run(|| table::resolve(&absolute(self.working_folder, path))) {
            Ok(target) => Ok(target.into()),
            Err(error) => Err(ConfigError::UnusablePath { path: path.to_owned(), error }),
        };
        Ok(self.recall(path, |findings| &mut findings.targets, follow)?.into())
    }

    /// The path from the mount point, whether or not it is spelled with the mount point in front.
    pub fn in_mount(&self, path: &str, mountpoint: &Path) -> Result<String> {
        let absolute = self.resolve(Path::new(if path.is_empty() { "." } else { path }))?;
        let inside = absolute.strip_prefix(mountpoint).ok().and_then(Path::to_str).unwrap_or(path);
        paths::normalize(inside).ok_or_else(|| ConfigError::PathLeavesMount(path.to_owned()))
    }

    /// The path by which to open a file. It keeps its symlinks, since one such as `/dev/stdin` leads to no other path.
    pub fn to_open(&self, path: &Path) -> Result<PathBuf> {
        let resolved = self.resolve(path)?;
        let is_in_mount = |path: &Path| self.mounted_at.iter().any(|mountpoint| path.starts_with(mountpoint));
        if is_in_mount(&resolved) {
            return Err(ConfigError::FileInMount(resolved));
        }
        let absolute = absolute(self.working_folder, path);
        // A path such as `mnt/../key` ends outside the mount, but the kernel would ask the mount on the way.
        Ok(if is_in_mount(&absolute) { resolved } else { absolute })
    }

    pub fn read_text(&self, path: &Path) -> Result<String> {
        self.recall(path, |findings| &mut findings.texts, || file::read_text(self.io, &self.to_open(path)?))
    }

    pub fn read_key(&self, path: &Path) -> Result<Vec<u8>> {
        self.recall(path, |findings| &mut findings.keys, || file::read_key(self.io, &self.to_open(path)?))
    }
}

/// A leading `..` is taken off the working folder, so that the path does not lead through a folder that may be gone.
pub fn absolute(working_folder: &Path, path: &Path) -> PathBuf {
    if path.as_os_str().is_empty() {
        return PathBuf::new();
    }
    let mut absolute = working_folder.to_owned();
    let mut rest = path.components().skip_while(|part| *part == Component::CurDir).peekable();
    while rest.peek() == Some(&Component::ParentDir) && absolute.pop() {
        rest.next();
    }
    absolute.extend(rest);
    absolute
}

/// A daemon that reached into its own mount would wait for itself. `data_dirs` are the cache and staging folders.
pub fn check_apart(mountpoint: &Path, data_dirs: &[PathBuf], sources: &[SourceSettings]) -> Result<()> {
    for (index, dir) in data_dirs.iter().enumerate() {
        if overlap(dir, mountpoint) {
            return Err(ConfigError::CacheOverlapsMountpoint(dir.clone()));
        }
        if data_dirs[..index].contains(dir) {
            return Err(ConfigError::FolderGivenTwice(dir.clone()));
        }
    }
    for source in sources {
        let Location::Folder(folder) = &source.store.location else { continue };
        if overlap(folder, mountpoint) {
            return Err(ConfigError::SourceOverlapsMountpoint(folder.clone()));
        }
        if data_dirs.iter().any(|dir| overlap(dir, folder)) {
            return Err(ConfigError::SourceOverlapsCache(folder.clone()));
        }
    }
    Ok(())
}

fn overlap(a: &Path, b: &Path) -> bool {
    a.starts_with(b) || b.starts_with(a)
}
