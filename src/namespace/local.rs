//! Changes made on this mount, from when they show until the store has them.

use std::sync::Arc;

use super::records::Listing;
use super::{Namespace, Node, Place};
use crate::clock::Timestamp;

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

    /// The store now shows the local change at `place`, so the records take over.
    pub fn settle(&self, place: &Place) {
        if let Some(node) = place.source.overlay.get(&place.path) {
            self.records.put(place, node.map(|node| node.entry()));
            place.source.overlay.clear(&place.path);
        }
    }

    /// Gives up the local change at `place`, so that what the store has shows again.
    pub fn revert(&self, place: &Place) {
        let local = self.local(place);
        self.records.erase(place);
        place.source.overlay.clear(&place.path);
        local.into_iter().for_each(|node| self.expire(&node));
    }

    /// A folder made here holds nothing in the store, which saves asking.
    pub fn note_new_folder(&self, folder: &Place) {
        let now = Timestamp::now();
        self.drop_tree(folder, drop);
        let listing = Listing { started: now, finished: now, pages: 1, skipped: 0 };
        let _ = self.records.put_listing(folder, listing, &false.into());
    }
}
