//! Turns mount(8)'s arguments into tierfs's own: for `-o`, and when run as `mount.tierfs` by `mount -t tierfs` or fstab.

use std::ffi::OsString;
use std::path::Path;

use super::args::COMMANDS_WITH_SETTINGS;
use super::mount_path::owner_of;
use crate::fuse::table;

/// Options that are mount(8)'s own, or that every tierfs mount has.
const IGNORED: [&str; 22] = [
    "defaults",
    "rw",
    "auto",
    "noauto",
    "nofail",
    "_netdev",
    "user",
    "users",
    "nouser",
    "owner",
    "suid",
    "nosuid",
    "dev",
    "nodev",
    "exec",
    "atime",
    "noatime",
    "relatime",
    "async",
    "comment",
    "default_permissions",
    "nonempty",
];

pub fn is_helper(program: &OsString) -> bool {
    matches!(Path::new(program).file_name().and_then(|name| name.to_str()), Some("mount.tierfs" | "mount.fuse.tierfs"))
}

/// The flag of `tierfs mount` that a mount option stands for, if it stands for any.
fn flag_for(option: &str) -> Option<String> {
    let (name, value) = match option.split_once('=') {
        Some((name, value)) => (name, format!("={}", value.trim_matches('"'))),
        None => (option, String::new()),
    };
    if name.is_empty() || IGNORED.contains(&name) || name.starts_with("x-") || name.starts_with("X-") {
        return None;
    }
    if name == "ro" {
        return Some("--read-only".into());
    }
    Some(format!("--{}{value}", name.replace('_', "-")))
}

/// A comma between quotes, as in `peers="a,b"`, is part of its value.
fn split_options(list: &str) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let is_separator = move |character| {
        is_quoted ^= character == '"';
        character == ',' && !is_quoted
    };
    list.split(is_separator).map(str::trim)
}

fn flags_for(list: &str) -> impl Iterator<Item = OsString> {
    // As for mount(8), the last of the two counts.
    let ends_writable = split_options(list).filter(|option| ["ro", "rw"].contains(option)).last() == Some("rw");
    split_options(list).filter(move |option| *option != "ro" || !ends_writable).filter_map(flag_for).map(OsString::from)
}

/// Replaces each `-o LIST` of a command that takes settings by the flags that it stands for.
pub fn expand_options(given: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut given = given.peekable();
    let mut expanded: Vec<OsString> = given.next().into_iter().collect();
    expanded.extend(std::iter::from_fn(|| given.next_if(|argument| argument.as_encoded_bytes().starts_with(b"-"))));
    if given.peek().is_some_and(|command| COMMANDS_WITH_SETTINGS.iter().any(|name| command == name)) {
        while let Some(argument) = given.next_if(|argument| argument != "--") {
            match argument.to_str().and_then(|text| text.strip_prefix("-o")) {
                Some("") => match given.next() {
                    Some(list) => expanded.extend(flags_for(&list.to_string_lossy())),
                    None => expanded.push(argument),
                },
                Some(list) => expanded.extend(flags_for(list.trim_start_matches('='))),
                None => expanded.push(argument),
            }
        }
    }
    expanded.extend(given);
    expanded
}

/// Whether a live mount is there that the caller or root has made. Another user's must not pass for the one wanted.
fn is_mounted_already(mountpoint: &Path) -> bool {
    let Ok(mountpoint) = table::resolve(mountpoint) else { return false };
    let Some(mount) = table::mounted_at(&mountpoint) else { return false };
    let is_trusted = [0, rustix::process::geteuid().as_raw()].contains(&owner_of(&mount));
    is_trusted && rustix::fs::statfs(&mountpoint).is_ok()
}

/// Returns the command line of `tierfs mount`, or `None` if there is nothing to do: `-f` was given, or `mount -a`
/// has come to a mount that is up.
pub fn translate(mut given: impl Iterator<Item = OsString>) -> Option<Vec<OsString>> {
    let mut operands = Vec::new();
    let mut flags = Vec::new();
    while let Some(argument) = given.next() {
        match argument.to_str() {
            Some("-o") => {
                let options = given.next().unwrap_or_default();
                flags.extend(flags_for(&options.to_string_lossy()));
            }
            Some("-t") => {
                let _filesystem_type = given.next();
            }
            Some("-f") => return None,
            Some("-s" | "-n" | "-v") => {}
            _ => operands.push(argument),
        }
    }
    if operands.get(1).is_some_and(|mountpoint| is_mounted_already(Path::new(mountpoint))) {
        return None;
    }
    // fstab needs something in its first column even when a config file names the sources.
    if operands.first().is_some_and(|source| source == "none" || source == "tierfs") {
        operands.remove(0);
    }
    Some([vec!["tierfs".into(), "mount".into()], operands, flags].concat())
}
