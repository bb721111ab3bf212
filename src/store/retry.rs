//! Deadlines and retries. A request that is slow against recent ones is dropped and sent again.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::backend::Backend;
use super::copy_rate::CopyRate;
use super::error::{Result, StoreError};
use super::uplink::UploadPermit;
use crate::clock::Instant;
use crate::counter::Counter;

const LEAST_PATIENCE: Duration = Duration::from_secs(2);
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
pub enum Work<'a> {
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

pub struct Retrier {
    timeout: Duration,
    usual_latency_micros: AtomicU64,
    copy_rate: CopyRate,
    down: AtomicBool,
    last_failure: Mutex<Option<Instant>>,
    pub retries: Counter,
}

/// The attempts at one request.
pub struct Attempts<'a> {
    retrier: &'a Retrier,
    /// The time for retries runs from here.
    charged_since: Instant,
    latest_started: Instant,
    failures: u32,
    stalls: u32,
    uncharged: u32,
}

impl Retrier {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            usual_latency_micros: 0.into(),
            copy_rate: CopyRate::new(),
            down: false.into(),
            last_failure: Mutex::default(),
            retries: Counter::default(),
        }
    }

    pub fn is_down(&self) -> bool {
        self.down.load(Relaxed)
    }

    pub fn has_just_failed(&self) -> bool {
        self.last_failure.lock().is_some_and(|at| at.elapsed() < LONGEST_BACKOFF)
    }

    pub fn attempts(&self) -> Attempts<'_> {
        let now = Instant::now();
        Attempts { retrier: self, charged_since: now, latest_started: now, failures: 0, stalls: 0, uncharged: 0 }
    }

    pub async fn run<T, F>(&self, backend: &dyn Backend, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut attempts = self.attempts();
        loop {
            match attempts.request(Duration::ZERO, request()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => attempts.recover_from(error, backend).await?,
            }
        }
    }
}

impl Attempts<'_> {
    /// The silence that any request is allowed.
    fn timeout(&self) -> Duration {
        let usual = Duration::from_micros(self.retrier.usual_latency_micros.load(Relaxed));
        let timeout = LEAST_PATIENCE.max(usual * TIMES_USUAL_LATENCY) * (1 << self.stalls.min(10));
        timeout.min(self.retrier.timeout)
    }

    /// Waits for `step` as long as is reasonable, and longer after each stall.
    pub async fn within_patience<T>(
        &mut self,
        allowance: Duration,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let patience = self.timeout() + allowance;
        tokio::time::timeout(patience, step).await.unwrap_or_else(|_| {
            self.stalls += 1;
            Err(StoreError::Unavailable(format!("no answer within {:.1} s", patience.as_secs_f64())))
        })
    }

    pub async fn request<T>(&mut self, allowance: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.latest_started = Instant::now();
        let answer = self.within_patience(allowance, request).await?;
        self.retrier.down.store(false, Relaxed);
        if allowance.is_zero() {
            let (usual, taken) = (&self.retrier.usual_latency_micros, self.latest_started.elapsed().as_micros() as u64);
            usual.store((usual.load(Relaxed) * 15 + taken) / 16, Relaxed);
            crate::latency::STORE.observe(taken as f64 / 1e6);
        }
        Ok(answer)
    }

    /// One attempt at a write.
    pub async fn write<T>(&mut self, work: Work<'_>, request: impl Future<Output = Result<T>>) -> Result<T> {
        match work {
            Work::Small => self.request(WRITE_ALLOWANCE, request).await,
            Work::Copy { bytes } => self.copy(bytes, request).await,
            Work::Upload { bytes, permit } => self.upload(bytes, permit, request).await,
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
        self.stalls += u32::from(sent.has_stalled);
        if sent.answer.is_ok() {
            self.retrier.down.store(false, Relaxed);
        }
        // On a slow link one attempt can outlast the whole time for retries, with nothing wrong.
        if sent.time_spent_moving >= SUSTAINED_PROGRESS && self.uncharged < MOST_UNCHARGED_ATTEMPTS {
            self.uncharged += 1;
            self.charged_since += queued.elapsed();
        }
        sent.answer
    }

    /// Returns once it is time to try again, or gives the error back.
    pub async fn recover_from(&mut self, error: StoreError, backend: &dyn Backend) -> Result<()> {
        self.failures += 1;
        let in_time = self.charged_since.elapsed() < self.retrier.timeout;
        match &error {
            StoreError::Unavailable(_) => {
                *self.retrier.last_failure.lock() = Some(Instant::now());
                if self.failures >= FAILURES_FOR_OUTAGE || !in_time {
                    self.retrier.down.store(true, Relaxed);
                }
                if !in_time {
                    return Err(error);
                }
                let backoff = LONGEST_BACKOFF.min(FIRST_BACKOFF * (1 << self.failures.min(10)));
                tokio::time::sleep(backoff.mul_f64(0.25 + 0.75 * fastrand::f64())).await;
            }
            StoreError::Denied(_) if in_time && backend.renew_credentials(self.latest_started).await => {}
            _ => return Err(error),
        }
        tracing::debug!(%error, "retrying a request");
        self.retrier.retries.add(1);
        Ok(())
    }
}
