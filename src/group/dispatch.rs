//! Hands each incoming call to whoever answers it, and encodes the reply.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;

use super::hello::Hellos;
use super::intents::Intents;
use super::kept_trees::KeptTrees;
use super::locks::Locks;
use super::membership::{Membership, Peer};
use super::relays::Relays;
use super::service::{PeerService, ServiceResult, WarmupService};
use super::swim::Swim;
use super::transport::{BlockSink, CallOrigin};
use super::wire::{
    self, CallEnvelope, CheckShare, EvictTree, FetchShare, FinishShare, GetBlocks, GetReport, NodeId, PeerCall,
    PinShare, PlanShare, RefreshTree, ReleaseMember, RenewShare, StepEnvelope, TreeAction, TreeTarget, UnpinTree,
    WarmupCall, WarmupStep,
};

pub enum Dispatched {
    /// The encoded reply, which has yet to be sent.
    Json(ServiceResult<Bytes>),
    /// The reply has gone into the `BlockSink`.
    Blocks(ServiceResult<()>),
}

/// The group itself answers the calls about membership, intents and locks, and the `PeerService` all others.
pub struct CallDispatcher {
    pub membership: Arc<Membership>,
    pub hellos: Arc<Hellos>,
    pub swim: Arc<Swim>,
    pub intents: Arc<Intents>,
    pub locks: Arc<Locks>,
    pub kept_trees: Arc<KeptTrees>,
    pub relays: Relays,
    pub service: Arc<dyn PeerService>,
}

impl CallDispatcher {
    pub fn peer(&self, id: NodeId) -> Option<Arc<Peer>> {
        self.membership.peer(id)
    }

    pub async fn dispatch(&self, call: CallEnvelope, caller: &CallOrigin, sink: BlockSink) -> Dispatched {
        let service = &*self.service;
        let intents = &self.intents;
        let locks = &self.locks;
        let json = match call {
            CallEnvelope::Blocks(call) => return Dispatched::Blocks(self.send_blocks(call, caller, sink).await),
            CallEnvelope::Hello(call) => answer(call, |call| self.hellos.answer(call, caller.address.ip())).await,
            CallEnvelope::Swim(call) => answer(call, async |call| self.swim.receive(call, caller.peer.as_ref())).await,
            CallEnvelope::Announce(call) => answer(call, |call| intents.acknowledge(call).map(Ok)).await,
            CallEnvelope::Nominate(call) => answer(call, async |call| Ok(intents.coordinator.nominate(call))).await,
            CallEnvelope::Claim(call) => answer(call, |call| intents.coordinator.claim(call).map(Ok)).await,
            CallEnvelope::ListIntents(call) => answer(call, |call| intents.coordinator.list(call).map(Ok)).await,
            CallEnvelope::FindWriters(call) => answer(call, async |call| Ok(intents.report_on(&call))).await,
            CallEnvelope::ExpireName(call) => answer(call, |call| intents.expire_name(call).map(Ok)).await,
            CallEnvelope::RequestVote(call) => answer(call, async |call| Ok(locks.voter.vote(call))).await,
            CallEnvelope::Resign(call) => answer(call, |call| async { locks.voter.release(call) }.map(Ok)).await,
            CallEnvelope::SyncLocks(call) => answer(call, |call| locks.server.sync(call).map(Ok)).await,
            CallEnvelope::AwaitUnlock(call) => answer(call, |call| locks.server.await_unlock(call).map(Ok)).await,
            CallEnvelope::SyncKeptTrees(call) => answer(call, |call| self.kept_trees.answer(call).map(Ok)).await,
            CallEnvelope::CountTree(call) => answer(call, |call| service.count_tree(call)).await,
            CallEnvelope::Release(call) => answer(call, |call| self.release(call)).await,
            CallEnvelope::Recheck(call) => answer(call, |call| service.recheck(call)).await,
            CallEnvelope::Replicate(call) => answer(call, |call| service.replicate(call)).await,
            CallEnvelope::Invalidate(call) => answer(call, |call| service.invalidate(call)).await,
            CallEnvelope::List(call) => answer(call, |call| service.list_folder(call)).await,
            CallEnvelope::Flush(call) => answer(call, |call| service.flush_writes(call)).await,
            CallEnvelope::Report => answer(GetReport, |_| service.report()).await,
            CallEnvelope::Tree { action, address, job } => {
                answer_tree(service, action, TreeTarget { address, job }).await
            }
            CallEnvelope::Warmup { id, step } => answer_warmup(service.warmups(), id, step).await,
        };
        Dispatched::Json(json)
    }

    async fn send_blocks(&self, call: GetBlocks, caller: &CallOrigin, sink: BlockSink) -> ServiceResult<()> {
        let is_usable = |id| self.peer(id).is_some_and(|peer| peer.is_reachable() && !peer.is_bypassed());
        if let Some(caller) = caller.peer.as_ref().filter(|_| call.relays)
            && let Some(relay) = self.relays.choose(caller.id(), &call.range, is_usable)
        {
            sink.refer_to(relay).await;
            return Ok(());
        }
        self.service.send_blocks(call, sink).await
    }

    async fn release(&self, ReleaseMember(id): ReleaseMember) -> ServiceResult<()> {
        self.intents.forget(id).await;
        Ok(())
    }
}

/// Every JSON reply passes through here, so a handler that returns another type than its call's does not compile.
async fn answer<C, F>(call: C, handler: impl FnOnce(C) -> F) -> ServiceResult<Bytes>
where
    C: PeerCall,
    F: Future<Output = ServiceResult<C::Reply>>,
{
    let reply = handler(call).await?;
    Ok(wire::encode_reply::<C>(&reply))
}

async fn answer_tree(service: &dyn PeerService, action: TreeAction, target: TreeTarget) -> ServiceResult<Bytes> {
    match action {
        TreeAction::Unpin => answer(UnpinTree(target), |call| service.unpin_tree(call)).await,
        TreeAction::Evict => answer(EvictTree(target), |call| service.evict_tree(call)).await,
        TreeAction::Refresh => answer(RefreshTree(target), |call| service.refresh_tree(call)).await,
    }
}

async fn answer_warmup(service: &dyn WarmupService, id: u64, step: StepEnvelope) -> ServiceResult<Bytes> {
    match step {
        StepEnvelope::Plan(step) => answer_step(service, id, step).await,
        StepEnvelope::Fetch(step) => answer_step(service, id, step).await,
        StepEnvelope::Check(step) => answer_step(service, id, step).await,
        StepEnvelope::Pin(step) => answer_step(service, id, step).await,
        StepEnvelope::Renew => answer_step(service, id, RenewShare).await,
        StepEnvelope::Finish => answer_step(service, id, FinishShare).await,
    }
}

async fn answer_step<S: RunStep>(service: &dyn WarmupService, id: u64, step: S) -> ServiceResult<Bytes> {
    answer(WarmupCall { id, step }, |call| call.step.run(service, call.id)).await
}

/// Ties a step to its method of `WarmupService`. The node that runs a warm-up owns stripes too, and uses this to take
/// its own steps without the network.
#[async_trait]
pub trait RunStep: WarmupStep + Send {
    async fn run(self, service: &dyn WarmupService, id: u64) -> ServiceResult<Self::Reply>;
}

#[async_trait]
impl RunStep for PlanShare {
    async fn run(self, service: &dyn WarmupService, id: u64) -> ServiceResult<Self::Reply> {
        service.plan(id, self).await
    }
}

#[async_trait]
impl RunStep for FetchShare {
    async fn run(self, service: &dyn WarmupService, id: u64) -> ServiceResult<Self::Reply> {
        service.fetch(id, self).await
    }
}

#[async_trait]
impl RunStep for CheckShare {
    async fn run(self, service: &dyn WarmupService, id: u64) -> ServiceResult<Self::Reply> {
        service.check(id, self).await
    }
}

#[async_trait]
impl RunStep for PinShare {
    async fn run(self, service: &dyn WarmupService, id: u64) -> ServiceResult<Self::Reply> {
        service.pin(id, self).await
    }
}

#[async_trait]
impl RunStep for RenewShare {
    async fn run(self, service: &dyn WarmupService, id: u64) -> ServiceResult<Self::Reply> {
        service.renew(id).await
    }
}

#[async_trait]
impl RunStep for FinishShare {
    async fn run(self, service: &dyn WarmupService, id: u64) -> ServiceResult<Self::Reply> {
        service.finish(id).await
    }
}
