//! A repository of the Hugging Face Hub, at one commit.
//!
//! | type | owns |
//! |---|---|
//! | `HubLocation` | what an `hf://` URL names |
//! | `HubBackend` | the commit that is shown, and the few before it |
//! | `Trees`, `Listing` | what the Hub has said of the files of each commit |
//! | `Files` | where the bytes of each file come from, and checking the answers |
//! | `HubClient` | requests, redirects, and who may see the token |
//! | `Token`, `Pauses` | the user's token, and the waits that the Hub has asked for |
//!
//! A file's version is its digest, and its address has no revision in it. So the cache keeps one copy of a file for all
//! the commits that have it at the same path.

mod client;
mod connect;
mod files;
mod listing;
mod location;
mod pauses;
mod refusal;
mod token;
mod trees;

use std::collections::VecDeque;
use std::time::Duration;

use async_trait::async_trait;

use client::HubClient;
pub use connect::{build_backend, build_backend_at, identity, show_first_commit, with_advice};
use files::Files;
pub use location::{HubLocation, HubUrlError};
use trees::Trees;

use super::LINK_SUFFIX;
use super::backend::{ByteStream, Commit, Get, ReadBackend, Repository};
use super::checksum::Checksum;
use super::error::{Result, StoreError};
use super::object::{Head, Listed, Metadata, ObjectVersion, Page, PageToken};
use crate::clock::Instant;
use crate::paths;
use crate::sync::Mutex;

const KEYS_PER_PAGE: usize = 1000;
/// A file that stays open through this many moves to another commit can still be read.
const EARLIER_COMMITS: usize = 3;

#[derive(Default)]
struct History {
    /// Its id is empty only until its `StoreBuilder` hands it out.
    shown: Commit,
    /// The ids of those that were shown before, the latest first.
    earlier: VecDeque<String>,
}

struct HubBackend {
    location: HubLocation,
    client: HubClient,
    trees: Trees,
    files: Files,
    history: Mutex<History>,
    longest_pause: Duration,
}

/// Where a listing goes on: after a key. The count only makes each token differ from the one before, since pages are
/// empty until the Hub has given all of the folder.
#[derive(Default)]
struct Position<'a> {
    count: u64,
    after: &'a str,
}

impl<'a> Position<'a> {
    fn of(token: &'a PageToken) -> Option<Self> {
        let (count, after) = token.0.split_once(' ')?;
        Some(Self { count: count.parse().ok()?, after })
    }

    fn next(&self, after: &str) -> PageToken {
        PageToken(format!("{} {after}", self.count + 1))
    }
}

impl HubBackend {
    /// Whichever of the keys exist in the commit that is shown when this returns. They must be in one folder.
    async fn find(&self, keys: &[&str]) -> Result<(Commit, Vec<Listed>)> {
        loop {
            let commit = self.commit();
            let mut items = self.trees.find(&self.client, &commit.id, keys).await?;
            if commit.id == self.commit().id {
                for item in &mut items {
                    item.modified = commit.made;
                }
                return Ok((commit, items));
            }
        }
    }

    /// The id of a commit that has this version at this key.
    async fn commit_with(&self, get: &Get<'_>) -> Result<String> {
        let candidates: Vec<String> = match get.version_id {
            Some(id) if location::is_commit_id(id) => vec![id.to_owned()],
            Some(_) => Vec::new(),
            None => {
                let history = self.history.lock();
                [&history.shown.id].into_iter().chain(&history.earlier).cloned().collect()
            }
        };
        for id in candidates {
            match self.trees.find(&self.client, &id, &[get.key]).await {
                Ok(items) if items.iter().any(|item| item.version == *get.version) => return Ok(id),
                Ok(_) => {}
                // Rewriting a repository's history removes its old commits.
                Err(StoreError::Rejected(_)) if id != self.commit().id => {}
                Err(error) => return Err(error),
            }
        }
        Err(StoreError::Changed)
    }
}

#[async_trait]
impl ReadBackend for HubBackend {
    /// It sends at most one request, so a huge folder never outlasts the deadline of an attempt.
    async fn list(&self, prefix: &str, token: Option<&PageToken>, limit: Option<usize>) -> Result<Page> {
        let position = token.and_then(Position::of).unwrap_or_default();
        let folder = &prefix[..prefix.rfind('/').map_or(0, |slash| slash + 1)];
        let commit = self.commit();
        let listing = self.trees.advance(&self.client, &commit.id, folder).await?;
        if !listing.is_complete() || commit.id != self.commit().id {
            return Ok(Page { items: Vec::new(), next: Some(position.next(position.after)) });
        }
        let limit = limit.unwrap_or(KEYS_PER_PAGE).clamp(1, KEYS_PER_PAGE);
        let mut items = listing.after(prefix, position.after, limit + 1);
        let next = (items.len() > limit).then(|| position.next(&items[limit - 1].key));
        items.truncate(limit);
        for item in &mut items {
            item.modified = commit.made;
        }
        Ok(Page { items, next })
    }

    async fn probe(&self, key: &str) -> Result<Vec<Listed>> {
        let (_, items) = self.find(&[key, &format!("{key}{LINK_SUFFIX}"), &paths::as_folder(key)]).await?;
        Ok(items)
    }

    async fn head(&self, key: &str) -> Result<Head> {
        // Git has no directory markers.
        if key.ends_with('/') {
            return Err(StoreError::NotFound);
        }
        let (commit, mut items) = self.find(&[key]).await?;
        let Listed { version, modified, .. } = items.pop().ok_or(StoreError::NotFound)?;
        Ok(Head { version, modified, metadata: Metadata::default(), version_id: Some(commit.id) })
    }

    async fn get(&self, get: Get<'_>) -> Result<(ByteStream, Option<Checksum>)> {
        let body = self.files.get(&self.client, &get, || self.commit_with(&get)).await?;
        Ok((body, self.checksum_in(get.version).filter(|_| get.wants_checksum)))
    }

    fn checksum_in(&self, version: &ObjectVersion) -> Option<Checksum> {
        Checksum::of_git_object(version.etag(), version.size)
    }

    /// A listing would come from memory, and prove nothing.
    async fn ping(&self, _prefix: &str) -> Result<()> {
        self.client.revision(&self.commit().id).await?;
        Ok(())
    }

    fn longest_pause(&self) -> Duration {
        self.longest_pause
    }

    async fn renew_credentials(&self, since: Instant) -> bool {
        self.client.token().renew(since).await
    }

    fn repository(&self) -> Option<&dyn Repository> {
        Some(self)
    }
}

#[async_trait]
impl Repository for HubBackend {
    fn commit(&self) -> Commit {
        self.history.lock().shown.clone()
    }

    fn url_at_commit(&self) -> String {
        self.location.at(&self.commit().id).to_string()
    }

    async fn resolve(&self) -> Result<Commit> {
        connect::resolve(&self.client, &self.trees, &self.location).await
    }

    fn show(&self, commit: Commit) {
        let History { shown, earlier } = &mut *self.history.lock();
        let before = std::mem::replace(shown, commit);
        earlier.push_front(before.id);
        earlier.retain(|id| !id.is_empty() && *id != shown.id);
        earlier.truncate(EARLIER_COMMITS);
    }
}
