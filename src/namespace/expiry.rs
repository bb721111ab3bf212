//! How long what is on record may be served: TTLs, pins, and outages.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::NamespaceSettings;
use super::info::FileInfo;
use super::metadata::{ListingRecord, Protected};
use super::overlay::Overlay;
use super::source::SourcePath;
use crate::cache::Pins;
use crate::clock::{Instant, Timestamp};
use crate::paths;
use crate::store::Attributes;
use crate::sync::Mutex;

/// How long to wait for the store when an expired answer could be served instead.
const TIMEOUT_WITH_FALLBACK: Duration = Duration::from_secs(3);
const LOOK_FOR_OUTAGE_EVERY: Duration = Duration::from_millis(50);
/// Long enough for a page of a listing, and for some open to come and ask for it.
const USUAL_REFRESH_LEAD: Duration = Duration::from_secs(3);
const STALE_ANSWER_TTL: Duration = Duration::from_secs(1);
/// In case this node never hears what has become of a folder that a peer has made.
const PEERS_FOLDER_KEPT_FOR: Duration = Duration::from_secs(600);
const MAX_PEERS_FOLDERS: usize = 100_000;

/// While this lives, listings may change the pinned names of one tree.
pub struct Unfrozen {
    _tree: Arc<String>,
}

/// Decides when a record expires. A *frozen* one never does: it is pinned, or from a snapshot or a commit, and
/// changes only by `refresh`.
pub struct ExpiryPolicy {
    settings: NamespaceSettings,
    pins: Arc<Pins>,
    overlay: Arc<Overlay>,
    /// The addresses of the trees that `refresh` is working on.
    unfrozen: Mutex<Vec<Weak<String>>>,
    /// By path: the folders that peers have made or changed, while the store still lacks that.
    peers_folders: Mutex<BTreeMap<String, PeersFolder>>,
}

#[derive(Clone, Copy)]
struct PeersFolder {
    last_seen: Instant,
    attributes: Option<Attributes>,
}

impl ExpiryPolicy {
    pub fn new(settings: NamespaceSettings, pins: Arc<Pins>, overlay: Arc<Overlay>) -> Self {
        Self { settings, pins, overlay, unfrozen: Mutex::default(), peers_folders: Mutex::default() }
    }

    pub fn metadata_ttl(&self) -> Duration {
        self.settings.metadata_ttl
    }

    /// How long before it expires a name that is in use gets refreshed.
    pub fn refresh_lead(&self) -> Duration {
        let ttl = self.metadata_ttl();
        (ttl / 20).max(USUAL_REFRESH_LEAD).min(ttl / 2)
    }

    pub fn negative_ttl(&self) -> Duration {
        self.settings.negative_ttl
    }

    pub fn ttl_of(&self, info: Option<&FileInfo>) -> Duration {
        if info.is_some() { self.metadata_ttl() } else { self.negative_ttl() }
    }

    pub fn is_frozen(&self, path: &SourcePath) -> bool {
        let is_fixed = path.source.snapshot.is_some() || path.source.store.repository().is_some();
        is_fixed || (!self.pins.is_empty() && self.pins.freezes(&path.address()))
    }

    pub fn leads_to_pin(&self, folder: &SourcePath) -> bool {
        !self.pins.is_empty() && self.pins.any_below(&folder.address())
    }

    /// The same for a record, which also stays if a pinned tree could not be reached without it.
    pub fn is_record_frozen(&self, path: &SourcePath, info: Option<&FileInfo>) -> bool {
        self.is_frozen(path) || (info.is_some_and(FileInfo::is_folder) && self.leads_to_pin(path))
    }

    pub fn unfreeze(&self, tree: &SourcePath) -> Unfrozen {
        let tree = Arc::new(tree.address());
        let mut unfrozen = self.unfrozen.lock();
        unfrozen.retain(|other| other.strong_count() > 0);
        unfrozen.push(Arc::downgrade(&tree));
        Unfrozen { _tree: tree }
    }

    /// The links of a native pin would not follow a refresh.
    pub fn may_refresh(&self, folder: &SourcePath) -> bool {
        !self.pins.is_native(&folder.address())
    }

    fn is_unfrozen(&self, path: &SourcePath) -> bool {
        let address = path.address();
        let is_refreshed =
            self.unfrozen.lock().iter().filter_map(Weak::upgrade).any(|tree| paths::is_within(&address, &tree));
        // The bind mount of a native pin needs the folders above it.
        is_refreshed && self.may_refresh(path) && !self.pins.any_native_within(&address)
    }

    /// When a folder's listing expires, if it was still valid at `asked`.
    pub fn listing_expiry(&self, folder: &SourcePath, listing: ListingRecord, asked: Timestamp) -> Option<Timestamp> {
        let now = Timestamp::now();
        if listing.finished > now {
            return None;
        }
        let counts_from = if self.is_frozen(folder) { now } else { listing.finished };
        let expires = counts_from.plus(self.metadata_ttl());
        (expires >= asked).then_some(expires)
    }

    /// Keeps listings from removing a folder that is still on its way from another node.
    pub fn keep_peers_folder(&self, folder: &SourcePath, attributes: Option<Attributes>) {
        let mut folders = self.peers_folders.lock();
        folders.insert(folder.relative.clone(), PeersFolder { last_seen: Instant::now(), attributes });
        if folders.len() > MAX_PEERS_FOLDERS {
            folders.pop_first();
        }
    }

    pub fn release_peers_folder(&self, folder: &SourcePath) {
        self.peers_folders.lock().remove(&folder.relative);
    }

    pub fn release_peers_folders_in(&self, parent: &SourcePath) {
        let parent = paths::as_folder(&parent.relative);
        self.peers_folders.lock().retain(|folder, _| paths::split(folder).0 != parent);
    }

    fn peers_folder(&self, path: &SourcePath) -> Option<PeersFolder> {
        let folder = *self.peers_folders.lock().get(&path.relative)?;
        (folder.last_seen.elapsed() < PEERS_FOLDER_KEPT_FOR).then_some(folder)
    }

    /// Those that a peer has given a folder, and that are on their way to the store.
    pub fn attributes_from_peer(&self, folder: &SourcePath) -> Option<Attributes> {
        self.peers_folder(folder)?.attributes
    }

    /// For an expired answer that is served because the store cannot be asked.
    pub fn stale_expiry(&self) -> Timestamp {
        Timestamp::now().plus(STALE_ANSWER_TTL.min(self.metadata_ttl()))
    }
}

impl Protected for ExpiryPolicy {
    fn has_local_change(&self, path: &SourcePath) -> bool {
        self.overlay.covers(&path.relative)
    }

    fn must_keep(&self, path: &SourcePath, info: &FileInfo) -> bool {
        // A folder exists while files in it are on their way to the store.
        let is_implied =
            info.is_folder() && (self.overlay.has_names_below(&path.relative) || self.peers_folder(path).is_some());
        is_implied || (self.is_record_frozen(path, Some(info)) && !self.is_unfrozen(path))
    }
}

/// Waits for the store's answer. With `has_fallback`, it gives up after a few seconds, or as soon as `is_store_out`:
/// the caller then serves what is on record.
pub async fn unless_store_is_slow<T>(
    has_fallback: bool,
    is_store_out: impl Fn() -> bool,
    asking: impl Future<Output = T>,
) -> Option<T> {
    if !has_fallback {
        return Some(asking.await);
    }
    let gave_up = async move {
        let started = Instant::now();
        while !is_store_out() && started.elapsed() < TIMEOUT_WITH_FALLBACK {
            tokio::time::sleep(LOOK_FOR_OUTAGE_EVERY).await;
        }
    };
    tokio::select! {
        biased;
        answer = asking => Some(answer),
        () = gave_up => None,
    }
}
