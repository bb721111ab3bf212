//! `--no-open`: the kernel opens files by itself, and asks only for pages that it lacks. Each file that is being read
//! gets one handle here, which ends soon after its last read.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hashlink::LinkedHashMap;

use super::file_handle::FileHandle;
use super::files::OpenFiles;
use super::{Caller, Result};
use crate::clock::Instant;
use crate::namespace::InodeId;
use crate::sync::Mutex;

const HANDLE_LASTS: Duration = Duration::from_secs(2);
const MAX_HANDLES: usize = 4096;

struct KeptHandle {
    handle: Arc<FileHandle>,
    last_read: Instant,
}

/// Closing a handle may remove a cached file, so none is dropped under the lock.
pub struct UnopenedReads {
    files: Arc<OpenFiles>,
    /// The one that was read longest ago comes first.
    handles: Mutex<LinkedHashMap<InodeId, KeptHandle>>,
}

impl UnopenedReads {
    pub(super) fn new(files: Arc<OpenFiles>) -> Self {
        Self { files, handles: Mutex::default() }
    }

    pub async fn read(&self, id: InodeId, range: Range<u64>, caller: Caller) -> Result<Vec<Bytes>> {
        let known = self.handles.lock().get(&id).map(|kept| kept.handle.clone());
        let handle = match known {
            Some(handle) => handle,
            None => {
                let handle = self.files.open_unasked(id, caller).await?;
                // Most small files take one read, and need no handle after it.
                if range.start == 0 && range.end >= handle.open.inode.size() {
                    return self.files.read_through(&handle, range).await;
                }
                Arc::new(handle)
            }
        };
        self.keep(id, handle.clone());
        self.files.read_through(&handle, range).await
    }

    fn keep(&self, id: InodeId, handle: Arc<FileHandle>) {
        let mut handles = self.handles.lock();
        let _replaced = handles.insert(id, KeptHandle { handle, last_read: Instant::now() });
        let _oldest = if handles.len() > MAX_HANDLES { handles.pop_front() } else { None };
        drop(handles);
    }

    pub fn close_idle_handles(&self) {
        while let Some(idle) = self.take_idle_handle() {
            drop(idle);
        }
    }

    fn take_idle_handle(&self) -> Option<KeptHandle> {
        let mut handles = self.handles.lock();
        let (_, oldest) = handles.front()?;
        if oldest.last_read.elapsed() <= HANDLE_LASTS {
            return None;
        }
        handles.pop_front().map(|(_, kept)| kept)
    }
}
