//! A few bytes in a file with no name, so that they can be kept like any other descriptor.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;

/// A note never changes. A new one replaces it, whole or not at all.
pub fn write(bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create("tierfs-note", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    Ok(file.into())
}

pub fn read(note: &OwnedFd) -> io::Result<Vec<u8>> {
    let file = File::from(note.try_clone()?);
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    // Every process that holds the note shares its offset.
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}
