//! Refusing a change at once where the credentials only read. It would otherwise be found out at the unmount.

use std::time::Duration;

use super::Result;
use super::queue::FileRole;
use super::shared_queue::SharedQueue;
use crate::clock::Instant;
use crate::paths;
use crate::store::StoreError;

const ALLOWED_FOR: Duration = Duration::from_secs(3600);
/// Python tries to make `__pycache__` for each module that it imports.
const DENIED_FOR: Duration = Duration::from_secs(10);
const MAX_FOLDERS: u64 = 10_000;

#[derive(Clone)]
struct Answer {
    at: Instant,
    denial: Option<StoreError>,
}

/// What the store has said of writing in each folder. The right to write in a folder is taken to cover all below it,
/// so a job pays one request for its whole tree.
pub struct WritePermission(moka::sync::Cache<String, Answer>);

impl Default for WritePermission {
    fn default() -> Self {
        Self(moka::sync::Cache::new(MAX_FOLDERS))
    }
}

impl WritePermission {
    pub fn is_known_to_allow(&self, key: &str) -> bool {
        let allows = |answer: Answer| answer.denial.is_none() && answer.at.elapsed() < ALLOWED_FOR;
        paths::folders_above(key).any(|folder| self.0.get(folder).is_some_and(allows))
    }

    /// For a change to `key`. That of a folder counts as one inside it, since a policy may allow that folder alone.
    pub async fn check(&self, queue: &SharedQueue, key: &str) -> Result<()> {
        let store = &queue.source.store;
        let key = if key.ends_with('/') { [key, "new"].concat() } else { key.to_owned() };
        if self.is_known_to_allow(&key) || store.is_down() || queue.role_of(&key) == FileRole::Scratch {
            return Ok(());
        }
        let (folder, _) = paths::split(&key);
        let mut denial = self.0.get(folder).filter(|it| it.at.elapsed() < DENIED_FOR).and_then(|it| it.denial);
        if denial.is_none() {
            // It is boxed, or every change would carry its size.
            denial = Box::pin(store.write_denial(&key)).await;
            self.0.insert(folder.to_owned(), Answer { at: Instant::now(), denial: denial.clone() });
            if let Some(error) = &denial {
                tracing::warn!(folder = queue.path(folder).in_mount(), %error, "refusing changes: the credentials cannot write there");
            }
        }
        denial.map_or(Ok(()), |error| Err(error.into()))
    }
}
