//! The numbers by which the kernel names open files and folders.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Result, VfsError};
use crate::sync::Sharded;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

/// No id is used twice. What is removed is returned, so that it is never dropped under the table's lock.
pub struct HandleTable<T> {
    next: AtomicU64,
    handles: Sharded<HashMap<HandleId, Arc<T>>>,
}

impl<T> Default for HandleTable<T> {
    fn default() -> Self {
        Self { next: 1.into(), handles: Sharded::default() }
    }
}

impl<T> HandleTable<T> {
    pub fn insert(&self, handle: T) -> HandleId {
        let id = HandleId(self.next.fetch_add(1, Relaxed));
        self.handles.lock(id.0).insert(id, Arc::new(handle));
        id
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<T>> {
        self.handles.lock(id.0).get(&id).cloned().ok_or(VfsError::BadHandle)
    }

    pub fn remove(&self, id: HandleId) -> Option<Arc<T>> {
        self.handles.lock(id.0).remove(&id)
    }

    pub fn ids(&self) -> Vec<HandleId> {
        self.handles.each().flat_map(|shard| Vec::from_iter(shard.keys().copied())).collect()
    }

    pub fn count(&self) -> usize {
        self.handles.each().map(|shard| shard.len()).sum()
    }
}
