//! Sets of glob patterns. As in `.gitignore`, a pattern with no slash matches a name at any depth.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use crate::paths;

#[derive(Clone, Default)]
pub struct Globs(GlobSet);

impl Globs {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self, globset::Error> {
        let mut set = GlobSetBuilder::new();
        for pattern in
            patterns.iter().map(|pattern| pattern.as_ref().trim().trim_end_matches('/')).filter(|it| !it.is_empty())
        {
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
