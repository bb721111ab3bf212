//! A job outlives the daemon.

mod deploying;
mod kills;
mod supervising;
mod surroundings;
mod surviving;
