//! A program's system calls, turned into `Vfs` calls as the kernel would turn them.

use std::collections::BTreeMap;
use std::future::ready;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::kernel::{Daemon, Kernel};
use super::world::{World, brief};
use crate::backing::NoPassthrough;
use crate::clock::Timestamp;
use crate::group::wire::FileLock;
use crate::jobs::{JobReport, JobSpec, Jobs};
use crate::namespace::{InodeId, Kind};
use crate::paths;
use crate::runtime::{Blocking, simulated};
use crate::store::Attributes;
use crate::vfs::{
    Caller, FIRST_NAME_OFFSET, HandleId, LockHolder, Lookup, NameAt, NewAttributes, NewName, OpenMode, Result, Stat,
    VfsError,
};
use crate::volume::Volumes;
use crate::write::{IfTaken, NewContent, Pending, WriteError};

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
    kernel: Rc<Kernel>,
}

/// An inode that the kernel holds, with the folders above it. Dropping it forgets them.
struct Held {
    kernel: Rc<Kernel>,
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
        for inode in self.path.iter().rev().map(|stat| stat.inode) {
            self.kernel.notify(move |vfs| vfs.tree.forget(inode, 1));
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
    mode: OpenMode,
    caller: Caller,
    is_released_late: bool,
}

impl OpenFile {
    async fn ask<T>(&self, call: impl AsyncFn(&Daemon) -> T) -> T {
        self.held.kernel.ask(Caller::default(), async |daemon, _, _| call(daemon).await).await
    }

    pub async fn append(&self, bytes: &[u8]) -> Result<()> {
        let end = self.ask(async |daemon| daemon.vfs.tree.stat(self.held.stat().inode)).await?.size;
        let Self { handle, mode, caller, .. } = *self;
        self.ask(async |daemon| match daemon.vfs.files.is_deferred(handle) {
            true => daemon.vfs.write_first(self.held.stat().inode, handle, mode, end, bytes, caller).await,
            false => daemon.vfs.files.write(Blocking::in_test(), handle, end, bytes).map(drop),
        })
        .await
    }

    pub async fn read(&self, range: std::ops::Range<u64>) -> Result<Bytes> {
        Ok(self.ask(async |daemon| daemon.vfs.files.read(self.handle, range.clone()).await).await?.concat().into())
    }

    pub async fn fsync(&self) -> Result<()> {
        self.ask(async |daemon| daemon.vfs.files.fsync(self.held.stat().inode).await).await
    }

    async fn flush(&self, has_another: bool) -> Result<()> {
        self.ask(async |daemon| daemon.vfs.files.flush(self.handle, THREAD, |_| ready(has_another)).await).await
    }

    /// The open file is the owner, as with `flock` and `F_OFD_SETLK`.
    fn lock_holder(&self) -> LockHolder {
        LockHolder { inode: self.held.stat().inode, handle: self.handle, owner: self.handle.0, pid: THREAD }
    }

    pub async fn lock(&self, lock: FileLock, waits: bool) -> Result<()> {
        self.ask(async |daemon| daemon.vfs.locks.lock(self.lock_holder(), lock, waits).await).await
    }

    pub async fn unlock(&self, range: FileLock) -> Result<()> {
        self.ask(async |daemon| daemon.vfs.locks.unlock(self.lock_holder(), range).await).await
    }

    pub async fn check_locks(&self) -> Result<()> {
        self.ask(async |daemon| daemon.vfs.locks.check(self.held.stat().inode, self.handle)).await
    }

    /// Closes a duplicate of the descriptor.
    pub async fn close_duplicate(&self) -> Result<()> {
        self.flush(true).await
    }

    pub async fn close(self) -> Result<()> {
        let flushed = self.flush(false).await;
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
        let (inode, handle) = (self.held.stat().inode, self.handle);
        self.held.kernel.notify(move |vfs| vfs.release(inode, handle));
    }
}

impl Client {
    pub fn new(world: Arc<World>, node: usize, kernel: Rc<Kernel>) -> Self {
        Self { world, node, uid: 0, kernel }
    }

    /// This and `jobs` are for workloads whose daemon lives as long as their programs.
    pub fn volumes(&self) -> Arc<Volumes> {
        self.kernel.daemon().unwrap().volumes.clone()
    }

    pub fn jobs(&self) -> Arc<Jobs> {
        self.kernel.daemon().unwrap().jobs.clone()
    }

    /// A request whose answer is never lost, or a command.
    async fn send<T>(&self, call: impl AsyncFn(&Daemon, Caller) -> T) -> T {
        self.kernel.send(self.caller(), call).await
    }

    pub fn as_user(&self, uid: u32) -> Self {
        Self { uid, ..self.clone() }
    }

    fn caller(&self) -> Caller {
        Caller { uid: self.uid, thread: THREAD, ..Caller::default() }
    }

    pub async fn pending(&self) -> Vec<Pending> {
        self.send(async |daemon, _| daemon.volumes.all()[0].writer().unwrap().pending("").await).await
    }

    pub async fn discard(&self, tree: &str) -> std::result::Result<usize, WriteError> {
        self.send(async |daemon, _| daemon.volumes.all()[0].writer()?.discard(tree, None).await).await
    }

    fn log(&self, line: impl FnOnce() -> String) {
        self.world.log(|| format!("node {} user {}: {}", self.node, self.uid, line()));
    }

    fn changing(&self, path: &str) -> Changing {
        self.world.oracle.lock().record_change(self.node, path, Timestamp(i64::MAX));
        Changing { world: self.world.clone(), node: self.node, path: path.to_owned() }
    }

    async fn find(&self, path: &str) -> Result<Held> {
        let root = self.send(async |daemon, _| daemon.vfs.tree.stat(InodeId::ROOT)).await?;
        let mut held = Held { kernel: self.kernel.clone(), path: vec![root] };
        for name in path.split_terminator('/') {
            if held.stat().kind != Kind::Folder {
                return Err(WriteError::NotFolder.into());
            }
            let parent = held.stat().inode;
            match self
                .send(async |daemon, caller| daemon.vfs.tree.lookup(parent, name, caller, || Some(false)).await)
                .await?
            {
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
        let vfs = self.kernel.daemon().unwrap().vfs.clone();
        let handle = vfs.folders.open(InodeId::ROOT, self.caller())?;
        let batch = vfs.folders.read(handle, FIRST_NAME_OFFSET, 100, false, self.caller()).await?;
        meanwhile.await;
        for entry in &batch.entries {
            if let Some(found) = vfs.folders.enter(&batch, entry).await {
                vfs.tree.forget(found.stat.inode, 1);
            }
        }
        vfs.folders.release(handle);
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
        let content = if kind == Kind::Symlink { NewContent::Bytes(link_target) } else { NewContent::Empty };
        let mode = if kind == Kind::Folder { 0o755 } else { 0o644 };
        let parent = held.stat().inode;
        let if_taken = if kind == Kind::File { IfTaken::Open } else { IfTaken::Fail };
        let new = || NewName { parent, name, kind, mode, uid: self.uid, gid: 0, content, if_taken };
        let made = self.kernel.ask(self.caller(), async |daemon, caller, receipt| {
            daemon.vfs.changes.create(new(), caller, receipt).await
        });
        held.path.push(made.await?.stat);
        Ok(held)
    }

    async fn try_open(&self, path: &str, flags: i32) -> Result<OpenFile> {
        let held = match self.find_if_there(path).await? {
            Some(held) if held.stat().kind == Kind::File => held,
            Some(_) => return Err(WriteError::IsFolder.into()),
            None if flags & libc::O_CREAT == 0 => return Err(VfsError::NotFound),
            None => self.make(path, Kind::File, b"").await?,
        };
        let inode = held.stat().inode;
        let opening =
            self.kernel.ask(self.caller(), async |daemon, caller, _| match daemon.vfs.files.opened_already(caller) {
                Some(opened) => Ok(opened),
                None => daemon.vfs.open(inode, OpenMode(flags), caller, &NoPassthrough).await,
            });
        let opened = opening.await?;
        Ok(OpenFile {
            held,
            handle: opened.handle,
            mode: OpenMode(flags),
            caller: self.caller(),
            is_released_late: self.world.has_late_releases,
        })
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
        file.append(first).await?;
        sleep(Duration::from_millis(1)).await;
        file.append(second).await?;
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
        file.append(first).await?;
        sleep(Duration::from_millis(fastrand::u64(..40))).await;
        file.append(second).await?;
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
        let at = NameAt { parent, name: paths::split(path).1 };
        let is_folder = held.stat().kind == Kind::Folder;
        self.kernel
            .ask(self.caller(), async |daemon, caller, receipt| {
                daemon.vfs.changes.remove(at, is_folder, caller, receipt).await
            })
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
        self.kernel
            .ask(self.caller(), async |daemon, caller, receipt| {
                daemon.vfs.changes.rename(old, new, true, caller, receipt).await
            })
            .await
    }

    pub async fn link(&self, from: &str, to: &str) -> Result<()> {
        self.log(|| format!("link {from} to {to}"));
        let (folder, name) = paths::split(to);
        let original = self.find(from).await?;
        let mut held = self.find(folder).await?;
        if self.exists(to).await? {
            return Err(WriteError::Exists.into());
        }
        if original.stat().kind == Kind::Folder || held.stat().kind != Kind::Folder {
            return Err(WriteError::IsFolder.into());
        }
        let at = NameAt { parent: held.stat().inode, name };
        let linked = self.kernel.ask(self.caller(), async |daemon, caller, receipt| {
            daemon.vfs.changes.link(original.stat().inode, at, caller, receipt).await
        });
        held.path.push(linked.await?.stat);
        Ok(())
    }

    pub async fn stat(&self, path: &str) -> Result<Stat> {
        Ok(*self.find(path).await?.stat())
    }

    pub async fn chmod(&self, path: &str, mode: u32) -> Result<()> {
        self.log(|| format!("chmod {path}"));
        let _changing = self.changing(path);
        let held = self.find(path).await?;
        let stored = Attributes { mode: Some(mode), ..Attributes::default() };
        let attributes = NewAttributes { stored, ..NewAttributes::default() };
        let inode = held.stat().inode;
        let setting = self.kernel.ask(self.caller(), async |daemon, caller, _| {
            daemon.vfs.changes.set_attributes(inode, None, attributes, caller).await
        });
        setting.await.map(drop)
    }

    pub async fn fsync_folder(&self, path: &str) -> Result<()> {
        self.log(|| format!("fsync the folder {path:?}"));
        let held = self.find(path).await?;
        self.send(async |daemon, _| daemon.vfs.folders.fsync(held.stat().inode).await).await
    }

    pub async fn ping(&self) {
        self.send(async |daemon, _| daemon.volumes.all()[0].source.store.ping().await).await.unwrap();
    }

    pub async fn run_job(&self, spec: JobSpec) -> JobReport {
        let jobs = self.jobs();
        let runner = jobs.runner();
        let id = runner.submit(Blocking::in_test(), spec, None).unwrap().id;
        runner.wait(id, Duration::from_secs(3600)).await.unwrap()
    }

    /// `tierfs sync`. Returns what is left.
    pub async fn sync(&self, path: &str) -> Vec<Pending> {
        self.log(|| format!("sync {path:?}"));
        self.send(async |daemon, _| daemon.volumes.all()[0].writer().unwrap().sync(path, &Default::default()).await)
            .await
    }

    pub async fn list(&self, path: &str) -> Result<Vec<String>> {
        let held = self.find(path).await?;
        let handle = self
            .kernel
            .ask(self.caller(), async |daemon, caller, _| daemon.vfs.folders.open(held.stat().inode, caller))
            .await?;
        let mut names = Vec::new();
        loop {
            let offset = FIRST_NAME_OFFSET + names.len() as u64;
            let reading = self.kernel.ask(self.caller(), async |daemon, caller, _| {
                daemon
                    .vfs
                    .folders
                    .read(handle, offset, 100, false, caller)
                    .await
                    .map(|batch| batch.entries.into_iter().map(|entry| entry.name).collect::<Vec<_>>())
            });
            let batch = reading.await?;
            if batch.is_empty() {
                self.kernel.notify(move |vfs| vfs.folders.release(handle));
                return Ok(names);
            }
            names.extend(batch);
        }
    }

    pub async fn read(&self, path: &str) -> Result<Entry> {
        let held = self.find(path).await?;
        match held.stat().kind {
            Kind::Folder => Ok(Entry::Folder),
            Kind::Symlink => Ok(Entry::Link(
                self.send(async |daemon, _| daemon.vfs.files.read_link(held.stat().inode).await).await?.into(),
            )),
            Kind::File => {
                let file = self.open(path, libc::O_RDONLY).await?;
                Ok(Entry::File(file.read(0..file.held.stat().size).await?))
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
