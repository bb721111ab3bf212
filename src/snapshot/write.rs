//! Writes a snapshot, one item at a time.

use std::io::{self, Write};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{DatasetDigest, FORMAT_VERSION, LineChecks, MAGIC, SnapshotItem};

const ESCAPES: &AsciiSet = &CONTROLS.add(b'%');

/// What it has written is refused as cut until `finish` has added the last line.
pub struct SnapshotWriter<W> {
    output: W,
    checks: LineChecks,
    digest: DatasetDigest,
}

impl<W: Write> SnapshotWriter<W> {
    pub fn new(output: W, source_url: &str) -> io::Result<Self> {
        let mut writer = Self { output, checks: LineChecks::default(), digest: DatasetDigest::default() };
        writer.line(&format!("{MAGIC}\t{FORMAT_VERSION}"))?;
        writer.line(&format!("source\t{}", utf8_percent_encode(source_url, ESCAPES)))?;
        Ok(writer)
    }

    fn line(&mut self, line: &str) -> io::Result<()> {
        writeln!(self.output, "{line}\t{}", self.checks.next(line))
    }

    /// In `walk_order`, each folder before what is in it.
    pub fn add(&mut self, item: &SnapshotItem) -> io::Result<()> {
        let path = &item.path;
        let Some(content) = &item.content else { return self.line(&format!("folder\t{path}")) };
        let kind = if content.is_link { "link" } else { "file" };
        let size = content.version.size;
        let hash = content.hash();
        let modified = content.modified.seconds();
        let etag = utf8_percent_encode(content.version.etag(), ESCAPES);
        let version_id = utf8_percent_encode(content.version_id.as_deref().unwrap_or_default(), ESCAPES);
        self.line(&format!("{kind}\t{path}\t{size}\t{hash}\t{modified}\t{etag}\t{version_id}"))?;
        self.digest.add(&content.key(path), size, &hash);
        // The digest of a file's only block is the file's own.
        if content.digests.len() > 1 {
            for digest in &content.digests {
                self.line(&format!("block\t{}", hex::encode(digest.0)))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<DatasetDigest> {
        self.line(&format!("end\t{}\t{}\t{}", self.digest.files(), self.digest.bytes(), self.digest.hex()))?;
        self.output.flush()?;
        Ok(self.digest)
    }
}
