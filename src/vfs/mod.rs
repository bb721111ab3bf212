//! File operations and handles, with nothing of the kernel's protocol in them.

mod activity;
mod changes;
mod data;
mod data_path;
mod error;
mod folders;
mod handles;
mod open;
mod recording;
mod stat;
mod unopened;

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use activity::{Operation, Span};
pub use changes::NewName;
pub use data_path::DataPath;
#[cfg(test)]
pub use data_path::no_passthrough;
pub use error::VfsError;
pub use folders::FIRST_NAME_OFFSET;
use futures_util::future::poll_immediate;
pub use handles::HandleId;
use handles::{Handle, HandleTable, OpenInodes};
pub use open::{OpenMode, Opened};
pub use recording::{Extent, FileSeen, ProcessSeen, Recording};
pub use stat::Stat;

use crate::clock::Timestamp;
use crate::counter::Counter;
use crate::datasets::Datasets;
use crate::ledger::Ledger;
use crate::namespace::{Access, DirEntry, Inode, InodeId, MAX_NAME_BYTES, Namespace, Resolution, SourcePath};
use crate::read::Reader;
use crate::write::{Owner, Removal, WriteError, Writer};

pub type Result<T> = std::result::Result<T, VfsError>;

#[derive(Default)]
pub struct VfsStats {
    pub passthrough_opens: Counter,
    pub daemon_opens: Counter,
}

/// Who is making a call.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub uid: u32,
    /// Every caller from another PID namespace has the id 0.
    pub thread: u32,
}

/// A name's attributes. Handing it out counts as one lookup, which the kernel will `forget`.
pub struct Found {
    pub stat: Stat,
    pub name_valid_for: Duration,
}

pub enum Lookup {
    Found(Found),
    Absent { valid_for: Duration },
}

pub struct Vfs {
    /// For the root of a mount with several sources.
    root_access: Access,
    ledger: Arc<Ledger>,
    datasets: Arc<Datasets>,
    namespace: Arc<Namespace>,
    reader: Arc<Reader>,
    writer: Arc<Writer>,
    files: HandleTable<Handle>,
    folders: HandleTable<folders::FolderHandle>,
    open_inodes: OpenInodes,
    unopened: unopened::Unopened,
    /// Set once the kernel has been asked. An error says why there is no passthrough.
    pub passthrough: OnceLock<std::result::Result<(), String>>,
    pub stats: VfsStats,
    pub activity: Arc<activity::Activity>,
}

impl Vfs {
    pub fn new(
        root_access: Access,
        namespace: Arc<Namespace>,
        reader: Arc<Reader>,
        writer: Arc<Writer>,
        ledger: Arc<Ledger>,
        datasets: Arc<Datasets>,
    ) -> Arc<Self> {
        let (files, folders, open_inodes, unopened, passthrough, stats, activity) = Default::default();
        Arc::new(Self {
            root_access,
            ledger,
            datasets,
            namespace,
            reader,
            writer,
            files,
            folders,
            open_inodes,
            unopened,
            passthrough,
            stats,
            activity,
        })
    }

    fn access(&self, inode: &Inode) -> Access {
        inode.source.as_ref().map_or(self.root_access, |source| source.access)
    }

    fn owner(&self, caller: Caller) -> Owner {
        Owner { uid: caller.uid, job: self.ledger.jobs.of_thread(caller.thread) }
    }

    /// For a call that may wait for the store in the middle of an `rm -r`.
    fn continue_removal(&self, path: &SourcePath, caller: Caller) -> Option<Removal<'_>> {
        let writer = self.writer.of_source(&path.source).ok().filter(|_| !self.writer.is_idle())?;
        writer.names.continue_removal(|| self.owner(caller))
    }

    fn has_passthrough(&self) -> bool {
        matches!(self.passthrough.get(), Some(Ok(())))
    }

    pub fn open_files(&self) -> usize {
        self.files.count()
    }

    fn inode(&self, id: InodeId) -> Result<Arc<Inode>> {
        self.namespace.inodes.get(id).ok_or(VfsError::Stale)
    }

    fn found(&self, parent: &Arc<Inode>, entry: &DirEntry) -> Found {
        let stat = self.stat_of(&self.namespace.remember(parent, entry));
        Found { stat, name_valid_for: entry.expires.since(Timestamp::now()) }
    }

    /// `is_creating` tells whether the caller is about to make the name, if that can be known. It is asked only while
    /// the store is down.
    pub async fn lookup(
        &self,
        parent: InodeId,
        name: &str,
        caller: Caller,
        is_creating: impl Fn() -> Option<bool>,
    ) -> Result<Lookup> {
        if name.len() > MAX_NAME_BYTES {
            return Err(WriteError::NameTooLong.into());
        }
        let parent = self.inode(parent)?;
        let Some(path) = parent.path().map(|folder| folder.child(name)) else {
            let source = self.namespace.source_folders().into_iter().find(|entry| entry.name == name);
            return source.map(|entry| Lookup::Found(self.found(&parent, &entry))).ok_or(VfsError::NotFound);
        };
        let may_assume = || {
            let folder = parent.state().clone();
            !path.source.read_only && (folder.made_here || is_creating().unwrap_or(folder.written_in))
        };
        let mut finding = pin!(self.namespace.find_or_assume_absent(&path, may_assume));
        let known = poll_immediate(&mut finding).await;
        let _removal = known.is_none().then(|| self.continue_removal(&path, caller));
        let answer = match known {
            Some(answer) => answer,
            None => finding.await,
        };
        match answer? {
            Resolution::Absent { expires } => Ok(Lookup::Absent { valid_for: self.namespace.negative_ttl(expires) }),
            Resolution::Present(mut entry) => {
                self.namespace.load_attributes(&path, &mut entry).await?;
                Ok(Lookup::Found(self.found(&parent, &entry)))
            }
        }
    }

    pub fn forget(&self, id: InodeId, lookups: u64) {
        self.namespace.inodes.forget(id, lookups);
    }

    pub fn stat(&self, id: InodeId) -> Result<Stat> {
        Ok(self.stat_of(&*self.inode(id)?))
    }
}
