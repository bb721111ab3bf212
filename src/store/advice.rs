//! What to tell a user whose source cannot be reached.

use super::error::StoreError;
use super::location::Location;
use super::settings::StoreSettings;

/// What the user should try next.
pub fn advice(error: &StoreError, settings: &StoreSettings) -> String {
    let Location::Bucket { provider, .. } = settings.location else {
        return "a source with no s3://, gs:// or az:// must be a folder that you can read".into();
    };
    let endpoint = settings.endpoint.as_deref().unwrap_or("the default endpoint");
    let credentials = &settings.credentials;
    match error {
        StoreError::NoBucket | StoreError::NotFound => format!("check its name, and that it is at {endpoint}"),
        StoreError::WrongRegion(Some(region)) => format!("pass --region {region}"),
        StoreError::WrongRegion(None) => "pass its region with --region".into(),
        StoreError::Denied(_) if credentials.is_anonymous() => {
            "the bucket is not public: drop --no-sign-request".into()
        }
        StoreError::Denied(_) | StoreError::Credentials(_) => {
            format!("check {}; for a public bucket, add --no-sign-request", credentials.what_to_check(provider))
        }
        StoreError::Rejected(_) if settings.endpoint.is_none() => "check --endpoint-url".into(),
        _ => format!("tried {endpoint}: check --endpoint-url and the network"),
    }
}
