//! Telling the kernel what to drop from its caches.
//!
//! A notification may wait in the kernel for a lock whose holder waits for the daemon, and on many kernels not even a
//! kill ends that wait. If the daemon dies then, that thread lives on until the next daemon answers. So it has a table
//! of descriptors of its own, with only the device in it. Otherwise it would keep the cache folder locked, and no next
//! daemon could start.

use std::ffi::OsStr;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use fuser::{INodeNo, Notifier};
use rustix::io::Errno;

use super::self_access::keep_only_descriptor;
use crate::namespace::{Inode, InodeId, KernelInvalidation, Kind};

const FUSE_NOTIFY_INVAL_INODE: u32 = 2;
/// It came with Linux 6.18, and fuser does not have it.
const FUSE_NOTIFY_PRUNE: u32 = 9;
const HEADER_BYTES: usize = 16;

/// What the notifying thread has.
struct Device {
    notifier: Notifier,
    /// The session's, which the notifier keeps open.
    descriptor: RawFd,
}

impl Device {
    /// For what fuser lacks, or does not give the outcome of.
    fn notify(&self, code: u32, body: &[u8]) -> rustix::io::Result<()> {
        let length = (HEADER_BYTES + body.len()) as u32;
        let message = [&length.to_ne_bytes()[..], &code.to_ne_bytes(), &[0; 8], body].concat();
        // SAFETY: the descriptor is open for as long as `self.notifier` lives.
        rustix::io::write(unsafe { BorrowedFd::borrow_raw(self.descriptor) }, &message).map(drop)
    }

    /// The kernel forgets those of the inodes that nothing uses.
    fn prune(&self, inodes: &[InodeId]) -> rustix::io::Result<()> {
        fail::fail_point!("kernel-cannot-prune", |_| Err(Errno::INVAL));
        let count_and_padding = [inodes.len() as u32, 0, 0, 0].into_iter().flat_map(u32::to_ne_bytes);
        let body: Vec<u8> = count_and_padding.chain(inodes.iter().flat_map(|id| id.0.to_ne_bytes())).collect();
        self.notify(FUSE_NOTIFY_PRUNE, &body)
    }

    /// With a negative offset, the kernel drops only the inode's attributes.
    fn is_unknown(&self, inode: InodeId) -> bool {
        let body = [inode.0.to_ne_bytes(), (-1i64).to_ne_bytes(), [0; 8]];
        self.notify(FUSE_NOTIFY_INVAL_INODE, body.as_flattened()) == Err(Errno::NOENT)
    }
}

type Call = Box<dyn FnOnce(&Device) + Send>;

pub struct KernelNotifier {
    calls: Sender<Call>,
}

impl KernelNotifier {
    /// `descriptor` must be that of the notifier's session.
    pub fn start(notifier: Notifier, descriptor: RawFd) -> Self {
        let (calls, received) = channel::<Call>();
        std::thread::spawn(move || {
            let device = Device { notifier, descriptor };
            // SAFETY: from here on the thread runs only what `call` is given, which holds plain data.
            let _ = unsafe { keep_only_descriptor(descriptor) };
            for call in received {
                call(&device);
            }
        });
        Self { calls }
    }

    /// `work` must own no descriptor, and wake no task, since that writes to one.
    fn call<T: Send + 'static>(&self, work: impl FnOnce(&Device) -> T + Send + 'static) -> Option<T> {
        let (done, outcome) = channel();
        self.calls.send(Box::new(move |device| drop(done.send(work(device))))).ok()?;
        outcome.recv().ok()
    }

    /// Runs until the sender is dropped, or says to stop. It needs a thread of its own.
    pub fn run(&self, invalidations: Receiver<KernelInvalidation>) {
        for invalidation in invalidations {
            match invalidation {
                KernelInvalidation::Name { parent, name, pending } => {
                    fail::fail_point!("telling-kernel");
                    self.call(move |Device { notifier, .. }| {
                        let parent = INodeNo(parent.0);
                        let name = OsStr::new(&name);
                        notifier.expire_entry(parent, name).or_else(|_| notifier.inval_entry(parent, name))
                    });
                    drop(pending);
                }
                KernelInvalidation::NameAndMounts { parent, name } => self.drop_name(parent, name),
                KernelInvalidation::Pages(inode, bytes) => {
                    let length = (bytes.end - bytes.start) as i64;
                    self.call(move |device| device.notifier.inval_inode(INodeNo(inode.0), bytes.start as i64, length));
                }
                KernelInvalidation::Unused(inodes) => {
                    let ids: Vec<InodeId> = inodes.iter().map(|inode| inode.id).collect();
                    if self.call(move |device| device.prune(&ids)) != Some(Ok(())) {
                        self.drop_names_of_files(&inodes);
                    }
                }
                KernelInvalidation::Question(inodes, answer) => {
                    let unknown = self.call(|device| inodes.into_iter().filter(|id| device.is_unknown(*id)).collect());
                    let _ = answer.send(unknown.unwrap_or_default());
                }
                KernelInvalidation::Barrier(passed) => {
                    let _ = passed.send(());
                }
                KernelInvalidation::Stop(stopped) => {
                    let _ = stopped.send(());
                    return;
                }
            }
        }
    }

    fn drop_name(&self, parent: InodeId, name: String) {
        self.call(move |device| device.notifier.inval_entry(INodeNo(parent.0), OsStr::new(&name)));
    }

    /// Dropping its name makes an older kernel forget an inode. Folders are left alone, because that would also take
    /// away a program's working folder, and whatever is mounted on one.
    fn drop_names_of_files(&self, inodes: &[Arc<Inode>]) {
        for link in inodes.iter().filter(|inode| inode.kind != Kind::Folder).filter_map(|inode| inode.link()) {
            self.drop_name(link.parent.id, link.name.into());
        }
    }
}
