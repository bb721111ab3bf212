//! The inodes that the kernel knows.
//!
//! A shard's lock is taken before an inode's, and never together with another shard's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use hashlink::LinkedHashMap;

use super::info::{DirEntry, FileInfo, InodeId, Kind};
use super::inode::{Inode, LookupStart, RenameCount};
use super::inode_record::record_of;
use super::kernel::KernelCache;
use super::remote::is_placeholder_version;
use super::source::Source;
use crate::clock::Timestamp;
use crate::handover::{Handover, Record, StepId};
use crate::sync::{SHARDS, Sharded};

/// Once a shard is over its limit, this many new inodes in it make one request to the kernel.
const NEW_INODES_PER_REQUEST: usize = 16;
/// It names more than that, so the shard gets back to its limit even if some are in use.
const INODES_PER_REQUEST: usize = 2 * NEW_INODES_PER_REQUEST;

/// By then, a `forget` that the kernel had queued has been served.
const FORGETS_ARRIVE_WITHIN: Duration = Duration::from_secs(1);
const INODES_PER_QUESTION: usize = 1000;

struct Known {
    inode: Arc<Inode>,
    /// How many lookups the kernel has yet to forget. It is never zero.
    lookups: u64,
    /// It has the inode's state and `lookups`, for the next daemon.
    record: Record,
    /// All of its lookups were counted by an earlier daemon.
    is_inherited: bool,
}

impl Known {
    fn new(inode: Arc<Inode>) -> Self {
        Self { inode, lookups: 1, record: Record::default(), is_inherited: false }
    }

    fn set_lookups(&mut self, lookups: u64) {
        self.lookups = lookups;
        self.record.set_counter(lookups);
    }
}

#[derive(Default)]
struct Shard {
    /// The one that was used longest ago comes first.
    known: LinkedHashMap<InodeId, Known>,
    new_over_limit: usize,
    /// That of the latest record of any of its inodes.
    revision: u64,
}

impl Shard {
    /// Writes an inode's record, and returns the one that it replaces.
    fn save(&mut self, id: InodeId, handover: &Handover, step: Option<StepId>) -> Option<Record> {
        let known = self.known.get_mut(&id).filter(|_| handover.keeps_records())?;
        self.revision += 1;
        let kept = record_of(&known.inode, &known.inode.state(), self.revision);
        // The state has what an earlier step changed, so it must not count without that step.
        let step = step.or(known.record.step());
        Some(std::mem::replace(&mut known.record, handover.keep_in_step(id.0, &kept, known.lookups, step)))
    }

    /// After an inode has been added: those that the kernel should now be asked to forget.
    fn surplus(&mut self, limit: usize) -> Vec<Arc<Inode>> {
        self.new_over_limit += usize::from(self.known.len() > limit);
        if self.new_over_limit < NEW_INODES_PER_REQUEST {
            return Vec::new();
        }
        self.new_over_limit = 0;
        let oldest: Vec<InodeId> = self.known.keys().take(INODES_PER_REQUEST).copied().collect();
        let mut unused = Vec::new();
        for id in oldest {
            // Any other reference is that of a handle, a pending write, or a name in the folder.
            let known = self.known.to_back(&id).filter(|known| Arc::strong_count(&known.inode) == 1);
            unused.extend(known.map(|known| known.inode.clone()));
        }
        unused
    }
}

/// The inodes that the kernel knows on one mount, and the only writer of an inode's parent and name.
///
/// An inode has the name of its latest rename, or of a lookup that began after that. The root is always there.
///
/// The kernel keeps an inode for as long as it has memory, which is not the daemon's to spend. So past a limit it is
/// asked to forget the ones that were used longest ago.
pub struct InodeTable {
    shards: Sharded<Shard>,
    shard_limit: usize,
    kernel: Arc<KernelCache>,
    handover: Arc<Handover>,
    renames: AtomicU64,
}

impl InodeTable {
    /// `whole_mount` is the source that has no folder of its own, if there is one.
    pub fn new(
        whole_mount: Option<Arc<Source>>,
        limit: usize,
        kernel: Arc<KernelCache>,
        handover: Arc<Handover>,
    ) -> Self {
        let root = Known::new(Inode::new(whole_mount, FileInfo::plain_folder(InodeId::ROOT)));
        let shards = Sharded::<Shard>::default();
        shards.lock(InodeId::ROOT.0).known.insert(InodeId::ROOT, root);
        Self { shards, shard_limit: limit / SHARDS, kernel, handover, renames: AtomicU64::new(0) }
    }

    /// For an inode that the kernel got from an earlier daemon.
    pub(super) fn adopt(&self, inode: Arc<Inode>, revision: u64, record: Record) {
        let id = inode.id;
        let mut shard = self.shards.lock(id.0);
        shard.revision = shard.revision.max(revision);
        match record.counter() {
            0 => inode.retire(record),
            lookups => drop(shard.known.insert(id, Known { inode, lookups, record, is_inherited: true })),
        }
    }

    /// Tells the next daemon of a change to an inode's state that does not concern the journal.
    pub fn save(&self, id: InodeId) {
        self.shards.lock(id.0).save(id, &self.handover, None);
    }

    /// The same for a change by a step of write-back. What it returns must be kept until the journal has that step.
    pub fn save_in_step(&self, id: InodeId, step: StepId) -> Option<Record> {
        self.shards.lock(id.0).save(id, &self.handover, Some(step))
    }

    /// This counts as a use of it.
    pub fn get(&self, id: InodeId) -> Option<Arc<Inode>> {
        self.shards.lock(id.0).known.to_back(&id).map(|known| known.inode.clone())
    }

    /// Call this before looking a name up, and give the result to `remember`.
    pub fn start_lookup(&self) -> LookupStart {
        LookupStart { renames: self.rename_count(), at: Timestamp::now() }
    }

    fn rename_count(&self) -> RenameCount {
        RenameCount(self.renames.load(SeqCst))
    }

    /// Counts one lookup by the kernel. An inode that is known already wins, since it may be newer than any record.
    ///
    /// `None`, with nothing counted, if the inode would have to be made from a record that a rename may have outdated.
    /// A placeholder is not made from a record.
    pub fn remember(&self, parent: &Arc<Inode>, entry: &DirEntry, began: LookupStart) -> Option<Arc<Inode>> {
        let id = entry.info.inode;
        let mut shard = self.shards.lock(id.0);
        let is_new = shard.known.to_back(&id).is_none();
        if is_new {
            let inode = match &entry.local {
                Some(inode) => inode.clone(),
                None if self.rename_count() != began.renames && !is_placeholder_version(&entry.info.version) => {
                    return None;
                }
                None => Inode::new(parent.source.clone(), entry.info.clone()),
            };
            shard.known.insert(id, Known { lookups: 0, ..Known::new(inode) });
        }
        let known = shard.known.get_mut(&id)?;
        known.set_lookups(known.lookups + 1);
        known.is_inherited = false;
        let inode = known.inode.clone();
        let mut has_changed = is_new;
        if parent.source.is_some() {
            let mut state = inode.state();
            // It may have no name yet, be older than its parent's inode, or have moved with a folder.
            if state.renamed_at <= began.renames {
                has_changed |= inode.set_link(&mut state, parent, &entry.name);
            }
            if entry.local.is_none() || state.attributes.is_none() {
                has_changed |= state.catch_up(&entry.info, began.at);
            }
        }
        if has_changed {
            shard.save(id, &self.handover, None);
        }
        let surplus = if is_new { shard.surplus(self.shard_limit) } else { Vec::new() };
        drop(shard);
        if !surplus.is_empty() {
            self.kernel.ask_to_forget(surplus);
        }
        Some(inode)
    }

    /// Gives `inode` its new name. Call this once lookups find it there, and no longer under the old one. `below` are
    /// the inodes that move with a folder.
    pub fn rename(&self, inode: &Inode, parent: &Arc<Inode>, name: &str, below: &[Arc<Inode>]) {
        debug_assert!(parent.kind == Kind::Folder && parent.id != inode.id);
        let mut state = inode.state();
        state.renamed_at = RenameCount(self.renames.fetch_add(1, SeqCst) + 1);
        inode.set_link(&mut state, parent, name);
        state.changed = Timestamp::now();
        drop(state);
        for inode in below {
            // A lookup may have made a twin from the record since the rename began. Only this one knows where its bytes
            // are.
            let Some(twin) = self.get(inode.id).filter(|known| !Arc::ptr_eq(known, inode)) else { continue };
            if let Some(link) = twin.link() {
                inode.set_link(&mut inode.state(), &link.parent, &link.name);
            }
            if let Some(known) = self.shards.lock(inode.id.0).known.get_mut(&inode.id) {
                known.inode = inode.clone();
            }
        }
    }

    pub fn forget(&self, id: InodeId, lookups: u64) {
        let mut shard = self.shards.lock(id.0);
        let Some(known) = shard.known.get_mut(&id).filter(|_| id != InodeId::ROOT) else { return };
        if known.lookups > lookups {
            return known.set_lookups(known.lookups - lookups);
        }
        let forgotten = shard.known.remove(&id);
        // Dropping it may remove a staged file.
        drop(shard);
        if let Some(Known { inode, record, .. }) = forgotten {
            inode.retire(record);
        }
    }

    /// A daemon that dies loses the `forget` that it has just read, and may have counted a lookup that the kernel never
    /// got. Such an inode would stay for ever, so this asks the kernel about each inherited one.
    pub async fn drop_forgotten(&self) {
        let mut inherited = Vec::new();
        for shard in self.shards.each() {
            inherited.extend(shard.known.iter().filter(|(_, known)| known.is_inherited).map(|(id, _)| *id));
        }
        let mut forgotten = Vec::new();
        for ids in inherited.chunks(INODES_PER_QUESTION) {
            forgotten.extend(self.kernel.unknown_among(ids.to_vec()).await);
        }
        // A late `forget` would otherwise be taken off the lookups of the inode's next life.
        tokio::time::sleep(FORGETS_ARRIVE_WITHIN).await;
        for id in forgotten {
            let mut shard = self.shards.lock(id.0);
            // One that is in use may be about to be handed out by a request that was sent again.
            let is_unused = |known: &Known| known.is_inherited && Arc::strong_count(&known.inode) == 1;
            let removed = if shard.known.get(&id).is_some_and(is_unused) { shard.known.remove(&id) } else { None };
            drop(shard);
            drop(removed);
        }
    }

    /// Forgets the inodes of a source that has stopped. The kernel then gets ESTALE for them.
    pub fn forget_source(&self, source: &Arc<Source>) {
        let is_of_source = |inode: &Inode| inode.source.as_ref().is_some_and(|its| Arc::ptr_eq(its, source));
        for mut shard in self.shards.each() {
            shard.known.retain(|id, known| *id == InodeId::ROOT || !is_of_source(&known.inode));
        }
    }

    pub fn count(&self) -> usize {
        self.shards.each().map(|shard| shard.known.len()).sum()
    }
}
