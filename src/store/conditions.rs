//! Conditional writes and deletes, on stores that enforce conditions, stores that refuse them, and stores that take
//! them and then pay no heed.
//!
//! A write that succeeds cannot tell the first kind from the last. So one real write of each kind is also sent with a
//! condition that is known to be false. If the store carries that out, it has only done what was wanted anyway. This
//! takes no scratch object, and no permission that the write itself does not. Until a store has been seen to enforce
//! a condition, a HEAD just before each attempt checks it too.

use serde::{Deserialize, Serialize};

use super::backend::WriteBackend;
use super::error::{ProtocolError, Result, StoreError, found};
use super::object::{Head, ObjectVersion, Precondition, PutTarget};
use crate::counter::Counter;
use crate::sync::Mutex;

/// How often one attempt at a delete looks at the object, before it backs off.
const HEADS_PER_DELETE_ATTEMPT: u32 = 3;
/// A store that gives no clear answer is not asked for ever.
const MOST_QUESTIONS: u32 = 3;
/// A question sends a PUT's body once more.
const LARGEST_PUT_TO_ASK_WITH: u64 = 1 << 20;
/// A store might drop a multipart upload whose completion it has refused, and then all of it is sent again.
pub const LARGEST_OBJECT_TO_ASK_WITH: u64 = 256 << 20;

/// The kinds of request that carry a condition. Stores treat each in its own way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// A PUT that expects no object.
    Create,
    /// A PUT that expects one version.
    Replace,
    /// The end of a multipart upload.
    Complete,
    /// The destination of a copy.
    Copy,
    Delete,
}

impl Condition {
    pub const ALL: [Self; 5] = [Self::Create, Self::Replace, Self::Complete, Self::Copy, Self::Delete];

    pub fn of_put(expect: &Precondition) -> Self {
        if *expect == Precondition::Nothing { Self::Create } else { Self::Replace }
    }

    /// Whether a store that carries out the question for a write with this precondition has shown that it ignores
    /// conditions. MinIO enforces them, and still lets any version be expected of a key that has no object.
    pub fn is_settled_by(self, expect: &Precondition) -> bool {
        self == Self::Create || *expect != Precondition::Nothing
    }

    /// What a user of a mount knows such requests as.
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Create => "new small files",
            Self::Replace => "small overwrites",
            Self::Complete => "files above 8 MiB",
            Self::Copy => "renames",
            Self::Delete => "deletes",
        }
    }
}

/// What a store does with one kind of condition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Support {
    #[default]
    Unknown,
    /// It has been needed, but by no request that could settle it.
    Unproven,
    Enforced,
    /// It carries the request out although the condition is false.
    Ignored,
    /// It does not take the condition, even a true one, so that is left out.
    Refused,
}

impl Support {
    /// Whether only a HEAD stands between a request and another writer's object.
    pub fn is_lacking(self) -> bool {
        matches!(self, Self::Ignored | Self::Refused)
    }

    fn is_open(self) -> bool {
        matches!(self, Self::Unknown | Self::Unproven)
    }
}

/// What is known of one store's conditions, as `status` reports it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConditionReport {
    pub create: Support,
    pub replace: Support,
    pub complete: Support,
    pub copy: Support,
    pub delete: Support,
}

impl ConditionReport {
    /// What the store leaves open, if anything is known to be.
    pub fn gap(&self) -> Option<String> {
        let supports = [self.create, self.replace, self.complete, self.copy, self.delete];
        let kinds = |is_meant: fn(Support) -> bool| {
            let meant = Condition::ALL.into_iter().zip(supports).filter(|(_, support)| is_meant(*support));
            let words: Vec<&str> = meant.map(|(condition, _)| condition.in_words()).collect();
            (!words.is_empty()).then(|| words.join(", "))
        };
        let doubt = |kinds| format!("may not enforce conditions on {kinds} (`tierfs doctor --write` finds out)");
        let finding = match (kinds(Support::is_lacking), kinds(|support| support == Support::Unproven)) {
            (None, None) => return None,
            (Some(lacking), None) => format!("does not enforce conditions on {lacking}"),
            (None, Some(unproven)) => doubt(unproven),
            (Some(lacking), Some(unproven)) => {
                format!("does not enforce conditions on {lacking}, and {}", doubt(unproven))
            }
        };
        Some(format!(
            "the store {finding}: tierfs looks just before each, but what another writer stores under that name \
             between the look and the end of the request is then lost"
        ))
    }
}

/// How a delete ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deletion {
    /// The key has no object, whoever removed it.
    Gone,
    /// The key has an object that the caller did not mean.
    Spared,
}

#[derive(Clone, Copy, Default)]
struct Knowledge {
    support: Support,
    /// The backend has said so, and not an answer of the store.
    is_given: bool,
    questions: u32,
    is_being_asked: bool,
}

/// What one store does with each kind of condition. It is learnt anew by each mount, since stores get upgraded.
pub struct Conditions(Mutex<[Knowledge; Condition::ALL.len()]>);

/// The right to ask about one kind of condition, which one request has at a time.
pub struct Question<'a> {
    conditions: &'a Conditions,
    condition: Condition,
}

/// How a store answered a request whose condition was false.
pub enum Answer<T> {
    CarriedOut(T),
    HeldBack,
    /// It failed for another reason, which the real request will meet too if it matters.
    Unclear,
}

impl<T> Answer<T> {
    fn of(outcome: Result<T>) -> Result<Self> {
        match outcome {
            Ok(result) => Ok(Self::CarriedOut(result)),
            // S3 answers "not found" to a version that is expected at a key with no object.
            Err(StoreError::Changed | StoreError::NotFound) => Ok(Self::HeldBack),
            Err(error @ StoreError::Unavailable(_)) => Err(error),
            Err(_) => Ok(Self::Unclear),
        }
    }
}

impl Drop for Question<'_> {
    fn drop(&mut self) {
        self.conditions.0.lock()[self.condition as usize].is_being_asked = false;
    }
}

impl Conditions {
    pub fn new(backend: Option<&dyn WriteBackend>) -> Self {
        Self(Mutex::new(Condition::ALL.map(|condition| {
            let support = backend.map_or(Support::Unknown, |backend| backend.known_support(condition));
            Knowledge { support, is_given: support != Support::Unknown, ..Knowledge::default() }
        })))
    }

    pub fn support(&self, condition: Condition) -> Support {
        self.0.lock()[condition as usize].support
    }

    pub fn report(&self) -> ConditionReport {
        let [create, replace, complete, copy, delete] = self.0.lock().map(|known| known.support);
        ConditionReport { create, replace, complete, copy, delete }
    }

    /// A store that has once been seen to lack a condition is never trusted with it again.
    pub fn record(&self, condition: Condition, support: Support) {
        let mut all = self.0.lock();
        let known = &mut all[condition as usize].support;
        let is_worse = support.is_lacking() && *known != support && *known != Support::Refused;
        if !known.is_open() && !is_worse {
            return;
        }
        *known = support;
        drop(all);
        if support.is_lacking() {
            tracing::info!("the store does not enforce conditions on {}, so a HEAD stands in", condition.in_words());
        }
    }

    /// `None` unless the answer is still wanted, and a request for an object of this size should get it.
    pub fn question(&self, condition: Condition, expect: &Precondition, bytes: u64) -> Option<Question<'_>> {
        let is_put = matches!(condition, Condition::Create | Condition::Replace);
        let is_cheap = bytes <= if is_put { LARGEST_PUT_TO_ASK_WITH } else { LARGEST_OBJECT_TO_ASK_WITH };
        let mut all = self.0.lock();
        let known = &mut all[condition as usize];
        if *expect == Precondition::Anything || !known.support.is_open() {
            return None;
        }
        if !is_cheap {
            known.support = Support::Unproven;
            return None;
        }
        // It would give the same answer as before, which has proved nothing.
        let is_in_vain = known.support == Support::Unproven && known.questions > 0 && !condition.is_settled_by(expect);
        if is_in_vain || known.is_being_asked || known.questions == MOST_QUESTIONS {
            return None;
        }
        known.is_being_asked = true;
        known.questions += 1;
        Some(Question { conditions: self, condition })
    }

    fn needs_head(&self, condition: Condition) -> bool {
        let known = self.0.lock()[condition as usize];
        // These two can expect a version or no object, and the question tries only the first.
        let is_half_tried = matches!(condition, Condition::Complete | Condition::Copy) && !known.is_given;
        known.support != Support::Enforced || is_half_tried
    }
}

/// Makes single attempts at conditional requests. The HEADs belong to an attempt, because another writer may come
/// during the retries.
pub struct Guard<'a> {
    pub conditions: &'a Conditions,
    pub backend: &'a dyn WriteBackend,
    pub heads: &'a Counter,
}

impl Guard<'_> {
    /// Makes the target's object if its precondition holds.
    pub async fn write<F>(
        &self,
        condition: Condition,
        target: &PutTarget,
        request: &impl Fn(PutTarget) -> F,
    ) -> Result<ObjectVersion>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        if target.expect == Precondition::Anything {
            return request(target.clone()).await;
        }
        let support = self.conditions.support(condition);
        // Conditions on a copy's destination are new to S3, and a store may hold them against the source. For any other
        // request a failed condition is final even if a HEAD disagrees, since it may be the HEAD that is out of date.
        let may_be_misread = condition == Condition::Copy && support.is_open();
        if support != Support::Refused {
            if self.conditions.needs_head(condition) {
                self.check(&target.key, &target.expect).await?;
            }
            let mut outcome = request(target.clone()).await;
            if may_be_misread && outcome == Err(StoreError::Changed) {
                // The object may have come and gone, so the condition gets a second chance.
                self.check(&target.key, &target.expect).await?;
                outcome = request(target.clone()).await;
            }
            match outcome {
                Err(error) if error.refuses_condition() => {}
                Err(StoreError::Changed) if may_be_misread => {}
                outcome => return outcome,
            }
        }
        self.check(&target.key, &target.expect).await?;
        let version = request(PutTarget { expect: Precondition::Anything, ..target.clone() }).await?;
        // Only now is it certain that the condition was what the store refused.
        self.conditions.record(condition, Support::Refused);
        Ok(version)
    }

    /// Before a write: sends it expecting a version that no object has.
    pub async fn ask_before<F>(
        &self,
        target: &PutTarget,
        request: &impl Fn(PutTarget) -> F,
    ) -> Result<Answer<ObjectVersion>>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        self.check(&target.key, &target.expect).await?;
        Answer::of(request(PutTarget { expect: Precondition::Version(no_such_version()), ..target.clone() }).await)
    }

    /// After a write that expected no object, and made `written`: sends it again. Only now is that condition false.
    pub async fn ask_after<F>(
        &self,
        target: &PutTarget,
        written: &ObjectVersion,
        request: &impl Fn(PutTarget) -> F,
    ) -> Result<Answer<ObjectVersion>>
    where
        F: Future<Output = Result<ObjectVersion>>,
    {
        if self.check(&target.key, &Precondition::Version(written.clone())).await.is_err() {
            return Ok(Answer::Unclear);
        }
        Answer::of(request(target.clone()).await)
    }

    pub async fn delete(&self, key: &str, is_meant: &impl Fn(&Head) -> bool) -> Result<Deletion> {
        let support = self.conditions.support(Condition::Delete);
        let mut is_conditional = support != Support::Refused;
        let mut question = self.conditions.question(Condition::Delete, &Precondition::Version(no_such_version()), 0);
        let mut was_held_back = false;
        for _ in 0..HEADS_PER_DELETE_ATTEMPT {
            self.heads.add(1);
            let Some(head) = found(self.backend.head(key).await)? else { return Ok(Deletion::Gone) };
            if !is_meant(&head) {
                return Ok(Deletion::Spared);
            }
            if let Some(_question) = question.take() {
                let never_seen = Head { version: no_such_version(), ..head.clone() };
                match self.backend.delete(key, Some(&never_seen)).await {
                    Err(StoreError::NotFound) => return Ok(Deletion::Gone),
                    Err(error) if error.refuses_condition() => is_conditional = false,
                    outcome => match Answer::of(outcome)? {
                        Answer::CarriedOut(()) => {
                            self.conditions.record(Condition::Delete, Support::Ignored);
                            return Ok(Deletion::Gone);
                        }
                        Answer::HeldBack => was_held_back = true,
                        Answer::Unclear => {}
                    },
                }
            }
            match self.backend.delete(key, Some(&head).filter(|_| is_conditional)).await {
                Ok(()) | Err(StoreError::NotFound) => {
                    if !is_conditional {
                        self.conditions.record(Condition::Delete, Support::Refused);
                    } else if was_held_back {
                        self.conditions.record(Condition::Delete, Support::Enforced);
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

    /// Fails with `Changed` unless the key has what is expected.
    async fn check(&self, key: &str, expect: &Precondition) -> Result<()> {
        self.heads.add(1);
        let current = match found(self.backend.head(key).await) {
            Ok(head) => head.map(|head| head.version),
            // Whoever may write and list, but not read, learns the version from a listing.
            Err(StoreError::Denied(_)) => {
                self.backend.probe(key).await?.into_iter().find(|item| item.key == key).map(|item| item.version)
            }
            Err(error) => return Err(error),
        };
        if expect.allows(current.as_ref()) { Ok(()) } else { Err(StoreError::Changed) }
    }
}

/// Its ETag has the form of an MD5, since some stores reject any other.
pub fn no_such_version() -> ObjectVersion {
    ObjectVersion::new("0123456789abcdef0123456789abcdef", 0)
}
