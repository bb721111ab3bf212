//! What a node has once, however many volumes it serves.

use std::sync::Arc;

use crate::cache::Cache;
use crate::catalog::Catalog;
use crate::group::Group;
use crate::handover::Handover;
use crate::ledger::Ledger;
use crate::namespace::{InheritedInodes, MetadataCache, NamespaceSettings};
use crate::read::{Fetcher, ReadSettings};
use crate::runtime::Blocking;
use crate::sync::Mutex;
use crate::write::{Inheritance, Journal, WriteBack, WriteError, WriteSettings};

/// What the services are made from.
pub struct NodeParts {
    pub cache: Arc<Cache>,
    pub group: Option<Arc<Group>>,
    pub ledger: Arc<Ledger>,
    pub journal: Journal,
    pub index: Arc<Catalog>,
    /// Where the metadata cache keeps its records: in the index, or in the catalog of a mounted snapshot.
    pub names: Arc<Catalog>,
    pub namespace: NamespaceSettings,
    pub read: ReadSettings,
    pub write: WriteSettings,
}

/// None of these refers to a volume, or has any credentials.
pub struct NodeServices {
    pub cache: Arc<Cache>,
    pub fetcher: Arc<Fetcher>,
    pub group: Option<Arc<Group>>,
    pub write_back: Arc<WriteBack>,
    pub ledger: Arc<Ledger>,
    pub(super) index: Arc<Catalog>,
    pub(super) metadata: Arc<MetadataCache>,
    pub namespace_settings: NamespaceSettings,
    pub handover: Arc<Handover>,
    pub(super) inherited: Mutex<InheritedInodes>,
}

impl NodeServices {
    pub fn open(io: &Blocking, parts: NodeParts) -> Result<Arc<Self>, WriteError> {
        let NodeParts { cache, group, ledger, journal, index, names, namespace, read, write } = parts;
        let handover = journal.staging.handover.clone();
        let committed = journal.committed_steps(io)?;
        let inherited = InheritedInodes::load(&handover, &committed, &journal.staging);
        let inheritance = Inheritance { committed: &committed, unlinked_files: inherited.unlinked_files() };
        let metadata = MetadataCache::open(io, names, namespace.memory_bytes);
        metadata.skip_inodes_through(inherited.highest_id());
        Ok(Arc::new(Self {
            metadata,
            fetcher: Fetcher::new(read, cache.clone(), group.clone()),
            write_back: WriteBack::open(io, write, journal, cache.clone(), group.clone(), ledger.clone(), inheritance)?,
            handover,
            inherited: Mutex::new(inherited),
            cache,
            group,
            ledger,
            index,
            namespace_settings: namespace,
        }))
    }
}
