//! Reading a range of a table, a page at a time.

use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use super::{Catalog, Result, Table};
use crate::runtime::Blocking;

const PAGE_ROWS: usize = 512;

/// A row as it is stored, with its table's byte in front of the key.
pub(super) struct RawRow {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

/// The keys and values of a range, in order. It ends after an error.
///
/// No lock is held between two rows, so the caller may use the catalog meanwhile. In return it is no snapshot: a row
/// that is written or deleted during the scan may or may not show.
pub struct Scan<'a, V> {
    catalog: &'a Catalog,
    io: &'a Blocking,
    prefix: Vec<u8>,
    /// Where the next page begins. `None` once the last has been read.
    next_key: Option<Vec<u8>>,
    page: std::vec::IntoIter<RawRow>,
    page_rows: usize,
    values: PhantomData<V>,
}

impl<'a, V> Scan<'a, V> {
    pub(super) fn new(catalog: &'a Catalog, io: &'a Blocking, table: &Table<V>, prefix: &[u8]) -> Self {
        let prefix = table.key(prefix);
        let next_key = Some(prefix.clone());
        Self { catalog, io, prefix, next_key, page: Vec::new().into_iter(), page_rows: PAGE_ROWS, values: PhantomData }
    }

    /// Leaves out the keys before `key`.
    pub fn starting_at(mut self, key: &[u8]) -> Self {
        let key = [&self.prefix[..1], key].concat();
        self.next_key = self.next_key.max(Some(key));
        self
    }

    /// For a caller that will stop after about this many, so that no more are read.
    pub fn expecting(mut self, rows: usize) -> Self {
        self.page_rows = rows.clamp(1, 4 * PAGE_ROWS);
        self
    }

    fn read_page(&mut self, from: &[u8]) -> Result<()> {
        let page = self.catalog.page(self.io, &self.prefix, from, self.page_rows)?;
        if let Some(last) = page.get(self.page_rows - 1) {
            self.next_key = Some([&last.key[..], &[0]].concat());
        }
        self.page = page.into_iter();
        Ok(())
    }
}

impl<V: DeserializeOwned> Iterator for Scan<'_, V> {
    type Item = Result<(Vec<u8>, V)>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.page.len() == 0 {
            let from = self.next_key.take()?;
            if let Err(error) = self.read_page(&from) {
                return Some(Err(error));
            }
        }
        let RawRow { mut key, value } = self.page.next()?;
        key.remove(0);
        let value = self.catalog.decode(&value);
        if value.is_err() {
            self.next_key = None;
            self.page = Vec::new().into_iter();
        }
        Some(value.map(|value| (key, value)))
    }
}
