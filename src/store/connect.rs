//! Builds the client for a source: by asking its store, or from what an earlier mount has found out.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

use super::advice::advice;
use super::azure::AzureBackend;
use super::backend::{Commit, ReadBackend};
use super::credentials::AzureAccess;
use super::error::{Cause, Result, StoreError, found};
use super::gcs::GcsBackend;
use super::local::LocalBackend;
use super::location::{Location, Provider};
use super::retry::Retrier;
use super::s3::{S3Backend, moved_endpoint};
use super::settings::{AddressingStyle, StoreSettings, checked_endpoint};
use super::{Limits, Store, hub};
use crate::runtime::{Blocking, Pool};

/// A redirect may lead to a host that then names its region.
const MOST_CORRECTIONS: u32 = 3;
/// For the second addressing style, whose host name may lead nowhere.
const SECOND_STYLE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long the first request is waited for and retried, where the cache can serve without it.
const QUICK_TIMEOUT: Duration = Duration::from_secs(4);
/// For all of such a connection, with its login. It leaves time for the last retry, whose error says more.
const QUICK_DEADLINE: Duration = Duration::from_secs(7);

#[derive(Debug, thiserror::Error)]
#[error("cannot list {url}: {error} ({advice})")]
pub struct ConnectError {
    url: String,
    error: StoreError,
    advice: String,
    is_outage: bool,
}

impl ConnectError {
    fn new(error: StoreError, settings: &StoreSettings) -> Self {
        let is_outage = match (&error, &settings.location) {
            (StoreError::Unavailable(_), _) => true,
            // The filesystem that holds the folder is not mounted, or has lost its server.
            (StoreError::Rejected(Cause::Os { errno }), Location::Folder(_)) => {
                matches!(*errno, libc::ENOENT | libc::EIO | libc::ESTALE | libc::ENOTCONN | libc::EHOSTDOWN)
            }
            _ => false,
        };
        let (error, advice) = match &settings.location {
            Location::Hub(_) => hub::with_advice(error, settings),
            _ => {
                let advice = advice(&error, settings);
                (error, advice)
            }
        };
        Self { url: settings.location.to_string(), error, advice, is_outage }
    }

    /// False if the store has refused, or the settings cannot work.
    pub fn is_outage(&self) -> bool {
        self.is_outage
    }
}

/// What connecting finds out beyond the settings. The cache folder stores it, so it holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Discovered {
    region: Option<String>,
    endpoint: Option<String>,
    addressing_style: Option<AddressingStyle>,
    /// The one that a repository's revision named.
    commit: Option<Commit>,
    /// That of a local folder. Its device is left out, since that changes from one boot to the next.
    inode: Option<u64>,
}

impl Discovered {
    /// For a source of which only its names are on record. The settings stand in for the rest.
    pub fn only_commit(commit: Option<Commit>) -> Self {
        Self { commit, ..Self::default() }
    }
}

/// Makes clients for one source. They all have the same addresses, and so the same data in the cache.
pub struct StoreBuilder {
    /// With the defaults from variables and profiles filled in.
    settings: StoreSettings,
    may_change_region: bool,
    /// It is taken before any redirect is followed, so that it does not depend on one.
    identity: String,
    limits: Limits,
}

impl StoreBuilder {
    /// Reads local files, and sends no request.
    pub async fn new(mut settings: StoreSettings, limits: Limits) -> std::result::Result<Self, ConnectError> {
        let may_change_region = settings.region.is_none();
        let identity = identify(&mut settings).await.map_err(|error| ConnectError::new(error, &settings))?;
        Ok(Self { settings, may_change_region, identity, limits })
    }

    /// Has a HEAD of this key prove the connection, where nothing may be listed.
    pub fn set_known_key(&mut self, key: String) {
        self.settings.known_key = Some(key);
    }

    /// The address of the source's root, as its `Store` will give it.
    pub fn root_address(&self) -> String {
        format!("{}/{}", self.identity, self.prefix())
    }

    /// A digest of the settings that decide what connecting finds out, and whose rights it proves.
    pub fn fingerprint(&self) -> String {
        let StoreSettings { location, endpoint, region, addressing_style, credentials, .. } = &self.settings;
        let fields = (location.to_string(), endpoint, region, addressing_style, credentials.principal());
        blake3::hash(serde_json::json!(fields).to_string().as_bytes()).to_string()
    }

    /// Succeeds only once the store has answered a request for the source.
    pub async fn connect(&self) -> std::result::Result<(Store, Discovered), ConnectError> {
        self.connect_with(self.settings.clone()).await
    }

    /// The same for a source that has worked before. After a few seconds it takes the store for down.
    pub async fn connect_quickly(&self) -> std::result::Result<(Store, Discovered), ConnectError> {
        let timeout = self.settings.timeout.min(QUICK_TIMEOUT);
        let connecting = self.connect_with(StoreSettings { timeout, ..self.proven_settings() });
        match tokio::time::timeout(QUICK_DEADLINE, connecting).await {
            Ok(outcome) => outcome,
            Err(_) => Err(ConnectError::new(StoreError::Unavailable(Cause::TimedOut(QUICK_DEADLINE)), &self.settings)),
        }
    }

    /// Sends no request, and logs in only when the client is first used.
    pub async fn build(&self, discovered: &Discovered) -> std::result::Result<Store, ConnectError> {
        let mut settings = self.proven_settings();
        let backend = self.rebuild_backend(discovered, &mut settings).await;
        let store = self.store_with(backend.map_err(|error| ConnectError::new(error, &settings))?);
        Ok(store.keeping_commit())
    }

    /// One attempt at the first request of a client from `build`. If a bucket refuses that, what was known of it may be
    /// out of date. Then this connects anew, gives the client the backend that works, and returns what it has found.
    pub async fn check(&self, store: &Store) -> std::result::Result<Option<Discovered>, ConnectError> {
        let request = async {
            match &self.settings.known_key {
                Some(key) => found(store.backend.head(&store.whole_key(key)).await).map(drop),
                None => store.backend.ping(&store.prefix).await,
            }
        };
        let Err(error) = store.retrier.attempts().with_timeout(QUICK_TIMEOUT, request).await else {
            return Ok(None);
        };
        let is_bucket = matches!(self.settings.location, Location::Bucket { .. });
        if !is_bucket || matches!(error, StoreError::Unavailable(_)) {
            return Err(ConnectError::new(error, &self.settings));
        }
        let (other, discovered) = self.connect_quickly().await?;
        store.backend.correct(&other.backend);
        Ok(Some(discovered))
    }

    /// With these, a login service that does not answer is an outage, and no sign of a mistake.
    fn proven_settings(&self) -> StoreSettings {
        let settings = self.settings.clone();
        settings.credentials.record_proven();
        settings
    }

    fn prefix(&self) -> &str {
        match &self.settings.location {
            Location::Folder(_) => "",
            Location::Bucket { prefix, .. } => prefix,
            Location::Hub(location) => location.prefix(),
        }
    }

    fn store_with(&self, backend: Box<dyn ReadBackend>) -> Store {
        let StoreSettings { location, timeout, credentials, .. } = &self.settings;
        let prefix = self.prefix().to_owned();
        let store = Store::new(backend, location.to_string(), &self.identity, prefix, *timeout, self.limits.clone());
        match location {
            // The daemon reads a folder with its own rights, so the principal is the node's whatever the credentials are.
            Location::Folder(_) => store,
            _ => store.with_principal(credentials.principal()),
        }
    }

    async fn connect_with(
        &self,
        mut settings: StoreSettings,
    ) -> std::result::Result<(Store, Discovered), ConnectError> {
        self.discover(&mut settings).await.map_err(|error| ConnectError::new(error, &settings))
    }

    /// Fills in `settings` with the region and the endpoint that it finds, for the advice.
    async fn discover(&self, settings: &mut StoreSettings) -> Result<(Store, Discovered)> {
        match &self.settings.location {
            Location::Folder(root) => {
                let (backend, inode) = Pool::Store.run(|io| open_folder(io, root)).await?;
                Ok((self.store_with(Box::new(backend)), Discovered { inode: Some(inode), ..Discovered::default() }))
            }
            Location::Bucket { provider, bucket, prefix, .. } => {
                let backend = connect_to_bucket(*provider, bucket, prefix, self.may_change_region, settings).await?;
                let discovered = Discovered {
                    region: settings.region.clone(),
                    endpoint: settings.endpoint.clone(),
                    addressing_style: settings.addressing_style,
                    ..Discovered::default()
                };
                Ok((self.store_with(backend), discovered))
            }
            Location::Hub(location) => {
                let store = self.store_with(hub::build_backend(location, &self.settings).await?);
                let commit = hub::show_first_commit(&store, settings.timeout).await?;
                Ok((store, Discovered::only_commit(commit)))
            }
        }
    }

    async fn rebuild_backend(
        &self,
        discovered: &Discovered,
        settings: &mut StoreSettings,
    ) -> Result<Box<dyn ReadBackend>> {
        match &self.settings.location {
            Location::Folder(root) => match Pool::Store.run(|io| open_folder(io, root)).await {
                Ok((backend, inode)) => match discovered.inode.filter(|known| *known != inode) {
                    // Such as the empty mount point of a filesystem that has been unmounted.
                    Some(known) => Ok(Box::new(LocalBackend::awaiting(root.clone(), known))),
                    None => Ok(Box::new(backend)),
                },
                Err(error) => Ok(Box::new(LocalBackend::awaiting(root.clone(), discovered.inode.ok_or(error)?))),
            },
            Location::Bucket { provider, bucket, .. } => {
                let endpoint = discovered.endpoint.as_deref().map(checked_endpoint).transpose()?;
                settings.endpoint = endpoint.or(settings.endpoint.take());
                settings.region = discovered.region.clone().or(settings.region.take());
                settings.addressing_style = discovered.addressing_style.or(settings.addressing_style);
                build_backend(*provider, bucket, settings).await
            }
            Location::Hub(location) => hub::build_backend_at(location, settings, discovered.commit.as_ref()).await,
        }
    }
}

/// Fills in the defaults that this machine has for the settings, and returns the store's identity.
async fn identify(settings: &mut StoreSettings) -> Result<String> {
    match settings.location.clone() {
        Location::Folder(path) => {
            // If this fails, so does opening it.
            let root = Pool::Store.run(|io| io.run(|| path.canonicalize())).await.unwrap_or(path);
            settings.location = Location::Folder(root);
            let identity = settings.identity.clone().unwrap_or_else(|| settings.location.to_string());
            Ok(identity.trim_end_matches('/').to_owned())
        }
        Location::Bucket { provider, bucket, .. } => {
            let defaults = settings.server_defaults().await;
            settings.region = settings.region.take().or(defaults.region);
            settings.endpoint = settings.endpoint.take().or(defaults.endpoint);
            settings.addressing_style = settings.addressing_style.or(defaults.addressing_style);
            if let Some(endpoint) = settings.endpoint.take() {
                // An endpoint that fails the check may hold a password, so it stays out of the advice.
                settings.endpoint = Some(checked_endpoint(&endpoint)?);
            }
            identity(provider, &bucket, settings).await
        }
        Location::Hub(location) => hub::identity(&location, settings),
    }
}

/// Returns the folder's inode number too.
fn open_folder(io: &Blocking, root: &Path) -> Result<(LocalBackend, u64)> {
    let backend = LocalBackend::open(io, root).map_err(|error| StoreError::Rejected(error.into()))?;
    let inode = backend.root_inode(io)?;
    Ok((backend, inode))
}

async fn connect_to_bucket(
    provider: Provider,
    bucket: &str,
    prefix: &str,
    may_change_region: bool,
    settings: &mut StoreSettings,
) -> Result<Box<dyn ReadBackend>> {
    if provider == Provider::S3 && settings.region.is_none() && settings.endpoint.is_none() {
        settings.region = settings.credentials.instance_region().await;
    }
    let mut corrections = 0;
    loop {
        let error = match connect_in_any_style(provider, bucket, prefix, settings).await {
            Ok(backend) => return Ok(backend),
            Err(error) => error,
        };
        corrections += 1;
        if corrections > MOST_CORRECTIONS || provider != Provider::S3 {
            return Err(error);
        }
        follow(error, bucket, may_change_region, settings)?;
    }
}

/// Corrects the region or the endpoint as the store's error says, or gives the error back.
fn follow(error: StoreError, bucket: &str, may_change_region: bool, settings: &mut StoreSettings) -> Result<()> {
    let (region, endpoint) = match (&error, &settings.endpoint) {
        (StoreError::WrongRegion(region), _) | (StoreError::Moved { region, .. }, None) => (region, None),
        (StoreError::Moved { origin, region }, Some(endpoint)) => match moved_endpoint(endpoint, bucket, origin) {
            Some(moved) => (region, Some(checked_endpoint(&moved)?)),
            None => return Err(error),
        },
        _ => return Err(error),
    };
    let region = region.clone().filter(|region| may_change_region && Some(region) != settings.region.as_ref());
    if region.is_none() && endpoint.is_none() {
        return Err(error);
    }
    settings.region = region.or(settings.region.take());
    settings.endpoint = endpoint.or(settings.endpoint.take());
    Ok(())
}

/// Unless the settings choose, an S3 endpoint that does not take the bucket's name in the path gets it in the host name.
async fn connect_in_any_style(
    provider: Provider,
    bucket: &str,
    prefix: &str,
    settings: &mut StoreSettings,
) -> Result<Box<dyn ReadBackend>> {
    let first_error = match try_backend(provider, bucket, prefix, settings).await {
        Ok(backend) => return Ok(backend),
        Err(error) => error,
    };
    let is_free = settings.addressing_style.is_none_or(|style| style == AddressingStyle::Auto);
    let may_be_the_style =
        matches!(first_error, StoreError::Denied(_) | StoreError::Rejected(_) | StoreError::NoBucket)
            || matches!(first_error, StoreError::Unsupported(_) | StoreError::Unavailable(Cause::Unreachable(_)));
    if !(provider == Provider::S3 && settings.endpoint.is_some() && is_free && may_be_the_style) {
        return Err(first_error);
    }
    // Stores refuse the path in many ways. If this one has not said that it does, a failure of the other style tells
    // the user nothing.
    let is_asked_for = first_error.asks_for_virtual_host();
    // Below a name with no dot, such as `storage`, the bucket's host might be anybody's.
    let url = settings.endpoint.as_deref().and_then(|endpoint| Url::parse(endpoint).ok());
    if !is_asked_for && !url.is_some_and(|url| url.domain().is_some_and(|domain| domain.contains('.'))) {
        return Err(first_error);
    }
    let timeout = if is_asked_for { settings.timeout } else { settings.timeout.min(SECOND_STYLE_TIMEOUT) };
    let other = StoreSettings { addressing_style: Some(AddressingStyle::Virtual), timeout, ..settings.clone() };
    match try_backend(provider, bucket, prefix, &other).await {
        Err(error) if !is_asked_for && !matches!(error, StoreError::WrongRegion(Some(_))) => Err(first_error),
        outcome => {
            settings.addressing_style = other.addressing_style;
            outcome
        }
    }
}

async fn try_backend(
    provider: Provider,
    bucket: &str,
    prefix: &str,
    settings: &StoreSettings,
) -> Result<Box<dyn ReadBackend>> {
    let backend = build_backend(provider, bucket, settings).await?;
    backend.log_in().await?;
    let attempt = || first_request(&*backend, prefix, settings.known_key.as_deref());
    match Retrier::new(settings.timeout).first_read(&*backend, attempt).await {
        Ok(()) => Ok(backend),
        Err(StoreError::NotFound) => Err(StoreError::NoBucket),
        Err(error) => Err(error),
    }
}

/// Sends no request.
async fn build_backend(provider: Provider, bucket: &str, settings: &StoreSettings) -> Result<Box<dyn ReadBackend>> {
    Ok(match provider {
        Provider::S3 => Box::new(S3Backend::new(bucket, settings).await?),
        Provider::Gcs => Box::new(Pool::Store.run(|io| GcsBackend::new(io, bucket, settings)).await?),
        Provider::Azure => Box::new(Pool::Store.run(|io| AzureBackend::new(io, bucket, settings)).await?),
    })
}

async fn first_request(backend: &dyn ReadBackend, prefix: &str, known_key: Option<&str>) -> Result<()> {
    if let Some(key) = known_key {
        found(backend.head(&format!("{prefix}{key}")).await)?;
    } else {
        backend.list(prefix, None, Some(1)).await?;
    }
    Ok(())
}

/// Names the bucket among all stores. Cache keys and the journal hold it, so its form must never change.
async fn identity(provider: Provider, bucket: &str, settings: &StoreSettings) -> Result<String> {
    let server = match settings.identity.as_ref().or(settings.endpoint.as_ref()) {
        Some(server) => server.clone(),
        // A container's name is unique only within its account.
        None if provider == Provider::Azure => Pool::Store.run(|io| AzureAccess::identity(io, settings)).await?,
        None => String::new(),
    };
    Ok(format!("{}:{server}:{bucket}", provider.scheme()))
}
