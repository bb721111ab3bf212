//! What is cached, and how much more could be.

use serde::{Deserialize, Serialize};

use super::accounts::DiskAccount;
use super::{Cache, CacheKey, Tier};
use crate::clock::Timestamp;
use crate::store::Object;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiskReport {
    pub dir: String,
    pub tier: Tier,
    pub limit_bytes: u64,
    pub capacity_bytes: u64,
    pub used_bytes: u64,
    pub failed: bool,
}

/// How much of one object is cached.
#[derive(Clone, Copy)]
pub struct Residency {
    pub bytes: u64,
    pub tier: Tier,
    pub pinned: bool,
    pub cached_at: Timestamp,
    pub last_opened: Option<Timestamp>,
}

impl Cache {
    pub fn residency(&self, key: CacheKey) -> Option<Residency> {
        let (file, disk, pinned, usage) =
            self.accounts.lock().slot(key).map(|it| (it.file.clone(), it.disk, it.stays(), it.usage))?;
        let bytes = file.state.lock().present_bytes(file.size);
        Some(Residency {
            bytes,
            tier: self.disk(disk?).tier,
            pinned,
            cached_at: Timestamp(usage.admitted),
            last_opened: (usage.uses > 0).then_some(Timestamp(usage.last_used)),
        })
    }

    pub fn disk_reports(&self) -> Vec<DiskReport> {
        let mut accounts = self.accounts.lock();
        let report = |index| {
            let (disk, account) = (self.disk(index), accounts.disk(index));
            DiskReport {
                dir: disk.folder.path.display().to_string(),
                tier: disk.tier,
                limit_bytes: account.limit,
                capacity_bytes: account.capacity,
                used_bytes: account.used,
                failed: disk.has_failed(),
            }
        };
        self.disk_indexes().map(report).collect()
    }

    /// The tree whose quota an object counts against, and that quota.
    pub fn quota_over(&self, object: &Object) -> Option<(&str, u64)> {
        let rule = self.rules.get(self.rules.class_of(&object.address()));
        Some((&rule.tree, rule.quota_bytes?))
    }

    pub fn files(&self) -> usize {
        self.accounts.lock().files
    }

    pub fn pinned_bytes(&self) -> u64 {
        self.accounts.lock().pinned_bytes
    }

    /// What could be cached if everything that is not pinned were evicted.
    pub fn unpinned_capacity(&self) -> u64 {
        self.sum_over_disks(|disk| disk.capacity).saturating_sub(self.pinned_bytes())
    }

    pub fn limit_bytes(&self) -> u64 {
        self.sum_over_disks(|disk| disk.limit)
    }

    pub fn free_bytes(&self) -> u64 {
        self.sum_over_disks(|disk| disk.capacity.saturating_sub(disk.used))
    }

    fn sum_over_disks(&self, amount: impl Fn(&DiskAccount) -> u64) -> u64 {
        let mut accounts = self.accounts.lock();
        self.disk_indexes().map(|disk| amount(accounts.disk(disk))).sum()
    }
}
