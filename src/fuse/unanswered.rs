//! The requests that a daemon has read and not answered when it dies. Their callers wait, and cannot be killed.
//!
//! From Linux 6.9 the kernel sends them again when it is asked to. Before that, all that the next daemon can do is to
//! fail them, for which it must know their ids.

use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use fuser::{InitFlags, Request};

use super::connection::Connection;
use crate::handover::records::RequestRecord;
use crate::handover::{Handover, Record};

const FUSE_NOTIFY_RESEND: i32 = 7;
/// The kernel sets this in the id of a request that it sends again.
const RESENT: u64 = 1 << 63;
/// The kernel counts its requests in twos.
const ID_STEP: usize = 2;
/// A request that has no record is on a FUSE thread, and so its id is within this of the latest.
const NEARBY_IDS: u64 = 1 << 16;

/// The same each time that the request is sent.
pub fn id_of(request: &Request) -> u64 {
    request.request_id().0 & !RESENT
}

pub fn is_resent(request: &Request) -> bool {
    request.request_id().0 & RESENT != 0
}

/// Writes a message that is only a header. With the id 0 it is a notification.
fn write_header(device: BorrowedFd<'_>, code: i32, id: u64) -> bool {
    let message = [&16u32.to_ne_bytes()[..], &code.to_ne_bytes(), &id.to_ne_bytes()].concat();
    rustix::io::write(device, &message).is_ok()
}

fn can_resend(connection: &Connection) -> bool {
    fail::fail_point!("kernel-cannot-resend", |_| false);
    connection.offers(InitFlags::FUSE_HAS_RESEND)
}

/// On a kernel that can resend, it records nothing.
pub struct UnansweredRequests {
    can_resend: bool,
    handover: Arc<Handover>,
    /// The connection's record. A daemon that takes over a drain needs it too, so it outlasts the session.
    latest: ManuallyDrop<Record>,
}

impl UnansweredRequests {
    pub fn new(connection: &Connection, record: Record, handover: Arc<Handover>) -> Self {
        Self { can_resend: can_resend(connection), handover, latest: ManuallyDrop::new(record) }
    }

    pub fn record_arrival(&self, request: &Request) {
        if !self.can_resend {
            self.latest.set_counter(id_of(request));
        }
    }

    /// For a request that leaves its FUSE thread. Keep the record until it has been answered.
    pub fn record_wait(&self, id: u64) -> Record {
        if self.can_resend { Record::default() } else { self.handover.keep(id, &RequestRecord { id }) }
    }

    /// Deals with those of earlier daemons, before this one reads any. Returns the ids of the ones that it has failed.
    pub fn resend_or_fail(&self, device: BorrowedFd<'_>) -> Vec<u64> {
        if self.can_resend {
            // It fails only if the mount has ended.
            write_header(device, FUSE_NOTIFY_RESEND, 0);
            return Vec::new();
        }
        let waiting = self.handover.inherit::<RequestRecord>();
        let latest = self.latest.counter();
        let nearby = (latest.saturating_sub(NEARBY_IDS).max(ID_STEP as u64)..latest + NEARBY_IDS).step_by(ID_STEP);
        // The kernel takes an answer only for a request that has been read and is still waiting.
        let ids = waiting.iter().map(|(request, _)| request.id).chain(nearby);
        let failed: Vec<u64> = ids.filter(|id| write_header(device, -libc::EIO, *id)).collect();
        if !failed.is_empty() {
            let calls = failed.len();
            tracing::warn!(calls, "calls that were under way have failed; from Linux 6.9 they would have been resumed");
        }
        failed
    }
}
