//! `verify`.

use super::args::VerifyArgs;
use super::output::{Output, counted, size};
use super::target::Target;
use super::{Outcome, jobs, snapshot};
use crate::jobs::{Mode, Spec, State};

pub fn verify(args: VerifyArgs, output: Output) -> Outcome {
    let (target, list) = (Target::find(&args.path)?, args.snapshot.as_deref().map(snapshot::open_checked).transpose()?);
    let spec = Spec {
        mode: Mode::Verify,
        has_list: list.is_some(),
        list_is_snapshot: list.is_some(),
        repair: args.repair,
        compares_with_store: args.store,
        job: args.job.name(),
        ..Spec::default()
    };
    let report = jobs::run(&target, spec, list)?;
    output.report(&report, || {
        let verdict = match (report.state, report.damaged_blocks) {
            (State::Done, _) if args.snapshot.is_some() => "no damage, and the tree is the snapshot's".into(),
            (State::Done, _) => "no damage".into(),
            (State::Cancelled, _) => "cancelled".into(),
            (_, 0) => counted(report.missing_count, "problem"),
            (_, blocks) => format!(
                "{} in {}, {} repaired",
                counted(blocks, "damaged block"),
                counted(report.missing_count, "file"),
                report.repaired_files
            ),
        };
        let (cached, files) = (size(report.bytes), counted(report.files, "file"));
        vec![format!("checked the {cached} that is cached of {files} in {:.1} s: {verdict}", report.seconds)]
    });
    Ok(report.state == State::Done)
}
