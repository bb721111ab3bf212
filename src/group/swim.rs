//! Failure detection with SWIM, for a group that has no etcd. The protocol is foca's.
//!
//! Each node probes one member a second, whatever the size of the group, and passes on what it has heard. Here that is
//! only a hint: a member that SWIM reports as up or down gets a hello, and the hello decides. The packets travel as
//! calls, so they need no port and no secret of their own.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use foca::{AccumulatingRuntime, Foca, NoCustomBroadcast, OwnedNotification, PostcardCodec, Timer};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::membership::{Membership, Peer};
use super::service::{ServiceError, ServiceResult};
use super::wire::{Member, MemberStage, NodeId, SwimPacket, SwimReply};
use crate::clock::{Instant, Timestamp};
use crate::runtime::Tasks;
use crate::sync::Mutex;

/// SWIM is tuned for this size. In a smaller group, news is passed on a few times more than it need be.
const GROUP_SIZE: NonZeroU32 = NonZeroU32::new(1000).unwrap();
/// This is how the two sides of a partition find each other again.
const CALL_DOWN_MEMBERS_EVERY: Duration = Duration::from_secs(10);
const FORGET_DOWN_MEMBERS_AFTER: Duration = Duration::from_secs(600);
const ASK_FOR_MEMBERS_EVERY: Duration = Duration::from_secs(1);

/// To SWIM, a member that has been declared down stays so. A node comes back under a new identity.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Identity {
    id: u64,
    started: Timestamp,
    renewals: u32,
}

impl foca::Identity for Identity {
    type Addr = u64;

    fn renew(&self) -> Option<Self> {
        Some(Self { renewals: self.renewals.wrapping_add(1), ..*self })
    }

    fn addr(&self) -> u64 {
        self.id
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        (self.started, self.renewals) > (other.started, other.renewals)
    }
}

type Protocol = Foca<Identity, PostcardCodec, SmallRng, NoCustomBroadcast>;

struct SwimState {
    protocol: Protocol,
    /// The number keeps the timers of one instant in their order.
    timers: BTreeMap<(Instant, u64), Timer<Identity>>,
    timers_set: u64,
    asked_for_members: Option<Instant>,
}

pub struct Swim {
    state: Mutex<SwimState>,
    /// With an etcd, it is given no members, and so is silent unless a node without one probes it.
    probes: bool,
    timer_set: Notify,
    membership: Arc<Membership>,
    tasks: Tasks,
}

impl Swim {
    pub fn new(membership: Arc<Membership>, probes: bool, tasks: Tasks) -> Arc<Self> {
        let me = membership.me();
        let identity = Identity { id: me.id.as_u64(), started: me.started, renewals: 0 };
        let mut config = foca::Config::new_lan(GROUP_SIZE);
        config.remove_down_after = Some(FORGET_DOWN_MEMBERS_AFTER);
        if let Some(calls) = &mut config.periodic_announce_to_down_members {
            calls.frequency = CALL_DOWN_MEMBERS_EVERY;
        }
        let protocol = Foca::new(identity, config, SmallRng::seed_from_u64(fastrand::u64(..)), PostcardCodec);
        let state = SwimState { protocol, timers: BTreeMap::new(), timers_set: 0, asked_for_members: None };
        Arc::new(Self { state: Mutex::new(state), probes, timer_set: Notify::new(), membership, tasks })
    }

    pub fn renewals(&self) -> u32 {
        self.state.lock().protocol.identity().renewals
    }

    /// For a member that has just sent its own record. It tells everybody itself, so this is not passed on.
    pub fn add(&self, member: &Member, renewals: u32) {
        if !self.probes {
            return;
        }
        let identity = Identity { id: member.id.as_u64(), started: member.started, renewals };
        let state = if member.stage == MemberStage::Serving { foca::State::Alive } else { foca::State::Down };
        let update = std::iter::once(foca::Member::new(identity, 0, state));
        // The notifications are about this very member, whose hello has just shown more than they do.
        let _ = self.step(|protocol, output| protocol.apply_many(update, false, output));
    }

    pub fn receive(&self, SwimPacket(packet): SwimPacket, from: Option<&Arc<Peer>>) -> ServiceResult<SwimReply> {
        let notifications = self.step(|protocol, output| protocol.handle_data(&packet, output));
        let notifications = notifications.map_err(|error| ServiceError::Failed(error.to_string()))?;
        self.check_members(notifications, from);
        Ok(SwimReply { knows_sender: from.is_some() })
    }

    pub async fn run_timers(self: Arc<Self>) {
        loop {
            let next = self.state.lock().timers.keys().next().map(|(at, _)| *at);
            match next {
                Some(at) if at <= Instant::now() => self.fire_first_timer(),
                Some(at) => drop(tokio::time::timeout_at(at, self.timer_set.notified()).await),
                None => self.timer_set.notified().await,
            }
        }
    }

    fn fire_first_timer(&self) {
        let Some((_, timer)) = self.state.lock().timers.pop_first() else { return };
        // After a pause of this process a probe may be cut short. foca reports that, and carries on.
        if let Ok(notifications) = self.step(|protocol, output| protocol.handle_timer(timer, output)) {
            self.check_members(notifications, None);
        }
    }

    /// Gives foca one input, sets its timers and sends its packets.
    fn step(
        &self,
        input: impl FnOnce(&mut Protocol, &mut AccumulatingRuntime<Identity>) -> Result<(), foca::Error>,
    ) -> Result<Vec<OwnedNotification<Identity>>, foca::Error> {
        let mut output = AccumulatingRuntime::new();
        let mut state = self.state.lock();
        let outcome = input(&mut state.protocol, &mut output);
        while let Some((delay, timer)) = output.to_schedule() {
            state.timers_set += 1;
            let key = (Instant::now() + delay, state.timers_set);
            state.timers.insert(key, timer);
            self.timer_set.notify_one();
        }
        drop(state);
        while let Some((to, packet)) = output.to_send() {
            if let Some(peer) = self.membership.peer(NodeId::from_u64(to.id)).filter(|peer| !peer.has_left()) {
                self.tasks.spawn(send(peer, SwimPacket(packet.into())));
            }
        }
        outcome.map(|()| std::iter::from_fn(|| output.to_notify()).collect())
    }

    /// Has each member greeted about which SWIM disagrees with this node. `informant` has sent the news.
    fn check_members(&self, notifications: Vec<OwnedNotification<Identity>>, informant: Option<&Arc<Peer>>) {
        for notification in notifications {
            let (identity, is_up) = match notification {
                OwnedNotification::MemberUp(identity) | OwnedNotification::Rename(_, identity) => (identity, true),
                OwnedNotification::MemberDown(identity) => (identity, false),
                _ => continue,
            };
            match self.membership.peer(NodeId::from_u64(identity.id)) {
                Some(peer) if peer.is_reachable() != is_up || peer.started() < identity.started => peer.request_hello(),
                None if is_up => self.ask_for_members(informant),
                Some(_) | None => {}
            }
        }
    }

    fn ask_for_members(&self, informant: Option<&Arc<Peer>>) {
        let Some(informant) = informant else { return };
        let mut state = self.state.lock();
        if state.asked_for_members.is_none_or(|asked| asked.elapsed() >= ASK_FOR_MEMBERS_EVERY) {
            state.asked_for_members = Some(Instant::now());
            drop(state);
            informant.request_hello_with_members();
        }
    }
}

/// It goes to an unreachable peer too, since SWIM must be able to find that it has returned.
async fn send(peer: Arc<Peer>, packet: SwimPacket) {
    let client = peer.client();
    let started = Instant::now();
    match client.call(packet).await {
        Ok(SwimReply { knows_sender: true }) => peer.record_latency(started.elapsed()),
        Ok(SwimReply { knows_sender: false }) => peer.request_hello(),
        Err(error) => peer.record_failure_of(&client, &error),
    }
}
