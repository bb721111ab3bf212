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

/// The rest of a `path` that lies below `tree`: `c/d` for `a/b/c/d` and `a/b`.
pub fn below<'a>(path: &'a str, tree: &str) -> &'a str {
    debug_assert!(is_within(path, tree));
    let rest = path.strip_prefix(tree).unwrap_or_default();
    rest.strip_prefix('/').unwrap_or(rest)
}

/// The folders above `path`, nearest first, each with its slash, ending with the root.
pub fn folders_above(path: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(parent(path), |folder| parent(folder))
}

fn parent(path: &str) -> Option<&str> {
    if path.is_empty() { None } else { Some(split(path).0) }
}

/// Resolves `.`, `..` and doubled slashes. `None` if the path climbs out of its root.
pub fn normalize(path: &str) -> Option<String> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => {
                names.pop()?;
            }
            name => names.push(name),
        }
    }
    Some(names.join("/"))
}

/// Escapes control characters, so that a name cannot steer a terminal or forge a log line.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            printable.extend(character.escape_default());
        } else {
            printable.push(character);
        }
    }
    printable
}

pub const MAX_NAME_BYTES: usize = 255;
/// Sorts after every name, since none may start with it.
pub const LAST_NAME: &str = "\u{10ffff}\u{10ffff}\u{10ffff}\u{10ffff}";

/// Whether a file or folder in the mount can have this name.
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
    fn the_rest_of_a_path_has_no_leading_slash() {
        assert_eq!(["a/b", "a/b/", ""].map(|tree| below("a/b/c/d", tree)), ["c/d", "c/d", "a/b/c/d"]);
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
