//! Files that can be checked without keeping a copy, and that no disk can compress.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use super::Stage;

const CHUNK_BYTES: usize = 1 << 20;

/// Each file repeats a random chunk of its own, stamped with the position.
fn each_chunk(
    seed: usize,
    size: u64,
    stage: &dyn Stage,
    mut take: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES.min(size as usize).max(8)];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut chunk);
    (0..size).step_by(CHUNK_BYTES).try_for_each(|offset| {
        chunk[..8].copy_from_slice(&offset.to_le_bytes());
        stage.go_on().and_then(|()| take(&chunk[..CHUNK_BYTES.min((size - offset) as usize)]))
    })
}

pub fn write(path: &Path, seed: usize, size: u64, stage: &dyn Stage) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    each_chunk(seed, size, stage, |chunk| file.write_all(chunk))
}

pub fn is_intact(path: &Path, seed: usize, size: u64, stage: &dyn Stage) -> io::Result<bool> {
    let (mut file, mut read) = (File::open(path)?, vec![0; CHUNK_BYTES]);
    if file.metadata()?.len() != size {
        return Ok(false);
    }
    let mut is_intact = true;
    each_chunk(seed, size, stage, |chunk| {
        file.read_exact(&mut read[..chunk.len()]).map(|()| is_intact &= read[..chunk.len()] == *chunk)
    })?;
    Ok(is_intact)
}
