//! Compares two snapshots by content, in one pass.

use std::cmp::Ordering;

use super::{Item, walk_order};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Difference {
    Added,
    Removed,
    Changed,
}

/// Reports files and links. An object that was uploaded again with the same bytes is no difference.
pub fn diff<E>(
    old: impl Iterator<Item = Result<Item, E>>,
    new: impl Iterator<Item = Result<Item, E>>,
    mut report: impl FnMut(Difference, &str),
) -> Result<(), E> {
    let is_file = |item: &Result<Item, E>| !matches!(item, Ok(Item { content: None, .. }));
    let (mut old, mut new) = (old.filter(is_file), new.filter(is_file));
    let (mut before, mut after) = (old.next().transpose()?, new.next().transpose()?);
    loop {
        let identity = |item: &Item| item.content.as_ref().map(|content| (content.is_link, content.hash()));
        let order = match (&before, &after) {
            (None, None) => return Ok(()),
            (Some(before), Some(after)) => walk_order(&before.path, &after.path),
            (before, after) => after.is_some().cmp(&before.is_some()),
        };
        match (order, &before, &after) {
            (Ordering::Less, Some(item), _) => report(Difference::Removed, &item.path),
            (Ordering::Greater, _, Some(item)) => report(Difference::Added, &item.path),
            (_, Some(before), Some(after)) if identity(before) != identity(after) => {
                report(Difference::Changed, &after.path)
            }
            _ => {}
        }
        if order.is_le() {
            before = old.next().transpose()?;
        }
        if order.is_ge() {
            after = new.next().transpose()?;
        }
    }
}
