//! The literals here are what released versions send. They must never be edited to make a test pass.

use super::*;
use crate::cache::Evicted;
use crate::group::testing::{MEMBER_AS_STORED, member};

const MEMBER_IN_CALL: &str = r#"{"id":"0000000000000001","started":100,"stage":"serving","host":"node1","address":"127.0.0.1:1","weight":1000,"replicas":1,"roots":[{"address":"s3:bucket/data/","writable":true}]}"#;
const RANGE: &str = r#"{"address":"s3:b/k","version":{"etag":"e","size":9},"blocks":{"start":0,"end":1}}"#;
const NOTHING: &str = r#"{"Ok":null}"#;

fn version() -> ObjectVersion {
    ObjectVersion::new("e", 9)
}

fn range() -> StripeRange {
    StripeRange { address: "s3:b/k".into(), version: version(), blocks: 0..1 }
}

/// Fills in the long parts that many literals share.
fn expand(literal: &str) -> String {
    let literal = literal.replace("$NODE", r#""0000000000000001""#);
    literal.replace("$RANGE", RANGE).replace("$CALLER", MEMBER_IN_CALL).replace("$MEMBER", MEMBER_AS_STORED)
}

#[track_caller]
fn assert_envelope(envelope: CallEnvelope, literal: &str) {
    let literal = expand(literal);
    assert_eq!(envelope.encode(), literal);
    assert_eq!(serde_json::from_str::<CallEnvelope>(&literal).unwrap().encode(), literal);
}

/// Checks that the call and the reply are written as their literals, and are read back from them.
#[track_caller]
fn assert_exchange<C: PeerCall>(call: C, call_literal: &str, reply: C::Reply, reply_literal: &str) {
    assert_envelope(call.into_envelope(), call_literal);
    let reply_literal = expand(reply_literal);
    assert_eq!(encode_reply::<C>(&reply), reply_literal);
    let after_keep_alives = [&[KEEP_ALIVE; 2], reply_literal.as_bytes()].concat();
    let decoded = decode_reply::<C::Reply>(&after_keep_alives).unwrap().unwrap();
    assert_eq!(encode_reply::<C>(&decoded), reply_literal);
}

#[test]
fn the_calls_about_membership_never_change() {
    assert_exchange(
        Hello { member: member(1), membership_hash: u64::MAX, gossip: Vec::new(), details: None },
        r#"{"hello":{"member":$CALLER,"roster_hash":18446744073709551615,"others":[]}}"#,
        Hello { member: member(1), membership_hash: 3, gossip: vec![member(1)], details: None },
        r#"{"Ok":{"member":$MEMBER,"others":[$MEMBER],"roster_hash":3}}"#,
    );
    assert_exchange(ReleaseMember(NodeId::from_u64(255)), r#"{"release":"00000000000000ff"}"#, (), NOTHING);
    let stages = [MemberStage::Serving, MemberStage::LeftWithPendingWrites, MemberStage::Left];
    assert_eq!(serde_json::to_string(&stages).unwrap(), r#"["serving","left_with_pending_writes","left"]"#);
}

#[test]
fn the_calls_about_blocks_never_change() {
    for (effort, literal) in [
        (Effort::CachedOnly, r#"{"blocks":{"piece":$RANGE,"effort":"cached_only"}}"#),
        (Effort::Prefetch, r#"{"blocks":{"piece":$RANGE,"effort":"guess"}}"#),
        (Effort::Background, r#"{"blocks":{"piece":$RANGE,"effort":"background"}}"#),
        (Effort::Urgent, r#"{"blocks":{"piece":$RANGE,"effort":"urgent"}}"#),
    ] {
        assert_envelope(CallEnvelope::Blocks(GetBlocks { range: range(), effort, relays: false }), literal);
    }
    assert_exchange(Recheck(range()), r#"{"recheck":$RANGE}"#, (), NOTHING);
    assert_exchange(Replicate(range()), r#"{"replicate":$RANGE}"#, (), NOTHING);
}

#[test]
fn the_calls_about_names_never_change() {
    let key = |invalidation| KeyInvalidation { address: "s3:b/k".into(), invalidation, age: Duration::new(1, 2) };
    assert_exchange(
        Invalidate(vec![key(Invalidation::Put(version())), key(Invalidation::Deleted), key(Invalidation::Changed)]),
        r#"{"notices":[{"address":"s3:b/k","news":{"put":{"etag":"e","size":9}},"age":{"secs":1,"nanos":2}},{"address":"s3:b/k","news":"deleted","age":{"secs":1,"nanos":2}},{"address":"s3:b/k","news":"changed","age":{"secs":1,"nanos":2}}]}"#,
        (),
        NOTHING,
    );
    assert_exchange(
        ListFolder { folder: "s3:b/".into(), after: "a".into(), max_age: Duration::from_secs(15) },
        r#"{"list":{"folder":"s3:b/","after":"a","max_age":{"secs":15,"nanos":0}}}"#,
        SharedPage {
            marker: Default::default(),
            keys: vec![SharedKey { key: "k".into(), version: version(), modified: Timestamp(5) }],
            to: "k".into(),
            began_ago: Duration::from_secs(2),
            ended_ago: Duration::from_secs(1),
            skipped: 4,
        },
        r#"{"Ok":{"began_ago":{"nanos":0,"secs":2},"ended_ago":{"nanos":0,"secs":1},"keys":[["k",{"etag":"e","size":9},5]],"skipped":4,"to":"k"}}"#,
    );
}

#[test]
fn the_call_of_the_barrier_never_changes() {
    let ticket = FlushTicket { started: Timestamp(100), moment: 7 };
    let of_marker =
        Scope { tree: "s3:b/".into(), marker_closed_at: Some(Timestamp(5)), owner: None, every_change: None };
    assert_exchange(
        FlushWrites { scope: of_marker, ticket: None },
        r#"{"flush":{"scope":{"tree":"s3:b/","marker_closed_at":5,"owner":null},"ticket":null}}"#,
        FlushReply { ticket, blocker: Some(Blocker { what: "shard".into(), stuck_reason: Some("denied".into()) }) },
        r#"{"Ok":[{"moment":7,"started":100},{"trouble":"denied","what":"shard"}]}"#,
    );
    let of_delete = Scope {
        tree: "s3:b/".into(),
        marker_closed_at: None,
        owner: Some(ScopeOwner { uid: 1000, job: Some("job".into()) }),
        every_change: None,
    };
    assert_exchange(
        FlushWrites { scope: of_delete, ticket: Some(ticket) },
        r#"{"flush":{"scope":{"tree":"s3:b/","marker_closed_at":null,"owner":[1000,"job"]},"ticket":{"started":100,"moment":7}}}"#,
        FlushReply { ticket, blocker: None },
        r#"{"Ok":[{"moment":7,"started":100},null]}"#,
    );
}

#[test]
fn the_steps_of_a_warmup_never_change() {
    assert_exchange(
        WarmupCall { id: 7, step: PlanShare { ranges: vec![range()], will_fetch: true } },
        r#"{"share":{"session":7,"step":{"plan":{"pieces":[$RANGE],"keeps":true}}}}"#,
        SharePlan { cached_bytes: 1, needed_bytes: 2, available_bytes: 3, needed_inodes: 4, available_inodes: Some(5) },
        r#"{"Ok":{"available_bytes":3,"available_inodes":5,"cached_bytes":1,"needed_bytes":2,"needed_inodes":4}}"#,
    );
    let released: SharePlan =
        serde_json::from_str(r#"{"available_bytes":3,"cached_bytes":1,"needed_bytes":2}"#).unwrap();
    assert_eq!((released.needed_inodes, released.available_inodes), (0, None));
    assert_exchange(
        WarmupCall { id: 7, step: FetchShare { ranges: vec![range()], bytes_per_second: Some(8) } },
        r#"{"share":{"session":7,"step":{"fetch":{"pieces":[$RANGE],"bytes_per_second":8}}}}"#,
        vec![None],
        r#"{"Ok":[null]}"#,
    );
    assert_exchange(
        WarmupCall { id: 7, step: CheckShare(vec![range()]) },
        r#"{"share":{"session":7,"step":{"check":[$RANGE]}}}"#,
        vec![Some("missing".into())],
        r#"{"Ok":["missing"]}"#,
    );
    assert_exchange(
        WarmupCall { id: 7, step: PinShare { trees: vec!["s3:b/".into()], expires: Some(Timestamp(5)) } },
        r#"{"share":{"session":7,"step":{"pin":{"trees":["s3:b/"],"expires":5}}}}"#,
        (),
        NOTHING,
    );
    let renew = WarmupCall { id: 7, step: RenewShare };
    assert_exchange(renew, r#"{"share":{"session":7,"step":"keep_alive"}}"#, (), NOTHING);
    let finish = WarmupCall { id: 7, step: FinishShare };
    assert_exchange(finish, r#"{"share":{"session":7,"step":"finish"}}"#, 2, r#"{"Ok":2}"#);
}

#[test]
fn the_calls_of_operators_never_change() {
    let target = |job: Option<&str>| TreeTarget { address: "s3:b/".into(), job: job.map(str::to_owned) };
    assert_exchange(
        UnpinTree(target(None)),
        r#"{"tree":{"action":"unpin","address":"s3:b/","job":null}}"#,
        1,
        r#"{"Ok":1}"#,
    );
    assert_exchange(
        EvictTree(target(Some("job"))),
        r#"{"tree":{"action":"evict","address":"s3:b/","job":"job"}}"#,
        Evicted { files: 1, bytes: 2, pinned_files: 3, open_files: 4 },
        r#"{"Ok":{"bytes":2,"files":1,"open_files":4,"pinned_files":3}}"#,
    );
    assert_exchange(
        RefreshTree(target(None)),
        r#"{"tree":{"action":"refresh","address":"s3:b/","job":null}}"#,
        3,
        r#"{"Ok":3}"#,
    );
    assert_exchange(
        GetReport,
        r#""report""#,
        NodeReport {
            version: "0.1.0".into(),
            used_bytes: 1,
            capacity_bytes: 2,
            failed_disks: 3,
            hit_rate: Some(0.5),
            downloaded_bytes: 4,
            sent_bytes: 5,
            pending_uploads: 6,
            pending_upload_bytes: 7,
        },
        r#"{"Ok":{"capacity_bytes":2,"downloaded_bytes":4,"failed_disks":3,"hit_rate":0.5,"pending_upload_bytes":7,"pending_uploads":6,"sent_bytes":5,"used_bytes":1,"version":"0.1.0"}}"#,
    );
}

#[test]
fn the_reply_with_an_error_never_changes() {
    let literal = r#"{"Err":"no space"}"#;
    assert_eq!(encode_error_reply("no space"), literal);
    assert_eq!(decode_reply::<u64>(literal.as_bytes()).unwrap(), Err("no space".into()));
}

#[test]
fn only_a_node_that_listens_on_every_interface_gets_the_address_that_it_was_seen_at() {
    let seen = |address: &str| {
        let mut member = Member { address: address.into(), ..member(1) };
        member.fill_in_address("::ffff:127.0.0.9".parse().unwrap());
        member.address
    };
    assert_eq!(seen("0.0.0.0:7420"), "127.0.0.9:7420");
    assert_eq!(seen("127.0.0.1:7420"), "127.0.0.1:7420");
    assert_eq!(seen("node1:7420"), "node1:7420");
}

proptest::proptest! {
    #[test]
    fn stripe_ranges_cover_their_blocks_and_each_lies_in_one_stripe(start in 0..100u64, length in 1..100u64) {
        let ranges: Vec<_> = by_stripe(start..start + length).collect();
        assert!(ranges.iter().cloned().flatten().eq(start..start + length));
        for blocks in ranges {
            assert!(StripeRange { address: String::new(), version: ObjectVersion::new("", 1 << 40), blocks }.is_valid());
        }
    }
}

/// Checks that a call of this type, and each of the replies, is read from its literal and written back as that.
#[track_caller]
fn assert_spelled<C: PeerCall + serde::de::DeserializeOwned>(name: &str, fields: &str, replies: &[&str]) {
    let call: C = serde_json::from_str(&expand(fields)).unwrap();
    assert_envelope(call.into_envelope(), &format!(r#"{{"{name}":{fields}}}"#));
    for reply in replies.iter().map(|reply| expand(&format!(r#"{{"Ok":{reply}}}"#))) {
        assert_eq!(encode_reply::<C>(&decode_reply(reply.as_bytes()).unwrap().unwrap()), reply);
    }
}

#[test]
fn what_protocol_2_adds_to_the_earlier_calls_never_changes() {
    assert_spelled::<Hello>(
        "hello",
        r#"{"member":{"id":$NODE,"started":1,"stage":"serving","host":"h","address":"a:1","weight":0,"replicas":1,"roots":[],"protocol":2,"revision":3},"roster_hash":4,"others":[],"details":{"wants_members":true,"swim_renewals":5,"terms":{"from":$NODE,"run":1,"sequence":6,"follows":null,"terms":[],"ended":[],"losses":[]}}}"#,
        &[],
    );
    for selection in [r#""all""#, r#"{"name":{"name":"k","will_change":true}}"#] {
        let scope = format!(r#"{{"tree":"s3:b/","marker_closed_at":null,"owner":null,"every_change":{selection}}}"#);
        assert_spelled::<FlushWrites>("flush", &format!(r#"{{"scope":{scope},"ticket":null}}"#), &[]);
    }
    let call = GetBlocks { range: range(), effort: Effort::Relay, relays: true };
    assert_envelope(CallEnvelope::Blocks(call), r#"{"blocks":{"piece":$RANGE,"effort":"relay","relays":true}}"#);
    assert_spelled::<SwimPacket>("swim", r#""00ff""#, &[r#"{"knows_sender":false}"#]);
    assert_eq!(REFERRAL_TAG, b'R');
    assert_eq!(short_hash(&(1, ["a"])).to_le_bytes(), blake3::hash(br#"[1,["a"]]"#).as_bytes()[..8]);
}

#[test]
fn the_calls_about_intents_never_change() {
    assert_spelled::<Announce>(
        "announce",
        r#"{"from":$NODE,"run":1,"sequence":3,"follows":2,"terms":[{"folder":"s3:b/","number":4,"is_deposed":false,"idle":[$NODE],"users":[5]}],"ended":["s3:b/old/"],"losses":[{"writes":{"node":"a:1","folders":["s3:b/"],"trees":[],"users":[5]},"age":{"secs":1,"nanos":0}}]}"#,
        &[r#""needs_all""#, r#"{"applied":{"absent":[$NODE],"holding":["s3:b/"],"outdated":[["s3:b/",7]],"run":1}}"#],
    );
    assert_spelled::<Nominate>("nominate", r#"{"folder":"s3:b/","candidate":$NODE}"#, &["$NODE"]);
    assert_spelled::<Claim>(
        "claim",
        r#"{"folder":"s3:b/","holder":$NODE,"run":1,"intents":[{"name":"k","sequence":2,"state":{"pending":{"closed":{"suffix":"","size":3,"modified":4,"attributes":null}},"unsent_by":5},"stored":[{"key":"k","invalidation":"deleted","age":{"secs":1,"nanos":0}}]}],"is_complete":true,"reservation":{"name":"n","sequence":6,"state":{"pending":{"open":{"attributes":null}},"unsent_by":null},"stored":[]}}"#,
        &[
            r#"{"here":{"at_reserved_name":{"ends_at":null,"intents":[],"stored":[]},"is_witnessed":true,"run":1,"term_number":2}}"#,
            r#"{"elsewhere":$NODE}"#,
            r#""nowhere""#,
        ],
    );
    for names in [r#"{"only":"k"}"#, r#"{"after":"k"}"#] {
        assert_spelled::<ListIntents>(
            "list_intents",
            &format!(r#"{{"folder":"s3:b/","asker":$NODE,"names":{names}}}"#),
            &[
                r#"{"here":{"ends_at":"k","intents":[{"holder":$NODE,"name":"k","pending":"removed","sequence":1}],"stored":[]}}"#,
            ],
        );
    }
    assert_spelled::<FindWriters>(
        "find_writers",
        r#"{"scope":{"tree":"s3:b/","marker_closed_at":5,"owner":null},"absent":[$NODE]}"#,
        &[r#"{"losses":[],"writers":[$NODE]}"#],
    );
    assert_eq!(serde_json::to_string(&PendingName::Leaving).unwrap(), r#""leaving""#);
    assert_spelled::<ExpireName>("expire_name", r#""s3:b/k""#, &["null"]);
}

#[test]
fn the_calls_about_locks_never_change() {
    assert_spelled::<RequestVote>(
        "request_vote",
        r#"{"server":$NODE,"number":1}"#,
        &[
            r#"{"promised":{"earlier_leases_last":{"nanos":0,"secs":2},"possible_holders":[$NODE]}}"#,
            r#"{"promised_to":$NODE}"#,
        ],
    );
    assert_spelled::<Resign>("resign", r#"{"server":$NODE,"number":1}"#, &["null"]);
    assert_spelled::<SyncLocks>(
        "sync_locks",
        r#"{"holder":$NODE,"run":1,"sequence":2,"follows":{"server":$NODE,"number":3},"files":{"s3:b/k":[{"family":"fcntl","first":4,"last":5,"is_exclusive":false}]},"wanted":null}"#,
        &[
            r#"{"synced":[{"number":3,"server":$NODE},"granted"]}"#,
            r#"{"synced":[{"number":3,"server":$NODE},"recovering"]}"#,
            r#"{"synced":[{"number":3,"server":$NODE},{"conflict":{"family":"flock","first":0,"is_exclusive":true,"last":5}}]}"#,
            r#"{"needs_all":{"number":3,"server":$NODE}}"#,
            r#"{"elsewhere":$NODE}"#,
            r#""not_serving""#,
        ],
    );
    assert_spelled::<AwaitUnlock>(
        "await_unlock",
        r#"{"holder":$NODE,"wanted":{"address":"s3:b/k","lock":{"family":"flock","first":0,"last":5,"is_exclusive":true}}}"#,
        &["null"],
    );
}

#[test]
fn the_calls_about_kept_trees_never_change() {
    assert_spelled::<SyncKeptTrees>(
        "sync_kept_trees",
        r#"{"trees":[{"key":{"address":"s3:b/set","is_pin":true,"include":["*.tar"],"exclude":[]},"version":1,"is_ended":false,"expires":2,"bytes_per_second":3,"owners_hash":4}],"hash":5}"#,
        &["[]"],
    );
    assert_spelled::<CountTree>(
        "count_tree",
        r#"{"addresses":["s3:b/set"],"time_limit":{"secs":1,"nanos":0}}"#,
        &[r#"{"bytes":1,"cached_bytes":2,"complete":true,"files":3,"pinned_bytes":4}"#],
    );
}
