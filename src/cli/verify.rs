//! `verify`.

use super::args::VerifyArgs;
use super::mount_path::MountPath;
use super::output::{Output, counted, size};
use super::{CommandResult, jobs, snapshot};
use crate::jobs::{JobMode, JobReport, JobState, Spec};

pub fn verify(args: VerifyArgs, output: Output) -> CommandResult {
    let tree = MountPath::find(&args.path)?;
    let snapshot = args.snapshot.as_deref().map(snapshot::open_checked).transpose()?;
    let has_snapshot = snapshot.is_some();
    let spec = Spec {
        mode: JobMode::Verify,
        has_list: has_snapshot,
        list_is_snapshot: has_snapshot,
        repair: args.repair,
        compares_with_store: args.store,
        job: args.job.name(),
        ..Spec::default()
    };
    let report = jobs::run(&tree, spec, snapshot)?;
    output.report(&report, || {
        let cached = size(report.bytes);
        let files = counted(report.files, "file");
        let verdict = verdict(&report, has_snapshot);
        vec![format!("checked the {cached} that is cached of {files} in {:.1} s: {verdict}", report.seconds)]
    });
    Ok(report.state == JobState::Done)
}

fn verdict(report: &JobReport, has_snapshot: bool) -> String {
    match report.state {
        JobState::Done if has_snapshot => "no damage, and the tree is the snapshot's".into(),
        JobState::Done => "no damage".into(),
        JobState::Cancelled => "cancelled".into(),
        _ if report.damaged_blocks == 0 => counted(report.missing_count, "problem"),
        _ => {
            let blocks = counted(report.damaged_blocks, "damaged block");
            format!("{blocks} in {}, {} repaired", counted(report.missing_count, "file"), report.repaired_files)
        }
    }
}
