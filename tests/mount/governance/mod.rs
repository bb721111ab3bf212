//! Datasets that can be proved: verify, snapshots, exports, the ledger, reports and protection.

mod corruption;
mod exports;
mod ledger;
mod local_users;
mod mock_daemon;
mod protection;
mod shared_node;
mod snapshots;
mod verifying;

use std::os::unix::fs::FileExt;
use std::path::Path;

fn flip_a_bit(path: &Path, offset: u64) {
    let (file, mut byte) = (std::fs::File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, offset).unwrap();
    file.write_all_at(&[byte[0] ^ 4], offset).unwrap();
}
