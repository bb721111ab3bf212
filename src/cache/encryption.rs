//! Encryption at rest, by the kernel's fscrypt. The kernel decrypts, so passthrough still works.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

// From linux/fscrypt.h.
const SET_POLICY: libc::Ioctl = libc::_IOR::<[u8; 12]>(b'f' as u32, 19);
const GET_POLICY: libc::Ioctl = libc::_IOWR::<[u8; 9]>(b'f' as u32, 22);
const ADD_KEY: libc::Ioctl = libc::_IOWR::<[u8; 80]>(b'f' as u32, 23);
const KEY_STATUS: libc::Ioctl = libc::_IOWR::<[u8; 128]>(b'f' as u32, 26);
const KEY_BY_IDENTIFIER: u32 = 2;
const KEY_IS_PRESENT: u32 = 2;
/// Version 2, AES-256-XTS for contents, AES-256-CTS for names, and names padded to 32 bytes.
const POLICY_HEAD: [u8; 8] = [2, 1, 4, 3, 0, 0, 0, 0];
const LEAST_KEY_BYTES: usize = 32;

type KeyId = [u8; 16];

pub struct EncryptionKey([u8; 64]);

#[derive(Debug, thiserror::Error)]
#[error("a key takes at least {LEAST_KEY_BYTES} random bytes; `tierfs secret FILE` makes one")]
pub struct KeyTooShort;

#[derive(Debug, thiserror::Error)]
pub enum EncryptionError {
    #[error("its filesystem cannot encrypt: that takes ext4 after `tune2fs -O encrypt DEVICE`, or f2fs")]
    Unsupported,
    #[error("it already holds files that are not encrypted: choose a new folder, below the filesystem's root")]
    NotEmpty,
    #[error("the key is wrong: the folder was encrypted with another; nothing in it was touched")]
    WrongKey,
    #[error("it is encrypted: pass its key with --cache-key-file; nothing in it was touched")]
    Locked,
    #[error("cannot encrypt it: {0}")]
    Other(io::Error),
}

impl From<io::Error> for EncryptionError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EOPNOTSUPP | libc::ENOTTY | libc::ENOSYS) => Self::Unsupported,
            Some(libc::ENOTEMPTY | libc::EPERM) => Self::NotEmpty,
            Some(libc::EEXIST) => Self::WrongKey,
            _ => Self::Other(error),
        }
    }
}

/// `start` is the beginning of the request's structure, and the rest is zeros. Returns it as the kernel left it.
fn ioctl(folder: &File, request: libc::Ioctl, start: &[&[u8]]) -> io::Result<Vec<u8>> {
    let mut argument = start.concat();
    argument.resize(256, 0);
    // SAFETY: the descriptor is open, and no request here makes the kernel touch more than 144 bytes.
    if unsafe { libc::ioctl(folder.as_raw_fd(), request, argument.as_mut_ptr()) } == 0 {
        Ok(argument)
    } else {
        Err(io::Error::last_os_error())
    }
}

fn key_id_at(bytes: &[u8]) -> KeyId {
    std::array::from_fn(|at| bytes[at])
}

fn specifier(id: &KeyId) -> Vec<u8> {
    [&KEY_BY_IDENTIFIER.to_ne_bytes()[..], &[0; 4], id, &[0; 16]].concat()
}

/// Whether the folder is encrypted with a key that the kernel does not have.
pub fn is_locked(folder: &File) -> bool {
    let policy = ioctl(folder, GET_POLICY, &[&24u64.to_ne_bytes()]).ok().filter(|policy| policy[8] == POLICY_HEAD[0]);
    let status = policy.and_then(|policy| ioctl(folder, KEY_STATUS, &[&specifier(&key_id_at(&policy[16..]))]).ok());
    status.is_some_and(|status| status[64..68] != KEY_IS_PRESENT.to_ne_bytes())
}

impl EncryptionKey {
    pub fn new(secret: &[u8]) -> Result<Self, KeyTooShort> {
        if secret.len() < LEAST_KEY_BYTES {
            return Err(KeyTooShort);
        }
        let mut key = [0; 64];
        blake3::Hasher::new_derive_key("tierfs 2026-12 fscrypt master key")
            .update(secret)
            .finalize_xof()
            .fill(&mut key);
        Ok(Self(key))
    }

    /// Encrypts an empty folder, or unlocks one that has this key. The kernel keeps the key until
    /// the filesystem is unmounted, since exports and other mounts may need it.
    pub fn apply(&self, folder: &File) -> Result<(), EncryptionError> {
        let added =
            ioctl(folder, ADD_KEY, &[&specifier(&[0; 16]), &(self.0.len() as u32).to_ne_bytes(), &[0; 36], &self.0])?;
        Ok(ioctl(folder, SET_POLICY, &[&POLICY_HEAD, &key_id_at(&added[8..])]).map(drop)?)
    }
}
