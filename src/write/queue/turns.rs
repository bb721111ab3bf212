//! Which of the changes that could start has the next turn.

use std::collections::{BTreeMap, BTreeSet};

use super::change::{ChangeId, Seq};
use crate::store::Urgency;

/// As many again can run for callers of `fsync`, so that they never wait for a turn.
const PARALLEL_CHANGES: usize = 96;

/// The least goes first.
pub type Place = (Urgency, Seq, ChangeId);

#[derive(Default)]
struct UserTurns {
    ready: BTreeSet<Place>,
    running: usize,
}

/// Turns go by urgency, and then in the order of the plans. When all are taken, a user who has less than an even share
/// gets one all the same, so nobody waits for the end of another's backlog (W7).
#[derive(Default)]
pub struct Turns {
    /// Only those with a change that is ready or running.
    users: BTreeMap<u32, UserTurns>,
}

impl Turns {
    pub fn set_ready(&mut self, uid: u32, place: Place, is_ready: bool) {
        self.edit(uid, |user| {
            let changed = if is_ready { user.ready.insert(place) } else { user.ready.remove(&place) };
            debug_assert!(changed, "an index is out of step");
        });
    }

    pub fn count_running(&mut self, uid: u32, has_started: bool) {
        self.edit(uid, |user| user.running = if has_started { user.running + 1 } else { user.running - 1 });
    }

    fn edit(&mut self, uid: u32, change: impl FnOnce(&mut UserTurns)) {
        let user = self.users.entry(uid).or_default();
        change(user);
        if user.running == 0 && user.ready.is_empty() {
            self.users.remove(&uid);
        }
    }

    pub fn next_to_start(&self) -> Option<ChangeId> {
        let running: usize = self.users.values().map(|user| user.running).sum();
        let with_turn = self.users.values().filter_map(|user| {
            let place @ (urgency, ..) = *user.ready.first()?;
            let turns = PARALLEL_CHANGES * if urgency == Urgency::Awaited { 2 } else { 1 };
            (running < turns || user.running < turns.div_ceil(self.users.len())).then_some(place)
        });
        with_turn.min().map(|(.., id)| id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Makes 200 changes of a user ready, and returns how many of them start.
    fn add_backlog(turns: &mut Turns, uid: u32, urgency: Urgency) -> usize {
        let place = |id: u64| (urgency, Seq(id), ChangeId(id));
        for number in 0..200 {
            turns.set_ready(uid, place(u64::from(uid) * 1000 + number), true);
        }
        let mut started = 0;
        while let Some(id) = turns.next_to_start() {
            turns.set_ready(uid, place(id.0), false);
            turns.count_running(uid, true);
            started += 1;
        }
        started
    }

    #[test]
    fn a_user_gets_a_share_although_an_earlier_and_more_urgent_backlog_has_every_turn() {
        let mut turns = Turns::default();
        assert_eq!(add_backlog(&mut turns, 1, Urgency::First), PARALLEL_CHANGES);
        assert_eq!(add_backlog(&mut turns, 2, Urgency::Background), PARALLEL_CHANGES / 2);
        turns.count_running(1, false);
        assert_eq!(turns.next_to_start(), None, "the first user is still over their share");
    }
}
