//! Per-path rules. Each rule is a class of files with an eviction queue of its own.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};

use crate::paths;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// The address of the tree that it covers.
    pub tree: String,
    /// A file never evicts one of higher priority, and always one of lower.
    pub priority: i32,
    pub quota_bytes: Option<u64>,
    pub max_age: Option<Duration>,
    pub never_cache: bool,
}

/// What a rule says of the files in its tree.
#[derive(Clone, Copy)]
pub struct Treatment {
    pub priority: i32,
    pub quota_bytes: Option<u64>,
    pub max_age: Option<Duration>,
    pub never_cache: bool,
}

/// Stands for one rule's tree until the process ends, even if the rule is changed or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(pub u32);

impl Class {
    pub fn position(self) -> usize {
        self.0 as usize
    }
}

/// A hash of a rule's tree, by which the index knows the rule in every mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RuleId(pub u64);

impl RuleId {
    fn of_tree(tree: &str) -> Self {
        let hash = blake3::hash(tree.as_bytes());
        Self(u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])))
    }
}

#[derive(Clone, Default, PartialEq)]
struct RuleTable {
    /// By class. It only grows. A class that is not in force has the default rule.
    rules: Vec<(RuleId, Rule)>,
    /// The deepest tree comes first, and the last one covers everything.
    in_force: Vec<Class>,
}

impl RuleTable {
    fn class_with(&self, id: RuleId) -> Option<Class> {
        self.rules.iter().position(|(other, _)| *other == id).map(|position| Class(position as u32))
    }

    fn find_or_add(&mut self, id: RuleId) -> Class {
        self.class_with(id).unwrap_or_else(|| {
            self.rules.push((id, Rule::default()));
            Class(self.rules.len() as u32 - 1)
        })
    }

    fn rule(&self, class: Class) -> &Rule {
        &self.rules[class.position()].1
    }

    fn replace(&mut self, mut rules: Vec<Rule>) {
        for class in std::mem::take(&mut self.in_force) {
            self.rules[class.position()].1 = Rule::default();
        }
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.tree.len()));
        rules.push(Rule::default());
        for rule in rules {
            let class = self.find_or_add(RuleId::of_tree(&rule.tree));
            // A second rule for a tree would never apply, and would share its queue with the first.
            if !self.in_force.contains(&class) {
                self.rules[class.position()].1 = rule;
                self.in_force.push(class);
            }
        }
    }
}

/// The rules in force. Reading them takes no lock, and one thread at a time may change them.
pub struct Rules(ArcSwap<RuleTable>);

impl Rules {
    pub fn new(rules: Vec<Rule>) -> Self {
        let mut table = RuleTable::default();
        table.replace(rules);
        Self(ArcSwap::from_pointee(table))
    }

    /// False if they are the same as before. Files keep their classes until somebody gives them new ones.
    pub fn replace(&self, rules: Vec<Rule>) -> bool {
        let mut table = RuleTable::clone(&self.0.load());
        table.replace(rules);
        let table = Arc::new(table);
        self.0.swap(table.clone()) != table
    }

    /// The class of the files that the index has under a rule. That rule need not be in force.
    pub fn find_or_add(&self, id: RuleId) -> Class {
        self.class_with(id).unwrap_or_else(|| {
            let mut table = RuleTable::clone(&self.0.load());
            let class = table.find_or_add(id);
            self.0.store(Arc::new(table));
            class
        })
    }

    /// The rule for the deepest tree wins, whole.
    pub fn class_of(&self, address: &str) -> Class {
        let table = self.0.load();
        let covers = |class: &Class| paths::is_within(address, &table.rule(*class).tree);
        table.in_force.iter().copied().find(covers).unwrap_or(Class(0))
    }

    pub fn get(&self, class: Class) -> Treatment {
        let table = self.0.load();
        let Rule { priority, quota_bytes, max_age, never_cache, .. } = *table.rule(class);
        Treatment { priority, quota_bytes, max_age, never_cache }
    }

    pub fn tree_of(&self, class: Class) -> String {
        self.0.load().rule(class).tree.clone()
    }

    pub fn id_of(&self, class: Class) -> RuleId {
        self.0.load().rules[class.position()].0
    }

    /// `None` if this process has never met such a rule.
    pub fn class_with(&self, id: RuleId) -> Option<Class> {
        self.0.load().class_with(id)
    }

    /// Those of the rules in force.
    pub fn classes(&self) -> impl Iterator<Item = Class> + use<> {
        self.0.load().in_force.clone().into_iter()
    }
}
