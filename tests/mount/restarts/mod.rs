//! A job outlives the daemon.

mod buffers;
mod deploying;
mod kills;
mod supervising;
mod surroundings;
mod surviving;
