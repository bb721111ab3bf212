//! Becoming the lock server, staying it, and answering as it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::tenure::Tenure;
use super::voter::Voter;
use super::{LEASE, MANDATE};
use crate::clock::Instant;
use crate::group::membership::{Membership, Peer, RESTART_TAKES};
use crate::group::wire::{AwaitUnlock, Ballot, LockAnswer, NodeId, RequestVote, Resign, SyncLocks, SyncReply, Vote};
use crate::sync::Mutex;

/// A pause and two rounds of votes must fit in a mandate, whatever `--peer-timeout` is.
const RENEW_EVERY: Duration = Duration::from_secs(1);
const VOTE_TIMEOUT: Duration = Duration::from_millis(1500);
/// A waiter asks again after this, in case the server has changed.
pub const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// The outcome of asking every member for its vote.
struct Tally {
    began: Instant,
    /// Both include this node.
    voters: usize,
    promised: usize,
    /// For each voter that has refused: the node that it has promised to.
    rivals: Vec<NodeId>,
    possible_holders: BTreeSet<NodeId>,
    earlier_leases_end: Instant,
}

impl Tally {
    /// One refusal is enough to lose, since the rival may count members that this node has not met.
    fn elects(&self) -> bool {
        self.rivals.is_empty() && 2 * self.promised > self.voters
    }

    /// Half is enough for a server that has the mandate, since the other half can elect nobody.
    fn renews(&self) -> bool {
        self.promised > self.rivals.len() && 2 * self.promised >= self.voters
    }
}

/// Lock order: the tenure, and then the membership.
pub struct LockServer {
    tenure: Mutex<Option<Tenure>>,
    /// The node that the voters preferred in the latest election.
    rival: Mutex<Option<NodeId>>,
    election_wanted: Notify,
    election_over: Notify,
    /// It wakes the waiters whenever a lock may have become free.
    unlocked: Notify,
    leaving: CancellationToken,
    membership: Arc<Membership>,
    voter: Arc<Voter>,
}

impl LockServer {
    pub fn new(membership: Arc<Membership>, voter: Arc<Voter>) -> Self {
        Self {
            tenure: Mutex::default(),
            rival: Mutex::default(),
            election_wanted: Notify::new(),
            election_over: Notify::new(),
            unlocked: Notify::new(),
            leaving: CancellationToken::new(),
            membership,
            voter,
        }
    }

    /// `None` without a mandate.
    fn as_server<T>(&self, work: impl FnOnce(&mut Tenure) -> T) -> Option<T> {
        let mut tenure = self.tenure.lock();
        let is_valid = |tenure: &&mut Tenure| Instant::now() < tenure.mandate_ends && !self.leaving.is_cancelled();
        tenure.as_mut().filter(is_valid).map(work)
    }

    pub async fn sync(&self, call: SyncLocks) -> SyncReply {
        let election_over = self.election_over.notified();
        if self.as_server(|_| ()).is_none() {
            if let Some(other) = self.voter.server().filter(|id| *id != self.membership.own_id()) {
                return SyncReply::Elsewhere(other);
            }
            self.election_wanted.notify_one();
            election_over.await;
        }
        if !self.is_current_run(&call) {
            return SyncReply::NotServing;
        }
        let may_unlock = call.follows.is_none() || !call.files.is_empty();
        let Some(reply) = self.as_server(|tenure| tenure.sync(call, Instant::now())) else {
            return self.rival.lock().map_or(SyncReply::NotServing, SyncReply::Elsewhere);
        };
        if may_unlock {
            self.unlocked.notify_waiters();
        }
        reply
    }

    /// A late call of a daemon that has been replaced must not undo what its successor has said.
    fn is_current_run(&self, call: &SyncLocks) -> bool {
        match self.membership.peer(call.holder) {
            Some(peer) if peer.started() != call.run => {
                peer.request_hello();
                false
            }
            Some(_) => true,
            None => call.holder == self.membership.own_id(),
        }
    }

    pub async fn await_unlock(&self, AwaitUnlock { holder, wanted }: AwaitUnlock) {
        let is_blocked = |tenure: &mut Tenure| tenure.answer(holder, &wanted, Instant::now()) != LockAnswer::Granted;
        let until_free = async {
            loop {
                let unlocked = self.unlocked.notified();
                if self.as_server(is_blocked) != Some(true) {
                    return;
                }
                unlocked.await;
            }
        };
        let _ = timeout(LONGEST_WAIT, until_free).await;
    }

    /// It gives no lease after this, so the voters need not wait for their promises to run out.
    pub fn leave(&self) {
        self.leaving.cancel();
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            self.election_wanted.notified().await;
            let ballot = Ballot { server: self.membership.own_id(), number: fastrand::u64(..) };
            let is_elected = self.stand(ballot).await;
            self.election_over.notify_waiters();
            if is_elected {
                self.serve(ballot).await;
            }
        }
    }

    async fn stand(&self, ballot: Ballot) -> bool {
        if self.leaving.is_cancelled() {
            return false;
        }
        let tally = self.ask_for_votes(ballot).await;
        *self.rival.lock() = tally.rivals.iter().max().copied();
        if !tally.elects() {
            self.resign(ballot).await;
            return false;
        }
        let tenure = Tenure::new(ballot, tally.began + MANDATE, tally.possible_holders, tally.earlier_leases_end);
        *self.tenure.lock() = Some(tenure);
        true
    }

    /// Returns when the tenure has ended.
    async fn serve(&self, ballot: Ballot) {
        loop {
            sleep(RENEW_EVERY).await;
            let is_idle = self.as_server(|tenure| {
                let now = Instant::now();
                tenure.expire(now, |id| self.membership.has_left(id));
                if tenure.is_idle() {
                    tenure.mandate_ends = now;
                }
                tenure.is_idle()
            });
            self.unlocked.notify_waiters();
            if is_idle != Some(false) {
                *self.tenure.lock() = None;
                if is_idle.is_some() {
                    self.resign(ballot).await;
                }
                return;
            }
            let tally = self.ask_for_votes(ballot).await;
            if tally.renews() {
                // A mandate that has ended meanwhile is not renewed, since another node may have had one.
                self.as_server(|tenure| tenure.mandate_ends = tally.began + MANDATE);
            }
        }
    }

    async fn ask_for_votes(&self, ballot: Ballot) -> Tally {
        let began = Instant::now();
        let mut votes = vec![(self.membership.own_id(), self.voter.vote(RequestVote(ballot)))];
        let ask = async |peer: Arc<Peer>| {
            let vote = timeout(VOTE_TIMEOUT, peer.call(RequestVote(ballot))).await.ok()?.ok()?;
            Some((peer.id(), vote))
        };
        votes.extend(join_all(self.membership.witnesses().into_iter().map(ask)).await.into_iter().flatten());

        let answered: BTreeSet<NodeId> = votes.iter().map(|(id, _)| *id).collect();
        let is_silent = |id: &NodeId| !answered.contains(id) && !self.membership.has_left(*id);
        let silent_voters = self.membership.voters(RESTART_TAKES).into_iter().map(|peer| peer.id()).filter(is_silent);
        let possible_holders: BTreeSet<NodeId> = silent_voters.collect();
        let voters = answered.len() + possible_holders.len();
        let mut tally =
            Tally { began, voters, promised: 0, rivals: Vec::new(), possible_holders, earlier_leases_end: began };
        for (voter, vote) in votes {
            match vote {
                Vote::PromisedTo(rival) => tally.rivals.push(rival),
                Vote::Promised { possible_holders, earlier_leases_last } => {
                    tally.promised += 1;
                    tally
                        .possible_holders
                        .extend(possible_holders.into_iter().filter(|id| *id == voter || is_silent(id)));
                    let ends = Instant::now() + earlier_leases_last.min(2 * LEASE);
                    tally.earlier_leases_end = tally.earlier_leases_end.max(ends);
                }
            }
        }
        tally
    }

    async fn resign(&self, ballot: Ballot) {
        self.voter.release(Resign(ballot));
        let witnesses = self.membership.witnesses();
        let _ = timeout(VOTE_TIMEOUT, join_all(witnesses.iter().map(|peer| peer.call(Resign(ballot))))).await;
    }
}
