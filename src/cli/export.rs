//! `export`: makes and removes the links that the daemon lists.
//!
//! The daemon chooses every name in the list. So the work is done with the rights of the daemon's user, and stays
//! inside the export's folder.

use std::collections::HashSet;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, AtFlags, CWD};
use rustix::io::Errno;
use serde_json::json;

use super::args::ExportArgs;
use super::confined::{ConfinedEntry, ConfinedFolder, HeldInode};
use super::daemon_user::DaemonUser;
use super::mount_path::{MountPath, owner_of};
use super::output::{Output, complain, counted, size};
use super::{CommandResult, interrupt, jobs};
use crate::control::protocol::{Export, Status};
use crate::control::request::{ListExports, ReleaseExport};
use crate::fuse::table;
use crate::jobs::{ExportLink, JobMode, JobState, Rights, Spec};

const SAME_FILESYSTEM: &str =
    "an export is made of hard links to the cache's files, and a hard link cannot leave its filesystem or mount";

pub fn export(args: ExportArgs, output: Output) -> CommandResult {
    match (args.path, args.dir, args.release) {
        (Some(path), Some(dir), _) => create(&MountPath::find(&path)?, absolute(&dir)?, args.job.name(), output),
        (_, _, Some(dir)) => release(&absolute(&dir)?, output),
        _ => bail!("name a PATH and a DIR"),
    }
}

fn absolute(dir: &Path) -> anyhow::Result<String> {
    let unusable = || format!("cannot use the path {dir:?}");
    let resolved = table::resolve(dir).with_context(unusable)?;
    Ok(resolved.to_str().with_context(unusable)?.to_owned())
}

fn create(tree: &MountPath, folder: String, job: Option<String>, output: Output) -> CommandResult {
    let status = tree.status()?;
    let user = tree.daemon_user()?;
    if !user.is_caller() {
        user.run(|| check_writable(Path::new(&folder), &user))?;
    }
    user.run(|| check_destination(Path::new(&folder), &status))?;

    let spec = Spec { mode: JobMode::Export, export_folder: Some(folder.clone()), job, ..Spec::default() };
    let mut report = jobs::run(tree, spec, None)?;
    let (JobState::Done, Some(links)) = (report.state, report.output.take()) else {
        tree.ask(ReleaseExport { folder })?;
        output.report(&report, Vec::new);
        return Ok(false);
    };
    let export = Export { folder: folder.clone(), links };
    if let Err(error) = user.run(|| make_links(&export, tree, &user)) {
        remove(&export, tree, &user)?;
        if error.kind() == io::ErrorKind::CrossesDevices {
            bail!("cannot make {folder}: {SAME_FILESYSTEM}");
        }
        bail!("cannot make {folder}: {error}");
    }
    report.output = Some(folder.clone());
    output.report(&report, || {
        let contents = format!("{} ({})", counted(report.files, "file"), size(report.bytes));
        vec![format!("exported {contents} to {folder}; `tierfs export --release` it when done")]
    });
    Ok(true)
}

/// Tells root before any download that the daemon's user could not make the folder.
fn check_writable(dir: &Path, user: &DaemonUser) -> anyhow::Result<()> {
    let existing = dir.ancestors().find(|folder| folder.exists()).unwrap_or(dir);
    let access = rustix::fs::accessat(CWD, existing, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS);
    ensure!(
        access != Err(Errno::ACCESS),
        "an export is made with the rights of the mount's owner (user {}), who may not write in {}; choose another \
         folder",
        user.uid(),
        existing.display()
    );
    Ok(())
}

/// Checks everything that can be known before any download.
fn check_destination(dir: &Path, status: &Status) -> anyhow::Result<()> {
    let name = dir.display();
    ensure!(
        !status.exports.iter().any(|other| dir == Path::new(other)),
        "{name} is an export already; `tierfs export --release` it first"
    );
    let device_of = |path: &Path| path.metadata().map(|metadata| metadata.dev());
    let disks: Vec<&Path> = status.disks.iter().map(|disk| Path::new(&disk.dir)).collect();
    let cache_devices: HashSet<_> = disks.iter().map(|disk| device_of(disk).ok()).collect();
    ensure!(
        cache_devices.len() == 1,
        "this mount caches on several filesystems, and {SAME_FILESYSTEM}; export from a mount with one"
    );
    let device = dir.ancestors().find_map(|folder| device_of(folder).ok());
    for disk in disks {
        let beside = disk.with_file_name("export");
        let beside = beside.display();
        ensure!(!dir.starts_with(disk), "{name} is inside the cache folder; choose one beside it, such as {beside}");
        ensure!(
            Some(device_of(disk)?) == device,
            "{name} is not on the filesystem of the cache folder {}: {SAME_FILESYSTEM}; choose a folder such as \
             {beside}",
            disk.display()
        );
    }
    match fs::read_dir(dir) {
        Ok(mut entries) => ensure!(entries.next().is_none(), "{name} is not empty"),
        Err(error) => ensure!(error.kind() == io::ErrorKind::NotFound, "cannot use {name}: {error}"),
    }
    Ok(())
}

fn read_links(export: &Export, user: &DaemonUser) -> io::Result<impl Iterator<Item = io::Result<ExportLink>> + use<>> {
    let lines = BufReader::new(user.open_file(Path::new(&export.links))?).lines();
    Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
}

/// The folder is private while it is filled, and then as private as the tree is in the mount.
fn make_links(export: &Export, tree: &MountPath, user: &DaemonUser) -> io::Result<()> {
    let dir = Path::new(&export.folder);
    let allowed_mode = dir.metadata().map_or(0o755, |existing| existing.mode() & 0o755);
    let folder = ConfinedFolder::create_resolved(dir)?;
    folder.inode().set_mode(0o700)?;
    for link in read_links(export, user)? {
        if interrupt::is_interrupted() {
            return Err(io::ErrorKind::Interrupted.into());
        }
        make_link(link?, &folder, user)?;
    }
    let rights = rights_in_mount(tree, user)?;
    grant(folder.inode(), rights, rights.mode & allowed_mode | 0o700)
}

fn make_link(link: ExportLink, folder: &ConfinedFolder, user: &DaemonUser) -> io::Result<()> {
    match link {
        ExportLink::Folder { path, rights } => {
            grant(&folder.entry(path)?.create_folder()?, rights, rights.mode & 0o755 | 0o700)
        }
        ExportLink::Symlink { path, target } => folder.entry(path)?.create_symlink(&target),
        ExportLink::File { path, cached, rights, .. } => {
            let entry = folder.entry(path)?;
            let file = match cached {
                Some((cache_file, _inode)) => {
                    let file = user.hold_file(&cache_file)?;
                    entry.create_hard_link(&file)?;
                    file
                }
                None => entry.create_empty_file()?,
            };
            grant(&file, rights, rights.mode & 0o555 | 0o400)
        }
    }
}

/// The tree's owner, and the mode that it and the folders above it in the mount all allow.
fn rights_in_mount(tree: &MountPath, user: &DaemonUser) -> io::Result<Rights> {
    let metadata = match tree.resolved().metadata() {
        // Without --allow-other, the kernel keeps even root out of another user's mount.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            return Ok(Rights { mode: 0o700, uid: user.uid(), gid: user.gid() });
        }
        outcome => outcome?,
    };
    let mut mode = metadata.mode();
    for folder in tree.resolved().ancestors().take_while(|folder| folder.starts_with(tree.mountpoint())) {
        if let Ok(above) = folder.metadata() {
            mode &= above.mode();
        }
    }
    Ok(Rights { mode, uid: metadata.uid(), gid: metadata.gid() })
}

/// Only root can give a file away. A group that cannot be kept must not pass its rights to another, so the group
/// then gets only what everybody has.
fn grant(file: &HeldInode, owner: Rights, mode: u32) -> io::Result<()> {
    let has_group = file.set_owner(Some(owner.uid), owner.gid).is_ok() || file.set_owner(None, owner.gid).is_ok();
    file.set_mode(if has_group { mode } else { mode & !0o070 | (mode & 0o007) << 3 })
}

fn release(folder: &str, output: Output) -> CommandResult {
    // Any user's daemon can claim any folder, so those with the best claim to this one are asked first.
    let caller = rustix::process::geteuid().as_raw();
    let folder_owner = fs::metadata(folder).ok().map(|metadata| metadata.uid());
    let mut mounts = table::mounts();
    mounts.sort_by_cached_key(|mount| {
        let owner = owner_of(mount);
        (owner != caller, Some(owner) != folder_owner)
    });
    for mount in mounts {
        let Ok(root) = MountPath::find(&mount.mountpoint) else { continue };
        let Ok(exports) = root.ask(ListExports) else { continue };
        let Some(export) = exports.into_iter().find(|export| export.folder == folder) else { continue };
        remove(&export, &root, &root.daemon_user()?)?;
        if Path::new(folder).exists() {
            complain(format!("note: {folder} stays, since it holds other files too"));
        }
        output.report(&json!({ "released": folder }), || vec![format!("released {folder}")]);
        return Ok(true);
    }
    bail!("{folder} is not an export of any mount; if its mount is down, mount that first")
}

/// Removes only what the export made, and has the daemon unpin its tree.
fn remove(export: &Export, mount: &MountPath, user: &DaemonUser) -> anyhow::Result<()> {
    user.run(|| remove_links(export, user))?;
    mount.ask(ReleaseExport { folder: export.folder.clone() })
}

/// What has gone, or cannot be reached without leaving the folder, is no longer the export's.
fn remove_links(export: &Export, user: &DaemonUser) -> anyhow::Result<()> {
    let dir = Path::new(&export.folder);
    let Ok(folder) = ConfinedFolder::open_resolved(dir) else { return Ok(()) };
    let mut subfolders = Vec::new();
    for link in read_links(export, user).into_iter().flatten().map_while(Result::ok) {
        match &link {
            ExportLink::Folder { path, .. } => subfolders.push(path.clone()),
            ExportLink::File { path, .. } | ExportLink::Symlink { path, .. } => {
                if let Ok(entry) = folder.entry(path)
                    && is_as_exported(&entry, &link)
                {
                    entry.remove_file().with_context(|| format!("cannot remove {path} from {}", export.folder))?;
                }
            }
        }
    }
    // A folder that holds other files stays.
    for path in subfolders.iter().rev() {
        let _ = folder.entry(path).and_then(|entry| entry.remove_empty_folder());
    }
    let _ = ConfinedEntry::at_resolved(dir).and_then(|entry| entry.remove_empty_folder());
    Ok(())
}

/// Whether the entry is still the file or symlink that `link` made.
fn is_as_exported(entry: &ConfinedEntry, link: &ExportLink) -> bool {
    let Ok(found) = entry.hold().and_then(|inode| inode.metadata()) else { return false };
    match link {
        ExportLink::Folder { .. } => false,
        ExportLink::Symlink { target, .. } => entry.read_link().is_ok_and(|found| found == *target),
        ExportLink::File { cached: Some((_, inode)), .. } => found.is_file() && found.ino() == *inode,
        ExportLink::File { cached: None, .. } => found.is_file() && found.len() == 0,
    }
}
