//! The volumes of one mount.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use super::{ChangesUnderWay, NodeServices, Volume, VolumeError};
use crate::clock::{Instant, Timestamp};
use crate::group::wire::{Blocker, Root, Scope, StripeRange};
use crate::namespace::{
    DirEntry, FileInfo, Inode, InodeId, InodeTable, KernelCache, KernelInvalidation, Kind, NamespaceServices, Source,
    SourcePath,
};
use crate::read::CachedObject;
use crate::runtime::{Blocking, Pool};
use crate::store::Object;
use crate::sync::{IoLock, ReadMostly};
use crate::write::SourceWriter;

/// How long `stop` waits for a volume to be idle. The kernel reports a close a moment after it has returned.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(10);
const ANSWER_PEERS_WITHIN: Duration = Duration::from_millis(500);
/// Past this, the process ends without waiting for a task that hangs on a disk.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// A path in a running volume. The volume does not stop while this lives.
#[derive(Clone)]
pub struct VolumePath {
    pub volume: Arc<Volume>,
    pub path: SourcePath,
}

/// An object in a running volume. The volume does not stop while this lives.
#[derive(Clone)]
pub struct VolumeObject {
    pub volume: Arc<Volume>,
    pub object: Object,
}

impl VolumeObject {
    pub async fn cached(&self) -> Arc<CachedObject> {
        self.volume.reader.cached_object(self.object.clone()).await
    }
}

/// No two volumes have one name, and a volume with no name is the only one. A volume is in the list exactly while it
/// serves, and nobody gets hold of one but through the list.
pub struct Volumes {
    node: Arc<NodeServices>,
    names: NamespaceServices,
    /// Held through a start, and has the inode id of the next volume's folder. It is taken before `list`.
    starting: IoLock<InodeId>,
    list: ReadMostly<Vec<Arc<Volume>>>,
    pub changes_under_way: ChangesUnderWay,
}

impl Volumes {
    /// It has no volume yet. `whole_mount` is the source with no name, if the mount is to have one. What the kernel
    /// must be told comes out of the receiver.
    pub fn new(node: Arc<NodeServices>, whole_mount: Option<Arc<Source>>) -> (Arc<Self>, Receiver<KernelInvalidation>) {
        let (kernel, invalidations) = KernelCache::new(node.group.is_none());
        let kernel = Arc::new(kernel);
        let names = NamespaceServices {
            settings: node.namespace_settings,
            index: node.index.clone(),
            metadata: node.metadata.clone(),
            inodes: Arc::new(InodeTable::new(
                whole_mount,
                node.namespace_settings.max_inodes,
                kernel.clone(),
                node.handover.clone(),
            )),
            kernel,
            cache: node.cache.clone(),
            group: node.group.clone(),
        };
        let starting = IoLock::new(InodeId(node.handover.highest_root_id().max(InodeId::ROOT.0) + 1));
        let changes_under_way = ChangesUnderWay::default();
        (Arc::new(Self { node, names, starting, list: ReadMostly::default(), changes_under_way }), invalidations)
    }

    pub fn node(&self) -> &Arc<NodeServices> {
        &self.node
    }

    pub fn inodes(&self) -> &InodeTable {
        &self.names.inodes
    }

    pub fn kernel(&self) -> &KernelCache {
        &self.names.kernel
    }

    /// Takes up what the journal has for the source, and starts serving it.
    pub fn start(&self, io: &Blocking, source: Arc<Source>) -> Result<(), VolumeError> {
        let mut next_root_inode = self.starting.exclusive(io);
        let whole_mount = self.inodes().get(InodeId::ROOT).and_then(|root| root.source.clone());
        if !whole_mount.map_or(!source.name.is_empty(), |whole_mount| Arc::ptr_eq(&whole_mount, &source)) {
            return Err(VolumeError::Unnamed);
        }
        if self.list.read().iter().any(|volume| volume.source.name == source.name) {
            return Err(VolumeError::NameTaken(source.name.clone()));
        }
        let inherited = self.node.inherited.lock().root_of(&source);
        let root_inode = inherited.unwrap_or_else(|| self.new_root_inode(&mut next_root_inode));
        fail::fail_point!("start-volume", |name| match name {
            Some(name) if name == source.name => Err(VolumeError::NameTaken(name)),
            _ => self.add(io, source.clone(), root_inode),
        });
        self.add(io, source, root_inode)
    }

    /// No id is used twice in a mount, since a program may still have the folder of a source that has been removed.
    fn new_root_inode(&self, next: &mut InodeId) -> InodeId {
        if next.0 >= InodeId::FIRST_OF_A_NAME.0 {
            return self.node.metadata.new_inode();
        }
        self.node.handover.record_root_id(next.0);
        std::mem::replace(next, InodeId(next.0 + 1))
    }

    fn add(&self, io: &Blocking, source: Arc<Source>, root_inode: InodeId) -> Result<(), VolumeError> {
        let volume = Volume::start(io, &self.node, &self.names, source, root_inode)?;
        self.list.write().push(Arc::new(volume));
        self.tell_group();
        Ok(())
    }

    /// For when the volumes have started, and the handles of an earlier daemon are open again. The kernel gets ESTALE
    /// for the inodes that no volume has taken up.
    pub fn finish_take_over(&self) {
        let unclaimed = std::mem::take(&mut *self.node.inherited.lock());
        drop(unclaimed);
        self.node.handover.finish_take_over();
        self.node.write_back.finish_take_over();
    }

    /// Stops these volumes, once nothing is using any of them and `may_stop` agrees to each. If that takes more than a
    /// moment, it is refused, and all of them serve on undisturbed. When this returns, all their tasks have ended.
    ///
    /// `when_withdrawn` runs once they can no longer be reached, and before anything of them has been taken apart. An
    /// error after that leaves them stopped.
    pub async fn stop_all(
        &self,
        names: &[&str],
        may_stop: impl Fn(&Volume) -> bool,
        when_withdrawn: impl Future<Output = ()>,
    ) -> Result<(), VolumeError> {
        let asked = Instant::now();
        let volumes = loop {
            match self.take_if_idle(names, &may_stop) {
                Err(VolumeError::InUse(_)) if asked.elapsed() < STOP_TIMEOUT => tokio::time::sleep(LOOK_EVERY).await,
                outcome => break outcome?,
            }
        };
        when_withdrawn.await;
        self.tell_group();
        let mut outcome = Ok(());
        for volume in volumes {
            outcome = outcome.and(volume.stop().await);
        }
        outcome
    }

    /// Stops one volume, whatever it has not uploaded.
    #[cfg(test)]
    pub async fn stop(&self, name: &str) -> Result<(), VolumeError> {
        self.stop_all(&[name], |_| true, async {}).await
    }

    fn take_if_idle(&self, names: &[&str], may_stop: impl Fn(&Volume) -> bool) -> Result<Vec<Volume>, VolumeError> {
        let mut list = self.list.write();
        for name in names {
            let volume = list.iter().find(|volume| volume.source.name == *name);
            let volume = volume.ok_or_else(|| VolumeError::Unknown(name.to_string()))?;
            // A volume that only the list holds stays so while the list is locked.
            if Arc::strong_count(volume) > 1 || !may_stop(volume) {
                return Err(VolumeError::InUse(name.to_string()));
            }
        }
        let taken = list.extract_if(.., |volume| names.contains(&volume.source.name.as_str()));
        Ok(taken.filter_map(Arc::into_inner).collect())
    }

    /// For the end of the process, when files may still be open. It ends the tasks of all volumes, and puts on the disk
    /// whatever the next mount will have to send.
    pub async fn shut_down(&self) {
        let volumes = self.all();
        let stopping = futures_util::future::join_all(volumes.iter().map(|volume| volume.source.tasks.stop()));
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, stopping).await;
        for writer in writers(&volumes) {
            Pool::Staging.run(|io| writer.files.seal_closed(io)).await;
        }
    }

    fn tell_group(&self) {
        if let Some(group) = &self.node.group {
            let root = |volume: &Arc<Volume>| Root {
                address: volume.source.store.address(""),
                writable: !volume.source.read_only,
            };
            group.set_roots(self.list.read().iter().map(root).collect());
        }
    }

    pub fn all(&self) -> Vec<Arc<Volume>> {
        self.list.read().clone()
    }

    /// `None` if the source's volume has stopped.
    pub fn of(&self, source: &Arc<Source>) -> Option<Arc<Volume>> {
        self.list.read().iter().find(|volume| Arc::ptr_eq(&volume.source, source)).cloned()
    }

    /// The root of a mount with several sources holds these.
    pub fn folders(&self) -> Vec<DirEntry> {
        let folder = |volume: &Arc<Volume>| {
            let info = FileInfo::plain_folder(volume.root_inode);
            let local = Some(Inode::new(Some(volume.source.clone()), info.clone()));
            DirEntry { name: volume.source.name.clone(), info, local, expires: Timestamp(i64::MAX) }
        };
        self.list.read().iter().map(folder).collect()
    }

    fn find(&self, path_in: impl Fn(&Arc<Source>) -> Option<SourcePath>) -> Vec<VolumePath> {
        let find = |volume: &Arc<Volume>| Some(VolumePath { path: path_in(&volume.source)?, volume: volume.clone() });
        self.list.read().iter().filter_map(find).collect()
    }

    /// What a normalized path from the mount point stands for: the root of each volume for the mount's own, and nothing
    /// for an unknown source.
    pub fn paths(&self, in_mount: &str) -> Vec<VolumePath> {
        self.find(|source| source.path_in_mount(in_mount))
    }

    /// The paths of an address: several if one bucket is mounted twice. A folder's slash is kept.
    pub fn paths_at(&self, address: &str) -> Vec<VolumePath> {
        self.find(|source| source.path_at(address))
    }

    /// This mount's parts of the tree at an address, which may be wider than its sources.
    pub fn paths_within(&self, tree: &str) -> Vec<VolumePath> {
        self.find(|source| source.path_within(tree))
    }

    /// The object that a peer means, if the range is valid and lies in a volume of this node.
    pub fn object_of(&self, range: &StripeRange) -> Option<VolumeObject> {
        if !range.is_valid() || range.address.ends_with('/') {
            return None;
        }
        let VolumePath { volume, path } = self.paths_at(&range.address).pop()?;
        Some(VolumeObject { volume, object: path.object(Kind::File, range.version.clone()) })
    }

    /// Has the kernel forget the bytes of an object, under every path at which it is mounted.
    pub async fn drop_pages(&self, address: &str) {
        for VolumePath { volume, path } in self.paths_at(address) {
            if let Some(entry) = volume.namespace.resolver.peek(&path).await {
                self.kernel().drop_all_pages(entry.info.inode);
            }
        }
    }

    /// Keeps the time that a take-over has taken from counting against the programs that waited for it.
    pub async fn end_pause(&self) {
        for writer in writers(&self.all()) {
            writer.end_pause().await;
        }
    }

    /// Waits until the kernel has confirmed each recent close, but no longer than a second after it.
    pub async fn wait_for_closes(&self) {
        for writer in writers(&self.all()) {
            writer.wait_for_closes().await;
        }
    }

    /// A peer's question. Hurries what it waits for, and names one file that is still to go, if any. `moment` is from
    /// an earlier answer to the same question, and is returned.
    pub async fn flush_for_peer(&self, scope: &Scope, moment: Option<u64>) -> (u64, Option<Blocker>) {
        if moment.is_none() && scope.every_change.is_some() {
            for writer in writers(&self.all()) {
                writer.wait_for_closes_in(scope).await;
            }
        }
        let moment = moment.unwrap_or_else(|| self.node.write_back.new_moment());
        let deadline = Instant::now() + ANSWER_PEERS_WITHIN;
        for writer in writers(&self.all()) {
            if let Some(blocker) = writer.flush_for_peer(scope, moment, deadline).await {
                return (moment, Some(blocker));
            }
        }
        (moment, None)
    }
}

fn writers(volumes: &[Arc<Volume>]) -> Vec<&SourceWriter> {
    volumes.iter().filter_map(|volume| volume.writer().ok()).collect()
}
