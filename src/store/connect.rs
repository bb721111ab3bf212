//! Builds the client for a source, and proves that it works before anything is mounted.

use std::path::Path;
use std::time::Duration;

use url::Url;

use super::advice::advice;
use super::azure::AzureBackend;
use super::backend::ReadBackend;
use super::credentials::AzureAccess;
use super::error::{Cause, Result, StoreError, found};
use super::gcs::GcsBackend;
use super::local::LocalBackend;
use super::location::{Location, Provider};
use super::retry::Retrier;
use super::s3::{S3Backend, moved_endpoint};
use super::settings::{AddressingStyle, StoreSettings, checked_endpoint};
use super::{Limits, Store};
use crate::runtime::{Blocking, Pool};

/// A redirect may lead to a host that then names its region.
const MOST_CORRECTIONS: u32 = 3;
/// For the second addressing style, whose host name may lead nowhere.
const SECOND_STYLE_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
#[error("cannot list {url}: {error} ({advice})")]
pub struct ConnectError {
    url: String,
    error: StoreError,
    advice: String,
}

pub async fn connect(mut settings: StoreSettings, limits: Limits) -> std::result::Result<Store, ConnectError> {
    let outcome = match settings.location.clone() {
        Location::Folder(path) => Pool::Store.run(|io| open_folder(io, &path, &settings, limits)).await,
        Location::Bucket { provider, bucket, prefix, .. } => {
            connect_to_bucket(provider, &bucket, prefix, &mut settings, limits).await
        }
        Location::Hub(location) => {
            let url = location.to_string();
            let outcome = super::hub::connect(location, &settings, limits).await;
            return outcome.map_err(|(error, advice)| ConnectError { url, error, advice });
        }
    };
    outcome.map_err(|error| ConnectError {
        url: settings.location.to_string(),
        advice: advice(&error, &settings),
        error,
    })
}

/// The daemon reads a folder with its own rights, so the principal is the node's whatever the credentials are.
fn open_folder(io: &Blocking, path: &Path, settings: &StoreSettings, limits: Limits) -> Result<Store> {
    let unusable = |error: std::io::Error| StoreError::Rejected(error.into());
    let root = io.run(|| path.canonicalize()).map_err(unusable)?;
    let backend = LocalBackend::open(io, &root).map_err(unusable)?;
    let url = Location::Folder(root).to_string();
    let identity = settings.identity.as_ref().unwrap_or(&url).trim_end_matches('/').to_owned();
    Ok(Store::new(Box::new(backend), url, &identity, String::new(), settings.timeout, limits))
}

/// Fills in `settings` with the region and the endpoint that it finds, for the advice.
async fn connect_to_bucket(
    provider: Provider,
    bucket: &str,
    prefix: String,
    settings: &mut StoreSettings,
    limits: Limits,
) -> Result<Store> {
    let may_change_region = settings.region.is_none();
    let defaults = settings.credentials.server_defaults(provider).await;
    settings.region = settings.region.take().or(defaults.region);
    settings.endpoint = settings.endpoint.take().or(defaults.endpoint);
    settings.addressing_style = settings.addressing_style.or(defaults.addressing_style);
    if provider == Provider::S3 && settings.region.is_none() && settings.endpoint.is_none() {
        settings.region = settings.credentials.instance_region().await;
    }
    if let Some(endpoint) = settings.endpoint.take() {
        // An endpoint that fails the check may hold a password, so it stays out of the advice.
        settings.endpoint = Some(checked_endpoint(&endpoint)?);
    }
    // It is taken before any redirect is followed, so that it does not depend on one.
    let identity = identity(provider, bucket, settings).await?;
    let mut corrections = 0;
    let backend = loop {
        let error = match connect_in_any_style(provider, bucket, &prefix, settings).await {
            Ok(backend) => break backend,
            Err(error) => error,
        };
        corrections += 1;
        if corrections > MOST_CORRECTIONS || provider != Provider::S3 {
            return Err(error);
        }
        follow(error, bucket, may_change_region, settings)?;
    };
    let store = Store::new(backend, settings.location.to_string(), &identity, prefix, settings.timeout, limits);
    Ok(store.with_principal(settings.credentials.principal()))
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
    let attempt = || first_request(&*backend, prefix, settings.known_key.as_deref());
    match Retrier::new(settings.timeout).first_read(&*backend, attempt).await {
        Ok(()) => Ok(backend),
        Err(StoreError::NotFound) => Err(StoreError::NoBucket),
        Err(error) => Err(error),
    }
}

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
