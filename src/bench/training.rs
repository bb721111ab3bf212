//! The training workloads, and the search for the most accelerators that a folder can feed.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::epoch::{EpochRun, LEAST_STEPS, Trial};
use super::{BenchHost, data, on_threads};

const WRITERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    Unet3d,
    Resnet50,
    Cosmoflow,
    Checkpoint,
}

#[derive(Clone, Copy, Serialize)]
pub struct Shape {
    pub sample_bytes: u64,
    pub samples_per_file: usize,
    pub batch: usize,
    #[serde(skip)]
    pub step: Duration,
    pub readers: usize,
    pub needed_utilisation: f64,
}

impl Workload {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unet3d => "unet3d",
            Self::Resnet50 => "resnet50",
            Self::Cosmoflow => "cosmoflow",
            Self::Checkpoint => "checkpoint",
        }
    }

    /// Samples and steps shrink alike, so each accelerator wants the same bandwidth at any scale.
    /// A checkpoint has no shape.
    pub fn shape(self, scale: f64) -> Option<Shape> {
        let bytes = |full_size: u32| (f64::from(full_size) * scale).ceil() as u64;
        let seconds = |full_time: f64| Duration::from_secs_f64(full_time * scale);
        match self {
            Self::Unet3d => Some(Shape {
                sample_bytes: bytes(146_600_628),
                samples_per_file: 1,
                batch: 7,
                step: seconds(0.323),
                readers: 4,
                needed_utilisation: 0.9,
            }),
            Self::Resnet50 => Some(Shape {
                sample_bytes: bytes(114_660),
                samples_per_file: 1251,
                batch: 400,
                step: seconds(0.224),
                readers: 8,
                needed_utilisation: 0.9,
            }),
            Self::Cosmoflow => Some(Shape {
                sample_bytes: bytes(2_828_486),
                samples_per_file: 1,
                batch: 1,
                step: seconds(0.0035),
                readers: 4,
                needed_utilisation: 0.7,
            }),
            Self::Checkpoint => None,
        }
    }
}

impl Shape {
    pub fn file_bytes(&self) -> u64 {
        self.sample_bytes * self.samples_per_file as u64
    }

    /// The smallest dataset in which so many accelerators read nothing twice.
    pub fn least_bytes(&self, accelerators: usize) -> u64 {
        ((LEAST_STEPS * self.batch).div_ceil(self.samples_per_file) * accelerators) as u64 * self.file_bytes()
    }
}

pub struct TrainingPlan {
    pub dataset_bytes: u64,
    pub accelerators: usize,
    pub max_accelerators: usize,
    pub trial_time: Duration,
}

#[derive(Serialize)]
pub struct Phase {
    /// With the number of accelerators that was asked for.
    pub asked: Trial,
    pub most_accelerators: usize,
    /// More could not be tried, for the size of the dataset or for `--max-accelerators`.
    pub may_feed_more: bool,
    pub trials: Vec<Trial>,
}

#[derive(Serialize)]
pub struct TrainingResult {
    pub workload: Workload,
    pub shape: Shape,
    pub step_seconds: f64,
    pub files: usize,
    pub cold: Phase,
    pub warm: Phase,
}

impl TrainingResult {
    /// Each phase with its name.
    pub fn phases(&self) -> [(&'static str, &Phase); 2] {
        [("cold", &self.cold), ("warm", &self.warm)]
    }
}

/// Doubles until a trial fails, then halves the gap.
fn search(
    first: usize,
    limit: usize,
    needed: f64,
    mut attempt: impl FnMut(usize) -> io::Result<Trial>,
) -> io::Result<Phase> {
    debug_assert!(first > 0, "the first trial must run");
    // The most accelerators that are known to be fed, and the fewest that are known or taken not to be.
    let mut fed = 0;
    let mut starved = limit.max(first) + 1;
    let mut next = first;
    let mut trials = Vec::new();
    while fed < next && next < starved {
        let trial = attempt(next)?;
        if trial.utilisation >= needed {
            fed = next;
        } else {
            starved = next;
        }
        trials.push(trial);
        next = if starved > limit { limit.min(2 * fed) } else { fed.midpoint(starved) };
    }
    let asked = trials[0].clone();
    trials.sort_by_key(|trial| trial.accelerators);
    Ok(Phase { asked, most_accelerators: fed, may_feed_more: fed >= limit, trials })
}

/// The files of one workload. A file's number is the seed of its bytes.
struct SampleFiles<'a> {
    folder: &'a Path,
    count: usize,
    file_bytes: u64,
}

impl SampleFiles<'_> {
    fn path(&self, number: usize) -> PathBuf {
        self.folder.join(format!("sample-{number}"))
    }

    fn write(&self, host: &dyn BenchHost) -> io::Result<()> {
        self.for_each_in_parallel(|number| data::write(&self.path(number), number, self.file_bytes, host))
    }

    fn read_back(&self, host: &dyn BenchHost) -> io::Result<()> {
        self.for_each_in_parallel(|number| {
            if data::is_intact(&self.path(number), number, self.file_bytes, host)? {
                Ok(())
            } else {
                Err(io::Error::other("a file did not read back as it was written"))
            }
        })
    }

    fn for_each_in_parallel(&self, work: impl Fn(usize) -> io::Result<()> + Sync) -> io::Result<()> {
        on_threads(WRITERS, |first| (first..self.count).step_by(WRITERS).try_for_each(&work))?;
        Ok(())
    }
}

pub fn training(
    folder: &Path,
    workload: Workload,
    shape: Shape,
    plan: &TrainingPlan,
    host: &dyn BenchHost,
) -> io::Result<TrainingResult> {
    let name = workload.name();
    let count = (plan.dataset_bytes / shape.file_bytes()) as usize;
    let samples = SampleFiles { folder, count, file_bytes: shape.file_bytes() };
    host.announce(&format!("{name}: writing {count} files"));
    samples.write(host)?;
    host.make_durable(folder)?;

    let mut files: Vec<PathBuf> = (0..count).map(|number| samples.path(number)).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut run_epoch = |accelerators, steps| {
        random.shuffle(&mut files);
        EpochRun { shape, files: &files, accelerators, steps, time_limit: plan.trial_time, host }.run()
    };

    let cold_limit = plan.max_accelerators.min((plan.dataset_bytes / shape.least_bytes(1)) as usize);
    let cold = search(plan.accelerators, cold_limit, shape.needed_utilisation, |accelerators| {
        host.announce(&format!("{name}: cold epoch, {accelerators} accelerators"));
        host.make_cold(folder)?;
        let steps_once_through = count / accelerators * shape.samples_per_file / shape.batch;
        run_epoch(accelerators, steps_once_through)
    })?;

    // A cold trial may have ended before it had read everything.
    host.announce(&format!("{name}: warming"));
    samples.read_back(host)?;
    let warm_steps = (plan.trial_time.div_duration_f64(shape.step) as usize).max(2 * LEAST_STEPS);
    let warm = search(plan.accelerators, plan.max_accelerators, shape.needed_utilisation, |accelerators| {
        host.announce(&format!("{name}: warm epoch, {accelerators} accelerators"));
        run_epoch(accelerators, warm_steps)
    })?;
    Ok(TrainingResult { workload, shape, step_seconds: shape.step.as_secs_f64(), files: count, cold, warm })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trial(accelerators: usize, capacity: usize) -> Trial {
        Trial {
            accelerators,
            steps: 9,
            utilisation: if accelerators <= capacity { 1.0 } else { 0.5 },
            bytes_per_second: 0.0,
            slowest_worker: 0,
            slowest_worker_wait_seconds: 0.0,
        }
    }

    proptest::proptest! {
        #[test]
        fn the_search_finds_the_most_that_are_fed(first in 1..20usize, limit in 20..70usize, capacity in 0..80usize) {
            let phase = search(first, limit, 0.9, |accelerators| Ok(trial(accelerators, capacity))).unwrap();
            assert_eq!(phase.most_accelerators, capacity.min(limit));
            assert_eq!(phase.may_feed_more, capacity >= limit);
            assert_eq!(phase.asked.accelerators, first);
        }
    }
}
