//! A local folder as a store. object_store's `LocalFileSystem` hides names such as `x#1` and follows
//! symlinks out of its root, so this walks down from the root one name at a time instead.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};

use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::backend::{Backend, ByteStream, Get, Part};
use super::checksum::Checksum;
use super::error::{Result, StoreError, found};
use super::object::{
    Attributes, Head, Listed, Metadata, ObjectVersion, Page, PageToken, PartTag, PutTarget, UploadId, key_from_bytes,
};
use super::{LINK_SUFFIX, Progress};
use crate::clock::Timestamp;
use crate::paths;
use crate::runtime::legacy_blocking;

/// Every page reads the whole directory, so pages are large.
const PAGE_KEYS: usize = 50_000;
const CHUNK_BYTES: u64 = 1 << 20;
const UPLOAD_PREFIX: &str = ".tierfs-upload-";
const SAFE_OPEN: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

pub struct Local {
    root: OwnedFd,
}

fn modified(stat: &Stat) -> Timestamp {
    Timestamp::from_parts(stat.st_mtime, stat.st_mtime_nsec as i64)
}

/// The ctime is in it because an mtime can be set back.
fn version_of(stat: &Stat) -> ObjectVersion {
    let etag = format!("{:x}-{:x}-{:x}.{:x}", stat.st_ino, modified(stat).0, stat.st_ctime, stat.st_ctime_nsec);
    ObjectVersion::new(&etag, stat.st_size as u64)
}

fn suffix_of(kind: FileType) -> Option<&'static str> {
    match kind {
        FileType::RegularFile => Some(""),
        FileType::Directory => Some("/"),
        FileType::Symlink => Some(LINK_SUFFIX),
        _ => None,
    }
}

fn stat(folder: &OwnedFd, name: &str) -> Result<Stat> {
    match fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NAMETOOLONG) => Err(StoreError::NotFound),
        other => Ok(other?),
    }
}

/// The directory entry behind the last part of a key.
fn find<'a>(folder: &OwnedFd, key_name: &'a str) -> Result<(&'a str, Stat)> {
    for suffix in ["/", LINK_SUFFIX, ""] {
        if let Some(name) = key_name.strip_suffix(suffix)
            && let Some(stat) = found(stat(folder, name))?
            && suffix_of(FileType::from_raw_mode(stat.st_mode)) == Some(suffix)
        {
            return Ok((name, stat));
        }
    }
    Err(StoreError::NotFound)
}

/// The mode and time only: a folder's files belong to whoever runs the mount.
fn apply(file: &File, attributes: &Attributes) -> Result<()> {
    if let Some(mode) = attributes.mode {
        let kept_for_us = if file.metadata()?.is_dir() { 0o700 } else { 0o400 };
        fs::fchmod(file, Mode::from_raw_mode(mode & 0o777 | kept_for_us))?;
    }
    attributes.mtime.map_or(Ok(()), |time| Ok(file.set_modified(time.into())?))
}

impl Local {
    pub fn open(root: &Path) -> std::io::Result<Self> {
        Ok(Self { root: fs::open(root, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())? })
    }

    fn folder(&self, path: &str, create: bool) -> Result<OwnedFd> {
        let open = |at: &OwnedFd, name| fs::openat(at, name, OFlags::DIRECTORY | SAFE_OPEN, Mode::empty());
        let mut folder = open(&self.root, ".")?;
        for name in path.split_terminator('/') {
            if name == ".." {
                return Err(StoreError::NotFound);
            }
            if create && fs::mkdirat(&folder, name, Mode::from_raw_mode(0o777)).is_ok() {
                fs::fsync(&folder)?;
            }
            folder = open(&folder, name)?;
        }
        Ok(folder)
    }

    fn parent<'a>(&self, key: &'a str, create: bool) -> Result<(OwnedFd, &'a str)> {
        let (folder, name) = paths::split(key);
        Ok((self.folder(folder, create)?, name))
    }

    fn list_now(&self, prefix: &str, after: &str, limit: usize) -> Result<Page> {
        let (path, start) = prefix.split_at(prefix.rfind('/').map_or(0, |slash| slash + 1));
        let Some(folder) = found(self.folder(path, false))? else { return Ok(Page::default()) };
        let (mut names, mut more) = (BTreeSet::new(), false);
        for entry in fs::Dir::read_from(&folder)? {
            let entry = entry?;
            let name = key_from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                FileType::Unknown => {
                    stat(&folder, &name).map_or(FileType::Unknown, |it| FileType::from_raw_mode(it.st_mode))
                }
                known => known,
            };
            let hidden = name == "." || name == ".." || name.starts_with(UPLOAD_PREFIX);
            let Some(key_name) = suffix_of(kind).filter(|_| !hidden).map(|suffix| name + suffix) else { continue };
            if key_name.starts_with(start) && key_name.as_str() > after && names.insert(key_name) && names.len() > limit
            {
                more = names.pop_last().is_some();
            }
        }
        let next = names.last().filter(|_| more).cloned().map(PageToken);
        let mut items = Vec::new();
        for name in names {
            let key = format!("{path}{name}");
            if name.contains('\0') {
                items.push(Listed { key, ..Listed::default() });
            } else if let Some((_, stat)) = found(find(&folder, &name))? {
                items.push(Listed { key, version: version_of(&stat), modified: modified(&stat) });
            }
        }
        Ok(Page { items, next })
    }

    fn open_version(&self, key: &str, version: &ObjectVersion) -> Result<Content> {
        let (folder, key_name) = self.parent(key, false)?;
        let (name, stat) = find(&folder, key_name)?;
        if version_of(&stat) != *version {
            return Err(StoreError::Changed);
        }
        Ok(match FileType::from_raw_mode(stat.st_mode) {
            FileType::Symlink => Content::Link(fs::readlinkat(&folder, name, Vec::new())?.into_bytes().into()),
            _ => Content::File(fs::openat(&folder, name, SAFE_OPEN, Mode::empty())?.into()),
        })
    }

    fn open_upload(&self, key: &str, upload: &UploadId, flags: OFlags) -> Result<File> {
        let (folder, _) = self.parent(key, flags.contains(OFlags::CREATE))?;
        Ok(fs::openat(folder, &upload.0, flags | OFlags::WRONLY | SAFE_OPEN, Mode::from_raw_mode(0o666))?.into())
    }

    /// Renames a finished upload into place, or removes it.
    fn publish(&self, target: &PutTarget, upload: &UploadId, suffix: &str) -> Result<ObjectVersion> {
        let (folder, key_name) = self.parent(&target.key, false)?;
        let name = key_name.strip_suffix(suffix).unwrap_or(key_name);
        let current = found(find(&folder, key_name))?.map(|(_, stat)| version_of(&stat));
        let renamed = match target.expect.allows(current.as_ref()) {
            true => fs::renameat(&folder, &upload.0, &folder, name).map_err(StoreError::from),
            false => Err(StoreError::Changed),
        };
        if renamed.is_err() {
            let _ = fs::unlinkat(&folder, &upload.0, AtFlags::empty());
        }
        renamed?;
        fs::fsync(&folder)?;
        Ok(version_of(&stat(&folder, name)?))
    }

    fn publish_file(&self, target: &PutTarget, upload: &UploadId, file: &File) -> Result<ObjectVersion> {
        apply(file, &target.metadata.attributes)?;
        file.sync_all()?;
        self.publish(target, upload, "")
    }

    fn put_now(&self, target: &PutTarget, body: &[u8]) -> Result<ObjectVersion> {
        let upload = new_upload();
        if target.key.ends_with('/') {
            apply(&self.folder(&target.key, true)?.into(), &target.metadata.attributes)?;
            return Ok(ObjectVersion::default());
        }
        if target.key.ends_with(LINK_SUFFIX) {
            fs::symlinkat(body, self.parent(&target.key, true)?.0, &upload.0)?;
            return self.publish(target, &upload, LINK_SUFFIX);
        }
        let mut file = self.open_upload(&target.key, &upload, OFlags::CREATE)?;
        file.write_all(body)?;
        self.publish_file(target, &upload, &file)
    }
}

enum Content {
    File(File),
    Link(Bytes),
}

fn new_upload() -> UploadId {
    UploadId(format!("{UPLOAD_PREFIX}{:016x}", fastrand::u64(..)))
}

/// A file can change in place, so its version is checked after its bytes are read.
fn still(file: &File, version: &ObjectVersion) -> Result<()> {
    if version_of(&fs::fstat(file)?) == *version { Ok(()) } else { Err(StoreError::Changed) }
}

#[async_trait]
impl Backend for Local {
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        legacy_blocking(|| self.list_now(prefix, token.map_or("", |token| &token.0), limit.unwrap_or(PAGE_KEYS)))
    }

    async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        let stat = found(legacy_blocking(|| self.parent(key, false).and_then(|(folder, name)| stat(&folder, name))))?;
        let listed = stat.and_then(|stat| {
            let key = format!("{key}{}", suffix_of(FileType::from_raw_mode(stat.st_mode))?);
            Some(Listed { key, version: version_of(&stat), modified: modified(&stat) })
        });
        Ok(listed.into_iter().collect())
    }

    fn has_real_folders(&self) -> bool {
        true
    }

    async fn head(&self, key: &str) -> Result<Head> {
        let (_, stat) = legacy_blocking(|| self.parent(key, false).and_then(|(folder, name)| find(&folder, name)))?;
        let attributes = Attributes {
            mode: Some(stat.st_mode),
            uid: Some(stat.st_uid),
            gid: Some(stat.st_gid),
            mtime: Some(modified(&stat)),
        };
        let metadata = Metadata { attributes, ..Metadata::default() };
        Ok(Head { version: version_of(&stat), metadata, version_id: None })
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        let Get { key, version, range, .. } = get;
        let file = match legacy_blocking(|| self.open_version(key, version))? {
            Content::File(file) => file,
            Content::Link(target) => {
                let part = target.get(range.start as usize..range.end as usize).ok_or(StoreError::Changed)?;
                return Ok((stream::iter([Ok(Bytes::copy_from_slice(part))]).boxed(), None));
            }
        };
        let version = version.clone();
        let chunks = range.clone().step_by(CHUNK_BYTES as usize).map(move |offset| {
            let mut chunk = vec![0; CHUNK_BYTES.min(range.end - offset) as usize];
            let read = legacy_blocking(|| file.read_exact_at(&mut chunk, offset));
            still(&file, &version)?;
            Ok(read.map(|()| chunk.into())?)
        });
        Ok((stream::iter(chunks).boxed(), None))
    }

    async fn put(&self, target: &PutTarget, body: Bytes) -> Result<ObjectVersion> {
        Progress::current().advance(body.len()).await;
        legacy_blocking(|| self.put_now(target, &body))
    }

    async fn begin_upload(&self, target: &PutTarget) -> Result<UploadId> {
        let upload = new_upload();
        legacy_blocking(|| self.open_upload(&target.key, &upload, OFlags::CREATE)).map(|_| upload)
    }

    async fn put_part(&self, key: &str, upload: &UploadId, part: &Part) -> Result<PartTag> {
        Progress::current().advance(part.body.len()).await;
        legacy_blocking(|| {
            let file = self.open_upload(key, upload, OFlags::empty())?;
            file.write_all_at(&part.body, part.offset)?;
            // A part that was acknowledged is not sent again after a crash.
            file.sync_data()?;
            Ok(PartTag(String::new()))
        })
    }

    async fn complete(&self, to: &PutTarget, upload: &UploadId, _: &[PartTag], size: u64) -> Result<ObjectVersion> {
        legacy_blocking(|| {
            let file = self.open_upload(&to.key, upload, OFlags::empty())?;
            file.set_len(size)?;
            self.publish_file(to, upload, &file)
        })
    }

    async fn abort(&self, key: &str, upload: &UploadId) -> Result<()> {
        legacy_blocking(|| Ok(fs::unlinkat(self.parent(key, false)?.0, &upload.0, AtFlags::empty())?))
    }

    async fn copy(&self, from: &str, version: &ObjectVersion, target: &PutTarget) -> Result<ObjectVersion> {
        legacy_blocking(|| match self.open_version(from, version)? {
            Content::Link(link) => self.put_now(target, &link),
            Content::File(file) if from == target.key => {
                apply(&file, &target.metadata.attributes)?;
                Ok(version_of(&fs::fstat(&file)?))
            }
            Content::File(file) => {
                let upload = new_upload();
                let mut copy = self.open_upload(&target.key, &upload, OFlags::CREATE)?;
                std::io::copy(&mut (&file).take(version.size), &mut copy)?;
                still(&file, version)?;
                let stat = fs::fstat(&file)?;
                apply(
                    &copy,
                    &Attributes { mode: Some(stat.st_mode), mtime: Some(modified(&stat)), ..Attributes::default() },
                )?;
                self.publish_file(target, &upload, &copy)
            }
        })
    }

    async fn delete(&self, key: &str, seen: Option<&Head>) -> Result<()> {
        legacy_blocking(|| {
            let (folder, key_name) = self.parent(key, false)?;
            let flags = if key.ends_with('/') { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            let (name, stat) = find(&folder, key_name)?;
            if seen.is_some_and(|head| head.version != version_of(&stat)) {
                return Err(StoreError::Changed);
            }
            match fs::unlinkat(&folder, name, flags) {
                // As in a bucket, a folder outlives its marker while something is in it.
                Err(Errno::NOTEMPTY) => Ok(()),
                other => Ok(other.and_then(|()| fs::fsync(&folder))?),
            }
        })
    }
}
