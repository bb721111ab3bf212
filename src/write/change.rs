//! One key's pending change.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::order::Seq;
use crate::cache::{Digest, StagedFile, Stamp};
use crate::namespace::Node;
use crate::store::{Attributes, Expect};

/// Why a change is not in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    /// Queued, or being sent.
    Pending,
    /// Still open for writing.
    Open,
    /// It matches `--scratch`, and never uploads.
    Scratch,
    /// It must wait for another node of the group, which is unreachable or stuck.
    Held,
    /// The store is unavailable. It is tried again by itself.
    Retrying,
    /// The store refused it. It is tried again once a minute.
    Failed,
    /// Someone else wrote the object meanwhile.
    Conflict,
    /// A crash or a full disk may have left it incomplete.
    Interrupted,
}

impl Standing {
    pub fn needs_a_person(self) -> bool {
        matches!(self, Self::Conflict | Self::Interrupted)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trouble {
    pub standing: Standing,
    pub reason: String,
}

/// Stands for a file's whole content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub fn of(digests: &[Digest]) -> Self {
        Self(blake3::hash(&postcard::to_stdvec(digests).expect("digests are plain data")).into())
    }
}

/// What the store has of a file that is still staged.
#[derive(Clone, Copy, PartialEq)]
pub struct Published {
    pub size: u64,
    pub fingerprint: Fingerprint,
    pub attributes: Attributes,
}

/// What is known about a staged file's bytes. It follows the file through renames and crashes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Writing {
    pub is_open: bool,
    /// Only appended to, so every prefix is a true one and may be published while it is open.
    pub is_log: bool,
    pub was_fsynced: bool,
    /// The file as its writer last left it on purpose, by closing or by fsync.
    pub whole_at: Option<Stamp>,
    /// The file when the thread that opened it closed a descriptor. That is nearly always the last
    /// close, which the kernel confirms only after the call has returned.
    pub closing_at: Option<Stamp>,
    /// The file is on the disk as of `whole_at`.
    pub is_sealed: bool,
}

pub struct Change {
    /// What to put, or `None` to delete.
    pub node: Option<Arc<Node>>,
    /// What the store is believed to have at the key.
    pub base: Expect,
    /// An attempt of unknown outcome may have left an object, whatever `base` says.
    pub base_is_uncertain: bool,
    pub writing: Writing,
    pub published: Option<Published>,
    pub is_scratch: bool,
    /// An fsync wants it published although it is open.
    pub is_forced: bool,
    /// When a descriptor was closed that may not have been the last one.
    pub flushed: Option<Instant>,
    pub trouble: Option<Trouble>,
    pub troubled_at: Instant,
    pub failures: u32,
    /// Grows whenever a running attempt's picture of the change goes out of date.
    pub generation: u64,
    pub due: Option<Instant>,
    /// The group's writes from before this moment are known to be in the store.
    pub group_cleared: Seq,
    /// While an attempt runs: the flag that tells it to give up.
    pub running: Option<Arc<AtomicBool>>,
}

impl Change {
    pub fn new(node: Option<Arc<Node>>, base: Expect) -> Self {
        Self {
            node,
            base,
            base_is_uncertain: false,
            writing: Writing::default(),
            published: None,
            is_scratch: false,
            is_forced: false,
            flushed: None,
            trouble: None,
            troubled_at: Instant::now(),
            failures: 0,
            generation: 0,
            due: None,
            group_cleared: Seq::default(),
            running: None,
        }
    }

    pub fn staged(&self) -> Option<Arc<StagedFile>> {
        self.node.as_ref()?.staged()
    }

    pub fn is_held(&self) -> bool {
        self.is_scratch || self.trouble.as_ref().is_some_and(|trouble| trouble.standing.needs_a_person())
    }

    /// Open, changed since it was last whole, and not to be published in that state.
    pub fn is_half_written(&self) -> bool {
        let stamp = || self.staged()?.metadata().ok().as_ref().map(Stamp::from);
        self.writing.is_open && !self.writing.is_log && !self.is_forced && stamp() != self.writing.whole_at
    }
}
