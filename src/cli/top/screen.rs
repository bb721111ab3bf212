//! Draws `top`.

use std::collections::VecDeque;

use ratatui::Frame;
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Paragraph, RenderDirection, Sparkline, Widget};

use super::{Rates, Sample};
use crate::cli::output::{counted, size};
use crate::cli::{group, jobs, uploads};
use crate::paths::printable;

/// From this width on, the panels stand in two columns.
const WIDE: u16 = 120;
const MAX_JOBS: usize = 3;

/// A label, a figure, how to write it, the least top of its chart, and a colour.
type Meter = (&'static str, fn(&Rates) -> Option<f64>, fn(f64) -> String, f64, Color);

fn rate(bytes: f64) -> String {
    format!("{}/s", size(bytes as u64))
}

fn throughput(sample: &Sample) -> Vec<Meter> {
    let (status, least) = (&sample.status, 1e6);
    let meters: [(bool, Meter); 7] = [
        (status.passthrough, ("passthrough*", |it| Some(it.passthrough_bytes), rate, least, Color::Green)),
        (true, ("hot disk", |it| Some(it.hot_bytes), rate, least, Color::Green)),
        (
            status.disks.iter().any(|disk| disk.tier == crate::cache::Tier::Warm),
            ("warm disk", |it| Some(it.warm_bytes), rate, least, Color::Yellow),
        ),
        (status.group.is_some(), ("from peers", |it| Some(it.peer_bytes), rate, least, Color::Cyan)),
        (true, ("from store", |it| Some(it.store_bytes), rate, least, Color::Blue)),
        (status.group.is_some(), ("to peers", |it| Some(it.sent_to_peers_bytes), rate, least, Color::Cyan)),
        (true, ("to store", |it| Some(it.uploaded_bytes), rate, least, Color::Magenta)),
    ];
    meters.into_iter().filter(|meter| meter.0).map(|meter| meter.1).collect()
}

const READERS: [Meter; 4] = [
    ("opens", |it| Some(it.opens), |count| format!("{count:.0}/s"), 10.0, Color::Gray),
    ("hit ratio", |it| it.hit_ratio, |ratio| format!("{:.0}%", (ratio * 100.0).floor()), 1.0, Color::Green),
    ("waits", |it| Some(it.waits), |count| format!("{count:.0}/s"), 10.0, Color::Red),
    ("waiting", |it| Some(it.waiting_readers), |count| format!("{count:.1} readers"), 1.0, Color::Red),
];

fn panel(title: Line<'_>, area: Rect, buffer: &mut Buffer) -> Rect {
    let block = Block::bordered().title(title.bold()).border_style(Color::DarkGray);
    let inside = block.inner(area);
    block.render(area, buffer);
    inside
}

fn draw_meters(meters: &[Meter], history: &VecDeque<Rates>, area: Rect, buffer: &mut Buffer) {
    for (row, (label, figure, write, least_top, colour)) in area.rows().zip(meters) {
        let [text, chart] = Layout::horizontal([Length(28), Fill(1)]).areas(row);
        Line::from(format!("{label:<13}{:>13}", history.front().and_then(figure).map_or("-".into(), write)))
            .render(text, buffer);
        let values: Vec<f64> =
            history.iter().take(chart.width.into()).map(|rates| figure(rates).unwrap_or(0.0)).collect();
        let top = values.iter().copied().fold(*least_top, f64::max);
        let bars = values.iter().map(|value| (value / top * 8.0).ceil() as u64);
        Sparkline::default()
            .data(bars)
            .max(8)
            .direction(RenderDirection::RightToLeft)
            .style(*colour)
            .render(chart, buffer);
    }
}

fn state(Sample { status, .. }: &Sample) -> Vec<Line<'static>> {
    let line = |label: &str, text: String, is_bad: bool| {
        Line::from(format!("{label:<9}{}", printable(&text))).fg(if is_bad { Color::Red } else { Color::Reset })
    };
    let (backlog, (used, capacity)) = (
        &status.backlog,
        status.disks.iter().fold((0, 0), |sum, disk| (sum.0 + disk.used_bytes, sum.1 + disk.capacity_bytes)),
    );
    let (files, has_failed) = (
        counted(status.counters.get("files_in_cache").copied().unwrap_or(0), "file"),
        status.disks.iter().any(|disk| disk.failed),
    );
    let age = if backlog.pending_uploads > 0 {
        format!(", the oldest {:.0} s old", backlog.oldest_upload_seconds)
    } else {
        String::new()
    };
    let mut lines = vec![
        line(
            "cache",
            format!(
                "{} of {}, {files}{}",
                size(used),
                size(capacity),
                if has_failed { "; a disk has FAILED" } else { "" }
            ),
            has_failed,
        ),
        line("uploads", uploads::summary(backlog) + &age, backlog.uploads.iter().any(|it| it.reason.is_some())),
    ];
    lines.extend(
        status
            .sources
            .iter()
            .filter(|source| !source.reachable)
            .map(|source| line("store", format!("{} is UNREACHABLE", source.url), true)),
    );
    lines.extend(status.group.iter().map(|it| line("group", group::summary(it), it.unreachable + it.bypassed > 0)));
    lines.extend(status.running_jobs.iter().take(MAX_JOBS).map(|job| line("job", jobs::one_line(job), false)));
    lines
}

fn busiest(sample: &Sample, width: u16) -> Vec<Line<'static>> {
    let room = usize::from(width).saturating_sub(16).max(2);
    let line = |file: &crate::vfs::FileSeen| {
        // The end of a path says more than its start.
        let path: Vec<char> = printable(&file.path).chars().collect();
        let path: String = if path.len() > room {
            ['…'].iter().chain(&path[path.len() + 1 - room..]).collect()
        } else {
            path.into_iter().collect()
        };
        let mark = if file.was_opened_for_writing || file.written_bytes > 0 {
            'w'
        } else if file.unseen_bytes > 0 {
            '*'
        } else {
            ' '
        };
        Line::from(format!("{:>13}{mark}  {path}", rate(file.bytes() as f64 / sample.seconds.max(0.001))))
    };
    sample.busiest.iter().map(line).collect()
}

fn render(area: Rect, buffer: &mut Buffer, sample: &Sample, history: &VecDeque<Rates>) {
    let (meters, state, status) = (throughput(sample), state(sample), &sample.status);
    let heights = [meters.len(), READERS.len(), state.len()].map(|rows| Length(rows as u16 + 2));
    let [heading, body, footing] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(area);
    let [flow, readers, now, files] = if area.width >= WIDE {
        let [left, right] = Layout::horizontal([Fill(1); 2]).areas(body);
        let [flow, readers, now] = Layout::vertical([heights[0], heights[1], Fill(1)]).areas(left);
        [flow, readers, now, right]
    } else {
        Layout::vertical([heights[0], heights[1], heights[2], Fill(1)]).areas(body)
    };
    let sources: Vec<_> = status.sources.iter().map(|source| source.url.as_str()).collect();
    Line::from(printable(&format!(" tierfs  {}  {}", status.mountpoint, sources.join(" "))))
        .bold()
        .render(heading, buffer);
    draw_meters(&meters, history, panel(" throughput ".into(), flow, buffer), buffer);
    draw_meters(&READERS, history, panel(" readers ".into(), readers, buffer), buffer);
    Paragraph::new(state).render(panel(" now ".into(), now, buffer), buffer);
    let files = panel(" busiest files ".into(), files, buffer);
    Paragraph::new(busiest(sample, files.width)).render(files, buffer);
    Line::from(" q quits.  * sizes of files opened: the kernel reads them unseen.  w written")
        .dark_gray()
        .render(footing, buffer);
}

pub fn draw(frame: &mut Frame<'_>, sample: &Sample, history: &VecDeque<Rates>) {
    render(frame.area(), frame.buffer_mut(), sample, history);
}

/// One frame, for a pipe.
pub fn as_text(sample: &Sample, history: &VecDeque<Rates>) -> Vec<String> {
    let mut buffer = Buffer::empty(Rect::new(0, 0, 80, 32));
    render(buffer.area, &mut buffer, sample, history);
    buffer
        .content
        .chunks(80)
        .map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned())
        .collect()
}
