//! The system calls that ML libraries make when they save, replayed.

use std::fs::{self, File};
use std::io::{IoSlice, Write};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};

use crate::support::*;

on_both_paths!(torch_save, distributed_checkpoint, safetensors, tensorboard, h5py, datasets, hugging_face_hub);

/// After a drain, the bucket holds these keys and nothing else, and a fresh mount reads them.
#[track_caller]
fn assert_bucket_is(s3: &S3, mount: &Mount, objects: &[(&str, &[u8])]) {
    mount.sync();
    assert_eq!(s3.keys(), objects.iter().map(|(key, _)| *key).collect::<Vec<_>>());
    let fresh = Mount::new(s3, "");
    objects
        .iter()
        .filter(|(key, _)| !key.ends_with(".rclonelink"))
        .for_each(|(key, bytes)| assert_same(&fresh.read(key), bytes));
}

fn mapped(mount: &Mount, path: &str) -> memmap2::Mmap {
    // SAFETY: nothing changes the file while it is mapped.
    unsafe { memmap2::Mmap::map(&File::open(mount.path(path)).unwrap()) }.unwrap()
}

fn torch_save(path: DataPath) {
    let (s3, tensor) = (S3::new(), bytes(1, 10 * MIB));
    s3.put("model.pt", bytes(0, 12 * MIB));
    let mount = Mount::on(&s3, path, "");
    let written =
        File::create(mount.path("model.pt")).unwrap().write_vectored(&[IoSlice::new(b"PK"), IoSlice::new(&tensor)]);
    assert_eq!((written.unwrap(), s3.count(Verb::Get)), (tensor.len() + 2, 0));
    assert_bucket_is(&s3, &mount, &[("model.pt", &[b"PK", &tensor[..]].concat())]);
}

fn distributed_checkpoint(path: DataPath) {
    let (s3, shard) = (S3::new(), bytes(2, MIB));
    let mount = Mount::on(&s3, path, "");
    fs::create_dir(mount.path("c")).unwrap();
    in_parallel(&["c/__0_0.distcp", "c/__1_0.distcp"], |name| {
        let mut file = File::create(mount.path(name)).unwrap();
        file.write_all(&shard).and_then(|()| file.sync_all()).unwrap();
        s3.assert_has(name, &shard);
    });
    let mut file = File::create(mount.path("c/.metadata.tmp")).unwrap();
    file.sync_all().and_then(|()| file.write_all(b"plan")).unwrap();
    drop(file);
    fs::rename(mount.path("c/.metadata.tmp"), mount.path("c/.metadata")).unwrap();
    s3.assert_has("c/.metadata", "plan");
    assert_bucket_is(&s3, &mount, &[("c/.metadata", b"plan"), ("c/__0_0.distcp", &shard), ("c/__1_0.distcp", &shard)]);
}

fn safetensors(path: DataPath) {
    let s3 = S3::new();
    let mount = Mount::on(&s3, path, "");
    for version in [3, 4] {
        let (tensors, mut file) = (bytes(version, 2 * MIB), File::create_new(mount.path(".tmpXYZ")).unwrap());
        file.set_len(tensors.len() as u64).and_then(|()| file.write_all(&tensors)).unwrap();
        fs::set_permissions(mount.path(".tmpXYZ"), fs::Permissions::from_mode(0o644)).unwrap();
        fs::rename(mount.path(".tmpXYZ"), mount.path("model.safetensors")).unwrap();
        drop(file);
        assert_same(&mapped(&mount, "model.safetensors"), &tensors);
        assert_bucket_is(&s3, &mount, &[("model.safetensors", &tensors)]);
    }
}

fn tensorboard(path: DataPath) {
    let (s3, events) = (S3::new(), bytes(5, 42 * 50));
    let mount = Mount::on(&s3, path, "");
    for (step, scalar) in events.chunks(42).enumerate() {
        File::options()
            .create(true)
            .append(true)
            .open(mount.path("events.out.tfevents.1"))
            .unwrap()
            .write_all(scalar)
            .unwrap();
        if step % 20 == 0 {
            mount.sync();
        }
    }
    assert_eq!(s3.count(Verb::Get), 0);
    assert_bucket_is(&s3, &mount, &[("events.out.tfevents.1", &events)]);
}

fn h5py(path: DataPath) {
    let (s3, content) = (S3::new(), bytes(6, MIB));
    let mount = Mount::on(&s3, path, "");
    let file = File::create(mount.path("data.h5")).unwrap();
    file.try_lock().unwrap();
    for (offset, piece) in [(0, &[0; 96][..]), (2048, &content[2048..]), (96, &content[96..2048]), (0, &content[..96])]
    {
        file.write_all_at(piece, offset).unwrap();
    }
    drop(file);
    assert_bucket_is(&s3, &mount, &[("data.h5", &content)]);
}

fn datasets(path: DataPath) {
    let (s3, table) = (S3::new(), bytes(7, MIB));
    let mount = Mount::on(&s3, path, "");
    let first = File::create_new(mount.path("tmpab12")).unwrap();
    fs::write(mount.path("tmpab12"), &table).unwrap();
    drop(first);
    fs::rename(mount.path("tmpab12"), mount.path("cache.arrow")).unwrap();
    fs::set_permissions(mount.path("cache.arrow"), fs::Permissions::from_mode(0o664)).unwrap();
    let still_mapped = mapped(&mount, "cache.arrow");
    assert_bucket_is(&s3, &mount, &[("cache.arrow", &table)]);
    assert_same(&still_mapped, &table);
}

fn hugging_face_hub(path: DataPath) {
    let (s3, blob) = (S3::new(), bytes(8, MIB));
    let mount = Mount::on(&s3, path, "");
    ["blobs", "snapshots/main"].iter().for_each(|folder| fs::create_dir_all(mount.path(folder)).unwrap());
    let lock = File::create(mount.path("abc.lock")).unwrap();
    lock.lock().unwrap();
    File::options()
        .create(true)
        .append(true)
        .open(mount.path("blobs/abc.incomplete"))
        .unwrap()
        .write_all(&blob)
        .unwrap();
    fs::set_permissions(mount.path("blobs/abc.incomplete"), fs::Permissions::from_mode(0o644)).unwrap();
    fs::rename(mount.path("blobs/abc.incomplete"), mount.path("blobs/abc")).unwrap();
    symlink("../../blobs/abc", mount.path("snapshots/main/model.bin")).unwrap();
    drop(lock);
    assert_bucket_is(
        &s3,
        &mount,
        &[("abc.lock", b""), ("blobs/abc", &blob), ("snapshots/main/model.bin.rclonelink", b"")],
    );
    assert_same(&Mount::new(&s3, "").read("snapshots/main/model.bin"), &blob);
}
