//! `snapshot` and `snapshot diff`.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::args::{SnapshotAction, SnapshotArgs};
use super::mount_path::MountPath;
use super::output::{Output, complain, copy_text, counted, json_name, size};
use super::{CommandResult, jobs};
use crate::jobs::{JobMode, Spec};
use crate::snapshot::{Difference, Item, SnapshotReader};

fn unusable(path: &Path) -> String {
    format!("cannot use the snapshot {}", path.display())
}

fn open(path: &Path) -> anyhow::Result<File> {
    File::open(path).with_context(|| unusable(path))
}

fn items<'a>(path: &'a Path, file: &'a File) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Item>> + 'a> {
    let reader = SnapshotReader::new(BufReader::new(file)).with_context(|| unusable(path))?;
    Ok(reader.map(move |item| item.with_context(|| unusable(path))))
}

/// Reads the snapshot through first, so that a damaged one is refused before any work is done.
pub fn open_checked(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    let mut file = open(path)?;
    for item in items(path, &file)? {
        item?;
    }
    file.rewind().with_context(|| unusable(path))?;
    Ok(Box::new(file))
}

pub fn snapshot(args: SnapshotArgs, output: Output) -> CommandResult {
    match (args.action, args.path, args.output) {
        (Some(SnapshotAction::Diff { old, new }), _, _) => diff(&old, &new, output),
        (None, Some(path), Some(file)) => create(&MountPath::find(&path)?, &file, args.job.name(), output),
        _ => bail!("name a PATH and -o FILE"),
    }
}

fn create(tree: &MountPath, file: &Path, job: Option<String>, output: Output) -> CommandResult {
    let folder = match file.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    };
    ensure!(folder.is_dir() && !file.is_dir(), "cannot write {}: name a file in an existing folder", file.display());
    // This is decided before the job, so that a symlink that appears during it is replaced and not followed.
    let is_link_or_device = file.symlink_metadata().is_ok_and(|metadata| !metadata.is_file());

    let mut report = jobs::run(tree, Spec { mode: JobMode::Snapshot, job, ..Spec::default() }, None)?;
    let Some(daemons_copy) = report.output.take() else {
        complain("no snapshot was written");
        output.report(&report, Vec::new);
        return Ok(false);
    };
    let snapshot = take_from_daemon(tree, Path::new(&daemons_copy))?;
    let written = if is_link_or_device { write_through(file, snapshot) } else { replace(file, snapshot) };
    written.with_context(|| format!("cannot write {}", file.display()))?;
    if file == Path::new("/dev/stdout") {
        return Ok(true);
    }
    report.output = Some(file.display().to_string());
    output.report(&report, || {
        let digest = report.digest.as_deref().unwrap_or_default();
        vec![format!("{} ({}), digest {digest}", counted(report.files, "file"), size(report.bytes))]
    });
    Ok(true)
}

/// Opens the file that the job has left, and removes its name.
fn take_from_daemon(tree: &MountPath, path: &Path) -> anyhow::Result<File> {
    let user = tree.daemon_user()?;
    let file = user.open_file(path).with_context(|| unusable(path))?;
    // If this fails, the next mount removes it.
    let _ = user.remove_file(path);
    Ok(file)
}

fn write_through(path: &Path, snapshot: File) -> io::Result<()> {
    copy_text(snapshot, &File::create(path)?)
}

/// An earlier file of that name is replaced whole or not at all, and its mode is kept.
fn replace(path: &Path, snapshot: File) -> io::Result<()> {
    let mut draft_path = path.to_owned();
    draft_path.as_mut_os_string().push(format!(".{:x}.tmp", fastrand::u32(..)));
    let draft = File::create_new(&draft_path)?;
    let finish = || {
        if let Ok(old) = path.symlink_metadata()
            && old.is_file()
        {
            let _ = draft.set_permissions(old.permissions());
        }
        copy_text(snapshot, &draft)?;
        draft.sync_all()?;
        fs::rename(&draft_path, path)
    };
    let outcome = finish();
    if outcome.is_err() {
        let _ = fs::remove_file(&draft_path);
    }
    outcome
}

fn diff(old: &Path, new: &Path, output: Output) -> CommandResult {
    let old_file = open(old)?;
    let new_file = open(new)?;
    let mut lines = Vec::new();
    let mut added = Vec::new();
    let mut removed = Vec::new();
    let mut changed = Vec::new();
    crate::snapshot::diff(items(old, &old_file)?, items(new, &new_file)?, |difference, path| {
        lines.push(format!("{:<8} {path}", json_name(difference)));
        match difference {
            Difference::Added => added.push(path.to_owned()),
            Difference::Removed => removed.push(path.to_owned()),
            Difference::Changed => changed.push(path.to_owned()),
        }
    })?;
    let are_equal = lines.is_empty();
    lines.push(format!("{} added, {} removed, {} changed", added.len(), removed.len(), changed.len()));
    output.report(&json!({ "added": added, "removed": removed, "changed": changed }), || lines);
    Ok(are_equal)
}
