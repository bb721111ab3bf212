//! Builds the client for a source, and proves that it works before anything is mounted.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::client::HttpConnector;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::{ClientOptions, CredentialProvider, RetryConfig};

use super::azure::Azure;
use super::backend::Backend;
use super::cloud::Cloud;
use super::credentials::{AwsCredentials, configured_region_and_endpoint};
use super::error::{Result, StoreError};
use super::gcs::Gcs;
use super::http::Connector;
use super::local::Local;
use super::location::Dialect;
use super::rest::{Rest, Signer};
use super::retry::Retrier;
use super::s3::S3;
use super::transport::token_client_options;
use super::{Limits, Location, PutOptions, Store};

const FIRST_LISTING_TIMEOUT: Duration = Duration::from_secs(3);
const DEFAULT_REGION: &str = "us-east-1";

#[derive(Clone)]
pub struct StoreSettings {
    pub location: Location,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub anonymous: bool,
    /// Stands for the endpoint in cache keys, where one store has several addresses.
    pub identity: Option<String>,
    pub timeout: Duration,
    pub put_options: PutOptions,
    /// Where nothing may be listed, a HEAD of this key proves the connection instead.
    pub known_key: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot list {url}: {error}{advice}")]
pub struct ConnectError {
    url: String,
    error: StoreError,
    advice: String,
}

fn advice(error: &StoreError, settings: &StoreSettings) -> String {
    let Location::Bucket { dialect, .. } = settings.location else {
        return " (a source with no s3://, gs:// or az:// must be a folder that you can read)".into();
    };
    let endpoint = settings.endpoint.as_deref().unwrap_or("the default endpoint");
    let keys = match (dialect, &settings.profile) {
        (Dialect::S3, Some(profile)) => format!("profile {profile:?}"),
        (Dialect::S3, None) => "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or --profile".into(),
        (Dialect::Gcs, _) => "GOOGLE_APPLICATION_CREDENTIALS".into(),
        (Dialect::Azure, _) => "AZURE_STORAGE_ACCOUNT_NAME and its key or token".into(),
    };
    let advice = match error {
        StoreError::NoBucket | StoreError::NotFound => format!("check its name, and that it is at {endpoint}"),
        StoreError::WrongRegion(Some(region)) => format!("pass --region {region}"),
        StoreError::WrongRegion(None) => "pass its region with --region".into(),
        StoreError::Denied(_) if settings.anonymous => "the bucket is not public: drop --no-sign-request".into(),
        StoreError::Denied(_) | StoreError::Credentials(_) => {
            format!("check {keys}; for a public bucket, add --no-sign-request")
        }
        StoreError::Rejected(_) if settings.endpoint.is_none() => "check --endpoint-url".into(),
        _ => format!("tried {endpoint}: check --endpoint-url and the network"),
    };
    format!(" ({advice})")
}

fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// Checked here because object_store panics on a URL that it cannot parse.
fn checked_endpoint(endpoint: &str) -> Result<String> {
    let usable = |url: &url::Url| {
        let plain = url.username().is_empty() && url.password().is_none() && url.query().is_none();
        plain && matches!(url.scheme(), "http" | "https") && url.as_str().parse::<http::Uri>().is_ok()
    };
    let url = url::Url::parse(endpoint.trim()).ok().filter(usable).ok_or_else(|| {
        StoreError::Rejected("the endpoint must look like https://host:port, with no user, password or query".into())
    })?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

async fn s3(bucket: &str, settings: &StoreSettings) -> Result<Box<dyn Backend>> {
    let region = settings.region.as_deref().unwrap_or(DEFAULT_REGION);
    if region.is_empty() || !region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_') {
        return Err(StoreError::WrongRegion(None));
    }
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    let bucket_url = match &settings.endpoint {
        Some(endpoint) => format!("{endpoint}/{bucket}"),
        // A dot would break the wildcard certificate, and the rest cannot be in a host name.
        None if bucket.contains(|c: char| !matches!(c, 'a'..='z' | '0'..='9' | '-')) => {
            format!("https://s3.{region}.{domain}/{bucket}")
        }
        None => format!("https://{bucket}.s3.{region}.{domain}"),
    };
    let credentials = Arc::new(AwsCredentials::new(settings.profile.clone(), region.to_owned()));
    if !settings.anonymous {
        credentials.get_credential().await?;
    }
    let http = Connector::new(&bucket_url, Dialect::S3)?.store_client();
    let encryption = [
        ("server_side_encryption", settings.put_options.encryption_name()),
        ("sse_kms_key_id", settings.put_options.kms_key_id.clone()),
    ];
    let mut builder = AmazonS3Builder::new();
    for (key, value) in encryption.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        builder = builder.with_config(key.parse::<AmazonS3ConfigKey>()?, value);
    }
    let client = builder
        .with_bucket_name(bucket)
        .with_region(region)
        .with_endpoint(&bucket_url)
        .with_virtual_hosted_style_request(true)
        .with_credentials(credentials.clone())
        .with_skip_signature(settings.anonymous)
        .with_retry(no_retries())
        .with_http_connector(OnePool(http.clone()))
        .build()?;
    Ok(Box::new(S3 {
        cloud: Cloud { client, dialect: Dialect::S3, storage_class: settings.put_options.storage_class.clone() },
        rest: Rest {
            http,
            bucket_url,
            signer: settings.signer(Signer::Aws { credentials, region: region.to_owned() }),
            metadata_prefix: "x-amz-meta-",
        },
        bucket: bucket.to_owned(),
        put_options: settings.put_options.clone(),
    }))
}

impl StoreSettings {
    fn signer(&self, signer: Signer) -> Signer {
        if self.anonymous { Signer::Nobody } else { signer }
    }
}

/// Lets object_store and our own requests share connections.
#[derive(Debug)]
struct OnePool(object_store::client::HttpClient);

impl HttpConnector for OnePool {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<object_store::client::HttpClient> {
        Ok(self.0.clone())
    }
}

fn gcs(bucket: &str, settings: &StoreSettings) -> Result<Box<dyn Backend>> {
    let builder = GoogleCloudStorageBuilder::from_env();
    let server = settings.endpoint.clone().or(builder.get_config_value(&GoogleConfigKey::BaseUrl));
    let server = checked_endpoint(server.as_deref().unwrap_or("https://storage.googleapis.com"))?;
    let connector = Connector::new(&server, Dialect::Gcs)?;
    let client = builder
        .with_bucket_name(bucket)
        .with_base_url(&server)
        .with_skip_signature(settings.anonymous)
        .with_client_options(token_client_options()?)
        .with_retry(no_retries())
        .with_http_connector(connector.clone())
        .build()?;
    let http = connector.store_client();
    let signer = settings.signer(Signer::Google(client.credentials().clone()));
    Ok(Box::new(Gcs {
        cloud: Cloud { client, dialect: Dialect::Gcs, storage_class: settings.put_options.storage_class.clone() },
        rest: Rest { http, bucket_url: format!("{server}/{bucket}"), signer, metadata_prefix: "x-goog-meta-" },
        bucket: bucket.to_owned(),
    }))
}

fn azure(container: &str, settings: &StoreSettings) -> Result<Box<dyn Backend>> {
    let builder = MicrosoftAzureBuilder::from_env();
    let account = builder
        .get_config_value(&AzureConfigKey::AccountName)
        .ok_or(StoreError::Credentials("no account is named".into()))?;
    let server = settings.endpoint.clone().or(builder.get_config_value(&AzureConfigKey::Endpoint));
    let server = checked_endpoint(&server.unwrap_or_else(|| format!("https://{account}.blob.core.windows.net")))?;
    let connector = Connector::new(&server, Dialect::Azure)?;
    let builder = builder
        .with_container_name(container)
        .with_endpoint(server.clone())
        .with_use_emulator(false)
        .with_skip_signature(settings.anonymous)
        .with_client_options(token_client_options()?)
        .with_retry(no_retries())
        .with_http_connector(connector.clone());
    let client = builder.build().map_err(|error| StoreError::Credentials(error.to_string()))?;
    let http = connector.store_client();
    let signer = settings.signer(Signer::Azure { credentials: client.credentials().clone(), account });
    Ok(Box::new(Azure {
        cloud: Cloud { client, dialect: Dialect::Azure, storage_class: settings.put_options.storage_class.clone() },
        rest: Rest { http, bucket_url: format!("{server}/{container}"), signer, metadata_prefix: "x-ms-meta-" },
    }))
}

/// A container's name is unique only within its account.
fn azure_account() -> String {
    let from_env = MicrosoftAzureBuilder::from_env();
    [AzureConfigKey::Endpoint, AzureConfigKey::AccountName]
        .iter()
        .filter_map(|key| from_env.get_config_value(key))
        .collect()
}

impl Store {
    /// Succeeds only once the source has been listed.
    pub async fn connect(mut settings: StoreSettings, limits: Limits) -> std::result::Result<Self, ConnectError> {
        Self::connect_with(&mut settings, limits).await.map_err(|error| ConnectError {
            url: settings.location.to_string(),
            advice: advice(&error, &settings),
            error,
        })
    }

    /// Fills in `settings` with what it finds, for the advice.
    async fn connect_with(settings: &mut StoreSettings, limits: Limits) -> Result<Self> {
        let (dialect, bucket, prefix) = match settings.location.clone() {
            Location::Bucket { dialect, bucket, prefix } => (dialect, bucket, prefix),
            Location::Folder(path) => {
                let opened = path.canonicalize().and_then(|root| Ok((Local::open(&root)?, root)));
                let (local, root) = opened.map_err(|error| StoreError::Rejected(error.to_string()))?;
                let url = Location::Folder(root).to_string();
                let identity = settings.identity.as_ref().unwrap_or(&url).trim_end_matches('/').to_owned();
                return Ok(Self::new(Box::new(local), url, &identity, String::new(), settings.timeout, limits));
            }
        };
        let region_was_given = settings.region.is_some();
        if dialect == Dialect::S3 {
            let (region, endpoint) = Box::pin(configured_region_and_endpoint(settings.profile.as_deref())).await;
            settings.region = settings.region.take().or(region);
            settings.endpoint = settings.endpoint.take().or(endpoint);
        }
        settings.endpoint = settings.endpoint.take().as_deref().map(checked_endpoint).transpose()?;
        let mut may_discover = !region_was_given;
        let backend = loop {
            let backend = match dialect {
                Dialect::S3 => s3(&bucket, settings).await?,
                Dialect::Gcs => gcs(&bucket, settings)?,
                Dialect::Azure => azure(&bucket, settings)?,
            };
            let known_key = settings.known_key.as_ref().map(|key| format!("{prefix}{key}"));
            let first_request = || async {
                match &known_key {
                    Some(key) => super::found(backend.head(key).await).map(drop),
                    None => backend.list(&prefix, None, Some(1)).await.map(drop),
                }
            };
            match Retrier::new(FIRST_LISTING_TIMEOUT).run(&*backend, first_request).await {
                Err(StoreError::WrongRegion(Some(region))) if may_discover => {
                    (settings.region, may_discover) = (Some(region), false);
                }
                Err(StoreError::NotFound) => return Err(StoreError::NoBucket),
                Err(error) => return Err(error),
                Ok(()) => break backend,
            }
        };
        let server = settings.identity.clone().or(settings.endpoint.clone());
        let server = server.unwrap_or_else(|| if dialect == Dialect::Azure { azure_account() } else { String::new() });
        let identity = format!("{}:{server}:{bucket}", dialect.scheme());
        Ok(Self::new(backend, settings.location.to_string(), &identity, prefix, settings.timeout, limits))
    }
}
