//! The rules for one member: which news of it to believe, and when it counts as reachable. There is no I/O and no
//! clock here.

use std::time::Duration;

use crate::clock::Instant;
use crate::group::transport::UnreachableReason;
use crate::group::wire::{Member, MemberStage};

const BYPASS_DURATION: Duration = Duration::from_secs(60);

/// How this node has come by a member's record.
#[derive(Clone, Copy, PartialEq)]
pub enum Evidence {
    /// An earlier run of this node stored it.
    Stored,
    /// A third node, which reaches the member, passed it on.
    Gossip,
    /// The member sent a hello.
    Called,
    /// The member answered a hello.
    Answered,
}

/// What accepting a record has done.
pub struct Accepted {
    pub has_changed: bool,
    /// The member has restarted or moved, so the connections to it are of no use.
    pub needs_new_connections: bool,
}

/// What this node believes about one other member.
///
/// Invariants: the id never changes, and a member that has left is not reachable.
pub struct MemberState {
    member: Member,
    /// This is `None` while the member is reachable.
    unreachable: Option<UnreachableReason>,
    /// When it became unreachable, and when for the present reason.
    lost_at: Instant,
    reason_since: Instant,
    /// Whether anything but the stored record has shown the member alive since this node started.
    is_confirmed: bool,
    is_dismissed: bool,
    is_forgotten: bool,
    /// When the member last sent a damaged block, or only keep-alives for too long.
    bypassed_at: Option<Instant>,
    /// A moving average of the time to the first byte of a reply.
    latency: Option<Duration>,
}

impl MemberState {
    pub fn new(member: Member, evidence: Evidence, now: Instant) -> Self {
        let mut state = Self {
            member,
            unreachable: Some(UnreachableReason::NotAnsweredYet),
            lost_at: now,
            reason_since: now,
            is_confirmed: evidence != Evidence::Stored,
            is_dismissed: false,
            is_forgotten: false,
            bypassed_at: None,
            latency: None,
        };
        state.update_reachability(evidence, true, now);
        state
    }

    /// Returns `None` if the record is no better than what is known already.
    pub fn learn(&mut self, mut member: Member, evidence: Evidence, now: Instant) -> Option<Accepted> {
        debug_assert_eq!(member.id, self.member.id);
        self.is_confirmed |= evidence != Evidence::Stored;
        if !self.believes(&member, evidence) {
            return None;
        }
        let is_new_run = member.started != self.member.started;
        if !is_new_run && self.is_reachable() {
            // A node with several interfaces is seen at several addresses, so the one that works is kept.
            member.address.clone_from(&self.member.address);
        }
        let accepted = Accepted {
            has_changed: member != self.member,
            needs_new_connections: is_new_run || member.address != self.member.address,
        };
        if accepted.needs_new_connections && self.unreachable == Some(UnreachableReason::AnotherNode) {
            self.unreachable = Some(UnreachableReason::NotAnsweredYet);
        }
        self.member = member;
        self.update_reachability(evidence, is_new_run, now);
        Some(accepted)
    }

    fn believes(&self, member: &Member, evidence: Evidence) -> bool {
        let known = &self.member;
        let is_as_new = member.stage >= known.stage && member.revision >= known.revision;
        match evidence {
            Evidence::Stored => false,
            Evidence::Gossip => {
                let is_later_run = member.started > known.started;
                let is_current = member.started == known.started && is_as_new;
                !self.is_reachable() && (is_later_run || is_current)
            }
            // A reply may have been on its way while the member changed its record.
            Evidence::Called | Evidence::Answered => member.started != known.started || is_as_new,
        }
    }

    fn update_reachability(&mut self, evidence: Evidence, is_new_run: bool, now: Instant) {
        if self.member.stage != MemberStage::Serving {
            if self.unreachable.replace(UnreachableReason::Left).is_none() {
                self.lost_at = now;
            }
            return;
        }
        // That a member can call does not prove that it can be called, but a newcomer gets the benefit of the doubt.
        if evidence == Evidence::Answered || (evidence == Evidence::Called && is_new_run) {
            self.unreachable = None;
        }
    }

    /// Returns whether the member was reachable until now.
    pub fn record_unreachable(&mut self, reason: UnreachableReason, now: Instant) -> bool {
        if self.member.stage != MemberStage::Serving {
            debug_assert!(!self.is_reachable());
            return false;
        }
        // What becomes of the node that has taken its address says nothing about this member.
        if self.unreachable == Some(UnreachableReason::AnotherNode) {
            return false;
        }
        let was_reachable = self.is_reachable();
        if was_reachable {
            self.lost_at = now;
        }
        if self.unreachable.as_ref() != Some(&reason) {
            self.reason_since = now;
        }
        self.unreachable = Some(reason);
        was_reachable
    }

    pub fn bypass(&mut self, now: Instant) {
        self.bypassed_at = Some(now);
    }

    pub fn record_latency(&mut self, sample: Duration) {
        self.latency = match self.latency {
            Some(average) => Some((average * 7 + sample) / 8),
            None => Some(sample),
        };
    }

    /// Takes a member that is known only from its stored record to have no pending writes, no locks and no vote, until
    /// it is heard from.
    pub fn dismiss_if_unconfirmed(&mut self) {
        if self.is_reachable() || self.is_confirmed {
            return;
        }
        self.is_dismissed = true;
        for root in &mut self.member.roots {
            root.writable = false;
        }
    }

    pub fn is_dismissed(&self) -> bool {
        self.is_dismissed && !self.is_confirmed
    }

    /// A reachable member cannot be forgotten. Returns whether this one now is.
    pub fn forget_if_unreachable(&mut self) -> bool {
        self.is_forgotten |= !self.is_reachable();
        self.is_forgotten
    }

    pub fn member(&self) -> &Member {
        &self.member
    }

    pub fn unreachable_reason(&self) -> Option<&UnreachableReason> {
        self.unreachable.as_ref()
    }

    pub fn latency(&self) -> Option<Duration> {
        self.latency
    }

    pub fn is_reachable(&self) -> bool {
        self.unreachable.is_none()
    }

    pub fn is_bypassed(&self, now: Instant) -> bool {
        self.bypassed_at.is_some_and(|since| now.duration_since(since) < BYPASS_DURATION)
    }

    pub fn is_overdue(&self, grace: Duration, now: Instant) -> bool {
        !self.is_reachable() && now.duration_since(self.lost_at) >= grace
    }

    /// For how long it has been unreachable in a way that the end of its daemon would explain. The first sign of that
    /// may be a connection that breaks, before any is refused.
    pub fn broken_for(&self, now: Instant) -> Option<Duration> {
        use UnreachableReason::{AnotherNode, Connection, CutShort, Handshake, NotListening};
        let is_broken =
            matches!(self.unreachable, Some(NotListening | AnotherNode | Connection(_) | Handshake(_) | CutShort));
        is_broken.then(|| now.duration_since(self.lost_at))
    }

    /// For how long its host has been saying that its daemon is not there.
    pub fn stopped_for(&self, now: Instant) -> Option<Duration> {
        let is_stopped =
            matches!(self.unreachable, Some(UnreachableReason::NotListening | UnreachableReason::AnotherNode));
        is_stopped.then(|| now.duration_since(self.reason_since))
    }

    /// Whether the member may hold writes that the store lacks, in the tree at `address` or around it.
    pub fn may_have_writes(&self, address: &str) -> bool {
        let writes_there = self.member.roots.iter().any(|root| root.writable && root.overlaps(address));
        writes_there && self.member.stage != MemberStage::Left && !self.is_forgotten
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::Timestamp;
    use crate::group::testing::member;

    fn known_by(evidence: Evidence) -> MemberState {
        MemberState::new(member(1), evidence, Instant::now())
    }

    fn lost() -> MemberState {
        let mut state = known_by(Evidence::Answered);
        assert!(state.record_unreachable(UnreachableReason::CutShort, Instant::now()));
        state
    }

    fn moved() -> Member {
        Member { address: "127.0.0.2:1".into(), ..member(1) }
    }

    #[test]
    fn a_newcomer_is_reachable_only_on_its_own_evidence() {
        assert!(known_by(Evidence::Called).is_reachable());
        assert!(known_by(Evidence::Answered).is_reachable());
        assert!(!known_by(Evidence::Gossip).is_reachable());
        assert!(!known_by(Evidence::Stored).is_reachable());
    }

    #[test]
    fn a_lost_member_returns_by_answering_or_by_restarting_but_not_by_calling() {
        let mut state = lost();
        state.learn(member(1), Evidence::Called, Instant::now());
        assert!(!state.is_reachable());
        state.learn(member(1), Evidence::Answered, Instant::now());
        assert!(state.is_reachable());

        let mut state = lost();
        let restarted = Member { started: Timestamp(200), ..member(1) };
        assert!(state.learn(restarted, Evidence::Called, Instant::now()).unwrap().needs_new_connections);
        assert!(state.is_reachable());
    }

    #[test]
    fn gossip_moves_only_an_unreachable_member_and_never_back_to_an_earlier_run() {
        assert!(known_by(Evidence::Answered).learn(moved(), Evidence::Gossip, Instant::now()).is_none());

        let mut state = lost();
        let earlier_run = Member { started: Timestamp(1), ..moved() };
        assert!(state.learn(earlier_run, Evidence::Gossip, Instant::now()).is_none());
        assert!(state.learn(moved(), Evidence::Gossip, Instant::now()).unwrap().needs_new_connections);
        assert_eq!(state.member(), &moved());
        assert!(!state.is_reachable());
    }

    #[test]
    fn a_member_whose_address_is_taken_counts_as_stopped_until_it_shows_up_elsewhere() {
        let (mut state, now) = (lost(), Instant::now());
        state.record_unreachable(UnreachableReason::AnotherNode, now);
        state.record_unreachable(UnreachableReason::Timeout(Duration::from_secs(1)), now);
        assert!(state.stopped_for(now).is_some());
        state.learn(moved(), Evidence::Gossip, now);
        assert!(state.stopped_for(now).is_none());
    }

    #[test]
    fn a_reachable_member_keeps_the_address_that_works() {
        let mut state = known_by(Evidence::Answered);
        assert!(!state.learn(moved(), Evidence::Called, Instant::now()).unwrap().has_changed);
        assert_eq!(state.member(), &member(1));
    }

    #[test]
    fn neither_a_late_reply_nor_a_failed_call_undoes_a_leave() {
        let mut state = known_by(Evidence::Answered);
        state.learn(Member { stage: MemberStage::Left, ..member(1) }, Evidence::Called, Instant::now());
        state.learn(member(1), Evidence::Answered, Instant::now());
        assert!(!state.record_unreachable(UnreachableReason::CutShort, Instant::now()));
        assert_eq!(state.unreachable_reason(), Some(&UnreachableReason::Left));
    }

    #[test]
    fn a_late_reply_does_not_bring_back_an_earlier_record() {
        let mut state = known_by(Evidence::Answered);
        state.learn(Member { weight: 5, revision: 1, ..member(1) }, Evidence::Called, Instant::now());
        state.learn(member(1), Evidence::Answered, Instant::now());
        assert_eq!(state.member().weight, 5);
    }

    #[test]
    fn a_member_may_have_writes_around_its_writable_roots_until_it_leaves_drained() {
        let mut state = lost();
        assert!(state.may_have_writes("s3:bucket/data/run/") && state.may_have_writes("s3:bucket/"));
        assert!(!state.may_have_writes("s3:bucket/other/"));
        for (stage, expected) in [(MemberStage::LeftWithPendingWrites, true), (MemberStage::Left, false)] {
            state.learn(Member { stage, ..member(1) }, Evidence::Called, Instant::now());
            assert_eq!(state.may_have_writes(""), expected);
        }
    }

    #[test]
    fn a_broken_connection_may_be_a_restart_and_a_silence_is_none() {
        let now = Instant::now();
        let mut state = known_by(Evidence::Answered);
        state.record_unreachable(UnreachableReason::Connection("reset".into()), now);
        assert_eq!((state.broken_for(now), state.stopped_for(now)), (Some(Duration::ZERO), None));
        state.record_unreachable(UnreachableReason::Timeout(Duration::from_secs(1)), now);
        assert_eq!(state.broken_for(now), None);
    }

    #[test]
    fn a_bypass_ends_by_itself() {
        let now = Instant::now();
        let mut state = known_by(Evidence::Answered);
        state.bypass(now);
        assert!(state.is_bypassed(now + BYPASS_DURATION / 2));
        assert!(!state.is_bypassed(now + BYPASS_DURATION));
    }
}
