//! Reports for people and as JSON. Reports go to standard output; progress and complaints do not.

use std::io::Write;

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::paths::printable;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Each line is escaped, since any of them may hold a file's name.
    pub fn report(self, value: &impl Serialize, lines: impl FnOnce() -> Vec<String>) {
        let text = match self.json {
            true => serde_json::to_string_pretty(value).unwrap_or_default() + "\n",
            false => lines().iter().map(|line| printable(line) + "\n").collect(),
        };
        // A closed pipe is the reader's choice.
        let _ = std::io::stdout().write_all(text.as_bytes());
    }
}

pub fn complain(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stderr(), "tierfs: {}", printable(text.as_ref()));
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// How an enum is spelled in JSON.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().to_owned()
}

/// It shows only on a terminal.
pub fn progress_bar(total_bytes: u64) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
    ProgressBar::new(total_bytes)
        .with_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// Pads each column to its widest cell.
pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<[String; N]> =
        std::iter::once(heading.map(str::to_owned)).chain(rows).map(|row| row.map(|cell| printable(&cell))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

/// A title, then indented rows.
pub fn labelled<'a>(title: String, rows: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    std::iter::once(title).chain(rows.into_iter().map(|(label, text)| format!("  {label:<12} {text}"))).collect()
}
