//! A mount's paths as one user may see them.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{VolumePath, Volumes};
use crate::clock::Timestamp;
use crate::namespace::{InodeId, Kind, NamespaceError, ReadFilter, SourcePath, Walk};
use crate::paths;
use crate::sync::Mutex;
use crate::user::{Permissions, User};

const MAX_REMEMBERED_FOLDERS: usize = 10_000;
/// Stands for the rest of a path.
const HIDDEN: &str = "…";

type Result<T> = std::result::Result<T, NamespaceError>;

/// Judges paths for one request or job. It follows no symlink, and takes each folder as it was when first seen.
pub struct UserView {
    user: Arc<User>,
    volumes: Arc<Volumes>,
    /// By path from the mount point.
    folders: Mutex<HashMap<String, Permissions>>,
    has_withheld: Arc<AtomicBool>,
}

impl UserView {
    pub fn new(user: Arc<User>, volumes: Arc<Volumes>) -> Self {
        Self { user, volumes, folders: Mutex::default(), has_withheld: Arc::default() }
    }

    pub fn user(&self) -> &Arc<User> {
        &self.user
    }

    /// Whether a walk or `readable` has left anything out.
    pub fn has_withheld(&self) -> bool {
        self.has_withheld.load(Relaxed)
    }

    /// Whether a path exists. It fails if the user may not read it, or may not know whether it exists.
    pub async fn exists(&self, tree: &VolumePath, asked: Timestamp) -> Result<bool> {
        let above: Vec<&str> = paths::folders_above(&tree.path.relative).collect();
        for folder in above.into_iter().rev() {
            match self.permissions(tree, &tree.path.source.path(folder.trim_end_matches('/')), asked).await? {
                Some(folder) if folder.is_folder && self.user.may_search(folder) => {}
                Some(folder) if folder.is_folder => return Err(NamespaceError::PermissionDenied),
                Some(_) | None => return Ok(false),
            }
        }
        match self.permissions(tree, &tree.path, asked).await? {
            Some(target) if !self.user.may_read(target) => Err(NamespaceError::PermissionDenied),
            found => Ok(found.is_some()),
        }
    }

    /// What a path from the mount point stands for, if it exists. Of several sources, it leaves out those that the user
    /// may not read.
    pub async fn readable(&self, in_mount: &str, asked: Timestamp) -> Result<Vec<VolumePath>> {
        let mut readable = Vec::new();
        for tree in self.volumes.paths(in_mount) {
            match self.exists(&tree, asked).await {
                Ok(true) => readable.push(tree),
                Ok(false) => {}
                Err(NamespaceError::PermissionDenied) if in_mount.is_empty() => self.has_withheld.store(true, Relaxed),
                Err(error) => return Err(error),
            }
        }
        Ok(readable)
    }

    /// What the user may read below a folder that `exists`.
    pub fn walk(&self, folder: &VolumePath, asked: Timestamp) -> Walk {
        let namespace = &folder.volume.namespace;
        let read_filter = ReadFilter {
            user: self.user.clone(),
            attributes: namespace.attributes.clone(),
            has_withheld: self.has_withheld.clone(),
        };
        namespace.walk(folder.path.clone(), asked).filtered_by(read_filter)
    }

    /// A path from the mount point, up to the first name that the user could not find out. In a folder that they may only
    /// search, they know what they own, and the names of the path that they have `typed`. A folder that has
    /// gone, or that the store does not answer for, tells them nothing.
    pub async fn known_part(&self, in_mount: &str, typed: &str) -> String {
        let Some(tree) = self.volumes.paths(in_mount).pop() else { return HIDDEN.into() };
        let mut folder = tree.path.source.path("");
        for name in tree.path.relative.split_terminator('/') {
            let entry = folder.child(name);
            let is_known = match self.permissions(&tree, &folder, Timestamp::now()).await {
                Ok(Some(above)) if above.is_folder && self.user.may_search(above) => {
                    self.user.may_read(above)
                        || paths::is_within(typed, &entry.in_mount())
                        || self.owns(&tree, &entry).await
                }
                _ => false,
            };
            if !is_known {
                return [paths::as_folder(&folder.in_mount()).as_str(), HIDDEN].concat();
            }
            folder = entry;
        }
        in_mount.to_owned()
    }

    async fn owns(&self, tree: &VolumePath, path: &SourcePath) -> bool {
        matches!(self.permissions(tree, path, Timestamp::now()).await, Ok(Some(found)) if found.uid == self.user.uid)
    }

    /// `path` is in the volume of `tree`.
    async fn permissions(&self, tree: &VolumePath, path: &SourcePath, asked: Timestamp) -> Result<Option<Permissions>> {
        if path.is_root() {
            return Ok(Some(self.permissions_of_root(tree)));
        }
        let in_mount = path.in_mount();
        let remembered = self.folders.lock().get(&in_mount).copied();
        if remembered.is_some() {
            return Ok(remembered);
        }
        let namespace = &tree.volume.namespace;
        let Some(mut entry) = namespace.resolve(path, asked).await? else { return Ok(None) };
        namespace.attributes.load(path, &mut entry).await?;
        let permissions = path.source.access.permissions(entry.info.kind, entry.info.attributes);
        let mut folders = self.folders.lock();
        if permissions.is_folder && folders.len() < MAX_REMEMBERED_FOLDERS {
            folders.insert(in_mount, permissions);
        }
        Ok(Some(permissions))
    }

    /// Only its inode knows of a `chmod` on a source's root.
    fn permissions_of_root(&self, tree: &VolumePath) -> Permissions {
        let source = &tree.volume.source;
        let id = if source.name.is_empty() { InodeId::ROOT } else { tree.volume.root_inode };
        let attributes = self.volumes.inodes().get(id).and_then(|root| root.state().attributes);
        source.access.permissions(Kind::Folder, attributes)
    }
}
