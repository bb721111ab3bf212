//! Settings that work, but that the user should think again about.

use std::path::Path;

use crate::cache::{Tier, network_filesystem};
use crate::config::Settings;

/// One sentence for each cache or staging folder that is on a network filesystem.
pub fn folder_warnings(settings: &Settings) -> Vec<String> {
    let mut warnings = Vec::new();
    for disk in &settings.disks {
        let flag = match disk.tier {
            Tier::Hot => "--cache-dir",
            Tier::Warm => "--warm-tier-dir",
        };
        warnings.extend(warning("cache", &disk.dir, flag));
    }
    // By default it lies in the cache folder, whose warning then covers it.
    let is_covered =
        settings.staging_dir.starts_with(settings.cache_dir()) && network_filesystem(settings.cache_dir()).is_some();
    if !is_covered {
        warnings.extend(warning("staging", &settings.staging_dir, "--staging-dir"));
    }
    warnings
}

fn warning(role: &str, folder: &Path, flag: &str) -> Option<String> {
    let filesystem = network_filesystem(folder)?;
    Some(format!(
        "the {role} folder {} is on {filesystem}, not a local filesystem: it will be slower, and no other node may \
         use that folder; pass a {flag} on this node's own disk",
        folder.display()
    ))
}
