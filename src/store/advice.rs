//! What to tell a user whose source cannot be reached.

use super::credentials::Credentials;
use super::error::{Cause, CredentialsError, StoreError};
use super::location::{Location, Provider};
use super::settings::StoreSettings;
use crate::paths::printable;

const IF_PUBLIC: &str = "for a public bucket, add --no-sign-request";

/// What the user should try next.
pub fn advice(error: &StoreError, settings: &StoreSettings) -> String {
    let Location::Bucket { provider, .. } = settings.location else {
        return "a source with no s3://, gs://, az:// or hf:// must be a folder that you can read".into();
    };
    let endpoint = settings.endpoint.as_deref().unwrap_or("the default endpoint");
    let credentials = &settings.credentials;
    match error {
        StoreError::NoBucket | StoreError::NotFound => format!("check its name, and that it is at {endpoint}"),
        StoreError::WrongRegion(Some(region)) => format!("pass --region {region}"),
        StoreError::WrongRegion(None) => "pass its region with --region".into(),
        StoreError::Moved { origin, .. } => printable(&format!("if you trust that host, pass --endpoint-url {origin}")),
        StoreError::Rejected(Cause::NoVirtualHost) => "use --addressing-style path, or another --endpoint-url".into(),
        _ if error.asks_for_virtual_host() => {
            "pass --addressing-style virtual, and an endpoint that is a domain".into()
        }
        _ if error.asks_for_payer() => "add --requester-pays, if you want to pay for the requests".into(),
        StoreError::Denied(_) if credentials.is_anonymous() => {
            "the bucket is not public: drop --no-sign-request".into()
        }
        // S3 does not say that a payer is what it lacks.
        StoreError::Denied(_)
            if provider == Provider::S3 && !settings.requester_pays && error.has_code("AccessDenied") =>
        {
            format!("{}; for one whose requester pays, add --requester-pays", for_denial(credentials, provider))
        }
        StoreError::Denied(_) => for_denial(credentials, provider),
        StoreError::Credentials(error) => for_failed_login(error, credentials, provider),
        // A connection is given up for good only over its certificate.
        StoreError::Rejected(Cause::Transport(_)) => for_certificate(credentials),
        StoreError::Unavailable(Cause::Response(_)) => format!("{endpoint} is failing or busy: try again later"),
        StoreError::Rejected(Cause::Response(_)) => format!("check the source's name, and that it is at {endpoint}"),
        StoreError::Rejected(_) if settings.endpoint.is_none() => "check --endpoint-url".into(),
        StoreError::Unavailable(Cause::Unreachable(_)) if settings.endpoint.is_none() && provider == Provider::S3 => {
            format!("tried {endpoint}: check the network, and --region, which a directory bucket needs")
        }
        _ => format!("tried {endpoint}: check --endpoint-url and the network"),
    }
}

fn for_denial(credentials: &Credentials, provider: Provider) -> String {
    let Some(identity) = credentials.identity() else {
        return format!("{}; {IF_PUBLIC}", credentials.how_to_log_in(provider));
    };
    let right = match provider {
        Provider::S3 => "s3:ListBucket",
        Provider::Gcs => "storage.objects.list",
        Provider::Azure => "the right to list blobs (for an identity, the role Storage Blob Data Reader)",
    };
    printable(&format!("used {}, which needs {right}; if it has that, {}; {IF_PUBLIC}", identity.name, identity.remedy))
}

fn for_failed_login(error: &CredentialsError, credentials: &Credentials, provider: Provider) -> String {
    match (error, credentials.identity()) {
        (CredentialsError::LoginFailed { .. } | CredentialsError::Unprintable, Some(identity)) => {
            printable(&identity.remedy)
        }
        (CredentialsError::NoAccount, _) => "set AZURE_STORAGE_ACCOUNT, or write az://container@account".into(),
        (CredentialsError::OtherAccount { .. }, _) => {
            "give each account's source an endpoint of its own, or none".into()
        }
        (CredentialsError::NoBillingProject, _) => "set GOOGLE_CLOUD_QUOTA_PROJECT".into(),
        (CredentialsError::UnusableCaBundle { .. }, _) => "it must name a file of certificates in PEM".into(),
        (CredentialsError::NotAFileName { .. }, _) => "save them in a file, and give its path".into(),
        (CredentialsError::Ambiguous(..), _) => "unset one of them".into(),
        (CredentialsError::Invalid { .. }, _) => "check that it was copied whole, with nothing added".into(),
        _ => format!("{}; {IF_PUBLIC}", credentials.how_to_log_in(provider)),
    }
}

fn for_certificate(credentials: &Credentials) -> String {
    let rule = "it must be in date and name the endpoint's host";
    match credentials.ca_bundle() {
        Some(bundle) => format!("{rule}, and it or its authority's must be in {bundle}"),
        None => format!("{rule}; to trust a private one, put it or its authority's in a file, and set AWS_CA_BUNDLE"),
    }
}
