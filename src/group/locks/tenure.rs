//! What a lock server knows under one ballot. There is no I/O and no clock here.

use std::collections::{BTreeMap, BTreeSet};

use super::{LEASE, MARGIN};
use crate::clock::{Instant, Timestamp};
use crate::group::wire::{Ballot, FileLock, LockAnswer, NodeId, SyncLocks, SyncReply, WantedLock};

/// One node's lease. It stays when the node has no lock left, so that a call which was overtaken changes nothing.
struct Session {
    run: Timestamp,
    sequence: u64,
    expires: Instant,
    files: BTreeSet<String>,
}

pub struct Tenure {
    pub ballot: Ballot,
    pub mandate_ends: Instant,
    sessions: BTreeMap<NodeId, Session>,
    /// By address, and then by holder. No map or list in it is empty.
    files: BTreeMap<String, BTreeMap<NodeId, Vec<FileLock>>>,
    /// These nodes may have locks from an earlier server, until `awaited_until`.
    awaited: BTreeSet<NodeId>,
    awaited_until: Instant,
}

impl Tenure {
    pub fn new(ballot: Ballot, mandate_ends: Instant, awaited: BTreeSet<NodeId>, awaited_until: Instant) -> Self {
        Self { ballot, mandate_ends, sessions: BTreeMap::new(), files: BTreeMap::new(), awaited, awaited_until }
    }

    /// Whether no lease that this server has given is left.
    pub fn is_idle(&self) -> bool {
        self.sessions.is_empty()
    }

    pub fn sync(&mut self, call: SyncLocks, now: Instant) -> SyncReply {
        let SyncLocks { holder, run, sequence, follows, files, wanted } = call;
        let latest = self.sessions.get(&holder).filter(|session| session.run == run).map(|session| session.sequence);
        if latest.is_some_and(|latest| latest > sequence) {
            return SyncReply::NotServing;
        }
        match follows {
            Some(ballot) if ballot != self.ballot || latest.is_none() => return SyncReply::NeedsAll(self.ballot),
            Some(_) => {}
            None => self.end_session(holder),
        }
        let held = self.sessions.remove(&holder).map(|session| session.files).unwrap_or_default();
        let mut session = Session { run, sequence, expires: now + LEASE + MARGIN, files: held };
        // These were granted before, perhaps by another server, and so are not checked.
        for (address, locks) in files {
            self.remove(&address, holder);
            session.files.remove(&address);
            for lock in locks {
                self.add(&mut session, holder, &address, lock);
            }
        }
        let answer = wanted.as_ref().map_or(LockAnswer::Granted, |wanted| self.answer(holder, wanted, now));
        if let Some(WantedLock { address, lock }) = wanted.filter(|_| answer == LockAnswer::Granted) {
            self.add(&mut session, holder, &address, lock);
        }
        self.sessions.insert(holder, session);
        SyncReply::Synced(self.ballot, answer)
    }

    /// What a node would be told that asked for a lock now. Conflicts within one node are its own business.
    pub fn answer(&self, holder: NodeId, wanted: &WantedLock, now: Instant) -> LockAnswer {
        let others = self.files.get(&wanted.address).into_iter().flatten().filter(|(other, _)| **other != holder);
        match others.flat_map(|(_, locks)| locks).find(|lock| lock.conflicts_with(&wanted.lock)) {
            Some(lock) => LockAnswer::Conflict(*lock),
            None if !self.awaited.is_empty() && now < self.awaited_until => LockAnswer::Recovering,
            None => LockAnswer::Granted,
        }
    }

    /// Ends the sessions that have run out, and those of nodes that have unmounted.
    pub fn expire(&mut self, now: Instant, has_left: impl Fn(NodeId) -> bool) {
        self.awaited.retain(|id| !has_left(*id));
        let ended = self.sessions.iter().filter(|(id, session)| session.expires <= now || has_left(**id));
        for id in ended.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.end_session(id);
        }
    }

    fn end_session(&mut self, holder: NodeId) {
        self.awaited.remove(&holder);
        for address in self.sessions.remove(&holder).into_iter().flat_map(|session| session.files) {
            self.remove(&address, holder);
        }
    }

    fn add(&mut self, session: &mut Session, holder: NodeId, address: &str, lock: FileLock) {
        session.files.insert(address.to_owned());
        self.files.entry(address.to_owned()).or_default().entry(holder).or_default().push(lock);
    }

    fn remove(&mut self, address: &str, holder: NodeId) {
        let Some(holders) = self.files.get_mut(address) else { return };
        holders.remove(&holder);
        if holders.is_empty() {
            self.files.remove(address);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::group::wire::LockFamily;

    const BALLOT: Ballot = Ballot { server: NodeId([0; 8]), number: 1 };

    fn exclusive() -> FileLock {
        FileLock::whole_file(LockFamily::Flock, true)
    }

    fn report(holder: u64, sequence: u64, locks: Vec<FileLock>) -> SyncLocks {
        let files = [("s3:b/file".to_owned(), locks)].into();
        SyncLocks { holder: NodeId::from_u64(holder), run: Timestamp(1), sequence, follows: None, files, wanted: None }
    }

    fn ask(tenure: &mut Tenure, holder: u64, now: Instant) -> LockAnswer {
        let wanted = Some(WantedLock { address: "s3:b/file".into(), lock: exclusive() });
        match tenure.sync(SyncLocks { wanted, ..report(holder, 1, Vec::new()) }, now) {
            SyncReply::Synced(_, answer) => answer,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_new_server_grants_nothing_until_it_has_heard_of_the_earlier_locks_or_they_have_run_out() {
        let now = Instant::now();
        let new_tenure = || Tenure::new(BALLOT, now, [NodeId::from_u64(1)].into(), now + LEASE);
        let mut tenure = new_tenure();
        assert_eq!(ask(&mut tenure, 2, now), LockAnswer::Recovering);
        tenure.sync(report(1, 1, vec![exclusive()]), now);
        assert_eq!(ask(&mut tenure, 2, now), LockAnswer::Conflict(exclusive()));
        assert_eq!(ask(&mut new_tenure(), 2, now + LEASE), LockAnswer::Granted);
    }

    #[test]
    fn a_call_that_was_overtaken_does_not_bring_a_lock_back() {
        let now = Instant::now();
        let mut tenure = Tenure::new(BALLOT, now, [].into(), now);
        tenure.sync(report(1, 2, Vec::new()), now);
        tenure.sync(report(1, 1, vec![exclusive()]), now);
        assert_eq!(ask(&mut tenure, 2, now), LockAnswer::Granted);
    }

    #[test]
    fn a_lock_ends_with_its_lease_and_is_not_renewed_afterwards() {
        let now = Instant::now();
        let mut tenure = Tenure::new(BALLOT, now, [].into(), now);
        assert_eq!(ask(&mut tenure, 1, now), LockAnswer::Granted);
        tenure.expire(now + LEASE, |_| false);
        assert!(!tenure.is_idle());
        tenure.expire(now + LEASE + MARGIN, |_| false);
        assert!(tenure.is_idle() && tenure.files.is_empty());
        let renewal = SyncLocks { follows: Some(BALLOT), ..report(1, 2, Vec::new()) };
        assert_eq!(tenure.sync(renewal, now), SyncReply::NeedsAll(BALLOT));
    }
}
