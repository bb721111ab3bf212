//! Resolving a revision, and proving that its files can be read, before anything is mounted.

use std::time::Duration;

use http::Method;

use super::HubBackend;
use super::client::HubClient;
use super::files::{Files, is_head_refused};
use super::location::{HubLocation, is_commit_id};
use super::trees::Trees;
use crate::clock::Instant;
use crate::runtime::{Blocking, Pool};
use crate::store::Store;
use crate::store::backend::{Commit, ReadBackend};
use crate::store::error::{Cause, CredentialsError, Result, StoreError};
use crate::store::retry::Retrier;
use crate::store::settings::{StoreSettings, checked_endpoint};
use crate::sync::Mutex;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The default of `--store-timeout`. Whoever sets a shorter one wants an error sooner than a rate limit would end.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// Three of the Hub's windows, since other requests may use up the first ones.
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// Names the repository among all stores. It fills in the endpoint, which the functions below take from `settings`.
pub fn identity(location: &HubLocation, settings: &mut StoreSettings) -> Result<String> {
    // An endpoint that fails the check may hold a password, so it stays out of the settings and the advice.
    let endpoint = settings.endpoint.take().or_else(|| settings.credentials.variable("HF_ENDPOINT"));
    settings.endpoint = endpoint.as_deref().map(checked_endpoint).transpose()?;
    // Cache keys and pins hold this, so its form must never change.
    let server = settings.identity.as_deref().unwrap_or(endpoint_of(settings));
    Ok(format!("hf:{server}:{}/{}", location.repo.kind.plural(), location.repo.name))
}

fn endpoint_of(settings: &StoreSettings) -> &str {
    settings.endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT)
}

/// Sends no request. It shows no commit yet.
pub async fn build_backend(location: &HubLocation, settings: &StoreSettings) -> Result<Box<dyn ReadBackend>> {
    let new_client =
        |io: &Blocking| HubClient::new(io, endpoint_of(settings), location.repo.clone(), &settings.credentials);
    Ok(Box::new(HubBackend {
        location: location.clone(),
        client: Pool::Store.run(new_client).await?,
        trees: Trees::new(location.prefix.clone()),
        files: Files::new(),
        history: Mutex::default(),
        longest_pause: if settings.timeout >= PATIENT_TIMEOUT { LONGEST_PAUSE } else { Duration::ZERO },
    }))
}

/// The same, at the commit that an earlier mount had for this revision.
pub async fn build_backend_at(
    location: &HubLocation,
    settings: &StoreSettings,
    commit: Option<&Commit>,
) -> Result<Box<dyn ReadBackend>> {
    let commit = commit.filter(|commit| commit.revision == location.revision() && is_commit_id(&commit.id));
    let commit = commit.ok_or_else(|| StoreError::Rejected("the cache has no commit of this revision".into()))?;
    let backend = build_backend(location, settings).await?;
    if let Some(repository) = backend.repository() {
        repository.show(commit.clone());
    }
    Ok(backend)
}

/// The commit that the revision names now, once that is known to have the source's folder and to be readable.
pub async fn resolve(client: &HubClient, trees: &Trees, location: &HubLocation) -> Result<Commit> {
    let revision = client.revision(location.revision()).await?;
    let tree = trees.begin(client, &revision.commit_id).await?;
    if tree.is_complete() && tree.entry_count() == 0 && !location.prefix.is_empty() {
        return Err(client.refusals().missing_folder(&location.prefix, location.revision()));
    }
    if revision.may_be_gated {
        // Anybody may list a gated repository, and read its README.
        let key = tree.largest_file().unwrap_or(".gitattributes".into());
        match client.follow_on_hub(Method::HEAD, client.file_url(&revision.commit_id, &key)?).await {
            Ok(_) | Err(StoreError::NotFound) => {}
            Err(error) if is_head_refused(&error) || error.has_status(http::StatusCode::NOT_FOUND) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Commit { id: revision.commit_id, revision: location.revision().to_owned(), made: revision.made })
}

/// Has the store show the commit of its revision, in place of none, and returns that.
pub async fn show_first_commit(store: &Store, timeout: Duration) -> Result<Option<Commit>> {
    let Some(repository) = store.repository() else { return Ok(None) };
    let started = Instant::now();
    loop {
        match Retrier::new(timeout).first_read(&store.backend, || repository.resolve()).await {
            Err(error) if store.wait_out(&error, started).await => {}
            Err(error) => return Err(error),
            Ok(commit) => {
                repository.show(commit.clone());
                return Ok(Some(commit));
            }
        }
    }
}

/// The error, and what the user should try next.
pub fn with_advice(error: StoreError, settings: &StoreSettings) -> (StoreError, String) {
    let endpoint = endpoint_of(settings);
    let advice = match error {
        StoreError::Denied(Cause::Advised { problem, advice })
        | StoreError::Rejected(Cause::Advised { problem, advice }) => {
            return (StoreError::Rejected(problem.into()), advice);
        }
        StoreError::Rejected(Cause::UnusableEndpoint) => "check --endpoint-url and HF_ENDPOINT".into(),
        StoreError::Credentials(CredentialsError::UnusableCaBundle { .. }) => {
            "it must name a file of certificates in PEM".into()
        }
        StoreError::Credentials(_) => "check HF_TOKEN and the token file, or add --no-sign-request".into(),
        _ if error.has_code("TooManyRequests") => "try again then, or raise --store-timeout".into(),
        StoreError::Unavailable(Cause::Response(_)) => format!("{endpoint} is failing: try again later"),
        StoreError::Unavailable(_) => format!("tried {endpoint}: check --endpoint-url, HF_ENDPOINT and the network"),
        _ => format!("tried {endpoint}: check --endpoint-url and HF_ENDPOINT"),
    };
    (error, advice)
}
