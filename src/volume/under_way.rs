//! The changes that programs have begun in the mount and that have not yet returned.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::sync::Mutex;

const LOOK_EVERY: Duration = Duration::from_millis(10);

/// Lets whoever forbids changes wait for those that were allowed before. Unlike a lock, that holds up no later change.
#[derive(Default)]
pub struct ChangesUnderWay {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    begun: u64,
    unfinished: BTreeSet<u64>,
}

/// The change is under way until this is dropped.
#[must_use]
pub struct ChangeUnderWay<'a> {
    all: &'a ChangesUnderWay,
    number: u64,
}

impl ChangesUnderWay {
    pub fn begin(&self) -> ChangeUnderWay<'_> {
        let mut state = self.state.lock();
        let number = state.begun;
        state.begun += 1;
        state.unfinished.insert(number);
        ChangeUnderWay { all: self, number }
    }

    /// Returns when every change that began before this call has ended.
    pub async fn wait_for_earlier(&self) {
        let begun = self.state.lock().begun;
        while self.state.lock().unfinished.first().is_some_and(|oldest| *oldest < begun) {
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }
}

impl Drop for ChangeUnderWay<'_> {
    fn drop(&mut self) {
        self.all.state.lock().unfinished.remove(&self.number);
    }
}
