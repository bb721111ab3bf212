//! A file that every node reads at once.

use crate::support::*;

const SIZE: usize = 24 * MIB;
const READERS: usize = 6;

/// One node owns every stripe.
fn owner_and_readers(cluster: &Cluster) -> (Mount, Vec<Mount>) {
    let owner = cluster.node(0).started();
    let readers: Vec<Mount> = (1..=READERS).map(|index| cluster.node(index).flags("--consumer").started()).collect();
    wait_until_all_are_up(readers.iter().chain([&owner]));
    (owner, readers)
}

#[test]
fn it_spreads_through_its_readers_and_leaves_the_store_once() {
    let s3 = S3::embedded();
    let model = bytes(1, SIZE);
    s3.put("model", model.clone());
    let (owner, readers) = owner_and_readers(&Cluster::new(&s3, 1 + READERS));
    in_parallel(&readers, |reader| assert_same(&reader.read("model"), &model));
    assert_eq!(s3.take_fetched_bytes(), SIZE);
    let relayed: usize = readers.iter().map(|reader| reader.counter("peer_sent_bytes")).sum();
    assert!(relayed >= 2 * SIZE, "the readers have sent each other {relayed} bytes");
    assert_eq!(owner.counter("peer_sent_bytes") + relayed, READERS * SIZE);
}

#[test]
fn the_owner_makes_up_for_a_relay_that_has_died_or_sends_damaged_blocks() {
    let s3 = S3::embedded();
    let model = bytes(1, 8 * MIB);
    s3.put("model", model.clone());
    let cluster = Cluster::new(&s3, 7);
    let owner = cluster.node(0).started();
    let consumer = |index| cluster.node(index).flags("--consumer");
    let damaging = consumer(1).variable("FAILPOINTS", "peer-damages-blocks=return").started();
    let mut dying = consumer(2).started();
    let later = [3, 4, 5, 6].map(|index| consumer(index).started());
    wait_until_all_are_up(later.iter().chain([&owner, &damaging, &dying]));
    for first in [&damaging, &dying] {
        assert_same(&first.read("model"), &model);
    }
    dying.kill();
    in_parallel(&later, |reader| assert_same(&reader.read("model"), &model));
    assert_eq!(s3.take_fetched_bytes(), model.len());
    assert!(damaging.counter("peer_sent_bytes") > 0, "nobody was referred to it");
}
