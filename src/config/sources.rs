//! The settings of each source.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::options::SourceOptions;
use super::{ConfigError, Options, Result, check, resolved, span_or};
use crate::namespace::{Access, is_valid_name};
use crate::paths;
use crate::snapshot::SnapshotReader;
use crate::store::{Encryption, Location, PutOptions, StoreSettings};

pub struct SourceSettings {
    pub name: String,
    pub store: StoreSettings,
    pub read_only: bool,
    pub access: Access,
    pub snapshot: Option<PathBuf>,
}

/// A source that is given says where the tree has moved to, unless the recorded one lies within it.
fn source_of_snapshot(path: &Path, given: Option<&str>) -> Result<String> {
    let unusable =
        |error: &dyn std::fmt::Display| ConfigError(format!("cannot use the snapshot {}: {error}", path.display()));
    let file = File::open(path).map_err(|error| unusable(&error))?;
    let recorded = SnapshotReader::new(BufReader::new(file)).map_err(|error| unusable(&error))?.source_url;
    let Some(given) = given else { return Ok(recorded) };
    let url = match given.trim().parse().map_err(ConfigError)? {
        Location::Folder(folder) => Location::Folder(resolved(&folder)?),
        bucket => bucket,
    }
    .to_string();
    Ok(if paths::is_within(&recorded, &url) { recorded } else { url })
}

impl Options {
    pub(super) fn access(&self, source: &SourceOptions) -> Access {
        Access {
            uid: source.uid.or(self.uid).unwrap_or(rustix::process::geteuid().as_raw()),
            gid: source.gid.or(self.gid).unwrap_or(rustix::process::getegid().as_raw()),
            file_mode: source.file_mode.or(self.file_mode).map_or(0o644, |mode| mode.0),
            folder_mode: source.dir_mode.or(self.dir_mode).map_or(0o755, |mode| mode.0),
        }
    }

    fn put_options(&self, source: &SourceOptions, location: &Location) -> Result<PutOptions> {
        let inherited = |own: &Option<String>, shared: &Option<String>| {
            own.as_ref().or(shared.as_ref()).map(|text| text.trim().to_owned())
        };
        let (kms_key_id, storage_class) = (
            inherited(&source.sse_kms_key_id, &self.sse_kms_key_id),
            inherited(&source.storage_class, &self.storage_class),
        );
        let encryption = source.sse.or(self.sse).or(kms_key_id.as_ref().map(|_| Encryption::Kms));
        let is_word = |text: &String| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic());
        check(kms_key_id.iter().chain(&storage_class).all(is_word), || {
            "--sse-kms-key-id and --storage-class each take one word".into()
        })?;
        check(kms_key_id.is_none() || encryption != Some(Encryption::StoreKey), || {
            "--sse-kms-key-id goes with --sse aws:kms".into()
        })?;
        check(encryption.is_none() || location.to_string().starts_with("s3://"), || {
            format!("--sse is for S3; set the encryption of {location} on the store itself")
        })?;
        Ok(PutOptions { encryption, kms_key_id, storage_class })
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
        let (access, put_options) = (self.access(&source), self.put_options(&source, &location)?);
        let store = StoreSettings {
            location,
            put_options,
            known_key: None,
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
            access,
            read_only: self.read_only == Some(true) || source.read_only == Some(true) || self.snapshot.is_some(),
            snapshot: self.snapshot.as_deref().map(resolved).transpose()?,
        })
    }

    pub(super) fn sources(&self) -> Result<Vec<SourceSettings>> {
        let listed = self.sources.clone().unwrap_or_default();
        let wants_modes = self.attributes == Some(super::options::AttributeSource::Object);
        check(!(wants_modes && self.snapshot.is_some()), || {
            "a snapshot records no modes or owners, so it cannot have --attributes object; use --file-mode and --dir-mode".into()
        })?;
        let of_snapshot = self.snapshot.as_ref().map(|path| source_of_snapshot(path, self.source.as_deref()));
        if let Some(url) = of_snapshot.transpose()?.or(self.source.clone()) {
            check(listed.is_empty(), || "give either one source or snapshot, or [[sources]], not both".into())?;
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
}
