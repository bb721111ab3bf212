//! The trees of a group warm-up, which the group will keep through joins and departures.

use std::time::Duration;

use super::select::Selected;
use super::spec::GroupWarmSpec;
use crate::clock::Timestamp;
use crate::group::wire::{KeptTree, TreeKey};

const MAX_TREES: usize = 1000;
/// An old warm-up would otherwise evict newer data whenever a node joins.
const WARM_UP_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// Collects them from a pass.
pub struct TreeList {
    /// `None` if the warm-up cannot be stated as trees that any node could select again.
    addresses: Option<Vec<String>>,
    /// Its globs count from the root of the mount, which another node may lay out differently.
    has_globs_from_root: bool,
}

impl TreeList {
    pub fn new(spec: &GroupWarmSpec) -> Self {
        let files = &spec.files;
        let needs_its_list = files.is_snapshot() || (files.list.is_some() && files.has_globs());
        let has_globs_from_root = files.has_globs() && files.paths.iter().any(String::is_empty);
        Self { addresses: (!needs_its_list).then(Vec::new), has_globs_from_root }
    }

    pub fn record(&mut self, selected: &Selected) {
        let (Selected::Root(path), Some(addresses)) = (selected, &mut self.addresses) else { return };
        addresses.push(path.address().trim_end_matches('/').to_owned());
        if addresses.len() > MAX_TREES || (self.has_globs_from_root && !path.in_mount().is_empty()) {
            self.addresses = None;
        }
    }

    pub fn into_trees(self, spec: &GroupWarmSpec, owners_hash: u64) -> Vec<KeptTree> {
        let Some(addresses) = self.addresses else {
            tracing::warn!("this selection of files will not follow the group's joins and departures");
            return Vec::new();
        };
        let version = Timestamp::now();
        let expires = spec.pin.map_or(Some(version.plus(WARM_UP_KEPT_FOR)), |pin| pin.expires);
        let tree = |address| {
            let (include, exclude) = (spec.files.include.clone(), spec.files.exclude.clone());
            let key = TreeKey { address, is_pin: spec.pin.is_some(), include, exclude };
            KeptTree { key, version, is_ended: false, expires, bytes_per_second: spec.bytes_per_second, owners_hash }
        };
        addresses.into_iter().map(tree).collect()
    }
}
