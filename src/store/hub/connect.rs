//! Resolving a revision, and proving that its files can be read, before anything is mounted.

use std::time::Duration;

use http::Method;

use super::HubBackend;
use super::client::HubClient;
use super::files::{Files, is_head_refused};
use super::location::HubLocation;
use super::trees::Trees;
use crate::clock::Instant;
use crate::runtime::Pool;
use crate::store::backend::Commit;
use crate::store::error::{Cause, CredentialsError, Result, StoreError};
use crate::store::retry::Retrier;
use crate::store::settings::{StoreSettings, checked_endpoint};
use crate::store::{Limits, Store};
use crate::sync::Mutex;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// The default of `--store-timeout`. Whoever sets a shorter one wants an error sooner than a rate limit would end.
const PATIENT_TIMEOUT: Duration = Duration::from_secs(60);
/// Three of the Hub's windows, since other requests may use up the first ones.
const LONGEST_PAUSE: Duration = Duration::from_secs(15 * 60);

/// An error comes with what the user should try next.
pub async fn connect(
    location: HubLocation,
    settings: &StoreSettings,
    limits: Limits,
) -> std::result::Result<Store, (StoreError, String)> {
    let endpoint = settings.endpoint.clone().or_else(|| settings.credentials.variable("HF_ENDPOINT"));
    let endpoint = checked_endpoint(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT));
    // An endpoint that fails the check may hold a password, so it stays out of the advice.
    let endpoint = endpoint.map_err(|error| (error, "check --endpoint-url and HF_ENDPOINT".to_owned()))?;
    connect_to(&endpoint, location, settings, limits).await.map_err(|error| with_advice(error, &endpoint))
}

async fn connect_to(endpoint: &str, location: HubLocation, settings: &StoreSettings, limits: Limits) -> Result<Store> {
    let repo = &location.repo;
    let client = Pool::Store.run(|io| HubClient::new(io, endpoint, repo.clone(), &settings.credentials)).await?;
    let trees = Trees::new(location.prefix.clone());
    let longest_pause = if settings.timeout >= PATIENT_TIMEOUT { LONGEST_PAUSE } else { Duration::ZERO };

    // Cache keys and pins hold this, so its form must never change.
    let server = settings.identity.as_deref().unwrap_or(endpoint);
    let identity = format!("hf:{server}:{}/{}", repo.kind.plural(), repo.name);
    let url = location.to_string();
    let prefix = location.prefix.clone();
    let history = Mutex::default();
    let backend = HubBackend { location, client, trees, files: Files::new(), history, longest_pause };
    let store = Store::new(Box::new(backend), url, &identity, prefix, settings.timeout, limits);
    show_first_commit(&store, settings.timeout).await?;
    Ok(store.with_principal(settings.credentials.principal()))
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

/// Has the store show the commit of its revision, in place of none.
async fn show_first_commit(store: &Store, timeout: Duration) -> Result<()> {
    let Some(repository) = store.repository() else { return Ok(()) };
    let started = Instant::now();
    loop {
        match Retrier::new(timeout).first_read(&*store.backend, || repository.resolve()).await {
            Err(error) if store.wait_out(&error, started).await => {}
            outcome => return outcome.map(|commit| repository.show(commit)),
        }
    }
}

fn with_advice(error: StoreError, endpoint: &str) -> (StoreError, String) {
    let advice = match error {
        StoreError::Denied(Cause::Advised { problem, advice })
        | StoreError::Rejected(Cause::Advised { problem, advice }) => {
            return (StoreError::Rejected(problem.into()), advice);
        }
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
