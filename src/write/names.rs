//! Making and removing names, and changing attributes.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use super::files::Files;
use super::queue::{
    Change, ChangeId, ChangeTable, FileRole, Operation, Origin, OriginVersion, Owner, is_anybody_removing,
};
use super::receipts::Receipt;
use super::rename::NameIn;
use super::shared_queue::{Locked, NameUpdate, SharedQueue};
use super::waiter::{Closes, STUCK_TIMEOUT, Waiter, wait_for_closes};
use super::{Durability, Result, WriteError, barrier, intents};
use crate::clock::{Instant, Timestamp};
use crate::group::wire::{ClosedName, PendingName};
use crate::namespace::{
    AttributeSource, DirEntry, FileInfo, Freshness, Inode, InodeContent, InodeState, Kind, MAX_NAME_BYTES, Need,
    Remaining, SourcePath, is_valid_name,
};
use crate::paths;
use crate::runtime::{Blocking, Pool, crash_point, in_destructor};
use crate::staging::StagedFile;
use crate::store::{Attributes, HADOOP_FOLDER_SUFFIX, LINK_SUFFIX, Object, Precondition, ROOT_MARKER, Urgency};

/// How long a listing waits for peers to send what they have closed in the folder.
const LISTING_WAITS_FOR_PEERS: Duration = Duration::from_secs(1);

/// Holds back changes to a key while open handles still need its object.
pub struct KeyInUse {
    queue: Arc<SharedQueue>,
    key: String,
}

impl Drop for KeyInUse {
    fn drop(&mut self) {
        in_destructor(|io| self.queue.edit_blocking(io, |locked| locked.queue.release_key(&self.key)));
    }
}

/// Tells the queue that its owner is still removing things, for as long as it lives.
pub struct Removal<'a> {
    queue: &'a SharedQueue,
    owner: Owner,
}

impl Drop for Removal<'_> {
    fn drop(&mut self) {
        in_destructor(|io| self.queue.edit_blocking(io, |locked| locked.queue.set_removing(&self.owner, false)));
    }
}

/// What the caller would do with a name that somebody else has made.
#[derive(Clone, Copy, PartialEq)]
pub enum IfTaken {
    Fail,
    Open,
    Truncate,
}

/// What a new name starts with.
#[derive(Clone, Copy)]
pub enum NewContent<'a> {
    /// For a folder, and for a file that is to be opened next.
    Empty,
    /// All of it: a symlink's target, a device's number, or the bytes of a small file that is linked.
    Bytes(&'a [u8]),
    /// The same, for a large one that was staged. No change names this copy of it yet.
    Staged(&'a Arc<StagedFile>, u64),
    /// It is copied from the object of this inode, inside the store.
    StoredAs(&'a Inode),
}

impl NewContent<'_> {
    fn size(self) -> u64 {
        match self {
            Self::Empty => 0,
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Staged(_, size) => size,
            Self::StoredAs(inode) => inode.size(),
        }
    }
}

/// A name that is about to be made.
pub struct NewInode<'a> {
    pub parent: &'a Arc<Inode>,
    pub name: &'a str,
    pub kind: Kind,
    pub attributes: Attributes,
    pub content: NewContent<'a>,
    pub if_taken: IfTaken,
    pub is_link: bool,
    pub receipt: &'a Receipt,
}

impl NewInode<'_> {
    /// What other nodes are shown until it is made.
    fn as_pending(&self) -> PendingName {
        let attributes = Some(self.attributes);
        let suffix = self.kind.suffix().to_owned();
        let size = self.content.size();
        match (self.kind, self.content) {
            (Kind::File, NewContent::Empty) => PendingName::Open { attributes },
            _ => PendingName::Closed(ClosedName { suffix, size, modified: Timestamp::now(), attributes }),
        }
    }
}

pub fn check_key(path: &SourcePath, kind: Kind) -> Result<()> {
    let name = path.name();
    if name.len() > MAX_NAME_BYTES || !path.source.store.key_fits(&path.key(kind)) {
        return Err(WriteError::NameTooLong);
    }
    let is_reserved = match kind {
        Kind::File => name.ends_with(LINK_SUFFIX) || name.ends_with(HADOOP_FOLDER_SUFFIX),
        Kind::Symlink => false,
        Kind::Folder => ROOT_MARKER.strip_suffix('/') == Some(name),
    };
    if is_valid_name(name) && !is_reserved && path.source.store.keeps_name(name) {
        Ok(())
    } else {
        Err(WriteError::InvalidName)
    }
}

pub fn check_kind(kind: Kind, wants_folder: bool) -> Result<()> {
    match (kind == Kind::Folder, wants_folder) {
        (true, false) => Err(WriteError::IsFolder),
        (false, true) => Err(WriteError::NotFolder),
        _ => Ok(()),
    }
}

pub fn child_of(parent: &Inode, name: &str) -> Result<SourcePath> {
    let path = parent.path().ok_or(WriteError::ReadOnly)?;
    if parent.state().unlinked { Err(WriteError::NotFound) } else { Ok(path.child(name)) }
}

/// What the mount has seen at an inode's key. It counts only if nothing is pending there.
pub fn base_of(inode: &Inode) -> Precondition {
    match &inode.state().content {
        InodeContent::Clean(version) if inode.kind != Kind::Folder => Precondition::Version(version.clone()),
        _ => Precondition::Anything,
    }
}

/// What the store has at the key of a new name. A real folder comes into being with the first upload into
/// it, and in a group another node may store a folder's marker. Then its delete has to be sent even if its `mkdir`
/// never was.
pub fn base_of_new(queue: &SharedQueue, kind: Kind) -> Precondition {
    let may_appear = queue.source.store.has_real_folders() || queue.services.group.is_some();
    if kind == Kind::Folder && may_appear { Precondition::Anything } else { Precondition::Nothing }
}

/// Makes an inode's content independent of its name, which is about to change or go.
pub fn pin_content(inode: &Inode, key: &str) {
    let mut state = inode.state();
    if let (InodeContent::Clean(version), Kind::File | Kind::Symlink) = (&state.content, inode.kind) {
        state.content = InodeContent::elsewhere(key, version.clone());
    }
}

/// The names of one source.
pub struct Names {
    queue: Arc<SharedQueue>,
    files: Arc<Files>,
}

impl Names {
    pub fn new(queue: Arc<SharedQueue>, files: Arc<Files>) -> Self {
        Self { queue, files }
    }

    /// The inode that stands for a name: the one that the kernel has, if it has one.
    pub fn inode_of(&self, entry: &DirEntry) -> Arc<Inode> {
        let known = entry.local.clone().or_else(|| self.queue.namespace.inodes.get(entry.info.inode));
        known.unwrap_or_else(|| Inode::new(Some(self.queue.source.clone()), entry.info.clone()))
    }

    /// Records a change in a folder. One that may have become empty gets a marker, if it then is.
    pub fn touch_folder(&self, locked: &mut Locked, folder: &Arc<Inode>, may_be_empty: bool, owner: &Owner) {
        let now = Timestamp::now();
        let mut state = folder.state();
        state.modified = now;
        state.changed = now;
        state.attributes = state.attributes.map(|attributes| Attributes { mtime: None, ..attributes });
        state.written_in = true;
        drop(state);
        self.queue.records.record_change(folder);
        let Some(path) = folder.path() else { return };
        self.queue.namespace.unsent_times.record(&path, now);
        if !path.is_root() && may_be_empty {
            // With this node's copy of the attributes, it could undo another node's chmod.
            let key = path.key(Kind::Folder);
            let change = Change::new(&key, Operation::MakeFolder, owner.clone(), self.queue.role_of(&key));
            locked.queue.make_folder(change, Precondition::Anything);
            self.queue.namespace.local.show(&path, folder.clone());
        }
        locked.name_updates.push(NameUpdate::WrittenIn(path));
    }

    /// Drops the cached copy of a file that has lost its name.
    pub fn invalidate_cached(&self, io: &Blocking, inode: &Inode) {
        if let Some(object) = inode.object().filter(|_| inode.kind != Kind::Folder) {
            self.queue.staging().watch_for_full_disk(io);
            self.queue.services.cache.invalidate(io, &object.address(), &object.version);
        }
    }

    /// Makes a name of any kind.
    pub async fn create(&self, new: NewInode<'_>, owner: &Owner) -> Result<DirEntry> {
        let path = child_of(new.parent, new.name)?;
        let kind = new.kind;
        let is_whole = !matches!(new.content, NewContent::Empty);
        let entry = if new.receipt.is_done_already() {
            self.queue.namespace.resolver.peek(&path).await.ok_or(WriteError::NotFound)?
        } else {
            check_key(&path, kind)?;
            if new.attributes.special_type().is_none() {
                self.queue.check_permission(&path.key(kind)).await?;
            }
            self.queue.services.backpressure.admit(&self.queue, owner, 1).await?;
            let _reservation = match new.attributes.special_type() {
                Some(_) => None,
                None => intents::reserve(&self.queue, &path, new.as_pending(), new.if_taken).await?,
            };
            let _paths_are_stable = self.files.paths.read().await;
            Pool::Staging.run(|io| self.create_now(io, new, owner)).await?
        };
        // The reservation has told the group all that there is to a new file or folder.
        if is_whole {
            intents::publish(&self.queue, &[&path]).await?;
        }
        Ok(entry)
    }

    fn create_now(&self, io: &Blocking, new: NewInode<'_>, owner: &Owner) -> Result<DirEntry> {
        let NewInode { parent, name, kind, attributes, content, is_link, receipt, .. } = new;
        let namespace = &self.queue.namespace;
        let path = child_of(parent, name)?;
        check_key(&path, kind)?;
        if namespace.resolver.peek_blocking(io, &path).is_some() {
            return Err(WriteError::Exists);
        }
        let info = FileInfo { attributes: Some(attributes), ..namespace.local.new_info(kind) };
        let inode = Inode::new_in(parent, name, info);
        let staged = if kind == Kind::Folder { None } else { self.stage_content(io, content, attributes.mtime)? };
        let stamp = staged.as_ref().and_then(|staged| staged.stamp(io).ok());
        if kind == Kind::Folder {
            inode.state().made_here = true;
            namespace.local.record_new_folder(io, &path);
        }
        let step = self.queue.begin_step(io);
        let mut origin = None;
        let operation = if let Some(staged) = &staged {
            inode.state().content = InodeContent::Staged(staged.clone());
            Operation::Upload(staged.id)
        } else if let NewContent::StoredAs(original) = content {
            let Object { key, version, .. } = self.settled_object(original).ok_or(WriteError::Busy)?;
            inode.state().content = InodeContent::elsewhere(&key, version.clone());
            origin = Some(Origin { key: key.into(), version: OriginVersion::Stored(version) });
            Operation::Copy
        } else {
            Operation::MakeFolder
        };
        step.edit(|locked| {
            let draft = self.queue.draft(&path.key(kind), operation, owner, &inode);
            let change = Change { origin, is_exclusive: is_link, ..draft };
            self.queue.records.record_request(receipt, change.file());
            if let Some(staged) = staged {
                locked.files.insert(staged.id, staged);
            }
            let base = base_of_new(&self.queue, kind);
            match content {
                NewContent::Empty if kind == Kind::Folder => locked.queue.make_folder(change, base),
                NewContent::Empty => locked.queue.staged().stage(change, base, None),
                NewContent::Bytes(_) | NewContent::Staged(..) => locked.queue.staged().put_whole(change, base, stamp),
                NewContent::StoredAs(_) => locked.queue.copy(change, base),
            }
            namespace.local.show(&path, inode.clone());
            self.touch_folder(locked, parent, false, owner);
        });
        crash_point("created");
        let expires = Timestamp::now().plus(namespace.metadata_ttl());
        Ok(DirEntry { name: name.to_owned(), info: inode.info(), local: Some(inode), expires })
    }

    fn stage_content(
        &self,
        io: &Blocking,
        content: NewContent<'_>,
        mtime: Option<Timestamp>,
    ) -> Result<Option<Arc<StagedFile>>> {
        let bytes = match content {
            NewContent::Empty => &[],
            NewContent::Bytes(bytes) => bytes,
            NewContent::Staged(staged, _) => return Ok(Some(staged.clone())),
            NewContent::StoredAs(_) => return Ok(None),
        };
        let (staged, mut file) = self.files.create(io)?;
        let written = file.write_all(bytes).and_then(|()| mtime.map_or(Ok(()), |time| file.set_modified(time.into())));
        written.inspect_err(|_| staged.detach(io))?;
        Ok(Some(staged))
    }

    /// An inode's object, if no pending change is about to replace or remove that.
    pub fn settled_object(&self, inode: &Inode) -> Option<Object> {
        inode.object().filter(|object| self.queue.read(|table| table.key(&object.key).is_none()))
    }

    /// For a listing of a folder that this mount writes in, which may well be the start of an `rm -r`.
    /// Only members of protocol 1 need this, since the files of others are listed before they are stored.
    pub async fn give_peers_a_moment(&self, folder: &SourcePath) {
        if !self.queue.services.group.as_ref().is_some_and(|group| group.has_members_without_intents()) {
            return;
        }
        let flushed = barrier::flush_folder(&self.queue, folder, Duration::ZERO);
        let _ = tokio::time::timeout(LISTING_WAITS_FOR_PEERS, flushed).await;
    }

    /// Other nodes may have put files in any folder. If the store or a peer cannot be asked, what is
    /// known has to do: removing the folder then destroys nothing, and it comes back.
    pub async fn check_empty(&self, folder: &SourcePath) -> Result<()> {
        let _ = barrier::flush_folder(&self.queue, folder, STUCK_TIMEOUT).await;
        let mut reader = self.queue.namespace.read_folder(folder.clone(), Freshness::AskIfPossible);
        let is_empty = reader.next(64).await?.is_empty() && !self.queue.namespace.remote.has_open_file(folder).await;
        if is_empty { Ok(()) } else { Err(WriteError::NotEmpty) }
    }

    /// Has other nodes send their changes to a name that is about to be removed or moved. A file that exists only as
    /// an open one there cannot be.
    pub async fn take_from_peers(&self, path: &SourcePath) -> Result<()> {
        let namespace = &self.queue.namespace;
        let remaining = namespace.remote.flush(path, Need::Change).await?;
        if self.queue.services.group.is_none() || namespace.resolver.peek(path).await.is_some() {
            return Ok(());
        }
        // The lookup has found a placeholder, and a lost coordinator may have kept its upload from going on record.
        if namespace.resolver.recheck(path).await?.is_none() && remaining == Remaining::File {
            return Err(WriteError::Busy);
        }
        Ok(())
    }

    /// For a call that may be a step of an `rm -r`. `None` unless its owner has just removed something.
    pub async fn continue_removal(&self, owner: impl FnOnce() -> Owner) -> Option<Removal<'_>> {
        // Every listing and every slow lookup comes here, and telling whose it is takes a look at /proc.
        if !self.queue.read(|table| is_anybody_removing(table, Instant::now())) {
            return None;
        }
        let owner = owner();
        let is_removing = self
            .queue
            .edit(|locked| {
                let is_removing = locked.queue.is_removing(&owner);
                if is_removing {
                    locked.queue.set_removing(&owner, true);
                }
                is_removing
            })
            .await;
        is_removing.then(|| Removal { queue: &self.queue, owner })
    }

    /// Unlinks a file or link, or removes an empty folder.
    pub async fn remove(&self, at: NameIn<'_>, is_folder: bool, owner: &Owner, receipt: &Receipt) -> Result<()> {
        let path = child_of(at.folder, at.name)?;
        // The group or the store may take a while, which is no sign that an `rm -r` has ended.
        let may_wait =
            is_folder || self.queue.services.group.is_some() || !self.queue.is_known_to_allow(&path.relative);
        let _earlier_removal = if may_wait { self.continue_removal(|| owner.clone()).await } else { None };
        if !receipt.is_done_already() {
            self.remove_here(at, is_folder, owner, receipt).await?;
        }
        intents::tell(&self.queue, &[&path]).await;
        if is_folder {
            intents::expire_folder_on_peers(&self.queue, &path).await;
        }
        Ok(())
    }

    async fn remove_here(&self, at: NameIn<'_>, is_folder: bool, owner: &Owner, receipt: &Receipt) -> Result<()> {
        let path = child_of(at.folder, at.name)?;
        self.queue.check_permission_at(&path, if is_folder { Kind::Folder } else { Kind::File }).await?;
        self.take_from_peers(&path).await?;
        if is_folder {
            self.check_empty(&path).await?;
        }
        // Removing what is pending must always be possible, since it is one way to shorten the backlog.
        if self.queue.namespace.local.inode_at(&path).is_none() {
            self.queue.services.backpressure.admit(&self.queue, owner, 1).await?;
        }
        let _paths_are_stable = self.files.paths.read().await;
        Pool::Staging.run(|io| self.remove_now(io, at, is_folder, owner, receipt)).await
    }

    fn remove_now(
        &self,
        io: &Blocking,
        at: NameIn<'_>,
        is_folder: bool,
        owner: &Owner,
        receipt: &Receipt,
    ) -> Result<()> {
        let NameIn { folder: parent, name } = at;
        let namespace = &self.queue.namespace;
        let path = child_of(parent, name)?;
        let step = self.queue.begin_step(io);
        let inode = self.inode_of(&namespace.resolver.peek_blocking(io, &path).ok_or(WriteError::NotFound)?);
        check_kind(inode.kind, is_folder)?;
        let key = path.key(inode.kind);
        let role = self.queue.role_with(&key, inode.state().attributes);
        step.edit(|locked| {
            locked.queue.delete(&key, owner, role, base_of(&inode));
            locked.queue.set_removing(owner, true);
            pin_content(&inode, &key);
            inode.state().unlinked = true;
            self.queue.records.record_change(&inode);
            self.queue.records.record_request(receipt, None);
            namespace.local.hide(&path);
            if is_folder {
                locked.name_updates.push(NameUpdate::FolderRemoved(path));
            }
            self.touch_folder(locked, parent, true, owner);
        });
        let removal = Removal { queue: &self.queue, owner: owner.clone() };
        if role.is_marker() {
            // A power cut must not keep the earlier unlinks of an `rm -r` and lose this one (W2). If the
            // journal cannot be written the disk is full, and removing files must still work.
            let _ = self.queue.save_durably_blocking(io);
        }
        self.invalidate_cached(io, &inode);
        drop(removal);
        crash_point("unlinked");
        Ok(())
    }

    /// What a copy in the store must set so that `stat` shows the same afterwards. That includes the mtime, since the
    /// copy's own is new, unless the object may have an mtime that this mount has never read.
    pub fn attributes_to_keep(&self, state: &InodeState) -> Option<Attributes> {
        let is_staged = matches!(state.content, InodeContent::Staged(_));
        if is_staged || self.queue.namespace.markers.source() == AttributeSource::Listing {
            return state.attributes;
        }
        Some(state.timed_attributes())
    }

    /// Fails if the credentials could never store a change to an inode.
    pub async fn check_permission(&self, inode: &Inode) -> Result<()> {
        match inode.path().filter(|_| !inode.state().unlinked) {
            Some(path) => self.queue.check_permission_at(&path, inode.kind).await,
            None => Ok(()),
        }
    }

    /// Sets the attributes that are given. For an object in the store, that takes a copy onto itself.
    pub async fn set_attributes(&self, inode: &Arc<Inode>, new: Attributes, owner: &Owner) -> Result<()> {
        if inode.is_placeholder() {
            return Err(WriteError::Busy);
        }
        self.check_permission(inode).await?;
        // Another node's mkdir may be waiting for the delete of a file with that name, and so must this change.
        if let Some(path) = inode.path().filter(|_| inode.kind == Kind::Folder) {
            self.queue.namespace.remote.flush(&path, Need::Change).await?;
        }
        if inode.staged().is_none() {
            self.queue.services.backpressure.admit(&self.queue, owner, 1).await?;
        }
        if new.mtime.is_some() {
            self.files.wait_for_closed_handle(inode).await;
        }
        let _paths_are_stable = self.files.paths.read().await;
        Pool::Staging.run(|io| self.set_attributes_now(io, inode, new, owner)).await
    }

    fn set_attributes_now(&self, io: &Blocking, inode: &Arc<Inode>, new: Attributes, owner: &Owner) -> Result<()> {
        let path = inode.path().ok_or(WriteError::ReadOnly)?;
        let key = path.key(inode.kind);
        let step = self.queue.begin_step(io);
        let staged = inode.staged();
        let mut stamp = None;
        if let (Some(staged), Some(mtime)) = (&staged, new.mtime) {
            staged.open(io, false)?.set_modified(mtime.into())?;
            stamp = Some(staged.stamp(io)?);
        }
        step.edit(|locked| {
            let mut state = inode.state();
            let old = self.attributes_to_keep(&state).unwrap_or_default();
            let merged = new.or(old);
            if inode.kind == Kind::Folder && new.mtime.is_some() {
                self.queue.namespace.unsent_times.forget(&path);
            }
            state.attributes = Some(merged);
            state.changed = Timestamp::now();
            self.queue.records.record_change(inode);
            let stays_local = staged.is_none() && (merged == old || self.queue.role_of(&key) == FileRole::Scratch);
            if state.unlinked || path.is_root() || stays_local {
                return Ok(());
            }
            drop(state);
            let operation = if inode.kind == Kind::Folder { Operation::MakeFolder } else { Operation::Copy };
            let mut change = self.queue.draft(&key, operation, owner, inode);
            let base = base_of(inode);
            if let Precondition::Version(version) = &base {
                change.origin =
                    Some(Origin { key: change.key.clone(), version: OriginVersion::Stored(version.clone()) });
            }
            locked.queue.set_attributes(change, base, stamp);
            self.queue.namespace.local.show(&path, inode.clone());
            Ok(())
        })
    }

    pub async fn keep_object(&self, inode: &Inode) -> Option<KeyInUse> {
        let key = inode.object()?.key;
        self.queue.edit(|locked| locked.queue.hold_key(&key)).await;
        Some(KeyInUse { queue: self.queue.clone(), key })
    }

    /// What the content of a staged inode was before it was staged, if that was in the store.
    pub fn content_before_staging(&self, inode: &Inode) -> Option<InodeContent> {
        let key = inode.path()?.key(inode.kind);
        match self.queue.read(|table| Some(table.key(&key)?.base.clone()))? {
            Precondition::Version(version) => Some(InodeContent::elsewhere(&key, version)),
            Precondition::Anything | Precondition::Nothing => None,
        }
    }

    /// Hands a staged file to a new inode, and leaves `inode` as it was before it was staged. This is
    /// for when the kernel has tied the old inode to another backing file.
    pub async fn move_to_new_inode(&self, inode: &Arc<Inode>, before: InodeContent) -> Result<()> {
        let local = &self.queue.namespace.local;
        let _paths_are_stable = self.files.paths.read().await;
        let path = inode.path().ok_or(WriteError::ReadOnly)?;
        self.queue
            .edit(|locked| {
                inode.staged().and_then(|staged| locked.queue.current_of(staged.id)).ok_or(WriteError::Busy)?;
                local.show(&path, inode.successor(local.new_info(inode.kind).inode));
                let mut state = inode.state();
                state.content = before;
                state.unlinked = true;
                self.queue.records.record_change(inode);
                Ok(())
            })
            .await
    }

    /// Makes the renames and unlinks in a folder as durable as `--fsync` says.
    pub async fn fsync_folder(&self, folder: &Inode) -> Result<()> {
        let Some(path) = folder.path() else { return Ok(()) };
        self.queue.save_durably().await?;
        if self.queue.services.settings.fsync == Durability::Local {
            return Ok(());
        }
        let prefix = paths::as_folder(&path.relative);
        wait_for_closes(&self.queue, Closes::KnownLast, |table| table.inside(&prefix).collect()).await;
        let entries = |table: &ChangeTable| {
            let is_closed = |id: &ChangeId| table.file_of(&table[*id]).is_none_or(|file| !file.is_open);
            table.inside(&prefix).filter(is_closed).collect()
        };
        Waiter::new(&self.queue, Urgency::Awaited).until_all_stored(entries).await?;
        self.queue.save_durably().await
    }
}
