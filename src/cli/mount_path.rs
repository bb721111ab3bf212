//! Finds the daemon behind a path.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::UsageError;
use super::daemon_user::DaemonUser;
use crate::control::protocol::Status;
use crate::control::request::{GetStatus, Request};
use crate::control::{self, ControlClient, ControlError};
use crate::fuse::table::{self, MountedAt};

/// A path in a tierfs mount, with a client for the daemon that serves it. A cache node has no mount, so its cache
/// folder stands for a mount point.
///
/// Invariant: `resolved` is at or below `mountpoint`. Making one sends no request to the mount or its daemon, so it
/// works when they are dead.
pub struct MountPath {
    /// It is `None` for a cache folder.
    mount: Option<MountedAt>,
    mountpoint: PathBuf,
    resolved: PathBuf,
    in_mount: String,
    client: ControlClient,
}

impl MountPath {
    pub fn find(path: &Path) -> anyhow::Result<Self> {
        let resolved = table::resolve(path).with_context(|| format!("cannot use the path {path:?}"))?;
        let holding = table::mounts().into_iter().filter(|mount| resolved.starts_with(&mount.mountpoint));
        let not_text = || format!("{path:?} is not UTF-8, so it is not in the mount");

        if let Some(mount) = holding.max_by_key(|mount| mount.mountpoint.as_os_str().len()) {
            let in_mount = mount.subtree.join(resolved.strip_prefix(&mount.mountpoint)?);
            return Ok(Self {
                mountpoint: mount.mountpoint.clone(),
                in_mount: in_mount.to_str().with_context(not_text)?.trim_matches('/').to_owned(),
                client: ControlClient::new(mount.cache_dir.clone(), owner_of(&mount))
                    .mounted_at(mount.mountpoint.clone()),
                mount: Some(mount),
                resolved,
            });
        }
        for folder in resolved.ancestors() {
            if let Some(owner) = control::socket_owner(folder) {
                return Ok(Self {
                    mount: None,
                    mountpoint: folder.to_owned(),
                    in_mount: resolved.strip_prefix(folder)?.to_str().with_context(not_text)?.to_owned(),
                    client: ControlClient::new(folder.to_owned(), owner),
                    resolved,
                });
            }
        }
        bail!("{} is not in a tierfs mount", path.display())
    }

    /// For commands that need no PATH where there is one mount.
    pub fn or_only_mount(path: Option<&Path>) -> anyhow::Result<Self> {
        if let Some(path) = path {
            return Self::find(path);
        }
        match &table::mounts()[..] {
            [] => bail!("nothing is mounted"),
            [only] => Self::find(&only.mountpoint),
            _ => Self::find(Path::new(".")).map_err(|_| UsageError::SeveralMounts.into()),
        }
    }

    /// The entry in the table of mounts, which a cache folder lacks.
    pub fn mount(&self) -> Option<&MountedAt> {
        self.mount.as_ref()
    }

    pub fn is_cache_folder(&self) -> bool {
        self.mount.is_none()
    }

    pub fn mountpoint(&self) -> &Path {
        &self.mountpoint
    }

    pub fn cache_dir(&self) -> &Path {
        self.mount.as_ref().map_or(&self.mountpoint, |mount| &mount.cache_dir)
    }

    /// The absolute path, with the symlinks above the mount point resolved.
    pub fn resolved(&self) -> &Path {
        &self.resolved
    }

    /// The path from the root of the mounted filesystem, as requests give it.
    pub fn in_mount(&self) -> String {
        self.in_mount.clone()
    }

    pub fn client(&self) -> &ControlClient {
        &self.client
    }

    /// Puts the path in front of an error's text.
    pub fn explain(&self, error: ControlError) -> anyhow::Error {
        anyhow::Error::new(error).context(self.resolved.display().to_string())
    }

    pub fn ask<R: Request>(&self, request: R) -> anyhow::Result<R::Reply> {
        self.client.ask(request).map_err(|error| self.explain(error))
    }

    /// The status of the whole mount, with no tree counted.
    pub fn status(&self) -> anyhow::Result<Status> {
        self.ask(GetStatus { path: String::new(), scan_millis: None })
    }

    pub fn daemon_user(&self) -> anyhow::Result<DaemonUser> {
        Ok(DaemonUser::new(self.client.daemon_ids().map_err(|error| self.explain(error))?))
    }
}

/// The mount's owner as this process numbers users. The table has the number from where the mount was made, so in
/// a rootless container the caller's own mounts carry the caller's number outside it.
pub fn owner_of(mount: &MountedAt) -> u32 {
    let caller = rustix::process::geteuid().as_raw();
    let uid_map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    if uid_outside(&uid_map, caller) == Some(mount.owner) { caller } else { mount.owner }
}

/// Each line of a `uid_map` gives a range of ids: its start inside the namespace, its start outside, and its length.
fn uid_outside(uid_map: &str, uid: u32) -> Option<u32> {
    for line in uid_map.lines() {
        let numbers: Vec<u32> = line.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        if let [inside, outside, length] = numbers[..]
            && let Some(offset) = uid.checked_sub(inside)
            && offset < length
        {
            return outside.checked_add(offset);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_is_mapped_through_the_range_that_holds_it() {
        let rootless = "         0       1000          1\n         1     100000      65536\n";
        assert_eq!(uid_outside(rootless, 0), Some(1000));
        assert_eq!(uid_outside(rootless, 65536), Some(165_535));
        assert_eq!(uid_outside(rootless, 65537), None);
        assert_eq!(uid_outside("0 0 4294967295\n", 7), Some(7));
    }
}
