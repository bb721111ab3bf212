use super::*;
use crate::group::testing::{GRACE, add_peer, journal, lose, member, membership, root};

fn ids_in_view(membership: &Membership) -> Vec<u64> {
    membership.view().nodes.iter().map(|node| node.id.as_u64()).collect()
}

fn read_only_member(id: u64) -> Member {
    Member { roots: vec![Root { writable: false, ..root("s3:bucket/data/") }], ..member(id) }
}

async fn restarted(journal: Arc<Catalog>) -> Arc<Membership> {
    let membership = membership(journal);
    for member in membership.stored_members().await {
        membership.learn(member, Evidence::Stored);
    }
    membership
}

#[test]
fn a_node_is_never_its_own_peer() {
    let membership = membership(journal());
    assert!(matches!(membership.learn(membership.me(), Evidence::Answered), Learned::Nothing));
    assert_eq!(ids_in_view(&membership), [0]);
}

#[test]
fn watchers_hear_of_changes_and_not_of_repeated_heartbeats() {
    let membership = membership(journal());
    add_peer(&membership, member(1));
    let views = membership.watch_view();
    assert!(matches!(membership.learn(member(1), Evidence::Answered), Learned::Nothing));
    membership.update_view();
    assert!(!views.has_changed().unwrap());
    assert!(matches!(membership.learn(Member { weight: 5, ..member(1) }, Evidence::Answered), Learned::Change));
    assert!(views.has_changed().unwrap());
}

#[tokio::test(start_paused = true)]
async fn after_the_grace_a_lost_member_has_no_stripes_and_is_forgotten_unless_it_may_have_writes() {
    let membership = membership(journal());
    let writer = add_peer(&membership, member(1));
    let reader = add_peer(&membership, read_only_member(2));
    add_peer(&membership, member(3));
    lose(&writer);
    lose(&reader);
    tokio::time::advance(GRACE / 2).await;
    membership.update_view();
    assert_eq!(ids_in_view(&membership), [0, 1, 2, 3]);

    tokio::time::advance(GRACE).await;
    membership.update_view();
    assert_eq!(ids_in_view(&membership), [0, 3]);
    assert!(reader.is_forgotten() && membership.peer(reader.id()).is_none());
    assert!(writer.may_have_writes(""));

    membership.learn(member(1), Evidence::Answered);
    assert_eq!(ids_in_view(&membership), [0, 1, 3]);
}

#[test]
fn only_an_unreachable_member_can_be_forgotten() {
    let membership = membership(journal());
    let peer = add_peer(&membership, member(1));
    membership.forget(peer.id());
    assert_eq!(membership.peer_count(), 1);
    lose(&peer);
    membership.forget(peer.id());
    assert_eq!(membership.peer_count(), 0);
    assert!(!peer.may_have_writes(""), "a barrier that holds the peer must stop waiting");
}

#[tokio::test]
async fn a_restart_remembers_the_members_that_were_not_forgotten() {
    let journal = journal();
    let before = membership(journal.clone());
    add_peer(&before, member(1));
    let forgotten = add_peer(&before, member(2));
    before.save().await;
    lose(&forgotten);
    before.forget(forgotten.id());
    before.save().await;

    let after = restarted(journal).await;
    assert_eq!(ids_in_view(&after), [0, 1]);
    assert!(after.reachable_peers().is_empty());
}

#[tokio::test]
async fn after_a_restart_only_members_that_are_listed_or_gossiped_about_are_waited_for() {
    let journal = journal();
    let before = membership(journal.clone());
    for id in 1..=3 {
        add_peer(&before, member(id));
    }
    before.save().await;

    let after = restarted(journal).await;
    after.learn(member(2), Evidence::Gossip);
    after.stop_waiting_for_unlisted(&[member(1).address]);
    let awaited: Vec<bool> = after.peers().iter().map(|peer| peer.may_have_writes("")).collect();
    assert_eq!(awaited, [true, true, false]);
}
