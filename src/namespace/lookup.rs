//! Finding one name, and keeping names that are in use from expiring.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::entry::{Entry, Kind, Place};
use super::folder::Named;
use super::listing::Run;
use super::node::Node;
use super::records::{Row, tree_key};
use super::{Namespace, Result, names};
use crate::clock::Timestamp;
use crate::paths;
use crate::store::found;

/// A folder gets listed once its lookups have cost about as much as that would.
const MISSES_PER_PAGE: u64 = 4;
const SHORTEST_REFRESH_INTERVAL: Duration = Duration::from_millis(250);

/// Long enough to cover the lookup of the same system call.
const CONFIRMED_FOR: Duration = Duration::from_millis(2);

pub type Probe = Shared<BoxFuture<'static, Result<Row>>>;

pub enum Answer {
    Present(Named),
    Absent { expires: Timestamp },
}

impl Answer {
    pub fn named(self) -> Option<Named> {
        match self {
            Self::Present(named) => Some(named),
            Self::Absent { .. } => None,
        }
    }
}

impl Namespace {
    /// What is on record for a name, and when the store last confirmed that.
    pub(super) fn recorded(&self, place: &Place) -> (Option<Entry>, Timestamp) {
        let (folder, now) = (place.parent(), Timestamp::now());
        // The listing is read first, so that it never vouches for a row from before it.
        let run = self.running(&folder).filter(|run| run.has_passed(&names::position(place.name())));
        let (listing, row) = (self.records.listing(&folder), self.records.row(place));
        let (entry, seen) = row.map_or((None, None), |row| (row.entry, Some(row.seen)));
        // A listing's age counts from its end, or a huge folder would expire while being listed.
        // An absence must be recent, so there the start counts.
        let listed = listing.filter(|it| self.records.is_trusted(it.started));
        let listed = listed.map(|it| if entry.is_some() { it.finished } else { it.started });
        let times = [seen, listed, run.map(|run| run.started())].into_iter().flatten();
        (entry, times.filter(|&at| at <= now && self.records.is_trusted(at)).max().unwrap_or(Timestamp::LONG_AGO))
    }

    fn answer(&self, place: &Place, entry: Option<Entry>, expires: Timestamp) -> Answer {
        // A folder exists while files in it are on their way to the store.
        let implied = || self.implied_folder(place);
        match entry.or_else(implied) {
            Some(entry) => Answer::Present(Named { name: place.name().to_owned(), entry, local: None, expires }),
            None => Answer::Absent { expires: expires.min(Timestamp::now().plus(self.settings.negative_ttl)) },
        }
    }

    fn implied_folder(&self, place: &Place) -> Option<Entry> {
        let is_implied = !place.path.is_empty() && place.source.overlay.has_names_below(&place.path);
        let entry = is_implied.then(|| self.new_entry(Kind::Folder))?;
        self.records.put(place, Some(entry.clone()));
        Some(entry)
    }

    /// Makes listings show a folder that only the pending names below it stand for.
    pub fn record_if_implied(&self, place: &Place) {
        if self.recorded(place).0.is_none() {
            self.implied_folder(place);
        }
    }

    fn local_answer(&self, place: &Place) -> Option<Answer> {
        let (now, name) = (Timestamp::now(), place.name().to_owned());
        Some(match place.source.overlay.get(&place.path)? {
            Some(node) => {
                let expires = now.plus(self.settings.metadata_ttl);
                Answer::Present(Named { name, entry: node.entry(), local: Some(node), expires })
            }
            None => Answer::Absent { expires: now.plus(self.settings.negative_ttl) },
        })
    }

    /// An answer that needs no request, if any was still valid at `asked`.
    fn known_answer(self: &Arc<Self>, place: &Place, asked: Timestamp) -> Option<Answer> {
        if let Some(local) = self.local_answer(place) {
            return Some(local);
        }
        let (entry, confirmed) = self.recorded(place);
        if confirmed == Timestamp::LONG_AGO {
            return None;
        }
        if self.is_frozen(place) || entry.as_ref().is_some_and(|it| it.kind == Kind::Folder && self.leads_to_pin(place))
        {
            return Some(self.answer(place, entry, Timestamp::now().plus(self.settings.metadata_ttl)));
        }
        let ttl = if entry.is_some() { self.settings.metadata_ttl } else { self.settings.negative_ttl };
        (confirmed.plus(ttl) >= asked).then(|| self.answer(place, entry, confirmed.plus(ttl)))
    }

    /// Answers from the records if they were valid at `asked`, and from the store otherwise.
    pub async fn find(self: &Arc<Self>, place: &Place, asked: Timestamp) -> Result<Answer> {
        if !names::is_valid(place.name()) || !place.source.store.key_fits(&place.path) {
            return Ok(Answer::Absent { expires: Timestamp::now() });
        }
        if place.source.snapshot.is_some() {
            return Ok(self.answer(place, self.recheck(place).await?.entry, Timestamp(i64::MAX)));
        }
        if let Some(answer) = self.known_answer(place, asked) {
            return Ok(answer);
        }
        let (stale, _) = self.recorded(place);
        let asking = async {
            if let Some(run) = self.note_miss(&place.parent()) {
                run.past("", 1).await;
                if let Some(answer) = self.known_answer(place, asked) {
                    return Ok(answer);
                }
            }
            let row = self.probe(place, asked).await?;
            let ttl = if row.entry.is_some() { self.settings.metadata_ttl } else { self.settings.negative_ttl };
            Ok(self.local_answer(place).unwrap_or_else(|| self.answer(place, row.entry, row.seen.plus(ttl))))
        };
        match self.unless_store_is_slow(place, stale.is_some(), asking).await {
            Some(Ok(answer)) => Ok(answer),
            Some(Err(error)) if stale.is_none() => Err(error),
            Some(Err(_)) | None => {
                Ok(self.local_answer(place).unwrap_or_else(|| self.answer(place, stale, self.stale_expiry())))
            }
        }
    }

    /// Like `find`, for a caller who may be about to create the name. Creating needs a "not found"
    /// first, which a store that is down cannot give, so then `may_assume` decides. Assuming is safe
    /// for the object that may be there after all, because the upload is conditional.
    pub async fn find_or_assume_absent(
        self: &Arc<Self>,
        place: &Place,
        may_assume: impl Fn() -> bool,
    ) -> Result<Answer> {
        let assumed = async {
            while !(place.source.store.is_failing_now() && self.peek(place).is_none() && may_assume()) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            answer = self.find(place, Timestamp::now()) => answer,
            () = assumed => Ok(Answer::Absent { expires: Timestamp::now() }),
        }
    }

    /// What is on record, however old, with no request.
    pub fn peek(&self, place: &Place) -> Option<Named> {
        self.local_answer(place).unwrap_or_else(|| self.answer(place, self.recorded(place).0, Timestamp::now())).named()
    }

    /// Before a file is overwritten: a version that is a minute old would make a false conflict.
    pub async fn confirm(self: &Arc<Self>, place: &Place) {
        let now = Timestamp::now();
        if place.source.overlay.get(&place.path).is_none() && self.recorded(place).1.plus(CONFIRMED_FOR) < now {
            self.unless_store_is_slow(place, true, self.probe(place, now)).await;
        }
    }

    /// Counts a lookup that the records could not answer. Returns the folder's listing, if one runs.
    fn note_miss(self: &Arc<Self>, folder: &Place) -> Option<Arc<Run>> {
        if let Some(run) = self.running(folder) {
            run.allow(1);
            return Some(run);
        }
        let misses = self.misses.get_with(tree_key(folder), Arc::<AtomicU64>::default).fetch_add(1, Relaxed) + 1;
        let pages = self.records.listing(folder).map_or(1, |listing| listing.pages);
        (misses >= MISSES_PER_PAGE * pages).then(|| self.list(folder, 2 * pages as usize))
    }

    /// Asks the store about one name. Callers share a probe that is recent enough for them.
    fn probe(self: &Arc<Self>, place: &Place, asked: Timestamp) -> Probe {
        let (key, mut probes) = (tree_key(place), self.probes.lock());
        if let Some((_, probe)) =
            probes.get(&key).filter(|(started, _)| started.plus(self.settings.negative_ttl) >= asked)
        {
            return probe.clone();
        }
        let (namespace, place, own_key, started) = (self.clone(), place.clone(), key.clone(), Timestamp::now());
        let task = crate::runtime::spawn_owned(async move {
            let row = namespace.recheck(&place).await;
            let mut probes = namespace.probes.lock();
            if probes.get(&own_key).is_some_and(|(at, _)| *at == started) {
                probes.remove(&own_key);
            }
            row
        });
        let probe = task.map(|joined| joined?);
        probes.entry(key).insert_entry((started, probe.boxed().shared())).get().1.clone()
    }

    /// Asks the store about one name now, whatever is on record.
    pub async fn recheck(&self, place: &Place) -> Result<Row> {
        let started = Timestamp::now();
        if place.source.snapshot.is_some() {
            let absent = || (!self.records.has_failed.load(Relaxed)).then_some(Row { entry: None, seen: started });
            return self.records.row(place).or_else(absent).ok_or_else(super::snapshot_is_unreadable);
        }
        let items = place.source.store.probe(&place.path).await;
        let items = items.inspect_err(|error| tracing::warn!(path = place.in_mount(), %error, "cannot look up"))?;
        let (folder, name) = paths::split(&place.path);
        let (row, replaced) = self.records.put_probed(place, names::pick(folder, name, &items).as_ref(), started);
        replaced.into_iter().for_each(|replaced| self.note_replaced(replaced));
        Ok(row)
    }

    /// Called at each open. Whatever on the way to the node is past half of its TTL gets refreshed
    /// in the background, so that a job that keeps reading never waits for an expired name.
    pub fn keep_fresh(self: &Arc<Self>, node: &Arc<Node>) {
        let (now, half_ttl) = (Timestamp::now(), self.settings.metadata_ttl / 2);
        let mut next = Some(node.clone()).filter(|_| half_ttl >= SHORTEST_REFRESH_INTERVAL);
        while let Some(node) = next {
            let mut state = node.state();
            next = state.parent.clone();
            if now < state.check_at || next.is_none() {
                continue;
            }
            state.check_at = now.plus(half_ttl / 4);
            drop(state);
            let Some(place) = node.place() else { continue };
            let due = self.recorded(&place).1.plus(half_ttl);
            if due > now {
                node.state().check_at = due;
            } else if place.source.overlay.get(&place.path).is_none() && !self.is_frozen(&place) {
                let folder = place.parent();
                match self.records.listing(&folder) {
                    Some(listing) if listing.pages == 1 => drop(self.list(&folder, 2)),
                    _ if self.note_miss(&folder).is_some() => {}
                    _ => drop(self.probe(&place, Timestamp::LONG_AGO)),
                }
            }
        }
    }

    /// With `--attributes object`, pays one HEAD for an entry whose attributes are not known.
    pub async fn load_attributes(&self, place: &Place, named: &mut Named) -> Result<()> {
        let entry = &mut named.entry;
        if !self.settings.attributes_from_objects
            || place.source.snapshot.is_some()
            || entry.attributes.is_some()
            || named.local.is_some()
        {
            return Ok(());
        }
        let head = found(place.source.store.head(&place.key(entry.kind)).await)?;
        entry.attributes = Some(head.map(|head| head.metadata.attributes).unwrap_or_default());
        self.records.amend(place, entry.inode, |recorded| recorded.attributes = entry.attributes);
        Ok(())
    }
}
