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

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);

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

/// `None` if the peer's daemon is dead, or dies before it answers.
fn ask(peer: usize, scope: Scope, moment: Option<u64>) -> impl Future<Output = Option<(u64, Option<Blocker>)>> + Send {
    let machine = members().into_iter().find(|machine| machine.node == peer);
    let asked =
        machine.map(|it| it.run(async move |client: Client| client.writer.flush_for_peer(&scope, moment).await));
    async { asked?.await }
}

#[async_trait]
impl Peers for Others {
    async fn earlier_writes(&self, scope: &Scope, report: Report<'_>) {
        let peers: Vec<usize> = members().iter().map(|machine| machine.node).filter(|node| *node != self.me).collect();
        for peer in peers {
            let id = NodeId((peer as u64).to_be_bytes());
            let mut moment = None;
            loop {
                sleep(Duration::from_millis(fastrand::u64(1..5))).await;
                let answer = ask(peer, scope.clone(), moment).await;
                moment = answer.as_ref().map(|(moment, _)| *moment);
                let unreachable =
                    || Blocker { what: format!("node {peer}"), trouble: Some("it cannot be asked".into()) };
                let blocker = answer.map_or_else(|| Some(unreachable()), |(_, blocker)| blocker);
                report(id, blocker.clone());
                match blocker {
                    None => break,
                    Some(Blocker { trouble: Some(_), .. }) => sleep(ASK_AGAIN_AFTER).await,
                    Some(_) => {}
                }
            }
        }
    }

    async fn announce(&self, _: String, _: Invalidation) {}
}
