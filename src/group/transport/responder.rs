//! Answers calls, however they have arrived: it gives each a task, and turns what that sends into a reply.

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{Stream, stream};
use tokio::sync::mpsc;

use super::reply::{BlockSink, ReplyFrames, ReplyPart, SendBudget};
use crate::group::dispatch::{CallDispatcher, Dispatched};
use crate::group::membership::Peer;
use crate::group::service::ServiceError;
use crate::group::stats::GroupStats;
use crate::group::wire::{self, CallEnvelope, NodeId};
use crate::runtime::Tasks;

/// Who has made a call.
pub struct CallOrigin {
    pub address: SocketAddr,
    /// This is `None` until the caller's first hello has made it a member.
    pub peer: Option<Arc<Peer>>,
}

pub struct Responder {
    dispatcher: CallDispatcher,
    send_budget: SendBudget,
    stats: Arc<GroupStats>,
    tasks: Tasks,
}

impl Responder {
    pub(in crate::group) fn new(
        dispatcher: CallDispatcher,
        send_budget: SendBudget,
        stats: Arc<GroupStats>,
        tasks: Tasks,
    ) -> Arc<Self> {
        Arc::new(Self { dispatcher, send_budget, stats, tasks })
    }

    pub fn peer(&self, id: NodeId) -> Option<Arc<Peer>> {
        self.dispatcher.peer(id)
    }

    /// A node that has replaced another at its address must not answer for it: its "I have no unsent files" would let a
    /// commit marker go without the lost ones. A hello is how the caller learns of the change.
    pub fn is_misdirected(&self, call: &CallEnvelope, callee: Option<NodeId>) -> bool {
        !matches!(call, CallEnvelope::Hello(_)) && callee.is_some_and(|id| id != self.dispatcher.membership.own_id())
    }

    pub fn record_refusal(&self, from: SocketAddr, reason: impl Display) {
        self.stats.refusals.add(1);
        let so_far = self.stats.refusals.get();
        // Refusals are logged ever more rarely, so that a stranger cannot flood the log.
        if so_far.is_power_of_two() {
            tracing::warn!(%from, reason = reason.to_string(), so_far, "refused a peer");
        }
    }

    /// Dropping the reply cancels the call.
    pub fn respond(self: &Arc<Self>, call: CallEnvelope, caller: CallOrigin) -> impl Stream<Item = Bytes> + use<> {
        let (parts, receiver) = mpsc::channel(1);
        let responder = self.clone();
        // The call gets a task of its own, so that keep-alives go out even while it waits for a disk.
        self.tasks.spawn(async move {
            tokio::select! {
                biased;
                () = responder.answer(call, caller, &parts) => {}
                () = parts.closed() => {}
            }
        });
        stream::unfold(ReplyFrames::new(receiver), async |mut frames| Some((frames.next().await?, frames)))
    }

    async fn answer(&self, call: CallEnvelope, caller: CallOrigin, parts: &mpsc::Sender<ReplyPart>) {
        let mut budgets = Vec::new();
        if let Some(peer) = &caller.peer {
            budgets.push(peer.send_budget().clone());
        }
        budgets.push(self.send_budget.clone());
        let sink = BlockSink::new(parts.clone(), budgets, self.stats.clone());
        let json = match self.dispatcher.dispatch(call, &caller, sink).await {
            Dispatched::Json(Ok(json)) => json,
            Dispatched::Json(Err(error)) => {
                self.record_service_error(&caller, &error);
                wire::encode_error_reply(&error.to_string())
            }
            Dispatched::Blocks(Ok(())) => return,
            // A stream of blocks has no way to carry an error. It just ends early.
            Dispatched::Blocks(Err(error)) => return self.record_service_error(&caller, &error),
        };
        let _ = parts.send(ReplyPart::Json(json)).await;
    }

    fn record_service_error(&self, caller: &CallOrigin, error: &ServiceError) {
        if let ServiceError::Invalid(reason) = error {
            self.record_refusal(caller.address, reason);
        }
    }
}
