//! Rows of files that do not exist, to measure an index that is larger than any disk at hand could hold.

use std::sync::Arc;

use super::block::{BlockIndex, Digest};
use super::disk::DiskIndex;
use super::file::{BlockState, CachedFile, EntryName};
use super::index::Saved;
use super::policy::Usage;
use super::{Cache, footprint};
use crate::clock::Timestamp;
use crate::runtime::Blocking;
use crate::store::{ObjectVersion, Principal};

/// Writes the rows that caching a small file at each address would, in the same way.
pub fn make_up_files(io: &Blocking, cache: &Cache, addresses: impl Iterator<Item = String>) -> anyhow::Result<()> {
    let entries = &cache.entries;
    let disk = DiskIndex(0);
    let version = ObjectVersion::new("made-up", 9);
    for address in addresses {
        let file = Arc::new(CachedFile::new(EntryName::new(&address, &version), entries.rules.class_of(&address)));
        let now = Timestamp::now().0;
        entries.accounts().reserve(disk, footprint(file.size));
        entries.update(&file, |account| {
            account.disk = Some(disk);
            account.bytes = footprint(file.size);
            account.usage = Usage { admitted: now, last_used: now, uses: 0 };
            account.saved = Saved::Nothing;
        });
        let mut state = file.state();
        state.set_location(entries.disks.new_location(disk));
        state.set_block(BlockIndex(0), BlockState::Reserved);
        state.readers.insert(Principal::NODE);
        drop(state);
        let digest = (BlockIndex(0), Digest(blake3::hash(address.as_bytes()).into()));
        anyhow::ensure!(entries.index.writer(io).add_blocks(&file, &version, &[digest]), "the index takes no more");
    }
    Ok(())
}
