//! Keeps what the mount shows in step with the queue, as changes end or are given up. All of it runs inside a step, so
//! the queue stays as it is between two looks.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::queue::{Change, ChangeId, ChangeTable, Operation, path_of};
use super::shared_queue::SharedQueue;
use crate::namespace::{FileInfo, Inode, InodeContent, Kind};
use crate::paths;
use crate::runtime::Blocking;
use crate::store::ObjectVersion;

/// The changes to any of the keys that a name can have.
pub fn changes_of_name(table: &ChangeTable, path: &str) -> Vec<ChangeId> {
    Kind::ALL.iter().flat_map(|kind| table.changes_at(&[path, kind.suffix()].concat()).to_vec()).collect()
}

/// The inode that the mount shows for a key.
pub fn inode_at(queue: &SharedQueue, key: &str) -> Option<Arc<Inode>> {
    queue.namespace.local.inode_at(&queue.path(key)).filter(|inode| inode.kind == Kind::of_key(key))
}

/// The content of a change's inode, if its bytes are in the store.
fn stored_content(table: &ChangeTable, id: ChangeId) -> Option<InodeContent> {
    let (origin, version) = table.stored_origin(id)?;
    Some(if *origin == *table[id].key {
        InodeContent::Clean(version)
    } else {
        InodeContent::elsewhere(&origin, version)
    })
}

/// The store now has what the mount shows at a key.
pub fn settle(io: &Blocking, queue: &SharedQueue, key: &str) {
    let local = &queue.namespace.local;
    let path = queue.path(key);
    if queue.read(|table| changes_of_name(table, &path.relative).is_empty()) {
        if !local.settle(io, &path) {
            local.revert(io, &path);
        }
    } else if queue.read(|table| table.key(key).is_none())
        && let Some(inode) = inode_at(queue, key)
    {
        local.record_stored(io, &path, &inode);
    }
}

pub fn follow_origin(queue: &SharedQueue, id: ChangeId) {
    queue.read(|table| {
        if table.is_current(id)
            && let Some(content) = stored_content(table, id)
            && let Some(inode) = inode_at(queue, &table[id].key)
        {
            inode.state().content = content;
            queue.records.record_change(&inode);
        }
    });
}

fn new_inode_for(queue: &SharedQueue, id: ChangeId, change: &Change) -> Option<Arc<Inode>> {
    let content = match change.operation {
        Operation::Upload(file) => InodeContent::Staged(queue.staged_file(file)?),
        Operation::Copy => queue.read(|table| stored_content(table, id))?,
        Operation::MakeFolder | Operation::Delete => InodeContent::Clean(ObjectVersion::default()),
    };
    let info = FileInfo { attributes: change.attributes, ..queue.namespace.local.new_info(Kind::of_key(&change.key)) };
    let inode = Inode::new(Some(queue.source.clone()), info);
    inode.state().content = content;
    Some(inode)
}

/// Makes the mount show, under a key's name, what the queue has for it, or else what the store has.
pub fn show(io: &Blocking, queue: &SharedQueue, key: &str) {
    let local = &queue.namespace.local;
    let path = queue.path(key);
    let current: Vec<(ChangeId, Change)> = queue.read(|table| {
        let ids = changes_of_name(table, path_of(key)).into_iter().filter(|id| table.is_current(*id));
        ids.map(|id| (id, table[id].clone())).collect()
    });
    if let [(_, delete)] = &current[..]
        && let Some(version) = delete.superseded_by.as_deref()
    {
        // The store has both a file and a link, and the mount shows the one that stays.
        let kind = if Kind::of_key(&delete.key) == Kind::File { Kind::Symlink } else { Kind::File };
        let info = FileInfo { version: version.clone(), ..local.new_info(kind) };
        return local.show(&path, Inode::new(Some(queue.source.clone()), info));
    }
    let put = current.iter().rfind(|(_, change)| !change.is_delete());
    if let Some(shown) = local.inode_at(&path) {
        let stands_for = |change: &Change| {
            shown.kind == Kind::of_key(&change.key) && shown.staged().map(|file| file.id) == change.file()
        };
        if put.is_some_and(|(_, put)| stands_for(put) && *put.key != *key) {
            return;
        }
        if shown.kind != Kind::Folder {
            shown.state().unlinked = true;
            queue.records.record_change(&shown);
            queue.namespace.kernel.invalidate(&shown);
        }
    }
    if current.is_empty() {
        local.revert(io, &path);
    } else if let Some(inode) = put.and_then(|(id, put)| new_inode_for(queue, *id, put)) {
        local.show(&path, inode);
    } else {
        local.hide(&path);
    }
}

/// The store may have nothing in a folder until its pending changes arrive, and the index may have lost it.
pub fn show_folders_above_changes(io: &Blocking, queue: &SharedQueue) {
    let folders: BTreeSet<String> = queue.read(|table| {
        let shown = table.ids().into_iter().filter(|id| table.is_current(*id) && !table[*id].is_delete());
        shown.flat_map(|id| paths::folders_above(&table[id].key)).map(str::to_owned).collect()
    });
    for folder in folders {
        queue.namespace.local.record_if_implied(io, &queue.path(&folder));
    }
}
