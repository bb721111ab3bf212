//! The few requests that this crate makes of etcd.
//!
//! This speaks etcd's JSON gateway, because the gRPC client would make `protoc` a build requirement. The gateway
//! spells keys and values in base64, and leaves out every field that is empty, false or zero.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::StatusCode;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::causes::describe;
use crate::group::settings::EtcdSettings;
use crate::group::wire::MAX_MESSAGE_BYTES;
use crate::paths::printable;

pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// In the texts, "it" is etcd.
#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error("{}", describe(.0))]
    Http(reqwest::Error),
    #[error("{0}")]
    Url(url::ParseError),
    #[error("it does not answer")]
    Timeout,
    #[error("it has closed the connection")]
    Closed,
    #[error("its answer is too large")]
    TooLarge,
    #[error("{0}, and not from etcd 3.4 or later with enable-grpc-gateway on")]
    NotEtcd(StatusCode),
    /// This holds etcd's own message.
    #[error("{}", printable(.0))]
    Refused(String),
    #[error("{0}")]
    Status(StatusCode),
    #[error("it has ended the watch: {0:?}")]
    WatchEnded(String),
    #[error("the lease has run out")]
    LeaseExpired,
}

impl From<reqwest::Error> for EtcdError {
    fn from(error: reqwest::Error) -> Self {
        Self::Http(error.without_url())
    }
}

pub type Result<T> = std::result::Result<T, EtcdError>;

/// The gateway spells a 64-bit integer as a string, and takes either form. These are only ever handed back to it.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum Int64 {
    Text(String),
    Number(i64),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EtcdLease {
    #[serde(rename = "ID")]
    id: Int64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct KeyValue {
    key: String,
    value: String,
}

impl KeyValue {
    /// The key as the gateway spells it, which is enough to tell it from the others.
    pub fn encoded_key(&self) -> &str {
        &self.key
    }

    /// A deleted key has an empty value.
    pub fn value(&self) -> Vec<u8> {
        BASE64_STANDARD.decode(&self.value).unwrap_or_default()
    }
}

#[derive(Serialize)]
struct AuthenticateRequest<'a> {
    name: &'a str,
    password: &'a str,
}

#[derive(Deserialize)]
struct AuthenticateResponse {
    token: Option<String>,
}

#[derive(Serialize)]
struct GrantRequest {
    #[serde(rename = "TTL")]
    seconds: u64,
}

#[derive(Default, Deserialize)]
struct RenewResponse {
    #[serde(rename = "TTL")]
    seconds_left: Option<Int64>,
}

#[derive(Serialize)]
struct PutRequest {
    key: String,
    value: String,
    lease: Int64,
}

#[derive(Serialize)]
struct RangeRequest {
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    range_end: Option<String>,
    /// Only a watch takes this.
    #[serde(skip_serializing_if = "Option::is_none")]
    start_revision: Option<Int64>,
}

impl RangeRequest {
    /// Every key that starts with `folder` and a slash.
    fn below(folder: &str) -> Self {
        // '0' is the character after '/'.
        let range_end = Some(BASE64_STANDARD.encode(format!("{folder}0")));
        Self { key: BASE64_STANDARD.encode(format!("{folder}/")), range_end, start_revision: None }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RangeResponse {
    header: ResponseHeader,
    #[serde(rename = "kvs")]
    pub pairs: Vec<KeyValue>,
}

#[derive(Default, Deserialize)]
struct ResponseHeader {
    revision: Option<Int64>,
}

#[derive(Serialize)]
struct WatchRequest {
    create_request: RangeRequest,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WatchResponse {
    canceled: bool,
    cancel_reason: String,
    events: Vec<WatchEvent>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WatchEvent {
    kv: KeyValue,
}

/// The gateway wraps each message of a streaming method in this.
#[derive(Deserialize)]
struct Streamed<T> {
    #[serde(default)]
    result: T,
}

/// A plain method puts its error in `message`, and a streaming one in `error.message`.
#[derive(Deserialize)]
struct GatewayError {
    message: Option<String>,
    error: Option<ErrorDetail>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum ErrorDetail {
    Status { message: String },
    Other(IgnoredAny),
}

fn decode<T: DeserializeOwned>(status: StatusCode, line: &[u8]) -> Result<T> {
    let not_etcd = |_| EtcdError::NotEtcd(status);
    match serde_json::from_slice(line).map_err(not_etcd)? {
        GatewayError { message: Some(message), .. }
        | GatewayError { error: Some(ErrorDetail::Status { message }), .. } => Err(EtcdError::Refused(message)),
        _ if !status.is_success() => Err(EtcdError::Status(status)),
        _ => serde_json::from_slice(line).map_err(not_etcd),
    }
}

/// A response, which is one JSON value on each line.
struct ResponseLines {
    response: reqwest::Response,
    buffer: Vec<u8>,
}

impl ResponseLines {
    async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        let end = loop {
            if let Some(newline) = self.buffer.iter().position(|&byte| byte == b'\n') {
                break newline + 1;
            }
            match self.response.chunk().await? {
                Some(_) if self.buffer.len() > MAX_MESSAGE_BYTES => return Err(EtcdError::TooLarge),
                Some(chunk) => self.buffer.extend(chunk),
                None if self.buffer.is_empty() => return Err(EtcdError::Closed),
                None => break self.buffer.len(),
            }
        };
        let line: Vec<u8> = self.buffer.drain(..end).collect();
        decode(self.response.status(), &line)
    }
}

pub struct EtcdWatch(ResponseLines);

impl EtcdWatch {
    /// Waits, with no timeout, for the next keys that are put or deleted.
    pub async fn next_changes(&mut self) -> Result<Vec<KeyValue>> {
        let response = self.0.next::<Streamed<WatchResponse>>().await?.result;
        if response.canceled {
            return Err(EtcdError::WatchEnded(response.cancel_reason));
        }
        Ok(response.events.into_iter().map(|event| event.kv).collect())
    }
}

/// A client of one member of an etcd cluster.
#[derive(Clone)]
pub struct EtcdClient {
    http: reqwest::Client,
    url: Url,
    token: Option<String>,
}

impl EtcdClient {
    /// One client for each URL of the settings.
    pub fn for_each_url(settings: &EtcdSettings) -> Result<Vec<Self>> {
        let mut builder = reqwest::Client::builder().no_proxy().connect_timeout(REQUEST_TIMEOUT);
        if let Some(pem) = &settings.authority_pem {
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem.as_bytes())?);
        }
        if let Some(pem) = &settings.identity_pem {
            builder = builder.identity(reqwest::Identity::from_pem(pem.as_bytes())?);
        }
        let http = builder.build()?;
        Ok(settings.urls.iter().map(|url| Self { http: http.clone(), url: url.clone(), token: None }).collect())
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    pub async fn log_in(&mut self, name: &str, password: &str) -> Result<()> {
        self.token = None;
        let request = AuthenticateRequest { name, password };
        self.token = self.call::<AuthenticateResponse>("auth/authenticate", request).await?.token;
        Ok(())
    }

    /// Returns once this member has answered a read in any way, even with a refusal. It has no timeout.
    pub async fn probe(&self) -> Result<()> {
        let request = RangeRequest { key: BASE64_STANDARD.encode([0]), range_end: None, start_revision: None };
        self.send("kv/range", request).await?;
        Ok(())
    }

    pub async fn grant_lease(&self, duration: Duration) -> Result<EtcdLease> {
        self.call("lease/grant", GrantRequest { seconds: duration.as_secs() }).await
    }

    pub async fn renew_lease(&self, lease: &EtcdLease) -> Result<()> {
        let response: Streamed<RenewResponse> = self.call("lease/keepalive", lease).await?;
        match response.result.seconds_left {
            Some(_) => Ok(()),
            None => Err(EtcdError::LeaseExpired),
        }
    }

    pub async fn revoke_lease(&self, lease: &EtcdLease) -> Result<()> {
        self.call::<IgnoredAny>("lease/revoke", lease).await?;
        Ok(())
    }

    /// The key is deleted when the lease ends.
    pub async fn put(&self, key: &str, value: &str, lease: &EtcdLease) -> Result<()> {
        let key = BASE64_STANDARD.encode(key);
        let value = BASE64_STANDARD.encode(value);
        self.call::<IgnoredAny>("kv/put", PutRequest { key, value, lease: lease.id.clone() }).await?;
        Ok(())
    }

    pub async fn list(&self, folder: &str) -> Result<RangeResponse> {
        self.call("kv/range", RangeRequest::below(folder)).await
    }

    /// Watches from the revision of `listing`, so that no change falls between the two.
    pub async fn watch(&self, folder: &str, listing: &RangeResponse) -> Result<EtcdWatch> {
        let range = RangeRequest { start_revision: listing.header.revision.clone(), ..RangeRequest::below(folder) };
        Ok(EtcdWatch(self.send("watch", WatchRequest { create_request: range }).await?))
    }

    async fn call<T: DeserializeOwned>(&self, method: &str, body: impl Serialize) -> Result<T> {
        let exchange = async { self.send(method, body).await?.next().await };
        tokio::time::timeout(REQUEST_TIMEOUT, exchange).await.unwrap_or(Err(EtcdError::Timeout))
    }

    async fn send(&self, method: &str, body: impl Serialize) -> Result<ResponseLines> {
        let url = self.url.join(&format!("/v3/{method}")).map_err(EtcdError::Url)?;
        let mut request = self.http.post(url).json(&body);
        if let Some(token) = &self.token {
            request = request.header("authorization", token);
        }
        Ok(ResponseLines { response: request.send().await?, buffer: Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shape_of_error_is_told_from_a_response() {
        let error = |status, line: &str| {
            let status = StatusCode::from_u16(status).unwrap();
            decode::<EtcdLease>(status, line.as_bytes()).err().map(|error| error.to_string())
        };
        assert_eq!(error(200, r#"{"header":{},"ID":"7587","TTL":"15"}"#), None);
        assert_eq!(error(400, r#"{"error":"no user","message":"no user","code":3}"#).unwrap(), "no user");
        assert_eq!(error(200, r#"{"error":{"grpc_code":14,"message":"no leader"}}"#).unwrap(), "no leader");
        assert_eq!(error(503, r#"{"error":"busy"}"#).unwrap(), "503 Service Unavailable");
        assert!(error(404, "page not found").unwrap().starts_with("404 Not Found, and not from etcd"));
    }
}
