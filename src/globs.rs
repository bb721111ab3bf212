//! Sets of glob patterns. As in `.gitignore`, a pattern with no slash matches a name at any depth.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::paths;

#[derive(Clone, Default)]
pub struct Globs(GlobSet);

impl Globs {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self, globset::Error> {
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            let pattern = pattern.as_ref().trim().trim_end_matches('/');
            if pattern.is_empty() {
                continue;
            }
            let anchored = pattern.trim_start_matches("./").trim_start_matches('/');
            let pattern = if pattern.contains('/') { anchored.to_owned() } else { format!("**/{pattern}") };
            set.add(GlobBuilder::new(&pattern).literal_separator(true).build()?);
        }
        set.build().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, path: &str) -> bool {
        self.0.is_match(path)
    }

    /// Whether the path or a folder above it matches.
    pub fn matches_at_or_above(&self, path: &str) -> bool {
        let above = paths::folders_above(path).filter_map(|folder| folder.strip_suffix('/'));
        !self.is_empty() && std::iter::once(path).chain(above).any(|path| self.matches(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slash_anchors_a_pattern_and_a_star_stays_in_one_name() {
        let globs = Globs::new(&["*.tmp", "./logs/*"]).unwrap();
        assert!(globs.matches("a/b/c.tmp") && globs.matches("logs/x"));
        assert!(!globs.matches("a/logs/x") && !globs.matches("logs/x/y"));
        assert!(globs.matches_at_or_above("logs/x/y"));
    }

    #[test]
    fn blank_patterns_are_no_patterns() {
        assert!(Globs::new(&["", " ", "/"]).unwrap().is_empty());
    }
}
