//! What describes an object besides its bytes: its content type, metadata, tags, storage class and encryption.

use super::object::SET_ID_BITS;
use super::rest::Headers;

const CONTENT_TYPE: &str = "content-type";
const CONTENT_ENCODING: &str = "content-encoding";
/// How the content starts in each encoding that has a mark.
const ENCODING_MARKS: [(&str, &[u8]); 2] = [("gzip", b"\x1f\x8b"), ("zstd", b"\x28\xb5\x2f\xfd")];

/// The headers that every store keeps with an object and sends with its content.
pub const CONTENT_HEADERS: [&str; 6] =
    [CONTENT_TYPE, CONTENT_ENCODING, "content-language", "content-disposition", "cache-control", "expires"];

/// Metadata in which rclone and s3cmd keep a digest of the content. With other bytes they would report corruption.
const DIGESTS_OF_OTHER_TOOLS: [&str; 2] = ["-meta-md5chksum", "-meta-s3cmd-attrs"];

/// The classes whose objects must be restored before anybody can read them.
const OFFLINE_CLASSES: [(&str, &str); 3] =
    [("x-amz-storage-class", "GLACIER"), ("x-amz-storage-class", "DEEP_ARCHIVE"), ("x-ms-access-tier", "Archive")];

/// The labels of an object, as the headers that give them to another one. A write replaces all of an object's labels,
/// so a change has to send the old ones again. Only the backend that read them can use them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels(pub(super) Headers);

impl Labels {
    /// How many of a file's first bytes `for_new_bytes` looks at.
    pub const START_BYTES: u64 = 4;

    /// Leaves out what would make the new content look damaged, or keep it from being read. An encoding with no
    /// mark is kept only if `is_size_unchanged`, as after `touch`.
    pub fn for_new_bytes(mut self, start: &[u8], is_size_unchanged: bool) -> Self {
        let has_encoding = |encoding: &str| match ENCODING_MARKS.iter().find(|(name, _)| *name == encoding) {
            Some((_, mark)) => start.starts_with(mark),
            None => is_size_unchanged,
        };
        self.0.retain(|name, value| {
            let is_digest = DIGESTS_OF_OTHER_TOOLS.iter().any(|ending| name.ends_with(ending));
            let is_false_encoding = name == CONTENT_ENCODING && !has_encoding(value);
            !is_digest && !is_false_encoding && !OFFLINE_CLASSES.contains(&(name, value))
        });
        self
    }

    /// For an object that gets another name. If its type says nothing, the new name gives it one, so that a file
    /// which was written as `x.json.tmp` ends as JSON.
    pub fn renamed_to(mut self, key: &str) -> Self {
        if content_type_of(key).is_some() {
            self.0.retain(|name, value| !(name == CONTENT_TYPE && value.ends_with("/octet-stream")));
        }
        self
    }

    /// Adds to `headers` what they do not set themselves, and a content type from the key if there still is none.
    pub(super) fn fill_in(&self, headers: &mut Headers, key: &str) {
        for (name, value) in self.0.iter() {
            // Set-id bits count on an object that tierfs has written, so it must not pass on another tool's.
            match value.parse::<u32>().ok().filter(|_| name.ends_with("-meta-mode")) {
                Some(mode) if mode & SET_ID_BITS != 0 => {
                    headers.add_if_missing(name, &(mode & !SET_ID_BITS).to_string());
                }
                _ => headers.add_if_missing(name, value),
            }
        }
        if let Some(content_type) = content_type_of(key) {
            headers.add_if_missing(CONTENT_TYPE, content_type);
        }
    }

    pub fn content_type(&self) -> Option<&str> {
        self.0.get(CONTENT_TYPE)
    }

    #[cfg(test)]
    pub fn in_test(name: &str, value: &str) -> Self {
        let mut headers = Headers::default();
        headers.add(name, value);
        Self(headers)
    }
}

fn content_type_of(key: &str) -> Option<&'static str> {
    if key.ends_with('/') { None } else { mime_guess::from_path(key).first_raw() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn type_at(labels: Labels, key: &str) -> Option<String> {
        let mut headers = Headers::default();
        labels.fill_in(&mut headers, key);
        headers.get(CONTENT_TYPE).map(str::to_owned)
    }

    #[test]
    fn a_name_gives_a_type_only_to_an_object_that_has_none() {
        let typed = |content_type| Labels::in_test(CONTENT_TYPE, content_type);
        assert_eq!(type_at(Labels::default(), "a/b.JSON").unwrap(), "application/json");
        assert_eq!(type_at(Labels::default(), "a.json/"), None);
        assert_eq!(type_at(Labels::default(), "a.json/weights"), None);
        assert_eq!(type_at(typed("binary/octet-stream"), "b.json").unwrap(), "binary/octet-stream");
        assert_eq!(type_at(typed("binary/octet-stream").renamed_to("b.json"), "b.json").unwrap(), "application/json");
        assert_eq!(type_at(typed("text/x-ours").renamed_to("b.json"), "b.json").unwrap(), "text/x-ours");
    }

    #[test]
    fn new_bytes_do_not_inherit_what_was_true_only_of_the_old() {
        let is_kept =
            |name, value, start: &[u8]| Labels::in_test(name, value).for_new_bytes(start, false) != Labels::default();
        assert!(is_kept(CONTENT_ENCODING, "gzip", b"\x1f\x8b"));
        assert!(!is_kept(CONTENT_ENCODING, "br", b"{}"));
        assert_ne!(Labels::in_test(CONTENT_ENCODING, "br").for_new_bytes(b"", true), Labels::default());
        assert!(!is_kept(CONTENT_ENCODING, "gzip", b"{}"));
        assert!(!is_kept("x-amz-meta-md5chksum", "AAAA", b""));
        assert!(!is_kept("x-amz-storage-class", "DEEP_ARCHIVE", b""));
        assert!(is_kept("x-amz-storage-class", "GLACIER_IR", b""));
    }
}
