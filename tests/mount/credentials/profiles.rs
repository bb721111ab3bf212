//! What an AWS profile says besides its keys, and what the user is told when an AWS login fails.

use sha2::Digest;

use super::mocks::*;
use super::{EXPIRY, without_keys};
use crate::support::*;

const LOGIN_SESSION: &str = "arn:aws:iam::1:user/ada";

/// A mount with no `--endpoint-url`. Should it turn to AWS itself, the request ends at the proxy.
fn with_config(config: &str, proxy: &Service) -> Mount {
    let mount = Mount::with_arguments("s3://data mnt --cache-dir cache --store-timeout 1s");
    save(&mount, ".aws/config", config);
    mount.variable("HTTPS_PROXY", &proxy.url)
}

#[test]
fn the_most_specific_endpoint_wins_and_variables_win_over_the_profile() {
    let s3 = S3::embedded();
    s3.put("file", "hello");
    let wrong = Service::answering(502, "");
    let config = |general: &str, of_s3: &str| {
        let profile = format!("[default]\nregion = eu-north-1\nendpoint_url = {general}\nservices = own");
        with_config(&format!("{profile}\n\n[services own]\ns3 =\n  endpoint_url = {of_s3}"), &wrong)
    };
    let all_wrong = || config(&wrong.url, &wrong.url);
    for mount in [
        with_config(&format!("[profile lab]\nendpoint_url = {}", s3.url), &wrong).variable("AWS_PROFILE", "lab"),
        all_wrong().variable("AWS_ENDPOINT_URL", &s3.url),
        all_wrong().variable("AWS_ENDPOINT_URL", &wrong.url).variable("AWS_ENDPOINT_URL_S3", &s3.url),
        config(&wrong.url, &s3.url),
    ] {
        assert_mounts_and_reads(&mount);
    }
    assert!(s3.take().last().unwrap().headers["authorization"].to_str().unwrap().contains("/eu-north-1/"));
    assert_eq!(wrong.requests(), [""; 0]);
}

#[test]
fn configured_endpoints_can_be_ignored() {
    let s3 = S3::embedded();
    let proxy = Service::answering(502, "");
    let profile = format!("[default]\nendpoint_url = {}", s3.url);
    for mount in [
        with_config(&profile, &proxy).variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "true"),
        with_config(&format!("{profile}\nignore_configured_endpoint_urls = true"), &proxy),
    ] {
        mount.variable("AWS_ENDPOINT_URL_S3", &s3.url).try_mount().exits(1, &["the default endpoint"]);
    }
    proxy.assert_was_sent(&["CONNECT", "amazonaws.com"]);
    assert_eq!(s3.take().len(), 0);
}

#[test]
fn the_instances_region_is_used_where_nothing_names_a_region_or_an_endpoint() {
    let metadata = serve(|_| async {
        let response = http::Response::builder().header("x-aws-ec2-metadata-token-ttl-seconds", "21600");
        response.body("eu-north-1".to_owned().into()).unwrap()
    });
    for (flags, region) in [("", "eu-north-1"), ("--region us-west-2", "us-west-2")] {
        let proxy = Service::answering(502, "");
        let mount = with_config("", &proxy).flags(flags).variable("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata);
        let mut command = mount.command("mount");
        Ran::of(command.args(&mount.arguments).env_remove("AWS_EC2_METADATA_DISABLED"), b"").exits(1, &[]);
        proxy.assert_was_sent(&["CONNECT", &format!("s3.{region}.amazonaws.com")]);
    }
}

#[test]
fn keys_come_from_aws_login() {
    let s3 = S3::embedded();
    let mount = without_keys(&s3).variable("AWS_ENDPOINT_URL", Service::answering(400, "").url);
    save(&mount, ".aws/config", &format!("[default]\nlogin_session = {LOGIN_SESSION}"));
    assert_refused(&mount, &["the profile \"default\"", "aws login --profile default"]);

    let cached = serde_json::json!({
        "accessToken": {
            "accessKeyId": ACCESS_KEY,
            "secretAccessKey": SECRET_KEY,
            "sessionToken": "session-hunter2",
            "accountId": "1",
            "expiresAt": EXPIRY,
        },
        "clientId": "client",
        "refreshToken": "refresh-hunter2",
        "dpopKey": "unused until the keys expire",
    });
    let name = hex::encode(sha2::Sha256::digest(LOGIN_SESSION));
    std::fs::create_dir_all(mount.file(".aws/login/cache")).unwrap();
    std::fs::write(mount.file(&format!(".aws/login/cache/{name}.json")), cached.to_string()).unwrap();
    assert_mounts_and_reads(&mount);
}

#[test]
fn a_refused_login_names_the_identity_the_reason_and_the_way_out() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3).variable("AWS_SECRET_ACCESS_KEY", HIDDEN);
    assert_refused(&mount, &["SignatureDoesNotMatch", &format!("the key {ACCESS_KEY} from AWS_ACCESS_KEY_ID")]);
    let swapped = Mount::of(&s3).variable("AWS_ACCESS_KEY_ID", format!("a-secret-of-some-length-{HIDDEN}"));
    assert_refused(&swapped, &["the key a-se..."]);

    let denial =
        "<ErrorResponse><Error><Code>AccessDenied</Code><Message>Not your role.</Message></Error></ErrorResponse>";
    let mount = without_keys(&s3).variable("AWS_ENDPOINT_URL", Service::answering(403, denial).url);
    save(&mount, ".aws/credentials", "[base]\naws_access_key_id = base\naws_secret_access_key = hunter2");
    save(&mount, ".aws/config", "[profile job]\nrole_arn = arn:aws:iam::1:role/job\nsource_profile = base");
    let mut mount = mount.variable("AWS_PROFILE", "job");
    assert_refused(&mount, &["the profile \"job\"", "Not your role.", "may assume its role"]);
    mount.set("AWS_PROFILE", "base");
    assert_refused(&mount, &["access denied", "the key base from the profile \"base\""]);
    mount.set("AWS_PROFILE", "typo");
    assert_refused(&mount, &["none were found", "the profile \"typo\""]);
    save(&mount, ".aws/credentials", "[base\naws_secret_access_key = hunter2");
    assert_refused(&mount, &["line 1"]);
}
