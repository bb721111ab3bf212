//! Reads a snapshot as a stream. Only one that has been read to its end is known to be whole.

use std::cmp::Ordering;
use std::io::{BufRead, Read};

use percent_encoding::percent_decode_str;

use super::{Chain, Content, DatasetDigest, FORMAT_VERSION, Item, MAGIC, walk_order};
use crate::cache::{Digest, block_count};
use crate::clock::Timestamp;
use crate::paths;
use crate::store::{MAX_KEY_BYTES, ObjectVersion};

const MAX_LINE_BYTES: u64 = 16 << 10;

#[derive(Debug, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct SnapshotError {
    pub line: u64,
    cause: String,
}

type Result<T> = std::result::Result<T, String>;

pub struct SnapshotReader<R> {
    pub source_url: String,
    pub digest: DatasetDigest,
    input: R,
    line: u64,
    chain: Chain,
    previous: String,
    /// The folders above the previous item, and that item if it is one.
    folders: Vec<String>,
    has_ended: bool,
}

fn unescape(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn number<T: std::str::FromStr>(text: &str) -> Result<T> {
    text.parse().map_err(|_| format!("{text:?} is not a number"))
}

fn digest(text: &str) -> Result<Digest> {
    hex::FromHex::from_hex(text).map(Digest).map_err(|_| format!("{text:?} is not a BLAKE3 digest"))
}

impl<R: BufRead> SnapshotReader<R> {
    pub fn new(input: R) -> std::result::Result<Self, SnapshotError> {
        let (source_url, digest, line, chain, previous, folders, has_ended) = Default::default();
        let mut reader = Self { source_url, digest, input, line, chain, previous, folders, has_ended };
        reader.read_heading().map_err(|cause| reader.error(cause)).map(|()| reader)
    }

    fn error(&self, cause: String) -> SnapshotError {
        SnapshotError { line: self.line, cause: paths::printable(&cause) }
    }

    /// The next line that is not blank.
    fn raw_line(&mut self) -> Result<Option<String>> {
        loop {
            let mut bytes = Vec::new();
            self.line += 1;
            match (&mut self.input)
                .take(MAX_LINE_BYTES)
                .read_until(b'\n', &mut bytes)
                .map_err(|error| error.to_string())? as u64
            {
                0 => return Ok(None),
                MAX_LINE_BYTES => return Err("it is too long to be a snapshot's".into()),
                _ => {}
            }
            match String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').trim_ascii() {
                "" => {}
                line => return Ok(Some(line.to_owned())),
            }
        }
    }

    /// Returns it without its check.
    fn checked(&mut self, mut line: String) -> Result<String> {
        let length =
            line.rsplit_once('\t').filter(|(text, check)| self.chain.next(text) == *check).map(|(text, _)| text.len());
        line.truncate(length.ok_or("this line was edited or cut, or one before it was removed")?);
        Ok(line)
    }

    fn next_line(&mut self) -> Result<String> {
        let line = self.raw_line()?.ok_or("the file ends early: it was cut")?;
        self.checked(line)
    }

    fn read_heading(&mut self) -> Result<()> {
        let first = self.raw_line()?.unwrap_or_default();
        match first.split('\t').collect::<Vec<_>>()[..] {
            [MAGIC, version, ..] if number::<u32>(version)? > FORMAT_VERSION => {
                return Err(format!(
                    "it has format {version}, and this tierfs reads up to {FORMAT_VERSION}: upgrade tierfs"
                ));
            }
            [MAGIC, ..] => self.checked(first)?,
            _ => return Err("this is not a tierfs snapshot".into()),
        };
        self.source_url = unescape(self.next_line()?.strip_prefix("source\t").ok_or("the source is missing")?);
        Ok(())
    }

    fn take_path(&mut self, path: &str, is_folder: bool) -> Result<String> {
        if path.len() > MAX_KEY_BYTES || !path.split('/').all(paths::is_valid_name) {
            return Err(format!("{path:?} is not a path inside the tree"));
        }
        let parent = paths::split(path).0.trim_end_matches('/');
        while self.folders.pop_if(|folder| folder != parent).is_some() {}
        let is_in_order = self.previous.is_empty() || walk_order(&self.previous, path) == Ordering::Less;
        if !is_in_order || self.folders.is_empty() != parent.is_empty() {
            return Err(format!("{path:?} is out of order, or its folder is missing"));
        }
        self.folders.extend(is_folder.then(|| path.to_owned()));
        path.clone_into(&mut self.previous);
        Ok(path.to_owned())
    }

    fn read_item(&mut self) -> Result<Option<Item>> {
        let line = self.next_line()?;
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["folder", path] => Ok(Some(Item { path: self.take_path(path, true)?, content: None })),
            [kind @ ("file" | "link"), path, size, hash, modified, etag, id] => {
                let (path, size, hash) = (self.take_path(path, false)?, number(size)?, digest(hash)?);
                let mut block =
                    |_| digest(self.next_line()?.strip_prefix("block\t").ok_or("a block's digest is missing")?);
                let digests = match block_count(size) {
                    1 => vec![hash],
                    blocks => (0..blocks).map(&mut block).collect::<Result<_>>()?,
                };
                let (version, version_id) =
                    (ObjectVersion::new(&unescape(etag), size), Some(unescape(id)).filter(|id| !id.is_empty()));
                let content = Content {
                    is_link: kind == "link",
                    version,
                    version_id,
                    modified: Timestamp::from_parts(number(modified)?, 0),
                    digests,
                };
                if content.hash() != hash.0 {
                    return Err(format!("the blocks of {path:?} do not add up to its digest"));
                }
                self.digest.add(&content.key(&path), size, &hash.0.into());
                Ok(Some(Item { path, content: Some(content) }))
            }
            ["end", files, bytes, hash]
                if (number(files)?, number(bytes)?, hash)
                    == (self.digest.files, self.digest.bytes, &self.digest.hex()) =>
            {
                self.raw_line()?.map_or(Ok(None), |_| Err("there is more after the end".into()))
            }
            ["end", ..] => Err("the totals do not match the files".into()),
            _ => Err("it is not a folder, a file, a link or the end".into()),
        }
    }
}

impl<R: BufRead> Iterator for SnapshotReader<R> {
    type Item = std::result::Result<Item, SnapshotError>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = if self.has_ended { None } else { self.read_item().map_err(|cause| self.error(cause)).transpose() };
        self.has_ended = !matches!(item, Some(Ok(_)));
        item
    }
}
