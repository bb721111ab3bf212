//! Keeps a stable part of a dataset that is read in epochs and does not fit.
//!
//! Every sample is read once an epoch, so swapping one for another gains nothing, and LRU's swaps
//! remove exactly the samples that are due next. So a file that comes round again gets in only on
//! evidence that the victim is out of use. A file never seen before gets in as under LRU, which
//! lets a new dataset take over from an idle one. No notion of "dataset" is needed.

use super::{EarlierUses, Nanos, Policy, QueueActivity, Rank, Usage};

/// How long files that were fetched ahead stay protected after a reader last came for one.
const FETCHED_AHEAD_GRACE: Nanos = 60_000_000_000;

pub struct Epoch;

impl Policy for Epoch {
    fn rank(&self, usage: &Usage) -> Rank {
        (0, usage.last_used)
    }

    fn needs_history(&self) -> bool {
        true
    }

    fn replaces(&self, victim: &Usage, queue: QueueActivity, newcomer: EarlierUses, now: Nanos) -> bool {
        let Some(previous) = newcomer.previous else {
            let awaited = queue.fetched_ahead_last_hit.is_some_and(|hit| now - hit < FETCHED_AHEAD_GRACE);
            return victim.uses > 0 || !awaited;
        };
        // Between two uses of one sample, shuffled epochs can use another twice, but never three times.
        let lapped_twice = newcomer.before_previous.is_some_and(|before| before > victim.last_used);
        // An epoch keeps coming back for the oldest files. Nobody has since the newcomer's last use.
        let front_is_idle = previous > victim.last_used && queue.front_last_hit < Some(previous);
        lapped_twice || front_is_idle
    }
}
