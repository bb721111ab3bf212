//! One epoch. Each accelerator takes a batch from its readers, sleeps for a step, and waits for the others.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use serde::Serialize;

use super::training::Shape;
use super::{Stage, on_threads};
use crate::clock::Instant;

const PREFETCHED_BATCHES: usize = 2;
const READ_BYTES: usize = 1 << 20;
/// The first step does not count, so fewer would say little.
pub const LEAST_STEPS: usize = 4;

#[derive(Clone, Serialize)]
pub struct Trial {
    pub accelerators: usize,
    pub steps: usize,
    /// Compute time over total time, without the first step.
    pub utilisation: f64,
    pub bytes_per_second: f64,
    /// The accelerator that waited longest for its readers.
    pub slowest_worker: usize,
    pub slowest_worker_wait_seconds: f64,
}

pub struct Epoch<'a> {
    pub shape: Shape,
    pub files: &'a [PathBuf],
    pub accelerators: usize,
    pub steps: usize,
    pub time_limit: Duration,
    pub stage: &'a dyn Stage,
}

impl Epoch<'_> {
    pub fn run(&self) -> io::Result<Trial> {
        let (barrier, stop) = (Barrier::new(self.accelerators), AtomicBool::new(false));
        let workers = on_threads(self.accelerators, |rank| self.accelerate(rank, &barrier, &stop))?;
        self.stage.go_on()?;
        let (slowest_worker, &(steps, total, waited)) =
            workers.iter().enumerate().max_by_key(|(_, worker)| worker.2).ok_or(io::ErrorKind::InvalidInput)?;
        let (counted, total) = ((steps - 1) as f64, total.as_secs_f64());
        Ok(Trial {
            accelerators: self.accelerators,
            steps,
            utilisation: (counted * self.shape.step.as_secs_f64() / total).min(1.0),
            bytes_per_second: counted * (self.accelerators * self.shape.batch) as f64 * self.shape.sample_bytes as f64
                / total,
            slowest_worker,
            slowest_worker_wait_seconds: waited.as_secs_f64(),
        })
    }

    /// Returns its steps, and for all but the first, their time and how much of it was spent without data.
    fn accelerate(&self, rank: usize, barrier: &Barrier, stop: &AtomicBool) -> io::Result<(usize, Duration, Duration)> {
        let (next_file, (sender, samples)) = (AtomicUsize::new(0), sync_channel(PREFETCHED_BATCHES * self.shape.batch));
        std::thread::scope(|scope| {
            let next_file = &next_file;
            let read = move || on_threads(self.shape.readers, |_| self.read(rank, next_file, &sender));
            let readers = scope.spawn(read);
            let (mut steps, mut waited, mut counted_from) = (0, Duration::ZERO, Instant::now());
            loop {
                let asked = Instant::now();
                let has_batch = samples.iter().take(self.shape.batch).count() == self.shape.batch;
                waited += if steps > 0 { asked.elapsed() } else { Duration::ZERO };
                std::thread::sleep(self.shape.step);
                steps += 1;
                let is_late = steps >= LEAST_STEPS && counted_from.elapsed() > self.time_limit;
                // All must agree on the last step, so nothing may change between the two barriers.
                stop.fetch_or(is_late || !has_batch || self.stage.is_interrupted(), SeqCst);
                barrier.wait();
                let is_last = steps == self.steps || stop.load(SeqCst);
                barrier.wait();
                if steps == 1 {
                    counted_from = Instant::now();
                }
                if is_last {
                    break;
                }
            }
            let total = counted_from.elapsed();
            drop(samples);
            readers.join().map_err(|_| io::Error::other("a reader panicked"))?.map(|_| (steps, total, waited))
        })
    }

    /// This accelerator's share of the files, over again if there are too few.
    fn read(&self, rank: usize, next_file: &AtomicUsize, samples: &SyncSender<()>) -> io::Result<()> {
        let (needed, mut buffer) = (
            (self.steps * self.shape.batch).div_ceil(self.shape.samples_per_file),
            vec![0; READ_BYTES.min(self.shape.sample_bytes as usize)],
        );
        while let taken = next_file.fetch_add(1, SeqCst)
            && taken < needed
        {
            let mut file = File::open(&self.files[(taken * self.accelerators + rank) % self.files.len()])?;
            for _ in 0..self.shape.samples_per_file {
                for offset in (0..self.shape.sample_bytes).step_by(READ_BYTES) {
                    self.stage.go_on()?;
                    file.read_exact(&mut buffer[..READ_BYTES.min((self.shape.sample_bytes - offset) as usize)])?;
                }
                if samples.send(()).is_err() {
                    return Ok(());
                }
            }
        }
        Ok(())
    }
}
