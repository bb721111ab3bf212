//! The first rows of one queue, in memory. It does no I/O.
//!
//! Rows leave a queue at its front, and RocksDB has to step over each deleted row until it has compacted them away. So
//! a search must not start from the first key every time.

use std::collections::BTreeMap;

use super::records::Position;
use crate::cache::file::CacheKey;
use crate::cache::policy::{FRONT_FILES, Nanos};

/// How many rows are read at a time. A front keeps up to twice as many, and more only for a search that gets past them.
pub const ROWS_PER_READ: usize = 64;

/// One row of a queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queued {
    pub position: Position,
    pub key: CacheKey,
}

/// It has exactly the queue's rows before `unread_from`, less those that have been set aside, and those of open files,
/// which are inserted again when they are closed.
pub struct QueueFront {
    rows: BTreeMap<Position, CacheKey>,
    /// `None` if it has them all.
    unread_from: Option<Position>,
    first_set_aside: Option<Position>,
    /// When a file was last opened that was among the first few.
    pub last_hit: Nanos,
}

impl QueueFront {
    pub fn new(last_hit: Nanos) -> Self {
        Self { rows: BTreeMap::new(), unread_from: Some(Position::FIRST), first_set_aside: None, last_hit }
    }

    /// Up to `FRONT_FILES` rows from a position on. The error says from where more must be read first.
    pub fn page(&self, from: Position) -> Result<Vec<Queued>, Position> {
        let rows = self.rows.range(from..).take(FRONT_FILES);
        let page: Vec<Queued> = rows.map(|(&position, &key)| Queued { position, key }).collect();
        match self.unread_from {
            Some(unread_from) if page.len() < FRONT_FILES => Err(unread_from),
            _ => Ok(page),
        }
    }

    /// Takes the next `ROWS_PER_READ` rows of the queue, or all that are left.
    pub fn extend(&mut self, rows: Vec<Queued>) {
        self.unread_from = rows.get(ROWS_PER_READ - 1).map(|last| last.position.next());
        self.rows.extend(rows.into_iter().map(|row| (row.position, row.key)));
    }

    pub fn is_among_first(&self, position: Position) -> bool {
        self.rows.keys().take(FRONT_FILES).any(|first| *first == position)
    }

    /// The queue has got a row.
    pub fn insert(&mut self, Queued { position, key }: Queued) {
        if self.unread_from.is_some_and(|unread_from| position >= unread_from) {
            return;
        }
        self.rows.insert(position, key);
        if self.rows.len() > 2 * ROWS_PER_READ {
            self.unread_from = self.rows.pop_last().map(|(last, _)| last);
        }
    }

    /// The queue has lost a row.
    pub fn remove(&mut self, position: Position) {
        self.rows.remove(&position);
    }

    /// Leaves a row out until `bring_back`, though the queue still has it.
    pub fn set_aside(&mut self, position: Position) {
        self.rows.remove(&position);
        self.first_set_aside = Some(self.first_set_aside.map_or(position, |first| first.min(position)));
    }

    pub fn bring_back(&mut self) {
        let Some(first) = self.first_set_aside.take() else { return };
        self.rows.split_off(&first);
        self.unread_from = Some(self.unread_from.map_or(first, |unread_from| unread_from.min(first)));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::cache::disk::FileId;

    fn row(position: Position) -> Queued {
        Queued { position, key: CacheKey([0; 16]) }
    }

    fn page(front: &mut QueueFront, queue: &BTreeSet<Position>) -> Vec<Position> {
        loop {
            match front.page(Position::FIRST) {
                Ok(page) => return page.into_iter().map(|row| row.position).collect(),
                Err(from) => front.extend(queue.range(from..).take(ROWS_PER_READ).copied().map(row).collect()),
            }
        }
    }

    #[test]
    fn it_shows_the_first_rows_of_the_queue_in_bounded_memory() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut queue = BTreeSet::new();
            let mut front = QueueFront::new(0);
            for id in 0..1500 {
                let first = page(&mut front, &queue);
                match (random.u8(..10), first.first()) {
                    (0 | 1, Some(&first)) => {
                        queue.remove(&first);
                        front.remove(first);
                    }
                    (2, Some(_)) => {
                        first.iter().for_each(|position| front.set_aside(*position));
                        page(&mut front, &queue);
                        front.bring_back();
                    }
                    _ => {
                        let position = Position { rank: (0, random.i64(0..id / 2 + 1)), id: FileId(id as u64) };
                        queue.insert(position);
                        front.insert(row(position));
                    }
                }
                assert!(page(&mut front, &queue).iter().eq(queue.iter().take(FRONT_FILES)), "seed {seed}");
                assert!(front.rows.len() <= 2 * ROWS_PER_READ);
            }
        }
    }
}
