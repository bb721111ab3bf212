//! What the cache knows of one entry, apart from its blocks.

use super::disk::DiskIndex;
use super::holds::HoldId;
use super::index::Saved;
use super::pins::PinScope;
use super::policy::{RecentUses, Usage};
use super::rules::Class;

/// The sums of `SpaceAccounts` depend on the fields before the gap. Once the entry is restored, those change only through
/// its `update`.
pub struct Account {
    /// `None` for an entry that has no space.
    pub disk: Option<DiskIndex>,
    pub class: Class,
    pub bytes: u64,
    /// The part of `bytes` that no block uses yet. It is given back when the last guard goes.
    pub reserved_ahead: u64,
    pub pin: PinScope,
    /// It holds blocks that other nodes own. Those are evicted before any that this node owns.
    pub has_foreign_blocks: bool,

    pub usage: Usage,
    pub recent_uses: RecentUses,
    /// How many `EvictionGuard`s it has.
    pub guards: u32,
    /// How many of those belong to files that programs have open.
    pub opens: u32,
    /// Some of these may have ended.
    pub holds: Vec<HoldId>,
    /// It was prefetched, and has not been opened since.
    pub is_prefetched: bool,
    /// It is removed when its last guard goes.
    pub is_invalidated: bool,
    /// A search found it open, and left it out of its queue's front until its last guard goes.
    pub is_set_aside: bool,
    /// The index has a digest of its present file. Otherwise nothing could find that file once the last guard has gone.
    pub is_indexed: bool,
    /// What the index has for it. Once it has been read, only an `IndexWriter` changes this.
    pub saved: Saved,
}

impl Account {
    pub fn new(class: Class) -> Self {
        Self {
            disk: None,
            class,
            bytes: 0,
            reserved_ahead: 0,
            pin: PinScope::Nothing,
            has_foreign_blocks: false,
            usage: Usage::default(),
            recent_uses: RecentUses::default(),
            guards: 0,
            opens: 0,
            holds: Vec::new(),
            is_prefetched: false,
            is_invalidated: false,
            is_set_aside: false,
            is_indexed: false,
            saved: Saved::Unknown,
        }
    }

    /// Whether a pin keeps all that it holds. A pin on this node's share does not cover foreign blocks.
    pub fn is_pinned(&self) -> bool {
        self.pin.covers(self.has_foreign_blocks)
    }

    /// Whether its file and its space must go with its last guard.
    pub fn is_doomed(&self) -> bool {
        self.disk.is_some() && (self.is_invalidated || !self.is_indexed)
    }

    /// Whether neither memory nor the index has anything of it that is worth keeping.
    pub fn is_blank(&self) -> bool {
        let has_row = matches!(self.saved, Saved::History(_) | Saved::File(_));
        let has_history = self.saved != Saved::Unknown && self.recent_uses.times()[0].is_some();
        self.disk.is_none() && !has_row && !has_history
    }
}
