//! `export`: makes and removes the links that the daemon lists.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::args::ExportArgs;
use super::output::{Output, complain, counted, size};
use super::target::Target;
use super::{Outcome, jobs};
use crate::control::protocol::{Export, Request, Status};
use crate::fuse::table;
use crate::jobs::{Link, Mode, Spec, State};

const SAME_FILESYSTEM: &str =
    "an export is made of hard links to the cache's files, and a hard link cannot leave its filesystem or mount";

fn links(list: &str) -> io::Result<impl Iterator<Item = io::Result<Link>>> {
    Ok(BufReader::new(File::open(list)?).lines().map(|line| Ok(serde_json::from_str(&line?)?)))
}

fn absolute(dir: &Path) -> anyhow::Result<String> {
    table::resolve(dir)
        .ok()
        .and_then(|dir| Some(dir.to_str()?.to_owned()))
        .with_context(|| format!("cannot use the path {dir:?}"))
}

/// Everything that can be known before any download.
fn check_place(target: &Target, dir: &Path) -> anyhow::Result<()> {
    let status: Status = target.ask(&Request::Status { path: String::new(), scan_millis: None })?;
    ensure!(
        !status.exports.iter().any(|other| dir == Path::new(other)),
        "{} is an export already; `tierfs export --release` it first",
        dir.display()
    );
    let device = dir.ancestors().find_map(|folder| folder.metadata().ok()).map(|metadata| metadata.dev());
    for disk in status.disks.iter().map(|disk| Path::new(&disk.dir)) {
        let beside = disk.with_file_name("export");
        ensure!(
            !dir.starts_with(disk),
            "{} is inside the cache folder; choose one beside it, such as {}",
            dir.display(),
            beside.display()
        );
        if Some(disk.metadata()?.dev()) != device {
            bail!(
                "{} is not on the filesystem of the cache folder {}: {SAME_FILESYSTEM}; choose a folder such as {}",
                dir.display(),
                disk.display(),
                beside.display()
            );
        }
    }
    match fs::read_dir(dir).map(|mut entries| entries.next().is_none()) {
        Ok(is_empty) => ensure!(is_empty, "{} is not empty", dir.display()),
        Err(error) => ensure!(error.kind() == io::ErrorKind::NotFound, "cannot use {}: {error}", dir.display()),
    }
    Ok(())
}

fn make(link: Link, dir: &Path) -> io::Result<()> {
    match link {
        Link::Folder { path } => fs::create_dir(dir.join(path)),
        Link::Symlink { path, target } => symlink(OsStr::from_bytes(&target), dir.join(path)),
        Link::File { path, cached_at, mode } => {
            cached_at.map_or_else(
                || File::create_new(dir.join(&path)).map(drop),
                |cached| fs::hard_link(cached, dir.join(&path)),
            )?;
            fs::set_permissions(dir.join(path), PermissionsExt::from_mode(mode))
        }
    }
}

pub fn export(args: ExportArgs, output: Output) -> Outcome {
    let Some((path, dir)) = args.path.zip(args.dir) else {
        return release(&absolute(&args.release.context("name a PATH and a DIR")?)?, output);
    };
    let (target, folder) = (Target::find(&path)?, absolute(&dir)?);
    let dir = Path::new(&folder);
    check_place(&target, dir)?;
    let spec =
        Spec { mode: Mode::Export, export_folder: Some(folder.clone()), job: args.job.name(), ..Spec::default() };
    let mut report = jobs::run(&target, spec, None)?;
    let Some(list) = report.output.take().filter(|_| report.state == State::Done) else {
        target.ask::<()>(&Request::ReleaseExport(folder))?;
        output.report(&report, Vec::new);
        return Ok(false);
    };
    let link_all = || {
        fs::create_dir_all(dir)?;
        // As private as the tree is in the mount.
        let tree = target
            .resolved
            .ancestors()
            .take_while(|folder| folder.starts_with(&target.mount.mountpoint))
            .filter_map(|folder| folder.metadata().ok());
        fs::set_permissions(
            dir,
            PermissionsExt::from_mode(tree.fold(0o755, |mode, folder| mode & folder.mode()) | 0o700),
        )?;
        links(&list)?.try_for_each(|link| {
            if jobs::is_interrupted() { Err(io::ErrorKind::Interrupted.into()) } else { make(link?, dir) }
        })
    };
    if let Err(error) = link_all() {
        remove(&target, &Export { folder: folder.clone(), links: list })?;
        bail!(
            "cannot make {folder}: {}",
            if error.kind() == io::ErrorKind::CrossesDevices { SAME_FILESYSTEM.into() } else { error.to_string() }
        );
    }
    report.output = Some(folder.clone());
    output.report(&report, || {
        vec![format!(
            "exported {} ({}) to {folder}; `tierfs export --release` it when done",
            counted(report.files, "file"),
            size(report.bytes)
        )]
    });
    Ok(true)
}

/// Removes only what the export made. Returns whether that was all there was.
fn remove(target: &Target, export: &Export) -> anyhow::Result<bool> {
    let (dir, mut folders) = (Path::new(&export.folder), vec![export.folder.clone().into()]);
    for link in links(&export.links).into_iter().flatten().map_while(Result::ok) {
        let (path, is_ours): (_, fn(&fs::Metadata) -> bool) = match link {
            Link::Folder { path } => {
                folders.push(dir.join(path));
                continue;
            }
            Link::Symlink { path, .. } => (dir.join(path), fs::Metadata::is_symlink),
            Link::File { path, .. } => (dir.join(path), |it| it.is_file() && it.permissions().readonly()),
        };
        if path.symlink_metadata().is_ok_and(|it| is_ours(&it)) {
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
    }
    folders.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
    target.ask::<()>(&Request::ReleaseExport(export.folder.clone()))?;
    Ok(!dir.exists())
}

fn release(folder: &str, output: Output) -> Outcome {
    let exported_by = |mount: table::MountedAt| {
        let target = Target::find(&mount.mountpoint).ok()?;
        Some((
            target.ask::<Vec<Export>>(&Request::Exports).ok()?.into_iter().find(|export| export.folder == folder)?,
            target,
        ))
    };
    let found = table::mounts().into_iter().find_map(exported_by);
    let (export, target) = found
        .with_context(|| format!("{folder} is not an export of any mount; if its mount is down, mount that first"))?;
    if !remove(&target, &export)? {
        complain(format!("note: {folder} stays, since it holds other files too"));
    }
    output.report(&json!({ "released": folder }), || vec![format!("released {folder}")]);
    Ok(true)
}
