//! What `tierfs status` warns of: sources of addresses that fail, and members whose settings do not match.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::wire::Member;
use crate::sync::Mutex;

/// What a warning is about. Warnings are shown in this order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum WarningKey {
    /// An entry of `--peers` that cannot be resolved.
    PeerName(String),
    /// A listed address at which no member answers.
    Address(String),
    Etcd,
}

impl fmt::Display for WarningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PeerName(name) => write!(formatter, "--peers {name}"),
            Self::Address(address) => formatter.write_str(address),
            Self::Etcd => formatter.write_str("etcd"),
        }
    }
}

/// The present warnings of discovery, at most one for each key.
#[derive(Default)]
pub struct Warnings(Mutex<BTreeMap<WarningKey, String>>);

impl Warnings {
    /// A warning is logged when it begins or changes, and not each time that it is set.
    pub fn set(&self, key: WarningKey, reason: impl fmt::Display) {
        let reason = reason.to_string();
        let previous = self.0.lock().insert(key.clone(), reason.clone());
        if previous.as_ref() != Some(&reason) {
            tracing::warn!("{key}: {reason}");
        }
    }

    pub fn clear(&self, key: &WarningKey) {
        self.0.lock().remove(key);
    }

    /// Ends the warnings about every address but these.
    pub fn retain_addresses(&self, addresses: &BTreeSet<String>) {
        self.0.lock().retain(|key, _| match key {
            WarningKey::Address(address) => addresses.contains(address),
            WarningKey::PeerName(_) | WarningKey::Etcd => true,
        });
    }

    /// Ends the warnings about every entry of `--peers` but these.
    pub fn retain_peer_names(&self, names: &[String]) {
        self.0.lock().retain(|key, _| match key {
            WarningKey::PeerName(name) => names.contains(name),
            WarningKey::Address(_) | WarningKey::Etcd => true,
        });
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.lock().iter().map(|(key, reason)| format!("{key}: {reason}")).collect()
    }
}

/// One line for each setting of `other` that keeps it from sharing a cache with this node.
pub fn mismatches(me: &Member, other: &Member) -> Vec<String> {
    let mut lines = Vec::new();
    if other.replicas != me.replicas {
        lines.push(format!("{}: it has --replicas {}", other.address, other.replicas));
    }
    // A node whose sources have all stopped has misspelled nothing.
    let both_have_sources = !me.roots.is_empty() && !other.roots.is_empty();
    let share_a_source = me.roots.iter().any(|ours| other.roots.iter().any(|theirs| ours.overlaps(&theirs.address)));
    if both_have_sources && !share_a_source {
        let advice = "if it spells the endpoint differently, give both the same --store-identity";
        lines.push(format!("{}: it has no source in common with this node; {advice}", other.address));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::testing::{member, root};

    #[test]
    fn the_warning_about_an_address_ends_when_it_is_no_longer_listed_even_if_it_is_a_host_name() {
        let warnings = Warnings::default();
        warnings.set(WarningKey::Etcd, "down");
        warnings.set(WarningKey::PeerName("nodes:7420".into()), "unknown");
        for address in ["127.0.0.1:1", "127.0.0.1:2", "node3:7420"] {
            warnings.set(WarningKey::Address(address.into()), "refused");
        }
        warnings.retain_addresses(&["127.0.0.1:1".into()].into());
        assert_eq!(warnings.lines(), ["--peers nodes:7420: unknown", "127.0.0.1:1: refused", "etcd: down"]);
    }

    #[test]
    fn sources_mismatch_only_if_both_nodes_have_some_and_none_overlap() {
        let count = |roots| mismatches(&member(0), &Member { roots, ..member(1) }).len();
        assert_eq!(count(vec![root("s3:other/")]), 1);
        assert_eq!(count(vec![root("s3:other/"), root("s3:bucket/")]), 0);
        assert_eq!(count(Vec::new()), 0);
    }
}
