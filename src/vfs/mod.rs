//! File operations and handles, with nothing of the kernel's protocol in them.

mod activity;
mod changes;
mod data;
mod error;
mod folders;
mod handles;
mod open;
mod recording;
mod route;
mod stat;
mod unopened;

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use activity::{Operation, Span};
pub use changes::NewName;
pub use error::VfsError;
pub use folders::FIRST_NAME_OFFSET;
use futures_util::future::poll_immediate;
pub use handles::HandleId;
use handles::{Handle, HandleTable, OpenInodes};
pub use open::{OpenMode, Opened};
pub use recording::{Extent, FileSeen, ProcessSeen, Recording};
pub use route::Route;
#[cfg(test)]
pub use route::no_passthrough;
pub use stat::Stat;

use crate::clock::Timestamp;
use crate::counter::Counter;
use crate::datasets::Datasets;
use crate::ledger::Ledger;
use crate::namespace::{Access, Answer, InodeId, MAX_NAME_BYTES, Named, Namespace, Node, Place};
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

    fn access(&self, node: &Node) -> Access {
        node.source.as_ref().map_or(self.root_access, |source| source.access)
    }

    fn owner(&self, caller: Caller) -> Owner {
        Owner { uid: caller.uid, job: self.ledger.jobs.of_thread(caller.thread) }
    }

    /// For a call that may wait for the store in the middle of an `rm -r`.
    fn continue_removal(&self, place: &Place, caller: Caller) -> Option<Removal<'_>> {
        let writer = self.writer.of_source(&place.source).ok().filter(|_| !self.writer.is_idle())?;
        writer.names.continue_removal(|| self.owner(caller))
    }

    fn has_passthrough(&self) -> bool {
        matches!(self.passthrough.get(), Some(Ok(())))
    }

    pub fn open_files(&self) -> usize {
        self.files.count()
    }

    fn node(&self, id: InodeId) -> Result<Arc<Node>> {
        self.namespace.inodes.get(id).ok_or(VfsError::Stale)
    }

    fn found(&self, parent: &Arc<Node>, named: &Named) -> Found {
        let stat = self.stat_of(&self.namespace.remember(parent, named));
        Found { stat, name_valid_for: named.expires.since(Timestamp::now()) }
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
        let parent = self.node(parent)?;
        let Some(place) = parent.place().map(|folder| folder.child(name)) else {
            let source = self.namespace.source_folders().into_iter().find(|named| named.name == name);
            return source.map(|named| Lookup::Found(self.found(&parent, &named))).ok_or(VfsError::NotFound);
        };
        let may_assume = || {
            let folder = parent.state().clone();
            !place.source.read_only && (folder.made_here || is_creating().unwrap_or(folder.written_in))
        };
        let mut finding = pin!(self.namespace.find_or_assume_absent(&place, may_assume));
        let known = poll_immediate(&mut finding).await;
        let _removal = known.is_none().then(|| self.continue_removal(&place, caller));
        let answer = match known {
            Some(answer) => answer,
            None => finding.await,
        };
        match answer? {
            Answer::Absent { expires } => Ok(Lookup::Absent { valid_for: self.namespace.lend_absence(expires) }),
            Answer::Present(mut named) => {
                self.namespace.load_attributes(&place, &mut named).await?;
                Ok(Lookup::Found(self.found(&parent, &named)))
            }
        }
    }

    pub fn forget(&self, id: InodeId, lookups: u64) {
        self.namespace.inodes.forget(id, lookups);
    }

    pub fn stat(&self, id: InodeId) -> Result<Stat> {
        Ok(self.stat_of(&*self.node(id)?))
    }
}
