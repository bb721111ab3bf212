//! What a report opens with: its verdict, and what was measured where.

use std::collections::BTreeMap;

use serde::Serialize;

use super::checkpoint::CheckpointResult;
use super::training::TrainingResult;

/// What a reader needs to compare two reports.
#[derive(Serialize)]
pub struct Setup {
    pub host: String,
    /// Its kernel, cores and memory.
    pub machine: String,
    /// When the run began.
    pub date: String,
    pub version: String,
    /// What is behind the folder: the URLs of a tierfs mount, or another filesystem's device and type.
    pub source: String,
    /// Those of the benchmark, and of the mount if it is tierfs.
    pub settings: BTreeMap<&'static str, String>,
}

impl Setup {
    pub fn rows(&self) -> [(&'static str, String); 5] {
        let settings: Vec<String> = self.settings.iter().map(|(name, value)| format!("{name} {value}")).collect();
        [
            ("host", format!("{} ({})", self.host, self.machine)),
            ("date", self.date.clone()),
            ("version", self.version.clone()),
            ("source", self.source.clone()),
            ("settings", settings.join(", ")),
        ]
    }
}

/// The targets, if any were set, and then the workload that is fed worst and the checkpoint's times.
pub fn verdict(
    has_targets: bool,
    missed: usize,
    training: &[TrainingResult],
    checkpoint: Option<&CheckpointResult>,
) -> String {
    let mut sentences = Vec::new();
    match missed {
        0 if has_targets => sentences.push("PASSED: every target is met.".to_owned()),
        0 => {}
        1 => sentences.push("FAILED: one target is missed.".to_owned()),
        _ => sentences.push(format!("FAILED: {missed} targets are missed.")),
    }
    for (index, epoch) in ["cold", "warm"].into_iter().enumerate() {
        let phases = training.iter().map(|result| (result.workload.name(), result.phases()[index].1));
        if let Some((workload, phase)) = phases.min_by_key(|(_, phase)| (phase.most_accelerators, phase.may_feed_more))
        {
            let at_least = if phase.may_feed_more { "at least " } else { "" };
            let plural = if phase.most_accelerators == 1 { "" } else { "s" };
            sentences.push(format!(
                "A {epoch} epoch feeds {at_least}{} accelerator{plural} ({workload}).",
                phase.most_accelerators
            ));
        }
    }
    if let Some(result) = checkpoint {
        let [(_, closed), (_, durable), _] = result.phases();
        sentences.push(format!("A checkpoint is closed in {closed:.2} s, and durable in {durable:.2} s."));
    }
    sentences.join(" ")
}
