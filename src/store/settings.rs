//! What it takes to connect to a source.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use url::Url;

use super::credentials::{Credentials, ServerDefaults};
use super::error::{Cause, Result, StoreError};
use super::location::Location;
use super::object::PutOptions;

/// Where an S3 request names its bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AddressingStyle {
    Auto,
    Path,
    Virtual,
}

#[derive(Clone)]
pub struct StoreSettings {
    pub location: Location,
    /// `None` leaves it to the variables that `credentials` stands for, and then to the provider's default.
    pub endpoint: Option<String>,
    /// `None` leaves it to those variables too, and lets the bucket correct them.
    pub region: Option<String>,
    /// `None` leaves it to the AWS profile, and then to `Auto`.
    pub addressing_style: Option<AddressingStyle>,
    /// Whether requests say that their sender pays for them.
    pub requester_pays: bool,
    pub credentials: Credentials,
    /// Stands for the endpoint in cache keys, where one store has several addresses.
    pub identity: Option<String>,
    /// How long a failing request is retried.
    pub timeout: Duration,
    pub put_options: PutOptions,
    /// Where nothing may be listed, a HEAD of this key proves the connection instead.
    pub known_key: Option<String>,
    /// What `credentials` say about the server. `None` until that has been read.
    pub defaults: Option<ServerDefaults>,
}

impl StoreSettings {
    /// Only the first call reads any file.
    pub async fn server_defaults(&mut self) -> ServerDefaults {
        if let (None, Location::Bucket { provider, .. }) = (&self.defaults, &self.location) {
            self.defaults = Some(self.credentials.server_defaults(*provider).await);
        }
        self.defaults.clone().unwrap_or_default()
    }

    /// Whether a store that was connected with these would behave as one that was with `other`. A setting that its kind
    /// of store ignores makes no difference.
    pub fn connects_like(&self, other: &Self) -> bool {
        let reaches_alike =
            |provider| self.endpoint == other.endpoint && self.credentials.log_in_alike(&other.credentials, provider);
        let has_same_options = match &self.location {
            Location::Folder(_) => true,
            Location::Hub(_) => reaches_alike(None),
            Location::Bucket { provider, .. } => {
                reaches_alike(Some(*provider))
                    && self.region == other.region
                    && self.addressing_style == other.addressing_style
                    && self.requester_pays == other.requester_pays
                    && self.put_options == other.put_options
            }
        };
        has_same_options && self.location == other.location && self.identity == other.identity
    }
}

/// The endpoint in its normal form, with no slash at the end. It is checked here because object_store panics on a URL
/// that it cannot parse.
pub fn checked_endpoint(endpoint: &str) -> Result<String> {
    match Url::parse(endpoint.trim()) {
        Ok(url) if is_usable(&url) => Ok(url.as_str().trim_end_matches('/').to_owned()),
        _ => Err(StoreError::Rejected(Cause::UnusableEndpoint)),
    }
}

fn is_usable(url: &Url) -> bool {
    let is_plain = url.username().is_empty() && url.password().is_none() && url.query().is_none();
    is_plain && matches!(url.scheme(), "http" | "https") && url.as_str().parse::<http::Uri>().is_ok()
}
