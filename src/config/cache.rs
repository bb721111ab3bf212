//! The settings under "Cache", and the `[[disks]]` tables.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, ValueEnum};
use serde::Deserialize;

use super::file::ConfigFile;
use super::paths::Paths;
use super::syntax::{Switch, first_set, one_or_many};
use super::values::{Rate, SizeOrShare, Span};
use super::{ConfigError, Result};
use crate::cache::{DiskSize, EncryptionKey, Eviction, MAX_DISKS, Tier, Verify};
use crate::jobs::{PinQuotaSize, ScrubSettings};

const HEADING: &str = "Cache";
const DEFAULT_USER_PIN_PERCENT: f64 = 10.0;
const DEFAULT_SCRUB_INTERVAL: Duration = Duration::from_secs(7 * 86_400);
const DEFAULT_SCRUB_BYTES_PER_SECOND: u64 = 20_000_000;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Passthrough {
    Auto,
    Off,
}

#[derive(Clone, Default, PartialEq, Args, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct CacheOptions {
    /// Keep the cache in this folder, which must be new or empty when first used. Repeat the
    /// flag for several disks. The default is a folder for each mount in ~/.cache/tierfs.
    #[arg(long, value_name = "DIR", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    cache_dir: Option<Vec<PathBuf>>,

    /// Let the cache grow to this size, such as 500GiB, which is split among the cache folders,
    /// or to a percentage of each disk, such as 80%. The default is half of the free space.
    #[arg(long, value_name = "SIZE", help_heading = HEADING, verbatim_doc_comment)]
    cache_size: Option<SizeOrShare>,

    /// Add this folder to the warm tier, the slower disks that take what the cache evicts.
    /// Repeat the flag for several disks. By default there is no warm tier.
    #[arg(long, value_name = "DIR", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    warm_tier_dir: Option<Vec<PathBuf>>,

    /// Let the warm tier grow to this size, such as 4TiB, which is split among its folders, or
    /// to a percentage of each disk, such as 80%. The default is half of the free space.
    #[arg(long, value_name = "SIZE", help_heading = HEADING, verbatim_doc_comment)]
    warm_tier_size: Option<SizeOrShare>,

    /// Choose which files leave a full cache. The default, epoch, suits training that reads a
    /// dataset again and again. The others evict the least recently used, the least frequently
    /// used, or the oldest file.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    eviction: Option<Eviction>,

    /// Fetch data that is likely to be read, such as the rest of a dataset that is being
    /// sampled. The default is on. Read-ahead for sequential reads is always on.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    prefetch: Option<Switch>,

    /// Check cached data for damage at its first read after mounting, or always, at every read
    /// from disk, which turns passthrough off. The default is first.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    verify: Option<Verify>,

    /// Let the kernel read and write files on the local disk directly, without calling the
    /// daemon. The default, auto, does so where it can, which needs Linux 6.9 and CAP_SYS_ADMIN.
    #[arg(long, help_heading = HEADING, verbatim_doc_comment)]
    passthrough: Option<Passthrough>,

    /// Start fetching this path of the mount into the cache once mounted. Repeat the flag for
    /// several paths. By default nothing is warmed.
    #[arg(long, value_name = "PATH", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    warm: Option<Vec<String>>,

    /// With --allow-other, let each other user pin this much, such as 200GiB, or this percentage
    /// of the cache's size. The default is 10%.
    #[arg(long, value_name = "SIZE", help_heading = HEADING, verbatim_doc_comment)]
    user_pin_quota: Option<SizeOrShare>,

    /// Encrypt the cache and staging folders with the key in this file, which `tierfs secret
    /// FILE` makes. By default they are not encrypted.
    #[arg(long, value_name = "FILE", help_heading = HEADING, verbatim_doc_comment)]
    cache_key_file: Option<PathBuf>,

    /// Run the scrub, which checks the whole cache for damage, this often, such as 12h or 30d.
    /// The default is 7d, and `forever` turns it off.
    #[arg(long, value_name = "DURATION", help_heading = HEADING, verbatim_doc_comment)]
    scrub_every: Option<Span>,

    /// Let the scrub read the cache at this rate. The default is 20MB/s.
    #[arg(long, value_name = "RATE", help_heading = HEADING, verbatim_doc_comment)]
    scrub_rate: Option<Rate>,

    #[arg(skip)]
    disks: Option<Vec<DiskOptions>>,
}

/// One `[[disks]]` table.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DiskOptions {
    dir: PathBuf,
    size: Option<SizeOrShare>,
    #[serde(default)]
    tier: Tier,
}

/// One cache folder, and how much of its disk it may take.
pub struct DiskSettings {
    pub dir: PathBuf,
    pub tier: Tier,
    pub size: DiskSize,
}

impl CacheOptions {
    pub fn or(self, other: Self) -> Self {
        first_set!(self, other, {
            cache_dir, cache_size, warm_tier_dir, warm_tier_size, eviction, prefetch, verify, passthrough, warm,
            user_pin_quota, cache_key_file, scrub_every, scrub_rate, disks,
        })
    }

    pub fn anchor_paths(&mut self, file: &ConfigFile) {
        file.anchor(self.cache_dir.iter_mut().flatten());
        file.anchor(self.warm_tier_dir.iter_mut().flatten());
        file.anchor(&mut self.cache_key_file);
        file.anchor(self.disks.iter_mut().flatten().map(|disk| &mut disk.dir));
    }

    pub fn names_a_folder(&self) -> bool {
        self.cache_dir.is_some() || self.disks.is_some()
    }

    pub fn eviction(&self) -> Eviction {
        self.eviction.unwrap_or(Eviction::Epoch)
    }

    pub fn prefetches(&self) -> bool {
        self.prefetch != Some(Switch::Off)
    }

    pub fn verify(&self) -> Verify {
        self.verify.unwrap_or(Verify::First)
    }

    /// The setting that turns passthrough off, if one does.
    pub fn passthrough_off_reason(&self) -> Option<&'static str> {
        if self.turns_passthrough_off() {
            Some("--passthrough off")
        } else if self.verify() == Verify::Always {
            Some("--verify always checks every read")
        } else {
            None
        }
    }

    pub fn scrub(&self) -> ScrubSettings {
        ScrubSettings {
            every: Span::or_default(self.scrub_every, DEFAULT_SCRUB_INTERVAL),
            bytes_per_second: self.scrub_rate.map_or(DEFAULT_SCRUB_BYTES_PER_SECOND, |rate| rate.0),
        }
    }

    pub fn user_pin_quota(&self) -> PinQuotaSize {
        match self.user_pin_quota.unwrap_or(SizeOrShare::Percent(DEFAULT_USER_PIN_PERCENT)) {
            SizeOrShare::Bytes(bytes) => PinQuotaSize::Bytes(bytes),
            SizeOrShare::Percent(percent) => PinQuotaSize::PercentOfCache(percent),
        }
    }

    pub fn paths_to_warm(&self, paths: &Paths, mountpoint: &Path) -> Result<Vec<String>> {
        self.warm.iter().flatten().map(|path| paths.in_mount(path, mountpoint)).collect()
    }

    pub fn key_file(&self) -> Option<&Path> {
        self.cache_key_file.as_deref()
    }

    pub fn turns_passthrough_off(&self) -> bool {
        self.passthrough == Some(Passthrough::Off)
    }

    pub fn key(&self, paths: &Paths) -> Result<Option<EncryptionKey>> {
        let Some(path) = &self.cache_key_file else { return Ok(None) };
        match EncryptionKey::new(&paths.read_key(path)?) {
            Ok(key) => Ok(Some(key)),
            Err(reason) => Err(ConfigError::UnusableSecret { path: path.clone(), reason: reason.into() }),
        }
    }

    /// The hot tier comes first, and has at least one disk.
    pub fn disks(&self, paths: &Paths, mountpoint: &Path) -> Result<Vec<DiskSettings>> {
        let mut hot = self.disks_in(Tier::Hot, &self.cache_dir);
        if hot.is_empty() {
            hot.push(DiskOptions { dir: default_cache_dir(mountpoint)?, size: None, tier: Tier::Hot });
        }
        let mut disks = share_size(paths, hot, self.cache_size)?;
        disks.extend(share_size(paths, self.disks_in(Tier::Warm, &self.warm_tier_dir), self.warm_tier_size)?);
        if disks.len() > MAX_DISKS {
            return Err(ConfigError::TooManyDisks);
        }
        Ok(disks)
    }

    /// The folders of the tier's flag, and then its `[[disks]]` tables.
    fn disks_in(&self, tier: Tier, dirs: &Option<Vec<PathBuf>>) -> Vec<DiskOptions> {
        let of_flag = dirs.iter().flatten().map(|dir| DiskOptions { dir: dir.clone(), size: None, tier });
        let of_tables = self.disks.iter().flatten().filter(|disk| disk.tier == tier).cloned();
        of_flag.chain(of_tables).collect()
    }
}

/// The disks that have no size of their own share that of their tier.
fn share_size(paths: &Paths, disks: Vec<DiskOptions>, tier_size: Option<SizeOrShare>) -> Result<Vec<DiskSettings>> {
    let sharers = disks.iter().filter(|disk| disk.size.is_none()).count();
    let mut settings = Vec::new();
    for disk in disks {
        let size = match (disk.size, tier_size) {
            (Some(own), _) => own.for_one_of(1),
            (None, Some(shared)) => shared.for_one_of(sharers),
            (None, None) => DiskSize::HalfOfFree,
        };
        settings.push(DiskSettings { dir: paths.resolve(&disk.dir)?, tier: disk.tier, size });
    }
    Ok(settings)
}

/// It follows from the mount point, so that the next mount there finds the same cache.
fn default_cache_dir(mountpoint: &Path) -> Result<PathBuf> {
    let caches = match std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from) {
        Some(path) if path.is_absolute() => path,
        _ => std::env::home_dir().ok_or(ConfigError::NoHomeFolder)?.join(".cache"),
    };
    let name: String = mountpoint.file_name().unwrap_or_default().to_string_lossy().chars().take(40).collect();
    let hash = blake3::hash(mountpoint.as_os_str().as_encoded_bytes()).to_hex();
    Ok(caches.join("tierfs").join(format!("{name}-{}", &hash[..8])))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::on_own_thread;

    #[test]
    fn a_tiers_size_is_split_among_its_disks_that_have_none() {
        let text = "cache-dir = '/none/a'
            cache-size = '100B'
            disks = [{ dir = '/none/w', tier = 'warm' }, { dir = '/none/b' }, { dir = '/none/c', size = '7B' }]";
        let options: CacheOptions = toml::from_str(text).unwrap();
        let disks = on_own_thread(|io| {
            options.disks(&Paths::new(io, Path::new("/"), None, Default::default()), Path::new("/mnt"))
        })
        .unwrap();
        let dirs: Vec<_> = disks.iter().map(|disk| disk.dir.to_str().unwrap()).collect();
        assert_eq!(dirs, ["/none/a", "/none/b", "/none/c", "/none/w"]);
        let sizes: Vec<_> = disks.iter().map(|disk| disk.size).collect();
        use DiskSize::{Bytes, HalfOfFree};
        assert!(matches!(sizes[..], [Bytes(50), Bytes(50), Bytes(7), HalfOfFree]), "{sizes:?}");
    }
}
