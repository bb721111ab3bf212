//! Whether a store files some names under others. Cloudflare R2 composes Unicode (NFC): there, `é` written as `e` and
//! an accent is the same object as `é` written as one character, and is listed as the latter. SeaweedFS turns a
//! backslash into a slash.

use std::sync::OnceLock;

use bytes::Bytes;

use super::error::{Result, found};
use super::object::{Precondition, PutTarget};
use super::{LINK_SUFFIX, Store, Urgency};

/// How far below a folder an object is looked for.
const MOST_LEVELS: usize = 8;

/// Asks only once such a name turns up, and keeps the first clear answer.
pub struct Spelling {
    composes: OnceLock<bool>,
    keeps_backslashes: OnceLock<bool>,
}

impl Spelling {
    pub fn new(may_change_names: bool) -> Self {
        if may_change_names {
            return Self { composes: OnceLock::new(), keeps_backslashes: OnceLock::new() };
        }
        Self { composes: false.into(), keeps_backslashes: true.into() }
    }

    /// `None` if that is not known yet.
    pub fn composes(&self) -> Option<bool> {
        self.composes.get().copied()
    }

    pub fn keeps_backslashes(&self) -> Option<bool> {
        self.keeps_backslashes.get().copied()
    }

    /// This and `ask_about_backslashes` are for a caller who is about to write in `folder`.
    pub async fn ask_about_composing(&self, store: &Store, folder: &str) -> Result<bool> {
        if let Some(composes) = self.composes() {
            return Ok(composes);
        }
        let composes = is_listed_as(store, folder, "e\u{301}", "\u{e9}").await?;
        Ok(*self.composes.get_or_init(|| composes))
    }

    pub async fn ask_about_backslashes(&self, store: &Store, folder: &str) -> Result<bool> {
        if let Some(keeps) = self.keeps_backslashes() {
            return Ok(keeps);
        }
        let keeps = !is_listed_as(store, folder, "\\x", "/").await?;
        Ok(*self.keeps_backslashes.get_or_init(|| keeps))
    }

    /// Finds out with no write, from a path that the store lists only as `composed`: does it also answer to `given`?
    pub async fn ask_by_reading(&self, store: &Store, given: &str, composed: &str) -> Result<bool> {
        if let Some(composes) = self.composes() {
            return Ok(composes);
        }
        let Some(rest) = object_at_or_below(store, composed).await? else { return Ok(false) };
        let twin = format!("{given}{rest}");
        let version_at = async |key: &str| Result::Ok(found(store.head(key).await)?.map(|head| head.version));
        let before = version_at(&twin).await?;
        // An object that somebody has just written under the other spelling answers too, but it is also listed.
        let is_listed = store.probe(&twin).await?.iter().any(|item| item.key == twin);
        let after = version_at(&twin).await?;
        let original = version_at(&format!("{composed}{rest}")).await?;
        if original.is_none() || before != after {
            // An object has come or gone meanwhile, so the answers prove nothing.
            return Ok(false);
        }
        let composes = after == original && !is_listed;
        Ok(*self.composes.get_or_init(|| composes))
    }
}

/// Writes an empty object in `folder` whose name ends with `written`, and deletes it again. True if a listing has shown
/// it with the ending `listed` meanwhile.
async fn is_listed_as(store: &Store, folder: &str, written: &str, listed: &str) -> Result<bool> {
    let stem = format!("{folder}.tierfs-trial-{:016x}-", fastrand::u64(..));
    let key = format!("{stem}{written}");
    let listed = format!("{stem}{listed}");
    let permit = store.upload_permit(0, Urgency::Awaited).await;
    store.put(&PutTarget::new(&key, Precondition::Anything), Bytes::new(), &permit).await?;
    drop(permit);
    let items = store.probe(listed.trim_end_matches('/')).await;
    store.delete(&key, |_| true).await?;
    let is_listed = items?.iter().any(|item| item.key == listed);
    if is_listed && listed.ends_with('/') {
        store.delete(&listed, |_| true).await?;
    }
    Ok(is_listed)
}

/// What follows `path` in the key of some object that makes it exist.
async fn object_at_or_below(store: &Store, path: &str) -> Result<Option<String>> {
    let rest_of = |key: &str| key.strip_prefix(path).map(str::to_owned);
    let mut rests = store.probe(path).await?.into_iter().filter_map(|item| rest_of(&item.key));
    let mut candidate = rests.find(|rest| ["", LINK_SUFFIX, "/"].contains(&rest.as_str()));
    for _ in 0..MOST_LEVELS {
        let Some(folder) = candidate.take_if(|rest| rest.ends_with('/')) else { return Ok(candidate) };
        let page = store.list(&format!("{path}{folder}"), None, Some(2)).await?;
        candidate = page.items.first().and_then(|item| rest_of(&item.key));
        if candidate.as_ref() == Some(&folder) {
            // The folder's own marker.
            return Ok(candidate);
        }
    }
    Ok(None)
}
