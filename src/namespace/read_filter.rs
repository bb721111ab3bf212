//! Keeps from a walk what a user may not read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::attributes::AttributeLoader;
use super::error::NamespaceError;
use super::info::DirEntry;
use super::source::SourcePath;
use crate::user::User;

pub struct ReadFilter {
    pub user: Arc<User>,
    pub attributes: Arc<AttributeLoader>,
    /// Set when an entry is left out.
    pub has_withheld: Arc<AtomicBool>,
}

impl ReadFilter {
    /// An entry whose attributes cannot be read goes to `failed`, rather than be judged by the default mode.
    pub(super) async fn apply(
        &self,
        folder: &SourcePath,
        entries: Vec<DirEntry>,
        failed: &mut Vec<(SourcePath, NamespaceError)>,
    ) -> Vec<DirEntry> {
        let mut batch: Vec<_> = entries.into_iter().map(|entry| (folder.child(&entry.name), Ok(entry))).collect();
        self.attributes.load_walked(&mut batch).await;
        let access = folder.source.access;
        let mut readable = Vec::new();
        for (path, entry) in batch {
            match entry {
                Ok(entry) if self.user.may_read(access.permissions(entry.info.kind, entry.info.attributes)) => {
                    readable.push(entry);
                }
                Ok(_) => self.has_withheld.store(true, Relaxed),
                Err(error) => failed.push((path, error)),
            }
        }
        readable
    }
}
