//! What a command or a peer can ask this node to do to some trees.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::status::backlog;
use crate::cache::{Evicted, PinScope, Tier};
use crate::catalog::CatalogError;
use crate::clock::Timestamp;
use crate::control::protocol::{Backlog, TreeStatus};
use crate::jobs::{JobRunner, Jobs, NativeError, NativePins};
use crate::ledger::{Transfer, TransferKind};
use crate::namespace::{DirEntry, Kind, NamespaceError, SourcePath};
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::volume::{UserView, VolumePath, Volumes};
use crate::write::{AuthorFilter, Pending, UploadStatus};

const UPLOADS_NAMED_BY_SYNC: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error("no such file or folder")]
    NotFound,
    #[error("it is exported; `tierfs export --release DIR` ends that")]
    Exported,
    #[error("a folder above it is pinned; unpin that instead")]
    PinnedAbove,
    #[error("it is pinned natively; unpin it, refresh it, and pin it again")]
    PinnedNatively,
    #[error("its revision has moved, and a native pin cannot follow; unpin that, refresh, and pin it again")]
    HoldsNativePin,
    #[error(transparent)]
    Native(#[from] NativeError),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Namespace(#[from] NamespaceError),
}

type Result<T> = std::result::Result<T, TreeError>;

#[derive(Clone)]
pub struct TreeActions {
    volumes: Arc<Volumes>,
    native: Arc<NativePins>,
    runner: Arc<JobRunner>,
}

impl TreeActions {
    pub fn new(volumes: Arc<Volumes>, jobs: &Jobs) -> Self {
        Self { volumes, native: jobs.native().clone(), runner: jobs.runner().clone() }
    }

    pub async fn evict(&self, trees: &[VolumePath], job: Option<String>) -> Result<Evicted> {
        let mut total = Evicted::default();
        for tree in trees {
            let evicted = Pool::Background.run(|io| self.evict_and_record(io, &tree.path, job.clone())).await?;
            total.files += evicted.files;
            total.bytes += evicted.bytes;
            total.pinned_files += evicted.pinned_files;
            total.open_files += evicted.open_files;
        }
        Ok(total)
    }

    /// The ledger gets a record even if the eviction fails part of the way through.
    fn evict_and_record(&self, io: &Blocking, tree: &SourcePath, job: Option<String>) -> Result<Evicted> {
        let node = self.volumes.node();
        let begun = Transfer::begin(TransferKind::Eviction, job);
        let mut evicted = Evicted::default();
        let outcome = node.cache.evict_tree(io, &tree.address(), &mut evicted);
        let failure = match &outcome {
            Err(error) => Some(error.to_string()),
            Ok(()) if evicted.pinned_files > 0 => Some(format!("pinned files were kept: {}", evicted.pinned_files)),
            Ok(()) => None,
        };
        let transfer = Transfer {
            paths: vec![tree.in_mount()],
            source: "cache".into(),
            destination: "evicted".into(),
            files: evicted.files,
            bytes: evicted.bytes,
            ..begun
        };
        node.ledger.record(io, transfer.unless(failure));
        outcome?;
        Ok(evicted)
    }

    /// Returns how many pins were removed. It fails if a tree is still pinned afterwards.
    pub async fn unpin(&self, trees: &[VolumePath]) -> Result<u64> {
        let cache = &self.volumes.node().cache;
        let mut removed = 0;
        for tree in trees {
            let address = tree.path.address();
            removed += self.native.release_within(&address, &self.runner).await?;
            let unpin = |io: &Blocking| cache.unpin_where(io, |pinned, _| paths::is_within(pinned, &address));
            removed += Pool::Background.run(unpin).await? as u64;
            if cache.pins().is_exported(&address) {
                return Err(TreeError::Exported);
            }
            if cache.pins().freezes(&address) || cache.pins().scope_of(&address) != PinScope::Nothing {
                return Err(TreeError::PinnedAbove);
            }
        }
        Ok(removed)
    }

    /// Returns how many folders were listed again.
    pub async fn refresh(&self, trees: &[VolumePath]) -> Result<u64> {
        let mut listed = 0;
        for tree in trees {
            if self.volumes.node().cache.pins().is_native(&tree.path.address()) {
                return Err(TreeError::PinnedNatively);
            }
            listed += match tree.path.source.store.repository() {
                Some(_) => self.follow_revision(tree).await?,
                None => tree.volume.namespace.refresh(&tree.path).await?,
            };
        }
        self.volumes.kernel().caught_up().await;
        Ok(listed)
    }

    /// All of a source is at one commit, so a refresh of any part of it moves the whole.
    async fn follow_revision(&self, tree: &VolumePath) -> Result<u64> {
        let namespace = &tree.volume.namespace;
        let Some(commit) = namespace.newer_commit().await? else { return Ok(0) };
        let root = namespace.source.store.address("");
        if self.volumes.node().cache.pins().any_native_within(&root) {
            return Err(TreeError::HoldsNativePin);
        }
        if self.volumes.paths_within(&root).len() > 1 || self.volumes.paths_at(&root).len() > 1 {
            namespace.keep_replaced_files();
        }
        let moved = namespace.move_to(commit).await;
        if moved.is_err() {
            self.volumes.kernel().caught_up().await;
        }
        Ok(moved?)
    }

    /// Uploads the pending changes, and returns those that could not be sent.
    pub async fn sync(trees: &[VolumePath]) -> Backlog {
        Self::sync_report(Self::left_after_sync(trees, &AuthorFilter::default()).await)
    }

    pub fn sync_report(left: Vec<Pending>) -> Backlog {
        backlog(left, UPLOADS_NAMED_BY_SYNC)
    }

    /// Uploads the pending changes that `filter` admits, and returns those of them that could not be sent.
    pub async fn left_after_sync(trees: &[VolumePath], filter: &AuthorFilter) -> Vec<Pending> {
        let sync_tree = async |tree: &VolumePath| {
            let Ok(writer) = tree.volume.writer() else { return Vec::new() };
            let mut left = writer.sync(&tree.path.relative, filter).await;
            left.retain(|change| change.state != UploadStatus::Scratch);
            left
        };
        join_all(trees.iter().map(sync_tree)).await.concat()
    }

    /// Counts the files and how much of them is cached, for at most `time_limit`. It uses listings of any age, and asks
    /// the store only about folders that were never listed.
    pub async fn count(&self, trees: &[VolumePath], time_limit: Duration) -> Result<TreeStatus> {
        self.count_for(None, trees, time_limit).await
    }

    /// The same, leaving out what a user may not read.
    pub async fn count_for(
        &self,
        view: Option<&UserView>,
        trees: &[VolumePath],
        time_limit: Duration,
    ) -> Result<TreeStatus> {
        let mut total = TreeStatus { complete: true, ..TreeStatus::default() };
        let count_all = async {
            for tree in trees {
                self.count_tree(view, tree, !time_limit.is_zero(), &mut total).await?;
            }
            Ok::<_, TreeError>(())
        };
        match tokio::time::timeout(time_limit, count_all).await {
            Ok(outcome) => outcome?,
            Err(_) => total.complete = false,
        }
        for tree in trees {
            total.skipped_keys += tree.volume.namespace.skipped_keys(&tree.path).await;
        }
        Ok(total)
    }

    async fn count_tree(
        &self,
        view: Option<&UserView>,
        tree: &VolumePath,
        may_walk: bool,
        total: &mut TreeStatus,
    ) -> Result<()> {
        let namespace = &tree.volume.namespace;
        let top = match namespace.resolver.peek(&tree.path).await {
            Some(entry) => entry,
            None => namespace.resolve(&tree.path, Timestamp::now()).await?.ok_or(TreeError::NotFound)?,
        };
        if top.info.kind != Kind::Folder {
            Pool::Cache.run(|io| self.count_file(io, &tree.path, &top, total)).await;
            return Ok(());
        }
        if !may_walk {
            total.complete = false;
            return Ok(());
        }
        let mut walk = match view {
            Some(view) => view.walk(tree, Timestamp::LONG_AGO),
            None => namespace.walk(tree.path.clone(), Timestamp::LONG_AGO),
        };
        while let Some(batch) = walk.next_batch().await {
            let count_batch = |io: &Blocking| {
                for (path, entry) in batch {
                    match entry {
                        Ok(entry) if entry.info.kind == Kind::Folder => {}
                        Ok(entry) => self.count_file(io, &path, &entry, total),
                        Err(_) => total.complete = false,
                    }
                }
            };
            Pool::Cache.run(count_batch).await;
            // A batch takes a while, and the time limit is noticed only when this yields.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    fn count_file(&self, io: &Blocking, path: &SourcePath, entry: &DirEntry, total: &mut TreeStatus) {
        let size = entry.info.version.size;
        total.files += 1;
        total.bytes = total.bytes.saturating_add(size);
        let Some(object) = entry.object(path) else {
            // A staged file is as local as a cached one.
            total.cached_files += 1;
            total.cached_bytes += size;
            total.hot_bytes += size;
            return;
        };
        let Some(residency) = self.volumes.node().cache.residency(io, &object.address(), &object.version) else {
            total.cached_files += u64::from(size == 0);
            return;
        };
        total.cached_files += u64::from(residency.bytes == size);
        total.cached_bytes += residency.bytes;
        match residency.tier {
            Tier::Hot => total.hot_bytes += residency.bytes,
            Tier::Warm => total.warm_bytes += residency.bytes,
        }
        if residency.pinned {
            total.pinned_bytes += residency.bytes;
        } else {
            total.pinned_bytes += self.volumes.node().cache.pinned_share_bytes(io, &object);
        }
    }
}
