//! Waiting for changes to reach the store. A wait fails, naming the cause, rather than hang.

use std::time::{Duration, Instant};

use super::change::Standing;
use super::order::{MAX_CHAIN, Seq};
use super::queue::Queue;
use super::{Lane, Result, WriteError, Writer};
use crate::namespace::{Node, Place};

/// How long a file that holds things up may stay open, or a node that does stay away.
const PATIENCE_WHEN_STUCK: Duration = Duration::from_secs(3);

struct Wait {
    /// Closes up to this one are waited for.
    through: Seq,
    started: Instant,
    /// When what it depends on was first seen to be stuck.
    stuck_since: Option<Instant>,
}

impl Wait {
    fn new(lane: &Lane) -> Self {
        Self { through: lane.queue.lock().order.tick(), started: Instant::now(), stuck_since: None }
    }

    fn owes(&self, queue: &Queue, key: &str) -> bool {
        queue.order.get(key).and_then(|item| item.owed_since).is_some_and(|since| since <= self.through)
    }

    /// Pushes a change and all that it waits for. An error names the one that cannot go.
    fn push(&mut self, lane: &Lane, queue: &mut Queue, key: &str) -> Result<()> {
        let chain = queue.order.chain(key);
        let mut stuck = (chain.len() == MAX_CHAIN)
            .then(|| (key.to_owned(), Standing::Open, "it waits for changes that wait for it".to_owned()));
        for link in chain {
            let Some(change) = queue.get(&link) else { continue };
            let blame = |standing, reason: &str| WriteError::NotPublished {
                path: lane.source.place(&link).in_mount(),
                standing,
                reason: reason.into(),
            };
            match &change.trouble {
                Some(trouble) if trouble.standing.needs_a_person() || change.troubled_at > self.started => {
                    return Err(blame(trouble.standing, &trouble.reason));
                }
                _ if change.running.is_some() => {}
                _ if change.is_half_written() => {
                    stuck = Some((link, Standing::Open, "it is still open for writing".into()))
                }
                _ if let Some(trouble) = queue.gate.holdup(&link).and_then(|it| it.trouble.clone()) => {
                    stuck = Some((link, Standing::Held, trouble))
                }
                // It failed before this wait began, so it gets another try.
                Some(_) => queue.schedule(&link, Duration::ZERO),
                _ => queue.hurry(&link),
            }
        }
        lane.wake.notify_one();
        let Some((link, standing, reason)) = stuck else {
            self.stuck_since = None;
            return Ok(());
        };
        if self.stuck_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE_WHEN_STUCK {
            return Ok(());
        }
        Err(WriteError::NotPublished { path: lane.source.place(&link).in_mount(), standing, reason })
    }

    /// `key` is asked again after each step, because a rename can move the change.
    async fn until_sent(&mut self, lane: &Lane, key: impl Fn(&Queue) -> Option<String>) -> Result<()> {
        let mut changed = lane.changed.subscribe();
        loop {
            {
                let mut queue = lane.queue.lock();
                let Some(key) = key(&queue).filter(|key| self.owes(&queue, key)) else { return Ok(()) };
                self.push(lane, &mut queue, &key)?;
            }
            let _ = tokio::time::timeout(Duration::from_millis(200), changed.changed()).await;
        }
    }
}

impl Writer {
    pub(super) async fn wait_for_key(&self, lane: &Lane, key: &str) -> Result<()> {
        Wait::new(lane).until_sent(lane, |_| Some(key.to_owned())).await
    }

    pub(super) async fn wait_for_node(&self, lane: &Lane, node: &Node) -> Result<()> {
        let key = |queue: &Queue| match node.staged() {
            Some(staged) => queue.key_of(staged.id),
            None => node.place().filter(|_| !node.state().unlinked).map(|place| place.key(node.kind)),
        };
        Wait::new(lane).until_sent(lane, key).await?;
        // Or a power cut could bring back a record that calls the file unfinished.
        let _ = self.save_durably(lane);
        Ok(())
    }

    /// Waits until a node's pending copy, if it has one, is done.
    pub async fn wait_for_copy(&self, node: &Node) -> Result<()> {
        let (Ok(lane), Some(place)) = (self.lane(node), node.place()) else { return Ok(()) };
        let copy = |queue: &Queue| {
            Some(place.key(node.kind)).filter(|key| queue.order.get(key).is_some_and(|it| it.copy_from.is_some()))
        };
        Wait::new(&lane).until_sent(&lane, copy).await
    }

    /// Makes the renames and unlinks in a folder as durable as `--fsync` says.
    pub async fn fsync_folder(&self, folder: &Node) -> Result<()> {
        let (Ok(lane), Some(place)) = (self.lane(folder), folder.place()) else { return Ok(()) };
        self.save_durably(&lane)?;
        if self.settings.fsync == super::Durability::Local {
            return Ok(());
        }
        let (prefix, mut wait) = (crate::paths::as_folder(&place.path), Wait::new(&lane));
        let keys = self.edit(&lane, |queue| {
            let is_due = |key: &String| {
                crate::paths::split(key).0 == prefix && queue.get(key).is_some_and(|it| !it.writing.is_open)
            };
            let keys: Vec<String> = queue.keys_within(&place.path).into_iter().filter(is_due).collect();
            keys.iter().for_each(|key| queue.hurry(key));
            keys
        });
        for key in keys {
            wait.until_sent(&lane, |_| Some(key.clone())).await?;
        }
        self.save_durably(&lane)
    }

    /// Sends every earlier write at or below `tree` that can be sent. Returns the rest.
    pub async fn sync(&self, tree: &Place) -> Vec<super::Pending> {
        let Some(lane) = self.lane_of(&tree.source) else { return Vec::new() };
        let keys = self.edit(&lane, |queue| {
            let keys = queue.keys_within(&tree.path);
            for key in &keys {
                // Logs and mapped files change without a close to say so.
                let may_have_changed = |change: &super::Change| {
                    !change.is_scratch && change.staged().is_some() && !change.is_half_written()
                };
                if queue.get(key).is_some_and(may_have_changed)
                    && queue.order.get(key).is_some_and(|it| it.owed_since.is_none())
                {
                    queue.close(key);
                }
                match queue.get(key).and_then(|change| change.trouble.as_ref()) {
                    Some(_) => queue.schedule(key, Duration::ZERO),
                    None => queue.hurry(key),
                }
            }
            keys
        });
        let (mut wait, mut keys, mut failed) = (Wait::new(&lane), keys, std::collections::HashSet::new());
        // A rename can move a change to a key that has been passed already, hence the rounds.
        'rounds: while !keys.is_empty() {
            for key in keys {
                match wait.until_sent(&lane, |_| Some(key.clone())).await {
                    // The rest would each take as long to say the same.
                    Err(WriteError::NotPublished { standing: Standing::Retrying, .. })
                        if lane.source.store.is_down() =>
                    {
                        break 'rounds;
                    }
                    Err(_) => drop(failed.insert(key)),
                    Ok(()) => {}
                }
            }
            let queue = lane.queue.lock();
            keys = queue.keys_within(&tree.path);
            keys.retain(|key| wait.owes(&queue, key) && !failed.contains(key));
        }
        let _ = self.save_durably(&lane);
        if !lane.source.store.is_down() {
            self.abort_abandoned(&lane).await;
        }
        tokio::task::block_in_place(|| self.pending_as_of(tree, Some(wait.through)))
    }
}
