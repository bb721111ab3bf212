//! Changes made on this mount, from when they show until the store has them.

use std::sync::Arc;

use super::expiry::ExpiryPolicy;
use super::info::{FileInfo, Kind};
use super::inode::Inode;
use super::invalidator::Invalidator;
use super::kernel::KernelCache;
use super::marker_records::MarkerRecord;
use super::metadata::{ListingRecord, MetadataCache};
use super::overlay::{LocalName, Overlay};
use super::source::SourcePath;
use super::written::WrittenFolders;
use crate::clock::Timestamp;
use crate::runtime::Blocking;

/// Write-back's side of one source's namespace.
///
/// A change shows in the overlay first. It enters the records before it leaves there, so a reader who looks at the
/// overlay first and at the records second never misses it.
pub struct LocalChanges {
    overlay: Arc<Overlay>,
    metadata: Arc<MetadataCache>,
    expiry: Arc<ExpiryPolicy>,
    invalidator: Arc<Invalidator>,
    kernel: Arc<KernelCache>,
    written: WrittenFolders,
}

impl LocalChanges {
    pub(super) fn new(
        overlay: Arc<Overlay>,
        metadata: Arc<MetadataCache>,
        expiry: Arc<ExpiryPolicy>,
        invalidator: Arc<Invalidator>,
        kernel: Arc<KernelCache>,
        written: WrittenFolders,
    ) -> Self {
        Self { overlay, metadata, expiry, invalidator, kernel, written }
    }

    /// For something that is made on this mount. It has a new inode id.
    pub fn new_info(&self, kind: Kind) -> FileInfo {
        FileInfo::new(self.metadata.new_inode(), kind)
    }

    pub fn show(&self, path: &SourcePath, inode: Arc<Inode>) {
        self.overlay.set(&path.relative, LocalName::Present(inode));
    }

    pub fn hide(&self, path: &SourcePath) {
        self.overlay.set(&path.relative, LocalName::Removed);
    }

    /// The inode that a local change shows at `path`.
    pub fn inode_at(&self, path: &SourcePath) -> Option<Arc<Inode>> {
        self.overlay.get(&path.relative)?.inode()
    }

    /// Writes down that the store has `inode` at `path`, while the overlay still covers it.
    pub fn record_stored(&self, io: &Blocking, path: &SourcePath, inode: &Inode) {
        self.metadata.put(io, path, Some(inode.info()));
    }

    /// Puts on the disk that the store has nothing at `path`, while the overlay still covers it.
    pub fn record_absent_durably(&self, io: &Blocking, path: &SourcePath) {
        self.metadata.put(io, path, None);
        self.metadata.sync(io);
    }

    /// The store now shows the local change at `path`, so the records take over. False if there is none.
    pub fn settle(&self, io: &Blocking, path: &SourcePath) -> bool {
        let Some(name) = self.overlay.get(&path.relative) else { return false };
        let inode = name.inode();
        if inode.is_some() {
            // Until now the store may have had nothing in the folders above. A listing from then must not remove them.
            for folder in path.folders_above() {
                if let Some(info) = self.metadata.info(io, &folder).filter(FileInfo::is_folder) {
                    self.metadata.put(io, &folder, Some(info));
                }
            }
        }
        self.metadata.put(io, path, inode.map(|inode| inode.info()));
        self.overlay.clear(&path.relative);
        true
    }

    /// Gives up the local change at `path`, so that what the store has shows again.
    pub fn revert(&self, io: &Blocking, path: &SourcePath) {
        let shown = self.inode_at(path);
        self.metadata.erase(io, path);
        self.overlay.clear(&path.relative);
        // The store knows nothing of a folder whose files are all still on their way.
        self.record_if_implied(io, path);
        if let Some(inode) = shown {
            self.kernel.invalidate(&inode);
        }
    }

    /// Makes listings show a folder that only the pending names below it stand for.
    pub fn record_if_implied(&self, io: &Blocking, path: &SourcePath) {
        if self.metadata.info(io, path).is_none() {
            self.imply_folder(io, path);
        }
    }

    /// For a name that is not on record. It is a folder while names below it are on their way to the store.
    pub(super) fn imply_folder(&self, io: &Blocking, path: &SourcePath) -> Option<FileInfo> {
        if path.is_root() || !self.overlay.has_names_below(&path.relative) {
            return None;
        }
        let info = FileInfo::plain_folder(self.metadata.new_inode());
        self.metadata.put(io, path, Some(info.clone()));
        Some(info)
    }

    /// A folder made here holds nothing in the store yet, which saves asking about each new name.
    pub fn record_new_folder(&self, io: &Blocking, folder: &SourcePath) {
        self.record_written_in(io, folder);
        let now = Timestamp::now();
        self.invalidator.drop_tree(io, folder, drop);
        let listing = ListingRecord { started: now, finished: now, pages: 1, skipped: 0 };
        let _ = self.metadata.put_listing(io, folder, listing, &false.into());
        self.metadata.markers.put(io, folder, MarkerRecord::new(None, now));
    }

    pub fn record_written_in(&self, io: &Blocking, folder: &SourcePath) {
        self.written.record(io, folder);
    }

    pub fn record_folder_removed(&self, io: &Blocking, folder: &SourcePath) {
        self.written.forget(io, folder);
    }

    /// Whether this node has lately written in a folder, so that other nodes of its training job may have too.
    pub fn is_written_in(&self, io: &Blocking, folder: &SourcePath) -> bool {
        let listed = self.metadata.listing(io, folder).map_or(Timestamp::LONG_AGO, |listing| listing.started);
        self.written.is_shared(io, folder, listed) && !self.expiry.is_frozen(folder)
    }
}
