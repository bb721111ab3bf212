//! `--no-open`: the kernel opens files by itself, and asks only for pages that it lacks. Each file
//! that is being read gets one handle here, which ends soon after its last read.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;

use super::data_path::no_passthrough;
use super::handles::Handle;
use super::{Caller, OpenMode, Result, Vfs};
use crate::clock::Instant;
use crate::namespace::InodeId;

const HANDLE_LASTS: Duration = Duration::from_secs(2);
const MAX_HANDLES: usize = 4096;

/// The one read longest ago comes first.
pub type Unopened = Mutex<LinkedHashMap<InodeId, (Arc<Handle>, Instant)>>;

impl Vfs {
    pub async fn read_unopened(self: &Arc<Self>, id: InodeId, range: Range<u64>, caller: Caller) -> Result<Vec<Bytes>> {
        let known = self.unopened.lock().get(&id).map(|(handle, _)| handle.clone());
        let handle = match known {
            Some(handle) => handle,
            None => {
                let opened = self.open(id, OpenMode(libc::O_RDONLY), caller, &no_passthrough).await?.handle;
                let handle = self.files.remove(opened).ok_or(super::VfsError::BadHandle)?;
                // Most small files take one read, and need no handle after it.
                if range.start == 0 && range.end >= self.stat_of(&handle.open_inode.inode).size {
                    return self.read_through(&handle, range).await;
                }
                handle
            }
        };
        let replaced = {
            let mut handles = self.unopened.lock();
            (
                handles.insert(id, (handle.clone(), Instant::now())),
                (handles.len() > MAX_HANDLES).then(|| handles.pop_front()),
            )
        };
        drop(replaced);
        self.read_through(&handle, range).await
    }

    pub fn close_idle_handles(&self) {
        loop {
            let mut handles = self.unopened.lock();
            let idle = handles
                .front()
                .is_some_and(|(_, (_, read))| read.elapsed() > HANDLE_LASTS)
                .then(|| handles.pop_front());
            drop(handles);
            if idle.is_none() {
                return;
            }
        }
    }
}
