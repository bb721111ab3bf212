//! Giving an open inode a staged file to write to.

use super::files::OpenMode;
use super::open_inode::OpenInode;
use super::{Result, VfsError};
use crate::namespace::InodeContent;
use crate::read::OpenPurpose;
use crate::runtime::{Blocking, Pool};
use crate::write::{Owner, WriteError, WriteHandle};

/// What becomes of a file that has lost its name on this mount.
#[derive(Clone, Copy, PartialEq)]
pub enum IfUnlinked {
    /// An open was meant for the name, and is tried again.
    Fail,
    /// A descriptor goes on working.
    Stage,
}

pub struct OpenedStaged {
    pub handle: WriteHandle,
    pub allows_passthrough: bool,
    /// What the inode's content was, if this call has staged it.
    pub content_before: Option<InodeContent>,
}

/// The caller holds `opening_for_write`.
pub async fn open_staged(
    open: &OpenInode,
    mode: OpenMode,
    owner: &Owner,
    if_unlinked: IfUnlinked,
) -> Result<OpenedStaged> {
    let files = &open.volume.writer()?.files;
    files.wait_for_closed_handle(&open.inode).await;
    let mut content_before = None;
    loop {
        let try_open = |io: &Blocking| {
            let handle = files.open(io, &open.inode, mode.write_mode(), owner)?;
            Result::Ok(handle.map(|handle| (handle, files.allows_passthrough(io))))
        };
        match Pool::Staging.run(try_open).await? {
            Some((handle, allows_passthrough)) => {
                return Ok(OpenedStaged { handle, allows_passthrough, content_before });
            }
            None => content_before = stage(open, mode, owner, if_unlinked).await?,
        }
    }
}

/// Fails unless the inode's name still stands for it, as far as the store says quickly. A placeholder's must stand for
/// nothing: that file is open on another node, and this node writes one of its own.
pub async fn check_name(open: &OpenInode) -> Result<()> {
    let inode = &open.inode;
    let resolver = &open.volume.namespace.resolver;
    let path = inode.path().ok_or(WriteError::ReadOnly)?;
    resolver.revalidate(&path).await;
    let entry = resolver.peek(&path).await;
    let has_its_name =
        if inode.is_placeholder() { entry.is_none() } else { entry.is_some_and(|it| it.info.inode == inode.id) };
    if has_its_name && !inode.state().unlinked { Ok(()) } else { Err(VfsError::Stale) }
}

/// Gives an inode that is in the store a staged file. Returns what its content was.
async fn stage(
    open: &OpenInode,
    mode: OpenMode,
    owner: &Owner,
    if_unlinked: IfUnlinked,
) -> Result<Option<InodeContent>> {
    let inode = &open.inode;
    let is_placeholder = inode.is_placeholder();
    match check_name(open).await {
        Err(VfsError::Stale) if is_placeholder && !inode.state().unlinked => {
            // The store has got it meanwhile. ESTALE would end an open that has already lost the race to create it.
            Box::pin(open.volume.namespace.remote.fill_placeholder(inode, mode.need())).await?;
            return if inode.is_placeholder() { Err(VfsError::Stale) } else { Ok(None) };
        }
        Err(VfsError::Stale) if if_unlinked == IfUnlinked::Stage && inode.state().unlinked => {}
        outcome => outcome?,
    }
    open.volume.writer()?.names.check_permission(inode).await?;
    let Some(object) = inode.object() else { return Ok(None) };
    // Readers on passthrough see the new bytes only if their very file is taken over.
    let keeps_file = !inode.is_placeholder() && (!mode.write_mode().truncates || open.backing().is_some());
    let from = if keeps_file { Some(open.open_object(object.clone(), OpenPurpose::Other).await) } else { None };
    match open.volume.writer()?.files.stage(inode, object.clone(), from.as_deref(), owner).await {
        Err(WriteError::Store(error)) => open.recover(&object, error.into()).await?,
        outcome => outcome?,
    }
    Ok(Some(InodeContent::elsewhere(&object.key, object.version)))
}
