//! List files: one path a line, as people and scripts save them.

use std::io::{self, BufRead};

use super::spec::Spelling;
use crate::paths;

const MAX_LINE_BYTES: usize = 8192;

#[derive(Debug, PartialEq)]
pub struct ListLine {
    /// From 1, with blank lines counted.
    pub number: u64,
    pub text: String,
}

/// The lines that are not blank. Lines end with LF, CRLF or CR. An error is the last item.
pub struct ListReader<R> {
    reader: R,
    number: u64,
    is_after_cr: bool,
    has_failed: bool,
}

impl<R: BufRead> ListReader<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, number: 0, is_after_cr: false, has_failed: false }
    }

    /// A line that is too long is cut, and so names nothing.
    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let Some(&first) = buffer.first() else {
                return Ok(if line.is_empty() { None } else { Some(line) });
            };
            if std::mem::take(&mut self.is_after_cr) && first == b'\n' {
                self.reader.consume(1);
                continue;
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let length = end.unwrap_or(buffer.len());
            line.extend(&buffer[..length.min(MAX_LINE_BYTES - line.len())]);
            if end.is_some() {
                self.is_after_cr = buffer[length] == b'\r';
                self.reader.consume(length + 1);
                return Ok(Some(line));
            }
            self.reader.consume(length);
        }
    }
}

impl<R: BufRead> Iterator for ListReader<R> {
    type Item = io::Result<ListLine>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        loop {
            let text = match self.read_line().transpose()? {
                Ok(line) => String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').to_owned(),
                Err(error) => {
                    self.has_failed = true;
                    return Some(Err(error));
                }
            };
            self.number += 1;
            if !text.trim().is_empty() {
                return Some(Ok(ListLine { number: self.number, text }));
            }
        }
    }
}

/// What a line may mean, likeliest first: spaces and quotes around a path are rarely part of it.
pub fn readings(line: &str) -> Vec<&str> {
    let trimmed = line.trim();
    let unquoted = ['"', '\''].iter().find_map(|&quote| trimmed.strip_prefix(quote)?.strip_suffix(quote));
    let mut readings = vec![unquoted.unwrap_or(trimmed), trimmed, line];
    readings.dedup();
    readings
}

/// The path from the mount point that `text` names, or `None` if it lies outside the mount.
/// A relative path starts from `base`, and an absolute one or a URL from the longest spelling that it begins with.
pub fn path_in_mount(text: &str, base: &str, spellings: &[Spelling]) -> Option<String> {
    let absolute = if text.starts_with('/') {
        format!("/{}", paths::normalize(text)?)
    } else if text.contains("://") {
        text.to_owned()
    } else {
        return paths::normalize(&format!("{base}/{text}"));
    };
    let matching = spellings.iter().filter(|spelling| paths::is_within(&absolute, &spelling.text));
    let spelling = matching.max_by_key(|spelling| spelling.text.len())?;
    let rest = paths::normalize(absolute.get(spelling.text.len()..).unwrap_or_default())?;
    paths::normalize(&format!("{}/{rest}", spelling.folder))
}

#[cfg(any(test, fuzzing))]
fn spelling(text: &str, folder: &str) -> Spelling {
    Spelling { text: text.into(), folder: folder.into() }
}

/// No line may name a path outside the mount.
#[cfg(any(test, fuzzing))]
pub fn fuzz_list(bytes: &[u8]) {
    let spellings = [spelling("/mnt", ""), spelling("s3://b", "b")];
    for line in ListReader::new(bytes).flatten() {
        for path in readings(&line.text).into_iter().filter_map(|text| path_in_mount(text, "base", &spellings)) {
            assert!(!path.starts_with('/') && path.split('/').all(|name| name != ".."));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_line_end_counts_lines_alike() {
        for end in ["\n", "\r\n", "\r"] {
            let text = ["\u{feff}a", "", "  ", "b c"].join(end);
            // A tiny buffer splits each CRLF.
            let reader = ListReader::new(io::BufReader::with_capacity(1, text.as_bytes()));
            let lines: Vec<_> = reader.map(Result::unwrap).map(|line| (line.number, line.text)).collect();
            assert_eq!(lines, [(1, "a".to_owned()), (4, "b c".to_owned())], "{end:?}");
        }
    }

    #[test]
    fn a_list_that_cannot_be_read_gives_one_error_and_ends() {
        let folder = std::fs::File::open(env!("CARGO_MANIFEST_DIR")).unwrap();
        let mut lines = ListReader::new(io::BufReader::new(folder));
        assert!(lines.next().unwrap().is_err());
        assert!(lines.next().is_none());
    }

    #[test]
    fn a_line_is_relative_absolute_or_a_url_and_stays_in_the_mount() {
        let spellings = [spelling("/mnt/d", ""), spelling("s3://b/p", "src")];
        let path = |text| path_in_mount(text, "src/train", &spellings);
        for text in ["x", "./x", "../train//x", "/mnt/d/src/train/x", "s3://b/p/train/x"] {
            assert_eq!(path(text).as_deref(), Some("src/train/x"), "{text}");
        }
        for text in ["../../../x", "/mnt/data/x", "/mnt/d/../x", "s3://b/prefix/x", "s3://b/p/../x"] {
            assert_eq!(path(text), None, "{text}");
        }
    }
}
