//! `sync` and `uploads`.

use std::io::{self, Cursor, IsTerminal, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use indicatif::ProgressBar;
use serde_json::json;

use super::CommandResult;
use super::args::UploadAction;
use super::confined::{ConfinedEntry, ConfinedFolder};
use super::daemon_user::DaemonUser;
use super::jobs::POLL_MILLIS;
use super::mount_path::MountPath;
use super::output::{Output, complain, counted, json_name, progress_bar, size};
use crate::control::protocol::Backlog;
use crate::control::request::{
    DiscardUploads, GetStatus, GetUploadedBytes, ListUploads, ReadUpload, RetryUploads, SyncJob, SyncUploads,
};
use crate::write::{Action, Pending, UploadStatus};

const NAMED_LEFTOVERS: usize = 50;

pub fn summary(backlog: &Backlog) -> String {
    let mut text = match backlog.pending_uploads {
        0 => "none pending".into(),
        count => format!("{count} pending ({})", size(backlog.pending_upload_bytes)),
    };
    for (count, state) in [
        (backlog.failed_uploads, "failing"),
        (backlog.held_uploads, "held for another node"),
        (backlog.conflicts, "in conflict"),
        (backlog.interrupted_uploads, "interrupted"),
    ] {
        if count > 0 {
            text += &format!(", {count} {state}");
        }
    }
    if backlog.scratch_bytes > 0 {
        text += &format!(", {} of scratch", size(backlog.scratch_bytes));
    }
    text
}

pub fn one_line(change: &Pending) -> String {
    let what = if change.action == Action::Upload { size(change.bytes) } else { json_name(change.action) };
    let state = if change.state == UploadStatus::Conflict { "in conflict".into() } else { json_name(change.state) };
    let why = match (&change.reason, &change.waiting_for) {
        (Some(reason), _) => format!(": {reason}"),
        (None, Some(other)) => format!(": it waits for {other}"),
        (None, None) => String::new(),
    };
    format!("{} ({what}) is {state}{why}", change.path)
}

/// Sends what is pending at or below `path`. Returns what could not be sent, having named it.
pub fn drain(mount: &MountPath, path: &str, job: Option<&str>) -> anyhow::Result<Backlog> {
    let left = if let Some(job) = job {
        mount.ask(SyncJob { path: path.to_owned(), job: job.to_owned() })?
    } else if io::stderr().is_terminal() {
        let bar = progress_bar(0).with_message("uploading");
        let outcome = sync_with_progress(mount, path, &bar);
        bar.finish_and_clear();
        outcome?
    } else {
        mount.ask(SyncUploads { path: path.to_owned() })?
    };
    name_leftovers(&left);
    if left.pending_uploads == 0 && job.is_none() {
        let backlog = mount.ask(ListUploads { path: path.to_owned() })?;
        let interrupted = backlog.uploads.iter().filter(|change| change.state == UploadStatus::Interrupted);
        for change in interrupted.take(NAMED_LEFTOVERS) {
            complain(format!(
                "note: {} was not known to be closed at a crash or was called off, and is set aside",
                change.path
            ));
        }
    }
    Ok(left)
}

fn sync_with_progress(mount: &MountPath, path: &str, bar: &ProgressBar) -> anyhow::Result<Backlog> {
    let uploaded_before = mount.ask(GetUploadedBytes)?;
    // A user may have written in a folder that they may not read.
    if let Ok(status) = mount.ask(GetStatus { path: path.to_owned(), scan_millis: None }) {
        bar.set_length(status.backlog.pending_upload_bytes);
    }
    let reply =
        mount.client().send(SyncUploads { path: path.to_owned() }, None).map_err(|error| mount.explain(error))?;
    while !reply.arrives_within(Duration::from_millis(POLL_MILLIS)) {
        bar.set_position(mount.ask(GetUploadedBytes)?.saturating_sub(uploaded_before));
    }
    reply.wait().map_err(|error| mount.explain(error))
}

pub fn name_leftovers(left: &Backlog) {
    for change in left.uploads.iter().take(NAMED_LEFTOVERS) {
        complain(one_line(change));
    }
    if left.pending_uploads > 0 {
        complain(format!("not in the store: {}; see `tierfs uploads --help`", counted(left.pending_uploads, "change")));
    }
}

pub fn sync(path: &Path, job: Option<&str>, output: Output) -> CommandResult {
    let tree = MountPath::find(path)?;
    let left = drain(&tree, &tree.in_mount(), job)?;
    output.report(&left, Vec::new);
    Ok(left.pending_uploads == 0)
}

pub fn uploads(path: &Path, action: Option<UploadAction>, output: Output) -> CommandResult {
    let tree = MountPath::find(path)?;
    let report_count = |verb: &str, count: u64| {
        output.report(&json!({ verb: count }), || vec![format!("{verb} {}", counted(count, "change"))]);
    };
    match action {
        None => {
            let backlog = tree.ask(ListUploads { path: tree.in_mount() })?;
            output.report(&backlog, || backlog.uploads.iter().map(one_line).chain([summary(&backlog)]).collect());
        }
        Some(UploadAction::Retry) => {
            let retried = tree.ask(RetryUploads { path: tree.in_mount() })?;
            let left = drain(&tree, &tree.in_mount(), None)?;
            report_count("retried", retried);
            return Ok(left.pending_uploads == 0);
        }
        Some(UploadAction::Discard) => report_count("discarded", tree.ask(DiscardUploads { path: tree.in_mount() })?),
        Some(UploadAction::Save { folder }) => report_count("saved", save(&tree, &folder)?),
    }
    Ok(true)
}

/// Keeps each file's path from the mount point, and overwrites nothing. A failure does not stop the other files.
/// The originals may be private, so the copies are.
fn save(tree: &MountPath, folder: &Path) -> anyhow::Result<u64> {
    let backlog = tree.ask(ListUploads { path: tree.in_mount() })?;
    let user = if tree.client().is_owner_or_root() { tree.daemon_user()? } else { DaemonUser::caller() };
    rustix::process::umask(rustix::fs::Mode::RWXG | rustix::fs::Mode::RWXO);
    let mut saved = 0;
    let mut first_error = None;
    for change in backlog.uploads.iter().filter(|change| should_save(change, &tree.in_mount())) {
        let outcome = Original::open(change, tree, &user).and_then(|original| {
            let copy = ConfinedFolder::create(folder)?.entry_in_new_folders(&change.path)?;
            Ok(original.copy_to(&copy)?)
        });
        match outcome {
            Ok(()) => saved += 1,
            Err(error) => {
                first_error
                    .get_or_insert(error.context(format!("cannot save {}", folder.join(&change.path).display())));
            }
        }
    }
    first_error.map_or(Ok(saved), Err)
}

fn should_save(change: &Pending, named_path: &str) -> bool {
    let is_named = change.path == named_path;
    if change.staged_file.is_some() {
        return is_named || change.reason.is_some();
    }
    let is_stuck = matches!(change.state, UploadStatus::Conflict | UploadStatus::Failed);
    change.action == Action::Copy && (is_named || is_stuck)
}

/// A staged file that the daemon reads for a user who cannot open it.
struct RemoteFile<'a> {
    tree: &'a MountPath,
    path: &'a str,
    staged_file: &'a str,
    /// Where `piece` ends.
    offset: u64,
    piece: Cursor<Vec<u8>>,
}

impl Read for RemoteFile<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            let request =
                ReadUpload { path: self.path.into(), staged_file: self.staged_file.into(), offset: self.offset };
            let reply = self.tree.client().ask(request).map_err(io::Error::other)?;
            self.piece = Cursor::new(BASE64_STANDARD.decode(reply).map_err(io::Error::other)?);
            self.offset += self.piece.get_ref().len() as u64;
        }
        self.piece.read(buffer)
    }
}

/// What `save` copies for one change. It is opened with the rights of the daemon's user, or of a caller who has fewer.
enum Original<'a> {
    File(Box<dyn Read + Send + 'a>),
    Symlink { target: Vec<u8> },
}

impl<'a> Original<'a> {
    fn open(change: &'a Pending, tree: &'a MountPath, user: &DaemonUser) -> anyhow::Result<Self> {
        if let Some(staged_file) = &change.staged_file {
            if !tree.client().is_owner_or_root() {
                let piece = Cursor::default();
                return Ok(Self::File(Box::new(RemoteFile {
                    tree,
                    path: &change.path,
                    staged_file,
                    offset: 0,
                    piece,
                })));
            }
            return Ok(Self::File(Box::new(user.open_file(Path::new(staged_file))?)));
        }
        // A rename has no staged file, so it is read through the mount, which has the cache if the store has lost
        // the source.
        ensure!(
            !change.superseded,
            "{} has been renamed or replaced since; save it by its new name, if it has one",
            change.path
        );
        let below_tree = Path::new(&change.path).strip_prefix(tree.in_mount()).context("it is not in that tree")?;
        let path = tree.resolved().join(below_tree);
        Ok(user.run(|| Self::open_in_mount(&ConfinedEntry::at_resolved(&path)?))?)
    }

    fn open_in_mount(entry: &ConfinedEntry) -> io::Result<Self> {
        let inode = entry.hold()?;
        if inode.metadata()?.is_symlink() {
            return Ok(Self::Symlink { target: entry.read_link()? });
        }
        Ok(Self::File(Box::new(inode.open_for_reading()?)))
    }

    fn copy_to(self, copy: &ConfinedEntry) -> io::Result<()> {
        let mut from = match self {
            Self::Symlink { target } => return copy.create_symlink(&target),
            Self::File(file) => file,
        };
        let mut to = copy.create_file()?;
        let outcome = io::copy(&mut from, &mut to).and_then(|_| to.sync_all());
        if outcome.is_err() {
            // A part of a file must not pass for a saved one.
            let _ = copy.remove_file();
        }
        outcome
    }
}
