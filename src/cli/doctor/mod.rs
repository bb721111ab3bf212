//! `doctor`: tries what a mount needs, and says how to mend what fails.

mod finding;
mod store;

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{anyhow, bail};
use rustix::process::{Resource, geteuid, getrlimit};

use finding::{Finding, Verdict};

use super::args::MountArgs;
use super::confined::ConfinedFolder;
use super::daemon_user::DaemonUser;
use super::mount_path::MountPath;
use super::output::{Output, rate, size};
use super::{CommandResult, UsageError};
use crate::backing::PassthroughCause;
use crate::cache::network_filesystem;
use crate::causes::describe;
use crate::clock::Instant;
use crate::config::{DiskSettings, Role};
use crate::control::protocol::Status;
use crate::control::request::{PingStores, TryWrites};
use crate::daemon::{hidden_files, size_beyond_disk};

const MIN_DESCRIPTORS: u64 = 16_384;
const MIN_FREE_BYTES: u64 = 1 << 30;
const TRIAL_BYTES: usize = 32 << 20;
const SLOW_DISK_BYTES_PER_SECOND: f64 = 200e6;

pub fn doctor(args: MountArgs, may_write: bool, output: Output) -> CommandResult {
    let findings = if let Some(path) = &args.options.source
        && !path.contains("://")
        && let Ok(mount) = MountPath::find(Path::new(path))
    {
        check_mount(&mount, may_write)?
    } else {
        check_settings(args, may_write)?
    };
    output.report(&findings, || finding::lines(&findings));
    Ok(findings.iter().all(|finding| finding.verdict != Verdict::Failed))
}

fn check_mount(mount: &MountPath, may_write: bool) -> anyhow::Result<Vec<Finding>> {
    let status = mount.status()?;
    let user = mount.daemon_user()?;
    let mut findings = Vec::new();
    if !mount.is_cache_folder() {
        findings.push(Finding::ok("fuse", format!("{} is served", status.mountpoint)));
        findings.push(check_passthrough(&status));
    }
    findings.push(check_descriptors());
    for disk in &status.disks {
        if disk.failed {
            let remedy = "see the kernel's log, replace the disk, and mount again";
            findings.push(Finding::failed("cache disk", format!("{} has failed", disk.dir), remedy));
        } else {
            findings.push(check_disk(Path::new(&disk.dir), &user));
        }
    }
    for ping in mount.ask(PingStores)? {
        findings.extend(store::check_ping(ping));
    }
    findings.extend(status.sources.iter().flat_map(store::check_experience));
    if let Some(group) = &status.group {
        for warning in &group.warnings {
            findings.push(Finding::warning("group", warning, "see `tierfs status --group`"));
        }
    }
    if may_write {
        let read_only = status.sources.iter().filter(|source| source.read_only);
        findings.extend(read_only.map(|source| store::not_written(&source.url)));
        findings.extend(mount.ask(TryWrites)?.into_iter().flat_map(store::check_trials));
    }
    Ok(findings)
}

fn check_settings(args: MountArgs, may_write: bool) -> anyhow::Result<Vec<Finding>> {
    let mut options = super::mount::options(args, Role::Mount).map_err(UsageError::Settings)?;
    let has_source = options.source.is_some() || options.sources.is_some() || options.snapshot.is_some();
    if may_write && !has_source {
        return Err(
            UsageError::Settings(anyhow!("--write needs a source, as in `tierfs doctor s3://bucket --write`")).into()
        );
    }
    // Settings need a source and a mount point. These two placeholders are never used.
    if !has_source {
        options.source = Some("s3://none".into());
    }
    options.mountpoint.get_or_insert(PathBuf::from("/dev/null/mount"));
    let settings = options.settings(Role::Mount).map_err(|error| UsageError::Settings(error.into()))?;

    let mut findings = check_fuse(nearest_existing(settings.cache_dir()));
    findings.push(check_descriptors());
    findings.push(check_memory(settings.memory.total));
    if settings.mount.as_ref().is_some_and(|mount| mount.allow_other) && !geteuid().is_root() {
        findings.push(check_allow_other());
    }
    if let Some(found) = settings.mount.as_ref().and_then(|mount| hidden_files(&mount.mountpoint)) {
        findings.push(Finding::warning("mount point", found, "move those files away, or choose another folder"));
    }
    for disk in &settings.disks {
        findings.push(check_disk(&disk.dir, &DaemonUser::caller()));
        findings
            .extend(size_beyond_disk(disk).map(|found| Finding::warning("cache size", found, "lower --cache-size")));
    }
    for DiskSettings { dir, .. } in &settings.disks {
        if File::open(dir).is_ok_and(|folder| folder.try_lock().is_err()) {
            let remedy = "choose another --cache-dir; to check that mount, name its path";
            findings.push(Finding::failed(
                "cache disk",
                format!("{} is in use by another tierfs", dir.display()),
                remedy,
            ));
        }
    }
    if let Some(address) = settings.metrics {
        findings.push(check_port(address));
    }
    if let Some(group) = &settings.group {
        findings.push(check_port(group.listen));
    }
    if has_source {
        for source in settings.sources {
            findings.extend(store::check_source(source, may_write)?);
        }
    } else {
        findings.push(Finding::warning("store", "not checked", "name it, as in `tierfs doctor s3://bucket`"));
    }
    Ok(findings)
}

fn check_passthrough(status: &Status) -> Finding {
    let Some(reason) = &status.passthrough_off_reason else { return Finding::ok("passthrough", "works") };
    let remedy = match status.passthrough_off_cause {
        Some(PassthroughCause::Privilege) => {
            "mount as root, or give the container that capability; without it cached reads are several times slower"
        }
        Some(PassthroughCause::Kernel) => "use Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH",
        Some(PassthroughCause::Settings) => "drop that flag, if speed matters more",
        Some(PassthroughCause::Filesystem) => "put the cache on a plain local filesystem such as ext4 or XFS",
        None => "mount again with this version of tierfs, which can say what would help",
    };
    Finding::warning("passthrough", format!("off: {reason}"), remedy)
}

fn check_fuse(cache_near: &Path) -> Vec<Finding> {
    match trial_mount(cache_near) {
        Ok(status) => vec![Finding::ok("fuse", "a trial mount works"), check_passthrough(&status)],
        Err(error) => {
            let remedy =
                "install fuse3 and run `modprobe fuse`; a container needs --device /dev/fuse and --cap-add SYS_ADMIN";
            vec![Finding::failed("fuse", describe(error.as_ref()), remedy)]
        }
    }
}

/// Mounts an empty folder for real, with its cache on the filesystem that will hold the true one.
fn trial_mount(cache_near: &Path) -> anyhow::Result<Status> {
    let folder =
        tempfile::Builder::new().prefix(".tierfs-doctor-").tempdir_in(cache_near).or_else(|_| tempfile::tempdir())?;
    let source = folder.path().join("source");
    let mountpoint = folder.path().join("mount");
    let cache = folder.path().join("cache");
    fs::create_dir(&source)?;
    fs::create_dir(&mountpoint)?;
    let mounted = tierfs()?.arg("mount").args([&source, &mountpoint]).arg("--cache-dir").arg(cache).output()?;
    if !mounted.status.success() {
        bail!("{}", String::from_utf8_lossy(&mounted.stderr).trim().trim_start_matches("tierfs: "));
    }
    let status = MountPath::find(&mountpoint).and_then(|mount| mount.status());
    tierfs()?.arg("unmount").arg(&mountpoint).arg("--force").output()?;
    status
}

/// This program, with none of the caller's `TIERFS_*` variables.
fn tierfs() -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.env_clear();
    if let Some(path) = std::env::var_os("PATH") {
        command.env("PATH", path);
    }
    Ok(command)
}

fn check_descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let found = format!("up to {limit}");
    if limit < MIN_DESCRIPTORS {
        let remedy =
            "each open file and connection takes one: raise the hard limit (`ulimit -Hn`, or LimitNOFILE in the unit)";
        return Finding::warning("descriptors", found, remedy);
    }
    Finding::ok("descriptors", found)
}

fn check_memory(wanted_bytes: u64) -> Finding {
    let allowed_bytes = allowed_memory_bytes();
    let found = format!("--memory is {} of the {} allowed", size(wanted_bytes), size(allowed_bytes));
    if wanted_bytes > allowed_bytes {
        return Finding::warning("memory", found, "lower --memory, or raise the container's limit");
    }
    Finding::ok("memory", found)
}

/// The least of the machine's memory and the limits of this process's cgroup and those above it.
fn allowed_memory_bytes() -> u64 {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let machine = rustix::system::sysinfo();
    Path::new("/sys/fs/cgroup")
        .join(cgroup)
        .ancestors()
        .filter_map(|folder| fs::read_to_string(folder.join("memory.max")).ok()?.trim().parse().ok())
        .fold(machine.totalram * u64::from(machine.mem_unit), u64::min)
}

fn check_allow_other() -> Finding {
    let config = fs::read_to_string("/etc/fuse.conf").unwrap_or_default();
    if config.lines().any(|line| line.trim() == "user_allow_other") {
        return Finding::ok("allow-other", "permitted");
    }
    Finding::failed("allow-other", "not permitted", "add the line user_allow_other to /etc/fuse.conf")
}

fn check_port(address: SocketAddr) -> Finding {
    match TcpListener::bind(address) {
        Ok(_) => Finding::ok("port", format!("{address} is free")),
        Err(error) => {
            Finding::failed("port", format!("{address}: {error}"), "choose another with --listen or --metrics")
        }
    }
}

fn nearest_existing(dir: &Path) -> &Path {
    dir.ancestors().find(|folder| folder.exists()).unwrap_or(dir)
}

/// What a trial write has shown of a disk.
struct DiskTrial {
    filesystem: rustix::fs::FsWord,
    is_on_network: bool,
    free_bytes: u64,
    bytes_per_second: f64,
}

impl DiskTrial {
    fn run(dir: &Path) -> io::Result<Self> {
        let folder = ConfinedFolder::open_resolved(dir)?;
        let path = folder.inode().path();
        let stats = rustix::fs::statfs(&path)?;
        let free_bytes = stats.f_bavail.saturating_mul(stats.f_bsize as u64);
        let mut file = tempfile::tempfile_in(&path)?;
        let mut bytes = vec![0; TRIAL_BYTES.min(free_bytes as usize / 4)];
        fastrand::fill(&mut bytes);
        let started = Instant::now();
        file.write_all(&bytes)?;
        file.sync_data()?;
        Ok(Self {
            bytes_per_second: bytes.len() as f64 / started.elapsed().as_secs_f64(),
            filesystem: stats.f_type,
            is_on_network: network_filesystem(&path).is_some(),
            free_bytes,
        })
    }

    fn remedy(&self) -> Option<&'static str> {
        if self.filesystem == libc::TMPFS_MAGIC {
            Some("it is memory, so a reboot loses pending writes: pass a --cache-dir on a disk")
        } else if self.is_on_network {
            Some("it is not a local filesystem: pass a --cache-dir on this node's NVMe")
        } else if self.filesystem == libc::OVERLAYFS_SUPER_MAGIC {
            Some("it is a container's own layer, which goes with the container: mount a volume there")
        } else if self.free_bytes < MIN_FREE_BYTES {
            Some("free some space, or pass another --cache-dir")
        } else if self.bytes_per_second < SLOW_DISK_BYTES_PER_SECOND {
            Some("a store may well be faster: put --cache-dir on NVMe, and use this disk as --warm-tier-dir")
        } else {
            None
        }
    }
}

/// Writes as `user`, who is to use the folder.
fn check_disk(dir: &Path, user: &DaemonUser) -> Finding {
    let existing = nearest_existing(dir);
    let trial = match user.run(|| DiskTrial::run(existing)) {
        Ok(trial) => trial,
        Err(error) => {
            let found = format!("cannot write in {}: {error}", existing.display());
            return Finding::failed("cache disk", found, "pass a --cache-dir that you own");
        }
    };
    let found = format!("{}: {} free, writes {}", dir.display(), size(trial.free_bytes), rate(trial.bytes_per_second));
    match trial.remedy() {
        Some(remedy) => Finding::warning("cache disk", found, remedy),
        None => Finding::ok("cache disk", found),
    }
}
