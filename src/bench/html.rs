//! The results as one page that needs nothing else.

use bytesize::ByteSize;
use quick_xml::escape::escape;

use super::Results;
use super::checkpoint::CheckpointResult;
use super::training::TrainingResult;

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:760px;margin:2em auto;padding:0 1em;color:#222}\
    table{border-collapse:collapse;width:100%}td,th{padding:.3em .6em;border-bottom:1px solid #ddd;text-align:right}\
    td:first-child,th:first-child,.setup td{text-align:left}svg{width:100%;font-size:12px;margin-top:1em}\
    .note{color:#666}.missed{color:#b3261e;font-weight:600}";
const COLOURS: [&str; 2] = ["#2f6fb3", "#d9771e"];
const BAR_LEFT: f64 = 170.0;
const BAR_WIDTH: f64 = 400.0;
const ROW_HEIGHT: usize = 22;

fn rate(bytes: f64) -> String {
    format!("{}/s", ByteSize(bytes as u64))
}

struct ChartBar {
    label: String,
    /// From 0 to 1.
    length: f64,
    caption: String,
    colour: &'static str,
}

fn chart(title: &str, bars: &[ChartBar], threshold: Option<f64>) -> String {
    let height = (bars.len() + 1) * ROW_HEIGHT;
    let mut svg = format!(
        "<svg role='img' aria-label='{title}' viewBox='0 0 760 {height}'><text x='{BAR_LEFT}' y='12' fill='#666'>{title}</text>"
    );
    for (row, ChartBar { label, length, caption, colour }) in (1..).zip(bars) {
        let y = row * ROW_HEIGHT;
        let width = length * BAR_WIDTH;
        svg += &format!("<text x='{}' y='{}' text-anchor='end'>{label}</text>", BAR_LEFT - 8.0, y + 12);
        svg += &format!("<rect x='{BAR_LEFT}' y='{y}' width='{width:.1}' height='16' fill='{colour}'/>");
        svg += &format!("<text x='{}' y='{}'>{caption}</text>", BAR_LEFT + BAR_WIDTH + 8.0, y + 12);
    }
    if let Some(threshold) = threshold {
        let x = BAR_LEFT + threshold * BAR_WIDTH;
        svg += &format!("<path d='M{x:.1} 17V{height}' stroke='#222' stroke-dasharray='4'/>");
    }
    svg + "</svg>"
}

fn training(result: &TrainingResult) -> String {
    let shape = &result.shape;
    let mut bars = Vec::new();
    let mut page = format!(
        "<h2>{}</h2><p class=note>{} files of {}, batch {}, {} s a step, {} readers an accelerator.",
        result.workload.name(),
        result.files,
        ByteSize(shape.file_bytes()),
        shape.batch,
        result.step_seconds,
        shape.readers
    );
    page += "<table><tr><th>epoch<th>accelerators<th>utilisation<th>throughput<th>slowest worker<th>most fed";
    for ((name, phase), colour) in result.phases().into_iter().zip(COLOURS) {
        let asked = &phase.asked;
        let at_least = if phase.may_feed_more { "at least " } else { "" };
        page += &format!(
            "<tr><td>{name}<td>{}<td>{:.1}%<td>{}<td>#{} waited {:.2} s<td>{at_least}{}",
            asked.accelerators,
            asked.utilisation * 100.0,
            rate(asked.bytes_per_second),
            asked.slowest_worker,
            asked.slowest_worker_wait_seconds,
            phase.most_accelerators
        );
        for trial in &phase.trials {
            bars.push(ChartBar {
                label: format!("{name}, {}", trial.accelerators),
                length: trial.utilisation,
                caption: format!("{:.0}%, {}", trial.utilisation * 100.0, rate(trial.bytes_per_second)),
                colour,
            });
        }
    }
    let title = format!("Utilisation by number of accelerators; it needs {:.0}%", shape.needed_utilisation * 100.0);
    page + "</table>" + &chart(&title, &bars, Some(shape.needed_utilisation))
}

fn checkpoint(result: &CheckpointResult) -> String {
    let longest = result.durable_seconds.max(result.restore_seconds);
    let bars = result.phases().map(|(name, seconds)| ChartBar {
        label: name.to_owned(),
        length: seconds / longest,
        caption: format!("{seconds:.2} s, {}", rate(result.bytes as f64 / seconds)),
        colour: COLOURS[0],
    });
    let verdict = if result.intact {
        "Every byte came back."
    } else {
        "<span class=missed>It did not read back as it was written.</span>"
    };
    format!(
        "<h2>checkpoint</h2><p class=note>{} ranks, {} in all. {verdict}{}",
        result.ranks,
        ByteSize(result.bytes),
        chart("Time", &bars, None)
    )
}

pub fn html(results: &Results) -> String {
    let mut page = format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'><title>tierfs bench</title><style>{STYLE}</style>"
    );
    page += &format!("<h1>tierfs bench</h1><p><strong>{}</strong>", escape(&results.verdict));
    page.extend(results.missed_targets.iter().map(|missed| format!("<p class=missed>Missed: {}", escape(missed))));
    page += "<table class=setup>";
    for (name, value) in [("folder", results.dir.clone())].into_iter().chain(results.setup.rows()) {
        page += &format!("<tr><th>{name}<td>{}", escape(crate::paths::printable(&value)));
    }
    page += &format!("</table><p class=note>{}", results.label);
    page.extend(results.training.iter().map(training));
    if let Some(result) = &results.checkpoint {
        page += &checkpoint(result);
    }
    page.extend(results.notes.iter().map(|note| format!("<p class=note>{}", escape(note))));
    page + "\n"
}
