//! The terms of this node, and how far the members have been told of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::folder::CoordinatedFolder;
use super::losses::Losses;
use crate::clock::{Instant, Timestamp};
use crate::group::membership::{Membership, Peer};
use crate::group::wire::{Announce, MAX_MESSAGE_BYTES, NodeId, Term};

/// All terms must fit in one hello, beside the members and the losses.
const MAX_ANNOUNCED_BYTES: usize = MAX_MESSAGE_BYTES / 4;
const BYTES_PER_TERM: usize = 80;
const BYTES_PER_IDLE_MEMBER: usize = 20;

struct OwnTerm {
    coordinated: CoordinatedFolder,
    /// The first announcement that has its present number.
    began_in: u64,
    /// The first that implicates everybody whom it implicates now.
    widened_in: u64,
    /// Calls that have returned under an earlier term may have left intents.
    is_take_over: bool,
    audited_at: Instant,
    bytes: usize,
}

/// Announcements are numbered, and go out in *rounds*, one at a time. Each has what has changed since the one before.
#[derive(Default)]
pub struct OwnTerms {
    terms: BTreeMap<String, OwnTerm>,
    bytes: usize,
    /// No number is used twice in a run, or the members could take a new term for one that has ended.
    last_number: u64,
    /// The folders whose terms have changed or ended since the latest announcement.
    unannounced: BTreeSet<String>,
    has_losses_to_share: bool,
    to_audit: BTreeSet<NodeId>,
    /// That of the latest announcement.
    sequence: u64,
    /// That of the latest round that has ended.
    finished: u64,
    /// That of the latest announcement that a majority is known to have.
    witnessed: u64,
    /// For each member: its run, and the latest announcement that it has acknowledged.
    acknowledged: BTreeMap<NodeId, (Timestamp, u64)>,
}

impl OwnTerms {
    pub fn is_empty(&self) -> bool {
        self.terms.is_empty()
    }

    pub fn folders(&self) -> Vec<String> {
        self.terms.keys().cloned().collect()
    }

    pub fn get_mut(&mut self, folder: &str) -> Option<&mut CoordinatedFolder> {
        self.terms.get_mut(folder).map(|own| &mut own.coordinated)
    }

    /// `None` if the term has been deposed.
    pub fn active_mut(&mut self, folder: &str) -> Option<&mut CoordinatedFolder> {
        self.get_mut(folder).filter(|coordinated| !coordinated.term.is_deposed)
    }

    pub fn add(&mut self, coordinated: CoordinatedFolder, is_take_over: bool) {
        let Term { folder, number, idle, .. } = coordinated.term.clone();
        let bytes = BYTES_PER_TERM + folder.len() + BYTES_PER_IDLE_MEMBER * idle.len();
        self.bytes += bytes;
        self.last_number = self.last_number.max(number);
        let next = self.sequence + 1;
        let own =
            OwnTerm { coordinated, began_in: next, widened_in: next, is_take_over, audited_at: Instant::now(), bytes };
        self.terms.insert(folder.clone(), own);
        self.unannounced.insert(folder);
    }

    /// Begins a term with a number above `after`. False if this node has too many.
    pub fn begin(&mut self, folder: &str, after: u64, idle: BTreeSet<NodeId>, is_take_over: bool) -> bool {
        self.last_number = self.last_number.max(after);
        if let Some(deposed) = self.terms.get_mut(folder) {
            deposed.coordinated.term.is_deposed = false;
            self.renumber(folder);
            return true;
        }
        if self.bytes >= MAX_ANNOUNCED_BYTES {
            return false;
        }
        let number = self.last_number.saturating_add(1);
        let term = Term { folder: folder.to_owned(), number, is_deposed: false, idle, users: BTreeSet::new() };
        self.add(CoordinatedFolder::new(term, BTreeSet::new(), Instant::now()), is_take_over);
        true
    }

    /// Under a new number, holders send their intents again, and members stop trusting their records of the folder.
    pub fn renumber(&mut self, folder: &str) {
        let Some(own) = self.terms.get_mut(folder).filter(|own| !own.coordinated.term.is_deposed) else { return };
        self.last_number = self.last_number.saturating_add(1);
        own.coordinated.renumber(self.last_number);
        own.began_in = self.sequence + 1;
        own.is_take_over = true;
        self.widen(folder);
    }

    /// The term has come to implicate more. Claims wait until the members know.
    pub fn widen(&mut self, folder: &str) {
        if let Some(own) = self.terms.get_mut(folder) {
            own.widened_in = self.sequence + 1;
            self.narrow(folder);
        }
    }

    /// The term has changed in a way that nothing has to wait for.
    pub fn narrow(&mut self, folder: &str) {
        self.unannounced.insert(folder.to_owned());
    }

    /// `highest` is the highest number that the folder is known to have had.
    pub fn depose(&mut self, folder: &str, highest: u64) {
        if let Some(coordinated) = self.active_mut(folder) {
            coordinated.term.is_deposed = true;
            coordinated.term.number = coordinated.term.number.max(highest);
            self.last_number = self.last_number.max(highest);
            self.narrow(folder);
        }
    }

    pub fn end(&mut self, folder: &str) {
        if let Some(own) = self.terms.remove(folder) {
            self.bytes -= own.bytes;
            self.narrow(folder);
        }
    }

    /// Has the next round ask these members whether they have intents, unless one has done so within `interval`.
    pub fn audit(&mut self, folder: &str, members: BTreeSet<NodeId>, interval: Duration, now: Instant) {
        if let Some(own) = self.terms.get_mut(folder).filter(|own| now - own.audited_at >= interval) {
            own.audited_at = now;
            self.to_audit.extend(members);
        }
    }

    pub fn share_losses(&mut self) {
        self.has_losses_to_share = true;
    }

    pub fn has_news(&self) -> bool {
        !self.unannounced.is_empty() || self.has_losses_to_share
    }

    pub fn sequence_of_all_changes(&self) -> u64 {
        self.sequence + u64::from(self.has_news())
    }

    pub fn has_finished(&self, sequence: u64) -> bool {
        self.finished >= sequence
    }

    /// This and the next two hold for a folder that has no term.
    pub fn is_announced(&self, folder: &str) -> bool {
        self.terms.get(folder).is_none_or(|own| self.has_finished(own.widened_in))
    }

    pub fn has_begun(&self, folder: &str) -> bool {
        self.terms.get(folder).is_none_or(|own| self.has_finished(own.began_in))
    }

    pub fn has_heard_holders(&self, folder: &str, is_expected: impl Fn(NodeId) -> bool) -> bool {
        let coordinated = self.terms.get(folder).map(|own| &own.coordinated);
        coordinated.is_none_or(|it| it.term.is_deposed || !it.unheard().any(is_expected))
    }

    pub fn is_take_over(&self, folder: &str) -> bool {
        self.terms.get(folder).is_some_and(|own| own.is_take_over)
    }

    pub fn is_witnessed(&mut self, folder: &str, membership: &Membership) -> bool {
        let Some(needed) = self.terms.get(folder).map(|own| own.widened_in) else { return false };
        let has_heard = |peer: &Peer| self.acknowledged.get(&peer.id()).is_some_and(|(_, heard)| *heard >= needed);
        if self.witnessed < needed && self.has_finished(needed) && membership.is_majority(has_heard) {
            self.witnessed = needed;
        }
        self.witnessed >= needed
    }

    /// Every term. It may have changes that the next announcement has too.
    pub fn snapshot(&self, from: NodeId, run: Timestamp, losses: &Losses) -> Announce {
        let terms = self.terms.values().map(|own| own.coordinated.term.clone()).collect();
        Announce {
            from,
            run,
            sequence: self.sequence,
            follows: None,
            terms,
            ended: Vec::new(),
            losses: losses.binding(None),
        }
    }

    /// If nothing has changed, the announcement is empty and has the number of the last.
    pub fn begin_round(&mut self, from: NodeId, run: Timestamp, losses: &Losses) -> (Announce, BTreeSet<NodeId>) {
        let follows = Some(self.sequence);
        self.sequence = self.sequence_of_all_changes();
        let (terms, ended) = Default::default();
        let mut announce = Announce { from, run, sequence: self.sequence, follows, terms, ended, losses: Vec::new() };
        for folder in std::mem::take(&mut self.unannounced) {
            match self.terms.get(&folder) {
                Some(own) => announce.terms.push(own.coordinated.term.clone()),
                None => announce.ended.push(folder),
            }
        }
        if std::mem::take(&mut self.has_losses_to_share) {
            announce.losses = losses.binding(None);
        }
        (announce, std::mem::take(&mut self.to_audit))
    }

    pub fn acknowledged(&self, member: NodeId) -> Option<(Timestamp, u64)> {
        self.acknowledged.get(&member).copied()
    }

    pub fn record_acknowledgement(&mut self, member: NodeId, run: Timestamp, sequence: u64) {
        self.acknowledged.insert(member, (run, sequence));
    }

    pub fn end_round(&mut self, sequence: u64, membership: &Membership) {
        self.finished = sequence;
        self.acknowledged.retain(|id, _| *id == membership.own_id() || membership.peer(*id).is_some());
    }
}
