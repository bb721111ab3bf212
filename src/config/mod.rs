//! Settings: from flags, variables and a file to checked values with their defaults.

mod file;
mod group;
mod memory;
mod options;
mod values;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use file::{as_text, read as read_file};
pub use memory::MemoryPlan;
pub use options::Options;
use options::{AttributeSource, Passthrough, Prefetch, SourceOptions};
use values::SizeOrShare;
pub use values::{Rate, Span};

use crate::cache::{DiskSize, Eviction, MAX_DISKS, MAX_RULES, Rule, Tier, Verify};
use crate::fuse::{MountSettings, table};
use crate::globs::Globs;
use crate::group::GroupSettings;
use crate::namespace::{NamespaceSettings, is_valid_name};
use crate::paths;
use crate::read::ReadSettings;
use crate::store::{Location, StoreSettings};
use crate::vfs::VfsSettings;
use crate::write::{Durability, WriteSettings};

/// Files whose presence tells a loader that the checkpoint around them is whole.
const MARKERS: [&str; 10] = [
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

pub struct SourceSettings {
    pub name: String,
    pub store: StoreSettings,
    pub read_only: bool,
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
    pub vfs: VfsSettings,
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

    fn source_settings(&self, source: SourceOptions) -> Result<SourceSettings> {
        let location = match source.url.trim().parse().map_err(ConfigError)? {
            Location::Folder(folder) => Location::Folder(resolved(&folder)?),
            bucket => bucket,
        };
        let inherited =
            |own: Option<String>, shared: &Option<String>| own.or(shared.clone()).filter(|text| !text.is_empty());
        let timeout = span_or(self.store_timeout, 60);
        check(timeout >= Duration::from_secs(1), || "--store-timeout must be at least 1s".into())?;
        let store = StoreSettings {
            location,
            endpoint: inherited(source.endpoint_url, &self.endpoint_url),
            region: inherited(source.region, &self.region),
            profile: inherited(source.profile, &self.profile),
            anonymous: source.no_sign_request.or(self.no_sign_request).unwrap_or(false),
            identity: inherited(source.store_identity, &self.store_identity),
            timeout,
        };
        Ok(SourceSettings {
            name: source.name,
            store,
            read_only: self.read_only == Some(true) || source.read_only == Some(true),
        })
    }

    fn sources(&self) -> Result<Vec<SourceSettings>> {
        let listed = self.sources.clone().unwrap_or_default();
        if let Some(url) = self.source.clone() {
            check(listed.is_empty(), || "give either one source or [[sources]], not both".into())?;
            return Ok(vec![self.source_settings(SourceOptions { url, ..SourceOptions::default() })?]);
        }
        check(!listed.is_empty(), || {
            "nothing to mount: run `tierfs mount SOURCE MOUNTPOINT`, or list [[sources]] in a --config file".into()
        })?;
        for (index, SourceOptions { name, .. }) in listed.iter().enumerate() {
            check(is_valid_name(name), || format!("the source name {name:?} must be one folder name, with no slash"))?;
            check(listed[..index].iter().all(|other| other.name != *name), || {
                format!("two sources are named {name:?}")
            })?;
        }
        listed.into_iter().map(|source| self.source_settings(source)).collect()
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
            for dir in &dirs {
                disks.push((resolved(dir)?, tier, SizeOrShare::for_one_of(size, dirs.len())));
            }
            for disk in listed.clone().filter(|disk| disk.tier == tier) {
                disks.push((resolved(&disk.dir)?, tier, SizeOrShare::for_one_of(disk.size.or(size), 1)));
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
        rules.map(rule).collect()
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
        let passthrough = match (self.passthrough, verify) {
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
                prefetch: self.prefetch != Some(Prefetch::Off),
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
                memory_bytes: memory.uploads,
            },
            vfs: VfsSettings {
                uid: self.uid.unwrap_or(rustix::process::geteuid().as_raw()),
                gid: self.gid.unwrap_or(rustix::process::getegid().as_raw()),
                file_mode: self.file_mode.map_or(0o644, |mode| mode.0),
                folder_mode: self.dir_mode.map_or(0o755, |mode| mode.0),
            },
            mount: (role == Role::Mount).then(|| MountSettings {
                cache_dir: disks[0].0.clone(),
                read_only: sources.iter().all(|source| source.read_only),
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
