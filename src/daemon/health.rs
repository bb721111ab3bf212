//! What is wrong with a node, for `status`, `/readyz` and the metrics alike.

use std::time::Duration;

use crate::cache::DiskReport;
use crate::control::protocol::{Problem, ProblemKind};
use crate::runtime::Pool;
use crate::store::IfIdle;
use crate::volume::{Volume, Volumes};
use crate::write::{Pending, UploadStatus};

/// A store that keeps failing one change for this long is not just having a bad moment.
const RETRYING_IS_STUCK_AFTER: Duration = Duration::from_secs(300);
const WAITING_IS_OUTPACED_AFTER: Duration = Duration::from_secs(1800);
const SKIP_COUNTS_FOR: Duration = Duration::from_secs(600);

/// `uploads` are those of the whole node. The worst problem comes first.
pub async fn problems(volumes: &Volumes, uploads: &[Pending], disks: &[DiskReport], if_idle: IfIdle) -> Vec<Problem> {
    let write_back = &volumes.node().write_back;
    let all = volumes.all();
    let of_sources = futures_util::future::join_all(all.iter().map(|volume| source_problem(volume, if_idle))).await;
    let mut problems: Vec<Problem> =
        of_sources.into_iter().flatten().chain(disks.iter().filter_map(disk_problem)).collect();
    // It is mostly on a cache disk, which has then been reported.
    if problems.iter().all(|problem| problem.kind != ProblemKind::DiskFull)
        && Pool::Background.run(|io| write_back.staging().is_full(io)).await
    {
        let text = "the staging disk is full, so writes fail; free some space there".to_owned();
        problems.push(Problem { kind: ProblemKind::DiskFull, text });
    }
    let has_just_skipped = write_back.last_skip().is_some_and(|at| at.elapsed() < SKIP_COUNTS_FOR);
    problems.extend(drain_problem(uploads, has_just_skipped));
    problems.sort_by_key(|problem| problem.kind as u8);
    problems
}

async fn source_problem(volume: &Volume, if_idle: IfIdle) -> Option<Problem> {
    let store = &volume.source.store;
    if store.is_down() {
        let text = format!("{} is unreachable; `tierfs doctor` says why", store.url());
        return Some(Problem { kind: ProblemKind::StoreUnreachable, text });
    }
    // The credentials of a snapshot need not be able to list.
    if volume.source.snapshot.is_some() {
        return None;
    }
    let refusal = store.credential_refusal(if_idle).await?;
    let text = format!("{} refuses the credentials ({refusal}); renew them, and run `tierfs reload`", store.url());
    Some(Problem { kind: ProblemKind::CredentialsRefused, text })
}

fn disk_problem(disk: &DiskReport) -> Option<Problem> {
    let (kind, state) = match disk {
        DiskReport { failed: true, .. } => (ProblemKind::DiskFailed, "has failed; replace it, and mount again"),
        DiskReport { capacity_bytes: 0, limit_bytes: 1.., .. } => {
            (ProblemKind::DiskFull, "is full, so nothing is cached there; free some space")
        }
        _ => return None,
    };
    Some(Problem { kind, text: format!("the disk of {} {state}", disk.dir) })
}

fn drain_problem(uploads: &[Pending], has_just_skipped: bool) -> Option<Problem> {
    let is_stuck = |upload: &&Pending| match upload.state {
        UploadStatus::Failed | UploadStatus::Held | UploadStatus::Conflict | UploadStatus::Interrupted => true,
        UploadStatus::Retrying => upload.age_seconds > RETRYING_IS_STUCK_AFTER.as_secs_f64(),
        UploadStatus::Pending | UploadStatus::Open | UploadStatus::Scratch => false,
    };
    let stuck = uploads.iter().filter(is_stuck).count();
    if stuck > 0 {
        let text = format!("{stuck} of the changes cannot reach the store; see `tierfs uploads`");
        return Some(Problem { kind: ProblemKind::UploadsStuck, text });
    }
    let waiting = uploads.iter().filter(|upload| upload.state == UploadStatus::Pending);
    let longest_wait = waiting.map(|upload| upload.age_seconds).reduce(f64::max)?;
    (has_just_skipped || longest_wait > WAITING_IS_OUTPACED_AFTER.as_secs_f64()).then(|| Problem {
        kind: ProblemKind::DrainOutpaced,
        text: "writes come faster than the store takes them; save less often, or use a faster uplink".to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write::Action;

    fn problem(state: UploadStatus, age_seconds: f64, has_just_skipped: bool) -> Option<ProblemKind> {
        let upload = Pending { age_seconds, ..Pending::new(String::new(), Action::Upload, state, None) };
        drain_problem(&[upload], has_just_skipped).map(|problem| problem.kind)
    }

    #[test]
    fn a_drain_is_a_problem_only_once_waiting_does_not_help() {
        assert_eq!(problem(UploadStatus::Pending, 600.0, false), None);
        assert_eq!(problem(UploadStatus::Pending, 2000.0, false), Some(ProblemKind::DrainOutpaced));
        assert_eq!(problem(UploadStatus::Pending, 1.0, true), Some(ProblemKind::DrainOutpaced));
        assert_eq!(problem(UploadStatus::Open, 2000.0, true), None);
        assert_eq!(problem(UploadStatus::Retrying, 10.0, false), None);
        assert_eq!(problem(UploadStatus::Retrying, 600.0, false), Some(ProblemKind::UploadsStuck));
    }
}
