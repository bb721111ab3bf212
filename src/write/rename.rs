//! Renames. One journal write turns a whole tree into puts at the new keys and deletes at the old,
//! so a rename is atomic on this mount and is resumed after a crash.

use std::sync::Arc;

use tokio::task::block_in_place;

use super::names::{base_of, check_key, check_kind, child_of};
use super::queue::Queue;
use super::{Durability, Lane, Result, WriteError, Writer};
use crate::clock::Timestamp;
use crate::namespace::{Content, Kind, Named, Node, Place};
use crate::store::Expect;

/// Past this the caller gets EXDEV, and `mv` then moves the files one by one.
const MAX_RENAMED_ENTRIES: usize = 100_000;

pub struct Rename<'a> {
    pub from: (&'a Arc<Node>, &'a str),
    pub to: (&'a Arc<Node>, &'a str),
    pub may_replace: bool,
}

struct Move {
    from: Place,
    to: Place,
    named: Named,
}

struct Renamed {
    nodes: Vec<Arc<Node>>,
    replaced: Option<Arc<Node>>,
    /// An object's only copy, or acknowledged bytes, depend on the journal's record of this.
    must_be_durable: bool,
}

enum Outcome {
    Done(Renamed),
    /// An earlier rename's copy has to finish first. That keeps copies from ever forming a cycle.
    After(String),
}

impl Writer {
    pub async fn rename(&self, rename: Rename<'_>) -> Result<()> {
        if rename.from.0.source.as_ref().map(Arc::as_ptr) != rename.to.0.source.as_ref().map(Arc::as_ptr) {
            return Err(WriteError::CrossesSources);
        }
        let lane = self.lane(rename.from.0)?;
        let renamed = loop {
            match self.try_rename(&lane, &rename).await? {
                Outcome::Done(renamed) => break renamed,
                Outcome::After(key) => self.wait_for_key(&lane, &key).await?,
            }
        };
        super::crash_point("renamed");
        let fsynced: Vec<_> = renamed.nodes.iter().filter(|node| self.fsynced.contains_key(&node.id)).collect();
        let staged: Vec<_> = fsynced.iter().filter_map(|node| node.staged()).collect();
        let mut durable = Ok(());
        if renamed.must_be_durable || !fsynced.is_empty() {
            durable =
                block_in_place(|| self.journal.sync_files(staged.iter().map(|file| &**file))).map_err(WriteError::from);
            durable = durable.and(self.save_durably(&lane));
        }
        renamed.replaced.iter().for_each(|node| self.dispose(node));
        durable?;
        if self.settings.fsync == Durability::Store && !fsynced.is_empty() {
            // All at once, since the waits below come one by one.
            let keys = renamed.nodes.iter().filter_map(|node| Some(node.place()?.key(node.kind)));
            self.edit(&lane, |queue| keys.for_each(|key| queue.hurry(&key)));
        }
        for node in fsynced {
            self.make_durable(node, self.settings.fsync).await?;
        }
        Ok(())
    }

    async fn try_rename(&self, lane: &Lane, rename: &Rename<'_>) -> Result<Outcome> {
        let places =
            || Ok::<_, WriteError>((child_of(rename.from.0, rename.from.1)?, child_of(rename.to.0, rename.to.1)?));
        let (from, to) = places()?;
        let is_folder = self.namespace.peek(&from).ok_or(WriteError::NotFound)?.entry.kind == Kind::Folder;
        if let Some(target) = self.namespace.peek(&to) {
            if !rename.may_replace {
                return Err(WriteError::Exists);
            }
            check_kind(target.entry.kind, is_folder)?;
            if is_folder { self.check_empty(&to).await? } else { self.namespace.confirm(&to).await }
        }
        let _paths_are_stable = match is_folder {
            true => (Some(self.folder_renames.write().await), None),
            false => (None, Some(self.folder_renames.read().await)),
        };
        let (from, to) = places()?;
        let moves = self.plan(from, to).await?;
        self.edit(lane, |queue| self.apply(lane, queue, rename, moves))
    }

    /// The renamed name itself comes first.
    async fn plan(&self, from: Place, to: Place) -> Result<Vec<Move>> {
        let named = self.namespace.peek(&from).ok_or(WriteError::NotFound)?;
        check_key(&to, named.entry.kind)?;
        let mut walk = (named.entry.kind == Kind::Folder).then(|| self.namespace.walk(from.clone(), Timestamp::now()));
        let mut moves = vec![Move { from: from.clone(), to: to.clone(), named }];
        while let Some(walk) = &mut walk
            && let Some((place, named)) = walk.next().await
        {
            let (named, to) = (named?, to.child(&place.path[from.path.len() + 1..]));
            if !to.source.store.key_fits(&to.key(named.entry.kind)) {
                return Err(WriteError::NameTooLong);
            }
            if moves.len() == MAX_RENAMED_ENTRIES {
                return Err(WriteError::CrossesSources);
            }
            moves.push(Move { from: place, to, named });
        }
        Ok(moves)
    }

    fn apply(&self, lane: &Lane, queue: &mut Queue, rename: &Rename<'_>, moves: Vec<Move>) -> Result<Outcome> {
        // An upload may have finished since the plan was made.
        let current =
            |it: &Move| self.node_of(&it.from, &self.namespace.peek(&it.from).unwrap_or_else(|| it.named.clone()));
        let mut moves: Vec<(Arc<Node>, Move)> = moves.into_iter().map(|it| (current(&it), it)).collect();
        for (node, Move { from, to, .. }) in &moves {
            let (old_key, new_key) = (from.key(node.kind), to.key(node.kind));
            if queue.order.get(&old_key).is_some_and(|item| item.copy_from.is_some()) {
                return Ok(Outcome::After(old_key));
            }
            if node.kind != Kind::Folder && node.staged().is_none() {
                if let Some(copy) = queue.order.copy_of(&new_key) {
                    return Ok(Outcome::After(copy.to_owned()));
                }
                if self.is_scratch(lane, &new_key) {
                    return Err(WriteError::CrossesSources);
                }
            }
        }
        let (root, target) = (moves[0].0.clone(), moves[0].1.to.clone());
        let replaced = self.namespace.peek(&target).map(|named| self.node_of(&target, &named));
        let (mut base, mut must_be_durable) = (Expect::Nothing, false);
        if let Some(replaced) = &replaced {
            check_kind(replaced.kind, root.kind == Kind::Folder)?;
            must_be_durable = queue.get(&target.key(replaced.kind)).is_some_and(|change| change.writing.was_fsynced);
            if must_be_durable {
                // The acknowledged bytes are about to go, so what replaces them must be as safe.
                self.fsynced.insert(root.id, ());
            }
            must_be_durable |= queue.get(&target.key(replaced.kind)).is_some_and(|change| change.writing.is_sealed);
            let replaced_base = base_of(replaced);
            self.orphan(queue, &target, replaced);
            if replaced.kind == root.kind {
                base = replaced_base;
            } else {
                self.delete(lane, queue, &target, replaced.kind, replaced_base);
            }
        }
        if root.kind == Kind::Folder {
            self.namespace.note_new_folder(&target);
        }
        // Markers go last, so that they wait for the rest.
        moves.sort_by_key(|(_, it)| self.item(lane, &it.to.path).is_marker);
        let old_bases: Vec<Expect> = moves.iter().map(|(node, _)| base_of(node)).collect();
        for (node, it) in &moves {
            must_be_durable |= node.staged().is_none();
            self.put_moved(
                lane,
                queue,
                node,
                it,
                if Arc::ptr_eq(node, &root) { base.clone() } else { Expect::Nothing },
            );
        }
        for ((node, it), old_base) in moves.iter().zip(old_bases) {
            self.delete(lane, queue, &it.from, node.kind, old_base);
        }
        let mut state = root.state();
        (state.parent, state.name, state.changed) = (Some(rename.to.0.clone()), rename.to.1.into(), Timestamp::now());
        drop(state);
        self.touch_folder(lane, queue, rename.from.0, !Arc::ptr_eq(rename.from.0, rename.to.0));
        self.touch_folder(lane, queue, rename.to.0, false);
        Ok(Outcome::Done(Renamed {
            nodes: moves.into_iter().map(|(node, _)| node).collect(),
            replaced,
            must_be_durable,
        }))
    }

    fn put_moved(&self, lane: &Lane, queue: &mut Queue, node: &Arc<Node>, Move { from, to, .. }: &Move, base: Expect) {
        let old_key = from.key(node.kind);
        let mut item = self.item(lane, &to.path);
        item.owed_since = queue.order.get(&old_key).and_then(|old| old.owed_since);
        let mut state = node.state();
        if let (Content::Clean(version), Kind::File | Kind::Symlink) = (&state.content, node.kind) {
            state.content = Content::Elsewhere(Box::new((old_key.clone(), version.clone())));
            (item.copy_from, item.owed_since) = (Some(old_key.clone()), None);
        }
        drop(state);
        let old = queue.get(&old_key).filter(|_| node.staged().is_some());
        let carried = old.map(|old| (old.writing, old.flushed, old.trouble.clone(), old.base != Expect::Nothing));
        let inherits_debt =
            queue.order.get(&to.key(node.kind)).is_some_and(|it| !it.is_delete && it.owed_since.is_some());
        let key = self.put(lane, queue, to, node, base, item);
        if let Some((writing, flushed, trouble, had_object)) = carried
            && let Some(change) = queue.edit(&key)
        {
            // A conflict was about the old key; a torn file is torn under any name.
            change.trouble = trouble.filter(|trouble| trouble.standing == super::Standing::Interrupted);
            // Only a debt that a mere flush made may lapse.
            (change.writing, change.flushed) = (writing, flushed.filter(|_| !had_object && !inherits_debt));
            queue.unsealed.insert(key.clone());
            // An open file owes nothing yet, unless its old object is about to be deleted.
            if writing.is_open && !had_object {
                return queue.schedule(&key, if writing.is_log { self.settings.log_interval } else { super::SETTLE });
            }
        }
        self.close_and_schedule(queue, &key);
    }
}
