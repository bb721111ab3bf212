//! A change that the store does not have yet, and what is known about a staged file.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use crate::cache::{Digest, Stamp};
use crate::clock::{Instant, Timestamp};
use crate::staging::StagedId;
use crate::store::{Attributes, ObjectVersion, Urgency};

const MAX_EARLIER_WRITERS: usize = 16;

/// A moment in the order of closes, renames, unlinks and plans.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seq(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChangeId(pub u64);

impl ChangeId {
    pub const MIN: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);
}

/// Hands out moments and ids. All sources of a mount share one, so that their moments compare.
#[derive(Clone, Default)]
pub struct Sequence(Arc<AtomicU64>);

impl Sequence {
    pub fn tick(&self) -> Seq {
        Seq(self.0.fetch_add(1, Relaxed) + 1)
    }

    pub fn advance_to(&self, moment: u64) {
        self.0.fetch_max(moment, Relaxed);
    }
}

/// Whose change it is. Batches are formed, and deletes are held back, for each owner apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub uid: u32,
    pub job: Option<Arc<str>>,
}

/// What the mount's settings make of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileRole {
    Data,
    /// A commit marker, which vouches for the files in and below its folder.
    Marker,
    /// A commit marker that names the newest of several checkpoints below it, as `latest` does.
    /// The one that it names is still whole while others come and go around it.
    Pointer,
    /// Never uploaded.
    Scratch,
}

impl FileRole {
    pub fn is_marker(self) -> bool {
        matches!(self, Self::Marker | Self::Pointer)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Upload(StagedId),
    /// From the change's origin, which is the key itself when only attributes have changed.
    Copy,
    /// Puts a directory marker, if the folder is empty or has attributes.
    MakeFolder,
    Delete,
}

/// Where the store has a change's bytes, or is going to.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub key: Arc<str>,
    pub version: OriginVersion,
}

#[derive(Clone, Debug, PartialEq)]
pub enum OriginVersion {
    Stored(ObjectVersion),
    ResultOf(ChangeId),
}

/// A change's place in the drain. Everything that it waits for has a lower `order`, so there can be
/// no cycle (W4). The changes that it waits for by id are edges in the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    pub order: Seq,
    /// For a delete: it also waits for its owner's puts that have been dirty since before this.
    pub puts_before: Seq,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeState {
    /// Something about it has changed, and the scheduler is about to look.
    Unexamined,
    /// Nothing but another event can move it: it is open, scratch, in use, or needs a person.
    Parked,
    Sleeping(Instant),
    Blocked(ChangeId),
    AwaitingPeers,
    Ready,
    Running,
    /// Dropped while it ran. It keeps its place until the attempt ends, since that may yet land.
    Cancelled,
}

/// Why a change is not in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UploadStatus {
    /// Queued, or being sent.
    Pending,
    /// Still open for writing.
    Open,
    /// It matches `--scratch`, and never uploads.
    Scratch,
    /// It must wait for another node of the group, which is unreachable or has a stuck change.
    Held,
    /// The store is unavailable. It is tried again by itself.
    Retrying,
    /// The store refused it. It is tried again once a minute.
    Failed,
    /// Someone else wrote the object meanwhile.
    Conflict,
    /// A crash, a full disk or a failing one may have left it incomplete.
    Interrupted,
}

impl std::fmt::Display for UploadStatus {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

impl UploadStatus {
    pub fn needs_a_person(self) -> bool {
        matches!(self, Self::Conflict | Self::Interrupted)
    }
}

#[derive(Clone, Debug)]
pub struct LastError {
    pub status: UploadStatus,
    pub reason: String,
    /// The error is known to hold as of this time.
    pub at: Instant,
}

#[derive(Clone, Debug)]
pub struct Change {
    pub key: Arc<str>,
    pub operation: Operation,
    /// A copy always has one. For an upload it is a shortcut, which may be given up.
    pub origin: Option<Origin>,
    pub attributes: Option<Attributes>,
    pub owner: Owner,
    pub role: FileRole,
    /// The earliest close that the store does not reflect. Only a dirty change is waited for.
    pub dirty_since: Option<Seq>,
    /// The latest close, which decides what the change itself waits for.
    pub closed: Seq,
    /// The same by the clock, for comparing with other nodes.
    pub closed_at: Timestamp,
    /// `None` for a draft, which can still be merged with what comes next.
    pub plan: Option<Plan>,
    /// It is in its owner's current batch, or was in an earlier one.
    pub is_frozen: bool,
    /// It moves what may be the store's only whole checkpoint, so it is finished whatever becomes of
    /// its name (W3).
    pub must_finish: bool,
    /// A marker that waited for it has been removed unsent, so finishing it would complete nothing.
    pub has_lost_its_marker: bool,
    /// It is a link, whose caller must be the only one to get the name. So even equal bytes there are a conflict.
    pub is_exclusive: bool,
    pub state: ChangeState,
    /// It does not start before this. `None` if there is nothing to send.
    pub due: Option<Instant>,
    /// It is dirty only because a descriptor was closed, which may have been a duplicate. If the file
    /// is still being written at this time, it was.
    pub dirty_until: Option<Instant>,
    /// A put that it waited for was removed unsent, and more of an `rm -r` may be about to follow.
    pub called_off_at: Option<Instant>,
    /// For a delete: the `rm -r` that it may be a part of is over.
    pub is_removal_over: bool,
    /// For the delete of a file or link: the store has this one of the other kind under the same name now.
    pub superseded_by: Option<Box<ObjectVersion>>,
    pub peers_have_answered: bool,
    pub urgency: Urgency,
    /// Somebody waits for it, so it skips the time that changes are given to settle.
    pub is_hurried: bool,
    pub last_error: Option<LastError>,
    pub failures: u32,
}

impl Change {
    /// A draft with nothing to send yet.
    pub fn new(key: &str, operation: Operation, owner: Owner, role: FileRole) -> Self {
        Self {
            key: key.into(),
            operation,
            origin: None,
            attributes: None,
            owner,
            role,
            dirty_since: None,
            closed: Seq::default(),
            closed_at: Timestamp::default(),
            plan: None,
            is_frozen: false,
            must_finish: false,
            has_lost_its_marker: false,
            is_exclusive: false,
            state: ChangeState::Unexamined,
            due: None,
            dirty_until: None,
            called_off_at: None,
            is_removal_over: false,
            superseded_by: None,
            peers_have_answered: false,
            urgency: Urgency::Background,
            is_hurried: false,
            last_error: None,
            failures: 0,
        }
    }

    pub fn file(&self) -> Option<StagedId> {
        match self.operation {
            Operation::Upload(file) => Some(file),
            Operation::Copy | Operation::MakeFolder | Operation::Delete => None,
        }
    }

    pub fn is_delete(&self) -> bool {
        self.operation == Operation::Delete
    }

    /// An upload or a copy: what markers and deletes wait for.
    pub fn is_put(&self) -> bool {
        matches!(self.operation, Operation::Upload(_) | Operation::Copy)
    }

    /// Those that it gives a folder, if it does more than keep one that may be empty.
    pub fn folder_attributes(&self) -> Option<Attributes> {
        self.attributes.filter(|set| self.operation == Operation::MakeFolder && *set != Attributes::default())
    }

    /// Whether it is of a FIFO, a socket or a device node.
    pub fn is_special(&self) -> bool {
        self.attributes.and_then(Attributes::special_type).is_some()
    }

    pub fn is_marker(&self) -> bool {
        self.role.is_marker()
    }

    /// Any put but a copy onto itself, which only sets attributes.
    pub fn has_new_bytes(&self) -> bool {
        let is_onto_itself =
            self.operation == Operation::Copy && self.origin.as_ref().is_some_and(|origin| origin.key == self.key);
        self.is_put() && !is_onto_itself
    }

    pub fn has_started(&self) -> bool {
        matches!(self.state, ChangeState::Running | ChangeState::Cancelled)
    }

    /// Waiting alone may not get it into the store.
    pub fn is_stuck(&self) -> bool {
        self.last_error.as_ref().is_some_and(|error| error.status != UploadStatus::Retrying)
    }
}

/// What is known about a staged file's bytes. It follows the file through renames and crashes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StagedState {
    pub is_open: bool,
    /// Only appended to, so every prefix is a true one and may be published while it is open.
    pub is_log: bool,
    pub was_fsynced: bool,
    /// The file as its writer last left it on purpose, by closing or by fsync.
    pub whole_at: Option<Stamp>,
    /// The file when its last descriptor was closed, which the kernel confirms only after `close`
    /// has returned.
    pub closing_at: Option<Stamp>,
    /// A descriptor has been closed. If that was the last one, the kernel confirms it by this time.
    pub confirm_close_by: Option<Instant>,
    /// The file is on the disk as of `whole_at`.
    pub is_sealed: bool,
    /// Why it may lack something that its writer sent. It is not published until a person says so.
    pub damage: Option<String>,
    /// It is open, and has been seen to differ from `whole_at`.
    pub is_modified: bool,
    /// An fsync wants it published although it is open.
    pub is_forced: bool,
    /// The file when it last took its place in the order.
    pub ordered_at: Option<Stamp>,
    /// Grows with each open for writing and each change of its time, which make a seal out of date.
    pub opens: u64,
    /// Who last opened it for writing since the mount. Its change belongs to whoever gave it its name.
    pub writer: Option<Owner>,
    /// The others who have, as far as they are known.
    pub earlier_writers: Vec<Owner>,
    /// It comes from the journal, which keeps no writers, or it has had too many.
    pub has_unknown_writers: bool,
}

impl StagedState {
    pub fn record_writer(&mut self, writer: &Owner) {
        let earlier = self.writer.replace(writer.clone());
        let Some(earlier) = earlier.filter(|earlier| earlier != writer && !self.earlier_writers.contains(earlier))
        else {
            return;
        };
        if self.earlier_writers.len() < MAX_EARLIER_WRITERS {
            self.earlier_writers.push(earlier);
        } else {
            self.has_unknown_writers = true;
        }
    }

    /// It may be published in whatever state it is found.
    pub fn may_go_while_open(&self) -> bool {
        self.is_log || self.is_forced
    }

    /// `ordered_at` of an open file, if neither its last close nor its whole state implies it.
    pub fn unconfirmed_close(&self) -> Option<Stamp> {
        self.ordered_at.filter(|stamp| self.is_open && Some(*stamp) != self.closing_at.or(self.whole_at))
    }

    /// Only the first open since the mount can count as a repair.
    pub fn stays_damaged(&self) -> bool {
        self.damage.is_some() && self.opens > 0
    }

    /// As far as is known without looking at the file.
    pub fn is_half_written(&self) -> bool {
        self.is_open && !self.may_go_while_open() && (self.whole_at.is_none() || self.is_modified)
    }

    /// The same, for a file that has been found as `stamp`.
    pub fn is_half_written_at(&self, stamp: Stamp) -> bool {
        self.is_open && !self.may_go_while_open() && self.whole_at != Some(stamp)
    }
}

/// Stands for a file's whole content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    pub fn of(digests: &[Digest]) -> Self {
        Self(blake3::hash(&postcard::to_stdvec(digests).expect("digests are plain data")).into())
    }
}

/// What the store has of a file that is still staged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Published {
    pub file: StagedId,
    pub size: u64,
    pub fingerprint: Fingerprint,
    pub attributes: Attributes,
}
