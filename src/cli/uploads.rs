//! `sync` and `uploads`.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use serde_json::json;

use super::Outcome;
use super::args::UploadAction;
use super::output::{Output, complain, counted, progress_bar, size, word};
use super::target::Target;
use crate::control::protocol::{Backlog, Request, Status};
use crate::write::{Action, Pending, UploadStatus};

const NAMED_LEFTOVERS: usize = 50;

pub fn summary(backlog: &Backlog) -> String {
    let pending = match backlog.pending_uploads {
        0 => "none pending".into(),
        count => format!("{count} pending ({})", size(backlog.pending_upload_bytes)),
    };
    let troubles = [
        (backlog.failed_uploads, "failing"),
        (backlog.held_uploads, "held for another node"),
        (backlog.conflicts, "in conflict"),
        (backlog.interrupted_uploads, "interrupted"),
    ];
    let troubles = troubles.into_iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
    let scratch = (backlog.scratch_bytes > 0).then(|| format!("{} of scratch", size(backlog.scratch_bytes)));
    std::iter::once(pending).chain(troubles).chain(scratch).collect::<Vec<_>>().join(", ")
}

pub fn one_line(it: &Pending) -> String {
    let what = if it.action == Action::Upload { size(it.bytes) } else { word(it.action) };
    let waiting = it.waiting_for.as_ref().map(|other| format!("it waits for {other}"));
    let why = it.reason.clone().or(waiting).map(|why| format!(": {why}")).unwrap_or_default();
    format!(
        "{} ({what}) is {}{why}",
        it.path,
        if it.state == UploadStatus::Conflict { "in conflict".into() } else { word(it.state) }
    )
}

/// Returns what could not be sent, having named it.
pub fn drain(target: &Target, path: &str) -> anyhow::Result<Backlog> {
    let mut bar = None;
    if std::io::stderr().is_terminal() {
        let status: Status = target.ask(&Request::Status { path: path.to_owned(), scan_millis: None })?;
        let before = status.counters.get("uploaded_bytes").copied().unwrap_or(0);
        bar = Some((progress_bar(status.backlog.pending_upload_bytes).with_message("uploading"), before));
    }
    let in_mount = || target.resolved.display().to_string();
    let syncing = target.send(&Request::Sync(path.to_owned()), None).with_context(in_mount)?;
    while let Some((bar, before)) = bar.as_ref().filter(|_| !syncing.is_answered_within(Duration::from_millis(100))) {
        bar.set_position(target.ask::<u64>(&Request::UploadedBytes)? - before);
    }
    let left = syncing.answer::<Backlog>().with_context(in_mount);
    bar.iter().for_each(|(bar, _)| bar.finish_and_clear());
    let left = left.inspect(name_leftovers)?;
    if left.pending_uploads == 0 {
        let all: Backlog = target.ask(&Request::Uploads(path.to_owned()))?;
        for it in all.uploads.iter().filter(|it| it.state == UploadStatus::Interrupted).take(NAMED_LEFTOVERS) {
            complain(format!("note: {} was not known to be closed at a crash, and is set aside", it.path));
        }
    }
    Ok(left)
}

pub fn name_leftovers(left: &Backlog) {
    left.uploads.iter().take(NAMED_LEFTOVERS).for_each(|it| complain(one_line(it)));
    if left.pending_uploads > 0 {
        complain(format!("not in the store: {}; see `tierfs uploads --help`", counted(left.pending_uploads, "change")));
    }
}

pub fn sync(path: &Path, output: Output) -> Outcome {
    let target = Target::find(path)?;
    let left = drain(&target, &target.path)?;
    output.report(&left, Vec::new);
    Ok(left.pending_uploads == 0)
}

pub fn uploads(path: &Path, action: Option<UploadAction>, output: Output) -> Outcome {
    let target = Target::find(path)?;
    let list = || target.ask::<Backlog>(&Request::Uploads(target.path.clone()));
    let (verb, count): (&str, u64) = match &action {
        None => {
            let backlog = list()?;
            output.report(&backlog, || backlog.uploads.iter().map(one_line).chain([summary(&backlog)]).collect());
            return Ok(true);
        }
        Some(UploadAction::Retry) => ("retried", target.ask(&Request::Retry(target.path.clone()))?),
        Some(UploadAction::Discard) => ("discarded", target.ask(&Request::Discard(target.path.clone()))?),
        Some(UploadAction::Save { folder }) => ("saved", save(&list()?, &target, folder)?),
    };
    let is_sent = !matches!(action, Some(UploadAction::Retry)) || drain(&target, &target.path)?.pending_uploads == 0;
    output.report(&json!({ verb: count }), || vec![format!("{verb} {}", counted(count, "change"))]);
    Ok(is_sent)
}

/// Keeps each file's path from the mount point, and overwrites nothing.
fn save(backlog: &Backlog, target: &Target, folder: &Path) -> anyhow::Result<u64> {
    let mut saved = 0;
    let mut first_error = None;
    for it in &backlog.uploads {
        let is_named = it.path == target.path;
        let is_stuck = matches!(it.state, UploadStatus::Conflict | UploadStatus::Failed);
        let original = match &it.staged_file {
            Some(staged) if is_named || it.reason.is_some() => Ok(PathBuf::from(staged)),
            None if it.action == Action::Copy && (is_named || is_stuck) => renamed_file(it, target),
            _ => continue,
        };
        let copy = folder.join(&it.path);
        let copied = original.and_then(|original| Ok(copy_to_new_file(&original, &copy)?));
        match copied.with_context(|| format!("cannot save {}", copy.display())) {
            Ok(()) => saved += 1,
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok(saved), Err)
}

/// A rename has no staged file, so it is read through the mount, which has the cache if the store has lost
/// the source.
fn renamed_file(rename: &Pending, target: &Target) -> anyhow::Result<PathBuf> {
    if rename.superseded {
        anyhow::bail!("{} has been renamed or replaced since; save it by its new name, if it has one", rename.path);
    }
    Ok(target.resolved.iter().chain(Path::new(&rename.path).strip_prefix(&target.path)?).collect())
}

fn copy_to_new_file(original: &Path, copy: &Path) -> io::Result<()> {
    copy.parent().map_or(Ok(()), fs::create_dir_all)?;
    if original.is_symlink() {
        return symlink(fs::read_link(original)?, copy);
    }
    let mut from = File::open(original)?;
    let mut to = File::create_new(copy)?;
    // A part of a file must not pass for a saved one.
    io::copy(&mut from, &mut to).and_then(|_| to.sync_all()).inspect_err(|_| drop(fs::remove_file(copy)))
}
