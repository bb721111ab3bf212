//! Callers that a node must turn away.

use std::io::Write;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

#[expect(dead_code, reason = "the tests need only its TLS")]
#[path = "../../../src/group/secret.rs"]
mod secret;

/// Sends bytes as a member would, and returns the answer as text.
fn send(address: &str, request: &str) -> String {
    RUNTIME.block_on(async {
        let socket = tokio::net::TcpStream::connect(address).await.unwrap();
        let tls = secret::Secret::new(SECRET).unwrap().tls(&[]).unwrap();
        let name = socket.peer_addr().unwrap().ip().into();
        let mut stream = tls.connector.connect(name, socket).await.unwrap();
        let mut answer = Vec::new();
        stream.write_all(request.as_bytes()).await.unwrap();
        let _ = stream.read_to_end(&mut answer).await;
        String::from_utf8_lossy(&answer).into_owned()
    })
}

fn request(version: u32, length: usize, body: &str) -> String {
    format!(
        "POST /tierfs/{version} HTTP/1.1\r\ntierfs-group: default\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
    )
}

#[test]
fn bad_calls_are_refused_and_counted() {
    let s3 = S3::embedded();
    s3.put("open/file", "shared bytes");
    s3.put("private/file", "private bytes");
    let cluster = Cluster::new(&s3, 1);
    let (mut node, address) = (cluster.node(0), &cluster.addresses[0]);
    node.arguments[0] += "/open";
    node.start();
    let call = |body: serde_json::Value| request(1, body.to_string().len(), &body.to_string());
    let blocks = |key: &str, content: &str, end: u64| {
        let etag = hex::encode(<md5::Md5 as md5::Digest>::digest(content));
        let piece = json!({ "address": format!("s3:{}:data/{key}", s3.url), "version": { "etag": etag, "size": content.len() }, "blocks": { "start": 0, "end": end } });
        call(json!({ "blocks": { "piece": piece, "effort": "urgent" } }))
    };
    assert!(send(address, &blocks("open/file", "shared bytes", 1)).contains("shared bytes"));
    assert_eq!(node.counter("peer_refusals"), 0);
    s3.take();
    let list = json!({ "list": { "folder": format!("s3:{}:data/", s3.url), "after": "", "max_age": { "secs": 1, "nanos": 0 } } });
    let cases = [
        (request(2, 2, "{}"), "peer protocol 1 only"),
        (request(1, 1 << 40, ""), "4 MiB at most"),
        (request(1, 5, "{\"a\":"), "malformed"),
        (request(1, 5000, &"[".repeat(5000)), "malformed"),
        ("\0\0\0\r\n\r\n".into(), "400"),
        (call(list), "not in this node's sources"),
        (blocks("private/file", "private bytes", 1), "200"),
        (blocks("open/../private/file", "private bytes", 1), "200"),
        (blocks("open/file", "shared bytes", u64::MAX), "200"),
    ];
    for (count, (request, saying)) in (1..).zip(cases) {
        let answer = send(address, &request);
        assert!(answer.contains(saying) && !answer.contains(" bytes"), "{request:.80}: {answer}");
        eventually("it is counted", || node.counter("peer_refusals") == count);
    }
    assert!(s3.take().is_empty(), "nothing was asked of the store");
    std::net::TcpStream::connect(address).unwrap().write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    eventually("a call with no TLS is counted", || node.counter("peer_refusals") == 10);
}

#[test]
fn another_secret_group_or_a_copied_cache_folder_keeps_a_node_out() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 2);
    let member = cluster.node(0).variable("TIERFS_PEERS", "").started();
    let stays_out = |node: Mount, saying: &str| {
        let (before, node) = (member.counter("peer_refusals"), node.started());
        assert!(node.glance()["group"]["warnings"].to_string().contains(saying), "{}", node.glance()["group"]);
        eventually("it is counted", || member.counter("peer_refusals") > before);
        assert_eq!(member.glance()["group"]["members"], 1);
    };
    let node = cluster.node(1);
    std::fs::write(node.file("secret"), SECRET.to_uppercase()).unwrap();
    stays_out(node, "another secret");
    stays_out(cluster.node(1).flags("--group other"), "same --group");
    let node = cluster.node(1);
    node.shell(&format!("mkdir cache; cp {} cache", member.file("cache/TIERFS").display())).succeeds();
    stays_out(node, "cache folder was copied");
    let mut node = cluster.node(1);
    std::fs::write(node.file("secret"), format!("\u{feff} {SECRET}\r\n\r\n")).unwrap();
    node.start();
    wait_until_all_are_up([&member, &node]);
}
