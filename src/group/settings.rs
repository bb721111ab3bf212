//! What the flags say about the group.

use std::net::SocketAddr;
use std::time::Duration;

use url::Url;

use super::Secret;

pub const DEFAULT_PORT: u16 = 7420;
pub const MAX_REPLICAS: usize = 8;

pub struct GroupSettings {
    pub name: String,
    pub secret: Secret,
    pub listen: SocketAddr,
    pub advertise: Option<String>,
    /// Each is a host and a port. A host may stand for many addresses.
    pub peers: Vec<String>,
    pub etcd: Option<EtcdSettings>,
    pub replicas: usize,
    /// A consumer reads from the group, and owns no stripes.
    pub is_consumer: bool,
    /// How long a peer may be silent before it counts as unreachable.
    pub timeout: Duration,
    /// How long an unreachable member keeps its stripes.
    pub grace: Duration,
    /// The memory for blocks that are on their way to peers.
    pub sending_memory_bytes: u64,
}

#[derive(Clone)]
pub struct EtcdSettings {
    pub urls: Vec<Url>,
    pub login: Option<EtcdLogin>,
    pub authority_pem: Option<String>,
    /// A certificate and its key.
    pub identity_pem: Option<String>,
}

#[derive(Clone)]
pub struct EtcdLogin {
    pub user: String,
    pub password: String,
}
