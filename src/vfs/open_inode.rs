//! What all handles of one inode share.
//!
//! Locks are taken in this order: `opening_for_write`, the open inode's state, the inode's own.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::mem::discriminant;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;

use super::{Result, VfsError};
use crate::backing::{BackingFile, Registrar};
use crate::cache::read_range;
use crate::namespace::{Inode, InodeContent, InodeId};
use crate::read::{OpenObject, OpenPurpose, ReadError, ReadPattern};
use crate::runtime::{Blocking, Pool, in_destructor, without_waiting};
use crate::staging::{StagedFile, StagedId};
use crate::store::Object;
use crate::sync::{Mutex, Sharded};
use crate::volume::Volume;

/// How an open inode's data travels. The kernel fails an open that mixes passthrough with the daemon's path on one
/// inode, or that names a second backing file. So the first open decides for all, until the last is closed.
#[derive(Clone, Default)]
enum DataPath {
    #[default]
    Undecided,
    Daemon,
    Passthrough(Arc<BackingFile>),
}

/// The inode is tied to a backing file other than its staged one.
pub struct WrongBacking;

/// Which files an open may give to the kernel, if it is the inode's first.
#[derive(Clone, Copy)]
pub struct PassthroughRules<'a> {
    pub registrar: &'a dyn Registrar,
    pub allows_cached: bool,
    pub allows_staged: bool,
}

/// The backing file for passthrough, or `None` for the daemon's path.
type DataPathChoice = std::result::Result<Option<Arc<BackingFile>>, WrongBacking>;

#[derive(Clone)]
struct StagedReader {
    id: StagedId,
    file: Arc<File>,
}

#[derive(Default)]
struct OpenState {
    data_path: DataPath,
    /// The object that was last read through this inode.
    object: Option<Arc<OpenObject>>,
    /// The staged file that was last read through this inode.
    staged_reader: Option<StagedReader>,
    /// The staged file that counts this inode among its `passthrough_users`.
    backing_staged: Option<Arc<StagedFile>>,
}

/// An inode for as long as it has a handle.
///
/// The kernel allows it one data path, so once that is decided it stays until the last handle has gone. A staged file
/// that backs passthrough counts this inode once among its users, and write-back leaves it in place meanwhile.
pub struct OpenInode {
    pub inode: Arc<Inode>,
    pub volume: Arc<Volume>,
    /// Held from the start of an open for writing until its data path is decided.
    pub opening_for_write: tokio::sync::Mutex<()>,
    state: Mutex<OpenState>,
}

fn is_same_object(one: &Object, other: &Object) -> bool {
    one.key == other.key && one.version == other.version
}

/// A file that has been staged since the kernel got `backing` may be another file.
async fn has_the_bytes(backing: &BackingFile, staged: Option<&StagedFile>) -> bool {
    let Some(staged) = staged else { return true };
    let metadata = Pool::Staging.run(|io| staged.metadata(io)).await;
    metadata.is_ok_and(|metadata| backing.is_same_file(&metadata))
}

impl OpenInode {
    /// The object that was last read through this inode.
    pub fn last_object(&self) -> Option<Arc<OpenObject>> {
        self.state.lock().object.clone()
    }

    /// Opens the object that has the inode's bytes. That is another one after a rename or an upload.
    pub async fn open_object(&self, object: Object, purpose: OpenPurpose) -> Arc<OpenObject> {
        if let Some(open) = self.last_object().filter(|open| is_same_object(&open.file.object, &object)) {
            return open;
        }
        let opened = Arc::new(self.volume.reader.open(object, purpose).await);
        let mut state = self.state.lock();
        let current = match &state.object {
            // Another handle has been quicker.
            Some(other) if is_same_object(&other.file.object, &opened.file.object) => other.clone(),
            _ => opened.clone(),
        };
        let earlier = state.object.replace(current.clone());
        drop(state);
        drop(earlier);
        current
    }

    /// Less than `range` comes back only at the end of the file.
    pub async fn read(&self, range: Range<u64>, pattern: &ReadPattern) -> Result<Vec<Bytes>> {
        loop {
            if let Some(staged) = self.inode.staged() {
                return Ok(vec![Pool::Staging.run(|io| self.read_staged(io, &staged, range)).await?]);
            }
            let Some(object) = self.inode.object() else { continue };
            let open = self.open_object(object, OpenPurpose::Other).await;
            match open.read(range.clone(), pattern).await {
                Ok(pieces) => return Ok(pieces),
                Err(error) => self.recover(&open.file.object, error).await?,
            }
        }
    }

    fn read_staged(&self, io: &Blocking, staged: &StagedFile, range: Range<u64>) -> std::io::Result<Bytes> {
        let known = self.state.lock().staged_reader.clone();
        let file = match known {
            Some(StagedReader { id, file }) if id == staged.id => file,
            _ => {
                let file = Arc::new(staged.open(io, false)?);
                self.state.lock().staged_reader = Some(StagedReader { id: staged.id, file: file.clone() });
                file
            }
        };
        read_range(io, &file, range)
    }

    /// After a failed read of `object`. It returns `Ok` if the inode's bytes have only moved, by a local rename or
    /// upload, so that the read can be tried again. If somebody else has replaced the object, the name is looked up
    /// afresh, and this inode is stale for good.
    pub async fn recover(&self, object: &Object, error: ReadError) -> Result<()> {
        if !error.is_replaced() {
            return Err(error.into());
        }
        let has_moved = || self.inode.object().is_none_or(|current| !is_same_object(&current, object));
        if let Ok(writer) = self.volume.writer()
            && !has_moved()
        {
            let _ = writer.files.wait_for_copy(&self.inode).await;
        }
        if has_moved() {
            return Ok(());
        }
        let resolver = &self.volume.namespace.resolver;
        if let Some(path) = self.inode.path()
            && resolver.peek(&path).await.is_some_and(|entry| entry.info.inode == self.inode.id)
        {
            let _ = resolver.recheck(&path).await;
        }
        Err(VfsError::Stale)
    }

    pub fn backing(&self) -> Option<Arc<BackingFile>> {
        match &self.state.lock().data_path {
            DataPath::Passthrough(backing) => Some(backing.clone()),
            DataPath::Undecided | DataPath::Daemon => None,
        }
    }

    /// The kernel holds it to what an earlier daemon has chosen.
    pub fn inherit_data_path(&self, io: &Blocking, backing: Option<Arc<BackingFile>>) {
        let staged = self.inode.staged();
        let is_backing = |staged: &StagedFile, backing: &BackingFile| {
            staged.metadata(io).is_ok_and(|metadata| backing.is_same_file(&metadata))
        };
        match (&staged, backing) {
            // That daemon was about to move the staged file to a new inode, which the open that is sent again does.
            (Some(staged), Some(backing)) if !is_backing(staged, &backing) => {
                self.state.lock().data_path = DataPath::Passthrough(backing);
            }
            (_, backing) => {
                self.decide(&DataPath::Undecided, staged.map(|staged| staged.id), &Ok(backing));
            }
        }
    }

    /// Chooses for one more open. The first open decides for all.
    pub async fn choose_data_path(&self, rules: PassthroughRules<'_>) -> DataPathChoice {
        loop {
            let staged = self.inode.staged();
            let earlier = self.state.lock().data_path.clone();
            let backing = match &earlier {
                DataPath::Undecided => Ok(self.register(staged.as_deref(), rules).await),
                DataPath::Daemon => Ok(None),
                DataPath::Passthrough(backing) if has_the_bytes(backing, staged.as_deref()).await => {
                    Ok(Some(backing.clone()))
                }
                DataPath::Passthrough(_) => Err(WrongBacking),
            };
            if self.decide(&earlier, staged.map(|staged| staged.id), &backing) {
                return backing;
            }
        }
    }

    async fn register(&self, staged: Option<&StagedFile>, rules: PassthroughRules<'_>) -> Option<Arc<BackingFile>> {
        match staged {
            Some(staged) if rules.allows_staged => {
                Pool::Staging.run(|io| BackingFile::register(staged.open(io, false), rules.registrar)).await
            }
            None if rules.allows_cached => {
                let open = self.last_object().filter(|open| open.file.entry.missing_blocks() == 0)?;
                open.file.authorize().await.ok()?;
                let entry = &open.file.entry;
                let register = |io: &Blocking| entry.backing_file(io, rules.registrar);
                // Every cold open comes here just after its file has been written.
                if entry.is_open() { without_waiting(register) } else { Pool::Cache.run(register).await }
            }
            _ => None,
        }
    }

    /// Records a choice that was made with no lock held, when the inode had the data path `earlier` and the staged file
    /// `chosen_for`. It returns false, and records nothing, if either has changed since.
    fn decide(&self, earlier: &DataPath, chosen_for: Option<StagedId>, choice: &DataPathChoice) -> bool {
        let mut state = self.state.lock();
        // Write-back replaces a staged file under this lock, and only if nobody has taken it for passthrough.
        let inode_state = self.inode.state();
        let staged = match &inode_state.content {
            InodeContent::Staged(file) => Some(file),
            InodeContent::Clean(_) | InodeContent::Elsewhere(_) => None,
        };
        if staged.map(|staged| staged.id) != chosen_for || discriminant(earlier) != discriminant(&state.data_path) {
            return false;
        }
        let Ok(backing) = choice else { return true };
        if let Some(staged) = staged.filter(|_| backing.is_some() && state.backing_staged.is_none()) {
            staged.passthrough_users.fetch_add(1, SeqCst);
            state.backing_staged = Some(staged.clone());
        }
        state.data_path = backing.clone().map_or(DataPath::Daemon, DataPath::Passthrough);
        true
    }

    /// Its last handle has gone.
    fn close(&self) {
        let mut state = std::mem::take(&mut *self.state.lock());
        let backing_staged = state.backing_staged.take();
        drop(state);
        if let (Some(staged), Ok(writer)) = (backing_staged, self.volume.writer()) {
            in_destructor(|io| writer.files.record_unused(io, &staged));
        }
    }
}

struct Shared {
    open: Arc<OpenInode>,
    /// It is never zero.
    users: usize,
}

/// The inodes that have handles.
#[derive(Default)]
pub struct OpenInodes(Sharded<HashMap<InodeId, Shared>>);

impl OpenInodes {
    pub fn join(self: &Arc<Self>, inode: Arc<Inode>, volume: Arc<Volume>) -> InodeUse {
        let id = inode.id;
        let new =
            || Arc::new(OpenInode { inode, volume, opening_for_write: Default::default(), state: Mutex::default() });
        let mut inodes = self.0.lock(id.0);
        let shared = inodes.entry(id).or_insert_with(|| Shared { open: new(), users: 0 });
        shared.users += 1;
        InodeUse { table: self.clone(), open: shared.open.clone() }
    }

    pub fn get(&self, id: InodeId) -> Option<Arc<OpenInode>> {
        self.0.lock(id.0).get(&id).map(|shared| shared.open.clone())
    }
}

/// One handle's share in an open inode.
pub struct InodeUse {
    table: Arc<OpenInodes>,
    open: Arc<OpenInode>,
}

impl Deref for InodeUse {
    type Target = Arc<OpenInode>;

    fn deref(&self) -> &Self::Target {
        &self.open
    }
}

impl Drop for InodeUse {
    fn drop(&mut self) {
        let mut inodes = self.table.0.lock(self.open.inode.id.0);
        let Entry::Occupied(mut shared) = inodes.entry(self.open.inode.id) else { return };
        shared.get_mut().users -= 1;
        if shared.get().users == 0 {
            shared.remove();
            drop(inodes);
            self.open.close();
        }
    }
}
