//! Volumes, and the services of the node that they share.
//!
//! A *volume* is one source at work: its store with its credentials, its namespace, its reader and its writer. It
//! starts and stops, with all of its tasks, while the others go on serving.

mod services;
mod set;
mod under_way;
mod user_view;

use std::sync::Arc;

pub use services::{NodeParts, NodeServices};
pub use set::{VolumeObject, VolumePath, Volumes};
pub use under_way::{ChangeUnderWay, ChangesUnderWay};
pub use user_view::UserView;

use crate::namespace::{InodeId, Namespace, NamespaceError, NamespaceServices, Source};
use crate::read::Reader;
use crate::runtime::{Blocking, Pool};
use crate::write::{SourceWriter, WriteError};

#[derive(Debug, thiserror::Error)]
pub enum VolumeError {
    #[error("the mount has a source named {0:?} already")]
    NameTaken(String),
    #[error("a source with no name is the whole mount, and cannot be mounted beside another")]
    Unnamed,
    #[error("the mount has no source named {0:?}")]
    Unknown(String),
    #[error("the source {0:?} is in use: a file in it is open, or a call or a job is under way")]
    InUse(String),
    #[error(transparent)]
    Write(#[from] WriteError),
    #[error(transparent)]
    Namespace(#[from] NamespaceError),
}

/// Whoever uses a volume holds an `Arc` of it meanwhile: a call, an open file, a job. Its own tasks do not, so that
/// `Volumes::stop_all` can tell when it is idle.
pub struct Volume {
    pub source: Arc<Source>,
    pub namespace: Arc<Namespace>,
    pub reader: Arc<Reader>,
    /// `None` if the source is read-only.
    writer: Option<SourceWriter>,
    /// That of its folder, in a mount with several sources.
    root_inode: InodeId,
}

impl Volume {
    fn start(
        io: &Blocking,
        node: &NodeServices,
        names: &NamespaceServices,
        source: Arc<Source>,
        root_inode: InodeId,
    ) -> Result<Self, VolumeError> {
        let namespace = Namespace::new(source.clone(), names);
        namespace.reconcile_commit(io, node.cache.pins())?;
        let reader = Reader::new(node.fetcher.clone(), namespace.clone());
        let inherited = node.inherited.lock().adopt(&source, &names.inodes);
        // The earlier daemon may have died before it had told the kernel.
        for inode in inherited.iter().filter(|inode| inode.state().is_replaced) {
            names.kernel.invalidate(inode);
        }
        let writer = match source.read_only {
            true => None,
            false => Some(SourceWriter::start(io, &node.write_back, namespace.clone(), inherited)?),
        };
        Ok(Self { source, namespace, reader, writer, root_inode })
    }

    pub fn writer(&self) -> Result<&SourceWriter, WriteError> {
        self.writer.as_ref().ok_or(WriteError::ReadOnly)
    }

    /// Ends its tasks. What it has not sent stays in the journal, for the next volume of the same source.
    async fn stop(self) -> Result<(), VolumeError> {
        self.source.tasks.stop().await;
        self.namespace.inodes.forget_source(&self.source);
        self.namespace.kernel.invalidate_name(InodeId::ROOT, &self.source.name);
        if let Some(writer) = self.writer {
            Pool::Staging.run(|io| writer.close(io)).await?;
        }
        Ok(())
    }
}
