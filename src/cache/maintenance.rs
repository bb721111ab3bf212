//! The cache's work by the clock: following the disks, ending what has expired, and saving the working set.

use std::sync::Arc;

use super::DiskSize;
use super::entries::Entries;
use super::evictor::Evictor;
use super::index::{Position, QueueId};
use super::pins::PinScope;
use super::reconciler::Reconciler;
use super::rules::Class;
use crate::catalog;
use crate::clock::Timestamp;
use crate::runtime::Blocking;

/// For each rule. The rest waits for the next call, so that the disks are not left unwatched.
const EXPIRIES_PER_CALL: usize = 10_000;
/// The epoch policy knows a dataset of up to this many times the files in the cache.
const HISTORY_ROWS_PER_FILE: u64 = 16;
const LEAST_HISTORY_ROWS: u64 = 4_000_000;
const HISTORY_SAMPLES_PER_CALL: usize = 100;

/// One thread calls it.
pub struct Maintenance {
    entries: Arc<Entries>,
    evictor: Arc<Evictor>,
    reconciler: Arc<Reconciler>,
}

impl Maintenance {
    pub(super) fn new(entries: Arc<Entries>, evictor: Arc<Evictor>, reconciler: Arc<Reconciler>) -> Self {
        Self { entries, evictor, reconciler }
    }

    /// Gives each disk its size, in the order of the disks. One with `None` keeps its limit.
    pub(super) fn set_limits(&self, io: &Blocking, sizes: &[Option<DiskSize>]) {
        for (disk, size) in self.entries.disks.indexes().zip(sizes) {
            let Some(size) = size else { continue };
            let before = self.entries.accounts().space(disk);
            let filesystem = io.run(|| self.entries.disks.get(disk).folder.space()).unwrap_or_default();
            let mut accounts = self.entries.accounts();
            let limit = match *size {
                DiskSize::Bytes(bytes) => bytes,
                DiskSize::PercentOfDisk(percent) => (filesystem.total_bytes as f64 * percent / 100.0) as u64,
                DiskSize::HalfOfFree => (filesystem.free_bytes + accounts.space(disk).used) / 2,
            };
            accounts.set_limit(disk, limit);
            accounts.fit_to_filesystem(disk, before, filesystem);
        }
    }

    /// Lowers each disk's capacity to what its filesystem can give, and evicts down to that and to the quotas.
    pub fn enforce_limits(&self, io: &Blocking) {
        for index in self.entries.disks.indexes() {
            let disk = self.entries.disks.get(index);
            let before = self.entries.accounts().space(index);
            let filesystem = io.run(|| disk.folder.space()).inspect_err(|error| disk.record_error(error));
            fail::fail_point!("disk-measured");
            let mut accounts = self.entries.accounts();
            accounts.fit_to_filesystem(index, before, filesystem.unwrap_or_default());
            if disk.has_failed() && accounts.close_disk(index) {
                drop(accounts);
                self.reconciler.request_pass();
            }
        }
        self.evictor.evict_excess(io);
    }

    pub fn promote_opened_files(&self, io: &Blocking) {
        self.evictor.promote_opened_files(io);
    }

    /// Ends the pins that have expired, and drops the files that are past their rule's maximum age.
    pub fn expire(&self, io: &Blocking, now: Timestamp) {
        let Entries { pins, rules, .. } = &*self.entries;
        let unpin = || pins.remove_where(io, |_, pin| pin.expires.is_some_and(|expiry| expiry <= now));
        if pins.any_expired(now)
            && let Err(error) = self.reconciler.change_pins_soon(io, unpin)
        {
            tracing::warn!(%error, "cannot remove expired pins");
        }
        for class in rules.classes() {
            if let Some(max_age) = rules.get(class).max_age
                && let Err(error) = self.drop_cached_before(io, class, now.minus(max_age))
            {
                tracing::warn!(%error, "cannot drop the files that are past their maximum age");
            }
        }
    }

    fn drop_cached_before(&self, io: &Blocking, class: Class, cutoff: Timestamp) -> catalog::Result<()> {
        let queue = QueueId::Expiry { rule: self.entries.rules.id_of(class) };
        let mut from = Position::FIRST;
        for _ in 0..EXPIRIES_PER_CALL {
            let page = self.entries.index.writer(io).queued(queue, from)?;
            let Some(row) = page.first().filter(|row| row.position.rank < (0, cutoff.0)) else { break };
            from = row.position.next();
            let Some(guard) = self.entries.guard_by_id(io, row.position.id)? else { continue };
            let account = guard.file().account();
            let is_due =
                account.class == class && account.pin == PinScope::Nothing && account.usage.admitted < cutoff.0;
            drop(account);
            if is_due {
                guard.invalidate();
            }
        }
        Ok(())
    }

    /// Keeps the working set and the history within their bounds.
    pub fn trim(&self, io: &Blocking) {
        let Entries { index, disks, working_set, .. } = &*self.entries;
        self.entries.unload_surplus(io);
        let files: u64 = disks.indexes().map(|disk| self.entries.accounts().space(disk).files).sum();
        let limit = LEAST_HISTORY_ROWS.max(files * HISTORY_ROWS_PER_FILE);
        for _ in 0..HISTORY_SAMPLES_PER_CALL {
            let mut writer = index.writer(io);
            if writer.history_rows() <= limit
                || writer.forget_some_history(|key| working_set.peek(key).is_some()).is_err()
            {
                break;
            }
        }
    }

    /// Writes down when files were last opened, so that the next mount evicts in the same order. If the index takes
    /// that, it is also worth trying again what it has refused before.
    pub fn save_usage(&self, io: &Blocking) {
        if self.entries.save_all(io).is_ok() {
            self.reconciler.retry();
        }
    }

    /// Takes no more files, and saves all there is. If the rows then account for every file on the disks, the next mount
    /// is told that it need not check them.
    pub(super) fn close(&self, io: &Blocking) {
        let Entries { index, disks, .. } = &*self.entries;
        let is_idle = self.entries.accounts().close();
        let is_saved = self.entries.save_all(io).is_ok();
        let totals = index.writer(io).totals();
        // A file is made only after its space has been reserved, so one that has no row yet shows in the difference.
        let is_accounted_for = |disk| {
            let on_disk = totals.iter().filter(|(of, _)| of.folder_id == index.filer().folder_id(disk));
            let saved_bytes: u64 = on_disk.map(|(_, totals)| totals.bytes).sum();
            saved_bytes == self.entries.accounts().space(disk).used && !disks.get(disk).may_have_strays()
        };
        if is_idle
            && is_saved
            && disks.indexes().all(is_accounted_for)
            && let Some(fingerprints) = self.reconciler.fingerprints()
        {
            index.record_clean_end(io, fingerprints);
        }
    }
}
