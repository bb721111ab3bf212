//! A few bytes in a file with no name, so that they can be kept like any other descriptor.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;

/// It never changes. A new one replaces it, whole or not at all.
pub fn write(bytes: &[u8]) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create("tierfs-kept", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    Ok(file.into())
}

pub fn read(descriptor: &OwnedFd) -> io::Result<Vec<u8>> {
    let file = File::from(descriptor.try_clone()?);
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    // Every process that holds it shares its offset.
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}
