//! Writes a snapshot, one item at a time.

use std::io::{self, Write};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{Chain, DatasetDigest, FORMAT_VERSION, Item, MAGIC};

const ESCAPES: &AsciiSet = &CONTROLS.add(b'%');

pub struct SnapshotWriter<W> {
    output: W,
    chain: Chain,
    digest: DatasetDigest,
}

impl<W: Write> SnapshotWriter<W> {
    pub fn new(output: W, source_url: &str) -> io::Result<Self> {
        let mut writer = Self { output, chain: Chain::default(), digest: DatasetDigest::default() };
        writer.line(&format!("{MAGIC}\t{FORMAT_VERSION}"))?;
        writer.line(&format!("source\t{}", utf8_percent_encode(source_url, ESCAPES)))?;
        Ok(writer)
    }

    fn line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.output, "{line}\t{}", self.chain.next(line))
    }

    /// In `walk_order`, each folder before what is in it.
    pub fn add(&mut self, Item { path, content }: &Item) -> io::Result<()> {
        let Some(content) = content else { return self.line(&format!("folder\t{path}")) };
        let (kind, size, hash) = (if content.is_link { "link" } else { "file" }, content.version.size, content.hash());
        let [etag, id] = [content.version.etag(), content.version_id.as_deref().unwrap_or_default()]
            .map(|text| utf8_percent_encode(text, ESCAPES));
        self.line(&format!("{kind}\t{path}\t{size}\t{hash}\t{}\t{etag}\t{id}", content.modified.seconds()))?;
        self.digest.add(&content.key(path), size, &hash);
        content
            .digests
            .iter()
            .filter(|_| content.digests.len() > 1)
            .try_for_each(|digest| self.line(&format!("block\t{}", hex::encode(digest.0))))
    }

    pub fn finish(mut self) -> io::Result<(W, DatasetDigest)> {
        self.line(&format!("end\t{}\t{}\t{}", self.digest.files, self.digest.bytes, self.digest.hex()))?;
        self.output.flush().map(|()| (self.output, self.digest))
    }
}
