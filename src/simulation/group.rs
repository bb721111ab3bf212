//! A cache group as far as write-back knows it: nodes that ask each other to send their earlier writes.
//! They tell each other nothing about names, so their mounts go by their TTLs.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::sleep;

use super::client::Client;
use super::machine::Machine;
use crate::group::wire::{Blocker, Invalidation, NodeId, Scope};
use crate::write::{Peers, Report};

const RETRY_DELAY: Duration = Duration::from_millis(200);

thread_local! {
    /// Those of earlier runs on this thread are gone.
    static MEMBERS: RefCell<Vec<Weak<Machine>>> = const { RefCell::new(Vec::new()) };
}

pub fn join(machine: &Rc<Machine>) {
    MEMBERS.with_borrow_mut(|members| {
        members.retain(|member| member.strong_count() > 0);
        members.push(Rc::downgrade(machine));
    });
}

fn members() -> Vec<Rc<Machine>> {
    MEMBERS.with_borrow(|members| members.iter().filter_map(Weak::upgrade).collect())
}

/// The other members, as one of them sees them.
pub struct Others {
    me: usize,
}

impl Others {
    pub fn of(me: usize) -> Self {
        Self { me }
    }
}

struct Flushed {
    /// Asking again with this keeps later writes out of the question.
    ticket: (u64, u64),
    blocker: Option<Blocker>,
}

/// Returns `None` if the peer's daemon is dead, or dies before it answers.
fn ask(peer: usize, scope: Scope, ticket: Option<(u64, u64)>) -> impl Future<Output = Option<Flushed>> + Send {
    let machine = members().into_iter().find(|machine| machine.node == peer);
    let flush = async move |client: Client| {
        let (ticket, blocker) = client.flush_for_peer(&scope, ticket).await;
        Flushed { ticket, blocker }
    };
    let asked = machine.map(|machine| machine.run(flush));
    async { asked?.await }
}

#[async_trait]
impl Peers for Others {
    async fn earlier_writes(&self, scope: &Scope, report: Report<'_>) {
        let peers: Vec<usize> = members().iter().map(|machine| machine.node).filter(|node| *node != self.me).collect();
        for peer in peers {
            let id = NodeId::from_u64(peer as u64);
            let mut ticket = None;
            loop {
                sleep(Duration::from_millis(fastrand::u64(1..5))).await;
                let blocker = match ask(peer, scope.clone(), ticket).await {
                    Some(flushed) => {
                        ticket = Some(flushed.ticket);
                        flushed.blocker
                    }
                    None => {
                        ticket = None;
                        Some(Blocker { what: format!("node {peer}"), stuck_reason: Some("it cannot be asked".into()) })
                    }
                };
                report(id, blocker.clone());
                match blocker {
                    None => break,
                    Some(Blocker { stuck_reason: Some(_), .. }) => sleep(RETRY_DELAY).await,
                    Some(_) => {}
                }
            }
        }
    }

    async fn announce(&self, _: String, _: Invalidation) {}
}
