//! Whose a pending change is.
//!
//! A change belongs to whoever gave it its name. That need not be who wrote its bytes: a user may rename a folder that
//! holds another's private files. So reading or giving up a change takes more than having named it.

use std::sync::Arc;

use super::quarantine::Quarantined;
use super::queue::{Change, ChangeId, ChangeTable, Owner, StagedState};
use crate::namespace::{Access, Kind};
use crate::store::Attributes;
use crate::user::{Permissions, User};

#[derive(Clone, Debug)]
pub struct Authors {
    pub namer: Owner,
    /// Those who are known to have opened its file for writing. The latest comes last.
    writers: Vec<Owner>,
    /// Others may have written the file too, and it is no longer being written.
    may_lack_writers: bool,
    /// Of its staged file, if it has one.
    pub file: Option<Permissions>,
}

impl Authors {
    /// `access` is the source's.
    pub(super) fn new(change: &Change, state: Option<&StagedState>, access: Access) -> Self {
        let file = change.file().map(|_| access.permissions(Kind::of_key(&change.key), change.attributes));
        let writers = state.into_iter().flat_map(|state| state.earlier_writers.iter().chain(&state.writer));
        Self {
            namer: change.owner.clone(),
            writers: writers.cloned().collect(),
            may_lack_writers: state.is_some_and(|state| state.has_unknown_writers && !state.is_open),
            file,
        }
    }

    pub(super) fn of(table: &ChangeTable, id: ChangeId, access: Access) -> Self {
        Self::new(&table[id], table.file_of(&table[id]), access)
    }

    pub(super) fn of_quarantined(lost: &Quarantined, access: Access) -> Self {
        let attributes: Option<Attributes> = lost.record.attributes.map(Into::into);
        let file = Some(access.permissions(Kind::of_key(&lost.key), attributes));
        Self { namer: (&lost.record.owner).into(), writers: Vec::new(), may_lack_writers: true, file }
    }

    /// The one that reports name.
    pub fn main(&self) -> &Owner {
        self.writers.last().unwrap_or(&self.namer)
    }

    /// Whether no other user's work is in it.
    pub fn are_only(&self, uid: u32) -> bool {
        let goes_by_owner = self.writers.is_empty() || self.may_lack_writers;
        self.known().all(|author| author.uid == uid) && (!goes_by_owner || self.file.is_none_or(|file| file.uid == uid))
    }

    pub fn include(&self, uid: u32) -> bool {
        self.known().any(|author| author.uid == uid)
    }

    fn known(&self) -> impl Iterator<Item = &Owner> {
        std::iter::once(&self.namer).chain(&self.writers)
    }

    /// The user who has both written a file and given it its name, and so knows its path.
    pub fn sole_author_of_file(&self) -> Option<u32> {
        Some(self.namer.uid).filter(|uid| self.file.is_some() && self.are_only(*uid))
    }
}

/// Chooses the changes that a `sync` owes somebody: all in which they may have had a part. The default chooses all.
#[derive(Clone, Default)]
pub struct AuthorFilter {
    pub user: Option<Arc<User>>,
    /// A whole name, or its start up to a colon, as `slurm:7` is of `slurm:7:train`.
    pub job: Option<String>,
}

impl AuthorFilter {
    pub fn admits(&self, authors: &Authors) -> bool {
        let may_write = |user: &User| authors.file.is_some_and(|file| file.uid == user.uid || user.may_write(file));
        authors.known().any(|author| self.is_about(author))
            || (authors.may_lack_writers && self.user.as_deref().is_none_or(may_write))
    }

    fn is_about(&self, author: &Owner) -> bool {
        let is_of_job = |job: &str| {
            let rest = author.job.as_ref().and_then(|name| name.strip_prefix(job));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
        };
        self.user.as_ref().is_none_or(|user| user.uid == author.uid) && self.job.as_deref().is_none_or(is_of_job)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(uid: u32, job: &str) -> Owner {
        Owner { uid, job: Some(job.into()) }
    }

    #[test]
    fn a_job_is_chosen_by_its_name_or_by_its_start_up_to_a_colon() {
        let filter = AuthorFilter { user: None, job: Some("slurm:7".into()) };
        let admits = |job| {
            filter.admits(&Authors { namer: owner(1, job), writers: Vec::new(), may_lack_writers: false, file: None })
        };
        assert_eq!(["slurm:7", "slurm:7:train", "slurm:71", "slurm"].map(admits), [true, true, false, false]);
    }

    #[test]
    fn renaming_anothers_file_does_not_make_it_ones_own() {
        let file = Some(Permissions { is_folder: false, mode: 0o600, uid: 2, gid: 2 });
        for writers in [vec![owner(2, "b")], vec![owner(2, "b"), owner(1, "a")], Vec::new()] {
            let authors = Authors { namer: owner(1, "a"), writers, may_lack_writers: false, file };
            assert!(!authors.are_only(1) && !authors.are_only(2));
        }
    }
}
