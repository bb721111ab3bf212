//! Lets a unit test play the other thread of a race, at a chosen point and with no timing.

#[cfg(test)]
use std::cell::RefCell;

#[cfg(test)]
type Rival = (&'static str, Box<dyn FnOnce()>);

#[cfg(test)]
thread_local! {
    static RIVAL: RefCell<Option<Rival>> = const { RefCell::new(None) };
}

/// Marks a point at which another thread may run. In a normal build this is empty.
pub fn race_point(_point: &str) {
    #[cfg(test)]
    if let Some((_, rival)) = RIVAL.with_borrow_mut(|rival| rival.take_if(|(point, _)| *point == _point)) {
        rival();
    }
}

/// Runs `work`, and inside it `rival`, the first time that this thread reaches `point`. It fails if it never does.
#[cfg(test)]
pub fn race<T>(point: &'static str, rival: impl FnOnce() + 'static, work: impl FnOnce() -> T) -> T {
    RIVAL.set(Some((point, Box::new(rival))));
    let outcome = work();
    assert!(RIVAL.take().is_none(), "the work never reached {point}");
    outcome
}
