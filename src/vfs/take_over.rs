//! Taking over the handles that the kernel got from an earlier daemon of the mount.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Vfs;
use super::file_handle::FileHandle;
use crate::backing::BackingFile;
use crate::handover::records::FileHandleRecord;
use crate::read::OpenPurpose;
use crate::runtime::{self, Blocking, Pool};
use crate::write::wait_for_resent_requests;

/// It must end before the first request is served. `backings` are the registrations of that daemon, by id.
pub async fn take_over(vfs: &Arc<Vfs>, backings: &BTreeMap<u32, Arc<BackingFile>>) {
    fail::fail_point!("taking-over");
    let volumes = vfs.tree.volumes();
    let reopen = |io: &Blocking| {
        let mut open_inodes = BTreeMap::new();
        let mut released = Vec::new();
        let mut handles = volumes.node().handover.inherit::<FileHandleRecord>();
        // A handle that was beginning to write has two records, and the later one counts.
        handles.sort_by_key(|(kept, _)| (kept.id, kept.writing.is_none()));
        handles.dedup_by_key(|(kept, _)| kept.id);
        for (kept, record) in handles {
            let is_released = FileHandle::is_released(&kept, &record);
            match vfs.files.reopen(io, &kept, record, backings) {
                Ok((handle, _)) if is_released => released.push(handle),
                Ok((_, open)) => drop(open_inodes.insert(kept.inode, open)),
                Err(error) => tracing::warn!(%error, inode = kept.inode, "an open file has not outlived the restart"),
            }
        }
        // Only now is it known whether each of these is the last of its file.
        for handle in released {
            vfs.files.release(handle);
        }
        open_inodes
    };
    let open_inodes = Pool::Staging.run(reopen).await;
    vfs.folders.reopen_all();
    let (unlinked, named): (Vec<_>, Vec<_>) = open_inodes.into_values().partition(|open| open.inode.state().unlinked);
    for open in unlinked {
        vfs.changes.preserve_unlinked(&open).await;
    }
    volumes.end_pause().await;
    volumes.finish_take_over();

    let named: Vec<_> = named.iter().map(Arc::downgrade).collect();
    let vfs = vfs.clone();
    runtime::spawn(async move {
        // This keeps their cached files from eviction. It takes a lookup in the index each, and so is not waited for.
        for open in named.iter().filter_map(|open| open.upgrade()) {
            if let Some(object) = open.inode.object() {
                open.open_object(object, OpenPurpose::Other).await;
            }
        }
        vfs.tree.volumes().inodes().drop_forgotten().await;
        wait_for_resent_requests().await;
        vfs.tree.node().write_back.receipts.clear();
    });
}
