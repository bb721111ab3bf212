//! This node's share of a warm-up that some node of the group is running.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::warm::NOT_TAKEN;
use super::{Jobs, MAX_RUNNING};
use crate::cache::{Admission, BlockIndex, CacheKey, EvictionGuard, Pin, PinScope, footprint};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::Refusal;
use crate::group::wire::{SharePlan, ShareStep, StripeRange};
use crate::read::{FetchOptions, Priority};
use crate::runtime::legacy_blocking;
use crate::store::{Object, RateLimit};

/// What a job has fetched is let go if its node says nothing for this long.
pub const SESSION_LASTS: Duration = Duration::from_secs(60);
pub const MAX_PIECES_PER_CALL: usize = 64;

type Kept = HashMap<CacheKey, (EvictionGuard, Vec<Range<u64>>)>;

#[derive(Default)]
pub struct Session {
    kept: Mutex<Kept>,
    missing_bytes: Counter,
    limit: OnceLock<Arc<RateLimit>>,
}

pub type Sessions = Mutex<HashMap<u64, (Arc<Session>, Instant)>>;

impl Jobs {
    pub fn drop_abandoned_shares(&self) {
        let abandoned: Vec<_> =
            self.shares.lock().extract_if(|_, (_, heard)| heard.elapsed() > SESSION_LASTS).collect();
        drop(abandoned);
    }

    fn session(&self, id: u64, may_begin: bool) -> Result<Arc<Session>, Refusal> {
        let mut sessions = self.shares.lock();
        if may_begin && sessions.len() < 8 * MAX_RUNNING {
            sessions.entry(id).or_insert_with(|| (Arc::default(), Instant::now()));
        }
        let reason = if may_begin { "it has too many jobs" } else { "it has restarted, or was cut off" };
        let (session, heard) = sessions.get_mut(&id).ok_or(Refusal::Failed(reason.into()))?;
        *heard = Instant::now();
        Ok(session.clone())
    }

    fn objects_of(&self, pieces: Vec<StripeRange>) -> Result<Vec<(Object, StripeRange)>, Refusal> {
        let is_few = pieces.len() <= MAX_PIECES_PER_CALL;
        let objects =
            pieces.into_iter().map(|piece| Some((self.namespace.object_of(&piece).filter(|_| is_few)?, piece)));
        objects
            .collect::<Option<_>>()
            .ok_or(Refusal::Invalid("too many pieces, or one outside this node's sources".into()))
    }

    pub async fn take_share_step(self: &Arc<Self>, id: u64, step: ShareStep) -> Result<Value, Refusal> {
        let session = self.session(id, matches!(step, ShareStep::Plan { .. }))?;
        Ok(match step {
            ShareStep::Plan { pieces, keeps } => json!(self.plan_share(&session, self.objects_of(pieces)?, keeps)),
            ShareStep::Check(pieces) => json!(self.work_on(&session, self.objects_of(pieces)?, None).await),
            ShareStep::Fetch { pieces, bytes_per_second } => {
                let limit = bytes_per_second
                    .map(|rate| session.limit.get_or_init(|| Arc::new(RateLimit::new(Some(rate)))).clone());
                let options = FetchOptions { limit, ..FetchOptions::new(Priority::Warm, Admission::Share) };
                json!(self.work_on(&session, self.objects_of(pieces)?, Some(options)).await)
            }
            ShareStep::Pin { trees, expires } => {
                let pin = Pin { expires, scope: PinScope::Share };
                let ours: Vec<String> = trees
                    .iter()
                    .flat_map(|tree| self.namespace.paths_within(tree))
                    .map(|place| place.address())
                    .collect();
                json!(
                    legacy_blocking(|| self.cache.pin(&ours, pin))
                        .map_err(|error| Refusal::Failed(error.to_string()))?
                )
            }
            ShareStep::KeepAlive => Value::Null,
            ShareStep::Finish => {
                self.shares.lock().remove(&id);
                let is_lost = |(claim, pieces): &&(EvictionGuard, Vec<Range<u64>>)| {
                    !pieces.iter().all(|it| claim.still_has(it.clone()))
                };
                json!(session.kept.lock().values().filter(is_lost).count())
            }
        })
    }

    fn plan_share(&self, session: &Session, pieces: Vec<(Object, StripeRange)>, keeps: bool) -> SharePlan {
        let mut plan = SharePlan { available_bytes: self.cache.unpinned_capacity(), ..SharePlan::default() };
        for (object, piece) in pieces {
            let entry = self.cache.entry(&object);
            let cached: u64 = piece
                .blocks
                .clone()
                .map(BlockIndex)
                .filter(|&index| entry.has(index))
                .map(|index| index.len_in(object.version.size) as u64)
                .sum();
            let is_pinned = self.cache.residency(entry.key()).is_some_and(|it| it.pinned);
            plan.cached_bytes += cached;
            plan.needed_bytes += footprint(piece.bytes() - if is_pinned { cached } else { 0 });
            session.missing_bytes.add(footprint(piece.bytes() - cached));
            // As just used, it is the last thing to be evicted for the rest.
            drop(keeps.then(|| self.cache.guard(entry.key())));
        }
        plan
    }

    /// With no errand it only checks.
    async fn work_on(
        self: &Arc<Self>,
        session: &Arc<Session>,
        pieces: Vec<(Object, StripeRange)>,
        options: Option<FetchOptions>,
    ) -> Vec<Option<String>> {
        let (mut troubles, mut work) =
            (vec![Some("an internal error; see the log".to_owned()); pieces.len()], JoinSet::new());
        for (position, (object, piece)) in pieces.into_iter().enumerate() {
            let (jobs, session, options) = (self.clone(), session.clone(), options.clone());
            work.spawn(async move {
                let trouble = match options {
                    Some(options) => jobs.fetch_share(&session, object, piece.blocks, &options).await.err(),
                    None => {
                        let file = jobs.reader.cached_object(object);
                        (!jobs.reader.check_range(&file, piece.blocks).await).then(|| "it is not wholly cached".into())
                    }
                };
                (position, trouble)
            });
        }
        while let Some(outcome) = work.join_next().await {
            outcome.into_iter().for_each(|(position, trouble)| troubles[position] = trouble);
        }
        troubles
    }

    async fn fetch_share(
        &self,
        session: &Session,
        object: Object,
        blocks: Range<u64>,
        options: &FetchOptions,
    ) -> Result<(), String> {
        let key = CacheKey::of(&object);
        if session.missing_bytes.get() > self.cache.free_bytes() {
            // Keeping a file also keeps its copies of others' stripes, whose room is needed.
            legacy_blocking(|| self.cache.drop_copies(key));
        }
        let file = self.reader.cached_object(object);
        let claim = self.cache.guard(key);
        if !self.reader.cache_range(&file, blocks.clone(), options).await.map_err(|error| error.to_string())? {
            return Err(NOT_TAKEN.into());
        }
        claim
            .into_iter()
            .for_each(|claim| session.kept.lock().entry(key).or_insert((claim, Vec::new())).1.push(blocks.clone()));
        Ok(())
    }
}
