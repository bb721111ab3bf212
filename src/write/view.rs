//! Keeps what the mount shows in step with the queue, as changes end or are given up.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::queue::{Change, ChangeId, Operation, Table, path_of};
use super::shared_queue::{SharedQueue, StagedFiles};
use crate::namespace::{FileInfo, Inode, InodeData, Kind};
use crate::paths;
use crate::store::ObjectVersion;

pub fn kind_of(key: &str) -> Kind {
    Kind::ALL.into_iter().rfind(|kind| key.ends_with(kind.suffix())).unwrap_or(Kind::File)
}

/// The changes to any of the keys that a name can have.
pub fn changes_of_name(table: &Table, path: &str) -> Vec<ChangeId> {
    Kind::ALL.iter().flat_map(|kind| table.changes_at(&[path, kind.suffix()].concat()).to_vec()).collect()
}

/// The node that the mount shows for a key.
pub fn inode_at(queue: &SharedQueue, key: &str) -> Option<Arc<Inode>> {
    queue.services.namespace.local(&queue.path(key)).filter(|inode| inode.kind == kind_of(key))
}

/// The content of a node at `key` whose bytes are in the store.
fn stored_content(key: &str, origin: &str, version: ObjectVersion) -> InodeData {
    if origin == key { InodeData::Clean(version) } else { InodeData::Elsewhere(Box::new((origin.to_owned(), version))) }
}

/// The store now has what the mount shows at a key.
pub fn settle(queue: &SharedQueue, table: &Table, key: &str) {
    let namespace = &queue.services.namespace;
    let path = queue.path(key);
    if !changes_of_name(table, &path.relative).is_empty() {
        if let Some(inode) = inode_at(queue, key).filter(|_| table.key(key).is_none()) {
            namespace.record(&path, &inode);
        }
    } else if !namespace.settle(&path) {
        namespace.revert(&path);
    }
}

pub fn follow_origin(queue: &SharedQueue, table: &Table, id: ChangeId) {
    if table.is_current(id)
        && let Some((origin, version)) = table.stored_origin(id)
        && let Some(inode) = inode_at(queue, &table[id].key)
    {
        inode.state().content = stored_content(&table[id].key, &origin, version);
    }
}

fn new_inode_for(queue: &SharedQueue, table: &Table, files: &StagedFiles, id: ChangeId) -> Option<Arc<Inode>> {
    let change = &table[id];
    let content = match change.operation {
        Operation::Upload(file) => InodeData::Staged(files.get(&file)?.clone()),
        Operation::Copy => {
            let (origin, version) = table.stored_origin(id)?;
            stored_content(&change.key, &origin, version)
        }
        Operation::MakeFolder | Operation::Delete => InodeData::Clean(ObjectVersion::default()),
    };
    let info = queue.services.namespace.new_info(kind_of(&change.key));
    let inode = Inode::new(Some(queue.source.clone()), None, "", info);
    let mut state = inode.state();
    state.content = content;
    state.attributes = change.attributes;
    drop(state);
    Some(inode)
}

/// Makes the mount show, under a key's name, what the queue has for it, or else what the store has.
pub fn show(queue: &SharedQueue, table: &Table, files: &StagedFiles, key: &str) {
    let namespace = &queue.services.namespace;
    let path = queue.path(key);
    let mut current = changes_of_name(table, path_of(key));
    current.retain(|id| table.is_current(*id));
    if let [delete] = *current
        && let Some(version) = table[delete].superseded_by.as_deref()
    {
        // The store has both a file and a link, and the mount shows the one that stays.
        let kind = if kind_of(&table[delete].key) == Kind::File { Kind::Symlink } else { Kind::File };
        let info = FileInfo { version: version.clone(), ..namespace.new_info(kind) };
        return namespace.set_local(&path, Some(Inode::new(Some(queue.source.clone()), None, "", info)));
    }
    let put = current.iter().copied().rfind(|id| !table[*id].is_delete());
    let shown = namespace.local(&path);
    let is_of = |inode: &Inode, change: &Change| {
        inode.kind == kind_of(&change.key) && inode.staged().map(|file| file.id) == change.file()
    };
    if shown.as_ref().zip(put).is_some_and(|(inode, put)| is_of(inode, &table[put]) && *table[put].key != *key) {
        return;
    }
    if let Some(inode) = shown.filter(|inode| inode.kind != Kind::Folder) {
        inode.state().unlinked = true;
        namespace.expire(&inode);
    }
    if current.is_empty() {
        namespace.revert(&path);
    } else {
        namespace.set_local(&path, put.and_then(|put| new_inode_for(queue, table, files, put)));
    }
}

/// The store may have nothing in a folder until its pending changes arrive, and the index may have lost it.
pub fn show_folders_above_changes(queue: &SharedQueue, table: &Table) {
    let namespace = &queue.services.namespace;
    let shown = table.ids().into_iter().filter(|id| table.is_current(*id) && !table[*id].is_delete());
    let folders: BTreeSet<&str> = shown.flat_map(|id| paths::folders_above(&table[id].key)).collect();
    for folder in folders {
        namespace.record_if_implied(&queue.path(folder));
    }
}
