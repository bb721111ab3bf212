//! tierfs as a user meets it: the real binary, a kernel mount, and an S3 server over HTTP.
//! `scripts/test` can put MinIO, Azurite or a mock of Google's in its place, wherever a test allows.

#![expect(clippy::disallowed_methods, reason = "these tests run on the real clock")]

/// Runs each function with passthrough on and off.
macro_rules! on_both_paths {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn passthrough() {
                super::$test(crate::support::DataPath::Passthrough);
            }

            #[test]
            fn daemon() {
                super::$test(crate::support::DataPath::Daemon);
            }
        }
    )*};
}

mod backends;
mod checkpoints;
mod clouds;
mod crashes;
mod credentials;
mod dialects;
mod eviction;
mod fixtures;
mod governance;
mod group;
mod hub;
mod interface;
mod kernel;
mod libraries;
mod lifecycle;
mod listing;
mod model;
mod native;
mod offline;
mod operating;
mod reading;
mod reloading;
mod restarts;
mod scale;
mod soak;
mod support;
mod tools;
mod uplink;
mod uploading;
mod warming;
mod writing;
