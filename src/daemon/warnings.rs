//! Settings that work, but that the user should think again about.

use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;

use crate::cache::{DiskSize, Tier, network_filesystem};
use crate::config::{DiskSettings, Settings};
use crate::fuse::table;
use crate::namespace::{Kind, Source};
use crate::user::Permissions;

/// A warning is not worth holding a mount up for longer.
const MARKER_TIMEOUT: Duration = Duration::from_secs(2);

/// One sentence for each folder of the settings that is not as it should be.
pub fn folder_warnings(settings: &Settings) -> Vec<String> {
    let mut warnings = Vec::from_iter(settings.mount.as_ref().and_then(|mount| hidden_files(&mount.mountpoint)));
    warnings.extend(settings.disks.iter().filter_map(size_beyond_disk));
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

/// A tierfs mount that is there already may be dead, and is not looked into.
pub fn hidden_files(mountpoint: &Path) -> Option<String> {
    let has_entries = table::mounted_at(mountpoint).is_none() && mountpoint.read_dir().ok()?.next().is_some();
    has_entries
        .then(|| format!("the mount point {} is not empty, and the mount hides what is in it", mountpoint.display()))
}

pub fn size_beyond_disk(disk: &DiskSettings) -> Option<String> {
    let DiskSize::Bytes(wanted) = disk.size else { return None };
    let filesystem = disk.dir.ancestors().find_map(|folder| rustix::fs::statvfs(folder).ok())?;
    let total = filesystem.f_blocks.saturating_mul(filesystem.f_frsize);
    (wanted > total).then(|| {
        let dir = disk.dir.display();
        format!(
            "the cache size of {} is more than the {} of the disk that {dir} is on",
            ByteSize(wanted),
            ByteSize(total)
        )
    })
}

/// A source's root shows the mount's settings, whatever its folder has in the store.
pub async fn exposed_root(source: &Source) -> Option<String> {
    let store = &source.store;
    let marker_key = store.marker_key("");
    let marker = tokio::time::timeout(MARKER_TIMEOUT, store.head(marker_key)).await.ok()?.ok()?;
    let stored = marker.metadata.attributes.for_file_type(libc::S_IFDIR);
    let Permissions { mode, uid, gid, .. } = source.access.permissions(Kind::Folder, Some(stored));
    (mode & 0o007 == 0 && source.access.folder_mode & 0o007 != 0).then(|| {
        format!(
            "{} is private in the store, but every user can enter it here; to keep it private, mount it with \
             --uid {uid} --gid {gid} --dir-mode {mode:o}",
            store.url()
        )
    })
}

pub fn empty_source(url: &str) -> String {
    format!("{url} is empty: the bucket has no key with that prefix")
}

fn warning(role: &str, folder: &Path, flag: &str) -> Option<String> {
    let filesystem = network_filesystem(folder)?;
    Some(format!(
        "the {role} folder {} is on {filesystem}, not a local filesystem: it will be slower, and no other node may \
         use that folder; pass a {flag} on this node's own disk",
        folder.display()
    ))
}
