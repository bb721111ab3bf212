//! Answers the calls of peers, for this node's own sources only.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::Daemon;
use crate::clock::Timestamp;
use crate::group::wire::{Call, Effort, Notice, StripeRange, Ticket};
use crate::group::{BlockSink, Refusal, Service};
use crate::runtime::legacy_blocking;
use crate::store::Object;

const PARALLEL_NOTICES: usize = 16;
/// The kernel may need a folder's lock, held by a rename that in turn waits for the caller.
const PATIENCE_WITH_KERNEL: Duration = Duration::from_millis(500);

fn outside(address: &str) -> Refusal {
    Refusal::Invalid(format!("{:?} is not in this node's sources, or has no such blocks", format!("{address:.200}")))
}

fn failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::Failed(format!("{error:#}"))
}

impl Daemon {
    pub(super) async fn join_group(self: &Arc<Self>) {
        let Some(group) = &self.group else { return };
        group.join(self.clone(), !self.writer.is_idle()).await;
        let (cache, mut views) = (self.cache.clone(), group.watch_view());
        views.mark_changed();
        tokio::spawn(async move {
            while views.changed().await.is_ok() {
                let view = views.borrow_and_update().clone();
                legacy_blocking(|| {
                    cache.set_ownership(Arc::new(move |address, key, block| view.is_foreign(address, key, block)))
                });
            }
        });
    }

    fn object_of(&self, piece: &StripeRange) -> Result<Object, Refusal> {
        self.namespace.object_of(piece).ok_or_else(|| outside(&piece.address))
    }

    async fn take_notices(&self, notices: Vec<Notice>) -> Result<(), Refusal> {
        let (mut news, mut outcome) = (Vec::new(), Ok(()));
        for notice in notices {
            let keys = self.namespace.paths_at(&notice.address);
            if keys.is_empty() {
                outcome = Err(outside(&notice.address));
            }
            news.extend(keys.into_iter().map(|key| (key, notice.news.clone(), Timestamp::now().minus(notice.age))));
        }
        stream::iter(news)
            .for_each_concurrent(PARALLEL_NOTICES, |(key, news, at)| async move {
                self.namespace.apply_invalidation(&key, &news, at).await
            })
            .await;
        let _ = tokio::time::timeout(PATIENCE_WITH_KERNEL, self.namespace.kernel_caught_up()).await;
        outcome
    }
}

#[async_trait]
impl Service for Daemon {
    async fn answer(self: Arc<Self>, call: Call) -> Result<Value, Refusal> {
        Ok(match call {
            Call::Recheck(piece) => json!(self.reader.recheck(&self.object_of(&piece)?, piece.blocks)),
            Call::Replicate(piece) => {
                json!(self.reader.replicate(self.object_of(&piece)?, piece.blocks).await.map_err(failed)?)
            }
            Call::Notices(notices) => json!(self.take_notices(notices).await?),
            Call::List { folder, after, max_age } => {
                let path = self.namespace.paths_at(&folder).pop().ok_or_else(|| outside(&folder))?;
                let path = path.source.path(path.relative.trim_end_matches('/'));
                json!(self.namespace.page_for_peer(&path, &after, max_age).await.map_err(failed)?)
            }
            Call::Flush { scope, ticket } => {
                let started = self.group().map_err(failed)?.me().started;
                let moment = ticket.filter(|ticket| ticket.started == started).map(|ticket| ticket.moment);
                let (moment, blocker) = self.writer.flush_for_peer(&scope, moment).await;
                json!((Ticket { started, moment }, blocker))
            }
            Call::Share { session, step } => self.jobs.take_share_step(session, step).await?,
            Call::Tree { action, address, job } => {
                self.act_on(&self.namespace.paths_within(&address), action, job).await.map_err(failed)?
            }
            Call::Report => json!(self.node_report()),
            Call::Hello(_) | Call::Release(_) | Call::Blocks { .. } => Value::Null,
        })
    }

    async fn send_blocks(self: Arc<Self>, piece: StripeRange, effort: Effort, sink: BlockSink) -> Result<(), Refusal> {
        self.reader.serve(self.object_of(&piece)?, piece.blocks, effort, sink).await.map_err(failed)
    }
}
