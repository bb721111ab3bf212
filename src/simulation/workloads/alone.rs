//! Random operations on one node, which must behave as a local disk does, through outages, crashes
//! and power cuts.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;

use super::{assert_staged_files, assert_stored, discard_stuck, drain_and_compare, pause, tree_of};
use crate::clock::Timestamp;
use crate::paths;
use crate::simulation::client::{Client, Entry, OpenFile, Tree};
use crate::simulation::link::LinkConditions;
use crate::simulation::machine::{Failure, Flags, Machine};
use crate::simulation::model::{FileCall, is_marker, objects_of, random_path};
use crate::simulation::oracle::Files;
use crate::simulation::world::{World, content};
use crate::store::LINK_SUFFIX;
use crate::vfs::VfsError;
use crate::write::{Durability, WriteError};

/// A file that stays open, half written, while other operations go on.
struct HalfWritten {
    file: OpenFile,
    /// `None` once it has lost its name.
    path: Option<String>,
    rest: Bytes,
}

struct Session {
    world: Arc<World>,
    machine: Rc<Machine>,
    /// What a local disk would show.
    tree: Tree,
    /// The files that an fsync has covered, and that nothing has changed since.
    fsynced: BTreeSet<String>,
    half_written: Option<HalfWritten>,
    /// What an operation that a crash cut short was changing.
    in_doubt: Vec<String>,
}

pub async fn random_operations(world: &Arc<World>) {
    let mut random = world.random("settings", 0);
    let fsync = if random.bool() { Durability::Store } else { Durability::Local };
    let mut conditions = LinkConditions::random(&mut random);
    conditions.bytes_per_second = random.bool().then_some(100);
    let mut session = Session {
        world: world.clone(),
        machine: Machine::start(world, 0, Flags { fsync, ..Flags::default() }, conditions),
        tree: Tree::new(),
        fsynced: BTreeSet::new(),
        half_written: None,
        in_doubt: Vec::new(),
    };
    for _ in 0..random.usize(5..45) {
        if let Some(mut random) = world.next_step() {
            session.step(&mut random).await;
        }
    }
    session.finish_writing().await;
    session.machine.die_after(None);
    session.recover_if_dead(&mut random).await;
    let shown = drain_and_compare(world, &[session.machine]).await;
    assert_eq!(shown, session.tree, "W5: the mounts differ from a local disk");
    assert_stored(world, &shown);
}

impl Session {
    async fn step(&mut self, random: &mut Rng) {
        match random.u8(..60) {
            0 => self.machine.kill(),
            1 => self.machine.die_after(Some(random.u32(..12))),
            2 => {
                let outage = Duration::from_millis(random.u64(..8000));
                self.world.log(|| format!("the store is down for {outage:?}"));
                self.machine.conditions.lock().down_until = Timestamp::now().plus(outage);
            }
            3 | 4 => self.sync().await,
            5 => self.fsync_root().await,
            6..9 => self.compare().await,
            9 | 10 if self.half_written.is_none() => self.start_writing(random).await,
            9..13 => self.finish_writing().await,
            _ => self.operate(FileCall::random(random, &self.tree)).await,
        }
        pause(random).await;
        self.recover_if_dead(random).await;
    }

    fn open_path(&self) -> Option<&str> {
        self.half_written.as_ref()?.path.as_deref()
    }

    /// Tells the oracle what the markers are about to vouch for, and what they no longer do.
    fn announce(&mut self, changed: &[&str], after: &Tree) {
        let mut oracle = self.world.oracle.lock();
        for path in changed {
            oracle.waive(path, |marker| self.tree.contains_key(marker) && !paths::is_within(marker, path));
            self.fsynced.retain(|file| !paths::is_within(file, path));
        }
        let before = objects_of(&self.tree);
        let mut closed = objects_of(after);
        closed.retain(|_, bytes| bytes.ends_with(b">"));
        let is_new_marker = |key: &str| is_marker(key) && before.get(key) != closed.get(key);
        for (marker, bytes) in closed.iter().filter(|(key, _)| is_new_marker(key)) {
            let folder = paths::split(marker).0;
            // Two markers in one folder are removed in a fixed order, whichever was written first.
            let goes_first =
                |key: &str| is_marker(key) && paths::split(key).0 == folder && !marker.ends_with(".metadata");
            let is_vouched_for = |key: &str| key.starts_with(folder) && !is_new_marker(key) && !goes_first(key);
            let mut files: Files = closed.clone();
            files.retain(|key, _| is_vouched_for(key));
            oracle.promise(marker, bytes, files);
        }
    }

    async fn operate(&mut self, operation: FileCall) {
        let open_path = self.open_path().map(str::to_owned);
        match &operation {
            FileCall::Write { path, .. } | FileCall::Extend { path, .. } if Some(path) == open_path.as_ref() => {
                return;
            }
            FileCall::Write { bytes, .. } | FileCall::Extend { bytes, .. } if bytes.len() > 1000 => {
                self.machine.conditions.lock().bytes_per_second = None;
            }
            // Renaming a file that was once fsynced publishes it as it is.
            FileCall::Rename(from, _) => {
                let moved = open_path.as_ref().filter(|path| paths::is_within(path, from));
                if let Some(Entry::File(half)) = moved.and_then(|path| self.tree.get(path)) {
                    self.world.oracle.lock().allow_torn(half.clone());
                }
            }
            _ => {}
        }
        let expected = operation.applied_to(&self.tree);
        if let Some(after) = &expected {
            self.announce(&operation.paths(), after);
        }
        if let FileCall::Extend { path, is_log: true, .. } = &operation {
            // A log may have grown by the time that it is sent for a marker.
            self.world.oracle.lock().waive(path, |_| true);
        }
        let performed = operation.clone();
        let Some(outcome) = self.machine.run(async move |client| performed.perform(client).await).await else {
            self.in_doubt = operation.paths().into_iter().map(str::to_owned).collect();
            for path in &self.in_doubt {
                self.world.oracle.lock().waive(path, |_| true);
            }
            return;
        };
        match (&outcome, &expected) {
            (Ok(()), Some(_)) | (Err(_), None) => {}
            // It has happened here, and cannot be made durable while an earlier file is open.
            (Err(VfsError::Write(WriteError::NotPublished { .. })), Some(_)) if open_path.is_some() => {}
            _ => panic!("W5: {operation:?} gave {outcome:?}, unlike a local disk"),
        }
        let Some(after) = expected else { return };
        self.tree = after;
        if let (FileCall::Write { path, bytes, fsyncs: true }, Ok(())) = (&operation, outcome) {
            self.fsynced.insert(path.clone());
            let is_stored = self.world.bucket.lock().bytes(path) == Some(bytes);
            assert!(is_stored || self.machine.flags.fsync == Durability::Local, "lost: {path} after its fsync");
        }
        if let (Some(half_written), Some(path)) = (&mut self.half_written, open_path) {
            match &operation {
                FileCall::Rename(from, to) if paths::is_within(&path, from) => {
                    half_written.path = Some(format!("{to}{}", &path[from.len()..]));
                }
                _ if operation.paths().iter().any(|gone| paths::is_within(&path, gone)) => half_written.path = None,
                _ => {}
            }
        }
    }

    async fn start_writing(&mut self, random: &mut Rng) {
        let path = random_path(random, &self.tree);
        let mut first = content(random, 20);
        let rest = first.split_off(10);
        let write = FileCall::Write { path: path.clone(), bytes: first.clone(), fsyncs: false };
        let Some(after) = write.applied_to(&self.tree) else { return };
        self.announce(&[&path], &after);
        self.world.log(|| format!("start writing {path}"));
        let [closes_duplicate_first, closes_duplicate] = [random.bool(), random.bool()];
        let opened = path.clone();
        let opening = self.machine.run(async move |client: Client| {
            let file = client.open(&opened, libc::O_WRONLY | libc::O_CREAT | libc::O_TRUNC).await.unwrap();
            // As a shell does for `> file`.
            if closes_duplicate_first {
                file.close_duplicate().await.unwrap();
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..1500))).await;
            }
            file.append(&first).await.unwrap();
            if closes_duplicate {
                file.close_duplicate().await.unwrap();
            }
            file
        });
        match opening.await {
            Some(file) => self.half_written = Some(HalfWritten { file, path: Some(path), rest }),
            None => self.in_doubt = vec![path],
        }
        self.tree = after;
    }

    async fn finish_writing(&mut self) {
        if self.machine.is_dead() {
            return;
        }
        let Some(HalfWritten { file, path, rest }) = self.half_written.take() else { return };
        self.world.log(|| format!("finish writing {path:?}"));
        if let Some(path) = &path {
            let extend = FileCall::Extend { path: path.clone(), bytes: rest.clone(), is_log: false };
            let after = extend.applied_to(&self.tree).unwrap();
            self.announce(&[path], &after);
            self.tree = after;
        }
        let closing = self.machine.run(async move |_| {
            file.append(&rest).await.unwrap();
            file.close().await.unwrap();
        });
        if closing.await.is_none() {
            self.in_doubt.extend(path);
        }
    }

    async fn sync(&mut self) {
        let Some(left) = self.machine.run(async |client: Client| client.sync("").await).await else { return };
        if self.open_path().is_none() {
            assert!(left.is_empty(), "W4: sync leaves {left:?}");
            assert_stored(&self.world, &self.tree);
            let unlinked = usize::from(self.half_written.is_some());
            assert_staged_files(&self.machine, unlinked).await;
            self.fsynced.extend(self.tree.keys().cloned());
        }
    }

    async fn fsync_root(&mut self) {
        let outcome = self.machine.run(async |client: Client| client.fsync_folder("").await).await;
        assert!(!matches!(outcome, Some(Err(_))) || self.open_path().is_some(), "W4: fsync gave {outcome:?}");
    }

    async fn compare(&mut self) {
        if let Some(shown) = self.machine.run(async |client: Client| client.tree().await).await {
            assert_eq!(shown.ok().as_ref(), Some(&self.tree), "W5: the mount differs from a local disk");
        }
    }

    /// Mounts again, checks that what was promised has survived, and goes on from what is there.
    async fn recover_if_dead(&mut self, random: &mut Rng) {
        if !self.machine.is_dead() {
            return;
        }
        let failure = if random.bool() { Failure::Crash } else { Failure::PowerCut };
        if let Some(HalfWritten { path, .. }) = self.half_written.take() {
            self.in_doubt.extend(path);
        }
        self.machine.fail(failure, random);
        for path in super::pending(&self.machine).await.iter().filter(|change| change.state.needs_a_person()) {
            // Once it is discarded, what waited for it goes ahead.
            self.world.oracle.lock().waive(&path.path, |_| true);
        }
        let discarded = discard_stuck(&self.world, &self.machine).await;
        // A file or link that was set aside may have arrived all the same. It shows once what it replaced has gone.
        let is_stored = |key: &str| self.world.bucket.lock().objects.contains_key(key);
        if discarded.iter().any(|path| is_stored(path) && is_stored(&[path, LINK_SUFFIX].concat())) {
            super::sync(&self.machine).await;
        }
        let shown = tree_of(&self.machine).await;
        if failure == Failure::Crash && self.in_doubt.is_empty() {
            assert_eq!(shown, self.tree, "lost: a crash changed the mount");
        }
        for (path, entry) in self.tree.iter().filter(|(_, entry)| **entry != Entry::Folder) {
            let is_promised = match is_marker(path) {
                // Until it is stored, it is set aside together with any file that it marks.
                true => self.fsynced.contains(path) && self.machine.flags.fsync == Durability::Store,
                false => self.fsynced.contains(path) || failure == Failure::Crash,
            };
            if is_promised && !self.in_doubt.iter().any(|tree| paths::is_within(path, tree)) {
                assert_eq!(shown.get(path), Some(entry), "lost: {path} after a {failure:?}");
            }
        }
        self.fsynced.retain(|path| shown.get(path) == self.tree.get(path));
        self.tree = shown;
        self.in_doubt.clear();
    }
}
