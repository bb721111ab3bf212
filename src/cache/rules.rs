//! Per-path rules. Each rule is a class of files with an eviction queue of its own.

use std::time::Duration;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class(pub u16);

pub struct Rules(Vec<Rule>);

impl Rules {
    pub fn new(mut rules: Vec<Rule>) -> Self {
        rules.sort_by_key(|rule| std::cmp::Reverse(rule.tree.len()));
        rules.push(Rule::default());
        Self(rules)
    }

    /// The rule for the deepest tree wins, whole.
    pub fn class_of(&self, address: &str) -> Class {
        Class(self.0.iter().position(|rule| paths::is_within(address, &rule.tree)).unwrap_or_default() as u16)
    }

    pub fn get(&self, class: Class) -> &Rule {
        &self.0[usize::from(class.0)]
    }

    pub fn classes(&self) -> impl Iterator<Item = Class> + use<> {
        (0..self.0.len() as u16).map(Class)
    }
}
