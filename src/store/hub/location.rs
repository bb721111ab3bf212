//! `hf://` URLs.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};

use crate::paths;

const DEFAULT_REVISION: &str = "main";
const ESCAPED_IN_REVISION: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

/// It never quotes the repository, in whose place a user may have put a token.
#[derive(Debug, thiserror::Error)]
pub enum HubUrlError {
    #[error("a repository of the Hub is written as hf://[datasets/|spaces/]OWNER/NAME[@REVISION][/PATH]")]
    InvalidRepository,
    #[error("the Hub's buckets are not supported; only models, datasets and spaces are")]
    Bucket,
    #[error("the revision after '@' must be a branch, a tag or a commit")]
    InvalidRevision,
    #[error("the path {0:?} holds '//', '.', '..' or a control character")]
    InvalidPath(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RepoKind {
    Model,
    Dataset,
    Space,
}

impl RepoKind {
    /// As the API's paths spell it.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Model => "models",
            Self::Dataset => "datasets",
            Self::Space => "spaces",
        }
    }

    pub fn singular(self) -> &'static str {
        self.plural().trim_end_matches('s')
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RepoId {
    pub kind: RepoKind,
    /// `OWNER/NAME`. It needs no escaping in a URL.
    pub name: String,
}

impl RepoId {
    pub fn new(kind: RepoKind, name: &str) -> Option<Self> {
        let is_valid = |part: &str| {
            !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let (owner, rest) = name.split_once('/')?;
        (is_valid(owner) && is_valid(rest)).then(|| Self { kind, name: name.to_owned() })
    }
}

/// As `hf://` URLs and the Hub's web pages spell it.
impl fmt::Display for RepoId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            RepoKind::Model => formatter.write_str(&self.name),
            kind => write!(formatter, "{}/{}", kind.plural(), self.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct HubLocation {
    pub(super) repo: RepoId,
    revision: Option<String>,
    /// It is empty or ends with a slash.
    pub(super) prefix: String,
}

impl HubLocation {
    pub(super) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or(DEFAULT_REVISION)
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub(super) fn at(&self, revision: &str) -> Self {
        Self { revision: Some(revision.to_owned()), ..self.clone() }
    }

    /// Whether it is `tree` or a folder below that, whatever the revisions are.
    pub fn is_within(&self, tree: &Self) -> bool {
        self.repo == tree.repo && self.prefix.starts_with(&tree.prefix)
    }
}

/// From what follows `hf://`.
impl FromStr for HubLocation {
    type Err = HubUrlError;

    fn from_str(text: &str) -> Result<Self, HubUrlError> {
        let (kind, text) = match text.split_once('/') {
            Some(("models", rest)) => (RepoKind::Model, rest),
            Some(("datasets", rest)) => (RepoKind::Dataset, rest),
            Some(("spaces", rest)) => (RepoKind::Space, rest),
            Some(("buckets", _)) => return Err(HubUrlError::Bucket),
            _ => (RepoKind::Model, text),
        };
        let name_starts = text.find('/').ok_or(HubUrlError::InvalidRepository)? + 1;
        let name_ends = text[name_starts..].find(['/', '@']).map_or(text.len(), |length| name_starts + length);
        let (name, rest) = text.split_at(name_ends);
        let repo = RepoId::new(kind, name).ok_or(HubUrlError::InvalidRepository)?;
        let (revision, path) = match rest.strip_prefix('@').map(split_revision) {
            Some((revision, path)) => (Some(decoded_revision(revision)?), path),
            None => (None, rest),
        };
        let path = path.trim_matches('/');
        if paths::normalize(path).as_deref() != Some(path) || path.contains(|c: char| c.is_ascii_control()) {
            return Err(HubUrlError::InvalidPath(path.to_owned()));
        }
        Ok(Self { repo, revision, prefix: paths::as_folder(path) })
    }
}

impl fmt::Display for HubLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "hf://{}", self.repo)?;
        match &self.revision {
            Some(revision) if is_special_ref(revision) => write!(formatter, "@{revision}")?,
            // A branch named `refs` could otherwise join with the path to make a special ref.
            Some(revision) if revision == "refs" => formatter.write_str("@%72efs")?,
            Some(revision) => write!(formatter, "@{}", utf8_percent_encode(revision, ESCAPED_IN_REVISION))?,
            None => {}
        }
        if !self.prefix.is_empty() {
            write!(formatter, "/{}", self.prefix.trim_end_matches('/'))?;
        }
        Ok(())
    }
}

/// A pull request, or a conversion that the Hub has made. Only these are written with plain slashes.
fn is_special_ref(revision: &str) -> bool {
    let is_all = |text: &str, test: fn(char) -> bool| !text.is_empty() && text.chars().all(test);
    match revision.strip_prefix("refs/").and_then(|rest| rest.split_once('/')) {
        Some(("pr", number)) => is_all(number, |c| c.is_ascii_digit()),
        Some(("convert", format)) => is_all(format, |c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
        _ => false,
    }
}

/// Into the revision and the path.
fn split_revision(text: &str) -> (&str, &str) {
    let first_parts = |count: usize| text.match_indices('/').nth(count - 1).map_or(text.len(), |(slash, _)| slash);
    let parts = if is_special_ref(&text[..first_parts(3)]) { 3 } else { 1 };
    text.split_at(first_parts(parts))
}

fn decoded_revision(text: &str) -> Result<String, HubUrlError> {
    let revision = percent_decode_str(text).decode_utf8().map_err(|_| HubUrlError::InvalidRevision)?;
    if matches!(&*revision, "" | "." | "..") || revision.contains(char::is_control) {
        return Err(HubUrlError::InvalidRevision);
    }
    Ok(revision.into_owned())
}

pub fn is_commit_id(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_names_its_repository_revision_and_folder_and_can_be_read_back() {
        for (text, kind, revision, prefix) in [
            ("a/b", RepoKind::Model, "main", ""),
            ("models/a/b/", RepoKind::Model, "main", ""),
            ("a/b/x@y/z", RepoKind::Model, "main", "x@y/z/"),
            ("datasets/a/b@v1.0/my data", RepoKind::Dataset, "v1.0", "my data/"),
            ("datasets/a/b@refs/convert/parquet/default", RepoKind::Dataset, "refs/convert/parquet", "default/"),
            ("spaces/a/b@refs/pr/12", RepoKind::Space, "refs/pr/12", ""),
            ("a/b@refs%2Fpr%2F12/x", RepoKind::Model, "refs/pr/12", "x/"),
            ("a/b@feature%2f100%25/x", RepoKind::Model, "feature/100%", "x/"),
            ("a/b@refs/pr/12x", RepoKind::Model, "refs", "pr/12x/"),
            ("a/b@%72efs/pr/12", RepoKind::Model, "refs", "pr/12/"),
        ] {
            let location: HubLocation = text.parse().unwrap();
            assert_eq!(location.repo, RepoId { kind, name: "a/b".into() }, "{text}");
            assert_eq!((location.revision(), location.prefix.as_str()), (revision, prefix), "{text}");
            assert_eq!(location.to_string()["hf://".len()..].parse::<HubLocation>().unwrap(), location);
        }
    }

    #[test]
    fn a_url_that_names_no_folder_of_a_repository_is_refused() {
        for text in ["", "gpt2", "datasets/a", "a/", "../b", "a/b?x", "a/b@", "a/b@%2e%2e", "a/b/../c", "buckets/a/b"] {
            assert!(text.parse::<HubLocation>().is_err(), "{text}");
        }
        let error = "me:hf_secret@a/b".parse::<HubLocation>().unwrap_err();
        assert!(!error.to_string().contains("hf_secret"));
    }
}
