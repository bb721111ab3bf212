//! Telling the kernel what to drop from its caches.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use fuser::{INodeNo, Notifier};

use crate::namespace::{Inode, KernelInvalidation, Kind};

/// It came with Linux 6.18, and fuser does not have it.
const FUSE_NOTIFY_PRUNE: u32 = 9;
/// The header of every message, and then a count with its padding.
const PRUNE_HEADER_BYTES: usize = 32;

pub struct KernelNotifier {
    pub notifier: Notifier,
    /// The session's `/dev/fuse`.
    pub device: OwnedFd,
}

impl KernelNotifier {
    /// Runs until the sender is dropped. A notification blocks until the folder's lock is free, so this needs a thread
    /// of its own.
    pub fn run(&self, invalidations: Receiver<KernelInvalidation>) {
        let notifier = &self.notifier;
        for invalidation in invalidations {
            match invalidation {
                KernelInvalidation::Name { parent, name } => {
                    let parent = INodeNo(parent.0);
                    let name = OsStr::new(&name);
                    let _ = notifier.expire_entry(parent, name).or_else(|_| notifier.inval_entry(parent, name));
                }
                KernelInvalidation::NameAndMounts { parent, name } => {
                    let _ = notifier.inval_entry(INodeNo(parent.0), OsStr::new(&name));
                }
                KernelInvalidation::Pages(inode, bytes) => {
                    let _ =
                        notifier.inval_inode(INodeNo(inode.0), bytes.start as i64, (bytes.end - bytes.start) as i64);
                }
                KernelInvalidation::Unused(inodes) => {
                    if self.prune(&inodes).is_err() {
                        self.drop_names_of_files(&inodes);
                    }
                }
                KernelInvalidation::Barrier(passed) => {
                    let _ = passed.send(());
                }
            }
        }
    }

    /// The kernel forgets those of the inodes that nothing uses.
    fn prune(&self, inodes: &[Arc<Inode>]) -> rustix::io::Result<()> {
        fail::fail_point!("kernel-cannot-prune", |_| Err(rustix::io::Errno::INVAL));
        let length = PRUNE_HEADER_BYTES + inodes.len() * size_of::<u64>();
        let mut message = Vec::with_capacity(length);
        for word in [length as u32, FUSE_NOTIFY_PRUNE, 0, 0, inodes.len() as u32, 0, 0, 0] {
            message.extend(word.to_ne_bytes());
        }
        message.extend(inodes.iter().flat_map(|inode| inode.id.0.to_ne_bytes()));
        rustix::io::write(&self.device, &message).map(drop)
    }

    /// Dropping its name makes an older kernel forget an inode. Folders are left alone, because that would also take
    /// away a program's working folder, and whatever is mounted on one.
    fn drop_names_of_files(&self, inodes: &[Arc<Inode>]) {
        for inode in inodes.iter().filter(|inode| inode.kind != Kind::Folder) {
            if let Some(link) = inode.link() {
                let _ = self.notifier.inval_entry(INodeNo(link.parent.id.0), OsStr::new(&*link.name));
            }
        }
    }
}
