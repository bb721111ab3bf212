//! Keeping names that are in use from expiring.
//!
//! One page of a listing confirms a thousand names for one TTL, and nothing confirms more. So a dataset that is read all
//! over costs least if each folder is listed as late as possible, and only while its files are being opened.

use std::sync::Arc;
use std::time::Duration;

use super::expiry::ExpiryPolicy;
use super::inode::Inode;
use super::lister::Lister;
use super::metadata::MetadataCache;
use super::overlay::Overlay;
use super::prober::Prober;
use super::resolver::Resolver;
use crate::clock::Timestamp;
use crate::runtime::{Blocking, Pool};

/// With a TTL that leaves less than this for a refresh, names simply expire.
const SHORTEST_LEAD: Duration = Duration::from_millis(250);

/// Refreshes the names of one source in the background, so that a program that keeps reading does not wait for them.
/// It never decides what is served: a name that it has missed expires, and its lookup asks the store.
pub struct Refresher {
    pub(super) resolver: Arc<Resolver>,
    pub(super) overlay: Arc<Overlay>,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) expiry: Arc<ExpiryPolicy>,
    pub(super) lister: Arc<Lister>,
    pub(super) prober: Arc<Prober>,
}

impl Refresher {
    /// Called at each open, for every name on the way to the inode. It takes no lock but the inode's own unless one of
    /// them is due.
    pub async fn keep_fresh(&self, inode: &Arc<Inode>) {
        let lead = self.expiry.refresh_lead();
        if lead < SHORTEST_LEAD {
            return;
        }
        let now = Timestamp::now();
        let mut inode = inode.clone();
        while let Some(parent) = inode.parent() {
            if parent.are_names_due(now) && inode.refresh.is_due(now) {
                inode.refresh.put_off(now.plus(lead / 4));
                Pool::Cache.run(|io| self.refresh_if_due(io, &inode, &parent, now)).await;
            }
            inode = parent;
        }
    }

    fn refresh_if_due(&self, io: &Blocking, inode: &Inode, parent: &Inode, now: Timestamp) {
        let Some(path) = inode.path() else { return };
        let folder = path.parent();
        let ttl = self.expiry.metadata_ttl();
        let lead = self.expiry.refresh_lead();
        if self.expiry.is_frozen(&folder) {
            return parent.put_off_names(now.plus(lead));
        }
        if let Some(running) = self.lister.running(&folder) {
            running.allow(1);
            return parent.put_off_names(now.plus(lead / 4));
        }
        if self.overlay.covers(&path.relative) || self.expiry.is_frozen(&path) {
            return;
        }
        let listing = self.metadata.trusted_listing(io, &folder);
        if let Some(listing) = listing.filter(|listing| listing.finished <= now && now < listing.finished.plus(ttl)) {
            // The next listing will take about as long as this one did, and must end before this one expires.
            let lead = (ttl / 2).min(lead + listing.finished.since(listing.started));
            let due = listing.finished.plus(ttl - lead);
            if due > now {
                parent.put_off_names(due);
            } else {
                self.lister.record_use_when_due(&folder, listing.pages);
            }
            return;
        }
        let due = self.resolver.recorded(io, &path).confirmed.plus(ttl - lead);
        if due > now {
            inode.refresh.put_off(due);
        } else if self.lister.record_miss(io, &folder).is_none() {
            let _in_background = self.prober.probe(&path, Timestamp::LONG_AGO);
        }
    }
}
