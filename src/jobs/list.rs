//! List files: one path a line, as people and scripts save them.

use std::io::{self, BufRead};

use crate::paths;

const MAX_LINE_BYTES: usize = 8192;

/// The lines that are not blank, numbered. Lines end with LF, CRLF or CR.
pub struct Lines<R> {
    reader: R,
    number: u64,
    after_cr: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R) -> Self {
        Self { reader, number: 0, after_cr: false }
    }

    /// A line that is too long is cut, and so names nothing.
    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let Some(&first) = buffer.first() else { return Ok(Some(line).filter(|line| !line.is_empty())) };
            if std::mem::take(&mut self.after_cr) && first == b'\n' {
                self.reader.consume(1);
                continue;
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            line.extend(&buffer[..end.unwrap_or(buffer.len()).min(MAX_LINE_BYTES - line.len())]);
            self.after_cr = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.reader.consume(used);
            if end.is_some() {
                return Ok(Some(line));
            }
        }
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = io::Result<(u64, String)>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let line = match self.read_line().transpose()? {
                Ok(line) => String::from_utf8_lossy(&line).trim_start_matches('\u{feff}').to_owned(),
                Err(error) => return Some(Err(error)),
            };
            self.number += 1;
            if !line.trim().is_empty() {
                return Some(Ok((self.number, line)));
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
/// `spellings` pair absolute paths and URLs with the folders of the mount that they stand for.
pub fn path_in_mount(text: &str, base: &str, spellings: &[(String, String)]) -> Option<String> {
    let absolute = match text.starts_with('/') {
        true => format!("/{}", paths::normalize(text)?),
        false if text.contains("://") => text.to_owned(),
        false => return paths::normalize(&format!("{base}/{text}")),
    };
    let matching = spellings.iter().filter(|(spelling, _)| paths::is_within(&absolute, spelling));
    let (spelling, folder) = matching.max_by_key(|(spelling, _)| spelling.len())?;
    let rest = paths::normalize(absolute.get(spelling.len()..).unwrap_or_default())?;
    paths::normalize(&format!("{folder}/{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_line_end_counts_lines_alike() {
        for end in ["\n", "\r\n", "\r"] {
            let text = ["\u{feff}a", "", "  ", "b c"].join(end);
            // A tiny buffer splits each CRLF.
            let lines: Vec<_> =
                Lines::new(io::BufReader::with_capacity(1, text.as_bytes())).map(Result::unwrap).collect();
            assert_eq!(lines, [(1, "a".to_owned()), (4, "b c".to_owned())], "{end:?}");
        }
    }

    #[test]
    fn a_line_is_relative_absolute_or_a_url_and_stays_in_the_mount() {
        let spellings = [("/mnt/d".to_owned(), String::new()), ("s3://b/p".to_owned(), "src".to_owned())];
        let path = |text| path_in_mount(text, "src/train", &spellings);
        for text in ["x", "./x", "../train//x", "/mnt/d/src/train/x", "s3://b/p/train/x"] {
            assert_eq!(path(text).as_deref(), Some("src/train/x"), "{text}");
        }
        for text in ["../../../x", "/mnt/data/x", "/mnt/d/../x", "s3://b/prefix/x", "s3://b/p/../x"] {
            assert_eq!(path(text), None, "{text}");
        }
    }
}
