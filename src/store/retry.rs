//! Deadlines and retries. A request that is slow against recent ones is dropped and sent again.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::backend::ReadBackend;
use super::copy_rate::CopyRate;
use super::error::{Cause, Result, StoreError};
use super::uplink::UploadPermit;
use crate::clock::Instant;
use crate::counter::Counter;
use crate::sync::Mutex;

const SHORTEST_TIMEOUT: Duration = Duration::from_secs(2);
const TIMES_USUAL_LATENCY: u32 = 8;
const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// One or two failures are routine in a cloud store.
const FAILURES_FOR_OUTAGE: u32 = 3;
/// A store answers a write only once it is durable.
const WRITE_ALLOWANCE: Duration = Duration::from_secs(5);
/// A body that moves for longer than this was really being sent, and not just swallowed by buffers.
const SUSTAINED_PROGRESS: Duration = Duration::from_secs(1);
/// There is a limit because a store may take a whole body and then fail, every time.
const MOST_UNCHARGED_ATTEMPTS: u32 = 3;

/// What a write has to do, which decides how long an attempt at it may take.
#[derive(Clone, Copy)]
pub enum WriteKind<'a> {
    /// Neither side has bytes to move.
    Small,
    /// The store moves the bytes by itself.
    Copy {
        bytes: u64,
    },
    Upload {
        bytes: u64,
        permit: &'a UploadPermit,
    },
}

impl WriteKind<'_> {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Small => 0,
            Self::Copy { bytes } | Self::Upload { bytes, .. } => bytes,
        }
    }
}

/// What the requests to one store have shown about it, from which each attempt gets its deadline.
pub struct Retrier {
    /// How long a failing request is retried.
    timeout: Duration,
    /// A moving average over successful reads.
    usual_latency_micros: AtomicU64,
    copy_rate: CopyRate,
    /// It is set when one request keeps failing, and cleared when any succeeds.
    is_down: AtomicBool,
    last_failure: Mutex<Option<Instant>>,
    /// These two say what has happened to any request since `take_outcomes`.
    has_succeeded: AtomicBool,
    has_been_denied: AtomicBool,
    retries: Counter,
}

pub struct Outcomes {
    pub any_success: bool,
    pub any_denial: bool,
}

/// The attempts at one request.
pub struct Attempts<'a> {
    retrier: &'a Retrier,
    /// The time for retries runs from here.
    charged_since: Instant,
    latest_started: Instant,
    failures: u32,
    /// The attempts that were dropped for their silence. Each doubles the timeout of the next.
    stalls: u32,
    /// The attempts whose time did not count against the time for retries.
    uncharged: u32,
}

impl Retrier {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            usual_latency_micros: 0.into(),
            copy_rate: CopyRate::new(),
            is_down: false.into(),
            last_failure: Mutex::default(),
            has_succeeded: false.into(),
            has_been_denied: false.into(),
            retries: Counter::default(),
        }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    pub fn set_down(&self, is_down: bool) {
        if is_down { self.record_failure(true) } else { self.record_success() }
    }

    pub fn has_just_failed(&self) -> bool {
        self.last_failure.lock().is_some_and(|at| at.elapsed() < LONGEST_BACKOFF)
    }

    pub fn retries(&self) -> u64 {
        self.retries.get()
    }

    pub fn take_outcomes(&self) -> Outcomes {
        Outcomes {
            any_success: self.has_succeeded.swap(false, Relaxed),
            any_denial: self.has_been_denied.swap(false, Relaxed),
        }
    }

    fn usual_latency(&self) -> Duration {
        Duration::from_micros(self.usual_latency_micros.load(Relaxed))
    }

    fn record_latency(&self, latency: Duration) {
        let usual = self.usual_latency_micros.load(Relaxed);
        self.usual_latency_micros.store((usual * 15 + latency.as_micros() as u64) / 16, Relaxed);
        crate::latency::STORE.observe(latency.as_secs_f64());
    }

    fn record_success(&self) {
        self.is_down.store(false, Relaxed);
        self.has_succeeded.store(true, Relaxed);
    }

    fn record_failure(&self, is_outage: bool) {
        *self.last_failure.lock() = Some(Instant::now());
        if is_outage {
            self.is_down.store(true, Relaxed);
        }
    }

    pub fn attempts(&self) -> Attempts<'_> {
        let now = Instant::now();
        Attempts { retrier: self, charged_since: now, latest_started: now, failures: 0, stalls: 0, uncharged: 0 }
    }

    /// For the request that proves a connection. A slow answer is waited for as long as the timeout allows. A refused
    /// connection or an unknown name is far more often a mistake than an outage, and so ends it at once.
    pub async fn first_read<T, F>(&self, backend: &dyn ReadBackend, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut attempts = self.attempts();
        loop {
            let time_left = self.timeout.saturating_sub(attempts.charged_since.elapsed());
            match attempts.request(time_left.saturating_sub(attempts.timeout()), request()).await {
                Ok(answer) => return Ok(answer),
                Err(error @ StoreError::Unavailable(Cause::Unreachable(_))) => return Err(error),
                Err(error) => attempts.recover_from(error, backend).await?,
            }
        }
    }
}

impl Attempts<'_> {
    /// The silence that any request is allowed.
    fn timeout(&self) -> Duration {
        let at_first = SHORTEST_TIMEOUT.max(self.retrier.usual_latency() * TIMES_USUAL_LATENCY);
        let after_stalls = at_first * (1 << self.stalls.min(10));
        after_stalls.min(self.retrier.timeout)
    }

    /// Waits for `step` as long as any request may be silent, and `allowance` more.
    pub async fn with_timeout<T>(&mut self, allowance: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
        let timeout = self.timeout() + allowance;
        match tokio::time::timeout(timeout, step).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.stalls += 1;
                Err(StoreError::Unavailable(Cause::TimedOut(timeout)))
            }
        }
    }

    async fn request<T>(&mut self, allowance: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.latest_started = Instant::now();
        let answer = self.with_timeout(allowance, request).await?;
        self.retrier.record_success();
        Ok(answer)
    }

    /// One attempt at a read, up to its first byte.
    pub async fn read<T>(&mut self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = self.request(Duration::ZERO, request).await?;
        self.retrier.record_latency(self.latest_started.elapsed());
        Ok(answer)
    }

    /// One attempt at a write.
    pub async fn write<T>(&mut self, kind: WriteKind<'_>, request: impl Future<Output = Result<T>>) -> Result<T> {
        match kind {
            WriteKind::Small => self.request(WRITE_ALLOWANCE, request).await,
            WriteKind::Copy { bytes } => self.copy(bytes, request).await,
            WriteKind::Upload { bytes, permit } => self.upload(bytes, permit, request).await,
        }
    }

    async fn copy<T>(&mut self, bytes: u64, request: impl Future<Output = Result<T>>) -> Result<T> {
        let rate = &self.retrier.copy_rate;
        let allowed = rate.time_for(bytes);
        let stalls_before = self.stalls;
        let answer = self.request(WRITE_ALLOWANCE + allowed, request).await;
        if answer.is_ok() {
            rate.record_success(bytes, self.latest_started.elapsed());
        } else if self.stalls > stalls_before {
            rate.record_timeout(bytes, allowed);
        }
        answer
    }

    async fn upload<T>(
        &mut self,
        bytes: u64,
        permit: &UploadPermit,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let queued = Instant::now();
        let sent = permit.send(bytes, self.timeout() + WRITE_ALLOWANCE, request).await;
        self.latest_started = Instant::now() - sent.elapsed;
        if sent.has_stalled {
            self.stalls += 1;
        }
        if sent.answer.is_ok() {
            self.retrier.record_success();
        }
        // On a slow link one attempt can outlast the whole time for retries, with nothing wrong.
        if sent.time_spent_moving >= SUSTAINED_PROGRESS && self.uncharged < MOST_UNCHARGED_ATTEMPTS {
            self.uncharged += 1;
            self.charged_since += queued.elapsed();
        }
        sent.answer
    }

    /// Returns once it is time to try again, or gives the error back.
    pub async fn recover_from(&mut self, error: StoreError, backend: &dyn ReadBackend) -> Result<()> {
        self.failures += 1;
        let in_time = self.charged_since.elapsed() < self.retrier.timeout;
        match &error {
            StoreError::Unavailable(_) => {
                self.retrier.record_failure(self.failures >= FAILURES_FOR_OUTAGE || !in_time);
                if !in_time {
                    return Err(error);
                }
                let backoff = LONGEST_BACKOFF.min(FIRST_BACKOFF * (1 << self.failures.min(10)));
                // The jitter is added to what the store asks for, so that its clients do not all return at once.
                let asked_for = error.retry_after().unwrap_or_default();
                if self.charged_since.elapsed().saturating_add(asked_for) > self.retrier.timeout && !asked_for.is_zero()
                {
                    self.retrier.record_failure(true);
                    return Err(error);
                }
                tokio::time::sleep(asked_for + backoff.mul_f64(0.25 + 0.75 * fastrand::f64())).await;
            }
            StoreError::Denied(_) if in_time && backend.renew_credentials(self.latest_started).await => {}
            StoreError::Denied(_) | StoreError::Credentials(_) => {
                self.retrier.has_been_denied.store(true, Relaxed);
                return Err(error);
            }
            _ => return Err(error),
        }
        tracing::debug!(%error, "retrying a request");
        self.retrier.retries.add(1);
        Ok(())
    }
}
