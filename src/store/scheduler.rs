//! Which upload goes next.
//!
//! A request needs two things: memory for its body, which all stores of a mount share, and room in
//! the window of its own store. It keeps the memory until it is removed. It has room only while it is
//! about to use the link or is using it, so a request that fails or hangs does not keep the link idle.
//!
//! This module is pure: it has no clock and wakes nobody.

use std::collections::BTreeMap;

use super::window::Window;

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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(u64);

/// The least is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    urgency: Urgency,
    /// False for a waiter that was given the turn of a failed request.
    waits_its_turn: bool,
    arrival: u64,
}

impl Position {
    fn last(urgency: Urgency, arrival: u64) -> Self {
        Self { urgency, waits_its_turn: true, arrival }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It has no memory yet.
    Queued(Position),
    /// It has memory, and waits for room in order to send again.
    Requeued(Position),
    /// It has memory and room.
    InWindow,
    /// It has memory only: it is overdue, backing off, or done.
    OutOfWindow,
    /// It has express memory, and needs no room.
    Express,
}

struct Request {
    link: LinkId,
    bytes: u64,
    urgency: Urgency,
    stage: Stage,
    /// One of its attempts has failed or been overdue.
    has_failed: bool,
}

struct Link {
    window: Window,
    bytes_in_window: u64,
}

/// Something larger than the whole limit fits once it is alone.
fn fits(bytes: u64, used: u64, limit: u64) -> bool {
    used == 0 || used.saturating_add(bytes) <= limit
}

/// The queue and the three sums of bytes follow from the requests' stages. Only `set_stage` changes them.
pub struct Scheduler {
    memory_limit: u64,
    memory_used: u64,
    express_memory_used: u64,
    links: Vec<Link>,
    requests: BTreeMap<RequestId, Request>,
    queue: BTreeMap<Position, RequestId>,
    /// The size of the first request that `admit` found room for, but no memory.
    waiting_for_memory: Option<u64>,
    next_number: u64,
}

impl Scheduler {
    pub fn new(memory_limit: u64) -> Self {
        Self {
            memory_limit,
            memory_used: 0,
            express_memory_used: 0,
            links: Vec::new(),
            requests: BTreeMap::new(),
            queue: BTreeMap::new(),
            waiting_for_memory: None,
            next_number: 0,
        }
    }

    pub fn add_link(&mut self, rate_limit: Option<u64>) -> LinkId {
        self.links.push(Link { window: Window::new(self.memory_limit, rate_limit), bytes_in_window: 0 });
        LinkId(self.links.len() - 1)
    }

    pub fn window(&mut self, link: LinkId) -> &mut Window {
        &mut self.links[link.0].window
    }

    fn take_number(&mut self) -> u64 {
        self.next_number += 1;
        self.next_number
    }

    pub fn add(&mut self, link: LinkId, bytes: u64, urgency: Urgency) -> RequestId {
        let arrival = self.take_number();
        let id = RequestId(arrival);
        let position = Position::last(urgency, arrival);
        self.requests.insert(id, Request { link, bytes, urgency, stage: Stage::Queued(position), has_failed: false });
        self.queue.insert(position, id);
        id
    }

    pub fn remove(&mut self, id: RequestId) {
        self.set_stage(id, None);
    }

    fn stage(&self, id: RequestId) -> Option<Stage> {
        self.requests.get(&id).map(|request| request.stage)
    }

    pub fn may_send(&self, id: RequestId) -> bool {
        matches!(self.stage(id), Some(Stage::InWindow | Stage::Express))
    }

    pub fn is_express(&self, id: RequestId) -> bool {
        self.stage(id) == Some(Stage::Express)
    }

    /// `None` removes the request.
    fn set_stage(&mut self, id: RequestId, stage: Option<Stage>) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let link = &mut self.links[request.link.0];
        if let Stage::Queued(position) | Stage::Requeued(position) = request.stage {
            self.queue.remove(&position);
        }
        match request.stage {
            Stage::Queued(_) => {}
            Stage::Express => self.express_memory_used -= request.bytes,
            Stage::Requeued(_) | Stage::OutOfWindow => self.memory_used -= request.bytes,
            Stage::InWindow => {
                self.memory_used -= request.bytes;
                link.bytes_in_window -= request.bytes;
            }
        }
        let Some(stage) = stage else {
            self.requests.remove(&id);
            return;
        };
        request.stage = stage;
        if let Stage::Queued(position) | Stage::Requeued(position) = stage {
            self.queue.insert(position, id);
        }
        match stage {
            Stage::Queued(_) => {}
            Stage::Express => self.express_memory_used += request.bytes,
            Stage::Requeued(_) | Stage::OutOfWindow => self.memory_used += request.bytes,
            Stage::InWindow => {
                self.memory_used += request.bytes;
                link.bytes_in_window += request.bytes;
            }
        }
    }

    /// Asks for room for another attempt, behind the waiters of the same urgency.
    pub fn requeue(&mut self, id: RequestId) {
        let arrival = self.take_number();
        if let Some(request) = self.requests.get(&id).filter(|request| request.stage == Stage::OutOfWindow) {
            self.set_stage(id, Some(Stage::Requeued(Position::last(request.urgency, arrival))));
        }
    }

    /// Gives up the request's room, or its wait for room. It keeps its memory.
    pub fn leave_window(&mut self, id: RequestId) {
        if matches!(self.stage(id), Some(Stage::InWindow | Stage::Requeued(_))) {
            self.set_stage(id, Some(Stage::OutOfWindow));
        }
    }

    /// Its attempt is moving. If it was overdue it counts against the window again, whether or not it fits.
    pub fn record_moving(&mut self, id: RequestId) {
        if self.stage(id) == Some(Stage::OutOfWindow) {
            self.set_stage(id, Some(Stage::InWindow));
        }
    }

    /// Its attempt has failed or is overdue. Its turn goes to the oldest of the less urgent waiters:
    /// otherwise the parts of one urgent file that can never arrive would take every turn from them.
    pub fn record_failure(&mut self, id: RequestId) {
        let Some(request) = self.requests.get_mut(&id).filter(|request| request.stage == Stage::InWindow) else {
            return;
        };
        request.has_failed = true;
        let link = request.link;
        let urgency = request.urgency;
        self.leave_window(id);
        self.promote_oldest_waiter(link, urgency);
    }

    /// The same waiter is chosen until it has been served, so an outage does not reorder the whole queue.
    fn promote_oldest_waiter(&mut self, link: LinkId, urgency: Urgency) {
        let is_candidate = |request: &Request| request.link == link && request.urgency > urgency;
        let waiters = self.queue.iter().filter(|(_, id)| is_candidate(&self.requests[id]));
        let Some((old, &id)) = waiters.min_by_key(|(position, _)| position.arrival) else { return };
        let new = Position { urgency: old.urgency.min(urgency), waits_its_turn: false, arrival: old.arrival };
        let stage = if self.stage(id) == Some(Stage::Queued(*old)) { Stage::Queued(new) } else { Stage::Requeued(new) };
        self.set_stage(id, Some(stage));
    }

    /// Whether failing requests have so much of the memory that others cannot start.
    pub fn is_memory_held_by_failures(&self) -> bool {
        let Some(wanted) = self.waiting_for_memory else { return false };
        let held = self.requests.values().filter(|request| request.has_failed).map(|request| request.bytes).sum();
        held > self.memory_limit / 2 || !fits(wanted, held, self.memory_limit)
    }

    /// Lets in the waiters whose turn it is, and returns them. Call it after every other change.
    ///
    /// Nobody passes a waiter that lacks the same resource, so a large request is not starved by small
    /// ones. A retry does pass one that lacks memory, since it may hold the very memory that is wanted.
    pub fn admit(&mut self) -> Vec<RequestId> {
        let mut admitted = Vec::new();
        let mut full_links = Vec::new();
        self.waiting_for_memory = None;
        for id in self.queue.values().copied().collect::<Vec<_>>() {
            let request = &self.requests[&id];
            let link = &self.links[request.link.0];
            let needs_memory = matches!(request.stage, Stage::Queued(_));
            let lacks_memory =
                self.waiting_for_memory.is_some() || !fits(request.bytes, self.memory_used, self.memory_limit);
            if needs_memory && self.qualifies_as_express(request) {
                self.set_stage(id, Some(Stage::Express));
                admitted.push(id);
            } else if full_links.contains(&request.link) {
                continue;
            } else if !fits(request.bytes, link.bytes_in_window, link.window.bytes()) {
                full_links.push(request.link);
            } else if needs_memory && lacks_memory {
                self.waiting_for_memory.get_or_insert(request.bytes);
            } else {
                self.set_stage(id, Some(Stage::InWindow));
                admitted.push(id);
            }
        }
        admitted
    }

    fn qualifies_as_express(&self, request: &Request) -> bool {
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
    /// The initial window has room for one.
    const PART: u64 = 8 * MIB;

    fn with_one_link(memory: u64) -> (Scheduler, LinkId) {
        let mut scheduler = Scheduler::new(memory);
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
    fn a_failing_request_leaves_its_turn_to_a_less_urgent_one() {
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
        let ids = [(slow, First), (slow, First), (other, Background)].map(|(link, it)| scheduler.add(link, PART, it));
        assert_eq!(scheduler.admit(), [ids[0], ids[2]]);
    }

    #[test]
    fn whatever_happens_memory_is_bounded_and_somebody_can_go_on() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let limit = random.u64(1..40 * MIB);
            let mut scheduler = Scheduler::new(limit);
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
                let holders = stages().filter(|it| !matches!(it, (Stage::Queued(_) | Stage::Express, _) | (_, 0)));
                let held: Vec<u64> = holders.map(|(_, bytes)| bytes).collect();
                assert_eq!(held.iter().sum::<u64>(), scheduler.memory_used, "seed {seed}");
                assert!(scheduler.memory_used <= limit || held.len() == 1, "seed {seed}");
                assert!(scheduler.express_memory_used <= EXPRESS_MEMORY_BYTES, "seed {seed}");
                let somebody_runs = stages().any(|(stage, _)| matches!(stage, Stage::InWindow | Stage::OutOfWindow));
                assert!(scheduler.queue.is_empty() || somebody_runs, "seed {seed}: deadlock");
            }
        }
    }
}
