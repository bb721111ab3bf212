//! Reports for people and as JSON. Reports go to standard output; progress and complaints do not.
//!
//! Any text may hold a file's name or come from another user's daemon, so control characters are always escaped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Write};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::paths::printable;

#[derive(Clone, Copy)]
pub struct Output {
    json: bool,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { json }
    }

    pub fn is_json(self) -> bool {
        self.json
    }

    /// Prints `value` as JSON, or else `lines` for people.
    pub fn report(self, value: &impl Serialize, lines: impl FnOnce() -> Vec<String>) {
        let text = if self.json {
            printable_json(value) + "\n"
        } else {
            lines().iter().map(|line| printable(line) + "\n").collect()
        };
        // A closed pipe is the reader's choice.
        let _ = io::stdout().write_all(text.as_bytes());
    }
}

/// JSON escapes only the control characters below the space, and a terminal also obeys those from U+007F on.
fn printable_json(value: &impl Serialize) -> String {
    let mut text = String::new();
    for character in serde_json::to_string_pretty(value).unwrap_or_default().chars() {
        if character.is_control() && character != '\n' {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text
}

/// Copies lines of text exactly, unless they go to a terminal. There only tabs and line ends stay unescaped.
pub fn copy_text(mut from: impl Read, mut to: &File) -> io::Result<()> {
    if !to.is_terminal() {
        io::copy(&mut from, &mut to)?;
        return Ok(());
    }
    for line in BufReader::new(from).split(b'\n') {
        let fields: Vec<String> = String::from_utf8_lossy(&line?).split('\t').map(printable).collect();
        writeln!(to, "{}", fields.join("\t"))?;
    }
    Ok(())
}

/// Prints an error, a warning or a note on standard error.
pub fn complain(text: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "tierfs: {}", printable(text.as_ref()));
}

pub fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

pub fn rate(bytes_per_second: f64) -> String {
    format!("{}/s", size(bytes_per_second as u64))
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// How an enum's variant is spelled in JSON.
pub fn json_name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// It shows only on a terminal.
pub fn progress_bar(total_bytes: u64) -> ProgressBar {
    let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total_bytes).with_style(style)
}

/// Pads each column to its widest cell.
pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let mut cells = vec![heading.map(printable)];
    cells.extend(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    let widths: [usize; N] =
        std::array::from_fn(|column| cells.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let padded: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  ")).collect();
        padded.trim_end().to_owned()
    };
    cells.iter().map(line).collect()
}

/// Puts an empty line between one group of lines and the next.
pub fn paragraphs(groups: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    groups.into_iter().collect::<Vec<_>>().join(&String::new())
}

/// A title, and below it indented rows that each have a label.
pub struct Section {
    lines: Vec<String>,
}

impl Section {
    pub fn new(title: String) -> Self {
        Self { lines: vec![title] }
    }

    /// A row with an empty label continues the one before.
    pub fn row(&mut self, label: &str, text: impl AsRef<str>) {
        self.lines.push(format!("  {label:<12} {}", text.as_ref()));
    }

    pub fn into_lines(self) -> Vec<String> {
        self.lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_has_no_control_character_and_means_the_same() {
        let name = "é\u{1b}\n\u{7f}\u{9b}\\";
        let text = printable_json(&name);
        assert!(!text.contains(char::is_control), "{text:?}");
        assert_eq!(serde_json::from_str::<String>(&text).unwrap(), name);
    }
}
