//! A backend that can be exchanged under the requests that use it.

use std::ops::Deref;
use std::sync::OnceLock;

use super::backend::ReadBackend;

/// A store's backend. One that was built while the store was down may turn out to have the wrong region, endpoint or
/// addressing style, and is then replaced, once. Requests that are under way keep the first.
pub struct ReplaceableBackend {
    first: Box<dyn ReadBackend>,
    replacement: OnceLock<Box<dyn ReadBackend>>,
}

impl ReplaceableBackend {
    pub fn new(first: Box<dyn ReadBackend>) -> Self {
        Self { first, replacement: OnceLock::new() }
    }

    /// `other` must be for the same bucket. A second call does nothing.
    pub fn replace(&self, other: Self) {
        self.replacement.get_or_init(|| other.first);
    }
}

impl Deref for ReplaceableBackend {
    type Target = dyn ReadBackend;

    fn deref(&self) -> &Self::Target {
        &**self.replacement.get().unwrap_or(&self.first)
    }
}
