//! Reading a folder in batches: the records, kept fresh, under the overlay.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::entry::{Entry, Kind, Place};
use super::listing::{Pages, Progress, Run};
use super::names::{self, END};
use super::node::{Content, Node};
use super::records::Row;
use super::{Namespace, Result};
use crate::clock::Timestamp;
use crate::store::{Object, Store};

const PAGES_AHEAD_OF_READER: usize = 16;

/// A name, and the node that stands for it if it has local changes.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub entry: Entry,
    pub local: Option<Arc<Node>>,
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
    folder: Place,
    /// Any listing that was still valid at this time will do.
    asked: Timestamp,
    freshness: Freshness,
    basis: Basis,
    /// Names up to this position have been returned.
    after: String,
}

impl FolderReader {
    pub(super) fn new(namespace: Arc<Namespace>, folder: Place, asked: Timestamp) -> Self {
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
    pub async fn next(&mut self, limit: usize) -> Result<Vec<Named>> {
        let mut batch = Vec::new();
        while batch.is_empty() && self.after != END {
            let (to, expires) = self.settle().await?;
            // The overlay is read first, because a change enters the records before it leaves there.
            let local =
                self.folder.source.overlay.after(&crate::paths::as_folder(&self.folder.path), &self.after, limit);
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
            let mut merged: BTreeMap<_, _> = rows.into_iter().map(|(at, row)| (at, (row.entry, None))).collect();
            merged.extend(local.into_iter().map(|(at, node)| (at, (node.as_ref().map(|node| node.entry()), node))));
            let visible = merged.into_iter().take_while(|(at, _)| *at <= to).filter_map(|(at, (entry, local))| {
                Some(Named { name: at.trim_end_matches('/').to_owned(), entry: entry?, local, expires })
            });
            (batch, self.after) = (visible.collect(), to);
        }
        let subfolders = batch.iter().filter(|named| named.entry.kind == Kind::Folder);
        self.namespace.note_subfolders(&self.folder, subfolders.map(|named| named.name.as_str()));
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
                    namespace.note_visit(&self.folder, self.asked);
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
    stack: Vec<(FolderReader, std::vec::IntoIter<Named>)>,
}

impl Named {
    /// Where the store has its bytes. `None` for a folder, and for a file that is staged.
    pub fn object(&self, place: &Place) -> Option<Object> {
        match self.local.as_ref().map(|node| node.state().content.clone()) {
            _ if self.entry.kind == Kind::Folder => None,
            Some(Content::Staged(_)) => None,
            Some(Content::Elsewhere(at)) => {
                Some(Object { store: place.source.store.clone(), key: at.0, version: at.1 })
            }
            Some(Content::Clean(_)) | None => Some(place.object(self.entry.kind, self.entry.version.clone())),
        }
    }
}

impl Walk {
    pub(super) fn new(root: FolderReader) -> Self {
        Self { stack: vec![(root, Vec::new().into_iter())] }
    }

    /// After an error the walk goes on, without the folder that failed.
    pub async fn next(&mut self) -> Option<(Place, Result<Named>)> {
        // Batches come from memory, so a long walk would otherwise never let its task be cancelled.
        tokio::task::coop::consume_budget().await;
        loop {
            let (reader, batch) = self.stack.last_mut()?;
            if let Some(named) = batch.next() {
                let place = reader.folder.child(&named.name);
                if named.entry.kind == Kind::Folder {
                    let inside = FolderReader::new(reader.namespace.clone(), place.clone(), reader.asked);
                    self.stack.push((inside, Vec::new().into_iter()));
                }
                return Some((place, Ok(named)));
            }
            match reader.next(1000).await {
                Ok(next) if next.is_empty() => drop(self.stack.pop()),
                Ok(next) => *batch = next.into_iter(),
                Err(error) => return Some((self.stack.pop()?.0.folder, Err(error))),
            }
        }
    }
}
