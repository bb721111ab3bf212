//! Finding the files of a commit with few requests.
//!
//! A request lists up to a thousand entries, either of one folder or of the whole tree. The whole tree is cheaper for a
//! walk, and for a small repository, but a lookup in a huge one must not wait for it. So its first page is always
//! fetched, and each further one only after other folders have cost twice as much. Either way of using a repository
//! then costs at most about three times the fewest requests that it could.

use std::sync::Arc;
use std::time::Duration;

use hashlink::LinkedHashMap;

use super::client::HubClient;
use super::listing::{Listing, Subject};
use crate::clock::Instant;
use crate::store::error::Result;
use crate::store::object::Listed;
use crate::sync::Mutex;

const FOLDERS_PER_PAGE_OF_TREE: usize = 2;
/// A tree with more than this is listed folder by folder.
const MAX_ENTRIES_OF_TREE: usize = 200_000;
/// About 60 MB.
const KEPT_ENTRIES: usize = 300_000;
/// What a listing takes besides its entries, counted in entries.
const LISTING_OVERHEAD: usize = 4;
/// A listing is kept for this long after a use, or two huge ones could keep evicting each other, and never end.
const KEPT_AT_LEAST: Duration = Duration::from_secs(10);

struct Kept {
    listing: Arc<Listing>,
    used: Instant,
    /// What it adds to `Listings::weight`.
    weight: usize,
    /// For a whole tree, how many of its folders have been listed by themselves.
    folders_listed: usize,
}

#[derive(Default)]
struct Listings {
    /// The one that was used longest ago comes first.
    kept: LinkedHashMap<Subject, Kept>,
    weight: usize,
}

impl Listings {
    fn take_up(&mut self, subject: &Subject) -> &mut Kept {
        let now = Instant::now();
        let mut kept = self.kept.remove(subject).unwrap_or_else(|| Kept {
            listing: Arc::new(Listing::new(subject.clone())),
            used: now,
            weight: 0,
            folders_listed: 0,
        });
        self.weight -= kept.weight;
        kept.weight = kept.listing.entry_count() + LISTING_OVERHEAD;
        kept.used = now;
        self.weight += kept.weight;
        while self.weight > KEPT_ENTRIES
            && self.kept.front().is_some_and(|(_, oldest)| oldest.used.elapsed() > KEPT_AT_LEAST)
            && let Some((_, oldest)) = self.kept.pop_front()
        {
            self.weight -= oldest.weight;
        }
        self.kept.entry(subject.clone()).or_insert(kept)
    }
}

/// The listings of one source's folder, at any commit, within a bound on memory. Its lock is taken before a listing's.
pub struct Trees {
    /// The source's folder. It is empty or ends with a slash.
    root: String,
    listings: Mutex<Listings>,
}

impl Trees {
    pub fn new(root: String) -> Self {
        Self { root, listings: Mutex::default() }
    }

    fn whole_tree(&self, commit: &str) -> Subject {
        Subject { commit: commit.to_owned(), folder: self.root.clone(), is_recursive: true }
    }

    /// The listing of the whole tree, with at least one page.
    pub async fn begin(&self, client: &HubClient, commit: &str) -> Result<Arc<Listing>> {
        let tree = self.listings.lock().take_up(&self.whole_tree(commit)).listing.clone();
        if tree.page_count() == 0 {
            tree.advance(client).await?;
        }
        Ok(tree)
    }

    /// The listing that has all of a folder, or else the one to get a page of next.
    fn choose(&self, commit: &str, folder: &str) -> (Subject, Arc<Listing>) {
        let whole_tree = self.whole_tree(commit);
        let own = Subject { commit: commit.to_owned(), folder: folder.to_owned(), is_recursive: false };
        let mut listings = self.listings.lock();
        let has_begun = listings.kept.contains_key(&own);
        let Kept { listing: tree, folders_listed, .. } = listings.take_up(&whole_tree);
        let is_due = *folders_listed >= tree.page_count() * FOLDERS_PER_PAGE_OF_TREE;
        if tree.is_complete() || (is_due && !has_begun && tree.entry_count() < MAX_ENTRIES_OF_TREE) {
            return (whole_tree, tree.clone());
        }
        *folders_listed += usize::from(!has_begun);
        let listing = listings.take_up(&own).listing.clone();
        (own, listing)
    }

    /// Gets nearer to knowing a folder, by at most one request. If the listing is complete, it has all of the folder.
    pub async fn advance(&self, client: &HubClient, commit: &str, folder: &str) -> Result<Arc<Listing>> {
        let (subject, listing) = self.choose(commit, folder);
        if listing.is_complete() {
            return Ok(listing);
        }
        let outcome = listing.advance(client).await;
        let mut listings = self.listings.lock();
        // This also counts what it has gained.
        let kept = listings.take_up(&subject);
        if outcome.is_err() && subject.is_recursive && listing.page_count() > 0 {
            // The rest of the tree only saves requests, so the folders go on without it, and must earn the next try.
            kept.folders_listed = 0;
        } else {
            outcome?;
        }
        Ok(listing)
    }

    /// Stops at the first page that has any of the keys, which must be in one folder. If it is dropped, the next call
    /// goes on from the pages that have arrived.
    pub async fn find(&self, client: &HubClient, commit: &str, keys: &[&str]) -> Result<Vec<Listed>> {
        let folder = keys.first().map_or("", |key| crate::paths::split(key).0);
        let own = Subject { commit: commit.to_owned(), folder: folder.to_owned(), is_recursive: false };
        for subject in [self.whole_tree(commit), own] {
            let listing = self.listings.lock().kept.get(&subject).map(|kept| kept.listing.clone());
            if let Some(items) = listing.map(|listing| listing.find(keys)).filter(|items| !items.is_empty()) {
                return Ok(items);
            }
        }
        loop {
            let listing = self.advance(client, commit, folder).await?;
            // This is asked first, because the last page may arrive in between.
            let is_complete = listing.is_complete();
            let items = listing.find(keys);
            if is_complete || !items.is_empty() {
                return Ok(items);
            }
        }
    }
}
