//! Checks the paths that settings name.

use std::path::{Path, PathBuf};

use super::{ConfigError, Result, SourceSettings};
use crate::fuse::table;
use crate::paths;
use crate::runtime::Blocking;
use crate::store::Location;

/// The absolute path, with its symlinks followed.
pub fn resolve(io: &Blocking, path: &Path) -> Result<PathBuf> {
    io.run(|| table::resolve(path)).map_err(|error| ConfigError::UnusablePath { path: path.to_owned(), error })
}

/// The path from the mount point, whether or not it is spelled with the mount point in front.
pub fn path_in_mount(io: &Blocking, path: &str, mountpoint: &Path) -> Result<String> {
    let absolute = resolve(io, Path::new(if path.is_empty() { "." } else { path }))?;
    let inside = absolute.strip_prefix(mountpoint).ok().and_then(Path::to_str).unwrap_or(path);
    paths::normalize(inside).ok_or_else(|| ConfigError::PathLeavesMount(path.to_owned()))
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
