//! Workloads that only read.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use anyhow::{Context, ensure};
use fastrand::Rng;
use memmap2::Mmap;

use super::{Workload, in_mount};
use crate::support::*;

/// A key and its content.
pub type Sample = (String, Vec<u8>);

/// Leaves the daemon some of a small machine's cores. Nothing depends on it.
fn pace(millis: u64) {
    std::thread::sleep(Duration::from_millis(millis));
}

/// With such long names, a listing takes several system calls.
pub fn small_samples() -> Vec<Sample> {
    (0..200).map(|index| (format!("small/{index:_<240}"), bytes(index, 1 + index as usize * KIB))).collect()
}

pub fn large_samples() -> Vec<Sample> {
    (0..4).map(|index| (format!("large/{index}"), bytes(1000 + index, 9 * MIB + 1))).collect()
}

/// Opens, reads and closes whole files.
pub struct Reader {
    samples: Vec<Sample>,
}

impl Reader {
    pub fn new(samples: Vec<Sample>) -> Self {
        Self { samples }
    }
}

impl Workload for Reader {
    fn step(&mut self, random: &mut Rng) -> anyhow::Result<()> {
        // Half of the reads go to a few files, which so stay cached while the others are evicted.
        let among = if random.bool() { self.samples.len().div_ceil(20) } else { self.samples.len() };
        let (key, content) = &self.samples[random.usize(..among)];
        let read = fs::read(in_mount(key)).with_context(|| format!("read {key}"))?;
        ensure!(read == *content, "read {key}: wrong bytes");
        pace(2 + content.len() as u64 / 30_000);
        Ok(())
    }
}

enum Access {
    Descriptor(File),
    /// Its descriptor is closed.
    Mapping(Mmap),
}

struct Held {
    sample: Sample,
    access: Access,
}

impl Held {
    fn open(sample: Sample, maps: bool) -> anyhow::Result<Self> {
        let file = File::open(in_mount(&sample.0))?;
        // SAFETY: nothing changes the samples.
        let access = if maps { Access::Mapping(unsafe { Mmap::map(&file) }?) } else { Access::Descriptor(file) };
        Ok(Self { sample, access })
    }

    fn check(&self, range: Range<usize>) -> anyhow::Result<()> {
        let content = &self.sample.1;
        match &self.access {
            Access::Mapping(mapping) => ensure!(mapping[range.clone()] == content[range], "wrong bytes in the mapping"),
            Access::Descriptor(file) => {
                ensure!(file.metadata().context("fstat")?.len() == content.len() as u64, "wrong size");
                // So that the read does not end in the page cache.
                rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).context("fadvise")?;
                let mut piece = vec![0; range.len()];
                file.read_exact_at(&mut piece, range.start as u64).context("pread")?;
                ensure!(piece == content[range], "wrong bytes from pread");
            }
        }
        Ok(())
    }
}

/// Reads pieces through descriptors and mappings that outlive many daemons.
pub struct Holder {
    small: Vec<Sample>,
    large: Vec<Sample>,
    held: Vec<Held>,
}

impl Holder {
    const FILES: usize = 16;
    /// The first few are never replaced.
    const PERMANENT: usize = 4;

    pub fn new() -> Self {
        Self { small: small_samples(), large: large_samples(), held: Vec::new() }
    }

    fn open(&self, slot: usize, random: &mut Rng) -> anyhow::Result<Held> {
        let samples = if slot < 2 { &self.large } else { &self.small };
        let sample = &samples[random.usize(..samples.len())];
        Held::open(sample.clone(), slot % 2 == 1).with_context(|| format!("open {}", sample.0))
    }
}

impl Workload for Holder {
    fn step(&mut self, random: &mut Rng) -> anyhow::Result<()> {
        while self.held.len() < Self::FILES {
            self.held.push(self.open(self.held.len(), random)?);
        }
        let slot = random.usize(..Self::FILES);
        if slot >= Self::PERMANENT && random.u8(..10) == 0 {
            self.held[slot] = self.open(slot, random)?;
        }
        let held = &self.held[slot];
        let (key, content) = &held.sample;
        let start = random.usize(..content.len());
        let range = start..content.len().min(start + random.usize(1..200 * KIB));
        held.check(range.clone()).with_context(|| format!("read {range:?} of {key}"))?;
        pace(10);
        Ok(())
    }

    fn close(&mut self) -> anyhow::Result<()> {
        for held in self.held.drain(..) {
            let (key, content) = &held.sample;
            held.check(0..content.len()).with_context(|| format!("read all of {key}"))?;
        }
        Ok(())
    }
}

/// Lists a folder so slowly that most kills find its stream open.
pub struct Lister {
    /// The keys in order, with their sizes.
    expected: Vec<(String, usize)>,
    /// From the first listing.
    inodes: Option<Vec<u64>>,
}

impl Lister {
    pub fn new() -> Self {
        let mut expected: Vec<_> = small_samples().into_iter().map(|(key, content)| (key, content.len())).collect();
        expected.sort();
        Self { expected, inodes: None }
    }
}

impl Workload for Lister {
    fn step(&mut self, _: &mut Rng) -> anyhow::Result<()> {
        let mut listed = Vec::new();
        for entry in fs::read_dir(in_mount("small")).context("opendir")? {
            let entry = entry.with_context(|| format!("readdir after {} names", listed.len()))?;
            let key = format!("small/{}", entry.file_name().display());
            let metadata = entry.metadata().with_context(|| format!("stat {key}"))?;
            listed.push((key, metadata.len() as usize, metadata.ino()));
            pace(1);
        }
        listed.sort();
        ensure!(listed.len() == self.expected.len(), "{} names were listed", listed.len());
        for ((key, size, _), (expected_key, expected_size)) in listed.iter().zip(&self.expected) {
            ensure!(key == expected_key && size == expected_size, "{key} of {size} bytes is listed for {expected_key}");
        }
        let inodes: Vec<u64> = listed.iter().map(|(.., inode)| *inode).collect();
        ensure!(*self.inodes.get_or_insert_with(|| inodes.clone()) == inodes, "inode numbers have changed");
        Ok(())
    }
}
