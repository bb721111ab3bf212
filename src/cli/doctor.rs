//! `doctor`: tries what a mount needs, and says how to mend what fails.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::process::{Resource, geteuid, getrlimit};
use serde::Serialize;

use super::args::MountArgs;
use super::output::{Output, size, word};
use super::target::Target;
use super::{Outcome, UsageError};
use crate::cache::network_filesystem;
use crate::clock::Instant;
use crate::config::{Role, SourceSettings};
use crate::control::protocol::{Request, Status};
use crate::daemon::{Ping, ping};
use crate::store::{Limits, Store};

const LEAST_DESCRIPTORS: u64 = 16_384;
const TRIAL_BYTES: usize = 32 << 20;
const SLOW_DISK_BYTES_PER_SECOND: f64 = 200e6;
const FAR_STORE: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    found: String,
    remedy: Option<String>,
}

fn finding(check: &'static str, found: impl ToString, trouble: Option<(Verdict, &str)>) -> Finding {
    Finding {
        check,
        verdict: trouble.map_or(Verdict::Ok, |it| it.0),
        found: found.to_string(),
        remedy: trouble.map(|it| it.1.to_owned()),
    }
}

fn passthrough(status: &Status) -> Finding {
    let Some(reason) = &status.passthrough_off_reason else { return finding("passthrough", "works", None) };
    let remedy = match reason.as_str() {
        crate::fuse::LACKS_PRIVILEGE => {
            "mount as root, or give the container that capability; without it cached reads are several times slower"
        }
        crate::fuse::KERNEL_TOO_OLD => "use Linux 6.9 or later, built with CONFIG_FUSE_PASSTHROUGH",
        _ if reason.starts_with("--") => "drop that flag, if speed matters more",
        _ => "put the cache on a plain local filesystem such as ext4 or XFS",
    };
    finding("passthrough", format!("off: {reason}"), Some((Verdict::Warning, remedy)))
}

/// Mounts an empty folder for real, with its cache on the filesystem that will hold the true one.
fn trial_mount(cache_near: &Path) -> Vec<Finding> {
    let attempt = || {
        let folder = tempfile::Builder::new()
            .prefix(".tierfs-doctor-")
            .tempdir_in(cache_near)
            .or_else(|_| tempfile::tempdir())?;
        let [source, mountpoint, cache] = ["source", "mount", "cache"].map(|name| folder.path().join(name));
        [&source, &mountpoint].into_iter().try_for_each(fs::create_dir)?;
        let tierfs = |words: &[&Path]| {
            Command::new(std::env::current_exe()?)
                .args(words)
                .env_clear()
                .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
                .output()
        };
        let mounted = tierfs(&[Path::new("mount"), &source, &mountpoint, Path::new("--cache-dir"), &cache])?;
        anyhow::ensure!(
            mounted.status.success(),
            "{}",
            String::from_utf8_lossy(&mounted.stderr).trim().trim_start_matches("tierfs: ")
        );
        let status = Target::find(&mountpoint).and_then(|it| it.status());
        tierfs(&[Path::new("unmount"), &mountpoint, Path::new("--force")])?;
        status
    };
    match attempt() {
        Ok(status) => vec![finding("fuse", "a trial mount works", None), passthrough(&status)],
        Err(error) => vec![finding(
            "fuse",
            format!("{error:#}"),
            Some((
                Verdict::Failed,
                "install fuse3 and run `modprobe fuse`; a container needs --device /dev/fuse and --cap-add SYS_ADMIN",
            )),
        )],
    }
}

fn limits(memory_bytes: Option<u64>, allows_others: bool) -> Vec<Finding> {
    let descriptors = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let few = (descriptors < LEAST_DESCRIPTORS).then_some((
        Verdict::Warning,
        "each open file and connection takes one: raise the hard limit (`ulimit -Hn`, or LimitNOFILE in the unit)",
    ));
    let mut findings = vec![finding("descriptors", format!("up to {descriptors}"), few)];
    let group = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group =
        Path::new("/sys/fs/cgroup").join(group.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default());
    let machine = rustix::system::sysinfo();
    let allowed = group
        .ancestors()
        .filter_map(|folder| fs::read_to_string(folder.join("memory.max")).ok()?.trim().parse().ok())
        .fold(machine.totalram * u64::from(machine.mem_unit), u64::min);
    findings.extend(memory_bytes.map(|wanted| {
        finding(
            "memory",
            format!("--memory is {} of the {} allowed", size(wanted), size(allowed)),
            (wanted > allowed).then_some((Verdict::Warning, "lower --memory, or raise the container's limit")),
        )
    }));
    if allows_others && !geteuid().is_root() {
        let is_allowed = fs::read_to_string("/etc/fuse.conf")
            .is_ok_and(|text| text.lines().any(|line| line.trim() == "user_allow_other"));
        findings.push(finding(
            "allow-other",
            if is_allowed { "permitted" } else { "not permitted" },
            (!is_allowed).then_some((Verdict::Failed, "add the line user_allow_other to /etc/fuse.conf")),
        ));
    }
    findings
}

fn nearest_existing(dir: &Path) -> &Path {
    dir.ancestors().find(|folder| folder.exists()).unwrap_or(dir)
}

fn disk(dir: &Path) -> Finding {
    let attempt = || {
        let stats = rustix::fs::statfs(nearest_existing(dir))?;
        let (free, mut file): (u64, File) =
            (stats.f_bavail * stats.f_bsize as u64, tempfile::tempfile_in(nearest_existing(dir))?);
        let mut bytes = vec![0; TRIAL_BYTES.min(free as usize / 4)];
        fastrand::fill(&mut bytes);
        let started = Instant::now();
        file.write_all(&bytes).and_then(|()| file.sync_data())?;
        std::io::Result::Ok((stats.f_type, free, bytes.len() as f64 / started.elapsed().as_secs_f64()))
    };
    let (kind, free, speed) = match attempt() {
        Ok(measured) => measured,
        Err(error) => {
            return finding(
                "cache disk",
                format!("cannot write in {}: {error}", nearest_existing(dir).display()),
                Some((Verdict::Failed, "pass a --cache-dir that you own")),
            );
        }
    };
    let remedy = match kind {
        libc::TMPFS_MAGIC => Some("it is memory, so a reboot loses pending writes: pass a --cache-dir on a disk"),
        _ if network_filesystem(dir).is_some() => {
            Some("it is not a local filesystem: pass a --cache-dir on this node's NVMe")
        }
        libc::OVERLAYFS_SUPER_MAGIC => {
            Some("it is a container's own layer, which goes with the container: mount a volume there")
        }
        _ if free < 1 << 30 => Some("free some space, or pass another --cache-dir"),
        _ if speed < SLOW_DISK_BYTES_PER_SECOND => {
            Some("a store may well be faster: put --cache-dir on NVMe, and use this disk as --warm-tier-dir")
        }
        _ => None,
    };
    finding(
        "cache disk",
        format!("{}: {} free, writes {}/s", dir.display(), size(free), size(speed as u64)),
        remedy.map(|remedy| (Verdict::Warning, remedy)),
    )
}

fn store((url, times): Ping) -> Vec<Finding> {
    let mut times = match times {
        Ok(times) => times,
        Err(error) => {
            return vec![finding(
                "store",
                error,
                Some((
                    Verdict::Failed,
                    "check the URL, the network and the credentials; they must allow listing the prefix",
                )),
            )];
        }
    };
    times.sort();
    let usual = times.get(times.len() / 2).copied().unwrap_or_default();
    let far = (usual > FAR_STORE)
        .then_some((Verdict::Warning, "use a bucket in this node's region, and `tierfs warm` before each job"));
    vec![
        finding("credentials", format!("{url} can be listed"), None),
        finding("latency", format!("{:.1} ms a request", usual.as_secs_f64() * 1e3), far),
    ]
}

fn connect_and_ping(source: SourceSettings) -> anyhow::Result<Ping> {
    Ok(tokio::runtime::Runtime::new()?.block_on(async {
        match Store::connect(source.store, Limits::new(None, None, 0)).await {
            Ok(store) => ping(&store).await,
            Err(error) => (String::new(), Err(error.to_string())),
        }
    }))
}

fn of_mount(target: &Target) -> anyhow::Result<Vec<Finding>> {
    let status = target.status()?;
    let mut findings = vec![finding("fuse", format!("{} is served", status.mountpoint), None), passthrough(&status)];
    findings.retain(|_| !target.is_cache_folder());
    findings.extend(limits(None, false));
    let dropped = |dir: &String| {
        finding(
            "cache disk",
            format!("{dir} has failed"),
            Some((Verdict::Failed, "see the kernel's log, replace the disk, and mount again")),
        )
    };
    findings.extend(status.disks.iter().map(|it| if it.failed { dropped(&it.dir) } else { disk(Path::new(&it.dir)) }));
    findings.extend(target.ask::<Vec<Ping>>(&Request::Ping)?.into_iter().flat_map(store));
    findings.extend(
        status
            .group
            .iter()
            .flat_map(|group| &group.warnings)
            .map(|it| finding("group", it, Some((Verdict::Warning, "see `tierfs status --group`")))),
    );
    Ok(findings)
}

fn of_settings(args: MountArgs) -> anyhow::Result<Vec<Finding>> {
    let mut options = super::mount::options(args, Role::Mount).map_err(|error| UsageError(error.to_string()))?;
    let has_source = options.source.is_some() || options.sources.is_some() || options.snapshot.is_some();
    options.source = options.source.or((!has_source).then(|| "s3://none".into()));
    options.mountpoint.get_or_insert(PathBuf::from("/dev/null/mount"));
    let settings = options.settings(Role::Mount).map_err(|error| UsageError(error.to_string()))?;
    let mut findings = trial_mount(nearest_existing(settings.cache_dir()));
    findings
        .extend(limits(Some(settings.memory.total), settings.mount.as_ref().is_some_and(|mount| mount.allow_other)));
    findings.extend(settings.disks.iter().map(|(dir, ..)| disk(dir)));
    let is_taken = |dir: &&PathBuf| File::open(dir).is_ok_and(|folder| folder.try_lock().is_err());
    let taken = |dir: &PathBuf| {
        finding(
            "cache disk",
            format!("{} is in use by another tierfs", dir.display()),
            Some((Verdict::Failed, "choose another --cache-dir; to check that mount, name its path")),
        )
    };
    findings.extend(settings.disks.iter().map(|(dir, ..)| dir).filter(is_taken).map(taken));
    for address in settings.metrics.into_iter().chain(settings.group.as_ref().map(|group| group.listen)) {
        findings.push(match std::net::TcpListener::bind(address) {
            Ok(_) => finding("port", format!("{address} is free"), None),
            Err(error) => finding(
                "port",
                format!("{address}: {error}"),
                Some((Verdict::Failed, "choose another with --listen or --metrics")),
            ),
        });
    }
    for source in settings.sources.into_iter().filter(|_| has_source) {
        findings.extend(store(connect_and_ping(source)?));
    }
    findings.extend((!has_source).then(|| {
        finding("store", "not checked", Some((Verdict::Warning, "name it, as in `tierfs doctor s3://bucket`")))
    }));
    Ok(findings)
}

pub fn doctor(args: MountArgs, output: Output) -> Outcome {
    let mounted = args
        .options
        .source
        .as_ref()
        .filter(|word| !word.contains("://"))
        .and_then(|path| Target::find(Path::new(path)).ok());
    let findings = mounted.map_or_else(|| of_settings(args), |target| of_mount(&target))?;
    let lines = |it: &Finding| {
        let verdict = if it.verdict == Verdict::Ok { word(it.verdict) } else { word(it.verdict).to_uppercase() };
        std::iter::once(format!("{verdict:<8} {:<12} {}", it.check, it.found))
            .chain(it.remedy.as_ref().map(|remedy| format!("{:<21} -> {remedy}", "")))
    };
    output.report(&findings, || findings.iter().flat_map(lines).collect());
    Ok(findings.iter().all(|finding| finding.verdict != Verdict::Failed))
}
