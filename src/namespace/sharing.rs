//! One namespace for a cache group: listings that one node makes for all, and news of changes.

use std::sync::Arc;
use std::time::Duration;

use super::entry::{Kind, SourcePath};
use super::listing::Progress;
use super::names::{self, END, ListedName};
use super::{Namespace, Result};
use crate::clock::Timestamp;
use crate::group::Peer;
use crate::group::wire::{Call, Invalidation, SharedPage};
use crate::paths;
use crate::store::{LINK_SUFFIX, Listed, StoreError};

const NAMES_PER_PAGE: usize = 1000;
const PAGES_AHEAD_OF_PEER: usize = 16;
/// A peer that is itself waiting for a slow store is no faster than asking that store.
const PATIENCE_WITH_LISTER: Duration = Duration::from_secs(10);

fn declined(reason: impl ToString) -> StoreError {
    StoreError::Rejected(reason.to_string())
}

fn page_end(to: String) -> String {
    fail::fail_point!("peer-overshoots-page", |_| format!("{END}x"));
    to
}

impl Namespace {
    /// Names in use are refreshed at half of their TTL, and an older listing would not refresh them.
    fn max_shared_age(&self) -> Duration {
        (self.settings.metadata_ttl / 2).min(self.records.trusted_for())
    }

    pub(super) fn lister_of(&self, folder: &SourcePath) -> Option<Arc<Peer>> {
        let group = self.group.as_ref().filter(|_| !self.max_shared_age().is_zero())?;
        group.view().lister(&folder.source.store.address(&paths::as_folder(&folder.relative)))
    }

    pub(super) async fn page_from_peer(
        &self,
        peer: &Peer,
        folder: &SourcePath,
        after: &str,
    ) -> Option<(SharedPage, Vec<ListedName>)> {
        let address = folder.source.store.address(&paths::as_folder(&folder.relative));
        // A listing from before this node's own would undo that.
        let own_age = self.records.listing(folder).map_or(Duration::MAX, |own| Timestamp::now().since(own.finished));
        let call = Call::List { folder: address, after: after.to_owned(), max_age: self.max_shared_age().min(own_age) };
        let mut page: SharedPage = tokio::time::timeout(PATIENCE_WITH_LISTER, peer.ask(&call)).await.ok()?.ok()?;
        let classify = |(key, version, modified): (String, _, _)| {
            let found = names::classify(&key, &Listed { key: String::new(), version, modified })?;
            Some(names::position(&found.name)).filter(|at| after < at.as_str() && *at <= page.to).and(Some(found))
        };
        let found = page
            .keys
            .drain(..)
            .map(classify)
            .collect::<Option<_>>()
            .filter(|_| *after < *page.to && *page.to <= *names::END)?;
        self.group.as_ref()?.stats.shared_pages.add(1);
        Some((page, found))
    }

    /// What the store has in a folder, from the records if they are recent enough.
    pub async fn page_for_peer(
        self: &Arc<Self>,
        folder: &SourcePath,
        after: &str,
        max_age: Duration,
    ) -> Result<SharedPage> {
        if self.is_frozen(folder) || self.leads_to_pin(folder) {
            return Err(declined("its names are pinned here"));
        }
        if !folder.source.overlay.after(&paths::as_folder(&folder.relative), "", 1).is_empty() {
            return Err(declined("names in it have pending changes here"));
        }
        let (to, listed) = loop {
            let now = Timestamp::now();
            let recent = self.records.listing(folder).filter(|it| {
                self.records.is_trusted(it.started) && it.finished <= now && now.since(it.finished) < max_age
            });
            if let Some(listing) = recent {
                break (END.to_owned(), (listing.started, listing.finished));
            }
            let run = self.list_from(folder, PAGES_AHEAD_OF_PEER, None);
            match run.past(after, PAGES_AHEAD_OF_PEER).await {
                Progress::To(to) => break (to, (run.started(), Timestamp::now())),
                Progress::Failed(error) => return Err(error),
                Progress::Unsaved => return Err(declined("the index cannot be written")),
                Progress::Abandoned => {}
            }
        };
        let rows = self.records.rows(folder, after, &to, NAMES_PER_PAGE).map_err(declined)?;
        let to = rows.keys().nth(NAMES_PER_PAGE - 1).cloned().unwrap_or(to);
        let keys = rows.into_iter().filter_map(|(position, row)| {
            let info = row.info?;
            Some(([position.trim_end_matches('/'), info.kind.suffix()].concat(), info.version, info.modified))
        });
        let to = page_end(to);
        let (now, skipped) = (Timestamp::now(), self.records.listing(folder).map_or(0, |listing| listing.skipped));
        Ok(SharedPage {
            keys: keys.collect(),
            to,
            began_ago: now.since(listed.0),
            ended_ago: now.since(listed.1),
            skipped,
        })
    }

    /// A peer has changed a key. `key.path` is that key, with any slash or link suffix.
    pub async fn apply_invalidation(&self, key: &SourcePath, news: &Invalidation, at: Timestamp) {
        let (source, (folder, last)) = (&key.source, paths::split(&key.relative));
        let (version, modified) = (
            if let Invalidation::Put(version) = news { version.clone() } else { Default::default() },
            Timestamp::now(),
        );
        let found = names::classify(last, &Listed { key: String::new(), version, modified });
        let name = match (news, &found) {
            (Invalidation::Put(_), Some(found)) => found.name.as_str(),
            _ => last.strip_suffix('/').or(last.strip_suffix(LINK_SUFFIX)).unwrap_or(last),
        };
        let path = source.path(&[folder, name].concat());
        if !names::is_valid(name) || self.is_frozen(&path) {
            return;
        }
        let (recorded, confirmed) = self.recorded(&path);
        let is_plain = |kind: Kind| key.relative == path.key(kind);
        let exists = match (news, &recorded) {
            _ if confirmed > at => self.recheck(&path).await.is_ok_and(|row| row.info.is_some()),
            (Invalidation::Put(_), _) if recorded.as_ref().is_none_or(|info| is_plain(info.kind)) => {
                self.record_invalidation(&path, found.as_ref())
            }
            (Invalidation::Deleted, None) => self.record_invalidation(&path, None),
            (Invalidation::Deleted, Some(info)) if info.kind != Kind::Folder && is_plain(info.kind) => {
                self.record_invalidation(&path, None)
            }
            // Other keys bear on this name, such as those in a folder whose marker has gone.
            _ => self.recheck(&path).await.is_ok_and(|row| row.info.is_some()),
        };
        for folder in paths::folders_above(&path.relative).filter(|folder| exists && !folder.is_empty()) {
            let folder = source.path(folder.trim_end_matches('/'));
            if self.recorded(&folder).0.is_none_or(|info| info.kind != Kind::Folder) && names::is_valid(folder.name()) {
                let found = ListedName {
                    name: folder.name().to_owned(),
                    kind: Kind::Folder,
                    version: Default::default(),
                    modified,
                };
                self.record_invalidation(&folder, Some(&found));
            }
        }
    }

    /// Returns whether the name exists.
    fn record_invalidation(&self, path: &SourcePath, found: Option<&ListedName>) -> bool {
        let (_, replaced) = self.records.put_probed(path, found, Timestamp::now());
        replaced.into_iter().for_each(|replaced| self.note_replaced(replaced));
        found.is_some()
    }
}
