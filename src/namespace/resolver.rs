//! Finding one name.

use std::sync::Arc;
use std::time::Duration;

use super::error::Result;
use super::expiry::{ExpiryPolicy, unless_store_is_slow};
use super::info::{DirEntry, FileInfo};
use super::lister::Lister;
use super::local::LocalChanges;
use super::metadata::MetadataCache;
use super::names;
use super::overlay::{LocalName, Overlay};
use super::prober::Prober;
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::runtime::{Blocking, Pool};
use crate::store::KeyOrder;

/// Long enough to cover the lookup of the same system call.
const REVALIDATED_FOR: Duration = Duration::from_millis(2);
const LOOK_FOR_OUTAGE_EVERY: Duration = Duration::from_millis(50);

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

/// What is on record for a name.
pub(super) struct Recorded {
    pub info: Option<FileInfo>,
    /// When the store last confirmed that. `LONG_AGO` if it never has.
    pub confirmed: Timestamp,
}

/// Answers for single names of one source. It looks at the local changes, then at the records, and then asks the store.
/// A name is absent only if the store has said so, or this mount has removed it: a failed request is an error.
pub struct Resolver {
    overlay: Arc<Overlay>,
    local: Arc<LocalChanges>,
    metadata: Arc<MetadataCache>,
    expiry: Arc<ExpiryPolicy>,
    lister: Arc<Lister>,
    prober: Arc<Prober>,
}

impl Resolver {
    pub(super) fn new(
        overlay: Arc<Overlay>,
        local: Arc<LocalChanges>,
        metadata: Arc<MetadataCache>,
        expiry: Arc<ExpiryPolicy>,
        lister: Arc<Lister>,
        prober: Arc<Prober>,
    ) -> Self {
        Self { overlay, local, metadata, expiry, lister, prober }
    }

    pub(super) fn recorded(&self, io: &Blocking, path: &SourcePath) -> Recorded {
        let folder = path.parent();
        let now = Timestamp::now();
        // The listings are read first, so that none ever confirms a record from before it.
        let running = self.lister.running(&folder).filter(|listing| listing.has_passed(&names::position(path.name())));
        let listing = self.metadata.trusted_listing(io, &folder);
        let record = self.metadata.name(io, path);
        let seen = record.as_ref().map(|record| record.seen);
        let info = record.and_then(|record| record.info);
        // A listing's age counts from its end, or a huge folder would expire while being listed.
        // An absence must be recent, so there the start counts.
        let listed = listing.map(|listing| if info.is_some() { listing.finished } else { listing.started });
        let times = [seen, listed, running.map(|listing| listing.started())].into_iter().flatten();
        let confirmed = times.filter(|at| *at <= now && self.metadata.is_trusted(*at)).max();
        Recorded { info, confirmed: confirmed.unwrap_or(Timestamp::LONG_AGO) }
    }

    fn resolution(&self, io: &Blocking, path: &SourcePath, info: Option<FileInfo>, expires: Timestamp) -> Resolution {
        match info.or_else(|| self.local.imply_folder(io, path)) {
            Some(info) => Resolution::Present(DirEntry { name: path.name().to_owned(), info, local: None, expires }),
            None => Resolution::Absent { expires: expires.min(Timestamp::now().plus(self.expiry.negative_ttl())) },
        }
    }

    fn local_resolution(&self, path: &SourcePath) -> Option<Resolution> {
        let now = Timestamp::now();
        Some(match self.overlay.get(&path.relative)? {
            LocalName::Present(inode) => {
                let expires = now.plus(self.expiry.metadata_ttl());
                let name = path.name().to_owned();
                Resolution::Present(DirEntry { name, info: inode.info(), local: Some(inode), expires })
            }
            LocalName::Removed => Resolution::Absent { expires: now.plus(self.expiry.negative_ttl()) },
        })
    }

    /// A local change may have been made while the store was being asked.
    async fn unless_changed_here(&self, path: &SourcePath, info: Option<FileInfo>, expires: Timestamp) -> Resolution {
        match self.local_resolution(path) {
            Some(local) => local,
            None => Pool::Cache.run(|io| self.resolution(io, path, info, expires)).await,
        }
    }

    /// An answer that needs no request, if any was still valid at `asked`. Otherwise the expired record.
    fn known(
        &self,
        io: &Blocking,
        path: &SourcePath,
        asked: Timestamp,
    ) -> std::result::Result<Resolution, Option<FileInfo>> {
        if let Some(local) = self.local_resolution(path) {
            return Ok(local);
        }
        let Recorded { info, confirmed } = self.recorded(io, path);
        if confirmed == Timestamp::LONG_AGO {
            return Err(info);
        }
        if self.expiry.is_record_frozen(path, info.as_ref()) {
            return Ok(self.resolution(io, path, info, Timestamp::now().plus(self.expiry.metadata_ttl())));
        }
        let expires = confirmed.plus(self.expiry.ttl_of(info.as_ref()));
        if expires >= asked { Ok(self.resolution(io, path, info, expires)) } else { Err(info) }
    }

    /// Answers from the records if they were valid at `asked`, and from the store otherwise. If the store is down or
    /// slow, a name that was there when it was last seen is served as it was.
    pub async fn find(&self, path: &SourcePath, asked: Timestamp) -> Result<Resolution> {
        let store = &path.source.store;
        if !names::is_valid(path.name()) || !store.key_fits(&path.relative) {
            return Ok(Resolution::Absent { expires: Timestamp::now() });
        }
        if path.source.snapshot.is_some() {
            let info = self.prober.ask_now(path).await?.info;
            return Ok(self.unless_changed_here(path, info, Timestamp(i64::MAX)).await);
        }
        let expired = match Pool::Cache.run(|io| self.known(io, path, asked)).await {
            Ok(resolution) => return Ok(resolution),
            Err(expired) => expired,
        };
        match unless_store_is_slow(expired.is_some(), || store.is_down(), self.ask_store(path, asked)).await {
            Some(Ok(resolution)) => Ok(resolution),
            Some(Err(error)) if expired.is_none() => Err(error),
            Some(Err(_)) | None => Ok(self.unless_changed_here(path, expired, self.expiry.stale_expiry()).await),
        }
    }

    async fn ask_store(&self, path: &SourcePath, asked: Timestamp) -> Result<Resolution> {
        let listing = Pool::Cache.run(|io| self.lister.record_miss(io, &path.parent())).await;
        // With no order, the first page settles no name, and the last may be far off.
        if let Some(listing) = listing.filter(|_| path.source.store.key_order() != KeyOrder::None) {
            listing.past("", 1).await;
            if let Ok(resolution) = Pool::Cache.run(|io| self.known(io, path, asked)).await {
                return Ok(resolution);
            }
        }
        let record = self.prober.probe(path, asked).await?;
        let expires = record.seen.plus(self.expiry.ttl_of(record.info.as_ref()));
        Ok(self.unless_changed_here(path, record.info, expires).await)
    }

    /// Like `find`, for a caller who may be about to create the name. Creating needs a "not found" first, which a store
    /// that is down cannot give, so then `may_assume` decides. Assuming is safe for the object that may be there after
    /// all, because the upload is conditional.
    pub async fn find_or_assume_absent(&self, path: &SourcePath, may_assume: impl Fn() -> bool) -> Result<Resolution> {
        let assumed = async {
            while !(path.source.store.is_failing_now() && self.peek(path).await.is_none() && may_assume()) {
                tokio::time::sleep(LOOK_FOR_OUTAGE_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            resolution = self.find(path, Timestamp::now()) => resolution,
            () = assumed => Ok(Resolution::Absent { expires: Timestamp::now() }),
        }
    }

    /// What the mount knows of a name, however old that is, with no request.
    pub async fn peek(&self, path: &SourcePath) -> Option<DirEntry> {
        Pool::Cache.run(|io| self.peek_blocking(io, path)).await
    }

    pub fn peek_blocking(&self, io: &Blocking, path: &SourcePath) -> Option<DirEntry> {
        let from_record = || self.resolution(io, path, self.metadata.info(io, path), Timestamp::now());
        self.local_resolution(path).unwrap_or_else(from_record).entry()
    }

    /// Whether `peek` has anything to go by. It finds nothing for an unknown name too.
    pub fn is_known(&self, io: &Blocking, path: &SourcePath) -> bool {
        self.overlay.covers(&path.relative) || self.recorded(io, path).confirmed != Timestamp::LONG_AGO
    }

    /// Asks the store about a name now, whatever is on record, and returns what it then stands for.
    pub async fn recheck(&self, path: &SourcePath) -> Result<Option<FileInfo>> {
        Ok(self.prober.ask_now(path).await?.info)
    }

    /// Before a file is overwritten: a version that is a minute old would make a false conflict. It is done only as far
    /// as the store answers quickly.
    pub async fn revalidate(&self, path: &SourcePath) {
        let now = Timestamp::now();
        if self.overlay.covers(&path.relative) {
            return;
        }
        let confirmed = Pool::Cache.run(|io| self.recorded(io, path).confirmed).await;
        if confirmed.plus(REVALIDATED_FOR) < now {
            unless_store_is_slow(true, || path.source.store.is_down(), self.prober.probe(path, now)).await;
        }
    }
}
