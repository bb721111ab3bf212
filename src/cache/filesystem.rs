//! Recognizes filesystems that are not on this node's own disks.

use std::path::Path;

/// By the `f_type` of `statfs`. FUSE counts, since the kernel cannot say what is behind it.
const NETWORK_FILESYSTEMS: [(u32, &str); 10] = [
    (0x0000_6969, "NFS"),
    (0x0000_517b, "SMB"),
    (0xff53_4d42, "SMB"),
    (0xfe53_4d42, "SMB"),
    (0x0bd0_0bd0, "Lustre"),
    (0x00c3_6400, "CephFS"),
    (0x4750_4653, "GPFS"),
    (0x1983_0326, "BeeGFS"),
    (0x0102_1997, "9p"),
    (0x6573_5546, "FUSE"),
];

/// The name of the network filesystem that holds `folder`, or that will hold it once it is made.
pub fn network_filesystem(folder: &Path) -> Option<&'static str> {
    let stats = folder.ancestors().find_map(|path| rustix::fs::statfs(path).ok())?;
    // The field's width and sign depend on the platform, while the magic numbers have 32 bits.
    let magic = stats.f_type as u32;
    NETWORK_FILESYSTEMS.iter().find(|(known, _)| *known == magic).map(|(_, name)| *name)
}
