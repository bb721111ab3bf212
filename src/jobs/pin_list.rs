//! What a warm-up will pin.

use super::error::JobFailure;
use super::select::Selected;
use super::spec::{FileSet, PinSpec};
use crate::cache::{UserPin, footprint};

enum PinUnit {
    Nothing,
    Tree,
    File,
}

/// Collects addresses from a pass. Whole trees are pinned, unless globs pick among their files.
pub struct PinList {
    unit: PinUnit,
    addresses: Vec<String>,
    /// What each of them takes on disk.
    bytes: Vec<u64>,
    limit: usize,
}

impl PinList {
    /// It stays empty without a `pin`.
    pub fn new(pin: Option<PinSpec>, files: &FileSet, limit: usize) -> Self {
        let unit = match pin {
            None => PinUnit::Nothing,
            Some(_) if files.has_globs() => PinUnit::File,
            Some(_) => PinUnit::Tree,
        };
        Self { unit, addresses: Vec::new(), bytes: Vec::new(), limit }
    }

    pub fn empty() -> Self {
        Self { unit: PinUnit::Nothing, addresses: Vec::new(), bytes: Vec::new(), limit: 0 }
    }

    pub fn record(&mut self, selected: &Selected) -> Result<(), JobFailure> {
        match (&self.unit, selected) {
            (PinUnit::Tree, Selected::Root(path)) => self.begin(path.address()),
            (PinUnit::File, Selected::File(file)) => self.begin(file.object.address()),
            _ => {}
        }
        if let (Selected::File(file), Some(bytes)) = (selected, self.bytes.last_mut()) {
            *bytes = bytes.saturating_add(footprint(file.size()));
        }
        if self.addresses.len() > self.limit {
            return Err(JobFailure::TooManyPins { limit: self.limit });
        }
        Ok(())
    }

    fn begin(&mut self, address: String) {
        if self.addresses.last() == Some(&address) {
            self.bytes.pop();
        } else {
            self.addresses.push(address);
        }
        self.bytes.push(0);
    }

    pub fn pins_whole_trees(&self) -> bool {
        matches!(self.unit, PinUnit::Tree)
    }

    pub fn for_user(&self, uid: u32, PinSpec { expires }: PinSpec) -> Vec<UserPin> {
        let pin = |(address, &bytes): (&String, &u64)| UserPin {
            tree: address.trim_end_matches('/').to_owned(),
            uid,
            expires,
            bytes,
        };
        self.addresses.iter().zip(&self.bytes).map(pin).collect()
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }
}
