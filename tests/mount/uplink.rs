//! Uploads over a slow or unreliable link, and deletes that must not hit another writer's object.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use crate::support::*;

/// A TCP relay in front of a store. All connections share its rate towards the store.
struct Uplink {
    bytes_per_second: f64,
    busy_until: parking_lot::Mutex<Instant>,
    carried_bytes: AtomicUsize,
    /// The next connection to carry a megabyte then stays open and carries nothing more.
    will_freeze: AtomicBool,
}

impl Uplink {
    /// Mounts that are made of `s3` from now on go through the relay.
    fn in_front_of(s3: &mut S3, bytes_per_second: usize) -> Arc<Self> {
        let uplink = Arc::new(Self {
            bytes_per_second: bytes_per_second as f64,
            busy_until: Instant::now().into(),
            carried_bytes: 0.into(),
            will_freeze: false.into(),
        });
        let store = s3.url.parse::<http::Uri>().unwrap().authority().unwrap().to_string();
        let listener = RUNTIME.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        s3.url = s3.url.replace(&store, &listener.local_addr().unwrap().to_string());
        RUNTIME.spawn(uplink.clone().serve(listener, store));
        uplink
    }

    async fn serve(self: Arc<Self>, listener: TcpListener, store: String) {
        while let Ok((client, _)) = listener.accept().await {
            let (from_client, mut to_client) = client.into_split();
            let (mut from_store, to_store) = TcpStream::connect(&store).await.unwrap().into_split();
            tokio::spawn(self.clone().carry(from_client, to_store));
            tokio::spawn(async move { tokio::io::copy(&mut from_store, &mut to_client).await });
        }
    }

    async fn carry(self: Arc<Self>, mut from: OwnedReadHalf, mut to: OwnedWriteHalf) -> std::io::Result<()> {
        let mut buffer = vec![0; 32 * KIB];
        let mut total = 0;
        while let length @ 1.. = from.read(&mut buffer).await? {
            tokio::time::sleep_until(self.reserve(length)).await;
            self.carried_bytes.fetch_add(length, SeqCst);
            to.write_all(&buffer[..length]).await?;
            total += length;
            if total >= MIB && self.will_freeze.swap(false, SeqCst) {
                std::future::pending::<()>().await;
            }
        }
        Ok(())
    }

    /// Returns when the bytes will have crossed the link.
    fn reserve(&self, bytes: usize) -> Instant {
        let mut busy_until = self.busy_until.lock();
        *busy_until = Instant::now().max(*busy_until) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *busy_until
    }
}

/// Sent all at once, each of these files would get 100 KB/s, and would take many times the timeout.
#[test]
fn files_that_share_a_slow_uplink_are_each_sent_about_once() {
    const FILES: usize = 20;
    const SIZE: usize = 2 * MIB;
    let mut s3 = S3::new();
    let uplink = Uplink::in_front_of(&mut s3, 2_000_000);
    let mount = Mount::new(&s3, "--store-timeout 1s");
    for number in 0..FILES {
        mount.write(&number.to_string(), bytes(number as u64, SIZE));
    }
    eventually("all are there", || {
        assert!(uplink.carried_bytes.load(SeqCst) < FILES * SIZE * 5 / 4, "too much was sent again");
        s3.count(Verb::Put) >= FILES
    });
    mount.sync();
    for number in 0..FILES {
        s3.assert_has(&number.to_string(), bytes(number as u64, SIZE));
    }
    assert_eq!(s3.count(Verb::Put), FILES);
}

#[test]
fn a_part_that_stops_moving_is_sent_again() {
    let mut s3 = S3::new();
    let uplink = Uplink::in_front_of(&mut s3, 1000 * MIB);
    let mount = Mount::new(&s3, "");
    let data = bytes(1, 17 * MIB);
    // This shows the mount that the link is fast, so that it takes a short silence for a stall.
    mount.write("earlier", &data[..8 * MIB]);
    mount.sync();
    uplink.will_freeze.store(true, SeqCst);
    mount.write("large", &data);
    mount.sync();
    s3.assert_has("large", data);
    assert!(!uplink.will_freeze.load(SeqCst), "no connection froze");
    assert_eq!(s3.count(Verb::Part), 3, "each part arrives whole only once");
}

fn is_conditional_delete(seen: &Seen) -> bool {
    let conditions = ["if-match", "x-goog-if-generation-match"];
    seen.verb == Verb::Delete && conditions.iter().any(|name| seen.headers.contains_key(*name))
}

#[test]
fn a_delete_is_conditional_and_each_retry_looks_first() {
    let s3 = S3::new();
    s3.put("file", "old");
    s3.put("first", "old");
    let mount = Mount::new(&s3, "");
    // The first delete is also sent with a false condition.
    mount.shell("rm mnt/first; $TIERFS sync mnt").succeeds();
    let mut has_failed = false;
    s3.fail(move |seen| {
        let fails = seen.verb == Verb::Delete && !has_failed;
        has_failed |= fails;
        fails.then_some(Fault::Error(503, "SlowDown"))
    });
    fs::remove_file(mount.path("file")).unwrap();
    mount.sync();
    assert_eq!(s3.get("file"), None);
    let requests: Vec<Seen> = s3.take().into_iter().filter(|seen| seen.key == "file").collect();
    let verbs: Vec<Verb> = requests.iter().map(|seen| seen.verb).collect();
    assert!(verbs.ends_with(&[Verb::Head, Verb::Delete, Verb::Head, Verb::Delete]), "{verbs:?}");
    assert_eq!(requests.iter().filter(|seen| is_conditional_delete(seen)).count(), 2);
}

#[test]
fn a_store_that_refuses_conditional_deletes_is_asked_only_once() {
    for refusal in [Fault::Error(501, "NotImplemented"), Fault::Error(400, "UnsupportedHeader")] {
        let s3 = S3::new();
        s3.put("first", "old");
        s3.put("second", "old");
        let mount = Mount::new(&s3, "");
        s3.fail(move |seen| is_conditional_delete(seen).then_some(refusal));
        for name in ["first", "second"] {
            fs::remove_file(mount.path(name)).unwrap();
            mount.sync();
            assert_eq!(s3.get(name), None);
        }
        assert_eq!(s3.take().iter().filter(|seen| is_conditional_delete(seen)).count(), 1);
    }
}
