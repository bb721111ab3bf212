//! The I/O scheduler: who may have a request in flight. This bounds both connections and buffers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::oneshot;

use super::concurrency::{Concurrency, Sample};
use super::lanes::Lanes;
use crate::cache::BLOCK_BYTES;
use crate::clock::Instant;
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
/// A short request takes this many, so that a long one can take a slot and a fraction.
const UNITS_PER_SLOT: usize = 1024;

/// Hands out a fixed number of slots, by priority, then to the user who has the fewest, and then in order of arrival.
/// A short request takes one slot, and a long one so many that `Concurrency` says how many fit.
///
/// No request gets a permit while a more urgent one waits, and an eighth of the slots is kept for `Demand`. So a reader
/// never waits for background work.
pub struct IoScheduler {
    slots: usize,
    state: Mutex<SchedulerState>,
    /// A copy of the state's, for readers, who ask at every read.
    long_requests: AtomicUsize,
}

struct SchedulerState {
    /// In units.
    in_use: [usize; PRIORITIES.len()],
    /// The same for each user. Those who have none are left out.
    used_by: BTreeMap<(Priority, u32), usize>,
    waiting: [Lanes<Waiting>; PRIORITIES.len()],
    long_in_flight: usize,
    concurrency: Concurrency,
}

struct Waiting {
    is_long: bool,
    /// It did not get its permit at once.
    is_delayed: bool,
    grant: oneshot::Sender<IoPermit>,
}

/// The right to have one request in flight.
pub struct IoPermit {
    scheduler: Arc<IoScheduler>,
    user: u32,
    priority: Priority,
    units: usize,
    is_long: bool,
    /// For a long request that had to wait. Only those show what the link carries at the limit.
    sample: Option<Sample>,
}

impl IoScheduler {
    /// At first about `long_requests` long ones fit, and never fewer.
    pub fn new(slots: usize, long_requests: usize) -> Arc<Self> {
        let long_requests = long_requests.clamp(2, slots);
        let state = SchedulerState {
            in_use: Default::default(),
            used_by: BTreeMap::new(),
            waiting: Default::default(),
            long_in_flight: 0,
            concurrency: Concurrency::new(long_requests..=slots),
        };
        Arc::new(Self { slots, state: Mutex::new(state), long_requests: long_requests.into() })
    }

    pub fn slots(&self) -> usize {
        self.slots
    }

    /// About how many long requests fit now.
    pub fn long_requests(&self) -> usize {
        self.long_requests.load(Relaxed)
    }

    #[cfg(test)]
    pub async fn permit(self: &Arc<Self>, priority: Priority, bytes: u64) -> Option<IoPermit> {
        self.permit_for(0, priority, bytes).await
    }

    pub async fn permit_for(self: &Arc<Self>, user: u32, priority: Priority, bytes: u64) -> Option<IoPermit> {
        let (grant, granted) = oneshot::channel();
        let waiting = Waiting { is_long: bytes > SHORT_REQUEST_BYTES, is_delayed: false, grant };
        self.change(|state| state.waiting[priority as usize].push(user, waiting, |other| other.grant.is_closed()));
        granted.await.ok()
    }

    fn free_units(&self, priority: Priority, state: &SchedulerState) -> usize {
        let readers_are_active =
            state.in_use[Priority::Demand as usize] + state.in_use[Priority::ReadAhead as usize] > 0;
        let slots = match priority {
            Priority::Demand => self.slots,
            Priority::Warm if readers_are_active => self.slots / 2,
            _ => self.slots - self.slots / 8,
        };
        (slots * UNITS_PER_SLOT).saturating_sub(state.in_use.iter().sum())
    }

    /// Changes the state, and then grants what it can.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut SchedulerState)) {
        let mut granted = Vec::new();
        let mut state = self.state.lock();
        change(&mut state);
        self.long_requests.store(state.concurrency.limit(), Relaxed);
        let long_units = (self.slots * UNITS_PER_SLOT / state.concurrency.limit()).min(self.slots / 2 * UNITS_PER_SLOT);
        let units_of = |waiting: &Waiting| if waiting.is_long { long_units } else { UNITS_PER_SLOT };
        for priority in PRIORITIES {
            let index = priority as usize;
            loop {
                let free = self.free_units(priority, &state);
                let SchedulerState { waiting, used_by, .. } = &mut *state;
                let load = |user| used_by.get(&(priority, user)).copied().unwrap_or(0);
                let next = waiting[index].pop_if(load, |next| units_of(next) <= free || next.grant.is_closed());
                let Some((user, next)) = next else { break };
                if next.grant.is_closed() {
                    continue;
                }
                let units = units_of(&next);
                let Waiting { is_long, is_delayed, grant } = next;
                state.in_use[index] += units;
                *state.used_by.entry((priority, user)).or_default() += units;
                state.long_in_flight += usize::from(is_long);
                let sample =
                    (is_long && is_delayed).then(|| state.concurrency.begin(state.long_in_flight, Instant::now()));
                granted.push((grant, IoPermit { scheduler: self.clone(), user, priority, units, is_long, sample }));
            }
            if !state.waiting[index].is_empty() {
                break;
            }
        }
        for waiting in state.waiting.iter_mut().flat_map(Lanes::newest_mut) {
            waiting.is_delayed = true;
        }
        debug_assert!(state.in_use.iter().sum::<usize>() <= self.slots * UNITS_PER_SLOT);
        // A permit that nobody takes is dropped here, and comes back for the lock.
        drop(state);
        for (grant, permit) in granted {
            let _ = grant.send(permit);
        }
    }
}

impl IoPermit {
    /// Its request has brought `bytes`, and has ended.
    pub fn complete(self, bytes: u64) {
        if let Some(sample) = self.sample.filter(|_| bytes > SHORT_REQUEST_BYTES) {
            self.scheduler.state.lock().concurrency.record(sample, bytes, Instant::now());
        }
    }
}

impl Drop for IoPermit {
    fn drop(&mut self) {
        self.scheduler.change(|state| {
            state.in_use[self.priority as usize] -= self.units;
            let lane = (self.priority, self.user);
            if let Some(used) = state.used_by.remove(&lane).filter(|used| *used > self.units) {
                state.used_by.insert(lane, used - self.units);
            }
            state.long_in_flight -= usize::from(self.is_long);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures_util::{FutureExt, StreamExt, stream};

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

    #[test]
    fn a_starved_queue_forgets_those_who_gave_up() {
        let scheduler = IoScheduler::new(8, 1);
        let _readers: Vec<_> = (0..8).map(|_| scheduler.permit(Priority::Demand, 1).now_or_never()).collect();
        let mut next_reader = Box::pin(scheduler.permit(Priority::Demand, 1));
        assert!((&mut next_reader).now_or_never().is_none());
        for _ in 0..1000 {
            assert!(scheduler.permit(Priority::ReadAhead, 1).now_or_never().is_none());
        }
        assert!(scheduler.state.lock().waiting[Priority::ReadAhead as usize].count() < 10);
    }

    #[test]
    fn a_user_gets_the_next_free_slot_although_anothers_warm_up_has_queued_first() {
        let scheduler = IoScheduler::new(16, 1);
        let request = |user| Box::pin(scheduler.permit_for(user, Priority::Warm, 1));
        let mut running: Vec<IoPermit> = std::iter::from_fn(|| request(1).now_or_never()?).collect();
        let mut queued = [1, 1, 2].map(request);
        assert!(queued.iter_mut().all(|waiting| waiting.now_or_never().is_none()));
        running.pop();
        let granted = queued.each_mut().map(|waiting| waiting.now_or_never());
        assert_eq!(granted.map(|permit| permit.is_some()), [false, false, true]);
    }

    const RUN_BYTES: u64 = 16 * BLOCK_BYTES;

    /// Sends long requests over a link that `full_at` connections fill. Returns the share of the link that they use,
    /// and the limit that they end with.
    async fn stream(scheduler: &Arc<IoScheduler>, full_at: usize, requests: usize, seed: u64) -> (f64, usize) {
        let in_flight = &AtomicUsize::new(0);
        let mut random = fastrand::Rng::with_seed(seed);
        let request = |speed: f64| async move {
            let permit = scheduler.permit(Priority::ReadAhead, RUN_BYTES).await.unwrap();
            in_flight.fetch_add(1, Relaxed);
            // Alone on the link, it takes a second on average.
            for _ in 0..4 {
                let crowding = in_flight.load(Relaxed) as f64 / full_at as f64;
                tokio::time::sleep(Duration::from_secs_f64(crowding.max(1.0) / 4.0 / speed)).await;
            }
            in_flight.fetch_sub(1, Relaxed);
            permit.complete(RUN_BYTES);
        };
        let started = Instant::now();
        let speeds = (0..requests).map(|_| 0.7 + 0.6 * random.f64());
        stream::iter(speeds).map(request).buffer_unordered(300).collect::<()>().await;
        (requests as f64 / full_at as f64 / started.elapsed().as_secs_f64(), scheduler.long_requests())
    }

    #[tokio::test(start_paused = true)]
    async fn long_requests_grow_until_the_link_is_full_and_shrink_with_it() {
        for seed in 0..5 {
            let scheduler = IoScheduler::new(256, 12);
            let (used, limit) = stream(&scheduler, 60, 3000, seed).await;
            assert!(used > 0.75 && (50..=150).contains(&limit), "seed {seed}: {used:.2} of the link, with {limit}");
            let (_, limit) = stream(&scheduler, 6, 6000, seed).await;
            assert!(limit <= 27, "seed {seed}: still {limit} on a slow link");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn long_requests_never_outgrow_the_slots() {
        let (_, limit) = stream(&IoScheduler::new(40, 12), 1000, 1000, 1).await;
        assert!((26..=40).contains(&limit), "{limit}");
    }
}
