//! Whose a pending change is.
//!
//! A change belongs to whoever gave it its name. That need not be who wrote its bytes: a user may rename a folder that
//! holds another's private files. So reading or giving up a change takes more than having named it.

use super::quarantine::Quarantined;
use super::queue::{Change, ChangeId, ChangeTable, Owner};
use crate::namespace::{Access, Kind};
use crate::store::Attributes;
use crate::user::Permissions;

#[derive(Clone, Debug)]
pub struct Authors {
    pub namer: Owner,
    /// Who last opened its file for writing, since the mount.
    writer: Option<Owner>,
    /// Of its staged file, if it has one.
    pub file: Option<Permissions>,
}

impl Authors {
    /// `access` is the source's.
    pub(super) fn new(change: &Change, writer: Option<&Owner>, access: Access) -> Self {
        let file = change.file().map(|_| access.permissions(Kind::of_key(&change.key), change.attributes));
        Self { namer: change.owner.clone(), writer: writer.cloned(), file }
    }

    pub(super) fn of(table: &ChangeTable, id: ChangeId, access: Access) -> Self {
        Self::new(&table[id], table.file_of(&table[id]).and_then(|file| file.writer.as_ref()), access)
    }

    pub(super) fn of_quarantined(lost: &Quarantined, access: Access) -> Self {
        let attributes: Option<Attributes> = lost.record.attributes.map(Into::into);
        let file = Some(access.permissions(Kind::of_key(&lost.key), attributes));
        Self { namer: (&lost.record.owner).into(), writer: None, file }
    }

    /// The one that reports name.
    pub fn main(&self) -> &Owner {
        self.writer.as_ref().unwrap_or(&self.namer)
    }

    /// Whether no other user's work is in it.
    pub fn are_only(&self, uid: u32) -> bool {
        let wrote_it = match &self.writer {
            Some(writer) => writer.uid == uid,
            None => self.file.is_none_or(|file| file.uid == uid),
        };
        self.namer.uid == uid && wrote_it
    }

    /// The user who has both written a file and given it its name, and so knows its path.
    pub fn sole_author_of_file(&self) -> Option<u32> {
        Some(self.namer.uid).filter(|uid| self.file.is_some() && self.are_only(*uid))
    }
}

/// Chooses changes by who has had a part in them. The default chooses all.
#[derive(Clone, Default)]
pub struct AuthorFilter {
    pub user: Option<u32>,
    /// A whole name, or its start up to a colon, as `slurm:7` is of `slurm:7:train`.
    pub job: Option<String>,
}

impl AuthorFilter {
    pub fn admits(&self, authors: &Authors) -> bool {
        std::iter::once(&authors.namer).chain(&authors.writer).any(|author| self.is_about(author))
    }

    fn is_about(&self, author: &Owner) -> bool {
        let is_of_job = |job: &str| {
            let rest = author.job.as_ref().and_then(|name| name.strip_prefix(job));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
        };
        self.user.is_none_or(|uid| uid == author.uid) && self.job.as_deref().is_none_or(is_of_job)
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
        let admits = |job| filter.admits(&Authors { namer: owner(1, job), writer: None, file: None });
        assert_eq!(["slurm:7", "slurm:7:train", "slurm:71", "slurm"].map(admits), [true, true, false, false]);
    }

    #[test]
    fn renaming_anothers_file_does_not_make_it_ones_own() {
        let file = Some(Permissions { is_folder: false, mode: 0o600, uid: 2, gid: 2 });
        for writer in [Some(owner(2, "b")), None] {
            let authors = Authors { namer: owner(1, "a"), writer, file };
            assert!(!authors.are_only(1) && !authors.are_only(2));
        }
    }
}
