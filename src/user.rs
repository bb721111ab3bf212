//! Local users, and what a mode lets them do.
//!
//! The kernel judges each file operation. A command works by path inside the daemon, so it is judged here, by the same
//! rules.

use serde::{Deserialize, Serialize};

/// The extended attribute of a mount's folders that tells a user's command where the daemon listens. The kernel gives
/// one of this namespace to whoever can reach the folder.
pub const SOCKET_ATTRIBUTE: &str = "system.tierfs.socket";

const READ: u32 = 4;
const WRITE: u32 = 2;
const SEARCH: u32 = 1;

/// The ids by which the kernel decides what a process may do with files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// The mode and owner that `stat` shows.
#[derive(Clone, Copy, Debug)]
pub struct Permissions {
    pub is_folder: bool,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl User {
    /// For a folder, this is listing it and reaching its entries.
    pub fn may_read(&self, target: Permissions) -> bool {
        self.may(if target.is_folder { READ | SEARCH } else { READ }, target)
    }

    pub fn may_write(&self, file: Permissions) -> bool {
        self.may(WRITE, file)
    }

    /// By writing to it, or by renaming another file over it.
    pub fn may_replace(&self, file: Permissions, folder: Permissions) -> bool {
        let is_protected = folder.mode & libc::S_ISVTX != 0 && ![file.uid, folder.uid].contains(&self.uid);
        self.may_write(file) || (self.may(WRITE | SEARCH, folder) && !is_protected)
    }

    pub fn may_search(&self, folder: Permissions) -> bool {
        self.may(SEARCH, folder)
    }

    /// Only the first class that the user is in counts, even if a later one would allow more.
    fn may(&self, wanted: u32, target: Permissions) -> bool {
        let granted = if target.uid == self.uid {
            target.mode >> 6
        } else if target.gid == self.gid || self.groups.contains(&target.gid) {
            target.mode >> 3
        } else {
            target.mode
        };
        granted & wanted == wanted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_class_that_a_user_is_in_counts() {
        let user = User { uid: 1, gid: 10, groups: vec![11] };
        let may_read = |mode, uid, gid| user.may_read(Permissions { is_folder: false, mode, uid, gid });
        assert!(may_read(0o400, 1, 99) && may_read(0o040, 2, 10) && may_read(0o040, 2, 11) && may_read(0o004, 2, 99));
        assert!(!may_read(0o044, 1, 10) && !may_read(0o404, 2, 11) && !may_read(0o440, 2, 99));
    }

    #[test]
    fn a_folder_is_read_only_by_those_who_can_both_list_and_search_it() {
        let user = User { uid: 1, gid: 1, groups: Vec::new() };
        let folder = |mode| Permissions { is_folder: true, mode, uid: 0, gid: 0 };
        assert_eq!([0o755, 0o711, 0o744].map(|mode| user.may_read(folder(mode))), [true, false, false]);
        assert!(user.may_search(folder(0o711)));
    }
}
