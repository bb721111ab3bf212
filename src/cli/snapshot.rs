//! `snapshot` and `snapshot diff`.

use std::fs::{self, File};
use std::io::{BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::json;

use super::args::{SnapshotAction, SnapshotArgs};
use super::output::{Output, complain, counted, size};
use super::target::Target;
use super::{Outcome, jobs};

use crate::jobs::{Mode, Spec};
use crate::snapshot::{Difference, Item, SnapshotReader};

fn unusable(path: &Path) -> String {
    format!("cannot use the snapshot {}", path.display())
}

fn items<'a>(path: &'a Path, file: &'a File) -> anyhow::Result<impl Iterator<Item = anyhow::Result<Item>> + 'a> {
    let reader = SnapshotReader::new(BufReader::new(file)).with_context(|| unusable(path))?;
    Ok(reader.map(move |item| item.with_context(|| unusable(path))))
}

/// Reads it through first, so that a cut one is refused before any work is done.
pub fn open_checked(path: &Path) -> anyhow::Result<Box<dyn Read>> {
    let mut file = File::open(path).with_context(|| unusable(path))?;
    items(path, &file)?.try_for_each(|item| item.map(drop))?;
    file.rewind().with_context(|| unusable(path))?;
    Ok(Box::new(file))
}

pub fn snapshot(args: SnapshotArgs, output: Output) -> Outcome {
    let (path, file) = match (args.action, args.path.zip(args.output)) {
        (Some(SnapshotAction::Diff { old, new }), _) => return diff(&old, &new, output),
        (None, both) => both.context("name a PATH and -o FILE")?,
    };
    let (target, mut draft) = (Target::find(&path)?, file.clone());
    let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(folder.is_dir() && !file.is_dir(), "cannot write {}: name a file in an existing folder", file.display());
    let mut report = jobs::run(&target, Spec { mode: Mode::Snapshot, job: args.job.name(), ..Spec::default() }, None)?;
    let Some(made) = report.output.take() else {
        complain("no snapshot was written");
        output.report(&report, Vec::new);
        return Ok(false);
    };
    // An earlier snapshot of that name is replaced whole or not at all. A link or a device is just written to.
    let is_replaced = file.symlink_metadata().map_or(true, |metadata| metadata.is_file());
    draft.as_mut_os_string().push(if is_replaced { format!(".{}.tmp", std::process::id()) } else { String::new() });
    let written = File::create(&draft).and_then(|mut draft| {
        std::io::copy(&mut File::open(&made)?, &mut draft)
            .and_then(|_| if is_replaced { draft.sync_all() } else { Ok(()) })
    });
    let _ = file.metadata().map(|old| is_replaced.then(|| fs::set_permissions(&draft, old.permissions())));
    let written = written.and_then(|()| if is_replaced { fs::rename(&draft, &file) } else { Ok(()) });
    let _ = (fs::remove_file(made), is_replaced.then(|| fs::remove_file(draft)));
    written.with_context(|| format!("cannot write {}", file.display()))?;
    if file == Path::new("/dev/stdout") {
        return Ok(true);
    }
    report.output = Some(file.display().to_string());
    output.report(&report, || {
        vec![format!(
            "{} ({}), digest {}",
            counted(report.files, "file"),
            size(report.bytes),
            report.digest.as_deref().unwrap_or_default()
        )]
    });
    Ok(true)
}

fn diff(old: &Path, new: &Path, output: Output) -> Outcome {
    let [old_file, new_file] = [old, new].map(|path| File::open(path).with_context(|| unusable(path)));
    let mut differences = Vec::new();
    crate::snapshot::diff(items(old, &old_file?)?, items(new, &new_file?)?, |kind, path| {
        differences.push((kind, path.to_owned()))
    })?;
    let of_kind =
        |wanted| differences.iter().filter(|(kind, _)| *kind == wanted).map(|(_, path)| path).collect::<Vec<_>>();
    let [added, removed, changed] = [Difference::Added, Difference::Removed, Difference::Changed].map(of_kind);
    output.report(&json!({ "added": added, "removed": removed, "changed": changed }), || {
        let lines = differences.iter().map(|(kind, path)| format!("{:<8} {path}", super::output::word(kind)));
        lines.chain([format!("{} added, {} removed, {} changed", added.len(), removed.len(), changed.len())]).collect()
    });
    Ok(differences.is_empty())
}
