//! Keeping the names of a repository at one commit.
//!
//! Records of such a source never expire, because a commit never changes. So the index says which commit they are
//! from, and when the source moves to another, all of them are replaced or dropped.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::error::Result;
use super::{Namespace, NamespaceError};
use crate::cache::Pins;
use crate::runtime::{Blocking, Pool, TaskError};
use crate::store::Commit;

impl Namespace {
    /// Makes the records that an earlier mount has left agree with the source. It must run before a name is served.
    ///
    /// A pin promises that its names change only by `refresh`, so a source with one keeps the commit that it had. So
    /// does one whose store is down, or whose mount is being taken over.
    pub fn reconcile_commit(&self, io: &Blocking, pins: &Pins) -> Result<()> {
        let source = &self.source;
        let metadata = &self.folders.metadata;
        let Some(repository) = source.store.repository().filter(|_| source.snapshot.is_none()) else { return Ok(()) };
        let root = source.path("");
        let mut resolved = repository.commit();
        if source.store.keeps_commit()
            && let Some(shown) = metadata.shown_commit(io, source).filter(|shown| shown.revision == resolved.revision)
        {
            repository.show(shown.clone());
            resolved = shown;
        }
        let is_pinned = pins.freezes(&root.address()) || pins.any_below(&root.address());
        match metadata.commit(io, source) {
            Some(recorded) if recorded == resolved => return Ok(()),
            Some(recorded) if recorded.id == resolved.id => {}
            Some(recorded) if recorded.revision == resolved.revision && is_pinned => {
                let url = source.store.url();
                tracing::warn!("{url} has a pin, so it stays at {}; `tierfs refresh` moves it on", recorded.id);
                repository.show(recorded);
                return Ok(());
            }
            _ => {
                metadata.begin_move(io, source, &resolved)?;
                metadata.drop_listings(io, &root);
                // The cached files stay, for the commits that have them.
                metadata.drop_names(io, &root, drop);
                if metadata.has_failed() {
                    return Err(NamespaceError::IndexUnwritable);
                }
            }
        }
        Ok(metadata.set_commit(io, source, &resolved)?)
    }

    /// The commit that the source's revision names now, if that is not the one that is shown.
    pub async fn newer_commit(&self) -> Result<Option<Commit>> {
        let store = &self.source.store;
        let Some(repository) = store.repository().filter(|_| self.source.snapshot.is_none()) else { return Ok(None) };
        let resolved = store.resolve(repository).await?;
        Ok(Some(resolved).filter(|resolved| resolved.id != repository.commit().id))
    }

    /// For a repository that another source shows too: the files that a move leaves behind may be that one's.
    pub fn keep_replaced_files(&self) {
        self.invalidator.spare_data();
    }

    /// Shows another commit in all of the source. Returns how many folders were listed. Even after an error, or if the
    /// caller goes away, no name of the old commit is left.
    pub async fn move_to(self: &Arc<Self>, commit: Commit) -> Result<u64> {
        let namespace = self.clone();
        let (sender, outcome) = oneshot::channel();
        self.source.tasks.spawn(async move {
            let _ = sender.send(namespace.replace_names(commit).await);
        });
        outcome.await.map_err(|_| TaskError::Stopped)?
    }

    async fn replace_names(&self, commit: Commit) -> Result<u64> {
        let Some(repository) = self.source.store.repository() else { return Ok(0) };
        let metadata = &self.folders.metadata;
        let root = self.source.path("");
        let _moving = self.moving.lock().await;
        // After a crash in between, the next mount drops the records.
        Pool::Cache.run(|io| metadata.begin_move(io, &self.source, &commit)).await?;
        repository.show(commit.clone());
        fail::fail_point!("moving-commit", |_| Err(TaskError::Stopped.into()));

        // These may be about to record what the old commit had, in folders that the refresh would not know of.
        self.refresher.prober.wait_for_running().await;
        self.folders.lister.wait_for_running().await;
        let listed = self.refresh(&root).await;
        let finish = |io: &Blocking| {
            if listed.is_err() {
                self.invalidator.drop_tree(io, &root, |file| self.invalidator.invalidate_name(&file.info));
                metadata.forget_absences();
            }
            metadata.set_commit(io, &self.source, &commit)
        };
        Pool::Cache.run(finish).await?;
        listed
    }
}
