//! How many long requests fill the link, found by trying more and fewer. Pure.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::clock::Instant;

/// A trial has half as many requests again, or a third fewer.
const STEP: f64 = 1.5;
/// The larger of two limits is worth having only if it carries this many times as much.
const WORTHWHILE_GAIN: f64 = 1.15;
/// Rounds between a trial that has failed and the next.
const REST_ROUNDS: u32 = 3;

/// A request that was sent while others had to wait.
#[derive(Clone, Copy)]
pub struct Sample {
    round: u64,
    /// Itself included.
    in_flight: usize,
    started: Instant,
}

/// The requests that were sent under one limit and have ended.
#[derive(Default)]
struct Round {
    number: u64,
    requests: usize,
    /// Each request's bytes, times the requests that were in flight with it.
    link_bytes: f64,
    time: Duration,
}

/// What a limit was seen to carry, in bytes per second.
#[derive(Clone, Copy)]
struct Measured {
    limit: usize,
    rate: f64,
}

/// A limit that climbs for as long as that brings more bytes, whatever ends the gain: the link, the store, the cores or
/// the cache disk.
///
/// It goes by rounds of as many requests as the limit. Their total rate is compared, and not that of single requests,
/// because a store's connections differ twofold among themselves.
pub struct Concurrency {
    bounds: RangeInclusive<usize>,
    limit: usize,
    round: Round,
    /// During a trial, the limit to go back to.
    before_trial: Option<Measured>,
    tries_more: bool,
    rounds_to_rest: u32,
}

impl Concurrency {
    /// It begins at the lower bound.
    pub fn new(bounds: RangeInclusive<usize>) -> Self {
        let limit = *bounds.start();
        Self { bounds, limit, round: Round::default(), before_trial: None, tries_more: true, rounds_to_rest: 0 }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn begin(&self, in_flight: usize, now: Instant) -> Sample {
        Sample { round: self.round.number, in_flight, started: now }
    }

    pub fn record(&mut self, sample: Sample, bytes: u64, now: Instant) {
        let round = &mut self.round;
        if sample.round != round.number {
            return;
        }
        round.requests += 1;
        round.link_bytes += bytes as f64 * sample.in_flight as f64;
        round.time += now - sample.started;
        if round.requests >= self.limit {
            let measured = Measured { limit: self.limit, rate: round.link_bytes / round.time.as_secs_f64() };
            *round = Round { number: round.number + 1, ..Round::default() };
            self.end_round(measured);
        }
    }

    fn end_round(&mut self, latest: Measured) {
        if let Some(before) = self.before_trial.take() {
            let (fewer, more) = if self.tries_more { (before, latest) } else { (latest, before) };
            let is_more_better = more.rate >= fewer.rate * WORTHWHILE_GAIN;
            if is_more_better != self.tries_more {
                self.limit = before.limit;
                self.reverse();
                return;
            }
        }
        if self.rounds_to_rest > 0 {
            self.rounds_to_rest -= 1;
            return;
        }
        let factor = if self.tries_more { STEP } else { 1.0 / STEP };
        self.limit = ((latest.limit as f64 * factor).round() as usize).clamp(*self.bounds.start(), *self.bounds.end());
        if self.limit == latest.limit {
            self.reverse();
        } else {
            self.before_trial = Some(latest);
        }
    }

    fn reverse(&mut self) {
        self.tries_more = !self.tries_more;
        self.rounds_to_rest = REST_ROUNDS;
    }
}
