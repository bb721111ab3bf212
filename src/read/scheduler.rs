//! The I/O scheduler: who may have a request in flight. This bounds both connections and buffers.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::cache::BLOCK_BYTES;
use crate::sync::Mutex;

/// Most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Demand,
    ReadAhead,
    Prefetch,
    Warm,
}

const PRIORITIES: [Priority; 4] = [Priority::Demand, Priority::ReadAhead, Priority::Prefetch, Priority::Warm];
/// A request for more than this is a long one.
const SHORT_REQUEST_BYTES: u64 = 2 * BLOCK_BYTES;

/// Hands out a fixed number of slots, by priority and then in order of arrival.
///
/// No request gets a permit while a more urgent one waits, and an eighth of the slots is kept for `Demand`. So a reader
/// never waits for background work.
pub struct IoScheduler {
    slots: usize,
    slots_per_long_request: usize,
    state: Mutex<SchedulerState>,
}

#[derive(Default)]
struct SchedulerState {
    in_use: [usize; PRIORITIES.len()],
    waiting: [VecDeque<Waiting>; PRIORITIES.len()],
}

struct Waiting {
    slots: usize,
    grant: oneshot::Sender<IoPermit>,
}

/// The right to have one request in flight.
pub struct IoPermit {
    scheduler: Arc<IoScheduler>,
    priority: Priority,
    slots: usize,
}

impl IoScheduler {
    /// A short request takes one slot, and a long one so many that about `long_requests` fit.
    pub fn new(slots: usize, long_requests: usize) -> Arc<Self> {
        let slots_per_long_request = (slots / long_requests).clamp(1, slots / 2);
        Arc::new(Self { slots, slots_per_long_request, state: Mutex::default() })
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    pub async fn permit(self: &Arc<Self>, priority: Priority, bytes: u64) -> Option<IoPermit> {
        let slots = if bytes > SHORT_REQUEST_BYTES { self.slots_per_long_request } else { 1 };
        let (grant, granted) = oneshot::channel();
        self.change(|state| state.waiting[priority as usize].push_back(Waiting { slots, grant }));
        granted.await.ok()
    }

    fn limit(&self, priority: Priority, state: &SchedulerState) -> usize {
        let readers_are_active =
            state.in_use[Priority::Demand as usize] + state.in_use[Priority::ReadAhead as usize] > 0;
        match priority {
            Priority::Demand => self.slots,
            Priority::Warm if readers_are_active => self.slots / 2,
            _ => self.slots - self.slots / 8,
        }
    }

    /// Changes the state, and then grants what it can.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut SchedulerState)) {
        let mut granted = Vec::new();
        let mut state = self.state.lock();
        change(&mut state);
        for priority in PRIORITIES {
            let index = priority as usize;
            loop {
                let free = self.limit(priority, &state).saturating_sub(state.in_use.iter().sum());
                let next = state.waiting[index].pop_front_if(|next| next.slots <= free || next.grant.is_closed());
                let Some(Waiting { slots, grant }) = next else { break };
                if !grant.is_closed() {
                    state.in_use[index] += slots;
                    granted.push((grant, IoPermit { scheduler: self.clone(), priority, slots }));
                }
            }
            if !state.waiting[index].is_empty() {
                break;
            }
        }
        debug_assert!(state.in_use.iter().sum::<usize>() <= self.slots);
        // A permit that nobody takes is dropped here, and comes back for the lock.
        drop(state);
        for (grant, permit) in granted {
            let _ = grant.send(permit);
        }
    }
}

impl Drop for IoPermit {
    fn drop(&mut self) {
        self.scheduler.change(|state| state.in_use[self.priority as usize] -= self.slots);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_reader_gets_a_permit_while_warming_takes_all_it_can() {
        let scheduler = IoScheduler::new(16, 1);
        let mut warming: Vec<IoPermit> =
            std::iter::from_fn(|| scheduler.permit(Priority::Warm, 1).now_or_never()?).collect();
        assert_eq!(warming.len(), 14);
        let reader = scheduler.permit(Priority::Demand, 1).now_or_never();
        assert!(reader.is_some());
        warming.truncate(7);
        assert!(scheduler.permit(Priority::Warm, 1).now_or_never().is_none(), "warming must back off for the reader");
        assert!(scheduler.permit(Priority::Prefetch, 1).now_or_never().is_some());
    }
}
