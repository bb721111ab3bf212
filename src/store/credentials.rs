//! AWS credentials, found as the AWS CLI finds them and renewed while mounted.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;

use super::error::{Result, StoreError, describe};
use crate::clock::Instant;

/// Keys in a file carry no expiry, yet get rotated.
const REREAD_EVERY: Duration = Duration::from_secs(300);
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(300);
const SHORTEST_REUSE: Duration = Duration::from_secs(1);
const LOAD_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
struct Loaded {
    credential: Arc<AwsCredential>,
    loaded_at: Instant,
    changed_at: Instant,
    renew_at: Instant,
}

pub struct AwsCredentials {
    profile: Option<String>,
    region: String,
    current: Arc<Mutex<Option<Loaded>>>,
    loading: Arc<tokio::sync::Mutex<()>>,
}

impl std::fmt::Debug for AwsCredentials {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("AwsCredentials").field("profile", &self.profile).finish_non_exhaustive()
    }
}

/// The region and endpoint that the `AWS_*` variables and the profile name.
pub async fn configured_region_and_endpoint(profile: Option<&str>) -> (Option<String>, Option<String>) {
    let mut from_profile = aws_config::profile::ProfileFileRegionProvider::builder();
    let mut loader = aws_config::defaults(BehaviorVersion::latest()).no_credentials();
    if let Some(profile) = profile {
        (from_profile, loader) = (from_profile.profile_name(profile), loader.profile_name(profile));
    }
    // The default chain would also ask the instance metadata service. The bucket knows better.
    let region = aws_config::meta::region::RegionProviderChain::first_try(
        aws_config::environment::EnvironmentVariableRegionProvider::new(),
    );
    let config = loader.region(region.or_else(from_profile.build())).load().await;
    let for_s3 = std::env::var("AWS_ENDPOINT_URL_S3").ok().filter(|url| !url.is_empty());
    (config.region().map(ToString::to_string), for_s3.or(config.endpoint_url().map(str::to_owned)))
}

/// The chain is built anew each time, because it keeps the files that it has parsed.
async fn discover(profile: Option<String>, region: String) -> Result<aws_credential_types::Credentials> {
    let region = Region::new(region);
    let found = match profile {
        // As in the CLI, a named profile wins over keys in the environment.
        Some(profile) => {
            let config = ProviderConfig::without_region().with_region(Some(region));
            let provider = ProfileFileCredentialsProvider::builder().configure(&config).profile_name(profile);
            provider.build().provide_credentials().await
        }
        None => DefaultCredentialsChain::builder().region(region).build().await.provide_credentials().await,
    };
    found.map_err(|error| match error {
        CredentialsError::CredentialsNotLoaded(_) => StoreError::Credentials("none were found".into()),
        other => StoreError::Credentials(describe(&other)),
    })
}

impl AwsCredentials {
    pub fn new(profile: Option<String>, region: String) -> Self {
        Self { profile, region, current: Arc::default(), loading: Arc::default() }
    }

    /// Loads again, unless that has happened after `since`. It runs as a task, so that a request's
    /// own deadline cannot keep cancelling a slow `credential_process`.
    fn load(&self, since: Instant) -> impl Future<Output = Result<Loaded>> + use<> {
        let (current, loading) = (self.current.clone(), self.loading.clone());
        let discovery = discover(self.profile.clone(), self.region.clone());
        let task = tokio::spawn(async move {
            let _only_loader = loading.lock().await;
            let before = current.lock().clone();
            if let Some(recent) = before.clone().filter(|loaded| loaded.loaded_at >= since) {
                return Ok(recent);
            }
            let now = Instant::now();
            let timed_out = |_| StoreError::Credentials("looking for them took too long".into());
            let found = tokio::time::timeout(LOAD_TIMEOUT, Box::pin(discovery)).await.map_err(timed_out)??;
            let credential = Arc::new(AwsCredential {
                key_id: found.access_key_id().trim().to_owned(),
                secret_key: found.secret_access_key().trim().to_owned(),
                token: found.session_token().map(|token| token.trim().to_owned()),
            });
            // The signer panics on a value that cannot be a header.
            let sent = [credential.key_id.as_str(), credential.token.as_deref().unwrap_or_default()];
            if !sent.iter().all(|text| text.bytes().all(|byte| byte.is_ascii_graphic())) {
                return Err(StoreError::Credentials("the key id or token holds spaces or control characters".into()));
            }
            let reuse_for = found.expiry().map_or(REREAD_EVERY, |expiry| {
                let left = expiry.duration_since(SystemTime::from(crate::clock::Timestamp::now())).unwrap_or_default();
                left.saturating_sub(RENEW_BEFORE_EXPIRY).max(left / 2).max(SHORTEST_REUSE)
            });
            let unchanged = before.filter(|before| before.credential == credential);
            let changed_at = unchanged.map_or_else(Instant::now, |before| before.changed_at);
            let loaded = Loaded { credential, loaded_at: now, changed_at, renew_at: now + reuse_for };
            *current.lock() = Some(loaded.clone());
            Ok(loaded)
        });
        async { task.await.map_err(|error| StoreError::Credentials(error.to_string()))? }
    }

    pub async fn renew(&self, since: Instant) -> bool {
        self.load(since).await.is_ok_and(|loaded| loaded.changed_at > since)
    }
}

#[async_trait]
impl CredentialProvider for AwsCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let now = Instant::now();
        if let Some(loaded) = self.current.lock().as_mut() {
            if now >= loaded.renew_at {
                // Requests go on with the old keys meanwhile. Should those have expired, the denial renews them.
                loaded.renew_at = now + LOAD_TIMEOUT;
                drop(self.load(now));
            }
            return Ok(loaded.credential.clone());
        }
        let loaded = self.load(now).await;
        Ok(loaded.map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?.credential)
    }
}
