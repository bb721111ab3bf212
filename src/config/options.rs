//! Every setting of a mount, as given. The same structs serve flags, `TIERFS_*` variables and the file.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use clap::Args;
use serde::Deserialize;

use super::address::listen_address;
use super::cache::{CacheOptions, DiskOptions};
use super::file::ConfigFile;
use super::files::{self, FileOptions};
use super::findings::Findings;
use super::group::GroupOptions;
use super::keys::keys_of;
use super::layout::Layout;
use super::paths::{Paths, check_apart};
use super::sources::{self, SourceOptions, SourceSettings};
use super::store::StoreOptions;
use super::syntax::{BooleanFlag, first_set, text_or_number};
use super::trees::{self, DatasetOptions, RuleOptions};
use super::values::SizeOrShare;
use super::writes::WriteOptions;
use super::{ConfigError, MemoryPlan, Result, Role, Settings, memory};
use crate::backing::PassthroughOff;
use crate::fuse::MountSettings;
use crate::read::ReadSettings;
use crate::runtime::{Blocking, on_own_thread};

const DEFAULT_METRICS_PORT: u16 = 7421;
/// What a cache node has for a mount point. Nothing can lie in it, so it passes every check on a mount point.
const NO_MOUNTPOINT: &str = "/dev/null/none";

// A setting is `None` until somebody gives it, so that `or` can layer flags over the file. Defaults come in last, in
// `settings`. The order of the fields is that of `--help`. Their doc comments are its text, and one on this struct or
// on a part would become the description of the command.
#[derive(Clone, Default, PartialEq, Args, Deserialize)]
#[command(next_line_help = true)]
#[serde(default, rename_all = "kebab-case")]
pub struct Options {
    /// The source is a bucket or a prefix in one (s3://bucket/prefix, gs://... or az://...), a
    /// repository of the Hugging Face Hub (hf://[datasets/|spaces/]OWNER/NAME[@REVISION][/PATH]),
    /// or a local folder. Leave it out if a config file or a snapshot names it.
    #[arg(verbatim_doc_comment)]
    pub source: Option<String>,

    /// The source appears in this folder, which must exist.
    #[arg(verbatim_doc_comment)]
    pub mountpoint: Option<PathBuf>,

    /// Stay in the foreground and log to standard error. By default the daemon runs in the
    /// background, and logs to tierfs.log in the cache folder.
    #[arg(short, long, boolean(), verbatim_doc_comment)]
    foreground: Option<bool>,

    /// Log at this level: error, warn, info, debug, or a filter in the syntax of Rust's tracing
    /// library. The default is info.
    #[arg(long, value_name = "LEVEL", verbatim_doc_comment)]
    log_level: Option<String>,

    /// Give the daemon this memory budget: a size of at least 128MiB, or a percentage of the
    /// machine's memory, such as 5%. The default is 1GiB.
    #[arg(long, value_name = "SIZE", verbatim_doc_comment)]
    memory: Option<SizeOrShare>,

    /// Record work under this training job's name when its process names none. The default
    /// comes from the variables of Slurm or Kubernetes.
    #[arg(long, value_name = "NAME", verbatim_doc_comment)]
    job: Option<String>,

    /// Serve /metrics, /healthz and /readyz at this address, such as 0.0.0.0:7421. A bare port
    /// is on loopback. This is off by default.
    #[arg(long, value_name = "ADDR", verbatim_doc_comment)]
    #[serde(deserialize_with = "text_or_number")]
    metrics: Option<String>,

    #[command(flatten)]
    #[serde(skip)]
    store: StoreOptions,

    #[command(flatten)]
    #[serde(skip)]
    cache: CacheOptions,

    /// Mount exactly the files and versions that this file from `tierfs snapshot` lists,
    /// read-only. By default the mount shows the source as it is now.
    #[arg(long, value_name = "FILE", help_heading = files::HEADING, verbatim_doc_comment)]
    pub snapshot: Option<PathBuf>,

    #[command(flatten)]
    #[serde(skip)]
    files: FileOptions,

    #[command(flatten)]
    #[serde(skip)]
    writes: WriteOptions,

    #[command(flatten)]
    #[serde(skip)]
    group: GroupOptions,

    #[arg(skip)]
    pub sources: Option<Vec<SourceOptions>>,
    #[arg(skip)]
    rules: Option<Vec<RuleOptions>>,
    #[arg(skip)]
    datasets: Option<Vec<DatasetOptions>>,
}

impl Options {
    pub(super) fn from_file(file: &ConfigFile) -> Result<Self> {
        file.check_top_level_keys(&Self::keys())?;
        file.check_keys_in::<SourceOptions>("sources")?;
        file.check_keys_in::<DiskOptions>("disks")?;
        file.check_keys_in::<RuleOptions>("rules")?;
        file.check_keys_in::<DatasetOptions>("datasets")?;
        let mut options = Self {
            store: file.part()?,
            cache: file.part()?,
            files: file.part()?,
            writes: file.part()?,
            group: file.part()?,
            ..file.part()?
        };
        options.anchor_paths(file);
        Ok(options)
    }

    /// The top-level keys of a config file.
    pub(super) fn keys() -> Vec<&'static str> {
        [
            keys_of::<Self>(),
            keys_of::<StoreOptions>(),
            keys_of::<CacheOptions>(),
            keys_of::<FileOptions>(),
            keys_of::<WriteOptions>(),
            keys_of::<GroupOptions>(),
        ]
        .concat()
    }

    fn anchor_paths(&mut self, file: &ConfigFile) {
        if let Some(source) = &mut self.source {
            file.anchor_source(source);
        }
        for source in self.sources.iter_mut().flatten() {
            file.anchor_source(&mut source.url);
        }
        file.anchor(&mut self.mountpoint);
        file.anchor(&mut self.snapshot);
        self.cache.anchor_paths(file);
        self.writes.anchor_paths(file);
        self.group.anchor_paths(file);
    }

    /// These options, from flags and variables, over those of the config file.
    pub(super) fn over_file(mut self, mut file: Self, role: Role) -> Self {
        // A config file or a snapshot names the sources, so a lone argument is the mount point.
        let has_sources =
            file.source.is_some() || file.sources.is_some() || self.snapshot.is_some() || file.snapshot.is_some();
        if self.mountpoint.is_none() && has_sources && role == Role::Mount {
            self.mountpoint = self.source.take_if(|argument| !argument.contains("://")).map(Into::into);
        }
        let variable = std::env::var("TIERFS_ENDPOINT_URL").unwrap_or_default();
        let has_own_source = self.source.is_some() || self.snapshot.is_some();
        let has_one_source = has_own_source || file.sources.is_none();
        self.store.mark_endpoint(|endpoint| has_one_source && endpoint != variable);
        file.store.mark_endpoint(|_| has_one_source && !has_own_source);
        self.or(file)
    }

    /// Takes from `other` whatever is not set here.
    pub fn or(self, other: Self) -> Self {
        first_set!(self, other, {
            source, mountpoint, foreground, log_level, memory, job, metrics, store, cache, snapshot, files, writes,
            group, sources, rules, datasets,
        })
    }

    /// Checks the options and fills in the defaults, for a process that has not left its working folder. It reads the
    /// files that they name, so no task may call it.
    pub fn settings(self, role: Role) -> Result<Settings> {
        let working_folder = std::env::current_dir().unwrap_or_default();
        on_own_thread(|io| self.check(&self.paths(io, &working_folder, Findings::default()), role))
    }

    pub(super) fn paths<'a>(&self, io: &'a Blocking, working_folder: &'a Path, earlier: Findings) -> Paths<'a> {
        Paths::new(io, working_folder, self.mountpoint.as_deref(), earlier)
    }

    /// It reads no file, so it works even if one that the options name has gone.
    pub(super) fn layout(&self, paths: &Paths, role: Role) -> Result<Layout> {
        let resolve = |path: Option<&Path>| path.map(|path| paths.resolve(path)).transpose();
        let mountpoint = self.mountpoint(paths, role)?;
        let disks = self.cache.disks(paths, &mountpoint)?;
        Ok(Layout {
            source: self.source.as_deref().map(|url| sources::location(paths, url)).transpose()?,
            snapshot: resolve(self.snapshot.as_deref())?,
            staging_dir: self.writes.staging_dir(paths, &disks[0].dir)?,
            disks: disks.into_iter().map(|disk| (disk.dir, disk.tier)).collect(),
            cache_key_file: resolve(self.cache.key_file())?,
            is_in_foreground: self.foreground == Some(true),
            is_in_group: self.is_in_group(role),
            is_read_only: self.files.is_read_only(),
            allows_other_users: self.files.allows_other_users(),
            skips_opens: self.files.skips_opens(),
            turns_passthrough_off: self.cache.turns_passthrough_off(),
            verify: self.cache.verify(),
            mountpoint,
        })
    }

    fn mountpoint(&self, paths: &Paths, role: Role) -> Result<PathBuf> {
        match role {
            Role::Mount => paths.resolve(self.mountpoint.as_ref().ok_or(ConfigError::NoMountpoint)?),
            Role::CacheNode => Ok(NO_MOUNTPOINT.into()),
        }
    }

    fn is_in_group(&self, role: Role) -> bool {
        self.group.asks_for_group() || role == Role::CacheNode
    }

    pub(super) fn check(&self, paths: &Paths, role: Role) -> Result<Settings> {
        if role == Role::CacheNode && !self.cache.names_a_folder() {
            return Err(ConfigError::CacheNodeWithoutFolder);
        }
        let sources = self.source_settings(paths, role)?;
        let is_in_group = self.is_in_group(role);
        let memory = MemoryPlan::new(memory::budget(self.memory)?, is_in_group);
        let group = if is_in_group { Some(self.group.settings(paths, &memory)?) } else { None };

        let mountpoint = self.mountpoint(paths, role)?;
        let disks = self.cache.disks(paths, &mountpoint)?;
        let staging_dir = self.writes.staging_dir(paths, &disks[0].dir)?;
        let mut data_dirs: Vec<PathBuf> = disks.iter().map(|disk| disk.dir.clone()).collect();
        data_dirs.push(staging_dir.clone());
        check_apart(&mountpoint, &data_dirs, &sources)?;
        let mount = match role {
            Role::Mount => Some(self.mount_settings(mountpoint.clone(), data_dirs, &sources)?),
            Role::CacheNode => None,
        };

        let rules = self.rules.as_deref().unwrap_or_default();
        let datasets = self.datasets.as_deref().unwrap_or_default();
        Ok(Settings {
            foreground: self.foreground.unwrap_or(false),
            log_level: self.log_level()?,
            download_limit: self.store.download_limit(),
            upload_limit: self.store.upload_limit(),
            disks,
            rules: trees::rules(paths, rules, datasets, &mountpoint)?,
            eviction: self.cache.eviction(),
            verify: self.cache.verify(),
            warm: self.cache.paths_to_warm(paths, &mountpoint)?,
            namespace: self.files.namespace_settings(&memory),
            read: self.read_settings(&memory),
            write: self.writes.settings(&memory)?,
            access: self.files.access(&SourceOptions::default()),
            cache_key: self.cache.key(paths)?,
            scrub: self.cache.scrub(),
            user_pin_quota: self.cache.user_pin_quota(),
            datasets: trees::datasets(paths, datasets, &mountpoint)?,
            job: self.job.clone().or_else(|| crate::ledger::job_in(|name| std::env::var(name).ok())),
            metrics: self.metrics_address()?,
            memory,
            sources,
            staging_dir,
            mount,
            group,
        })
    }

    fn source_settings(&self, paths: &Paths, role: Role) -> Result<Vec<SourceSettings>> {
        let snapshot = self.snapshot.as_deref();
        if snapshot.is_some() && self.files.takes_attributes_from_objects() {
            return Err(ConfigError::SnapshotWithObjectAttributes);
        }
        let all_are_read_only = self.files.is_read_only() || snapshot.is_some() || role == Role::CacheNode;
        let listed = self.sources.as_deref().unwrap_or_default();
        let mut settings = Vec::new();
        for source in sources::choose(paths, self.source.as_deref(), snapshot, listed)? {
            settings.push(SourceSettings {
                store: self.store.settings(&source, sources::location(paths, &source.url)?, paths.working_folder)?,
                read_only: all_are_read_only || source.read_only == Some(true),
                access: self.files.access(&source),
                snapshot: snapshot.map(|path| paths.resolve(path)).transpose()?,
                name: source.name,
            });
        }
        Ok(settings)
    }

    /// The first of `data_dirs` is the cache folder.
    fn mount_settings(
        &self,
        mountpoint: PathBuf,
        data_dirs: Vec<PathBuf>,
        sources: &[SourceSettings],
    ) -> Result<MountSettings> {
        let read_only = sources.iter().all(|source| source.read_only);
        let skips_opens = self.files.skips_opens();
        if skips_opens && !read_only {
            return Err(ConfigError::NoOpenWithoutReadOnly);
        }
        let passthrough = match self.cache.passthrough_off_reason() {
            _ if skips_opens => Err(PassthroughOff::Flag("--no-open")),
            Some(reason) => Err(PassthroughOff::Flag(reason)),
            None => Ok(()),
        };
        Ok(MountSettings {
            source_urls: sources.iter().map(|source| source.store.location.to_string()).collect(),
            cache_dir: data_dirs[0].clone(),
            allow_other: self.files.allows_other_users(),
            mountpoint,
            data_dirs,
            read_only,
            skips_opens,
            // Without opens there are no closes, which end locks.
            shares_locks: self.group.asks_for_group() && !skips_opens,
            passthrough,
        })
    }

    fn read_settings(&self, memory: &MemoryPlan) -> ReadSettings {
        ReadSettings {
            prefetch: self.cache.prefetches(),
            checks_store_checksums: self.store.checks_store_checksums(),
            request_memory_bytes: memory.downloads,
            block_memory_bytes: memory.blocks,
            peer_memory_bytes: memory.peers,
        }
    }

    fn log_level(&self) -> Result<String> {
        let level = self.log_level.clone().unwrap_or_else(|| "info".into());
        // Any bare word is a valid filter, as the name of a module, so a misspelled level would log nothing.
        let is_filter = level.contains('=') && level.parse::<tracing_subscriber::EnvFilter>().is_ok();
        if is_filter || level.parse::<tracing::Level>().is_ok() { Ok(level) } else { Err(ConfigError::LogLevel(level)) }
    }

    fn metrics_address(&self) -> Result<Option<SocketAddr>> {
        let Some(text) = &self.metrics else { return Ok(None) };
        listen_address("--metrics", text, (Ipv4Addr::LOCALHOST, DEFAULT_METRICS_PORT).into()).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::{Command, FromArgMatches};

    use super::*;

    fn command() -> Command {
        Options::augment_args(Command::new("mount"))
    }

    fn from_flags(flags: &str) -> Options {
        Options::from_arg_matches(&command().no_binary_name(true).get_matches_from(flags.split(' '))).unwrap()
    }

    fn from_file(text: &str) -> Result<Options> {
        Options::from_file(&ConfigFile::parse(Path::new("/none/tierfs.toml"), text)?)
    }

    #[test]
    fn each_flag_is_one_key_and_each_key_is_a_flag_or_a_table() {
        let command = command();
        let flags = command.get_arguments().map(|arg| arg.get_long().unwrap_or(arg.get_id().as_str()));
        let expected: BTreeSet<&str> = flags.chain(["sources", "disks", "rules", "datasets"]).collect();
        let mut keys = Options::keys();
        keys.sort();
        assert_eq!(keys, Vec::from_iter(expected));
    }

    #[test]
    fn the_help_of_each_flag_is_whole_sentences_that_give_its_default() {
        for arg in command().get_arguments() {
            let help = arg.get_help().unwrap().to_string();
            assert!(help.starts_with(char::is_uppercase) && help.ends_with('.'), "{help}");
            assert!(arg.is_positional() || help.contains("default"), "{help}");
        }
    }

    #[test]
    fn an_error_in_the_file_gives_its_line_and_the_nearest_key_of_its_table() {
        let error = |text| from_file(text).err().unwrap().to_string();
        assert_eq!(
            error("job = 'a'\nPeer_Timout = '1s'"),
            "/none/tierfs.toml, line 2: unknown key `Peer_Timout`; the nearest valid key here is `peer-timeout`"
        );
        assert_eq!(
            error("[[disks]]\ndir = 'a'\nsise = '1G'"),
            "/none/tierfs.toml, line 3: unknown key `sise`; the nearest valid key here is `size`"
        );
        assert_eq!(
            error("job = 'a'\n\ncache-size = 5"),
            "/none/tierfs.toml, line 3: the size 5 needs a unit, as in 5MiB or 5GiB"
        );
    }

    #[test]
    fn a_flag_overrides_the_file_and_paths_in_the_file_start_from_its_folder() {
        let file = "source = 's3://data'\nmountpoint = 'mnt'\ncache-dir = 'cache'\nread-only = true\nuid = 7";
        let options = from_flags("--read-only=false --allow-other").or(from_file(file).unwrap());
        let settings = options.settings(Role::Mount).unwrap();
        assert_eq!(settings.staging_dir, Path::new("/none/cache/staging"));
        assert_eq!(settings.access.uid, 7);
        let mount = settings.mount.unwrap();
        assert_eq!(mount.mountpoint, Path::new("/none/mnt"));
        assert!(mount.allow_other && !mount.read_only);
    }

    #[test]
    fn a_cache_node_is_in_a_group_and_read_only_and_has_no_mount() {
        let secret = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&secret, "0123456789abcdef".repeat(4)).unwrap();
        let flags = format!("s3://data --cache-dir /none --group-secret-file {}", secret.path().display());
        let settings = from_flags(&flags).settings(Role::CacheNode).unwrap();
        assert!(settings.group.is_some() && settings.mount.is_none() && settings.sources[0].read_only);
    }
}
