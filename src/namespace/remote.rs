//! Names that other nodes of the group have changed: those that the store has by now, and those that it still lacks.
//!
//! A file that is still on another node is shown as a *placeholder*, an inode with a size and no object. Whoever needs
//! its bytes, or wants to change it, first has that node upload it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::error::{NamespaceError, Result};
use super::expiry::ExpiryPolicy;
use super::info::{DirEntry, FileInfo, InodeId, Kind};
use super::inode::{Inode, InodeContent};
use super::inode_table::InodeTable;
use super::kernel::KernelCache;
use super::metadata::MetadataCache;
use super::names::{self, END};
use super::overlay::{LocalName, Overlay};
use super::peers::StoreChanges;
use super::resolver::Resolver;
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::group::Group;
use crate::group::wire::{ClosedName, IntentPage, ListedIntent, NameRange, NodeId, PendingName, Scope, Selection};
use crate::runtime::{Blocking, Pool};
use crate::store::ObjectVersion;

/// How long a node that has the file may stay away, or its upload be stuck.
const STUCK_TIMEOUT: Duration = Duration::from_secs(3);
/// No store gives this ETag. It is in the hand-over state with the inode, so the next daemon knows a placeholder too.
const PLACEHOLDER_ETAG: &str = "\u{1}on another node";
const REMEMBERED_PLACEHOLDERS: u64 = 100_000;
const MAX_IGNORED_REMOVALS: u64 = 10_000;
const RECORDS_PER_READ: usize = 10_000;

pub fn is_placeholder(content: &InodeContent) -> bool {
    matches!(content, InodeContent::Clean(version) if is_placeholder_version(version))
}

pub(super) fn is_placeholder_version(version: &ObjectVersion) -> bool {
    version.etag() == PLACEHOLDER_ETAG
}

/// What another node has made of a name.
#[derive(Clone)]
pub enum RemoteName {
    Removed,
    Closed(FileInfo),
    /// It is still being written. Until it is closed, the version that the store has counts, if there is one.
    Open(FileInfo),
}

/// Why a name is needed that another node has changed.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Read,
    Change,
    /// What it was does not matter, so a node that cannot be reached is passed over. If that returns, its change
    /// becomes a conflict.
    Replace,
}

/// What is left of other nodes' changes to a name, once they have been asked to send them.
#[derive(Clone, Copy, PartialEq)]
pub enum Remaining {
    Nothing,
    /// The file is still open there, has been written again, or its node has been passed over.
    File,
}

pub struct RemoteNames {
    pub(super) group: Option<Arc<Group>>,
    pub(super) store_changes: Arc<StoreChanges>,
    pub(super) resolver: Arc<Resolver>,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) overlay: Arc<Overlay>,
    pub(super) expiry: Arc<ExpiryPolicy>,
    pub(super) inodes: Arc<InodeTable>,
    pub(super) kernel: Arc<KernelCache>,
    pub(super) placeholder_ids: PlaceholderIds,
    pub(super) ignored_removals: IgnoredRemovals,
}

/// The paths at which lookups ignore another node's removal for a moment, so that an open can overwrite the file.
pub struct IgnoredRemovals(moka::sync::Cache<String, ()>);

impl Default for IgnoredRemovals {
    fn default() -> Self {
        Self(moka::sync::Cache::builder().max_capacity(MAX_IGNORED_REMOVALS).time_to_live(STUCK_TIMEOUT).build())
    }
}

/// An intent keeps its inode from one lookup to the next. The key is the path, the holder and the intent's number.
pub struct PlaceholderIds(moka::sync::Cache<(String, NodeId, u64), InodeId>);

impl Default for PlaceholderIds {
    fn default() -> Self {
        let recent_first = moka::policy::EvictionPolicy::lru();
        Self(moka::sync::Cache::builder().max_capacity(REMEMBERED_PLACEHOLDERS).eviction_policy(recent_first).build())
    }
}

/// Of several nodes' intents for one name, the most definite counts.
fn precedence(pending: &PendingName) -> (u8, Timestamp) {
    match pending {
        PendingName::Open { .. } | PendingName::Leaving => (0, Timestamp::LONG_AGO),
        PendingName::Removed => (1, Timestamp::LONG_AGO),
        PendingName::Closed(closed) => (2, closed.modified),
    }
}

impl RemoteNames {
    /// Whether some node is writing in a folder. The kernel must then ask about its files each time.
    pub fn is_written(&self, folder: &SourcePath) -> bool {
        self.group.as_ref().is_some_and(|group| group.intents().is_written(&folder.folder_address()))
    }

    /// `None` if nobody is writing in the folder. What the store has by now is put on record.
    async fn ask(&self, folder: &SourcePath, names: NameRange) -> Option<IntentPage> {
        let router = &self.group.as_ref().filter(|_| self.is_written(folder))?.intents().router;
        // These are boxed, or every lookup on every mount would carry their size.
        let mut page = Box::pin(router.list(&folder.folder_address(), names)).await?;
        page.intents.retain(|intent| intent.pending != PendingName::Leaving);
        Box::pin(self.record_stored(folder, &page)).await;
        Some(page)
    }

    pub async fn record_stored(&self, folder: &SourcePath, page: &IntentPage) {
        let now = Timestamp::now();
        let mut changes: Vec<_> = page.stored.iter().collect();
        changes.sort_by_key(|change| std::cmp::Reverse(change.age));
        for change in changes {
            self.store_changes.apply(&folder.child(&change.key), &change.invalidation, now.minus(change.age)).await;
        }
    }

    async fn ask_about(&self, path: &SourcePath) -> Vec<ListedIntent> {
        // This node's own change to a file counts. But it may show a folder only because it has written in it.
        let is_own = |name: LocalName| name.inode().is_none_or(|inode| inode.kind != Kind::Folder);
        if self.group.is_none()
            || path.is_root()
            || self.overlay.get(&path.relative).is_some_and(is_own)
            || self.expiry.is_frozen(path)
        {
            return Vec::new();
        }
        let page = self.ask(&path.parent(), NameRange::Only(path.name().to_owned())).await;
        let mut intents = page.map(|page| page.intents).unwrap_or_default();
        intents.retain(|intent| intent.pending != PendingName::Removed || !self.is_removal_ignored(path));
        intents
    }

    pub fn ignore_removal(&self, path: &SourcePath) {
        self.ignored_removals.0.insert(path.relative.clone(), ());
    }

    pub fn is_removal_ignored(&self, path: &SourcePath) -> bool {
        self.ignored_removals.0.contains_key(&path.relative)
    }

    /// `None` if the records and this node's own changes say all that there is.
    pub async fn look_up(&self, path: &SourcePath) -> Option<RemoteName> {
        if self.group.is_none() || self.overlay.covers(&path.relative) {
            return None;
        }
        let intents = self.ask_about(path).await;
        let intent = intents.into_iter().max_by_key(|intent| precedence(&intent.pending))?;
        Some(Pool::Cache.run(|io| self.show(io, path, intent)).await)
    }

    async fn ask_about_all(&self, folder: &SourcePath) -> Vec<ListedIntent> {
        let mut intents = Vec::new();
        let mut after = self.is_written(folder).then(String::new);
        while let Some(name) = after.take()
            && let Some(page) = self.ask(folder, NameRange::After(name)).await
        {
            intents.extend(page.intents);
            after = page.ends_at;
        }
        intents
    }

    /// Like `look_up`, for every name of a folder, by position.
    pub(super) async fn list(&self, folder: &SourcePath) -> BTreeMap<String, RemoteName> {
        let mut intents = self.ask_about_all(folder).await;
        if intents.is_empty() {
            return BTreeMap::new();
        }
        intents.retain(|intent| names::is_valid(&intent.name) && !self.expiry.is_frozen(&folder.child(&intent.name)));
        intents.sort_by_key(|intent| precedence(&intent.pending));
        let show = |io: &Blocking, intent: ListedIntent| {
            (names::position(&intent.name), self.show(io, &folder.child(&intent.name), intent))
        };
        Pool::Cache.run(|io| intents.into_iter().map(|intent| show(io, intent)).collect()).await
    }

    /// Whether a node that can be reached is writing a new file directly in a folder.
    pub async fn has_open_file(&self, folder: &SourcePath) -> bool {
        let Some(group) = &self.group else { return false };
        let is_open = |intent: &ListedIntent| matches!(intent.pending, PendingName::Open { .. });
        self.ask_about_all(folder).await.iter().any(|intent| is_open(intent) && group.is_reachable(intent.holder))
    }

    /// The paths in a folder that other nodes have removed, and that the store may still have.
    pub async fn removed_in(&self, folder: &SourcePath) -> BTreeSet<String> {
        let intents = self.ask_about_all(folder).await.into_iter();
        let removed = intents.filter(|intent| intent.pending == PendingName::Removed);
        removed.map(|intent| folder.child(&intent.name).relative).collect()
    }

    fn show(&self, io: &Blocking, path: &SourcePath, intent: ListedIntent) -> RemoteName {
        let placeholder = |kind, size, attributes| {
            let key = (path.relative.clone(), intent.holder, intent.sequence);
            let inode = self.placeholder_ids.0.get_with(key, || self.metadata.new_inode());
            FileInfo { version: ObjectVersion::new(PLACEHOLDER_ETAG, size), attributes, ..FileInfo::new(inode, kind) }
        };
        let ClosedName { suffix, size, modified, attributes } = match &intent.pending {
            PendingName::Removed | PendingName::Leaving => return RemoteName::Removed,
            PendingName::Open { attributes } => return RemoteName::Open(placeholder(Kind::File, 0, *attributes)),
            PendingName::Closed(closed) => closed,
        };
        let kind = Kind::of_key(suffix);
        if kind != Kind::Folder {
            return RemoteName::Closed(FileInfo { modified: *modified, ..placeholder(kind, *size, *attributes) });
        }
        // A folder goes on record at once, because it must keep its inode when the store gets it.
        self.expiry.keep_peers_folder(path, *attributes);
        let recorded = self.metadata.info(io, path).filter(FileInfo::is_folder);
        RemoteName::Closed(recorded.unwrap_or_else(|| {
            let info = FileInfo { attributes: *attributes, ..FileInfo::new(self.metadata.new_inode(), kind) };
            self.metadata.put(io, path, Some(info.clone()));
            info
        }))
    }

    /// Has other nodes send their changes to a name, and puts the outcome on record.
    pub async fn flush(&self, path: &SourcePath, need: Need) -> Result<Remaining> {
        let intents = self.ask_about(path).await;
        self.flush_intents(path, &intents, need).await
    }

    pub async fn flush_intents(&self, path: &SourcePath, intents: &[ListedIntent], need: Need) -> Result<Remaining> {
        let Some(group) = self.group.as_ref().filter(|_| !intents.is_empty()) else { return Ok(Remaining::Nothing) };
        let every_change = Some(Selection::Name { name: path.name().to_owned(), will_change: need != Need::Read });
        let scope = Scope { tree: path.parent().folder_address(), marker_closed_at: None, owner: None, every_change };
        let mut remaining = Remaining::Nothing;
        for ListedIntent { holder, pending, .. } in intents {
            let is_passed_over = need == Need::Replace && !group.is_reachable(*holder);
            if is_passed_over || matches!(pending, PendingName::Open { .. }) {
                remaining = Remaining::File;
                continue;
            }
            let flushed = Box::pin(group.flush_member(*holder, &scope, STUCK_TIMEOUT));
            flushed.await.map_err(|reason| NamespaceError::OnAnotherNode { path: path.in_mount(), reason })?;
        }
        // This puts the uploads on record. A file that was closed may have been opened, and closed, again meanwhile.
        let is_there =
            |intent: &ListedIntent| matches!(intent.pending, PendingName::Open { .. } | PendingName::Closed(_));
        Ok(if self.ask_about(path).await.iter().any(is_there) { Remaining::File } else { remaining })
    }

    /// Gives a placeholder the object that it stands for. It stays one, and is empty, if the store still has none.
    /// False if the name has gone, or stands for something else by now.
    pub async fn fill_placeholder(&self, inode: &Inode, need: Need) -> Result<bool> {
        let Some(path) = inode.path().filter(|_| inode.is_placeholder()) else { return Ok(true) };
        let remaining = self.flush(&path, need).await?;
        let stored = match self.resolver.find(&path, Timestamp::now()).await?.entry() {
            Some(DirEntry { info, local: None, .. }) if info.kind == inode.kind => Some(info),
            None if remaining == Remaining::File => None,
            Some(_) | None => return Ok(!inode.is_placeholder()),
        };
        let empty = || ObjectVersion::new(PLACEHOLDER_ETAG, 0);
        if !inode.fill_placeholder(stored.as_ref().map_or_else(empty, |info| info.version.clone())) {
            return Ok(true);
        }
        self.inodes.save(inode.id);
        if let Some(info) = stored {
            Pool::Cache.run(|io| self.metadata.amend(io, &path, info.inode, |info| info.inode = inode.id)).await;
            self.kernel.invalidate(inode);
        }
        Ok(true)
    }

    /// Has the kernel look up again every name that it has in a folder.
    pub fn expire_in_kernel(&self, io: &Blocking, folder: &SourcePath) {
        let local = self.overlay.after(&folder.relative, "", usize::MAX);
        for inode in local.into_iter().filter_map(|(_, name)| name.inode()) {
            self.expire_inode(inode.id);
        }
        let mut after = String::new();
        while let Ok(records) = self.metadata.records(io, folder, &after, END, RECORDS_PER_READ)
            && let Some(last) = records.keys().next_back()
        {
            after.clone_from(last);
            for info in records.into_values().filter_map(|record| record.info) {
                self.expire_inode(info.inode);
            }
        }
    }

    pub fn expire_name_in_kernel(&self, io: &Blocking, path: &SourcePath) {
        if let Some(entry) = self.resolver.peek_blocking(io, path) {
            self.expire_inode(entry.info.inode);
        }
    }

    fn expire_inode(&self, id: InodeId) {
        if let Some(inode) = self.inodes.get(id) {
            self.kernel.invalidate(&inode);
        }
    }

    /// For a folder that may have changed in the store with nobody left to say how.
    pub fn expire_records(&self, io: &Blocking, folder: &SourcePath) {
        self.expiry.release_peers_folders_in(folder);
        self.metadata.expire_folder(io, folder);
        self.expire_in_kernel(io, folder);
    }
}
