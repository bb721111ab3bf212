//! Conditional writes and deletes, on stores that have them and on stores that do not.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::backend::WriteBackend;
use super::error::{ProtocolError, Result, StoreError, found};
use super::object::{Head, ObjectVersion, Precondition, PutTarget};
use crate::counter::Counter;

/// How often one attempt at a delete looks at the object, before it backs off.
const HEADS_PER_DELETE_ATTEMPT: u32 = 3;

/// How a delete ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    /// The key has no object, whoever removed it.
    Gone,
    /// The key has an object that the caller did not mean.
    Spared,
}

/// Which preconditions one store has been seen to refuse. Where it refuses one, a HEAD stands in.
///
/// A flag is set only once the same request has succeeded without its precondition, since only then is it certain
/// that the precondition was what the store refused. It is never cleared.
///
/// Each method makes one attempt, and adds its HEADs to `heads`. The HEAD belongs to the attempt, because another
/// writer may come during the retries.
#[derive(Default)]
pub struct Conditions {
    refused_on_writes: AtomicBool,
    refused_on_deletes: AtomicBool,
}

impl Conditions {
    pub async fn write<F>(
        &self,
        backend: &dyn WriteBackend,
        heads: &Counter,
        target: &PutTarget,
        request: &impl Fn(PutTarget) -> F,
    ) -> Result<ObjectVersion>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        if target.expect == Precondition::Anything {
            return request(target.clone()).await;
        }
        if !self.refused_on_writes.load(Relaxed) {
            match request(target.clone()).await {
                Err(StoreError::Unsupported(_)) => {}
                outcome => return outcome,
            }
        }
        heads.add(1);
        backend.check_precondition(target).await?;
        let version = request(PutTarget { expect: Precondition::Anything, ..target.clone() }).await?;
        self.refused_on_writes.store(true, Relaxed);
        Ok(version)
    }

    pub async fn delete(
        &self,
        backend: &dyn WriteBackend,
        heads: &Counter,
        key: &str,
        is_meant: &impl Fn(&Head) -> bool,
    ) -> Result<Deletion> {
        let mut is_conditional = !self.refused_on_deletes.load(Relaxed);
        for _ in 0..HEADS_PER_DELETE_ATTEMPT {
            heads.add(1);
            let Some(head) = found(backend.head(key).await)? else { return Ok(Deletion::Gone) };
            if !is_meant(&head) {
                return Ok(Deletion::Spared);
            }
            let seen = if is_conditional { Some(&head) } else { None };
            match backend.delete(key, seen).await {
                Ok(()) | Err(StoreError::NotFound) => {
                    if !is_conditional {
                        self.refused_on_deletes.store(true, Relaxed);
                    }
                    return Ok(Deletion::Gone);
                }
                Err(StoreError::Changed) => {}
                Err(error) if is_conditional && error.refuses_condition() => is_conditional = false,
                Err(error) => return Err(error),
            }
        }
        Err(StoreError::Unavailable(ProtocolError::DeleteKeepsFailing.into()))
    }
}
