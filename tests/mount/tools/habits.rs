//! What people type and expect because other mounts work so.

use std::fs;

use super::stat;
use crate::support::*;

#[test]
fn options_go_after_o_and_owners_go_by_name() {
    let s3 = S3::embedded();
    s3.put("file", "x");
    let mount = Mount::new(&s3, "-o ro,uid=nobody,default_permissions -ogid=nogroup,file_mode=640");
    assert_eq!(stat(&mount, "%U %G %a", "file"), "nobody nogroup 640\n");
    assert_eq!(errno(fs::write(mount.path("new"), "x")), libc::EROFS);

    Mount::new(&s3, "-o ro,rw").write("new", "x");
    Mount::of(&s3).flags("--uid 4294967295").try_mount().exits(2, &["there is no user"]);
    Mount::of(&s3).flags("--uid no-such-user").try_mount().exits(2, &["there is no user \"no-such-user\""]);
    Mount::of(&s3).flags("-o gid=no-such-group").try_mount().exits(2, &["there is no group \"no-such-group\""]);
    Mount::of(&s3).flags("-o no_such_option").try_mount().exits(2, &["no-such-option"]);
}

#[test]
fn f_stays_in_the_foreground_and_df_shows_the_source() {
    let s3 = S3::embedded();
    let mount = Mount::with_arguments("");
    let line = format!("mount -f s3://data/set mnt --endpoint-url {} --cache-dir cache", s3.url);
    let mut supervisor = mount.command(&line).spawn().unwrap();
    eventually("it is mounted", || mount.is_mounted());
    assert!(mount.shell("df mnt").succeeds().out.contains("tierfs:s3://data/set@"));
    assert!(supervisor.try_wait().unwrap().is_none());
    mount.run("unmount mnt").succeeds();
    assert!(supervisor.wait().unwrap().success());
}
