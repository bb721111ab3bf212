//! What must follow when the store turns out to have replaced or removed something.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::info::FileInfo;
use super::inode_table::InodeTable;
use super::kernel::KernelCache;
use super::metadata::{MetadataCache, Replaced};
use super::running::RunningListings;
use super::source::SourcePath;
use crate::cache::Cache;
use crate::runtime::Blocking;

/// Takes an old version out of the kernel's cache of names, the metadata cache and the cache of data. Handles that have
/// it open are left alone: they read that version for as long as it can be had.
pub struct Invalidator {
    metadata: Arc<MetadataCache>,
    running: Arc<RunningListings>,
    inodes: Arc<InodeTable>,
    kernel: Arc<KernelCache>,
    cache: Arc<Cache>,
    spares_data: AtomicBool,
}

impl Invalidator {
    pub fn new(
        metadata: Arc<MetadataCache>,
        running: Arc<RunningListings>,
        inodes: Arc<InodeTable>,
        kernel: Arc<KernelCache>,
        cache: Arc<Cache>,
    ) -> Self {
        Self { metadata, running, inodes, kernel, cache, spares_data: false.into() }
    }

    /// From now on old versions stay in the cache of data, until they are evicted.
    pub fn spare_data(&self) {
        self.spares_data.store(true, Relaxed);
    }

    /// Has the kernel look a name up again, for its attributes.
    pub fn expire_name(&self, info: &FileInfo) {
        if let Some(inode) = self.inodes.get(info.inode) {
            self.kernel.invalidate(&inode);
        }
    }

    /// The same, for a name that stands for another inode now.
    pub fn invalidate_name(&self, info: &FileInfo) {
        if let Some(inode) = self.inodes.get(info.inode) {
            inode.state().is_replaced = true;
            self.inodes.save(inode.id);
            self.kernel.invalidate(&inode);
        }
    }

    pub fn invalidate(&self, io: &Blocking, Replaced { path, info, keeps_inode }: Replaced) {
        if keeps_inode {
            return self.expire_name(&info);
        }
        self.invalidate_name(&info);
        if info.is_folder() {
            self.drop_tree(io, &path, |file| self.invalidate(io, file));
        } else if !self.spares_data.load(Relaxed) {
            let object = path.object(info.kind, info.version);
            self.cache.invalidate(io, &object.address(), &object.version);
        }
    }

    /// Forgets everything below a folder. No listing may confirm the absence of the names that this removes, not even
    /// one that is still running.
    pub fn drop_tree(&self, io: &Blocking, folder: &SourcePath, each_file: impl FnMut(Replaced)) {
        self.metadata.drop_listings(io, folder);
        self.metadata.drop_names(io, folder, each_file);
        self.metadata.markers.drop_tree(io, folder);
        for listing in self.running.within(folder) {
            self.metadata.invalidate_running_listing(io, &listing.folder, &listing.is_invalidated);
        }
        // Those that ended while the names were being dropped.
        self.metadata.drop_listings(io, folder);
    }
}
