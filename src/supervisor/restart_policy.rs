//! When to start the next daemon, and when to give up.

use std::time::Duration;

/// After this many bad daemons in a row, no other is started.
pub const MAX_TRIES: u32 = 10;
/// A daemon that has failed by itself was good if it had served for this long.
const STEADY_AFTER: Duration = Duration::from_secs(60);
/// One that somebody has killed says nothing about the next, unless it had not even caught up with the requests.
const CAUGHT_UP_AFTER: Duration = Duration::from_millis(100);
const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct RestartPolicy {
    bad_in_a_row: u32,
}

impl RestartPolicy {
    /// Returns how long to wait before the next one, or `None` if there is to be none. `was_killed` is that of
    /// `Death`.
    pub fn record_death(&mut self, served_for: Duration, was_killed: bool) -> Option<Duration> {
        let was_good = served_for >= if was_killed { CAUGHT_UP_AFTER } else { STEADY_AFTER };
        self.bad_in_a_row = if was_good { 0 } else { self.bad_in_a_row + 1 };
        match self.bad_in_a_row {
            0 | 1 => Some(Duration::ZERO),
            MAX_TRIES.. => None,
            bad => Some(LONGEST_DELAY.min(FIRST_DELAY * 2u32.pow(bad - 2))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bad_daemons_in_a_row_use_up_the_tries() {
        let second = Duration::from_secs(1);
        let mut policy = RestartPolicy::default();
        for _ in 0..100 {
            assert_eq!(policy.record_death(second, true), Some(Duration::ZERO));
        }
        let mut delays = Vec::new();
        for _ in 1..MAX_TRIES {
            delays.push(policy.record_death(second, false).unwrap().as_millis());
        }
        assert_eq!(delays, [0, 50, 100, 200, 400, 800, 1600, 3200, 5000]);
        assert_eq!(policy.record_death(Duration::ZERO, true), None);
        assert_eq!(policy.record_death(STEADY_AFTER, false), Some(Duration::ZERO));
    }
}
