//! Finding inodes, and the volumes that they belong to.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::poll_immediate;

use super::{Caller, Result, Stat, VfsError};
use crate::clock::Timestamp;
use crate::namespace::{
    Access, DirEntry, Inode, InodeId, Kind, LookupStart, MAX_NAME_BYTES, Namespace, Need, RemoteName, Resolution,
    SourcePath, spelling,
};
use crate::volume::{ChangeUnderWay, NodeServices, Volume, Volumes};
use crate::write::{Owner, Removal, WriteError};

/// A name's attributes. Handing it out counts as one lookup, which the kernel will `forget`.
pub struct Found {
    pub stat: Stat,
    pub name_valid_for: Duration,
}

pub enum Lookup {
    Found(Found),
    Absent { valid_for: Duration },
}

/// A name as the store, this node and the other nodes of its group have it.
async fn find(namespace: &Namespace, path: &SourcePath, may_assume_absent: impl Fn() -> bool) -> Result<Resolution> {
    let expires = Timestamp::now().plus(namespace.metadata_ttl());
    let present = |info| Resolution::Present(DirEntry { name: path.name().to_owned(), info, local: None, expires });
    let open_elsewhere = match namespace.remote.look_up(path).await {
        Some(RemoteName::Removed) => return Ok(Resolution::Absent { expires: Timestamp::now() }),
        Some(RemoteName::Closed(info)) => return Ok(present(info)),
        Some(RemoteName::Open(info)) => Some(info),
        None => None,
    };
    match (namespace.resolver.find_or_assume_absent(path, may_assume_absent).await?, open_elsewhere) {
        (Resolution::Absent { .. }, Some(info)) => Ok(present(info)),
        (resolution, _) => Ok(resolution),
    }
}

/// The names of a mount, across all of its volumes.
pub struct MountTree {
    root_access: Access,
    volumes: Arc<Volumes>,
}

impl MountTree {
    pub(super) fn new(root_access: Access, volumes: Arc<Volumes>) -> Self {
        Self { root_access, volumes }
    }

    pub(super) fn volumes(&self) -> &Volumes {
        &self.volumes
    }

    pub(super) fn node(&self) -> &NodeServices {
        self.volumes.node()
    }

    pub(super) fn inode(&self, id: InodeId) -> Result<Arc<Inode>> {
        self.volumes.inodes().get(id).ok_or(VfsError::Stale)
    }

    /// The root of a mount with several sources belongs to none, and so cannot be changed.
    pub(super) fn volume_of(&self, inode: &Inode) -> Result<Arc<Volume>> {
        self.volumes.of(inode.source.as_ref().ok_or(WriteError::ReadOnly)?).ok_or(VfsError::Stale)
    }

    /// A native pin's tree is read-only for those who reach it through FUSE too, such as a container that was there
    /// first. With a `name`, this is about that name in the folder `inode`, which must also not lead to such a tree.
    pub(super) fn begin_change(&self, inode: &Inode, name: Option<&str>) -> Result<ChangeUnderWay<'_>> {
        // First, so that a pin that is made meanwhile either is seen here or waits for this change.
        let change = self.volumes.changes_under_way.begin();
        let pins = self.node().cache.pins();
        if let Some(path) = inode.path().filter(|_| pins.has_native()) {
            if pins.is_native(&path.address()) {
                return Err(WriteError::ReadOnly.into());
            }
            if name.is_some_and(|name| pins.any_native_within(&path.child(name).address())) {
                return Err(WriteError::Busy.into());
            }
        }
        fail::fail_point!("change-begun");
        Ok(change)
    }

    pub(super) fn access(&self, inode: &Inode) -> Access {
        inode.source.as_ref().map_or(self.root_access, |source| source.access)
    }

    pub(super) fn owner(&self, caller: Caller) -> Owner {
        Owner { uid: caller.uid, job: self.node().ledger.jobs.of_thread(caller.thread) }
    }

    pub(super) fn stat_of(&self, inode: &Inode) -> Stat {
        Stat::of(inode, self.access(inode), self.node().namespace_settings.metadata_ttl)
    }

    pub fn stat(&self, id: InodeId) -> Result<Stat> {
        Ok(self.stat_of(&*self.inode(id)?))
    }

    /// For a call that may wait for the store in the middle of an `rm -r`.
    pub(super) async fn continue_removal<'a>(&self, volume: &'a Volume, caller: Caller) -> Option<Removal<'a>> {
        let writer = volume.writer().ok().filter(|_| !self.node().write_back.is_idle())?;
        writer.names.continue_removal(|| self.owner(caller)).await
    }

    /// Gives the kernel an entry of `parent`, from a lookup that began at `began`. If a rename has overlapped that, the
    /// name is looked at again. `None` if it has gone then.
    pub(super) async fn hand_out(&self, parent: &Arc<Inode>, entry: &DirEntry, began: LookupStart) -> Option<Found> {
        let inodes = self.volumes.inodes();
        let mut expires = entry.expires;
        let mut inode = inodes.remember(parent, entry, began);
        while inode.is_none() {
            let began = inodes.start_lookup();
            let path = parent.path()?.child(&entry.name);
            let namespace = &self.volume_of(parent).ok()?.namespace;
            let mut current = namespace.resolver.peek(&path).await?;
            if Box::pin(namespace.attributes.load(&path, &mut current)).await.is_err() {
                expires = Timestamp::LONG_AGO;
            }
            inode = inodes.remember(parent, &current, began);
        }
        let inode = inode?;
        // This comes after the inode is in the table. A term that begins later finds it there, and expires its name.
        let may_change_unseen = inode.is_placeholder() || (inode.kind != Kind::Folder && self.is_written(parent));
        let name_valid_for = if may_change_unseen { Duration::ZERO } else { expires.since(Timestamp::now()) };
        Some(Found { stat: self.stat_of(&inode), name_valid_for })
    }

    /// Whether some node of the group is writing in a folder.
    fn is_written(&self, folder: &Inode) -> bool {
        let Some(group) = &self.node().group else { return false };
        folder.path().is_some_and(|path| group.intents().is_written(&path.folder_address()))
    }

    /// For an open. A peer does not wait long for this node's kernel, which may then still go by a name that the peer
    /// has changed. On ESTALE it looks the name up again.
    pub(super) async fn check_name(&self, inode: &Inode) -> Result<()> {
        if self.node().group.is_none() || !self.volumes.kernel().has_pending_names() {
            return Ok(());
        }
        let is_exempt = inode.is_placeholder() || inode.staged().is_some() || inode.state().unlinked;
        let Some(path) = inode.path().filter(|_| !is_exempt) else { return Ok(()) };
        let volume = self.volume_of(inode)?;
        let entry = Box::pin(find(&volume.namespace, &path, || false)).await?.entry();
        if entry.is_some_and(|entry| entry.info.inode == inode.id) { Ok(()) } else { Err(VfsError::Stale) }
    }

    /// Waits until the store has the file that an inode stands for, if that is still on another node.
    pub(super) async fn fill_placeholder(&self, inode: &Inode, need: Need) -> Result<()> {
        if !inode.is_placeholder() {
            return Ok(());
        }
        let volume = self.volume_of(inode)?;
        let is_filled = Box::pin(volume.namespace.remote.fill_placeholder(inode, need)).await?;
        if is_filled { Ok(()) } else { Err(VfsError::Stale) }
    }

    /// `is_creating` tells whether the caller is about to make the name, if that can be known. It is asked only while
    /// the store is down.
    pub async fn lookup(
        &self,
        parent: InodeId,
        name: &str,
        caller: Caller,
        is_creating: impl Fn() -> Option<bool>,
    ) -> Result<Lookup> {
        fail::fail_point!("lookup");
        if name.len() > MAX_NAME_BYTES {
            return Err(WriteError::NameTooLong.into());
        }
        let parent = self.inode(parent)?;
        let began = self.volumes.inodes().start_lookup();
        let Some(folder) = parent.path() else {
            let entry =
                self.volumes.folders().into_iter().find(|entry| entry.name == name).ok_or(VfsError::NotFound)?;
            return self.hand_out(&parent, &entry, began).await.map(Lookup::Found).ok_or(VfsError::NotFound);
        };
        let mut path = folder.child(name);
        let volume = self.volume_of(&parent)?;
        let resolver = &volume.namespace.resolver;
        let may_assume_absent = || {
            let folder = parent.state().clone();
            !path.source.read_only && (folder.made_here || is_creating().unwrap_or(folder.written_in))
        };
        let mut removal = None;
        let mut resolution = {
            let mut finding = pin!(find(&volume.namespace, &path, may_assume_absent));
            match poll_immediate(&mut finding).await {
                Some(resolution) => resolution?,
                None => {
                    removal = self.continue_removal(&volume, caller).await;
                    finding.await?
                }
            }
        };
        if let Resolution::Absent { .. } = resolution
            && let Some(twin) = spelling::existing_twin(resolver, &path).await?
        {
            resolution = resolver.find(&twin, Timestamp::now()).await?;
            path = twin;
        }
        let mut entry = match resolution {
            Resolution::Present(entry) => entry,
            Resolution::Absent { expires } => {
                let valid_for = self.volumes.kernel().negative_ttl(expires);
                return Ok(Lookup::Absent {
                    valid_for: if spelling::may_have_twin(&path) { Duration::ZERO } else { valid_for },
                });
            }
        };
        {
            let mut loading = pin!(volume.namespace.attributes.load(&path, &mut entry));
            match poll_immediate(&mut loading).await {
                Some(outcome) => outcome?,
                None => {
                    if removal.is_none() {
                        removal = self.continue_removal(&volume, caller).await;
                    }
                    loading.await?;
                }
            }
        }
        if entry.name != name {
            // Nothing tells the kernel when the name changes under its other spelling.
            entry.expires = Timestamp::now();
        }
        let found = self.hand_out(&parent, &entry, began).await;
        drop(removal);
        Ok(found.map_or(Lookup::Absent { valid_for: Duration::ZERO }, Lookup::Found))
    }

    pub fn forget(&self, id: InodeId, lookups: u64) {
        fail::fail_point!("forget", |_| ());
        self.volumes.inodes().forget(id, lookups);
    }
}
