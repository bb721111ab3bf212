//! Compares two snapshots by content, in one pass.

use std::cmp::Ordering;

use super::{SnapshotItem, walk_order};

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Difference {
    Added,
    Removed,
    Changed,
}

/// Reports files and links. An object that was uploaded again with the same bytes is no difference.
pub fn diff<E>(
    old: impl Iterator<Item = Result<SnapshotItem, E>>,
    new: impl Iterator<Item = Result<SnapshotItem, E>>,
    mut report: impl FnMut(Difference, &str),
) -> Result<(), E> {
    let is_file = |item: &Result<SnapshotItem, E>| !matches!(item, Ok(SnapshotItem { content: None, .. }));
    let mut old = old.filter(is_file);
    let mut new = new.filter(is_file);
    let mut before = old.next().transpose()?;
    let mut after = new.next().transpose()?;
    loop {
        let order = match (&before, &after) {
            (None, None) => return Ok(()),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (Some(before), Some(after)) => walk_order(&before.path, &after.path),
        };
        match (order, &before, &after) {
            (Ordering::Less, Some(item), _) => report(Difference::Removed, &item.path),
            (Ordering::Greater, _, Some(item)) => report(Difference::Added, &item.path),
            (Ordering::Equal, Some(before), Some(after)) if !have_same_content(before, after) => {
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

fn have_same_content(item: &SnapshotItem, other: &SnapshotItem) -> bool {
    match (&item.content, &other.content) {
        (Some(content), Some(other)) => content.is_link == other.is_link && content.hash() == other.hash(),
        (None, None) => true,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::Difference::{Added, Changed, Removed};
    use super::*;
    use crate::snapshot::tests::file;

    #[test]
    fn only_names_and_bytes_make_a_difference() {
        let folder = SnapshotItem { path: "e".into(), content: None };
        let old = [file("a", 1, "x"), file("b", 1, "x"), file("c", 1, "x"), folder];
        let new = [file("b", 1, "uploaded again"), file("c", 0, "x"), file("d", 1, "x")];
        let mut found = Vec::new();
        let record = |difference, path: &str| found.push((difference, path.to_owned()));
        diff::<()>(old.into_iter().map(Ok), new.into_iter().map(Ok), record).unwrap();
        assert_eq!(found, [(Removed, "a".into()), (Changed, "c".into()), (Added, "d".into())]);
    }
}
