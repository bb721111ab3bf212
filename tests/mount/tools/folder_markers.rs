//! The directory markers of other tools.

use std::fs;

use http::Method;

use crate::support::*;

#[test]
fn hadoops_markers_are_folders() {
    let s3 = S3::embedded();
    for key in ["t_$folder$", "t/day=1_$folder$", "t/day=10_$folder$", "t/day=2_$folder$"] {
        s3.put(key, "");
    }
    s3.put("t/day=1/part-0", "x");
    s3.put("t/data_$folder$", "not a marker");
    assert!(Mount::new(&s3, "").path("t/day=2").is_dir());
    let mount = Mount::new(&s3, "");
    let listed = mount.shell("cd mnt; find . -mindepth 1 -printf '%y %P\\n' | LC_ALL=C sort").succeeds().out;
    assert_eq!(listed, "d t\nd t/day=1\nd t/day=10\nd t/day=2\nf t/data_$folder$\nf t/day=1/part-0\n");
    assert_eq!(errno(fs::write(mount.path("new_$folder$"), "")), libc::EINVAL);

    mount.shell("cd mnt/t; rm -r day=1 data*; mv day=2 day=3").succeeds();
    mount.sync();
    assert_eq!(names(Mount::new(&s3, "").path("t")), ["day=10", "day=3"]);
}

#[test]
fn a_hadoop_marker_on_a_later_page_than_its_folder_is_no_error() {
    let s3 = S3::embedded();
    s3.put("1/part", "x");
    s3.put("1_$folder$", "");
    for index in 1000..2100 {
        s3.put(&index.to_string(), "x");
    }
    let listed = names(Mount::new(&s3, "").path(""));
    assert_eq!((listed.len(), listed[0].as_str()), (1101, "1"));
}

#[test]
fn s3fs_markers_are_folders_and_keep_their_labels() {
    let s3 = S3::embedded();
    let labels = [("content-type", "application/x-directory"), ("x-amz-meta-mode", "16872")];
    // Early versions left the slash out.
    for key in ["new/", "old"] {
        s3.request(Method::PUT, key, &labels, b"");
    }
    s3.put("old/file", "x");
    let mount = Mount::new(&s3, "");
    assert_eq!(super::stat(&mount, "%F", "*"), "directory\n".repeat(2));
    mount.shell("rm -r mnt/old; echo x > mnt/new/file").succeeds();
    mount.sync();
    assert_eq!(s3.keys(), ["new/file"]);
    let marker = s3.contents().objects["new/"].clone();
    assert_eq!(labels.map(|(name, _)| marker.label(name).unwrap()), labels.map(|(_, value)| value));
}

#[test]
fn the_marker_of_a_removed_folder_stays_while_another_node_has_a_file_in_it() {
    let s3 = S3::embedded();
    let [a, b] = [(); 2].map(|()| Mount::new(&s3, ""));
    a.shell("mkdir -m 700 mnt/d").succeeds();
    a.sync();
    assert!(b.path("d").is_dir());
    s3.fail(|seen| (seen.verb == Verb::List && seen.query.contains("max-keys=3")).then_some(Fault::Hold));
    a.shell("rmdir mnt/d").succeeds();
    b.shell("echo secret | dd of=mnt/d/file conv=fsync").succeeds();
    s3.heal();
    a.sync();
    assert_eq!(super::stat(&Mount::new(&s3, ""), "%a", "d"), "700\n");
}

#[test]
fn a_store_that_deletes_no_marker_leaves_nothing_stuck() {
    let s3 = S3::embedded();
    let mount = Mount::new(&s3, "");
    mount.write("checkpoint/model", "x");
    mount.sync();
    s3.fail(|seen| (seen.verb == Verb::Delete && seen.is_for_marker()).then_some(Fault::Error(400, "InvalidRequest")));
    mount.shell("rm -r mnt/checkpoint; $TIERFS sync mnt").succeeds();
    assert_eq!(s3.keys(), [""; 0]);
    assert!(mount.log().contains("the store keeps a removed folder"));
}
