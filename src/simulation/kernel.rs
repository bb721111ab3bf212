//! The kernel's side of one mount: it takes each request to the daemon, and to the next one if that dies first.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;

use crate::jobs::Jobs;
use crate::runtime::crash_point;
use crate::runtime::simulated::{self, Process};
use crate::vfs::{Caller, Vfs};
use crate::volume::Volumes;
use crate::write::Receipt;

const LOOK_FOR_DAEMON_EVERY: Duration = Duration::from_millis(20);

/// It must be dropped as a part of its process, once that is dead.
pub struct Daemon {
    pub process: Rc<dyn Process>,
    pub vfs: Arc<Vfs>,
    pub volumes: Arc<Volumes>,
    pub jobs: Arc<Jobs>,
}

pub struct Kernel {
    /// The programs run in it. Without a supervisor it is the daemon's process too.
    mount: Rc<dyn Process>,
    has_supervisor: bool,
    daemon: RefCell<Option<Rc<Daemon>>>,
    requests: Cell<u64>,
}

impl Kernel {
    pub fn new(mount: Rc<dyn Process>, has_supervisor: bool) -> Rc<Self> {
        Rc::new(Self { mount, has_supervisor, daemon: RefCell::default(), requests: Cell::new(0) })
    }

    /// Returns the one that it had.
    pub fn set_daemon(&self, daemon: Option<Daemon>) -> Option<Rc<Daemon>> {
        self.daemon.replace(daemon.map(Rc::new))
    }

    /// `None` during the pause of a restart.
    pub fn daemon(&self) -> Option<Rc<Daemon>> {
        self.daemon.borrow().clone().filter(|daemon| !daemon.process.is_dead())
    }

    /// A request with an answer. The daemon may die just before it gives that.
    pub async fn ask<T>(&self, caller: Caller, call: impl AsyncFn(&Daemon, Caller, &Receipt) -> T) -> T {
        self.send(caller, async |daemon, caller| {
            let receipt = daemon.vfs.changes.receipt(caller);
            let answer = call(daemon, caller, &receipt).await;
            if self.has_supervisor {
                crash_point("answering");
            }
            answer
        })
        .await
    }

    /// The same, for a request whose answer is never lost.
    pub async fn send<T>(&self, caller: Caller, call: impl AsyncFn(&Daemon, Caller) -> T) -> T {
        let mut caller = Caller { request: self.requests.replace(self.requests.get() + 1), ..caller };
        loop {
            let Some(daemon) = self.daemon() else {
                sleep(LOOK_FOR_DAEMON_EVERY).await;
                continue;
            };
            if !self.has_supervisor {
                return call(&daemon, caller).await;
            }
            if let Some(answer) = unless_it_dies(&daemon.process, call(&daemon, caller)).await {
                return answer;
            }
            caller.is_resent = true;
        }
    }

    /// A request that nobody waits for.
    pub fn notify(self: &Rc<Self>, call: impl Fn(&Vfs) + 'static) {
        if self.mount.is_dead() {
            return;
        }
        let kernel = self.clone();
        let mut request =
            Box::pin(async move { kernel.send(Caller::default(), async |daemon, _| call(&daemon.vfs)).await });
        if request.as_mut().now_or_never().is_none() {
            simulated::spawn_in(Some(self.mount.clone()), request);
        }
    }
}

/// Runs `work` as a part of a process, which it also is when it is dropped.
async fn unless_it_dies<T>(process: &Rc<dyn Process>, work: impl Future<Output = T>) -> Option<T> {
    let mut work = InProcess { process, work: Some(Box::pin(work)) };
    let stepping = poll_fn(|context| {
        if process.is_dead() {
            return Poll::Ready(None);
        }
        let step = AssertUnwindSafe(|| work.work.as_mut().unwrap().as_mut().poll(context));
        match simulated::enter(Some(process.clone()), || catch_unwind(step)) {
            Ok(polled) => polled.map(Some),
            Err(_) if process.is_dead() => Poll::Ready(None),
            Err(panic) => std::panic::resume_unwind(panic),
        }
    });
    let dying = async {
        while !process.is_dead() {
            sleep(LOOK_FOR_DAEMON_EVERY).await;
        }
    };
    tokio::select! {
        biased;
        answer = stepping => answer,
        () = dying => None,
    }
}

struct InProcess<'a, T> {
    process: &'a Rc<dyn Process>,
    work: Option<T>,
}

impl<T> Drop for InProcess<'_, T> {
    fn drop(&mut self) {
        simulated::enter(Some(self.process.clone()), || self.work = None);
    }
}
