//! A job outlives the daemon.

mod buffers;
mod deploying;
mod kills;
mod ordering;
mod supervising;
mod surroundings;
mod surviving;
