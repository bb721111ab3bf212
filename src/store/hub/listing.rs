//! One paged listing by the Hub.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound;

use http::header::LINK;
use http::{HeaderMap, Method};
use serde::Deserialize;
use url::Url;

use super::client::{HubClient, linked_url, not_the_hubs, read_json};
use super::pauses::Quota;
use crate::paths;
use crate::store::checksum::Checksum;
use crate::store::error::{ProtocolError, Result, StoreError};
use crate::store::object::{Listed, ObjectVersion};
use crate::sync::Mutex;

/// A hundred times what the Hub lets a folder have.
const MAX_ENTRIES: usize = 1_000_000;

/// What a listing is of.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Subject {
    pub commit: String,
    /// It is empty or ends with a slash.
    pub folder: String,
    pub is_recursive: bool,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<LfsEntry>,
}

#[derive(Deserialize)]
struct LfsEntry {
    oid: String,
    size: Option<u64>,
}

#[derive(Default)]
struct Pages {
    /// By key. That of a folder ends with a slash.
    entries: BTreeMap<Box<str>, ObjectVersion>,
    count: usize,
    /// `None` before the first page, and after the last.
    next: Option<Url>,
    /// The hashes of the links that have been given.
    links: HashSet<blake3::Hash>,
}

impl Pages {
    fn is_complete(&self) -> bool {
        self.count > 0 && self.next.is_none()
    }
}

/// The Hub's pages come in an order of its own, so nothing is known to be absent, or to come next, before the last one.
/// A commit never changes, so pages that have arrived are kept whatever becomes of later requests.
pub struct Listing {
    subject: Subject,
    /// Held through a request, and taken before `pages`.
    fetching: tokio::sync::Mutex<()>,
    pages: Mutex<Pages>,
}

impl Listing {
    pub fn new(subject: Subject) -> Self {
        Self { subject, fetching: tokio::sync::Mutex::default(), pages: Mutex::default() }
    }

    pub fn is_complete(&self) -> bool {
        self.pages.lock().is_complete()
    }

    pub fn page_count(&self) -> usize {
        self.pages.lock().count
    }

    pub fn entry_count(&self) -> usize {
        self.pages.lock().entries.len()
    }

    /// Returns once it has one more page, whoever has fetched that, or is complete.
    pub async fn advance(&self, client: &HubClient) -> Result<()> {
        let count = self.page_count();
        let _fetching = self.fetching.lock().await;
        if self.page_count() > count || self.is_complete() {
            return Ok(());
        }
        let Subject { commit, folder, is_recursive } = &self.subject;
        let next = self.pages.lock().next.clone();
        let url = next.map_or_else(|| client.tree_url(commit, folder, *is_recursive), Ok)?;
        let response = match client.follow(Method::GET, url, None, Quota::Api).await {
            Ok(response) => response,
            Err(StoreError::NotFound) if count == 0 && !folder.is_empty() => return self.add_page(Vec::new(), None),
            Err(StoreError::NotFound) => return Err(not_the_hubs("a page of a listing is missing")),
            Err(error) => return Err(error),
        };
        let next = next_link(response.headers()).map(|link| linked_url(response.url(), link)).transpose()?;
        let mut entries = Vec::new();
        for entry in read_json::<Vec<Entry>>(response).await? {
            entries.extend(self.keyed(entry, client)?);
        }
        self.add_page(entries, next)
    }

    /// `None` for what is neither a file nor a folder in the listed one.
    fn keyed(&self, entry: Entry, client: &HubClient) -> Result<Option<(String, ObjectVersion)>> {
        let is_plain = paths::normalize(&entry.path).is_some_and(|path| path == entry.path);
        if !is_plain || entry.path.is_empty() || !entry.path.starts_with(&self.subject.folder) {
            return Ok(None);
        }
        match entry.kind.as_str() {
            "directory" => return Ok(Some((paths::as_folder(&entry.path), ObjectVersion::default()))),
            "file" => {}
            _ => return Ok(None),
        }
        // The `oid` of a file in LFS is that of its pointer.
        let (digest, size) = match entry.lfs {
            Some(lfs) => (lfs.oid, lfs.size.unwrap_or(entry.size)),
            None => (entry.oid, entry.size),
        };
        // The Hub lists a gated repository for anybody, but with its digests hidden.
        if digest.starts_with('*') {
            return Err(client.refusals().gated());
        }
        if Checksum::of_git_object(&digest, size).is_none() {
            return Err(not_the_hubs("a file has no digest"));
        }
        Ok(Some((entry.path, ObjectVersion::new(&digest, size))))
    }

    fn add_page(&self, entries: Vec<(String, ObjectVersion)>, next: Option<Url>) -> Result<()> {
        let mut pages = self.pages.lock();
        if pages.entries.len().max(pages.count) + entries.len() > MAX_ENTRIES {
            return Err(StoreError::Rejected(format!("a folder has more than {MAX_ENTRIES} entries").into()));
        }
        if next.as_ref().is_some_and(|next| !pages.links.insert(blake3::hash(next.as_str().as_bytes()))) {
            return Err(StoreError::Rejected(ProtocolError::RepeatedPage.into()));
        }
        pages.entries.extend(entries.into_iter().map(|(key, version)| (key.into(), version)));
        pages.count += 1;
        pages.next = next;
        Ok(())
    }

    /// Those of the keys that it has so far.
    pub fn find(&self, keys: &[&str]) -> Vec<Listed> {
        let pages = self.pages.lock();
        let find = |key: &str| {
            let (first, version) = pages.entries.range::<str, _>((Bound::Included(key), Bound::Unbounded)).next()?;
            let is_in_folder = key.ends_with('/') && first.starts_with(key);
            let version = if is_in_folder { ObjectVersion::default() } else { version.clone() };
            (is_in_folder || **first == *key).then(|| Listed { key: key.to_owned(), version, ..Listed::default() })
        };
        keys.iter().filter_map(|key| find(key)).collect()
    }

    /// Up to `limit` keys that start with `prefix` and sort after `after`, rolled up at the next slash.
    pub fn after(&self, prefix: &str, after: &str, limit: usize) -> Vec<Listed> {
        let pages = self.pages.lock();
        let mut from = if after.is_empty() { prefix.to_owned() } else { successor(after) };
        let mut items = Vec::new();
        while items.len() < limit
            && let Some((key, version)) =
                pages.entries.range::<str, _>((Bound::Included(from.as_str()), Bound::Unbounded)).next()
            && let Some(rest) = key.strip_prefix(prefix)
        {
            if rest.is_empty() && key.ends_with('/') {
                from = format!("{key}\0");
                continue;
            }
            let item = match rest.find('/') {
                Some(slash) => Listed { key: key[..=prefix.len() + slash].to_owned(), ..Listed::default() },
                None => Listed { key: key.to_string(), version: version.clone(), ..Listed::default() },
            };
            from = successor(&item.key);
            items.push(item);
        }
        items
    }

    /// The key of the largest file that it has so far.
    pub fn largest_file(&self) -> Option<String> {
        let pages = self.pages.lock();
        let files = pages.entries.iter().filter(|(key, _)| !key.ends_with('/'));
        files.max_by_key(|(_, version)| version.size).map(|(key, _)| key.to_string())
    }
}

/// The least key that sorts after a file, or after everything in a folder.
fn successor(key: &str) -> String {
    match key.strip_suffix('/') {
        // This character follows the slash.
        Some(folder) => format!("{folder}0"),
        None => format!("{key}\0"),
    }
}

/// From a header such as `<https://host/path?cursor=a>; rel="next"`.
fn next_link(headers: &HeaderMap) -> Option<&str> {
    let values = headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let mut links = values.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    let is_next = |parameter: &str| {
        let Some((name, relations)) = parameter.split_once('=') else { return false };
        name.trim() == "rel" && relations.split([' ', '"', ',']).any(|relation| relation == "next")
    };
    links.find(|(_, parameters)| parameters.split(';').any(is_next)).map(|(target, _)| target)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_the_link_to_the_next_page_is_followed() {
        let link = |value: &str| next_link(&HeaderMap::from_iter([(LINK, value.parse().unwrap())])).map(str::to_owned);
        assert_eq!(link(r#"</a>; rel="prev", </b?c=1,2;3>; rel="next""#).unwrap(), "/b?c=1,2;3");
        assert_eq!(link("</b>;rel=next, </c>; rel=last").unwrap(), "/b");
        assert_eq!(link(r#"</next>; rel="first""#), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

        #[test]
        fn pages_give_each_rolled_up_key_once_and_in_order(
            keys in prop::collection::btree_set(r"([a0.é]{1,2}/){0,2}[a0.é]{1,2}/?", 0..40),
            prefix in r"([a0.é]/)?[a0.é]?",
            limit in 1..5usize,
        ) {
            let listing = Listing::new(Subject { commit: String::new(), folder: String::new(), is_recursive: true });
            listing.add_page(keys.iter().map(|key| (key.clone(), ObjectVersion::default())).collect(), None).unwrap();
            let mut listed: Vec<String> = Vec::new();
            loop {
                let page = listing.after(&prefix, listed.last().map_or("", String::as_str), limit);
                if page.is_empty() {
                    break;
                }
                listed.extend(page.into_iter().map(|item| item.key));
            }
            let rests = keys.iter().filter(|key| **key != prefix || !key.ends_with('/'));
            let rests = rests.filter_map(|key| key.strip_prefix(&prefix));
            let rolled_up = rests.map(|rest| [&prefix, rest.split_inclusive('/').next().unwrap_or("")].concat());
            prop_assert_eq!(listed, Vec::from_iter(rolled_up.collect::<BTreeSet<_>>()));
        }
    }
}
