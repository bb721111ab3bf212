//! The socket for the other users of a mount with `--allow-other`, who cannot enter the cache folder.
//!
//! It is an abstract socket with a random name, so nobody can take the name first. Every process of the network
//! namespace can connect to it, so a connection begins with a key. Name and key are an extended attribute of the mount:
//! only those who can reach the mount learn them. Each daemon has its own.

use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;

use rustix::io::Errno;
use rustls::crypto::aws_lc_rs;
use serde::{Deserialize, Serialize};
use tokio::net::UnixListener;

use super::client::ControlError;
use super::message;
use super::peer::{self, PeerProcess};
use super::server::Exchange;
use crate::user::{SOCKET_ATTRIBUTE, User};

/// A daemon may end between giving its address and being called.
const CONNECTION_ATTEMPTS: usize = 3;

#[derive(Serialize, Deserialize)]
struct Address {
    name: String,
    #[serde(with = "hex")]
    key: [u8; 32],
}

impl Address {
    fn socket(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tierfs-{}", self.name))
    }
}

fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    aws_lc_rs::default_provider().secure_random.fill(&mut bytes).map_err(|_| io::Error::other("no randomness"))?;
    Ok(bytes)
}

pub struct UserListener {
    socket: UnixListener,
    address: Address,
}

impl UserListener {
    pub fn bind() -> io::Result<Self> {
        let address = Address { name: hex::encode(random::<16>()?), key: random()? };
        let socket = std::os::unix::net::UnixListener::bind_addr(&address.socket()?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket: UnixListener::from_std(socket)?, address })
    }

    /// The value of the mount's `SOCKET_ATTRIBUTE`.
    pub fn attribute(&self) -> io::Result<Vec<u8>> {
        Ok(message::encode(&self.address)?)
    }

    pub async fn accept(&self) -> io::Result<(User, Exchange)> {
        let (stream, _) = self.socket.accept().await?;
        Ok((peer::user_of(&stream)?, Exchange::expecting_key(stream, self.address.key)))
    }
}

/// Connects to the daemon of a mount that `owner` has made, and sends the key.
pub(super) fn connect(mountpoint: &Path, owner: u32) -> Result<UnixStream, ControlError> {
    for _ in 0..CONNECTION_ATTEMPTS {
        let address = read_address(mountpoint)?;
        let Ok(mut stream) = UnixStream::connect_addr(&address.socket()?) else { continue };
        if PeerProcess::of(&stream)?.uid() == owner {
            // If the daemon has hung up, its reply says why.
            let _ = stream.write_all(&address.key);
            return Ok(stream);
        }
    }
    Err(ControlError::OutOfReach)
}

fn read_address(mountpoint: &Path) -> Result<Address, ControlError> {
    let mut value = [0; 1024];
    match rustix::fs::getxattr(mountpoint, SOCKET_ATTRIBUTE, &mut value) {
        Ok(length) => Ok(message::decode(&value[..length])?),
        Err(Errno::NOTCONN | Errno::CONNABORTED) => Err(ControlError::Dead),
        Err(_) => Err(ControlError::NotAllowed),
    }
}
