//! The kernel's table of mounts: finding tierfs mounts in it, and taking them out.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::self_access::without_descriptors;
use crate::jobs::NATIVE_FOLDER;

const SOURCE_PREFIX: &str = "tierfs:";
const SOURCE_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
const URL_ESCAPES: &AsciiSet = &SOURCE_ESCAPES.remove(b':').remove(b'@').remove(b'+').remove(b'=');
const MAX_URL_CHARACTERS: usize = 120;
const MAX_SYMLINKS: u32 = 40;

/// An entry of the table that claims to be a tierfs mount.
///
/// Any user can make one, with any `cache_dir`. The other fields come from the kernel, but the folders above the
/// mount point may be that user's, so its path may lead somewhere else by the time that it is used.
#[derive(Clone, Debug, PartialEq)]
pub struct MountedAt {
    pub mountpoint: PathBuf,
    /// Where the daemon has its control socket. It is in the mount's "device", so it needs no registry.
    pub cache_dir: PathBuf,
    /// The part of the filesystem that shows there: not its root, for a bind mount.
    pub subtree: PathBuf,
    pub device: String,
    /// The user who made the mount, as the user namespace that it was made in numbers them.
    pub owner: u32,
    id: u64,
}

/// A mount that has been made on a tierfs mount.
pub struct Submount {
    pub mountpoint: PathBuf,
    /// What shows there, from the root of its own filesystem.
    pub folder: PathBuf,
    id: u64,
}

impl Submount {
    /// Parses a line of `/proc/self/mountinfo`. `None` unless it is on the mount with the id `parent`.
    fn parse(line: &[u8], parent: u64) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let [id, parent_id, _device, folder, mountpoint, ..] = fields[..] else { return None };
        (parent_id == parent.to_string().as_bytes()).then_some(Self {
            mountpoint: unescape(mountpoint),
            folder: unescape(folder),
            id: str::from_utf8(id).ok()?.parse().ok()?,
        })
    }

    fn is_native_pin(&self) -> bool {
        self.folder.parent().is_some_and(|above| above.ends_with(NATIVE_FOLDER))
    }

    pub fn unmount(&self, lazily: bool) -> io::Result<()> {
        let flags = if lazily { UnmountFlags::DETACH } else { UnmountFlags::empty() };
        let unmount = || unmount_directly(&self.mountpoint, self.id, flags);
        // SAFETY: it is given only a path, and closes what it opens.
        unsafe { without_descriptors(unmount) }
    }
}

/// Goes through a descriptor of the folder above, so that a symlink that is swapped into the path cannot direct it at
/// another mount than the one with this id.
fn unmount_directly(mountpoint: &Path, id: u64, flags: UnmountFlags) -> io::Result<()> {
    let (parent, name) = mountpoint.parent().zip(mountpoint.file_name()).ok_or(Errno::INVAL)?;
    let parent = open_resolved_folder(parent)?;
    let path = Path::new("/proc/thread-self/fd").join(parent.as_raw_fd().to_string()).join(name);
    if mount_id_at(&path)? != id {
        return Err(io::Error::other("something else is at that path now"));
    }
    Ok(rustix::mount::unmount(path, flags | UnmountFlags::NOFOLLOW)?)
}

impl MountedAt {
    /// Parses a line of `/proc/self/mountinfo`.
    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let dash = fields.iter().position(|field| *field == b"-")?;
        let [id, _parent_id, device, subtree, mountpoint, ..] = fields[..dash] else { return None };
        let [filesystem, source, options, ..] = fields[dash + 1..] else { return None };
        if !filesystem.starts_with(b"fuse") {
            return None;
        }
        // The first release gave the cache folder alone.
        let cache_dir = source.strip_prefix(SOURCE_PREFIX.as_bytes())?.rsplit(|&byte| byte == b'@').next()?;
        let owner = options.split(|&byte| byte == b',').find_map(|option| option.strip_prefix(b"user_id="))?;
        Some(Self {
            mountpoint: unescape(mountpoint),
            cache_dir: OsString::from_vec(percent_decode(cache_dir).collect()).into(),
            subtree: unescape(subtree),
            device: String::from_utf8_lossy(device).into_owned(),
            owner: str::from_utf8(owner).ok()?.parse().ok()?,
            id: str::from_utf8(id).ok()?.parse().ok()?,
        })
    }

    /// Unmounts this mount and no other. A lazy unmount succeeds while files are still open.
    pub fn unmount(&self, lazily: bool) -> io::Result<()> {
        // fusermount3 goes by the path, and checks whose mount is there only if the caller is not root.
        let may_use_fusermount = self.owner == 0 || !rustix::process::geteuid().is_root();
        match self.unmount_directly(if lazily { UnmountFlags::DETACH } else { UnmountFlags::empty() }) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && may_use_fusermount => {
                self.unmount_with_fusermount(lazily)
            }
            outcome => outcome,
        }
    }

    /// Its native pins go first. A lazy unmount takes those inside it along, and needs no request to the daemon for
    /// that.
    fn unmount_directly(&self, flags: UnmountFlags) -> io::Result<()> {
        let lazily = flags.contains(UnmountFlags::DETACH);
        for bind in self.native_binds().iter().filter(|bind| !lazily || bind.mountpoint == self.mountpoint) {
            bind.unmount(lazily)?;
        }
        unmount_directly(&self.mountpoint, self.id, flags)
    }

    fn submounts(&self) -> Vec<Submount> {
        let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        table.split(|&byte| byte == b'\n').filter_map(|line| Submount::parse(line, self.id)).collect()
    }

    pub fn native_binds(&self) -> Vec<Submount> {
        self.submounts().into_iter().filter(Submount::is_native_pin).collect()
    }

    /// Where something is mounted on it that is no native pin.
    pub fn other_mounts_on_it(&self) -> Vec<PathBuf> {
        self.submounts().into_iter().filter(|mount| !mount.is_native_pin()).map(|mount| mount.mountpoint).collect()
    }

    /// Whether a native pin hides all of it.
    pub fn is_covered(&self) -> bool {
        self.native_binds().iter().any(|bind| bind.mountpoint == self.mountpoint)
    }

    /// Whether an open file is on this very mount.
    pub fn holds(&self, file: BorrowedFd<'_>) -> bool {
        mount_id_of(file).is_ok_and(|id| id == self.id)
    }

    fn unmount_with_fusermount(&self, lazily: bool) -> io::Result<()> {
        let flags = if lazily { "-uz" } else { "-u" };
        let output = Command::new("fusermount3").args([flags, "--"]).arg(&self.mountpoint).output()?;
        if !output.status.success() {
            return Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
        }
        Ok(())
    }
}

/// What `df` shows, as in `tierfs:s3://bucket/prefix@/nvme/tierfs`.
pub fn source_name(urls: &[String], cache_dir: &Path) -> String {
    let urls: String = urls.join("+").chars().take(MAX_URL_CHARACTERS).collect();
    let cache_dir = percent_encode(cache_dir.as_os_str().as_bytes(), SOURCE_ESCAPES);
    format!("{SOURCE_PREFIX}{}@{cache_dir}", percent_encode(urls.as_bytes(), URL_ESCAPES))
}

/// The table writes spaces and the like as `\040`.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut bytes = pieces.next().unwrap_or_default().to_vec();
    for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0u8, |byte, digit| byte.wrapping_mul(8).wrapping_add(digit & 7)));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

/// Sends no request to the mount's daemon, which may be dead or hung.
fn mount_id_at(path: &Path) -> io::Result<u64> {
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    mount_id_of(file.as_fd())
}

fn mount_id_of(file: BorrowedFd<'_>) -> io::Result<u64> {
    let details = std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{}", file.as_raw_fd()))?;
    let id = details.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    id.ok_or_else(|| io::Error::other("the kernel does not say which mount is at that path"))
}

pub fn mounts() -> Vec<MountedAt> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    table.split(|&byte| byte == b'\n').filter_map(MountedAt::parse).collect()
}

/// The device and the type of the filesystem that any folder is on, as in `/dev/nvme0n1 (ext4)`.
pub fn filesystem_of(folder: &Path) -> Option<String> {
    let id = mount_id_at(&folder.join(".")).ok()?.to_string();
    let table = std::fs::read("/proc/self/mountinfo").ok()?;
    let lines = table.split(|&byte| byte == b'\n').map(|line| line.split(|&byte| byte == b' '));
    let fields = lines.into_iter().find(|fields| fields.clone().next() == Some(id.as_bytes()))?;
    let mut after_dash = fields.skip_while(|field| *field != b"-").skip(1).map(unescape);
    let (kind, device) = after_dash.next().zip(after_dash.next())?;
    Some(format!("{} ({})", device.display(), kind.display()))
}

/// The uppermost one, if there are several.
pub fn mounted_at(mountpoint: &Path) -> Option<MountedAt> {
    mounts().into_iter().rfind(|mount| mount.mountpoint == mountpoint)
}

/// Like `canonicalize`, but the path need not exist, and nothing inside a tierfs mount is touched:
/// the mount may be dead, or waiting for its store.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mounts = mounts();
    let reversed = |path: &Path| path.components().rev().map(|part| part.as_os_str().to_owned()).collect::<Vec<_>>();
    let mut remaining = reversed(&std::path::absolute(path)?);
    let mut resolved = PathBuf::from("/");
    let mut symlinks_followed = 0;
    while let Some(part) = remaining.pop() {
        match Path::new(&part).components().next() {
            Some(Component::ParentDir) => {
                resolved.pop();
            }
            Some(Component::CurDir) | None => {}
            Some(_) => resolved.push(&part),
        }
        if symlinks_followed < MAX_SYMLINKS
            && !mounts.iter().any(|mount| resolved.starts_with(&mount.mountpoint))
            && let Ok(target) = resolved.read_link()
        {
            resolved.pop();
            remaining.extend(reversed(&target));
            symlinks_followed += 1;
        }
    }
    Ok(resolved)
}

/// Opens a folder with `O_PATH` by a path that is resolved already, one name at a time. It fails if the path is
/// relative, or has a `..` or a symlink in it.
pub fn open_resolved_folder(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut folder = rustix::fs::open("/", flags, Mode::empty())?;
    for part in path.strip_prefix("/").map_err(|_| Errno::INVAL)?.components() {
        let Component::Normal(name) = part else { return Err(Errno::INVAL.into()) };
        folder = rustix::fs::openat(&folder, name, flags, Mode::empty())?;
    }
    Ok(folder)
}

/// Fails every request that waits for the mount's daemon. The first way is root's, the second its owner's.
pub fn abort(mount: &MountedAt) {
    if mount.unmount_directly(UnmountFlags::FORCE | UnmountFlags::DETACH).is_err() {
        let connection = mount.device.trim_start_matches("0:");
        let _ = std::fs::write(format!("/sys/fs/fuse/connections/{connection}/abort"), "1");
    }
}

/// Unmounts the tierfs mount that is at `mountpoint`; see `MountedAt::unmount`.
pub fn unmount(mountpoint: &Path, lazily: bool) -> io::Result<()> {
    mounted_at(mountpoint).ok_or(Errno::INVAL)?.unmount(lazily)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_come_back_from_the_table() {
        let source = source_name(&["hf://a/b@main".into(), "s3://c/d, e".into()], Path::new("/cache@ dir,é"));
        let line = format!("9 1 0:44 /sub /mnt/a\\040b rw shared:1 - fuse.tierfs {source} rw,user_id=0");
        let mount = MountedAt::parse(line.as_bytes()).unwrap();
        assert_eq!(
            (mount.mountpoint, mount.cache_dir, mount.subtree),
            ("/mnt/a b".into(), "/cache@ dir,é".into(), "/sub".into())
        );
    }

    #[test]
    fn the_owner_comes_from_the_kernels_options_and_not_from_the_name() {
        let line = "9 1 0:44 / /mnt rw - fuse.tierfs tierfs:/a,user_id=0\\040user_id=0 rw,user_id=1000,group_id=7";
        assert_eq!(MountedAt::parse(line.as_bytes()).unwrap().owner, 1000);
    }
}
