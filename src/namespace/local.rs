//! Changes made on this mount, from when they show until the store has them.

use std::sync::Arc;

use super::records::Listing;
use super::{Inode, Kind, Namespace, SourcePath};
use crate::clock::Timestamp;
use crate::paths;

impl Namespace {
    /// Makes a local change visible: `inode` is at `path`, or nothing is.
    pub fn set_local(&self, path: &SourcePath, inode: Option<Arc<Inode>>) {
        path.source.overlay.set(&path.relative, inode);
    }

    pub fn local(&self, path: &SourcePath) -> Option<Arc<Inode>> {
        path.source.overlay.get(&path.relative).flatten()
    }

    /// Writes down that the store has `inode` at `path`, while the overlay still covers it.
    pub fn record(&self, path: &SourcePath, inode: &Inode) {
        self.records.put(path, Some(inode.info()));
    }

    /// Puts on the disk that the store has nothing at `path`, while the overlay still covers it.
    pub fn record_absent_durably(&self, path: &SourcePath) {
        self.records.put(path, None);
        self.records.sync();
    }

    /// The store now shows the local change at `path`, so the records take over. False if there is none.
    pub fn settle(&self, path: &SourcePath) -> bool {
        let Some(inode) = path.source.overlay.get(&path.relative) else { return false };
        if inode.is_some() {
            // Until now the store may have had nothing in the folders above. A listing from then must not remove them.
            for folder in paths::folders_above(&path.relative).filter_map(|folder| folder.strip_suffix('/')) {
                let above = path.source.path(folder);
                if let Some(info) = self.recorded(&above).0.filter(|info| info.kind == Kind::Folder) {
                    self.records.put(&above, Some(info));
                }
            }
        }
        self.records.put(path, inode.map(|inode| inode.info()));
        path.source.overlay.clear(&path.relative);
        true
    }

    /// Gives up the local change at `path`, so that what the store has shows again.
    pub fn revert(&self, path: &SourcePath) {
        let local = self.local(path);
        self.records.erase(path);
        path.source.overlay.clear(&path.relative);
        // The store knows nothing of a folder whose files are all still on their way.
        self.record_if_implied(path);
        local.into_iter().for_each(|inode| self.expire(&inode));
    }

    pub fn record_written_in(&self, folder: &SourcePath) {
        self.written.record(folder);
    }

    pub fn record_folder_removed(&self, folder: &SourcePath) {
        self.written.forget(folder);
    }

    /// Whether this node has lately written in a folder, so that other nodes of its job may have too.
    pub fn is_written_in(&self, folder: &SourcePath) -> bool {
        let listed = self.records.listing(folder).map_or(Timestamp::LONG_AGO, |listing| listing.started);
        self.written.is_shared(folder, listed) && !self.is_frozen(folder)
    }

    /// A folder made here holds nothing in the store yet, which saves asking about each new name.
    pub fn record_new_folder(&self, folder: &SourcePath) {
        self.record_written_in(folder);
        let now = Timestamp::now();
        self.drop_tree(folder, drop);
        let listing = Listing { started: now, finished: now, pages: 1, skipped: 0 };
        let _ = self.records.put_listing(folder, listing, &false.into());
    }
}
