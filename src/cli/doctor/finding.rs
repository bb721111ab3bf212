//! The result of one check.

use serde::Serialize;

use crate::cli::output::json_name;

/// The width of the column that names a check.
const CHECK_COLUMNS: usize = 12;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

/// It has a remedy exactly if its verdict is not `Ok`.
#[derive(Serialize)]
pub struct Finding {
    check: String,
    pub verdict: Verdict,
    found: String,
    remedy: Option<&'static str>,
    /// For a row of the table that `--write` prints: the source that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

impl Finding {
    pub fn ok(check: &str, found: impl Into<String>) -> Self {
        Self { check: check.into(), verdict: Verdict::Ok, found: found.into(), remedy: None, source: None }
    }

    pub fn warning(check: &str, found: impl Into<String>, remedy: &'static str) -> Self {
        Self { check: check.into(), verdict: Verdict::Warning, found: found.into(), remedy: Some(remedy), source: None }
    }

    pub fn failed(check: &str, found: impl Into<String>, remedy: &'static str) -> Self {
        Self { check: check.into(), verdict: Verdict::Failed, found: found.into(), remedy: Some(remedy), source: None }
    }

    fn verdict_in_words(&self) -> String {
        let verdict = json_name(self.verdict);
        if self.verdict == Verdict::Ok { verdict } else { verdict.to_ascii_uppercase() }
    }

    fn lines(&self, check_columns: usize) -> Vec<String> {
        let line = format!("{:<8} {:<check_columns$} {}", self.verdict_in_words(), self.check, self.found);
        let mut lines = vec![line.trim_end().to_owned()];
        if let Some(remedy) = self.remedy {
            lines.push(format!("{:<8} {:<check_columns$} -> {remedy}", "", ""));
        }
        lines
    }
}

/// Each source that was written to has a table of its own.
pub fn lines(findings: &[Finding]) -> Vec<String> {
    let mut lines = Vec::new();
    for table in findings.chunk_by(|one, next| one.source == next.source) {
        if let Some(source) = &table[0].source {
            lines.extend([String::new(), format!("What {source} supports:")]);
        }
        let check_columns = table.iter().map(|finding| finding.check.len()).fold(CHECK_COLUMNS, usize::max);
        lines.extend(table.iter().flat_map(|finding| finding.lines(check_columns)));
    }
    lines
}
