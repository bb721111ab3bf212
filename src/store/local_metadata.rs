//! The metadata of a file or folder in a local source.
//!
//! Its permission bits and its mtime are the real ones. It belongs to whoever runs the mount, and never gets set-id
//! bits. So all else is in extended attributes, and is not kept on a filesystem that has none.

use std::fs::File;
use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode, Stat};

use super::error::Result;
use super::object::{Attributes, Metadata, SET_ID_BITS};
use crate::clock::Timestamp;
use crate::runtime::Blocking;

const WRITER: &str = "user.tierfs.writer";
const MODE: &str = "user.tierfs.mode";
const UID: &str = "user.tierfs.uid";
const GID: &str = "user.tierfs.gid";
/// A file's time says nothing of when it was stored, so this covers all entries of its folder.
const HAS_ENTRIES: &str = "user.tierfs.entries";
const MAX_VALUE_BYTES: usize = 128;

pub fn modified(stat: &Stat) -> Timestamp {
    Timestamp::from_parts(stat.st_mtime, stat.st_mtime_nsec as i64)
}

fn is_folder(stat: &Stat) -> bool {
    FileType::from_raw_mode(stat.st_mode) == FileType::Directory
}

/// An extended attribute outlasts a change in place, so the writer counts only while the file is still like this.
fn state_of(stat: &Stat) -> String {
    format!("{:x}-{:x}-{:x} ", stat.st_ino, stat.st_size, modified(stat).0)
}

/// The daemon must be able to go on using it.
fn real_permissions(mode: u32, stat: &Stat) -> u32 {
    mode & 0o777 | if is_folder(stat) { 0o700 } else { 0o400 }
}

/// `opened` is the file that `stat` is about, if that could be opened.
pub fn metadata_of(io: &Blocking, stat: &Stat, opened: Option<&OwnedFd>) -> Metadata {
    let text = |name| {
        let mut value = [0; MAX_VALUE_BYTES];
        let file = opened?;
        let length = io.run(|| fs::fgetxattr(file, name, &mut value)).ok()?;
        String::from_utf8(value[..length].to_vec()).ok()
    };
    let number = |name| text(name)?.parse().ok().filter(|number| *number != u32::MAX);
    // A chmod that has not gone through tierfs wins.
    let mode = number(MODE).filter(|mode| real_permissions(*mode, stat) == stat.st_mode & 0o777);
    let attributes = Attributes {
        mode: mode.or(Some(stat.st_mode & !SET_ID_BITS)),
        uid: number(UID).or(Some(stat.st_uid)),
        gid: number(GID).or(Some(stat.st_gid)),
        mtime: Some(modified(stat)),
    };
    Metadata {
        attributes,
        writer: text(WRITER).and_then(|value| Some(value.strip_prefix(&state_of(stat))?.to_owned())),
        written: None,
        entries_since: text(HAS_ENTRIES).map(|_| Timestamp::LONG_AGO),
    }
}

/// What `metadata` lacks stays as it is.
pub fn set_metadata(io: &Blocking, file: &File, metadata: &Metadata) -> Result<()> {
    let Metadata { attributes, writer, entries_since, .. } = metadata;
    if let Some(time) = attributes.mtime {
        io.run(|| file.set_modified(time.into()))?;
    }
    let stat = io.run(|| fs::fstat(file))?;
    let values = [
        (WRITER, writer.as_ref().filter(|_| !is_folder(&stat)).map(|writer| state_of(&stat) + writer)),
        (MODE, attributes.mode.map(|mode| mode.to_string())),
        (UID, attributes.uid.map(|uid| uid.to_string())),
        (GID, attributes.gid.map(|gid| gid.to_string())),
        (HAS_ENTRIES, entries_since.map(|_| "1".to_owned())),
    ];
    // Before the mode, which may forbid it.
    for (name, value) in values {
        if let Some(value) = value {
            let _ = io.run(|| fs::fsetxattr(file, name, value.as_bytes(), fs::XattrFlags::empty()));
        }
    }
    if let Some(mode) = attributes.mode {
        io.run(|| fs::fchmod(file, Mode::from_raw_mode(real_permissions(mode, &stat))))?;
    }
    Ok(())
}
