//! How every HTTP client is set up: certificates, proxies, name resolution and connections.

mod tls;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use reqwest::dns::{Addrs, Name, Resolve, Resolving};

pub use tls::certificate_problem;

use super::credentials::Credentials;
use super::error::{Cause, Result, StoreError};
use crate::causes::describe;
use crate::runtime::Blocking;

const USER_AGENT: &str = concat!("tierfs/", env!("CARGO_PKG_VERSION"));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Less than the 20 s after which S3 closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// A metadata service is one hop away, and a machine that has none should not wait long to find that out.
const METADATA_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// The clients with which logins fetch tokens. Logins are rare, so these keep no connection open.
pub struct TokenClients {
    pub remote: reqwest::Client,
    /// For a service of this machine's own, which a proxy could not reach and whose tokens it must not see.
    pub metadata: reqwest::Client,
}

impl TokenClients {
    pub fn new(io: &Blocking, credentials: &Credentials) -> Result<Self> {
        let tls = tls::client_config(io, credentials)?;
        let for_tokens = || builder(tls.clone(), credentials).pool_max_idle_per_host(0);
        Ok(Self {
            remote: build(for_tokens())?,
            metadata: build(for_tokens().no_proxy().connect_timeout(METADATA_CONNECT_TIMEOUT))?,
        })
    }
}

/// A client that follows no redirect, since only its caller knows which headers another host may see.
pub fn http_client(io: &Blocking, credentials: &Credentials) -> Result<reqwest::Client> {
    build(builder(tls::client_config(io, credentials)?, credentials))
}

fn builder(tls: rustls::ClientConfig, credentials: &Credentials) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .user_agent(USER_AGENT)
        .tls_backend_preconfigured(tls)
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
    if credentials.uses_environment() { builder } else { builder.no_proxy() }
}

fn build(builder: reqwest::ClientBuilder) -> Result<reqwest::Client> {
    builder.build().map_err(|error| StoreError::Rejected(Cause::Other(describe(&error))))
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
            let mut addresses: Vec<SocketAddr> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            fastrand::shuffle(&mut addresses);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
