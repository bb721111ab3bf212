//! Finding members through etcd. Each node keeps its address there under a lease, and watches the others'.
//! A key that goes is how the others notice a lost node. They prove themselves to each other, and go on while etcd is
//! down.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use serde::{Deserialize, Serialize};
use tokio::net::UdpSocket;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::etcd_client::{EtcdClient, EtcdError, EtcdLease, KeyValue, REQUEST_TIMEOUT, RangeResponse, Result};
use crate::group::membership::{MAX_MEMBERS, Membership};
use crate::group::settings::EtcdSettings;
use crate::group::warnings::{WarningKey, Warnings};
use crate::group::wire::{MemberStage, VERSION};
use crate::runtime::Pool;
use crate::sync::Mutex;

const LEASE_DURATION: Duration = Duration::from_secs(15);
const RENEW_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The value of a member's key.
#[derive(Serialize, Deserialize)]
struct RegisteredAddress {
    address: String,
    /// The version of the peer protocol. It is not read, because a hello finds a mismatch and can say so.
    #[serde(skip_deserializing)]
    version: u32,
}

/// The members' addresses by their keys in etcd.
#[derive(Default)]
struct AddressList(BTreeMap<String, String>);

impl AddressList {
    fn apply(&mut self, pair: &KeyValue) {
        self.0.remove(pair.encoded_key());
        if let Ok(RegisteredAddress { address, .. }) = serde_json::from_slice(&pair.value())
            && self.0.len() < MAX_MEMBERS
        {
            self.0.insert(pair.encoded_key().to_owned(), address);
        }
    }
}

/// The lease that this node's key is under, and the client that it was granted to.
struct EtcdRegistration {
    client: EtcdClient,
    lease: EtcdLease,
}

/// This node's key in etcd, and its copy of the others'. The copy stays as it is while etcd is down.
pub struct EtcdRegistry {
    settings: EtcdSettings,
    clients: Vec<EtcdClient>,
    /// The members' keys are this, a slash and their ids.
    folder: String,
    addresses: Mutex<AddressList>,
    registration: Mutex<Option<EtcdRegistration>>,
    first_attempt_ended: CancellationToken,
}

impl EtcdRegistry {
    pub fn new(settings: EtcdSettings, group_name: &str) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            clients: EtcdClient::for_each_url(&settings)?,
            settings,
            folder: format!("/tierfs/{group_name}/members"),
            addresses: Mutex::default(),
            registration: Mutex::default(),
            first_attempt_ended: CancellationToken::new(),
        }))
    }

    pub fn addresses(&self) -> Vec<String> {
        self.addresses.lock().0.values().cloned().collect()
    }

    /// Whether etcd has ever listed the members. The list then holds this node, at the least.
    pub fn has_answered(&self) -> bool {
        !self.addresses.lock().0.is_empty()
    }

    /// Returns once `run` has listed the members, or has tried every URL in vain.
    pub async fn first_attempt(&self) {
        self.first_attempt_ended.cancelled().await;
    }

    /// Keeps this node registered and the addresses current, until the node leaves the group.
    pub async fn run(self: Arc<Self>, membership: Arc<Membership>, warnings: Arc<Warnings>) {
        while membership.me().stage == MemberStage::Serving {
            let mut clients = self.clients.clone();
            clients.rotate_left(quickest(&self.clients).await);
            for client in clients {
                let url = client.url().clone();
                let Err(error) = self.stay_registered(client, &membership, &warnings).await;
                warnings.set(WarningKey::Etcd, format!("{url}: {error}; the members known so far stand"));
            }
            self.first_attempt_ended.cancel();
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Errors are ignored, because the lease soon runs out by itself.
    pub async fn deregister(&self) {
        let registration = self.registration.lock().take();
        if let Some(EtcdRegistration { mut client, lease }) = registration {
            // A token lasts five minutes, though renewing the lease goes on without one.
            let _ = self.log_in(&mut client).await;
            let _ = client.revoke_lease(&lease).await;
        }
    }

    async fn log_in(&self, client: &mut EtcdClient) -> Result<()> {
        match &self.settings.login {
            Some(login) => client.log_in(&login.user, &login.password).await,
            None => Ok(()),
        }
    }

    async fn stay_registered(
        &self,
        mut client: EtcdClient,
        membership: &Membership,
        warnings: &Warnings,
    ) -> Result<Infallible> {
        self.log_in(&mut client).await?;
        let lease = self.register(&client, membership).await?;
        let listing = client.list(&self.folder).await?;
        let mut addresses = AddressList::default();
        for pair in &listing.pairs {
            addresses.apply(pair);
        }
        *self.addresses.lock() = addresses;
        warnings.clear(&WarningKey::Etcd);
        self.first_attempt_ended.cancel();
        tokio::select! {
            failure = self.follow_changes(&client, &listing) => failure,
            failure = keep_renewing(&client, &lease) => failure,
        }
    }

    async fn register(&self, client: &EtcdClient, membership: &Membership) -> Result<EtcdLease> {
        let mut me = membership.me();
        if let Some(ip) = own_ip_towards(client.url()).await {
            me.fill_in_address(ip);
        }
        let lease = client.grant_lease(LEASE_DURATION).await?;
        let key = format!("{}/{}", self.folder, me.id);
        let value = serde_json::json!(RegisteredAddress { address: me.address, version: VERSION }).to_string();
        client.put(&key, &value, &lease).await?;
        *self.registration.lock() = Some(EtcdRegistration { client: client.clone(), lease: lease.clone() });
        Ok(lease)
    }

    async fn follow_changes(&self, client: &EtcdClient, listing: &RangeResponse) -> Result<Infallible> {
        let mut watch = client.watch(&self.folder, listing).await?;
        loop {
            for pair in watch.next_changes().await? {
                self.addresses.lock().apply(&pair);
            }
        }
    }
}

async fn keep_renewing(client: &EtcdClient, lease: &EtcdLease) -> Result<Infallible> {
    loop {
        tokio::time::sleep(RENEW_INTERVAL).await;
        client.renew_lease(lease).await?;
    }
}

/// The index of the client to try first. An etcd member that is down, or has lost its quorum, stalls a read rather
/// than refuse it, so trying them in order could take long.
async fn quickest(clients: &[EtcdClient]) -> usize {
    if clients.len() < 2 {
        return 0;
    }
    let mut probes = Vec::new();
    for (index, client) in clients.iter().enumerate() {
        probes.push(Box::pin(async move {
            client.probe().await?;
            Ok::<_, EtcdError>(index)
        }));
    }
    match tokio::time::timeout(REQUEST_TIMEOUT, select_ok(probes)).await {
        Ok(Ok((index, _))) => index,
        _ => 0,
    }
}

/// The address of the interface that leads to `url`. Connecting a UDP socket sends nothing.
async fn own_ip_towards(url: &Url) -> Option<IpAddr> {
    let targets = Pool::Background.run(|io| io.run(|| url.socket_addrs(|| None))).await.ok()?;
    let target = *targets.first()?;
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await.ok()?;
    socket.connect(target).await.ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_key_is_listed_while_its_value_names_an_address() {
        let put = |key, value| json!({ "key": key, "value": BASE64_STANDARD.encode(value) });
        let mut list = AddressList::default();
        for change in [
            put("kept", r#"{"address":"127.0.0.1:1","version":2}"#),
            put("deleted", r#"{"address":"127.0.0.1:2","version":1}"#),
            put("overwritten", r#"{"address":"127.0.0.1:3","version":1}"#),
            json!({ "key": "deleted" }),
            put("overwritten", "something else"),
        ] {
            list.apply(&serde_json::from_value(change).unwrap());
        }
        assert_eq!(list.0.into_values().collect::<Vec<_>>(), ["127.0.0.1:1"]);
    }
}
