//! Operations that change names and attributes.

use std::sync::Arc;
use std::time::Duration;

use super::data_path::no_passthrough;
use super::handles::HandleId;
use super::open::OpenMode;
use super::{Caller, Found, Result, Stat, Vfs};
use crate::cache::Admission;
use crate::namespace::{Inode, InodeId, Kind};
use crate::read::{FetchOptions, Priority};
use crate::store::Attributes;
use crate::write::{NewInode, Rename, WriteError};

pub struct NewName<'a> {
    pub parent: InodeId,
    pub name: &'a str,
    pub kind: Kind,
    pub permissions: u32,
    pub uid: u32,
    pub gid: u32,
    pub link_target: &'a [u8],
}

fn type_bits(kind: Kind) -> u32 {
    match kind {
        Kind::File => libc::S_IFREG,
        Kind::Symlink => libc::S_IFLNK,
        Kind::Folder => libc::S_IFDIR,
    }
}

impl Vfs {
    /// A file must be opened for writing next; it is uploaded once it is closed.
    pub async fn create(&self, new: NewName<'_>, caller: Caller) -> Result<Found> {
        let parent = self.inode(new.parent)?;
        let (folder, mut permissions, mut gid) = (self.stat_of(&parent), new.permissions & 0o7777, new.gid);
        if folder.permissions & libc::S_ISGID != 0 {
            gid = folder.gid;
            permissions |= if new.kind == Kind::Folder { libc::S_ISGID } else { 0 };
        }
        let attributes = Attributes {
            mode: Some(type_bits(new.kind) | permissions),
            uid: Some(new.uid),
            gid: Some(gid),
            mtime: None,
        };
        // An ordinary folder needs no object to carry its attributes.
        let access = self.access(&parent);
        let defaults = (access.folder_mode, access.uid, access.gid);
        let is_ordinary = new.kind == Kind::Folder && (permissions, new.uid, gid) == defaults;
        let attributes = if is_ordinary { Attributes::default() } else { attributes };
        let inode =
            NewInode { parent: &parent, name: new.name, kind: new.kind, attributes, link_target: new.link_target };
        Ok(self.found(&parent, &self.writer.of(&parent)?.names.create(inode, &self.owner(caller)).await?))
    }

    pub async fn remove(&self, parent: InodeId, name: &str, is_folder: bool, caller: Caller) -> Result<()> {
        let parent = self.inode(parent)?;
        self.preserve_for_readers(&parent, name);
        Ok(self.writer.of(&parent)?.names.remove(&parent, name, is_folder, &self.owner(caller)).await?)
    }

    pub async fn rename(
        &self,
        from: (InodeId, &str),
        to: (InodeId, &str),
        may_replace: bool,
        caller: Caller,
    ) -> Result<()> {
        let parents = (self.inode(from.0)?, self.inode(to.0)?);
        if parents.0.source.as_ref().map(Arc::as_ptr) != parents.1.source.as_ref().map(Arc::as_ptr) {
            return Err(WriteError::NeedsCopy.into());
        }
        self.preserve_for_readers(&parents.1, to.1);
        let owner = &self.owner(caller);
        let rename = Rename { from: (&parents.0, from.1), to: (&parents.1, to.1), may_replace, owner };
        let renamed = self.writer.of(&parents.0)?.rename(rename).await;
        if let Err(WriteError::NotPublished { .. } | WriteError::Disk(_) | WriteError::Journal(_)) = renamed {
            // It may have happened on this mount, while the kernel now believes that it has not.
            self.namespace.expire_name(from.0, from.1);
            self.namespace.expire_name(to.0, to.1);
        }
        Ok(renamed?)
    }

    /// A file that loses its name stays readable through its handles. So its object is kept until
    /// it is wholly cached, or they are closed.
    fn preserve_for_readers(&self, parent: &Inode, name: &str) -> Option<()> {
        let id = self.namespace.peek(&parent.path()?.child(name))?.info.inode;
        let open_inode = self.open_inodes.lock().get(&id)?.0.clone();
        let source = self.source_of(&open_inode, open_inode.inode.object()?, None);
        let in_use = self
            .writer
            .of(parent)
            .ok()
            .filter(|_| source.file.entry.missing_blocks() > 0)?
            .names
            .keep_object(&open_inode.inode)?;
        let (reader, file, open_inode) = (self.reader.clone(), source.file.clone(), Arc::downgrade(&open_inode));
        crate::runtime::spawn(async move {
            let options = FetchOptions::new(Priority::ReadAhead, Admission::Required);
            let closed = async {
                while open_inode.strong_count() > 0 {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
            };
            tokio::select! { biased; _ = reader.cache_whole(&file, &options) => {}, () = closed => {} }
            drop(in_use);
        });
        Some(())
    }

    /// Clears the set-id bits, as a change of owner or a write by anyone but root must.
    pub async fn drop_privileges(self: &Arc<Self>, id: InodeId, caller: Caller) -> Result<()> {
        let stat = self.stat(id)?;
        let bits = libc::S_ISUID | if stat.permissions & libc::S_IXGRP != 0 { libc::S_ISGID } else { 0 };
        if stat.kind == Kind::File && stat.permissions & bits != 0 {
            self.set_attributes(
                id,
                None,
                None,
                Attributes { mode: Some(stat.permissions & !bits), ..Attributes::default() },
                caller,
            )
            .await?;
        }
        Ok(())
    }

    pub async fn set_attributes(
        self: &Arc<Self>,
        id: InodeId,
        handle: Option<HandleId>,
        size: Option<u64>,
        mut new: Attributes,
        caller: Caller,
    ) -> Result<Stat> {
        let inode = self.inode(id)?;
        if let Some(size) = size {
            let handle = match handle
                .and_then(|handle| self.files.get(handle).ok())
                .filter(|handle| handle.writing.is_some())
            {
                Some(handle) => handle,
                None => {
                    let mode = OpenMode(libc::O_WRONLY | if size == 0 { libc::O_TRUNC } else { 0 });
                    Arc::new(
                        self.open_for_writing(self.new_handle(inode.clone()), mode, caller, &no_passthrough).await?.0,
                    )
                }
            };
            self.change_file(&handle, size, |file| file.set_len(size))?;
        }
        new.mode = new.mode.map(|mode| type_bits(inode.kind) | (mode & 0o7777));
        if new != Attributes::default() {
            self.writer.of(&inode)?.names.set_attributes(&inode, new, &self.owner(caller)).await?;
        }
        Ok(self.stat_of(&inode))
    }
}
