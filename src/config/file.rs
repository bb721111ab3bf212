//! Reads the config file, and the small files that settings name.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::keys::{keys_of, nearest};
use super::{ConfigError, Result};
use crate::runtime::Blocking;

const MAX_FILE_BYTES: u64 = 1 << 20;

#[cfg(any(test, feature = "measure"))]
pub fn read(path: &Path) -> Result<super::Options> {
    let text = crate::runtime::on_own_thread(|io| read_text(io, path))?;
    super::Options::from_file(&ConfigFile::parse(path, &text)?)
}

/// Reads UTF-8, or UTF-16 if a BOM says so, and drops the BOM.
pub fn as_text(input: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(input)
}

/// A small file, with its line ends as `\n`.
pub fn read_text(io: &Blocking, path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    io.run(|| as_text(File::open(path)?).take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| ConfigError::Unreadable { path: path.to_owned(), error })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(ConfigError::FileTooLarge(path.to_owned()));
    }
    Ok(String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n"))
}

/// Raw bytes, or text, which is the same key however an editor has saved it.
pub fn read_key(io: &Blocking, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    io.run(|| File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
        .map_err(|error| ConfigError::Unreadable { path: path.to_owned(), error })?;
    let mut text = String::new();
    let is_text = as_text(&bytes[..]).read_to_string(&mut text).is_ok() && text.is_ascii();
    Ok(if is_text { text.trim().into() } else { bytes })
}

/// A config file that is valid TOML. Each part of `Options` takes its own keys from the one top-level table, which
/// serde's `flatten` could do only at the price of the line numbers in errors.
pub struct ConfigFile<'a> {
    path: &'a Path,
    text: &'a str,
    table: Spanned<DeTable<'a>>,
}

impl<'a> ConfigFile<'a> {
    pub fn parse(path: &'a Path, text: &'a str) -> Result<Self> {
        let table = DeTable::parse(text).map_err(|error| syntax_error(path, text, &error))?;
        Ok(Self { path, text, table })
    }

    /// Reads the top-level keys that `T` has, and ignores the others.
    pub fn part<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(toml::Deserializer::from(self.table.clone()))
            .map_err(|error| syntax_error(self.path, self.text, &error))
    }

    pub fn values(&self) -> Result<toml::Table> {
        self.part()
    }

    /// The line of a top-level key.
    pub fn line_of(&self, key: &str) -> Option<usize> {
        let key = self.table.get_ref().keys().find(|other| other.get_ref() == key)?;
        Some(line_at(self.text, key.span().start))
    }

    /// The line on which one of the `[[name]]` tables begins.
    pub fn line_of_table(&self, name: &str, index: usize) -> Option<usize> {
        let DeValue::Array(entries) = self.table.get_ref().get(name)?.get_ref() else { return None };
        Some(line_at(self.text, entries.get(index)?.span().start))
    }

    pub fn check_top_level_keys(&self, valid: &[&'static str]) -> Result<()> {
        self.check_keys(self.table.get_ref(), valid)
    }

    /// Checks the keys of each `[[name]]` table against those of `T`.
    pub fn check_keys_in<T: DeserializeOwned>(&self, name: &str) -> Result<()> {
        let Some(DeValue::Array(entries)) = self.table.get_ref().get(name).map(Spanned::get_ref) else { return Ok(()) };
        for entry in entries.iter() {
            if let DeValue::Table(table) = entry.get_ref() {
                self.check_keys(table, keys_of::<T>())?;
            }
        }
        Ok(())
    }

    fn check_keys(&self, table: &DeTable, valid: &[&'static str]) -> Result<()> {
        let Some(unknown) = table.keys().find(|key| !valid.contains(&key.get_ref().as_ref())) else { return Ok(()) };
        Err(ConfigError::UnknownKey {
            path: self.path.to_owned(),
            line: line_at(self.text, unknown.span().start),
            key: unknown.get_ref().to_string(),
            nearest: nearest(unknown.get_ref(), valid),
        })
    }

    /// Makes relative paths start from the file's folder, and those that start with `~` from the home folder.
    pub fn anchor<'p>(&self, paths: impl IntoIterator<Item = &'p mut PathBuf>) {
        for path in paths {
            *path = self.anchored(path);
        }
    }

    /// Like `anchor`, for a source, which is a path unless it is a URL.
    pub fn anchor_source(&self, source: &mut String) {
        if !source.is_empty() && !source.contains("://") {
            *source = self.anchored(Path::new(source)).to_string_lossy().into_owned();
        }
    }

    fn anchored(&self, path: &Path) -> PathBuf {
        if let Ok(from_home) = path.strip_prefix("~")
            && let Some(home) = std::env::home_dir()
        {
            return home.join(from_home);
        }
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }
}

fn syntax_error(path: &Path, text: &str, error: &toml::de::Error) -> ConfigError {
    let offset = error.span().map_or(0, |span| span.start);
    ConfigError::Syntax { path: path.to_owned(), line: line_at(text, offset), message: error.message().trim().into() }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}
