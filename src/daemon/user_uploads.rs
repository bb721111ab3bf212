//! The pending changes of one of a mount's other users.

use std::io;
use std::os::unix::fs::FileExt;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::requests::{RequestError, Result, trees_at};
use super::status::{self, backlog};
use super::trees::TreeActions;
use crate::control::protocol::Backlog;
use crate::control::request::ReadUpload;
use crate::paths;
use crate::runtime::Pool;
use crate::volume::{UserView, Volumes};
use crate::write::{AuthorFilter, Pending, UploadStatus, WriteError};

const PIECE_BYTES: usize = 1 << 20;
const OUT_OF_SIGHT: &str = "a change that is another node's, or that you may not see";

/// No path that the user gives is judged, since a reply says the same of one that is another's as of one that does not
/// exist. The paths in a reply are cut to what the user may list.
pub struct UserUploads<'a> {
    pub volumes: &'a Volumes,
    pub view: &'a UserView,
}

impl UserUploads<'_> {
    fn uid(&self) -> u32 {
        self.view.user().uid
    }

    /// Those that the user has had a part in.
    async fn own(&self, path: &str) -> Result<Vec<Pending>> {
        let mut pending = status::pending(&trees_at(self.volumes, path)?).await;
        pending.retain(|change| change.authors.as_ref().is_some_and(|authors| authors.include(self.uid())));
        let mut redacted = self.redact_all(path, pending).await;
        // Otherwise a user who has renamed another's folder could guess at the names in it.
        redacted.retain(|change| paths::is_within(&change.path, path));
        Ok(redacted)
    }

    async fn redact_all(&self, typed: &str, pending: Vec<Pending>) -> Vec<Pending> {
        let mut redacted = Vec::new();
        for change in pending {
            redacted.push(self.redact(typed, change).await);
        }
        redacted
    }

    async fn redact(&self, typed: &str, mut change: Pending) -> Pending {
        let authors = change.authors.take();
        let is_own_file = authors.as_ref().and_then(|authors| authors.sole_author_of_file()) == Some(self.uid());
        let mut may_read = authors.and_then(|authors| authors.file).is_some_and(|file| self.view.user().may_read(file));
        if !is_own_file {
            let shown = self.view.known_part(&change.path, typed).await;
            if shown != change.path {
                change.path = shown;
                change.bytes = 0;
                // It may have the key in it.
                change.reason = change.reason.map(|_| "its path is not yours to see; ask the mount's owner".into());
                may_read = false;
            }
        }
        if !may_read {
            change.staged_file = None;
        }
        if change.user != Some(self.uid()) {
            change.job = None;
        }
        if let Some(other) = &change.waiting_for
            && self.view.known_part(other, typed).await != *other
        {
            change.waiting_for = Some(OUT_OF_SIGHT.into());
        }
        if change.state == UploadStatus::Held {
            change.waiting_for = Some(OUT_OF_SIGHT.into());
            change.reason = Some("it waits for another node, which is unreachable or has a stuck change".into());
        }
        change
    }

    pub async fn list(&self, path: &str, max_listed: usize) -> Result<Backlog> {
        Ok(backlog(self.own(path).await?, max_listed))
    }

    /// A path that the user cannot reach is widened to a folder that they can, so that the outcome does not depend on
    /// the names below that.
    pub async fn sync(&self, path: &str, job: Option<String>) -> Result<Backlog> {
        let path = &paths::normalize(path).ok_or(RequestError::OutsideMount)?;
        trees_at(self.volumes, path)?;
        let known = self.view.known_part(path, path).await;
        let tree = if known == *path { path } else { paths::split(&known).0 };
        let filter = AuthorFilter { user: Some(self.view.user().clone()), job };
        let left = TreeActions::left_after_sync(&trees_at(self.volumes, tree)?, &filter).await;
        Ok(TreeActions::sync_report(self.redact_all(path, left).await))
    }

    pub async fn retry(&self, path: &str) -> Result<u64> {
        let mut retried = 0;
        if !self.own(path).await?.is_empty() {
            for tree in trees_at(self.volumes, path)? {
                let Ok(writer) = tree.volume.writer() else { continue };
                retried += writer.retry(&tree.path.relative, Some(self.view.user())).await? as u64;
            }
        }
        self.check_resolved(path, "retry a change that holds another user's work, or would replace their file").await?;
        Ok(retried)
    }

    /// Says why a change has been passed over.
    async fn check_resolved(&self, path: &str, owners_part: &'static str) -> Result<()> {
        let is_left = self.own(path).await?.iter().any(|change| change.state == UploadStatus::Conflict);
        if is_left { Err(RequestError::OwnerOnly(owners_part)) } else { Ok(()) }
    }

    /// A source that refuses does not stop the others.
    pub async fn discard(&self, path: &str) -> Result<u64> {
        let mut outcomes = Vec::new();
        if !self.own(path).await?.is_empty() {
            for tree in trees_at(self.volumes, path)? {
                let Ok(writer) = tree.volume.writer() else { continue };
                outcomes.push(writer.discard(&tree.path.relative, Some(self.uid())).await);
            }
        }
        self.volumes.kernel().caught_up().await;
        match outcomes.into_iter().sum::<Result<usize, WriteError>>() {
            Err(WriteError::ChangeNeeded { path: kept, needed_by }) => {
                let needed_by = self.view.known_part(&needed_by, path).await;
                Err(WriteError::ChangeNeeded { path: self.view.known_part(&kept, path).await, needed_by }.into())
            }
            Err(error) => Err(error.into()),
            Ok(discarded) => {
                self.check_resolved(path, "discard a change that holds another user's work").await?;
                Ok(discarded as u64)
            }
        }
    }

    pub async fn read(&self, request: ReadUpload) -> Result<String> {
        let mut readable = self.own(&request.path).await?.into_iter().filter_map(|change| change.staged_file);
        let staged_file = readable.find(|file| *file == request.staged_file).ok_or(RequestError::NotFound)?;
        let read = || {
            let mut piece = vec![0; PIECE_BYTES];
            let length = std::fs::File::open(&staged_file)?.read_at(&mut piece, request.offset)?;
            io::Result::Ok(BASE64_STANDARD.encode(&piece[..length]))
        };
        Pool::Background.run(|io| io.run(read)).await.map_err(RequestError::StagedFile)
    }
}
