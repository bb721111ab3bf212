//! Finding the lock server, asking it for locks, and keeping it up to date.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::grants::{Grants, Report};
use super::server::{LONGEST_WAIT, LockServer};
use super::voter::Voter;
use crate::clock::Instant;
use crate::group::intents::Router;
use crate::group::membership::Membership;
use crate::group::wire::{AwaitUnlock, FileLock, LockAnswer, NodeId, SyncLocks, SyncReply, WantedLock};
use crate::handover::Handover;
use crate::sync::Mutex;

const RENEW_EVERY: Duration = Duration::from_secs(2);
/// These hold whatever `--peer-timeout` is, or a silent server would use up the lease. A call may include an election.
const CALL_TIMEOUT: Duration = Duration::from_secs(3);
const NOMINATION_TIMEOUT: Duration = Duration::from_secs(1);
const TELLING_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause after a failed attempt is random, so that two candidates do not keep splitting the votes.
const RETRY_MILLIS: std::ops::Range<u64> = 50..400;
const MAX_HOPS: usize = 4;
/// No folder has this address.
const NOMINATION_KEY: &str = "locks";

#[derive(Debug, thiserror::Error)]
#[error("this node reaches no lock server, and no majority of its group that could elect one")]
pub struct NoLockServer;

/// A lock that no other node has, unless it is lost. Dropping it has the server told in the background.
pub struct Grant {
    grants: Arc<Mutex<Grants>>,
    address: String,
    lease: u64,
    number: u64,
}

impl Grant {
    /// With this, `LockClient::resume` gives the same right again.
    pub fn lease(&self) -> u64 {
        self.lease
    }

    pub fn is_lost(&self) -> bool {
        !self.grants.lock().has_lease(self.lease)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.grants.lock().remove(&self.address, self.number);
    }
}

pub struct LockClient {
    grants: Arc<Mutex<Grants>>,
    /// Held through a call, so that a report never leaves out a lock that the server has just granted.
    turn: tokio::sync::Mutex<()>,
    /// The node that has last answered as the server, or has been named as it.
    last_server: Mutex<Option<NodeId>>,
    membership: Arc<Membership>,
    router: Arc<Router>,
    voter: Arc<Voter>,
    server: Arc<LockServer>,
}

impl LockClient {
    pub(super) fn new(
        membership: Arc<Membership>,
        router: Arc<Router>,
        voter: Arc<Voter>,
        server: Arc<LockServer>,
        grants: Arc<Mutex<Grants>>,
    ) -> Self {
        Self { grants, turn: Default::default(), last_server: Mutex::default(), membership, router, voter, server }
    }

    /// This, and `resume` for each lock of the earlier daemon, must come before the node joins its group.
    pub fn take_over(&self, handover: Arc<Handover>) {
        self.grants.lock().take_over(handover);
    }

    /// For a lock that needs no asking: a part of one that this node has, or one that it has under another name.
    pub fn resume(&self, lease: u64, address: &str, lock: FileLock) -> Grant {
        let mut grants = self.grants.lock();
        grants.record_change(address);
        self.grant(&mut grants, lease, address, lock)
    }

    fn grant(&self, grants: &mut Grants, lease: u64, address: &str, lock: FileLock) -> Grant {
        let number = grants.add(lease, address, lock);
        Grant { grants: self.grants.clone(), address: address.to_owned(), lease, number }
    }

    /// Asks once. The inner error is another node's lock that is in the way. It waits while a new server recovers.
    pub async fn acquire(&self, wanted: &WantedLock) -> Result<Result<Grant, FileLock>, NoLockServer> {
        loop {
            let turn = self.turn.lock().await;
            let (lease, answer) = self.sync(Some(wanted)).await?;
            match answer {
                LockAnswer::Granted => {
                    return Ok(Ok(self.grant(&mut self.grants.lock(), lease, &wanted.address, wanted.lock)));
                }
                LockAnswer::Conflict(lock) => return Ok(Err(lock)),
                LockAnswer::Recovering => drop(turn),
            }
            self.await_unlock(wanted).await;
        }
    }

    /// Returns when the lock may be worth asking for again.
    pub async fn await_unlock(&self, wanted: &WantedLock) {
        let call = AwaitUnlock { holder: self.membership.own_id(), wanted: wanted.clone() };
        let server = *self.last_server.lock();
        if server == Some(call.holder) {
            return self.server.await_unlock(call).await;
        }
        let Some(peer) = server.and_then(|id| self.membership.peer(id)) else { return Self::back_off().await };
        if let Ok(Err(_)) = timeout(LONGEST_WAIT + CALL_TIMEOUT, peer.call(call)).await {
            Self::back_off().await;
        }
    }

    pub async fn back_off() {
        sleep(Duration::from_millis(fastrand::u64(RETRY_MILLIS))).await;
    }

    /// Returns once the server knows of the grants that have been dropped, or has been tried for a moment.
    pub async fn tell(&self) {
        let _ = timeout(TELLING_TIMEOUT, self.sync_if(Grants::is_unsynced)).await;
    }

    async fn sync_if(&self, is_due: impl Fn(&mut Grants) -> bool) -> Result<(), NoLockServer> {
        let _turn = self.turn.lock().await;
        if !is_due(&mut self.grants.lock()) {
            return Ok(());
        }
        self.sync(None).await.map(drop)
    }

    pub(super) async fn run(self: Arc<Self>) {
        let wake = self.grants.lock().wake.clone();
        let mut renewal = Instant::now();
        loop {
            if self.grants.lock().is_in_use() {
                let _ = tokio::time::timeout_at(renewal, wake.notified()).await;
            } else {
                wake.notified().await;
            }
            let is_renewal = renewal <= Instant::now();
            let is_due = |grants: &mut Grants| grants.is_unsynced() || (is_renewal && grants.is_in_use());
            match self.sync_if(is_due).await {
                Ok(()) if is_renewal => renewal = Instant::now() + RENEW_EVERY,
                Ok(()) => {}
                Err(NoLockServer) => {
                    Self::back_off().await;
                    renewal = Instant::now();
                }
            }
        }
    }

    async fn find_server(&self) -> NodeId {
        let named = self.last_server.lock().take();
        match self.voter.server().or(named) {
            Some(server) => server,
            None => {
                let nominee = timeout(NOMINATION_TIMEOUT, self.router.nominate(NOMINATION_KEY)).await;
                nominee.unwrap_or(self.membership.own_id())
            }
        }
    }

    /// The caller has the turn. Returns the id of the lease too.
    async fn sync(&self, wanted: Option<&WantedLock>) -> Result<(u64, LockAnswer), NoLockServer> {
        self.router.opened().await;
        if let Some(wanted) = wanted {
            // If this call is cut short, the server may have granted the lock all the same.
            self.grants.lock().record_change(&wanted.address);
        }
        let (holder, run) = (self.membership.own_id(), self.membership.me().started);
        let mut server = self.find_server().await;
        for _ in 0..MAX_HOPS {
            let sent = Instant::now();
            let Report { sequence, follows, files } = self.grants.lock().report();
            let call = SyncLocks { holder, run, sequence, follows, files, wanted: wanted.cloned() };
            match timeout(CALL_TIMEOUT, self.send(server, call)).await.ok().flatten().ok_or(NoLockServer)? {
                SyncReply::Synced(ballot, answer) => {
                    *self.last_server.lock() = Some(server);
                    return Ok((self.grants.lock().record_reply(ballot, sequence, sent), answer));
                }
                // The lease has run out there. A clock that stood still, as in a suspended machine, has hidden that.
                SyncReply::NeedsAll(ballot) if follows == Some(ballot) => self.grants.lock().lose_lease(),
                SyncReply::NeedsAll(_) => self.grants.lock().record_new_server(),
                SyncReply::Elsewhere(other) => server = other,
                SyncReply::NotServing => break,
            }
        }
        Err(NoLockServer)
    }

    async fn send(&self, server: NodeId, call: SyncLocks) -> Option<SyncReply> {
        if server == call.holder {
            return Some(self.server.sync(call).await);
        }
        let peer = self.membership.peer(server)?;
        let reply = peer.call(call).await.ok()?;
        if reply == SyncReply::NotServing {
            // It may have forgotten this node.
            peer.request_hello();
        }
        Some(reply)
    }
}
