//! Reads a snapshot as a stream. Only one that has been read to its end is known to be whole.

use std::cmp::Ordering;
use std::io::{self, BufRead, Read};

use percent_encoding::percent_decode_str;

use super::{DatasetDigest, FORMAT_VERSION, LineChecks, MAGIC, SnapshotContent, SnapshotItem, walk_order};
use crate::cache::{Digest, block_count};
use crate::clock::Timestamp;
use crate::paths;
use crate::store::{MAX_KEY_BYTES, ObjectVersion};

const MAX_LINE_BYTES: u64 = 16 << 10;

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {}", paths::printable(&.cause.to_string()))]
pub struct SnapshotError {
    pub line: u64,
    cause: LineError,
}

#[derive(Debug, thiserror::Error)]
enum LineError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is too long to be a snapshot's")]
    TooLong,
    #[error("this line was edited or cut, or one before it was removed")]
    WrongCheck,
    #[error("the file ends early: it was cut")]
    EarlyEnd,
    #[error("this is not a tierfs snapshot")]
    NotASnapshot,
    #[error("it has format {0}, and this tierfs reads up to {FORMAT_VERSION}: upgrade tierfs")]
    NewerFormat(String),
    #[error("the source is missing")]
    NoSource,
    #[error("{0:?} is not a number")]
    NotANumber(String),
    #[error("{0:?} is not a BLAKE3 digest")]
    NotADigest(String),
    #[error("{0:?} is not a path inside the tree")]
    OutsideTree(String),
    #[error("{0:?} is out of order, or its folder is missing")]
    OutOfOrder(String),
    #[error("a block's digest is missing")]
    NoBlockDigest,
    #[error("the blocks of {0:?} do not add up to its digest")]
    WrongBlocks(String),
    #[error("the totals do not match the files")]
    WrongTotals,
    #[error("there is more after the end")]
    MoreAfterEnd,
    #[error("it is not a folder, a file, a link or the end")]
    UnknownKind,
}

type Result<T> = std::result::Result<T, LineError>;

/// Gives a snapshot's items. An error is the last thing that it gives.
///
/// Whatever the input, each path lies inside the tree, comes after the one before it in `walk_order`, and comes after
/// its own folder. Each file's block digests add up to its digest.
pub struct SnapshotReader<R> {
    pub source_url: String,
    /// Of the items so far.
    pub digest: DatasetDigest,
    input: R,
    line: u64,
    checks: LineChecks,
    previous_path: String,
    /// The folders above the previous item, and that item if it is one.
    folders: Vec<String>,
    has_ended: bool,
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn parse_number<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| LineError::NotANumber(text.to_owned()))
}

fn parse_digest(text: &str) -> Result<Digest> {
    hex::FromHex::from_hex(text).map(Digest).map_err(|_| LineError::NotADigest(text.to_owned()))
}

impl<R: BufRead> SnapshotReader<R> {
    /// Reads the heading.
    pub fn new(input: R) -> std::result::Result<Self, SnapshotError> {
        let mut reader = Self {
            source_url: String::new(),
            digest: DatasetDigest::default(),
            input,
            line: 0,
            checks: LineChecks::default(),
            previous_path: String::new(),
            folders: Vec::new(),
            has_ended: false,
        };
        match reader.read_heading() {
            Ok(()) => Ok(reader),
            Err(cause) => Err(SnapshotError { line: reader.line, cause }),
        }
    }

    /// The next line that is not blank.
    fn raw_line(&mut self) -> Result<Option<String>> {
        loop {
            let mut bytes = Vec::new();
            self.line += 1;
            let length = (&mut self.input).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)?;
            if length == 0 {
                return Ok(None);
            }
            if length as u64 == MAX_LINE_BYTES {
                return Err(LineError::TooLong);
            }
            let text = String::from_utf8_lossy(&bytes);
            let line = text.trim_start_matches('\u{feff}').trim_ascii();
            if !line.is_empty() {
                return Ok(Some(line.to_owned()));
            }
        }
    }

    /// Verifies the check at the end of a line, and returns the line without it.
    fn strip_check(&mut self, mut line: String) -> Result<String> {
        let (text, check) = line.rsplit_once('\t').ok_or(LineError::WrongCheck)?;
        if self.checks.next(text) != check {
            return Err(LineError::WrongCheck);
        }
        line.truncate(text.len());
        Ok(line)
    }

    fn next_line(&mut self) -> Result<String> {
        let line = self.raw_line()?.ok_or(LineError::EarlyEnd)?;
        self.strip_check(line)
    }

    fn read_heading(&mut self) -> Result<()> {
        let first = self.raw_line()?.unwrap_or_default();
        let mut fields = first.split('\t');
        if fields.next() != Some(MAGIC) {
            return Err(LineError::NotASnapshot);
        }
        // The version is looked at before the check, which a later format may compute differently.
        if let Some(version) = fields.next()
            && parse_number::<u32>(version)? > FORMAT_VERSION
        {
            return Err(LineError::NewerFormat(version.to_owned()));
        }
        self.strip_check(first)?;
        self.source_url = unescape(self.next_line()?.strip_prefix("source\t").ok_or(LineError::NoSource)?);
        Ok(())
    }

    /// Checks that `path` may come next.
    fn advance_to(&mut self, path: &str) -> Result<()> {
        if path.len() > MAX_KEY_BYTES || !path.split('/').all(paths::is_valid_name) {
            return Err(LineError::OutsideTree(path.to_owned()));
        }
        let parent = paths::split(path).0.trim_end_matches('/');
        while self.folders.last().is_some_and(|folder| folder != parent) {
            self.folders.pop();
        }
        let has_folder = parent.is_empty() || !self.folders.is_empty();
        let is_in_order = self.previous_path.is_empty() || walk_order(&self.previous_path, path) == Ordering::Less;
        if !is_in_order || !has_folder {
            return Err(LineError::OutOfOrder(path.to_owned()));
        }
        path.clone_into(&mut self.previous_path);
        Ok(())
    }

    /// `None` after the last item.
    fn read_item(&mut self) -> Result<Option<SnapshotItem>> {
        let line = self.next_line()?;
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["folder", path] => {
                self.advance_to(path)?;
                self.folders.push(path.to_owned());
                Ok(Some(SnapshotItem { path: path.to_owned(), content: None }))
            }
            [kind @ ("file" | "link"), path, size, hash, modified, etag, version_id] => {
                self.advance_to(path)?;
                let size = parse_number(size)?;
                let hash = parse_digest(hash)?;
                let digests = self.read_block_digests(size, hash)?;
                let content = SnapshotContent {
                    is_link: kind == "link",
                    version: ObjectVersion::new(&unescape(etag), size),
                    version_id: if version_id.is_empty() { None } else { Some(unescape(version_id)) },
                    modified: Timestamp::from_parts(parse_number(modified)?, 0),
                    digests,
                };
                if content.hash() != hash.0 {
                    return Err(LineError::WrongBlocks(path.to_owned()));
                }
                self.digest.add(&content.key(path), size, &hash.0.into());
                Ok(Some(SnapshotItem { path: path.to_owned(), content: Some(content) }))
            }
            ["end", files, bytes, hash] => {
                self.read_end(parse_number(files)?, parse_number(bytes)?, hash)?;
                Ok(None)
            }
            ["end", ..] => Err(LineError::WrongTotals),
            _ => Err(LineError::UnknownKind),
        }
    }

    fn read_block_digests(&mut self, size: u64, file_digest: Digest) -> Result<Vec<Digest>> {
        if block_count(size) == 1 {
            return Ok(vec![file_digest]);
        }
        // The size may be a lie, so it is not used to reserve memory.
        let mut digests = Vec::new();
        for _ in 0..block_count(size) {
            let line = self.next_line()?;
            digests.push(parse_digest(line.strip_prefix("block\t").ok_or(LineError::NoBlockDigest)?)?);
        }
        Ok(digests)
    }

    fn read_end(&mut self, files: u64, bytes: u64, hash: &str) -> Result<()> {
        if files != self.digest.files() || bytes != self.digest.bytes() || hash != self.digest.hex() {
            return Err(LineError::WrongTotals);
        }
        match self.raw_line()? {
            Some(_) => Err(LineError::MoreAfterEnd),
            None => Ok(()),
        }
    }
}

impl<R: BufRead> Iterator for SnapshotReader<R> {
    type Item = std::result::Result<SnapshotItem, SnapshotError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_ended {
            return None;
        }
        let item = self.read_item();
        self.has_ended = !matches!(item, Ok(Some(_)));
        item.map_err(|cause| SnapshotError { line: self.line, cause }).transpose()
    }
}
