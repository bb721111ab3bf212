//! Builds the client for a source, and proves that it works before anything is mounted.

use std::path::Path;
use std::time::Duration;

use super::advice::advice;
use super::azure::AzureBackend;
use super::backend::ReadBackend;
use super::error::{Result, StoreError, found};
use super::gcs::GcsBackend;
use super::local::LocalBackend;
use super::location::{Location, Provider};
use super::retry::Retrier;
use super::s3::S3Backend;
use super::settings::{StoreSettings, checked_endpoint};
use super::{Limits, Store};
use crate::runtime::{Blocking, Pool};

const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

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
    let mut may_change_region = settings.region.is_none();
    let defaults = settings.credentials.server_defaults(provider).await;
    settings.region = settings.region.take().or(defaults.region);
    settings.endpoint = settings.endpoint.take().or(defaults.endpoint);
    settings.addressing_style = settings.addressing_style.or(defaults.addressing_style);
    if let Some(endpoint) = settings.endpoint.take() {
        // An endpoint that fails the check may hold a password, so it stays out of the advice.
        settings.endpoint = Some(checked_endpoint(&endpoint)?);
    }
    let backend = loop {
        let backend = build_backend(provider, bucket, settings).await?;
        let attempt = || first_request(&*backend, &prefix, settings.known_key.as_deref());
        match Retrier::new(FIRST_REQUEST_TIMEOUT).read(&*backend, attempt).await {
            Ok(()) => break backend,
            Err(StoreError::WrongRegion(Some(region))) if may_change_region => {
                settings.region = Some(region);
                may_change_region = false;
            }
            Err(StoreError::NotFound) => return Err(StoreError::NoBucket),
            Err(error) => return Err(error),
        }
    };
    let identity = identity(provider, bucket, settings);
    let store = Store::new(backend, settings.location.to_string(), &identity, prefix, settings.timeout, limits);
    Ok(store.with_principal(settings.credentials.principal()))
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
fn identity(provider: Provider, bucket: &str, settings: &StoreSettings) -> String {
    let server = match settings.identity.as_ref().or(settings.endpoint.as_ref()) {
        Some(server) => server.clone(),
        // A container's name is unique only within its account.
        None if provider == Provider::Azure => settings.credentials.azure_account_identity(),
        None => String::new(),
    };
    format!("{}:{server}:{bucket}", provider.scheme())
}
