//! A mount outlives its daemon.

mod deploying;
mod kills;
