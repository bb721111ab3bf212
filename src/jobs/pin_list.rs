//! What a warm-up will pin.

use super::error::JobFailure;
use super::select::Selected;
use super::spec::{FileSet, PinSpec};

enum PinUnit {
    Nothing,
    Tree,
    File,
}

/// Collects addresses from a pass. Whole trees are pinned, unless globs pick among their files.
pub struct PinList {
    unit: PinUnit,
    addresses: Vec<String>,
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
        Self { unit, addresses: Vec::new(), limit }
    }

    pub fn empty() -> Self {
        Self { unit: PinUnit::Nothing, addresses: Vec::new(), limit: 0 }
    }

    pub fn record(&mut self, selected: &Selected) -> Result<(), JobFailure> {
        let address = match (&self.unit, selected) {
            (PinUnit::Tree, Selected::Root(path)) => path.address(),
            (PinUnit::File, Selected::File(file)) => file.object.address(),
            _ => return Ok(()),
        };
        if self.addresses.last() != Some(&address) {
            self.addresses.push(address);
        }
        if self.addresses.len() > self.limit {
            return Err(JobFailure::TooManyPins { limit: self.limit });
        }
        Ok(())
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }
}
