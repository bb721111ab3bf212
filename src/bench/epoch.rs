//! One epoch. Each accelerator takes a batch from its readers, sleeps for a step, and waits for the others.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use serde::Serialize;

use super::training::Shape;
use super::{BenchHost, on_threads};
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

pub struct EpochRun<'a> {
    pub shape: Shape,
    pub files: &'a [PathBuf],
    pub accelerators: usize,
    pub steps: usize,
    pub time_limit: Duration,
    pub host: &'a dyn BenchHost,
}

/// What one accelerator has measured. The times leave out the first step.
struct AcceleratorTimes {
    steps: usize,
    total: Duration,
    /// How much of that it spent without data.
    waited: Duration,
}

impl EpochRun<'_> {
    pub fn run(&self) -> io::Result<Trial> {
        let barrier = Barrier::new(self.accelerators);
        let stop = AtomicBool::new(false);
        let times = on_threads(self.accelerators, |rank| self.run_accelerator(rank, &barrier, &stop))?;
        self.host.go_on()?;
        let (slowest_worker, slowest) =
            times.iter().enumerate().max_by_key(|(_, times)| times.waited).ok_or(io::ErrorKind::InvalidInput)?;
        let counted_steps = (slowest.steps - 1) as f64;
        let seconds = slowest.total.as_secs_f64();
        let bytes_per_step = (self.accelerators * self.shape.batch) as f64 * self.shape.sample_bytes as f64;
        Ok(Trial {
            accelerators: self.accelerators,
            steps: slowest.steps,
            utilisation: (counted_steps * self.shape.step.as_secs_f64() / seconds).min(1.0),
            bytes_per_second: counted_steps * bytes_per_step / seconds,
            slowest_worker,
            slowest_worker_wait_seconds: slowest.waited.as_secs_f64(),
        })
    }

    fn run_accelerator(&self, rank: usize, barrier: &Barrier, stop: &AtomicBool) -> io::Result<AcceleratorTimes> {
        let next_file = &AtomicUsize::new(0);
        let (sender, samples) = sync_channel(PREFETCHED_BATCHES * self.shape.batch);
        std::thread::scope(|scope| {
            let readers = scope.spawn(move || on_threads(self.shape.readers, |_| self.read(rank, next_file, &sender)));
            let times = self.take_steps(samples, barrier, stop);
            readers.join().map_err(|_| io::Error::other("a reader panicked"))??;
            Ok(times)
        })
    }

    /// It drops `samples` at the end, which stops the readers.
    fn take_steps(&self, samples: Receiver<()>, barrier: &Barrier, stop: &AtomicBool) -> AcceleratorTimes {
        let mut steps = 0;
        let mut waited = Duration::ZERO;
        let mut counted_from = Instant::now();
        loop {
            let asked = Instant::now();
            let has_batch = samples.iter().take(self.shape.batch).count() == self.shape.batch;
            if steps > 0 {
                waited += asked.elapsed();
            }
            std::thread::sleep(self.shape.step);
            steps += 1;
            let is_late = steps >= LEAST_STEPS && counted_from.elapsed() > self.time_limit;
            // All must agree on the last step, so nothing may change between the two barriers.
            stop.fetch_or(is_late || !has_batch || self.host.is_interrupted(), SeqCst);
            barrier.wait();
            let is_last = steps == self.steps || stop.load(SeqCst);
            barrier.wait();
            if steps == 1 {
                counted_from = Instant::now();
            }
            if is_last {
                return AcceleratorTimes { steps, total: counted_from.elapsed(), waited };
            }
        }
    }

    /// This accelerator's share of the files, over again if there are too few.
    fn read(&self, rank: usize, next_file: &AtomicUsize, samples: &SyncSender<()>) -> io::Result<()> {
        let needed_files = (self.steps * self.shape.batch).div_ceil(self.shape.samples_per_file);
        let mut buffer = vec![0; READ_BYTES.min(self.shape.sample_bytes as usize)];
        loop {
            let taken = next_file.fetch_add(1, SeqCst);
            if taken >= needed_files {
                return Ok(());
            }
            let mut file = File::open(&self.files[(taken * self.accelerators + rank) % self.files.len()])?;
            for _ in 0..self.shape.samples_per_file {
                for offset in (0..self.shape.sample_bytes).step_by(READ_BYTES) {
                    self.host.go_on()?;
                    file.read_exact(&mut buffer[..READ_BYTES.min((self.shape.sample_bytes - offset) as usize)])?;
                }
                if samples.send(()).is_err() {
                    return Ok(());
                }
            }
        }
    }
}
