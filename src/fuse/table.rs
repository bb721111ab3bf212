//! The kernel's table of mounts: finding tierfs mounts in it, and taking them out.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

const SOURCE_PREFIX: &str = "tierfs:";
const SOURCE_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');
const MAX_SYMLINKS: u32 = 40;

#[derive(Clone, Debug, PartialEq)]
pub struct MountedAt {
    pub mountpoint: PathBuf,
    /// Where the daemon has its control socket. It is the mount's "device", so it needs no registry.
    pub cache_dir: PathBuf,
    /// The part of the filesystem that shows there: not its root, for a bind mount.
    pub subtree: PathBuf,
    pub device: String,
}

pub fn source_name(cache_dir: &Path) -> String {
    format!("{SOURCE_PREFIX}{}", percent_encode(cache_dir.as_os_str().as_bytes(), SOURCE_ESCAPES))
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

fn parse(line: &[u8]) -> Option<MountedAt> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let after_dash = fields.iter().position(|field| *field == b"-")? + 1;
    let source = fields.get(after_dash + 1)?.strip_prefix(SOURCE_PREFIX.as_bytes())?;
    fields[after_dash].starts_with(b"fuse").then_some(MountedAt {
        mountpoint: unescape(fields.get(4)?),
        cache_dir: OsString::from_vec(percent_decode(source).collect()).into(),
        subtree: unescape(fields.get(3)?),
        device: String::from_utf8_lossy(fields.get(2)?).into_owned(),
    })
}

pub fn mounts() -> Vec<MountedAt> {
    std::fs::read("/proc/self/mountinfo").unwrap_or_default().split(|&byte| byte == b'\n').filter_map(parse).collect()
}

pub fn mounted_at(mountpoint: &Path) -> Option<MountedAt> {
    mounts().into_iter().rfind(|mount| mount.mountpoint == mountpoint)
}

/// Like `canonicalize`, but the path need not exist, and nothing inside a tierfs mount is touched:
/// the mount may be dead, or waiting for its store.
pub fn resolve(path: &Path) -> io::Result<PathBuf> {
    let (mounts, mut resolved, mut links) = (mounts(), PathBuf::from("/"), 0);
    let reversed = |path: &Path| path.components().rev().map(|part| part.as_os_str().to_owned()).collect::<Vec<_>>();
    let mut rest = reversed(&std::path::absolute(path)?);
    while let Some(part) = rest.pop() {
        match Path::new(&part).components().next() {
            Some(Component::ParentDir) => drop(resolved.pop()),
            Some(Component::CurDir) | None => {}
            Some(_) => resolved.push(&part),
        }
        if links < MAX_SYMLINKS
            && !mounts.iter().any(|mount| resolved.starts_with(&mount.mountpoint))
            && let Ok(target) = resolved.read_link()
        {
            resolved.pop();
            rest.extend(reversed(&target));
            links += 1;
        }
    }
    Ok(resolved)
}

/// Fails every request that waits for the mount's daemon. The first way is root's, the second its owner's.
pub fn abort(mount: &MountedAt) {
    let connection = mount.device.trim_start_matches("0:");
    let _ = rustix::mount::unmount(&mount.mountpoint, UnmountFlags::FORCE | UnmountFlags::DETACH)
        .or_else(|_| std::fs::write(format!("/sys/fs/fuse/connections/{connection}/abort"), "1"));
}

/// A lazy unmount succeeds while files are still open.
pub fn unmount(mountpoint: &Path, lazily: bool) -> io::Result<()> {
    match rustix::mount::unmount(mountpoint, if lazily { UnmountFlags::DETACH } else { UnmountFlags::empty() }) {
        Err(Errno::PERM | Errno::ACCESS) => {
            let output = Command::new("fusermount3")
                .arg(if lazily { "-uz" } else { "-u" })
                .arg("--")
                .arg(mountpoint)
                .output()?;
            let complaint = || io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned());
            if output.status.success() { Ok(()) } else { Err(complaint()) }
        }
        other => Ok(other?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_paths_come_back_from_the_table() {
        let source = source_name(Path::new("/cache dir,é"));
        let line = format!("9 1 0:44 /sub /mnt/a\\040b rw shared:1 - fuse.tierfs {source} rw,user_id=0");
        let mount = parse(line.as_bytes()).unwrap();
        assert_eq!(
            (mount.mountpoint, mount.cache_dir, mount.subtree),
            ("/mnt/a b".into(), "/cache dir,é".into(), "/sub".into())
        );
    }
}
