use super::*;
use crate::catalog::Table;
use crate::group::testing::{GRACE, MEMBER_AS_STORED, add_peer, journal, lose, member, membership, root};
use crate::group::transport::UnreachableReason;
use crate::runtime::on_own_thread;

fn ids_in_view(membership: &Membership) -> Vec<u64> {
    membership.view().nodes.iter().map(|node| node.id.as_u64()).collect()
}

fn read_only_member(id: u64) -> Member {
    Member { roots: vec![Root { writable: false, ..root("s3:bucket/data/") }], ..member(id) }
}

async fn restarted(journal: Arc<Catalog>) -> Arc<Membership> {
    let membership = membership(journal);
    membership.load().await;
    membership
}

#[test]
fn a_node_is_never_its_own_peer() {
    let membership = membership(journal());
    assert!(!membership.learn_all([(membership.me(), Evidence::Answered)]));
    assert_eq!(ids_in_view(&membership), [0]);
}

#[test]
fn watchers_hear_of_changes_and_not_of_repeated_hellos() {
    let membership = membership(journal());
    add_peer(&membership, member(1));
    let views = membership.watch_view();
    assert!(!membership.learn_all([(member(1), Evidence::Answered)]));
    membership.update_view();
    assert!(!views.has_changed().unwrap());
    assert!(membership.learn_all([(Member { weight: 5, ..member(1) }, Evidence::Answered)]));
    assert!(views.has_changed().unwrap());
}

#[tokio::test(start_paused = true)]
async fn the_grace_counts_from_when_a_member_is_lost_and_not_from_its_last_word() {
    let membership = membership(journal());
    let peer = add_peer(&membership, member(1));
    tokio::time::advance(2 * GRACE).await;
    lose(&peer);
    tokio::time::advance(GRACE / 2).await;
    lose(&peer);
    assert!(membership.overdue_peers().is_empty());
    tokio::time::advance(GRACE / 2).await;
    assert_eq!(membership.overdue_peers().len(), 1);
    assert_eq!(ids_in_view(&membership), [0, 1]);
    membership.forget(peer.id());
    assert_eq!(ids_in_view(&membership), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_majority_leaves_out_the_members_that_are_known_to_have_stopped() {
    let membership = membership(journal());
    let of_protocol_2 = |member| Member { protocol: Some(2), ..member };
    let writer = add_peer(&membership, of_protocol_2(member(1)));
    let readers = [2, 3].map(|id| add_peer(&membership, of_protocol_2(read_only_member(id))));
    let verdicts = || (membership.is_majority(Peer::is_reachable), membership.could_be_outvoted(Peer::is_reachable));
    readers.iter().for_each(|reader| lose(reader));
    assert_eq!(verdicts(), (true, false), "every writer has heard");
    lose(&writer);
    assert_eq!(verdicts(), (false, true));
    writer.record_failure(&UnreachableReason::NotListening.into());
    assert!(!verdicts().0, "its daemon may only be restarting");
    tokio::time::advance(RESTART_TAKES).await;
    assert!(verdicts().0);
}

#[tokio::test]
async fn the_stored_record_never_changes() {
    let journal = journal();
    let membership = membership(journal.clone());
    add_peer(&membership, member(1));
    membership.save().await;
    let rows = on_own_thread(|io| journal.rows(io, &Table::<String>::new(TableId::Members), b"").unwrap());
    assert_eq!(rows, [(vec![0, 0, 0, 0, 0, 0, 0, 1], MEMBER_AS_STORED.to_owned())]);
}

#[test]
fn only_an_unreachable_member_can_be_forgotten() {
    let membership = membership(journal());
    let peer = add_peer(&membership, member(1));
    membership.forget(peer.id());
    assert_eq!(membership.peers().len(), 1);
    lose(&peer);
    membership.forget(peer.id());
    assert_eq!(membership.peers().len(), 0);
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
    after.learn_all([(member(2), Evidence::Gossip)]);
    after.stop_waiting_for_unlisted(&[member(1).address].into());
    let awaited: Vec<bool> = after.peers().iter().map(|peer| peer.may_have_writes("")).collect();
    assert_eq!(awaited, [true, true, false]);
}
