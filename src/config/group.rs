//! The settings under "Cache group".

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use serde::Deserialize;
use url::Url;

use super::address::{HostAndPort, is_plain_name, listen_address};
use super::file::ConfigFile;
use super::paths::Paths;
use super::syntax::{BooleanFlag, first_set, one_or_many, text_or_number};
use super::values::Span;
use super::{ConfigError, MemoryPlan, Result};
use crate::group::{DEFAULT_PORT, EtcdLogin, EtcdSettings, GroupSettings, MAX_REPLICAS, Secret};

const HEADING: &str = "Cache group";
const MAX_NAME_BYTES: usize = 64;
const DEFAULT_PEER_TIMEOUT: Duration = Duration::from_millis(750);
/// Even the shortest spans several keep-alives.
const PEER_TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(300)..=Duration::from_secs(60);
const DEFAULT_PEER_GRACE: Duration = Duration::from_secs(300);

#[derive(Clone, Default, PartialEq, Args, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct GroupOptions {
    /// Join a cache group, a set of nodes that pool their cache disks, with the secret in this
    /// file. Make it with `tierfs secret FILE`, and copy it to every node. By default a mount is
    /// in no group.
    #[arg(long, value_name = "FILE", help_heading = HEADING, verbatim_doc_comment)]
    group_secret_file: Option<PathBuf>,

    /// Find the group through these nodes, each given as HOST or HOST:PORT. A DNS name may stand
    /// for several, and one running node is enough to find the rest. The default port is 7420.
    #[arg(long, value_name = "ADDR,...", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    peers: Option<Vec<String>>,

    /// Find the other nodes through the etcd at these URLs, such as http://etcd:2379, instead of
    /// --peers or in addition to it. By default no etcd is used.
    #[arg(long, value_name = "URL,...", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "one_or_many")]
    etcd: Option<Vec<String>>,

    /// Give the group this name, which separates groups that share a secret or an etcd.
    /// The default name is `default`.
    #[arg(long, value_name = "NAME", help_heading = HEADING, verbatim_doc_comment)]
    group: Option<String>,

    /// Accept connections from other nodes at this IP address, port, or both. The default is
    /// 0.0.0.0:7420, or the port of --advertise if that has one.
    #[arg(long, value_name = "ADDR", help_heading = HEADING, verbatim_doc_comment)]
    #[serde(deserialize_with = "text_or_number")]
    listen: Option<String>,

    /// Tell other nodes to connect to this HOST or HOST:PORT, such as one on a storage network.
    /// The default is the address at which they see this node.
    #[arg(long, value_name = "ADDR", help_heading = HEADING, verbatim_doc_comment)]
    advertise: Option<String>,

    /// Have this many nodes, up to 8, own each stripe, which is a piece of a file that the group
    /// caches as a unit. It must be the same on every node. The default is 1.
    #[arg(long, value_name = "N", help_heading = HEADING, verbatim_doc_comment)]
    replicas: Option<usize>,

    /// Read from the group, but own no stripes for other nodes. This is off by default.
    #[arg(long, boolean(), help_heading = HEADING, verbatim_doc_comment)]
    consumer: Option<bool>,

    /// Send a read elsewhere once a node has been silent for this long, from 300ms to 1m.
    /// The default is 750ms.
    #[arg(long, value_name = "DURATION", help_heading = HEADING, verbatim_doc_comment)]
    peer_timeout: Option<Span>,

    /// Wait this long for an absent node before giving up on its stripes and writes, such as 30s or 1h.
    /// The default is 5m, which is five minutes.
    #[arg(long, value_name = "DURATION", help_heading = HEADING, verbatim_doc_comment)]
    peer_grace: Option<Span>,

    /// Log in to etcd as this user, with --etcd-password-file. By default there is no login.
    #[arg(long, value_name = "NAME", help_heading = HEADING, verbatim_doc_comment)]
    etcd_user: Option<String>,

    /// Read the password of --etcd-user from this file. There is no default.
    #[arg(long, value_name = "FILE", help_heading = HEADING, verbatim_doc_comment)]
    etcd_password_file: Option<PathBuf>,

    /// Trust the authority in this PEM file to have signed etcd's certificate. By default the
    /// system's authorities are trusted.
    #[arg(long, value_name = "FILE", help_heading = HEADING, verbatim_doc_comment)]
    etcd_ca_file: Option<PathBuf>,

    /// Show etcd the client certificate in this PEM file. By default none is shown.
    #[arg(long, value_name = "FILE", help_heading = HEADING, verbatim_doc_comment)]
    etcd_cert_file: Option<PathBuf>,

    /// Read the client certificate's key from this PEM file. By default it is read from the
    /// file of --etcd-cert-file.
    #[arg(long, value_name = "FILE", help_heading = HEADING, verbatim_doc_comment)]
    etcd_key_file: Option<PathBuf>,
}

impl GroupOptions {
    pub fn or(self, other: Self) -> Self {
        first_set!(self, other, {
            group_secret_file, peers, etcd, group, listen, advertise, replicas, consumer, peer_timeout, peer_grace,
            etcd_user, etcd_password_file, etcd_ca_file, etcd_cert_file, etcd_key_file,
        })
    }

    pub fn anchor_paths(&mut self, file: &ConfigFile) {
        file.anchor(&mut self.group_secret_file);
        file.anchor(&mut self.etcd_password_file);
        file.anchor(&mut self.etcd_ca_file);
        file.anchor(&mut self.etcd_cert_file);
        file.anchor(&mut self.etcd_key_file);
    }

    /// Whether a setting is given that makes sense only in a group. A missing secret is then an error, where it would
    /// otherwise leave the node on its own with no warning.
    pub fn asks_for_group(&self) -> bool {
        self.group_secret_file.is_some()
            || self.peers.is_some()
            || self.etcd.is_some()
            || self.group.is_some()
            || self.listen.is_some()
            || self.advertise.is_some()
            || self.replicas.is_some()
            || self.consumer == Some(true)
    }

    pub fn settings(&self, paths: &Paths, memory: &MemoryPlan) -> Result<GroupSettings> {
        let secret = self.secret(paths)?;
        let name = self.group.as_deref().unwrap_or("default").trim().to_owned();
        if !is_plain_name(&name, MAX_NAME_BYTES) {
            return Err(ConfigError::GroupName(name));
        }
        let replicas = self.replicas.unwrap_or(1);
        if !(1..=MAX_REPLICAS).contains(&replicas) {
            return Err(ConfigError::ReplicasOutOfRange);
        }
        let timeout = Span::or_default(self.peer_timeout, DEFAULT_PEER_TIMEOUT);
        if !PEER_TIMEOUTS.contains(&timeout) {
            return Err(ConfigError::PeerTimeoutOutOfRange);
        }
        let listen = self.listen_address()?;
        Ok(GroupSettings {
            advertise: self.advertised_address(listen.port())?.map(|address| address.text),
            peers: self.peer_addresses()?,
            etcd: self.etcd_settings(paths)?,
            is_consumer: self.consumer.unwrap_or(false),
            grace: Span::or_default(self.peer_grace, DEFAULT_PEER_GRACE),
            sending_memory_bytes: memory.peers,
            name,
            secret,
            listen,
            replicas,
            timeout,
        })
    }

    fn secret(&self, paths: &Paths) -> Result<Secret> {
        let path = self.group_secret_file.as_ref().ok_or(ConfigError::NoGroupSecret)?;
        Secret::new(&paths.read_text(path)?)
            .map_err(|reason| ConfigError::UnusableSecret { path: path.clone(), reason: reason.into() })
    }

    fn advertised_address(&self, default_port: u16) -> Result<Option<HostAndPort>> {
        let Some(text) = &self.advertise else { return Ok(None) };
        HostAndPort::parse("--advertise", text.trim(), default_port).map(Some)
    }

    /// Each of `--listen` and `--advertise` takes its default port from the other.
    fn listen_address(&self) -> Result<SocketAddr> {
        let port = self.advertised_address(DEFAULT_PORT)?.map_or(DEFAULT_PORT, |address| address.port);
        let default = SocketAddr::from(([0, 0, 0, 0], port));
        match &self.listen {
            Some(text) => listen_address("--listen", text, default),
            None => Ok(default),
        }
    }

    fn peer_addresses(&self) -> Result<Vec<String>> {
        items(&self.peers).map(|text| Ok(HostAndPort::parse("--peers", text, DEFAULT_PORT)?.text)).collect()
    }

    fn etcd_settings(&self, paths: &Paths) -> Result<Option<EtcdSettings>> {
        let urls: Vec<Url> = items(&self.etcd).map(etcd_url).collect::<Result<_>>()?;
        let read = |path: &Option<PathBuf>| path.as_deref().map(|path| paths.read_text(path)).transpose();
        let login = match (&self.etcd_user, read(&self.etcd_password_file)?) {
            (Some(user), Some(password)) => {
                Some(EtcdLogin { user: user.clone(), password: password.trim().to_owned() })
            }
            (None, None) => None,
            _ => return Err(ConfigError::IncompleteEtcdLogin),
        };
        let key = read(&self.etcd_key_file)?.unwrap_or_default();
        let authority_pem = read(&self.etcd_ca_file)?;
        let identity_pem = read(&self.etcd_cert_file)?.map(|certificate| format!("{certificate}\n{key}"));
        if urls.is_empty() {
            return Ok(None);
        }
        Ok(Some(EtcdSettings { urls, login, authority_pem, identity_pem }))
    }
}

/// The items of a flag that may be repeated, and that also takes a list with commas or spaces.
fn items(lists: &Option<Vec<String>>) -> impl Iterator<Item = &str> {
    let is_separator = |c: char| c == ',' || c.is_whitespace();
    lists.iter().flatten().flat_map(move |list| list.split(is_separator)).filter(|item| !item.is_empty())
}

fn etcd_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).map_err(|_| ConfigError::EtcdUrl)?;
    let has_login = !url.username().is_empty() || url.password().is_some();
    if has_login || !matches!(url.scheme(), "http" | "https") {
        return Err(ConfigError::EtcdUrl);
    }
    Ok(url)
}
