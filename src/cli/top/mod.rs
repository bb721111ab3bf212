//! `top`: asks the daemon once a second, and shows rates.

mod screen;

use std::collections::VecDeque;
use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use serde::Serialize;

use super::Outcome;
use super::interrupt;
use super::output::Output;
use super::target::Target;
use crate::clock::Instant;
use crate::control::protocol::{Request, Status};
use crate::vfs::{Extent, FileSeen, Recording};

const SAMPLES_KEPT: usize = 500;

/// One interval. Every figure is per second, but for the ratio.
#[derive(Default, Serialize)]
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

#[derive(Serialize)]
struct Sample {
    seconds: f64,
    busiest: Vec<FileSeen>,
    status: Status,
}

struct Watcher {
    target: Target,
    id: u64,
    latest: Sample,
    history: VecDeque<Rates>,
}

impl Watcher {
    fn sample(target: &Target, id: u64) -> anyhow::Result<Sample> {
        let Recording { seconds, files, .. } =
            target.ask(&Request::Watch { id, sees_every_read: false, extent: Extent::Busiest })?;
        Ok(Sample { seconds, busiest: files, status: target.status()? })
    }

    fn advance(&mut self) -> anyhow::Result<()> {
        let before = std::mem::replace(&mut self.latest, Self::sample(&self.target, self.id)?).status.counters;
        let Sample { seconds, status, .. } = &self.latest;
        let rate = |name: &str| {
            status.counters.get(name).zip(before.get(name)).map_or(0, |(now, before)| now.saturating_sub(*before))
                as f64
                / seconds.max(0.001)
        };
        let lookups = rate("cache_hits") + rate("cache_misses");
        self.history.truncate(SAMPLES_KEPT - 1);
        self.history.push_front(Rates {
            passthrough_bytes: rate("hot_passthrough_bytes") + rate("warm_passthrough_bytes"),
            hot_bytes: rate("hot_read_bytes"),
            warm_bytes: rate("warm_read_bytes"),
            peer_bytes: rate("peer_received_bytes"),
            store_bytes: rate("downloaded_bytes"),
            uploaded_bytes: rate("uploaded_bytes"),
            sent_to_peers_bytes: rate("peer_sent_bytes"),
            opens: rate("passthrough_opens") + rate("daemon_opens"),
            hit_ratio: (lookups > 0.0).then(|| rate("cache_hits") / lookups),
            waits: rate("store_waits"),
            waiting_readers: rate("store_wait_micros") / 1e6,
        });
        Ok(())
    }

    fn run(&mut self, terminal: &mut ratatui::DefaultTerminal, interval: Duration) -> anyhow::Result<()> {
        let mut due = Instant::now() + interval;
        while !interrupt::is_interrupted() {
            terminal.draw(|frame| screen::draw(frame, &self.latest, &self.history))?;
            if !event::poll(due.saturating_duration_since(Instant::now()))? {
                self.advance()?;
                due = Instant::now() + interval;
            } else if let Event::Key(key) = event::read()?
                && (matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                    || (key.code, key.modifiers) == (KeyCode::Char('c'), KeyModifiers::CONTROL))
            {
                break;
            }
        }
        Ok(())
    }
}

pub fn top(path: Option<&Path>, interval: Duration, output: Output) -> Outcome {
    let (target, id, interval) = (
        Target::or_only_mount(path)?,
        fastrand::u64(..),
        interval.clamp(Duration::from_millis(100), Duration::from_secs(10)),
    );
    let mut watcher = Watcher { latest: Watcher::sample(&target, id)?, target, id, history: VecDeque::new() };
    let shown = if std::io::stdout().is_terminal() && !output.json {
        interrupt::catch_interrupt();
        let shown =
            ratatui::try_init().map_err(Into::into).and_then(|mut terminal| watcher.run(&mut terminal, interval));
        ratatui::restore();
        shown
    } else {
        std::thread::sleep(interval);
        watcher.advance().map(|()| {
            let Watcher { latest, history, .. } = &watcher;
            output.report(
                &serde_json::json!({ "per_second": history[0], "seconds": latest.seconds, "busiest": latest.busiest }),
                || screen::as_text(latest, history),
            );
        })
    };
    let _ = watcher.target.ask::<Recording>(&Request::Watch { id, sees_every_read: false, extent: Extent::AllAndStop });
    shown.map(|()| true)
}
