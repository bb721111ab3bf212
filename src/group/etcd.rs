//! Finding members through etcd. Each node keeps its address under a lease and watches the others'.
//! etcd only introduces nodes; they prove themselves to each other, and go on while it is down.
//!
//! This speaks etcd's JSON gateway, because the gRPC client would make `protoc` a build requirement.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::select_ok;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;
use url::Url;

use super::Group;
use super::roster::{MAX_MEMBERS, locate};
use super::wire::{MAX_MESSAGE_BYTES, Stage, VERSION};
use crate::runtime::legacy_blocking;
use crate::store::describe;

const LEASE_SECONDS: u64 = 15;
const RENEW_EVERY: Duration = Duration::from_secs(LEASE_SECONDS / 5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(1);

type Result<T> = std::result::Result<T, String>;

pub struct EtcdSettings {
    pub urls: Vec<Url>,
    /// A name and a password.
    pub user: Option<(String, String)>,
    pub authority_pem: Option<String>,
    /// A certificate and its key.
    pub identity_pem: Option<String>,
}

pub struct Etcd {
    http: reqwest::Client,
    prefix: String,
    /// By key.
    addresses: Mutex<BTreeMap<String, String>>,
    lease: Mutex<Option<(Session, Value)>>,
    pub first_attempt: CancellationToken,
}

#[derive(Clone)]
struct Session {
    http: reqwest::Client,
    url: Url,
    token: Option<String>,
}

impl Session {
    async fn send(&self, method: &str, body: Value) -> Result<Lines> {
        let request = self.http.post(self.url.join(&format!("/v3/{method}")).map_err(|error| error.to_string())?);
        let request = self.token.iter().fold(request.json(&body), |it, token| it.header("authorization", token));
        Ok(Lines {
            response: request.send().await.map_err(|error| describe(&error.without_url()))?,
            buffer: Vec::new(),
        })
    }

    async fn log_in(&mut self, settings: &EtcdSettings) -> Result<()> {
        if let Some((name, password)) = &settings.user {
            self.token = None;
            let answer = self.call("auth/authenticate", json!({ "name": name, "password": password })).await?;
            self.token = answer["token"].as_str().map(str::to_owned);
        }
        Ok(())
    }

    async fn call(&self, method: &str, body: Value) -> Result<Value> {
        let answer = tokio::time::timeout(REQUEST_TIMEOUT, async { self.send(method, body).await?.next().await }).await;
        answer.unwrap_or_else(|_| Err("it does not answer".into()))
    }
}

/// An answer, which for a watch is one JSON value a line.
struct Lines {
    response: reqwest::Response,
    buffer: Vec<u8>,
}

impl Lines {
    async fn next(&mut self) -> Result<Value> {
        let end = loop {
            if let Some(at) = self.buffer.iter().position(|&byte| byte == b'\n') {
                break at + 1;
            }
            match self.response.chunk().await.map_err(|error| describe(&error.without_url()))? {
                Some(_) if self.buffer.len() > MAX_MESSAGE_BYTES => return Err("its answer is too large".into()),
                Some(chunk) => self.buffer.extend(chunk),
                None if self.buffer.is_empty() => return Err("it has closed the connection".into()),
                None => break self.buffer.len(),
            }
        };
        let line: Vec<u8> = self.buffer.drain(..end).collect();
        let status = self.response.status();
        let value: Value = serde_json::from_slice(&line)
            .map_err(|_| format!("{status}, and not from etcd 3.4 or later with enable-grpc-gateway on"))?;
        match value["message"].as_str().or(value["error"]["message"].as_str()) {
            Some(complaint) => Err(crate::paths::printable(complaint)),
            None if status.is_success() => Ok(value),
            None => Err(status.to_string()),
        }
    }
}

impl Etcd {
    pub fn new(settings: &EtcdSettings, group: &str) -> Result<Self> {
        let build = || {
            let mut client = reqwest::Client::builder().no_proxy().connect_timeout(REQUEST_TIMEOUT);
            if let Some(pem) = &settings.authority_pem {
                client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(pem.as_bytes())?);
            }
            if let Some(pem) = &settings.identity_pem {
                client = client.identity(reqwest::Identity::from_pem(pem.as_bytes())?);
            }
            client.build()
        };
        let (addresses, lease, first_attempt) = Default::default();
        let (http, prefix) = (build().map_err(|error| describe(&error))?, format!("/tierfs/{group}/members"));
        Ok(Self { http, prefix, addresses, lease, first_attempt })
    }

    pub fn addresses(&self) -> Vec<String> {
        self.addresses.lock().values().cloned().collect()
    }

    /// Whether `addresses` has ever been etcd's word. It then holds this node, at the least.
    pub fn has_answered(&self) -> bool {
        !self.addresses.lock().is_empty()
    }

    /// Takes in one key and value. A deleted key has no value.
    fn note(&self, pair: &Value) {
        let key = pair["key"].as_str().unwrap_or_default().to_owned();
        let value = pair["value"].as_str().and_then(|text| BASE64_STANDARD.decode(text).ok()).unwrap_or_default();
        let value: Value = serde_json::from_slice(&value).unwrap_or_default();
        let mut addresses = self.addresses.lock();
        match value["address"].as_str().filter(|_| addresses.len() < MAX_MEMBERS) {
            Some(address) => addresses.insert(key, address.to_owned()),
            None => addresses.remove(&key),
        };
    }
}

/// A member that is down, or has lost its quorum, stalls a read rather than refuse it.
async fn quickest(sessions: impl ExactSizeIterator<Item = Session>) -> usize {
    if sessions.len() < 2 {
        return 0;
    }
    let read = |(index, session): (usize, Session)| {
        Box::pin(async move { session.send("kv/range", json!({ "key": "AA==" })).await.map(|_| index) })
    };
    match tokio::time::timeout(REQUEST_TIMEOUT, select_ok(sessions.enumerate().map(read))).await {
        Ok(Ok((index, _))) => index,
        _ => 0,
    }
}

/// The address of the interface that leads to `url`. Connecting a UDP socket sends nothing.
async fn own_ip_towards(url: &Url) -> Option<std::net::IpAddr> {
    let target = *legacy_blocking(|| url.socket_addrs(|| None)).ok()?.first()?;
    let socket = tokio::net::UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await.ok()?;
    socket.connect(target).await.and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

impl Group {
    pub(super) async fn follow_etcd(self: Arc<Self>) {
        let (Some(etcd), Some(settings)) = (&self.etcd, &self.settings.etcd) else { return };
        while self.me().stage == Stage::Serving {
            let session_with = |url: &Url| Session { http: etcd.http.clone(), url: url.clone(), token: None };
            let first = quickest(settings.urls.iter().map(session_with)).await;
            for url in settings.urls.iter().cycle().skip(first).take(settings.urls.len()) {
                let Err(trouble) = self.stay_registered(etcd, settings, session_with(url)).await;
                self.warn("etcd", Some(format!("{url}: {trouble}; the members known so far stand")));
            }
            etcd.first_attempt.cancel();
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn stay_registered(&self, etcd: &Etcd, settings: &EtcdSettings, mut session: Session) -> Result<Infallible> {
        session.log_in(settings).await?;
        let (mut me, encode) = (self.me(), |text: String| BASE64_STANDARD.encode(text));
        locate(&mut me.address, own_ip_towards(&session.url).await);
        let lease = session.call("lease/grant", json!({ "TTL": LEASE_SECONDS })).await?["ID"].take();
        let (key, value) = (format!("{}/{}", etcd.prefix, me.id), json!({ "version": VERSION, "address": me.address }));
        session
            .call("kv/put", json!({ "key": encode(key), "value": encode(value.to_string()), "lease": lease }))
            .await?;
        *etcd.lease.lock() = Some((session.clone(), lease.clone()));

        // '0' is the character after '/'.
        let mut range =
            json!({ "key": encode(format!("{}/", etcd.prefix)), "range_end": encode(format!("{}0", etcd.prefix)) });
        let listed = session.call("kv/range", range.clone()).await?;
        etcd.addresses.lock().clear();
        listed["kvs"].as_array().into_iter().flatten().for_each(|pair| etcd.note(pair));
        self.warn("etcd", None);
        etcd.first_attempt.cancel();

        range["start_revision"] = listed["header"]["revision"].clone();
        let watching = async {
            let mut changes = session.send("watch", json!({ "create_request": range })).await?;
            loop {
                let change = changes.next().await?["result"].take();
                if change["canceled"] == true {
                    return Err(format!("it has ended the watch: {}", change["cancel_reason"]));
                }
                change["events"].as_array().into_iter().flatten().for_each(|event| etcd.note(&event["kv"]));
            }
        };
        let renewing = async {
            loop {
                tokio::time::sleep(RENEW_EVERY).await;
                // The gateway leaves out a TTL of zero.
                if session.call("lease/keepalive", json!({ "ID": lease })).await?["result"]["TTL"].is_null() {
                    return Err("the lease has run out".to_owned());
                }
            }
        };
        tokio::select! { ended = watching => ended, ended = renewing => ended }
    }

    pub(super) async fn leave_etcd(&self) {
        let held = self.etcd.as_ref().and_then(|etcd| etcd.lease.lock().take());
        if let Some(((mut session, lease), settings)) = held.zip(self.settings.etcd.as_ref()) {
            // A token lasts five minutes, though renewing the lease goes on without one.
            let _ = session.log_in(settings).await;
            let _ = session.call("lease/revoke", json!({ "ID": lease })).await;
        }
    }
}
