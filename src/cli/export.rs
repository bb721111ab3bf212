//! `export`: makes and removes the links that the daemon lists.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde_json::json;

use super::args::ExportArgs;
use super::interrupt;
use super::output::{Output, complain, counted, size};
use super::target::Target;
use super::{Outcome, jobs};
use crate::control::protocol::{Export, Request};
use crate::fuse::table;
use crate::jobs::{Link, Mode, Rights, Spec, State};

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
    let status = target.status()?;
    ensure!(
        !status.exports.iter().any(|other| dir == Path::new(other)),
        "{} is an export already; `tierfs export --release` it first",
        dir.display()
    );
    let device = dir.ancestors().find_map(|folder| folder.metadata().ok()).map(|metadata| metadata.dev());
    let devices: std::collections::HashSet<_> =
        status.disks.iter().map(|disk| fs::metadata(&disk.dir).map(|it| it.dev()).ok()).collect();
    ensure!(
        devices.len() == 1,
        "this mount caches on several filesystems, and {SAME_FILESYSTEM}; export from a mount with one"
    );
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

/// Only root can give a file away. A group that cannot be kept must not pass its rights to another.
fn grant(path: &Path, Rights { uid, gid, .. }: Rights, mode: u32) -> io::Result<()> {
    let has_group = lchown(path, Some(uid), Some(gid)).or_else(|_| lchown(path, None, Some(gid))).is_ok();
    fs::set_permissions(
        path,
        PermissionsExt::from_mode(if has_group { mode } else { mode & !0o070 | (mode & 0o007) << 3 }),
    )
}

fn make(link: Link, dir: &Path) -> io::Result<()> {
    match link {
        Link::Folder { path, rights } => {
            fs::create_dir(dir.join(&path)).and_then(|()| grant(&dir.join(path), rights, rights.mode & 0o755 | 0o700))
        }
        Link::Symlink { path, target } => symlink(OsStr::from_bytes(&target), dir.join(path)),
        Link::File { path, cached, rights } => {
            cached.map_or_else(
                || File::create_new(dir.join(&path)).map(drop),
                |(cached, _)| fs::hard_link(cached, dir.join(&path)),
            )?;
            grant(&dir.join(path), rights, rights.mode & 0o555 | 0o400)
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
        let allowed = dir.metadata().map_or(0o755, |existing| existing.mode() & 0o755);
        // Private while it is made, and then as private as the tree is in the mount.
        fs::create_dir_all(dir).and_then(|()| fs::set_permissions(dir, PermissionsExt::from_mode(0o700)))?;
        links(&list)?.try_for_each(|link| {
            if interrupt::is_interrupted() { Err(io::ErrorKind::Interrupted.into()) } else { make(link?, dir) }
        })?;
        let (tree, above) = (
            target.resolved.metadata()?,
            target.resolved.ancestors().take_while(|folder| folder.starts_with(&target.mount.mountpoint)),
        );
        let mode = above.filter_map(|folder| folder.metadata().ok()).fold(allowed, |mode, folder| mode & folder.mode());
        grant(dir, Rights { mode, uid: tree.uid(), gid: tree.gid() }, mode | 0o700)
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
        let found = |path: &str| dir.join(path).symlink_metadata().ok().filter(fs::Metadata::is_file);
        let (is_ours, path) = match link {
            Link::Folder { path, .. } => {
                folders.push(dir.join(path));
                continue;
            }
            Link::Symlink { path, target } => {
                (dir.join(&path).read_link().is_ok_and(|it| it.as_os_str().as_bytes() == target), path)
            }
            Link::File { path, cached, .. } => {
                (found(&path).is_some_and(|it| cached.map_or(it.len() == 0, |(_, inode)| inode == it.ino())), path)
            }
        };
        if is_ours {
            fs::remove_file(dir.join(&path)).with_context(|| format!("cannot remove {path} from {}", dir.display()))?;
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
