//! The results of `vfs`, in the kernel's terms.

use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyEmpty,
    ReplyEntry, ReplyOpen,
};

use crate::vfs::{Found, Lookup, OpenMode, Opened, Result, Stat};

/// Buffered readers size their reads by this.
const PREFERRED_IO_BYTES: u32 = 4096;
/// The kernel cannot count much further, and asking once a year costs nothing.
const LONGEST_TTL: Duration = Duration::from_secs(365 * 86_400);
/// Inode numbers are never reused.
pub const GENERATION: Generation = Generation(0);

pub fn ttl(span: Duration) -> Duration {
    span.min(LONGEST_TTL)
}

pub fn file_type(type_bits: u32) -> FileType {
    match type_bits {
        libc::S_IFLNK => FileType::Symlink,
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFIFO => FileType::NamedPipe,
        libc::S_IFSOCK => FileType::Socket,
        libc::S_IFCHR => FileType::CharDevice,
        libc::S_IFBLK => FileType::BlockDevice,
        _ => FileType::RegularFile,
    }
}

/// With inode 0 it is a negative entry.
const NOTHING: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: UNIX_EPOCH,
    mtime: UNIX_EPOCH,
    ctime: UNIX_EPOCH,
    crtime: UNIX_EPOCH,
    kind: FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: PREFERRED_IO_BYTES,
    flags: 0,
};

pub fn attributes(stat: &Stat) -> FileAttr {
    FileAttr {
        ino: INodeNo(stat.inode.0),
        size: stat.size,
        blocks: stat.size.div_ceil(512),
        atime: stat.atime.into(),
        mtime: stat.mtime.into(),
        ctime: stat.ctime.into(),
        kind: file_type(stat.type_bits),
        perm: stat.permissions as u16,
        // For a folder, 1 tells `find` that the number of subfolders is unknown.
        nlink: stat.is_linked.into(),
        uid: stat.uid,
        gid: stat.gid,
        rdev: stat.device,
        ..NOTHING
    }
}

pub fn entry(reply: ReplyEntry, outcome: Result<Lookup>) {
    match outcome {
        Ok(Lookup::Found(Found { stat, name_valid_for })) => {
            reply.entry_with_ttls(&ttl(stat.valid_for), &ttl(name_valid_for), &attributes(&stat), GENERATION);
        }
        Ok(Lookup::Absent { valid_for }) if valid_for.is_zero() => reply.error(Errno::ENOENT),
        Ok(Lookup::Absent { valid_for }) => reply.entry(&ttl(valid_for), &NOTHING, GENERATION),
        Err(error) => reply.error(error.into()),
    }
}

pub fn stat(reply: ReplyAttr, outcome: Result<Stat>) {
    match outcome {
        Ok(stat) => reply.attr(&ttl(stat.valid_for), &FileAttr { ino: INodeNo(stat.number.0), ..attributes(&stat) }),
        Err(error) => reply.error(error.into()),
    }
}

pub fn done(reply: ReplyEmpty, outcome: Result<()>) {
    match outcome {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(error.into()),
    }
}

fn open_flags(opened: &Opened, mode: OpenMode) -> FopenFlags {
    let mut flags = FopenFlags::empty();
    flags.set(FopenFlags::FOPEN_NOFLUSH, !mode.writes());
    flags.set(FopenFlags::FOPEN_DIRECT_IO, opened.is_direct);
    // An inode's bytes change only through this kernel. With passthrough the flag is an error.
    flags.set(FopenFlags::FOPEN_KEEP_CACHE, opened.backing.is_none() && opened.keeps_pages);
    flags
}

pub fn opened(reply: ReplyOpen, opened: &Opened, mode: OpenMode) {
    let handle = FileHandle(opened.handle.0);
    let flags = open_flags(opened, mode);
    let Some(backing) = &opened.backing else { return reply.opened(handle, flags) };
    // SAFETY: `backing` keeps the id open, and gets it back below.
    let id = unsafe { reply.wrap_backing(backing.id()) };
    reply.opened_passthrough(handle, flags, &id);
    id.into_raw();
}

pub fn created(reply: ReplyCreate, Found { stat, name_valid_for }: &Found, opened: &Opened, mode: OpenMode) {
    // With passthrough, fuser takes one time for the name and the attributes.
    let valid_for = ttl(stat.valid_for.min(*name_valid_for));
    let attributes = attributes(stat);
    let handle = FileHandle(opened.handle.0);
    let flags = open_flags(opened, mode);
    let Some(backing) = &opened.backing else {
        return reply.created(&valid_for, &attributes, GENERATION, handle, flags);
    };
    // SAFETY: `backing` keeps the id open, and gets it back below.
    let id = unsafe { reply.wrap_backing(backing.id()) };
    reply.created_passthrough(&valid_for, &attributes, GENERATION, handle, flags, &id);
    id.into_raw();
}
