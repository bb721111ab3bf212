//! Keeps one store's credential fresh, whichever cloud it is for.
//!
//! Lock order: `Shared::loading`, then `Shared::state`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use object_store::CredentialProvider;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::error::{CredentialsError, LoginError};
use super::findings::Findings;
use crate::clock::{Instant, Timestamp};
use crate::paths::printable;
use crate::runtime::{self, Panicked};
use crate::store::error::{Cause, Result, StoreError};
use crate::sync::Mutex;

/// Keys in a file carry no expiry, yet get rotated.
const REREAD_EVERY: Duration = Duration::from_secs(300);
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const SHORTEST_REUSE: Duration = Duration::from_secs(1);
const LOAD_TIMEOUT: Duration = Duration::from_secs(15);
/// A token that is denied this soon after it replaced a denied one lacks the right, and a third would too.
const DENIAL_IS_FINAL_FOR: Duration = Duration::from_secs(5);
/// Between the attempts at a first login. A new pod's metadata server takes some seconds to come up.
const FIRST_LOGIN_PAUSES_MILLIS: [u64; 5] = [100, 400, 1000, 2000, 4000];
const MAX_REASON_CHARACTERS: usize = 600;

/// One way of getting a store's credential.
#[async_trait]
pub trait Login<T>: Send + Sync {
    /// Makes one attempt, and reads its files anew. It records its identity before it waits for anything that can fail.
    async fn log_in(&self, findings: &Findings) -> std::result::Result<Issued<T>, LoginError>;
}

/// What a login gives.
pub struct Issued<T> {
    pub credential: T,
    pub lifetime: Lifetime,
}

#[derive(Clone, Copy)]
pub enum Lifetime {
    /// A key, which is the same each time that it is read, until somebody rotates it.
    UntilRotated,
    /// A token, which each login may make anew.
    Until(Timestamp),
    /// A token that is made anew every few minutes, since its expiry is unknown or its file may have been replaced.
    Short { expiry: Option<Timestamp> },
}

impl Lifetime {
    pub fn expiry(self) -> Option<Timestamp> {
        match self {
            Self::UntilRotated => None,
            Self::Until(expiry) => Some(expiry),
            Self::Short { expiry } => expiry,
        }
    }

    fn time_until_renewal(self, now: Timestamp) -> Duration {
        let Some(expiry) = self.expiry() else { return REREAD_EVERY };
        let left = expiry.since(now);
        let before_expiry = left.saturating_sub(RENEW_BEFORE_EXPIRY).max(left / 2).max(SHORTEST_REUSE);
        if matches!(self, Self::Short { .. }) { before_expiry.min(REREAD_EVERY) } else { before_expiry }
    }
}

/// The credential of one store. Once it has one, no request waits for another unless that has expired or been denied.
///
/// Logins run as tasks, so that a request's own deadline cannot keep cancelling a slow one. Dropping this ends them.
pub struct CredentialCache<T> {
    shared: Arc<Shared<T>>,
    dropped: CancellationToken,
}

#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    Due,
    Denied,
}

impl<T: PartialEq + Send + Sync + 'static> CredentialCache<T> {
    pub(super) fn new(login: impl Login<T> + 'static, findings: &Findings) -> Self {
        let shared = Shared {
            login: Box::new(login),
            findings: findings.share(),
            state: Mutex::new(State { current: None, last_failure: None }),
            loading: tokio::sync::Mutex::new(()),
        };
        Self { shared: Arc::new(shared), dropped: CancellationToken::new() }
    }

    /// For a reload, or a request that was sent at `since` and denied. True if the credential is another one now.
    pub async fn renew(&self, since: Instant) -> bool {
        let has_one = self.shared.state.lock().current.is_some();
        self.load(since, Occasion::Denied).await.is_ok_and(|loaded| has_one && loaded.changed_at > since)
    }

    async fn get(&self) -> Result<Arc<T>> {
        let now = Instant::now();
        let Some(current) = self.shared.use_current(now) else {
            return Ok(self.load(now, Occasion::Due).await?.credential.clone());
        };
        if current.is_due {
            // Requests go on with the old credential meanwhile.
            self.spawn_load(now, Occasion::Due);
        }
        Ok(current.credential)
    }

    async fn load(&self, since: Instant, occasion: Occasion) -> Result<Arc<Loaded<T>>> {
        self.spawn_load(since, occasion).await.unwrap_or_else(|_| Err(Panicked.into()))
    }

    fn spawn_load(&self, since: Instant, occasion: Occasion) -> oneshot::Receiver<Result<Arc<Loaded<T>>>> {
        let (sender, receiver) = oneshot::channel();
        let shared = self.shared.clone();
        let dropped = self.dropped.clone();
        runtime::spawn(async move {
            if let Some(outcome) = dropped.run_until_cancelled(shared.load(since, occasion)).await {
                // The waiter may have given up. The credential is in the cache for its next attempt.
                let _ = sender.send(outcome);
            }
        });
        receiver
    }
}

impl<T> Drop for CredentialCache<T> {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

impl<T> fmt::Debug for CredentialCache<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("CredentialCache").finish_non_exhaustive()
    }
}

#[async_trait]
impl<T: PartialEq + Send + Sync + 'static> CredentialProvider for CredentialCache<T> {
    type Credential = T;

    async fn get_credential(&self) -> object_store::Result<Arc<T>> {
        self.get().await.map_err(|error| object_store::Error::Generic { store: "credentials", source: error.into() })
    }
}

struct Loaded<T> {
    credential: Arc<T>,
    /// When the load began, so the credential is at least this fresh.
    loaded_at: Instant,
    /// When a load last found a credential that differed from the one before.
    changed_at: Instant,
    expires_at: Option<Instant>,
    /// Until then, a denial leads to no further login.
    denial_is_final_until: Option<Instant>,
}

struct Current<T> {
    loaded: Arc<Loaded<T>>,
    renew_at: Instant,
}

struct InUse<T> {
    credential: Arc<T>,
    is_due: bool,
}

struct State<T> {
    current: Option<Current<T>>,
    /// When the latest load failed, and why. Those who waited for it share its error.
    last_failure: Option<(Instant, StoreError)>,
}

/// One load runs at a time, and a failed one keeps the old credential.
struct Shared<T> {
    login: Box<dyn Login<T>>,
    findings: Findings,
    state: Mutex<State<T>>,
    loading: tokio::sync::Mutex<()>,
}

impl<T: PartialEq> Shared<T> {
    /// If it is due for renewal, only this caller is told so. Others are not, until its load has had its time.
    fn use_current(&self, now: Instant) -> Option<InUse<T>> {
        let mut state = self.state.lock();
        let current = state.current.as_mut()?;
        if current.loaded.expires_at.is_some_and(|expires_at| expires_at <= now) {
            return None;
        }
        let is_due = current.renew_at <= now;
        if is_due {
            current.renew_at = now + LOAD_TIMEOUT;
        }
        Some(InUse { credential: current.loaded.credential.clone(), is_due })
    }

    /// Logs in again, unless a login after `since` has made that pointless.
    async fn load(&self, since: Instant, occasion: Occasion) -> Result<Arc<Loaded<T>>> {
        let _only_loader = self.loading.lock().await;
        if let Some(outcome) = self.outcome_since(since, occasion) {
            return outcome;
        }
        let before = self.state.lock().current.as_ref().map(|current| current.loaded.clone());
        let loaded_at = Instant::now();
        let is_first = before.is_none() && !self.findings.is_proven();
        match self.log_in(is_first).await {
            Ok(issued) => Ok(self.keep(issued, before, loaded_at, occasion)),
            Err(error) => {
                let error = self.store_error(error, is_first);
                if before.is_some() {
                    tracing::warn!(%error, "cannot renew the credentials");
                }
                self.state.lock().last_failure = Some((Instant::now(), error.clone()));
                Err(error)
            }
        }
    }

    fn outcome_since(&self, since: Instant, occasion: Occasion) -> Option<Result<Arc<Loaded<T>>>> {
        let state = self.state.lock();
        if let Some(Current { loaded, .. }) = &state.current {
            let is_fresh = loaded.loaded_at > since || loaded.changed_at > since;
            let is_final = loaded.denial_is_final_until.is_some_and(|until| Instant::now() < until);
            if is_fresh || (is_final && occasion == Occasion::Denied) {
                return Some(Ok(loaded.clone()));
            }
        }
        let (failed_at, error) = state.last_failure.as_ref()?;
        (*failed_at > since).then(|| Err(error.clone()))
    }

    /// The first login is retried here, so that its failure is final and names the identity. After that, the retries
    /// of the store's requests do it.
    async fn log_in(&self, is_first: bool) -> std::result::Result<Issued<T>, LoginError> {
        let attempts = async {
            let mut pauses = FIRST_LOGIN_PAUSES_MILLIS.into_iter().filter(|_| is_first);
            loop {
                let outcome = self.login.log_in(&self.findings).await;
                let may_pass = matches!(outcome, Err(LoginError::Unavailable(_)));
                let Some(pause) = pauses.next().filter(|_| may_pass) else { return outcome };
                tokio::time::sleep(Duration::from_millis(pause)).await;
            }
        };
        let timed_out = || LoginError::Unavailable(format!("it did not finish within {} s", LOAD_TIMEOUT.as_secs()));
        tokio::time::timeout(LOAD_TIMEOUT, attempts).await.unwrap_or_else(|_| Err(timed_out()))
    }

    fn keep(
        &self,
        issued: Issued<T>,
        before: Option<Arc<Loaded<T>>>,
        loaded_at: Instant,
        occasion: Occasion,
    ) -> Arc<Loaded<T>> {
        let Issued { credential, lifetime } = issued;
        let now = Instant::now();
        let time = Timestamp::now();
        let changed_at = match before {
            Some(before) if *before.credential == credential => before.changed_at,
            _ => now,
        };
        let is_token = !matches!(lifetime, Lifetime::UntilRotated);
        let loaded = Arc::new(Loaded {
            credential: Arc::new(credential),
            loaded_at,
            changed_at,
            expires_at: lifetime.expiry().map(|expiry| now + expiry.since(time).max(SHORTEST_REUSE)),
            denial_is_final_until: (is_token && occasion == Occasion::Denied).then(|| now + DENIAL_IS_FINAL_FOR),
        });
        let current = Current { loaded: loaded.clone(), renew_at: now + lifetime.time_until_renewal(time) };
        *self.state.lock() = State { current: Some(current), last_failure: None };
        loaded
    }

    /// It is never `NotFound` or `Denied`, whatever a token service answers: those speak of an object.
    fn store_error(&self, error: LoginError, is_first: bool) -> StoreError {
        let (reason, may_pass) = match error {
            LoginError::Unusable(error) => return error.into(),
            LoginError::Refused(reason) => (reason, false),
            LoginError::Unavailable(reason) | LoginError::Unreachable(reason) => (reason, true),
        };
        let identity = self.findings.identity().map_or("the credentials".to_owned(), |identity| identity.name);
        let reason: String = reason.trim().chars().take(MAX_REASON_CHARACTERS).collect();
        let error = CredentialsError::LoginFailed { identity: printable(&identity), reason: printable(&reason) };
        if may_pass && !is_first { StoreError::Unavailable(Cause::Other(error.to_string())) } else { error.into() }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

    use super::*;

    const LOGIN_TAKES: Duration = Duration::from_secs(4);

    /// It issues the number of its attempt.
    #[derive(Default)]
    struct Service {
        attempts: AtomicU32,
        is_down: AtomicBool,
        lifetime: Option<Lifetime>,
    }

    #[async_trait]
    impl Login<u32> for Arc<Service> {
        async fn log_in(&self, _: &Findings) -> std::result::Result<Issued<u32>, LoginError> {
            let credential = self.attempts.fetch_add(1, SeqCst) + 1;
            tokio::time::sleep(LOGIN_TAKES).await;
            if self.is_down.load(SeqCst) {
                return Err(LoginError::Unreachable("it is down".into()));
            }
            Ok(Issued { credential, lifetime: self.lifetime.unwrap_or(Lifetime::Short { expiry: None }) })
        }
    }

    fn cache_of(service: Service) -> (CredentialCache<u32>, Arc<Service>) {
        let service = Arc::new(service);
        (CredentialCache::new(service.clone(), &Findings::default()), service)
    }

    #[test]
    fn a_token_is_renewed_before_it_expires_but_not_for_every_request() {
        let now = Timestamp::from_parts(1000, 0);
        let expiry = |left: i64| Timestamp::from_parts(1000 + left, 0);
        let seconds = |left| Lifetime::Until(expiry(left)).time_until_renewal(now).as_secs();
        assert_eq!([seconds(3600), seconds(60), seconds(-5)], [3300, 30, 1]);
        assert_eq!(Lifetime::Short { expiry: Some(expiry(3600)) }.time_until_renewal(now), REREAD_EVERY);
    }

    #[tokio::test(start_paused = true)]
    async fn requests_that_give_up_neither_cancel_a_login_nor_repeat_it() {
        let (cache, service) = cache_of(Service::default());
        while tokio::time::timeout(Duration::from_millis(900), cache.get()).await.is_err() {}
        tokio::time::sleep(LOAD_TIMEOUT).await;
        assert_eq!(service.attempts.load(SeqCst), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_credential_is_read_again_in_time_and_the_old_one_serves_until_that_succeeds() {
        let (cache, service) = cache_of(Service { lifetime: Some(Lifetime::UntilRotated), ..Service::default() });
        cache.get().await.unwrap();
        service.is_down.store(true, SeqCst);
        tokio::time::sleep(REREAD_EVERY).await;
        assert_eq!(*cache.get().await.unwrap(), 1);
        tokio::time::sleep(LOAD_TIMEOUT).await;
        service.is_down.store(false, SeqCst);
        assert_eq!(*cache.get().await.unwrap(), 1);
        tokio::time::sleep(LOAD_TIMEOUT).await;
        assert_eq!(*cache.get().await.unwrap(), 3);
    }

    #[tokio::test(start_paused = true)]
    async fn a_request_that_is_denied_with_a_new_token_too_is_not_tried_with_a_third() {
        let (cache, _) = cache_of(Service::default());
        cache.get().await.unwrap();
        assert!(cache.renew(Instant::now()).await);
        assert!(!cache.renew(Instant::now()).await);
        tokio::time::sleep(DENIAL_IS_FINAL_FOR).await;
        assert!(cache.renew(Instant::now()).await);
    }

    #[tokio::test(start_paused = true)]
    async fn requests_share_one_failed_login_which_is_an_outage_once_the_store_has_worked() {
        let expired = Lifetime::Until(Timestamp::default());
        let (cache, service) = cache_of(Service { lifetime: Some(expired), ..Service::default() });
        service.is_down.store(true, SeqCst);
        let (first, second) = tokio::join!(cache.get(), cache.get());
        assert!(matches!(first, Err(StoreError::Credentials(_))) && first == second);
        assert_eq!(service.attempts.load(SeqCst), 1);

        service.is_down.store(false, SeqCst);
        cache.get().await.unwrap();
        service.is_down.store(true, SeqCst);
        tokio::time::sleep(SHORTEST_REUSE).await;
        assert!(matches!(cache.get().await, Err(StoreError::Unavailable(_))));
    }

    #[tokio::test(start_paused = true)]
    async fn a_load_that_hangs_ends_when_its_owner_is_dropped() {
        let (cache, _) = cache_of(Service::default());
        let shared = cache.shared.clone();
        let _other_loader = shared.loading.lock().await;
        let metrics = tokio::runtime::Handle::current().metrics();

        tokio::time::timeout(Duration::from_secs(1), cache.get()).await.unwrap_err();
        assert_eq!(metrics.num_alive_tasks(), 1);
        drop(cache);
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(metrics.num_alive_tasks(), 0);
    }
}
