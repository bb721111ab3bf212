//! Listing ahead of a tree walk. Walkers go depth first in name order, which is the order of
//! folder paths, so the folders to list next are those that follow the one being visited.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Namespace;
use super::entry::{Kind, SourcePath};
use super::records::{Row, tree_key};
use crate::clock::{Instant, Timestamp};

const MAX_WINDOW: usize = 48;
const MAX_UNVISITED: usize = 100_000;
const WALK_ENDS_AFTER: Duration = Duration::from_secs(10);
const PAGES_AHEAD_PER_FOLDER: usize = 4;

#[derive(Default)]
pub struct Frontier {
    /// Folders that a reader has been shown and has not opened, and whether each is being listed.
    unvisited: BTreeMap<Vec<u8>, (SourcePath, bool)>,
    /// Where the walker is, and what age of listing it accepts.
    walker: Option<(Vec<u8>, Timestamp)>,
    /// Grows with each folder visited, so that two `ls` in a row cost little.
    window: usize,
    last_active: Option<Instant>,
}

impl Frontier {
    fn add<'a>(&mut self, parent: &SourcePath, names: impl Iterator<Item = &'a str>) {
        for name in names.take(MAX_UNVISITED.saturating_sub(self.unvisited.len())) {
            let folder = parent.child(name);
            self.unvisited.entry(tree_key(&folder)).or_insert((folder, false));
        }
    }

    fn stay_active(&mut self) {
        if self.last_active.is_some_and(|at| at.elapsed() > WALK_ENDS_AFTER) {
            *self = Self::default();
        }
        self.last_active = Some(Instant::now());
    }

    fn due(&mut self) -> Vec<(SourcePath, Timestamp)> {
        let Some((at, asked)) = self.walker.clone() else { return Vec::new() };
        let window = self.unvisited.range_mut(at..).take(self.window);
        window
            .filter_map(|(_, (folder, started))| (!std::mem::replace(started, true)).then(|| (folder.clone(), asked)))
            .collect()
    }
}

impl Namespace {
    fn advance(self: &Arc<Self>, change: impl FnOnce(&mut Frontier)) {
        let due = {
            let mut frontier = self.frontier.lock();
            change(&mut frontier);
            frontier.due()
        };
        for (folder, asked) in due {
            if self.listing_expiry(&folder, asked).is_none() {
                self.list(&folder, PAGES_AHEAD_PER_FOLDER);
            }
        }
    }

    pub(super) fn record_subfolders<'a>(self: &Arc<Self>, parent: &SourcePath, names: impl Iterator<Item = &'a str>) {
        self.advance(|frontier| {
            frontier.stay_active();
            frontier.add(parent, names);
        });
    }

    pub(super) fn record_visit(self: &Arc<Self>, folder: &SourcePath, asked: Timestamp) {
        self.advance(|frontier| {
            frontier.stay_active();
            let key = tree_key(folder);
            if frontier.unvisited.remove(&key).is_some() {
                frontier.window = (frontier.window * 4).clamp(4, MAX_WINDOW);
                frontier.walker = Some((key, asked));
            }
        });
    }

    /// Lets the window reach below folders that the walker has not got to.
    pub(super) fn record_listed_ahead(self: &Arc<Self>, folder: &SourcePath, rows: &BTreeMap<String, Row>) {
        self.advance(|frontier| {
            if frontier.unvisited.contains_key(&tree_key(folder)) {
                let is_folder = |row: &Row| row.info.as_ref().is_some_and(|info| info.kind == Kind::Folder);
                frontier
                    .add(folder, rows.iter().filter(|(_, row)| is_folder(row)).map(|(at, _)| at.trim_end_matches('/')));
            }
        });
    }

    /// For a caller that will certainly walk a whole tree.
    pub(super) fn open_window(&self) {
        let mut frontier = self.frontier.lock();
        frontier.stay_active();
        frontier.window = MAX_WINDOW;
    }
}
