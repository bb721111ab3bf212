//! How nodes find each other.

use crate::support::*;

on_etcd_and_on_peers!(a_lost_node_is_noticed_with_no_call_to_it);

fn own_ip() -> String {
    free_address().replace(":7420", "")
}

fn with_etcd(cluster: &Cluster, index: usize, flags: &str) -> Mount {
    cluster.node(index).variable("TIERFS_PEERS", "").flags(flags)
}

#[test]
fn one_address_or_a_dns_name_leads_to_the_whole_group() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 3);
    let first = cluster.node(0).variable("TIERFS_PEERS", "").flags("--listen 127.0.0.1:0").started();
    let address =
        first.run("status mnt --group --json").succeeds().json()["nodes"][0]["address"].as_str().unwrap().to_owned();
    let [second, third] = [1, 2]
        .map(|index| cluster.node(index).variable("TIERFS_PEERS", address.replace("127.0.0.1", "localhost")).started());
    wait_until_all_are_up([&first, &second, &third]);
}

#[test]
fn peers_use_the_advertised_address() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 3);
    let first = cluster.node(0).flags(&format!("--advertise {}", cluster.addresses[2])).started();
    let second = cluster.node(1).started();
    eventually("it tries that address", || health_of(&second, &cluster.addresses[2])["health"] == "unreachable");
    assert!(health_of(&second, &cluster.addresses[0]).is_null());
    assert_eq!(health_of(&first, &cluster.addresses[1])["health"], "up");
}

#[test]
fn an_unreachable_peer_list_leaves_a_working_mount_and_a_warning() {
    let s3 = S3::new();
    s3.put("file", "alone");
    let cluster = Cluster::new(&s3, 2);
    let mount = cluster.node(0).flags(&format!("--etcd http://{}", free_address()));
    mount.try_mount().exits(0, &[&cluster.addresses[1], "works alone", "etcd"]);
    assert_eq!(mount.read("file"), b"alone");
    mount.write("run/_SUCCESS", "");
    mount.sync();
}

#[test]
fn etcd_introduces_nodes_and_the_group_stands_while_it_is_down() {
    let (s3, mut etcd) = (S3::embedded(), Etcd::new(&own_ip(), None, ""));
    let (dataset, cluster, flags) =
        (Dataset::put(&s3, "train", 40, KIB), Cluster::new(&s3, 4), format!("--etcd {}", etcd.url));
    let [a, mut b] = [0, 1].map(|index| with_etcd(&cluster, index, &flags).started());
    let stranger = with_etcd(&cluster, 3, &format!("{flags} --group other")).started();
    wait_until_all_are_up([&a, &b]);
    etcd.stop();
    eventually("it says so", || a.glance()["group"]["warnings"].to_string().contains("etcd"));
    dataset.epoch(&a, 1);
    dataset.epoch(&b, 2);
    assert_eq!(s3.take_fetched_bytes(), dataset.total_bytes());
    let c = with_etcd(&cluster, 2, &flags).started();
    etcd.start();
    wait_until_all_are_up([&a, &b, &c]);
    assert_eq!(stranger.glance()["group"]["members"], 1);
    eventually("it is registered again", || b.glance()["group"]["warnings"] == serde_json::json!([]));
    b.unmount();
    let listed = etcd.control("get --prefix /tierfs/default/").out;
    assert!(listed.contains(&cluster.addresses[2]) && !listed.contains(&cluster.addresses[1]), "{listed}");
}

#[test]
fn etcd_takes_tls_a_client_certificate_and_a_user() {
    let (s3, ip, keys) = (S3::embedded(), own_ip(), Mount::with_arguments(""));
    keys.shell(&format!(
        "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
                 $new -subj /CN=ca -keyout ca.key -out ca.pem
                 $new -subj /O=etcd -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
                     -addext subjectAltName=IP:{ip} -addext basicConstraints=CA:FALSE
                 printf 'open sesame\\r\\n' | tr -d ' ' >password; echo wrong >wrong"
    ))
    .succeeds();
    let at = keys.home.path().display();
    let etcd = Etcd::new(
        &ip,
        None,
        &format!("--cert-file {at}/cert.pem --key-file {at}/key.pem --client-cert-auth --trusted-ca-file {at}/ca.pem"),
    );
    for line in ["user add root:opensesame", "user grant-role root root", "auth enable"] {
        etcd.control(&format!("--cacert {at}/ca.pem --cert {at}/cert.pem --key {at}/key.pem {line}"));
    }
    let cluster = Cluster::new(&s3, 3);
    let flags = format!(
        "--etcd {} --etcd-ca-file {at}/ca.pem --etcd-cert-file {at}/cert.pem --etcd-key-file {at}/key.pem --etcd-user root",
        etcd.url
    );
    let nodes = [0, 1]
        .map(|index| with_etcd(&cluster, index, &format!("{flags} --etcd-password-file {at}/password")).started());
    wait_until_all_are_up(&nodes);
    let refused = with_etcd(&cluster, 2, &format!("{flags} --etcd-password-file {at}/wrong")).started();
    eventually("it says why", || {
        refused.glance()["group"]["warnings"].to_string().contains("invalid user ID or password")
    });
    assert!(!nodes[0].log().contains("opensesame"));
}

#[test]
fn wrong_group_settings_name_their_cause() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 1);
    cluster
        .node(0)
        .variable("TIERFS_GROUP_SECRET_FILE", "")
        .try_mount()
        .exits(2, &["--group-secret-file", "tierfs secret"]);
    for (flags, saying) in [
        ("--peers http://a:1", "HOST:PORT"),
        ("--listen nowhere", "--listen"),
        ("--replicas 0", "from 1 to 8"),
        ("--group a/b", "--group"),
        ("--etcd http://me:hidden@127.0.0.1", "--etcd-user"),
        ("--etcd-user me", "go together"),
        ("--group-secret-file /dev/null", "32 random characters"),
    ] {
        assert!(!cluster.node(0).flags(flags).try_mount().exits(2, &[saying]).err.contains("hidden"));
    }
    let first = cluster.node(0).started();
    cluster.node(0).try_mount().exits(1, &["cannot listen on", "--listen"]);
    first.run("secret new").succeeds();
    first.run("secret new").exits(1, &["exists"]);
    assert_eq!(first.shell("stat -c '%a %s' new").out, "600 65\n");
    Mount::new(&s3, "").run("status mnt --group").exits(1, &["not in a cache group"]);
}

#[test]
fn an_etcd_member_that_stalls_does_not_keep_a_node_from_its_group() {
    let (s3, etcd) = (S3::embedded(), Etcd::new(&own_ip(), None, "--auth-token-ttl 1"));
    for line in ["user add root:opensesame", "user grant-role root root", "auth enable"] {
        etcd.control(line);
    }
    let (silent, cluster) = (serve(|_| std::future::pending()), Cluster::new(&s3, 2));
    let start = |index| {
        let node = with_etcd(&cluster, index, &format!("--etcd {silent},{} --etcd-user root", etcd.url));
        std::fs::write(node.file("password"), "opensesame").unwrap();
        node.flags("--etcd-password-file password").started()
    };
    let (_first, mut second) = (start(0), start(1));
    eventually("they have met", || second.glance()["group"]["members"] == 2);
    assert!(!second.log().contains("does not answer"));
    second.unmount();
    let listed = etcd.control("--user root:opensesame get --prefix /tierfs/default/").out;
    assert!(listed.contains(&cluster.addresses[0]) && !listed.contains(&cluster.addresses[1]), "{listed}");
}

/// `status` without `--group` sends nothing, so only SWIM or the end of the lease can tell.
fn a_lost_node_is_noticed_with_no_call_to_it(discovery: Discovery) {
    let s3 = S3::embedded();
    let cluster = Cluster::found_by(discovery, &s3, 3);
    let [a, b, mut lost] = cluster.start("");
    lost.kill();
    eventually("both notice", || [&a, &b].iter().all(|node| node.glance()["group"]["unreachable"] == 1));
    lost.start();
    wait_until_all_are_up([&a, &b, &lost]);
}

#[test]
fn all_calls_to_a_peer_share_one_connection() {
    let s3 = S3::embedded();
    let (dataset, cluster) = (Dataset::put(&s3, "train", 16, 3 * MIB), Cluster::new(&s3, 2));
    let _owner = cluster.node(0).variable("TIERFS_PEERS", "").started();
    let reader = cluster.node(1).flags("--consumer").started();
    dataset.epoch(&reader, 1);
    let count = format!("ss --no-header --tcp state established dst {} | wc -l", cluster.addresses[0]);
    // The one that the first hello has used closes when it has been idle.
    eventually("there is one", || {
        dataset.epoch(&reader, 2);
        reader.shell(&count).succeeds().out == "1\n"
    });
    assert_eq!(reader.counter("peer_received_bytes"), dataset.total_bytes());
}
