//! A program's system calls, turned into `Vfs` calls as the kernel would turn them.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::world::{World, brief};
use crate::backing::NoPassthrough;
use crate::clock::Timestamp;
use crate::jobs::{JobReport, JobSpec, Jobs};
use crate::namespace::{InodeId, Kind};
use crate::paths;
use crate::runtime::{Blocking, simulated};
use crate::store::Attributes;
use crate::vfs::{Caller, FIRST_NAME_OFFSET, HandleId, Lookup, NameAt, NewName, OpenMode, Result, Stat, Vfs, VfsError};
use crate::volume::{Volume, Volumes};
use crate::write::{Pending, Receipt, SourceWriter, WriteError};

/// No real thread has this id, so it belongs to no job.
const THREAD: u32 = u32::MAX;
const LONGEST_RELEASE_DELAY_MILLIS: u64 = 300;

/// What a name stands for.
#[derive(Clone, PartialEq)]
pub enum Entry {
    File(Bytes),
    Link(Bytes),
    Folder,
}

impl std::fmt::Debug for Entry {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(bytes) => write!(formatter, "file {}", brief(bytes)),
            Self::Link(target) => write!(formatter, "link {}", brief(target)),
            Self::Folder => write!(formatter, "folder"),
        }
    }
}

/// By path.
pub type Tree = BTreeMap<String, Entry>;

#[derive(Clone)]
pub struct Client {
    world: Arc<World>,
    node: usize,
    uid: u32,
    vfs: Arc<Vfs>,
    pub volumes: Arc<Volumes>,
    pub jobs: Arc<Jobs>,
    /// The volume that is the whole mount, if one is.
    volume: Option<Arc<Volume>>,
}

/// An inode that the kernel holds, with the folders above it. Dropping it forgets them.
struct Held {
    vfs: Arc<Vfs>,
    /// The root comes first.
    path: Vec<Stat>,
}

impl Held {
    fn stat(&self) -> &Stat {
        self.path.last().unwrap()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        for stat in self.path.iter().rev() {
            self.vfs.tree.forget(stat.inode, 1);
        }
    }
}

/// Tells the oracle for how long a program was changing a path.
struct Changing {
    world: Arc<World>,
    node: usize,
    path: String,
}

impl Drop for Changing {
    fn drop(&mut self) {
        self.world.oracle.lock().record_change(self.node, &self.path, Timestamp::now());
    }
}

/// Dropping it is the kernel's RELEASE.
pub struct OpenFile {
    held: Held,
    handle: HandleId,
    is_released_late: bool,
}

impl OpenFile {
    pub fn append(&self, bytes: &[u8]) -> Result<()> {
        let end = self.held.vfs.tree.stat(self.held.stat().inode)?.size;
        self.held.vfs.files.write(Blocking::in_test(), self.handle, end, bytes).map(drop)
    }

    pub async fn read(&self, range: std::ops::Range<u64>) -> Result<Bytes> {
        Ok(self.held.vfs.files.read(self.handle, range).await?.concat().into())
    }

    pub async fn fsync(&self) -> Result<()> {
        self.held.vfs.files.fsync(self.held.stat().inode).await
    }

    /// Closes a duplicate of the descriptor.
    pub async fn close_duplicate(&self) -> Result<()> {
        self.held.vfs.files.flush(self.handle, THREAD, |_| ready(true)).await
    }

    pub async fn close(self) -> Result<()> {
        let flushed = self.held.vfs.files.flush(self.handle, THREAD, |_| ready(false)).await;
        if self.is_released_late {
            simulated::spawn(async move {
                sleep(Duration::from_millis(fastrand::u64(..LONGEST_RELEASE_DELAY_MILLIS))).await;
                drop(self);
            });
        }
        flushed
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.held.vfs.files.release(self.handle);
    }
}

impl Client {
    pub fn new(world: Arc<World>, node: usize, vfs: Arc<Vfs>, volumes: Arc<Volumes>, jobs: Arc<Jobs>) -> Self {
        Self { world, node, uid: 0, vfs, volume: volumes.all().pop(), volumes, jobs }
    }

    pub fn as_user(&self, uid: u32) -> Self {
        Self { uid, ..self.clone() }
    }

    fn caller(&self) -> Caller {
        Caller { uid: self.uid, thread: THREAD, ..Caller::default() }
    }

    pub fn write_back(&self) -> &SourceWriter {
        self.volume.as_ref().unwrap().writer().unwrap()
    }

    fn log(&self, line: impl FnOnce() -> String) {
        self.world.log(|| format!("node {} user {}: {}", self.node, self.uid, line()));
    }

    fn changing(&self, path: &str) -> Changing {
        self.world.oracle.lock().record_change(self.node, path, Timestamp(i64::MAX));
        Changing { world: self.world.clone(), node: self.node, path: path.to_owned() }
    }

    async fn find(&self, path: &str) -> Result<Held> {
        let mut held = Held { vfs: self.vfs.clone(), path: vec![self.vfs.tree.stat(InodeId::ROOT)?] };
        for name in path.split_terminator('/') {
            if held.stat().kind != Kind::Folder {
                return Err(WriteError::NotFolder.into());
            }
            match self.vfs.tree.lookup(held.stat().inode, name, self.caller(), || Some(false)).await? {
                Lookup::Found(found) => held.path.push(found.stat),
                Lookup::Absent { .. } => return Err(VfsError::NotFound),
            }
        }
        Ok(held)
    }

    async fn find_if_there(&self, path: &str) -> Result<Option<Held>> {
        match self.find(path).await {
            Err(VfsError::NotFound) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Runs `meanwhile` after a listing has found the names at the top, and before the kernel is given their inodes.
    pub async fn overlap_lookups(&self, meanwhile: impl Future<Output = ()>) -> Result<()> {
        let handle = self.vfs.folders.open(InodeId::ROOT, self.caller())?;
        let batch = self.vfs.folders.read(handle, FIRST_NAME_OFFSET, 100, false, self.caller()).await?;
        meanwhile.await;
        for entry in &batch.entries {
            if let Some(found) = self.vfs.folders.enter(&batch, entry).await {
                self.vfs.tree.forget(found.stat.inode, 1);
            }
        }
        self.vfs.folders.release(handle);
        Ok(())
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        Ok(self.find_if_there(path).await?.is_some())
    }

    async fn make(&self, path: &str, kind: Kind, link_target: &[u8]) -> Result<Held> {
        let (folder, name) = paths::split(path);
        let mut held = self.find(folder).await?;
        if self.exists(path).await? {
            return Err(WriteError::Exists.into());
        }
        let permissions = if kind == Kind::Folder { 0o755 } else { 0o644 };
        let new = NewName { parent: held.stat().inode, name, kind, permissions, uid: self.uid, gid: 0, link_target };
        held.path.push(self.vfs.changes.create(new, self.caller(), &Receipt::default()).await?.stat);
        Ok(held)
    }

    async fn try_open(&self, path: &str, flags: i32) -> Result<OpenFile> {
        let held = match self.find_if_there(path).await? {
            Some(held) if held.stat().kind == Kind::File => held,
            Some(_) => return Err(WriteError::IsFolder.into()),
            None if flags & libc::O_CREAT == 0 => return Err(VfsError::NotFound),
            None => self.make(path, Kind::File, b"").await?,
        };
        let opened = self.vfs.files.open(held.stat().inode, OpenMode(flags), self.caller(), &NoPassthrough).await?;
        Ok(OpenFile { held, handle: opened.handle, is_released_late: self.world.has_late_releases })
    }

    pub async fn open(&self, path: &str, flags: i32) -> Result<OpenFile> {
        let _changing = OpenMode(flags).writes().then(|| self.changing(path));
        match self.try_open(path, flags).await {
            Err(VfsError::Stale) => self.try_open(path, flags).await,
            other => other,
        }
    }

    /// Writes a whole file in two halves, with a pause between them.
    pub async fn write(&self, path: &str, bytes: &Bytes, fsyncs: bool) -> Result<()> {
        self.log(|| format!("write {path} {}{}", brief(bytes), if fsyncs { " and fsync" } else { "" }));
        self.world.oracle.lock().record_content(self.node, bytes);
        let file = self.open(path, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC).await?;
        let (first, second) = bytes.split_at(bytes.len() / 2);
        file.append(first)?;
        sleep(Duration::from_millis(1)).await;
        file.append(second)?;
        if fsyncs {
            // A child process that starts meanwhile closes its copy of the descriptor.
            let child = async {
                sleep(Duration::from_millis(fastrand::u64(..20))).await;
                if fastrand::bool() { file.close_duplicate().await } else { Ok(()) }
            };
            futures_util::future::try_join(file.fsync(), child).await?;
        }
        file.close().await
    }

    pub async fn extend(&self, path: &str, bytes: &Bytes, is_log: bool) -> Result<()> {
        self.log(|| format!("extend {path} {}{}", brief(bytes), if is_log { " as a log" } else { "" }));
        let file = self.open(path, libc::O_WRONLY | if is_log { libc::O_APPEND } else { 0 }).await?;
        let (first, second) = bytes.split_at(if is_log { 0 } else { bytes.len() / 2 });
        file.append(first)?;
        sleep(Duration::from_millis(fastrand::u64(..40))).await;
        file.append(second)?;
        file.close().await
    }

    pub async fn mkdir(&self, path: &str) -> Result<()> {
        self.log(|| format!("mkdir {path}"));
        self.make(path, Kind::Folder, b"").await.map(drop)
    }

    pub async fn mkdir_all(&self, path: &str) -> Result<()> {
        let folders: Vec<&str> = paths::folders_above(path).filter_map(|folder| folder.strip_suffix('/')).collect();
        for folder in folders.into_iter().rev().chain([path]) {
            if !self.exists(folder).await? {
                match self.mkdir(folder).await {
                    Err(error) if error.is_name_taken() => {}
                    other => other?,
                }
            }
        }
        Ok(())
    }

    pub async fn symlink(&self, path: &str, target: &Bytes) -> Result<()> {
        self.log(|| format!("symlink {path} {}", brief(target)));
        self.world.oracle.lock().record_content(self.node, target);
        self.make(path, Kind::Symlink, target).await.map(drop)
    }

    /// `unlink` or `rmdir`, whichever the name needs.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.log(|| format!("remove {path}"));
        let _changing = self.changing(path);
        let held = self.find(path).await?;
        let parent = held.path[held.path.len() - 2].inode;
        self.vfs
            .changes
            .remove(
                NameAt { parent, name: paths::split(path).1 },
                held.stat().kind == Kind::Folder,
                self.caller(),
                &Receipt::default(),
            )
            .await
    }

    /// As `rm -r` does it: in the order of the listing, with no regard for markers.
    pub async fn remove_tree(&self, path: &str) -> Result<()> {
        if self.find(path).await?.stat().kind == Kind::Folder {
            let mut names = self.list(path).await?;
            fastrand::shuffle(&mut names);
            for name in names {
                sleep(Duration::from_millis(fastrand::u64(..50))).await;
                Box::pin(self.remove_tree(&format!("{path}/{name}"))).await?;
            }
        }
        self.remove(path).await
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.log(|| format!("rename {from} to {to}"));
        let _changing = [self.changing(from), self.changing(to)];
        let source = self.find(from).await?;
        let folder = self.find(paths::split(to).0).await?;
        let _replaced = self.find_if_there(to).await?;
        if paths::is_within(from, to) || paths::is_within(to, from) {
            return Err(WriteError::InvalidName.into());
        }
        let old = NameAt { parent: source.path[source.path.len() - 2].inode, name: paths::split(from).1 };
        let new = NameAt { parent: folder.stat().inode, name: paths::split(to).1 };
        self.vfs.changes.rename(old, new, true, self.caller(), &Receipt::default()).await
    }

    pub async fn chmod(&self, path: &str, mode: u32) -> Result<()> {
        self.log(|| format!("chmod {path}"));
        let _changing = self.changing(path);
        let held = self.find(path).await?;
        let attributes = Attributes { mode: Some(mode), ..Attributes::default() };
        self.vfs.changes.set_attributes(held.stat().inode, None, None, attributes, self.caller()).await.map(drop)
    }

    pub async fn fsync_folder(&self, path: &str) -> Result<()> {
        self.log(|| format!("fsync the folder {path:?}"));
        let held = self.find(path).await?;
        self.vfs.folders.fsync(held.stat().inode).await
    }

    pub async fn ping(&self) {
        self.volume.as_ref().unwrap().source.store.ping().await.unwrap();
    }

    pub async fn run_job(&self, spec: JobSpec) -> JobReport {
        let runner = self.jobs.runner();
        let id = runner.submit(Blocking::in_test(), spec, None).unwrap().id;
        runner.wait(id, Duration::from_secs(3600)).await.unwrap()
    }

    /// `tierfs sync`. Returns what is left.
    pub async fn sync(&self, path: &str) -> Vec<Pending> {
        self.log(|| format!("sync {path:?}"));
        self.write_back().sync(path).await
    }

    pub async fn list(&self, path: &str) -> Result<Vec<String>> {
        let held = self.find(path).await?;
        let handle = self.vfs.folders.open(held.stat().inode, self.caller())?;
        let mut names = Vec::new();
        loop {
            let batch = self
                .vfs
                .folders
                .read(handle, FIRST_NAME_OFFSET + names.len() as u64, 100, false, self.caller())
                .await?
                .entries;
            if batch.is_empty() {
                self.vfs.folders.release(handle);
                return Ok(names);
            }
            names.extend(batch.into_iter().map(|entry| entry.name));
        }
    }

    pub async fn read(&self, path: &str) -> Result<Entry> {
        let held = self.find(path).await?;
        match held.stat().kind {
            Kind::Folder => Ok(Entry::Folder),
            Kind::Symlink => Ok(Entry::Link(self.vfs.files.read_link(held.stat().inode).await?.into())),
            Kind::File => {
                let file = self.open(path, libc::O_RDONLY).await?;
                Ok(Entry::File(self.vfs.files.read(file.handle, 0..file.held.stat().size).await?.concat().into()))
            }
        }
    }

    /// All that the mount shows.
    pub async fn tree(&self) -> Result<Tree> {
        let mut tree = Tree::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for name in self.list(&folder).await? {
                let path = paths::as_folder(&folder) + &name;
                let entry = self.read(&path).await?;
                if entry == Entry::Folder {
                    folders.push(path.clone());
                }
                tree.insert(path, entry);
            }
        }
        Ok(tree)
    }
}
