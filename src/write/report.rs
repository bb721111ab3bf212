//! What people see of pending changes.

use serde::{Deserialize, Serialize};

use super::authors::Authors;
use super::barrier;
use super::quarantine::Quarantine;
use super::queue::{ChangeId, ChangeState, FileRole, Operation, Owner, Seq, UploadStatus};
use super::shared_queue::SharedQueue;
use crate::cache::Stamp;
use crate::clock::Timestamp;
use crate::runtime::Blocking;
use crate::staging::StagedFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Upload,
    Copy,
    Mkdir,
    Delete,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pending {
    /// From the mount point.
    pub path: String,
    pub action: Action,
    pub state: UploadStatus,
    pub bytes: u64,
    pub reason: Option<String>,
    pub waiting_for: Option<String>,
    /// Where its bytes are on this node.
    pub staged_file: Option<String>,
    /// Since the store has lacked it.
    pub age_seconds: f64,
    /// The mount shows a later change at its path.
    #[serde(default)]
    pub superseded: bool,
    /// Who wrote it, and in which training job.
    #[serde(default)]
    pub user: Option<u32>,
    #[serde(default)]
    pub job: Option<String>,
    /// Only the daemon has these.
    #[serde(skip)]
    pub authors: Option<Authors>,
}

impl Pending {
    pub fn new(path: String, action: Action, state: UploadStatus, file: Option<(&StagedFile, Stamp)>) -> Self {
        Self {
            path,
            action,
            state,
            bytes: file.map_or(0, |(_, stamp)| stamp.size),
            reason: None,
            waiting_for: None,
            staged_file: file.map(|(file, _)| file.path().display().to_string()),
            age_seconds: 0.0,
            superseded: false,
            user: None,
            job: None,
            authors: None,
        }
    }

    fn by(self, authors: Authors) -> Self {
        let Owner { uid, job } = authors.main();
        Self { user: Some(*uid), job: job.as_deref().map(str::to_owned), authors: Some(authors), ..self }
    }
}

fn describe(io: &Blocking, queue: &SharedQueue, id: ChangeId, as_of: Option<Seq>) -> Option<Pending> {
    let staged = queue.read(|table| table.get(id)?.file()).and_then(|file| queue.staged_file(file));
    let found = staged.as_deref().and_then(|file| Some((file, file.stamp(io).ok()?)));
    queue.read(|table| {
        let change = table.get(id).filter(|change| change.state != ChangeState::Cancelled)?;
        let file = table.file_of(change);
        let is_dirty = change.dirty_since.is_some_and(|since| as_of.is_none_or(|moment| since <= moment));
        let stored_size = table.key(&change.key)?.published.as_ref().map(|published| published.size);
        let has_grown = file.is_some_and(|file| file.is_log) && found.map(|(_, stamp)| stamp.size) != stored_size;
        let blocker = barrier::blocker(queue, change);
        let held = blocker.as_ref().and_then(|blocker| blocker.stuck_reason.clone());
        let (state, reason) = match (file.and_then(|file| file.damage.clone()), &change.last_error) {
            _ if change.role == FileRole::Scratch => (UploadStatus::Scratch, None),
            (Some(damage), _) => (UploadStatus::Interrupted, Some(damage)),
            (None, Some(error)) => (error.status, Some(error.reason.clone())),
            _ if file.zip(found).is_some_and(|(file, (_, stamp))| file.is_half_written_at(stamp)) => {
                (UploadStatus::Open, None)
            }
            _ if is_dirty && held.is_some() => (UploadStatus::Held, held),
            _ if is_dirty || (as_of.is_none() && has_grown) => (UploadStatus::Pending, None),
            _ => return None,
        };
        let action = match change.operation {
            Operation::Upload(_) => Action::Upload,
            Operation::Copy => Action::Copy,
            Operation::MakeFolder => Action::Mkdir,
            Operation::Delete => Action::Delete,
        };
        let waiting_for = match change.state {
            ChangeState::Blocked(blocker) => Some(queue.path(&table[blocker].key).in_mount()),
            _ => blocker.map(|blocker| blocker.what),
        };
        let age_seconds = if is_dirty { Timestamp::now().since(change.closed_at).as_secs_f64() } else { 0.0 };
        let path = queue.path(&change.key).in_mount();
        let superseded = !table.is_current(id);
        let described = Pending::new(path, action, state, found).by(Authors::of(table, id, queue.source.access));
        Some(Pending { reason, waiting_for, age_seconds, superseded, ..described })
    })
}

/// What the store lacks at or below `tree`. With `as_of`, files closed later are left out.
pub fn pending(
    io: &Blocking,
    queue: &SharedQueue,
    quarantine: &Quarantine,
    tree: &str,
    as_of: Option<Seq>,
) -> Vec<Pending> {
    let ids = queue.read(|table| SharedQueue::changes_within(table, tree));
    let mut pending: Vec<Pending> = ids.into_iter().filter_map(|id| describe(io, queue, id, as_of)).collect();
    // A file that is closed again while it uploads is still one file.
    pending.dedup_by(|later, first| {
        first.staged_file.is_some() && (&first.path, &first.staged_file) == (&later.path, &later.staged_file)
    });
    for file in quarantine.within(tree).into_iter().filter(|file| as_of.is_none() || file.was_promised()) {
        let found = file.file.stamp(io).ok().map(|stamp| (&*file.file, stamp));
        let described =
            Pending::new(queue.path(&file.key).in_mount(), Action::Upload, UploadStatus::Interrupted, found)
                .by(Authors::of_quarantined(&file, queue.source.access));
        pending.push(Pending { reason: Some(file.record.reason), ..described });
    }
    pending
}
