//! A job outlives the daemon.

mod supervising;
mod surviving;
