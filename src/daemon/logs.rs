//! Logs: to standard error in the foreground, otherwise to a file of bounded size.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::BoxMakeWriter;

pub const LOG_FILE: &str = "tierfs.log";
const MAX_LOG_BYTES: u64 = 16 << 20;
/// The credential libraries log keys' ids and whole requests, so they stay quiet whatever is asked.
const QUIET: &str = "aws_config=off,aws_smithy_runtime=off,aws_sigv4=off,aws_runtime=off,aws_sdk=off";

static SET_FILTER: OnceLock<Box<dyn Fn(EnvFilter) + Send + Sync>> = OnceLock::new();

/// Keeps the current file and the one before.
struct Rotating {
    path: PathBuf,
    file: File,
}

fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

impl Write for Rotating {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.file.metadata()?.len() > MAX_LOG_BYTES {
            fs::rename(&self.path, self.path.with_extension("log.1"))?;
            self.file = open(&self.path)?;
        }
        self.file.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn filter(level: &str) -> EnvFilter {
    EnvFilter::new(if level.contains('=') {
        format!("{level},{QUIET}")
    } else {
        format!("error,tierfs={level},{QUIET}")
    })
}

pub fn set_level(level: &str) {
    if let Some(set_filter) = SET_FILTER.get() {
        set_filter(filter(level));
    }
}

pub fn start(level: &str, folder: Option<&Path>) -> io::Result<()> {
    let writer = match folder.map(|folder| folder.join(LOG_FILE)) {
        Some(path) => BoxMakeWriter::new(Mutex::new(Rotating { file: open(&path)?, path })),
        None => BoxMakeWriter::new(io::stderr),
    };
    let colours = folder.is_none() && io::stderr().is_terminal();
    let subscriber = tracing_subscriber::fmt().with_env_filter(filter(level)).with_target(false);
    let subscriber =
        subscriber.with_writer(writer).with_ansi(colours).log_internal_errors(false).with_filter_reloading();
    let handle = subscriber.reload_handle();
    // This fails only for a second node in one process, as in the tests.
    if subscriber.try_init().is_ok() {
        let _ = SET_FILTER.set(Box::new(move |filter| drop(handle.reload(filter))));
    }
    std::panic::set_hook(Box::new(
        |panic| tracing::error!(backtrace = %std::backtrace::Backtrace::capture(), "{panic}"),
    ));
    Ok(())
}
