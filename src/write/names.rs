//! Making, removing and changing names.

use std::io::Write;
use std::sync::Arc;

use super::files::stamp_of;
use super::order::Item;
use super::queue::Queue;
use super::{Lane, Result, SETTLE, WriteError, Writer};
use crate::cache::CacheKey;
use crate::clock::Timestamp;
use crate::namespace::{Content, Entry, Kind, MAX_NAME_BYTES, Named, Node, Place, is_valid_name};
use crate::store::{Attributes, Expect, LINK_SUFFIX};

/// Holds back changes to a key while open handles still need its object.
pub struct KeyInUse {
    lane: Arc<Lane>,
    key: String,
}

impl Drop for KeyInUse {
    fn drop(&mut self) {
        let mut queue = self.lane.queue.lock();
        let users = queue.in_use.remove(&self.key).unwrap_or(1) - 1;
        queue.in_use.extend((users > 0).then(|| (self.key.clone(), users)));
        queue.schedule(&self.key, SETTLE);
        self.lane.wake.notify_one();
    }
}

pub(super) fn check_key(place: &Place, kind: Kind) -> Result<()> {
    let name = place.name();
    if name.len() > MAX_NAME_BYTES || !place.source.store.key_fits(&place.key(kind)) {
        return Err(WriteError::NameTooLong);
    }
    let is_reserved = kind == Kind::File && name.ends_with(LINK_SUFFIX);
    if is_valid_name(name) && !is_reserved && place.source.store.keeps_name(name) {
        Ok(())
    } else {
        Err(WriteError::InvalidName)
    }
}

pub(super) fn child_of(parent: &Node, name: &str) -> Result<Place> {
    let place = parent.place().filter(|place| !place.source.read_only).ok_or(WriteError::ReadOnly)?;
    if parent.state().unlinked { Err(WriteError::NotFound) } else { Ok(place.child(name)) }
}

pub(super) fn base_of(node: &Node) -> Expect {
    match &node.state().content {
        Content::Clean(version) if node.kind != Kind::Folder => Expect::Version(version.clone()),
        _ => Expect::Anything,
    }
}

impl Writer {
    pub(super) fn item(&self, lane: &Lane, path: &str) -> Item {
        Item { is_marker: self.settings.markers.matches(&lane.source.place(path).in_mount()), ..Item::default() }
    }

    /// The node that stands for a name: the one that the kernel has, if it has one.
    pub(super) fn node_of(&self, place: &Place, named: &Named) -> Arc<Node> {
        let known = named.local.clone().or_else(|| self.namespace.inodes.get(named.entry.inode));
        known.unwrap_or_else(|| Node::new(Some(place.source.clone()), None, "", named.entry.clone()))
    }

    /// Queues `node` for `place`. Whatever was pending there is dropped, but its debt is inherited.
    pub(super) fn put(
        &self,
        lane: &Lane,
        queue: &mut Queue,
        place: &Place,
        node: &Arc<Node>,
        base: Expect,
        mut item: Item,
    ) -> String {
        let key = place.key(node.kind);
        let inherited = queue.order.get(&key).filter(|old| !old.is_delete).and_then(|old| old.owed_since);
        let is_scratch = self.is_scratch(lane, &key);
        item.owed_since = item.owed_since.into_iter().chain(inherited).min().filter(|_| !is_scratch);
        queue.set(&key, Some(node.clone()), base, item);
        queue.edit(&key).into_iter().for_each(|change| change.is_scratch = is_scratch);
        self.namespace.set_local(place, Some(node.clone()));
        key
    }

    /// For a change that is complete as it stands.
    pub(super) fn close_and_schedule(&self, queue: &mut Queue, key: &str) {
        if queue.get(key).is_some_and(|change| !change.is_scratch) {
            queue.close(key);
            queue.schedule(key, SETTLE);
        }
    }

    pub(super) fn delete(&self, lane: &Lane, queue: &mut Queue, place: &Place, kind: Kind, base: Expect) {
        let (key, item) = (place.key(kind), self.item(lane, &place.path));
        queue.set(
            &key,
            None,
            base,
            Item { is_delete: true, is_marker: item.is_marker && kind != Kind::Folder, ..item },
        );
        self.close_and_schedule(queue, &key);
        self.namespace.set_local(place, None);
    }

    /// Notes a change in a folder. One that may have become empty gets a marker, if it then is.
    pub(super) fn touch_folder(&self, lane: &Lane, queue: &mut Queue, folder: &Arc<Node>, may_be_empty: bool) {
        let mut state = folder.state();
        (state.modified, state.written_in) = (Timestamp::now(), true);
        state.attributes.iter_mut().for_each(|attributes| attributes.mtime = None);
        drop(state);
        let Some(place) = folder.place().filter(|place| may_be_empty && !place.path.is_empty()) else { return };
        if queue.get(&place.key(Kind::Folder)).is_none() {
            let key = self.put(lane, queue, &place, folder, Expect::Anything, Item::default());
            self.close_and_schedule(queue, &key);
        }
    }

    /// Takes away a node's name for good. Handles that are open keep its bytes.
    pub(super) fn orphan(&self, queue: &mut Queue, place: &Place, node: &Node) {
        let key = place.key(node.kind);
        if node.kind != Kind::Folder && queue.order.get(&key).is_some_and(|item| item.owed_since.is_some()) {
            queue.order.raise_delete_fence();
        }
        let mut state = node.state();
        state.unlinked = true;
        if let Content::Clean(version) = &state.content {
            state.content = Content::Elsewhere(Box::new((key, version.clone())));
        }
    }

    /// Frees an orphan's space. Its record must have gone first, or a crash would find it missing.
    pub(super) fn dispose(&self, node: &Node) {
        match (node.staged(), node.object()) {
            (Some(staged), _) => staged.detach(),
            (None, Some(object)) => self.cache.forget(CacheKey::of(&object)),
            (None, None) => {}
        }
    }

    /// Makes a file (to be opened next), a folder, or a symlink to `target`.
    pub async fn create(
        &self,
        parent: &Arc<Node>,
        name: &str,
        kind: Kind,
        attributes: Option<Attributes>,
        target: &[u8],
    ) -> Result<Named> {
        let _paths_are_stable = self.folder_renames.read().await;
        let (lane, place) = (self.lane(parent)?, child_of(parent, name)?);
        check_key(&place, kind)?;
        if self.namespace.peek(&place).is_some() {
            return Err(WriteError::Exists);
        }
        let entry = Entry { attributes, ..self.namespace.new_entry(kind) };
        let node = Node::new(parent.source.clone(), Some(parent.clone()), name, entry);
        if kind == Kind::Folder {
            node.state().made_here = true;
            self.namespace.note_new_folder(&place);
        } else {
            let staged = self.journal.new_staged();
            self.with_room(|| self.journal.create(&staged))?.write_all(target).inspect_err(|_| staged.detach())?;
            node.state().content = Content::Staged(staged);
        }
        self.edit(&lane, |queue| {
            let key = self.put(&lane, queue, &place, &node, Expect::Nothing, self.item(&lane, &place.path));
            if kind == Kind::File {
                queue.edit(&key).into_iter().for_each(|change| change.writing.is_open = true);
            } else {
                self.close_and_schedule(queue, &key);
                queue.unsealed.insert(key);
            }
            self.touch_folder(&lane, queue, parent, false);
        });
        super::crash_point("created");
        let expires = Timestamp::now().plus(self.namespace.settings.metadata_ttl);
        Ok(Named { name: name.to_owned(), entry: node.entry(), local: Some(node), expires })
    }

    pub(super) async fn check_empty(&self, folder: &Place) -> Result<()> {
        let names = self.namespace.read_folder(folder.clone(), Timestamp::now()).next(64).await?;
        if names.is_empty() { Ok(()) } else { Err(WriteError::NotEmpty) }
    }

    /// Unlinks a file or link, or removes an empty folder.
    pub async fn remove(&self, parent: &Arc<Node>, name: &str, is_folder: bool) -> Result<()> {
        let lane = self.lane(parent)?;
        if is_folder {
            self.check_empty(&child_of(parent, name)?).await?;
        }
        let _paths_are_stable = self.folder_renames.read().await;
        let place = child_of(parent, name)?;
        let (node, was_sealed) = self.edit(&lane, |queue| {
            let node = self.node_of(&place, &self.namespace.peek(&place).ok_or(WriteError::NotFound)?);
            check_kind(node.kind, is_folder)?;
            let was_sealed =
                queue.get(&place.key(node.kind)).is_some_and(|it| it.writing.was_fsynced || it.writing.is_sealed);
            let base = base_of(&node);
            self.orphan(queue, &place, &node);
            self.delete(&lane, queue, &place, node.kind, base);
            self.touch_folder(&lane, queue, parent, true);
            Ok::<_, WriteError>((node, was_sealed))
        })?;
        if was_sealed {
            // A power cut must not keep the record and lose the file.
            let _ = self.save_durably(&lane);
        }
        self.dispose(&node);
        super::crash_point("unlinked");
        Ok(())
    }

    /// Sets the attributes that are given. For an object in the store, that takes a copy onto itself.
    pub async fn set_attributes(&self, node: &Arc<Node>, new: Attributes) -> Result<()> {
        let _paths_are_stable = self.folder_renames.read().await;
        let lane = self.lane(node)?;
        self.edit(&lane, |queue| {
            let (staged, place) = (node.staged(), node.place().ok_or(WriteError::ReadOnly)?);
            if let (Some(staged), Some(mtime)) = (&staged, new.mtime) {
                staged.open(false)?.set_modified(mtime.into())?;
            }
            let mut state = node.state();
            let old = state.attributes.unwrap_or_default();
            let merged = Attributes {
                mode: new.mode.or(old.mode),
                uid: new.uid.or(old.uid),
                gid: new.gid.or(old.gid),
                mtime: new.mtime.or(old.mtime),
            };
            (state.attributes, state.changed) = (Some(merged), Timestamp::now());
            let stays_local = staged.is_none() && (merged == old || self.is_scratch(&lane, &place.path));
            if state.unlinked || place.path.is_empty() || stays_local {
                return Ok(());
            }
            drop(state);
            let key = place.key(node.kind);
            let is_being_copied = queue.order.get(&key).is_some_and(|item| item.copy_from.is_some());
            match queue.edit(&key).filter(|_| staged.is_some() || node.kind == Kind::Folder) {
                Some(change) => {
                    change.generation += 1;
                    if change.writing.is_open {
                        return Ok(());
                    }
                    if let Some(staged) = staged.filter(|_| new.mtime.is_some()) {
                        (change.writing.whole_at, change.writing.is_sealed) = (stamp_of(&staged).ok(), false);
                        queue.unsealed.insert(key.clone());
                    }
                }
                None if is_being_copied => {
                    queue.edit(&key).into_iter().for_each(|change| change.generation += 1);
                    return Ok(());
                }
                None => {
                    let copy_from = (node.kind != Kind::Folder).then(|| key.clone());
                    self.put(&lane, queue, &place, node, base_of(node), Item { copy_from, ..Item::default() });
                }
            }
            self.close_and_schedule(queue, &key);
            Ok(())
        })
    }

    pub fn keep_object(&self, node: &Node) -> Option<KeyInUse> {
        let (lane, key) = (self.lane(node).ok()?, node.object()?.key);
        *lane.queue.lock().in_use.entry(key.clone()).or_default() += 1;
        Some(KeyInUse { lane, key })
    }

    /// Hands a staged file to a new inode, and leaves `node` as it was before it was staged. This is
    /// for when the kernel has tied the old inode to another backing file.
    pub async fn move_to_new_inode(&self, node: &Arc<Node>, before: Content) -> Result<()> {
        let _paths_are_stable = self.folder_renames.read().await;
        let (lane, place) = (self.lane(node)?, node.place().ok_or(WriteError::ReadOnly)?);
        self.edit(&lane, |queue| {
            let key = node.staged().and_then(|staged| queue.key_of(staged.id)).ok_or(WriteError::Busy)?;
            let successor = Node::new(node.source.clone(), None, "", self.namespace.new_entry(node.kind));
            *successor.state() = node.state().clone();
            queue.edit(&key).into_iter().for_each(|change| change.node = Some(successor.clone()));
            self.namespace.set_local(&place, Some(successor));
            let mut state = node.state();
            (state.content, state.unlinked) = (before, true);
            Ok(())
        })
    }
}

pub(super) fn check_kind(kind: Kind, wants_folder: bool) -> Result<()> {
    match (kind == Kind::Folder, wants_folder) {
        (true, false) => Err(WriteError::IsFolder),
        (false, true) => Err(WriteError::NotFolder),
        _ => Ok(()),
    }
}
