//! Who may have a request in flight. This bounds both connections and buffers.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Demand,
    ReadAhead,
    Prefetch,
    Warm,
}

const PRIORITIES: [Priority; 4] = [Priority::Demand, Priority::ReadAhead, Priority::Prefetch, Priority::Warm];

pub struct Turns {
    pub total: usize,
    /// How many turns a request for many blocks takes.
    pub long_run_weight: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    in_use: [usize; PRIORITIES.len()],
    waiting: [VecDeque<(usize, oneshot::Sender<Turn>)>; PRIORITIES.len()],
}

pub struct Turn {
    turns: Arc<Turns>,
    priority: Priority,
    weight: usize,
}

impl Turns {
    pub fn new(total: usize, long_runs: usize) -> Arc<Self> {
        Arc::new(Self { total, long_run_weight: (total / long_runs).max(1), state: Mutex::default() })
    }

    fn limit(&self, priority: Priority, state: &State) -> usize {
        let readers_are_active =
            state.in_use[Priority::Demand as usize] + state.in_use[Priority::ReadAhead as usize] > 0;
        match priority {
            Priority::Demand => self.total,
            Priority::Warm if readers_are_active => self.total / 2,
            // The rest is kept free, so that a reader never waits for background work.
            _ => self.total - self.total / 8,
        }
    }

    pub async fn take(self: &Arc<Self>, priority: Priority, weight: usize) -> Option<Turn> {
        let (sender, granted) = oneshot::channel();
        self.change(|state| state.waiting[priority as usize].push_back((weight.min(self.total / 2), sender)));
        granted.await.ok()
    }

    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let mut granted = Vec::new();
        let mut state = self.state.lock();
        change(&mut state);
        for priority in PRIORITIES {
            let index = priority as usize;
            loop {
                let free = self.limit(priority, &state).saturating_sub(state.in_use.iter().sum());
                let next = state.waiting[index].pop_front_if(|(weight, sender)| *weight <= free || sender.is_closed());
                let Some((weight, sender)) = next else { break };
                if !sender.is_closed() {
                    state.in_use[index] += weight;
                    granted.push((sender, Turn { turns: self.clone(), priority, weight }));
                }
            }
            if !state.waiting[index].is_empty() {
                break;
            }
        }
        drop(state);
        for (sender, turn) in granted {
            let _ = sender.send(turn);
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.turns.change(|state| state.in_use[self.priority as usize] -= self.weight);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_reader_gets_a_turn_while_warming_takes_all_it_can() {
        let turns = Turns::new(16, 1);
        let mut warming: Vec<Turn> = std::iter::from_fn(|| turns.take(Priority::Warm, 1).now_or_never()?).collect();
        assert_eq!(warming.len(), 14);
        let reader = turns.take(Priority::Demand, 1).now_or_never();
        assert!(reader.is_some());
        warming.truncate(7);
        assert!(turns.take(Priority::Warm, 1).now_or_never().is_none(), "warming must back off for the reader");
        assert!(turns.take(Priority::Prefetch, 1).now_or_never().is_some());
    }
}
