//! Reading a folder in batches: the records, kept fresh, under the overlay.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::entry::{FileInfo, Kind, SourcePath};
use super::inode::{Inode, InodeData};
use super::listing::{Pages, Progress, Run};
use super::names::{self, END};
use super::records::Row;
use super::{Namespace, Result};
use crate::clock::Timestamp;
use crate::store::{Object, Store};

const PAGES_AHEAD_OF_READER: usize = 16;

/// A name, and the node that stands for it if it has local changes.
#[derive(Clone)]
pub struct DirEntry {
    pub name: String,
    pub info: FileInfo,
    pub local: Option<Arc<Inode>>,
    /// How long the kernel may trust it.
    pub expires: Timestamp,
}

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

enum Basis {
    Undecided,
    Records {
        expires: Timestamp,
    },
    Following(Arc<Run>),
    /// The listing under way began too early, so the reader brings the records up to date by itself.
    Asking(Box<Pages>),
    /// The index is out of order, so the reader lists for itself and keeps the current page.
    Direct(Box<Pages>, BTreeMap<String, Row>),
}

pub struct FolderReader {
    namespace: Arc<Namespace>,
    folder: SourcePath,
    /// Any listing that was still valid at this time will do.
    asked: Timestamp,
    freshness: Freshness,
    basis: Basis,
    /// Names up to this position have been returned.
    after: String,
}

impl FolderReader {
    pub(super) fn new(namespace: Arc<Namespace>, folder: SourcePath, asked: Timestamp) -> Self {
        Self { namespace, folder, asked, freshness: Freshness::Cached, basis: Basis::Undecided, after: String::new() }
    }

    pub(super) fn with_freshness(self, freshness: Freshness) -> Self {
        Self { freshness, ..self }
    }

    /// Goes back to just after a name of the latest batch, or the one before it.
    pub fn rewind(&mut self, name: &str) {
        self.after = names::position(name);
    }

    /// About `limit` names; none only at the end.
    pub async fn next(&mut self, limit: usize) -> Result<Vec<DirEntry>> {
        let mut batch = Vec::new();
        while batch.is_empty() && self.after != END {
            let (to, expires) = self.settle().await?;
            // The overlay is read first, because a change enters the records before it leaves there.
            let local =
                self.folder.source.overlay.after(&crate::paths::as_folder(&self.folder.relative), &self.after, limit);
            let rows = match &self.basis {
                Basis::Direct(_, page) => {
                    let later = page.iter().filter(|(at, _)| **at > self.after);
                    later.take(limit).map(|(at, row)| (at.clone(), row.clone())).collect()
                }
                _ => match self.namespace.records.rows(&self.folder, &self.after, &to, limit) {
                    Ok(rows) => rows,
                    Err(_) => {
                        self.list_directly();
                        continue;
                    }
                },
            };
            // Beyond the end of a full batch from either side, the other may be missing something.
            let cut = [rows.keys().nth(limit - 1), local.get(limit - 1).map(|(at, _)| at)];
            let to = cut.into_iter().flatten().fold(&to, Ord::min).clone();
            let mut merged: BTreeMap<_, _> = rows.into_iter().map(|(at, row)| (at, (row.info, None))).collect();
            merged.extend(local.into_iter().map(|(at, inode)| (at, (inode.as_ref().map(|inode| inode.info()), inode))));
            let visible = merged.into_iter().take_while(|(at, _)| *at <= to).filter_map(|(at, (info, local))| {
                Some(DirEntry { name: at.trim_end_matches('/').to_owned(), info: info?, local, expires })
            });
            (batch, self.after) = (visible.collect(), to);
        }
        let subfolders = batch.iter().filter(|entry| entry.info.kind == Kind::Folder);
        self.namespace.record_subfolders(&self.folder, subfolders.map(|entry| entry.name.as_str()));
        Ok(batch)
    }

    fn list_directly(&mut self) {
        self.basis = Basis::Direct(Box::new(Pages::new(self.folder.clone(), Timestamp::now(), None)), BTreeMap::new());
    }

    /// Waits until names after `self.after` are known. Returns how far, and until when they hold.
    async fn settle(&mut self) -> Result<(String, Timestamp)> {
        let namespace = self.namespace.clone();
        let ttl = namespace.settings.metadata_ttl;
        let must_ask = self.freshness != Freshness::Cached;
        let may_fall_back = self.freshness != Freshness::Ask;
        // An outage may be long over, with no request since to show it.
        let is_out = if must_ask { Store::is_failing_now } else { Store::is_down };
        loop {
            match &mut self.basis {
                Basis::Undecided if must_ask => {
                    self.basis = Basis::Following(namespace.list_from(&self.folder, PAGES_AHEAD_OF_READER, None));
                }
                Basis::Following(run) if must_ask && run.started() < self.asked => {
                    self.basis = Basis::Asking(Box::new(Pages::new(self.folder.clone(), Timestamp::now(), None)));
                }
                Basis::Asking(pages) if pages.settled_to() > self.after.as_str() => {
                    return Ok((pages.settled_to().to_owned(), self.asked.plus(ttl)));
                }
                Basis::Asking(pages) => {
                    let has_fallback = may_fall_back && namespace.has_listing(&self.folder);
                    match namespace
                        .unless_store_is_slow_or(is_out, &self.folder, has_fallback, pages.next(&namespace))
                        .await
                    {
                        Some(Ok((_, true))) => {}
                        Some(Ok((_, false))) => self.list_directly(),
                        Some(Err(error)) if !has_fallback => return Err(error),
                        Some(Err(_)) | None => self.basis = Basis::Records { expires: namespace.stale_expiry() },
                    }
                }
                Basis::Undecided => {
                    namespace.record_visit(&self.folder, self.asked);
                    self.basis = match namespace.listing_expiry(&self.folder, self.asked) {
                        Some(expires) => Basis::Records { expires },
                        None => Basis::Following(namespace.list(&self.folder, PAGES_AHEAD_OF_READER)),
                    };
                }
                Basis::Records { expires } => return Ok((END.into(), *expires)),
                Basis::Following(run) => {
                    let run = run.clone();
                    let has_fallback = may_fall_back && namespace.has_listing(&self.folder);
                    let waiting = run.past(&self.after, PAGES_AHEAD_OF_READER);
                    match namespace.unless_store_is_slow_or(is_out, &self.folder, has_fallback, waiting).await {
                        // It has turned out to follow a peer's earlier listing.
                        Some(Progress::To(_)) if must_ask && run.started() < self.asked => {}
                        Some(Progress::To(to)) => return Ok((to, run.started().plus(ttl))),
                        Some(Progress::Failed(error)) if !has_fallback => return Err(error),
                        Some(Progress::Failed(_)) | None => {
                            self.basis = Basis::Records { expires: namespace.stale_expiry() }
                        }
                        Some(Progress::Unsaved) => self.list_directly(),
                        Some(Progress::Abandoned) => {
                            self.basis = Basis::Following(namespace.list(&self.folder, PAGES_AHEAD_OF_READER));
                        }
                    }
                }
                Basis::Direct(pages, _) if pages.settled_to() > self.after.as_str() => {
                    return Ok((pages.settled_to().to_owned(), namespace.stale_expiry()));
                }
                Basis::Direct(pages, page) => *page = pages.next(&namespace).await?.0,
            }
        }
    }
}

/// Every entry below a folder, depth first, each folder before its contents.
pub struct Walk {
    stack: Vec<(FolderReader, std::vec::IntoIter<DirEntry>)>,
}

impl DirEntry {
    /// Where the store has its bytes. `None` for a folder, and for a file that is staged.
    pub fn object(&self, path: &SourcePath) -> Option<Object> {
        match self.local.as_ref().map(|inode| inode.state().content.clone()) {
            _ if self.info.kind == Kind::Folder => None,
            Some(InodeData::Staged(_)) => None,
            Some(InodeData::Elsewhere(at)) => {
                Some(Object { store: path.source.store.clone(), key: at.0, version: at.1 })
            }
            Some(InodeData::Clean(_)) | None => Some(path.object(self.info.kind, self.info.version.clone())),
        }
    }
}

impl Walk {
    pub(super) fn new(root: FolderReader) -> Self {
        Self { stack: vec![(root, Vec::new().into_iter())] }
    }

    /// After an error the walk goes on, without the folder that failed.
    pub async fn next(&mut self) -> Option<(SourcePath, Result<DirEntry>)> {
        // Batches come from memory, so a long walk would otherwise never let its task be cancelled.
        tokio::task::coop::consume_budget().await;
        loop {
            let (reader, batch) = self.stack.last_mut()?;
            if let Some(entry) = batch.next() {
                let path = reader.folder.child(&entry.name);
                if entry.info.kind == Kind::Folder {
                    let inside = FolderReader::new(reader.namespace.clone(), path.clone(), reader.asked);
                    self.stack.push((inside, Vec::new().into_iter()));
                }
                return Some((path, Ok(entry)));
            }
            match reader.next(1000).await {
                Ok(next) if next.is_empty() => drop(self.stack.pop()),
                Ok(next) => *batch = next.into_iter(),
                Err(error) => return Some((self.stack.pop()?.0.folder, Err(error))),
            }
        }
    }
}
