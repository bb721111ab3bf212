//! The asking side of the write barrier. Before a commit marker or a delete goes to the store, every writable peer is
//! asked to send its earlier writes, again and again until it has. One that cannot be asked is waited for only if the
//! intents say that it may have some.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;

use super::intents::{Intents, Loss};
use super::membership::{Membership, Peer};
use super::transport::PeerError;
use super::wire::{Blocker, FlushReply, FlushTicket, FlushWrites, NodeId, Scope};
use crate::clock::Instant;
use crate::sync::Mutex;

/// A peer that is making progress holds each call for a while itself, so this pause is only for one whose
/// changes are stuck, or that is absent.
const RETRY_DELAY: Duration = Duration::from_millis(200);
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Hears what each peer is holding a wait up with.
pub type Report<'a> = &'a (dyn Fn(NodeId, Option<Blocker>) + Sync);

/// The question to one peer.
struct Question {
    peer: Arc<Peer>,
    ticket: Option<FlushTicket>,
}

impl Question {
    /// Returns when the peer has sent its writes, or with the error that has shown it to be unreachable.
    async fn ask(&mut self, scope: &Scope, report: Report<'_>) -> Result<(), PeerError> {
        let peer = &self.peer;
        // One that is back holds the wait up no longer, though its first answer may take a while.
        if peer.is_reachable() {
            report(peer.id(), None);
        }
        while peer.may_have_writes(&scope.tree) {
            let blocker = match peer.call(FlushWrites { scope: scope.clone(), ticket: self.ticket }).await {
                Ok(FlushReply { blocker: None, .. }) => break,
                Ok(FlushReply { blocker: Some(blocker), ticket }) => {
                    self.ticket = Some(ticket);
                    blocker_on_node(&blocker, &peer.address())
                }
                Err(error) if !peer.is_reachable() => return Err(error),
                Err(error) => node_as_blocker(peer.address(), &error),
            };
            let delay = if blocker.stuck_reason.is_some() { RETRY_DELAY } else { Duration::ZERO };
            report(peer.id(), Some(blocker));
            tokio::time::sleep(delay).await;
        }
        report(peer.id(), None);
        Ok(())
    }

    /// The same, but a peer that comes back while others are still `answering` is asked again. It would otherwise count
    /// as away for as long as the slowest of them takes.
    async fn ask_among_others(
        &mut self,
        scope: &Scope,
        report: Report<'_>,
        answering: &AtomicUsize,
    ) -> Result<(), PeerError> {
        loop {
            let outcome = self.ask(scope, report).await;
            answering.fetch_sub(1, Relaxed);
            let Err(error) = outcome else { return Ok(()) };
            while answering.load(Relaxed) > 0 && !self.peer.is_reachable() {
                tokio::time::sleep(LOOK_EVERY).await;
            }
            if answering.load(Relaxed) == 0 {
                return Err(error);
            }
            answering.fetch_add(1, Relaxed);
        }
    }
}

/// Returns once every file that any peer has closed so far in `scope` is in the store, or has been lost with its node.
/// The result is the latest loss in the scope, which concerns whatever was closed before it.
pub async fn wait_for_earlier_writes(
    membership: &Membership,
    intents: &Intents,
    scope: &Scope,
    report: Report<'_>,
) -> Option<Loss> {
    let mut open: Vec<Question> = membership.peers().into_iter().map(|peer| Question { peer, ticket: None }).collect();
    let mut awaited = Vec::new();
    loop {
        let answering = AtomicUsize::new(open.len());
        let outcomes =
            join_all(open.iter_mut().map(|question| question.ask_among_others(scope, report, &answering))).await;
        // Only other members may have known that it had writes, and then this node has recorded no loss.
        if let Some(lost) = awaited.iter().find(|peer: &&Arc<Peer>| peer.is_written_off()) {
            return Some(Loss::now(lost.address(), scope.tree.clone()));
        }
        let absent = open.drain(..).zip(outcomes).filter_map(|(question, outcome)| Some((question, outcome.err()?)));
        let absent: Vec<(Question, PeerError)> = absent.collect();
        if absent.is_empty() {
            return intents.latest_loss(scope);
        }
        let peers: Vec<Arc<Peer>> = absent.iter().map(|(question, _)| question.peer.clone()).collect();
        let writers = intents.find_writers(&peers, scope).await;
        for (question, error) in absent {
            let peer = &question.peer;
            let is_writer = writers.contains(&peer.id());
            report(peer.id(), is_writer.then(|| node_as_blocker(peer.address(), &error)));
            open.extend(is_writer.then_some(question));
        }
        awaited = open.iter().map(|question| question.peer.clone()).collect();
        if !open.is_empty() {
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

/// Returns once one peer has sent what it has changed so far in `scope`, however long it is away, or has been
/// forgotten.
pub async fn wait_for_peer(peer: Arc<Peer>, scope: &Scope, report: Report<'_>) {
    let mut question = Question { peer, ticket: None };
    while let Err(error) = question.ask(scope, report).await {
        let node = question.peer.address();
        let stuck_reason = Some(format!("it has unsent changes on {node}, which cannot be reached ({error})"));
        report(question.peer.id(), Some(Blocker { what: node, stuck_reason }));
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// What each peer is holding one wait up with.
#[derive(Default)]
pub struct Blockers(Mutex<BTreeMap<NodeId, Option<Blocker>>>);

impl Blockers {
    pub fn report(&self, node: NodeId, blocker: Option<Blocker>) {
        self.0.lock().insert(node, blocker);
    }

    /// Gives a wait up once some peer has been unreachable, or has had a stuck change, for `limit`. The error says why.
    pub async fn unless_stuck<T>(&self, limit: Duration, wait: impl Future<Output = T>) -> Result<T, String> {
        let stuck = async {
            // Each peer has its own clock, or peers that restart in turn would add up to one that is stuck.
            let mut stuck_since: BTreeMap<NodeId, Instant> = BTreeMap::new();
            loop {
                let last_look = Instant::now();
                tokio::time::sleep(LOOK_EVERY).await;
                for (node, blocker) in self.0.lock().iter() {
                    let Some(reason) = blocker.as_ref().and_then(|blocker| blocker.stuck_reason.as_ref()) else {
                        stuck_since.remove(node);
                        continue;
                    };
                    if stuck_since.entry(*node).or_insert(last_look).elapsed() >= limit {
                        return reason.clone();
                    }
                }
            }
        };
        tokio::select! {
            biased;
            outcome = wait => Ok(outcome),
            reason = stuck => Err(reason),
        }
    }
}

fn blocker_on_node(blocker: &Blocker, node: &str) -> Blocker {
    let what = format!("{} on {node}", blocker.what);
    let reason = blocker.stuck_reason.as_ref().map(|reason| format!("it waits for {what}: {reason}"));
    Blocker { what, stuck_reason: reason }
}

fn node_as_blocker(node: String, error: &PeerError) -> Blocker {
    let reason = format!(
        "{node} may have earlier writes and cannot be asked ({error}); it has --peer-grace to return, and \
         `tierfs release MOUNTPOINT {node}` goes on without its writes"
    );
    Blocker { what: node, stuck_reason: Some(reason) }
}
