//! The settings of a cache group.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::file::read_text;
use super::{ConfigError, MemoryPlan, Options, Result, check, span_or};
use crate::group::{DEFAULT_PORT, EtcdSettings, GroupSettings, MAX_REPLICAS, Secret};

/// Several heartbeats.
const LEAST_PEER_TIMEOUT: Duration = Duration::from_millis(300);

fn items(lists: &Option<Vec<String>>) -> impl Iterator<Item = &str> {
    lists
        .iter()
        .flatten()
        .flat_map(|list| list.split(|c: char| c == ',' || c.is_whitespace()))
        .filter(|it| !it.is_empty())
}

/// `host:port`, from a host with or without one.
fn with_port(flag: &str, text: &str, default_port: u16) -> Result<String> {
    if let Ok(address) = text.parse::<SocketAddr>().or(text.parse::<IpAddr>().map(|ip| (ip, default_port).into())) {
        return Ok(address.to_string());
    }
    let (host, port) =
        text.split_once(':').map_or((text, Some(default_port)), |(host, port)| (host, port.parse().ok()));
    let is_host =
        (1..=253).contains(&host.len()) && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let address = port.filter(|_| is_host).map(|port| format!("{host}:{port}"));
    address.ok_or_else(|| ConfigError(format!("{flag} takes HOST or HOST:PORT, not {text:?}")))
}

/// An IP address, a port, or both.
pub fn listen_address(flag: &str, text: &str, default: SocketAddr) -> Result<SocketAddr> {
    let text = &text.trim().replacen("localhost", "127.0.0.1", 1);
    let port_only = text.trim_start_matches(':').parse().map(|port| (default.ip(), port).into()).ok();
    let parsed = text.parse().ok().or(text.parse::<IpAddr>().map(|ip| (ip, default.port()).into()).ok()).or(port_only);
    parsed.ok_or_else(|| ConfigError(format!("{flag} takes an IP address and a port, as in {default}, not {text:?}")))
}

impl Options {
    pub(super) fn is_in_group(&self) -> bool {
        let names = [&self.group, &self.listen, &self.advertise];
        let is_told = names.iter().any(|it| it.is_some()) || self.consumer == Some(true) || self.replicas.is_some();
        is_told || self.group_secret_file.is_some() || self.peers.is_some() || self.etcd.is_some()
    }

    pub(super) fn group_settings(&self, memory: &MemoryPlan) -> Result<GroupSettings> {
        let advice =
            "a cache group needs --group-secret-file: run `tierfs secret FILE` once, and copy that file to every node";
        let path = self.group_secret_file.as_ref().ok_or_else(|| ConfigError(advice.into()))?;
        let secret = Secret::new(&read_text(path)?).map_err(|why| ConfigError(format!("{}: {why}", path.display())))?;
        let name = self.group.as_deref().unwrap_or("default").trim().to_owned();
        let is_name =
            (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        check(is_name, || format!("--group takes up to 64 letters, digits, '-', '.' and '_', not {name:?}"))?;
        let replicas = self.replicas.unwrap_or(1);
        check((1..=MAX_REPLICAS).contains(&replicas), || format!("--replicas must be from 1 to {MAX_REPLICAS}"))?;
        let timeout = self.peer_timeout.map_or(Duration::from_millis(750), |span| span.0);
        check((LEAST_PEER_TIMEOUT..=Duration::from_secs(60)).contains(&timeout), || {
            "--peer-timeout must be from 300ms to 1m".into()
        })?;
        let advertised_port = self
            .advertise
            .as_ref()
            .and_then(|it| with_port("", it.trim(), DEFAULT_PORT).ok()?.rsplit(':').next()?.parse().ok());
        let everywhere = SocketAddr::from(([0, 0, 0, 0], advertised_port.unwrap_or(DEFAULT_PORT)));
        let listen =
            self.listen.as_ref().map_or(Ok(everywhere), |text| listen_address("--listen", text, everywhere))?;
        Ok(GroupSettings {
            advertise: self
                .advertise
                .as_ref()
                .map(|text| with_port("--advertise", text.trim(), listen.port()))
                .transpose()?,
            peers: items(&self.peers).map(|text| with_port("--peers", text, DEFAULT_PORT)).collect::<Result<_>>()?,
            etcd: self.etcd_settings()?,
            is_consumer: self.consumer.unwrap_or(false),
            grace: span_or(self.peer_grace, 300),
            sending_memory_bytes: memory.peers,
            name,
            secret,
            listen,
            replicas,
            timeout,
        })
    }

    fn etcd_settings(&self) -> Result<Option<EtcdSettings>> {
        let url = |text: &str| {
            let is_plain = |url: &url::Url| {
                matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none()
            };
            let advice = "--etcd takes URLs such as http://host:2379; a user goes in --etcd-user";
            url::Url::parse(text).ok().filter(is_plain).ok_or_else(|| ConfigError(advice.into()))
        };
        let urls: Vec<_> = items(&self.etcd).map(url).collect::<Result<_>>()?;
        let read = |path: &Option<std::path::PathBuf>| path.as_deref().map(read_text).transpose();
        let password = read(&self.etcd_password_file)?.map(|text| text.trim().to_owned());
        check(self.etcd_user.is_some() == password.is_some(), || {
            "--etcd-user and --etcd-password-file go together".into()
        })?;
        let (key, authority_pem) = (read(&self.etcd_key_file)?.unwrap_or_default(), read(&self.etcd_ca_file)?);
        let identity_pem = read(&self.etcd_cert_file)?.map(|certificate| format!("{certificate}\n{key}"));
        Ok((!urls.is_empty()).then(|| EtcdSettings {
            urls,
            user: self.etcd_user.clone().zip(password),
            authority_pem,
            identity_pem,
        }))
    }
}
