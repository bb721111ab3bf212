//! Changes made on this mount, from when they show until the store has them.

use std::sync::Arc;

use super::records::Listing;
use super::{Kind, Namespace, Node, Place};
use crate::clock::Timestamp;
use crate::paths;

impl Namespace {
    /// Makes a local change visible: `node` is at `place`, or nothing is.
    pub fn set_local(&self, place: &Place, node: Option<Arc<Node>>) {
        place.source.overlay.set(&place.path, node);
    }

    pub fn local(&self, place: &Place) -> Option<Arc<Node>> {
        place.source.overlay.get(&place.path).flatten()
    }

    /// Writes down that the store has `node` at `place`, while the overlay still covers it.
    pub fn record(&self, place: &Place, node: &Node) {
        self.records.put(place, Some(node.entry()));
    }

    /// Puts on the disk that the store has nothing at `place`, while the overlay still covers it.
    pub fn record_absent_durably(&self, place: &Place) {
        self.records.put(place, None);
        self.records.sync();
    }

    /// The store now shows the local change at `place`, so the records take over. False if there is none.
    pub fn settle(&self, place: &Place) -> bool {
        let Some(node) = place.source.overlay.get(&place.path) else { return false };
        if node.is_some() {
            // Until now the store may have had nothing in the folders above. A listing from then must not remove them.
            for folder in paths::folders_above(&place.path).filter_map(|folder| folder.strip_suffix('/')) {
                let above = place.source.place(folder);
                if let Some(entry) = self.recorded(&above).0.filter(|entry| entry.kind == Kind::Folder) {
                    self.records.put(&above, Some(entry));
                }
            }
        }
        self.records.put(place, node.map(|node| node.entry()));
        place.source.overlay.clear(&place.path);
        true
    }

    /// Gives up the local change at `place`, so that what the store has shows again.
    pub fn revert(&self, place: &Place) {
        let local = self.local(place);
        self.records.erase(place);
        place.source.overlay.clear(&place.path);
        // The store knows nothing of a folder whose files are all still on their way.
        self.record_if_implied(place);
        local.into_iter().for_each(|node| self.expire(&node));
    }

    pub fn record_written_in(&self, folder: &Place) {
        self.written.record(folder);
    }

    pub fn record_folder_removed(&self, folder: &Place) {
        self.written.forget(folder);
    }

    /// Whether this node has lately written in a folder, so that other nodes of its job may have too.
    pub fn is_written_in(&self, folder: &Place) -> bool {
        let listed = self.records.listing(folder).map_or(Timestamp::LONG_AGO, |listing| listing.started);
        self.written.is_shared(folder, listed) && !self.is_frozen(folder)
    }

    /// A folder made here holds nothing in the store yet, which saves asking about each new name.
    pub fn note_new_folder(&self, folder: &Place) {
        self.record_written_in(folder);
        let now = Timestamp::now();
        self.drop_tree(folder, drop);
        let listing = Listing { started: now, finished: now, pages: 1, skipped: 0 };
        let _ = self.records.put_listing(folder, listing, &false.into());
    }
}
