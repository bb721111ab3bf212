//! AWS credentials: found as the AWS CLI finds them or taken from given variables, and renewed while mounted.
//!
//! Lock order: `KeyCache::loading`, then `KeyCache::current`.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials as FoundKeys;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError as ChainError;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::variables::Variables;
use super::{CredentialSource, ServerDefaults, fits_in_header};
use crate::clock::{Instant, Timestamp};
use crate::runtime::{self, Panicked};
use crate::store::error::{CredentialsError, StoreError, describe};
use crate::sync::Mutex;

/// Keys in a file carry no expiry, yet get rotated.
const REREAD_EVERY: Duration = Duration::from_secs(300);
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const SHORTEST_REUSE: Duration = Duration::from_secs(1);
const LOAD_TIMEOUT: Duration = Duration::from_secs(15);

// The given variables that count.
const KEY_ID: &[&str] = &["AWS_ACCESS_KEY_ID"];
const SECRET_KEY: &[&str] = &["AWS_SECRET_ACCESS_KEY"];
const SESSION_TOKEN: &[&str] = &["AWS_SESSION_TOKEN"];
const REGION: &[&str] = &["AWS_REGION", "AWS_DEFAULT_REGION"];
const ENDPOINT: &[&str] = &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];

pub fn defaults_in(variables: &Variables) -> ServerDefaults {
    ServerDefaults {
        region: variables.get(REGION).map(str::to_owned),
        endpoint: variables.get(ENDPOINT).map(str::to_owned),
        addressing_style: None,
    }
}

/// The region and the endpoint that the process's `AWS_*` variables and the profile name.
pub async fn defaults_of_process(profile: Option<&str>) -> ServerDefaults {
    let mut from_profile = ProfileFileRegionProvider::builder();
    let mut loader = aws_config::defaults(BehaviorVersion::latest()).no_credentials();
    if let Some(profile) = profile {
        from_profile = from_profile.profile_name(profile);
        loader = loader.profile_name(profile);
    }
    // The default chain would also ask the instance metadata service. The bucket knows better.
    let region = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new()).or_else(from_profile.build());
    let config = loader.region(region).load().await;
    let s3_endpoint = std::env::var("AWS_ENDPOINT_URL_S3").ok().filter(|url| !url.is_empty());
    ServerDefaults {
        region: config.region().map(ToString::to_string),
        endpoint: s3_endpoint.or(config.endpoint_url().map(str::to_owned)),
        addressing_style: None,
    }
}

/// The keys of one store. Once it has keys, no request waits for new ones unless the store has denied it.
///
/// Loads run as tasks, so that a request's own deadline cannot keep cancelling a slow `credential_process`.
/// Dropping this ends them.
pub struct AwsCredentials {
    cache: Arc<KeyCache>,
    dropped: CancellationToken,
}

impl AwsCredentials {
    pub(super) fn new(source: CredentialSource, region: String) -> Self {
        let cache = KeyCache { source, region, current: Mutex::new(None), loading: tokio::sync::Mutex::new(()) };
        Self { cache: Arc::new(cache), dropped: CancellationToken::new() }
    }

    /// True if the keys now differ from those that were in use at `since`.
    pub async fn renew(&self, since: Instant) -> bool {
        self.load(since).await.is_ok_and(|loaded| loaded.changed_at > since)
    }

    async fn load(&self, since: Instant) -> Result<LoadedKeys, CredentialsError> {
        let (sender, receiver) = oneshot::channel();
        self.spawn_load(since, Some(sender));
        receiver.await.unwrap_or_else(|_| Err(CredentialsError::Provider(Panicked.to_string())))
    }

    fn spawn_load(&self, since: Instant, waiter: Option<oneshot::Sender<Result<LoadedKeys, CredentialsError>>>) {
        let cache = self.cache.clone();
        let dropped = self.dropped.clone();
        runtime::spawn(async move {
            let outcome = dropped.run_until_cancelled(cache.load(since)).await;
            if let Some(outcome) = outcome
                && let Some(waiter) = waiter
            {
                // The waiter may have given up. The keys are in the cache for its next attempt.
                let _ = waiter.send(outcome);
            }
        });
    }
}

impl Drop for AwsCredentials {
    fn drop(&mut self) {
        self.dropped.cancel();
    }
}

impl fmt::Debug for AwsCredentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("AwsCredentials").field("source", &self.cache.source).finish_non_exhaustive()
    }
}

#[async_trait]
impl CredentialProvider for AwsCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let now = Instant::now();
        if let Some(current) = self.cache.use_current(now) {
            if current.renew_at <= now {
                // Requests go on with the old keys meanwhile. Should those have expired, the denial renews them.
                self.spawn_load(now, None);
            }
            return Ok(current.credential);
        }
        match self.load(now).await {
            Ok(loaded) => Ok(loaded.credential),
            Err(error) => Err(object_store::Error::Generic { store: "S3", source: StoreError::from(error).into() }),
        }
    }
}

#[derive(Clone)]
struct LoadedKeys {
    credential: Arc<AwsCredential>,
    /// When the load began, so the keys are at least this fresh.
    loaded_at: Instant,
    /// When a load last found keys that differed from those before.
    changed_at: Instant,
    renew_at: Instant,
}

/// The latest keys, and the way to load new ones. One load runs at a time, and a failed one keeps the old keys.
struct KeyCache {
    source: CredentialSource,
    region: String,
    current: Mutex<Option<LoadedKeys>>,
    loading: tokio::sync::Mutex<()>,
}

impl KeyCache {
    /// If the keys are due for renewal, only this caller is told so. Others are not, until its load has had its time.
    fn use_current(&self, now: Instant) -> Option<LoadedKeys> {
        let mut current = self.current.lock();
        let current = current.as_mut()?;
        let for_caller = current.clone();
        if current.renew_at <= now {
            current.renew_at = now + LOAD_TIMEOUT;
        }
        Some(for_caller)
    }

    /// Loads again, unless that has happened after `since`.
    async fn load(&self, since: Instant) -> Result<LoadedKeys, CredentialsError> {
        let _only_loader = self.loading.lock().await;
        let before = self.current.lock().clone();
        if let Some(before) = &before
            && before.loaded_at >= since
        {
            return Ok(before.clone());
        }
        let loaded_at = Instant::now();
        let search = tokio::time::timeout(LOAD_TIMEOUT, Box::pin(self.find_keys()));
        let keys = search.await.map_err(|_| CredentialsError::TimedOut)??;
        let credential = Arc::new(for_signing(&keys)?);
        let changed_at = match before {
            Some(before) if before.credential == credential => before.changed_at,
            _ => Instant::now(),
        };
        let renew_at = loaded_at + time_until_renewal(keys.expiry().map(Timestamp::from), Timestamp::now());
        let loaded = LoadedKeys { credential, loaded_at, changed_at, renew_at };
        *self.current.lock() = Some(loaded.clone());
        Ok(loaded)
    }

    /// A provider is built anew each time, because it keeps the files that it has parsed.
    async fn find_keys(&self) -> Result<FoundKeys, CredentialsError> {
        let region = Region::new(self.region.clone());
        let outcome = match &self.source {
            CredentialSource::Given(variables) => return keys_in(variables),
            // As in the CLI, a named profile wins over keys in the environment.
            CredentialSource::Process { profile: Some(profile) } => {
                let config = ProviderConfig::without_region().with_region(Some(region));
                let provider = ProfileFileCredentialsProvider::builder().configure(&config).profile_name(profile);
                provider.build().provide_credentials().await
            }
            CredentialSource::Process { profile: None } => {
                let chain = DefaultCredentialsChain::builder().region(region).build().await;
                chain.provide_credentials().await
            }
        };
        outcome.map_err(|error| match error {
            ChainError::CredentialsNotLoaded(_) => CredentialsError::NotFound,
            other => CredentialsError::Provider(describe(&other)),
        })
    }
}

fn keys_in(variables: &Variables) -> Result<FoundKeys, CredentialsError> {
    let key_id = variables.get(KEY_ID).ok_or(CredentialsError::NotFound)?;
    let secret_key = variables.get(SECRET_KEY).ok_or(CredentialsError::NotFound)?;
    let token = variables.get(SESSION_TOKEN).map(str::to_owned);
    Ok(FoundKeys::new(key_id, secret_key, token, None, "given variables"))
}

fn for_signing(keys: &FoundKeys) -> Result<AwsCredential, CredentialsError> {
    let key_id = keys.access_key_id().trim();
    let token = keys.session_token().map(str::trim);
    if !fits_in_header(key_id) || !token.is_none_or(fits_in_header) {
        return Err(CredentialsError::Unprintable);
    }
    Ok(AwsCredential {
        key_id: key_id.to_owned(),
        secret_key: keys.secret_access_key().trim().to_owned(),
        token: token.map(str::to_owned),
    })
}

fn time_until_renewal(expiry: Option<Timestamp>, now: Timestamp) -> Duration {
    let Some(expiry) = expiry else { return REREAD_EVERY };
    let left = expiry.since(now);
    left.saturating_sub(RENEW_BEFORE_EXPIRY).max(left / 2).max(SHORTEST_REUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_renewed_before_they_expire_but_not_for_every_request() {
        let now = Timestamp::from_parts(1000, 0);
        let seconds = |left: i64| time_until_renewal(Some(Timestamp::from_parts(1000 + left, 0)), now).as_secs();
        assert_eq!([seconds(3600), seconds(60), seconds(-5)], [3300, 30, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_load_that_hangs_ends_when_its_owner_is_dropped() {
        let source = CredentialSource::Given(Variables::new(Default::default()));
        let credentials = AwsCredentials::new(source, "us-east-1".into());
        let cache = credentials.cache.clone();
        let _other_loader = cache.loading.lock().await;
        let metrics = tokio::runtime::Handle::current().metrics();

        tokio::time::timeout(Duration::from_secs(1), credentials.get_credential()).await.unwrap_err();
        assert_eq!(metrics.num_alive_tasks(), 1);
        drop(credentials);
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert_eq!(metrics.num_alive_tasks(), 0);
    }
}
