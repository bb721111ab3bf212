//! Network namespaces on a bridge of their own, which leads nowhere else.

use std::path::PathBuf;
use std::process::Command;

use super::disks::run;
use super::{Cluster, Mount, S3, wait_until_all_are_up};

pub struct Network {
    name: String,
    hosts: usize,
}

fn ip(line: String) {
    run(Command::new("ip").args(line.split_whitespace()));
}

impl Network {
    pub fn new(hosts: usize) -> Self {
        let network = Self { name: format!("tierfs-test-{:x}", fastrand::u32(..)), hosts };
        let name = &network.name;
        ip(format!("netns add {name}"));
        ip(format!("-n {name} link add switch up type bridge"));
        for host in 0..hosts {
            ip(format!("netns add {name}-{host}"));
            ip(format!("-n {name} link add port{host} up master switch type veth peer name eth0 netns {name}-{host}"));
            ip(format!("-n {name}-{host} address add {}/24 dev eth0", network.ip(host)));
            ip(format!("-n {name}-{host} link set eth0 up"));
            ip(format!("-n {name}-{host} link set lo up"));
        }
        network
    }

    pub fn ip(&self, host: usize) -> String {
        format!("192.0.2.{}", host + 1)
    }

    pub fn namespace(&self, host: usize) -> PathBuf {
        format!("/run/netns/{}-{host}", self.name).into()
    }

    /// One node on each of the first hosts.
    pub fn start_group<const N: usize>(&self, s3: &S3, flags: &str) -> [Mount; N] {
        let nodes = std::array::from_fn(|host| {
            s3.appear_in(&self.namespace(host));
            let mut node =
                Cluster::new(s3, 1).node(0).variable("TIERFS_PEERS", self.ip(0)).variable("TIERFS_LISTEN", "");
            node.network = Some(self.namespace(host));
            node.flags(flags).started()
        });
        wait_until_all_are_up(&nodes);
        nodes
    }

    /// Its link stays up while it is cut off, so packets vanish with no error.
    pub fn connect(&self, host: usize, is_connected: bool) {
        ip(format!("-n {} link set port{host} {}", self.name, if is_connected { "master switch" } else { "nomaster" }));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for suffix in (0..self.hosts).map(|host| format!("-{host}")).chain([String::new()]) {
            let _ = Command::new("ip").args(["netns", "delete", &format!("{}{suffix}", self.name)]).output();
        }
    }
}
