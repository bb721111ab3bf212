//! Names, inodes and listings, and how long each may be trusted.

mod ahead;
mod entry;
mod folder;
mod freshness;
mod imported;
mod kernel;
mod listing;
mod local;
mod lookup;
mod names;
mod node;
mod overlay;
mod records;
mod sharing;
mod written;

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

pub use entry::{Access, Entry, InodeId, Kind, Place, Source};
pub use folder::{FolderReader, Freshness, Named, Walk};
pub use imported::Imported;
pub use kernel::Expired;
pub use lookup::Answer;
pub use names::{MAX_NAME_BYTES, is_valid as is_valid_name};
pub use node::{Content, Inodes, Node};
use records::{Records, Replaced};

use crate::cache::{Cache, CacheKey};
use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::group::Group;
use crate::group::wire::Piece;
use crate::store::{Object, ObjectVersion, StoreError};

type Result<T> = std::result::Result<T, StoreError>;

#[derive(Clone, Copy)]
pub struct NamespaceSettings {
    pub metadata_ttl: Duration,
    pub negative_ttl: Duration,
    pub attributes_from_objects: bool,
    pub memory_bytes: u64,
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
    written: written::WrittenFolders,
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
            written: written::WrittenFolders::new(index.clone()),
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

    pub fn read_folder_with(self: &Arc<Self>, folder: Place, freshness: Freshness) -> FolderReader {
        self.read_folder(folder, Timestamp::now()).with_freshness(freshness)
    }

    /// With `asked` long ago, any listing on record will do.
    pub fn walk(self: &Arc<Self>, folder: Place, asked: Timestamp) -> Walk {
        self.open_window();
        Walk::new(self.read_folder(folder, asked))
    }

    pub fn skipped_keys(&self, tree: &Place) -> u64 {
        self.records.skipped_below(tree)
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
}

/// Lookup and listing must agree on every name.
#[cfg(any(test, fuzzing))]
pub fn fuzz_keys(items: Vec<crate::store::Listed>) {
    for found in names::Merger::default().feed("", &items, true).unwrap_or_default() {
        assert_eq!(names::pick("", &found.name, &items), Some(found));
    }
}
