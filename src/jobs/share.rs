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
use crate::cache::{Admission, BlockIndex, CacheKey, Claim, Holding, Pin, footprint};
use crate::clock::Instant;
use crate::counter::Counter;
use crate::group::Refusal;
use crate::group::wire::{Piece, SharePlan, ShareStep};
use crate::read::{Errand, Priority};
use crate::runtime::blocking;
use crate::store::{Object, RateLimit};

/// What a job has fetched is let go if its node says nothing for this long.
pub const SESSION_LASTS: Duration = Duration::from_secs(60);
pub const MAX_PIECES_PER_CALL: usize = 64;

type Kept = HashMap<CacheKey, (Claim, Vec<Range<u64>>)>;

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

    fn objects_of(&self, pieces: Vec<Piece>) -> Result<Vec<(Object, Piece)>, Refusal> {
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
                let errand = Errand { limit, ..Errand::new(Priority::Warm, Admission::Share) };
                json!(self.work_on(&session, self.objects_of(pieces)?, Some(errand)).await)
            }
            ShareStep::Pin { trees, expires } => {
                let pin = Pin { expires, holds: Holding::Share };
                let ours: Vec<String> = trees
                    .iter()
                    .flat_map(|tree| self.namespace.places_within(tree))
                    .map(|place| place.address())
                    .collect();
                json!(blocking(|| self.cache.pin(&ours, pin)).map_err(|error| Refusal::Failed(error.to_string()))?)
            }
            ShareStep::KeepAlive => Value::Null,
            ShareStep::Finish => {
                self.shares.lock().remove(&id);
                let is_lost =
                    |(claim, pieces): &&(Claim, Vec<Range<u64>>)| !pieces.iter().all(|it| claim.still_has(it.clone()));
                json!(session.kept.lock().values().filter(is_lost).count())
            }
        })
    }

    fn plan_share(&self, session: &Session, pieces: Vec<(Object, Piece)>, keeps: bool) -> SharePlan {
        let mut plan = SharePlan { available_bytes: self.cache.unpinned_capacity(), ..SharePlan::default() };
        for (object, piece) in pieces {
            let hold = self.cache.hold(&object);
            let cached: u64 = piece
                .blocks
                .clone()
                .map(BlockIndex)
                .filter(|&index| hold.has(index))
                .map(|index| index.len_in(object.version.size) as u64)
                .sum();
            let is_pinned = self.cache.residence(hold.key()).is_some_and(|it| it.pinned);
            plan.cached_bytes += cached;
            plan.needed_bytes += footprint(piece.bytes() - if is_pinned { cached } else { 0 });
            session.missing_bytes.add(footprint(piece.bytes() - cached));
            // As just used, it is the last thing to be evicted for the rest.
            drop(keeps.then(|| self.cache.keep(hold.key())));
        }
        plan
    }

    /// With no errand it only checks.
    async fn work_on(
        self: &Arc<Self>,
        session: &Arc<Session>,
        pieces: Vec<(Object, Piece)>,
        errand: Option<Errand>,
    ) -> Vec<Option<String>> {
        let (mut troubles, mut work) =
            (vec![Some("an internal error; see the log".to_owned()); pieces.len()], JoinSet::new());
        for (position, (object, piece)) in pieces.into_iter().enumerate() {
            let (jobs, session, errand) = (self.clone(), session.clone(), errand.clone());
            work.spawn(async move {
                let trouble = match errand {
                    Some(errand) => jobs.fetch_share(&session, object, piece.blocks, &errand).await.err(),
                    None => {
                        let file = jobs.reader.fetchable(object);
                        (!jobs.reader.check_piece(&file, piece.blocks).await).then(|| "it is not wholly cached".into())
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
        errand: &Errand,
    ) -> Result<(), String> {
        let key = CacheKey::of(&object);
        if session.missing_bytes.get() > self.cache.free_bytes() {
            // Keeping a file also keeps its copies of others' stripes, whose room is needed.
            blocking(|| self.cache.drop_copies(key));
        }
        let file = self.reader.fetchable(object);
        let claim = self.cache.keep(key);
        if !self.reader.cache_piece(&file, blocks.clone(), errand).await.map_err(|error| error.to_string())? {
            return Err(NOT_TAKEN.into());
        }
        claim
            .into_iter()
            .for_each(|claim| session.kept.lock().entry(key).or_insert((claim, Vec::new())).1.push(blocks.clone()));
        Ok(())
    }
}
