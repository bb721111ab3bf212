//! Cached opens on the `Vfs` alone.
//!
//! A machine with few cores cannot show that a lock would hold up one with many. So this also counts which locks the
//! opens take: one that they all take is a wall, however short it is held.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use anyhow::bail;
use tokio::runtime::Runtime;

use crate::backing::NoPassthrough;
use crate::clock::Instant;
use crate::config::{self, Role};
use crate::daemon::Node;
use crate::namespace::InodeId;
use crate::sync::census::{self, Census, LockId};
use crate::vfs::{Caller, Lookup, OpenMode};

const FILES: usize = 10_000;
const FILE_BYTES: u64 = 4096;
const OPENS: usize = 640_000;

/// A node whose files are all cached. They are in one folder, which is the hardest case for its locks.
struct CachedDataset {
    node: Node,
    files: Vec<InodeId>,
    runtime: Runtime,
    _folder: tempfile::TempDir,
}

impl CachedDataset {
    fn new(count: usize) -> anyhow::Result<Self> {
        let folder = tempfile::tempdir()?;
        let root = folder.path();
        fs::create_dir_all(root.join("source/train"))?;
        for number in 0..count {
            fs::write(root.join(format!("source/train/{number}")), [7; FILE_BYTES as usize])?;
        }
        let config = "source = 'source'\nmountpoint = 'mnt'\ncache-dir = 'cache'\nprefetch = 'off'\nlog-level = 'error'\n\
                      [[datasets]]\nname = 'train'\npath = 'train'";
        fs::write(root.join("tierfs.toml"), config)?;
        let settings = config::read_file(&root.join("tierfs.toml"))?.settings(Role::Mount)?;
        let runtime = Runtime::new()?;
        let (node, _) = runtime.block_on(Node::open(settings, Default::default()))?;
        let mut dataset = Self { node, files: Vec::new(), runtime, _folder: folder };
        let train = dataset.look_up(InodeId::ROOT, "train")?;
        for number in 0..count {
            let file = dataset.look_up(train, &number.to_string())?;
            dataset.runtime.block_on(dataset.read(file))?;
            dataset.files.push(file);
        }
        Ok(dataset)
    }

    fn look_up(&self, parent: InodeId, name: &str) -> anyhow::Result<InodeId> {
        match self.runtime.block_on(self.node.vfs.tree.lookup(parent, name, Caller::default(), || None))? {
            Lookup::Found(found) => Ok(found.stat.inode),
            Lookup::Absent { .. } => bail!("{name} is missing"),
        }
    }

    async fn read(&self, file: InodeId) -> anyhow::Result<()> {
        let files = &self.node.vfs.files;
        let opened = files.open(file, OpenMode(libc::O_RDONLY), Caller::default(), &NoPassthrough).await?;
        let pieces = files.read(opened.handle, 0..FILE_BYTES).await?;
        files.release(opened.handle);
        anyhow::ensure!(pieces.iter().map(|piece| piece.len() as u64).sum::<u64>() == FILE_BYTES, "a short read");
        Ok(())
    }

    /// Reads random files, and returns what each thread has seen of the locks.
    fn read_from(&self, threads: usize, opens: usize, counts_locks: bool) -> anyhow::Result<Vec<Census>> {
        let work = |seed: usize| {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            census::begin(counts_locks);
            self.runtime.block_on(async {
                for _ in 0..opens / threads {
                    self.read(self.files[random.usize(..self.files.len())]).await?;
                }
                anyhow::Ok(census::end())
            })
        };
        std::thread::scope(|scope| {
            let running: Vec<_> = (0..threads).map(|seed| scope.spawn(move || work(seed))).collect();
            running.into_iter().map(|thread| thread.join().expect("a reader has panicked")).collect()
        })
    }

    /// How often the busiest lock is taken, for each open.
    fn busiest_lock(&self, threads: usize, opens: usize) -> anyhow::Result<f64> {
        let mut by_all_threads = HashMap::<LockId, u64>::new();
        for (lock, times) in self.read_from(threads, opens, true)?.into_iter().flat_map(|census| census.taken) {
            *by_all_threads.entry(lock).or_default() += times;
        }
        Ok(by_all_threads.into_values().max().unwrap_or(0) as f64 / opens as f64)
    }
}

pub fn print_table() -> anyhow::Result<()> {
    let dataset = CachedDataset::new(FILES)?;
    println!("| threads | opens a second | share of the threads' time spent waiting for locks |");
    println!("|---:|---:|---:|");
    for threads in [1, 2, 4, 8, 16, 32, 64] {
        let started = Instant::now();
        let seen = dataset.read_from(threads, OPENS, false)?;
        let seconds = started.elapsed().as_secs_f64();
        let waited: Duration = seen.iter().map(|census| census.waited).sum();
        let percent = 100.0 * waited.as_secs_f64() / seconds / threads as f64;
        println!("| {threads} | {:.0} | {percent:.2}% |", OPENS as f64 / seconds);
    }
    println!("The busiest lock is taken {:.3} times for each open.", dataset.busiest_lock(8, OPENS)?);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_lock_is_common_to_the_opens_reads_and_closes_of_cached_files() {
        let times_an_open = CachedDataset::new(500).unwrap().busiest_lock(2, 5000).unwrap();
        assert!(times_an_open > 0.0 && times_an_open < 0.2, "one lock is taken {times_an_open} times for each open");
    }
}
