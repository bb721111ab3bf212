//! A queue in which each user has a lane.

use std::collections::VecDeque;

/// No lane is empty. The one that was served longest ago comes first.
pub struct Lanes<T>(VecDeque<(u32, VecDeque<T>)>);

impl<T> Default for Lanes<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T> Lanes<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.0.iter().map(|(_, lane)| lane.len()).sum()
    }

    /// A lane whose turn does not come must not grow by those who have given up, so it sweeps them out now and then.
    pub fn push(&mut self, user: u32, item: T, has_given_up: impl Fn(&T) -> bool) {
        let Some((_, lane)) = self.0.iter_mut().find(|(owner, _)| *owner == user) else {
            return self.0.push_back((user, VecDeque::from([item])));
        };
        if lane.len() == lane.capacity() {
            lane.retain(|other| !has_given_up(other));
            // This keeps the sweeps rare.
            lane.reserve(lane.len());
        }
        lane.push_back(item);
    }

    /// Takes the first item of the user with the least `load`, if it `may_go`.
    pub fn pop_if(&mut self, load: impl Fn(u32) -> usize, may_go: impl FnOnce(&T) -> bool) -> Option<(u32, T)> {
        let index = (0..self.0.len()).min_by_key(|index| load(self.0[*index].0))?;
        let item = self.0[index].1.pop_front_if(|first| may_go(first))?;
        let (user, lane) = self.0.remove(index)?;
        if !lane.is_empty() {
            self.0.push_back((user, lane));
        }
        Some((user, item))
    }

    /// The newest of each lane.
    pub fn newest_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().filter_map(|(_, lane)| lane.back_mut())
    }
}
