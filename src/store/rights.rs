//! Finding out what a store's credentials allow, before a program depends on it.

use std::time::Duration;

use bytes::Bytes;

use super::backend::{ReadBackend, WriteBackend};
use super::error::{Result, StoreError};
use super::object::{Precondition, PutTarget};
use super::retry::Outcomes;
use crate::clock::Instant;

/// Whoever asks gets the last answer until then.
const ASK_AT_MOST_EVERY: Duration = Duration::from_secs(1);
const IDLE_AFTER: Duration = Duration::from_secs(60);
/// These requests are made while somebody waits, and an outage is no answer.
pub const QUESTION_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether a store that has had no request for a minute is sent one.
#[derive(Clone, Copy, PartialEq)]
pub enum IfIdle {
    Ask,
    Trust,
}

struct Verdict {
    asked: Option<Instant>,
    confirmed: Instant,
    is_in_doubt: bool,
    refusal: Option<StoreError>,
}

/// Tells credentials that have gone bad from the denial of one object, by listing the source's root after any denial.
pub struct CredentialCheck(tokio::sync::Mutex<Verdict>);

fn is_denial(error: &StoreError) -> bool {
    matches!(error, StoreError::Denied(_) | StoreError::Credentials(_))
}

/// One attempt, and another if a denial has led to new credentials.
async fn with_renewal<F: Future<Output = Result<()>>>(
    backend: &dyn ReadBackend,
    request: impl Fn() -> F,
) -> Result<()> {
    let began = Instant::now();
    match request().await {
        Err(StoreError::Denied(_)) if backend.renew_credentials(began).await => request().await,
        outcome => outcome,
    }
}

impl CredentialCheck {
    pub fn new() -> Self {
        Self(Verdict { asked: None, confirmed: Instant::now(), is_in_doubt: false, refusal: None }.into())
    }

    /// Why the store refuses the credentials, if it does.
    pub async fn refusal(
        &self,
        backend: &dyn ReadBackend,
        prefix: &str,
        outcomes: Outcomes,
        if_idle: IfIdle,
    ) -> Option<StoreError> {
        let mut verdict = self.0.lock().await;
        verdict.is_in_doubt |= outcomes.any_denial;
        if outcomes.any_success {
            verdict.confirmed = Instant::now();
        }
        let is_idle = if_idle == IfIdle::Ask && verdict.confirmed.elapsed() >= IDLE_AFTER;
        let is_due = verdict.asked.is_none_or(|asked| asked.elapsed() >= ASK_AT_MOST_EVERY);
        if is_due && (verdict.is_in_doubt || verdict.refusal.is_some() || is_idle) {
            let answer = tokio::time::timeout(QUESTION_TIMEOUT, with_renewal(backend, || backend.ping(prefix))).await;
            let refusal = answer.ok().and_then(Result::err).filter(is_denial);
            *verdict = Verdict { asked: Some(Instant::now()), confirmed: Instant::now(), is_in_doubt: false, refusal };
        }
        verdict.refusal.clone()
    }
}

/// The store's denial, if its credentials can list `prefix` and yet cannot write `trial_key`, which is a new key.
///
/// The first request stores nothing. It is not quite a write, so a denial counts only once a real one has met it too.
pub async fn write_denial(backend: &dyn WriteBackend, prefix: &str, trial_key: &str) -> Option<StoreError> {
    let mut written = backend.pretend_to_write(trial_key).await;
    if matches!(written, Err(StoreError::Denied(_))) {
        let trial = PutTarget::new(trial_key, Precondition::Anything);
        written = with_renewal(backend, || async { backend.put(&trial, Bytes::new()).await.map(drop) }).await;
    }
    if written.is_ok() {
        let _ = backend.delete(trial_key, None).await;
    }
    let denial = written.err().filter(|error| matches!(error, StoreError::Denied(_)))?;
    // Credentials that cannot even list have gone bad. They may be renewed, and writes wait for that.
    backend.ping(prefix).await.is_ok().then_some(denial)
}
