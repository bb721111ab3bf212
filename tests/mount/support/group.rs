//! Several daemons in one cache group, and a real etcd.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::{Mount, Ran, S3, eventually};

pub const SECRET: &str = "a test secret of more than 32 characters";

/// All of 127/8 is loopback, so each listener gets an address that no other test has.
pub fn free_address() -> String {
    format!("127.{}.{}.{}:7420", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

/// How the nodes of a group find each other.
#[derive(Clone, Copy, PartialEq)]
pub enum Discovery {
    Peers,
    Etcd,
}

pub struct Cluster<'a> {
    pub s3: &'a S3,
    pub addresses: Vec<String>,
    pub etcd: Option<Etcd>,
}

impl<'a> Cluster<'a> {
    pub fn new(s3: &'a S3, nodes: usize) -> Self {
        Self::found_by(Discovery::Peers, s3, nodes)
    }

    /// Its etcd, if it has one, ends when it is dropped.
    pub fn found_by(discovery: Discovery, s3: &'a S3, nodes: usize) -> Self {
        let etcd = (discovery == Discovery::Etcd).then(|| Etcd::new(&free_address().replace(":7420", ""), None, ""));
        Self { s3, addresses: (0..nodes).map(|_| free_address()).collect(), etcd }
    }

    /// Not started yet. On a busy test machine, a peer that is only slow must not count as down.
    pub fn node(&self, index: usize) -> Mount {
        let mount =
            Mount::of(self.s3).variable("TIERFS_GROUP_SECRET_FILE", "secret").variable("TIERFS_PEER_TIMEOUT", "20s");
        std::fs::write(mount.file("secret"), SECRET).unwrap();
        let mount = mount.variable("TIERFS_LISTEN", &self.addresses[index]).variable("TIERFS_CACHE_SIZE", "1GiB");
        match &self.etcd {
            Some(etcd) => mount.variable("TIERFS_ETCD", &etcd.url),
            None => mount.variable("TIERFS_PEERS", self.addresses.join(",")),
        }
    }

    pub fn start<const N: usize>(&self, flags: &str) -> [Mount; N] {
        let nodes = std::array::from_fn(|index| self.node(index).flags(flags).started());
        wait_until_all_are_up(&nodes);
        nodes
    }
}

pub fn wait_until_all_are_up<'a>(nodes: impl IntoIterator<Item = &'a Mount> + Clone) {
    for node in nodes.clone() {
        eventually("every node sees every other", || {
            let group = &node.glance()["group"];
            group["members"] == nodes.clone().into_iter().count() && group["unreachable"] == 0
        });
    }
}

/// What `asked` says of the member at `address`.
pub fn health_of(asked: &Mount, address: &str) -> Value {
    let status = asked.run("status mnt --group --json").succeeds().json();
    status["nodes"].as_array().unwrap().iter().find(|node| node["address"] == address).cloned().unwrap_or_default()
}

pub struct Etcd {
    pub url: String,
    prefix: Vec<String>,
    flags: Vec<String>,
    server: Option<Child>,
    data: tempfile::TempDir,
}

impl Etcd {
    /// `flags` that name a certificate make it speak TLS.
    pub fn new(ip: &str, network: Option<&Path>, flags: &str) -> Self {
        let (url, peer_url) =
            (format!("http{}://{ip}:2379", if flags.contains("cert") { "s" } else { "" }), format!("http://{ip}:2380"));
        let flags = format!(
            "{flags} --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls {peer_url} --initial-advertise-peer-urls {peer_url} --initial-cluster default={peer_url}"
        );
        let (prefix, flags) = (
            network.iter().map(|path| format!("--net={}", path.display())).collect(),
            flags.split_whitespace().map(str::to_owned).collect(),
        );
        let mut etcd = Self { url, prefix, flags, server: None, data: tempfile::tempdir().unwrap() };
        etcd.start();
        etcd
    }

    pub fn start(&mut self) {
        let log = self.data.path().join("log");
        let mut command = Command::new("nsenter");
        command.args(&self.prefix).arg("etcd").args(&self.flags).arg("--data-dir").arg(self.data.path().join("data"));
        let server = self
            .server
            .insert(command.stdout(Stdio::null()).stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap());
        eventually("etcd serves", || {
            let log = std::fs::read_to_string(&log).unwrap();
            assert!(server.try_wait().unwrap().is_none(), "etcd (from the package etcd-server) ended: {log}");
            log.contains("ready to serve client requests")
        });
    }

    pub fn stop(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = (server.kill(), server.wait());
        }
    }

    pub fn control(&self, line: &str) -> Ran {
        let mut command = Command::new("nsenter");
        command.args(&self.prefix).args(["etcdctl", "--endpoints", &self.url]).args(line.split_whitespace());
        Ran::of(command.env("ETCDCTL_API", "3"), b"").succeeds()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.stop();
    }
}
