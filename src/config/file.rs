//! Reads a TOML config file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{ConfigError, Options};
use crate::paths::printable;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads UTF-8, or UTF-16 if a BOM says so, and drops the BOM.
pub fn as_text(input: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input)
}

/// A small file, with its line ends as `\n`.
pub fn read_text(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| as_text(file).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| ConfigError(format!("cannot read {}: {error}", path.display())))? as u64 > MAX_FILE_BYTES {
        return Err(ConfigError(format!("{} is over 1 MiB, too large for a config file", path.display())));
    }
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

/// Raw bytes, or text, which is the same key however an editor has saved it.
pub fn read_key(path: &Path) -> Result<Vec<u8>, ConfigError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
        .map_err(|error| ConfigError(format!("cannot read {}: {error}", path.display())))?;
    let mut text = String::new();
    let is_text = as_text(&bytes[..]).read_to_string(&mut text).is_ok() && text.is_ascii();
    Ok(if is_text { text.trim().into() } else { bytes })
}

pub fn read(path: &Path) -> Result<Options, ConfigError> {
    let text = read_text(path)?;
    let mut options: Options = toml::from_str(&text).map_err(|error| {
        let line =
            error.span().map_or(1, |span| 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count());
        ConfigError(format!("{}, line {line}: {}", path.display(), printable(&explain(error.message()))))
    })?;
    anchor_paths(&mut options, path.parent().unwrap_or(Path::new("")));
    Ok(options)
}

/// serde lists every valid key. The nearest one helps more.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let Some(unknown) = quoted.next().filter(|_| message.starts_with("unknown field")) else {
        return message.trim().to_owned();
    };
    let likeness = |key: &&str| (strsim::jaro_winkler(&unknown.to_lowercase().replace('_', "-"), key) * 1e6) as u32;
    format!(
        "unknown key `{unknown}`; the nearest valid key here is `{}`",
        quoted.max_by_key(likeness).unwrap_or_default()
    )
}

/// A relative path in a file starts from that file's folder, and `~` is the home folder.
fn anchor_paths(options: &mut Options, folder: &Path) {
    let anchored = |path: &Path| -> PathBuf {
        let from_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
        from_home.map_or_else(|| folder.join(path), |(rest, home)| home.join(rest))
    };
    let Options { group_secret_file, etcd_password_file, etcd_ca_file, etcd_cert_file, etcd_key_file, .. } = options;
    for path in
        [group_secret_file, etcd_password_file, etcd_ca_file, etcd_cert_file, etcd_key_file].into_iter().flatten()
    {
        *path = anchored(path);
    }
    let Options {
        mountpoint,
        staging_dir,
        cache_key_file,
        snapshot,
        cache_dir,
        warm_tier_dir,
        disks,
        source,
        sources,
        ..
    } = options;
    let lists = cache_dir.iter_mut().chain(warm_tier_dir).flatten();
    let disks = disks.iter_mut().flatten().map(|disk| &mut disk.dir);
    for path in mountpoint.iter_mut().chain(staging_dir).chain(cache_key_file).chain(snapshot).chain(lists).chain(disks)
    {
        *path = anchored(path);
    }
    let urls = source.iter_mut().chain(sources.iter_mut().flatten().map(|source| &mut source.url));
    for url in urls.filter(|url| !url.contains("://") && !url.is_empty()) {
        *url = anchored(Path::new(url)).to_string_lossy().into_owned();
    }
}
