//! Reads the files that hold credentials, however an editor has saved them.

use std::io;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;

use super::error::LoginError;
use crate::runtime::{Blocking, Pool};

/// A byte order mark is dropped, and UTF-16, which PowerShell writes, is decoded.
pub fn read_text(io: &Blocking, path: &Path) -> io::Result<String> {
    let bytes = io.run(|| std::fs::read(path))?;
    let text = io::read_to_string(DecodeReaderBytes::new(bytes.as_slice()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// The trimmed text of a file that a login cannot do without.
pub async fn read_for_login(path: &Path) -> Result<String, LoginError> {
    match Pool::Store.run(|io| read_text(io, path)).await {
        Ok(text) => Ok(text.trim().to_owned()),
        Err(error) => Err(LoginError::Refused(format!("cannot read {}: {error}", path.display()))),
    }
}

/// The value of `key` among lines of the form `key = value`.
pub fn value_in<'a>(lines: impl IntoIterator<Item = &'a str>, key: &str) -> Option<&'a str> {
    let pairs = lines.into_iter().filter_map(|line| line.split_once('='));
    let mut values = pairs.filter(|(name, _)| name.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value.trim());
    values.find(|value| !value.is_empty())
}

/// Whether the firmware names this maker. That tells a cloud's machine from others with no request.
pub async fn is_machine_made_by(maker: &str) -> bool {
    let names_maker = |io: &Blocking, field: &str| {
        let text = read_text(io, &Path::new("/sys/class/dmi/id").join(field)).unwrap_or_default();
        text.to_ascii_lowercase().contains(maker)
    };
    let fields = ["sys_vendor", "product_name", "bios_version"];
    Pool::Store.run(|io| fields.iter().any(|field| names_maker(io, field))).await
}
