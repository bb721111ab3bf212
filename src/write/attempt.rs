//! One attempt at sending a change, and how it can end.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::change::{Published, Trouble};
use super::order::Seq;
use super::upload::Uploaded;
use crate::cache::{StagedFile, Stamp};
use crate::namespace::{Content, Node};
use crate::store::{Expect, Object, ObjectVersion, StoreError, Target};

/// A change as it was when an attempt at it began.
pub struct Attempt {
    pub key: String,
    pub node: Option<Arc<Node>>,
    pub content: Option<Content>,
    pub earlier_trouble: Option<Trouble>,
    pub target: Target,
    pub base_is_uncertain: bool,
    pub generation: u64,
    pub closed: Seq,
    pub whole_at: Option<Stamp>,
    pub published: Option<Published>,
    /// A log, or a file whose writer asked for it: it may be published while it is being written.
    pub may_be_open: bool,
    pub cancelled: Arc<AtomicBool>,
}

impl Attempt {
    /// A delete of something that never reached the store.
    pub fn is_void(&self) -> bool {
        self.content.is_none() && self.target.expect == Expect::Nothing && !self.base_is_uncertain
    }
}

pub enum Setback {
    /// There is a newer state to send.
    Outdated,
    /// The bytes changed while they were being read.
    Changing,
    Store(StoreError),
}

impl From<StoreError> for Setback {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}

impl From<std::io::Error> for Setback {
    fn from(error: std::io::Error) -> Self {
        Self::Store(StoreError::Rejected(format!("cannot read the staged file: {error}")))
    }
}

pub enum Sent {
    Deleted,
    Folder,
    Copied(Object, ObjectVersion),
    Uploaded(Arc<StagedFile>, Uploaded),
}
