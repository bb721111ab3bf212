//! Reading a folder in batches: the records, kept fresh, under the overlay.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use super::error::{NamespaceError, Result};
use super::expiry::{ExpiryPolicy, unless_store_is_slow};
use super::info::{DirEntry, FileInfo};
use super::lister::{Lister, RecordedPage};
use super::metadata::{MetadataCache, Records};
use super::names::{self, END};
use super::overlay::Overlay;
use super::pages::PageCursor;
use super::read_filter::ReadFilter;
use super::remote::{RemoteName, RemoteNames};
use super::running::{ListingProgress, RunningListing};
use super::source::SourcePath;
use crate::clock::Timestamp;
use crate::runtime::{Blocking, Pool};

const PAGES_AHEAD_OF_READER: usize = 16;
const WALK_BATCH: usize = 1000;

/// How new a listing must be.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// Within its TTL.
    Cached,
    /// From the store, and begun after the reader, unless the store is down or slow.
    AskIfPossible,
    /// The same, or an error.
    Ask,
}

/// What the folder readers of one source share.
pub struct FolderServices {
    pub metadata: Arc<MetadataCache>,
    pub overlay: Arc<Overlay>,
    pub expiry: Arc<ExpiryPolicy>,
    pub lister: Arc<Lister>,
    pub remote: Arc<RemoteNames>,
}

/// Where a reader gets its names from.
enum Basis {
    Undecided,
    Records {
        expires: Timestamp,
    },
    Following(Arc<RunningListing>),
    /// The listing under way began too early, so the reader brings the records up to date by itself.
    Asking(Box<PageCursor>),
    /// The index is out of order, so the reader lists for itself and keeps the current page.
    Direct(Box<PageCursor>, Records),
}

/// The names up to a position are known, and may be trusted until a time.
struct Settled {
    to: String,
    expires: Timestamp,
}

/// Gives each name of a folder once, in order of position. A name that is there all the while is never left out.
pub struct FolderReader {
    services: Arc<FolderServices>,
    folder: SourcePath,
    /// Any listing that was still valid at this time will do.
    asked: Timestamp,
    freshness: Freshness,
    basis: Basis,
    /// Names up to this position have been returned.
    after: String,
    /// By position: what other nodes had changed when the first batch was asked for.
    remote: Option<BTreeMap<String, RemoteName>>,
    shows_remote: bool,
}

impl FolderReader {
    pub(super) fn new(
        services: Arc<FolderServices>,
        folder: SourcePath,
        asked: Timestamp,
        freshness: Freshness,
    ) -> Self {
        Self {
            services,
            folder,
            asked,
            freshness,
            basis: Basis::Undecided,
            after: String::new(),
            remote: None,
            shows_remote: false,
        }
    }

    /// For a program, which is also shown what other nodes have yet to upload. Those entries may be placeholders.
    pub fn with_remote_names(self) -> Self {
        Self { shows_remote: true, ..self }
    }

    /// Goes back to just after a name of the latest batch, or the one before it.
    pub fn rewind(&mut self, name: &str) {
        self.after = names::position(name);
    }

    /// About `limit` names, and none only at the end.
    pub async fn next(&mut self, limit: usize) -> Result<Vec<DirEntry>> {
        if self.remote.is_none() {
            // This also puts on record what they have just stored.
            let remote = self.services.remote.list(&self.folder).await;
            self.remote = Some(if self.shows_remote { remote } else { BTreeMap::new() });
        }
        let mut batch = Vec::new();
        while batch.is_empty() && self.after != END {
            let settled = self.settle().await?;
            batch = Pool::Cache.run(|io| self.read_batch(io, settled, limit)).await;
        }
        Ok(batch)
    }

    fn read_batch(&mut self, io: &Blocking, Settled { to, expires }: Settled, limit: usize) -> Vec<DirEntry> {
        let FolderServices { metadata, overlay, lister, .. } = &*self.services;
        // The overlay is read first, because a change enters the records before it leaves there.
        let local = overlay.after(&self.folder.relative, &self.after, limit);
        let records = if let Basis::Direct(_, page) = &self.basis {
            let later = page.iter().filter(|(position, _)| **position > self.after);
            later.take(limit).map(|(position, record)| (position.clone(), record.clone())).collect()
        } else if let Ok(records) = metadata.records(io, &self.folder, &self.after, &to, limit) {
            records
        } else {
            self.list_directly();
            return Vec::new();
        };
        let later = (Bound::Excluded(&self.after), Bound::Unbounded);
        let remote: Vec<_> = self.remote.iter().flat_map(|names| names.range::<String, _>(later)).take(limit).collect();
        // Beyond the end of a full batch from one side, the others may be missing something.
        let ends = [
            records.keys().nth(limit - 1),
            local.get(limit - 1).map(|(position, _)| position),
            remote.get(limit - 1).map(|(position, _)| *position),
        ];
        let to = ends.into_iter().flatten().fold(&to, Ord::min).clone();

        let name_at = |position: &str| position.trim_end_matches('/').to_owned();
        let mut entries = BTreeMap::new();
        for (position, record) in records {
            if let Some(info) = record.info {
                let name = name_at(&position);
                entries.insert(position, DirEntry { name, info, local: None, expires });
            }
        }
        for (position, remote_name) in remote {
            let entry =
                |info: &FileInfo| DirEntry { name: name_at(position), info: info.clone(), local: None, expires };
            match remote_name {
                RemoteName::Removed => drop(entries.remove(position)),
                RemoteName::Closed(info) => drop(entries.insert(position.clone(), entry(info))),
                RemoteName::Open(info) => drop(entries.entry(position.clone()).or_insert_with(|| entry(info))),
            }
        }
        for (position, local_name) in local {
            entries.remove(&position);
            if let Some(inode) = local_name.inode() {
                let name = name_at(&position);
                entries.insert(position, DirEntry { name, info: inode.info(), local: Some(inode), expires });
            }
        }
        let batch: Vec<DirEntry> =
            entries.into_iter().take_while(|(position, _)| *position <= to).map(|(_, entry)| entry).collect();
        self.after = to;
        let subfolders = batch.iter().filter(|entry| entry.info.is_folder()).map(|entry| entry.name.as_str());
        lister.list_ahead(io, |ahead| ahead.record_shown(&self.folder.relative, subfolders));
        batch
    }

    fn own_cursor(&self) -> Box<PageCursor> {
        Box::new(PageCursor::new(self.folder.clone(), Timestamp::now(), None))
    }

    fn list_directly(&mut self) {
        self.basis = Basis::Direct(self.own_cursor(), Records::new());
    }

    fn first_basis(&self, io: &Blocking) -> Basis {
        let lister = &self.services.lister;
        lister.list_ahead(io, |ahead| ahead.record_visit(&self.folder.relative, self.asked));
        match lister.listing_expiry(io, &self.folder, self.asked) {
            Some(expires) => Basis::Records { expires },
            None => Basis::Following(lister.list(&self.folder, PAGES_AHEAD_OF_READER)),
        }
    }

    /// Waits until names after `self.after` are known.
    async fn settle(&mut self) -> Result<Settled> {
        let services = self.services.clone();
        let FolderServices { metadata, expiry, lister, .. } = &*services;
        let store = self.folder.source.store.clone();
        let must_ask = self.freshness != Freshness::Cached;
        // An outage may be long over, with no request since to show it.
        let is_store_out = || if must_ask { store.is_failing_now() } else { store.is_down() };
        let may_fall_back = self.freshness != Freshness::Ask;
        let has_fallback = async |folder: &SourcePath| {
            may_fall_back && Pool::Cache.run(|io| metadata.trusted_listing(io, folder)).await.is_some()
        };
        loop {
            match &mut self.basis {
                Basis::Undecided if must_ask => {
                    self.basis = Basis::Following(lister.list_from_store(&self.folder, PAGES_AHEAD_OF_READER));
                }
                Basis::Undecided => self.basis = Pool::Cache.run(|io| self.first_basis(io)).await,
                Basis::Records { expires } => return Ok(Settled { to: END.into(), expires: *expires }),
                Basis::Following(listing) if must_ask && listing.started() < self.asked => {
                    self.basis = Basis::Asking(self.own_cursor());
                }
                Basis::Following(listing) => {
                    let listing = listing.clone();
                    let has_fallback = has_fallback(&self.folder).await;
                    let waiting = listing.past(&self.after, PAGES_AHEAD_OF_READER);
                    match unless_store_is_slow(has_fallback, is_store_out, waiting).await {
                        // It has turned out to follow a peer's earlier listing.
                        Some(ListingProgress::To(_)) if must_ask && listing.started() < self.asked => {}
                        Some(ListingProgress::To(to)) => {
                            return Ok(Settled { to, expires: listing.started().plus(expiry.metadata_ttl()) });
                        }
                        Some(ListingProgress::Failed(error)) if !has_fallback => return Err(error),
                        Some(ListingProgress::Failed(_)) | None => {
                            self.basis = Basis::Records { expires: expiry.stale_expiry() };
                        }
                        Some(ListingProgress::Unsaved) => self.list_directly(),
                        Some(ListingProgress::Abandoned) => {
                            self.basis = Basis::Following(lister.list(&self.folder, PAGES_AHEAD_OF_READER));
                        }
                    }
                }
                Basis::Asking(cursor) if cursor.settled_to() > self.after.as_str() => {
                    let expires = self.asked.plus(expiry.metadata_ttl());
                    return Ok(Settled { to: cursor.settled_to().to_owned(), expires });
                }
                Basis::Asking(cursor) => {
                    let has_fallback = has_fallback(&self.folder).await;
                    match unless_store_is_slow(has_fallback, is_store_out, lister.next_page(cursor)).await {
                        Some(Ok(RecordedPage { is_saved: true, .. })) => {}
                        Some(Ok(RecordedPage { is_saved: false, .. })) => self.list_directly(),
                        Some(Err(error)) if !has_fallback => return Err(error),
                        Some(Err(_)) | None => self.basis = Basis::Records { expires: expiry.stale_expiry() },
                    }
                }
                Basis::Direct(cursor, _) if cursor.settled_to() > self.after.as_str() => {
                    return Ok(Settled { to: cursor.settled_to().to_owned(), expires: expiry.stale_expiry() });
                }
                Basis::Direct(cursor, page) => *page = lister.next_page(cursor).await?.records,
            }
        }
    }
}

/// One folder of a walk, and what is left of its latest batch.
struct Level {
    reader: FolderReader,
    batch: std::vec::IntoIter<DirEntry>,
}

/// Every entry below a folder, depth first, each folder before its contents.
pub struct Walk {
    levels: Vec<Level>,
    read_filter: Option<ReadFilter>,
    /// Entries that the filter could not judge.
    failed: Vec<(SourcePath, NamespaceError)>,
}

impl Walk {
    pub(super) fn new(root: FolderReader) -> Self {
        Self {
            levels: vec![Level { reader: root, batch: Vec::new().into_iter() }],
            read_filter: None,
            failed: Vec::new(),
        }
    }

    pub fn filtered_by(self, read_filter: ReadFilter) -> Self {
        Self { read_filter: Some(read_filter), ..self }
    }

    /// Like `next`, and then as many more entries as have been read already.
    pub async fn next_batch(&mut self) -> Option<Vec<(SourcePath, Result<DirEntry>)>> {
        let mut entries = vec![self.next().await?];
        entries.extend(std::iter::from_fn(|| self.next_in_batch()).map(|(path, entry)| (path, Ok(entry))));
        Some(entries)
    }

    fn next_in_batch(&mut self) -> Option<(SourcePath, DirEntry)> {
        let Level { reader, batch } = self.levels.last_mut()?;
        let entry = batch.next()?;
        let path = reader.folder.child(&entry.name);
        if entry.info.is_folder() {
            let reader = FolderReader::new(reader.services.clone(), path.clone(), reader.asked, Freshness::Cached);
            self.levels.push(Level { reader, batch: Vec::new().into_iter() });
        }
        Some((path, entry))
    }

    /// After an error the walk goes on, without the folder that failed.
    pub async fn next(&mut self) -> Option<(SourcePath, Result<DirEntry>)> {
        // Batches come from memory, so a long walk would otherwise never let its task be cancelled.
        tokio::task::coop::consume_budget().await;
        loop {
            if let Some((path, error)) = self.failed.pop() {
                return Some((path, Err(error)));
            }
            if let Some((path, entry)) = self.next_in_batch() {
                return Some((path, Ok(entry)));
            }
            let Level { reader, batch } = self.levels.last_mut()?;
            match reader.next(WALK_BATCH).await {
                Ok(entries) if entries.is_empty() => {
                    self.levels.pop();
                }
                Ok(mut entries) => {
                    if let Some(read_filter) = &self.read_filter {
                        entries = read_filter.apply(&reader.folder, entries, &mut self.failed).await;
                    }
                    *batch = entries.into_iter();
                }
                Err(error) => return Some((self.levels.pop()?.reader.folder, Err(error))),
            }
        }
    }
}
