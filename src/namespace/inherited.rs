//! The inodes that the kernel got from earlier daemons of the mount, until their volumes take them up.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::info::{InodeId, Kind};
use super::inode::Inode;
use super::inode_record::inode_of;
use super::inode_table::InodeTable;
use super::source::Source;
use crate::handover::records::{ContentRecord, InodeRecord, PlaceRecord};
use crate::handover::{CommittedSteps, Handover, Record};
use crate::staging::{StagedFile, StagedId, Staging};

/// Each inode is as it was after the last step that the journal has.
#[derive(Default)]
pub struct InheritedInodes {
    roots: Vec<(InodeRecord, Record)>,
    by_parent: BTreeMap<u64, Vec<(InodeRecord, Record)>>,
    staged: BTreeMap<StagedId, Arc<StagedFile>>,
    unlinked_files: Vec<Arc<StagedFile>>,
    highest_id: u64,
}

impl InheritedInodes {
    pub fn load(handover: &Handover, committed: &CommittedSteps, staging: &Staging) -> Self {
        let records = handover.inherit::<InodeRecord>();
        let mut order: Vec<_> =
            records.iter().zip(0..).map(|((inode, _), at)| (inode.id, inode.revision, at)).collect();
        order.sort_unstable();
        let mut counts = vec![false; records.len()];
        for revisions in order.chunk_by(|one, next| one.0 == next.0) {
            let mut newest_first = revisions.iter().rev().map(|(_, _, at): &(_, _, usize)| *at).peekable();
            // Lookups are counted in the newest record alone, and have happened whatever becomes of its step.
            let lookups = newest_first.peek().map_or(0, |newest| records[*newest].1.counter());
            if let Some(at) = newest_first.find(|at| committed.is_committed(&records[*at].1)) {
                records[at].1.set_counter(lookups);
                counts[at] = true;
            }
        }
        let mut inherited = Self { highest_id: order.last().map_or(0, |(id, ..)| *id), ..Self::default() };
        for ((inode, record), counts) in records.into_iter().zip(counts) {
            if let Some(record) = committed.keep_if_committed(record).filter(|_| counts) {
                inherited.add(inode, record, staging);
            }
        }
        inherited
    }

    fn add(&mut self, inode: InodeRecord, record: Record, staging: &Staging) {
        if let ContentRecord::Staged { file } = inode.content {
            let file = self.staged.entry(StagedId(file)).or_insert_with(|| staging.file(StagedId(file)));
            if inode.unlinked {
                self.unlinked_files.push(file.clone());
            }
        }
        match inode.place {
            PlaceRecord::Root { .. } => self.roots.push((inode, record)),
            PlaceRecord::In { parent, .. } => self.by_parent.entry(parent).or_default().push((inode, record)),
        }
    }

    pub fn highest_id(&self) -> InodeId {
        InodeId(self.highest_id)
    }

    /// The staged files of inodes that have no name. The journal need not know them.
    pub fn unlinked_files(&self) -> &[Arc<StagedFile>] {
        &self.unlinked_files
    }

    fn root_position(&self, source: &Source) -> Option<usize> {
        self.roots.iter().position(|(root, _)| root.place == PlaceRecord::Root { source: Some(source.id) })
    }

    /// The id by which the kernel knows a source's folder.
    pub fn root_of(&self, source: &Source) -> Option<InodeId> {
        Some(InodeId(self.roots[self.root_position(source)?].0.id))
    }

    /// Puts the inodes of a source into the table, and returns them.
    pub fn adopt(&mut self, source: &Arc<Source>, table: &InodeTable) -> Vec<Arc<Inode>> {
        let mut adopted = Vec::new();
        if let Some(position) = self.root_position(source) {
            let (root, record) = self.roots.swap_remove(position);
            adopted.push(self.adopt_one(source, None, &root, record, table));
        }
        let mut folders = match table.get(InodeId::ROOT) {
            Some(root) if root.source.is_some() => vec![root],
            _ => adopted.clone(),
        };
        while let Some(folder) = folders.pop() {
            for (inode, record) in self.by_parent.remove(&folder.id.0).unwrap_or_default() {
                let inode = self.adopt_one(source, Some(&folder), &inode, record, table);
                if inode.kind == Kind::Folder {
                    folders.push(inode.clone());
                }
                adopted.push(inode);
            }
        }
        adopted
    }

    fn adopt_one(
        &self,
        source: &Arc<Source>,
        parent: Option<&Arc<Inode>>,
        kept: &InodeRecord,
        record: Record,
        table: &InodeTable,
    ) -> Arc<Inode> {
        let inode = inode_of(kept, Some(source.clone()), parent, |file| self.staged[&file].clone());
        table.adopt(inode.clone(), kept.revision, record);
        inode
    }
}
