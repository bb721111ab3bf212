//! Finding out how a store wants to be addressed, and what a mount waits for.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::Response;
use parking_lot::Mutex;

use super::assert_has_quirk;
use crate::support::*;

fn assert_reads_and_writes(s3: &S3, mount: &Mount) {
    s3.put("there", "hello");
    assert_eq!(mount.read("there"), b"hello");
    mount.write("large", bytes(1, 9 * MIB));
    mount.shell("cd mnt; echo new > new; mv there moved; $TIERFS sync .").succeeds();
    assert_eq!(s3.keys(), ["large", "moved", "new"]);
}

fn without_path_style() -> S3 {
    S3::speaking(Dialect { refuses_path_style: true, ..Dialect::default() })
}

#[test]
fn a_store_that_refuses_the_path_style_is_asked_once_and_then_gets_host_names() {
    let s3 = without_path_style();
    let mount = Mount::new(&s3, "");
    assert_reads_and_writes(&s3, &mount);
    assert_has_quirk(&mount, "host name");
    let by_path = s3.take().into_iter().filter(|seen| !seen.headers["host"].to_str().unwrap().starts_with("data."));
    assert_eq!(by_path.count(), 1);
}

#[test]
fn an_addressing_style_that_is_asked_for_is_the_only_one_tried() {
    let s3 = without_path_style();
    Mount::of(&s3).flags("--addressing-style path").try_mount().exits(1, &["PathStyle", "--addressing-style virtual"]);
    assert_eq!(s3.take().len(), 1);
    let _mount = Mount::new(&s3, "--addressing-style virtual");
    assert!(s3.take().iter().all(|seen| seen.headers["host"].to_str().unwrap().starts_with("data.")));
    Mount::of(&S3::embedded()).flags("--addressing-style virtual").try_mount().exits(1, &["takes a domain"]);
}

#[test]
fn a_wrong_key_is_reported_as_such_whichever_style_the_store_takes() {
    let mut either = S3::embedded();
    either.url = either.url.replace("127.0.0.1", DOMAIN);
    for s3 in [without_path_style(), either] {
        let ran = Mount::of(&s3).variable("AWS_SECRET_ACCESS_KEY", "wrong").try_mount();
        assert!(!ran.exits(1, &["SignatureDoesNotMatch", ACCESS_KEY]).err.contains("network"));
    }
}

#[test]
fn a_bucket_that_has_moved_is_followed_and_keeps_its_cache() {
    let s3 = S3::speaking(Dialect { has_moved: true, ..Dialect::default() });
    let mut mount = Mount::new(&s3, "");
    assert_reads_and_writes(&s3, &mount);
    assert!(s3.take().iter().all(|seen| seen.headers["authorization"].to_str().unwrap().contains("/eu-central-1/")));
    mount.remount();
    assert_eq!(mount.read("new"), b"new\n");
    assert_eq!(s3.count(Verb::Get), 0);
}

/// A server that counts the requests which carry a credential.
fn another_host(answer: &'static str) -> (String, Arc<AtomicUsize>) {
    let leaks = Arc::new(AtomicUsize::new(0));
    let counted = leaks.clone();
    let url = serve(move |request| {
        let has_secret =
            ["authorization", "x-amz-security-token"].iter().any(|name| request.headers().contains_key(*name));
        counted.fetch_add(usize::from(has_secret), SeqCst);
        ready(Response::new(answer.to_owned().into()))
    });
    (url.replace("127.0.0.1", "elsewhere.localhost"), leaks)
}

#[test]
fn no_token_follows_a_redirect_to_another_host() {
    let (elsewhere, leaks) = another_host("<Result><IsTruncated>false</IsTruncated></Result>");
    let redirecting = |status: u16| {
        let elsewhere = elsewhere.clone();
        let url = serve(move |_| {
            let redirect =
                Response::builder().status(status).header("location", format!("{elsewhere}/data?sig=secret"));
            ready(redirect.body(s3s::Body::empty()).unwrap())
        });
        Mount::with_arguments(&format!("s3://data mnt --endpoint-url {url}")).variable("AWS_SESSION_TOKEN", "token")
    };
    let refused = redirecting(301).try_mount().exits(1, &[&format!("--endpoint-url {elsewhere}")]);
    assert!(!refused.err.contains("secret"));
    assert!(names(redirecting(307).started().path("")).is_empty());
    assert_eq!(leaks.load(SeqCst), 0);
}

#[test]
fn a_slow_first_answer_is_waited_for_and_not_asked_for_again() {
    let s3 = S3::embedded();
    let mut first_seen = None;
    s3.fail(move |_| {
        (first_seen.get_or_insert_with(std::time::Instant::now).elapsed().as_secs() < 5).then_some(Fault::Hold)
    });
    let _mount = Mount::new(&s3, "");
    assert_eq!(s3.count(Verb::List), 1);
}

#[test]
fn a_store_that_is_busy_at_first_is_waited_for_but_a_refused_connection_is_not() {
    let s3 = S3::embedded();
    let mut refusals = 0..8;
    s3.fail(move |_| refusals.next().map(|_| Fault::Error(503, "SlowDown")));
    drop(Mount::new(&s3, ""));
    // Waiting out this timeout would outlast the test's own.
    let closed =
        Mount::with_arguments(&format!("s3://data mnt --endpoint-url http://{} --store-timeout 1h", free_address()));
    closed.try_mount().exits(1, &["refused"]);
}

#[test]
fn a_bucket_whose_requester_pays_needs_the_flag_and_says_so() {
    let s3 = S3::speaking(Dialect { requester_pays: true, ..Dialect::default() });
    Mount::of(&s3).try_mount().exits(1, &["AccessDenied", "--requester-pays"]);
    assert_reads_and_writes(&s3, &Mount::new(&s3, "--requester-pays"));
    Mount::of(&s3).flags("--requester-pays --no-sign-request").try_mount().exits(2, &["somebody to pay"]);
}

#[test]
fn an_access_point_is_mounted_by_its_arn() {
    let mut s3 = without_path_style();
    s3.bucket = "arn:aws:s3:eu-west-1:123456789012:accesspoint/data".into();
    assert_reads_and_writes(&s3, &Mount::new(&s3, ""));
    for seen in s3.take() {
        assert!(seen.headers["host"].to_str().unwrap().starts_with("data-123456789012."));
        assert!(seen.headers["authorization"].to_str().unwrap().contains("/eu-west-1/s3/"));
        if seen.verb == Verb::Copy {
            assert_eq!(seen.headers["x-amz-copy-source"], format!("{}/object/there", s3.bucket));
        }
    }
}

#[test]
fn a_directory_bucket_is_used_through_one_session_and_a_new_one_when_that_ends() {
    let s3 = S3::speaking(Dialect::named("express"));
    let mount = Mount::new(&s3, "");
    assert_reads_and_writes(&s3, &mount);
    assert_eq!(s3.count(Verb::Session), 1);
    s3.contents().session += 1;
    s3.put("later", "hello");
    mount.run("refresh mnt").succeeds();
    assert_eq!(mount.read("later"), b"hello");
    assert_eq!(s3.count(Verb::Session), 2);
}

#[test]
fn an_azure_url_names_its_account() {
    let signed = Arc::new(Mutex::new(Vec::new()));
    let seen = signed.clone();
    let url = serve(move |request| {
        seen.lock().push(format!("{} {}", request.headers()["authorization"].to_str().unwrap(), request.uri()));
        ready(Response::new("<EnumerationResults><Blobs></Blobs></EnumerationResults>".to_owned().into()))
    });
    for source in ["abfss://data@lab.dfs.core.windows.net/sets", "https://lab.blob.core.windows.net/data/sets"] {
        let mount = Mount::with_arguments(&format!("{source} mnt --endpoint-url {url}"));
        let mount = mount.variable("AZURE_STORAGE_ACCOUNT_NAME", "lab").started();
        assert_eq!(super::source_status(&mount)["url"], "az://data@lab/sets");
        let request = signed.lock().pop().unwrap();
        assert!(
            request.starts_with("SharedKey lab:") && request.contains(" /data?") && request.contains("prefix=sets%2F")
        );
    }
}

#[test]
fn an_aws_profile_can_choose_the_addressing_style() {
    let s3 = without_path_style();
    let mount = Mount::of(&s3).variable("AWS_CONFIG_FILE", "config");
    std::fs::write(mount.file("config"), "[default]\ns3 =\n  addressing_style = virtual\n").unwrap();
    let _mount = mount.started();
    assert!(s3.take().iter().all(|seen| seen.headers["host"].to_str().unwrap().starts_with("data.")));
}
