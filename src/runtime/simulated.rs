//! A scheduler that runs several simulated processes on one thread, in an order that a seed decides.
//!
//! Time is tokio's paused clock, which jumps ahead whenever no task is ready. Ready tasks are kept
//! as a set, so the order in which they were woken has no effect.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::{Arc, Once};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::clock::{Instant, Timestamp};

/// More steps than this with no time passing are a busy loop.
const MAX_STEPS_AT_ONE_INSTANT: u32 = 200_000;
const START: Timestamp = Timestamp(1_700_000_000_000_000_000);

/// One run of a daemon, as its machine sees it.
pub trait Process {
    fn boot_id(&self) -> String;

    /// Once true, it stays true, and the process's tasks are dropped without another step.
    fn is_dead(&self) -> bool;

    /// While this is true, its tasks do not run. `thaw` must follow when it ends.
    fn is_frozen(&self) -> bool {
        false
    }

    /// How far its wall clock is ahead.
    fn clock_ahead_seconds(&self) -> i64 {
        0
    }

    /// The process has reached a crash point, and may die there.
    fn reach(&self, step: &str);

    fn sync_file(&self, file: &File) -> io::Result<()>;
}

struct Task {
    process: Option<Rc<dyn Process>>,
    future: LocalBoxFuture<'static, ()>,
    waker: Waker,
}

#[derive(Default)]
struct Ready {
    tasks: Mutex<BTreeSet<u64>>,
    scheduler: AtomicWaker,
}

struct TaskWaker {
    task: u64,
    ready: Arc<Ready>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.ready.tasks.lock().insert(self.task);
        self.ready.scheduler.wake();
    }
}

struct Scheduler {
    tasks: BTreeMap<u64, Task>,
    next_task: u64,
    /// Those that were woken while their process was frozen.
    frozen: BTreeSet<u64>,
    ready: Arc<Ready>,
    current: Option<Rc<dyn Process>>,
    random: fastrand::Rng,
    started: Instant,
    /// Added to the clock, so that no two readings are equal.
    readings: i64,
    /// The first panic's message, even if some task has caught it.
    failure: Option<String>,
}

/// What unwinds out of a crash point.
struct Killed;

thread_local! {
    static SCHEDULER: RefCell<Option<Scheduler>> = const { RefCell::new(None) };
}

fn with<T>(work: impl FnOnce(&mut Scheduler) -> T) -> Option<T> {
    SCHEDULER.with_borrow_mut(|scheduler| scheduler.as_mut().map(work))
}

pub fn current() -> Option<Rc<dyn Process>> {
    with(|scheduler| scheduler.current.clone()).flatten()
}

pub fn is_running() -> bool {
    with(|_| ()).is_some()
}

pub fn is_dead() -> bool {
    current().is_some_and(|process| process.is_dead())
}

pub fn boot_id() -> Option<String> {
    current().map(|process| process.boot_id())
}

pub fn now() -> Option<Timestamp> {
    with(|scheduler| {
        scheduler.readings += 1;
        let ahead = scheduler.current.as_ref().map_or(0, |process| process.clock_ahead_seconds());
        Timestamp::from_parts(ahead, START.plus(scheduler.started.elapsed()).0 + scheduler.readings)
    })
}

pub fn sync_file(file: &File) -> io::Result<()> {
    current().map_or(Ok(()), |process| process.sync_file(file))
}

pub fn crash_point(step: &str) {
    if let Some(process) = current().filter(|process| !process.is_dead()) {
        process.reach(step);
        if process.is_dead() {
            resume_unwind(Box::new(Killed));
        }
    }
}

/// Starts a task in the calling task's process.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    spawn_in(current(), future);
}

/// With no process, the task belongs to the simulation itself and cannot be killed.
pub fn spawn_in(process: Option<Rc<dyn Process>>, future: impl Future<Output = ()> + 'static) {
    with(|scheduler| {
        scheduler.next_task += 1;
        let waker = Waker::from(Arc::new(TaskWaker { task: scheduler.next_task, ready: scheduler.ready.clone() }));
        waker.wake_by_ref();
        scheduler.tasks.insert(scheduler.next_task, Task { process, future: future.boxed_local(), waker });
    });
}

/// Runs `work` as a part of `process`.
pub fn enter<T>(process: Option<Rc<dyn Process>>, work: impl FnOnce() -> T) -> T {
    let outer = with(|scheduler| std::mem::replace(&mut scheduler.current, process)).flatten();
    let outcome = work();
    with(|scheduler| scheduler.current = outer);
    outcome
}

/// Drops the tasks that `is_over` picks, and any that their destructors start.
fn drop_tasks(is_over: impl Fn(&Task) -> bool) {
    let take = |scheduler: &mut Scheduler| scheduler.tasks.extract_if(.., |_, task| is_over(task)).next();
    while let Some((_, task)) = with(take).flatten() {
        enter(task.process.clone(), || drop(task));
    }
}

/// Drops the tasks of processes that have died.
pub fn reap() {
    drop_tasks(|task| task.process.as_ref().is_some_and(|process| process.is_dead()));
}

/// Wakes the tasks that have waited for a process to be frozen no longer.
pub fn thaw() {
    with(|scheduler| {
        scheduler.ready.tasks.lock().append(&mut scheduler.frozen);
        scheduler.ready.scheduler.wake();
    });
}

/// Runs one ready task until it waits. False if none is ready.
fn step() -> bool {
    let pick = |scheduler: &mut Scheduler| {
        let mut ready = scheduler.ready.tasks.lock();
        let index = scheduler.random.usize(..ready.len().max(1));
        let id = ready.iter().nth(index).copied()?;
        ready.remove(&id);
        if scheduler.tasks.get(&id).and_then(|task| task.process.as_ref()).is_some_and(|process| process.is_frozen()) {
            scheduler.frozen.insert(id);
            return Some((id, None));
        }
        Some((id, scheduler.tasks.remove(&id)))
    };
    let Some((id, task)) = with(pick).flatten() else { return false };
    let Some(mut task) = task else { return true };
    let process = task.process.clone();
    let was_alive = process.as_ref().is_some_and(|process| !process.is_dead());
    enter(process.clone(), || {
        let poll = || task.future.as_mut().poll(&mut Context::from_waker(&task.waker));
        if !is_dead() && catch_unwind(AssertUnwindSafe(poll)).is_ok_and(|polled| polled.is_pending()) {
            with(|scheduler| scheduler.tasks.insert(id, task));
        } else {
            drop(task);
        }
    });
    if was_alive && process.is_some_and(|process| process.is_dead()) {
        reap();
    }
    failure().is_none()
}

fn failure() -> Option<String> {
    with(|scheduler| scheduler.failure.clone()).flatten()
}

/// Makes a panic in a simulation its failure, in place of printing it.
fn record_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            let message = panic.payload_as_str().unwrap_or_default();
            let message = message.strip_prefix("assertion `left == right` failed: ").unwrap_or(message);
            let record = |scheduler: &mut Scheduler| {
                scheduler.failure.get_or_insert(format!("{message} ({place})"));
            };
            if with(record).is_none() {
                usual(panic);
            }
        }));
    });
}

/// Runs `main` and all that it starts. A panic in any task ends the run, and is returned.
pub fn run(seed: u64, main: impl Future<Output = ()> + 'static) -> Result<(), String> {
    record_panics();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime with only a clock needs no resources");
    let _in_runtime = runtime.enter();
    fastrand::seed(seed);
    let ready = Arc::new(Ready::default());
    SCHEDULER.set(Some(Scheduler {
        tasks: BTreeMap::new(),
        next_task: 0,
        frozen: BTreeSet::new(),
        ready: ready.clone(),
        current: None,
        random: fastrand::Rng::with_seed(seed),
        started: Instant::now(),
        readings: 0,
        failure: None,
    }));
    let (main, mut ended) = main.remote_handle();
    spawn_in(None, main);
    let schedule = std::future::poll_fn(|context| {
        ready.scheduler.register(context.waker());
        assert!((0..MAX_STEPS_AT_ONE_INSTANT).any(|_| !step()), "a task is spinning");
        if failure().is_some() { Poll::Ready(()) } else { ended.poll_unpin(context) }
    });
    let _ = catch_unwind(AssertUnwindSafe(|| runtime.block_on(tokio::task::unconstrained(schedule))));
    let outcome = failure().map_or(Ok(()), Err);
    drop_tasks(|_| true);
    SCHEDULER.take();
    outcome
}
