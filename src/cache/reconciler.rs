//! Bringing the rows of the index into line with the pins, the rules, the placement and the disks.
//!
//! A change of pins touches the rows of its trees. A mount after a crash or with other settings, new rules, a new
//! placement, and a failed disk take a pass over all rows, in the background. The cache serves meanwhile: each disk's
//! totals are exact, and an entry is checked against the pins and rules when it enters the working set. Until the pass
//! ends, the order of evictions may be off, and so may the bytes that count against a rule's quota.

use std::sync::Arc;
use std::time::Duration;

use super::block::blocks_of;
use super::disk::{FileId, FileLocation};
use super::entries::{ENTRIES_PER_WRITE, Entries};
use super::index::{Fingerprints, StoredEntry};
use super::ownership::{Ownership, Placement};
use super::policy::Eviction;
use super::rules::Rule;
use crate::catalog;
use crate::runtime::{Blocking, spawn_thread};
use crate::sync::{EventCount, Mutex};

#[derive(Default)]
struct Work {
    /// Trees to refile. The empty one is a pass over all rows.
    trees: Vec<String>,
    /// The working set has yet to follow them. A pass is asked for too, and comes after that.
    has_new_rules: bool,
    wants_sweep: bool,
    has_thread: bool,
    /// Changes of pins that have not yet reached every row.
    changes_of_pins: usize,
    /// These two wait for `retry`.
    refiling_failed: bool,
    sweep_failed: bool,
    /// The one that the rows follow, once the work is done.
    placement: Option<[u8; 32]>,
}

impl Work {
    fn add_pass(&mut self) {
        self.trees = vec![String::new()];
    }
}

pub struct Reconciler {
    entries: Arc<Entries>,
    ownership: Arc<Ownership>,
    eviction: Eviction,
    /// Files from this id on are this mount's, so no crash has left them behind.
    first_new_file: FileId,
    work: Mutex<Work>,
    ended: EventCount,
}

impl Reconciler {
    pub fn new(entries: Arc<Entries>, ownership: Arc<Ownership>, eviction: Eviction) -> Arc<Self> {
        let first_new_file = entries.disks.next_file_id();
        Arc::new(Self {
            entries,
            ownership,
            eviction,
            first_new_file,
            work: Mutex::default(),
            ended: EventCount::default(),
        })
    }

    /// Starts whatever the last mount has left to do. After a clean end with the same settings, that is nothing.
    pub fn start(self: &Arc<Self>, io: &Blocking, is_in_group: bool) {
        let last = self.entries.index.take_clean_end(io).filter(|last| last.settings == self.settings_fingerprint());
        let placement = last.and_then(|last| last.placement);
        self.request(|work| {
            work.wants_sweep = last.is_none();
            if last.is_none() || (placement.is_some() && !is_in_group) {
                work.add_pass();
            }
            work.placement = placement.filter(|_| is_in_group);
        });
    }

    pub fn set_placement(self: &Arc<Self>, placement: Arc<dyn Placement>) {
        let fingerprint = placement.fingerprint();
        self.ownership.set_placement(placement);
        self.request(|work| {
            if work.placement.replace(fingerprint) != Some(fingerprint) {
                work.add_pass();
            }
        });
    }

    pub fn set_rules(self: &Arc<Self>, rules: Vec<Rule>) {
        // They change under the lock, so that nobody finds new quotas while no pass is running.
        self.request(|work| {
            if self.entries.rules.replace(rules) {
                work.has_new_rules = true;
                work.add_pass();
            }
        });
    }

    /// Has the files of a disk that has failed forgotten.
    pub fn request_pass(self: &Arc<Self>) {
        self.request(Work::add_pass);
    }

    /// Starts again what has failed, as it does while the index takes no writes.
    pub fn retry(self: &Arc<Self>) {
        self.request(|work| {
            if std::mem::take(&mut work.refiling_failed) {
                work.add_pass();
            }
            work.wants_sweep |= std::mem::take(&mut work.sweep_failed);
        });
    }

    pub fn is_running(&self) -> bool {
        self.work.lock().has_thread
    }

    /// Returns when the work in the background has ended, or after `timeout`.
    pub fn wait(&self, io: &Blocking, timeout: Duration) {
        let seen = self.ended.get();
        if self.is_running() {
            self.ended.wait_past(io, seen, timeout);
        }
    }

    /// Runs `change`, which returns the trees whose pins it has changed, and then refiles those. Returns their number.
    pub fn change_pins<T: AsRef<[String]>>(
        &self,
        io: &Blocking,
        change: impl FnOnce() -> catalog::Result<T>,
    ) -> catalog::Result<usize> {
        self.work.lock().changes_of_pins += 1;
        let outcome = change().and_then(|trees| self.refile(io, trees.as_ref()).map(|()| trees.as_ref().len()));
        let mut work = self.work.lock();
        work.changes_of_pins -= 1;
        work.refiling_failed |= outcome.is_err();
        outcome
    }

    /// The same, for a caller that must not wait for the rows.
    pub fn change_pins_soon(
        self: &Arc<Self>,
        io: &Blocking,
        change: impl FnOnce() -> catalog::Result<Vec<String>>,
    ) -> catalog::Result<()> {
        let hand_over = || {
            let trees = change()?;
            self.request(|work| work.trees.extend(trees));
            Ok([])
        };
        self.change_pins(io, hand_over).map(drop)
    }

    /// What the rows follow. `None` if they may not.
    pub fn fingerprints(&self) -> Option<Fingerprints> {
        let work = self.work.lock();
        let is_done = !work.has_thread && work.changes_of_pins == 0 && !work.refiling_failed && !work.sweep_failed;
        is_done.then(|| Fingerprints { settings: self.settings_fingerprint(), placement: work.placement })
    }

    fn settings_fingerprint(&self) -> [u8; 32] {
        let Entries { index, rules, pins, .. } = &*self.entries;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&[self.eviction as u8, index.filer().folder_ids.len() as u8]);
        for folder_id in &index.filer().folder_ids {
            hasher.update(&folder_id.to_le_bytes());
        }
        for class in rules.classes() {
            let rule = rules.get(class);
            hasher.update(rules.tree_of(class).as_bytes()).update(&[
                0,
                rule.never_cache.into(),
                rule.max_age.is_some().into(),
            ]);
        }
        pins.add_to_hash(&mut hasher);
        hasher.finalize().into()
    }

    fn request(self: &Arc<Self>, change: impl FnOnce(&mut Work)) {
        let mut work = self.work.lock();
        change(&mut work);
        if work.has_thread || (work.trees.is_empty() && !work.wants_sweep) {
            return;
        }
        work.has_thread = true;
        drop(work);
        let reconciler = self.clone();
        spawn_thread(move |io| reconciler.run(io));
    }

    /// A pass is never cut short for a newer one, or a group that keeps changing would keep it from the last rows.
    fn run(&self, io: &Blocking) {
        fail::fail_point!("cache-reconcile");
        let warn = |error: &catalog::CatalogError| tracing::warn!(%error, "cannot check the cache's index");
        loop {
            let mut work = self.work.lock();
            if std::mem::take(&mut work.has_new_rules) {
                drop(work);
                self.entries.apply_rules(io);
                continue;
            }
            let trees = std::mem::take(&mut work.trees);
            if !trees.is_empty() {
                drop(work);
                let has_failed = self.refile(io, &trees).inspect_err(warn).is_err();
                self.work.lock().refiling_failed |= has_failed;
            } else if std::mem::take(&mut work.wants_sweep) {
                drop(work);
                let is_whole = self.sweep(io).inspect_err(warn).unwrap_or(false);
                self.work.lock().sweep_failed |= !is_whole;
            } else {
                work.has_thread = false;
                drop(work);
                return self.ended.raise();
            }
        }
    }

    /// Gives each file of the trees the row that it should have, or removes it if it may not stay.
    fn refile(&self, io: &Blocking, trees: &[String]) -> catalog::Result<()> {
        let Entries { index, disks, working_set, .. } = &*self.entries;
        let mut unsaved = Vec::new();
        for stored in trees.iter().flat_map(|tree| index.entries_within(io, tree)) {
            let stored = stored?;
            if working_set.peek(stored.key).is_none() && self.is_filed_right(&stored) {
                continue;
            }
            // Each guard goes at once, since it makes its file look busy to an eviction.
            let guard = self.entries.guard_blocking(io, stored.name());
            let file = guard.file();
            guard.remove_file_if(io, |account| account.disk.is_some_and(|disk| disks.get(disk).has_failed()));
            self.entries.apply_pins(file);
            self.ownership.apply_placement(io, file);
            if !unsaved.iter().any(|other| Arc::ptr_eq(other, file)) {
                unsaved.push(file.clone());
            }
            drop(guard);
            if unsaved.len() == ENTRIES_PER_WRITE {
                index.writer(io).save(&std::mem::take(&mut unsaved))?;
            }
        }
        index.writer(io).save(&unsaved)
    }

    /// False also if only its entry can tell, as for a file that lacks blocks.
    fn is_filed_right(&self, stored: &StoredEntry) -> bool {
        let Entries { index, disks, rules, pins, .. } = &*self.entries;
        let row = &stored.row;
        let class = rules.class_of(&stored.address);
        let has_disk = disks.with_folder(row.folder_id).is_some_and(|disk| !disks.get(disk).has_failed());
        if !has_disk || !row.is_complete() || rules.get(class).never_cache {
            return false;
        }
        let is_foreign = self.ownership.any_foreign(stored.name(), blocks_of(&(0..row.size)));
        let has_foreign_blocks = is_foreign.unwrap_or(row.filing.has_foreign_blocks);
        row.filing == index.filer().filing(class, &row.usage, pins.scope_of(&stored.address), has_foreign_blocks)
    }

    /// Removes the files that the index does not know. False if one had to be left.
    fn sweep(&self, io: &Blocking) -> catalog::Result<bool> {
        let disks = &self.entries.disks;
        let mut is_whole = true;
        for location in disks.indexes().flat_map(|disk| disks.files_on(io, disk)) {
            if location.id < self.first_new_file {
                is_whole &= self.remove_if_stray(io, location)?;
            }
        }
        Ok(is_whole)
    }

    /// False if there is no telling now.
    fn remove_if_stray(&self, io: &Blocking, location: FileLocation) -> catalog::Result<bool> {
        let Entries { index, disks, .. } = &*self.entries;
        let Some(owner) = index.file(io, location.id)? else {
            disks.remove(io, location);
            return Ok(true);
        };
        let folder_id = index.filer().folder_id(location.disk);
        if index.row(io, owner.name())?.is_some_and(|row| row.id == location.id && row.folder_id == folder_id) {
            return Ok(true);
        }
        // A move that was cut short leaves a copy with a known id on another disk. So does one that is under way, but
        // that has a guard.
        let Some(guard) = self.entries.only_guard(io, owner.name()) else { return Ok(false) };
        let is_stray = guard.file().state().location() != Some(location);
        if is_stray {
            disks.remove(io, location);
        }
        Ok(true)
    }
}
