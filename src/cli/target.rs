//! Finds the daemon behind a path.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::de::DeserializeOwned;

use crate::control::protocol::{Request, Status};
use crate::control::{ControlError, Sent};
use crate::fuse::table::{self, MountedAt};

pub struct Target {
    pub mount: MountedAt,
    /// As the user would write it.
    pub resolved: PathBuf,
    /// From the root of the mounted filesystem.
    pub path: String,
}

/// A cache node has no mount, so its cache folder stands for one.
fn cache_node_at(folder: &Path) -> Option<MountedAt> {
    let (mountpoint, cache_dir) = (folder.to_owned(), folder.to_owned());
    folder.join(crate::control::SOCKET).exists().then(|| MountedAt {
        mountpoint,
        cache_dir,
        subtree: "/".into(),
        device: String::new(),
    })
}

impl Target {
    /// For commands that need no PATH where there is one mount.
    pub fn or_only_mount(path: Option<&Path>) -> anyhow::Result<Self> {
        match (path, &table::mounts()[..]) {
            (Some(path), _) => Self::find(path),
            (None, [only]) => Self::find(&only.mountpoint),
            (None, []) => anyhow::bail!("nothing is mounted"),
            (None, _) => Self::find(Path::new("."))
                .map_err(|_| super::UsageError("there are several mounts: name a path in one".into()).into()),
        }
    }

    pub fn is_cache_folder(&self) -> bool {
        self.mount.mountpoint == self.mount.cache_dir
    }

    pub fn find(path: &Path) -> anyhow::Result<Self> {
        let resolved = table::resolve(path).with_context(|| format!("cannot use the path {path:?}"))?;
        let holding = table::mounts().into_iter().filter(|mount| resolved.starts_with(&mount.mountpoint));
        let mount = holding.max_by_key(|mount| mount.mountpoint.as_os_str().len());
        let mount = mount.or_else(|| resolved.ancestors().find_map(cache_node_at));
        let mount = mount.with_context(|| format!("{} is not in a tierfs mount", path.display()))?;
        let inside = mount.subtree.join(resolved.strip_prefix(&mount.mountpoint)?);
        let path = inside
            .to_str()
            .with_context(|| format!("{path:?} is not UTF-8, so it is not in the mount"))?
            .trim_matches('/')
            .to_owned();
        Ok(Self { mount, resolved, path })
    }

    pub fn send(&self, request: &Request, list: Option<&mut dyn Read>) -> Result<Sent, ControlError> {
        Sent::new(&self.mount.cache_dir, request, list)
    }

    /// Of the whole mount, with no tree counted.
    pub fn status(&self) -> anyhow::Result<Status> {
        self.ask(&Request::Status { path: String::new(), scan_millis: None })
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> anyhow::Result<T> {
        self.send(request, None).and_then(Sent::answer).with_context(|| self.resolved.display().to_string())
    }
}
