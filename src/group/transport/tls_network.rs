//! The real network: TCP, with TLS that the group's secret keys.

use std::sync::Arc;

use tokio_rustls::TlsAcceptor;

use super::connection::HTTP2;
use super::link::{Dialer, TlsLink};
use super::server::PeerServer;
use super::{Link, Network, Responder};
use crate::group::settings::GroupSettings;
use crate::group::wire::NodeId;
use crate::port::Port;
use crate::runtime::Tasks;
use crate::sync::Mutex;

pub struct TlsNetwork {
    dialer: Arc<Dialer>,
    acceptor: TlsAcceptor,
    /// This is `None` once it is being served.
    port: Mutex<Option<Port>>,
}

impl TlsNetwork {
    /// Its connections end with `tasks`.
    pub fn new(settings: &GroupSettings, own_id: NodeId, port: Port, tasks: Tasks) -> Result<Self, rustls::Error> {
        let tls = settings.secret.tls(&[HTTP2.to_vec()])?;
        let group_name = settings.name.clone();
        let dialer = Dialer { tls: tls.connector, group_name, own_id, timeout: settings.timeout, tasks };
        Ok(Self { dialer: Arc::new(dialer), acceptor: tls.acceptor, port: Mutex::new(Some(port)) })
    }
}

impl Network for TlsNetwork {
    fn link(&self, address: &str, callee: Option<NodeId>) -> Box<dyn Link> {
        Box::new(TlsLink::new(self.dialer.clone(), address.to_owned(), callee))
    }

    fn serve(&self, responder: Arc<Responder>) {
        let Some(port) = self.port.lock().take() else { return };
        let Dialer { group_name, tasks, .. } = &*self.dialer;
        let server = PeerServer::new(group_name.clone(), self.acceptor.clone(), responder, tasks.clone());
        tasks.spawn(async move { server.run(port.listener("--listen").await).await });
    }
}
