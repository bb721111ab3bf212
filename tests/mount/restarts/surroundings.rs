//! A new daemon goes on with the mount as it was made, whatever has changed on the machine since.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::{Signal, kill_process};

use crate::support::*;

/// Opens a file, has the daemon replaced in both ways, and finishes the file.
fn write_through_restarts(mount: &Mount, change: impl FnOnce()) {
    let mut file = File::create(mount.path("file")).unwrap();
    file.write_all(b"before, ").unwrap();
    change();
    mount.crash();
    mount.run("restart mnt").succeeds();
    file.write_all(b"after").unwrap();
    file.sync_all().unwrap();
}

#[test]
fn a_symlink_to_the_source_or_the_cache_is_followed_only_once() {
    let mount = Mount::with_arguments("current mnt --cache-dir link");
    mount.shell("mkdir -p first second cache; ln -s first current; ln -s cache link").succeeds();
    let mount = mount.started();
    write_through_restarts(&mount, || drop(mount.shell("ln -sfn second current; rm link").succeeds()));
    assert_eq!(fs::read(mount.file("first/file")).unwrap(), b"before, after");
    assert!(names(mount.file("second")).is_empty());
}

#[test]
fn the_endpoint_of_a_profile_is_read_only_once() {
    let s3 = S3::embedded();
    let mount = Mount::with_arguments(&format!("s3://{} mnt --cache-dir cache --profile lab", s3.bucket));
    let save_profile = |mount: &Mount, endpoint: &str| {
        let keys = format!("aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}");
        fs::write(mount.file("aws"), format!("[profile lab]\nendpoint_url = {endpoint}\n{keys}\n")).unwrap();
    };
    save_profile(&mount, &s3.url);
    let mount = mount.variable("AWS_CONFIG_FILE", "aws").started();
    write_through_restarts(&mount, || save_profile(&mount, "http://127.0.0.1:1"));
    s3.assert_has("file", "before, after");
}

#[test]
fn another_folder_at_the_path_of_a_local_source_is_not_taken_for_it() {
    let mount = Mount::with_arguments("store mnt --cache-dir cache --store-timeout 1s");
    fs::create_dir(mount.file("store")).unwrap();
    let mount = mount.started();
    let mut file = File::create(mount.path("file")).unwrap();
    mount.shell("mv store real; mkdir store").succeeds();
    mount.crash();
    file.write_all(b"whole").unwrap();
    drop(file);
    eventually("the upload has been tried", || mount.upload("file")["state"] == "retrying");
    assert!(names(mount.file("store")).is_empty());
    mount.shell("rmdir store; mv real store").succeeds();
    eventually("it is uploaded", || fs::read(mount.file("store/file")).is_ok_and(|bytes| bytes == b"whole"));
}

#[test]
fn a_config_file_and_a_secret_are_read_only_once_so_either_may_be_a_pipe() {
    let s3 = S3::embedded();
    let mount = Mount::of(&s3);
    let arguments = mount.arguments.join(" ");
    let secret = "<(echo 0123456789abcdef0123456789abcdef)";
    let flags =
        format!("--config <(echo 'cache-size = \"70MiB\"') --listen {} --group-secret-file {secret}", free_address());
    fs::write(mount.file("mount.sh"), format!("\"$TIERFS\" mount {arguments} {flags}")).unwrap();
    mount.shell("bash mount.sh").succeeds();
    write_through_restarts(&mount, || {});
    assert_eq!(mount.glance()["disks"][0]["limit_bytes"], 70 * MIB);
    mount.run("unmount mnt").succeeds();
}

#[test]
fn the_file_of_a_snapshot_may_be_deleted() {
    let s3 = S3::embedded();
    s3.put("file", "recorded");
    let maker = Mount::new(&s3, "");
    maker.run("snapshot mnt -o snapshot").succeeds();
    let mount = Mount::of(&s3).flags(&format!("--snapshot {}", maker.file("snapshot").display())).started();
    fs::remove_file(maker.file("snapshot")).unwrap();
    mount.crash();
    mount.run("restart mnt").succeeds();
    assert_eq!(mount.read("file"), b"recorded");
}

#[test]
fn a_cache_disk_that_has_failed_is_left_out() {
    let (s3, disk) = (S3::embedded(), SmallDisk::new(64));
    let dataset = Dataset::put(&s3, "set", 20, 1000);
    let mount =
        Mount::of(&s3).flags(&format!("--cache-dir cache --cache-dir {}", disk.path("cache").display())).started();
    mount.run("warm mnt").succeeds();
    write_through_restarts(&mount, || disk.cut_power());
    dataset.epoch(&mount, 1);
    assert!(mount.log().contains("has failed, and is left out"));
}

#[test]
fn ports_that_have_been_taken_during_the_pause_are_waited_for() {
    let s3 = S3::embedded();
    let cluster = Cluster::new(&s3, 2);
    let addresses = [free_address(), cluster.addresses[0].clone()];
    let mount = cluster.node(0).flags(&format!("--metrics {} --peer-timeout 3s", addresses[0])).started();
    let peer = cluster.node(1).flags("--peer-timeout 3s").started();
    let daemon = mount.daemon_pid();
    let supervisor = pid_of(&mount.glance()["supervisor_pid"]);
    kill_process(supervisor, Signal::STOP).unwrap();
    kill_process(daemon, Signal::KILL).unwrap();
    let mut others = Vec::new();
    for address in &addresses {
        eventually("the port is free", || TcpListener::bind(address).map(|other| others.push(other)).is_ok());
    }
    kill_process(supervisor, Signal::CONT).unwrap();
    s3.fail(|seen| (seen.writes() && seen.key.ends_with("file")).then_some(Fault::Hold));
    mount.write("file", "served");
    eventually("the log says so", || mount.log().matches("until it is free").count() == 2);
    peer.write("_SUCCESS", "");
    let waits_for_node = |reason: &str| reason.contains(&addresses[1]);
    eventually("the marker waits", || peer.upload("_SUCCESS")["reason"].as_str().is_some_and(waits_for_node));
    assert!(!s3.has_seen(Verb::Put, "_SUCCESS"));
    s3.heal();
    drop(others);
    for address in &addresses {
        eventually("it has the port again", || TcpStream::connect(address).is_ok());
    }
    wait_until_all_are_up([&mount, &peer]);
    peer.sync();
    assert_eq!(s3.keys(), ["_SUCCESS", "file"]);
}

#[test]
fn a_restart_onto_a_port_that_is_taken_fails_and_keeps_the_old_one() {
    let s3 = S3::embedded();
    let address = free_address();
    let mount = Mount::of(&s3).configured(&format!("metrics = '{address}'")).started();
    let other = TcpListener::bind("127.0.0.1:0").unwrap();
    fs::write(mount.file("config.toml"), format!("metrics = '{}'", other.local_addr().unwrap())).unwrap();
    mount.run("restart mnt").exits(1, &["serves on", "cannot serve --metrics"]);
    TcpStream::connect(address).unwrap();
}

#[test]
fn a_restart_that_could_not_take_over_is_refused() {
    let s3 = S3::embedded();
    s3.put("file", "served");
    let mount = Mount::new(&s3, "");
    let daemon = mount.daemon_pid();
    fs::rename(mount.file("cache/staging/journal"), mount.file("journal")).unwrap();
    mount.run("restart mnt").exits(1, &["journal has been deleted"]);
    assert_eq!((mount.daemon_pid(), mount.read("file")), (daemon, b"served".into()));
    assert_eq!(fs::metadata(mount.file("cache/staging/journal")).unwrap_err().kind(), ErrorKind::NotFound);
}
