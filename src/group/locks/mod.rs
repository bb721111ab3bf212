//! File locks across a group.
//!
//! One member at a time is the *lock server*. It is elected when a lock is first wanted, and resigns when none has been
//! held for a while, so a group that takes no locks sends nothing. Every member is a *voter*, which *promises* its vote
//! to one node for a few seconds at a time. While enough promises last, the server has a *mandate*.
//!
//! A node has its locks on a *lease*, which it renews with the server. It is the nodes that keep the locks: a new server
//! starts empty, and they tell it theirs. No two nodes believe that they have conflicting locks, because:
//!
//! 1. A server gives leases only during its mandate, and two mandates never overlap.
//! 2. A node counts a lease from before it asked, and the server from when it answered. Once the lease has run out for
//!    the node, its locks are *lost*, whatever reply comes later.
//! 3. A new server grants nothing until it has heard from every node that may have locks, or their leases have run out.
//!    Some voter has also promised to the earlier server, and so knows when that is.
//!
//! Clocks are only used for spans of time, so they need not agree.
//!
//! | type | owns |
//! |---|---|
//! | `Voter` | this node's promise |
//! | `LockServer`, `Tenure` | elections and the mandate; the other nodes' locks while this one is the server |
//! | `LockClient`, `Grants` | the calls to the server; this node's locks and their lease |

mod client;
mod grants;
mod server;
mod tenure;
mod voter;

use std::sync::Arc;
use std::time::Duration;

pub use client::{Grant, LockClient, NoLockServer};
use grants::Grants;
use server::LockServer;
use voter::Voter;

use super::intents::Router;
use super::membership::Membership;
use crate::runtime::Tasks;
use crate::sync::Mutex;

/// These two are part of the protocol. A lease must outlast the loss of a server and the election of the next.
const LEASE: Duration = Duration::from_secs(20);
const MANDATE: Duration = Duration::from_secs(5);
/// Whoever waits for another node's span of time to end adds this, since clocks run at slightly different rates.
const MARGIN: Duration = Duration::from_millis(250);

pub struct Locks {
    pub client: Arc<LockClient>,
    pub(super) server: Arc<LockServer>,
    pub(super) voter: Arc<Voter>,
}

impl Locks {
    pub(super) fn new(membership: Arc<Membership>, router: Arc<Router>) -> Self {
        let grants = Arc::new(Mutex::new(Grants::default()));
        let voter = Arc::new(Voter::new(membership.clone(), grants.clone()));
        let server = Arc::new(LockServer::new(membership.clone(), voter.clone()));
        let client = Arc::new(LockClient::new(membership, router, voter.clone(), server.clone(), grants));
        Self { client, server, voter }
    }

    /// For when the node has met the members that are up. Until then, whoever needs this node as a server waits.
    pub(super) fn start(&self, tasks: &Tasks) {
        tasks.spawn(self.server.clone().run());
        tasks.spawn(self.client.clone().run());
    }
}
