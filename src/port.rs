//! A TCP port that a daemon listens on. It is closed between two daemons of a mount, so another program may take it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::TcpListener;

const BIND_RETRY_DELAY: Duration = Duration::from_secs(1);

/// What to do about a port that cannot be had, for whatever reason.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum IfTaken {
    #[default]
    Fail,
    /// For a daemon whose failure would end a mount that is in use.
    Wait,
}

pub struct Port {
    /// If port 0 was asked for, this has the one that the kernel has chosen.
    pub address: SocketAddr,
    listener: io::Result<TcpListener>,
}

impl Port {
    pub async fn bind(address: SocketAddr, if_taken: IfTaken) -> io::Result<Self> {
        match TcpListener::bind(address).await {
            Ok(listener) => Ok(Self { address: listener.local_addr()?, listener: Ok(listener) }),
            Err(error) if if_taken == IfTaken::Wait => Ok(Self { address, listener: Err(error) }),
            Err(error) => Err(error),
        }
    }

    /// Returns once the port is this daemon's. `flag` is the setting that names it.
    pub async fn listener(self, flag: &str) -> TcpListener {
        let error = match self.listener {
            Ok(listener) => return listener,
            Err(error) => error,
        };
        tracing::warn!(%error, "cannot serve {flag} on {} until it is free", self.address);
        loop {
            tokio::time::sleep(BIND_RETRY_DELAY).await;
            if let Ok(listener) = TcpListener::bind(self.address).await {
                return listener;
            }
        }
    }
}
