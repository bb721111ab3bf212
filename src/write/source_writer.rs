//! Write-back for one writable source: its parts, and the commands that act on all of them.

use std::sync::Arc;
use std::time::Duration;

use super::executor::Executor;
use super::files::Files;
use super::names::Names;
use super::quarantine::Quarantine;
use super::queue::{ChangeId, Discarded, Refusal, Seq, State, Table, path_of};
use super::recovery::Recovery;
use super::rename::{Rename, Renamer};
use super::report::{self, Pending};
use super::shared_queue::SharedQueue;
use super::uploader::Uploader;
use super::waiter::{Closes, Waiter, wait_for_closes};
use super::{Result, WriteError, barrier};
use crate::clock::Instant;
use crate::group::wire::{Blocker, Scope};
use crate::runtime::{legacy_blocking, spawn};
use crate::store::Urgency;

const MAINTAIN_EVERY: Duration = Duration::from_secs(1);

pub struct SourceWriter {
    pub files: Arc<Files>,
    pub names: Names,
    pub(super) queue: Arc<SharedQueue>,
    executor: Arc<Executor>,
    quarantine: Quarantine,
}

fn every_second<F: Future<Output = ()> + Send>(work: impl Fn() -> F + Send + 'static) {
    spawn(async move {
        loop {
            tokio::time::sleep(MAINTAIN_EVERY).await;
            work().await;
        }
    });
}

/// The troubled changes at or below `tree`. Unless `only_troubled`, also any change of a file at exactly that path.
fn chosen(table: &Table, tree: &str, only_troubled: bool) -> Vec<ChangeId> {
    let mut ids = SharedQueue::changes_within(table, tree);
    ids.retain(|id| {
        let change = &table[*id];
        // The files of the marker that this removes may be changing already, so it must not come back (W2).
        let clears_old_marker = change.is_delete() && change.is_marker() && !table.is_current(*id);
        let is_at_path = path_of(&change.key) == tree && !change.key.ends_with('/');
        let is_named = !only_troubled && is_at_path && !clears_old_marker;
        change.state != State::Cancelled && (table.is_troubled(*id) || is_named)
    });
    ids
}

impl SourceWriter {
    /// Takes the source's changes from the last mount, and starts draining.
    pub(super) fn start(queue: Arc<SharedQueue>, recovery: &mut Recovery) -> Result<Self> {
        let quarantine = recovery.restore(&queue)?;
        let files = Files::new(queue.clone());
        let executor = Executor::start(queue.clone(), Uploader::load(queue.clone())?);
        let own_executor = executor.clone();
        every_second(move || {
            let executor = own_executor.clone();
            async move { executor.uploader.abort_abandoned().await }
        });
        let (own_files, own_queue) = (files.clone(), queue.clone());
        every_second(move || {
            legacy_blocking(|| {
                own_files.seal_closed();
                if own_queue.read(Table::len) > 0 {
                    own_queue.services.journal.staging.keep_ballast();
                }
            });
            std::future::ready(())
        });
        Ok(Self { names: Names::new(queue.clone(), files.clone()), files, queue, executor, quarantine })
    }

    pub async fn rename(&self, rename: Rename<'_>) -> Result<()> {
        Renamer { queue: &self.queue, files: &self.files, names: &self.names, rename }.run().await
    }

    /// What the store lacks at or below `tree`.
    pub fn pending(&self, tree: &str) -> Vec<Pending> {
        report::pending(&self.queue, &self.quarantine, tree, None)
    }

    /// Sends every earlier write at or below `tree` that can be sent. Returns the rest.
    pub async fn sync(&self, tree: &str) -> Vec<Pending> {
        // A file that is sent while it counts as open stays staged, and becomes pending again.
        wait_for_closes(&self.queue, Closes::KnownLast, |table| SharedQueue::changes_within(table, tree)).await;
        self.queue.edit(|locked| {
            for id in SharedQueue::changes_within(locked.queue.table(), tree) {
                let table = locked.queue.table();
                let Some(file) = table[id].file().and_then(|file| locked.files.get(&file)) else { continue };
                // Logs and mapped files change with no close to say so.
                let is_half_written = |stamp| table.file(file.id).is_some_and(|state| state.is_half_written_at(stamp));
                if table[id].dirty_since.is_none() && !file.stamp().is_ok_and(is_half_written) {
                    locked.queue.may_have_changed(id);
                }
            }
        });
        let mut waiter = Waiter::new(&self.queue, Urgency::First);
        // Whatever has failed is among what is returned.
        let _ = waiter.until_all_stored(|table| SharedQueue::changes_within(table, tree)).await;
        self.executor.caught_up().await;
        let _ = self.queue.save_durably();
        if !self.queue.source.store.is_down() {
            self.executor.uploader.abort_abandoned().await;
        }
        legacy_blocking(|| report::pending(&self.queue, &self.quarantine, tree, Some(waiter.through)))
    }

    /// Sends stuck changes again as they are, over whatever the store has. Returns how many.
    pub async fn retry(&self, tree: &str) -> Result<usize> {
        for it in self.quarantine.within(tree) {
            self.queue.services.namespace.revalidate(&self.queue.path(&it.key)).await;
        }
        let count = self.queue.edit(|locked| {
            let stuck = chosen(locked.queue.table(), tree, false);
            for id in &stuck {
                locked.queue.retry(*id);
            }
            stuck.len() + self.quarantine.release(locked, tree)
        });
        self.queue.save_durably().map(|()| count)
    }

    /// Drops stuck changes, so that the mount shows what the store has. Returns how many.
    /// If one has to stay, the error names it, and the others are dropped all the same.
    pub async fn discard(&self, tree: &str) -> Result<usize> {
        let (quarantined, Discarded { keys, refusal }) = self.queue.edit(|locked| {
            let quarantined = self.quarantine.discard(locked, tree);
            // A healthy newer write to the path of a quarantined file is not what was meant.
            let ids = chosen(locked.queue.table(), tree, !quarantined.is_empty());
            (quarantined, locked.queue.discard(&ids))
        });
        let saved = self.queue.save_durably();
        // While the journal names a file, it stays. A later mount sweeps it up once no record does.
        for it in quarantined.iter().filter(|_| saved.is_ok()) {
            it.file.detach();
        }
        for key in &keys {
            self.queue.services.namespace.revalidate(&self.queue.path(key)).await;
        }
        saved?;
        let path = |key: &str| self.queue.path(key).in_mount();
        match refusal {
            Some(Refusal { key, needed_by }) => {
                Err(WriteError::ChangeNeeded { path: path(&key), needed_by: path(&needed_by) })
            }
            None => Ok(keys.len() + quarantined.len()),
        }
    }

    /// A peer's question about `folder`. Returns when its files are sent, or at `deadline` with one that is not.
    pub(super) async fn flush_for_peer(
        &self,
        folder: &str,
        scope: &Scope,
        moment: Seq,
        deadline: Instant,
    ) -> Option<Blocker> {
        let is_askers =
            |uid, job: &Option<String>| scope.owner.as_ref().is_none_or(|asker| *asker == (uid, job.clone()));
        let mut lost = self.quarantine.within(folder).into_iter();
        if let Some(lost) = lost.find(|it| it.record.was_dirty && is_askers(it.record.owner.uid, &it.record.owner.job))
        {
            let trouble = Some("it was set aside after a crash; retry or discard it there".into());
            return Some(Blocker { what: self.queue.path(&lost.key).in_mount(), trouble });
        }
        barrier::answer(&self.queue, folder, scope, moment, deadline).await
    }
}
