//! Credentials are found as each cloud's own tools find them. This file has AWS's. Every service is a mock on loopback.

mod azure;
mod certificates;
mod google;
mod mocks;
mod profiles;

use std::fs;

use crate::support::*;

const EXPIRY: &str = "2999-01-01T00:00:00Z";

fn without_keys(s3: &S3) -> Mount {
    s3.put("file", "hello");
    let mount = Mount::of(s3).variable("AWS_ACCESS_KEY_ID", "").variable("AWS_SECRET_ACCESS_KEY", "");
    fs::create_dir_all(mount.file(".aws/sso/cache")).unwrap();
    mount
}

fn save_keys(mount: &Mount, profile: &str, key: &str, secret: &str) {
    fs::write(
        mount.file(".aws/new"),
        format!("[{profile}]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n"),
    )
    .unwrap();
    fs::rename(mount.file(".aws/new"), mount.file(".aws/credentials")).unwrap();
}

/// Answers every request alike, and becomes the endpoint of every AWS service but S3.
fn with_service(mount: Mount, body: String) -> Mount {
    mount.variable("AWS_ENDPOINT_URL", serve(move |_| std::future::ready(http::Response::new(body.clone().into()))))
}

fn with_sts(mount: Mount, action: &str) -> Mount {
    let keys = format!("<AccessKeyId>{ACCESS_KEY}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>");
    let credentials =
        format!("<Credentials>{keys}<SessionToken>token</SessionToken><Expiration>{EXPIRY}</Expiration></Credentials>");
    with_service(mount, format!("<{action}Response><{action}Result>{credentials}</{action}Result></{action}Response>"))
}

#[track_caller]
fn assert_reads(mount: Mount) {
    let mount = mount.flags("--log-level trace").started();
    assert_eq!(mount.read("file"), b"hello");
    assert!(!(mount.log() + &mount.glance().to_string()).contains(SECRET_KEY));
}

#[test]
fn a_named_profile_wins_over_keys_in_the_environment() {
    let s3 = S3::embedded();
    let mount = without_keys(&s3).variable("AWS_ACCESS_KEY_ID", "other").variable("AWS_SECRET_ACCESS_KEY", "other");
    save_keys(&mount, "lab", ACCESS_KEY, SECRET_KEY);
    assert_reads(mount.flags("--profile lab"));
}

#[test]
fn keys_come_from_a_credential_process() {
    let s3 = S3::embedded();
    let mount = without_keys(&s3);
    fs::write(
        mount.file("keys"),
        format!(r#"{{"Version":1,"AccessKeyId":"{ACCESS_KEY}","SecretAccessKey":"{SECRET_KEY}"}}"#),
    )
    .unwrap();
    fs::write(
        mount.file(".aws/config"),
        format!("[default]\ncredential_process = cat {}\n", mount.file("keys").display()),
    )
    .unwrap();
    assert_reads(mount);
}

#[test]
fn keys_come_from_an_assumed_role() {
    let s3 = S3::embedded();
    let mount = with_sts(without_keys(&s3), "AssumeRole").variable("AWS_PROFILE", "job");
    save_keys(&mount, "base", "base", "base");
    fs::write(mount.file(".aws/config"), "[profile job]\nrole_arn = arn:aws:iam::1:role/job\nsource_profile = base\n")
        .unwrap();
    assert_reads(mount);
}

#[test]
fn keys_come_from_a_web_identity() {
    let s3 = S3::embedded();
    let mount =
        with_sts(without_keys(&s3), "AssumeRoleWithWebIdentity").variable("AWS_ROLE_ARN", "arn:aws:iam::1:role/job");
    fs::write(mount.file("token"), "jwt").unwrap();
    assert_reads(mount.variable("AWS_WEB_IDENTITY_TOKEN_FILE", "token"));
}

#[test]
fn keys_come_from_single_sign_on() {
    let s3 = S3::embedded();
    let keys = format!(
        r#""accessKeyId":"{ACCESS_KEY}","secretAccessKey":"{SECRET_KEY}","sessionToken":"t","expiration":32000000000000"#
    );
    let mount = with_service(without_keys(&s3), format!(r#"{{"roleCredentials":{{{keys}}}}}"#));
    let profile = "[default]\nsso_start_url = http://127.0.0.1/start\nsso_region = us-east-1\nsso_account_id = 1\nsso_role_name = job\n";
    fs::write(mount.file(".aws/config"), profile).unwrap();
    fs::write(mount.file("token"), format!(r#"{{"accessToken":"token","expiresAt":"{EXPIRY}"}}"#)).unwrap();
    mount.shell("mv token .aws/sso/cache/$(printf http://127.0.0.1/start | sha1sum | cut -c-40).json").succeeds();
    assert_reads(mount);
}

#[test]
fn the_instance_metadata_service_is_not_asked_when_it_is_disabled() {
    let (s3, metadata_service) = (S3::embedded(), S3::embedded());
    without_keys(&s3)
        .variable("AWS_EC2_METADATA_SERVICE_ENDPOINT", &metadata_service.url)
        .try_mount()
        .exits(1, &["no usable credentials"]);
    assert_eq!(metadata_service.take().len(), 0);
}

#[test]
fn a_public_bucket_needs_no_keys() {
    let s3 = S3::embedded();
    s3.contents().secrets.clear();
    assert_reads(without_keys(&s3).flags("--no-sign-request"));
    assert!(s3.take().iter().all(|seen| !seen.headers.contains_key("authorization")));
}

#[test]
fn each_source_of_a_mount_signs_with_its_own_credentials() {
    let s3 = S3::embedded();
    s3.contents().secrets.insert("lab-key".into(), "lab-secret".into());
    s3.put("ours/file", "ours");
    s3.put("theirs/file", "theirs");
    let mount = Mount::with_arguments(&format!("--config tierfs.toml mnt --endpoint-url {}", s3.url));
    let ours = "[[sources]]\nname = 'ours'\nurl = 's3://data/ours'\n";
    let theirs = "[[sources]]\nname = 'theirs'\nurl = 's3://data/theirs'\nprofile = 'lab'\n";
    fs::write(mount.file("tierfs.toml"), format!("{ours}{theirs}")).unwrap();
    fs::create_dir(mount.file(".aws")).unwrap();
    save_keys(&mount, "lab", "lab-key", "lab-secret");
    let mount = mount.started();

    for (source, key) in [("ours", ACCESS_KEY), ("theirs", "lab-key")] {
        assert_eq!(mount.read(&format!("{source}/file")), source.as_bytes());
        let requests = s3.take();
        let get = requests.iter().find(|seen| seen.verb == Verb::Get && seen.key.starts_with(source)).unwrap();
        assert!(get.headers["authorization"].to_str().unwrap().contains(&format!("Credential={key}/")));
    }
}

/// The bucket twice: as `own` with the mount's credentials, which can only list it, and as `lab` with a profile.
fn with_two_views(s3: &S3) -> Mount {
    s3.contents().secrets.insert("lab-key".into(), "lab-secret".into());
    s3.fail(|seen| {
        let is_lab = || seen.headers["authorization"].to_str().unwrap().contains("Credential=lab-key/");
        (seen.verb == Verb::Get && !is_lab()).then_some(Fault::Error(403, "AccessDenied"))
    });
    let mount = Mount::with_arguments(&format!("--config tierfs.toml mnt --cache-dir cache --endpoint-url {}", s3.url));
    let own = "[[sources]]\nname = 'own'\nurl = 's3://data'\n";
    let lab = "[[sources]]\nname = 'lab'\nurl = 's3://data'\nprofile = 'lab'\n";
    fs::write(mount.file("tierfs.toml"), format!("{own}{lab}")).unwrap();
    fs::create_dir(mount.file(".aws")).unwrap();
    save_keys(&mount, "lab", "lab-key", "lab-secret");
    mount
}

#[test]
fn credentials_that_cannot_read_an_object_get_nothing_of_it_from_the_cache() {
    let s3 = S3::embedded();
    s3.put("file", "for the lab");
    let mut mount = with_two_views(&s3).started();
    assert_eq!(mount.read("lab/file"), b"for the lab");
    assert_eq!(errno(fs::read(mount.path("own/file"))), libc::EACCES);
    mount.unmount();
    mount.start();
    assert_eq!(errno(fs::read(mount.path("own/file"))), libc::EACCES);
    s3.take();
    assert_eq!(mount.read("lab/file"), b"for the lab");
    assert_eq!(s3.count(Verb::Get), 0);
}

#[test]
fn credentials_that_cannot_read_an_object_get_nothing_of_it_by_renaming_it() {
    let s3 = S3::embedded();
    s3.put("file", "for the lab");
    let mount = with_two_views(&s3).started();
    assert_eq!(mount.read("lab/file"), b"for the lab");
    fs::rename(mount.path("own/file"), mount.path("own/moved")).unwrap();
    mount.sync();
    assert_eq!(s3.keys(), ["moved"]);
    assert_eq!(mount.status("own/moved")["cached_files"], 1);
    assert_eq!(errno(fs::read(mount.path("own/moved"))), libc::EACCES);
}

#[test]
fn credentials_that_cannot_read_an_object_get_no_digest_of_it_by_repairing_it() {
    let s3 = S3::embedded();
    s3.put("file", "for the lab");
    let mount = with_two_views(&s3).started();
    let digest_of_repair = |source: &str| {
        mount.run("warm mnt/lab").succeeds();
        fs::write(&mount.cache_files()[0], "for the rot").unwrap();
        mount.run(&format!("verify mnt/{source} --repair")).exits(1, &["file"]);
        let repairs = mount.run("ledger mnt --kind repair --json").succeeds().json();
        let is_of_source = |repair: &&serde_json::Value| repair["paths"][0] == format!("{source}/file");
        repairs.as_array().unwrap().iter().find(is_of_source).unwrap()["digest"].clone()
    };
    assert!(digest_of_repair("own").is_null());
    assert_eq!(digest_of_repair("lab"), blake3::hash(b"for the lab").to_hex().as_str());
}

#[test]
fn credentials_that_cannot_read_an_object_get_nothing_of_it_from_a_peer() {
    let s3 = S3::embedded();
    // Each node is all but sure to own some of these.
    let names: Vec<String> = (0..24).map(|number| format!("file-{number}")).collect();
    for name in &names {
        s3.put(name, "for the lab");
    }
    let addresses = [free_address(), free_address()];
    let nodes = addresses.clone().map(|address| {
        let mount = with_two_views(&s3);
        fs::write(mount.file("secret"), SECRET).unwrap();
        let group = format!("--group-secret-file secret --listen {address} --peers {}", addresses.join(","));
        mount.flags(&group).started()
    });
    wait_until_all_are_up(&nodes);
    for name in &names {
        assert_eq!(errno(fs::read(nodes[0].path(&format!("own/{name}")))), libc::EACCES, "{name}");
        assert_eq!(nodes[0].read(&format!("lab/{name}")), b"for the lab");
    }
    assert!(nodes[0].counter("peer_received_bytes") > 0);
}

on_both_paths!(keys_can_be_rotated_during_a_read_and_an_upload);

fn keys_can_be_rotated_during_a_read_and_an_upload(path: DataPath) {
    let (s3, data) = (S3::embedded(), bytes(1, 20 * MIB));
    let mount = without_keys(&s3).path_is(path);
    save_keys(&mount, "default", ACCESS_KEY, SECRET_KEY);
    s3.put("large", data.clone());
    let mount = mount.started();
    let mut file = fs::File::open(mount.path("large")).unwrap();
    s3.take();
    s3.fail(|seen| matches!(seen.verb, Verb::Get | Verb::Part).then_some(Fault::Hold));
    mount.write("upload", &data);
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| {
            std::io::Read::bytes(std::io::BufReader::new(&mut file))
                .step_by(MIB)
                .map(Result::unwrap)
                .collect::<Vec<u8>>()
        });
        eventually("both are under way", || s3.count(Verb::Get) > 0 && s3.count(Verb::Part) > 0);
        save_keys(&mount, "default", "second", "second-secret");
        s3.contents().secrets = [("second".into(), "second-secret".into())].into();
        s3.heal();
        assert_eq!(reading.join().unwrap(), data.iter().step_by(MIB).copied().collect::<Vec<u8>>());
    });
    eventually("the upload finishes by itself", || s3.get("upload").is_some());
    s3.assert_has("upload", data);
}
