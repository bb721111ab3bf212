//! Checks an invariant of the bucket between requests, where a look after `sync` would miss a fault.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{Fault, S3, Seen, bucket};

/// Writes that arrive together are let through this far apart, so that the states between them are seen.
const WRITE_SPACING: Duration = Duration::from_millis(15);

/// The bucket's objects by key, without directory markers.
pub type Objects = BTreeMap<String, Bytes>;

type Invariant = Box<dyn FnMut(&Objects) -> Result<(), String> + Send>;

pub fn objects(s3: &S3) -> Objects {
    let mut objects = Objects::new();
    if is_in_memory(s3) {
        objects.extend(s3.contents().objects.iter().map(|(key, stored)| (key.clone(), stored.body.clone())));
    } else {
        // MinIO's directory markers are listed under a name that cannot be read, and so drop out.
        objects.extend(s3.keys().into_iter().filter_map(|key| s3.get(&key).map(|body| (key, body.into()))));
    }
    objects.retain(|key, _| !key.ends_with('/'));
    objects
}

/// Asserts that the bucket holds these objects and no others, directory markers aside.
#[track_caller]
pub fn assert_objects(s3: &S3, expected: impl IntoIterator<Item = (impl Into<String>, impl AsRef<[u8]>)>) {
    let expected: BTreeMap<String, _> = expected.into_iter().map(|(key, body)| (key.into(), body)).collect();
    let actual = objects(s3);
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()));
    for (key, body) in &expected {
        assert!(actual[key] == body.as_ref(), "{key} has the wrong content");
    }
}

fn is_in_memory(s3: &S3) -> bool {
    s3.bucket == bucket::NAME
}

struct Checker {
    invariant: Invariant,
    first_violation: Option<String>,
}

impl Checker {
    fn check(&mut self, s3: &S3) {
        let objects = objects(s3);
        if let Err(violation) = (self.invariant)(&objects) {
            let keys = Vec::from_iter(objects.keys());
            self.first_violation.get_or_insert(format!("{violation}; the bucket held {keys:?}"));
        }
    }
}

/// It uses the store's one fault rule, so inject faults through it and not through the store.
///
/// An external server cannot be read in the middle of a request. There, only `assert_no_violation` checks.
pub struct Observer {
    s3: Arc<S3>,
    checker: Arc<Mutex<Checker>>,
}

impl Observer {
    pub fn start(s3: &Arc<S3>, invariant: impl FnMut(&Objects) -> Result<(), String> + Send + 'static) -> Self {
        let checker = Checker { invariant: Box::new(invariant), first_violation: None };
        let observer = Self { s3: s3.clone(), checker: Arc::new(Mutex::new(checker)) };
        observer.heal();
        observer
    }

    pub fn fail(&self, mut rule: impl FnMut(&Seen) -> Option<Fault> + Send + 'static) {
        // Weak, because the store owns the rule.
        let s3 = Arc::downgrade(&self.s3);
        let checker = self.checker.clone();
        let mut next_write = Instant::now();
        self.s3.fail(move |seen| {
            if let Some(s3) = s3.upgrade().filter(|s3| is_in_memory(s3)) {
                checker.lock().check(&s3);
            }
            let fault = rule(seen);
            if fault.is_some() || !seen.writes() {
                return fault;
            }
            if Instant::now() < next_write {
                return Some(Fault::Hold);
            }
            next_write = Instant::now() + WRITE_SPACING;
            None
        });
    }

    pub fn heal(&self) {
        self.fail(|_| None);
    }

    /// Covers the bucket as it is now, too.
    #[track_caller]
    pub fn assert_no_violation(&self) {
        let mut checker = self.checker.lock();
        checker.check(&self.s3);
        if let Some(violation) = &checker.first_violation {
            panic!("{violation}");
        }
    }
}
