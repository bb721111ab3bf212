//! Operations that change names and attributes.

use std::sync::Arc;
use std::time::Duration;

use super::files::OpenFiles;
use super::handles::HandleId;
use super::locks::FileLocks;
use super::open_inode::OpenInode;
use super::tree::MountTree;
use super::{Caller, Found, Result, Stat, VfsError};
use crate::cache::Admission;
use crate::clock::Timestamp;
use crate::namespace::{AttributeSource, DirEntry, Inode, InodeId, Kind, Need, spelling};
use crate::read::{FetchOptions, OpenPurpose, Priority};
use crate::runtime::Pool;
use crate::store::Attributes;
use crate::volume::Volume;
use crate::write::{IfTaken, Link, NameIn, NewContent, NewInode, Receipt, Rename, WriteError};

const LOOK_FOR_CLOSE_EVERY: Duration = Duration::from_millis(20);
/// A file up to this size is linked by a PUT, whose condition more stores enforce than a copy's.
const MAX_LINKED_BY_PUT_BYTES: u64 = 1 << 20;
/// `git clone` gives up unless a link that it has just made has the original's inode number.
const LINK_PASSES_FOR_ORIGINAL: Duration = Duration::from_secs(1);

/// A name in a folder.
#[derive(Clone, Copy)]
pub struct NameAt<'a> {
    pub parent: InodeId,
    pub name: &'a str,
}

pub struct NewName<'a> {
    pub parent: InodeId,
    pub name: &'a str,
    pub kind: Kind,
    /// Its type bits count only for a FIFO, a socket or a device node.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub content: NewContent<'a>,
    pub if_taken: IfTaken,
}

/// What `setattr` asks for.
#[derive(Clone, Copy, Default)]
pub struct NewAttributes {
    pub size: Option<u64>,
    pub atime: Option<Timestamp>,
    pub stored: Attributes,
}

/// The name of a change as the store spells it, which the kernel may know as another name of the same file.
struct StoredName<'a> {
    volume: &'a Volume,
    parent: InodeId,
    given: &'a str,
    composed: Option<String>,
}

impl<'a> StoredName<'a> {
    async fn of(volume: &'a Volume, parent: &Inode, given: &'a str, may_be_new: bool) -> Self {
        let mut composed = None;
        let is_plain = given.is_ascii() && !given.contains('\\');
        if let Some(folder) = (!is_plain && volume.writer().is_ok()).then(|| parent.path()).flatten() {
            composed = spelling::ask_how_stored(&volume.namespace.resolver, &folder.child(given), may_be_new).await;
        }
        Self { volume, parent: parent.id, given, composed }
    }

    fn get(&self) -> &str {
        self.composed.as_deref().unwrap_or(self.given)
    }
}

impl Drop for StoredName<'_> {
    /// The kernel has seen the change happen to one spelling only.
    fn drop(&mut self) {
        if let Some(composed) = &self.composed {
            self.volume.namespace.kernel.invalidate_name(self.parent, composed);
            self.volume.namespace.kernel.invalidate_name(self.parent, self.given);
        }
    }
}

fn check_same_source(one: &Inode, other: &Inode) -> Result<()> {
    let source = |inode: &Inode| inode.source.as_ref().map(Arc::as_ptr);
    if source(one) == source(other) { Ok(()) } else { Err(WriteError::NeedsCopy.into()) }
}

/// A file that loses its name stays readable through its handles. So its object is kept until it is wholly cached, or
/// they are closed.
async fn preserve(open: &Arc<OpenInode>) {
    let (Some(object), Ok(writer)) = (open.inode.object(), open.volume.writer()) else { return };
    let file = open.open_object(object, OpenPurpose::Other).await.file.clone();
    if file.entry.missing_blocks() == 0 {
        return;
    }
    let Some(in_use) = writer.names.keep_object(&open.inode).await else { return };
    let handles = Arc::downgrade(open);
    open.volume.source.tasks.spawn(async move {
        let options = FetchOptions::new(Priority::ReadAhead, Admission::Required);
        let closed = async {
            while handles.strong_count() > 0 {
                tokio::time::sleep(LOOK_FOR_CLOSE_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            _ = file.cache_whole(&options) => {}
            () = closed => {}
        }
        drop(in_use);
    });
}

/// An atime stays on this node, and takes memory only if it differs from the mtime that is set with it.
fn set_atime(inode: &Inode, atime: Timestamp, mtime: Option<Timestamp>) {
    let mut state = inode.state();
    state.changed = Timestamp::now();
    let own = Some(atime).filter(|_| mtime != Some(atime));
    if own.is_some() || state.extras.is_some() {
        state.extras.get_or_insert_default().atime = own;
    }
}

/// Applies POSIX's rules to a change, and hands it to the writer of its volume.
pub struct Changes {
    tree: Arc<MountTree>,
    files: Arc<OpenFiles>,
    locks: Arc<FileLocks>,
}

impl Changes {
    pub(super) fn new(tree: Arc<MountTree>, files: Arc<OpenFiles>, locks: Arc<FileLocks>) -> Self {
        Self { tree, files, locks }
    }

    /// For a request that makes, removes or renames a name. Keep it until the request has been answered.
    pub fn receipt(&self, caller: Caller) -> Receipt {
        self.tree.node().write_back.receipts.for_request(caller.request)
    }

    /// A file must be opened for writing next. It is uploaded once it is closed.
    pub async fn create(&self, new: NewName<'_>, caller: Caller, receipt: &Receipt) -> Result<Found> {
        let parent = self.tree.inode(new.parent)?;
        let volume = self.tree.volume_of(&parent)?;
        let _change = self.tree.begin_change(&parent, None)?;
        let attributes = self.attributes_for(&parent, &new);
        let name = StoredName::of(&volume, &parent, new.name, true).await;
        let new = NewInode {
            parent: &parent,
            name: name.get(),
            kind: new.kind,
            attributes,
            content: new.content,
            if_taken: new.if_taken,
            is_link: false,
            receipt,
        };
        let entry = volume.writer()?.names.create(new, &self.tree.owner(caller)).await?;
        self.hand_out_new(&parent, &name, entry, receipt).await
    }

    /// Gives the new name a copy of the file, unless somebody on any node has that name.
    pub async fn link(&self, original: InodeId, to: NameAt<'_>, caller: Caller, receipt: &Receipt) -> Result<Found> {
        let original = self.tree.inode(original)?;
        let parent = self.tree.inode(to.parent)?;
        check_same_source(&original, &parent)?;
        let volume = self.tree.volume_of(&parent)?;
        let writer = volume.writer()?;
        let _change = self.tree.begin_change(&parent, None)?;
        let name = StoredName::of(&volume, &parent, to.name, true).await;
        self.tree.fill_placeholder(&original, Need::Read).await?;
        let mut bytes = None;
        if original.size() <= MAX_LINKED_BY_PUT_BYTES && !receipt.is_done_already() {
            bytes = Some(self.files.read_start(original.id, MAX_LINKED_BY_PUT_BYTES).await?);
        }
        let stat = self.tree.stat_of(&original);
        let link = Link {
            original: &original,
            // It may have grown meanwhile.
            bytes: bytes.as_deref().filter(|_| stat.size <= MAX_LINKED_BY_PUT_BYTES),
            attributes: Attributes {
                mode: Some(stat.type_bits | stat.permissions),
                uid: Some(stat.uid),
                gid: Some(stat.gid),
                mtime: Some(stat.mtime),
            },
            to: NameIn { folder: &parent, name: name.get() },
            owner: &self.tree.owner(caller),
            receipt,
        };
        let entry = writer.link(link).await?;
        let found = self.hand_out_new(&parent, &name, entry, receipt).await?;
        let now = Timestamp::now();
        original.state().changed = now;
        // The kernel takes the copy for another file, and so would keep the ctime that it has.
        volume.namespace.kernel.expire_attributes(original.id).await;
        let copy = self.tree.inode(found.stat.inode)?;
        copy.state().extras.get_or_insert_default().passes_for =
            Some((stat.number, now.plus(LINK_PASSES_FOR_ORIGINAL)));
        Ok(Found { stat: self.tree.stat_of(&copy), ..found })
    }

    async fn hand_out_new(
        &self,
        parent: &Arc<Inode>,
        name: &StoredName<'_>,
        mut entry: DirEntry,
        receipt: &Receipt,
    ) -> Result<Found> {
        if name.composed.is_some() {
            entry.expires = Timestamp::now();
        }
        // The kernel keeps the folder locked, so no rename can have taken the name.
        let began = self.tree.volumes().inodes().start_lookup();
        let was_known = receipt.is_done_already() && self.tree.inode(entry.info.inode).is_ok();
        let found = self.tree.hand_out(parent, &entry, began).await.ok_or(VfsError::Stale)?;
        if receipt.record_lookup() && was_known {
            self.tree.forget(found.stat.inode, 1);
        }
        Ok(found)
    }

    fn attributes_for(&self, parent: &Inode, new: &NewName<'_>) -> Attributes {
        let folder = self.tree.stat_of(parent);
        let mut permissions = new.mode & 0o7777;
        let mut gid = new.gid;
        if folder.permissions & libc::S_ISGID != 0 {
            gid = folder.gid;
            if new.kind == Kind::Folder {
                permissions |= libc::S_ISGID;
            }
        }
        let defaults = self.tree.access(parent);
        let is_ordinary = (permissions, new.uid, gid) == (defaults.folder_mode, defaults.uid, defaults.gid);
        let is_folder = new.kind == Kind::Folder;
        if is_folder && is_ordinary && self.tree.node().namespace_settings.attributes == AttributeSource::Listing {
            // It then needs no object to carry its attributes.
            return Attributes::default();
        }
        // A staged file keeps its own time.
        let mtime = is_folder.then(Timestamp::now);
        let special_type = Attributes { mode: Some(new.mode), ..Attributes::default() }.special_type();
        Attributes {
            mode: Some(special_type.unwrap_or(new.kind.type_bits()) | permissions),
            uid: Some(new.uid),
            gid: Some(gid),
            mtime,
        }
    }

    pub async fn remove(
        &self,
        NameAt { parent, name }: NameAt<'_>,
        is_folder: bool,
        caller: Caller,
        receipt: &Receipt,
    ) -> Result<()> {
        let parent = self.tree.inode(parent)?;
        let volume = self.tree.volume_of(&parent)?;
        let name = StoredName::of(&volume, &parent, name, false).await;
        let name = name.get();
        let _change = self.tree.begin_change(&parent, Some(name))?;
        self.preserve_for_readers(&volume, &parent, name).await;
        let at = NameIn { folder: &parent, name };
        volume.writer()?.names.remove(at, is_folder, &self.tree.owner(caller), receipt).await?;
        self.locks.follow(&parent, name).await;
        Ok(())
    }

    pub async fn rename(
        &self,
        from: NameAt<'_>,
        to: NameAt<'_>,
        may_replace: bool,
        caller: Caller,
        receipt: &Receipt,
    ) -> Result<()> {
        let old_parent = self.tree.inode(from.parent)?;
        let new_parent = self.tree.inode(to.parent)?;
        check_same_source(&old_parent, &new_parent)?;
        let volume = self.tree.volume_of(&old_parent)?;
        let old_name = StoredName::of(&volume, &old_parent, from.name, false).await;
        let new_name = StoredName::of(&volume, &new_parent, to.name, true).await;
        let from = NameAt { name: old_name.get(), ..from };
        let to = NameAt { name: new_name.get(), ..to };
        if from.parent == to.parent && from.name == to.name {
            // Two spellings of one name.
            return Ok(());
        }
        let _removal = self.tree.begin_change(&old_parent, Some(from.name))?;
        let _change = self.tree.begin_change(&new_parent, Some(to.name))?;
        if !receipt.is_done_already() {
            self.preserve_for_readers(&volume, &new_parent, to.name).await;
        }
        let rename = Rename {
            from: NameIn { folder: &old_parent, name: from.name },
            to: NameIn { folder: &new_parent, name: to.name },
            may_replace,
            owner: &self.tree.owner(caller),
            receipt,
        };
        let renamed = volume.writer()?.rename(rename).await;
        self.locks.follow(&new_parent, to.name).await;
        self.locks.follow(&old_parent, from.name).await;
        if let Err(WriteError::NotPublished { .. } | WriteError::Disk(_) | WriteError::Journal(_)) = renamed {
            // It may have happened on this mount, while the kernel now believes that it has not.
            volume.namespace.kernel.invalidate_name(from.parent, from.name);
            volume.namespace.kernel.invalidate_name(to.parent, to.name);
        }
        renamed?;
        if let Some(folder) = new_parent.path().filter(|_| self.tree.node().group.is_some()) {
            // The kernel would trust the new name for as long as it did the old one, and miss a peer's change to it.
            let entry = volume.namespace.resolver.peek(&folder.child(to.name)).await;
            if entry.is_some_and(|entry| !entry.info.is_folder()) {
                volume.namespace.kernel.invalidate_name(to.parent, to.name);
            }
        }
        Ok(())
    }

    async fn preserve_for_readers(&self, volume: &Volume, parent: &Inode, name: &str) {
        let Some(folder) = parent.path() else { return };
        let entry = volume.namespace.resolver.peek(&folder.child(name)).await;
        if let Some(open) = entry.and_then(|entry| self.files.open_inode(entry.info.inode)) {
            preserve(&open).await;
        }
    }

    /// Does for a file that has lost its name under an earlier daemon what that daemon was doing.
    pub(super) async fn preserve_unlinked(&self, open: &Arc<OpenInode>) {
        preserve(open).await;
        if let Ok(writer) = open.volume.writer() {
            Pool::Cache.run(|io| writer.names.invalidate_cached(io, &open.inode)).await;
        }
    }

    /// Clears the set-id bits, as a change of owner or a write by anyone but root must.
    pub async fn drop_privileges(&self, id: InodeId, caller: Caller) -> Result<()> {
        let stat = self.tree.stat(id)?;
        let bits = libc::S_ISUID | if stat.permissions & libc::S_IXGRP != 0 { libc::S_ISGID } else { 0 };
        if stat.kind == Kind::File && stat.permissions & bits != 0 {
            let stored = Attributes { mode: Some(stat.permissions & !bits), ..Attributes::default() };
            self.set_attributes(id, None, NewAttributes { stored, ..NewAttributes::default() }, caller).await?;
        }
        Ok(())
    }

    pub async fn set_attributes(
        &self,
        id: InodeId,
        handle: Option<HandleId>,
        NewAttributes { size, atime, stored: mut new }: NewAttributes,
        caller: Caller,
    ) -> Result<Stat> {
        let inode = self.tree.inode(id)?;
        let _change = self.tree.begin_change(&inode, None)?;
        self.tree.fill_placeholder(&inode, Need::Change).await?;
        if let Some(size) = size {
            self.files.truncate(id, handle, size, caller).await?;
        }
        let before = self.tree.stat_of(&inode);
        new.mode = new.mode.map(|mode| before.type_bits | (mode & 0o7777));
        if new != Attributes::default() {
            let volume = self.tree.volume_of(&inode)?;
            volume.writer()?.names.set_attributes(&inode, new, &self.tree.owner(caller)).await?;
        }
        if atime.is_some() || (new.mtime.is_some() && size.is_none()) {
            set_atime(&inode, atime.unwrap_or(before.atime), new.mtime);
        }
        // A change through a handle shows when that is closed.
        if let Some(path) = inode.path().filter(|_| handle.is_none() && self.tree.node().group.is_some()) {
            let volume = self.tree.volume_of(&inode)?;
            volume.writer()?.publish(&path).await?;
            if inode.kind == Kind::Folder && !new.has_rights_of(Attributes::default()) {
                volume.writer()?.expire_folder_on_peers(&path).await;
            }
        }
        Ok(self.tree.stat_of(&inode))
    }
}
