//! Files that can be checked without keeping a copy, and that no disk can compress.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::BenchHost;

const CHUNK_BYTES: usize = 1 << 20;

/// Each file repeats a random chunk of its own, stamped with the position.
fn each_chunk(
    seed: usize,
    size: u64,
    host: &dyn BenchHost,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES.min(size as usize).max(8)];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut chunk);
    for offset in (0..size).step_by(CHUNK_BYTES) {
        host.go_on()?;
        chunk[..8].copy_from_slice(&offset.to_le_bytes());
        take(&chunk[..CHUNK_BYTES.min((size - offset) as usize)])?;
    }
    Ok(())
}

pub fn write(path: &Path, seed: usize, size: u64, host: &dyn BenchHost) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    each_chunk(seed, size, host, |chunk| file.write_all(chunk))
}

/// It reads the whole file even after a difference, because the reading is timed.
pub fn is_intact(path: &Path, seed: usize, size: u64, host: &dyn BenchHost) -> io::Result<bool> {
    let mut file = File::open(path)?;
    if file.metadata()?.len() != size {
        return Ok(false);
    }
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut is_intact = true;
    each_chunk(seed, size, host, |expected| {
        let found = &mut buffer[..expected.len()];
        file.read_exact(found)?;
        is_intact &= found == expected;
        Ok(())
    })?;
    Ok(is_intact)
}
