//! Keeps what the mount shows in step with the queue, as changes end or are given up.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::queue::{Change, ChangeId, Operation, Table, path_of};
use super::shared_queue::{SharedQueue, StagedFiles};
use crate::namespace::{Content, Entry, Kind, Node};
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
pub fn node_at(queue: &SharedQueue, key: &str) -> Option<Arc<Node>> {
    queue.services.namespace.local(&queue.place(key)).filter(|node| node.kind == kind_of(key))
}

/// The content of a node at `key` whose bytes are in the store.
fn stored_content(key: &str, origin: &str, version: ObjectVersion) -> Content {
    if origin == key { Content::Clean(version) } else { Content::Elsewhere(Box::new((origin.to_owned(), version))) }
}

/// The store now has what the mount shows at a key.
pub fn settle(queue: &SharedQueue, table: &Table, key: &str) {
    let namespace = &queue.services.namespace;
    let place = queue.place(key);
    if !changes_of_name(table, &place.path).is_empty() {
        if let Some(node) = node_at(queue, key).filter(|_| table.key(key).is_none()) {
            namespace.record(&place, &node);
        }
    } else if !namespace.settle(&place) {
        namespace.revert(&place);
    }
}

pub fn follow_origin(queue: &SharedQueue, table: &Table, id: ChangeId) {
    if table.is_current(id)
        && let Some((origin, version)) = table.stored_origin(id)
        && let Some(node) = node_at(queue, &table[id].key)
    {
        node.state().content = stored_content(&table[id].key, &origin, version);
    }
}

fn new_node(queue: &SharedQueue, table: &Table, files: &StagedFiles, id: ChangeId) -> Option<Arc<Node>> {
    let change = &table[id];
    let content = match change.operation {
        Operation::Upload(file) => Content::Staged(files.get(&file)?.clone()),
        Operation::Copy => {
            let (origin, version) = table.stored_origin(id)?;
            stored_content(&change.key, &origin, version)
        }
        Operation::MakeFolder | Operation::Delete => Content::Clean(ObjectVersion::default()),
    };
    let entry = queue.services.namespace.new_entry(kind_of(&change.key));
    let node = Node::new(Some(queue.source.clone()), None, "", entry);
    let mut state = node.state();
    state.content = content;
    state.attributes = change.attributes;
    drop(state);
    Some(node)
}

/// Makes the mount show, under a key's name, what the queue has for it, or else what the store has.
pub fn show(queue: &SharedQueue, table: &Table, files: &StagedFiles, key: &str) {
    let namespace = &queue.services.namespace;
    let place = queue.place(key);
    let mut current = changes_of_name(table, path_of(key));
    current.retain(|id| table.is_current(*id));
    if let [delete] = *current
        && let Some(version) = table[delete].superseded_by.as_deref()
    {
        // The store has both a file and a link, and the mount shows the one that stays.
        let kind = if kind_of(&table[delete].key) == Kind::File { Kind::Symlink } else { Kind::File };
        let entry = Entry { version: version.clone(), ..namespace.new_entry(kind) };
        return namespace.set_local(&place, Some(Node::new(Some(queue.source.clone()), None, "", entry)));
    }
    let put = current.iter().copied().rfind(|id| !table[*id].is_delete());
    let shown = namespace.local(&place);
    let is_of = |node: &Node, change: &Change| {
        node.kind == kind_of(&change.key) && node.staged().map(|file| file.id) == change.file()
    };
    if shown.as_ref().zip(put).is_some_and(|(node, put)| is_of(node, &table[put]) && *table[put].key != *key) {
        return;
    }
    if let Some(node) = shown.filter(|node| node.kind != Kind::Folder) {
        node.state().unlinked = true;
        namespace.expire(&node);
    }
    if current.is_empty() {
        namespace.revert(&place);
    } else {
        namespace.set_local(&place, put.and_then(|put| new_node(queue, table, files, put)));
    }
}

/// The store may have nothing in a folder until its pending changes arrive, and the index may have lost it.
pub fn show_folders_above_changes(queue: &SharedQueue, table: &Table) {
    let namespace = &queue.services.namespace;
    let shown = table.ids().into_iter().filter(|id| table.is_current(*id) && !table[*id].is_delete());
    let folders: BTreeSet<&str> = shown.flat_map(|id| paths::folders_above(&table[id].key)).collect();
    for folder in folders {
        namespace.record_if_implied(&queue.place(folder));
    }
}
