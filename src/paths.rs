//! Slash-separated relative paths and keys, as text.

/// Splits `a/b/c` into the folder `a/b/` and the name `c`. A trailing slash stays with the name.
pub fn split(path: &str) -> (&str, &str) {
    let without_slash = path.strip_suffix('/').unwrap_or(path);
    path.split_at(without_slash.rfind('/').map_or(0, |slash| slash + 1))
}

/// What every path below `path` starts with: `a/b/` for `a/b`, and nothing for the root.
pub fn as_folder(path: &str) -> String {
    if path.is_empty() || path.ends_with('/') { path.to_owned() } else { format!("{path}/") }
}

/// Whether `path` is `tree` or lies below it.
pub fn is_within(path: &str, tree: &str) -> bool {
    let tree = tree.strip_suffix('/').unwrap_or(tree);
    tree.is_empty() || path.strip_prefix(tree).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// The folders above `path`, nearest first, each with its slash, ending with the root.
pub fn folders_above(path: &str) -> impl Iterator<Item = &str> {
    let parent = |path| Some(path).filter(|path: &&str| !path.is_empty()).map(|path| split(path).0);
    std::iter::successors(parent(path), move |folder| parent(folder))
}

/// Resolves `.`, `..` and doubled slashes. `None` if the path climbs out of its root.
pub fn normalize(path: &str) -> Option<String> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()?),
            name => names.push(name),
        }
    }
    Some(names.join("/"))
}

/// Escapes control characters, so that a name cannot steer a terminal or forge a log line.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub const MAX_NAME_BYTES: usize = 255;
/// Sorts after every name, since none may start with it.
pub const LAST_NAME: &str = "\u{10ffff}\u{10ffff}\u{10ffff}\u{10ffff}";

pub fn is_valid_name(name: &str) -> bool {
    let is_special = matches!(name, "" | "." | "..") || name.starts_with(LAST_NAME);
    !is_special && name.len() <= MAX_NAME_BYTES && !name.contains(|c: char| c == '/' || c.is_ascii_control())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sibling_with_a_longer_name_is_not_within_a_tree() {
        assert!(is_within("a/b", "a") && is_within("a", "a/") && is_within("a", ""));
        assert!(!is_within("ab", "a") && !is_within("a", "a/b"));
    }

    #[test]
    fn folders_above_end_with_the_root() {
        assert_eq!(folders_above("a/b/c").collect::<Vec<_>>(), ["a/b/", "a/", ""]);
        assert_eq!(folders_above("a/b/").collect::<Vec<_>>(), ["a/", ""]);
        assert_eq!(folders_above("").count(), 0);
    }

    #[test]
    fn a_path_cannot_climb_out() {
        assert_eq!(normalize("./a//b/../c/").as_deref(), Some("a/c"));
        assert_eq!(normalize("a/../.."), None);
    }

    #[test]
    fn escape_codes_become_text() {
        assert_eq!(printable("é\u{1b}[2J\n\u{9b}"), "é\\u{1b}[2J\\n\\u{9b}");
    }
}
