//! A local folder as a store. object_store's `LocalFileSystem` hides names such as `x#1` and follows
//! symlinks out of its root, so this walks down from the root one name at a time instead.
//!
//! A file's key is its path. A folder's key ends with a slash, and a symlink's with `LINK_SUFFIX`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::backend::{ByteStream, Get, Part, ReadBackend, SizeLimits, WriteBackend};
use super::checksum::Checksum;
use super::conditions::{Condition, Support};
use super::error::{Cause, Result, StoreError, found};
use super::local_metadata::{metadata_of, modified, set_metadata};
use super::object::{Head, Listed, ObjectVersion, Page, PageToken, PartTag, PutTarget, UploadId, key_from_bytes};
use super::{LINK_SUFFIX, Progress};
use crate::paths;
use crate::runtime::{Blocking, Pool, crash_point};

/// Every page reads the whole directory, so pages are large.
const PAGE_KEYS: usize = 50_000;
const CHUNK_BYTES: u64 = 1 << 20;
/// An upload is a file with such a name beside its target, until it is renamed into place. Listings hide it.
const UPLOAD_PREFIX: &str = ".tierfs-upload-";
/// An open follows no symlink, and does not wait for a FIFO.
const SAFE_OPEN: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

/// No key reaches anything outside `root`.
pub struct LocalBackend {
    root: Root,
}

enum Root {
    Open(OpenFolder),
    /// It was missing at the start, and is opened once the same folder is back. Any other that appears at its path may
    /// be the bare mount point of its filesystem, in which every name would be absent and uploads would be hidden.
    Awaited {
        path: PathBuf,
        inode: u64,
        folder: OnceLock<OpenFolder>,
    },
}

/// What to do when a folder on the way to a key does not exist.
#[derive(Clone, Copy, PartialEq)]
enum IfMissing {
    Fail,
    Create,
}

enum LocalObject {
    File(File),
    /// A symlink's target.
    Link(Bytes),
}

impl LocalBackend {
    pub fn open(io: &Blocking, root: &Path) -> std::io::Result<Self> {
        Ok(Self { root: Root::Open(OpenFolder::at(io, root)?) })
    }

    /// For a folder that is missing. Every request fails as in an outage until the one with this inode number is there.
    pub fn awaiting(path: PathBuf, inode: u64) -> Self {
        Self { root: Root::Awaited { path, inode, folder: OnceLock::new() } }
    }

    pub fn root_inode(&self, io: &Blocking) -> Result<u64> {
        Ok(self.root(io)?.inode(io)?)
    }

    /// Its error is never `NotFound`, which would speak of a key.
    fn root(&self, io: &Blocking) -> Result<&OpenFolder> {
        let (path, inode, folder) = match &self.root {
            Root::Open(folder) => return Ok(folder),
            Root::Awaited { path, inode, folder } => (path, *inode, folder),
        };
        if let Some(folder) = folder.get() {
            return Ok(folder);
        }
        let unavailable = |error: std::io::Error| StoreError::Unavailable(error.into());
        let opened = OpenFolder::at(io, path).map_err(unavailable)?;
        if opened.inode(io).map_err(unavailable)? != inode {
            let problem = "the folder is not the one that was mounted last".to_owned();
            return Err(StoreError::Unavailable(Cause::Advised {
                problem,
                advice: "mount again to use it".to_owned(),
            }));
        }
        Ok(folder.get_or_init(|| opened))
    }

    fn open_folder(&self, io: &Blocking, path: &str, if_missing: IfMissing) -> Result<OpenFolder> {
        let mut folder = self.root(io)?.open_child(io, ".")?;
        for name in path.split_terminator('/') {
            if name == ".." {
                return Err(StoreError::NotFound);
            }
            if if_missing == IfMissing::Create {
                folder.create_child(io, name)?;
            }
            folder = folder.open_child(io, name)?;
        }
        Ok(folder)
    }

    fn open_parent(&self, io: &Blocking, key: &str, if_missing: IfMissing) -> Result<OpenFolder> {
        let (parent, _) = paths::split(key);
        self.open_folder(io, parent, if_missing)
    }

    /// The first `limit` keys that start with `prefix` and whose last part sorts after `after`.
    fn list_page(&self, io: &Blocking, prefix: &str, after: &str, limit: usize) -> Result<Page> {
        let (path, name_prefix) = prefix.split_at(prefix.rfind('/').map_or(0, |slash| slash + 1));
        let Some(folder) = found(self.open_folder(io, path, IfMissing::Fail))? else { return Ok(Page::default()) };
        let mut key_names = BTreeSet::new();
        let mut has_more = false;
        let mut entries = io.run(|| fs::Dir::read_from(&folder.0))?;
        while let Some(entry) = io.run(|| entries.next()) {
            let Some(key_name) = folder.key_name_of(io, &entry?) else { continue };
            if !key_name.starts_with(name_prefix) || key_name.as_str() <= after {
                continue;
            }
            key_names.insert(key_name);
            if key_names.len() > limit {
                key_names.pop_last();
                has_more = true;
            }
        }
        let next = if has_more { key_names.last().cloned().map(PageToken) } else { None };
        let mut items = Vec::new();
        for key_name in key_names {
            let key = format!("{path}{key_name}");
            if key_name.contains('\0') {
                // The name is not UTF-8. It is listed only so that it can be counted as skipped.
                items.push(Listed { key, ..Listed::default() });
            } else if let Some(entry) = found(folder.find(io, &key_name))? {
                items.push(listed(key, &entry.stat));
            }
        }
        Ok(Page { items, next })
    }

    fn open_version(&self, io: &Blocking, key: &str, version: &ObjectVersion) -> Result<LocalObject> {
        let folder = self.open_parent(io, key, IfMissing::Fail)?;
        let entry = folder.find(io, key_name(key))?;
        if version_of(&entry.stat) != *version {
            return Err(StoreError::Changed);
        }
        if file_type(&entry.stat) == FileType::Symlink {
            let target = io.run(|| fs::readlinkat(&folder.0, entry.name, Vec::new()))?;
            return Ok(LocalObject::Link(target.into_bytes().into()));
        }
        let file = io.run(|| fs::openat(&folder.0, entry.name, SAFE_OPEN, Mode::empty()))?;
        Ok(LocalObject::File(file.into()))
    }

    fn open_upload(&self, io: &Blocking, key: &str, upload: &UploadId, if_missing: IfMissing) -> Result<File> {
        let folder = self.open_parent(io, key, if_missing)?;
        let mut flags = OFlags::WRONLY | SAFE_OPEN;
        flags.set(OFlags::CREATE, if_missing == IfMissing::Create);
        let file = io.run(|| fs::openat(&folder.0, &upload.0, flags, Mode::from_raw_mode(0o666)))?;
        Ok(file.into())
    }

    /// Renames a finished upload into place, or removes it. `suffix` is what the key has and the name has not.
    fn publish(&self, io: &Blocking, target: &PutTarget, upload: &UploadId, suffix: &str) -> Result<ObjectVersion> {
        let folder = self.open_parent(io, &target.key, IfMissing::Fail)?;
        let key_name = key_name(&target.key);
        let name = key_name.strip_suffix(suffix).unwrap_or(key_name);
        let current = found(folder.find(io, key_name))?.map(|entry| version_of(&entry.stat));
        let renamed = if target.expect.allows(current.as_ref()) {
            io.run(|| fs::renameat(&folder.0, &upload.0, &folder.0, name)).map_err(StoreError::from)
        } else {
            Err(StoreError::Changed)
        };
        if let Err(error) = renamed {
            let _ = io.run(|| fs::unlinkat(&folder.0, &upload.0, AtFlags::empty()));
            return Err(error);
        }
        folder.sync(io)?;
        Ok(version_of(&folder.stat(io, name)?))
    }

    fn publish_file(&self, io: &Blocking, target: &PutTarget, upload: &UploadId, file: &File) -> Result<ObjectVersion> {
        set_metadata(io, file, &target.metadata)?;
        io.run(|| file.sync_all())?;
        crash_point("upload-written");
        self.publish(io, target, upload, "")
    }

    fn write_object(&self, io: &Blocking, target: &PutTarget, body: &[u8]) -> Result<ObjectVersion> {
        if target.key.ends_with('/') {
            let folder = self.open_folder(io, &target.key, IfMissing::Create)?;
            set_metadata(io, &folder.0.into(), &target.metadata)?;
            return Ok(ObjectVersion::default());
        }
        let upload = new_upload_id();
        if target.key.ends_with(LINK_SUFFIX) {
            let folder = self.open_parent(io, &target.key, IfMissing::Create)?;
            io.run(|| fs::symlinkat(body, &folder.0, &upload.0))?;
            return self.publish(io, target, &upload, LINK_SUFFIX);
        }
        let mut file = self.open_upload(io, &target.key, &upload, IfMissing::Create)?;
        io.run(|| file.write_all(body))?;
        self.publish_file(io, target, &upload, &file)
    }

    fn copy_object(
        &self,
        io: &Blocking,
        from: &str,
        version: &ObjectVersion,
        target: &PutTarget,
    ) -> Result<ObjectVersion> {
        let source = match self.open_version(io, from, version)? {
            LocalObject::Link(link) => return self.write_object(io, target, &link),
            LocalObject::File(file) => file,
        };
        if from == target.key {
            set_metadata(io, &source, &target.metadata)?;
            return Ok(version_of(&io.run(|| fs::fstat(&source))?));
        }
        let upload = new_upload_id();
        let mut copy = self.open_upload(io, &target.key, &upload, IfMissing::Create)?;
        io.run(|| std::io::copy(&mut (&source).take(version.size), &mut copy))?;
        let stat = check_unchanged(io, &source, version)?;
        let mut target = target.clone();
        target.metadata.attributes.mode.get_or_insert(stat.st_mode);
        target.metadata.attributes.mtime.get_or_insert(modified(&stat));
        self.publish_file(io, &target, &upload, &copy)
    }

    fn delete_object(&self, io: &Blocking, key: &str, seen: Option<&Head>) -> Result<()> {
        let folder = self.open_parent(io, key, IfMissing::Fail)?;
        let entry = folder.find(io, key_name(key))?;
        if seen.is_some_and(|head| head.version != version_of(&entry.stat)) {
            return Err(StoreError::Changed);
        }
        let mut flags = AtFlags::empty();
        if key.ends_with('/') {
            // If this fails, the folder only stays.
            let _ = folder.open_child(io, entry.name).and_then(|child| child.clear_if_only_uploads(io));
            flags = AtFlags::REMOVEDIR;
        }
        match io.run(|| fs::unlinkat(&folder.0, entry.name, flags)) {
            Ok(()) => folder.sync(io),
            // As in a bucket, a folder outlives its directory marker while something is in it.
            Err(Errno::NOTEMPTY) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

#[async_trait]
impl ReadBackend for LocalBackend {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let after = token.map_or("", |token| &token.0);
        Pool::Store.run(|io| self.list_page(io, prefix, after, limit.unwrap_or(PAGE_KEYS))).await
    }

    async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        let stat = Pool::Store.run(|io| self.open_parent(io, key, IfMissing::Fail)?.stat(io, key_name(key))).await;
        let Some(stat) = found(stat)? else { return Ok(Vec::new()) };
        let Some(suffix) = suffix_of(file_type(&stat)) else { return Ok(Vec::new()) };
        Ok(vec![listed(format!("{key}{suffix}"), &stat)])
    }

    async fn head(&self, key: &str) -> Result<Head> {
        let find = |io: &Blocking| {
            let folder = self.open_parent(io, key, IfMissing::Fail)?;
            let entry = folder.find(io, key_name(key))?;
            // A symlink cannot be opened, and has no extended attributes.
            let opened = io.run(|| fs::openat(&folder.0, entry.name, SAFE_OPEN, Mode::empty())).ok();
            Result::Ok((entry.stat, metadata_of(io, &entry.stat, opened.as_ref())))
        };
        let (stat, metadata) = Pool::Store.run(find).await?;
        Ok(Head { version: version_of(&stat), modified: modified(&stat), metadata, version_id: None })
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        let Get { key, version, range, .. } = get;
        let body = match Pool::Store.run(|io| self.open_version(io, key, version)).await? {
            LocalObject::File(file) => ChunkReader { file, version: version.clone(), unread: range }.into_stream(),
            LocalObject::Link(target) => {
                let part = target.get(range.start as usize..range.end as usize).ok_or(StoreError::Changed)?;
                stream::iter([Ok(Bytes::copy_from_slice(part))]).boxed()
            }
        };
        Ok((body, None))
    }

    fn lists_own_marker(&self) -> bool {
        false
    }

    fn writer(&self) -> Option<&dyn WriteBackend> {
        Some(self)
    }
}

#[async_trait]
impl WriteBackend for LocalBackend {
    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        Progress::current().advance(body.len()).await;
        Pool::Store.run(|io| self.write_object(io, target, &body)).await
    }

    async fn pretend_to_write(&self, key: &str) -> Result<()> {
        let check = |io: &Blocking| {
            let mut existing = paths::folders_above(key).map(|path| self.open_folder(io, path, IfMissing::Fail));
            let folder = existing.find(|opened| !matches!(opened, Err(StoreError::NotFound)));
            let folder = folder.unwrap_or(Err(StoreError::NotFound))?;
            io.run(|| fs::accessat(&folder.0, ".", fs::Access::WRITE_OK, AtFlags::EACCESS))?;
            Err(StoreError::NotFound)
        };
        Pool::Store.run(check).await
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let upload = new_upload_id();
        Pool::Store.run(|io| self.open_upload(io, &target.key, &upload, IfMissing::Create)).await?;
        Ok(upload)
    }

    async fn put_part(&self, target: &PutTarget, upload: &UploadId, part: &Part) -> Result<PartTag> {
        Progress::current().advance(part.body.len()).await;
        let write = |io: &Blocking| {
            let file = self.open_upload(io, &target.key, upload, IfMissing::Fail)?;
            io.run(|| file.write_all_at(&part.body, part.offset))?;
            // A part that was acknowledged is not sent again after a crash.
            io.run(|| file.sync_data())?;
            Ok(PartTag(String::new()))
        };
        Pool::Store.run(write).await
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, _: &[PartTag], size: u64) -> Result<ObjectVersion> {
        let complete = |io: &Blocking| {
            let file = self.open_upload(io, &to.key, upload, IfMissing::Fail)?;
            io.run(|| file.set_len(size))?;
            self.publish_file(io, to, upload, &file)
        };
        Pool::Store.run(complete).await
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        let remove = |io: &Blocking| {
            let folder = self.open_parent(io, key, IfMissing::Fail)?;
            Ok(io.run(|| fs::unlinkat(&folder.0, &upload.0, AtFlags::empty()))?)
        };
        Pool::Store.run(remove).await
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        Pool::Store.run(|io| self.copy_object(io, from, version, target)).await
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        Pool::Store.run(|io| self.delete_object(io, key, seen)).await
    }

    fn known_support(&self, _: Condition) -> Support {
        Support::Enforced
    }

    /// The filesystem has its own limit, which a write then meets. This one keeps a part small enough for memory.
    fn size_limits(&self) -> SizeLimits {
        SizeLimits { parts: 1_000_000, object_bytes: 1 << 50 }
    }

    fn has_real_folders(&self) -> bool {
        true
    }
}

/// The root, or a folder below it. Nothing that is done through it follows a symlink.
struct OpenFolder(OwnedFd);

/// What a folder holds for the last part of a key.
struct FoundEntry<'a> {
    /// The name in the folder, which lacks the key's suffix.
    name: &'a str,
    stat: Stat,
}

impl OpenFolder {
    fn at(io: &Blocking, path: &Path) -> std::io::Result<Self> {
        Ok(Self(io.run(|| fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()))?))
    }

    fn inode(&self, io: &Blocking) -> std::io::Result<u64> {
        Ok(io.run(|| fs::fstat(&self.0))?.st_ino)
    }

    fn open_child(&self, io: &Blocking, name: &str) -> Result<Self> {
        Ok(Self(io.run(|| fs::openat(&self.0, name, OFlags::DIRECTORY | SAFE_OPEN, Mode::empty()))?))
    }

    /// If the folder cannot be made, then either it exists, or opening it will fail.
    fn create_child(&self, io: &Blocking, name: &str) -> Result<()> {
        if io.run(|| fs::mkdirat(&self.0, name, Mode::from_raw_mode(0o777))).is_ok() {
            self.sync(io)?;
        }
        Ok(())
    }

    fn sync(&self, io: &Blocking) -> Result<()> {
        Ok(io.run(|| fs::fsync(&self.0))?)
    }

    fn stat(&self, io: &Blocking, name: &str) -> Result<Stat> {
        match io.run(|| fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW)) {
            Err(Errno::NAMETOOLONG) => Err(StoreError::NotFound),
            outcome => Ok(outcome?),
        }
    }

    fn find<'a>(&self, io: &Blocking, key_name: &'a str) -> Result<FoundEntry<'a>> {
        for suffix in ["/", LINK_SUFFIX, ""] {
            if let Some(name) = key_name.strip_suffix(suffix)
                && let Some(stat) = found(self.stat(io, name))?
                && suffix_of(file_type(&stat)) == Some(suffix)
            {
                return Ok(FoundEntry { name, stat });
            }
        }
        Err(StoreError::NotFound)
    }

    /// What a killed daemon has left must not keep a folder alive. An upload that is still under way finds its file
    /// gone, and begins again.
    fn clear_if_only_uploads(&self, io: &Blocking) -> Result<()> {
        let mut uploads = Vec::new();
        let mut entries = io.run(|| fs::Dir::read_from(&self.0))?;
        while let Some(entry) = io.run(|| entries.next()) {
            match key_from_bytes(entry?.file_name().to_bytes()) {
                name if name == "." || name == ".." => {}
                name if is_upload_id(&name) => uploads.push(name),
                _ => return Ok(()),
            }
        }
        for name in uploads {
            io.run(|| fs::unlinkat(&self.0, name, AtFlags::empty()))?;
        }
        Ok(())
    }

    /// The last part of the entry's key, or `None` if the entry is no object.
    fn key_name_of(&self, io: &Blocking, entry: &fs::DirEntry) -> Option<String> {
        let name = key_from_bytes(entry.file_name().to_bytes());
        if name == "." || name == ".." || name.starts_with(UPLOAD_PREFIX) {
            return None;
        }
        let kind = match entry.file_type() {
            FileType::Unknown => file_type(&self.stat(io, &name).ok()?),
            known => known,
        };
        Some(name + suffix_of(kind)?)
    }
}

/// Reads a range of one version of a file.
struct ChunkReader {
    file: File,
    version: ObjectVersion,
    unread: Range<u64>,
}

impl ChunkReader {
    fn into_stream(self) -> ByteStream {
        let next = |mut reader: Self| async move {
            if reader.unread.is_empty() {
                return Ok(None);
            }
            let chunk = Pool::Store.run(|io| reader.read_chunk(io)).await?;
            Ok(Some((chunk, reader)))
        };
        stream::try_unfold(self, next).boxed()
    }

    fn read_chunk(&mut self, io: &Blocking) -> Result<Bytes> {
        let length = CHUNK_BYTES.min(self.unread.end - self.unread.start);
        let mut chunk = vec![0; length as usize];
        let outcome = io.run(|| self.file.read_exact_at(&mut chunk, self.unread.start));
        // This comes first, because a change also explains a read that came up short.
        check_unchanged(io, &self.file, &self.version)?;
        outcome?;
        self.unread.start += length;
        Ok(chunk.into())
    }
}

/// The last part of a key, with its suffix.
fn key_name(key: &str) -> &str {
    let (_, name) = paths::split(key);
    name
}

fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

/// What the key of such a file ends with. Devices, sockets and FIFOs have no key.
fn suffix_of(kind: FileType) -> Option<&'static str> {
    match kind {
        FileType::RegularFile => Some(""),
        FileType::Directory => Some("/"),
        FileType::Symlink => Some(LINK_SUFFIX),
        _ => None,
    }
}

/// The ctime is in it because an mtime can be set back.
fn version_of(stat: &Stat) -> ObjectVersion {
    let etag = format!("{:x}-{:x}-{:x}.{:x}", stat.st_ino, modified(stat).0, stat.st_ctime, stat.st_ctime_nsec);
    ObjectVersion::new(&etag, stat.st_size as u64)
}

fn listed(key: String, stat: &Stat) -> Listed {
    Listed { key, version: version_of(stat), modified: modified(stat) }
}

/// A file can change in place, so its version is checked after its bytes are read.
fn check_unchanged(io: &Blocking, file: &File, version: &ObjectVersion) -> Result<Stat> {
    let stat = io.run(|| fs::fstat(file))?;
    if version_of(&stat) == *version { Ok(stat) } else { Err(StoreError::Changed) }
}

fn new_upload_id() -> UploadId {
    UploadId(format!("{UPLOAD_PREFIX}{:016x}", fastrand::u64(..)))
}

fn is_upload_id(name: &str) -> bool {
    name.strip_prefix(UPLOAD_PREFIX).is_some_and(|id| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
