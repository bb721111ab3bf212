//! `top`: asks the daemon once an interval, and shows rates.

mod screen;

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use serde::Serialize;
use serde_json::json;

use super::mount_path::MountPath;
use super::output::Output;
use super::recording::RemoteRecording;
use super::{CommandResult, interrupt};
use crate::clock::Instant;
use crate::control::protocol::{Counters, Status};
use crate::vfs::{Extent, FileSeen};

const INTERVALS_KEPT: usize = 500;
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// The daemon ends a recording that is not asked for during 15 seconds.
const MAX_INTERVAL: Duration = Duration::from_secs(10);

/// One interval. Every figure is per second, except for the ratio.
#[derive(Serialize)]
struct Rates {
    passthrough_bytes: f64,
    hot_bytes: f64,
    warm_bytes: f64,
    peer_bytes: f64,
    store_bytes: f64,
    uploaded_bytes: f64,
    sent_to_peers_bytes: f64,
    opens: f64,
    hit_ratio: Option<f64>,
    waits: f64,
    /// Seconds waited per second, which is how many readers were waiting on average.
    waiting_readers: f64,
}

impl Rates {
    fn between(before: &Counters, after: &Counters, seconds: f64) -> Self {
        let rate =
            |counter: fn(&Counters) -> u64| counter(after).saturating_sub(counter(before)) as f64 / seconds.max(0.001);
        let hits = rate(|counters| counters.cache_hits);
        let lookups = hits + rate(|counters| counters.cache_misses);
        Self {
            passthrough_bytes: rate(|counters| counters.hot_passthrough_bytes + counters.warm_passthrough_bytes),
            hot_bytes: rate(|counters| counters.hot_read_bytes),
            warm_bytes: rate(|counters| counters.warm_read_bytes),
            peer_bytes: rate(|counters| counters.peer_received_bytes.unwrap_or(0)),
            store_bytes: rate(|counters| counters.downloaded_bytes),
            uploaded_bytes: rate(|counters| counters.uploaded_bytes),
            sent_to_peers_bytes: rate(|counters| counters.peer_sent_bytes.unwrap_or(0)),
            opens: rate(|counters| counters.passthrough_opens + counters.daemon_opens),
            hit_ratio: if lookups > 0.0 { Some(hits / lookups) } else { None },
            waits: rate(|counters| counters.store_waits),
            waiting_readers: rate(|counters| counters.store_wait_micros) / 1e6,
        }
    }
}

/// What the daemon said at the end of an interval.
struct Sample {
    /// The length of the interval.
    seconds: f64,
    busiest: Vec<FileSeen>,
    status: Status,
}

impl Sample {
    fn take(mount: &MountPath, recording: &RemoteRecording) -> anyhow::Result<Self> {
        let recorded = recording.take(Extent::Busiest)?;
        Ok(Self { seconds: recorded.seconds, busiest: recorded.files, status: mount.status()? })
    }
}

/// Samples one mount, and keeps the rates of the latest intervals, newest first.
struct MountWatcher<'a> {
    mount: &'a MountPath,
    recording: RemoteRecording<'a>,
    latest: Sample,
    history: VecDeque<Rates>,
}

impl<'a> MountWatcher<'a> {
    fn start(mount: &'a MountPath) -> anyhow::Result<Self> {
        let recording = RemoteRecording::new(mount, false);
        let latest = Sample::take(mount, &recording)?;
        Ok(Self { mount, recording, latest, history: VecDeque::new() })
    }

    fn end_interval(&mut self) -> anyhow::Result<()> {
        let sample = Sample::take(self.mount, &self.recording)?;
        self.history.push_front(Rates::between(&self.latest.status.counters, &sample.status.counters, sample.seconds));
        self.history.truncate(INTERVALS_KEPT);
        self.latest = sample;
        Ok(())
    }

    fn show_until_quit(&mut self, terminal: &mut DefaultTerminal, interval: Duration) -> anyhow::Result<()> {
        let mut due = Instant::now() + interval;
        while !interrupt::is_interrupted() {
            terminal.draw(|frame| screen::draw(frame, &self.latest, &self.history))?;
            if !event::poll(due.saturating_duration_since(Instant::now()))? {
                self.end_interval()?;
                due = Instant::now() + interval;
            } else if is_quit(&event::read()?) {
                break;
            }
        }
        Ok(())
    }

    fn report_one_interval(&mut self, interval: Duration, output: Output) -> anyhow::Result<()> {
        std::thread::sleep(interval);
        self.end_interval()?;
        let Sample { seconds, busiest, .. } = &self.latest;
        let report = json!({ "per_second": self.history.front(), "seconds": seconds, "busiest": busiest });
        output.report(&report, || screen::as_text(&self.latest, &self.history));
        Ok(())
    }
}

fn is_quit(event: &Event) -> bool {
    let Event::Key(key) = event else { return false };
    let is_ctrl_c = key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL;
    is_ctrl_c || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
}

pub fn top(path: Option<&Path>, interval: Duration, output: Output) -> CommandResult {
    let mount = MountPath::or_only_mount(path)?;
    let interval = interval.clamp(MIN_INTERVAL, MAX_INTERVAL);
    let mut sampler = MountWatcher::start(&mount)?;
    if output.is_json() || !std::io::stdout().is_terminal() {
        sampler.report_one_interval(interval, output)?;
        return Ok(true);
    }
    interrupt::catch_interrupt();
    let outcome = match ratatui::try_init() {
        Ok(mut terminal) => sampler.show_until_quit(&mut terminal, interval),
        Err(error) => Err(error.into()),
    };
    ratatui::restore();
    outcome?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_count_only_the_interval_and_never_go_below_zero() {
        let before = Counters { cache_hits: 10, downloaded_bytes: 100, uploaded_bytes: 9, ..Counters::default() };
        let after = Counters { cache_hits: 11, cache_misses: 3, downloaded_bytes: 500, ..Counters::default() };
        let rates = Rates::between(&before, &after, 2.0);
        assert_eq!([rates.store_bytes, rates.uploaded_bytes], [200.0, 0.0]);
        assert_eq!(rates.hit_ratio, Some(0.25));
        assert_eq!(Rates::between(&after, &after, 2.0).hit_ratio, None);
    }
}
