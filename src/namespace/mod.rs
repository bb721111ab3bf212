//! Names, inodes and listings, and how long each may be trusted.

mod ahead;
mod entry;
mod folder;
mod imported;
mod listing;
mod lookup;
mod names;
mod node;
mod overlay;
mod records;
mod sharing;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

pub use entry::{Access, Entry, InodeId, Kind, Place, Source};
pub use folder::{FolderReader, Named, Walk};
pub use imported::Imported;
use listing::Progress;
pub use lookup::Answer;
pub use names::{MAX_NAME_BYTES, is_valid as is_valid_name};
pub use node::{Content, Inodes, Node};
use records::{Listing, Records, Replaced};

use crate::cache::{Cache, CacheKey};
use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::group::Group;
use crate::group::wire::Piece;
use crate::store::{Object, ObjectVersion, StoreError};

type Result<T> = std::result::Result<T, StoreError>;

/// How long to wait for the store when an expired answer could be served instead.
const PATIENCE_WITH_FALLBACK: Duration = Duration::from_secs(3);
const STALE_ANSWER_TTL: Duration = Duration::from_secs(1);
/// The kernel rounds a TTL up to its clock's ticks.
const KERNEL_TICKS: Duration = Duration::from_millis(30);
const PARALLEL_REFRESHES: usize = 32;

#[derive(Clone, Copy)]
pub struct NamespaceSettings {
    pub metadata_ttl: Duration,
    pub negative_ttl: Duration,
    pub attributes_from_objects: bool,
    pub memory_bytes: u64,
}

/// For the kernel, in order.
pub enum Expired {
    /// A name that it should look up again.
    Name { parent: InodeId, name: String },
    /// Bytes of a file that it should not keep. An empty range means all.
    Pages(InodeId, Range<u64>),
    /// Dropped once all that came before has been passed on.
    Barrier(tokio::sync::oneshot::Sender<()>),
}

pub struct Namespace {
    pub settings: NamespaceSettings,
    pub sources: Vec<Arc<Source>>,
    pub inodes: Inodes,
    records: Records,
    cache: Arc<Cache>,
    group: Option<Arc<Group>>,
    runs: Mutex<HashMap<Vec<u8>, Arc<listing::Run>>>,
    probes: Mutex<HashMap<Vec<u8>, (Timestamp, lookup::Probe)>>,
    misses: moka::sync::Cache<Vec<u8>, Arc<AtomicU64>>,
    frontier: Mutex<ahead::Frontier>,
    /// The addresses of the trees that `refresh` is working on.
    refreshing: Mutex<Vec<Weak<String>>>,
    expirations: Sender<Expired>,
    /// When the kernel will have forgotten every absence that it has been told of.
    absences_end: Mutex<Timestamp>,
}

fn snapshot_is_unreadable() -> StoreError {
    StoreError::Rejected("the snapshot's catalog cannot be read; mount again to rebuild it".into())
}

fn folder_entry(inode: InodeId) -> Entry {
    Entry { inode, kind: Kind::Folder, version: ObjectVersion::default(), modified: Timestamp::now(), attributes: None }
}

/// The places that a normalized path from the mount point stands for: several for the root of a
/// mount with several sources, and none for an unknown source.
pub fn places(sources: &[Arc<Source>], path: &str) -> Vec<Place> {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    let place = |source: &Arc<Source>| match source.name.as_str() {
        "" => Some(source.place(path)),
        name if name == first || path.is_empty() => Some(source.place(rest)),
        _ => None,
    };
    sources.iter().filter_map(place).collect()
}

impl Namespace {
    pub fn new(
        settings: NamespaceSettings,
        sources: Vec<Arc<Source>>,
        index: Arc<Catalog>,
        cache: Arc<Cache>,
        group: Option<Arc<Group>>,
        expirations: Sender<Expired>,
    ) -> Arc<Self> {
        let inodes = Inodes::default();
        let whole_mount = sources.iter().find(|source| source.name.is_empty()).cloned();
        inodes.remember(InodeId::ROOT, || Node::new(whole_mount, None, "", folder_entry(InodeId::ROOT)));
        Arc::new(Self {
            records: Records::new(
                sources.iter().find_map(|source| Some(source.snapshot.as_ref()?.catalog.clone())).unwrap_or(index),
                settings.memory_bytes,
            ),
            runs: Mutex::default(),
            probes: Mutex::default(),
            misses: moka::sync::Cache::new(10_000),
            frontier: Mutex::default(),
            refreshing: Mutex::default(),
            absences_end: Mutex::default(),
            settings,
            sources,
            inodes,
            cache,
            group,
            expirations,
        })
    }

    /// The root of a mount with several sources holds these.
    pub fn source_folders(&self) -> Vec<Named> {
        let named = |(index, source): (u64, &Arc<Source>)| {
            let entry = folder_entry(InodeId(InodeId::ROOT.0 + 1 + index));
            let local = Some(Node::new(Some(source.clone()), None, "", entry.clone()));
            Named { name: source.name.clone(), entry, local, expires: Timestamp(i64::MAX) }
        };
        (0..).zip(&self.sources).map(named).collect()
    }

    pub fn places(&self, path: &str) -> Vec<Place> {
        places(&self.sources, path)
    }

    /// The places of an address: several if one bucket is mounted twice. A folder's slash is kept.
    pub fn places_at(&self, address: &str) -> Vec<Place> {
        let place = |source: &Arc<Source>| {
            let path = address.strip_prefix(&source.store.address(""))?;
            let is_plain =
                path.split_terminator('/').all(|name| !matches!(name, "" | "." | "..") && !name.contains('\0'));
            (is_plain && source.store.key_fits(path)).then(|| source.place(path))
        };
        self.sources.iter().filter_map(place).collect()
    }

    /// This node's parts of a tree, which may be wider than its sources.
    pub fn places_within(&self, tree: &str) -> Vec<Place> {
        let inside = self.sources.iter().filter(|source| crate::paths::is_within(&source.store.address(""), tree));
        let mut places: Vec<Place> = inside.map(|source| source.place("")).collect();
        places.extend(self.places_at(tree).into_iter().filter(|place| !place.path.is_empty()));
        places
    }

    /// The object that a peer means, if it lies in a source of this node.
    pub fn object_of(&self, piece: &Piece) -> Option<Object> {
        let place =
            self.places_at(&piece.address).pop().filter(|_| piece.is_valid() && !piece.address.ends_with('/'))?;
        Some(place.object(Kind::File, piece.version.clone()))
    }

    /// Like `find`, but a source's root is found too.
    pub async fn resolve(self: &Arc<Self>, place: &Place, asked: Timestamp) -> Result<Option<Named>> {
        if place.path.is_empty() {
            return Ok(Some(Named {
                name: String::new(),
                entry: folder_entry(InodeId::ROOT),
                local: None,
                expires: asked,
            }));
        }
        if crate::paths::folders_above(&place.path)
            .any(|it| !it.is_empty() && !names::is_valid(crate::paths::split(it).1.trim_end_matches('/')))
        {
            return Ok(None);
        }
        Ok(self.find(place, asked).await?.named())
    }

    /// Counts one kernel lookup of a name, and returns its node.
    pub fn remember(&self, parent: &Arc<Node>, named: &Named) -> Arc<Node> {
        let node = self.inodes.remember(named.entry.inode, || {
            named.local.clone().unwrap_or_else(|| Node::new(parent.source.clone(), None, "", named.entry.clone()))
        });
        // A node may be older than its parent's node, or have moved with a folder.
        if parent.source.is_some() {
            let mut state = node.state();
            (state.parent, state.name) = (Some(parent.clone()), named.name.as_str().into());
            state.attributes = state.attributes.or(named.entry.attributes);
        }
        node
    }

    pub fn new_entry(&self, kind: Kind) -> Entry {
        Entry { kind, ..folder_entry(self.records.new_inode()) }
    }

    pub fn read_folder(self: &Arc<Self>, folder: Place, asked: Timestamp) -> FolderReader {
        FolderReader::new(self.clone(), folder, asked)
    }

    /// With `asked` long ago, any listing on record will do.
    pub fn walk(self: &Arc<Self>, folder: Place, asked: Timestamp) -> Walk {
        self.open_window();
        Walk::new(self.read_folder(folder, asked))
    }

    pub fn skipped_keys(&self, tree: &Place) -> u64 {
        self.records.skipped_below(tree)
    }

    /// Asks the store again about everything on record at or below `tree`, frozen or not.
    /// Returns how many folders were listed.
    pub async fn refresh(self: &Arc<Self>, tree: &Place) -> Result<u64> {
        if tree.source.snapshot.is_some() {
            return Ok(0);
        }
        self.records.forget_absences();
        let thawed = Arc::new(tree.address());
        self.refreshing.lock().retain(|other| other.strong_count() > 0);
        self.refreshing.lock().push(Arc::downgrade(&thawed));
        if !tree.path.is_empty() {
            self.recheck(tree).await?;
        }
        let asked = Timestamp::now();
        let folders = self.records.known_folders(tree).map_err(|error| StoreError::Rejected(error.to_string()))?;
        let list = |folder: Place| async move {
            loop {
                let run = self.list_from(&folder, 1, None);
                match run.past(names::END, 16).await {
                    Progress::Failed(error) => return Err(error),
                    Progress::Unsaved => return Err(StoreError::Rejected("the index cannot be written".into())),
                    Progress::To(_) if run.started() >= asked => return Ok(1),
                    Progress::To(_) | Progress::Abandoned => {}
                }
            }
        };
        let listed = stream::iter(folders).map(list).buffer_unordered(PARALLEL_REFRESHES);
        listed.try_fold(0, |total, one| async move { Ok(total + one) }).await
    }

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

    pub fn expire(&self, node: &Node) {
        let state = node.state();
        state.parent.iter().for_each(|parent| self.expire_name(parent.id, &state.name));
    }

    /// The queue needs no bound of its own: only names that the kernel holds enter it.
    pub fn expire_name(&self, parent: InodeId, name: &str) {
        let _ = self.expirations.send(Expired::Name { parent, name: name.to_owned() });
    }

    pub fn drop_pages(&self, address: &str) {
        for named in self.places_at(address).iter().filter_map(|place| self.peek(place)) {
            self.drop_range(named.entry.inode, 0..0);
        }
    }

    pub fn drop_range(&self, inode: InodeId, bytes: Range<u64>) {
        let _ = self.expirations.send(Expired::Pages(inode, bytes));
    }

    /// How long the kernel may trust an absence that holds until `expires`. In a group a peer may
    /// end it at any moment, so the kernel always asks.
    pub fn lend_absence(&self, expires: Timestamp) -> Duration {
        if self.group.is_some() {
            return Duration::ZERO;
        }
        let (span, mut end) = (expires.since(Timestamp::now()), self.absences_end.lock());
        if !span.is_zero() {
            *end = expires.plus(KERNEL_TICKS).max(*end);
        }
        span
    }

    /// Returns once the kernel has been told of every name that has expired so far.
    pub async fn kernel_caught_up(&self) {
        let (barrier, passed) = tokio::sync::oneshot::channel();
        let _ = self.expirations.send(Expired::Barrier(barrier));
        // Absences are not tracked by name, so they are waited out.
        let absences_last = self.absences_end.lock().since(Timestamp::now());
        let _ = tokio::time::timeout(PATIENCE_WITH_FALLBACK, async {
            (tokio::time::sleep(absences_last).await, passed.await)
        })
        .await;
    }

    fn note_replaced(&self, Replaced { place, entry }: Replaced) {
        if let Some(node) = self.inodes.get(entry.inode) {
            self.expire(&node);
        }
        if entry.kind == Kind::Folder {
            self.drop_tree(&place, |file| self.note_replaced(file));
        } else {
            self.cache.forget(CacheKey::new(&place.source.store.address(&place.key(entry.kind)), &entry.version));
        }
    }

    /// Forgets everything below a folder. No listing may vouch for the names that this removes, not
    /// even one that is still running.
    fn drop_tree(&self, folder: &Place, each_file: impl FnMut(Replaced)) {
        self.records.drop_listings(folder);
        self.records.drop_names(folder, each_file);
        let tree = records::tree_key(folder);
        let runs: Vec<_> =
            self.runs.lock().iter().filter(|(key, _)| key.starts_with(&tree)).map(|(_, run)| run.clone()).collect();
        runs.iter().for_each(|run| self.records.spoil(&run.folder, &run.spoiled));
        self.records.drop_listings(folder);
    }

    fn is_frozen(&self, place: &Place) -> bool {
        place.source.snapshot.is_some() || (!self.cache.pins.is_empty() && self.cache.pins.freezes(&place.address()))
    }

    fn leads_to_pin(&self, folder: &Place) -> bool {
        !self.cache.pins.is_empty() && self.cache.pins.any_below(&folder.address())
    }

    /// A listing of the folder around a pin must not change what is pinned. Only `refresh` does.
    fn must_keep(&self, place: &Place, entry: &Entry) -> bool {
        let address = place.address();
        let is_pinned = self.is_frozen(place) || (entry.kind == Kind::Folder && self.leads_to_pin(place));
        is_pinned
            && !self
                .refreshing
                .lock()
                .iter()
                .filter_map(Weak::upgrade)
                .any(|tree| crate::paths::is_within(&address, &tree))
    }

    /// When a folder's listing expires, if it has one that was still valid at `asked`.
    fn listing_expiry(&self, folder: &Place, asked: Timestamp) -> Option<Timestamp> {
        let (now, ttl) = (Timestamp::now(), self.settings.metadata_ttl);
        if folder.source.snapshot.is_some() {
            return Some(Timestamp(i64::MAX));
        }
        let listing =
            self.records.listing(folder).filter(|it| self.records.is_trusted(it.started) && it.finished <= now)?;
        let expires = if self.is_frozen(folder) { now } else { listing.finished }.plus(ttl);
        (expires >= asked).then_some(expires)
    }

    fn stale_expiry(&self) -> Timestamp {
        Timestamp::now().plus(STALE_ANSWER_TTL.min(self.settings.metadata_ttl))
    }

    /// While the store is down, what is on record keeps being served: `None` says to do that.
    async fn unless_store_is_slow<T>(
        &self,
        at: &Place,
        has_fallback: bool,
        asking: impl Future<Output = T>,
    ) -> Option<T> {
        if !has_fallback {
            return Some(asking.await);
        }
        let store = &at.source.store;
        let gave_up = async {
            let started = std::time::Instant::now();
            while !store.is_down() && started.elapsed() < PATIENCE_WITH_FALLBACK {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            answer = asking => Some(answer),
            () = gave_up => None,
        }
    }
}

/// Lookup and listing must agree on every name.
#[cfg(any(test, fuzzing))]
pub fn fuzz_keys(items: Vec<crate::store::Listed>) {
    for found in names::Merger::default().feed("", &items, true).unwrap_or_default() {
        assert_eq!(names::pick("", &found.name, &items), Some(found));
    }
}
