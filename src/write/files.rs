//! A written file's life on this node: staging, opening, closing and fsync.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::task::block_in_place;

use super::change::{Fingerprint, Published, Standing, Trouble};
use super::queue::Queue;
use super::{Durability, Lane, Result, SETTLE, WriteError, Writer};
use crate::cache::{Admission, Digest, StagedFile, Stamp, blocks_of};
use crate::namespace::{Content, Node};
use crate::read::{Errand, OpenFile, Pattern, Priority};
use crate::store::{Attributes, Expect, Object};

/// Below this, writes go through the daemon, which then knows exactly which of them failed.
const PASSTHROUGH_NEEDS_FREE_BYTES: u64 = 256 << 20;

/// One open handle that can write. Give it back with `Writer::close`.
pub struct WriteHandle {
    pub file: File,
    pub staged: Arc<StagedFile>,
    is_log: bool,
    lane: Arc<Lane>,
    /// The file as it was at the latest `close`, of a duplicate or not.
    closed_at: parking_lot::Mutex<Option<Stamp>>,
}

impl WriteHandle {
    pub fn is_unchanged_since_close(&self) -> bool {
        self.closed_at.lock().is_some_and(|closed| stamp_of(&self.staged).is_ok_and(|now| now == closed))
    }
}

pub fn stamp_of(file: &StagedFile) -> io::Result<Stamp> {
    Ok(Stamp::from(&file.metadata()?))
}

impl Writer {
    pub fn has_room_for_passthrough(&self) -> bool {
        self.journal.free_bytes() >= PASSTHROUGH_NEEDS_FREE_BYTES
    }

    /// Runs a write to the staging disk, again if clean data had to make room first.
    pub fn with_room<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        block_in_place(|| {
            write().or_else(|error| {
                if error.kind() != io::ErrorKind::StorageFull {
                    return Err(error);
                }
                self.cache.keep_floor();
                write()
            })
        })
    }

    /// Gives a node that is in the store a staged file: with its bytes if `from` is given, and
    /// empty otherwise. The cached file itself is taken if it can be.
    pub async fn stage(&self, node: &Arc<Node>, object: Object, from: Option<&OpenFile>) -> Result<()> {
        if self.cache.pins.is_exported(&object.address()) {
            return Err(WriteError::Exported);
        }
        let (lane, staged) = (self.lane(node)?, self.journal.new_staged());
        let filled = match from {
            Some(from) => self.fill_staged(&staged, from).await.map(Some),
            None => self.with_room(|| self.journal.create(&staged)).map(|_| None).map_err(WriteError::from),
        };
        let digests = filled.inspect_err(|_| staged.detach())?;
        let entry = node.entry();
        let modified = entry.attributes.and_then(|attributes| attributes.mtime).unwrap_or(entry.modified);
        if digests.is_some() {
            staged.open(false)?.set_modified(modified.into())?;
        }
        let stamp = stamp_of(&staged)?;
        let _paths_are_stable = self.folder_renames.read().await;
        self.edit(&lane, |queue| {
            let Some(place) = node.place().filter(|_| !node.state().unlinked) else {
                node.state().content = Content::Staged(staged.clone());
                return staged.detach();
            };
            let (key, mut item) = (place.key(node.kind), self.item(&lane, &place.path));
            // A copy that has finished meanwhile may have changed the version.
            let base = Expect::Version(node.object().unwrap_or(object).version);
            item.owed_since = queue.order.get(&key).and_then(|old| old.owed_since);
            node.state().content = Content::Staged(staged.clone());
            let was_settled = queue.set(&key, Some(node.clone()), base, item).is_none();
            self.namespace.set_local(&place, Some(node.clone()));
            let is_scratch = self.is_scratch(&lane, &key);
            if let Some(change) = queue.edit(&key) {
                // Open from the start, so that a crash right here publishes nothing.
                (change.is_scratch, change.writing.is_open) = (is_scratch, true);
                change.writing.whole_at = digests.as_ref().map(|_| stamp);
                change.published = digests.filter(|_| was_settled).map(|digests| Published {
                    size: stamp.size,
                    fingerprint: Fingerprint::of(&digests),
                    attributes: Attributes { mtime: Some(modified), ..entry.attributes.unwrap_or_default() },
                });
            }
        });
        Ok(())
    }

    async fn fill_staged(&self, staged: &StagedFile, from: &OpenFile) -> Result<Vec<Digest>> {
        let (source, size) = (&from.file, from.file.object.version.size);
        let fits = size <= self.cache.unpinned_capacity();
        if fits
            && self.reader.cache_whole(source, &Errand::new(Priority::ReadAhead, Admission::Required)).await?
            && let Some(digests) = source.hold.digests()
            && self.cache.surrender(&source.hold, 1, &staged.path(), self.journal.folder.device)
        {
            return Ok(digests);
        }
        let (file, pattern, mut digests) =
            (self.with_room(|| self.journal.create(staged))?, Pattern::default(), Vec::new());
        for index in blocks_of(&(0..size)) {
            let bytes = from.read(index.bytes_in(size), &pattern).await?.concat();
            self.with_room(|| file.write_all_at(&bytes, index.start()))?;
            digests.push(Digest::of(&bytes, index, size));
        }
        Ok(digests)
    }

    /// `None` if the node is not staged, or no longer.
    pub fn open(&self, node: &Node, appends: bool, truncates: bool) -> Result<Option<WriteHandle>> {
        let lane = self.lane(node)?;
        let is_log = appends || node.place().is_some_and(|place| self.settings.logs.matches(&place.in_mount()));
        let opened = self.edit(&lane, |queue| {
            let staged = node.staged()?;
            staged.writers.fetch_add(1, SeqCst);
            let only_logs = staged.rewriters.fetch_add((!is_log).into(), SeqCst) == 0 && is_log;
            let Some(key) = queue.key_of(staged.id) else { return Some((staged, false)) };
            // An empty new file, as `touch` and `mkstemp` leave it, is nothing to wait for.
            if queue.get(&key).is_some_and(|it| {
                it.base == Expect::Nothing && !it.writing.is_open && it.writing.whole_at.is_some_and(|at| at.size == 0)
            }) {
                queue.forgive(&key);
            }
            let change = queue.edit(&key)?;
            let writing = &mut change.writing;
            (writing.is_log, writing.closing_at) = (only_logs, None);
            let unseals = writing.is_sealed && !writing.is_open && !appends;
            (writing.is_open, change.generation) = (true, change.generation + 1);
            // Writing a file anew is one way to resolve it, and so is repairing it after a crash.
            let is_repair = truncates || writing.was_fsynced;
            change.trouble.take_if(|trouble| trouble.standing == Standing::Interrupted && is_repair);
            if truncates {
                (writing.was_fsynced, writing.is_sealed, change.is_forced) = (false, false, false);
                change.running.iter().for_each(|cancelled| cancelled.store(true, SeqCst));
            }
            if is_log {
                queue.schedule(&key, self.settings.log_interval);
            }
            Some((staged, unseals))
        });
        let Some((staged, unseals)) = opened else { return Ok(None) };
        let open = || {
            if unseals {
                // Or a power cut could leave a record that calls a half-rewritten file whole.
                self.save_durably(&lane)?;
            }
            let file = staged.open(true)?;
            // After a truncation to zero, even of an empty file, ext4 starts writing it out at close.
            if truncates && file.metadata()?.len() > 0 {
                file.set_len(0)?;
            }
            Ok(file)
        };
        match open() {
            Ok(file) => Ok(Some(WriteHandle { file, staged, is_log, lane, closed_at: Default::default() })),
            Err(error) => {
                self.note_closed(&lane, &staged, is_log, false);
                Err(error)
            }
        }
    }

    /// Keeps a file that lacks something its writer sent from replacing a good object.
    pub fn note_failed_write(&self, handle: &WriteHandle, error: &io::Error) {
        self.edit(&handle.lane, |queue| hold(queue, &handle.staged, format!("a write to it failed: {error}")));
    }

    /// Comes with every `close`, while the last one is reported only later. Its place in the
    /// order is taken now, and given up if the file turns out to stay open.
    pub async fn flush(&self, node: &Node, handle: &WriteHandle, is_by_opener: bool) -> Result<()> {
        let stamp = stamp_of(&handle.staged)?;
        let is_premature = self.edit(&handle.lane, |queue| {
            let key = queue.key_of(handle.staged.id)?;
            let is_owed = queue.order.get(&key)?.owed_since.is_some();
            let change = queue.edit(&key).filter(|change| !change.is_scratch)?;
            if !is_owed || change.flushed.is_some() {
                change.flushed = Some(Instant::now());
            }
            // A shell closes a duplicate before anything is written. That must not empty the object.
            let (is_premature, is_log) = (change.base != Expect::Nothing && stamp.size == 0, change.writing.is_log);
            let is_last = is_by_opener && !is_premature && handle.staged.writers.load(SeqCst) == 1;
            change.writing.closing_at = is_last.then_some(stamp);
            *handle.closed_at.lock() = (!is_premature).then_some(stamp);
            queue.close(&key);
            queue.schedule(&key, if is_log { self.settings.log_interval } else { SETTLE });
            Some(is_premature)
        });
        match is_premature {
            Some(false) if self.settings.close == Durability::Store => self.make_durable(node, Durability::Store).await,
            _ => Ok(()),
        }
    }

    pub fn close(&self, WriteHandle { file, staged, is_log, lane, .. }: WriteHandle, was_passthrough: bool) {
        drop(file);
        // The daemon does not see passthrough writes fail, and a full disk is the likely cause.
        self.note_closed(&lane, &staged, is_log, was_passthrough && self.journal.is_full());
    }

    fn note_closed(&self, lane: &Lane, staged: &StagedFile, was_log: bool, disk_is_full: bool) {
        self.edit(lane, |queue| {
            let was_last = staged.writers.fetch_sub(1, SeqCst) == 1;
            let only_logs = staged.rewriters.fetch_sub((!was_log).into(), SeqCst) == u32::from(!was_log);
            let key = queue.key_of(staged.id)?;
            if only_logs && !was_last {
                queue.edit(&key)?.writing.is_log = true;
                queue.schedule(&key, self.settings.log_interval);
            }
            let stamp = stamp_of(staged).ok();
            if disk_is_full && stamp != queue.get(&key)?.writing.whole_at {
                hold(queue, staged, "the staging disk was full when it was closed".into());
            }
            let change = queue.edit(&key).filter(|_| was_last)?;
            let writing = &mut change.writing;
            writing.is_sealed &= stamp == writing.whole_at;
            (writing.is_open, writing.whole_at, change.flushed, change.is_forced) = (false, stamp, None, false);
            let delay = if writing.is_log { self.settings.log_interval } else { SETTLE };
            if !change.is_scratch {
                queue.close(&key);
                queue.schedule(&key, delay);
            }
            queue.unsealed.insert(key);
            Some(())
        });
        super::crash_point("closed");
    }

    /// The kernel has stopped using a staged file for passthrough, so it may now become clean.
    pub fn note_unused(&self, node: &Node, staged: &StagedFile) {
        staged.passthrough_users.fetch_sub(1, SeqCst);
        if let Ok(lane) = self.lane(node) {
            self.edit(&lane, |queue| {
                let key = queue.key_of(staged.id).filter(|key| queue.get(key).is_some_and(|it| it.due.is_none()))?;
                queue.schedule(&key, SETTLE);
                Some(())
            });
        }
    }

    pub async fn fsync(&self, node: &Node) -> Result<()> {
        self.fsynced.insert(node.id, ());
        self.make_durable(node, self.settings.fsync).await
    }

    /// The local copy is sealed in either mode: after a crash, it is what the mount would show.
    pub(super) async fn make_durable(&self, node: &Node, durability: Durability) -> Result<()> {
        let Ok(lane) = self.lane(node) else { return Ok(()) };
        if let Some(staged) = node.staged() {
            let stamp = stamp_of(&staged)?;
            let synced = block_in_place(|| self.journal.sync_files([&*staged]));
            super::crash_point("file-synced");
            self.edit(&lane, |queue| {
                if let Err(error) = &synced {
                    return hold(queue, &staged, format!("syncing it failed: {error}"));
                }
                let key = queue.key_of(staged.id)?;
                let change = queue.edit(&key).filter(|change| {
                    change.writing.whole_at != Some(stamp) || !change.writing.is_sealed || change.writing.is_open
                })?;
                (change.writing.whole_at, change.writing.is_sealed, change.writing.was_fsynced) =
                    (Some(stamp), true, true);
                // With nobody waiting, it goes only as it was synced: the next write may be half of something.
                (change.is_forced, change.flushed) = (change.writing.is_open && durability == Durability::Store, None);
                if !change.is_scratch {
                    queue.close(&key);
                    queue.schedule(&key, if durability == Durability::Store { Duration::ZERO } else { SETTLE });
                }
                Some(())
            });
            synced?;
        }
        self.save_durably(&lane)?;
        super::crash_point("sealed");
        match durability {
            Durability::Local => Ok(()),
            Durability::Store => self.wait_for_node(&lane, node).await,
        }
    }

    /// Puts closed files on the disk, so that they survive a power cut while they wait their turn.
    pub(super) fn seal_closed(&self, lane: &Lane) {
        fail::fail_point!("seal", |_| ());
        let closed = |queue: &Queue, key: &str| {
            let change = queue.get(key).filter(|change| !change.writing.is_open && !change.writing.is_sealed)?;
            Some((change.staged()?, change.generation))
        };
        let keys = std::mem::take(&mut lane.queue.lock().unsealed);
        for key in keys {
            let Some((staged, generation)) = closed(&lane.queue.lock(), &key) else { continue };
            let is_mapped = staged.may_change();
            let stamp = stamp_of(&staged).ok().filter(|_| !is_mapped && self.journal.sync_files([&*staged]).is_ok());
            self.edit(lane, |queue| {
                if is_mapped {
                    queue.unsealed.insert(key.clone());
                }
                if stamp.is_some()
                    && closed(queue, &key).is_some_and(|(_, now)| now == generation)
                    && let Some(change) = queue.edit(&key)
                {
                    (change.writing.whole_at, change.writing.is_sealed) = (stamp, true);
                }
            });
        }
        let _ = self.save_durably(lane);
    }
}

fn hold(queue: &mut Queue, staged: &StagedFile, reason: String) -> Option<()> {
    let key = queue.key_of(staged.id)?;
    let change = queue.edit(&key).filter(|change| !change.is_held())?;
    tracing::warn!(key, "not uploading this: {reason}");
    change.trouble = Some(Trouble { standing: Standing::Interrupted, reason });
    change.running.iter().for_each(|cancelled| cancelled.store(true, SeqCst));
    Some(())
}
