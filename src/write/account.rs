//! Who hears of an attempt's outcome: the ledger, and the cache group.

use super::attempt::{Attempt, Sent, Setback};
use super::change::{Standing, Trouble};
use super::order::path_of;
use super::{Lane, Writer};
use crate::cache::file_hash;
use crate::group::wire::News;
use crate::ledger::Transfer;
use crate::namespace::Content;
use crate::store::{ObjectVersion, StoreError};

fn is_same(earlier: &Trouble, error: &StoreError) -> bool {
    earlier.reason == error.to_string()
        || (earlier.standing == Standing::Retrying && matches!(error, StoreError::Unavailable(_)))
}

impl Writer {
    /// This comes before the change counts as sent, so that peers see it by the time an fsync returns.
    pub(super) async fn account_for(
        &self,
        lane: &Lane,
        attempt: &Attempt,
        outcome: &Result<Sent, Setback>,
        mut transfer: Transfer,
    ) {
        let (store, path) = (&lane.source.store, lane.source.place(path_of(&attempt.key)).in_mount());
        let url = |key: &str| format!("{}/{key}", store.url());
        (transfer.source, transfer.destination) = match &attempt.content {
            None => (url(&attempt.key), "deleted".into()),
            Some(Content::Clean(_)) => (url(&attempt.key), url(&attempt.key)),
            Some(Content::Elsewhere(from)) => (url(&from.0), url(&attempt.key)),
            Some(Content::Staged(file)) => {
                transfer.job = file.job.read().as_deref().map(str::to_owned);
                ("staging".into(), url(&attempt.key))
            }
        };
        transfer.paths = vec![path];
        let news = match outcome {
            // One record stands for all the retries of an outage.
            Err(Setback::Store(error))
                if attempt.earlier_trouble.as_ref().is_none_or(|earlier| !is_same(earlier, error)) =>
            {
                return self.ledger.record(transfer.unless(Some(error.to_string())));
            }
            Err(_) => return,
            Ok(_) if attempt.is_void() => return,
            Ok(Sent::Uploaded(_, uploaded)) if attempt.published == Some(uploaded.published) => return,
            Ok(Sent::Deleted) => News::Deleted,
            Ok(Sent::Folder) => News::Put(ObjectVersion::default()),
            Ok(Sent::Copied(_, version)) => News::Put(version.clone()),
            Ok(Sent::Uploaded(_, uploaded)) => {
                transfer.digest = Some(file_hash(&uploaded.digests).to_string());
                News::Put(uploaded.version.clone())
            }
        };
        if !attempt.key.ends_with('/') {
            self.ledger.record(Transfer {
                files: 1,
                bytes: if let News::Put(version) = &news { version.size } else { 0 },
                ..transfer
            });
        }
        if let Some(group) = &self.group {
            group.announce(store.address(&attempt.key), news).await;
        }
    }
}
