//! When an edit of each key of the config file takes effect, and how it is reported.

use std::collections::BTreeSet;

use toml::{Table, Value};

use crate::control::protocol::{Action, Change};

pub const SOURCES: &str = "sources";
/// The keys that a reload applies.
const LIVE_KEYS: [&str; 20] = [
    SOURCES,
    "addressing-style",
    "cache-size",
    "datasets",
    "disks",
    "download-limit",
    "endpoint-url",
    "log-level",
    "no-sign-request",
    "peers",
    "profile",
    "region",
    "requester-pays",
    "rules",
    "sse",
    "sse-kms-key-id",
    "storage-class",
    "store-identity",
    "upload-limit",
    "warm-tier-size",
];
/// The keys that say nothing but what the `Layout` is.
const LAYOUT_KEYS: [&str; 13] = [
    "allow-other",
    "cache-dir",
    "cache-key-file",
    "foreground",
    "mountpoint",
    "no-open",
    "passthrough",
    "read-only",
    "snapshot",
    "source",
    "staging-dir",
    "verify",
    "warm-tier-dir",
];
/// The keys of a `[[sources]]` table that wait for a restart. The kernel has cached what follows from them.
const RESTART_KEYS_OF_A_SOURCE: [&str; 4] = ["uid", "gid", "file-mode", "dir-mode"];
/// A URL may have a password in it, so the value of such a key is never shown.
const URL_KEYS: [&str; 5] = ["endpoint-url", "etcd", "source", "store-identity", "url"];

/// Reports the edit of a key, with its new value if that may be shown.
pub fn report(action: Action, key: &str, value: Option<&Value>) -> Change {
    Change { action, setting: key.to_owned(), value: value.filter(|_| !URL_KEYS.contains(&key)).and_then(in_words) }
}

fn in_words(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Array(items) => Some(items.iter().map(in_words).collect::<Option<Vec<_>>>()?.join(", ")),
        Value::Table(_) => None,
        other => Some(other.to_string()),
    }
}

/// What has come of an edit of a top-level key, if no flag overrides it. `None` for a key of the layout, which a
/// reload has checked to be the same.
pub fn action_for(key: &str) -> Option<Action> {
    if LAYOUT_KEYS.contains(&key) {
        None
    } else if LIVE_KEYS.contains(&key) {
        Some(Action::Changed)
    } else {
        Some(Action::NeedsRestart)
    }
}

pub fn differing_keys<'a>(old: &'a Table, new: &'a Table) -> BTreeSet<&'a str> {
    old.keys().chain(new.keys()).map(String::as_str).filter(|key| old.get(*key) != new.get(*key)).collect()
}

/// Gives `to` the value that `from` has for a key, or its lack of one.
pub fn copy_key(key: &str, from: &Table, to: &mut Table) {
    match from.get(key) {
        Some(value) => to.insert(key.to_owned(), value.clone()),
        None => to.remove(key),
    };
}

/// `base`, with the keys that wait for a restart taken from `other`. The two must have the same layout.
pub fn with_restart_keys(base: &Table, other: &Table) -> Table {
    let mut merged = base.clone();
    for key in differing_keys(base, other) {
        if action_for(key) == Some(Action::NeedsRestart) {
            copy_key(key, other, &mut merged);
        }
    }
    let sources = merged.get_mut(SOURCES).and_then(Value::as_array_mut).into_iter().flatten();
    for source in sources.filter_map(Value::as_table_mut) {
        let Some(same) = same_source(source, other) else { continue };
        for key in RESTART_KEYS_OF_A_SOURCE {
            copy_key(key, same, source);
        }
    }
    merged
}

/// The edits in the `[[sources]]` tables that both have.
pub fn within_sources(old: &Table, new: &Table) -> Vec<Change> {
    let mut changes = Vec::new();
    for source in sources(new) {
        let Some(before) = same_source(source, old) else { continue };
        for key in differing_keys(before, source) {
            let action = if RESTART_KEYS_OF_A_SOURCE.contains(&key) { Action::NeedsRestart } else { Action::Changed };
            let setting = format!("{SOURCES}.{}.{key}", name_of(source));
            changes.push(Change { setting, ..report(action, key, source.get(key)) });
        }
    }
    changes
}

pub fn sources(file: &Table) -> impl Iterator<Item = &Table> {
    file.get(SOURCES).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_table)
}

pub fn name_of(source: &Table) -> &str {
    source.get("name").and_then(Value::as_str).unwrap_or_default()
}

fn same_source<'a>(source: &Table, file: &'a Table) -> Option<&'a Table> {
    sources(file).find(|other| name_of(other) == name_of(source) && other.get("url") == source.get("url"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Options;
    use crate::config::keys::keys_of;
    use crate::config::sources::SourceOptions;

    #[test]
    fn the_lists_have_only_keys_that_exist_and_the_manual_says_when_each_applies() {
        let (_, manual) = include_str!("../../docs/configuration.md").split_once("\n## Reloading").unwrap();
        let row = |start: &str| manual.lines().find(|line| line.starts_with(start)).unwrap();
        for (keys, row) in [(&LIVE_KEYS[..], row("| at once")), (&LAYOUT_KEYS[..], row("| only after"))] {
            for key in keys {
                assert!(Options::keys().contains(key), "{key}");
                assert!(row.contains(&format!("`{key}`")) || row.contains(&format!("`[[{key}]]`")), "{key}");
            }
        }
        assert!(RESTART_KEYS_OF_A_SOURCE.iter().all(|key| keys_of::<SourceOptions>().contains(key)));
    }
}
