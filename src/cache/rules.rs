//! Per-path rules. Each rule is a class of files with an eviction queue of its own.

use std::collections::HashSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::paths;

#[derive(Clone, Debug, Default)]
pub struct Rule {
    /// The address of the tree that it covers.
    pub tree: String,
    /// A file never evicts one of higher priority, and always one of lower.
    pub priority: i32,
    pub quota_bytes: Option<u64>,
    pub max_age: Option<Duration>,
    pub never_cache: bool,
}

/// A rule's position among those of this mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(pub u16);

impl Class {
    pub fn position(self) -> usize {
        self.0.into()
    }
}

/// A hash of a rule's tree, by which the index knows the rule in every mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RuleId(pub u64);

pub struct Rules {
    /// The deepest tree comes first, and the last one covers everything.
    rules: Vec<Rule>,
    ids: Vec<RuleId>,
}

impl Rules {
    pub fn new(mut rules: Vec<Rule>) -> Self {
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.tree.len()));
        rules.push(Rule::default());
        // A second rule for a tree would never apply, and would share its queue with the first.
        let mut trees = HashSet::new();
        rules.retain(|rule| trees.insert(rule.tree.clone()));
        let id_of = |rule: &Rule| {
            let hash = blake3::hash(rule.tree.as_bytes());
            RuleId(u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])))
        };
        Self { ids: rules.iter().map(id_of).collect(), rules }
    }

    /// The rule for the deepest tree wins, whole.
    pub fn class_of(&self, address: &str) -> Class {
        Class(self.rules.iter().position(|rule| paths::is_within(address, &rule.tree)).unwrap_or_default() as u16)
    }

    pub fn get(&self, class: Class) -> &Rule {
        &self.rules[class.position()]
    }

    pub fn id_of(&self, class: Class) -> RuleId {
        self.ids[class.position()]
    }

    /// `None` if this mount has no such rule.
    pub fn class_with(&self, id: RuleId) -> Option<Class> {
        self.classes().find(|class| self.id_of(*class) == id)
    }

    pub fn classes(&self) -> impl Iterator<Item = Class> + use<> {
        (0..self.rules.len() as u16).map(Class)
    }
}
