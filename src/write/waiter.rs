//! Waiting for changes to reach the store. A wait fails, naming the cause, rather than hang.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::{timeout, timeout_at};

use super::queue::{ChangeId, ChangeTable, Queue, Seq, UploadStatus, blockers};
use super::shared_queue::SharedQueue;
use super::{Result, WriteError, barrier};
use crate::clock::Instant;
use crate::staging::StagedId;
use crate::store::Urgency;

/// How long a file that holds things up may stay open, or a node that does stay away.
pub const STUCK_TIMEOUT: Duration = Duration::from_secs(3);
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// Why a change, or one that it waits for, may not go by waiting alone.
pub struct Obstacle {
    id: ChangeId,
    /// From the mount point.
    pub path: String,
    status: UploadStatus,
    pub reason: String,
    /// When the store last failed it.
    failed_at: Option<Instant>,
}

impl From<Obstacle> for WriteError {
    fn from(Obstacle { path, status, reason, .. }: Obstacle) -> Self {
        Self::NotPublished { path, status, reason }
    }
}

pub fn obstacle(queue: &SharedQueue, table: &ChangeTable, id: ChangeId) -> Option<Obstacle> {
    let id = blockers(table, id).last()?;
    let change = &table[id];
    let file = table.file_of(change);
    let (status, reason, failed_at) = if let Some(damage) = file.and_then(|file| file.damage.clone()) {
        (UploadStatus::Interrupted, damage, None)
    } else if file.is_some_and(|file| file.is_half_written()) && !change.has_started() {
        (UploadStatus::Open, "it is still open for writing".into(), None)
    } else if let Some(error) = &change.last_error {
        (error.status, error.reason.clone(), Some(error.at))
    } else {
        (UploadStatus::Held, barrier::blocker(queue, change)?.stuck_reason?, None)
    };
    Some(Obstacle { id, path: queue.path(&change.key).in_mount(), status, reason, failed_at })
}

/// Which closes are worth waiting for.
#[derive(Clone, Copy, PartialEq)]
pub enum Closes {
    /// Those after which no other descriptor of the file could be found.
    KnownLast,
    /// This often takes the whole wait, since every child of a writer closes a copy of its descriptors.
    All,
}

/// The kernel confirms a last close only after `close` has returned, and until then the file counts as
/// open. A call that treats open files differently from closed ones waits here first, for a second at most.
pub async fn wait_for_closes(queue: &SharedQueue, closes: Closes, find: impl FnOnce(&ChangeTable) -> Vec<ChangeId>) {
    let mut changed = queue.watch();
    let expected: Vec<(StagedId, Instant)> = queue.read(|table| {
        let deadline_of = |file| {
            let state = table.file(file).filter(|state| closes == Closes::All || state.closing_at.is_some())?;
            Some((file, state.confirm_close_by?))
        };
        find(table).into_iter().filter_map(|id| table[id].file()).filter_map(deadline_of).collect()
    });
    for (file, deadline) in expected {
        let is_expected = |table: &ChangeTable| table.file(file).is_some_and(|state| state.confirm_close_by.is_some());
        while Instant::now() < deadline && queue.read(is_expected) {
            let _ = timeout_at(deadline, changed.changed()).await;
        }
    }
}

/// One call's wait for the changes that were dirty when it began.
pub struct Waiter<'a> {
    queue: &'a SharedQueue,
    urgency: Urgency,
    pub through: Seq,
    started: Instant,
    /// When what it depends on was first seen to be open or held.
    stuck_since: Option<Instant>,
    awaited: BTreeSet<ChangeId>,
}

impl<'a> Waiter<'a> {
    pub fn new(queue: &'a SharedQueue, urgency: Urgency) -> Self {
        let through = queue.read(|table| table.sequence.tick());
        Self { queue, urgency, through, started: Instant::now(), stuck_since: None, awaited: BTreeSet::new() }
    }

    fn is_due(&self, table: &ChangeTable, id: ChangeId) -> bool {
        table.get(id).and_then(|change| change.dirty_since).is_some_and(|since| since <= self.through)
    }

    /// Hurries a change and all that it waits for. An error names the one that cannot go.
    fn push(&mut self, queue: &mut Queue, id: ChangeId) -> Result<()> {
        for link in blockers(queue.table(), id).collect::<Vec<_>>() {
            queue.hurry(link, self.urgency);
            self.awaited.insert(link);
        }
        let Some(obstacle) = obstacle(self.queue, queue.table(), id) else {
            self.stuck_since = None;
            return Ok(());
        };
        let gives_up = match obstacle.failed_at {
            _ if obstacle.status.needs_a_person() => true,
            Some(failed_at) if failed_at > self.started => true,
            // It failed before this wait began, so it gets another try.
            Some(_) => {
                queue.try_again(obstacle.id);
                false
            }
            None => self.stuck_since.get_or_insert_with(Instant::now).elapsed() >= STUCK_TIMEOUT,
        };
        if gives_up { Err(obstacle.into()) } else { Ok(()) }
    }

    /// Waits until none of the changes that `find` gives is due. It is asked again after each step,
    /// because a rename or a rewrite can put one change in the place of another.
    pub async fn until_stored(&mut self, find: impl Fn(&Queue) -> Vec<ChangeId>) -> Result<()> {
        let mut changed = self.queue.watch();
        loop {
            let pushed = self
                .queue
                .edit(|locked| {
                    let due = find(&locked.queue).into_iter().find(|id| self.is_due(locked.queue.table(), *id))?;
                    Some(self.push(&mut locked.queue, due))
                })
                .await;
            match pushed {
                Some(outcome) => outcome?,
                None => return self.queue.called_off.check(&self.awaited),
            }
            let _ = timeout(LOOK_EVERY, changed.changed()).await;
        }
    }

    /// The same for many changes. Those that cannot go are passed over, and the first error is returned.
    pub async fn until_all_stored(&mut self, find: impl Fn(&ChangeTable) -> Vec<ChangeId>) -> Result<()> {
        let mut failures: BTreeMap<ChangeId, u8> = BTreeMap::new();
        let mut outcome = Ok(());
        loop {
            let due = self
                .queue
                .edit(|locked| {
                    let mut due = find(locked.queue.table());
                    let table = locked.queue.table();
                    // What held one up may have gone meanwhile, and then it gets a second chance.
                    let is_given_up = |id: &ChangeId| match failures.get(id) {
                        None => false,
                        Some(1) => obstacle(self.queue, table, *id).is_some(),
                        Some(_) => true,
                    };
                    due.retain(|id| self.is_due(table, *id) && !is_given_up(id));
                    for id in &due {
                        locked.queue.hurry(*id, self.urgency);
                        if locked.queue.table()[*id].last_error.as_ref().is_some_and(|error| error.at <= self.started) {
                            locked.queue.try_again(*id);
                        }
                    }
                    due
                })
                .await;
            if due.is_empty() {
                return outcome.and(self.queue.called_off.check(&self.awaited));
            }
            self.awaited.extend(&due);
            for id in due {
                if !self.queue.read(|table| self.is_due(table, id)) {
                    continue;
                }
                let Err(error) = self.until_stored(|_| vec![id]).await else { continue };
                // The rest would each take as long to say the same.
                if matches!(error, WriteError::NotPublished { status: UploadStatus::Retrying, .. })
                    && self.queue.source.store.is_down()
                {
                    return Err(error);
                }
                *failures.entry(id).or_default() += 1;
                outcome = outcome.and(Err(error));
            }
        }
    }
}
