//! Which sources a mount has.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::error::Reason;
use super::paths::Paths;
use super::values::{GroupId, Permissions, UserId};
use super::{ConfigError, Result};
use crate::namespace::{Access, is_valid_name};
use crate::paths::is_within;
use crate::snapshot::SnapshotReader;
use crate::store::{AddressingStyle, Encryption, Location, StoreSettings};

#[derive(Clone)]
pub struct SourceSettings {
    /// Its folder in the mount. It is empty for a source that is the whole mount.
    pub name: String,
    pub store: StoreSettings,
    pub read_only: bool,
    pub access: Access,
    pub snapshot: Option<PathBuf>,
}

/// One `[[sources]]` table. What is left out is taken from the mount's own settings.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct SourceOptions {
    pub name: String,
    pub url: String,
    pub endpoint_url: Option<String>,
    pub region: Option<String>,
    pub addressing_style: Option<AddressingStyle>,
    pub requester_pays: Option<bool>,
    pub profile: Option<String>,
    pub no_sign_request: Option<bool>,
    pub store_identity: Option<String>,
    pub read_only: Option<bool>,
    pub sse: Option<Encryption>,
    pub sse_kms_key_id: Option<String>,
    pub storage_class: Option<String>,
    pub uid: Option<UserId>,
    pub gid: Option<GroupId>,
    pub file_mode: Option<Permissions>,
    pub dir_mode: Option<Permissions>,
}

/// Either the one source that is given by `url` or `snapshot`, or else those that are `listed`.
pub fn choose(
    paths: &Paths,
    url: Option<&str>,
    snapshot: Option<&Path>,
    listed: &[SourceOptions],
) -> Result<Vec<SourceOptions>> {
    let only_url = match snapshot {
        Some(snapshot) => Some(url_of_snapshot(paths, snapshot, url)?),
        None => url.map(str::to_owned),
    };
    if let Some(url) = only_url {
        if !listed.is_empty() {
            return Err(ConfigError::SourceAndSourceList);
        }
        return Ok(vec![SourceOptions { url, ..SourceOptions::default() }]);
    }
    if listed.is_empty() {
        return Err(ConfigError::NoSource);
    }
    for (index, SourceOptions { name, .. }) in listed.iter().enumerate() {
        if !is_valid_name(name) {
            return Err(ConfigError::SourceName(name.clone()));
        }
        if listed[..index].iter().any(|other| other.name == *name) {
            return Err(ConfigError::DuplicateSource(name.clone()));
        }
    }
    Ok(listed.to_vec())
}

pub fn location(paths: &Paths, url: &str) -> Result<Location> {
    match url.trim().parse().map_err(ConfigError::SourceUrl)? {
        Location::Folder(folder) => Ok(Location::Folder(paths.resolve(&folder)?)),
        bucket => Ok(bucket),
    }
}

/// A source that is given says where the tree has moved to, unless the recorded one lies within it.
fn url_of_snapshot(paths: &Paths, path: &Path, given: Option<&str>) -> Result<String> {
    let read_url = |file: &Path| -> std::result::Result<String, Reason> {
        Ok(SnapshotReader::new(BufReader::new(File::open(file)?))?.source_url)
    };
    let find = || {
        let file = paths.to_open(path)?;
        let url = paths.io.run(|| read_url(&file));
        url.map_err(|reason| ConfigError::UnusableSnapshot { path: path.to_owned(), reason })
    };
    let recorded = paths.recall(path, |findings| &mut findings.snapshot_urls, find)?;
    let Some(given) = given else { return Ok(recorded) };
    let given = location(paths, given)?;
    // The recorded URL names a commit, whichever revision it was made from.
    if let (Location::Hub(given), Ok(Location::Hub(tree))) = (&given, recorded.parse())
        && tree.is_within(given)
    {
        return Ok(recorded);
    }
    let given = given.to_string();
    Ok(if is_within(&recorded, &given) { recorded } else { given })
}
