//! fstab, systemd, completions and manual pages.

use std::os::unix::net::UnixDatagram;

use crate::support::*;

#[test]
fn mount_dash_t_and_fstab_work_through_the_helper() {
    let s3 = S3::embedded();
    s3.put("file", "from fstab");
    let mount = Mount::with_arguments("");
    let (home, url) = (mount.home.path().display(), &s3.url);
    std::fs::write(
        mount.file("config.toml"),
        format!("source = 's3://data'\nendpoint-url = '{url}'\ncache-dir = 'cache'"),
    )
    .unwrap();
    std::fs::write(mount.file("fstab"), format!("s3://data {home}/mnt tierfs ro,_netdev,nofail,x-systemd.automount,endpoint_url={url},cache-dir={home}/cache,scratch=\"{{a,b}}\" 0 0\n")).unwrap();
    // mount(8) looks only in /sbin, so a private mount namespace lays the helper over that.
    let script =
        "mkdir sbin; ln -s $TIERFS sbin/mount.tierfs; mount -t overlay -o lowerdir=sbin:/usr/sbin none /usr/sbin
        trap '$TIERFS unmount mnt --force 2>/dev/null || true' EXIT
        mount -T fstab -a; mount -T fstab -a; cat mnt/file; touch mnt/new || echo ' read-only'; umount mnt
        mount -t tierfs none mnt -o config=config.toml; echo written >mnt/new; $TIERFS unmount mnt
        mount -t tierfs none mnt -o config=config.toml,cache_sise=1G || true";
    let ran = Ran::of(mount.program("unshare").args(["--mount", "sh", "-ec", script]), b"").exits(0, &["--cache-size"]);
    assert_eq!(ran.out, "from fstab read-only\n");
    s3.assert_has("new", "written\n");
}

#[test]
fn systemd_hears_when_it_serves_and_a_stop_drains() {
    let (s3, mut message) = (S3::new(), [0; 200]);
    let mut mount = Mount::of(&s3);
    let socket = UnixDatagram::bind(mount.file("notify")).unwrap();
    socket.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let mut hear = || loop {
        let length = socket.recv(&mut message).unwrap();
        if !message.starts_with(b"FDSTORE") {
            break String::from_utf8_lossy(&message[..length]).into_owned();
        }
    };
    mount.set("NOTIFY_SOCKET", mount.file("notify"));
    mount.start();
    assert_eq!(hear(), "READY=1\n");
    s3.hold_writes();
    mount.write("file", "last words");
    mount.signal(rustix::process::Signal::TERM);
    assert!(hear().starts_with("STOPPING=1"));
    s3.heal();
    assert_eq!(mount.wait_for_exit(), Some(0));
    s3.assert_has("file", "last words");
}

#[test]
fn the_slurm_example_warms_before_a_job_and_drains_after_it() {
    let s3 = S3::new();
    s3.put("train/file", "x");
    let mount = Mount::new(&s3, "");
    let slurm = |context: &str| {
        let variables = format!(
            "TIERFS_MOUNTPOINT=$PWD/mnt SLURM_JOB_ID=9 SLURM_JOB_UID=0 SLURM_JOB_GID=0 SLURM_JOB_COMMENT=warm=$PWD/mnt/train SLURM_SCRIPT_CONTEXT={context}"
        );
        mount.shell(&format!("{variables} {}/config/slurm-prolog.sh", env!("CARGO_MANIFEST_DIR"))).succeeds()
    };
    slurm("prolog_slurmd");
    assert_eq!(mount.run("jobs mnt wait 1 --json").succeeds().json()["job"], "slurm:9");
    mount.shell("SLURM_JOB_ID=9 sh -c 'printf 42 >mnt/result'").succeeds();
    slurm("epilog_slurmd");
    s3.assert_has("result", "42");
}

#[test]
fn completions_complete_and_every_command_has_a_manual_page() {
    let shell = Mount::with_arguments("");
    let script = "source <($TIERFS completions bash); COMP_WORDS=(tierfs warm --gr); COMP_CWORD=2; _tierfs tierfs --gr warm; echo $COMPREPLY";
    assert_eq!(Ran::of(shell.program("bash").args(["-c", script]), b"").succeeds().out, "--group\n");
    shell.shell("$TIERFS manpages man; grep -q 'cache.*size' man/tierfs-mount.1; test -s man/tierfs.1 -a -s man/tierfs-snapshot-diff.1").succeeds();
}
