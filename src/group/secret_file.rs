//! Making the file that `--group-secret-file` names.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustls::crypto::aws_lc_rs;

use crate::runtime::Blocking;

/// Writes a new secret into a new file that only its owner can read.
pub fn create_secret_file(io: &Blocking, path: &Path) -> io::Result<()> {
    let mut random = [0; 32];
    aws_lc_rs::default_provider().secure_random.fill(&mut random).map_err(|_| io::Error::other("no randomness"))?;
    io.run(|| {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        writeln!(file, "{}", hex::encode(random))?;
        file.sync_all()
    })
}
