//! `report`.

use std::path::Path;
use std::time::Duration;

use super::CommandResult;
use super::mount_path::MountPath;
use super::output::{Output, Section, counted, paragraphs, size};
use crate::control::request::ReportDatasets;
use crate::datasets::DatasetReport;

const SECONDS_PER_DAY: u64 = 86_400;

pub fn report(path: Option<&Path>, unused_for: Duration, output: Output) -> CommandResult {
    let tree = MountPath::or_only_mount(path)?;
    let unused_for_seconds = unused_for.as_secs();
    let datasets = tree.ask(ReportDatasets { path: tree.in_mount(), unused_for_seconds })?;
    output.report(&datasets, || paragraphs(datasets.iter().map(|dataset| lines(dataset, unused_for_seconds))));
    Ok(datasets.iter().all(|dataset| dataset.error.is_none()))
}

fn duration(seconds: u64) -> String {
    if seconds >= SECONDS_PER_DAY && seconds.is_multiple_of(SECONDS_PER_DAY) {
        counted(seconds / SECONDS_PER_DAY, "day")
    } else {
        humantime::format_duration(Duration::from_secs(seconds)).to_string()
    }
}

fn lines(dataset: &DatasetReport, unused_for_seconds: u64) -> Vec<String> {
    let mut section = Section::new(format!("{} at /{}", dataset.name, dataset.path));
    if let Some(owner) = &dataset.owner {
        section.row("owner", owner);
    }
    if let Some(purpose) = &dataset.purpose {
        section.row("purpose", purpose);
    }
    section.row("contents", format!("{}, {}", counted(dataset.files, "file"), size(dataset.bytes)));
    let tiers = format!("{} hot, {} warm", size(dataset.hot_bytes), size(dataset.warm_bytes));
    section.row("cached", format!("{tiers}; {} pinned", size(dataset.pinned_bytes)));
    let last_used = dataset.last_used.as_deref().unwrap_or("never, on this node");
    section.row("last used", format!("{last_used}{}", if dataset.unused { ": UNUSED" } else { "" }));
    if !dataset.jobs.is_empty() {
        section.row("jobs", dataset.jobs.join(", "));
    }
    if dataset.unused_cached_bytes > 0 {
        let unused = size(dataset.unused_cached_bytes);
        section
            .row("unused", format!("{unused} in the cache has not been opened for {}", duration(unused_for_seconds)));
    }
    add_retention(&mut section, dataset);
    if let Some(error) = &dataset.error {
        section.row("INCOMPLETE", error);
    }
    section.into_lines()
}

fn add_retention(section: &mut Section, dataset: &DatasetReport) {
    if let Some(seconds) = dataset.retention_seconds {
        let verdict = match dataset.past_retention_count {
            0 => "nothing is past it".into(),
            count => format!("{count} PAST IT ({})", size(dataset.past_retention_bytes)),
        };
        section.row("retention", format!("{}; {verdict}", duration(seconds)));
    }
    for part in &dataset.past_retention {
        let contents = format!("{}, {}", counted(part.files, "file"), size(part.bytes));
        section.row("", format!("{}  {contents}, last modified {}", part.path, part.last_modified));
    }
    let unnamed = dataset.past_retention_count.saturating_sub(dataset.past_retention.len() as u64);
    if unnamed > 0 {
        section.row("", format!("and {unnamed} more"));
    }
}
