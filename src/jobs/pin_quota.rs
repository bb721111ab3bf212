//! How much of the cache each of a mount's other users may pin.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::error::JobFailure;
use crate::cache::{Cache, UserPin};
use crate::catalog;
use crate::ledger::{Transfer, TransferKind};
use crate::paths;
use crate::runtime::{Blocking, Pool};
use crate::sync::IoLock;
use crate::volume::Volumes;

const MAX_PINS_PER_USER: usize = 10_000;
const ENFORCE_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug)]
pub enum PinQuotaSize {
    Bytes(u64),
    PercentOfCache(f64),
}

/// What one user has pinned.
#[derive(Debug, Serialize, Deserialize)]
pub struct PinUsage {
    pub user: u32,
    pub pins: u64,
    pub bytes: u64,
    pub quota_bytes: u64,
}

/// One user's pins, by tree.
type PinsByTree = BTreeMap<String, UserPin>;

/// A pin inside another costs nothing more.
fn outermost(pins: &PinsByTree) -> impl Iterator<Item = &UserPin> {
    let is_inside = |tree| paths::folders_above(tree).any(|above| pins.contains_key(above.trim_end_matches('/')));
    pins.values().filter(move |pin| !is_inside(&pin.tree))
}

fn total_bytes(pins: &PinsByTree) -> u64 {
    outermost(pins).map(|pin| pin.bytes).fold(0, u64::saturating_add)
}

/// A pin is admitted by the size that its tree has then. The tree can grow afterwards, so what is really cached is
/// counted again whenever the pinned bytes have changed.
pub struct PinQuota {
    size: PinQuotaSize,
    volumes: Arc<Volumes>,
    /// Held from reading a user's pins until they have been changed.
    changing: IoLock,
}

impl PinQuota {
    pub fn new(size: PinQuotaSize, volumes: Arc<Volumes>) -> Self {
        Self { size, volumes, changing: IoLock::default() }
    }

    fn cache(&self) -> &Cache {
        &self.volumes.node().cache
    }

    fn quota_bytes(&self) -> u64 {
        match self.size {
            PinQuotaSize::Bytes(bytes) => bytes,
            PinQuotaSize::PercentOfCache(percent) => {
                (self.cache().totals().limit_bytes() as f64 * percent / 100.0) as u64
            }
        }
    }

    fn pins_by_user(&self) -> BTreeMap<u32, PinsByTree> {
        let mut by_user = BTreeMap::<u32, PinsByTree>::new();
        for pin in self.cache().pins().of_users() {
            by_user.entry(pin.uid).or_default().insert(pin.tree.clone(), pin);
        }
        by_user
    }

    /// Of each user who has a pin.
    pub fn usage(&self) -> Vec<PinUsage> {
        let usage = |(user, pins): (u32, PinsByTree)| PinUsage {
            user,
            pins: pins.len() as u64,
            bytes: total_bytes(&pins),
            quota_bytes: self.quota_bytes(),
        };
        self.pins_by_user().into_iter().map(usage).collect()
    }

    /// Makes all of the pins, which are of the user `uid`, or none.
    pub fn pin(&self, io: &Blocking, uid: u32, new: Vec<UserPin>) -> Result<(), JobFailure> {
        let _changing = self.changing.exclusive(io);
        let mut pins = self.pins_by_user().remove(&uid).unwrap_or_default();
        pins.extend(new.iter().map(|pin| (pin.tree.clone(), pin.clone())));
        if pins.len() > MAX_PINS_PER_USER {
            return Err(JobFailure::TooManyPins { limit: MAX_PINS_PER_USER });
        }
        let needed = total_bytes(&pins);
        let quota = self.quota_bytes();
        if needed > quota {
            return Err(JobFailure::OverPinQuota { needed: ByteSize(needed), quota: ByteSize(quota) });
        }
        Ok(self.cache().pin_for_users(io, new)?)
    }

    /// Never returns.
    pub async fn enforce_for_ever(&self) {
        let mut checked_at_bytes = 0;
        loop {
            tokio::time::sleep(ENFORCE_EVERY).await;
            let pinned_bytes = self.cache().pinned_bytes();
            if pinned_bytes == checked_at_bytes || pinned_bytes <= self.quota_bytes() {
                continue;
            }
            match Pool::Background.run(|io| self.enforce(io)).await {
                // A pin inside one that has ended counts by itself from now on.
                Ok(true) => {}
                Ok(false) => checked_at_bytes = pinned_bytes,
                Err(error) => tracing::warn!(%error, "cannot hold the users' pins to their quota"),
            }
        }
    }

    /// Of a user who is over the quota, it ends the pins that have grown most. True if it has ended any.
    fn enforce(&self, io: &Blocking) -> catalog::Result<bool> {
        let mut has_ended_any = false;
        let _changing = self.changing.exclusive(io);
        for pins in self.pins_by_user().into_values() {
            let mut measured = Vec::new();
            for pin in outermost(&pins) {
                measured.push((self.cache().bytes_within(io, &pin.tree)?, pin));
            }
            measured.sort_by_key(|(bytes, pin)| bytes.saturating_sub(pin.bytes));
            let mut total: u64 = measured.iter().map(|(bytes, _)| bytes).sum();
            while total > self.quota_bytes()
                && let Some((bytes, grown)) = measured.pop()
            {
                self.end(io, grown)?;
                total -= bytes;
                has_ended_any = true;
            }
        }
        Ok(has_ended_any)
    }

    fn end(&self, io: &Blocking, grown: &UserPin) -> catalog::Result<()> {
        self.cache().unpin_for_users(io, |pin| pin.uid == grown.uid && pin.tree == grown.tree)?;
        tracing::warn!(user = grown.uid, tree = grown.tree, "ended a pin that had outgrown its user's quota");
        let transfer = Transfer {
            paths: self.volumes.paths_within(&grown.tree).iter().map(|tree| tree.path.in_mount()).collect(),
            source: "pinned".into(),
            destination: "cache".into(),
            user: Some(grown.uid),
            ..Transfer::begin(TransferKind::Eviction, None)
        };
        let reason = format!("the pin was ended, since it had outgrown the quota of {}", ByteSize(self.quota_bytes()));
        self.volumes.node().ledger.record(io, transfer.unless(Some(reason)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_inside_another_is_not_counted_twice() {
        let pin =
            |(tree, bytes): (&str, u64)| (tree.into(), UserPin { tree: tree.into(), uid: 1, expires: None, bytes });
        let pins = [("s3://b/set", 10), ("s3://b/set/part", 4), ("s3://b/set2", 100)].map(pin).into();
        assert_eq!(total_bytes(&pins), 110);
    }
}
