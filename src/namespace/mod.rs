//! Names, inodes and listings, and how long each may be trusted.

mod ahead;
mod entry;
mod folder;
mod freshness;
mod imported;
mod inode;
mod kernel;
mod listing;
mod local;
mod lookup;
mod names;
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

pub use entry::{Access, FileInfo, InodeId, Kind, Source, SourcePath};
pub use folder::{DirEntry, FolderReader, Freshness, Walk};
pub use imported::ImportedSnapshot;
pub use inode::{Inode, InodeData, InodeTable};
pub use kernel::KernelInvalidation;
pub use lookup::Resolution;
pub use names::{MAX_NAME_BYTES, is_valid as is_valid_name};
use records::{Records, Replaced};

use crate::cache::{Cache, CacheKey};
use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::group::Group;
use crate::group::wire::StripeRange;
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
    pub inodes: InodeTable,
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
    expirations: Sender<KernelInvalidation>,
    /// When the kernel will have forgotten every absence that it has been told of.
    absences_end: Mutex<Timestamp>,
}

fn snapshot_is_unreadable() -> StoreError {
    StoreError::Rejected("the snapshot's catalog cannot be read; mount again to rebuild it".into())
}

fn folder_info(inode: InodeId) -> FileInfo {
    FileInfo {
        inode,
        kind: Kind::Folder,
        version: ObjectVersion::default(),
        modified: Timestamp::now(),
        attributes: None,
    }
}

/// The places that a normalized path from the mount point stands for: several for the root of a
/// mount with several sources, and none for an unknown source.
pub fn source_paths(sources: &[Arc<Source>], path: &str) -> Vec<SourcePath> {
    let (first, rest) = path.split_once('/').unwrap_or((path, ""));
    let in_source = |source: &Arc<Source>| match source.name.as_str() {
        "" => Some(source.path(path)),
        name if name == first || path.is_empty() => Some(source.path(rest)),
        _ => None,
    };
    sources.iter().filter_map(in_source).collect()
}

impl Namespace {
    pub fn new(
        settings: NamespaceSettings,
        sources: Vec<Arc<Source>>,
        index: Arc<Catalog>,
        cache: Arc<Cache>,
        group: Option<Arc<Group>>,
        expirations: Sender<KernelInvalidation>,
    ) -> Arc<Self> {
        let inodes = InodeTable::default();
        let whole_mount = sources.iter().find(|source| source.name.is_empty()).cloned();
        inodes.remember(InodeId::ROOT, || Inode::new(whole_mount, None, "", folder_info(InodeId::ROOT)));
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
    pub fn source_folders(&self) -> Vec<DirEntry> {
        let entry = |(index, source): (u64, &Arc<Source>)| {
            let info = folder_info(InodeId(InodeId::ROOT.0 + 1 + index));
            let local = Some(Inode::new(Some(source.clone()), None, "", info.clone()));
            DirEntry { name: source.name.clone(), info, local, expires: Timestamp(i64::MAX) }
        };
        (0..).zip(&self.sources).map(entry).collect()
    }

    pub fn source_paths(&self, path: &str) -> Vec<SourcePath> {
        source_paths(&self.sources, path)
    }

    /// The places of an address: several if one bucket is mounted twice. A folder's slash is kept.
    pub fn paths_at(&self, address: &str) -> Vec<SourcePath> {
        let in_source = |source: &Arc<Source>| {
            let relative = address.strip_prefix(&source.store.address(""))?;
            let is_plain =
                relative.split_terminator('/').all(|name| !matches!(name, "" | "." | "..") && !name.contains('\0'));
            (is_plain && source.store.key_fits(relative)).then(|| source.path(relative))
        };
        self.sources.iter().filter_map(in_source).collect()
    }

    /// This node's parts of a tree, which may be wider than its sources.
    pub fn paths_within(&self, tree: &str) -> Vec<SourcePath> {
        let inside = self.sources.iter().filter(|source| crate::paths::is_within(&source.store.address(""), tree));
        let mut source_paths: Vec<SourcePath> = inside.map(|source| source.path("")).collect();
        source_paths.extend(self.paths_at(tree).into_iter().filter(|path| !path.relative.is_empty()));
        source_paths
    }

    /// The object that a peer means, if it lies in a source of this node.
    pub fn object_of(&self, piece: &StripeRange) -> Option<Object> {
        let path = self.paths_at(&piece.address).pop().filter(|_| piece.is_valid() && !piece.address.ends_with('/'))?;
        Some(path.object(Kind::File, piece.version.clone()))
    }

    /// Like `find`, but a source's root is found too.
    pub async fn resolve(self: &Arc<Self>, path: &SourcePath, asked: Timestamp) -> Result<Option<DirEntry>> {
        if path.relative.is_empty() {
            return Ok(Some(DirEntry {
                name: String::new(),
                info: folder_info(InodeId::ROOT),
                local: None,
                expires: asked,
            }));
        }
        if crate::paths::folders_above(&path.relative)
            .any(|it| !it.is_empty() && !names::is_valid(crate::paths::split(it).1.trim_end_matches('/')))
        {
            return Ok(None);
        }
        Ok(self.find(path, asked).await?.entry())
    }

    /// Counts one kernel lookup of a name, and returns its node.
    pub fn remember(&self, parent: &Arc<Inode>, entry: &DirEntry) -> Arc<Inode> {
        let inode = self.inodes.remember(entry.info.inode, || {
            entry.local.clone().unwrap_or_else(|| Inode::new(parent.source.clone(), None, "", entry.info.clone()))
        });
        // A node may be older than its parent's node, or have moved with a folder.
        if parent.source.is_some() {
            let mut state = inode.state();
            (state.parent, state.name) = (Some(parent.clone()), entry.name.as_str().into());
            state.attributes = state.attributes.or(entry.info.attributes);
        }
        inode
    }

    pub fn new_info(&self, kind: Kind) -> FileInfo {
        FileInfo { kind, ..folder_info(self.records.new_inode()) }
    }

    pub fn read_folder(self: &Arc<Self>, folder: SourcePath, asked: Timestamp) -> FolderReader {
        FolderReader::new(self.clone(), folder, asked)
    }

    pub fn read_folder_with(self: &Arc<Self>, folder: SourcePath, freshness: Freshness) -> FolderReader {
        self.read_folder(folder, Timestamp::now()).with_freshness(freshness)
    }

    /// With `asked` long ago, any listing on record will do.
    pub fn walk(self: &Arc<Self>, folder: SourcePath, asked: Timestamp) -> Walk {
        self.open_window();
        Walk::new(self.read_folder(folder, asked))
    }

    pub fn skipped_keys(&self, tree: &SourcePath) -> u64 {
        self.records.skipped_below(tree)
    }

    fn note_replaced(&self, Replaced { path, info }: Replaced) {
        if let Some(inode) = self.inodes.get(info.inode) {
            self.expire(&inode);
        }
        if info.kind == Kind::Folder {
            self.drop_tree(&path, |file| self.note_replaced(file));
        } else {
            self.cache.forget(CacheKey::new(&path.source.store.address(&path.key(info.kind)), &info.version));
        }
    }

    /// Forgets everything below a folder. No listing may vouch for the names that this removes, not
    /// even one that is still running.
    fn drop_tree(&self, folder: &SourcePath, each_file: impl FnMut(Replaced)) {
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
