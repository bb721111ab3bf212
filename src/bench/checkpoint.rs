//! A checkpoint burst: every rank saves at once, and later restores at once.

use std::io;
use std::path::Path;

use serde::Serialize;

use super::{BenchHost, data, on_threads};
use crate::clock::Instant;

/// The first two times count from the first write.
#[derive(Serialize)]
pub struct CheckpointResult {
    pub ranks: usize,
    pub bytes: u64,
    pub close_seconds: f64,
    pub durable_seconds: f64,
    pub restore_seconds: f64,
    pub intact: bool,
}

impl CheckpointResult {
    /// The name and the seconds of each phase.
    pub fn phases(&self) -> [(&'static str, f64); 3] {
        [
            ("until closed", self.close_seconds),
            ("until durable", self.durable_seconds),
            ("restore and check", self.restore_seconds),
        ]
    }
}

pub fn checkpoint(
    folder: &Path,
    ranks: usize,
    bytes_per_rank: u64,
    host: &dyn BenchHost,
) -> io::Result<CheckpointResult> {
    let shard = |rank: usize| folder.join(format!("rank-{rank}"));
    host.announce("checkpoint: saving");
    let started = Instant::now();
    on_threads(ranks, |rank| data::write(&shard(rank), rank, bytes_per_rank, host))?;
    let close_seconds = started.elapsed().as_secs_f64();
    host.make_durable(folder)?;
    let durable_seconds = started.elapsed().as_secs_f64();
    host.announce("checkpoint: restoring");
    host.make_cold(folder)?;
    let started = Instant::now();
    let are_intact = on_threads(ranks, |rank| data::is_intact(&shard(rank), rank, bytes_per_rank, host))?;
    Ok(CheckpointResult {
        ranks,
        bytes: ranks as u64 * bytes_per_rank,
        close_seconds,
        durable_seconds,
        restore_seconds: started.elapsed().as_secs_f64(),
        intact: !are_intact.contains(&false),
    })
}
