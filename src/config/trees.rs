//! The `[[rules]]` and `[[datasets]]` tables, which say something about one tree of the mount each.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;

use super::paths::Paths;
use super::values::{Size, Span};
use super::{ConfigError, Result};
use crate::cache::{MAX_RULES, Rule};
use crate::datasets::Dataset;
use crate::paths::is_within;

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RuleOptions {
    path: String,
    #[serde(default)]
    priority: i32,
    quota: Option<Size>,
    max_age: Option<Span>,
    #[serde(default)]
    never_cache: bool,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct DatasetOptions {
    name: Option<String>,
    path: String,
    owner: Option<String>,
    purpose: Option<String>,
    retention: Option<Span>,
    max_age: Option<Span>,
}

/// The given rules, and those that the datasets' `max-age` amount to.
pub fn rules(
    paths: &Paths,
    given: &[RuleOptions],
    datasets: &[DatasetOptions],
    mountpoint: &Path,
) -> Result<Vec<Rule>> {
    if given.len() > MAX_RULES {
        return Err(ConfigError::TooManyRules);
    }
    let mut rules = Vec::new();
    for rule in given {
        rules.push(Rule {
            tree: paths.in_mount(&rule.path, mountpoint)?,
            priority: rule.priority,
            quota_bytes: rule.quota.map(|size| size.0),
            max_age: rule.max_age.map(|span| span.0),
            never_cache: rule.never_cache,
        });
    }
    for dataset in datasets {
        if let Some(Span(max_age)) = dataset.max_age {
            limit_age(&mut rules, &paths.in_mount(&dataset.path, mountpoint)?, max_age);
        }
    }
    Ok(rules)
}

/// The deepest rule wins whole, so the age goes into each rule in the tree, and into a copy of the one around it.
fn limit_age(rules: &mut Vec<Rule>, tree: &str, max_age: Duration) {
    if rules.iter().all(|rule| rule.tree != tree) {
        let around = rules.iter().filter(|rule| is_within(tree, &rule.tree)).max_by_key(|rule| rule.tree.len());
        let inherited = around.cloned().unwrap_or_default();
        rules.push(Rule { tree: tree.to_owned(), ..inherited });
    }
    for rule in rules {
        if is_within(&rule.tree, tree) {
            rule.max_age = Some(rule.max_age.map_or(max_age, |own| own.min(max_age)));
        }
    }
}

pub fn datasets(paths: &Paths, given: &[DatasetOptions], mountpoint: &Path) -> Result<Vec<Dataset>> {
    if given.len() > MAX_RULES {
        return Err(ConfigError::TooManyDatasets);
    }
    let mut datasets: Vec<Dataset> = Vec::new();
    for dataset in given {
        let path = paths.in_mount(dataset.path.trim(), mountpoint)?;
        let name = dataset.name.clone().unwrap_or_else(|| format!("/{path}"));
        if datasets.iter().any(|other| other.name == name) {
            return Err(ConfigError::DuplicateDataset(name));
        }
        datasets.push(Dataset {
            name,
            path,
            owner: dataset.owner.clone(),
            purpose: dataset.purpose.clone(),
            retention: dataset.retention.map(|span| span.0),
        });
    }
    Ok(datasets)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datasets_age_reaches_every_rule_in_it_and_keeps_the_rest_of_the_one_around_it() {
        let seconds = Duration::from_secs;
        let mut rules = vec![
            Rule { tree: "data".into(), priority: 5, ..Rule::default() },
            Rule { tree: "data/set/long".into(), max_age: Some(seconds(900)), ..Rule::default() },
            Rule { tree: "data/set/short".into(), max_age: Some(seconds(1)), ..Rule::default() },
        ];
        limit_age(&mut rules, "data/set", seconds(60));
        let ages: Vec<_> = rules.iter().map(|rule| rule.max_age).collect();
        assert_eq!(ages, [None, Some(seconds(60)), Some(seconds(1)), Some(seconds(60))]);
        assert_eq!(rules[3].tree, "data/set");
        assert_eq!(rules[3].priority, 5);
    }
}
