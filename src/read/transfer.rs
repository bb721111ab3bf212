//! Where blocks come from: the stripe's owner, the next in line, then the store.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Reader;
use super::flight::{CachedObject, FetchOptions, Flight, first_stretch};
use super::turns::{Priority, Turn};
use crate::cache::{Admission, BLOCK_BYTES, BlockIndex};
use crate::group::wire::{Effort, StripeRange};
use crate::group::{Peer, PeerError, Route};

async fn pay_for_download(file: &CachedObject, priority: Priority, bytes: u64) {
    let limit = &file.object.store.limits.download;
    if priority == Priority::Demand { limit.take(bytes).await } else { limit.take_when_idle(bytes).await }
}

impl Reader {
    pub(super) fn route(&self, file: &CachedObject, index: BlockIndex) -> Route {
        match self.group.as_ref().map(|group| group.view().route(&file.object.address(), file.entry.key(), index)) {
            Some(Route::Ask(_)) if file.is_for_peer => Route::Fetch { next: None },
            route => route.unwrap_or(Route::Fetch { next: None }),
        }
    }

    pub(super) async fn take_turn(
        &self,
        file: &CachedObject,
        route: &Route,
        priority: Priority,
        bytes: u64,
    ) -> Option<Turn> {
        let is_for_store = matches!(route, Route::Fetch { .. });
        let turns = if is_for_store { &self.turns } else { &self.peer_turns };
        let turn = turns.take(priority, if bytes > 2 * BLOCK_BYTES { turns.long_run_weight } else { 1 }).await;
        if is_for_store && !file.abandoned.load(std::sync::atomic::Ordering::Relaxed) {
            pay_for_download(file, priority, bytes).await;
        }
        turn
    }

    /// In a group, the blocks must lie in one stripe.
    pub(super) async fn transfer(
        &self,
        file: &CachedObject,
        flights: Vec<Flight>,
        route: Route,
        options: &FetchOptions,
    ) {
        let (mut flights, admission) = (VecDeque::from(flights), options.admission);
        match route {
            Route::Fetch { next: None } => {}
            Route::Fetch { next: Some(peer) } => {
                drop(self.get_from_peer(file, &mut flights, peer, Effort::CachedOnly, admission).await)
            }
            Route::Ask(peers) => {
                let effort = match (options.priority, admission) {
                    (_, Admission::Prefetch) => Effort::Guess,
                    (Priority::Demand | Priority::ReadAhead, _) => Effort::Urgent,
                    (Priority::Prefetch | Priority::Warm, _) => Effort::Background,
                };
                for peer in peers {
                    // If the owner is well and still has no answer, only the store's own word will do.
                    if let Ok(()) | Err(PeerError::Declined(_) | PeerError::Stuck) =
                        self.get_from_peer(file, &mut flights, peer, effort, admission).await
                    {
                        break;
                    }
                }
                if !flights.is_empty() {
                    pay_for_download(file, options.priority, file.bytes_of(flights.iter().map(|flight| flight.index)))
                        .await;
                }
            }
        }
        if let Err(error) = self.get_from_store(file, &mut flights, admission).await {
            tracing::warn!(object = file.object.url(), %error, "cannot read");
            flights.into_iter().for_each(|flight| flight.fail(&error));
        }
    }

    async fn get_from_peer(
        &self,
        file: &CachedObject,
        flights: &mut VecDeque<Flight>,
        peer: Arc<Peer>,
        effort: Effort,
        admission: Admission,
    ) -> Result<(), PeerError> {
        if !peer.is_reachable() || peer.is_bypassed() {
            return Err(PeerError::Unreachable("it failed while this waited for its turn".into()));
        }
        while let Some((group, blocks)) = self.group.as_ref().zip(first_stretch(flights)) {
            let mut download = group.download(peer.clone(), StripeRange::of(&file.object, blocks.clone()), effort);
            for _ in blocks {
                let block = download.next().await?;
                if file
                    .entry
                    .expected_digest(block.index())
                    .map_or(true, |demanded| demanded.is_some_and(|it| it != block.digest(file.object.version.size)))
                {
                    return Err(PeerError::Declined("its block is not the snapshot's".into()));
                }
                flights.pop_front().into_iter().for_each(|flight| flight.land(file, block.clone(), admission));
            }
        }
        Ok(())
    }
}
