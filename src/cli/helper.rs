//! Run as `mount.tierfs`, for `mount -t tierfs` and fstab: turns mount(8)'s arguments into tierfs's own.

use std::ffi::OsString;
use std::path::Path;

use crate::fuse::table;

/// Options that are mount(8)'s own, or that every tierfs mount has.
const IGNORED: [&str; 19] = [
    "defaults", "rw", "auto", "noauto", "nofail", "_netdev", "user", "users", "nouser", "owner", "suid", "nosuid",
    "dev", "nodev", "exec", "atime", "noatime", "relatime", "async",
];

pub fn is_helper(program: &OsString) -> bool {
    matches!(Path::new(program).file_name().and_then(|name| name.to_str()), Some("mount.tierfs" | "mount.fuse.tierfs"))
}

fn flag(option: &str) -> Option<String> {
    let (name, value) = option
        .split_once('=')
        .map_or((option, String::new()), |(name, value)| (name, format!("={}", value.trim_matches('"'))));
    match name {
        "ro" => Some("--read-only".into()),
        _ if name.is_empty()
            || IGNORED.contains(&name)
            || name == "comment"
            || name.starts_with("x-")
            || name.starts_with("X-") =>
        {
            None
        }
        _ => Some(format!("--{}{value}", name.replace('_', "-"))),
    }
}

/// A comma between quotes, as in `peers="a,b"`, is part of its value.
fn options(list: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    list.split(move |c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    })
    .map(str::trim)
}

/// `None` if there is nothing to do: `-f` was given, or `mount -a` has come to a mount that is up.
pub fn arguments(mut given: impl Iterator<Item = OsString>) -> Option<Vec<OsString>> {
    let (mut places, mut flags) = (Vec::new(), Vec::new());
    while let Some(word) = given.next() {
        match word.to_str() {
            Some("-o") => flags.extend(
                options(&given.next().unwrap_or_default().to_string_lossy()).filter_map(flag).map(OsString::from),
            ),
            Some("-t") => drop(given.next()),
            Some("-f") => return None,
            Some("-s" | "-n" | "-v") => {}
            _ => places.push(word),
        }
    }
    let mountpoint = places.get(1).and_then(|path| table::resolve(Path::new(path)).ok());
    if mountpoint.is_some_and(|path| table::mounted_at(&path).is_some() && rustix::fs::statfs(&path).is_ok()) {
        return None;
    }
    // fstab needs a word in its first column even when a config file names the sources.
    if places.first().is_some_and(|source| source == "none" || source == "tierfs") {
        places.remove(0);
    }
    Some(["tierfs".into(), "mount".into()].into_iter().chain(places).chain(flags).collect())
}
