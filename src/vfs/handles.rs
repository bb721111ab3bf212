//! The numbers by which the kernel names open files and folders.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Result, VfsError};
use crate::sync::RwLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

/// No id is used twice. What is removed is returned, so that it is never dropped under the table's lock.
pub struct HandleTable<T> {
    next: AtomicU64,
    handles: RwLock<HashMap<HandleId, Arc<T>>>,
}

impl<T> Default for HandleTable<T> {
    fn default() -> Self {
        Self { next: 1.into(), handles: RwLock::default() }
    }
}

impl<T> HandleTable<T> {
    pub fn insert(&self, handle: T) -> HandleId {
        let id = HandleId(self.next.fetch_add(1, Relaxed));
        self.handles.write().insert(id, Arc::new(handle));
        id
    }

    pub fn get(&self, id: HandleId) -> Result<Arc<T>> {
        self.handles.read().get(&id).cloned().ok_or(VfsError::BadHandle)
    }

    pub fn remove(&self, id: HandleId) -> Option<Arc<T>> {
        self.handles.write().remove(&id)
    }

    pub fn ids(&self) -> Vec<HandleId> {
        self.handles.read().keys().copied().collect()
    }

    pub fn count(&self) -> usize {
        self.handles.read().len()
    }
}
