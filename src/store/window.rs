//! What the link to one store can carry, learned from the uploads that cross it.
//!
//! The window is the number of bytes that may be in flight. Too few leave a fast link idle. Too many
//! make every request on a slow link take minutes, and an urgent one waits for all of them.
//!
//! Rates come from the store's answers only. Socket buffers and proxies take megabytes at once, so the
//! pace at which a connection takes a body shows that it is alive, and nothing more.
//!
//! This module is pure: it is told the time, and does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::clock::Instant;

/// The window holds about as much as the link carries in this time.
const TARGET_DURATION: Duration = Duration::from_secs(4);
/// A hundred small files, or one part. With the link to itself, that part shows what one connection can do.
const INITIAL_BYTES: u64 = 12 << 20;
/// In bytes per second, until the store has answered an upload.
const INITIAL_RATE: f64 = (1 << 20) as f64;
/// A shorter request counts as this long, since traffic shapers let a short burst through at full speed.
const SHORTEST_SAMPLE: Duration = Duration::from_millis(200);
/// When fewer bytes than this take long, the store is slow to answer. It says nothing about the link.
const SIGNIFICANT_BYTES: u64 = 256 << 10;
/// A request that is slower than this share of the fastest one was competing for the link.
/// Two requests on a full link get a half each.
const UNCONTENDED_SHARE: f64 = 0.7;
const SHORTEST_OVERDUE: Duration = Duration::from_secs(1);
const LONGEST_OVERDUE: Duration = Duration::from_secs(60);
/// However slow the link seems, buffers get no longer than this to drain.
const LONGEST_DRAIN: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TransferId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferHealth {
    Moving,
    /// Silent for longer than the link explains. It is probably not using the link, but may yet be answered.
    Overdue,
    /// Silent for so long that it should be sent again.
    Stalled {
        silence: Duration,
    },
}

/// One attempt at sending one body.
struct ActiveTransfer {
    bytes: u64,
    started: Instant,
    first_progress: Option<Instant>,
    last_progress: Instant,
    /// When the store last answered a transfer that this one may have been queued behind.
    last_answer_ahead: Instant,
    is_paused: bool,
    /// The most bytes that were in flight during its life, its own included.
    peak_load: u64,
    /// What other transfers delivered during its life, as far as they have been answered.
    delivered_by_others: u64,
    /// The window's, at its start or at the latest answer. Were it to follow stalls too, each of several
    /// transfers that hang together would put off the deadline of the next.
    cautious_rate: f64,
}

impl ActiveTransfer {
    fn may_be_queued_behind(&self, other: &Self) -> bool {
        self.bytes >= SIGNIFICANT_BYTES && other.started <= self.last_progress
    }

    /// Assumes that it was sent at an even pace from its start until `now`.
    fn bytes_sent_since(&self, since: Instant, now: Instant) -> u64 {
        if since <= self.started {
            return self.bytes;
        }
        (self.bytes as f64 * (now - since).div_duration_f64(now - self.started)) as u64
    }

    fn had_link_to_itself(&self) -> bool {
        self.peak_load.max(self.bytes + self.delivered_by_others) <= self.bytes + self.bytes / 4
    }
}

/// `bytes` is never above `largest_bytes`. A transfer is in `transfers` from `start` until the first of
/// `record_success`, `record_stall` and `forget`, and later reports about it are ignored.
pub struct SendWindow {
    bytes: u64,
    largest_bytes: u64,
    /// Of the whole link, in bytes per second. It errs on the low side.
    rate: f64,
    /// Like `rate`, but stalls lower it too, so that a link of any speed is given enough time in the end.
    /// It is kept apart because a stall may also be one key that the store does not answer for.
    cautious_rate: f64,
    /// The best that a single request has reached.
    best_request_rate: f64,
    transfers: BTreeMap<TransferId, ActiveTransfer>,
    next_id: u64,
}

fn bytes_in_target_duration(rate: f64) -> u64 {
    (rate * TARGET_DURATION.as_secs_f64()) as u64
}

fn time_to_send(bytes: u64, rate: f64, longest: Duration) -> Duration {
    Duration::try_from_secs_f64(bytes as f64 / rate).map_or(longest, |time| time.min(longest))
}

fn largest_bytes(memory_bytes: u64, rate_limit: Option<u64>) -> u64 {
    memory_bytes.min(rate_limit.map_or(u64::MAX, |rate| bytes_in_target_duration(rate as f64)))
}

impl SendWindow {
    pub fn new(memory_bytes: u64, rate_limit: Option<u64>) -> Self {
        let largest_bytes = largest_bytes(memory_bytes, rate_limit);
        Self {
            bytes: INITIAL_BYTES.min(largest_bytes),
            largest_bytes,
            rate: INITIAL_RATE,
            cautious_rate: INITIAL_RATE,
            best_request_rate: 0.0,
            transfers: BTreeMap::new(),
            next_id: 0,
        }
    }

    pub fn set_limits(&mut self, memory_bytes: u64, rate_limit: Option<u64>) {
        self.largest_bytes = largest_bytes(memory_bytes, rate_limit);
        self.bytes = self.bytes.min(self.largest_bytes);
    }

    /// It may be less than one request.
    pub fn bytes(&self) -> u64 {
        debug_assert!(self.bytes <= self.largest_bytes);
        self.bytes
    }

    /// The bytes in flight.
    fn load(&self) -> u64 {
        self.transfers.values().map(|transfer| transfer.bytes).sum()
    }

    pub fn start(&mut self, bytes: u64, now: Instant) -> TransferId {
        let id = TransferId(self.next_id);
        self.next_id += 1;
        let transfer = ActiveTransfer {
            bytes,
            started: now,
            first_progress: None,
            last_progress: now,
            last_answer_ahead: now,
            is_paused: false,
            peak_load: 0,
            delivered_by_others: 0,
            cautious_rate: self.cautious_rate,
        };
        self.transfers.insert(id, transfer);
        let load = self.load();
        for transfer in self.transfers.values_mut() {
            transfer.peak_load = transfer.peak_load.max(load);
        }
        id
    }

    /// The transfer waits for the rate limit until its next progress. That silence is of our own making.
    pub fn record_pause(&mut self, id: TransferId) {
        if let Some(transfer) = self.transfers.get_mut(&id) {
            transfer.is_paused = true;
        }
    }

    pub fn record_progress(&mut self, id: TransferId, now: Instant) {
        if let Some(transfer) = self.transfers.get_mut(&id) {
            transfer.first_progress.get_or_insert(now);
            transfer.last_progress = now;
            transfer.is_paused = false;
        }
    }

    /// From its first byte to its latest.
    pub fn time_spent_moving(&self, id: TransferId) -> Option<Duration> {
        let transfer = self.transfers.get(&id)?;
        Some(transfer.last_progress - transfer.first_progress?)
    }

    /// `timeout` is the silence that any request is allowed. To it comes the time that buffers need to
    /// drain: they may hold all that is in flight, and this transfer's bytes may be the last to leave.
    pub fn health(&self, id: TransferId, timeout: Duration, now: Instant) -> TransferHealth {
        let Some(transfer) = self.transfers.get(&id) else { return TransferHealth::Moving };
        if transfer.is_paused {
            return TransferHealth::Moving;
        }
        let own_silence = now - transfer.last_progress;
        let silence = own_silence.min(now - self.last_movement_ahead_of(transfer));
        let drain = time_to_send(2 * transfer.peak_load, transfer.cautious_rate, LONGEST_DRAIN);
        if silence > timeout.saturating_add(drain) || own_silence > timeout.saturating_add(LONGEST_DRAIN) {
            TransferHealth::Stalled { silence: own_silence }
        } else if silence > SHORTEST_OVERDUE + time_to_send(transfer.peak_load, self.rate, LONGEST_OVERDUE) {
            TransferHealth::Overdue
        } else {
            TransferHealth::Moving
        }
    }

    /// While the transfers ahead of a silent one still move, the link is merely slower than was thought.
    fn last_movement_ahead_of(&self, transfer: &ActiveTransfer) -> Instant {
        let ahead = self.transfers.values().filter(|other| transfer.may_be_queued_behind(other));
        ahead.map(|other| other.last_progress).fold(transfer.last_answer_ahead, Instant::max)
    }

    /// Ends a transfer that the store has accepted.
    pub fn record_success(&mut self, id: TransferId, now: Instant) {
        let load = self.load();
        let Some(transfer) = self.transfers.remove(&id) else { return };
        let duration = SHORTEST_SAMPLE.max(now - transfer.started);
        let was_slow = duration > TARGET_DURATION;
        let delivered = transfer.bytes + transfer.delivered_by_others;
        let link_rate = delivered as f64 / duration.as_secs_f64();
        let request_rate = transfer.bytes as f64 / duration.as_secs_f64();

        // A quick request may have left the link idle, so it shows only the least that the link can do.
        if was_slow && delivered >= SIGNIFICANT_BYTES {
            self.rate = link_rate;
            self.cautious_rate = link_rate;
        } else {
            self.rate = self.rate.max(link_rate);
            self.cautious_rate = self.cautious_rate.max(link_rate);
        }
        if request_rate > self.best_request_rate || (was_slow && transfer.had_link_to_itself()) {
            self.best_request_rate = request_rate;
        }

        // Far from the store each connection is slow, yet more of them carry more. So a request that
        // was not slowed by the others widens the window by one more, however long it took.
        let wanted = if request_rate >= self.best_request_rate * UNCONTENDED_SHARE {
            // A window that was not in use has proved nothing, and does not grow.
            self.bytes.max((self.bytes + transfer.bytes).min(2 * transfer.peak_load))
        } else if was_slow {
            self.bytes.min(load).saturating_sub(transfer.bytes)
        } else {
            self.bytes
        };
        self.bytes = wanted.max(bytes_in_target_duration(link_rate)).min(self.largest_bytes);

        for other in self.transfers.values_mut() {
            other.delivered_by_others += transfer.bytes_sent_since(other.started, now);
            other.cautious_rate = self.cautious_rate;
            if other.may_be_queued_behind(&transfer) {
                other.last_answer_ahead = now;
            }
        }
    }

    /// Ends a transfer that `health` found stalled.
    pub fn record_stall(&mut self, id: TransferId, now: Instant) {
        let Some(transfer) = self.transfers.remove(&id) else { return };
        if transfer.peak_load >= SIGNIFICANT_BYTES {
            // Had the link been any faster than this, the transfer would have arrived.
            let bytes = transfer.peak_load + transfer.delivered_by_others;
            self.cautious_rate = self.cautious_rate.min(bytes as f64 / (now - transfer.started).as_secs_f64());
        }
    }

    /// Ends a transfer that says nothing about the link, unless it has ended already.
    pub fn forget(&mut self, id: TransferId) {
        self.transfers.remove(&id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const PART: u64 = 8 * MIB;
    const MEMORY: u64 = 137 * MIB;
    const TIMEOUT: Duration = Duration::from_secs(7);
    const TICK: Duration = Duration::from_millis(10);

    /// A link that its connections share equally.
    #[derive(Clone, Copy, Debug)]
    struct Link {
        rate: u64,
        connection_rate: u64,
        latency: Duration,
        /// How far a connection takes the body ahead of the link.
        buffer_bytes: u64,
    }

    impl Link {
        fn shared(rate: u64) -> Self {
            Self { rate, connection_rate: rate, latency: Duration::from_millis(30), buffer_bytes: 4 * MIB }
        }
    }

    struct Connection {
        id: TransferId,
        unsent: u64,
        last_byte_sent: Instant,
    }

    #[derive(Debug, Default)]
    struct Outcome {
        elapsed: Duration,
        stalls: usize,
        /// How many requests were in flight as each one was answered.
        in_flight: Vec<usize>,
    }

    /// Sends `count` bodies of `size`, up to 96 at once, as the window allows.
    fn drain(window: &mut SendWindow, link: Link, count: usize, size: u64) -> Outcome {
        let started = Instant::now();
        let mut outcome = Outcome::default();
        let mut connections: Vec<Connection> = Vec::new();
        while outcome.in_flight.len() < count {
            assert!(outcome.stalls < 1000, "{link:?} never drains");
            let now = started + outcome.elapsed;
            let allowed = ((window.bytes() / size) as usize).clamp(1, 96).min(count - outcome.in_flight.len());
            while connections.len() < allowed {
                connections.push(Connection { id: window.start(size, now), unsent: size, last_byte_sent: now });
            }
            outcome.elapsed += TICK;
            let now = now + TICK;
            let in_flight = connections.len();
            let sending = connections.iter().filter(|connection| connection.unsent > 0).count().max(1) as u64;
            let share = link.connection_rate.min(link.rate / sending) * TICK.as_millis() as u64 / 1000;
            connections.retain_mut(|connection| {
                if connection.unsent > link.buffer_bytes {
                    window.record_progress(connection.id, now);
                }
                if connection.unsent > 0 {
                    connection.unsent = connection.unsent.saturating_sub(share);
                    connection.last_byte_sent = now;
                } else if now >= connection.last_byte_sent + link.latency {
                    window.record_success(connection.id, now);
                    outcome.in_flight.push(in_flight);
                    return false;
                }
                let is_stalled = matches!(window.health(connection.id, TIMEOUT, now), TransferHealth::Stalled { .. });
                if is_stalled {
                    window.record_stall(connection.id, now);
                    outcome.stalls += 1;
                }
                !is_stalled
            });
        }
        outcome
    }

    #[test]
    fn on_a_fast_link_one_answer_opens_the_window_fully() {
        let mut window = SendWindow::new(MEMORY, None);
        drain(&mut window, Link { connection_rate: 60 * MIB, ..Link::shared(1000 * MIB) }, 1, PART);
        assert_eq!(window.bytes(), MEMORY);
    }

    #[test]
    fn small_files_on_a_fast_link_are_never_held_back() {
        let outcome = drain(&mut SendWindow::new(MEMORY, None), Link::shared(1000 * MIB), 96 * 40, 110 << 10);
        assert!(outcome.in_flight.iter().all(|&requests| requests == 96), "{outcome:?}");
    }

    #[test]
    fn a_slow_link_is_kept_busy_by_one_or_two_parts_that_are_sent_once() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20 {
            let link = Link { buffer_bytes: random.u64(0..=PART), ..Link::shared(random.u64(400_000..4_000_000)) };
            let outcome = drain(&mut SendWindow::new(MEMORY, None), link, 25, PART);
            assert_eq!(outcome.stalls, 0, "{link:?}");
            assert!(outcome.in_flight.iter().all(|&parts| parts <= 2), "{link:?}: {outcome:?}");
            assert!(outcome.elapsed.as_secs_f64() < 1.05 * (25 * PART) as f64 / link.rate as f64, "{link:?}");
        }
    }

    #[test]
    fn slow_connections_on_a_wide_link_fill_the_window() {
        let mut window = SendWindow::new(MEMORY, None);
        drain(&mut window, Link { connection_rate: MIB, ..Link::shared(100 * MIB) }, 40, PART);
        assert_eq!(window.bytes(), MEMORY);
    }

    #[test]
    fn the_window_follows_a_link_that_slows_down_and_recovers() {
        let mut window = SendWindow::new(MEMORY, None);
        drain(&mut window, Link::shared(500 * MIB), 40, PART);
        let outcome = drain(&mut window, Link::shared(2_000_000), 40, PART);
        assert!(outcome.in_flight[25..].iter().all(|&parts| parts <= 2), "{outcome:?}");
        drain(&mut window, Link::shared(500 * MIB), 1, PART);
        assert_eq!(window.bytes(), MEMORY);
    }

    #[test]
    fn any_link_drains_even_behind_a_proxy_that_swallows_whole_bodies() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..12 {
            let link = Link { buffer_bytes: u64::MAX, ..Link::shared(50_000 << random.u32(0..8)) };
            let size = PART >> random.u32(0..5);
            let outcome = drain(&mut SendWindow::new(MEMORY, None), link, 30, size);
            assert!(outcome.stalls as u64 * size <= 4 * INITIAL_BYTES, "{link:?}, {size}: {outcome:?}");
        }
    }

    #[test]
    fn silence_is_first_overdue_and_then_a_stall_but_a_pause_is_neither() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let mut window = SendWindow::new(MEMORY, None);
        let id = window.start(MIB, start);
        window.record_pause(id);
        assert_eq!(window.health(id, TIMEOUT, after(1000)), TransferHealth::Moving);
        window.record_progress(id, after(1000));
        assert_eq!(window.health(id, TIMEOUT, after(1001)), TransferHealth::Moving);
        assert_eq!(window.health(id, TIMEOUT, after(1003)), TransferHealth::Overdue);
        assert_eq!(
            window.health(id, TIMEOUT, after(1010)),
            TransferHealth::Stalled { silence: Duration::from_secs(10) }
        );
    }

    #[test]
    fn quick_small_answers_do_not_open_the_window_of_a_slow_link() {
        let mut window = SendWindow::new(MEMORY, None);
        drain(&mut window, Link::shared(1_000_000), 3, PART);
        let before = window.bytes();
        for _ in 0..1000 {
            drain(&mut window, Link::shared(1000 * MIB), 1, 64 << 10);
        }
        assert_eq!(window.bytes(), before);
    }
}
