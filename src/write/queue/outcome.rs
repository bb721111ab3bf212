//! Attempts, and what follows from the way in which each one ends.

use std::sync::Arc;
use std::time::Duration;

use super::change::{
    Change, ChangeId, ChangeState, LastError, Operation, OriginVersion, Published, StagedState, UploadStatus,
};
use super::table::ChangeTable;
use super::{Effect, SETTLE, batches, scheduler, staged};
use crate::clock::Instant;
use crate::paths;
use crate::store::{ObjectVersion, Precondition, StoreError};

const RECHECK_MAPPED_EVERY: Duration = Duration::from_secs(2);
const RETRY_UNAVAILABLE_AFTER: Duration = Duration::from_secs(1);
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(60);
const TRIES_WHILE_CHANGING: u32 = 10;

/// A change as it was when an attempt at it began.
pub struct Attempt {
    pub id: ChangeId,
    pub change: Change,
    pub base: Precondition,
    pub published: Option<Published>,
    /// The state of the staged file, for an upload.
    pub file: StagedState,
    was_uncertain: bool,
    started: Instant,
}

impl Attempt {
    /// The object to copy, if there is one.
    pub fn origin(&self) -> Option<(&str, &ObjectVersion)> {
        let origin = self.change.origin.as_ref()?;
        match &origin.version {
            OriginVersion::Stored(version) => Some((&origin.key, version)),
            OriginVersion::ResultOf(_) => None,
        }
    }

    /// The delete of something that the store never had needs no request.
    pub fn is_void(&self) -> bool {
        self.change.is_delete() && self.base == Precondition::Nothing && !self.was_uncertain
    }
}

/// What may yet happen to a staged file whose bytes have been stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finality {
    /// Nothing could write to it from before it was read, so it can become a cached file.
    Final,
    /// It is open, or the kernel uses it for passthrough. The end of that is an event.
    InUse,
    /// A mapping may still change it, and only looking again tells.
    Mapped,
}

#[derive(Debug)]
pub enum AttemptError {
    /// The change was cancelled, or its file has changed.
    Outdated,
    /// The file is open, and is no longer as its writer last left it.
    HalfWritten,
    /// The bytes changed while they were being read.
    Changing,
    /// The staged file cannot be trusted.
    Damaged(String),
    /// Somebody else has replaced or removed the object, at this path, that was to be copied.
    OriginChanged(String),
    Store(StoreError),
}

impl From<StoreError> for AttemptError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<std::io::Error> for AttemptError {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::NotFound => Self::Damaged("its bytes are gone from the staging folder".into()),
            _ => Self::Store(StoreError::Rejected(format!("cannot read the staged file: {error}").into())),
        }
    }
}

pub enum AttemptOutcome {
    Uploaded {
        version: ObjectVersion,
        published: Published,
        finality: Finality,
    },
    Copied(ObjectVersion),
    FolderMade,
    Deleted,
    /// The key holds a version that the delete's author never saw (W1).
    Spared,
    Failed(AttemptError),
}

pub fn start(table: &mut ChangeTable, id: ChangeId) -> Attempt {
    table.edit_in_memory(id, |change| change.state = ChangeState::Running);
    let change = table[id].clone();
    if change.is_marker() {
        batches::insist_on_copies(table, id);
    }
    // It may store the markers of the folders above it, so a delete of one of those has to be sent.
    for folder in paths::folders_above(&change.key).filter(|_| !change.is_delete()) {
        if let Some(first) = table.changes_at(folder).first() {
            table.edit_key(&table[*first].key.clone(), |key| key.base = Precondition::Anything);
        }
    }
    let file = table.file_of(&change).cloned().unwrap_or_default();
    let mut attempt = Attempt {
        id,
        change,
        base: Precondition::Anything,
        published: None,
        file,
        was_uncertain: false,
        started: table.now,
    };
    table.edit_key(&attempt.change.key.clone(), |key| {
        attempt.base = key.base.clone();
        attempt.published = key.published.as_deref().copied();
        attempt.was_uncertain = std::mem::replace(&mut key.is_uncertain, true);
    });
    attempt
}

/// Removes a change that the store now reflects.
pub fn complete(table: &mut ChangeTable, id: ChangeId) {
    let was_current = table.is_current(id);
    table.to_reconsider.extend(table.pending_origin(id));
    if let Some(change) = table.remove(id).filter(|change| table.key(&change.key).is_none()) {
        table.effects.push(if was_current { Effect::Stored(change.key) } else { Effect::Reverted(change.key) });
    }
}

/// Removes a change that is not needed after all, so that the mount shows what the store has.
pub fn withdraw(table: &mut ChangeTable, id: ChangeId) {
    if let Some(change) = table.remove(id).filter(|change| table.key(&change.key).is_none()) {
        table.effects.push(Effect::Reverted(change.key));
    }
}

pub fn finish(table: &mut ChangeTable, attempt: &Attempt, outcome: AttemptOutcome, log_interval: Duration) {
    let id = attempt.id;
    let key = &attempt.change.key;
    let (base, published) = match &outcome {
        AttemptOutcome::Uploaded { version, published, .. } => {
            (Precondition::Version(version.clone()), Some(*published))
        }
        AttemptOutcome::Copied(version) => (Precondition::Version(version.clone()), None),
        AttemptOutcome::FolderMade => (Precondition::Anything, None),
        // The store would be left with a file and a link of one name, and one would hide the other.
        AttemptOutcome::Spared if table.makes_way_for_namesake(id) => {
            return record_failure(table, attempt, &StoreError::Changed.into(), log_interval);
        }
        AttemptOutcome::Deleted | AttemptOutcome::Spared => (Precondition::Nothing, None),
        AttemptOutcome::Failed(error) => return record_failure(table, attempt, error, log_interval),
    };
    table.edit_key(key, |key| {
        key.base = base;
        key.published = published.map(Box::new);
        key.published_at = published.and(attempt.file.whole_at).map(Box::new);
        key.is_uncertain = false;
    });
    match outcome {
        AttemptOutcome::Uploaded { version, finality, .. } => {
            pass_on(table, id, Some(version).filter(|_| finality != Finality::Mapped));
            record_name_stored(table, key);
            if finality != Finality::Final && table.is_current(id) {
                return keep_staged(table, id, finality, log_interval);
            }
        }
        AttemptOutcome::Copied(version) => {
            pass_on(table, id, Some(version));
            record_name_stored(table, key);
        }
        AttemptOutcome::Spared => return withdraw(table, id),
        AttemptOutcome::FolderMade | AttemptOutcome::Deleted | AttemptOutcome::Failed(_) => {}
    }
    complete(table, id);
}

/// Tells the changes that copy a put's result which version that is. `None` makes them upload.
fn pass_on(table: &mut ChangeTable, id: ChangeId, version: Option<ObjectVersion>) {
    let mut readers = table.readers_of(id);
    for reader in &readers {
        table.edit(*reader, |reader| match (&mut reader.origin, &version) {
            (Some(origin), Some(version)) => origin.version = OriginVersion::Stored(version.clone()),
            (origin, _) => *origin = None,
        });
    }
    while let Some(reader) = readers.pop() {
        readers.extend(table.readers_of(reader));
        if table[reader].operation == Operation::Copy && table.is_current(reader) {
            table.effects.push(Effect::OriginMoved(reader));
        }
    }
}

fn record_name_stored(table: &mut ChangeTable, key: &Arc<str>) {
    if table.current(key).is_none_or(|id| table[id].is_delete()) {
        return;
    }
    if let Some(delete) = table.delete_of_namesake(key)
        && let Some(Precondition::Version(version)) = table.key(key).map(|key| key.base.clone())
    {
        table.edit(delete, |delete| delete.superseded_by = Some(Box::new(version)));
    }
    // Folders that hold an object need no marker, unless it is to carry attributes.
    for folder in paths::folders_above(key) {
        if let [id] = *table.changes_at(folder)
            && table[id].operation == Operation::MakeFolder
            && table[id].folder_attributes().is_none()
            && !table[id].has_started()
        {
            complete(table, id);
        }
    }
}

/// The store has the file as it was, but it may change again.
fn keep_staged(table: &mut ChangeTable, id: ChangeId, finality: Finality, log_interval: Duration) {
    table.edit_in_memory(id, |change| {
        change.state = ChangeState::Unexamined;
        change.origin = None;
        change.last_error = None;
        change.failures = 0;
    });
    scheduler::mark_clean(table, id);
    let Some(file) = table[id].file() else { return };
    table.edit_file(file, |file| file.is_forced = false);
    let delay = match finality {
        _ if table.file(file).is_some_and(|file| file.is_log && file.is_open) => Some(log_interval),
        Finality::Mapped => Some(RECHECK_MAPPED_EVERY),
        Finality::InUse | Finality::Final => None,
    };
    let due = delay.and_then(|delay| table.now.checked_add(delay));
    table.edit_in_memory(id, |change| change.due = due);
}

fn record_failure(table: &mut ChangeTable, attempt: &Attempt, error: &AttemptError, log_interval: Duration) {
    let id = attempt.id;
    if matches!(error, AttemptError::HalfWritten | AttemptError::Damaged(_)) || is_refusal(error) {
        table.edit_key(&attempt.change.key, |key| key.is_uncertain = attempt.was_uncertain);
    }
    if table[id].state == ChangeState::Cancelled {
        return complete(table, id);
    }
    table.edit_in_memory(id, |change| change.state = ChangeState::Unexamined);
    let file = attempt.change.file();
    let (status, reason, delay) = match error {
        AttemptError::HalfWritten => {
            // Unless an fsync or a close has come since.
            let is_still_so = |state: &StagedState| state.is_open && state.whole_at == attempt.file.whole_at;
            if let Some(file) = file {
                table.edit_file(file, |state| state.is_modified = is_still_so(state));
            }
            return;
        }
        AttemptError::Damaged(reason) => {
            if let Some(file) = file {
                staged::mark_damaged(table, file, reason.clone());
            }
            return;
        }
        AttemptError::Changing if table[id].failures + 1 >= TRIES_WHILE_CHANGING => {
            (UploadStatus::Retrying, "it keeps changing while it is uploaded".into(), RETRY_UNAVAILABLE_AFTER)
        }
        AttemptError::Outdated | AttemptError::Changing => {
            let delay = match &attempt.file {
                file if file.is_forced => Duration::ZERO,
                file if file.is_log && table[id].dirty_since.is_none() => log_interval,
                _ => SETTLE,
            };
            let due = table.now.checked_add(delay);
            table.to_reconsider.insert(id);
            return table.edit_in_memory(id, |change| {
                change.failures += 1;
                change.due = due;
            });
        }
        AttemptError::OriginChanged(path) => (
            UploadStatus::Conflict,
            format!("it comes from {path}, which somebody else has changed since"),
            Duration::ZERO,
        ),
        AttemptError::Store(error @ StoreError::Unavailable(_)) => {
            (UploadStatus::Retrying, error.to_string(), RETRY_UNAVAILABLE_AFTER)
        }
        AttemptError::Store(StoreError::Changed | StoreError::NotFound) => {
            (UploadStatus::Conflict, StoreError::Changed.to_string(), Duration::ZERO)
        }
        AttemptError::Store(error) => (UploadStatus::Failed, error.to_string(), RETRY_REFUSED_AFTER),
    };
    // A refusal may have been on its way while the operator was lifting its cause.
    let at = if status == UploadStatus::Failed { attempt.started } else { table.now };
    let error = LastError { status, reason, at };
    let due = table.now + delay;
    table.effects.push(Effect::Stalled(attempt.change.key.clone(), error.clone()));
    table.to_reconsider.insert(id);
    table.edit(id, |change| {
        change.failures += 1;
        change.due = Some(due);
        change.last_error = Some(error);
    });
}

/// The store has said no for certain. An earlier try of the same attempt cannot have been let through.
fn is_refusal(error: &AttemptError) -> bool {
    matches!(error, AttemptError::Store(StoreError::Denied(_) | StoreError::Credentials(_) | StoreError::Archived))
}
