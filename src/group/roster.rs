//! Who is a member: learning of nodes, forgetting them, and remembering them across a restart.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use futures_util::future::join_all;

use super::client::Link;
use super::peer::Peer;
use super::view::{PlacementNode, View};
use super::wire::{Call, Member, NodeId, Stage};
use super::{Group, GroupError};
use crate::catalog::{Batch, Table, TableId};
use crate::clock::Instant;
use crate::runtime::Blocking;

/// Each as JSON, which lets it gain fields.
const MEMBERS: Table<String> = Table::new(TableId::Members);
pub const MAX_MEMBERS: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Word {
    /// From an earlier run of this node.
    Memory,
    /// From a third node, which reaches it.
    Hearsay,
    ItCalled,
    ItAnswered,
}

/// A node that listens on every interface is at the address that it was seen at.
pub fn locate(address: &mut String, seen_at: Option<IpAddr>) {
    if let (Ok(given), Some(ip)) = (address.parse::<SocketAddr>(), seen_at)
        && given.ip().is_unspecified()
    {
        *address = SocketAddr::new(ip.to_canonical(), given.port()).to_string();
    }
}

impl Group {
    pub(super) fn learn(self: &Arc<Self>, mut member: Member, word: Word) {
        let link = |member: &Member| Link::new(member.address.clone(), self.dialer.clone());
        let mut peers = self.peers.lock();
        let is_new = !peers.contains_key(&member.id);
        if member.id == self.dialer.node || (is_new && peers.len() >= MAX_MEMBERS) {
            return;
        }
        let new = || Peer::new(member.clone(), link(&member), self.sending_units() / 4);
        let peer = peers.entry(member.id).or_insert_with(new).clone();
        drop(peers);
        let mut state = peer.state();
        let is_other_run = member.started != state.member.started;
        state.is_vouched_for |= word != Word::Memory;
        let is_news = match word {
            Word::Memory => false,
            Word::Hearsay => {
                state.trouble.is_some() && (member.started, member.stage) >= (state.member.started, state.member.stage)
            }
            // An answer may have been on its way while the node said goodbye.
            Word::ItCalled | Word::ItAnswered => is_other_run || member.stage >= state.member.stage,
        };
        if !is_news && !is_new {
            return;
        }
        if !is_other_run && state.trouble.is_none() {
            // A node with several interfaces is seen at several addresses.
            member.address.clone_from(&state.member.address);
        }
        if member.address != state.link.address || is_other_run {
            state.link = link(&member);
        }
        // That it can call does not prove that it can be called, but a newcomer gets the benefit.
        if member.stage != Stage::Serving {
            state.trouble = Some("it has left".into());
        } else if word == Word::ItAnswered || (word == Word::ItCalled && (is_new || is_other_run)) {
            state.last_seen = Instant::now();
            if state.trouble.take().is_some() {
                tracing::info!(node = member.address, "a peer is up");
            }
        }
        let has_changed = is_new || state.member != member;
        state.member = member;
        drop(state);
        if has_changed || !self.view().nodes.iter().any(|seat| seat.id == peer.id) {
            let record = serde_json::json!(peer.state().member).to_string();
            let _ = self.journal.write(Blocking::assumed(), Batch::default().put(&MEMBERS, &peer.id.0, &record));
            self.review();
        }
        if is_new {
            tokio::spawn(self.clone().watch_over(peer));
        }
    }

    /// Members of an earlier run keep their stripes while they come back up.
    pub(super) fn recall(self: &Arc<Self>) {
        let records = self.journal.rows(Blocking::assumed(), &MEMBERS, b"").unwrap_or_default();
        records
            .iter()
            .filter_map(|(_, json)| serde_json::from_str(json).ok())
            .for_each(|member| self.learn(member, Word::Memory));
    }

    /// At a start with nothing pending. A member of an earlier run that nothing names any more, such
    /// as a node of yesterday's job, must not hold back today's markers.
    pub(super) fn excuse_the_unlisted(&self, listed: &[String]) {
        for peer in self.peers() {
            let mut state = peer.state();
            if state.trouble.is_some() && !state.is_vouched_for && !listed.contains(&state.member.address) {
                state.member.roots.iter_mut().for_each(|root| root.writable = false);
            }
        }
    }

    /// Brings the view up to date, and forgets members that have been away long and owe nothing.
    pub(super) fn review(&self) {
        let seat = |member: &Member, peer| {
            let roots = member.roots.iter().map(|root| root.address.clone()).collect();
            PlacementNode { id: member.id, weight: member.weight, roots, peer }
        };
        // Inside the view's lock, so that an older roster never overwrites a newer one.
        let (me, mut gone) = (self.me(), Vec::new());
        self.view.send_if_modified(|view| {
            let mut nodes = vec![seat(&me, None)];
            for peer in self.peers() {
                let state = peer.state();
                if state.trouble.is_none() || state.last_seen.elapsed() < self.settings.grace {
                    nodes.push(seat(&state.member, Some(peer.clone())));
                } else {
                    gone.push(peer.clone());
                }
            }
            let new = Arc::new(View { nodes, replicas: self.settings.replicas });
            let has_changed = new != *view;
            *view = new;
            has_changed
        });
        gone.iter().filter(|peer| !peer.may_have_writes("")).for_each(|peer| self.forget(peer.id));
    }

    /// Leaves a member that can be reached alone.
    pub(super) fn forget(&self, id: NodeId) {
        let known = self.peers.lock().get(&id).cloned();
        if let Some(peer) = known.filter(|peer| !peer.is_reachable()) {
            tracing::info!(node = peer.address(), "forgetting a member");
            self.peers.lock().remove(&id);
            peer.forgotten.cancel();
            let _ = self.journal.write(Blocking::assumed(), Batch::default().delete(&MEMBERS, &id.0));
        }
    }

    /// Has the whole group give up on the members of this address or id. Returns how many.
    pub async fn release(&self, name: &str) -> Result<usize, GroupError> {
        let peers = self.peers();
        let mut named: Vec<_> = peers.iter().filter(|it| it.address() == name || it.id.to_string() == name).collect();
        if named.is_empty() && (name == self.me().address || name == self.me().id.to_string()) {
            return Err(GroupError::Reachable(format!("{name} is this node, and")));
        }
        if named.is_empty() {
            return Err(GroupError::Unknown(name.into()));
        }
        named.retain(|peer| !peer.is_reachable());
        for gone in &named {
            let call = Call::Release(gone.id);
            join_all(peers.iter().map(|peer| peer.ask::<()>(&call))).await;
            self.forget(gone.id);
        }
        self.review();
        if named.is_empty() { Err(GroupError::Reachable(name.into())) } else { Ok(named.len()) }
    }
}
