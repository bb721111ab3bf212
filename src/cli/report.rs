//! `report`.

use std::path::Path;
use std::time::Duration;

use super::Outcome;
use super::output::{Output, counted, labelled, size};
use super::target::Target;
use crate::control::protocol::Request;
use crate::datasets::DatasetReport;

fn span(seconds: u64) -> String {
    if seconds >= 86_400 && seconds.is_multiple_of(86_400) {
        counted(seconds / 86_400, "day")
    } else {
        humantime::format_duration(Duration::from_secs(seconds)).to_string()
    }
}

fn lines(it: &DatasetReport, unused_for: &str) -> Vec<String> {
    let last_used = it.last_used.as_deref().unwrap_or("never, on this node");
    let mut rows = vec![
        ("owner", it.owner.clone()),
        ("purpose", it.purpose.clone()),
        ("contents", Some(format!("{}, {}", counted(it.files, "file"), size(it.bytes)))),
        (
            "cached",
            Some(format!("{} hot, {} warm; {} pinned", size(it.hot_bytes), size(it.warm_bytes), size(it.pinned_bytes))),
        ),
        ("last used", Some(format!("{last_used}{}", if it.unused { ": UNUSED" } else { "" }))),
        ("jobs", Some(it.jobs.join(", ")).filter(|jobs| !jobs.is_empty())),
        (
            "unused",
            (it.unused_cached_bytes > 0)
                .then(|| format!("{} in the cache has not been opened for {unused_for}", size(it.unused_cached_bytes))),
        ),
        (
            "retention",
            it.retention_seconds.map(|seconds| match it.past_retention_count {
                0 => format!("{}; nothing is past it", span(seconds)),
                count => format!("{}; {count} PAST IT ({})", span(seconds), size(it.past_retention_bytes)),
            }),
        ),
    ];
    rows.extend(it.past_retention.iter().map(|part| {
        (
            "",
            Some(format!(
                "{}  {}, {}, last modified {}",
                part.path,
                counted(part.files, "file"),
                size(part.bytes),
                part.last_modified
            )),
        )
    }));
    rows.push((
        "",
        Some(it.past_retention_count - it.past_retention.len() as u64)
            .filter(|more| *more > 0)
            .map(|more| format!("and {more} more")),
    ));
    rows.push(("INCOMPLETE", it.error.clone()));
    labelled(format!("{} at /{}", it.name, it.path), rows.into_iter().filter_map(|(label, text)| Some((label, text?))))
}

pub fn report(path: Option<&Path>, unused_for: Duration, output: Output) -> Outcome {
    let (target, unused_for_seconds) = (Target::or_only_mount(path)?, unused_for.as_secs());
    let reports: Vec<DatasetReport> = target.ask(&Request::Report { path: target.path.clone(), unused_for_seconds })?;
    output.report(&reports, || {
        reports.iter().map(|it| lines(it, &span(unused_for_seconds))).collect::<Vec<_>>().join(&String::new())
    });
    Ok(reports.iter().all(|it| it.error.is_none()))
}
