//! Listing ahead of a tree walk. Walkers go depth first in name order, which is the order of folder paths, so the
//! folders to list next are those that follow the one being visited. It does no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::clock::{Instant, Timestamp};
use crate::paths;

/// With the ranges of large folders, this must leave some of a store's requests for metadata to lookups.
const MAX_WINDOW: usize = 48;
/// A visit this soon after a listing is a program's, and a person takes longer.
const PROGRAM_PAUSE: Duration = Duration::from_millis(50);
const MAX_UNVISITED: usize = 100_000;
const WALK_ENDS_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Walker {
    /// The folder that it is in, with its slash.
    at: String,
    /// It accepts any listing that was still valid at this time.
    asked: Timestamp,
}

/// A folder that should be listed now, unless its listing was still valid at `asked`.
#[derive(Debug, PartialEq)]
pub struct DueFolder {
    pub path: String,
    pub asked: Timestamp,
}

/// Follows the walk in one source. Paths are relative to that source.
#[derive(Default)]
pub struct ListAhead {
    /// Folders that a reader has been shown and has not opened, each with whether it has been due already.
    unvisited: BTreeMap<String, bool>,
    walker: Option<Walker>,
    /// For a person it grows with each folder visited, so that two `ls` in a row cost little.
    window: usize,
    last_active: Option<Instant>,
}

impl ListAhead {
    /// A reader has been shown these subfolders.
    pub fn record_shown<'a>(&mut self, parent: &str, names: impl Iterator<Item = &'a str>) {
        self.stay_active();
        self.add(parent, names);
    }

    /// A listing has found these subfolders. This lets the window reach below folders that the walker has not got to.
    pub fn record_listed<'a>(&mut self, parent: &str, names: impl Iterator<Item = &'a str>) {
        if self.unvisited.contains_key(&paths::as_folder(parent)) {
            self.add(parent, names);
        }
    }

    pub fn record_visit(&mut self, folder: &str, asked: Timestamp) {
        let is_program = self.last_active.is_some_and(|at| at.elapsed() < PROGRAM_PAUSE);
        self.stay_active();
        let at = paths::as_folder(folder);
        if self.unvisited.remove(&at).is_some() {
            self.window = if is_program { MAX_WINDOW } else { (self.window * 4).clamp(4, MAX_WINDOW) };
            self.walker = Some(Walker { at, asked });
        }
    }

    /// For a caller that will certainly walk a whole tree.
    pub fn open_window(&mut self) {
        self.stay_active();
        self.window = MAX_WINDOW;
    }

    /// The folders that have come into the window since the last call.
    pub fn take_due(&mut self) -> Vec<DueFolder> {
        let Some(Walker { at, asked }) = self.walker.clone() else { return Vec::new() };
        let mut due = Vec::new();
        for (folder, was_due) in self.unvisited.range_mut(at..).take(self.window) {
            if !std::mem::replace(was_due, true) {
                due.push(DueFolder { path: folder.trim_end_matches('/').to_owned(), asked });
            }
        }
        due
    }

    fn add<'a>(&mut self, parent: &str, names: impl Iterator<Item = &'a str>) {
        let parent = paths::as_folder(parent);
        for name in names.take(MAX_UNVISITED.saturating_sub(self.unvisited.len())) {
            self.unvisited.entry(format!("{parent}{name}/")).or_insert(false);
        }
    }

    fn stay_active(&mut self) {
        if self.last_active.is_some_and(|at| at.elapsed() > WALK_ENDS_AFTER) {
            *self = Self::default();
        }
        self.last_active = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due(ahead: &mut ListAhead) -> Vec<String> {
        ahead.take_due().into_iter().map(|folder| folder.path).collect()
    }

    #[tokio::test(start_paused = true)]
    async fn a_program_gets_the_whole_window_at_its_first_step() {
        let mut ahead = ListAhead::default();
        let names: Vec<String> = (100..200).map(|number| number.to_string()).collect();
        ahead.record_shown("", names.iter().map(String::as_str));
        ahead.record_visit("100", Timestamp::LONG_AGO);
        assert_eq!(due(&mut ahead), names[1..=MAX_WINDOW]);
    }

    #[tokio::test(start_paused = true)]
    async fn one_listing_lists_nothing_ahead_and_a_walk_lists_each_later_folder_once() {
        let mut ahead = ListAhead::default();
        ahead.record_visit("", Timestamp::LONG_AGO);
        ahead.record_shown("", ["a", "b", "c", "d", "e", "f", "g"].into_iter());
        assert_eq!(due(&mut ahead), [""; 0]);
        tokio::time::sleep(PROGRAM_PAUSE).await;
        ahead.record_visit("b", Timestamp::LONG_AGO);
        assert_eq!(due(&mut ahead), ["c", "d", "e", "f"]);
        ahead.record_listed("d", ["inner"].into_iter());
        ahead.record_listed("elsewhere", ["inner"].into_iter());
        ahead.record_visit("c", Timestamp::LONG_AGO);
        assert_eq!(due(&mut ahead), ["d/inner", "g"]);
    }
}
