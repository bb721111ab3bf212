//! How every HTTP client is set up: certificates, proxies, name resolution and connections.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use object_store::ClientOptions;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

use super::credentials::Credentials;
use super::error::{Cause, Result, StoreError, describe};
use crate::runtime::Blocking;

const USER_AGENT: &str = concat!("tierfs/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Less than the 20 s after which S3 closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// The extra certificates to trust, in PEM.
fn ca_bundle(io: &Blocking, credentials: &Credentials) -> Result<Vec<u8>> {
    let Some(path) = credentials.ca_bundle_path() else { return Ok(Vec::new()) };
    io.run(|| std::fs::read(&path))
        .map_err(|error| StoreError::Rejected(Cause::UnreadableCaBundle { path, reason: error.to_string() }))
}

/// For the clients with which object_store fetches tokens.
pub fn token_client_options(io: &Blocking, credentials: &Credentials) -> Result<ClientOptions> {
    let mut options = ClientOptions::new()
        .with_allow_http(true)
        .with_timeout_disabled()
        .with_pool_idle_timeout(IDLE_TIMEOUT)
        .with_user_agent(http::HeaderValue::from_static(USER_AGENT));
    for certificate in object_store::Certificate::from_pem_bundle(&ca_bundle(io, credentials)?)? {
        options = options.with_root_certificate(certificate);
    }
    Ok(options)
}

/// A client that follows no redirect, since only its caller knows which headers another host may see.
pub fn http_client(io: &Blocking, credentials: &Credentials) -> Result<reqwest::Client> {
    let unusable = |error: reqwest::Error| StoreError::Rejected(Cause::Other(describe(&error)));
    let certificates = reqwest::Certificate::from_pem_bundle(&ca_bundle(io, credentials)?).map_err(unusable)?;
    let mut builder = reqwest::Client::builder()
        .user_agent(USER_AGENT)
        .tls_certs_merge(certificates)
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none())
        .dns_resolver(ShufflingResolver)
        // HTTP/2 would put all requests on one connection, which is slower.
        .http1_only()
        // An object is read as it is stored, whichever features of reqwest another crate turns on.
        .no_gzip()
        .no_brotli()
        .no_zstd()
        .no_deflate();
    if !credentials.uses_environment() {
        builder = builder.no_proxy();
    }
    // This reads the system's certificates.
    io.run(|| builder.build()).map_err(unusable)
}

/// Spreads connections over all of a store's addresses.
struct ShufflingResolver;

impl Resolve for ShufflingResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            // RFC 6761 makes these names loopback, which glibc does not know. A bucket on a local store has one.
            if name.as_str().ends_with(".localhost") {
                let loopback = [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), (Ipv6Addr::LOCALHOST, 0).into()];
                return Ok(Box::new(loopback.into_iter()) as Addrs);
            }
            let lookup = tokio::net::lookup_host((name.as_str(), 0)).await;
            let mut addresses: Vec<SocketAddr> = lookup.map_err(UnknownName)?.collect();
            fastrand::shuffle(&mut addresses);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct UnknownName(std::io::Error);
