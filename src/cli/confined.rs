//! File operations that stay inside one folder, whatever paths they are given and whoever else can write there.
//!
//! Paths are walked one name at a time with `O_NOFOLLOW`, which works on kernels that lack `openat2`.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::fuse::table::open_resolved_folder;

const NO_FOLLOW: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

#[derive(Debug, thiserror::Error)]
#[error("the path {0:?} leads out of its folder")]
struct LeavesFolder(PathBuf);

impl From<LeavesFolder> for io::Error {
    fn from(error: LeavesFolder) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}

/// The names in a relative path. It fails for a path that is absolute or has a `..` in it.
fn names_in(path: &Path) -> io::Result<Vec<&OsStr>> {
    let name = |part| match part {
        Component::Normal(name) => Ok(name),
        _ => Err(LeavesFolder(path.to_owned()).into()),
    };
    path.components().map(name).collect()
}

/// A file, folder or symlink that is held open with `O_PATH`, so that nothing can take its place.
pub struct HeldInode(File);

impl HeldInode {
    fn new(descriptor: OwnedFd) -> Self {
        Self(File::from(descriptor))
    }

    /// A path that leads to this very inode for as long as it is held.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.0.metadata()
    }

    /// It refuses anything but a regular file, since opening a device or a pipe can have effects or hang.
    pub fn open_for_reading(&self) -> io::Result<File> {
        if !self.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        File::open(self.path())
    }

    pub fn set_owner(&self, uid: Option<u32>, gid: u32) -> io::Result<()> {
        std::os::unix::fs::chown(self.path(), uid, Some(gid))
    }

    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        fs::set_permissions(self.path(), Permissions::from_mode(mode))
    }
}

/// An open folder.
///
/// Invariant: every entry that it hands out was reached from this folder with no `..` and through no symlink.
pub struct ConfinedFolder(HeldInode);

impl ConfinedFolder {
    /// For a path that the caller typed, whose symlinks are followed. The folder is made if it is missing.
    pub fn create(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(HeldInode::new(rustix::fs::open(path, flags, Mode::empty())?)))
    }

    /// For an absolute path that should have no symlink in it. It fails if there is one.
    pub fn open_resolved(path: &Path) -> io::Result<Self> {
        Ok(Self(HeldInode::new(open_resolved_folder(path)?)))
    }

    /// Like `open_resolved`, but it makes the folders that are missing.
    pub fn create_resolved(path: &Path) -> io::Result<Self> {
        let from_root = path.strip_prefix("/").map_err(|_| LeavesFolder(path.to_owned()))?;
        Self::open_resolved(Path::new("/"))?.walk(&names_in(from_root)?, Missing::Create)
    }

    pub fn inode(&self) -> &HeldInode {
        &self.0
    }

    /// The folders above the entry must exist.
    pub fn entry(&self, path: impl AsRef<Path>) -> io::Result<ConfinedEntry> {
        self.entry_at(path.as_ref(), Missing::Fail)
    }

    pub fn entry_in_new_folders(&self, path: impl AsRef<Path>) -> io::Result<ConfinedEntry> {
        self.entry_at(path.as_ref(), Missing::Create)
    }

    fn entry_at(&self, path: &Path, missing: Missing) -> io::Result<ConfinedEntry> {
        let names = names_in(path)?;
        let (name, folders) = names.split_last().ok_or_else(|| LeavesFolder(path.to_owned()))?;
        Ok(ConfinedEntry { parent: self.walk(folders, missing)?, name: name.into() })
    }

    fn walk(&self, names: &[&OsStr], missing: Missing) -> io::Result<Self> {
        let mut folder = OwnedFd::from(self.descriptor().try_clone()?);
        for &name in names {
            let open = || rustix::fs::openat(&folder, name, NO_FOLLOW | OFlags::DIRECTORY, Mode::empty());
            folder = match open() {
                Err(Errno::NOENT) if missing == Missing::Create => {
                    match rustix::fs::mkdirat(&folder, name, Mode::from_raw_mode(0o777)) {
                        Ok(()) | Err(Errno::EXIST) => open()?,
                        Err(error) => return Err(error.into()),
                    }
                }
                outcome => outcome?,
            };
        }
        Ok(Self(HeldInode::new(folder)))
    }

    fn descriptor(&self) -> &File {
        &self.0.0
    }
}

/// What a walk does about a folder that does not exist.
#[derive(Clone, Copy, PartialEq)]
enum Missing {
    Fail,
    Create,
}

/// One name in an open folder, which need not exist. No method follows a symlink that has that name.
pub struct ConfinedEntry {
    parent: ConfinedFolder,
    name: OsString,
}

impl ConfinedEntry {
    /// For an absolute path that should have no symlink above its last name. It fails if there is one.
    pub fn at_resolved(path: &Path) -> io::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or_else(|| LeavesFolder(path.to_owned()))?;
        Ok(Self { parent: ConfinedFolder::open_resolved(parent)?, name: name.into() })
    }

    pub fn hold(&self) -> io::Result<HeldInode> {
        Ok(HeldInode::new(rustix::fs::openat(self.parent.descriptor(), &self.name, NO_FOLLOW, Mode::empty())?))
    }

    pub fn read_link(&self) -> io::Result<Vec<u8>> {
        Ok(rustix::fs::readlinkat(self.parent.descriptor(), &self.name, Vec::new())?.into_bytes())
    }

    pub fn create_file(&self) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(self.parent.descriptor(), &self.name, flags, Mode::from_raw_mode(0o666))?.into())
    }

    pub fn create_empty_file(&self) -> io::Result<HeldInode> {
        Ok(HeldInode(self.create_file()?))
    }

    /// The new folder is private.
    pub fn create_folder(&self) -> io::Result<HeldInode> {
        rustix::fs::mkdirat(self.parent.descriptor(), &self.name, Mode::RWXU)?;
        Ok(self.parent.walk(&[&self.name], Missing::Fail)?.0)
    }

    pub fn create_symlink(&self, target: &[u8]) -> io::Result<()> {
        Ok(rustix::fs::symlinkat(target, self.parent.descriptor(), &self.name)?)
    }

    pub fn create_hard_link(&self, file: &HeldInode) -> io::Result<()> {
        Ok(rustix::fs::linkat(CWD, file.path(), self.parent.descriptor(), &self.name, AtFlags::SYMLINK_FOLLOW)?)
    }

    pub fn remove_file(&self) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(self.parent.descriptor(), &self.name, AtFlags::empty())?)
    }

    pub fn remove_empty_folder(&self) -> io::Result<()> {
        Ok(rustix::fs::unlinkat(self.parent.descriptor(), &self.name, AtFlags::REMOVEDIR)?)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// Holds the folders `inside` and `outside`, and the symlink `inside/link` from one to the other.
    fn two_folders() -> tempfile::TempDir {
        let home = tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
        fs::create_dir(home.path().join("inside")).unwrap();
        fs::create_dir(home.path().join("outside")).unwrap();
        symlink("../outside", home.path().join("inside/link")).unwrap();
        home
    }

    #[test]
    fn no_path_leaves_the_folder() {
        let home = two_folders();
        let folder = ConfinedFolder::open_resolved(&home.path().join("inside")).unwrap();
        let absolute = home.path().join("outside/file");
        for path in ["", ".", "..", "../outside/file", "a/../../outside/file", "link/file", absolute.to_str().unwrap()]
        {
            assert!(folder.entry_in_new_folders(path).is_err(), "{path}");
        }
        assert!(ConfinedFolder::open_resolved(&home.path().join("inside/link")).is_err());
        assert!(ConfinedFolder::create_resolved(&home.path().join("inside/link/new")).is_err());
        assert!(ConfinedFolder::open_resolved(Path::new("src")).is_err());
    }

    #[test]
    fn a_symlink_that_is_swapped_in_later_is_not_followed() {
        let home = two_folders();
        let inside = home.path().join("inside");
        let entry = ConfinedFolder::open_resolved(&inside).unwrap().entry_in_new_folders("sub/file").unwrap();
        fs::rename(inside.join("sub"), inside.join("moved")).unwrap();
        fs::rename(inside.join("link"), inside.join("sub")).unwrap();
        entry.create_file().unwrap();
        assert!(inside.join("moved/file").exists());
        assert!(!home.path().join("outside/file").exists());
    }

    #[test]
    fn a_symlink_at_the_last_name_is_neither_written_nor_read_through() {
        let home = two_folders();
        let path = home.path().join("inside/file");
        symlink("../outside/file", &path).unwrap();
        let entry = ConfinedEntry::at_resolved(&path).unwrap();
        assert!(entry.create_file().is_err());
        fs::write(home.path().join("outside/file"), "secret").unwrap();
        assert!(entry.hold().unwrap().open_for_reading().is_err());
    }
}
