//! The locks that this node has been granted, their lease, and how much of them the server knows.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::Notify;

use super::LEASE;
use crate::clock::{Instant, Timestamp};
use crate::group::wire::{Ballot, FileLock};
use crate::handover::records::LeaseRecord;
use crate::handover::{Handover, Record};

struct Lease {
    /// It stays the same for as long as the lease is renewed in time.
    id: u64,
    ends: Instant,
    record: Record,
}

/// What one call tells the server.
pub struct Report {
    pub sequence: u64,
    pub follows: Option<Ballot>,
    pub files: BTreeMap<String, Vec<FileLock>>,
}

/// Invariant: there are locks only while there is a lease. Every method first ends a lease that has run out.
#[derive(Default)]
pub struct Grants {
    lease: Option<Lease>,
    /// By address, and then by the number of the grant.
    files: BTreeMap<String, BTreeMap<u64, FileLock>>,
    /// Grants, changes and reports all take their numbers from this.
    last_number: u64,
    /// The server that has all the locks, apart from those of the `changed` files.
    told: Option<Ballot>,
    /// By address: the number of its latest change.
    changed: BTreeMap<String, u64>,
    /// The reply to an earlier report than this does not say what the server knows now.
    reset_at: u64,
    /// While the server lacks something: when that ceases to matter, since any lease has run out.
    unsynced_until: Option<Instant>,
    handover: Arc<Handover>,
    /// It wakes the task that tells the server.
    pub wake: Arc<Notify>,
}

impl Grants {
    /// Goes on with the lease of the mount's earlier daemon, and keeps it for the next.
    pub fn take_over(&mut self, handover: Arc<Handover>) {
        for (LeaseRecord { id }, record) in handover.inherit::<LeaseRecord>() {
            // The monotonic clock cannot be stored. A step of the other one is limited to a lease.
            let left = Timestamp(record.counter() as i64).since(Timestamp::now()).min(LEASE);
            self.lease = Some(Lease { id, ends: Instant::now() + left, record });
        }
        self.handover = handover;
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    fn lease_id(&mut self) -> Option<u64> {
        if self.lease.as_ref().is_some_and(|lease| lease.ends <= Instant::now()) {
            self.lose_lease();
        }
        self.lease.as_ref().map(|lease| lease.id)
    }

    pub fn has_lease(&mut self, id: u64) -> bool {
        self.lease_id() == Some(id)
    }

    pub fn lose_lease(&mut self) {
        self.lease = None;
        self.told = None;
        let lost = std::mem::take(&mut self.files);
        if let Some(first) = lost.keys().next() {
            tracing::warn!(
                files = lost.len(),
                first,
                "this node has lost its file locks: it could not renew their lease"
            );
            self.record_new_server();
        }
    }

    /// Whether this node has locks, or the server may believe so.
    pub fn is_in_use(&mut self) -> bool {
        self.lease_id();
        !self.files.is_empty() || self.is_unsynced()
    }

    pub fn is_unsynced(&mut self) -> bool {
        if self.unsynced_until.take_if(|until| *until <= Instant::now()).is_some() {
            self.told = None;
            self.changed.clear();
        }
        self.unsynced_until.is_some()
    }

    fn mark_unsynced(&mut self) -> u64 {
        self.unsynced_until = Some(Instant::now() + LEASE);
        self.wake.notify_one();
        self.next_number()
    }

    /// The next report will have everything.
    pub fn record_new_server(&mut self) {
        self.told = None;
        self.reset_at = self.mark_unsynced();
    }

    /// The server's idea of a file may be wrong from now on.
    pub fn record_change(&mut self, address: &str) {
        let number = self.mark_unsynced();
        self.changed.insert(address.to_owned(), number);
    }

    /// Returns the number of the grant. Nothing is added if that lease has run out.
    pub fn add(&mut self, lease: u64, address: &str, lock: FileLock) -> u64 {
        let number = self.next_number();
        if self.has_lease(lease) {
            self.files.entry(address.to_owned()).or_default().insert(number, lock);
        }
        number
    }

    pub fn remove(&mut self, address: &str, number: u64) {
        let Some(locks) = self.files.get_mut(address) else { return };
        locks.remove(&number);
        if locks.is_empty() {
            self.files.remove(address);
        }
        self.record_change(address);
    }

    pub fn report(&mut self) -> Report {
        self.lease_id();
        // With no lock, nothing depends on the server's still having this node's session.
        let follows = self.told.filter(|_| !self.files.is_empty());
        let addresses: Vec<&String> = match follows {
            Some(_) => self.changed.keys().collect(),
            None => self.files.keys().collect(),
        };
        let locks_of = |address: &String| self.files.get(address).into_iter().flat_map(BTreeMap::values).copied();
        let files = addresses.into_iter().map(|address| (address.clone(), locks_of(address).collect())).collect();
        Report { sequence: self.next_number(), follows, files }
    }

    /// A server has taken the report with this number, which was made at `sent`. Returns the id of the lease.
    pub fn record_reply(&mut self, ballot: Ballot, sequence: u64, sent: Instant) -> u64 {
        let id = self.lease_id().unwrap_or_else(|| fastrand::u64(..));
        let record = match self.lease.take() {
            Some(lease) => lease.record,
            None => self.handover.keep(id, &LeaseRecord { id }),
        };
        record.set_counter(Timestamp::now().minus(sent.elapsed()).plus(LEASE).0 as u64);
        self.lease = Some(Lease { id, ends: sent + LEASE, record });
        if sequence > self.reset_at {
            self.told = Some(ballot);
            self.changed.retain(|_, number| *number > sequence);
            if self.changed.is_empty() {
                self.unsynced_until = None;
            }
        }
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::wire::{LockFamily, NodeId};

    fn sync(grants: &mut Grants) -> (Report, u64) {
        let report = grants.report();
        let ballot = Ballot { server: NodeId::from_u64(1), number: 1 };
        let lease = grants.record_reply(ballot, report.sequence, Instant::now());
        (report, lease)
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_comes_after_the_lease_has_run_out_does_not_bring_the_locks_back() {
        let mut grants = Grants::default();
        let (_, lease) = sync(&mut grants);
        grants.add(lease, "s3:b/file", FileLock::whole_file(LockFamily::Flock, true));
        tokio::time::sleep(LEASE / 2).await;
        let (late, sent) = (grants.report(), Instant::now());
        tokio::time::sleep(LEASE / 2).await;
        assert_ne!(grants.record_reply(late.follows.unwrap(), late.sequence, sent), lease);
        assert!(!grants.has_lease(lease) && grants.is_unsynced());
        let (report, _) = sync(&mut grants);
        assert!(report.follows.is_none() && report.files.is_empty() && !grants.is_in_use());
    }
}
