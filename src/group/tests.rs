//! Whole groups on loopback, with a service that gives canned replies.

use super::testing::{CannedService, GRACE, journal, lose, root, secret};
use super::wire::*;
use super::*;
use crate::cache::{BlockIndex, CacheKey};
use crate::store::ObjectVersion;

async fn unjoined(id: u64, peers: Vec<String>) -> Arc<Group> {
    let settings = GroupSettings {
        name: "default".into(),
        secret: secret(),
        listen: "127.0.0.1:0".parse().unwrap(),
        advertise: None,
        peers,
        etcd: None,
        replicas: 1,
        // The second node owns nothing, so every stripe of a shared source is the first one's.
        is_consumer: id == 2,
        timeout: Duration::from_secs(60),
        grace: GRACE,
        sending_memory_bytes: 0,
    };
    let node = NodeSetup { id: NodeId::from_u64(id), capacity: 1000, journal: journal() };
    let group = Group::new(settings, IfTaken::Fail, node).await.unwrap();
    group.set_roots(vec![root("s3:first/")]);
    group
}

struct TwoNodes {
    owner: Arc<Group>,
    owner_service: Arc<CannedService>,
    consumer: Arc<Group>,
}

async fn two_nodes() -> TwoNodes {
    let owner = unjoined(1, Vec::new()).await;
    let owner_service = Arc::new(CannedService::default());
    owner.join(owner_service.clone(), false).await;
    let consumer = unjoined(2, vec![owner.me().address]).await;
    consumer.join(Arc::new(CannedService::default()), false).await;
    TwoNodes { owner, owner_service, consumer }
}

fn has_owner(view: &View, address: &str) -> bool {
    !view.owners(address, CacheKey::new(address, &ObjectVersion::default()), BlockIndex(0)).is_empty()
}

/// The limit only turns a hang into a failure.
async fn eventually<T>(condition: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), condition).await.unwrap()
}

#[tokio::test]
async fn the_view_follows_the_roots_even_before_joining() {
    let group = unjoined(1, Vec::new()).await;
    let views = group.watch_view();
    assert!(has_owner(&group.view(), "s3:first/file"));
    group.set_roots(vec![root("s3:second/")]);
    assert!(views.has_changed().unwrap());
    assert!(has_owner(&group.view(), "s3:second/file"));
    assert!(!has_owner(&group.view(), "s3:first/file"));
}

#[tokio::test]
async fn a_change_of_roots_reaches_the_views_and_the_barriers_of_peers() {
    let TwoNodes { owner, consumer, .. } = two_nodes().await;
    let mut views = consumer.watch_view();
    assert!(has_owner(&consumer.view(), "s3:first/file"));
    assert!(!consumer.peers()[0].may_have_writes("s3:second/"));

    owner.set_roots(vec![root("s3:first/"), root("s3:second/")]);
    eventually(views.wait_for(|view| has_owner(view, "s3:second/file"))).await.unwrap();
    assert!(consumer.peers()[0].may_have_writes("s3:second/"));

    owner.set_roots(Vec::new());
    eventually(views.wait_for(|view| !has_owner(view, "s3:first/file"))).await.unwrap();
    assert!(consumer.peers()[0].is_reachable(), "a node with no sources stays a member");
}

#[tokio::test]
async fn a_node_that_has_been_forgotten_without_noticing_makes_itself_known_again() {
    let TwoNodes { owner, consumer, .. } = two_nodes().await;
    let id = consumer.me().id;
    lose(&owner.peers()[0]);
    owner.membership.forget(id);
    assert!(owner.peers().is_empty());
    eventually(owner.watch_view().wait_for(|view| view.nodes.iter().any(|node| node.id == id))).await.unwrap();
}

#[tokio::test]
async fn each_tree_action_reaches_its_own_method() {
    let nodes = two_nodes().await;
    let peer = &nodes.consumer.peers()[0];
    let target = || TreeTarget { address: "s3:first/".into(), job: None };
    assert_eq!(peer.call(UnpinTree(target())).await.unwrap(), 1);
    assert_eq!(peer.call(EvictTree(target())).await.unwrap().files, 2);
    assert_eq!(peer.call(RefreshTree(target())).await.unwrap(), 3);
}

#[tokio::test]
async fn a_declined_call_leaves_the_peer_reachable_and_only_an_invalid_one_is_counted() {
    let nodes = two_nodes().await;
    let peer = &nodes.consumer.peers()[0];
    let range = || StripeRange { address: "s3:first/file".into(), version: ObjectVersion::new("", 1), blocks: 0..1 };
    assert_eq!(peer.call(Replicate(range())).await.unwrap_err().to_string(), "no space");
    assert_eq!(nodes.owner.stats().refusals.get(), 0);
    assert_eq!(peer.call(Recheck(range())).await.unwrap_err().to_string(), "not ours");
    assert_eq!(nodes.owner.stats().refusals.get(), 1);
    assert!(peer.is_reachable());
}

#[tokio::test]
async fn a_call_is_dropped_when_its_caller_hangs_up() {
    let nodes = two_nodes().await;
    let peer = &nodes.consumer.peers()[0];
    let call = ListFolder { folder: "s3:first/".into(), after: String::new(), max_age: Duration::ZERO };
    tokio::select! {
        _ = peer.call(call) => panic!("the service never replies"),
        () = nodes.owner_service.listing_began.notified() => {}
    }
    eventually(nodes.owner_service.listing_dropped.cancelled()).await;
}

#[tokio::test]
async fn a_stopped_group_has_let_go_of_its_service_and_keeps_no_writer_waiting() {
    let TwoNodes { owner, owner_service, consumer } = two_nodes().await;
    owner.leave(true).await;
    assert_eq!(consumer.peers()[0].stage(), MemberStage::Left);
    eventually(owner.stop()).await;
    assert_eq!(Arc::strong_count(&owner_service), 1);
    eventually(owner.invalidations.announce(Vec::new(), Audience::PeersWithIntents)).await;
}
