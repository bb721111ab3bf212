//! Volumes that come and go on one node, with credentials of their own.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::client::{Client, Entry};
use super::link::LinkConditions;
use super::machine::{Failure, Flags, Machine};
use super::world::World;
use crate::cache::BLOCK_BYTES;
use crate::clock::Timestamp;
use crate::jobs::spec::{CheckSpec, FileSet};
use crate::jobs::{JobSpec, JobState};
use crate::runtime::{Blocking, simulated};
use crate::store::{Principal, StoreError};
use crate::vfs::VfsError;
use crate::volume::VolumeError;

const SEEDS: u64 = 10;

/// A source that can be started again and again. Each has a link of its own to the one bucket.
#[derive(Clone)]
struct Tenant {
    name: &'static str,
    conditions: Arc<Mutex<LinkConditions>>,
}

impl Tenant {
    fn new(name: &'static str) -> Self {
        Self { name, conditions: Arc::default() }
    }

    /// Its credentials can list the bucket, and read nothing.
    fn that_cannot_read(name: &'static str) -> Self {
        let tenant = Self::new(name);
        tenant.conditions.lock().denies_reads = true;
        tenant
    }

    async fn start(&self, machine: &Machine) -> Result<(), VolumeError> {
        let source = machine.new_source(self.name, Principal::in_test(self.name), self.conditions.clone());
        machine.run(async move |client: Client| client.volumes().start(Blocking::in_test(), source)).await.unwrap()
    }

    /// Whether anything still holds its store, as each of its tasks does.
    fn has_a_store(&self) -> bool {
        Arc::strong_count(&self.conditions) > 1
    }
}

fn simulate(test: impl AsyncFn(Arc<World>, Rc<Machine>) + Copy + 'static) {
    for seed in 0..SEEDS {
        let world = World::new(seed, BTreeSet::new(), false);
        let outcome = simulated::run(seed, async move {
            let flags = Flags { starts_with_no_volume: true, ..Flags::default() };
            let machine = Machine::start(&world, 0, flags, LinkConditions::default());
            test(world, machine).await;
        });
        assert_eq!(outcome, Ok(()), "seed {seed}");
    }
}

fn put(world: &World, key: &str, length: u64) -> Entry {
    let bytes = super::world::content(&mut world.random(key, 0), length as usize);
    let mut bucket = world.bucket.lock();
    let object = bucket.new_object(bytes.clone(), Default::default(), None);
    bucket.objects.insert(key.to_owned(), object);
    Entry::File(bytes)
}

async fn read(machine: &Machine, path: &'static str) -> Result<Entry, VfsError> {
    machine.run(async move |client: Client| client.read(path).await).await.unwrap()
}

async fn stop(machine: &Machine, name: &'static str) -> Result<(), VolumeError> {
    machine.run(async move |client: Client| client.volumes().stop(name).await).await.unwrap()
}

async fn downloaded_bytes(machine: &Machine, name: &'static str) -> u64 {
    let ask =
        async move |client: Client| client.volumes().paths(name)[0].volume.source.store.traffic.downloaded_bytes.get();
    machine.run(ask).await.unwrap()
}

fn is_denied<T>(outcome: &Result<T, VfsError>) -> bool {
    matches!(outcome, Err(VfsError::Store(StoreError::Denied(_))))
}

#[test]
fn a_volume_stops_with_all_its_tasks_while_another_serves_and_then_resumes_its_uploads() {
    simulate(async |world, machine| {
        let data = put(&world, "data", 100);
        let leaving = Tenant::new("leaving");
        leaving.start(&machine).await.unwrap();
        Tenant::new("staying").start(&machine).await.unwrap();
        assert_eq!(read(&machine, "leaving/data").await.unwrap(), data);

        leaving.conditions.lock().denied = Some(String::new());
        let saved = Bytes::from("<saved>");
        let written = saved.clone();
        machine.run(async move |client: Client| client.write("leaving/new", &written, false).await.unwrap()).await;
        sleep(Duration::from_secs(5)).await;
        stop(&machine, "leaving").await.unwrap();
        assert!(!leaving.has_a_store());
        assert!(matches!(read(&machine, "leaving/data").await, Err(VfsError::NotFound)));
        assert_eq!(read(&machine, "staying/data").await.unwrap(), data);

        leaving.conditions.lock().denied = None;
        sleep(Duration::from_secs(600)).await;
        assert_eq!(world.bucket.lock().bytes("new"), None, "a stopped volume has uploaded");
        leaving.start(&machine).await.unwrap();
        assert_eq!(read(&machine, "leaving/new").await.unwrap(), Entry::File(saved.clone()));
        sleep(Duration::from_secs(90)).await;
        assert_eq!(world.bucket.lock().bytes("new"), Some(&saved));
        assert_eq!(machine.staged_files(), 0);
    });
}

#[test]
fn a_volume_with_an_open_file_refuses_to_stop_and_goes_on_serving() {
    simulate(async |world, machine| {
        let Entry::File(data) = put(&world, "data", 100) else { unreachable!() };
        let tenant = Tenant::new("a");
        tenant.start(&machine).await.unwrap();
        assert!(matches!(tenant.start(&machine).await, Err(VolumeError::NameTaken(_))));
        let stop_while_open = async move |client: Client| {
            let file = client.open("a/data", libc::O_RDONLY).await.unwrap();
            assert!(matches!(client.volumes().stop("a").await, Err(VolumeError::InUse(_))));
            assert_eq!(file.read(0..1000).await.unwrap(), data);
        };
        machine.run(stop_while_open).await.unwrap();
        stop(&machine, "a").await.unwrap();
        assert!(!tenant.has_a_store());
        assert!(matches!(stop(&machine, "a").await, Err(VolumeError::Unknown(_))));
    });
}

#[test]
fn stopping_a_volume_ends_its_download_and_the_other_reader_of_the_object_goes_on() {
    simulate(async |world, machine| {
        let data = put(&world, "data", 6 * BLOCK_BYTES);
        let leaving = Tenant::new("leaving");
        leaving.start(&machine).await.unwrap();
        Tenant::new("staying").start(&machine).await.unwrap();
        let conditions = leaving.conditions.clone();
        let give_up_reading = async move |client: Client| {
            let file = client.open("leaving/data", libc::O_RDONLY).await.unwrap();
            conditions.lock().down_until = Timestamp::now().plus(Duration::from_secs(3600));
            assert!(tokio::time::timeout(Duration::from_secs(1), file.read(0..6 * BLOCK_BYTES)).await.is_err());
        };
        machine.run(give_up_reading).await.unwrap();
        let (was_read, stopped) = tokio::join!(read(&machine, "staying/data"), stop(&machine, "leaving"));
        stopped.unwrap();
        assert_eq!(was_read.unwrap(), data);
        assert!(!leaving.has_a_store());
    });
}

#[test]
fn a_cached_object_is_shared_only_with_volumes_that_the_store_lets_read_it() {
    simulate(async |world, machine| {
        let data = put(&world, "data", BLOCK_BYTES + 100);
        let tenants = [Tenant::new("first"), Tenant::new("second"), Tenant::that_cannot_read("stranger")];
        for tenant in &tenants {
            tenant.start(&machine).await.unwrap();
        }
        assert_eq!(read(&machine, "first/data").await.unwrap(), data);
        assert_eq!(read(&machine, "second/data").await.unwrap(), data);
        assert_eq!(downloaded_bytes(&machine, "second").await, 1);
        assert!(is_denied(&read(&machine, "stranger/data").await));

        let paths = || vec!["stranger".to_owned()];
        let check = JobSpec::Check(CheckSpec { files: FileSet::trees(paths()), training_job: None });
        for spec in [JobSpec::warm(paths()), check, JobSpec::snapshot("stranger".into(), None)] {
            let report = machine.run(async move |client: Client| client.run_job(spec).await).await.unwrap();
            assert_eq!((report.state, report.digest), (JobState::Failed, None));
        }

        machine.fail(Failure::Crash, &mut world.random("crash", 0));
        for tenant in &tenants {
            tenant.start(&machine).await.unwrap();
        }
        assert!(is_denied(&read(&machine, "stranger/data").await));
        assert_eq!(read(&machine, "second/data").await.unwrap(), data);
        assert_eq!(downloaded_bytes(&machine, "second").await, 0, "its right is on record");
    });
}

#[test]
fn a_volume_that_cannot_read_gets_nothing_from_a_download_that_another_has_under_way() {
    simulate(async |world, machine| {
        let data = put(&world, "data", 2 * BLOCK_BYTES);
        for tenant in [Tenant::new("reader"), Tenant::that_cannot_read("stranger")] {
            tenant.conditions.lock().longest_delay_millis = 300;
            tenant.start(&machine).await.unwrap();
        }
        let (allowed, refused) = tokio::join!(read(&machine, "reader/data"), read(&machine, "stranger/data"));
        assert_eq!(allowed.unwrap(), data, "the stranger's refusal must not fail the reader");
        assert!(is_denied(&refused));
    });
}
