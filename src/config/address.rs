//! Network addresses as users write them, with parts left out.

use std::net::{IpAddr, SocketAddr};

use super::{ConfigError, Result};

const MAX_HOST_NAME_BYTES: usize = 253;

/// Where to connect to. The host may be a name, which is looked up later.
pub struct HostAndPort {
    /// It is `host:port`.
    pub text: String,
    pub port: u16,
}

impl HostAndPort {
    pub fn parse(flag: &'static str, text: &str, default_port: u16) -> Result<Self> {
        if let Some(address) = ip_and_port(text, default_port) {
            return Ok(Self { text: address.to_string(), port: address.port() });
        }
        let invalid = || ConfigError::HostAndPort { flag, text: text.to_owned() };
        let (host, port) = match text.split_once(':') {
            Some((host, port)) => (host, port.parse().map_err(|_| invalid())?),
            None => (text, default_port),
        };
        if !is_plain_name(host, MAX_HOST_NAME_BYTES) {
            return Err(invalid());
        }
        Ok(Self { text: format!("{host}:{port}"), port })
    }
}

/// An IP address, a port, or both. What is left out comes from `default`.
pub fn listen_address(flag: &'static str, text: &str, default: SocketAddr) -> Result<SocketAddr> {
    let text = text.trim().replacen("localhost", "127.0.0.1", 1);
    if let Some(address) = ip_and_port(&text, default.port()) {
        return Ok(address);
    }
    match text.trim_start_matches(':').parse() {
        Ok(port) => Ok(SocketAddr::new(default.ip(), port)),
        Err(_) => Err(ConfigError::ListenAddress { flag, example: default, text }),
    }
}

fn ip_and_port(text: &str, default_port: u16) -> Option<SocketAddr> {
    match text.parse::<IpAddr>() {
        Ok(ip) => Some(SocketAddr::new(ip, default_port)),
        Err(_) => text.parse().ok(),
    }
}

/// Whether it has only letters, digits, `-`, `.` and `_`, and is neither empty nor too long.
pub fn is_plain_name(name: &str, max_bytes: usize) -> bool {
    (1..=max_bytes).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_gets_the_default_port_unless_it_has_one() {
        let parse = |text| HostAndPort::parse("--peers", text, 7420).map(|address| address.text);
        assert_eq!(parse("node-1").unwrap(), "node-1:7420");
        assert_eq!(parse("node-1:9").unwrap(), "node-1:9");
        assert_eq!(parse("::1").unwrap(), "[::1]:7420");
        assert!(["", "node:port", "http://node", "a b"].iter().all(|text| parse(text).is_err()));
    }

    #[test]
    fn a_listen_address_takes_what_it_lacks_from_the_default() {
        let default = SocketAddr::from(([0, 0, 0, 0], 7420));
        let parse = |text| listen_address("--listen", text, default).unwrap().to_string();
        assert_eq!([parse("9"), parse(":9")], ["0.0.0.0:9"; 2]);
        assert_eq!([parse("localhost"), parse("::1")], ["127.0.0.1:7420", "[::1]:7420"]);
    }
}
