//! Finding one name, and keeping names that are in use from expiring.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::entry::{FileInfo, Kind, SourcePath};
use super::folder::DirEntry;
use super::inode::Inode;
use super::listing::Run;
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

pub enum Resolution {
    Present(DirEntry),
    Absent { expires: Timestamp },
}

impl Resolution {
    pub fn entry(self) -> Option<DirEntry> {
        match self {
            Self::Present(entry) => Some(entry),
            Self::Absent { .. } => None,
        }
    }
}

impl Namespace {
    /// What is on record for a name, and when the store last confirmed that.
    pub(super) fn recorded(&self, path: &SourcePath) -> (Option<FileInfo>, Timestamp) {
        let (folder, now) = (path.parent(), Timestamp::now());
        // The listing is read first, so that it never vouches for a row from before it.
        let run = self.running(&folder).filter(|run| run.has_passed(&names::position(path.name())));
        let (listing, row) = (self.records.listing(&folder), self.records.row(path));
        let (info, seen) = row.map_or((None, None), |row| (row.info, Some(row.seen)));
        // A listing's age counts from its end, or a huge folder would expire while being listed.
        // An absence must be recent, so there the start counts.
        let listed = listing.filter(|it| self.records.is_trusted(it.started));
        let listed = listed.map(|it| if info.is_some() { it.finished } else { it.started });
        let times = [seen, listed, run.map(|run| run.started())].into_iter().flatten();
        (info, times.filter(|&at| at <= now && self.records.is_trusted(at)).max().unwrap_or(Timestamp::LONG_AGO))
    }

    fn answer(&self, path: &SourcePath, info: Option<FileInfo>, expires: Timestamp) -> Resolution {
        // A folder exists while files in it are on their way to the store.
        let implied = || self.implied_folder(path);
        match info.or_else(implied) {
            Some(info) => Resolution::Present(DirEntry { name: path.name().to_owned(), info, local: None, expires }),
            None => Resolution::Absent { expires: expires.min(Timestamp::now().plus(self.settings.negative_ttl)) },
        }
    }

    fn implied_folder(&self, path: &SourcePath) -> Option<FileInfo> {
        let is_implied = !path.relative.is_empty() && path.source.overlay.has_names_below(&path.relative);
        let info = is_implied.then(|| self.new_info(Kind::Folder))?;
        self.records.put(path, Some(info.clone()));
        Some(info)
    }

    /// Makes listings show a folder that only the pending names below it stand for.
    pub fn record_if_implied(&self, path: &SourcePath) {
        if self.recorded(path).0.is_none() {
            self.implied_folder(path);
        }
    }

    fn local_answer(&self, path: &SourcePath) -> Option<Resolution> {
        let (now, name) = (Timestamp::now(), path.name().to_owned());
        Some(match path.source.overlay.get(&path.relative)? {
            Some(inode) => {
                let expires = now.plus(self.settings.metadata_ttl);
                Resolution::Present(DirEntry { name, info: inode.info(), local: Some(inode), expires })
            }
            None => Resolution::Absent { expires: now.plus(self.settings.negative_ttl) },
        })
    }

    /// An answer that needs no request, if any was still valid at `asked`.
    fn known_answer(self: &Arc<Self>, path: &SourcePath, asked: Timestamp) -> Option<Resolution> {
        if let Some(local) = self.local_answer(path) {
            return Some(local);
        }
        let (info, confirmed) = self.recorded(path);
        if confirmed == Timestamp::LONG_AGO {
            return None;
        }
        if self.is_frozen(path) || info.as_ref().is_some_and(|it| it.kind == Kind::Folder && self.leads_to_pin(path)) {
            return Some(self.answer(path, info, Timestamp::now().plus(self.settings.metadata_ttl)));
        }
        let ttl = if info.is_some() { self.settings.metadata_ttl } else { self.settings.negative_ttl };
        (confirmed.plus(ttl) >= asked).then(|| self.answer(path, info, confirmed.plus(ttl)))
    }

    /// Answers from the records if they were valid at `asked`, and from the store otherwise.
    pub async fn find(self: &Arc<Self>, path: &SourcePath, asked: Timestamp) -> Result<Resolution> {
        if !names::is_valid(path.name()) || !path.source.store.key_fits(&path.relative) {
            return Ok(Resolution::Absent { expires: Timestamp::now() });
        }
        if path.source.snapshot.is_some() {
            return Ok(self.answer(path, self.recheck(path).await?.info, Timestamp(i64::MAX)));
        }
        if let Some(answer) = self.known_answer(path, asked) {
            return Ok(answer);
        }
        let (stale, _) = self.recorded(path);
        let asking = async {
            if let Some(run) = self.record_miss(&path.parent()) {
                run.past("", 1).await;
                if let Some(answer) = self.known_answer(path, asked) {
                    return Ok(answer);
                }
            }
            let row = self.probe(path, asked).await?;
            let ttl = if row.info.is_some() { self.settings.metadata_ttl } else { self.settings.negative_ttl };
            Ok(self.local_answer(path).unwrap_or_else(|| self.answer(path, row.info, row.seen.plus(ttl))))
        };
        match self.unless_store_is_slow(path, stale.is_some(), asking).await {
            Some(Ok(answer)) => Ok(answer),
            Some(Err(error)) if stale.is_none() => Err(error),
            Some(Err(_)) | None => {
                Ok(self.local_answer(path).unwrap_or_else(|| self.answer(path, stale, self.stale_expiry())))
            }
        }
    }

    /// Like `find`, for a caller who may be about to create the name. Creating needs a "not found"
    /// first, which a store that is down cannot give, so then `may_assume` decides. Assuming is safe
    /// for the object that may be there after all, because the upload is conditional.
    pub async fn find_or_assume_absent(
        self: &Arc<Self>,
        path: &SourcePath,
        may_assume: impl Fn() -> bool,
    ) -> Result<Resolution> {
        let assumed = async {
            while !(path.source.store.is_failing_now() && self.peek(path).is_none() && may_assume()) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            answer = self.find(path, Timestamp::now()) => answer,
            () = assumed => Ok(Resolution::Absent { expires: Timestamp::now() }),
        }
    }

    /// What is on record, however old, with no request.
    pub fn peek(&self, path: &SourcePath) -> Option<DirEntry> {
        self.local_answer(path).unwrap_or_else(|| self.answer(path, self.recorded(path).0, Timestamp::now())).entry()
    }

    /// Before a file is overwritten: a version that is a minute old would make a false conflict.
    pub async fn revalidate(self: &Arc<Self>, path: &SourcePath) {
        let now = Timestamp::now();
        if path.source.overlay.get(&path.relative).is_none() && self.recorded(path).1.plus(CONFIRMED_FOR) < now {
            self.unless_store_is_slow(path, true, self.probe(path, now)).await;
        }
    }

    /// Counts a lookup that the records could not answer. Returns the folder's listing, if one runs.
    fn record_miss(self: &Arc<Self>, folder: &SourcePath) -> Option<Arc<Run>> {
        if let Some(run) = self.running(folder) {
            run.allow(1);
            return Some(run);
        }
        let misses = self.misses.get_with(tree_key(folder), Arc::<AtomicU64>::default).fetch_add(1, Relaxed) + 1;
        let pages = self.records.listing(folder).map_or(1, |listing| listing.pages);
        (misses >= MISSES_PER_PAGE * pages).then(|| self.list(folder, 2 * pages as usize))
    }

    /// Asks the store about one name. Callers share a probe that is recent enough for them.
    fn probe(self: &Arc<Self>, path: &SourcePath, asked: Timestamp) -> Probe {
        let (key, mut probes) = (tree_key(path), self.probes.lock());
        if let Some((_, probe)) =
            probes.get(&key).filter(|(started, _)| started.plus(self.settings.negative_ttl) >= asked)
        {
            return probe.clone();
        }
        let (namespace, path, own_key, started) = (self.clone(), path.clone(), key.clone(), Timestamp::now());
        let task = crate::runtime::spawn_owned(async move {
            let row = namespace.recheck(&path).await;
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
    pub async fn recheck(&self, path: &SourcePath) -> Result<Row> {
        let started = Timestamp::now();
        if path.source.snapshot.is_some() {
            let absent = || (!self.records.has_failed.load(Relaxed)).then_some(Row { info: None, seen: started });
            return self.records.row(path).or_else(absent).ok_or_else(super::snapshot_is_unreadable);
        }
        let items = path.source.store.probe(&path.relative).await;
        let items = items.inspect_err(|error| tracing::warn!(path = path.in_mount(), %error, "cannot look up"))?;
        let (folder, name) = paths::split(&path.relative);
        let (row, replaced) = self.records.put_probed(path, names::pick(folder, name, &items).as_ref(), started);
        replaced.into_iter().for_each(|replaced| self.note_replaced(replaced));
        Ok(row)
    }

    /// Called at each open. Whatever on the way to the node is past half of its TTL gets refreshed
    /// in the background, so that a job that keeps reading never waits for an expired name.
    pub fn keep_fresh(self: &Arc<Self>, inode: &Arc<Inode>) {
        let (now, half_ttl) = (Timestamp::now(), self.settings.metadata_ttl / 2);
        let mut next = Some(inode.clone()).filter(|_| half_ttl >= SHORTEST_REFRESH_INTERVAL);
        while let Some(inode) = next {
            let mut state = inode.state();
            next = state.parent.clone();
            if now < state.check_at || next.is_none() {
                continue;
            }
            state.check_at = now.plus(half_ttl / 4);
            drop(state);
            let Some(path) = inode.path() else { continue };
            let due = self.recorded(&path).1.plus(half_ttl);
            if due > now {
                inode.state().check_at = due;
            } else if path.source.overlay.get(&path.relative).is_none() && !self.is_frozen(&path) {
                let folder = path.parent();
                match self.records.listing(&folder) {
                    Some(listing) if listing.pages == 1 => drop(self.list(&folder, 2)),
                    _ if self.record_miss(&folder).is_some() => {}
                    _ => drop(self.probe(&path, Timestamp::LONG_AGO)),
                }
            }
        }
    }

    /// With `--attributes object`, pays one HEAD for an entry whose attributes are not known.
    pub async fn load_attributes(&self, path: &SourcePath, entry: &mut DirEntry) -> Result<()> {
        let info = &mut entry.info;
        if !self.settings.attributes_from_objects
            || path.source.snapshot.is_some()
            || info.attributes.is_some()
            || entry.local.is_some()
        {
            return Ok(());
        }
        let head = found(path.source.store.head(&path.key(info.kind)).await)?;
        info.attributes = Some(head.map(|head| head.metadata.attributes).unwrap_or_default());
        self.records.amend(path, info.inode, |recorded| recorded.attributes = info.attributes);
        Ok(())
    }
}
