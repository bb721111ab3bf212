//! The package's upgrade and the systemd unit keep a mount, and the files that are open on it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::*;

const POSTINST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/debian/postinst");
const UPGRADE: &[&str] = &["configure", "0.0.1"];

fn postinst(mount: &Mount, arguments: &[&str]) -> Ran {
    Ran::of(mount.program(POSTINST).args(arguments), b"").succeeds()
}

fn number(status: &Value, name: &str) -> u64 {
    status[name].as_u64().unwrap_or_else(|| panic!("the status lacks {name}"))
}

/// A job in the middle of reading one file and of writing another.
struct Job {
    input: File,
    output: File,
}

impl Job {
    fn input() -> Vec<u8> {
        bytes(1, 3 * MIB)
    }

    fn start(s3: &S3, mountpoint: &Path) -> Self {
        s3.put("input", Self::input());
        let input = File::open(mountpoint.join("input")).unwrap();
        let mut output = File::create(mountpoint.join("output")).unwrap();
        output.write_all(b"before, ").unwrap();
        Self { input, output }
    }

    fn finish(mut self, s3: &S3) {
        let mut read = vec![0; Self::input().len()];
        self.input.read_exact_at(&mut read, 0).unwrap();
        assert_same(&read, &Self::input());
        assert_eq!(s3.get("output"), None, "it was published while it was open");
        self.output.write_all(b"after").unwrap();
        self.output.sync_all().unwrap();
        s3.assert_has("output", "before, after");
    }
}

/// A mount or a cache node that the installed program runs in the background.
struct Installed {
    home: Mount,
    /// What commands take: its mount point or its cache folder.
    target: &'static str,
}

impl Installed {
    fn mount(s3: &S3, mountpoint: &'static str) -> Self {
        let home = Mount::of(s3);
        fs::create_dir_all(home.file(mountpoint)).unwrap();
        let arguments = ["mount", &format!("s3://{}", s3.bucket), mountpoint, "--endpoint-url", &s3.url];
        Ran::of(home.program(INSTALLED).args(arguments), b"").succeeds();
        Self { home, target: mountpoint }
    }

    fn cache_node(s3: &S3) -> Self {
        let home = Cluster::new(s3, 1).node(0);
        let arguments = ["serve", &format!("s3://{}", s3.bucket), "--endpoint-url", &s3.url];
        Ran::of(home.program(INSTALLED).args(arguments), b"").succeeds();
        Self { home, target: "cache" }
    }

    fn status(&self) -> Value {
        Ran::of(self.home.command("status --json --scan-time 0s").arg(self.target), b"").succeeds().json()
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        Ran::of(self.home.command("unmount --force").arg(self.target), b"");
    }
}

#[test]
fn an_upgrade_of_the_package_restarts_each_mount_and_cache_node_once_under_open_files() {
    let root = PrivateRoot::enter();
    let s3 = S3::embedded();
    s3.put("folder/file", "x");
    let odd = Installed::mount(&s3, "a 1\t'b' \\040 %s $HOME *\n");
    let bound = Installed::mount(&s3, "mnt");
    let cache_node = Installed::cache_node(&s3);
    bound
        .home
        .shell("mkdir /run/all /run/part; mount --bind mnt /run/all; mount --bind mnt/folder /run/part")
        .succeeds();
    let job = Job::start(&s3, &odd.home.file(odd.target));

    root.install_tierfs(1);
    let ran = postinst(&bound.home, UPGRADE);
    let statuses = [&odd, &bound, &cache_node].map(Installed::status);
    let through_the_bind = fs::read("/run/part/file");
    // They would keep the mount alive, so they go before anything can fail.
    bound.home.shell("umount --lazy /run/all /run/part").succeeds();

    assert_eq!((ran.out.matches("tierfs: restarted").count(), ran.err.as_str()), (3, ""), "{}", ran.out);
    for status in &statuses {
        assert_eq!(root.version_of(number(status, "daemon_pid")), 1);
        assert_eq!(number(status, "daemon_restarts"), 1);
    }
    assert_eq!(through_the_bind.unwrap(), b"x");
    job.finish(&s3);
}

#[test]
fn a_first_installation_and_an_aborted_upgrade_restart_nothing() {
    let _root = PrivateRoot::enter();
    let s3 = S3::embedded();
    let mount = Installed::mount(&s3, "mnt");
    let daemon = mount.home.daemon_pid();
    for arguments in [&["configure"][..], &["configure", ""], &["abort-upgrade", "0.0.1"]] {
        let ran = postinst(&mount.home, arguments);
        assert_eq!(ran.out + &ran.err, "", "{arguments:?}");
    }
    assert_eq!(mount.home.daemon_pid(), daemon);
}

#[test]
fn an_upgrade_to_a_program_that_cannot_serve_names_the_mount_and_does_not_fail() {
    let root = PrivateRoot::enter();
    let s3 = S3::embedded();
    let mount = Installed::mount(&s3, "mnt");
    let job = Job::start(&s3, &mount.home.path(""));
    let working = env!("CARGO_BIN_EXE_tierfs");
    root.install_script(&format!("#!/bin/sh\n[ \"$1\" = restart ] || exit 1\nexec '{working}' \"$@\"\n"));
    let complaint = format!("{} stays on the old program: ", mount.home.file("mnt").display());
    postinst(&mount.home, UPGRADE).exits(0, &[&complaint]);
    assert_eq!(root.version_of(number(&mount.status(), "daemon_pid")), 0);
    job.finish(&s3);
}

/// The unit `tierfs@data`, started.
struct Service {
    // Dropped first, which ends the mount's processes.
    _systemd: Systemd,
    mount: Mount,
    s3: S3,
    root: PrivateRoot,
}

impl Service {
    fn start() -> Self {
        let root = PrivateRoot::enter();
        let s3 = S3::embedded();
        let mount = Mount::with_arguments("");
        let service = Self { _systemd: Systemd::start(&root, &mount), mount, s3, root };
        service.configure(100);
        service.systemctl("start");
        assert_eq!(service.cache_mebibytes(), 100);
        service
    }

    fn configure(&self, cache_mebibytes: usize) {
        let home = self.mount.home.path().display();
        let config = format!(
            "source = 's3://{}'\nendpoint-url = '{}'\nmountpoint = '{home}/mnt'\ncache-dir = '{home}/cache'\n\
            cache-size = '{cache_mebibytes}MiB'\n",
            self.s3.bucket, self.s3.url
        );
        fs::create_dir_all("/etc/tierfs").unwrap();
        fs::write("/etc/tierfs/data.toml", config).unwrap();
    }

    #[track_caller]
    fn systemctl(&self, verb: &str) -> String {
        self.mount.shell(&format!("systemctl {verb} tierfs@data")).succeeds().out.trim().to_owned()
    }

    fn property(&self, name: &str) -> String {
        self.systemctl(&format!("show --value --property {name}"))
    }

    fn cache_mebibytes(&self) -> usize {
        number(&self.mount.glance()["disks"][0], "capacity_bytes") as usize / MIB
    }

    fn start_job(&self) -> Job {
        Job::start(&self.s3, &self.mount.path(""))
    }
}

#[test]
fn systemctl_restart_keeps_the_mount_and_takes_the_new_program_and_config() {
    let service = Service::start();
    let job = service.start_job();
    let stored = service.property("NFileDescriptorStore");
    assert_ne!(stored, "0");
    for version in 1..=3 {
        service.root.install_tierfs(version);
        service.configure(100 + version);
        service.systemctl("restart");
        let status = service.mount.glance();
        assert_eq!(service.property("MainPID"), status["supervisor_pid"].to_string());
        for process in ["supervisor_pid", "daemon_pid"] {
            assert_eq!(service.root.version_of(number(&status, process)), version as u64);
        }
        eventually("the new cache size applies", || service.cache_mebibytes() == 100 + version);
    }
    eventually("systemd keeps as many descriptors as at first", || service.property("NFileDescriptorStore") == stored);
    job.finish(&service.s3);
}

#[test]
fn systemctl_restart_keeps_the_command_line_that_the_mount_was_made_with() {
    let service = Service::start();
    let job = service.start_job();
    let unit = fs::read_to_string(Systemd::UNIT_FILE).unwrap();
    let unit = unit.replace("--foreground", "--foreground --cache-size 200MiB");
    // systemd forgets its own flags when it reloads.
    let output = format!("[Service]\nStandardOutput=append:{}", service.mount.file("log").display());
    fs::write(Systemd::UNIT_FILE, unit.replace("[Service]", &output)).unwrap();
    service.mount.shell("systemctl daemon-reload").succeeds();
    service.systemctl("restart");
    assert_eq!(service.cache_mebibytes(), 100);
    assert!(service.mount.log().contains("stop and start it"));
    job.finish(&service.s3);
    service.systemctl("stop");
    service.systemctl("start");
    assert_eq!(service.cache_mebibytes(), 200);
}

#[test]
fn systemctl_reload_applies_the_config_in_the_same_service() {
    let service = Service::start();
    let job = service.start_job();
    let supervisor = service.property("MainPID");
    service.configure(200);
    service.systemctl("reload");
    eventually("the new cache size applies", || service.cache_mebibytes() == 200);
    assert_eq!(service.property("MainPID"), supervisor);
    job.finish(&service.s3);
}

#[test]
fn systemd_replaces_a_killed_supervisor_under_open_files() {
    let service = Service::start();
    let job = service.start_job();
    service.systemctl("kill --signal KILL --kill-who main");
    eventually("the service runs again", || {
        service.property("NRestarts") == "1" && service.property("SubState") == "running"
    });
    assert_eq!(service.property("MainPID"), service.mount.glance()["supervisor_pid"].to_string());
    job.finish(&service.s3);
}

#[test]
fn systemd_replaces_a_supervisor_that_is_told_to_restart() {
    let service = Service::start();
    let job = service.start_job();
    service.systemctl("kill --signal USR2 --kill-who main");
    eventually("the service runs again", || {
        service.property("NRestarts") == "1" && service.property("SubState") == "running"
    });
    job.finish(&service.s3);
}

#[test]
fn systemctl_restart_and_tierfs_restart_at_the_same_time_keep_the_mount() {
    let service = Service::start();
    let job = service.start_job();
    // The new program is kept from getting ready, so the signal comes while the supervisor is in the midst of a restart.
    let tierfs = env!("CARGO_BIN_EXE_tierfs");
    let home = service.mount.home.path().display();
    let wait = format!("for _ in $(seq 600); do [ -e '{home}/go' ] || sleep 0.1; done");
    service.root.install_script(&format!("#!/bin/sh\ntouch '{home}/started'\n{wait}\nexec '{tierfs}' \"$@\"\n"));
    let supervisor = service.property("MainPID");
    std::thread::scope(|scope| {
        scope.spawn(|| service.mount.run("restart mnt").succeeds());
        eventually("the new program has been started", || service.mount.file("started").exists());
        service.systemctl("restart --no-block");
        eventually("the signal has been sent", || service.property("ActiveState") == "deactivating");
        fs::write(service.mount.file("go"), "").unwrap();
    });
    eventually("the service runs again", || service.property("SubState") == "running");
    assert_ne!(service.property("MainPID"), supervisor);
    assert_eq!(service.property("MainPID"), service.mount.glance()["supervisor_pid"].to_string());
    job.finish(&service.s3);
}

#[test]
fn an_upgrade_of_the_package_passes_on_the_warning_about_a_wrong_config_file() {
    let service = Service::start();
    fs::write("/etc/tierfs/data.toml", "cache-sise = '1GiB'").unwrap();
    service.root.install_tierfs(1);
    let ran = postinst(&service.mount, UPGRADE).exits(0, &["warning: the config file has not been applied", "line 1"]);
    assert!(ran.out.contains("tierfs: restarted"), "{}", ran.out);
    assert_eq!(service.cache_mebibytes(), 100);
}

#[test]
fn a_command_waits_for_the_next_supervisor_even_before_systemd_has_seen_the_last_one_end() {
    let service = Service::start();
    let job = service.start_job();
    let supervisor = pid_of(&service.mount.glance()["supervisor_pid"]);
    let status = fs::read_to_string(format!("/proc/{supervisor}/status")).unwrap();
    let systemd = status.lines().find_map(|line| Pid::from_raw(line.strip_prefix("PPid:\t")?.parse().ok()?)).unwrap();
    kill_process(systemd, Signal::STOP).unwrap();
    kill_process(supervisor, Signal::USR2).unwrap();
    eventually("it is a zombie", || thread_states(supervisor) == ['Z']);
    std::thread::scope(|scope| {
        scope.spawn(|| service.mount.run("status mnt").succeeds());
        scope.spawn(|| service.mount.run("mount --config /etc/tierfs/data.toml").exits(1, &["already"]));
        // Time for the commands to connect.
        std::thread::sleep(std::time::Duration::from_secs(1));
        kill_process(systemd, Signal::CONT).unwrap();
    });
    job.finish(&service.s3);
}

#[test]
fn systemctl_stop_drains_and_leaves_no_mount_and_no_descriptor() {
    let service = Service::start();
    service.s3.hold_writes();
    service.mount.write("file", "last words");
    service.systemctl("stop --no-block");
    eventually("it is unmounted", || !service.mount.is_mounted());
    assert_eq!(service.property("ActiveState"), "deactivating");
    service.s3.heal();
    eventually("the service has stopped", || service.property("ActiveState") != "deactivating");
    assert_eq!(service.property("ActiveState"), "inactive");
    assert_eq!(service.property("NFileDescriptorStore"), "0");
    service.s3.assert_has("file", "last words");

    service.systemctl("start");
    assert_eq!(service.mount.read("file"), b"last words");
}

#[test]
fn an_upgrade_of_the_package_reloads_the_unit_and_keeps_the_service_running() {
    let service = Service::start();
    let job = service.start_job();
    let supervisor = service.property("MainPID");
    let unit = fs::read_to_string(Systemd::UNIT_FILE).unwrap();
    fs::write(Systemd::UNIT_FILE, unit.replace("Description=tierfs", "Description=upgraded")).unwrap();
    service.root.install_tierfs(1);
    let ran = postinst(&service.mount, UPGRADE);
    assert_eq!(service.property("Description"), "upgraded mount data");
    assert_eq!(ran.err, "");
    assert_eq!(service.root.version_of(number(&service.mount.glance(), "daemon_pid")), 1);
    assert_eq!(service.property("MainPID"), supervisor);
    // What systemd keeps must still be of use after it has reloaded and the daemon has changed.
    service.systemctl("restart");
    job.finish(&service.s3);
}
