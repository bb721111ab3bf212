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
use crate::cli::output::{counted, rate, size};
use crate::cli::status::has_warm_tier;
use crate::cli::{group, jobs, uploads};
use crate::control::protocol::Status;
use crate::paths::printable;
use crate::vfs::FileSeen;

/// From this width on, the panels stand in two columns.
const TWO_COLUMN_WIDTH: u16 = 120;
const MAX_JOBS: usize = 3;
/// The size of the frame that goes to a pipe.
const TEXT_FRAME: Rect = Rect::new(0, 0, 80, 32);
/// The heights that one character of a chart can show.
const BAR_LEVELS: u64 = 8;

/// One row of a panel: a figure, and a chart of its history.
struct Meter {
    label: &'static str,
    figure: fn(&Rates) -> Option<f64>,
    format: fn(f64) -> String,
    /// The top of the chart stands for at least this, so that a trickle does not fill it.
    min_scale: f64,
    colour: Color,
}

impl Meter {
    fn of_bytes(label: &'static str, colour: Color, figure: fn(&Rates) -> Option<f64>) -> Self {
        Self { label, figure, format: rate, min_scale: 1e6, colour }
    }

    fn draw(&self, history: &VecDeque<Rates>, row: Rect, buffer: &mut Buffer) {
        let [text, chart] = Layout::horizontal([Length(28), Fill(1)]).areas(row);
        let latest = history.front().and_then(self.figure).map_or("-".into(), self.format);
        Line::from(format!("{:<13}{latest:>13}", self.label)).render(text, buffer);

        let values: Vec<f64> =
            history.iter().take(chart.width.into()).map(|rates| (self.figure)(rates).unwrap_or(0.0)).collect();
        let scale = values.iter().copied().fold(self.min_scale, f64::max);
        let bars = values.iter().map(|value| (value / scale * BAR_LEVELS as f64).ceil() as u64);
        Sparkline::default()
            .data(bars)
            .max(BAR_LEVELS)
            .direction(RenderDirection::RightToLeft)
            .style(self.colour)
            .render(chart, buffer);
    }
}

fn throughput_meters(status: &Status) -> Vec<Meter> {
    let mut meters = Vec::new();
    if status.passthrough {
        meters.push(Meter::of_bytes("passthrough*", Color::Green, |rates| Some(rates.passthrough_bytes)));
    }
    meters.push(Meter::of_bytes("hot disk", Color::Green, |rates| Some(rates.hot_bytes)));
    if has_warm_tier(status) {
        meters.push(Meter::of_bytes("warm disk", Color::Yellow, |rates| Some(rates.warm_bytes)));
    }
    if status.group.is_some() {
        meters.push(Meter::of_bytes("from peers", Color::Cyan, |rates| Some(rates.peer_bytes)));
    }
    meters.push(Meter::of_bytes("from store", Color::Blue, |rates| Some(rates.store_bytes)));
    if status.group.is_some() {
        meters.push(Meter::of_bytes("to peers", Color::Cyan, |rates| Some(rates.sent_to_peers_bytes)));
    }
    meters.push(Meter::of_bytes("to store", Color::Magenta, |rates| Some(rates.uploaded_bytes)));
    meters
}

fn per_second(count: f64) -> String {
    format!("{count:.0}/s")
}

const READER_METERS: [Meter; 4] = [
    Meter {
        label: "opens",
        figure: |rates| Some(rates.opens),
        format: per_second,
        min_scale: 10.0,
        colour: Color::Gray,
    },
    Meter {
        label: "hit ratio",
        figure: |rates| rates.hit_ratio,
        format: |ratio| format!("{:.0}%", (ratio * 100.0).floor()),
        min_scale: 1.0,
        colour: Color::Green,
    },
    Meter {
        label: "waits",
        figure: |rates| Some(rates.waits),
        format: per_second,
        min_scale: 10.0,
        colour: Color::Red,
    },
    Meter {
        label: "waiting",
        figure: |rates| Some(rates.waiting_readers),
        format: |count| format!("{count:.1} readers"),
        min_scale: 1.0,
        colour: Color::Red,
    },
];

/// Draws a border with a title, and returns the area inside it.
fn draw_panel(title: &str, area: Rect, buffer: &mut Buffer) -> Rect {
    let block = Block::bordered().title(Line::from(format!(" {title} ")).bold()).border_style(Color::DarkGray);
    let inside = block.inner(area);
    block.render(area, buffer);
    inside
}

fn draw_meters(title: &str, meters: &[Meter], history: &VecDeque<Rates>, area: Rect, buffer: &mut Buffer) {
    for (row, meter) in draw_panel(title, area, buffer).rows().zip(meters) {
        meter.draw(history, row, buffer);
    }
}

fn state_line(label: &str, text: &str, is_problem: bool) -> Line<'static> {
    Line::from(format!("{label:<9}{}", printable(text))).fg(if is_problem { Color::Red } else { Color::Reset })
}

fn cache_line(status: &Status) -> Line<'static> {
    let used = size(status.disks.iter().map(|disk| disk.used_bytes).sum());
    let capacity = size(status.disks.iter().map(|disk| disk.capacity_bytes).sum());
    let mut text = format!("{used} of {capacity}, {}", counted(status.counters.files_in_cache, "file"));
    let has_failed_disk = status.disks.iter().any(|disk| disk.failed);
    if has_failed_disk {
        text += "; a disk has FAILED";
    }
    state_line("cache", &text, has_failed_disk)
}

fn uploads_line(status: &Status) -> Line<'static> {
    let backlog = &status.backlog;
    let mut text = uploads::summary(backlog);
    if backlog.pending_uploads > 0 {
        text += &format!(", the oldest {:.0} s old", backlog.oldest_upload_seconds);
    }
    state_line("uploads", &text, backlog.uploads.iter().any(|change| change.reason.is_some()))
}

fn state_lines(status: &Status) -> Vec<Line<'static>> {
    let mut lines = vec![cache_line(status), uploads_line(status)];
    for source in status.sources.iter().filter(|source| !source.reachable) {
        lines.push(state_line("store", &format!("{} is UNREACHABLE", source.url), true));
    }
    if let Some(group) = &status.group {
        lines.push(state_line("group", &group::summary(group), group.unreachable > 0 || group.bypassed > 0));
    }
    for job in status.running_jobs.iter().take(MAX_JOBS) {
        lines.push(state_line("job", &jobs::one_line(job), false));
    }
    lines
}

/// The end of a path says more than its start.
fn shorten_path(path: &str, width: usize) -> String {
    let length = path.chars().count();
    if length <= width {
        return path.to_owned();
    }
    let end: String = path.chars().skip(length + 1 - width).collect();
    format!("…{end}")
}

fn file_line(file: &FileSeen, seconds: f64, width: u16) -> Line<'static> {
    let path = shorten_path(&printable(&file.path), usize::from(width).saturating_sub(16).max(2));
    let mark = if file.was_opened_for_writing || file.written_bytes > 0 {
        'w'
    } else if file.unseen_bytes > 0 {
        '*'
    } else {
        ' '
    };
    Line::from(format!("{:>13}{mark}  {path}", rate(file.bytes() as f64 / seconds.max(0.001))))
}

/// Where each panel goes.
struct Panels {
    throughput: Rect,
    readers: Rect,
    state: Rect,
    files: Rect,
}

impl Panels {
    fn lay_out(area: Rect, throughput_rows: usize, state_rows: usize) -> Self {
        let with_border = |rows: usize| Length((rows as u16).saturating_add(2));
        let first = with_border(throughput_rows);
        let second = with_border(READER_METERS.len());
        if area.width >= TWO_COLUMN_WIDTH {
            let [left, files] = Layout::horizontal([Fill(1); 2]).areas(area);
            let [throughput, readers, state] = Layout::vertical([first, second, Fill(1)]).areas(left);
            return Self { throughput, readers, state, files };
        }
        let [throughput, readers, state, files] =
            Layout::vertical([first, second, with_border(state_rows), Fill(1)]).areas(area);
        Self { throughput, readers, state, files }
    }
}

fn render(area: Rect, buffer: &mut Buffer, sample: &Sample, history: &VecDeque<Rates>) {
    let status = &sample.status;
    let meters = throughput_meters(status);
    let state = state_lines(status);
    let [header, body, footer] = Layout::vertical([Length(1), Fill(1), Length(1)]).areas(area);
    let panels = Panels::lay_out(body, meters.len(), state.len());

    let sources: Vec<&str> = status.sources.iter().map(|source| source.url.as_str()).collect();
    let title = format!(" tierfs  {}  {}", status.mountpoint, sources.join(" "));
    Line::from(printable(&title)).bold().render(header, buffer);
    draw_meters("throughput", &meters, history, panels.throughput, buffer);
    draw_meters("readers", &READER_METERS, history, panels.readers, buffer);
    Paragraph::new(state).render(draw_panel("now", panels.state, buffer), buffer);
    let inside = draw_panel("busiest files", panels.files, buffer);
    let files: Vec<Line> = sample.busiest.iter().map(|file| file_line(file, sample.seconds, inside.width)).collect();
    Paragraph::new(files).render(inside, buffer);
    let legend = " q quits.  * sizes of files opened: the kernel reads them unseen.  w written";
    Line::from(legend).dark_gray().render(footer, buffer);
}

pub fn draw(frame: &mut Frame<'_>, sample: &Sample, history: &VecDeque<Rates>) {
    render(frame.area(), frame.buffer_mut(), sample, history);
}

/// One frame, for a pipe.
pub fn as_text(sample: &Sample, history: &VecDeque<Rates>) -> Vec<String> {
    let mut buffer = Buffer::empty(TEXT_FRAME);
    render(TEXT_FRAME, &mut buffer, sample, history);
    let mut lines = Vec::new();
    for row in buffer.content.chunks(TEXT_FRAME.width.into()) {
        let line: String = row.iter().map(|cell| cell.symbol()).collect();
        lines.push(line.trim_end().to_owned());
    }
    lines
}
