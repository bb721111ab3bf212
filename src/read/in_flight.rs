//! Which blocks are being fetched, and who waits for them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tokio::sync::watch;

use super::error::{ReadError, Result};
use crate::cache::{Block, BlockIndex, CacheKey};
use crate::store::Principal;
use crate::sync::Mutex;

/// A way to wait for one block, whoever is fetching it. What the store has refused to other credentials says nothing
/// about the waiter's, so a failure of their fetch counts as giving it up.
#[derive(Clone)]
pub struct Arrival {
    block: watch::Receiver<Option<Result<Block>>>,
    end: watch::Receiver<Result<()>>,
    fetched_by: Principal,
    is_foreign: bool,
}

impl Arrival {
    pub fn has_arrived(&self) -> bool {
        self.block.borrow().is_some()
    }

    /// Returns as soon as the block is there, before it is stored. `None` if its fetch was given up.
    pub async fn block(mut self) -> Option<Result<Block>> {
        let outcome = self.block.wait_for(Option::is_some).await.ok()?.clone();
        outcome.filter(|outcome| outcome.is_ok() || !self.is_foreign)
    }

    /// Unlike the arrival itself, this keeps no bytes in memory.
    pub fn into_end(self) -> FetchEnd {
        FetchEnd { end: self.end, is_foreign: self.is_foreign }
    }
}

pub struct FetchEnd {
    end: watch::Receiver<Result<()>>,
    is_foreign: bool,
}

impl FetchEnd {
    /// Returns once the block has been stored, refused, or given up.
    pub async fn wait(mut self) -> Result<()> {
        while self.end.changed().await.is_ok() {}
        if self.is_foreign { Ok(()) } else { self.end.borrow().clone() }
    }
}

/// The blocks of a range that are on their way.
#[derive(Default)]
pub struct Joined {
    /// Those that nobody was fetching, which the caller now must.
    pub own: Vec<InFlightFetch>,
    /// Of all of them.
    pub arrivals: Vec<Arrival>,
}

/// The fetches of a node. A block is in here exactly while its one `InFlightFetch` lives.
#[derive(Default)]
pub struct InFlightFetches(Mutex<HashMap<(CacheKey, BlockIndex), Arrival>>);

impl InFlightFetches {
    /// `is_missing` is asked under this table's lock, so a block that has just been stored is not fetched again.
    pub fn join(
        self: &Arc<Self>,
        key: CacheKey,
        blocks: Range<u64>,
        principal: Principal,
        is_missing: impl Fn(BlockIndex) -> bool,
    ) -> Joined {
        let mut joined = Joined::default();
        let mut table = self.0.lock();
        for index in blocks.map(BlockIndex) {
            if let Some(arrival) = table.get(&(key, index)) {
                joined.arrivals.push(Arrival { is_foreign: arrival.fetched_by != principal, ..arrival.clone() });
            } else if is_missing(index) {
                let block = watch::Sender::new(None);
                let end = watch::Sender::new(Ok(()));
                let arrival = Arrival {
                    block: block.subscribe(),
                    end: end.subscribe(),
                    fetched_by: principal,
                    is_foreign: false,
                };
                table.insert((key, index), arrival.clone());
                joined.own.push(InFlightFetch { table: self.clone(), key, index, block, end });
                joined.arrivals.push(arrival);
            }
        }
        joined
    }
}

/// The duty to fetch one block. If it is dropped undone, those who wait try for themselves.
pub struct InFlightFetch {
    table: Arc<InFlightFetches>,
    key: CacheKey,
    pub index: BlockIndex,
    block: watch::Sender<Option<Result<Block>>>,
    end: watch::Sender<Result<()>>,
}

impl InFlightFetch {
    /// Gives the block to those who wait for it. Keep this until the block is stored too.
    pub fn publish(&self, block: Block) {
        debug_assert_eq!(block.index(), self.index);
        self.block.send_replace(Some(Ok(block)));
    }

    pub fn fail(self, error: &ReadError) {
        self.block.send_replace(Some(Err(error.clone())));
        self.end.send_modify(|end| *end = Err(error.clone()));
    }
}

impl Drop for InFlightFetch {
    fn drop(&mut self) {
        self.table.0.lock().remove(&(self.key, self.index));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_block_is_fetched_once_and_again_only_if_that_fetch_is_given_up() {
        let table = Arc::new(InFlightFetches::default());
        let key = CacheKey::new("store/key", &Default::default());
        let mut first = table.join(key, 0..2, Principal::NODE, |_| true);
        let mut second = table.join(key, 0..3, Principal::NODE, |_| true);
        assert_eq!(second.own.iter().map(|fetch| fetch.index.0).collect::<Vec<_>>(), [2]);
        first.own[0].publish(Block::from_store(BlockIndex(0), "bytes".into()));
        first.own.clear();
        let mut outcomes = second.arrivals.drain(..2).map(|arrival| arrival.block().now_or_never().unwrap());
        assert_eq!(outcomes.next().unwrap().unwrap().unwrap().bytes(), "bytes");
        assert!(outcomes.next().unwrap().is_none());
        assert_eq!(table.join(key, 1..3, Principal::NODE, |_| true).own.len(), 1);
    }
}
