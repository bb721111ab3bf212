//! Listing one large folder with several requests at once.
//!
//! A store gives the token for a page only with the page before. But most can also start after any key, so ranges
//! further on are listed meanwhile, from guessed keys.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::names::{self, END};
use super::source::Source;
use super::spacing::Spacing;
use crate::clock::Instant;
use crate::runtime::OwnedTask;
use crate::store::{Page, PageToken, Store, StoreError};

/// A range overlaps the one before by half a page on average, so shorter ones would waste more.
const PAGES_PER_RANGE: u64 = 4;
const MAX_PAGES_PER_RANGE: usize = 6;
/// For pages of 1,000 keys.
const BYTES_PER_RANGE: u64 = MAX_PAGES_PER_RANGE as u64 * 200_000;
const MAX_RANGES: u64 = 32;
/// Smaller folders are not worth a request that may be wasted.
const PAGES_BEFORE_RANGES: usize = 3;
const SHORTEST_RANGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Bounds the ranges of all of a source's listings.
#[derive(Clone)]
pub struct RangeBudget(Arc<Semaphore>);

impl RangeBudget {
    pub fn new(memory_bytes: u64) -> Self {
        Self(Arc::new(Semaphore::new((memory_bytes / BYTES_PER_RANGE).clamp(2, MAX_RANGES) as usize)))
    }
}

/// Some pages that are being listed ahead of their turn.
struct RangeAhead {
    /// It has the names after this one, and is meant to reach `until`.
    after: String,
    until: String,
    pages: OwnedTask<Result<Vec<Page>, StoreError>>,
    _permit: OwnedSemaphorePermit,
}

/// The pages of one folder, in order. Only a subfolder can come twice.
///
/// A range is used only once the pages before it have passed its start, so a bad guess costs requests, and never a key.
/// Names here have neither the folder's prefix nor a subfolder's slash: stores differ in where they sort a slash.
pub struct FolderPages {
    source: Arc<Source>,
    prefix: String,
    /// Continues after the latest page.
    token: Option<PageToken>,
    /// The greatest name that has been returned.
    passed: String,
    /// What is left of the range whose turn it is.
    ready: VecDeque<Page>,
    ahead: VecDeque<RangeAhead>,
    spacing: Option<Spacing>,
    returned_pages: usize,
    returned_keys: usize,
    /// Listed twice, or for a range that was dropped.
    wasted_keys: usize,
    slowest_page: Duration,
    has_range_failed: bool,
}

/// Keys that cannot be names are left out, because one that is not UTF-8 may sort otherwise in the store.
fn names_in<'a>(page: &'a Page, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let names = page.items.iter().filter_map(move |item| item.key.strip_prefix(prefix));
    names.map(|name| name.trim_end_matches('/')).filter(|name| names::is_valid(name))
}

fn has_passed(page: &Page, prefix: &str, name: &str) -> bool {
    page.next.is_none() || names_in(page, prefix).any(|listed| listed >= name)
}

async fn list_range(store: Arc<Store>, prefix: String, after: String, until: String) -> Result<Vec<Page>, StoreError> {
    let mut page = store.list_after(&prefix, &format!("{prefix}{after}")).await?;
    let mut pages = Vec::new();
    while pages.len() + 1 < MAX_PAGES_PER_RANGE && !has_passed(&page, &prefix, &until) {
        let next = store.list(&prefix, page.next.as_ref(), None).await?;
        pages.push(std::mem::replace(&mut page, next));
    }
    pages.push(page);
    Ok(pages)
}

impl FolderPages {
    pub fn new(source: Arc<Source>, prefix: String) -> Self {
        Self {
            source,
            prefix,
            token: None,
            passed: String::new(),
            ready: VecDeque::new(),
            ahead: VecDeque::new(),
            spacing: None,
            returned_pages: 0,
            returned_keys: 0,
            wasted_keys: 0,
            slowest_page: Duration::ZERO,
            has_range_failed: false,
        }
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    /// The last page has no `next`.
    pub async fn next(&mut self) -> Result<Page, StoreError> {
        while self.ready.is_empty()
            && let Some(range) = self.ahead.pop_front_if(|range| range.after <= self.passed)
        {
            // A store may fail such requests and no others, and their retries would hold the listing up.
            let limit = SHORTEST_RANGE_TIMEOUT + 2 * MAX_PAGES_PER_RANGE as u32 * self.slowest_page;
            if let Ok(Ok(Ok(pages))) = tokio::time::timeout(limit, range.pages).await {
                self.take_over(pages);
            } else {
                self.has_range_failed = true;
                self.ahead.clear();
            }
        }
        let page = match self.ready.pop_front() {
            Some(page) => page,
            None => {
                let started = Instant::now();
                let page = self.source.store.list(&self.prefix, self.token.as_ref(), None).await?;
                self.slowest_page = self.slowest_page.max(started.elapsed());
                page
            }
        };
        self.record_returned(&page);
        Ok(page)
    }

    /// Goes on with the part of a range that has not been returned, if it has any.
    fn take_over(&mut self, pages: Vec<Page>) {
        let passed = format!("{}{}", self.prefix, self.passed);
        for mut page in pages {
            let listed = page.items.len();
            let is_overtaken = self.ready.is_empty() && !has_passed(&page, &self.prefix, &self.passed);
            page.items.retain(|item| !is_overtaken && item.key > passed);
            self.wasted_keys += listed - page.items.len();
            if !is_overtaken {
                self.ready.push_back(page);
            }
        }
    }

    fn record_returned(&mut self, page: &Page) {
        self.token = page.next.clone();
        let is_short = page.items.len() < self.keys_per_page();
        self.returned_pages += 1;
        self.returned_keys += page.items.len();
        if page.next.is_none() {
            return;
        }
        let mut names: Vec<&str> = names_in(page, &self.prefix).collect();
        names.sort_unstable();
        if let Some(last) = names.last().filter(|last| **last > self.passed.as_str()) {
            self.passed = (*last).to_owned();
        }
        if !is_short {
            self.spacing = Spacing::of(&names);
        }
    }

    fn keys_per_page(&self) -> usize {
        self.returned_keys / self.returned_pages.max(1)
    }

    /// Starts more ranges: one for every two pages returned so far, and none while the guesses are too bad.
    pub fn list_ahead(&mut self, budget: &RangeBudget) {
        let is_possible = self.source.store.lists_from_any_key() && !self.has_range_failed;
        let is_due = is_possible && self.returned_pages >= PAGES_BEFORE_RANGES;
        let Some(spacing) = self.spacing.as_ref().filter(|_| is_due) else { return };
        let within_reach = spacing.advance(&self.passed, 4 * PAGES_PER_RANGE);
        if self.ahead.front().zip(within_reach).is_some_and(|(range, reach)| range.after > reach) {
            // Names lie closer than they seemed to, and the way to these ranges would go page by page.
            self.wasted_keys += self.ahead.len() * PAGES_PER_RANGE as usize * self.keys_per_page();
            self.ahead.clear();
        }
        while self.ahead.len() < self.returned_pages / 2 && self.wasted_keys <= self.returned_keys / 2 {
            let after = match self.ahead.back().filter(|range| range.until > self.passed) {
                Some(range) => Some(range.until.clone()),
                None => spacing.advance(&self.passed, PAGES_PER_RANGE.max(self.ready.len() as u64)),
            };
            let Some(after) = after else { return };
            // The last range of all possible names runs for as long as a range may.
            let until = spacing.advance(&after, PAGES_PER_RANGE).unwrap_or_else(|| END.to_owned());
            let Some(permit) = budget.0.clone().try_acquire_owned().ok().filter(|_| after < until) else { return };
            let listing = list_range(self.source.store.clone(), self.prefix.clone(), after.clone(), until.clone());
            let pages = self.source.tasks.spawn_owned(listing);
            self.ahead.push_back(RangeAhead { after, until, pages, _permit: permit });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use async_trait::async_trait;

    use super::*;
    use crate::namespace::Access;
    use crate::namespace::names::Merger;
    use crate::store::{ByteStream, Checksum, Get, Head, LINK_SUFFIX, Limits, Listed, ObjectVersion, ReadBackend};

    const LATENCY: Duration = Duration::from_millis(100);
    const PREFIX: &str = "folder/";

    #[derive(Clone, Copy, Debug)]
    enum StartAfter {
        Honoured,
        Ignored,
        Refused,
        Failing,
    }

    /// One folder. A page's token is the place of its first key.
    struct Folder {
        /// In the store's order, each with what it sorts as.
        keys: Vec<(String, String)>,
        page_size: usize,
        start_after: StartAfter,
    }

    impl Folder {
        fn new(names: BTreeSet<String>, slash_sorts_as: &str, page_size: usize, start_after: StartAfter) -> Self {
            let key =
                |name: String| (format!("{PREFIX}{}", name.replace('/', slash_sorts_as)), format!("{PREFIX}{name}"));
            let mut keys: Vec<_> = names.into_iter().map(key).collect();
            keys.sort();
            Self { keys, page_size, start_after }
        }

        async fn page(&self, first: usize) -> Result<Page, StoreError> {
            tokio::time::sleep(LATENCY).await;
            let end = self.keys.len().min(first + self.page_size);
            let items = self.keys[first..end].iter().map(|(_, key)| Listed {
                key: key.clone(),
                version: ObjectVersion::new("e", 1),
                ..Listed::default()
            });
            Ok(Page { items: items.collect(), next: (end < self.keys.len()).then(|| PageToken(end.to_string())) })
        }
    }

    #[async_trait]
    impl ReadBackend for Folder {
        async fn list(&self, _: &str, token: Option<&PageToken>, _: Option<usize>) -> Result<Page, StoreError> {
            self.page(token.map_or(0, |token| token.0.parse().unwrap())).await
        }

        fn lists_from_any_key(&self) -> bool {
            true
        }

        async fn list_after(&self, _: &str, key: &str) -> Result<Page, StoreError> {
            match self.start_after {
                StartAfter::Honoured => self.page(self.keys.partition_point(|(order, _)| order.as_str() <= key)).await,
                StartAfter::Ignored => self.page(0).await,
                StartAfter::Failing => Err(StoreError::Unavailable("start-after".into())),
                StartAfter::Refused => Err(StoreError::Unsupported("start-after".into())),
            }
        }

        async fn head(&self, _: &str) -> Result<Head, StoreError> {
            Err(StoreError::NotFound)
        }

        async fn get(&self, _: Get<'_>) -> Result<(ByteStream, Option<Checksum>), StoreError> {
            Err(StoreError::NotFound)
        }
    }

    struct Outcome {
        names: BTreeSet<String>,
        requests: u64,
        round_trips: u32,
    }

    async fn list(folder: Folder) -> Outcome {
        let limits = Limits::new(None, None, 1 << 20);
        let store = Store::new(Box::new(folder), "test://".into(), "test", String::new(), 600 * LATENCY, limits);
        let access = Access { uid: 0, gid: 0, file_mode: 0, folder_mode: 0 };
        let source = Source::new(String::new(), store, true, access, None);
        let budget = RangeBudget::new(30 << 20);
        let mut pages = FolderPages::new(source.clone(), PREFIX.into());
        let mut merger = Merger::default();
        let mut names = BTreeSet::new();
        let started = Instant::now();
        while merger.settled_to != END {
            pages.list_ahead(&budget);
            let page = pages.next().await.unwrap();
            for listed in merger.feed(PREFIX, &page.items, page.next.is_none(), crate::store::KeyOrder::Bytes).unwrap()
            {
                assert!(names.insert(listed.name), "a name came twice");
            }
        }
        let round_trips = started.elapsed().div_duration_f64(LATENCY) as u32;
        Outcome { names, requests: source.store.traffic.lists.get(), round_trips }
    }

    #[tokio::test(start_paused = true)]
    async fn evenly_named_files_are_listed_many_pages_at_a_time() {
        let mut random = fastrand::Rng::with_seed(1);
        let counted: BTreeSet<_> = (0..30_000).map(|number| format!("image-{number:07}.jpg")).collect();
        let hashed = (0..30_000).map(|_| format!("{:016x}", random.u64(..))).collect();
        for names in [counted, hashed] {
            let outcome = list(Folder::new(names.clone(), "/", 100, StartAfter::Honoured)).await;
            assert_eq!(outcome.names, names);
            assert!(outcome.round_trips <= 300 / 5, "{} round trips for 300 pages", outcome.round_trips);
            assert!(outcome.requests <= 300 * 3 / 2, "{} requests for 300 pages", outcome.requests);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_listing_does_not_wait_out_the_retries_of_a_range() {
        let names: BTreeSet<_> = (0..3000).map(|number| format!("{number:07}")).collect();
        let outcome = list(Folder::new(names.clone(), "/", 100, StartAfter::Failing)).await;
        assert_eq!(outcome.names, names);
        assert!(outcome.round_trips < 70, "{} round trips for 30 pages", outcome.round_trips);
    }

    #[tokio::test(start_paused = true)]
    async fn every_name_comes_once_whatever_the_names_and_the_store() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let letters: Vec<char> = "01-.é29az ".chars().take(random.usize(2..=10)).collect();
            let mut keys = BTreeSet::new();
            for _ in 0..random.usize(..600) {
                let length = random.usize(1..9);
                let name: String = (0..length).filter_map(|_| random.choice(&letters)).collect();
                let ending = ["/", "/", LINK_SUFFIX, "\u{7}", "", "", "", ""][random.usize(..8)];
                keys.insert(format!("x{name}{ending}"));
            }
            let name = |key: &String| key.trim_end_matches('/').trim_end_matches(LINK_SUFFIX).to_owned();
            let expected: BTreeSet<String> = keys.iter().map(name).filter(|name| names::is_valid(name)).collect();
            let start_after = [StartAfter::Honoured, StartAfter::Honoured, StartAfter::Ignored, StartAfter::Refused];
            let start_after = start_after[random.usize(..4)];
            let page_size = random.usize(1..20);
            let pages = keys.len().div_ceil(page_size).max(1) as u64;
            let slash_sorts_as = if random.bool() { "/" } else { "\u{1}" };
            let outcome = list(Folder::new(keys, slash_sorts_as, page_size, start_after)).await;
            assert_eq!(outcome.names, expected, "seed {seed}");
            assert!(outcome.requests <= 5 * pages, "seed {seed}: {} requests for {pages} pages", outcome.requests);
        }
    }
}
