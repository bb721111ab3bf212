//! The numbers by which the kernel names open files and folders.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Caller, Result, VfsError};
use crate::handover::Handover;
use crate::sync::{Mutex, Sharded};

/// Each daemon of a mount starts this far beyond the one before.
const IDS_PER_DAEMON: u64 = 1 << 44;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

/// No id is used twice on one mount. What is removed is returned, so that it is never dropped under the table's lock.
pub struct HandleTable<T> {
    next: AtomicU64,
    handles: Sharded<HashMap<HandleId, Arc<T>>>,
    /// The handles of earlier daemons, by the request that opened each.
    inherited: Mutex<HashMap<u64, HandleId>>,
}

impl<T> HandleTable<T> {
    pub fn new(handover: &Handover) -> Self {
        let first = handover.predecessors().wrapping_mul(IDS_PER_DAEMON) + 1;
        Self { next: first.into(), handles: Sharded::default(), inherited: Mutex::default() }
    }

    pub fn insert(&self, handle: impl FnOnce(HandleId) -> T) -> HandleId {
        let id = HandleId(self.next.fetch_add(1, Relaxed));
        let handle = Arc::new(handle(id));
        self.handles.lock(id.0).insert(id, handle);
        id
    }

    pub fn insert_inherited(&self, id: HandleId, request: u64, handle: T) {
        self.next.fetch_max(id.0 + 1, Relaxed);
        self.inherited.lock().insert(request, id);
        self.handles.lock(id.0).insert(id, Arc::new(handle));
    }

    /// The handle that an earlier daemon has opened for a request, and so for a caller who may never have got it.
    pub fn inherited_from(&self, request: u64) -> Option<HandleId> {
        self.inherited.lock().get(&request).copied()
    }

    /// The same for a request that is being served.
    pub fn opened_already(&self, caller: Caller) -> Option<HandleId> {
        if caller.is_resent { self.inherited_from(caller.request) } else { None }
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
