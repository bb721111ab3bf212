//! Finding the file that is evicted next.
//!
//! The queues in the index have the order. An open changes only the entry in memory, so a row may be further to the
//! front than it should be. A search puts such rows in their place as it meets them, and so the order is exact.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::account::Account;
use super::accounts::{Admission, Scope, SpaceRequest};
use super::disk::DiskIndex;
use super::entries::Entries;
use super::file::CachedFile;
use super::index::{Place, Position, QueueId, Queued, Saved};
use super::policy::{Nanos, QueueActivity, Usage};
use super::rules::Class;
use crate::catalog;
use crate::runtime::Blocking;
use crate::sync::{ExclusiveIoGuard, IoLock, ReadMostly};

/// How many rows one search moves or sets aside before it lets others have their turn.
const ROWS_PER_SEARCH: usize = 512;
/// A time that only has to be roughly right is written no more often, so that opens on many cores do not fight over it.
const CLOCK_STEP: Nanos = 100_000_000;

/// No entry evicts one of higher precedence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Precedence {
    priority: i32,
    is_owned: bool,
}

/// The first file of a queue that could be evicted, as it was when it was found.
pub struct Victim {
    pub file: Arc<CachedFile>,
    pub disk: DiskIndex,
    pub class: Class,
    pub bytes: u64,
    usage: Usage,
    precedence: Precedence,
    activity: QueueActivity,
}

pub enum Search {
    Found(Victim),
    Nothing,
    /// It has done its share of the work, and the next search goes on.
    Unfinished,
}

/// The right to search, which one thread has at a time. It lasts until the victim is guarded, so that no two threads
/// choose the same one.
pub struct Turn<'a> {
    /// How many holds had ended when the held files were last looked at.
    ended_holds: ExclusiveIoGuard<'a, u64>,
}

/// What a search makes of one file.
enum Verdict {
    Evictable(Victim),
    /// A program has it open, which may last long.
    Open,
    /// Something else guards it for a moment, such as another eviction.
    InUse,
    /// It is held, or the index has failed to take its row out of the queue.
    Kept,
}

pub struct Victims {
    entries: Arc<Entries>,
    turn: IoLock<u64>,
    /// By class: when a file that had been fetched ahead was last opened for the first time. Zero for never.
    fetched_ahead_hits: ReadMostly<Vec<AtomicI64>>,
}

impl Victims {
    pub fn new(entries: Arc<Entries>) -> Self {
        Self { entries, turn: IoLock::new(0), fetched_ahead_hits: ReadMostly::default() }
    }

    pub fn record_fetched_ahead_hit(&self, class: Class, now: Nanos) {
        if self.fetched_ahead_hits.read().len() <= class.position() {
            let mut hits = self.fetched_ahead_hits.write();
            let classes = hits.len().max(class.position() + 1);
            hits.resize_with(classes, AtomicI64::default);
        }
        let hits = self.fetched_ahead_hits.read();
        let last_hit = &hits[class.position()];
        if now.abs_diff(last_hit.load(Relaxed)) >= CLOCK_STEP.unsigned_abs() {
            last_hit.store(now, Relaxed);
        }
    }

    pub fn take_turn(&self, io: &Blocking) -> Turn<'_> {
        Turn { ended_holds: self.turn.exclusive(io) }
    }

    /// The file that should go first of those in a scope. It is not open, held or pinned.
    pub fn search(&self, io: &Blocking, turn: &mut Turn<'_>, scope: Scope) -> Search {
        let Entries { disks, rules, holds, index, .. } = &*self.entries;
        let ended_holds = holds.ended();
        if std::mem::replace(&mut *turn.ended_holds, ended_holds) != ended_holds {
            index.writer(io).bring_back();
        }
        let closed = std::mem::take(&mut *self.entries.closed_at_front.lock());
        for (Place { queue, position }, key) in closed {
            index.writer(io).front(queue).insert(Queued { position, key });
        }
        let queues: Vec<(DiskIndex, Class)> = match scope {
            Scope::Disk(disk) => rules.classes().map(|class| (disk, class)).collect(),
            Scope::Quota(class) => disks.indexes().map(|disk| (disk, class)).collect(),
        };
        let mut victims = Vec::new();
        for (disk, class) in queues {
            let search = match self.search_queue(io, disk, class, true) {
                Ok(Search::Nothing) => self.search_queue(io, disk, class, false),
                search => search,
            };
            match search {
                Ok(Search::Found(victim)) => victims.push(victim),
                Ok(Search::Unfinished) => return Search::Unfinished,
                Ok(Search::Nothing) => {}
                Err(error) => tracing::debug!(%error, "cannot read an eviction queue"),
            }
        }
        let first = victims.into_iter().min_by_key(|victim| (victim.precedence, victim.usage.last_used));
        first.map_or(Search::Nothing, Search::Found)
    }

    fn search_queue(&self, io: &Blocking, disk: DiskIndex, class: Class, is_foreign: bool) -> catalog::Result<Search> {
        let Entries { index, rules, working_set, .. } = &*self.entries;
        let folder_id = index.filer().folder_id(disk);
        let queue = QueueId::Eviction { folder_id, rule: rules.id_of(class), has_foreign_blocks: is_foreign };
        let mut from = Position::FIRST;
        let mut rows_done = 0;
        'pages: while rows_done < ROWS_PER_SEARCH {
            let mut writer = index.writer(io);
            let page = writer.queued(queue, from)?;
            let front_last_hit = writer.front(queue).last_hit;
            if page.is_empty() {
                return Ok(Search::Nothing);
            }
            // The whole page is brought up to date, because the policy wants to know of every hit at the front.
            let mut moved: Vec<_> = page.iter().filter_map(|row| working_set.peek(row.key)).collect();
            moved.retain(|file| self.has_moved(file));
            // While the index takes no writes, the rows stand as they are. Evicting may be what makes room for it.
            if !moved.is_empty() && writer.save(&moved).is_ok() {
                rows_done += moved.len();
                continue;
            }
            drop(writer);
            for row in page {
                let file = self.file_of(io, row);
                if file.as_ref().is_some_and(|file| self.has_moved(file) && index.writer(io).save([file]).is_ok()) {
                    rows_done += 1;
                    continue 'pages;
                }
                // A row that was put back may have moved on meanwhile.
                let place = Some(Place { queue, position: row.position });
                let file = file.filter(|file| {
                    let saved = &file.account().saved;
                    *saved == Saved::Unknown || saved.places()[0] == place
                });
                match file.map_or(Verdict::Kept, |file| self.judge(&file, front_last_hit)) {
                    Verdict::Evictable(victim) => return Ok(Search::Found(victim)),
                    Verdict::Open => index.writer(io).front(queue).remove(row.position),
                    Verdict::InUse => {}
                    Verdict::Kept => {
                        rows_done += 1;
                        index.writer(io).front(queue).set_aside(row.position);
                    }
                }
                from = row.position.next();
            }
        }
        Ok(Search::Unfinished)
    }

    fn has_moved(&self, file: &CachedFile) -> bool {
        let state = file.state();
        let account = file.account();
        self.entries.index.filer().row_for(file, &state, &account).places() != account.saved.places()
    }

    /// It takes no guard on an entry in the working set, since that would stop an eviction that is under way.
    fn file_of(&self, io: &Blocking, row: Queued) -> Option<Arc<CachedFile>> {
        let load = || Some(self.entries.guard_by_id(io, row.position.id).ok()??.file().clone());
        self.entries.working_set.peek(row.key).or_else(load)
    }

    fn judge(&self, file: &Arc<CachedFile>, front_last_hit: Nanos) -> Verdict {
        let mut account = file.account();
        if account.opens > 0 {
            account.is_set_aside = true;
            return Verdict::Open;
        }
        if account.guards > 0 {
            return Verdict::InUse;
        }
        let Some(disk) = account.disk.filter(|_| !self.entries.is_kept(&account)) else { return Verdict::Kept };
        let fetched_ahead_last_hit =
            self.fetched_ahead_hits.read().get(account.class.position()).map_or(0, |hit| hit.load(Relaxed));
        Verdict::Evictable(Victim {
            file: file.clone(),
            disk,
            class: account.class,
            bytes: account.bytes,
            usage: account.usage,
            precedence: self.precedence(account.class, account.has_foreign_blocks),
            activity: QueueActivity {
                front_last_hit: Some(front_last_hit),
                fetched_ahead_last_hit: Some(fetched_ahead_last_hit),
            },
        })
    }

    fn precedence(&self, class: Class, is_foreign: bool) -> Precedence {
        Precedence { priority: self.entries.rules.get(class).priority, is_owned: !is_foreign }
    }

    /// Whether the entry that has the account `newcomer` may take a victim's place.
    pub fn may_replace(&self, victim: &Victim, newcomer: &Account, request: SpaceRequest, now: Nanos) -> bool {
        let ours = self.precedence(newcomer.class, request.is_foreign);
        let theirs = victim.precedence;
        let is_pinned = newcomer.pin.covers(request.is_foreign);
        let policy_agrees =
            || self.entries.policy.replaces(&victim.usage, victim.activity, newcomer.recent_uses.earlier(), now);
        match request.admission {
            Admission::Prefetch => ours > theirs && ours.is_owned && !theirs.is_owned,
            Admission::Demand => ours > theirs || (ours == theirs && (is_pinned || policy_agrees())),
            Admission::Required | Admission::Share => ours.priority >= theirs.priority || is_pinned,
        }
    }
}
