//! Settings: from flags, variables and a file to checked values with their defaults.

mod file;
mod group;
mod memory;
mod options;
mod sources;
mod values;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use file::{as_text, read as read_file};
pub use memory::MemoryPlan;
pub use options::Options;
use options::{AttributeSource, Passthrough, Switch};
pub use sources::SourceSettings;
use values::SizeOrShare;
pub use values::{Rate, Size, Span};

use crate::cache::EncryptionKey;
use crate::cache::{DiskSize, Eviction, MAX_DISKS, MAX_RULES, Rule, Tier, Verify};
use crate::datasets::Dataset;
use crate::fuse::{MountSettings, table};
use crate::globs::Globs;
use crate::group::GroupSettings;
use crate::jobs::ScrubSettings;
use crate::namespace::{Access, NamespaceSettings};
use crate::paths;
use crate::read::ReadSettings;
use crate::store::Location;
use crate::write::{Durability, WriteSettings};

/// Files whose presence tells a loader that the checkpoint around them is whole.
pub const MARKERS: [&str; 10] = [
    ".metadata",
    ".snapshot_metadata",
    "_SUCCESS",
    "latest",
    "latest_checkpointed_iteration.txt",
    "checkpoint",
    "commit_success.txt",
    "trainer_state.json",
    "*.safetensors.index.json",
    "*.bin.index.json",
];
const METRICS_PORT: u16 = 7421;
const LIVE_LOGS: [&str; 2] = ["*.log", "*.tfevents.*"];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

type Result<T> = std::result::Result<T, ConfigError>;

fn check(holds: bool, complaint: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(ConfigError(complaint())) }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Mount,
    CacheNode,
}

pub struct Settings {
    pub foreground: bool,
    pub log_level: String,
    pub memory: MemoryPlan,
    pub sources: Vec<SourceSettings>,
    pub download_limit: Option<u64>,
    pub upload_limit: Option<u64>,
    /// The first also holds the index, the log and the control socket.
    pub disks: Vec<(PathBuf, Tier, DiskSize)>,
    pub staging_dir: PathBuf,
    /// Each `tree` is still a path from the mount point.
    pub rules: Vec<Rule>,
    pub eviction: Eviction,
    pub verify: Verify,
    pub warm: Vec<String>,
    /// `None` for a cache node.
    pub mount: Option<MountSettings>,
    pub group: Option<GroupSettings>,
    pub namespace: NamespaceSettings,
    pub read: ReadSettings,
    pub write: WriteSettings,
    pub access: Access,
    pub cache_key: Option<EncryptionKey>,
    pub scrub: ScrubSettings,
    pub datasets: Vec<Dataset>,
    pub job: Option<String>,
    pub metrics: Option<SocketAddr>,
}

impl Settings {
    pub fn cache_dir(&self) -> &Path {
        &self.disks[0].0
    }
}

fn resolved(path: &Path) -> Result<PathBuf> {
    table::resolve(path).map_err(|error| ConfigError(format!("cannot use the path {path:?}: {error}")))
}

fn globs(built_in: &[&str], given: &Option<Vec<String>>) -> Result<Globs> {
    let patterns: Vec<&str> = built_in.iter().copied().chain(given.iter().flatten().map(String::as_str)).collect();
    Globs::new(&patterns).map_err(|error| ConfigError(error.to_string()))
}

fn cache_key(path: &Path) -> Result<EncryptionKey> {
    EncryptionKey::new(&file::read_key(path)?).map_err(|why| ConfigError(format!("{}: {why}", path.display())))
}

fn span_or(given: Option<Span>, seconds: u64) -> Duration {
    given.map_or(Duration::from_secs(seconds), |span| span.0)
}

impl Options {
    fn memory(&self) -> Result<MemoryPlan> {
        let bytes = match self.memory.unwrap_or(SizeOrShare::Bytes(1 << 30)) {
            SizeOrShare::Bytes(bytes) => bytes,
            SizeOrShare::Percent(percent) => {
                let machine = rustix::system::sysinfo();
                (machine.totalram as f64 * f64::from(machine.mem_unit) * percent / 100.0) as u64
            }
        };
        check((memory::LEAST_MEMORY_BYTES..=1 << 40).contains(&bytes), || {
            "--memory must be between 128MiB and 1TiB".into()
        })?;
        Ok(MemoryPlan::new(bytes, self.is_in_group()))
    }

    fn disks(&self, mountpoint: &Path) -> Result<Vec<(PathBuf, Tier, DiskSize)>> {
        let listed = self.disks.iter().flatten();
        let mut hot_dirs = self.cache_dir.clone().unwrap_or_default();
        if hot_dirs.is_empty() && listed.clone().all(|disk| disk.tier != Tier::Hot) {
            hot_dirs.push(default_cache_dir(mountpoint)?);
        }
        let tiers = [
            (hot_dirs, Tier::Hot, self.cache_size),
            (self.warm_tier_dir.clone().unwrap_or_default(), Tier::Warm, self.warm_tier_size),
        ];
        let mut disks = Vec::new();
        for (dirs, tier, size) in tiers {
            let sharers = dirs.len() + listed.clone().filter(|disk| disk.tier == tier && disk.size.is_none()).count();
            for dir in &dirs {
                disks.push((resolved(dir)?, tier, SizeOrShare::for_one_of(size, sharers)));
            }
            for disk in listed.clone().filter(|disk| disk.tier == tier) {
                let sharers = if disk.size.is_some() { 1 } else { sharers };
                disks.push((resolved(&disk.dir)?, tier, SizeOrShare::for_one_of(disk.size.or(size), sharers)));
            }
        }
        check(disks.len() <= MAX_DISKS, || format!("at most {MAX_DISKS} cache folders are supported"))?;
        Ok(disks)
    }

    fn rules(&self, mountpoint: &Path) -> Result<Vec<Rule>> {
        let rules = self.rules.iter().flatten();
        check(rules.clone().count() <= MAX_RULES, || format!("at most {MAX_RULES} rules are supported"))?;
        let rule = |rule: &options::RuleOptions| {
            let (quota_bytes, max_age) = (rule.quota.map(|size| size.0), rule.max_age.map(|span| span.0));
            Ok(Rule {
                tree: path_in_mount(&rule.path, mountpoint)?,
                priority: rule.priority,
                quota_bytes,
                max_age,
                never_cache: rule.never_cache,
            })
        };
        let mut rules: Vec<Rule> = rules.map(rule).collect::<Result<_>>()?;
        for (dataset, max_age) in self.datasets.iter().flatten().filter_map(|it| Some((it, it.max_age?.0))) {
            let tree = path_in_mount(&dataset.path, mountpoint)?;
            // The deepest rule wins whole, so the age goes into each rule in the dataset, and into a copy of the one around it.
            let around = rules
                .iter()
                .filter(|rule| paths::is_within(&tree, &rule.tree))
                .max_by_key(|rule| rule.tree.len())
                .cloned();
            rules.extend(
                around
                    .as_ref()
                    .is_none_or(|rule| rule.tree != tree)
                    .then(|| Rule { tree: tree.clone(), ..around.unwrap_or_default() }),
            );
            for rule in rules.iter_mut().filter(|rule| paths::is_within(&rule.tree, &tree)) {
                rule.max_age = Some(rule.max_age.map_or(max_age, |own| own.min(max_age)));
            }
        }
        Ok(rules)
    }

    fn datasets(&self, mountpoint: &Path) -> Result<Vec<Dataset>> {
        let mut datasets: Vec<Dataset> = Vec::new();
        for options::DatasetOptions { name, path, owner, purpose, retention, .. } in
            self.datasets.clone().unwrap_or_default()
        {
            let path = path_in_mount(path.trim(), mountpoint)?;
            let name = name.unwrap_or_else(|| format!("/{path}"));
            check(datasets.iter().all(|other| other.name != name), || format!("two datasets are named {name:?}"))?;
            check(datasets.len() < MAX_RULES, || format!("at most {MAX_RULES} datasets are supported"))?;
            datasets.push(Dataset { name, path, owner, purpose, retention: retention.map(|span| span.0) });
        }
        Ok(datasets)
    }

    pub fn settings(mut self, role: Role) -> Result<Settings> {
        if role == Role::CacheNode {
            check(self.cache_dir.is_some() || self.disks.is_some(), || "a cache node needs --cache-dir".into())?;
            // Nothing can lie in it, so it passes every check on a mount point.
            (self.mountpoint, self.read_only) = (Some("/dev/null/none".into()), Some(true));
        }
        let (sources, memory) = (self.sources()?, self.memory()?);
        let group =
            (self.is_in_group() || role == Role::CacheNode).then(|| self.group_settings(&memory)).transpose()?;
        let mountpoint =
            resolved(self.mountpoint.as_deref().ok_or_else(|| ConfigError("no mount point was given".into()))?)?;
        let disks = self.disks(&mountpoint)?;
        let staging_dir = resolved(&self.staging_dir.clone().unwrap_or_else(|| disks[0].0.join("staging")))?;
        let data_dirs: Vec<PathBuf> = disks.iter().map(|disk| disk.0.clone()).chain([staging_dir.clone()]).collect();
        check_apart(&mountpoint, &data_dirs, &sources)?;
        let verify = self.verify.unwrap_or(Verify::First);
        let (skips_opens, read_only) = (self.no_open == Some(true), sources.iter().all(|source| source.read_only));
        check(read_only || !skips_opens, || "--no-open needs --read-only".into())?;
        let passthrough = match (self.passthrough, verify) {
            _ if skips_opens => Err("--no-open".into()),
            (Some(Passthrough::Off), _) => Err("--passthrough off".into()),
            (_, Verify::Always) => Err("--verify always checks every read".into()),
            _ => Ok(()),
        };
        let log_level = self.log_level.clone().unwrap_or_else(|| "info".into());
        let is_filter = log_level.contains('=') && log_level.parse::<tracing_subscriber::EnvFilter>().is_ok();
        check(is_filter || log_level.parse::<tracing::Level>().is_ok(), || {
            format!("{log_level:?} is no log level: use error, warn, info or debug")
        })?;
        let metadata_ttl = span_or(self.metadata_ttl, 60);
        Ok(Settings {
            foreground: self.foreground.unwrap_or(false),
            download_limit: self.download_limit.map(|rate| rate.0),
            upload_limit: self.upload_limit.map(|rate| rate.0),
            rules: self.rules(&mountpoint)?,
            eviction: self.eviction.unwrap_or(Eviction::Epoch),
            warm: self.warm.iter().flatten().map(|path| path_in_mount(path, &mountpoint)).collect::<Result<_>>()?,
            namespace: NamespaceSettings {
                metadata_ttl,
                negative_ttl: self.negative_ttl.map_or(metadata_ttl.min(Duration::from_secs(1)), |span| span.0),
                attributes_from_objects: self.attributes == Some(AttributeSource::Object),
                memory_bytes: memory.names,
            },
            read: ReadSettings {
                prefetch: self.prefetch != Some(Switch::Off),
                checks_store_checksums: self.store_checksums != Some(Switch::Off),
                request_memory_bytes: memory.downloads,
                block_memory_bytes: memory.blocks,
                peer_memory_bytes: memory.peers,
            },
            write: WriteSettings {
                fsync: self.fsync.unwrap_or(Durability::Store),
                close: self.close.unwrap_or(Durability::Local),
                scratch: globs(&[], &self.scratch)?,
                markers: globs(&MARKERS, &self.marker)?,
                logs: globs(&LIVE_LOGS, &self.live_log)?,
                log_interval: span_or(self.live_log_interval, 10).max(Duration::from_millis(100)),
                max_changes: memory.max_pending_changes,
            },
            access: self.access(&Default::default()),
            cache_key: self.cache_key_file.as_deref().map(cache_key).transpose()?,
            scrub: ScrubSettings {
                every: span_or(self.scrub_every, 7 * 86_400),
                bytes_per_second: self.scrub_rate.map_or(20_000_000, |rate| rate.0),
            },
            datasets: self.datasets(&mountpoint)?,
            metrics: self
                .metrics
                .as_ref()
                .map(|text| group::listen_address("--metrics", text, ([127, 0, 0, 1], METRICS_PORT).into()))
                .transpose()?,
            job: self.job.clone().or_else(|| crate::ledger::job_in(|name| std::env::var(name).ok())),
            mount: (role == Role::Mount).then(|| MountSettings {
                cache_dir: disks[0].0.clone(),
                read_only,
                skips_opens,
                allow_other: self.allow_other.unwrap_or(false),
                mountpoint,
                data_dirs,
                passthrough,
            }),
            group,
            log_level,
            memory,
            sources,
            disks,
            staging_dir,
            verify,
        })
    }
}

/// From the mount point, whether or not it is spelled with the mount point in front.
fn path_in_mount(path: &str, mountpoint: &Path) -> Result<String> {
    let under_mountpoint = resolved(Path::new(if path.is_empty() { "." } else { path }))?;
    let inside = under_mountpoint.strip_prefix(mountpoint).ok().and_then(Path::to_str).unwrap_or(path);
    paths::normalize(inside).ok_or_else(|| ConfigError(format!("the path {path:?} leads out of the mount")))
}

fn default_cache_dir(mountpoint: &Path) -> Result<PathBuf> {
    let from_xdg = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = from_xdg.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let base = base.ok_or_else(|| ConfigError("there is no home folder for the cache: pass --cache-dir".into()))?;
    let name: String = mountpoint.file_name().unwrap_or_default().to_string_lossy().chars().take(40).collect();
    Ok(base
        .join("tierfs")
        .join(format!("{name}-{}", &blake3::hash(mountpoint.as_os_str().as_encoded_bytes()).to_hex()[..8])))
}

/// A daemon that reached into its own mount would wait for itself.
fn check_apart(mountpoint: &Path, data_dirs: &[PathBuf], sources: &[SourceSettings]) -> Result<()> {
    let overlap = |a: &Path, b: &Path| a.starts_with(b) || b.starts_with(a);
    for (index, dir) in data_dirs.iter().enumerate() {
        check(!overlap(dir, mountpoint), || {
            format!("{} and the mount point lie one in the other: choose another --cache-dir", dir.display())
        })?;
        check(!data_dirs[..index].contains(dir), || {
            format!("{} is given twice: each cache and staging folder must be its own", dir.display())
        })?;
    }
    for source in sources {
        if let Location::Folder(folder) = &source.store.location {
            check(!overlap(folder, mountpoint), || {
                format!("the source {} and the mount point lie one in the other", folder.display())
            })?;
            let is_clear = data_dirs.iter().all(|dir| !overlap(dir, folder));
            check(is_clear, || {
                format!(
                    "the source {} and the cache lie one in the other: choose another --cache-dir",
                    folder.display()
                )
            })?;
        }
    }
    Ok(())
}
