//! Keeps from a walk what a user may not read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::attributes::AttributeLoader;
use super::error::Result;
use super::info::DirEntry;
use super::source::SourcePath;
use crate::user::User;

pub struct Screen {
    pub user: Arc<User>,
    pub attributes: Arc<AttributeLoader>,
    /// Set when an entry is left out.
    pub has_withheld: Arc<AtomicBool>,
}

impl Screen {
    /// It fails rather than judge a private file by the default mode.
    pub(super) async fn apply(&self, folder: &SourcePath, entries: &mut Vec<DirEntry>) -> Result<()> {
        self.attributes.load_all(folder, entries).await?;
        let count = entries.len();
        let access = folder.source.access;
        entries.retain(|entry| self.user.may_read(access.permissions(entry.info.kind, entry.info.attributes)));
        self.has_withheld.fetch_or(entries.len() < count, Relaxed);
        Ok(())
    }
}
