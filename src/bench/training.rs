//! The training workloads, and the search for the most accelerators that a folder can feed.

use std::io;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;

use super::epoch::{Epoch, LEAST_STEPS, Trial};
use super::{Stage, data, on_threads};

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
    /// Samples and steps shrink alike, so each accelerator wants the same bandwidth at any scale.
    pub fn shape(self, scale: f64) -> Option<Shape> {
        let (sample_bytes, samples_per_file, batch, step, readers, needed_utilisation) = match self {
            Self::Unet3d => (146_600_628, 1, 7, 0.323, 4, 0.9),
            Self::Resnet50 => (114_660, 1251, 400, 0.224, 8, 0.9),
            Self::Cosmoflow => (2_828_486, 1, 1, 0.0035, 4, 0.7),
            Self::Checkpoint => return None,
        };
        Some(Shape {
            sample_bytes: (f64::from(sample_bytes) * scale).ceil() as u64,
            samples_per_file,
            batch,
            step: Duration::from_secs_f64(step * scale),
            readers,
            needed_utilisation,
        })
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

pub struct Plan {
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
    let (mut fed, mut starved, mut next, mut trials) = (0, limit.max(first) + 1, first, Vec::new());
    while fed < next && next < starved {
        let trial = attempt(next)?;
        *if trial.utilisation >= needed { &mut fed } else { &mut starved } = next;
        trials.push(trial);
        next = if starved > limit { limit.min(2 * fed) } else { fed.midpoint(starved) };
    }
    let asked = trials[0].clone();
    trials.sort_by_key(|trial| trial.accelerators);
    Ok(Phase { asked, most_accelerators: fed, may_feed_more: fed >= limit, trials })
}

pub fn training(
    folder: &Path,
    workload: Workload,
    shape: Shape,
    plan: &Plan,
    stage: &dyn Stage,
) -> io::Result<TrainingResult> {
    let (name, count) = (format!("{workload:?}").to_lowercase(), (plan.dataset_bytes / shape.file_bytes()) as usize);
    let (mut files, mut random): (Vec<_>, _) =
        ((0..count).map(|index| folder.join(format!("sample-{index}"))).collect(), fastrand::Rng::with_seed(1));
    stage.announce(&format!("{name}: writing {count} files"));
    on_threads(WRITERS, |first| {
        (first..count)
            .step_by(WRITERS)
            .try_for_each(|index| data::write(&files[index], index, shape.file_bytes(), stage))
    })?;
    stage.make_durable(folder)?;
    let mut attempt = |accelerators: usize, is_cold: bool| {
        stage
            .announce(&format!("{name}: {} epoch, {accelerators} accelerators", if is_cold { "cold" } else { "warm" }));
        let once_through = count / accelerators * shape.samples_per_file / shape.batch;
        let steps = if is_cold {
            stage.make_cold(folder).map(|()| once_through)?
        } else {
            (plan.trial_time.div_duration_f64(shape.step) as usize).max(2 * LEAST_STEPS)
        };
        random.shuffle(&mut files);
        Epoch { shape, files: &files, accelerators, steps, time_limit: plan.trial_time, stage }.run()
    };
    let cold_limit = plan.max_accelerators.min((plan.dataset_bytes / shape.least_bytes(1)) as usize);
    let cold = search(plan.accelerators, cold_limit, shape.needed_utilisation, |count| attempt(count, true))?;
    // A cold trial may have ended before it had read everything.
    stage.announce(&format!("{name}: warming"));
    let path = |index| folder.join(format!("sample-{index}"));
    let are_intact = on_threads(WRITERS, |first| {
        (first..count)
            .step_by(WRITERS)
            .try_fold(true, |all, index| Ok(all && data::is_intact(&path(index), index, shape.file_bytes(), stage)?))
    })?;
    if are_intact.contains(&false) {
        return Err(io::Error::other("a file did not read back as it was written"));
    }
    let warm =
        search(plan.accelerators, plan.max_accelerators, shape.needed_utilisation, |count| attempt(count, false))?;
    Ok(TrainingResult { workload, shape, step_seconds: shape.step.as_secs_f64(), files: count, cold, warm })
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
    #[test]
    fn the_search_finds_the_most_that_are_fed(first in 1..20usize, limit in 20..70usize, capacity in 0..80usize) {
    let attempt = |accelerators| {
    let utilisation = if accelerators <= capacity { 1.0 } else { 0.5 };
    Ok(Trial { accelerators, steps: 9, utilisation, bytes_per_second: 0.0, slowest_worker: 0, slowest_worker_wait_seconds: 0.0 })
    };
    let phase = search(first, limit, 0.9, attempt).unwrap();
    assert_eq!((phase.most_accelerators, phase.may_feed_more, phase.asked.accelerators), (capacity.min(limit), capacity >= limit, first));
    }}
}
