//! Names, inodes and listings, and how long each may be trusted.
//!
//! | type | there is one for each | owns |
//! |---|---|---|
//! | `MetadataCache` | node | what the store last said about each name and folder |
//! | `InodeTable`, `KernelCache` | mount | the inodes that the kernel holds, and telling it to forget names |
//! | `InheritedInodes` | mount | those that it got from an earlier daemon, until their volumes start |
//! | `Resolver`, `Prober` | volume | finding one name, and asking the store about it |
//! | `AttributeLoader`, `DirectoryMarkers` | volume | which names have attributes in the store, and reading those |
//! | `UnsentTimes` | volume | the times of folders that have changed here, until their markers have them |
//! | `Refresher` | volume | keeping names that are in use from expiring |
//! | `Lister`, `RunningListings`, `ListAhead` | volume | listings that are under way, and which to start next |
//! | `PageCursor`, `FolderPages` | listing | how far it has got, and the ranges that are listed ahead of that |
//! | `LocalChanges`, `Overlay` | volume | names that this mount has changed, until the store has them |
//! | `ExpiryPolicy`, `Invalidator` | volume | when a record expires, and what follows when it was out of date |
//! | `NameSharing`, `StoreChanges` | volume | listings for peers, and their invalidations |
//! | `RemoteNames` | volume | names that peers have changed, until the store has them |
//!
//! Locks are taken in this order: a folder's in the metadata cache, then any one of the others.

mod ahead;
mod attributes;
mod commit;
mod error;
mod expiry;
mod folder;
mod imported;
mod info;
mod inherited;
mod inode;
mod inode_record;
mod inode_table;
mod invalidator;
mod kernel;
mod lister;
mod local;
mod marker_records;
mod markers;
mod metadata;
mod names;
mod overlay;
mod pages;
mod peers;
mod prober;
mod ranges;
mod read_filter;
mod refresher;
mod remote;
mod resolver;
mod running;
mod source;
mod spacing;
pub mod spelling;
mod unsent_times;
mod written;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};

pub use attributes::{AttributeLoader, AttributeSource};
pub use error::NamespaceError;
use error::Result;
use expiry::ExpiryPolicy;
use folder::FolderServices;
pub use folder::{FolderReader, Freshness, Walk};
pub use imported::ImportedSnapshot;
pub use info::{DirEntry, FileInfo, InodeId, Kind};
pub use inherited::InheritedInodes;
pub use inode::{Inode, InodeContent, InodeState, LookupStart};
pub use inode_table::InodeTable;
use invalidator::Invalidator;
pub use kernel::{KernelCache, KernelInvalidation};
use lister::Lister;
pub use local::LocalChanges;
pub use marker_records::{Marker, MarkerRecord};
pub use markers::DirectoryMarkers;
pub use metadata::{IndexedSource, MetadataCache};
pub use names::{MAX_NAME_BYTES, is_valid as is_valid_name};
use overlay::Overlay;
use peers::{NameSharing, StoreChanges};
use prober::Prober;
pub use read_filter::ReadFilter;
use refresher::Refresher;
pub use remote::{Need, Remaining, RemoteName, RemoteNames, is_placeholder};
pub use resolver::{Resolution, Resolver};
use running::{ListingProgress, RunningListings};
pub use source::{Access, Source, SourcePath};
pub use unsent_times::UnsentTimes;
use written::WrittenFolders;

use crate::cache::Cache;
use crate::catalog::Catalog;
use crate::clock::Timestamp;
use crate::group::Group;
use crate::runtime::Pool;

const PARALLEL_REFRESHES: usize = 32;
const PAGES_AHEAD_OF_REFRESH: usize = 16;

#[derive(Clone, Copy)]
pub struct NamespaceSettings {
    pub metadata_ttl: Duration,
    pub negative_ttl: Duration,
    pub attributes: AttributeSource,
    pub memory_bytes: u64,
    /// Past this, the kernel is asked to forget inodes.
    pub max_inodes: usize,
}

/// What the namespaces of all volumes share.
pub struct NamespaceServices {
    pub settings: NamespaceSettings,
    pub index: Arc<Catalog>,
    pub metadata: Arc<MetadataCache>,
    pub inodes: Arc<InodeTable>,
    pub kernel: Arc<KernelCache>,
    pub cache: Arc<Cache>,
    pub group: Option<Arc<Group>>,
}

/// The names of one volume. Every path that is given to it, or to one of its parts, must be in its source.
pub struct Namespace {
    pub source: Arc<Source>,
    pub resolver: Arc<Resolver>,
    pub attributes: Arc<AttributeLoader>,
    pub markers: Arc<DirectoryMarkers>,
    pub unsent_times: Arc<UnsentTimes>,
    pub refresher: Refresher,
    pub local: Arc<LocalChanges>,
    pub sharing: NameSharing,
    pub store_changes: Arc<StoreChanges>,
    pub remote: Arc<RemoteNames>,
    pub inodes: Arc<InodeTable>,
    pub kernel: Arc<KernelCache>,
    folders: Arc<FolderServices>,
    invalidator: Arc<Invalidator>,
    /// Held while the source moves to another commit.
    moving: tokio::sync::Mutex<()>,
}

impl Namespace {
    pub fn new(source: Arc<Source>, services: &NamespaceServices) -> Arc<Self> {
        let NamespaceServices { settings, index, metadata, inodes, kernel, cache, group } = services;
        let overlay = Arc::new(Overlay::default());
        let running = Arc::new(RunningListings::default());
        let expiry = Arc::new(ExpiryPolicy::new(*settings, cache.pins().clone(), overlay.clone()));
        let invalidator = Arc::new(Invalidator::new(
            metadata.clone(),
            running.clone(),
            inodes.clone(),
            kernel.clone(),
            cache.clone(),
        ));
        let attribute_source = settings.attributes.for_source(&source);
        let markers = Arc::new(DirectoryMarkers::new(attribute_source, metadata.clone(), invalidator.clone()));
        let unsent_times = Arc::new(UnsentTimes::new(metadata.clone()));
        let attributes = AttributeLoader::new(metadata.clone(), expiry.clone(), markers.clone(), unsent_times.clone());
        let lister =
            Lister::new(source.clone(), services, expiry.clone(), invalidator.clone(), markers.clone(), running);
        let lister = Arc::new(lister);
        let prober = Arc::new(Prober::new(metadata.clone(), expiry.clone(), invalidator.clone(), markers.clone()));
        let written = WrittenFolders::new(index.clone());
        let local = Arc::new(LocalChanges::new(
            overlay.clone(),
            metadata.clone(),
            expiry.clone(),
            invalidator.clone(),
            kernel.clone(),
            written,
        ));
        let resolver = Arc::new(Resolver::new(
            overlay.clone(),
            local.clone(),
            metadata.clone(),
            expiry.clone(),
            lister.clone(),
            prober.clone(),
        ));
        let refresher = Refresher {
            resolver: resolver.clone(),
            overlay: overlay.clone(),
            metadata: metadata.clone(),
            expiry: expiry.clone(),
            lister: lister.clone(),
            prober: prober.clone(),
        };
        let store_changes = Arc::new(StoreChanges {
            metadata: metadata.clone(),
            expiry: expiry.clone(),
            resolver: resolver.clone(),
            prober,
            invalidator: invalidator.clone(),
        });
        let remote = Arc::new(RemoteNames {
            group: group.clone(),
            store_changes: store_changes.clone(),
            resolver: resolver.clone(),
            metadata: metadata.clone(),
            overlay: overlay.clone(),
            expiry: expiry.clone(),
            inodes: inodes.clone(),
            kernel: kernel.clone(),
            placeholder_ids: Default::default(),
            ignored_removals: Default::default(),
        });
        let folders =
            Arc::new(FolderServices { metadata: metadata.clone(), overlay, expiry, lister, remote: remote.clone() });
        let sharing = NameSharing::new(folders.clone());
        Arc::new(Self {
            source,
            resolver,
            attributes,
            markers,
            unsent_times,
            refresher,
            local,
            sharing,
            store_changes,
            remote,
            inodes: inodes.clone(),
            kernel: kernel.clone(),
            folders,
            invalidator,
            moving: tokio::sync::Mutex::default(),
        })
    }

    pub fn metadata_ttl(&self) -> Duration {
        self.folders.expiry.metadata_ttl()
    }

    /// Finds a whole path that a user has given, as the store and this node have it. A source's root is found too.
    pub async fn resolve(&self, path: &SourcePath, asked: Timestamp) -> Result<Option<DirEntry>> {
        if path.is_root() {
            let info = FileInfo::plain_folder(InodeId::ROOT);
            return Ok(Some(DirEntry { name: String::new(), info, local: None, expires: asked }));
        }
        if !path.relative.split('/').all(names::is_valid) {
            return Ok(None);
        }
        // This puts on record what peers have just stored.
        self.remote.look_up(path).await;
        Ok(self.resolver.find(path, asked).await?.entry())
    }

    pub fn read_folder(&self, folder: SourcePath, freshness: Freshness) -> FolderReader {
        self.read_folder_as_of(folder, Timestamp::now(), freshness)
    }

    /// Any listing that was still valid at `asked` counts as cached.
    pub fn read_folder_as_of(&self, folder: SourcePath, asked: Timestamp, freshness: Freshness) -> FolderReader {
        debug_assert!(Arc::ptr_eq(&folder.source, &self.source));
        FolderReader::new(self.folders.clone(), folder, asked, freshness)
    }

    /// With `asked` long ago, any listing on record will do.
    pub fn walk(&self, folder: SourcePath, asked: Timestamp) -> Walk {
        self.folders.lister.expect_walk();
        Walk::new(self.read_folder_as_of(folder, asked, Freshness::Cached))
    }

    /// How many keys the listings of a tree could not show as names.
    pub async fn skipped_keys(&self, tree: &SourcePath) -> u64 {
        Pool::Cache.run(|io| self.folders.metadata.skipped_below(io, tree)).await
    }

    /// Asks the store again about everything on record at or below `tree`, frozen or not. Returns how many folders
    /// were listed.
    pub async fn refresh(&self, tree: &SourcePath) -> Result<u64> {
        self.refresh_where(tree, |_| std::future::ready(true)).await
    }

    /// The same, but it lists only the folders that `is_chosen`.
    pub async fn refresh_where<F>(&self, tree: &SourcePath, is_chosen: impl Fn(SourcePath) -> F) -> Result<u64>
    where
        F: Future<Output = bool>,
    {
        let FolderServices { metadata, expiry, .. } = &*self.folders;
        if self.source.snapshot.is_some() {
            return Ok(0);
        }
        metadata.forget_absences();
        Pool::Cache.run(|io| self.markers.outdate_tree(io, tree)).await;
        let _unfrozen = expiry.unfreeze(tree);
        if !tree.is_root() {
            self.resolver.recheck(tree).await?;
        }
        let asked = Timestamp::now();
        let mut folders = Vec::new();
        for folder in Pool::Cache.run(|io| metadata.known_folders(io, tree)).await? {
            if expiry.may_refresh(&folder) && is_chosen(folder.clone()).await {
                folders.push(folder);
            }
        }
        let count = folders.len() as u64;
        let listings = stream::iter(folders).map(|folder| self.list_after(folder, asked));
        listings.buffer_unordered(PARALLEL_REFRESHES).try_collect::<()>().await?;
        Ok(count)
    }

    /// Returns once a listing of the folder that began after `asked` has ended.
    async fn list_after(&self, folder: SourcePath, asked: Timestamp) -> Result<()> {
        loop {
            let listing = self.folders.lister.list_from_store(&folder, 1);
            match listing.past(names::END, PAGES_AHEAD_OF_REFRESH).await {
                ListingProgress::Failed(error) => return Err(error),
                ListingProgress::Unsaved => return Err(NamespaceError::IndexUnwritable),
                ListingProgress::To(_) if listing.started() >= asked => return Ok(()),
                ListingProgress::To(_) | ListingProgress::Abandoned => {}
            }
        }
    }
}

/// Lookup and listing must agree on every name.
#[cfg(any(test, fuzzing))]
pub fn fuzz_keys(items: Vec<crate::store::Listed>) {
    for listed in names::Merger::default().feed("", &items, true, crate::store::KeyOrder::Bytes).unwrap_or_default() {
        assert_eq!(names::pick("", &listed.name, &items), Some(listed));
    }
}
