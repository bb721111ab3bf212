//! Telling peers what has changed in the store, and waiting for what they have yet to send there.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::Group;
use super::peer::Peer;
use super::wire::{Blocker, Call, Invalidation, NodeId, Notice, Scope, Ticket};
use crate::clock::Instant;

/// Past this, a peer that was away learns of a change when its TTL ends.
const MAX_MISSED_NOTICES: usize = 1000;
/// Each costs the peer a request to the store.
const MISSED_NOTICES_PER_CALL: usize = 64;
const NOTICE_PATIENCE: Duration = Duration::from_secs(5);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);

/// It needs no bound of its own: each notice is a running upload, which waits for it.
#[derive(Default)]
pub struct Outbox {
    notices: Mutex<Vec<(Notice, Instant, oneshot::Sender<()>)>>,
    has_mail: Notify,
}

impl Group {
    /// Returns once every peer that can be reached has taken it in.
    pub async fn announce(&self, address: String, news: Invalidation) {
        let (delivered, done) = oneshot::channel();
        self.outbox.notices.lock().push((Notice { address, news, age: Duration::ZERO }, Instant::now(), delivered));
        self.outbox.has_mail.notify_one();
        let _ = done.await;
    }

    pub(super) async fn deliver_notices(self: Arc<Self>) {
        self.joined.cancelled().await;
        loop {
            self.outbox.has_mail.notified().await;
            let mail = std::mem::take(&mut *self.outbox.notices.lock());
            let notices: Vec<_> =
                mail.iter().map(|(notice, at, _)| Notice { age: at.elapsed(), ..notice.clone() }).collect();
            join_all(self.peers().iter().map(|peer| deliver(peer, &notices))).await;
        }
    }

    pub(super) async fn send_missed(&self, peer: &Peer) {
        if peer.is_reachable() {
            let missed: Vec<_> = peer.state().missed.extract_if(|_| true).take(MISSED_NOTICES_PER_CALL).collect();
            let notice = |address| Notice { address, news: Invalidation::Changed, age: Duration::ZERO };
            deliver(peer, &missed.into_iter().map(notice).collect::<Vec<_>>()).await;
        }
    }

    /// Returns once every file that any member has closed so far in `scope` is in the store.
    /// `report` hears what each member is holding it up with.
    pub async fn earlier_writes(&self, scope: &Scope, report: impl Fn(NodeId, Option<Blocker>)) {
        self.joined.cancelled().await;
        let wait_for = async |peer: &Arc<Peer>| {
            let mut ticket = None;
            while peer.may_have_writes(&scope.tree) {
                let (answer, node) =
                    (peer.ask::<(Ticket, _)>(&Call::Flush { scope: scope.clone(), ticket }).await, peer.address());
                let blocker = match answer {
                    Ok((_, None)) => break,
                    Ok((given, Some(Blocker { what, trouble }))) => {
                        ticket = Some(given);
                        let trouble = trouble.map(|trouble| format!("it waits for {what} on {node}: {trouble}"));
                        Blocker { what: format!("{what} on {node}"), trouble }
                    }
                    Err(error) => {
                        let advice = format!("if it is gone for good, run `tierfs release MOUNTPOINT {node}`");
                        let trouble = format!("{node} may have earlier writes and cannot be asked ({error}); {advice}");
                        Blocker { what: node, trouble: Some(trouble) }
                    }
                };
                let pause = if blocker.trouble.is_some() { ASK_AGAIN_AFTER } else { Duration::ZERO };
                report(peer.id, Some(blocker));
                tokio::time::sleep(pause).await;
            }
            report(peer.id, None);
        };
        join_all(self.peers().iter().map(wait_for)).await;
    }
}

async fn deliver(peer: &Peer, notices: &[Notice]) {
    let roots = peer.state().member.roots.clone();
    let concerns = |notice: &&Notice| roots.iter().any(|root| notice.address.starts_with(&root.address));
    let notices: Vec<Notice> = notices.iter().filter(concerns).cloned().collect();
    if notices.is_empty() {
        return;
    }
    let sent = tokio::time::timeout(NOTICE_PATIENCE, peer.ask::<()>(&Call::Notices(notices.clone()))).await;
    if !matches!(sent, Ok(Ok(()))) {
        let missed = &mut peer.state().missed;
        let room = MAX_MISSED_NOTICES.saturating_sub(missed.len());
        missed.extend(notices.into_iter().take(room).map(|notice| notice.address));
    }
}
