//! Which upload goes next.
//!
//! A request needs two things: memory for its body, which all stores of a daemon share, and space in
//! the window of its own store. It keeps the memory until it is removed. It is in the window only while it
//! is about to use the link or is using it, so a request that fails or hangs does not keep the link idle.
//!
//! This module is pure: it has no clock and wakes nobody.

use std::collections::BTreeMap;

use super::shares::Shares;
use super::window::SendWindow;

/// An awaited request up to this size is an express request: it passes the queue, the window and the
/// shared memory.
const LARGEST_EXPRESS_BYTES: u64 = 1 << 20;
/// Express requests have this much memory of their own. Beyond it they queue like the rest.
const EXPRESS_MEMORY_BYTES: u64 = 16 << 20;

/// Most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A caller is blocked until it arrives, as in `fsync`.
    Awaited,
    /// Ahead of ordinary uploads.
    First,
    /// An ordinary upload.
    Batch,
    /// Takes the capacity that nothing else wants.
    Background,
}

/// The link to one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(u64);

/// The least is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePosition {
    urgency: Urgency,
    /// False for a waiter that was promoted to the place of a failed request.
    is_in_arrival_order: bool,
    arrival: u64,
}

impl QueuePosition {
    fn last(urgency: Urgency, arrival: u64) -> Self {
        Self { urgency, is_in_arrival_order: true, arrival }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RequestStage {
    /// It has no memory yet.
    Queued(QueuePosition),
    /// It has memory, and waits for the window in order to send again.
    Requeued(QueuePosition),
    /// It has memory, and counts against the window.
    InWindow,
    /// It has memory only: it is overdue, backing off, or done.
    OutOfWindow,
    /// It has express memory, and does not count against the window.
    Express,
}

struct UploadRequest {
    user: u32,
    link: LinkId,
    bytes: u64,
    urgency: Urgency,
    stage: RequestStage,
    /// One of its attempts has failed or been overdue.
    has_failed: bool,
}

struct LinkState {
    window: SendWindow,
    bytes_in_window: u64,
}

/// Something larger than the whole limit fits once it is alone.
fn fits(bytes: u64, used: u64, limit: u64) -> bool {
    used == 0 || used.saturating_add(bytes) <= limit
}

/// The queue and the three sums of bytes follow from the requests' stages. Only `set_stage` changes them.
/// A link is removed only after all of its requests.
pub struct UploadScheduler {
    memory_limit: u64,
    memory_used: u64,
    express_memory_used: u64,
    links: BTreeMap<LinkId, LinkState>,
    requests: BTreeMap<RequestId, UploadRequest>,
    queue: BTreeMap<QueuePosition, RequestId>,
    shares: Shares,
    /// The size of the first request that `admit` could fit into its window, but not into memory.
    waiting_for_memory: Option<u64>,
    next_number: u64,
}

impl UploadScheduler {
    pub fn new(memory_limit: u64) -> Self {
        Self {
            memory_limit,
            memory_used: 0,
            express_memory_used: 0,
            links: BTreeMap::new(),
            requests: BTreeMap::new(),
            queue: BTreeMap::new(),
            shares: Shares::default(),
            waiting_for_memory: None,
            next_number: 0,
        }
    }

    pub fn add_link(&mut self, rate_limit: Option<u64>) -> LinkId {
        let id = LinkId(self.take_number());
        let window = SendWindow::new(self.memory_limit, rate_limit);
        self.links.insert(id, LinkState { window, bytes_in_window: 0 });
        id
    }

    pub fn set_rate_limit(&mut self, rate_limit: Option<u64>) {
        for link in self.links.values_mut() {
            link.window.set_limits(self.memory_limit, rate_limit);
        }
    }

    pub fn remove_link(&mut self, link: LinkId) {
        debug_assert!(self.requests.values().all(|request| request.link != link), "a request outlives its link");
        self.links.remove(&link);
    }

    #[cfg(test)]
    pub fn link_count(&self) -> usize {
        self.links.len()
    }

    pub fn window(&mut self, link: LinkId) -> &mut SendWindow {
        &mut self.links.get_mut(&link).expect("a link outlives its users").window
    }

    fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }

    #[cfg(test)]
    fn add(&mut self, link: LinkId, bytes: u64, urgency: Urgency) -> RequestId {
        self.add_for(0, link, bytes, urgency)
    }

    pub fn add_for(&mut self, user: u32, link: LinkId, bytes: u64, urgency: Urgency) -> RequestId {
        let arrival = self.take_number();
        let id = RequestId(arrival);
        let position = QueuePosition::last(urgency, arrival);
        self.requests.insert(
            id,
            UploadRequest { user, link, bytes, urgency, stage: RequestStage::Queued(position), has_failed: false },
        );
        self.queue.insert(position, id);
        id
    }

    pub fn remove(&mut self, id: RequestId) {
        self.set_stage(id, None);
    }

    fn stage(&self, id: RequestId) -> Option<RequestStage> {
        self.requests.get(&id).map(|request| request.stage)
    }

    pub fn may_send(&self, id: RequestId) -> bool {
        matches!(self.stage(id), Some(RequestStage::InWindow | RequestStage::Express))
    }

    pub fn is_express(&self, id: RequestId) -> bool {
        self.stage(id) == Some(RequestStage::Express)
    }

    /// `None` removes the request.
    fn set_stage(&mut self, id: RequestId, stage: Option<RequestStage>) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let link = self.links.get_mut(&request.link).expect("a link outlives its requests");
        if let RequestStage::Queued(position) | RequestStage::Requeued(position) = request.stage {
            self.queue.remove(&position);
        }
        match request.stage {
            RequestStage::Queued(_) => {}
            RequestStage::Express => self.express_memory_used -= request.bytes,
            RequestStage::Requeued(_) | RequestStage::OutOfWindow => self.memory_used -= request.bytes,
            RequestStage::InWindow => {
                self.memory_used -= request.bytes;
                link.bytes_in_window -= request.bytes;
            }
        }
        let Some(stage) = stage else {
            self.requests.remove(&id);
            return;
        };
        request.stage = stage;
        if let RequestStage::Queued(position) | RequestStage::Requeued(position) = stage {
            self.queue.insert(position, id);
        }
        match stage {
            RequestStage::Queued(_) => {}
            RequestStage::Express => self.express_memory_used += request.bytes,
            RequestStage::Requeued(_) | RequestStage::OutOfWindow => self.memory_used += request.bytes,
            RequestStage::InWindow => {
                self.memory_used += request.bytes;
                link.bytes_in_window += request.bytes;
            }
        }
    }

    /// Queues for the window for another attempt, behind the waiters of the same urgency.
    pub fn requeue(&mut self, id: RequestId) {
        let arrival = self.take_number();
        if let Some(request) = self.requests.get(&id)
            && request.stage == RequestStage::OutOfWindow
        {
            self.set_stage(id, Some(RequestStage::Requeued(QueuePosition::last(request.urgency, arrival))));
        }
    }

    /// Gives up the request's place in the window, or its wait for one. It keeps its memory.
    pub fn leave_window(&mut self, id: RequestId) {
        if matches!(self.stage(id), Some(RequestStage::InWindow | RequestStage::Requeued(_))) {
            self.set_stage(id, Some(RequestStage::OutOfWindow));
        }
    }

    /// Its attempt is moving. If it was overdue it counts against the window again, whether or not it fits.
    pub fn record_moving(&mut self, id: RequestId) {
        if self.stage(id) == Some(RequestStage::OutOfWindow) {
            self.set_stage(id, Some(RequestStage::InWindow));
        }
    }

    /// Its attempt has failed or is overdue. Its place goes to the oldest of the less urgent waiters:
    /// otherwise the parts of one urgent file that can never arrive would starve them.
    pub fn record_failure(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        if request.stage != RequestStage::InWindow {
            return;
        }
        request.has_failed = true;
        let link = request.link;
        let urgency = request.urgency;
        self.leave_window(id);
        self.promote_oldest_waiter(link, urgency);
    }

    /// The same waiter is chosen until it has been served, so an outage does not reorder the whole queue.
    fn promote_oldest_waiter(&mut self, link: LinkId, urgency: Urgency) {
        let is_candidate = |request: &UploadRequest| request.link == link && request.urgency > urgency;
        let waiters = self.queue.iter().filter(|(_, id)| is_candidate(&self.requests[id]));
        let Some((old, &id)) = waiters.min_by_key(|(position, _)| position.arrival) else { return };
        let new = QueuePosition { urgency: old.urgency.min(urgency), is_in_arrival_order: false, arrival: old.arrival };
        let stage = if self.stage(id) == Some(RequestStage::Queued(*old)) {
            RequestStage::Queued(new)
        } else {
            RequestStage::Requeued(new)
        };
        self.set_stage(id, Some(stage));
    }

    /// Whether failing requests have so much of the memory that others cannot start.
    pub fn is_memory_held_by_failures(&self) -> bool {
        let Some(wanted) = self.waiting_for_memory else { return false };
        let held = self.requests.values().filter(|request| request.has_failed).map(|request| request.bytes).sum();
        held > self.memory_limit / 2 || !fits(wanted, held, self.memory_limit)
    }

    /// Admits the waiters that can go now, and returns them. Call it after every other change.
    ///
    /// Nobody passes a waiter that lacks the same resource, so a large request is not starved by small
    /// ones. A retry does pass one that lacks memory, since it may hold the very memory that is wanted.
    pub fn admit(&mut self) -> Vec<RequestId> {
        let mut admitted = Vec::new();
        let mut full_links = Vec::new();
        self.waiting_for_memory = None;
        for id in self.waiters_in_turn() {
            let request = &self.requests[&id];
            let link = &self.links[&request.link];
            let needs_memory = matches!(request.stage, RequestStage::Queued(_));
            let lacks_memory =
                self.waiting_for_memory.is_some() || !fits(request.bytes, self.memory_used, self.memory_limit);
            if needs_memory && self.qualifies_as_express(request) {
                self.set_stage(id, Some(RequestStage::Express));
                admitted.push(id);
            } else if full_links.contains(&request.link) {
                continue;
            } else if !fits(request.bytes, link.bytes_in_window, link.window.bytes()) {
                full_links.push(request.link);
            } else if needs_memory && lacks_memory {
                self.waiting_for_memory = self.waiting_for_memory.or(Some(request.bytes));
            } else {
                self.shares.record_served(request.user, request.bytes);
                self.set_stage(id, Some(RequestStage::InWindow));
                admitted.push(id);
            }
        }
        admitted
    }

    /// Each user's waiters in the order of the queue, merged so that the users get even shares.
    fn waiters_in_turn(&self) -> Vec<RequestId> {
        let mut shares = self.shares.clone();
        let tagged = |id: &RequestId| {
            let request = &self.requests[id];
            (shares.take_tag(request.user, request.bytes), *id)
        };
        let mut waiters: Vec<(u64, RequestId)> = self.queue.values().map(tagged).collect();
        waiters.sort_by_key(|(tag, _)| *tag);
        waiters.into_iter().map(|(_, id)| id).collect()
    }

    fn qualifies_as_express(&self, request: &UploadRequest) -> bool {
        request.urgency == Urgency::Awaited
            && request.bytes <= LARGEST_EXPRESS_BYTES
            && fits(request.bytes, self.express_memory_used, EXPRESS_MEMORY_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::Urgency::{Awaited, Background, Batch, First};
    use super::*;

    const MIB: u64 = 1 << 20;
    /// The initial window holds one.
    const PART: u64 = 8 * MIB;

    fn with_one_link(memory: u64) -> (UploadScheduler, LinkId) {
        let mut scheduler = UploadScheduler::new(memory);
        let link = scheduler.add_link(None);
        (scheduler, link)
    }

    #[test]
    fn waiters_are_served_by_urgency_and_then_by_arrival() {
        let (mut scheduler, link) = with_one_link(100 * MIB);
        let ids = [Background, Batch, First, Batch, Awaited].map(|urgency| scheduler.add(link, PART, urgency));
        for index in [4, 2, 1, 3, 0] {
            assert_eq!(scheduler.admit(), [ids[index]]);
            scheduler.remove(ids[index]);
        }
    }

    #[test]
    fn users_take_turns_however_urgent_the_backlog_of_one_is() {
        let (mut scheduler, link) = with_one_link(100 * MIB);
        let ids = [(1, First), (1, First), (1, First), (2, Background), (2, Background)]
            .map(|(user, urgency)| scheduler.add_for(user, link, PART, urgency));
        for index in [0, 3, 1, 4, 2] {
            assert_eq!(scheduler.admit(), [ids[index]]);
            scheduler.remove(ids[index]);
        }
    }

    #[test]
    fn only_a_small_awaited_request_passes_a_part_that_is_larger_than_all_memory() {
        let (mut scheduler, link) = with_one_link(MIB);
        let part = scheduler.add(link, PART, Background);
        assert_eq!(scheduler.admit(), [part]);
        scheduler.add(link, PART, Awaited);
        scheduler.add(link, 100, First);
        let small = scheduler.add(link, 100, Awaited);
        assert_eq!(scheduler.admit(), [small]);
    }

    #[test]
    fn a_failing_request_leaves_its_place_to_a_less_urgent_one() {
        let (mut scheduler, link) = with_one_link(100 * MIB);
        let [failing, next_part, background] =
            [First, First, Background].map(|urgency| scheduler.add(link, PART, urgency));
        assert_eq!(scheduler.admit(), [failing]);
        scheduler.record_failure(failing);
        assert_eq!(scheduler.admit(), [background]);
        scheduler.requeue(failing);
        scheduler.remove(background);
        assert_eq!(scheduler.admit(), [next_part]);
    }

    #[test]
    fn a_full_window_does_not_hold_back_another_store() {
        let (mut scheduler, slow) = with_one_link(100 * MIB);
        let other = scheduler.add_link(None);
        let ids = [(slow, First), (slow, First), (other, Background)]
            .map(|(link, urgency)| scheduler.add(link, PART, urgency));
        assert_eq!(scheduler.admit(), [ids[0], ids[2]]);
    }

    #[test]
    fn whatever_happens_memory_is_bounded_and_somebody_can_go_on() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let limit = random.u64(1..40 * MIB);
            let mut scheduler = UploadScheduler::new(limit);
            let links = [scheduler.add_link(None), scheduler.add_link(Some(MIB))];
            for _ in 0..300 {
                let bytes = random.u64(0..=2 * PART) >> random.u32(0..8);
                let urgency = [Awaited, First, Batch, Background][random.usize(..4)];
                match (random.u32(..7), random.choice(scheduler.requests.keys().copied())) {
                    (0, Some(id)) => scheduler.remove(id),
                    (1, Some(id)) => scheduler.record_failure(id),
                    (2, Some(id)) => scheduler.record_moving(id),
                    (3, Some(id)) => scheduler.requeue(id),
                    (4, Some(id)) => scheduler.leave_window(id),
                    _ => {
                        scheduler.add(links[random.usize(..2)], bytes, urgency);
                    }
                }
                scheduler.admit();
                let stages = || scheduler.requests.values().map(|request| (request.stage, request.bytes));
                let holders = stages()
                    .filter(|held| !matches!(held, (RequestStage::Queued(_) | RequestStage::Express, _) | (_, 0)));
                let held: Vec<u64> = holders.map(|(_, bytes)| bytes).collect();
                assert_eq!(held.iter().sum::<u64>(), scheduler.memory_used, "seed {seed}");
                assert!(scheduler.memory_used <= limit || held.len() == 1, "seed {seed}");
                assert!(scheduler.express_memory_used <= EXPRESS_MEMORY_BYTES, "seed {seed}");
                let somebody_runs =
                    stages().any(|(stage, _)| matches!(stage, RequestStage::InWindow | RequestStage::OutOfWindow));
                assert!(scheduler.queue.is_empty() || somebody_runs, "seed {seed}: deadlock");
            }
        }
    }
}
