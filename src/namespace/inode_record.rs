//! Between an inode and its record in the hand-over state.

use std::sync::Arc;

use super::info::{FileInfo, InodeId, Kind};
use super::inode::{Inode, InodeContent, InodeState};
use super::source::Source;
use crate::clock::Timestamp;
use crate::handover::records::{AttributesRecord, ContentRecord, InodeRecord, KindRecord, PlaceRecord};
use crate::staging::{StagedFile, StagedId};
use crate::store::{Attributes, ObjectVersion};

fn content_record(content: &InodeContent) -> ContentRecord {
    let stored = |key: Option<&str>, version: &ObjectVersion| ContentRecord::Stored {
        key: key.map(Into::into),
        etag: version.etag().into(),
        size: version.size,
    };
    match content {
        InodeContent::Clean(version) => stored(None, version),
        InodeContent::Elsewhere(at) => stored(Some(at.key()), &at.version),
        InodeContent::Staged(file) => ContentRecord::Staged { file: file.id.0 },
    }
}

/// `state` must be the inode's.
pub fn record_of(inode: &Inode, state: &InodeState, revision: u64) -> InodeRecord {
    let attributes = state.attributes.map(|Attributes { mode, uid, gid, mtime }| AttributesRecord {
        mode,
        uid,
        gid,
        mtime: mtime.map(|time| time.0),
    });
    InodeRecord {
        id: inode.id.0,
        revision,
        kind: match inode.kind {
            Kind::File => KindRecord::File,
            Kind::Symlink => KindRecord::Symlink,
            Kind::Folder => KindRecord::Folder,
        },
        place: match state.link() {
            Some(link) => PlaceRecord::In { parent: link.parent.id.0, name: link.name.clone() },
            None => PlaceRecord::Root { source: inode.source.as_ref().map(|source| source.id) },
        },
        content: content_record(&state.content),
        modified: state.modified.0,
        changed: state.changed.0,
        attributes,
        unlinked: state.unlinked,
        is_replaced: state.is_replaced,
        made_here: state.made_here,
        written_in: state.written_in,
        has_stale_pages: state.has_stale_pages,
        was_fsynced: state.was_fsynced,
    }
}

/// `parent` is `None` for a root. `staged` gives the staged file with an id.
pub fn inode_of(
    record: &InodeRecord,
    source: Option<Arc<Source>>,
    parent: Option<&Arc<Inode>>,
    staged: impl FnOnce(StagedId) -> Arc<StagedFile>,
) -> Arc<Inode> {
    let kind = match record.kind {
        KindRecord::File => Kind::File,
        KindRecord::Symlink => Kind::Symlink,
        KindRecord::Folder => Kind::Folder,
    };
    let attributes = record.attributes.map(|AttributesRecord { mode, uid, gid, mtime }| Attributes {
        mode,
        uid,
        gid,
        mtime: mtime.map(Timestamp),
    });
    let modified = Timestamp(record.modified);
    let info = FileInfo { inode: InodeId(record.id), kind, version: ObjectVersion::default(), modified, attributes };
    let inode = Inode::new(source, info);
    let mut state = inode.state();
    if let (Some(parent), PlaceRecord::In { name, .. }) = (parent, &record.place) {
        inode.set_link(&mut state, parent, name);
    }
    state.content = match &record.content {
        ContentRecord::Stored { key: None, etag, size } => InodeContent::Clean(ObjectVersion::new(etag, *size)),
        ContentRecord::Stored { key: Some(key), etag, size } => {
            InodeContent::elsewhere(key, ObjectVersion::new(etag, *size))
        }
        ContentRecord::Staged { file } => InodeContent::Staged(staged(StagedId(*file))),
    };
    state.changed = Timestamp(record.changed);
    state.unlinked = record.unlinked;
    state.is_replaced = record.is_replaced;
    state.made_here = record.made_here;
    state.written_in = record.written_in;
    state.has_stale_pages = record.has_stale_pages;
    state.was_fsynced = record.was_fsynced;
    drop(state);
    inode
}
