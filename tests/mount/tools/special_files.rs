//! FIFOs, sockets and device nodes, which stay on their node, as an atime does.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};

use super::stat;
use crate::support::*;

#[test]
fn special_files_work_on_their_node_and_never_upload() {
    let s3 = S3::new();
    let mut mount = Mount::new(&s3, "");
    mount.shell("cd mnt; mkdir d; mkfifo -m 600 d/fifo; mknod d/char c 1 3; mknod d/block b 259 70000").succeeds();
    let listener = UnixListener::bind(mount.path("d/socket")).unwrap();
    mount.crash();
    UnixStream::connect(mount.path("d/socket")).unwrap().write_all(b"hello").unwrap();
    let mut heard = String::new();
    listener.accept().unwrap().0.read_to_string(&mut heard).unwrap();
    drop(listener);
    assert_eq!(heard, "hello");
    assert_eq!(mount.shell("echo piped > mnt/d/fifo & cat mnt/d/fifo; wait").succeeds().out, "piped\n");
    mount.shell("cat mnt/d/char").exits(1, &["Permission denied"]);

    mount.shell("cd mnt; chmod 640 d/fifo; chown 7 d/fifo; mv d/fifo d/pipe; mv d e").succeeds();
    mount.remount();
    let expected = "block special file 0 259 70000\ncharacter special file 0 1 3\nfifo 0 0 0\nsocket 0 0 0\n";
    assert_eq!(
        (stat(&mount, "%F %s %Hr %Lr", "e/*"), stat(&mount, "%a %u", "e/pipe")),
        (expected.into(), "640 7\n".into())
    );
    assert_eq!(
        fs::read_dir(mount.path("e")).unwrap().filter(|it| it.as_ref().unwrap().file_type().unwrap().is_fifo()).count(),
        1
    );
    assert_eq!((s3.keys().len(), names(Mount::new(&s3, "").path("e")).len()), (0, 0));
    mount.shell("rm -r mnt/e").succeeds();
    mount.sync();
    assert_eq!(names(Mount::new(&s3, "").path("")), [""; 0]);
}

#[test]
fn a_special_file_and_an_object_can_take_each_others_place() {
    let s3 = S3::new();
    for key in ["removed", "replaced", "moved"] {
        s3.put(key, "stored");
    }
    let mount = Mount::new(&s3, "");
    mount.shell("cd mnt; rm removed; mkfifo removed a b c; mv a replaced; mv moved b; echo new > t; mv t c").succeeds();
    mount.sync();
    assert_eq!(s3.keys(), ["b", "c"]);
    assert_eq!(stat(&mount, "%n %F", "*"), "b regular file\nc regular file\nremoved fifo\nreplaced fifo\n");
    mount.shell("cd mnt; rm removed; echo again > removed").succeeds();
    mount.sync();
    s3.assert_has("removed", "again\n");
}

#[test]
fn an_atime_can_be_set_and_costs_no_request() {
    let s3 = S3::new();
    s3.put("stored", "x");
    let mount = Mount::new(&s3, "");
    mount.shell("cd mnt; mkdir folder; echo x > new; touch -c -m -d @1000 *").succeeds();
    mount.sync();
    s3.take();
    mount.shell("cd mnt; touch -c -a -d @2000.5 *").succeeds();
    mount.sync();
    assert_eq!(stat(&mount, "%.1X %Y", "*"), "2000.5 1000\n".repeat(3));
    assert!(!s3.take_with_markers().iter().any(Seen::writes));
    mount.shell("cd mnt; touch -c -m -d @3000 *").succeeds();
    assert_eq!(stat(&mount, "%.1X %Y", "*"), "2000.5 3000\n".repeat(3));
}
