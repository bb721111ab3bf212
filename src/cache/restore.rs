//! Filling in an entry from its row, when it enters the working set.

use super::block::{BlockIndex, blocks_of};
use super::disk::FileLocation;
use super::entries::Entries;
use super::file::CachedFile;
use super::footprint_of_blocks;
use super::index::{EntryRow, Saved};
use super::policy::RecentUses;
use crate::catalog;
use crate::runtime::Blocking;

/// Nobody else uses the entry meanwhile. If the index cannot be read, the entry stays empty, and can take no block.
pub fn restore(io: &Blocking, entries: &Entries, file: &CachedFile) {
    if let Err(error) = try_restore(io, entries, file) {
        tracing::warn!(address = &*file.address, %error, "cannot look a file up in the cache's index");
    }
}

fn try_restore(io: &Blocking, entries: &Entries, file: &CachedFile) -> catalog::Result<()> {
    let saved = entries.index.read(io, file.name())?;
    match &saved {
        Saved::Unknown | Saved::Nothing => {}
        Saved::History(times) => file.account().recent_uses = RecentUses::from_times(*times),
        Saved::File(row) => restore_file(io, entries, file, row)?,
    }
    file.account().saved = saved;
    Ok(())
}

fn restore_file(io: &Blocking, entries: &Entries, file: &CachedFile, row: &EntryRow) -> catalog::Result<()> {
    // If its disk is not among this mount's, the entry is empty, and saving it removes the row.
    let Some(disk) = entries.disks.with_folder(row.folder_id) else { return Ok(()) };
    let location = FileLocation { id: row.id, disk };
    let blocks = entries.index.blocks(io, row.id, file.size, row.is_complete())?;
    file.restore(location, row, &blocks);
    let class = file.account().class;
    file.account().is_invalidated = entries.rules.get(class).never_cache;

    // The sums have counted it as its row says, and the rules and pins may have changed since that was written.
    let counted_class = entries.rules.class_with(row.filing.rule);
    if counted_class != Some(class) {
        entries.accounts().reclassify(counted_class, class, row.counted_bytes);
    }
    entries.apply_pins(file);
    if !row.is_complete() {
        free_unrecorded_blocks(io, entries, file, location, footprint_of_blocks(&blocks, file.size));
    }
    Ok(())
}

/// A block whose write failed, or was cut off by a crash, has no digest. It may still take space, and be counted.
fn free_unrecorded_blocks(io: &Blocking, entries: &Entries, file: &CachedFile, at: FileLocation, recorded_bytes: u64) {
    if entries.disks.bytes_taken(io, at) > recorded_bytes {
        let state = file.state();
        let unrecorded: Vec<BlockIndex> = blocks_of(&(0..file.size)).filter(|block| !state.has(*block)).collect();
        drop(state);
        // If this fails, they take space until they are fetched again or the file is evicted.
        let _ = entries.disks.punch_holes(io, at, &unrecorded);
    }
    if file.account().bytes > recorded_bytes {
        entries.shrink(file, |account| account.bytes - recorded_bytes);
    }
}
