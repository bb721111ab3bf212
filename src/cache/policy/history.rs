//! When a file was last opened, whether or not it was cached then.

use super::Nanos;

/// Opens this close together are one use: ranks that share a file, or a header read before the body.
const SAME_USE: Nanos = 1_000_000_000;
/// But not if this many other opens lie between them: then it is the next of two short epochs.
const SAME_USE_OPENS: u64 = 64;

/// Newest first. The index stores it.
pub type UseTimes = [Option<Nanos>; 2];

/// The two uses before the current one.
#[derive(Clone, Copy, Debug, Default)]
pub struct EarlierUses {
    pub previous: Option<Nanos>,
    pub before_previous: Option<Nanos>,
}

/// The latest three uses of one file.
#[derive(Clone, Copy, Debug, Default)]
pub struct RecentUses {
    /// Newest first. Only the first `count` are set.
    times: [Nanos; 3],
    count: u8,
    /// How many opens the cache had seen at the latest one of this file. Zero if that is not known.
    latest_open: u64,
}

impl RecentUses {
    pub fn from_times(times: UseTimes) -> Self {
        let mut uses = Self::default();
        for time in times.into_iter().rev().flatten() {
            uses.push(time);
        }
        uses
    }

    /// What the next use needs to know.
    pub fn times(&self) -> UseTimes {
        [self.get(0), self.get(1)]
    }

    pub fn earlier(&self) -> EarlierUses {
        EarlierUses { previous: self.get(1), before_previous: self.get(2) }
    }

    /// `opens` counts the opens of all files, this one included.
    pub fn record_open(&mut self, now: Nanos, opens: u64) {
        let follows_closely = self.latest_open > 0 && opens.saturating_sub(self.latest_open) <= SAME_USE_OPENS;
        if !(follows_closely && self.is_same_use(now)) {
            self.push(now);
        }
        self.latest_open = opens;
    }

    /// Opens of a wholly cached file are not recorded one by one. This makes up for that when it is evicted.
    pub fn record_last_use(&mut self, last_used: Nanos) {
        if !self.is_same_use(last_used) {
            self.push(last_used);
        }
    }

    fn is_same_use(&self, time: Nanos) -> bool {
        self.get(0).is_some_and(|latest| time.saturating_sub(latest) < SAME_USE)
    }

    fn get(&self, position: usize) -> Option<Nanos> {
        self.times[..self.count.into()].get(position).copied()
    }

    fn push(&mut self, time: Nanos) {
        self.times = [time, self.times[0], self.times[1]];
        self.count = (self.count + 1).min(3);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_in_quick_succession_are_one_use_unless_many_others_lie_between() {
        let mut uses = RecentUses::default();
        uses.record_open(10, 1);
        uses.record_open(20, 2);
        assert_eq!(uses.times(), [Some(10), None]);
        uses.record_open(30, 3 + SAME_USE_OPENS);
        assert_eq!(uses.times(), [Some(30), Some(10)]);
    }

    #[test]
    fn the_stored_times_give_the_next_use_both_of_its_earlier_ones() {
        let mut uses = RecentUses::from_times([Some(30), Some(10)]);
        uses.record_open(40, 1);
        assert_eq!((uses.earlier().previous, uses.earlier().before_previous), (Some(30), Some(10)));
    }
}
