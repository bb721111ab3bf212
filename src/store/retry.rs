//! Deadlines and retries. A request that is slow against recent ones is dropped and sent again.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backend::Backend;
use super::error::{Result, StoreError};
use crate::counter::Counter;

const LEAST_PATIENCE: Duration = Duration::from_secs(2);
const TIMES_USUAL_LATENCY: u32 = 8;
const FIRST_BACKOFF: Duration = Duration::from_millis(25);
const LONGEST_BACKOFF: Duration = Duration::from_secs(2);
/// One or two failures are routine in a cloud store.
const FAILURES_FOR_OUTAGE: u32 = 3;

pub struct Retrier {
    timeout: Duration,
    usual_latency_micros: AtomicU64,
    down: AtomicBool,
    last_failure: Mutex<Option<Instant>>,
    pub retries: Counter,
}

/// The attempts at one request.
pub struct Attempts<'a> {
    retrier: &'a Retrier,
    first_started: Instant,
    latest_started: Instant,
    failures: u32,
    stalls: u32,
}

impl Retrier {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            usual_latency_micros: 0.into(),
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
        Attempts { retrier: self, first_started: now, latest_started: now, failures: 0, stalls: 0 }
    }

    /// `allowance` is the extra time that an attempt may need for the bytes it moves.
    pub async fn run<T, F>(&self, backend: &dyn Backend, allowance: Duration, request: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut attempts = self.attempts();
        loop {
            match attempts.request(allowance, request()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => attempts.recover_from(error, backend).await?,
            }
        }
    }
}

impl Attempts<'_> {
    /// Waits for `step` as long as is reasonable, and longer after each stall.
    pub async fn within_patience<T>(
        &mut self,
        allowance: Duration,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let usual = Duration::from_micros(self.retrier.usual_latency_micros.load(Relaxed));
        let patience = LEAST_PATIENCE.max(usual * TIMES_USUAL_LATENCY) * (1 << self.stalls.min(10));
        let patience = patience.min(self.retrier.timeout) + allowance;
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

    /// Returns once it is time to try again, or gives the error back.
    pub async fn recover_from(&mut self, error: StoreError, backend: &dyn Backend) -> Result<()> {
        self.failures += 1;
        let in_time = self.first_started.elapsed() < self.retrier.timeout;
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
